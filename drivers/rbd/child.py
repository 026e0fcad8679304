"""A program for Ceph's own Python, which may be as old as 3.6. It makes the reads that no command can make in bulk.

It takes the arguments that Ceph's commands take, and a request as JSON on each line of its input. Each answer is
JSON after its length in 8 bytes. A length of 0 only shows that the work goes on. It writes nothing to the cluster.
"""

import argparse
import collections
import errno
import json
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import rados
import rbd

#: The same as in Ceph's commands, by default.
_READS_AT_ONCE = 10
_READ_BYTES = 4 << 20
#: So many objects are looked up at once.
_BATCH_OBJECTS = 256
#: One call for an image's diff covers so many objects. Each call loads the whole object map.
_DIFF_OBJECTS = 16384
#: Listing so many of a pool's objects costs about as much as looking one up by name.
_LISTED_PER_LOOKUP = 10
_OUTPUT = os.fdopen(os.dup(1), "wb")


def main() -> None:
    # Nothing that a library prints may get among an image's bytes.
    os.dup2(2, 1)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for spellings in ("--pool", "--namespace", "--conf -c", "--cluster", "--id --user -i --name -n"):
        parser.add_argument(*spellings.split(), default="")
    # The commands take a user or a configuration file from CEPH_ARGS too, but the library doesn't.
    given, settings = parser.parse_known_args(os.environ.get("CEPH_ARGS", "").split() + sys.argv[1:])
    user = re.sub(r"^client\.", "", given.id) or None
    cluster = rados.Rados(rados_id=user, clustername=given.cluster or "ceph", conffile=given.conf)
    cluster.conf_parse_env()
    cluster.conf_parse_argv(settings)
    with cluster, _open_pool(cluster, given.pool, given.namespace) as pool:
        for line in sys.stdin:
            request = json.loads(line)
            if "keys" in request:
                _answer(_values(pool, request["keys"]))
            else:
                _send_image(cluster, pool, request["image_id"], request["snapshot_id"])


def _open_pool(cluster: Any, name: str, namespace: str) -> Any:
    pool = cluster.open_ioctx(name)
    pool.set_namespace(namespace)
    return pool


def _answer(value: object) -> None:
    text = json.dumps(value).encode()
    _send(len(text).to_bytes(8, "big") + text)


def _show_progress() -> None:
    _send(bytes(8))


def _send(data: bytes) -> None:
    _OUTPUT.write(data)
    _OUTPUT.flush()


def _values(pool: Any, keys: "list[list[str]]") -> "list[str | None]":
    """For each object and omap key: the value, "" without that key, and None without that object."""

    def read(object_and_key: "list[str]") -> "str | None":
        name, key = object_and_key
        with rados.ReadOpCtx() as operation:
            found, _ = pool.get_omap_vals_by_keys(operation, (key,))
            try:
                pool.operate_read_op(operation, name)
            except rados.ObjectNotFound:
                return None
            return str((dict(found).get(key) or b"").decode(errors="replace"))

    values: list[str | None] = []
    with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
        for first in range(0, len(keys), _BATCH_OBJECTS):
            values += threads.map(read, keys[first : first + _BATCH_OBJECTS])
            _show_progress()
    return values


def _send_image(cluster: Any, pool: Any, image_id: str, snapshot_id: "int | None") -> None:
    """Answer with its size and the ranges that may hold data, and then send the bytes of those ranges in order."""
    # Read-only, so it is no watcher and takes no lock.
    with rbd.Image(pool, image_id=image_id, read_only=True) as image:
        if snapshot_id is not None:
            image.set_snap_by_id(snapshot_id)
        # A copy and its verification both skip the holes, so a false hole would lose data unnoticed. A range is
        # therefore a hole only if two sources agree, of which one needs neither the object map nor librbd's diff.
        found = [*_ranges_in_diff(image), *_ranges_of_objects(cluster, pool, image, snapshot_id)]
        ranges = _merged(found, image.size())
        _answer({"size_bytes": image.size(), "ranges": ranges})
        reads: collections.deque[Future[bytes]] = collections.deque()
        with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
            for start, end in ranges:
                for offset in range(start, end, _READ_BYTES):
                    reads.append(threads.submit(_read, image, offset, min(_READ_BYTES, end - offset)))
                    if len(reads) == _READS_AT_ONCE:
                        _send(reads.popleft().result())
            while reads:
                _send(reads.popleft().result())


def _read(image: Any, offset: int, count: int) -> bytes:
    data: bytes = image.read(offset, count)
    if len(data) != count:
        raise OSError(f"the image gave {len(data)} of {count} bytes at {offset}")
    return data


def _ranges_in_diff(image: Any) -> "list[tuple[int, int]]":
    """By librbd, with the parents' data. It goes by the object map where that is valid, and asks the OSDs elsewhere."""
    ranges = []

    def note(offset: int, count: int, exists: bool) -> None:
        if exists:
            ranges.append((offset, offset + count))

    size_bytes, step_bytes = image.size(), _DIFF_OBJECTS * image.stat()["obj_size"]
    for offset in range(0, size_bytes, step_bytes):
        image.diff_iterate(offset, min(step_bytes, size_bytes - offset), None, note, whole_object=True)
        _show_progress()
    return ranges


def _ranges_of_objects(cluster: Any, pool: Any, image: Any, snapshot_id: "int | None") -> "Iterator[tuple[int, int]]":
    """By the objects that the OSDs really have, of the image and of each of its parents."""
    if image.features() & rbd.RBD_FEATURE_MIGRATING:
        # Its source may be anywhere, even outside Ceph.
        yield 0, image.size()
        return
    # Striping spreads one range of the image over a set of so many objects.
    layout, set_objects = image.stat(), image.stripe_count()
    set_bytes = set_objects * layout["obj_size"]
    with cluster.open_ioctx2(image.data_pool_id()) as data_pool:
        data_pool.set_namespace(pool.get_namespace())
        count = -(-image.size() // set_bytes) * set_objects
        for number in _existing_objects(data_pool, image.block_name_prefix() + ".", count, snapshot_id):
            yield number // set_objects * set_bytes, (number // set_objects + 1) * set_bytes
    try:
        spec = image.get_parent_image_spec()
    except rbd.ImageNotFound:
        return
    parent_pool = _open_pool(cluster, spec["pool_name"], spec["pool_namespace"])
    # By ids, since the parent and its snapshot may both be in the trash.
    with parent_pool, rbd.Image(parent_pool, image_id=image.parent_id(), read_only=True) as parent:
        (parent_snapshot_id,) = (each["id"] for each in parent.list_snaps() if each["name"] == spec["snap_name"])
        parent.set_snap_by_id(parent_snapshot_id)
        yield from _ranges_of_objects(cluster, parent_pool, parent, parent_snapshot_id)


def _existing_objects(pool: Any, prefix: str, count: int, snapshot_id: "int | None") -> "Iterator[int]":
    """Their numbers, by a listing of the pool or by a look at each of the `count` names, whichever is less work."""
    if pool.get_stats()["num_objects"] < count * _LISTED_PER_LOOKUP:
        # This includes an object that only snapshots still have.
        for listed, found in enumerate(pool.list_objects()):
            if found.key.startswith(prefix):
                yield int(found.key[len(prefix) :], 16)
            if listed % _BATCH_OBJECTS == 0:
                _show_progress()
        return
    if snapshot_id is not None:
        pool.set_read(snapshot_id)
    for first in range(0, count, _BATCH_OBJECTS):
        numbers = range(first, min(count, first + _BATCH_OBJECTS))
        lookups = {number: pool.aio_stat(f"{prefix}{number:016x}", lambda *_: None) for number in numbers}
        for number, lookup in lookups.items():
            lookup.wait_for_complete_and_cb()
            # After any other error, the read will show what is there.
            if lookup.get_return_value() != -errno.ENOENT:
                yield number
        _show_progress()


def _merged(ranges: "list[tuple[int, int]]", size_bytes: int) -> "list[list[int]]":
    """In order, apart from each other, and within the size."""
    merged: list[list[int]] = []
    for start, end in sorted((start, min(end, size_bytes)) for start, end in ranges if start < size_bytes):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


if __name__ == "__main__":
    main()
