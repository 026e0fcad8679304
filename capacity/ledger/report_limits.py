"""Works out what share of our claims a report holds, and corrects the limits by it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity import accounting
from capacity.ledger import budgets, move_space
from capacity.ledger.database import Row, chunks
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.schema import backends, claims, pools, stores
from capacity.model import Figures, Resource
from capacity.model.backend import FULL_BECAUSE, OMITS_SNAPSHOTS, SHARING_MARGIN
from capacity.model.states import COUNTED, ClaimKind, ClaimState, Content

_RECENT_WORK = sa.select(
    claims.c.pool_id,
    claims.c.state,
    claims.c.size_bytes,
    claims.c.backend_name,
    claims.c.copy_bytes,
    claims.c.sent_bytes,
    claims.c.copied_round,
    claims.c.ended_round,
    claims.c.kind,
).where(
    # Naming the states lets the index skip the many claims whose work ended long ago.
    claims.c.state.in_(list(ClaimState)),
    claims.c.ended_round >= sa.bindparam("since"),
)
_WINDOWS = sa.select(
    pools.c.id, sa.case((pools.c.fault.is_(None), backends.c.window_round), else_=pools.c.window_round)
).join_from(pools, backends, pools.c.backend == backends.c.name)
_SET_STORE = sa.update(stores).where(stores.c.id == sa.bindparam("store"))


class LimitsToReset(NamedTuple):
    """Limits whose last value means nothing under new settings."""

    stores: set[int]
    promises: set[int]
    caps: set[str]
    #: The pools that did not answer, but went along to another store.
    moved: set[str]


class FreshFigures(NamedTuple):
    """A pool that gave figures in this round."""

    #: Its figures hold all work that ended before this round.
    window: int
    #: Those that it had given before on the same store, if any.
    before: Figures | None


def correct(
    tx: sa.Connection, records: Sequence[PoolRecord], answered: Mapping[str, FreshFigures], to_reset: LimitsToReset
) -> set[int]:
    """Correct every locked store on which a pool answered. Returns those that changed."""
    by_store: dict[int, list[PoolRecord]] = {}
    for record in records:
        by_store.setdefault(record.state.store, []).append(record)
    asked = {store: members for store, members in by_store.items() if any(m.state.name in answered for m in members)}
    if not asked:
        return set()
    silent = [m.id for members in asked.values() for m in members if m.state.name not in answered]
    stored_windows = {
        pool_id: window
        for chunk in chunks(silent)
        for pool_id, window in tx.execute(_WINDOWS.where(pools.c.id.in_(chunk)))
    }
    since = min([*(each.window for each in answered.values()), *stored_windows.values()])
    work: dict[int, list[Row]] = {}
    for row in tx.execute(_RECENT_WORK, {"since": since}):
        work.setdefault(row.pool_id, []).append(row)
    ceilings = _ceilings(tx, [store for store, members in asked.items() if len(members) > 1])

    joined = to_reset.moved | {name for name, answer in answered.items() if answer.before is None}
    new_limits: dict[int, int | None] = {}
    updates, changed = [], set()
    for store_id, members in asked.items():
        window = min(answered[m.state.name].window for m in members if m.state.name in answered)
        described = [
            _member(
                tx, m, work.get(m.id, []), min(window, stored_windows.get(m.id, window)), answered.get(m.state.name)
            )
            for m in members
        ]
        ceiling = ceilings.get(store_id)
        previous = _previous(members, to_reset)._replace(ceiling=_standing_ceiling(members, ceiling, joined))
        after = accounting.corrected_limits(described, previous)
        if differences := _differences(members, after):
            new_limits |= differences
            changed.add(store_id)
        if after.total != members[0].state.store_total_bytes:
            changed.add(store_id)
        if (after.total, after.ceiling) != (members[0].state.store_total_bytes, ceiling):
            updates.append({"store": store_id, "total_bytes": after.total, "ceiling": after.ceiling})
    budgets.set_limits(tx, new_limits)
    if updates:
        tx.execute(_SET_STORE, updates)
    return changed


def leave_store(tx: sa.Connection, record: PoolRecord) -> None:
    """What a forgotten pool holds is no longer part of its store's total."""
    store_id, used_bytes = record.state.store, accounting.used_bytes(record.state.figures)
    total = tx.execute(sa.select(stores.c.total_bytes).where(stores.c.id == store_id)).scalar()
    ceiling = _ceilings(tx, [store_id]).get(store_id)
    lowered = ceiling and accounting.TotalBound(ceiling.total - used_bytes)
    tx.execute(_SET_STORE, {"store": store_id, "total_bytes": total and max(0, total - used_bytes), "ceiling": lowered})


def _ceilings(tx: sa.Connection, store_ids: Sequence[int]) -> dict[int, accounting.TotalBound]:
    query = sa.select(stores.c.id, stores.c.ceiling)
    rows = (row for chunk in chunks(store_ids) for row in tx.execute(query.where(stores.c.id.in_(chunk))))
    return {store_id: accounting.TotalBound(*ceiling) for store_id, ceiling in rows if ceiling}


def _standing_ceiling(
    members: Sequence[PoolRecord], stored: accounting.TotalBound | None, joined: set[str]
) -> accounting.TotalBound | None:
    """The bound on the store's total. If none is stored, the last round measured every pool, and its total serves."""
    if len(members) == 1 or members[0].state.budgets[Resource.DISK].limit is None:
        return None
    ceiling = stored or accounting.TotalBound(members[0].state.store_total_bytes)
    # What a pool that joins holds was outside the total until now.
    if new := [m.state for m in members if m.state.name in joined]:
        return accounting.TotalBound(ceiling.total + sum(accounting.used_bytes(pool.figures) for pool in new))
    return ceiling


def _member(
    tx: sa.Connection, record: PoolRecord, work: Sequence[Row], window: int, answer: FreshFigures | None
) -> accounting.Member:
    """The least (`lo`) and the most (`hi`) of our claims that the pool's report can hold.

    Both start from the pool's total, and only the claims whose work had not ended before the report's window move
    them, so the cost doesn't grow with the number of volumes.
    """
    pool = record.state
    lo = hi = pool.claimed_bytes
    copies_lo = copies_hi = 0
    recent = [row for row in work if row.ended_round >= window]
    figures = pool.figures
    if OMITS_SNAPSHOTS in pool.capabilities:
        omitted = _snapshot_bytes(tx, record.id)
        snapshots, recent = ([r for r in recent if (r.kind == ClaimKind.SNAPSHOT) is want] for want in (True, False))
        # A deleted snapshot that the backend keeps for its clones is reported, from some moment of its delete on.
        lo -= omitted + sum(row.size_bytes for row in snapshots if row.state == ClaimState.RETAINED)
        hi -= omitted - sum(row.size_bytes for row in snapshots if row.state == ClaimState.DELETING)
        # What is stored beyond all promises is someone else's, and backs none of ours.
        figures = figures._replace(allocated_bytes=min(figures.allocated_bytes, figures.provisioned_bytes + omitted))
    if SHARING_MARGIN in pool.capabilities:
        # A report that lacks a reflink lacks its margin too.
        lo -= accounting.sharing_margin(pool, _sharing_bytes(tx, record.id, window))
    # Merged growth is part of its volume's claim, and must not come off twice.
    whole = {row.backend_name for row in recent if _counts_whole_volume(ClaimState(row.state))}
    for _, state, size_bytes, name, copy_bytes, sent_bytes, copied_round, *_ in recent:
        if state == ClaimState.RELEASED:
            hi += size_bytes
        elif state != ClaimState.MERGED or name not in whole:
            # The report may lack it. That holds too for a claim that was just forgotten, and is no longer in the total.
            lo -= size_bytes
        if state == ClaimState.HELD:
            hi -= size_bytes
        reported = copied_round is not None and copied_round < window
        if state in move_space.STATES_WITH_LEG:
            copies_hi += min(sent_bytes, copy_bytes)
            copies_lo += copy_bytes if reported and state != ClaimState.CLEANUP else 0
        elif state != ClaimState.RELEASED and not reported:
            copies_lo -= copy_bytes
    trimmed = _trim_counter(pool.figures) - _trim_counter(answer.before) if answer and answer.before else 0
    answered, full = answer is not None, FULL_BECAUSE in pool.capabilities
    return accounting.Member(
        pool.name, pool.settings, figures, lo, hi, answered, copies_lo, copies_hi, max(0, trimmed), full
    )


def _snapshot_bytes(tx: sa.Connection, pool_id: int) -> int:
    counted = claims.c.state.in_(COUNTED) & (claims.c.kind == ClaimKind.SNAPSHOT) & (claims.c.pool_id == pool_id)
    return int(tx.execute(sa.select(sa.func.sum(claims.c.size_bytes)).where(counted)).scalar() or 0)


def _sharing_bytes(tx: sa.Connection, pool_id: int, window: int) -> int:
    recent = claims.c.state.in_(COUNTED) & (claims.c.ended_round >= window) & (claims.c.pool_id == pool_id)
    rows = tx.execute(sa.select(claims.c.size_bytes, claims.c.spec).where(recent))
    return sum(size_bytes for size_bytes, spec in rows if "origin" in spec)


def _counts_whole_volume(state: ClaimState) -> bool:
    return state.rule.counted and state.rule.content is not Content.PARENT_DATA


def _trim_counter(figures: Figures) -> int:
    """Only its changes mean anything: it rises when a guest's trim gives space back to the store."""
    return -figures.allocated_bytes if figures.thin else figures.unbacked_bytes


def _previous(members: Sequence[PoolRecord], to_reset: LimitsToReset) -> accounting.Limits:
    first = members[0].state
    caps = {m.state.name: m.state.budgets[Resource.SPACE].limit for m in members if m.state.name not in to_reset.caps}
    disk = first.budgets[Resource.DISK].limit
    if disk is None or first.store in to_reset.stores:
        return accounting.Limits(caps=caps)
    promise = None if first.store in to_reset.promises else first.budgets[Resource.PROMISE].limit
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
        found |= {record.budget_id(r): limit for r, limit in wanted.items() if limit != record.state.budgets[r].limit}
    return found
