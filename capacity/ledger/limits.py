"""Works out what share of our claims a report holds, and corrects the limits by it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity import accounting
from capacity.ledger import budgets, pools
from capacity.ledger.database import Row
from capacity.ledger.schema import LIVE, ClaimState, claims, stores, to_us
from capacity.ledger.view import PoolRecord
from capacity.model import Resource

_UNSETTLED = sa.select(
    claims.c.pool_id, claims.c.state, claims.c.size_bytes, claims.c.backend_name, claims.c.settled_us
).where(
    # Naming the states lets the index skip the many claims that settled long ago.
    claims.c.state.in_(list(ClaimState)),
    claims.c.settled_us >= sa.bindparam("since"),
)
_SET_TOTAL = sa.update(stores).where(stores.c.id == sa.bindparam("store"))


class Restarts(NamedTuple):
    """Limits whose last value means nothing under new settings."""

    stores: set[int]
    promises: set[int]
    caps: set[str]


def correct(
    tx: sa.Connection, records: Sequence[PoolRecord], began_us: int, ages: Mapping[str, float], restarts: Restarts
) -> set[int]:
    """Correct every locked store on which a pool in `ages` answered. Returns those that changed."""
    by_store: dict[int, list[PoolRecord]] = {}
    for record in records:
        by_store.setdefault(record.state.store, []).append(record)
    asked = {store: members for store, members in by_store.items() if any(m.state.name in ages for m in members)}
    if not asked:
        return set()
    others = [m for members in asked.values() for m in members if m.state.name not in ages and not m.fault]
    stamps = pools.backend_rows(tx) if others else {}
    stored_since = {m.id: stamps[m.state.backend].began_us for m in others if stamps[m.state.backend].fresh}
    work: dict[int, list[Row]] = {}
    for row in tx.execute(_UNSETTLED, {"since": min([began_us - to_us(max(ages.values())), *stored_since.values()])}):
        work.setdefault(row[0], []).append(row)

    new_limits: dict[int, int | None] = {}
    totals, changed = [], set()
    for store_id, members in asked.items():
        opened_us = began_us - to_us(max(ages.get(m.state.name, 0) for m in members))
        described = [
            _member(m, work.get(m.id, []), opened_us, m.state.name in ages, stored_since.get(m.id)) for m in members
        ]
        after = accounting.settle(described, _previous(members, restarts))
        if differences := _differences(members, after):
            new_limits |= differences
            changed.add(store_id)
        if after.total != members[0].state.store_total_bytes:
            totals.append({"store": store_id, "total_bytes": after.total})
            changed.add(store_id)
    budgets.set_limits(tx, new_limits)
    if totals:
        tx.execute(_SET_TOTAL, totals)
    return changed


def _member(
    record: PoolRecord, work: Sequence[Row], opened_us: int, answered: bool, stored_us: int | None
) -> accounting.Member:
    """`lo` and `hi` start from the pool's total, so that the cost doesn't grow with its volumes."""
    pool = record.state
    lo = hi = pool.claimed_bytes
    unsettled = [row for row in work if row[4] >= opened_us]
    # Merged growth is part of its volume's claim, and must not come off twice.
    whole = {name for _, state, _, name, _ in unsettled if state in LIVE and state != ClaimState.EXTENDING}
    for _, state, size_bytes, name, _ in unsettled:
        if state == ClaimState.RELEASED:
            hi += size_bytes
        elif state != ClaimState.MERGED or name not in whole:
            # For one just forgotten, this is outside use that a lagging report may not show yet.
            lo -= size_bytes
        if state == ClaimState.HELD:
            hi -= size_bytes
    vouched = stored_us is not None and all(row[4] < stored_us or row[1] == ClaimState.HELD for row in work)
    return accounting.Member(pool.name, pool.settings, pool.figures, lo, hi, answered, vouched)


def _previous(members: Sequence[PoolRecord], restarts: Restarts) -> accounting.Limits:
    first = members[0].state
    caps = {m.state.name: m.state.budgets[Resource.SPACE].limit for m in members if m.state.name not in restarts.caps}
    disk = first.budgets[Resource.DISK].limit
    if disk is None or first.store in restarts.stores:
        return accounting.Limits(caps=caps)
    promise = None if first.store in restarts.promises else first.budgets[Resource.PROMISE].limit
    return accounting.Limits(first.store_total_bytes, promise, disk, caps)


def _differences(members: Sequence[PoolRecord], after: accounting.Limits) -> dict[int, int | None]:
    """The limits that are to change, by budget."""
    found: dict[int, int | None] = {}
    for record in members:
        settings = record.state.settings
        wanted = {
            Resource.PROMISE: after.promise,
            Resource.DISK: after.disk,
            Resource.SPACE: after.caps.get(record.state.name),
            Resource.COUNT: settings.max_volumes,
            Resource.IOPS: settings.total_iops,
            Resource.THROUGHPUT: settings.total_throughput_mbps,
        }
        found |= {record.budget_ids[r]: limit for r, limit in wanted.items() if limit != record.state.budgets[r].limit}
    return found
