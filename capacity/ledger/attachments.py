"""Who has a volume attached: a row for each holder."""

import uuid

import sqlalchemy as sa

from capacity.errors import InvalidRequest
from capacity.ledger import volumes
from capacity.ledger.schema import attachments
from capacity.model import Volume

MAX_HOLDERS = 256


def attach(tx: sa.Connection, volume_id: str, holder: str) -> Volume:
    row = volumes.lock(tx, volume_id)
    volumes.require_usable(row, "attached")
    if holder not in row.volume.attachments:
        if len(row.volume.attachments) >= MAX_HOLDERS:
            raise InvalidRequest(f"a volume can have at most {MAX_HOLDERS} holders")
        tx.execute(sa.insert(attachments).values(id=str(uuid.uuid4()), volume_id=volume_id, holder=holder))
    return volumes.require(tx, volume_id).volume


def detach(tx: sa.Connection, volume_id: str, holder: str) -> Volume:
    volumes.lock(tx, volume_id)
    tx.execute(sa.delete(attachments).where(attachments.c.volume_id == volume_id, attachments.c.holder == holder))
    return volumes.require(tx, volume_id).volume
