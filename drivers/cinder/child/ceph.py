"""The pool behind Cinder's RBD driver, through that driver's own connection.

Its delete succeeds when it has only moved an image to the trash or renamed it, and it never removes a renamed one.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from .failures import Busy, Refused
from .storage import Storage, seen

_GIB = 1 << 30
#: How Cinder marks a deleted image that still has clones, and the snapshot that each of them hangs from.
_DELETED, _FOR_CLONE = ".deleted", ".clone_snap"
_MAX_DEPTH = 64


class Ceph(Storage):
    kind = "rbd"

    def __init__(self, driver: Any) -> None:
        super().__init__(driver)
        self._rbd, self._pool = driver.rbd, driver.configuration.rbd_pool
        # Or its thread would purge the pool's whole trash, whoever put an image there.
        driver.configuration.enable_deferred_deletion = False

    @contextmanager
    def _connected(self) -> Iterator[tuple[Any, Any]]:
        cluster, pool = self.driver._connect_to_rados()
        try:
            yield cluster, pool
        finally:
            self.driver._disconnect_from_rados(cluster, pool)

    def storage_id(self, pool: str) -> str:
        with self._connected() as (cluster, _):
            return f"rbd:{cluster.get_fsid()}:{cluster.pool_lookup(self._pool)}"

    def keeps(self, name: str) -> bool:
        with self._connected() as (_, pool):
            return name + _DELETED in self._rbd.RBD().list(pool)

    def stats(self) -> dict[str, Any]:
        """The driver rounds its figures, mixes the quota into them, and leaves out the trash."""
        report = super().stats()[""]
        with self._connected() as (cluster, pool):
            if (elsewhere := cluster.conf_get("rbd_default_data_pool")) not in (None, "", self._pool):
                raise Refused(f"ceph.conf sends the images' data to the pool {elsewhere}, which isn't measured")
            osd_map, crush, usage = (_ask(cluster, each) for each in ("osd dump", "osd crush dump", "df"))
            rbd, provisioned = self._rbd.RBD(), 0
            for entry in [*rbd.list2(pool), *self._trash(pool)]:
                with suppress(self._rbd.ImageNotFound):
                    image = self._rbd.Image(pool, image_id=entry["id"], read_only=True)
                    with image:
                        provisioned += image.size()
        (own,) = (each for each in osd_map["pools"] if each["pool_name"] == self._pool)
        (figures,) = (each["stats"] for each in usage["pools"] if each["name"] == self._pool)
        report |= {
            "free_capacity_gb": figures["max_avail"] / _GIB,
            "total_capacity_gb": (figures["max_avail"] + figures["stored"]) / _GIB,
            "provisioned_capacity_gb": provisioned / _GIB,
            "quota_gb": own["quota_max_bytes"] / _GIB or None,
            "storage_id": f"rbd:{osd_map['fsid']}:{own['pool']}",
            "ceph": {"fsid": osd_map["fsid"], "pool": own, "pools": osd_map["pools"], "crush": crush},
            "shared": True,
        }
        return {"": report}

    def listing(self) -> list[Any]:
        found = []
        with self._connected() as (_, pool):
            for name in (each for each in self._rbd.RBD().list(pool) if not each.endswith(_DELETED)):
                with suppress(self._rbd.ImageNotFound), self._rbd.Image(pool, name, read_only=True) as image:
                    found.append(seen(name, image.size()))
                    found += [seen(each["name"], each["size"], name) for each in _snapshots(image)]
        return found

    def look(self, item: Any) -> Any:
        name = (item["parent"] or item)["location"]
        with self._connected() as (_, pool), suppress(self._rbd.ImageNotFound):
            # Read-only, it is no watcher itself.
            with self._rbd.Image(pool, name, read_only=True) as image:
                snapshots = {each["name"]: each["size"] for each in _snapshots(image)}
                if not item["parent"]:
                    busy = "is open" if list(image.watchers_list()) else None
                    return seen(name, image.size(), busy=busy, snapshots=list(snapshots))
            if item["location"] in snapshots:
                return seen(item["location"], snapshots[item["location"]], name)
        return None

    def remove(self, item: Any, ours: list[str], delete: Callable[[], None]) -> None:
        name = item["location"]
        with self._connected() as (cluster, pool):
            if item["parent"]:
                self._flatten_clones(cluster, pool, item["parent"]["location"], name, ours)
                delete()
                return
            parent = self._drop_unused_snapshots(pool, name) or item["source"]
            delete()
            # The driver takes an image that it can't open for gone, though a killed call has left it half done.
            if name in self._rbd.RBD().list(pool):
                with suppress(self._rbd.ImageNotFound):
                    self._rbd.RBD().remove(pool, name)
                if name in self._rbd.RBD().list(pool):
                    raise Refused(f"{name} can't be opened or removed")
            self._empty_trash_of(pool, name)
            self._release(pool, parent)

    def _flatten_clones(self, cluster: Any, pool: Any, name: str, snapshot: str, ours: list[str]) -> None:
        """The driver would flatten anyone's, and succeed only if it is set to try twice."""
        clones = []
        with suppress(self._rbd.ImageNotFound), self._rbd.Image(pool, name, snapshot, read_only=True) as image:
            clones = list(image.list_children2())
        for clone in clones:
            known = clone["image"] in ours or clone["image"].endswith(_DELETED)
            if clone["pool"] != self._pool or clone["trash"] or not known:
                raise Busy(f"{name}@{snapshot} has the clone {clone['pool']}/{clone['image']}, which is not ours")
        if clones and (reason := self._no_room_to_copy(cluster, pool, name, snapshot, len(clones))):
            raise Busy(f"{name}@{snapshot} has clones that would have to be flattened, and {reason}")
        for clone in clones:
            with self._rbd.Image(pool, clone["image"]) as image:
                image.flatten()

    def check_clone(self, source: Any) -> None:
        options, name = self.driver.configuration, (source["parent"] or source)["location"]
        with self._connected() as (cluster, pool):
            if source["parent"]:
                copies, snapshot = options.rbd_flatten_volume_from_snapshot, source["location"]
            else:
                depth = self.driver._get_clone_depth(SimpleNamespace(ioctx=pool), name)
                copies, snapshot = depth >= options.rbd_max_clone_depth, None
            if copies and (reason := self._no_room_to_copy(cluster, pool, name, snapshot, 1)):
                raise Refused(f"the driver would flatten this clone of {name}, and {reason}")

    def _no_room_to_copy(self, cluster: Any, pool: Any, name: str, snapshot: str | None, times: int) -> str | None:
        """The ledger has no claim for what a flatten writes, and Ceph's figures trail. So it may take only half."""
        extents: list[int] = []
        with self._rbd.Image(pool, name, snapshot, read_only=True) as image:
            image.diff_iterate(0, image.size(), None, lambda _, size, __: extents.append(size), whole_object=True)
        (figures,) = (each["stats"] for each in _ask(cluster, "df")["pools"] if each["name"] == self._pool)
        (own,) = (each for each in _ask(cluster, "osd dump")["pools"] if each["pool_name"] == self._pool)
        free = figures["max_avail"]
        if own["quota_max_bytes"]:
            free = min(free, max(0, own["quota_max_bytes"] - figures["stored"]))
        if 2 * (needed := times * sum(extents)) <= free:
            return None
        return f"that writes up to {needed / _GIB:.3g} GB, which is over half of the {free / _GIB:.3g} GB that are free"

    def _drop_unused_snapshots(self, pool: Any, name: str) -> str | None:
        """Those that were taken for a clone which has gone. Returns the image's parent, if it is in this pool."""
        with suppress(self._rbd.ImageNotFound), self._rbd.Image(pool, name) as image:
            for snapshot in [each["name"] for each in image.list_snaps() if each["name"].endswith(_FOR_CLONE)]:
                image.set_snap(snapshot)
                clones = list(image.list_children2())
                image.set_snap(None)
                if not clones:
                    if image.is_protected_snap(snapshot):
                        image.unprotect_snap(snapshot)
                    image.remove_snap(snapshot)
            parent_pool, parent, _ = image.parent_info()
            return str(parent) if parent_pool == self._pool else None
        return None

    def _trash(self, pool: Any) -> Any:
        with suppress(IndexError):
            return list(self._rbd.RBD().trash_list(pool))
        # Ceph 16's module fails so on a parent that is kept there. The command is slower.
        words = ("rbd", "trash", "list", "--all", "--long", "--format=json", f"--pool={self._pool}")
        return json.loads(self.driver._execute(*words, *self.driver._ceph_args())[0])

    def _empty_trash_of(self, pool: Any, name: str) -> None:
        rbd = self._rbd.RBD()
        for entry in [each for each in self._trash(pool) if each["name"] == name]:
            if entry["source"] not in ("USER", "USER_PARENT"):
                raise Refused(f"{name} is in the pool's trash, for {entry['source']}")
            try:
                rbd.trash_remove(pool, entry["id"], force=True)
            except (self._rbd.ImageHasSnapshots, self._rbd.ImageBusy):
                rbd.trash_restore(pool, entry["id"], name)
                raise Busy(f"{name} has a snapshot or a user, so it was taken out of the trash again") from None

    def _release(self, pool: Any, parent: str | None) -> None:
        """Remove each deleted ancestor whose last clone has gone."""
        for _ in range(_MAX_DEPTH):
            if not parent:
                return
            name = parent.removesuffix(_DELETED)
            self._drop_unused_snapshots(pool, name)
            parent = self._drop_unused_snapshots(pool, name + _DELETED)
            try:
                self._rbd.RBD().remove(pool, name + _DELETED)
            except (self._rbd.ImageNotFound, self._rbd.ImageHasSnapshots, self._rbd.ImageBusy):
                return
            self._empty_trash_of(pool, name + _DELETED)


def _snapshots(image: Any) -> list[Any]:
    return [each for each in image.list_snaps() if not each["name"].endswith(_FOR_CLONE)]


def _ask(cluster: Any, command: str) -> Any:
    status, output, message = cluster.mon_command(json.dumps({"prefix": command, "format": "json"}), b"")
    if status:
        raise Refused(f"`ceph {command}` failed: {message}")
    return json.loads(output)
