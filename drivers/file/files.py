"""A volume's file: whose it is, and removing it."""

import fcntl
import os
from contextlib import suppress

from capacity.drivers.file import locks, qcow2, reflinks, tagging
from capacity.drivers.file.folder import Folder, partial_name
from capacity.errors import BackendError, VolumeInUse
from capacity.model import BackendVolume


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


def remove_partial(folder: Folder, name: str) -> None:
    partial = partial_name(name)
    with suppress(FileNotFoundError), locks.locked(folder, partial) as fd:
        if is_named(folder, partial, fd):
            unlink(folder, partial, fd)


def remove(folder: Folder, name: str) -> bool:
    """Returns whether it may have shared blocks."""
    if overlay := qcow2.overlay_of(folder, name):
        raise VolumeInUse(f"{folder.location(name)} is the backing file of {overlay!r}")
    with locks.open_unused(folder, name, os.O_RDWR, fcntl.F_WRLCK) as (fd, leased):
        # Without a lease, someone may still have it open, so it is unlinked but not truncated.
        return unlink(folder, name, fd, may_truncate=leased)
