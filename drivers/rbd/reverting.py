"""Rolls an image back to a snapshot.

Each call first gives the snapshot a name of its own, and rolls back to that name. The next call renames the snapshot
again, so a rollback that arrives late finds nothing.
"""

from typing import Any

from capacity.drivers.rbd import creation, images, report, snapshots, users
from capacity.drivers.rbd.client import Client
from capacity.drivers.rbd.images import Image
from capacity.errors import InvalidRequest, VolumeInUse
from capacity.model import REVERT_TAG, BackendVolume


def revert(client: Client, pool: Any, volume: BackendVolume, source: BackendVolume) -> bool:
    """Returns whether this call rolled it back."""
    if not source.is_snapshot:
        raise InvalidRequest("an image can be reverted only to one of its own snapshots")
    image = images.existing(client, volume.backend_name)
    acted = bool(_marked_tags(client, image, volume)) and _roll_back(client, pool, image, volume, source)
    if left := snapshots.on_image(client, image, source.backend_name):
        snapshots.rename(client, left, source.backend_name, single_use=False)
    return acted


def _roll_back(client: Client, pool: Any, image: Image, volume: BackendVolume, source: BackendVolume) -> bool:
    if how := users.use(client, image, snapshots_count=False):
        raise VolumeInUse(f"{client.spec(image.name)} {how}")
    if report.is_full(pool):
        raise InvalidRequest(str(report.full_because(pool)))
    snapshot = snapshots.rename(client, snapshots.own(client, source), source.backend_name, single_use=True)
    # Another call may have finished this revert before the rename. One that does so later takes our name away first.
    if not (tags := _marked_tags(client, image, volume)):
        return False
    client.rbd("snap", "rollback", "--no-progress", f"--image={image.name}", f"--snap={snapshot.name}")
    # The rollback has also brought back the snapshot's size.
    creation.grow(client, pool, images.existing(client, image.name), max(image.size_bytes, volume.size_bytes))
    images.write_tags(client, image, {key: value for key, value in tags.items() if key != REVERT_TAG})
    return True


def _marked_tags(client: Client, image: Image, volume: BackendVolume) -> dict[str, str] | None:
    """Its tags, if they permit this revert."""
    tags = images.read_tags(client, image.id) or {}
    return tags if tags.get(REVERT_TAG) == volume.tags[REVERT_TAG] and volume.owns(tags) else None
