"""What was done to each volume. An event is written in the transaction that makes it true."""

import sqlalchemy as sa

from capacity import actors
from capacity.errors import Conflict, NotFound
from capacity.ledger import volumes
from capacity.ledger.clock import NOW, to_datetime
from capacity.ledger.database import Row
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import events, to_text
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import Event, Snapshot, Volume
from capacity.units import to_gb

#: Of each action on a volume, so that a daily snapshot or attach never pushes out a move.
KEPT_OF_AN_ACTION = 50
#: A volume that has gone keeps its events until the ledger has had so many more.
KEPT_AFTER_THE_END = 500_000
UNKNOWN_ACTOR = "unknown"
_PRUNED_AT_ONCE = 2000

_GIVEN = ("volume_id", "action", "actor", "name", "tenant", "pool", "size_bytes", "detail", "is_last")
_INSERT = Prepared(sa.insert(events).inline().values({name: sa.bindparam(name) for name in _GIVEN} | {"time_us": NOW}))
_ITS = events.c.volume_id == sa.bindparam("volume")
_OLDER_ALIKE = (
    sa.select(events.c.id)
    .where(_ITS, events.c.action == sa.bindparam("action"))
    .order_by(events.c.id.desc())
    .offset(sa.bindparam("kept"))
    .limit(10)
)
IS_LAST = events.c.is_last == sa.true()


def finished(tx: sa.Connection, row: VolumeRow, action: str, detail: str | None = None, last: bool = False) -> Volume:
    """Record the end of the volume's operation. Its actor is whoever asked for the operation, not who finished it."""
    _record(tx, row.volume, action, row.actor, detail, last)
    return row.volume


def done(tx: sa.Connection, volume: Volume, action: str, detail: str | None = None, last: bool = False) -> None:
    """Record work that takes one transaction, with the caller as its actor. With `last`, the volume has gone."""
    _record(tx, volume, action, actors.current(), detail, last)


def _record(tx: sa.Connection, volume: Volume, action: str, actor: str | None, detail: str | None, last: bool) -> None:
    subject = volume
    if isinstance(volume, Snapshot):
        if (parent := volumes.get(tx, volume.volume_id)) is None:
            return
        named = f"{volume.name} ({volume.id})" if volume.name else volume.id
        subject, action, last = parent.volume, f"{action} snapshot", False
        detail = f"{named}: {detail}" if detail else named
    values = (subject.id, action, to_text(actor), subject.name, volume.tenant, subject.pool, subject.size_bytes)
    _INSERT.run(tx, dict(zip(_GIVEN, (*values, to_text(detail and detail[:1000]), last), strict=True)))
    # A volume has only one of each, so there are no older ones to drop.
    if last or action == "create":
        return
    alike = {"volume": subject.id, "action": action, "kept": KEPT_OF_AN_ACTION}
    if older := tx.execute(_OLDER_ALIKE, alike).scalars().all():
        tx.execute(sa.delete(events).where(events.c.id.in_(older)))


def of_volume(tx: sa.Connection, reference: str, tenant: str | None, by_name: bool = True) -> list[Event]:
    """Oldest first. A name is that of a volume on record or, if there is none, the last name of one that has gone."""
    if found := _of_id(tx, reference.lower(), tenant):
        return found
    for among in (Among.VOLUMES, Among.TRASH):
        try:
            return _of_id(tx, volumes.find(tx, reference, tenant, by_name, among).volume.id, tenant)
        except NotFound:
            continue
    theirs = sa.true() if tenant is None else events.c.tenant == tenant
    named = sa.select(events).where(IS_LAST, events.c.name == reference, theirs).order_by(events.c.id.desc())
    gone = {row.volume_id: row for row in reversed(tx.execute(named.limit(10)).all()) if by_name}
    if len(gone) > 1:
        listed = ", ".join(f"{key} (gone {to_datetime(row.time_us):%Y-%m-%d})" for key, row in gone.items())
        raise Conflict(f"several volumes that have gone were named {reference!r}; give an id: {listed}")
    if not gone:
        raise NotFound(f"there is no volume {reference!r:.300}, and no history of one")
    return _of_id(tx, next(iter(gone)), tenant)


def _of_id(tx: sa.Connection, volume_id: str, tenant: str | None) -> list[Event]:
    found, owner = [], None
    for row in tx.execute(sa.select(events).where(_ITS).order_by(events.c.id), {"volume": volume_id}):
        # An id may have been another tenant's before, and a snapshot may be another's than its volume.
        owner = owner if row.action.endswith(" snapshot") else row.tenant
        if tenant is None or tenant == row.tenant == owner:
            found.append(event(row))
    return found


def event(row: Row) -> Event:
    size_gb = None if row.size_bytes is None else to_gb(row.size_bytes)
    when, actor = to_datetime(row.time_us), row.actor or UNKNOWN_ACTOR
    return Event(when, row.action, actor, row.name, row.volume_id, row.tenant, row.pool, size_gb, row.detail)


def prune(tx: sa.Connection) -> None:
    """By count and not by age, so that no clock can wipe the history out."""
    newest = tx.execute(sa.select(sa.func.max(events.c.id))).scalar() or 0
    if newest <= KEPT_AFTER_THE_END:
        return
    ends = sa.select(events.c.volume_id, events.c.id).where(IS_LAST, events.c.id <= newest - KEPT_AFTER_THE_END)
    if rows := tx.execute(ends.order_by(events.c.id).limit(_PRUNED_AT_ONCE)).all():
        # Only up to its last event: a new volume may have been given the same id since.
        until_then = sa.delete(events).where(_ITS, events.c.id <= sa.bindparam("last"))
        tx.execute(until_then, [{"volume": volume_id, "last": last} for volume_id, last in rows])
