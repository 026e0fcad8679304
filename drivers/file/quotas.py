"""The limits that a filesystem sets on a folder, below its own free space."""

import ctypes
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from capacity.drivers.file import btrfs
from capacity.drivers.file.folder import MARKER, Folder

_MAX_FOLDERS_SEARCHED = 1000
_LIBC = ctypes.CDLL(None)
_QUOTACTL_FD, _GET_QUOTA = 443, 0x80000700
_USER, _GROUP = 0, 1
# The hard and the soft limit in KiB, and the bytes in use.
_DQBLK = struct.Struct("3Q48x")


class Quota(NamedTuple):
    left_bytes: int
    #: No other pool draws on it, as far as can be seen.
    alone: bool


def quotas(folder: Folder, group_id: int) -> Iterator[Quota]:
    if folder.mount.kind == "btrfs":
        for left_bytes, own in btrfs.quotas(folder.disk, folder.fd):
            yield Quota(left_bytes, own and _is_alone(folder, lambda top: top.stat().st_ino == btrfs.SUBVOLUME_INODE))
    elif folder.mount.kind in ("xfs", "ext4"):
        yield from _of_project(folder)
    if folder.mount.traits.local:
        yield from _of_owner(folder, _USER, os.geteuid() or os.fstat(folder.fd).st_uid)
        yield from _of_owner(folder, _GROUP, folder.group_of_new_files() if group_id == -1 else group_id)


def _of_project(folder: Folder) -> Iterator[Quota]:
    """Asked about a project's folder, the kernel gives the quota. Asked about a file in it, it gives the disk."""
    inside = os.fstatvfs(folder.fd)

    def is_top(path: Path) -> bool:
        return str(path) != folder.mount.point and os.statvfs(path.parent).f_blocks != inside.f_blocks

    if inside.f_blocks != folder.whole_disk().f_blocks:
        yield Quota(inside.f_bavail * inside.f_frsize, _is_alone(folder, is_top))


def _of_owner(folder: Folder, kind: int, owner: int) -> Iterator[Quota]:
    answer = ctypes.create_string_buffer(_DQBLK.size)
    # Root has no limits. The call fails where quotas are off.
    if owner and not _LIBC.syscall(_QUOTACTL_FD, folder.fd, ctypes.c_uint(_GET_QUOTA | kind), owner, answer):
        *limits_kib, used_bytes = _DQBLK.unpack(answer.raw)
        yield from (Quota(limit * 1024 - used_bytes, alone=False) for limit in limits_kib if limit)


def _is_alone(folder: Folder, is_top: Callable[[Path], bool]) -> bool:
    """Whether all of the tree that the quota covers can be seen from here, and holds no other pool."""
    here = Path(folder.at("")).resolve()
    visible = (path for path in (here, *here.parents) if path.is_relative_to(folder.mount.point))
    if not (top := next(filter(is_top, visible), None)):
        return False
    device, tree = os.fstat(folder.fd).st_dev, os.walk(top, onerror=_raise)
    try:
        for path, subfolders, files in itertools.islice(tree, _MAX_FOLDERS_SEARCHED):
            if MARKER in files and Path(path) != here:
                return False
            # Mounts and other subvolumes are not under this quota.
            subfolders[:] = [name for name in subfolders if os.lstat(Path(path, name)).st_dev == device]
        return next(tree, None) is None
    except OSError:
        return False


def _raise(error: OSError) -> None:
    """By default `os.walk` passes over a folder that it can't read, and that may be another pool."""
    if not isinstance(error, FileNotFoundError):
        raise error
