"""Makes, clones and grows images. Each step may be repeated."""

from typing import Any

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd import images, report, snapshots
from capacity.drivers.rbd.client import Client
from capacity.drivers.rbd.images import CREATING, Image
from capacity.errors import BackendError, CopyInstead
from capacity.model import BackendVolume


def create(client: Client, pool: Any, volume: BackendVolume, source: BackendVolume | None, max_depth: int) -> None:
    """With a source it is a clone, which may have up to `max_depth` parents."""
    name = volume.backend_name
    if images.find(client, name):
        image = images.own(client, volume)
        finished = images.read_tags(client, image.id) is not None
    else:
        report.require_room(pool)
        if source:
            parent = _parent_for(client, name, source, max_depth)
            # The second format needs no protected snapshot, and lets its parent be removed.
            command = ["clone", "--rbd-default-clone-format=2", *parent, *client.destination(name)]
        else:
            command = ["create", f"--image={name}", f"--size={volume.size_bytes}B", "--image-format=2"]
        client.set_flag(CREATING + name)
        # A default data pool from ceph.conf would take the data to where we don't measure.
        client.rbd(*command, f"--data-pool={client.pool}")
        image, finished = images.existing(client, name), False
    if not finished:
        images.write_tags(client, image, volume.tags)
    client.clear_flag(CREATING + name)
    grow(client, pool, image, volume.size_bytes)


def _parent_for(client: Client, name: str, source: BackendVolume, max_depth: int) -> tuple[str, str]:
    """The arguments that name the snapshot to clone."""
    snapshot = snapshots.own(client, source) if source.is_snapshot else None
    image = snapshot.image if snapshot else images.own(client, source)
    # A flatten would write data that nobody has claimed. The core's copy claims the space for it first.
    if "layering" not in image.features or snapshots.depth(client, image, max_depth) >= max_depth:
        raise CopyInstead(f"{client.spec(image.name)} can have no more clones beneath it")
    if snapshot is None:
        snapshots.take(client, image, snapshots.FOR_CLONE + name)
    return f"--image={image.name}", f"--snap={snapshot.name if snapshot else snapshots.FOR_CLONE + name}"


def grow(client: Client, pool: Any, image: Image, size_bytes: int) -> None:
    if image.size_bytes >= size_bytes:
        return
    report.require_room(pool)
    if elsewhere := images.data_elsewhere(client, image):
        raise BackendError(elsewhere)
    try:
        client.rbd("resize", "--no-progress", f"--image={image.name}", f"--size={size_bytes}B")
    except CommandFailed:
        # It refuses to shrink what a concurrent call has grown meanwhile.
        if images.existing(client, image.name).size_bytes < size_bytes:
            raise
