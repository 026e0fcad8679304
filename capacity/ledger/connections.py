"""The mappings of copies to hosts. Each is on record before its driver makes it, and until that has removed it.

Holders with the same connector share one. Whoever calls the driver owns the row meanwhile, under a lease, so that a
connect and a disconnect never overlap.
"""

import hashlib
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.errors import Conflict
from capacity.ledger import claims, volumes
from capacity.ledger.claims import TOMBSTONE_S, ClaimRow, Owner
from capacity.ledger.clock import NOW, to_us
from capacity.ledger.schema import attachments, connections, to_text
from capacity.model.states import Content

Connector = Mapping[str, Any]


class State(StrEnum):
    NEEDED = "needed"
    #: No holder needs it, and it is yet to be disconnected.
    UNNEEDED = "unneeded"
    #: Disconnected, but a connect that timed out may still land.
    TOMBSTONE = "tombstone"


class Connection(NamedTuple):
    id: str
    pool_id: int
    backend_name: str
    connector: Connector
    state: str
    owner: str | None
    expired: bool


_EXPIRED = connections.c.lease_until_us < NOW
_SELECT = sa.select(*(connections.c[name] for name in Connection._fields[:-1]), _EXPIRED)
_A_DAY_FROM_NOW = NOW + to_us(TOMBSTONE_S)


def key(copy: ClaimRow, connector: Connector) -> str:
    return hashlib.sha256(str(to_text([copy.pool_id, copy.backend_name, connector])).encode()).hexdigest()[:32]


def begin_connect(tx: sa.Connection, copy: ClaimRow, connector: Connector, owner: Owner) -> bool:
    """False while another call has it."""
    volume_id = volumes.lock(tx, str(copy.volume_id)).volume.id
    held = sa.select(attachments.c.connector).where(attachments.c.volume_id == volume_id)
    now = claims.get(tx, copy.id)
    if connector not in tx.execute(held).scalars().all() or now is None or now.state is not copy.state:
        raise Conflict(f"volume {volume_id} has just been detached or moved by someone else")
    if get(tx, connection_id := key(copy, connector)) is None:
        place = {"pool_id": copy.pool_id, "backend_name": copy.backend_name, "volume_id": volume_id}
        idle = {"state": State.NEEDED, "lease_until_us": 0, "tombstone_until_us": 0}
        tx.execute(sa.insert(connections).values(id=connection_id, connector=connector, **place, **idle))
    return _take(tx, connection_id, owner, sa.true(), state=State.NEEDED)


def end_connect(tx: sa.Connection, connection_id: str, owner: Owner, may_land: bool) -> None:
    tombstone = {"tombstone_until_us": _A_DAY_FROM_NOW} if may_land else {}
    _update(tx, connection_id, connections.c.owner == owner.token, owner=None, lease_until_us=0, **tombstone)


def begin_disconnect(tx: sa.Connection, connection_id: str, owner: Owner) -> bool:
    """False while another call has it, and if it has gone or is needed again."""
    return _take(tx, connection_id, owner, connections.c.state != State.NEEDED)


def end_disconnect(tx: sa.Connection, connection_id: str, owner: Owner) -> None:
    own = connections.c.owner == owner.token
    over = (connections.c.id == connection_id) & own & (connections.c.tombstone_until_us < NOW)
    tx.execute(sa.delete(connections).where(over))
    _update(tx, connection_id, own, state=State.TOMBSTONE, owner=None, lease_until_us=0)


def fail_disconnect(tx: sa.Connection, connection_id: str, owner: Owner, may_land: bool) -> None:
    """One that timed out gets a lease's time to land, or it could cut the next holder off."""
    until = NOW + to_us(owner.lease_s) if may_land else 0
    _update(tx, connection_id, connections.c.owner == owner.token, owner=None, lease_until_us=until)


def give_up_unneeded(tx: sa.Connection, volume_id: str, needed: Collection[Connector | None]) -> None:
    for each in of_volume(tx, volume_id):
        if each.state == State.NEEDED and each.connector not in needed:
            _update(tx, each.id, sa.true(), state=State.UNNEEDED)


def give_up_all(tx: sa.Connection, copy: ClaimRow) -> None:
    """For a copy that is about to be deleted."""
    needed = connections.c.state == State.NEEDED
    tx.execute(sa.update(connections).where(_of(copy), needed).values(state=State.UNNEEDED))


def drop(tx: sa.Connection, copy: ClaimRow) -> None:
    """For a copy that has gone from the backend, or from the books."""
    tx.execute(sa.delete(connections).where(_of(copy)))


def get(tx: sa.Connection, connection_id: str) -> Connection | None:
    return next(iter(_where(tx, connections.c.id == connection_id)), None)


def of_copy(tx: sa.Connection, copy: ClaimRow) -> list[Connection]:
    return _where(tx, _of(copy))


def of_volume(tx: sa.Connection, volume_id: str) -> list[Connection]:
    return _where(tx, connections.c.volume_id == volume_id)


def overdue(tx: sa.Connection, states: Collection[State]) -> list[ClaimRow]:
    """The copies that have a connection in one of these states, on which nobody is at work."""
    names = {(each.pool_id, each.backend_name) for each in _where(tx, connections.c.state.in_(states), _EXPIRED)}
    found = (claim for name in sorted(names) for claim in claims.on_pool(tx, *name))
    return [c for c in found if c.state.rule.counted and c.state.rule.content is not Content.PARENT_DATA]


def _take(tx: sa.Connection, connection_id: str, owner: Owner, only_if: sa.ColumnElement[bool], **values: Any) -> bool:
    free = only_if & (_EXPIRED | (connections.c.owner == owner.token))
    # An owner whose lease has run out may only be paused, just before a connect.
    _update(tx, connection_id, free & (connections.c.owner != owner.token), tombstone_until_us=_A_DAY_FROM_NOW)
    return _update(tx, connection_id, free, owner=owner.token, lease_until_us=NOW + to_us(owner.lease_s), **values)


def _update(tx: sa.Connection, connection_id: str, only_if: sa.ColumnElement[bool], **values: Any) -> bool:
    return bool(
        tx.execute(sa.update(connections).where(connections.c.id == connection_id, only_if).values(values)).rowcount
    )


def _of(copy: ClaimRow) -> sa.ColumnElement[bool]:
    return (connections.c.pool_id == copy.pool_id) & (connections.c.backend_name == copy.backend_name)


def _where(tx: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Connection]:
    return [Connection._make(row) for row in tx.execute(_SELECT.where(*conditions).order_by(connections.c.id))]
