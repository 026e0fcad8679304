"""Reverts a volume by renaming another file over it, so that it is never half of each."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from capacity.drivers.file import files, locks, reflinks, space, tagging
from capacity.drivers.file.folder import Folder, partial_name
from capacity.drivers.file.overlays import Overlays
from capacity.errors import BackendError, VolumeInUse
from capacity.model import REVERT_TAG, BackendVolume

_MAX_ROUNDS = 100


def revert(folder: Folder, volume: BackendVolume, source: BackendVolume, overlays: Overlays, thick: bool) -> bool:
    """Duplicate calls take turns at the partial file, so none can pass another between its check and its rename."""
    partial = partial_name(volume.backend_name)
    for _ in range(_MAX_ROUNDS):
        with locks.locked(folder, partial, os.O_CREAT) as fd:
            if not files.is_named(folder, partial, fd):
                continue
            try:
                # A create that crashed may have left this name on the volume itself.
                if os.fstat(fd).st_nlink == 1:
                    return _revert(folder, volume, source, fd, overlays, thick)
            finally:
                if files.is_named(folder, partial, fd):
                    files.unlink(folder, partial, fd)
    raise BackendError(f"{folder.location(partial)} keeps being removed while it is used")


def _tags_after(folder: Folder, volume: BackendVolume) -> dict[str, str] | None:
    """Its stored tags without the mark that permits this revert. None if it lacks that mark."""
    name = volume.backend_name
    stored = (tagging.read(folder, name) if folder.has_file(name) else None) or {}
    return stored if stored.pop(REVERT_TAG, None) == volume.tags[REVERT_TAG] and volume.owns(stored) else None


def _revert(
    folder: Folder, volume: BackendVolume, source: BackendVolume, partial_fd: int, overlays: Overlays, thick: bool
) -> bool:
    name = volume.backend_name
    if (tags := _tags_after(folder, volume)) is None:
        return False
    overlays.require_none(folder, name)
    with ExitStack() as stack:
        if source.is_snapshot:
            files.require_own(folder, source)
            new_name, fd = partial_name(name), partial_fd
            reflinks.clone(folder, source.backend_name, fd)
        else:
            # An earlier try may have given it the volume's tags.
            tagged_as = volume if tagging.read(folder, source.backend_name) == tags else source
            files.require_own(folder, tagged_as, source.backend_name)
            new_name, fd = source.backend_name, stack.enter_context(locks.locked(folder, source.backend_name))
        data_bytes = os.fstat(fd).st_size
        old_fd, leased = stack.enter_context(_synced_under_lease(folder, name, fd, max(data_bytes, volume.size_bytes)))
        tagging.write(folder, name, fd, tags)
        _copy_owner(old_fd, fd)
        os.fsync(fd)
        os.rename(folder.at(new_name), folder.at(name))
        files.free(folder, old_fd, may_truncate=leased and locks.still_leased(old_fd, fcntl.F_WRLCK))
        if thick:
            # Only now that the old blocks are free. Without it the holes are still promised, as after a trim.
            with suppress(OSError):
                start = data_bytes if folder.mount.kind == "btrfs" else 0
                os.posix_fallocate(fd, start, os.fstat(fd).st_size - start)
    space.flush(folder)
    return True


@contextmanager
def _synced_under_lease(folder: Folder, name: str, new_fd: int, min_bytes: int) -> Iterator[tuple[int, bool]]:
    """As `locks.open_unused`, once the new file has the volume's size and mode, and is on the disk.

    That takes time, in which a report or a listing can break the lease by a mere look. So it is tried again: a real
    user still has the file open then.
    """
    for _ in range(_MAX_ROUNDS):
        with locks.open_unused(folder, name, os.O_RDWR, fcntl.F_WRLCK) as (old_fd, leased):
            old = os.fstat(old_fd)
            os.ftruncate(new_fd, max(min_bytes, old.st_size))
            os.fchmod(new_fd, stat.S_IMODE(old.st_mode))
            os.fsync(new_fd)
            if not leased or locks.still_leased(old_fd, fcntl.F_WRLCK):
                yield old_fd, leased
                return
    raise VolumeInUse(f"{folder.location(name)} is being opened")


def _copy_owner(old_fd: int, new_fd: int) -> None:
    """Only root can give a file away. Any other user keeps it, as it would a new one."""
    old = os.fstat(old_fd)
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(PermissionError):
            os.fchown(new_fd, *owner)
