"""What keeps a volume or snapshot as it is: its snapshots, and the unfinished copies that read it.

Whoever adds a dependant, or needs there to be none, locks the volume's row first. So one of the two sees the other.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from capacity.errors import Conflict, VolumeInUse
from capacity.ledger import claims, volumes
from capacity.ledger.volumes import VolumeRow
from capacity.model import Snapshot, Status, Volume
from capacity.model.states import Operation

_MAX_NAMED = 10


def require_source(tx: sa.Connection, seen: VolumeRow) -> None:
    """Lock what a new claim will read, and raise unless it is at rest, and as the caller saw it."""
    if isinstance(seen.volume, Snapshot):
        parent = volumes.lock(tx, seen.volume.volume_id)
        if parent.operation in (Operation.DELETE, Operation.TRASH):
            raise volumes.busy(parent.volume, "copied")
    now = volumes.lock(tx, seen.volume.id, seen.volume.tenant)
    require_readable(now.volume)
    if (now.claim_id, now.volume.size_bytes) != (seen.claim_id, seen.volume.size_bytes):
        raise Conflict(f"{now.volume.noun} {now.volume.id} has just been changed by someone else")


def require_readable(source: Volume, verb: str = "copied") -> None:
    if source.status not in (Status.AVAILABLE, Status.IN_USE):
        raise volumes.busy(source, verb)


def require_unread(tx: sa.Connection, row: VolumeRow, verb: str) -> None:
    for reader in claims.readers_of(tx, row.claim_id):
        raise Conflict(
            f"{row.volume.noun} {row.volume.id} can't be {verb} while {reader.volume_id} is being made from it",
            public=f"The {row.volume.noun} can't be {verb} while it is being copied.",
        )


def require_no_snapshots(tx: sa.Connection, volume: Volume, verb: str) -> None:
    _require_none(volumes.snapshots_of(tx, volume.id), volume, verb)


def _require_none(snapshots: Iterable[VolumeRow], volume: Volume, verb: str, otherwise: str = "") -> None:
    """Those in error have no data, and are no obstacle."""
    found = [row.volume for row in snapshots if row.volume.status is not Status.ERROR]
    if found:
        named = ", ".join(f"{each.name} ({each.id})" if each.name else each.id for each in found[:_MAX_NAMED])
        more = f" and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        text = f"volume {volume.id} can't be {verb} while it has snapshots"
        raise VolumeInUse(f"{text}: {named}{more}{otherwise}", public=f"{text}{otherwise}")


def require_deletable(tx: sa.Connection, row: VolumeRow, cascade: bool, tenant: str | None) -> None:
    """For a delete, to the trash or for good."""
    if tenant not in (None, row.volume.tenant):
        raise volumes.not_found(row.volume.id)
    if isinstance(row.volume, Snapshot) and (parent := volumes.get(tx, row.volume.volume_id)):
        volumes.require_not_offered(parent.volume, "left without a snapshot")
    volumes.require_detached(row.volume, "deleted")
    volumes.require_unprotected(row.volume, "deleted")
    volumes.require_not_offered(row.volume, "deleted")
    require_unread(tx, row, "deleted")
    snapshots = volumes.snapshots_of(tx, row.volume.id)
    if any(tenant not in (None, each.volume.tenant) and (cascade or each.claim_id) for each in snapshots):
        raise Conflict(f"volume {row.volume.id} can't be deleted while another tenant has a snapshot of it")
    if not cascade:
        _require_none(snapshots, row.volume, "deleted", "; delete them first, or use cascade")
        return
    for snapshot in snapshots:
        require_unread(tx, snapshot, "deleted")
