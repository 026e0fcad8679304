"""Tenants' budgets. A limit that a tenant wasn't given is a copy of the default, so a claim checks just one row."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from capacity.errors import QuotaExceeded
from capacity.ledger import budgets
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.database import Row
from capacity.ledger.schema import budgets as table
from capacity.ledger.schema import ledger
from capacity.ledger.volumes import VolumeRow
from capacity.model import Budget, Quota, Resource, Snapshot
from capacity.model.pool import TENANT_RESOURCES, count_of
from capacity.units import show_gb, to_gb

Limits = Mapping[Resource, int | None]

_NAMES = dict(zip(TENANT_RESOURCES, ("gb", "volumes", "snapshots"), strict=True))
# A range, so that every database finds them by the index and skips the pools' budgets.
IS_TENANTS = table.c.tenant > ""


def of_tenant(tx: sa.Connection, tenant: str) -> dict[Resource, Budget]:
    """A tenant that the ledger has never seen has the default limits."""
    return _values(_rows(tx, tenant)) or _default_values(tx)


def tenant_ids(tx: sa.Connection, tenant: str) -> dict[Resource, int]:
    """Every tenant has budgets, limited or not, so that a quota set later starts from the right totals."""
    if not (rows := _rows(tx, tenant)):
        for resource, limit in _defaults(tx, lock=True).items():
            budgets.create(tx, [{"tenant": tenant, "ceiling": limit}], [resource])
        rows = _rows(tx, tenant)
    return {Resource(row.resource): row.id for row in rows}


def charge_anew(tx: sa.Connection, rows: Sequence[VolumeRow], check: bool) -> None:
    """Put locked volumes and snapshots on the quotas of the tenants that they have now, and on no other."""
    needed: dict[str, Counter[Resource]] = {}
    for row in rows:
        budgets.give_back(tx, row.claim_id or row.volume.id, TENANT_RESOURCES)
        needed.setdefault(row.volume.tenant, Counter()).update(amounts_of(row))
    for tenant, amounts in needed.items() if check else ():
        if reason := refusal(tx, tenant, amounts):
            raise QuotaExceeded(reason)
    for row in rows:
        if not _charge(tx, row.claim_id or row.volume.id, row.volume.tenant, amounts_of(row), check):
            raise QuotaExceeded(f"another request has just taken the rest of tenant {row.volume.tenant}'s quota")


def amounts_of(row: VolumeRow) -> dict[Resource, int]:
    count = count_of(isinstance(row.volume, Snapshot))
    return {count: 1} | ({Resource.TENANT_SPACE: row.volume.size_bytes} if row.claim_id else {})


def _charge(tx: sa.Connection, claim_id: str, tenant: str, amounts: Mapping[Resource, int], check: bool) -> bool:
    """Add legs to a claim that has none on its tenant. After False, the quota is full: the caller must roll back."""
    ids = tenant_ids(tx, tenant)
    new = [BudgetLeg(ids[resource], resource, amount) for resource, amount in amounts.items()]
    budgets.write_legs(tx, {claim_id: new})
    return budgets.charge_tenant_legs(tx, new, check)


def refusal(tx: sa.Connection, tenant: str, amounts: Mapping[Resource, int]) -> str | None:
    """Why the tenant's quota has no room for this much more, if it hasn't."""
    values = of_tenant(tx, tenant)
    for resource, unit in zip(TENANT_RESOURCES, ("GB", "volumes", "snapshots"), strict=True):
        more, (limit, claimed) = amounts.get(resource, 0), values[resource]
        if more and limit is not None and claimed + more > limit:
            needs, used, most = map(show_gb if resource is Resource.TENANT_SPACE else str, (more, claimed, limit))
            return f"tenant {tenant} needs {needs} more, and has used {used} of its {most} {unit}"
    return None


def get(tx: sa.Connection, tenant: str) -> Quota:
    rows = _rows(tx, tenant)
    return _of_rows(tenant, rows) if rows else _quota(tenant, _default_values(tx), ())


def everyones(tx: sa.Connection, tenants: Collection[str] | None = None) -> list[Quota]:
    """By name."""
    rows = tx.execute(sa.select(table).where(IS_TENANTS if tenants is None else table.c.tenant.in_(tenants))).all()
    by_tenant = itertools.groupby(sorted(rows, key=lambda row: row.tenant), lambda row: row.tenant)
    return [_of_rows(tenant, list(own)) for tenant, own in by_tenant]


def set_limits(tx: sa.Connection, tenant: str, limits: Limits) -> Quota:
    ids = tenant_ids(tx, tenant)
    for resource in (each for each in TENANT_RESOURCES if each in limits):
        tx.execute(sa.update(table).where(table.c.id == ids[resource]).values(ceiling=limits[resource], own=True))
    return get(tx, tenant)


def reset(tx: sa.Connection, tenant: str) -> Quota:
    for resource, limit in _defaults(tx, lock=True).items():
        its = (table.c.tenant == tenant) & (table.c.resource == resource)
        tx.execute(sa.update(table).where(its).values(ceiling=limit, own=False))
    return get(tx, tenant)


def get_default(tx: sa.Connection) -> Quota:
    return _quota("", _default_values(tx), TENANT_RESOURCES)


def set_default(tx: sa.Connection, limits: Limits) -> Quota:
    merged = _defaults(tx, lock=True) | dict(limits)
    tx.execute(sa.update(ledger).values(default_quota=merged))
    for resource in (each for each in TENANT_RESOURCES if each in limits):
        following = IS_TENANTS & (table.c.resource == resource) & ~table.c.own
        tx.execute(sa.update(table).where(following).values(ceiling=limits[resource]))
    return get_default(tx)


def _defaults(tx: sa.Connection, lock: bool = False) -> dict[Resource, int | None]:
    """The lock keeps a tenant that is new from taking a default that is being replaced."""
    if lock:
        tx.execute(sa.update(ledger).values(restores=ledger.c.restores))
    stored = tx.execute(sa.select(ledger.c.default_quota)).scalar() or {}
    return {resource: stored.get(resource) for resource in TENANT_RESOURCES}


def _rows(tx: sa.Connection, tenant: str) -> Sequence[Row]:
    return tx.execute(sa.select(table).where(table.c.tenant == tenant)).all()


def _values(rows: Sequence[Row]) -> dict[Resource, Budget]:
    return {Resource(row.resource): Budget(row.ceiling, row.claimed) for row in rows}


def _default_values(tx: sa.Connection) -> dict[Resource, Budget]:
    return {resource: Budget(limit) for resource, limit in _defaults(tx).items()}


def _of_rows(tenant: str, rows: Sequence[Row]) -> Quota:
    return _quota(tenant, _values(rows), [row.resource for row in rows if row.own])


def _quota(tenant: str, values: Mapping[Resource, Budget], own: Collection[str]) -> Quota:
    space, count, snapshots = (values[resource] for resource in TENANT_RESOURCES)
    limit_gb = None if space.limit is None else to_gb(space.limit)
    defaults = tuple(name for each, name in _NAMES.items() if each not in own and values[each].limit is not None)
    return Quota(tenant, limit_gb, to_gb(space.claimed), *count, *snapshots, defaults)
