"""A volume's file: whose it is, preallocating it, and removing it."""

import ctypes
import errno
import fcntl
import os
from contextlib import suppress

from capacity.drivers.file import locks, reflinks, tagging
from capacity.drivers.file.folder import Folder, partial_name
from capacity.errors import BackendError
from capacity.model import BackendVolume
from capacity.units import GIB, MIB

_LIBC = ctypes.CDLL(None, use_errno=True)
_KEEP_SIZE = 0x01


def require_file(folder: Folder, name: str) -> None:
    if not folder.has_file(name):
        why = "is not a regular file" if folder.stat(name) else "does not exist"
        raise BackendError(f"{folder.location(name)} {why}")


def require_own(folder: Folder, volume: BackendVolume, name: str | None = None) -> None:
    """The file of that name, by default the volume's own, must have the volume's tags."""
    require_file(folder, name := name or volume.backend_name)
    if not tagging.is_own(tagging.read(folder, name), volume):
        raise not_own(folder, name)


def not_own(folder: Folder, name: str) -> BackendError:
    return BackendError(f"{folder.location(name)} is someone else's file, and was left alone")


def is_named(folder: Folder, name: str, fd: int) -> bool:
    found = folder.stat(name)
    return found is not None and os.path.samestat(found, os.fstat(fd))


def unlink(folder: Folder, name: str, fd: int, may_truncate: bool = True) -> bool:
    """Returns whether it may have shared blocks."""
    os.unlink(folder.at(name))
    return free(folder, fd, may_truncate)


def free(folder: Folder, fd: int, may_truncate: bool) -> bool:
    """For an open file that has just lost a name. Returns whether it may have shared blocks."""
    if folder.mount.kind not in reflinks.KINDS or os.fstat(fd).st_nlink:
        return False
    if may_truncate and folder.mount.kind == "xfs":
        # xfs frees an unlinked file in the background, and a truncated one at once.
        os.ftruncate(fd, 0)
    return reflinks.unmark(folder, fd)


def fill_holes(fd: int) -> None:
    """Preallocate a file that is being written. Where `posix_fallocate` can't, it writes zeros, which would race."""
    offset, size_bytes, step_bytes = 0, os.fstat(fd).st_size, GIB
    while offset < size_bytes:
        span = ctypes.c_int64(offset), ctypes.c_int64(min(step_bytes, size_bytes - offset))
        if not _LIBC.fallocate64(fd, _KEEP_SIZE, *span):
            offset += step_bytes
        elif (number := ctypes.get_errno()) == errno.ENOSPC and step_bytes > MIB:
            # xfs wants the whole range to be free, even where most of it is allocated.
            step_bytes //= 4
        else:
            raise OSError(number, os.strerror(number))
    os.fsync(fd)


def remove_partial(folder: Folder, name: str) -> None:
    partial = partial_name(name)
    with suppress(FileNotFoundError), locks.locked(folder, partial) as fd:
        if is_named(folder, partial, fd):
            unlink(folder, partial, fd)


def remove(folder: Folder, name: str) -> bool:
    """Returns whether it may have shared blocks."""
    with locks.open_unused(folder, name, os.O_RDWR, fcntl.F_WRLCK) as (fd, leased):
        # Without a lease, someone may still have it open, so it is unlinked but not truncated.
        return unlink(folder, name, fd, may_truncate=leased)
