"""Looks up an image by name, and checks whose it is."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd.client import Client, is_absent
from capacity.errors import BackendError
from capacity.model import BackendVolume

#: The key in an image's metadata. Its value names the image, since clones and copies inherit it.
META_KEY = "capacity"
#: An image can't be made and tagged in one step. This flag, with its name, marks it as ours in between.
CREATING = "capacity.creating."


class Image(NamedTuple):
    name: str
    id: str
    size_bytes: int
    #: All that `rbd info` says.
    info: Mapping[str, Any]

    @property
    def features(self) -> list[str]:
        return list(self.info.get("features", []))


def find(client: Client, name: str) -> Image | None:
    try:
        info = client.rbd_json("info", f"--image={name}")
    except CommandFailed as error:
        if is_absent(error):
            return None
        raise
    return Image(name, info.get("id", ""), info["size"], info)


def existing(client: Client, name: str) -> Image:
    if image := find(client, name):
        return image
    raise BackendError(f"there is no image {client.spec(name)}")


def data_elsewhere(client: Client, image: Image) -> str | None:
    """A message, if its data is in another pool."""
    if (pool := image.info.get("data_pool", client.pool)) == client.pool:
        return None
    return f"{client.spec(image.name)} keeps its data in pool {pool}, which this backend doesn't measure"


def own(client: Client, volume: BackendVolume) -> Image:
    image = existing(client, volume.backend_name)
    require_own(client, image.id, volume)
    return image


def require_own(client: Client, image_id: str, volume: BackendVolume) -> None:
    tags, unfinished = owner(client, volume.backend_name, image_id)
    if tags is None and not unfinished and volume.location is not None:
        raise BackendError(f"{volume.location} has lost its tags, and was left alone: adopt it again")
    if not (unfinished if tags is None else volume.owns(tags)):
        raise BackendError(f"{client.spec(volume.backend_name)} is someone else's image, and was left alone")


def owner(client: Client, name: str, image_id: str) -> tuple[dict[str, str] | None, bool]:
    """Its tags, and whether it has none because our create of it has not finished."""
    if (tags := read_tags(client, image_id)) is not None:
        return tags, False
    if client.has_object(CREATING + name):
        return None, True
    # That create may have finished between the two looks.
    return read_tags(client, image_id), False


def read_tags(client: Client, image_id: str, key: str = META_KEY) -> dict[str, str] | None:
    # An image of the old format has neither id nor metadata.
    return parse_tags(image_id and client.omap_value(*tags_place(image_id, key)), image_id)


def tags_place(image_id: str, key: str) -> tuple[str, str]:
    """The object and the omap key. Tags are read from there, since `rbd image-meta` hangs on a full pool."""
    return f"rbd_header.{image_id}", f"metadata_{key}"


def parse_tags(text: str, image_id: str) -> dict[str, str] | None:
    try:
        stored = json.loads(text)
        return dict(stored["tags"]) if stored["image_id"] == image_id else None
    except (ValueError, TypeError, KeyError):
        return None


def write_tags(client: Client, image: Image, tags: Mapping[str, str], key: str = META_KEY) -> None:
    stored = json.dumps({"image_id": image.id, "tags": dict(tags)})
    client.rbd("image-meta", "set", f"--image={image.name}", key, stored)
