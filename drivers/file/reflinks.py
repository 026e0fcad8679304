"""Files that share blocks, on xfs and btrfs: making them, and counting what they really take.

`st_blocks` counts a shared block for each file, and reading every file's extents is slow. So a reflink gets an empty
marker file, named after its inode and that of the first file of its family, and only those families are scanned.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from capacity.drivers.file import btrfs, tagging
from capacity.drivers.file.folder import Folder
from capacity.model.backend import KIND_TAG

#: What is kept back for extent records, in percent of a volume and of a snapshot that share blocks. Rewriting every
#: block of a volume in random order took 0.5% on xfs, and 8.3% on btrfs.
_MARGINS = {"xfs": (1, 1), "btrfs": (10, 0)}
KINDS = tuple(_MARGINS)
_MARKER = ".capacity-shared-"
_MARKER_NAME = re.compile(rf"{re.escape(_MARKER)}([0-9]+)-([0-9]+)")

_CLONE, _FIEMAP, _XFS_GEOMETRY = 0x40049409, 0xC020660B, 0x8070587C
_GET_XATTR, _SET_XATTR = 0x801C581F, 0x401C5820
_HAS_REFLINK, _HAS_COW_EXTENT_SIZE = 1 << 20, 1 << 16
# Flags, extent size, number of extents, project, and the extent size for copies on write.
_XATTR = struct.Struct("5I8x")
# Start, length, flags, extents found, extents wanted; and for each: offset, place on the disk, length, flags.
_QUERY, _EXTENT = struct.Struct("2Q3I4x"), struct.Struct("3Q16xI12x")
_LAST, _SHARED = 0x1, 0x2000
_EXTENTS_AT_ONCE = 1024


class Sharing(NamedTuple):
    #: The files that were scanned, by inode, and what they take together.
    inodes: frozenset[int] = frozenset()
    allocated_bytes: int = 0
    #: What rewriting them can take beyond their sizes.
    margin_bytes: int = 0


def possible(folder: Folder) -> bool:
    if folder.mount.kind != "xfs":
        return folder.mount.kind in KINDS
    return bool(struct.unpack_from("I", fcntl.ioctl(folder.fd, _XFS_GEOMETRY, bytes(112)), 92)[0] & _HAS_REFLINK)


def margin_percent(folder: Folder) -> int:
    """For a new one and its source together."""
    return sum(_MARGINS[folder.mount.kind])


def clone(folder: Folder, source_name: str, fd: int) -> None:
    """Give the open file the other's data, as it is at one moment."""
    os.ftruncate(fd, 0)
    with open(folder.open(source_name, os.O_RDONLY), "rb", buffering=0) as source:
        if folder.mount.kind == "btrfs":
            btrfs.set_nocow(fd, btrfs.is_nocow(source.fileno()))
        else:
            for each in (source.fileno(), fd):
                _copy_single_blocks(each)
        # The marker comes first, so that no report counts the shared blocks twice.
        families, first = _families(folder), os.fstat(source.fileno()).st_ino
        unmark(folder, fd, families)
        os.close(folder.open(f"{_MARKER}{os.fstat(fd).st_ino}-{families.get(first, first)}", os.O_WRONLY | os.O_CREAT))
        fcntl.ioctl(fd, _CLONE, source.fileno())


def _copy_single_blocks(fd: int) -> None:
    """By default xfs sets aside 32 blocks around each write to a shared one, and keeps them."""
    flags, *rest, _ = _XATTR.unpack(fcntl.ioctl(fd, _GET_XATTR, bytes(_XATTR.size)))
    fcntl.ioctl(fd, _SET_XATTR, _XATTR.pack(flags | _HAS_COW_EXTENT_SIZE, *rest, os.fstatvfs(fd).f_bsize))


def unmark(folder: Folder, fd: int, families: Mapping[int, int] | None = None) -> bool:
    """For a file that is going. While it is open, its inode can't be another's. Returns whether it was in a family."""
    families = _families(folder) if families is None else families
    if (inode := os.fstat(fd).st_ino) in families:
        with suppress(FileNotFoundError):
            os.unlink(folder.at(f"{_MARKER}{inode}-{families[inode]}"))
    return inode in families or inode in families.values()


def _families(folder: Folder) -> dict[int, int]:
    names = folder.names() if folder.mount.kind in KINDS else ()
    markers = (_MARKER_NAME.fullmatch(name) for name in names if name.startswith(_MARKER))
    return {int(marker[1]): int(marker[2]) for marker in markers if marker}


def measure(folder: Folder, files: Mapping[int, tuple[str, os.stat_result]]) -> Sharing:
    """`files` has each name and status by inode. One that can't be read counts as having nothing yet."""
    members: dict[int, set[int]] = {}
    for inode, first in _families(folder).items():
        members.setdefault(first, set()).update(each for each in (inode, first) if each in files)
    inodes = frozenset(inode for family in members.values() if len(family) > 1 for inode in family)
    own_bytes = margin_bytes = writable_bytes = 0
    shared: list[tuple[int, int]] = []
    for name, found in map(files.__getitem__, inodes):
        with suppress(OSError), open(folder.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            extents = list(_extents(file.fileno(), found.st_size))
            places = [(start, start + length) for start, length, is_shared in extents if is_shared]
            own_bytes += sum(length for _, length, is_shared in extents if not is_shared)
            shared += places
            snapshot = is_snapshot(folder, name)
            # Even if it shares nothing now: a revert would make it do so again.
            margin_bytes += found.st_size * _MARGINS[folder.mount.kind][snapshot] // 100
            if folder.mount.kind == "btrfs" and not snapshot:
                writable_bytes += sum(end - start for start, end in places)
    union_bytes = _union_bytes(shared)
    # On btrfs, every write to an extent is copied for as long as another file has any part of that extent.
    promised_bytes = sum(end - start for start, end in shared) - union_bytes
    return Sharing(inodes, own_bytes + union_bytes, margin_bytes + max(0, writable_bytes - promised_bytes))


def is_snapshot(folder: Folder, name: str) -> bool:
    return (tagging.read(folder, name) or {}).get(KIND_TAG) == "snapshot"


def _extents(fd: int, size_bytes: int) -> Iterator[tuple[int, int, bool]]:
    """Each one's place on the disk, its length within the file, and whether it is shared."""
    answer, offset = bytearray(_QUERY.size + _EXTENTS_AT_ONCE * _EXTENT.size), 0
    while offset < size_bytes:
        _QUERY.pack_into(answer, 0, offset, size_bytes - offset, 0, 0, _EXTENTS_AT_ONCE)
        fcntl.ioctl(fd, _FIEMAP, answer)
        if not (count := _QUERY.unpack_from(answer)[3]):
            return
        for start, place, length, flags in _EXTENT.iter_unpack(
            answer[_QUERY.size : _QUERY.size + count * _EXTENT.size]
        ):
            # After a write in between, the first may begin before where the last answer ended.
            seen = max(0, offset - start)
            yield place + seen, max(0, min(length, size_bytes - start) - seen), bool(flags & _SHARED)
            offset = size_bytes if flags & _LAST else start + length


def _union_bytes(places: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(places):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
