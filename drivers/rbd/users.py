"""Who uses an image, told apart from what Ceph's own features add to it."""

import re
import shlex

from capacity.drivers.rbd import snapshots
from capacity.drivers.rbd.client import Client
from capacity.drivers.rbd.images import Image
from capacity.errors import VolumeInUse

#: The id of a lock that the exclusive-lock feature took. Any other was taken with `rbd lock add`.
_AUTOMATIC = "auto "


def watchers(client: Client, image: Image) -> list[str]:
    """The addresses of the clients that have it open, but for rbd-mirror daemons."""
    found = client.rbd_json("status", f"--image={image.name}")["watchers"]
    daemons = []
    if found and image.info.get("mirroring", {}).get("state", "disabled") != "disabled":
        # As librbd tells them apart.
        daemons = re.findall(r"\bclient\.(\d+)", client.watchers_of("rbd_mirroring"))
    return [each["address"] for each in found if str(each["client"]) not in daemons]


def _locks(client: Client, image: Image) -> list[dict[str, str]]:
    return list(client.rbd_json("lock", "list", f"--image={image.name}"))


def use(client: Client, image: Image, snapshots_count: bool = True) -> str | None:
    """How it is in use, if it is. The ledger knows of our own snapshots."""
    if snapshots_count and image.info["snapshot_count"]:
        # With those that were removed but still have clones. Mirroring's own go with the image.
        found = snapshots.rows(client, image.id)
        if any(each["namespace"]["type"] != "mirror" and not snapshots.is_ours(each) for each in found):
            return "has snapshots or clones"
    if addresses := watchers(client, image):
        return f"is open on {addresses[0]}"
    if locks := [each for each in _locks(client, image) if not each["id"].startswith(_AUTOMATIC)]:
        return f"has the lock {locks[0]['id']!r} of {locks[0]['locker']}: see `rbd lock remove`"
    return None


def require_removable(client: Client, image: Image) -> None:
    spec, info = client.spec(image.name), image.info
    if "migrating" in image.features:
        raise VolumeInUse(f"{spec} is in a live migration: end that with `rbd migration commit` or `abort`")
    if info.get("mirroring", {}).get("primary") is False:
        raise VolumeInUse(f"{spec} is mirrored, and not primary here: promote it, or delete it where it is primary")
    if group := info.get("group"):
        remedy = shlex.join(["rbd", "group", "image", "remove", group, spec])
        raise VolumeInUse(f"{spec} belongs to the group {group}: take it out with `{remedy}`")
    if how := use(client, image):
        raise VolumeInUse(f"{spec} {how}")


def require_no_lost_writer(client: Client, image: Image) -> None:
    """A client that has lost its watch may write on unseen, and one that crashed may have writes in its own cache."""
    spec = client.spec(image.name)
    cache = client.rbd_json("status", f"--image={image.name}").get("persistent_cache", {})
    if "dirty-cache" in image.features or cache.get("clean") is False:
        raise VolumeInUse(f"{spec} has writes in a client's cache: run `rbd persistent-cache flush` on that client")
    if locks := _locks(client, image):
        lock = locks[0]
        remedy = shlex.join(["rbd", "lock", "remove", spec, lock["id"], lock["locker"]])
        raise VolumeInUse(f"{spec} is locked by {lock['address']}; if that client is dead, run `{remedy}`")
