"""Removes an image for good, whatever the pool says about its trash."""

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd import images, users
from capacity.drivers.rbd.client import Client, is_absent
from capacity.model import BackendVolume


def remove(client: Client, volume: BackendVolume) -> None:
    name = volume.backend_name
    try:
        if image := images.find(client, name):
            images.require_own(client, image.id, volume)
            users.require_removable(client, image)
        elif (image_id := client.image_id(name)) and _has_header(client, image_id):
            # It is there but can't be opened, like a clone whose parent is lost.
            images.require_own(client, image_id, volume)
        # Also where there is none: this finishes a removal, or undoes a creation, that broke off.
        client.rbd("remove", "--no-progress", "--rbd-move-to-trash-on-remove=false", f"--image={name}")
    except CommandFailed as error:
        # A removal that fails on a full pool also says that there is no such image.
        if not is_absent(error) or name in client.rbd_json("list"):
            raise
    # The pool's own setting outranks that option. Without --all, what mirroring or a migration put there isn't listed.
    for entry in client.rbd_json("trash", "list"):
        if entry["name"] == name and _is_own(client, entry["id"], volume):
            client.rbd("trash", "remove", "--no-progress", "--force", f"--image-id={entry['id']}")


def _has_header(client: Client, image_id: str) -> bool:
    return client.has_object(f"rbd_header.{image_id}")


def _is_own(client: Client, image_id: str, volume: BackendVolume) -> bool:
    # The header goes after the data, so without one only the entry is left.
    if not _has_header(client, image_id):
        return True
    tags, unfinished = images.owner(client, volume.backend_name, image_id)
    return unfinished if tags is None else volume.owns(tags)
