"""Turns the inputs of a decision into the JSON of the trace, and back."""

from collections.abc import Iterable, Mapping
from typing import Any

from capacity.model import Budget, Decision, Figures, Policy, PoolSettings, PoolState, PoolStatus, Request, Resource
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES
from capacity.scheduler.facts import same

VERSION = 1
#: The fields of a pool that are its store's.
STORE_FIELDS = ("store_total_bytes", *(resource.value for resource in STORE_RESOURCES))

Json = dict[str, Any]

_BUDGETS = {resource.value: resource for resource in (*STORE_RESOURCES, *POOL_RESOURCES)}
_PLAIN = ("backend", "host", "store", "store_total_bytes", "status", "reason")
_BLANK_POOL = PoolState(
    "", "", -1, PoolSettings(), Figures(), 0, dict.fromkeys(_BUDGETS.values(), Budget()), capabilities={}
)
_BLANK_SETTINGS = PoolSettings().to_json()
_BLANK_REQUEST = Request(-1, tenant="")


def pool_changes(old: PoolState | None, new: PoolState) -> Json:
    """The fields in which a pool differs from what it was, or from a blank one."""
    old = old or _BLANK_POOL
    fields = {name: getattr(new, name) for name in _PLAIN if getattr(new, name) != getattr(old, name)}
    if new.settings is not old.settings and (
        new.settings != old.settings or not same(new.settings.extra_capabilities, old.settings.extra_capabilities)
    ):
        fields["settings"] = {k: v for k, v in new.settings.to_json().items() if v != _BLANK_SETTINGS[k]}
    if new.figures != old.figures:
        fields["figures"] = tuple(new.figures)
    if not same(new.capabilities, old.capabilities):
        fields["capabilities"] = new.capabilities
    for name, resource in _BUDGETS.items():
        if (budget := new.budgets[resource]) != old.budgets[resource]:
            fields[name] = tuple(budget)
    return fields


def state_json(pools: Iterable[PoolState]) -> Json:
    """Each pool as it differs from the one before, since a backend's pools are much alike."""
    ordered = sorted(pools, key=lambda pool: pool.name)
    return {pool.name: pool_changes(before, pool) for before, pool in zip([None, *ordered], ordered, strict=False)}


def changed_pool(old: PoolState | None, name: str, fields: Mapping[str, Any]) -> PoolState:
    old = old or _BLANK_POOL
    values = {key: fields[key] for key in (*_PLAIN, "capabilities") if key in fields}
    if "status" in fields:
        values["status"] = PoolStatus(fields["status"])
    if "settings" in fields:
        values["settings"] = PoolSettings.from_json(_BLANK_SETTINGS | fields["settings"])
    if "figures" in fields:
        values["figures"] = Figures(*fields["figures"])
    budgets: dict[Resource, Budget] = {_BUDGETS[key]: Budget(*fields[key]) for key in _BUDGETS if key in fields}
    return old._replace(name=name, budgets={**old.budgets, **budgets}, **values)


def request_json(request: Request) -> Json:
    fields = zip(Request._fields, request, _BLANK_REQUEST, strict=True)
    return {name: value for name, value, blank in fields if value != blank}


def request_from(fields: Mapping[str, Any]) -> Request:
    values: Json = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    return Request(**{"tenant": "", **values})


def policy_json(policy: Policy) -> Json:
    return {"name": policy.name, "filters": policy.filters, "weighers": policy.weighers, "pools": policy.pools}


def policy_from(fields: Mapping[str, Any]) -> Policy:
    pools = None if fields["pools"] is None else tuple(fields["pools"])
    return Policy(fields["name"], tuple(fields["filters"]), _pairs(fields["weighers"]), pools)


def decision_from(record: Mapping[str, Any]) -> Decision:
    return Decision(record["pool"], _pairs(record["leaders"]), dict(record["filtered"]))


def _pairs(pairs: list[Any]) -> tuple[tuple[str, float], ...]:
    return tuple((name, float(number)) for name, number in pairs)
