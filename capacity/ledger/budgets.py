"""Budgets and the legs that claims have on them. Totals change nowhere else."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger.database import chunks
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import budgets, legs, pools
from capacity.model import Budget, Quota, Resource
from capacity.model.pool import TENANT_RESOURCES
from capacity.units import to_gb

#: The budgets whose limits follow the reports.
MEASURED = (Resource.PROMISE, Resource.DISK, Resource.SPACE)

_RANK = {resource: rank for rank, resource in enumerate(Resource)}
_BY_ID = sa.update(budgets).where(budgets.c.id == sa.bindparam("budget"))
_ADD = _BY_ID.values(claimed=budgets.c.claimed + sa.bindparam("amount"))
_FITS = budgets.c.ceiling.is_(None) | (budgets.c.claimed + sa.bindparam("need") <= budgets.c.ceiling)
# Whoever closes a pool or changes its terms holds its store's promises, so the legs after that first one see it.
_OPEN = sa.exists().where(
    pools.c.id == sa.bindparam("pool"),
    pools.c.terms == sa.bindparam("terms"),
    ~pools.c.disabled,
    pools.c.fault.is_(None),
)
_DRAW = Prepared(_ADD.where(_FITS, _OPEN))
_ADD_WITH_LIMIT = _ADD.values(ceiling=budgets.c.ceiling + sa.bindparam("shift"))
_LOCK = (
    sa.update(budgets)
    .where(budgets.c.store_id.in_(sa.bindparam("stores", expanding=True)), budgets.c.resource == Resource.PROMISE.value)
    .values(claimed=budgets.c.claimed)
)
_INSERT_LEGS = Prepared(sa.insert(legs))
_LEGS_OF = sa.select(legs.c.budget_id, legs.c.resource, legs.c.amount).where(legs.c.claim_id == sa.bindparam("claim"))
_DELETE_LEGS = sa.delete(legs).where(legs.c.claim_id == sa.bindparam("claim"))
_ALL = sa.select(
    budgets.c.id, budgets.c.store_id, budgets.c.pool_id, budgets.c.resource, budgets.c.ceiling, budgets.c.claimed
)
_OF_STORES = _ALL.where(budgets.c.store_id.in_(sa.bindparam("stores", expanding=True)))
_OF_STORE = Prepared(_ALL.where(budgets.c.store_id == sa.bindparam("store")))
# Most budgets of most pools, which can share one object.
_UNUSED = Budget()
_RESOURCES = {resource.value: resource for resource in Resource}


class Draw(NamedTuple):
    """A leg on its budget. It fits if `claimed + need <= limit`."""

    budget_id: int
    resource: Resource
    amount: int
    need: int = 0


class Holdings(NamedTuple):
    """The budgets of one store or one pool."""

    ids: dict[Resource, int]
    values: dict[Resource, Budget]


def draw(tx: sa.Connection, claims: Iterable[tuple[int, int, Iterable[Draw]]]) -> bool:
    """The compare-and-swap, for each claim's (pool, terms, legs). After False, the caller must roll back."""
    wanted = sorted((_order(d), d, pool_id, terms) for pool_id, terms, draws in claims for d in draws)
    rows = [
        {"budget": d.budget_id, "amount": d.amount, "need": d.need, "pool": pool_id, "terms": terms}
        for _, d, pool_id, terms in wanted
    ]
    return _DRAW.run(tx, rows).rowcount == len(rows)


def add(tx: sa.Connection, draws: Iterable[Draw], move_limits: bool = False) -> None:
    """Change totals unchecked. `move_limits` is for space that the backend holds both before and after."""
    rows = [
        {"budget": d.budget_id, "amount": d.amount, "shift": d.amount if move_limits and d.resource in MEASURED else 0}
        for d in sorted(draws, key=_order)
        if d.amount
    ]
    if rows:
        tx.execute(_ADD_WITH_LIMIT, rows)


def lock_stores(tx: sa.Connection, store_ids: Iterable[int]) -> None:
    """Hold these stores' totals still until the commit: every claim's first leg is on its store's promises."""
    for chunk in chunks(sorted(store_ids)):
        tx.execute(_LOCK, {"stores": chunk})


def write_legs(tx: sa.Connection, draws: Mapping[str, Iterable[Draw]]) -> None:
    rows = [
        {"claim_id": claim_id, "budget_id": d.budget_id, "resource": d.resource.value, "amount": d.amount}
        for claim_id, each in draws.items()
        for d in each
        if d.amount
    ]
    if rows:
        _INSERT_LEGS.run(tx, rows)


def lift_legs(tx: sa.Connection, claim_id: str, only: Collection[Resource] | None = None) -> list[Draw]:
    """Remove a claim's legs, for the caller to give back or to put on another claim."""
    found = [Draw(row[0], _RESOURCES[row[1]], row[2]) for row in tx.execute(_LEGS_OF, {"claim": claim_id})]
    tx.execute(_DELETE_LEGS, {"claim": claim_id})
    if only is None:
        return found
    write_legs(tx, {claim_id: [d for d in found if d.resource not in only]})
    return [d for d in found if d.resource in only]


def hand_over(tx: sa.Connection, resource: Resource, from_id: str, to_id: str) -> None:
    """Move a leg between a claim and a volume that has none. The total stays."""
    tx.execute(sa.update(legs).where(legs.c.claim_id == from_id, legs.c.resource == resource).values(claim_id=to_id))


def give_back(
    tx: sa.Connection, claim_id: str, only: Collection[Resource] | None = None, move_limits: bool = False
) -> None:
    add(tx, [d._replace(amount=-d.amount) for d in lift_legs(tx, claim_id, only)], move_limits)


def create(tx: sa.Connection, holders: Sequence[Mapping[str, Any]], resources: Sequence[Resource]) -> None:
    for rows in chunks(
        {**holder, "resource": resource.value, "claimed": 0} for holder in holders for resource in resources
    ):
        tx.execute(sa.insert(budgets), rows)


def set_limits(tx: sa.Connection, limits: Mapping[int, int | None]) -> None:
    for rows in chunks({"budget": budget_id, "ceiling": limit} for budget_id, limit in limits.items()):
        tx.execute(_BY_ID, rows)


def of_stores(tx: sa.Connection, store_ids: Sequence[int]) -> dict[tuple[int, int | None], Holdings]:
    """By (store, pool), for at most a chunk of stores. A store's own are under (store, None)."""
    # One store is what a rival's claim changes.
    result = (
        _OF_STORE.run(tx, {"store": store_ids[0]})
        if len(store_ids) == 1
        else tx.execute(_OF_STORES, {"stores": store_ids})
    )
    found: dict[tuple[int, int | None], Holdings] = {}
    for budget_id, store_id, pool_id, word, limit, claimed in result.all():
        holdings = found.get((store_id, pool_id)) or found.setdefault((store_id, pool_id), Holdings({}, {}))
        resource = _RESOURCES[word]
        holdings.ids[resource] = budget_id
        holdings.values[resource] = _UNUSED if limit is None and not claimed else Budget(limit, claimed)
    return found


def of_tenant(tx: sa.Connection, tenant: str) -> Holdings:
    """Empty for a tenant that the ledger has never seen."""
    rows = tx.execute(sa.select(budgets).where(budgets.c.tenant == tenant)).all()
    return Holdings(
        {Resource(row.resource): row.id for row in rows},
        {Resource(row.resource): Budget(row.ceiling, row.claimed) for row in rows},
    )


def tenant_ids(tx: sa.Connection, tenant: str) -> dict[Resource, int]:
    """Every tenant has budgets, limited or not, so that a quota set later starts from the right totals."""
    if not (ids := of_tenant(tx, tenant).ids):
        create(tx, [{"tenant": tenant}], TENANT_RESOURCES)
        ids = of_tenant(tx, tenant).ids
    return ids


def quota(tx: sa.Connection, tenant: str) -> Quota:
    values = of_tenant(tx, tenant).values
    space, count = (values.get(resource, Budget()) for resource in TENANT_RESOURCES)
    limit_gb = None if space.limit is None else to_gb(space.limit)
    return Quota(tenant, limit_gb, to_gb(space.claimed), count.limit, count.claimed)


def quotas(tx: sa.Connection) -> list[Quota]:
    tenants = tx.execute(sa.select(budgets.c.tenant).where(budgets.c.tenant.is_not(None)).distinct()).scalars()
    return [quota(tx, tenant) for tenant in sorted(tenants)]


def set_quota(tx: sa.Connection, tenant: str, limits: Mapping[Resource, int | None]) -> Quota:
    ids = tenant_ids(tx, tenant)
    set_limits(tx, {ids[resource]: limit for resource, limit in limits.items()})
    return quota(tx, tenant)


def _order(draw: Draw) -> tuple[int, int]:
    """One order for every transaction, so that two can't wait for each other."""
    return _RANK[draw.resource], draw.budget_id
