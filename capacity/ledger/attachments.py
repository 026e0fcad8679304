"""Who has a volume attached: a row for each holder."""

import uuid
from dataclasses import asdict, fields, replace

import sqlalchemy as sa

from capacity.errors import Conflict, InvalidRequest, NotFound, VolumeInUse
from capacity.ledger import connections, events, volumes
from capacity.ledger.schema import attachments
from capacity.model import Attachment, Status, Volume
from capacity.model.volume import RESERVED

MAX_HOLDERS = 256

_SELECT = sa.select(attachments.c.volume_id, *(attachments.c[each.name] for each in fields(Attachment)))


def attach(tx: sa.Connection, seen: Volume, asked: Attachment, reserved: bool = False) -> str | None:
    """For a new holder, returns its row's id, which a repeat changes. A repeat may add what was left out.

    With `reserved`, a new holder takes the place of the reservation, if there is one, and gets its mapping.
    """
    volume_id = seen.id
    row, others = volumes.lock(tx, volume_id, seen.tenant), {each.holder: each for each in of_volume(tx, volume_id)}
    if had := others.pop(asked.holder, None):
        asked = _merged(volume_id, had, asked)
    elif reserved and (reservation := others.pop(RESERVED, None)):
        asked = replace(_merged(volume_id, reservation, asked), holder=asked.holder)
        _remove(tx, volume_id, RESERVED)
    elif reserved and not asked.exclusive and any(each.connector is not None for each in others.values()):
        # It may be using one of their mappings, which nothing would then keep for it.
        raise Conflict(f"volume {volume_id} is mapped for another holder, so it must be reserved first")
    if asked != had:
        volumes.require_usable(row, "attached")
    if others and (asked.exclusive or any(each.exclusive for each in others.values())):
        how = "can't be attached exclusively while it is attached" if asked.exclusive else "is attached exclusively"
        text = f"volume {volume_id} {how} to {', '.join(others)}"
        raise VolumeInUse(text, public=text)
    if len(others) >= MAX_HOLDERS:
        raise InvalidRequest(f"a volume can have at most {MAX_HOLDERS} holders")
    _remove(tx, volume_id, asked.holder)
    tx.execute(sa.insert(attachments).values(id=(row_id := str(uuid.uuid4())), volume_id=volume_id, **asdict(asked)))
    if not had:
        events.done(tx, row.volume, "attach", f"to {asked.holder}" + (f" on {asked.host}" if asked.host else ""))
    return None if had else row_id


def reserve(tx: sa.Connection, seen: Volume, row_id: str) -> Volume:
    """Unlike an attach, it can't be repeated: it says nothing of who asks, so a second one is a rival's."""
    volume = volumes.lock(tx, seen.id, seen.tenant).volume
    if not tx.execute(sa.select(attachments.c.id).where(attachments.c.id == row_id)).first():
        if volume.status not in (Status.AVAILABLE, Status.IN_USE):
            raise volumes.busy(volume, "reserved")
        new_id = attach(tx, volume, Attachment(RESERVED, exclusive=not volume.multiattach))
        tx.execute(sa.update(attachments).where(attachments.c.id == new_id).values(id=row_id))
    return volumes.require(tx, seen.id).volume


def unreserve(tx: sa.Connection, seen: Volume) -> Volume:
    """One that has a connector of its own may be open on that host, and only a detach ends it."""
    volume = volumes.lock(tx, seen.id, seen.tenant).volume
    connectors = {each.holder: each.connector for each in of_volume(tx, seen.id)}
    if connectors.pop(RESERVED, None) not in (None, *connectors.values()):
        raise Conflict(f"volume {seen.id} has been connected to a host since it was reserved; terminate that first")
    return detach(tx, seen, RESERVED) if RESERVED in volume.attachments else volume


def drop_connector(tx: sa.Connection, seen: Volume, holder: str) -> Volume:
    """The holder stays. Its connection is left to be disconnected, unless another holder shares it."""
    volumes.require_usable(row := volumes.lock(tx, seen.id, seen.tenant), "disconnected")
    its = (attachments.c.volume_id == seen.id) & (attachments.c.holder == holder)
    tx.execute(sa.update(attachments).where(its).values(connector=None))
    connections.give_up_unneeded(tx, seen.id, [each.connector for each in of_volume(tx, seen.id)])
    return row.volume


def take_back(tx: sa.Connection, volume_id: str, holder: str, row_id: str) -> None:
    """For an attach that failed, unless a repeat of it has come since, and may have succeeded."""
    volume = volumes.lock(tx, volume_id).volume
    if tx.execute(sa.select(attachments.c.id).where(attachments.c.id == row_id)).first():
        detach(tx, volume, holder, ", since the attach failed")


def detach(tx: sa.Connection, seen: Volume, holder: str, why: str = "") -> Volume:
    """The connections that only this holder needed are left to be disconnected."""
    volume_id, volume = seen.id, volumes.lock(tx, seen.id, seen.tenant).volume
    if holder in volume.attachments:
        events.done(tx, volume, "detach", f"from {holder}{why}")
    _remove(tx, volume_id, holder)
    connections.give_up_unneeded(tx, volume_id, [each.connector for each in of_volume(tx, volume_id)])
    return volumes.require(tx, volume_id).volume


def of_volume(tx: sa.Connection, volume_id: str) -> list[Attachment]:
    rows = tx.execute(_SELECT.where(attachments.c.volume_id == volume_id))
    return sorted((Attachment(*row[1:]) for row in rows), key=lambda each: each.holder)


def require(tx: sa.Connection, volume_id: str, holder: str) -> Attachment:
    for each in of_volume(tx, volume_id):
        if each.holder == holder:
            return each
    raise NotFound(f"volume {volume_id} is not attached to {holder!r}")


def everything(tx: sa.Connection) -> dict[str, list[Attachment]]:
    """By volume."""
    found: dict[str, list[Attachment]] = {}
    for volume_id, *values in tx.execute(_SELECT):
        found.setdefault(volume_id, []).append(Attachment(*values))
    return found


def _merged(volume_id: str, had: Attachment, asked: Attachment) -> Attachment:
    """The same name from another host may be a second instance of the VM, which `exclusive` is there to stop."""
    for word, old, new in (("host", had.host, asked.host), ("connector", had.connector, asked.connector)):
        if old is not None and new not in (None, old):
            raise Conflict(f"volume {volume_id} is attached to {had.holder} with another {word}; detach it first")
    connector = asked.connector if had.connector is None else had.connector
    return Attachment(
        had.holder, had.host or asked.host, had.exclusive or asked.exclusive, connector, asked.device or had.device
    )


def _remove(tx: sa.Connection, volume_id: str, holder: str) -> None:
    tx.execute(sa.delete(attachments).where(attachments.c.volume_id == volume_id, attachments.c.holder == holder))
