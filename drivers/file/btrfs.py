"""What btrfs needs: files that are rewritten in place, a commit before it counts, and a look at its quota groups."""

import errno
import fcntl
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path

from capacity.drivers.file.disk import Disk

#: The inode number of every subvolume's top folder.
SUBVOLUME_INODE = 256
_SYNC, _INO_LOOKUP, _TREE_SEARCH = 0x9408, 0xD0009412, 0xD0009411
_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602
_NOCOW, _COMPRESSION = 0x00800000, 0x00000404
_QUOTA_TREE, _RELATION = 8, 246
_IOCTL_BYTES = 4096
_LAST = (1 << 64) - 1
# The tree; the least and most of object, offset, transaction and type; the number of items.
_SEARCH = struct.Struct("7Q3I36x")
# The transaction, object, offset, type and length of an item that was found.
_ITEM = struct.Struct("3Q2I")
_LEVEL_SHIFT = 48


def commit(disk: Disk) -> None:
    with disk.opened() as fd:
        fcntl.ioctl(fd, _SYNC)


def _flags(fd: int) -> int:
    return int(struct.unpack_from("I", fcntl.ioctl(fd, _GET_FLAGS, bytes(8)))[0])


def is_nocow(fd: int) -> bool:
    return bool(_flags(fd) & _NOCOW)


def set_nocow(fd: int, wanted: bool = True) -> None:
    """On an empty file. Otherwise each rewrite takes new blocks, and keeps the old ones while part of them is live."""
    # A file inherits compression from its folder, and can't lose that and gain NOCOW in one call.
    plain = _flags(fd) & ~_COMPRESSION
    for flags in (plain, plain | _NOCOW) if wanted else (_flags(fd) & ~_NOCOW,):
        fcntl.ioctl(fd, _SET_FLAGS, struct.pack("I4x", flags))


def quotas(disk: Disk, fd: int) -> Iterator[tuple[int, bool]]:
    """For each limit on the folder's subvolume: the bytes left, and whether it is the subvolume's own."""
    groups = Path("/sys/fs/btrfs", str(uuid.UUID(disk.own_id())), "qgroups")
    if not groups.is_dir():
        return
    lookup = bytearray(struct.pack("QQ", 0, SUBVOLUME_INODE).ljust(_IOCTL_BYTES, b"\0"))
    fcntl.ioctl(fd, _INO_LOOKUP, lookup)
    (subvolume,) = struct.unpack_from("Q", lookup)
    try:
        above = [groups / "{}_{}".format(*divmod(each, 1 << _LEVEL_SHIFT)) for each in _groups_above(fd, subvolume)]
    except OSError as error:
        if error.errno != errno.EPERM:
            raise
        # Only root may ask which groups the subvolume is in, so for others it may be in any.
        above = list(groups.glob("[1-9]*_*"))
    own = groups / f"0_{subvolume}"
    for group in filter(Path.is_dir, [own, *above]):
        for measure in ("referenced", "exclusive"):
            if limit := int((group / f"max_{measure}").read_text()):
                yield limit - int((group / measure).read_text()), group == own


def _groups_above(fd: int, group: int) -> Iterator[int]:
    # A relation is stored both ways, and a parent has the higher number.
    key = (_QUOTA_TREE, group, group, group + 1, _LAST, 0, _LAST, _RELATION, _RELATION, _IOCTL_BYTES)
    search = bytearray(_SEARCH.pack(*key).ljust(_IOCTL_BYTES, b"\0"))
    fcntl.ioctl(fd, _TREE_SEARCH, search)
    for number in range(_SEARCH.unpack_from(search)[-1]):
        parent = _ITEM.unpack_from(search, _SEARCH.size + number * _ITEM.size)[2]
        yield parent
        yield from _groups_above(fd, parent)
