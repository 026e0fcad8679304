"""The physical space that a move or a copy claims on a thin pool for the data that it will write."""

import sqlalchemy as sa

from capacity import accounting
from capacity.ledger import budgets, changes, claims, order
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import may_have_committed
from capacity.ledger.pool_records import read_pools
from capacity.ledger.schema import backends
from capacity.ledger.schema import claims as table
from capacity.model import Resource
from capacity.model.states import ClaimState, states_where

#: In these, a claim's `copy_bytes` is its leg on the store's disk budget. Later, the reports count that data.
STATES_WITH_LEG = (*states_where(lambda rule: rule.unfinished or rule.move_target), ClaimState.CLEANUP)


class NoPhysicalRoom(Exception):
    def __init__(self, room_bytes: int) -> None:
        self.room_bytes = max(0, room_bytes)


def claim_data(tx: sa.Connection, target: ClaimRow, data_bytes: int, owner: Owner) -> None:
    """Raises NoPhysicalRoom, or Superseded."""
    claims.swap(tx, target, target.state, owner.lease_s)
    now = claims.get(tx, target.id)
    assert now
    budgets.lock_stores(tx, [now.store_id])
    pool = next(record for record in read_pools(tx, [now.store_id]) if record.id == now.pool_id)
    # If copy_bytes is set, an earlier run of this transaction has committed.
    if now.copy_bytes or not pool.state.figures.thin:
        return
    # A cap has no budget of physical space, so the copies that its last report may lack are added up here.
    window = sa.select(backends.c.window_round).where(backends.c.name == pool.state.backend).scalar_subquery()
    recent = table.c.state.in_([*STATES_WITH_LEG, ClaimState.ACTIVE]) & (table.c.ended_round >= window)
    unreported = tx.execute(sa.select(table.c.copy_bytes).where(recent, table.c.pool_id == pool.id)).scalars()
    if data_bytes > (room_bytes := accounting.physical_room_bytes(pool.state, sum(unreported))):
        raise NoPhysicalRoom(room_bytes)
    claims.swap(tx, target, target.state, owner.lease_s, copy_bytes=data_bytes)
    leg = BudgetLeg(pool.budget_id(Resource.DISK), Resource.DISK, data_bytes)
    budgets.write_legs(tx, {target.id: [leg]})
    budgets.add(tx, [leg])
    changes.record(tx, [now.store_id], totals_only=True)


def begin_once(tx: sa.Connection, target: ClaimRow) -> None:
    """Raises Superseded for a second copy, which could still be writing once the first is confirmed."""
    _note(tx, target, table.c.sent_bytes <= int(may_have_committed(tx)), sent_bytes=1)


def record_sending(tx: sa.Connection, target: ClaimRow, sent_bytes: int) -> None:
    """Call it before the copy writes that far. A report may put at most this much lost space down to the copy."""
    _note(tx, target, sa.true(), sent_bytes=sent_bytes)


def record_copied(tx: sa.Connection, target: ClaimRow, data_bytes: int) -> None:
    """All the data is on disk, so every report that begins from now on includes it."""
    _note(tx, target, sa.true(), sent_bytes=data_bytes, copied_round=order.newest_round(tx))


def _note(tx: sa.Connection, target: ClaimRow, only_if: sa.ColumnElement[bool], **values: int) -> None:
    """This renews no lease. If it did, a copy that runs on an agent would keep a dead manager's lease alive."""
    unchanged = (table.c.id == target.id) & (table.c.state == target.state) & (table.c.owner == target.owner)
    if not tx.execute(sa.update(table).where(unchanged, only_if).values(values)).rowcount:
        raise Superseded


def count_as_written(tx: sa.Connection, target: ClaimRow) -> None:
    """Once it is the volume, give the leg back. The data stays, so the limit falls by as much as the total."""
    if (now := claims.get(tx, target.id)) and now.copy_bytes:
        budgets.give_back(tx, target.id, [Resource.DISK], shift_limits=True)
        changes.record(tx, [now.store_id], totals_only=True)
