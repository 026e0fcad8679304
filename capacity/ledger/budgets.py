"""Budgets and the legs that claims have on them. Only this file and `recount.py` change a budget's total."""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger.database import chunks
from capacity.ledger.prepared import Prepared, PreparedForIds
from capacity.ledger.schema import budgets, legs, pools
from capacity.model import Budget, Resource
from capacity.model.pool import TENANT_COUNTS

#: The budgets whose limits follow the reports.
MEASURED = (Resource.PROMISE, Resource.DISK, Resource.SPACE)

_RANK = {resource: rank for rank, resource in enumerate(Resource)}
_BY_ID = sa.update(budgets).where(budgets.c.id == sa.bindparam("budget"))
_ADD = _BY_ID.values(claimed=budgets.c.claimed + sa.bindparam("amount"))
_FITS = budgets.c.ceiling.is_(None) | (budgets.c.claimed + sa.bindparam("need") <= budgets.c.ceiling)
# A claim must not land on a pool that has just been disabled, gone down or got a new generation. Whoever makes such a
# change locks the store's promise budget first, and every claim's first leg is on that row. So the claim waits there,
# and its later legs see the change and fail.
_OPEN = sa.exists().where(
    pools.c.id == sa.bindparam("pool"),
    pools.c.generation == sa.bindparam("generation"),
    ~pools.c.disabled,
    pools.c.fault.is_(None),
)
_CHARGE = Prepared(_ADD.where(_FITS, _OPEN))
_CHARGE_TENANT = _ADD.where(_FITS)
_ADD_WITH_LIMIT = _ADD.values(ceiling=budgets.c.ceiling + sa.bindparam("shift"))
_LOCK = (
    sa.update(budgets)
    .where(budgets.c.store_id.in_(sa.bindparam("stores", expanding=True)), budgets.c.resource == Resource.PROMISE.value)
    .values(claimed=budgets.c.claimed)
)
_LEGS_AT_ONCE = 8
_LEGS_OF = sa.select(legs.c.budget_id, legs.c.resource, legs.c.amount).where(legs.c.claim_id == sa.bindparam("claim"))
_DELETE_LEGS = sa.delete(legs).where(legs.c.claim_id == sa.bindparam("claim"))
_ALL = sa.select(
    budgets.c.id, budgets.c.store_id, budgets.c.pool_id, budgets.c.resource, budgets.c.ceiling, budgets.c.claimed
)
_OF_STORES = PreparedForIds(_ALL.order_by(budgets.c.store_id), budgets.c.store_id)
# Most budgets of most pools, which can share one object.
_UNUSED = Budget()
_RESOURCES = {resource.value: resource for resource in Resource}


class BudgetLeg(NamedTuple):
    """What a claim takes from one budget. `amount` is charged, but only if the budget has `need` left."""

    budget_id: int
    resource: Resource
    amount: int
    need: int = 0


#: A store's budgets, and their ids: by pool, with the store's own under None.
StoreBudgets = tuple[dict[int | None, dict[Resource, Budget]], dict[int | None, dict[Resource, int]]]


def charge_if_room(tx: sa.Connection, claims: Iterable[tuple[int, int, Iterable[BudgetLeg]]]) -> bool:
    """The compare-and-swap, for each claim's (pool id, generation, legs). After False, the caller must roll back."""
    ordered = sorted((_lock_order(leg), leg, pool_id, number) for pool_id, number, legs in claims for leg in legs)
    rows = [
        {"budget": leg.budget_id, "amount": leg.amount, "need": leg.need, "pool": pool_id, "generation": number}
        for _, leg, pool_id, number in ordered
    ]
    return _CHARGE.run(tx, *rows).rowcount == len(rows)


def add(tx: sa.Connection, claim_legs: Iterable[BudgetLeg], shift_limits: bool = False) -> None:
    """Change totals without checking for room.

    `shift_limits` shifts the limits by as much. It is for space that stays taken on the backend and only changes
    between ours and other people's, as when a volume is adopted or forgotten.
    """
    rows = [
        {
            "budget": leg.budget_id,
            "amount": leg.amount,
            "shift": leg.amount if shift_limits and leg.resource in MEASURED else 0,
        }
        for leg in sorted(claim_legs, key=_lock_order)
        if leg.amount
    ]
    if rows:
        tx.execute(_ADD_WITH_LIMIT, rows)


def lower_limits(tx: sa.Connection, budget_ids: Iterable[int], amount: int) -> None:
    tx.execute(_ADD_WITH_LIMIT, [{"budget": each, "amount": 0, "shift": -amount} for each in budget_ids])


def lock_stores(tx: sa.Connection, store_ids: Iterable[int]) -> None:
    """Keep claims off these stores until the commit, by locking the budget that every claim's first leg is on."""
    for chunk in chunks(sorted(store_ids)):
        tx.execute(_LOCK, {"stores": chunk})


def write_legs(tx: sa.Connection, claim_legs: Mapping[str, Iterable[BudgetLeg]]) -> None:
    rows = [
        (claim_id, leg.budget_id, leg.resource.value, leg.amount)
        for claim_id, each in claim_legs.items()
        for leg in each
        if leg.amount
    ]
    for at in range(0, len(rows), _LEGS_AT_ONCE):
        statement, names = _insert_legs(len(some := rows[at : at + _LEGS_AT_ONCE]))
        statement.run(tx, dict(zip(names, itertools.chain(*some), strict=True)))


@functools.cache
def _insert_legs(count: int) -> tuple[Prepared, list[str]]:
    """One statement for all of a claim's legs, since a server is woken for each. Also gives its parameters' names."""
    rows = [{column.name: f"{column.name}{at}" for column in legs.c} for at in range(count)]
    statement = sa.insert(legs).values([{column: sa.bindparam(name) for column, name in row.items()} for row in rows])
    return Prepared(statement), [name for row in rows for name in row.values()]


def pop_legs(tx: sa.Connection, claim_id: str, only: Collection[Resource] | None = None) -> list[BudgetLeg]:
    """Remove a claim's legs, for the caller to give back or to put on another claim."""
    found = [BudgetLeg(row[0], _RESOURCES[row[1]], row[2]) for row in tx.execute(_LEGS_OF, {"claim": claim_id})]
    tx.execute(_DELETE_LEGS, {"claim": claim_id})
    if only is None:
        return found
    write_legs(tx, {claim_id: [leg for leg in found if leg.resource not in only]})
    return [leg for leg in found if leg.resource in only]


def join_legs(tx: sa.Connection, claim_id: str, more: list[BudgetLeg]) -> None:
    """Add legs that were popped from another claim. The totals stay."""
    sums: Counter[tuple[int, Resource]] = Counter()
    for leg in pop_legs(tx, claim_id) + more:
        sums[leg.budget_id, leg.resource] += leg.amount
    write_legs(tx, {claim_id: [BudgetLeg(*key, amount) for key, amount in sums.items()]})


def hand_over_count(tx: sa.Connection, from_id: str, to_id: str) -> None:
    """Move the leg on a tenant's number of volumes or snapshots between a claim and a record that has none."""
    counts = legs.c.resource.in_(TENANT_COUNTS)
    tx.execute(sa.update(legs).where(legs.c.claim_id == from_id, counts).values(claim_id=to_id))


def give_back(
    tx: sa.Connection, claim_id: str, only: Collection[Resource] | None = None, shift_limits: bool = False
) -> None:
    add(tx, [leg._replace(amount=-leg.amount) for leg in pop_legs(tx, claim_id, only)], shift_limits)


def create(tx: sa.Connection, owners: Sequence[Mapping[str, Any]], resources: Sequence[Resource]) -> None:
    for rows in chunks(
        {**owner, "resource": resource.value, "claimed": 0} for owner in owners for resource in resources
    ):
        tx.execute(sa.insert(budgets), rows)


def set_limits(tx: sa.Connection, limits: Mapping[int, int | None]) -> None:
    for rows in chunks({"budget": budget_id, "ceiling": limit} for budget_id, limit in limits.items()):
        tx.execute(_BY_ID, rows)


def of_stores(tx: sa.Connection, store_ids: Sequence[int]) -> Iterator[tuple[int, StoreBudgets]]:
    """For at most a chunk of stores. One at a time, so that the garbage collector needn't follow them all."""
    for store_id, rows in itertools.groupby(_OF_STORES.rows(tx, store_ids), operator.itemgetter(1)):
        values: dict[int | None, dict[Resource, Budget]] = defaultdict(dict)
        ids: dict[int | None, dict[Resource, int]] = defaultdict(dict)
        for budget_id, _, pool_id, word, limit, claimed in rows:
            ids[pool_id][resource := _RESOURCES[word]] = budget_id
            values[pool_id][resource] = _UNUSED if limit is None and not claimed else Budget(limit, claimed)
        yield store_id, (values, ids)


def charge_tenant_legs(tx: sa.Connection, tenant_legs: Iterable[BudgetLeg], check: bool) -> bool:
    """After False, the quota is full: the caller must roll back."""
    statement, ordered = _CHARGE_TENANT if check else _ADD, sorted(tenant_legs, key=_lock_order)
    rows = (
        {"budget": leg.budget_id, "amount": leg.amount} | ({"need": leg.amount} if check else {}) for leg in ordered
    )
    return all(tx.execute(statement, row).rowcount for row in rows)


def _lock_order(leg: BudgetLeg) -> tuple[int, int]:
    """Every transaction locks budgets in this order, so that no two can deadlock on them."""
    return _RANK[leg.resource], leg.budget_id
