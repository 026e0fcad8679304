"""Offers of a volume to another tenant, and the transaction that hands it over."""

import hmac
from collections.abc import Sequence

import sqlalchemy as sa

from capacity import actors
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.ledger import affinity, connections, dependants, events, quotas, volumes
from capacity.ledger.clock import NOW, to_datetime
from capacity.ledger.database import Row, may_have_committed
from capacity.ledger.schema import claims
from capacity.ledger.schema import volumes as table
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Transfer, Volume

_SELECT = sa.select(table.c.id, table.c.tenant, table.c.transfer_id, table.c.transfer)
_NO_OFFER = {"transfer_id": None, "transfer": None}


def offer(
    tx: sa.Connection, seen: Volume, transfer_id: str, name: str | None, key_hash: str, replace: bool
) -> Transfer:
    """Until it is accepted or withdrawn, the volume's status keeps every operation off it."""
    row = volumes.lock(tx, seen.id, seen.tenant)
    if not (may_have_committed(tx) and _row(tx, transfer_id)):
        volumes.require_detached(row.volume, "transferred")
        if row.volume.status is not Status.AVAILABLE and not (
            replace and row.volume.status is Status.AWAITING_TRANSFER
        ):
            raise volumes.busy(row.volume, "transferred")
        offered = {"name": name, "hash": key_hash, "created_us": tx.execute(sa.select(NOW)).scalar_one()}
        volumes.change(tx, seen.id, {}, transfer_id=transfer_id, transfer=offered)
        transferred(tx, seen.id)
    return get(tx, transfer_id, None)


def withdraw(tx: sa.Connection, transfer: Transfer) -> bool:
    """False if it had been accepted or withdrawn already."""
    return volumes.change(tx, transfer.volume_id, {"transfer_id": transfer.id}, **_NO_OFFER) or may_have_committed(tx)


def get(tx: sa.Connection, transfer_id: str, tenant: str | None, key_hash: str | None = None) -> Transfer:
    if (row := _row(tx, transfer_id.lower())) is None or tenant not in (None, row.tenant):
        raise not_found(transfer_id)
    if key_hash is not None and not hmac.compare_digest(key_hash, row.transfer["hash"]):
        raise InvalidRequest(f"that is not the key of transfer {row.transfer_id}")
    return _transfer(row)


def everything(tx: sa.Connection, tenant: str | None) -> list[Transfer]:
    """Oldest first."""
    offered = (_transfer(row) for row in tx.execute(_SELECT.where(table.c.transfer_id > "")))
    return sorted((each for each in offered if tenant in (None, each.tenant)), key=lambda each: each.created_at)


def transferred(tx: sa.Connection, volume_id: str) -> list[VolumeRow]:
    """The volume, and the snapshots of it that are its tenant's. Raises unless all are at rest."""
    row = volumes.require(tx, volume_id)
    if any(each.state == connections.State.UNNEEDED for each in connections.of_volume(tx, volume_id)):
        text = f"volume {volume_id} may still be mapped to a host"
        raise Conflict(f"{text}; run `capacity reconcile`", public=f"{text}; try again later")
    found = [row, *(each for each in volumes.snapshots_of(tx, volume_id) if each.volume.tenant == row.volume.tenant)]
    for each in found:
        if each.operation:
            raise volumes.busy(each.volume, "transferred")
        dependants.require_unread(tx, each, "transferred")
    return found


def hand_over(tx: sa.Connection, transfer: Transfer, tagged: Sequence[VolumeRow], tenant: str) -> Volume:
    """`tagged` has what carries the new tenant's tags by now."""
    if not volumes.change(tx, transfer.volume_id, {"transfer_id": transfer.id}, **_NO_OFFER):
        row = volumes.get(tx, transfer.volume_id)
        if may_have_committed(tx) and row and row.volume.tenant == tenant:
            return row.volume
        raise not_found(transfer.id)
    for snapshot in volumes.snapshots_of(tx, transfer.volume_id):
        volumes.change(tx, snapshot.volume.id, {})
    rows = transferred(tx, transfer.volume_id)
    if not {row.claim_id for row in rows} <= {row.claim_id for row in tagged}:
        raise Conflict(f"volume {transfer.volume_id} has just been changed by someone else; try again")
    if tenant != transfer.tenant:
        events.done(tx, rows[0].volume, "give away", f"to {tenant}")
        for row in rows:
            volumes.change(tx, row.volume.id, {}, tenant=tenant, created_by=actors.current())
            tx.execute(sa.update(claims).where(claims.c.id == row.claim_id).values(tenant=tenant))
        quotas.charge_anew(tx, [volumes.require(tx, row.volume.id) for row in rows], check=True)
        # Its partners are the other tenant's.
        affinity.drop(tx, transfer.volume_id)
        events.done(tx, volumes.require(tx, transfer.volume_id).volume, "accept", f"from {transfer.tenant}")
    return volumes.require(tx, transfer.volume_id).volume


def not_found(transfer_id: str) -> NotFound:
    return NotFound(f"there is no transfer {transfer_id!r:.60}")


def _row(tx: sa.Connection, transfer_id: str) -> Row | None:
    return tx.execute(_SELECT.where(table.c.transfer_id == transfer_id)).first()


def _transfer(row: Row) -> Transfer:
    return Transfer(row.transfer_id, row.transfer["name"], row.id, row.tenant, to_datetime(row.transfer["created_us"]))
