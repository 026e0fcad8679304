"""Removes an image for good, whatever the pool says about its trash."""

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd import images, snapshots, users
from capacity.drivers.rbd.client import Client, is_absent
from capacity.drivers.rbd.images import Image
from capacity.errors import VolumeInUse
from capacity.model import BackendVolume


def remove(client: Client, volume: BackendVolume, pool_is_full: bool) -> bool:
    """Returns whether Ceph keeps it, in its trash, until its last clone goes."""
    name, image = volume.backend_name, None
    if volume.origin and (source := images.find(client, volume.origin)):
        _drop_unused(client, source, snapshots.FOR_CLONE + name)
    try:
        if image := images.find(client, name):
            images.require_own(client, image.id, volume)
            users.require_removable(client, image)
            _require_no_snapshots(client, image)
        elif (image_id := client.image_id(name)) and _has_header(client, image_id):
            # It is there but can't be opened, like a clone whose parent is lost.
            images.require_own(client, image_id, volume)
        # Also where there is none: this finishes a removal, or undoes a creation, that broke off.
        trash = ("--rbd-move-to-trash-on-remove=false", "--rbd-move-parent-to-trash-on-remove=true")
        client.rbd("remove", "--no-progress", *trash, f"--image={name}")
    except CommandFailed as error:
        # A removal that fails on a full pool also says that there is no such image.
        if not is_absent(error) or name in client.rbd_json("list"):
            raise
    if image and not pool_is_full:
        if image.info["snapshot_count"]:
            # In the trash its whole size is provisioned, and nothing rewrites it. So its snapshots need no count.
            snapshots.forget_freed(client, image.id, all_of_them=True)
        if parent := image.info.get("parent"):
            snapshots.forget_freed(client, parent["id"])
    return _remove_from_trash(client, volume)


def _remove_from_trash(client: Client, volume: BackendVolume) -> bool:
    """The pool's own setting outranks our option, and may have put it there. Returns whether clones keep it."""
    name, kept = volume.backend_name, False
    for entry in client.rbd_json("trash", "list", "--all", "--long"):
        # What mirroring or a migration put there is not ours to remove.
        if entry["name"] == name and entry["source"].startswith("USER") and _is_own(client, entry["id"], volume):
            if any(row["namespace"]["type"] == "trash" for row in snapshots.rows(client, entry["id"])):
                kept = True
            else:
                client.rbd("trash", "remove", "--no-progress", "--force", f"--image-id={entry['id']}")
    return kept


def _drop_unused(client: Client, image: Image, prefix: str) -> list[str]:
    """Remove what the making of a clone has left, and return the names of the other snapshots."""
    names = [row["name"] for row in snapshots.rows(client, image.id)] if image.info["snapshot_count"] else []
    for name in (name for name in names if name.startswith(prefix)):
        snapshots.drop(client, image.name, name)
    return [name for name in names if not name.startswith(prefix)]


def _require_no_snapshots(client: Client, image: Image) -> None:
    if ours := [name for name in _drop_unused(client, image, snapshots.FOR_CLONE) if snapshots.core_name(name)]:
        raise VolumeInUse(f"{client.spec(image.name)} has the snapshot {ours[0]}, which is not on record")


def _has_header(client: Client, image_id: str) -> bool:
    return client.has_object(f"rbd_header.{image_id}")


def _is_own(client: Client, image_id: str, volume: BackendVolume) -> bool:
    # The header goes after the data, so without one only the entry is left.
    if not _has_header(client, image_id):
        return True
    tags, unfinished = images.owner(client, volume.backend_name, image_id)
    return unfinished if tags is None else volume.owns(tags)
