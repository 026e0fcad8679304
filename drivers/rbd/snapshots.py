"""Our snapshots of an image, and those that Ceph keeps after their delete, for as long as they have clones."""

import re
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd import images
from capacity.drivers.rbd.client import COMMANDS_AT_ONCE, Client, is_absent
from capacity.drivers.rbd.images import Image
from capacity.errors import AccessDenied, BackendError, VolumeInUse
from capacity.model import BackendVolume

#: Before the core's name. A revert puts a suffix after that. It is also the key of its tags in the image's metadata.
PREFIX = "capacity."
#: Before a clone's name: the snapshot that a clone of a volume is made from, and that is removed at once.
FOR_CLONE = "capacity-clone."
#: An object with a key IMAGE_ID.SNAPSHOT_ID for each that was deleted with clones. No listing of a pool shows those.
_KEPT = "capacity.kept"
_NAME = re.compile(rf"{re.escape(PREFIX)}([a-z0-9-]+)(?:\.[0-9a-f]+)?")


class Snapshot(NamedTuple):
    image: Image
    #: Its name in RBD, and not the core's.
    name: str
    id: int
    size_bytes: int


def core_name(name: str) -> str | None:
    """None unless it is one of ours."""
    return found[1] if (found := _NAME.fullmatch(name)) else None


def is_ours(row: Any) -> bool:
    """For a row of `rbd snap list --all`."""
    return str(row["namespace"].get("original_name", row["name"])).startswith((PREFIX, FOR_CLONE))


def rows(client: Client, image_id: str) -> list[Any]:
    """All of an image's snapshots, of every kind. Empty if the image has gone."""
    try:
        return list(client.rbd_json("snap", "list", "--all", f"--image-id={image_id}"))
    except CommandFailed as error:
        if is_absent(error):
            return []
        raise


def on_image(client: Client, image: Image, backend_name: str) -> Snapshot | None:
    found = (row for row in rows(client, image.id) if core_name(row["name"]) == backend_name)
    return next((Snapshot(image, row["name"], row["id"], row["size"]) for row in found), None)


def existing(client: Client, snapshot: BackendVolume) -> Snapshot:
    if found := on_image(client, images.existing(client, str(snapshot.origin)), snapshot.backend_name):
        return found
    raise BackendError(f"there is no snapshot {location(client, snapshot)}")


def own(client: Client, snapshot: BackendVolume) -> Snapshot:
    found = existing(client, snapshot)
    _require_own(client, found.image, snapshot)
    return found


def _require_own(client: Client, image: Image, snapshot: BackendVolume) -> None:
    tags = images.read_tags(client, image.id, PREFIX + snapshot.backend_name)
    if tags is not None and not snapshot.owns(tags):
        raise BackendError(f"{location(client, snapshot)} is someone else's snapshot, and was left alone")


def location(client: Client, snapshot: BackendVolume) -> str:
    return f"{client.spec(str(snapshot.origin))}@{PREFIX}{snapshot.backend_name}"


def tag(client: Client, image: Image, backend_name: str, tags: Mapping[str, str]) -> None:
    images.write_tags(client, image, tags, PREFIX + backend_name)


def take(client: Client, image: Image, name: str) -> None:
    """One that exists already stays as it is."""
    try:
        client.rbd("snap", "create", f"--image={image.name}", f"--snap={name}")
    except CommandFailed as error:
        if "(17) " not in error.stderr:
            raise


def drop(client: Client, image_name: str, name: str) -> None:
    """One that has gone already is no error. One that has clones only moves to the image's trash namespace."""
    try:
        client.rbd("snap", "remove", "--no-progress", f"--image={image_name}", f"--snap={name}")
    except CommandFailed as error:
        if "protected" in error.stderr:
            raise VolumeInUse(f"{client.spec(image_name)}@{name} is protected: see `rbd snap unprotect`") from error
        if "(2) " not in error.stderr:
            raise


def rename(client: Client, snapshot: Snapshot, backend_name: str, single_use: bool) -> Snapshot:
    name = PREFIX + backend_name + (f".{secrets.token_hex(8)}" if single_use else "")
    if name != snapshot.name:
        old = f"--image={snapshot.image.name}", f"--snap={snapshot.name}"
        client.rbd("snap", "rename", *old, *client.destination(snapshot.image.name), f"--dest-snap={name}")
    return snapshot._replace(name=name)


def remove(client: Client, snapshot: BackendVolume, pool_is_full: bool) -> bool:
    """Returns whether Ceph keeps it for its clones."""
    if (image := images.find(client, str(snapshot.origin))) is None:
        return False
    if found := on_image(client, image, snapshot.backend_name):
        _require_own(client, image, snapshot)
        # A write to a full pool would wait for ever, and there nothing can be overbooked.
        if not pool_is_full:
            client.rados("setomapval", _KEPT, f"{image.id}.{found.id}", "")
        drop(client, image.name, found.name)
    left = rows(client, image.id)
    if any(core_name(row["name"]) == snapshot.backend_name for row in left):
        raise BackendError(f"{location(client, snapshot)} was renamed by a revert while it was being removed")
    if not pool_is_full:
        forget_freed(client, image.id)
        # A repeat finds no such key. One that stays does no harm, since no snapshot gets that name again.
        with suppress(CommandFailed):
            client.rbd("image-meta", "remove", f"--image={image.name}", PREFIX + snapshot.backend_name)
    return any(core_name(row["namespace"].get("original_name", "")) == snapshot.backend_name for row in left)


def forget_freed(client: Client, image_id: str, all_of_them: bool = False) -> None:
    """Drop the keys of an image's snapshots that are gone for good."""
    if keys := [key for key in client.keys_of(_KEPT) if key.startswith(f"{image_id}.")]:
        there = set() if all_of_them else {f"{image_id}.{row['id']}" for row in rows(client, image_id)}
        for key in (key for key in keys if key not in there):
            client.rados("rmomapkey", _KEPT, key)


def kept_bytes(client: Client) -> int:
    """The sizes of those that Ceph keeps. Each can still come to hold that much, as its image is rewritten."""

    def of_image(image_id: str) -> int:
        hidden = (row for row in rows(client, image_id) if row["namespace"]["type"] == "trash")
        return sum(row["size"] for row in hidden if f"{image_id}.{row['id']}" in keys)

    keys = set(client.keys_of(_KEPT))
    with ThreadPoolExecutor(COMMANDS_AT_ONCE) as threads:
        return sum(threads.map(of_image, {key.partition(".")[0] for key in keys}))


def depth(client: Client, image: Image, most: int) -> int:
    """How many parents it has, counted up to `most`."""
    info = image.info
    for count in range(most):
        if not (parent := info.get("parent")):
            return count
        try:
            there = replace(client, pool=parent["pool"], namespace=parent.get("pool_namespace", ""))
            info = there.rbd_json("info", f"--image-id={parent['id']}")
        except AccessDenied:
            return count + 1
    return most
