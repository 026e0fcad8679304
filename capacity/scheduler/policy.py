"""Turns a policy's names into the plugins to run, in order."""

import math
from decimal import Decimal
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from capacity import plugins
from capacity.errors import ConfigError, describe
from capacity.model import Policy, PoolState, Request
from capacity.scheduler import filters, weighers
from capacity.scheduler.base import Filter, Plugin, Weigher

P = TypeVar("P", bound=Plugin)

_ALWAYS = (
    filters.PoolsFilter,
    filters.HostFilter,
    filters.RetryFilter,
    filters.AffinityFilter,
    filters.AvailabilityZoneFilter,
    filters.ProvisioningFilter,
    filters.DriverFilter,
)
_ALIASES = {"SameBackendFilter": "AffinityFilter", "DifferentBackendFilter": "AffinityFilter"}
# 1 if the score rises as a pool fills, and -1 if it falls.
_FULLNESS: dict[type, int] = {
    weighers.CapacityWeigher: -1,
    weighers.AllocatedCapacityWeigher: 1,
    weighers.VolumeNumberWeigher: 1,
}
# Leaves the difference of two scores finite.
_MAX_SCORE = 1e300


class Plan(NamedTuple):
    """Each part comes with the name under which its exclusions are counted."""

    #: All but the capacity check, which comes last, so that a pool is full only if it would otherwise suit.
    filters: tuple[tuple[str, Filter], ...]
    weighers: tuple[tuple[str, Weigher, float], ...]
    #: A tie goes to the fuller pool.
    packs: bool


def plan(policy: Policy) -> Plan:
    """Raises ConfigError for a plugin that can't be loaded."""
    listed = _weighers(policy)
    packs = sum(_FULLNESS.get(type(weigher), 0) * multiplier for _, weigher, multiplier in listed) > 0
    if not any(isinstance(weigher, weighers.GoodnessWeigher) for _, weigher, _ in listed):
        # Scores are at most 100 apart, so that one point of goodness outweighs all the rest together.
        multiplier = 100 * sum(abs(multiplier) for _, _, multiplier in listed) + 1
        listed.append(("GoodnessWeigher", weighers.GoodnessWeigher(), multiplier))
    return Plan(tuple(_filters(policy)), tuple(listed), packs)


def _filters(policy: Policy) -> list[tuple[str, Filter]]:
    first: list[Filter] = [filters.StatusFilter()]
    if policy.pools is not None:
        first.append(filters.PolicyFilter(policy.name, policy.pools))
    found = {type(each).__name__: each for each in [*first, *(each() for each in _ALWAYS)]}
    for name in map(_short, policy.filters):
        if name not in found and name != "CapacityFilter":
            found[name] = _load("capacity.filters", name, Filter)  # type: ignore[type-abstract]
    return [*found.items(), ("ShardFilter", filters.ShardFilter())]


def _weighers(policy: Policy) -> list[tuple[str, Weigher, float]]:
    return [
        (_short(name), _load("capacity.weighers", _short(name), Weigher), multiplier)  # type: ignore[type-abstract]
        for name, multiplier in policy.weighers
    ]


def _short(name: str) -> str:
    if name.startswith(("cinder.scheduler.", "capacity.scheduler.")):
        name = name.replace(":", ".").rpartition(".")[2]
    return _ALIASES.get(name, name)


def _load(group: str, name: str, base: type[P]) -> P:
    # Built-in names are looked up first: reading the entry points is slow, and no plugin may replace a built-in.
    own = getattr(filters if base is Filter else weighers, name, None)
    is_own = isinstance(own, type) and issubclass(own, base) and own is not base
    found: Any = own if is_own else plugins.load(group, name, base)
    try:
        plugin: P = found()
        unknown = set(plugin.reads) - set(Request._fields)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{name} can't be started: {describe(error)}") from error
    if unknown:
        raise ConfigError(f"{name}.reads must be a tuple of these: {', '.join(Request._fields)}")
    return plugin


def is_built_in(plugin: Plugin) -> bool:
    return type(plugin).__module__ in (filters.__name__, weighers.__name__)


def visible(plugin: Plugin, request: Request) -> Request:
    """The request with only the fields in the plugin's `reads`, so that a cached answer can't depend on others."""
    if is_built_in(plugin):
        return request
    shown = {name: getattr(request, name) for name in plugin.reads}
    if "extra_specs" in shown:
        shown["extra_specs"] = MappingProxyType(dict(sorted(request.extra_specs.items())))
    return Request(0, "")._replace(**shown)


def rejection(plugin: Filter, pool: PoolState, shown: Request) -> str | None:
    """A filter's reason to exclude the pool, which may be its own failure."""
    try:
        reason = plugin.reject(pool, shown)
    except (Exception, SystemExit) as error:
        return f"the filter failed: {describe(error):.300}"
    if reason is None or (isinstance(reason, str) and reason):
        return reason
    return f"the filter returned {reason!r:.40}, which is neither a reason nor None"


def score(plugin: Weigher, pool: PoolState, shown: Request) -> tuple[float, str | None]:
    """A weigher's score, or NaN and the reason that it has none."""
    try:
        value = plugin.weigh(pool, shown)
    except (Exception, SystemExit) as error:
        return math.nan, f"the weigher failed: {describe(error):.300}"
    if isinstance(value, Real | Decimal) and value == value and abs(value) <= _MAX_SCORE:
        return float(value), None
    return math.nan, f"the weigher returned {value!r:.40}, which is not a finite number"
