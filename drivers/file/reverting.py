"""Reverts a volume by renaming another file over it, so that it is never half of each."""

import fcntl
import os
import stat
from contextlib import ExitStack, suppress

from capacity.drivers.file import files, locks, qcow2, reflinks, space, tagging
from capacity.drivers.file.folder import Folder, partial_name
from capacity.errors import BackendError, VolumeInUse
from capacity.model import REVERT_TAG, BackendVolume

_MAX_ROUNDS = 100


def revert(folder: Folder, volume: BackendVolume, source: BackendVolume, thick: bool) -> bool:
    """Duplicate calls take turns at the partial file, so none can pass another between its check and its rename."""
    partial = partial_name(volume.backend_name)
    for _ in range(_MAX_ROUNDS):
        with locks.locked(folder, partial, os.O_CREAT) as fd:
            if not files.is_named(folder, partial, fd):
                continue
            try:
                # A create that crashed may have left this name on the volume itself.
                if os.fstat(fd).st_nlink == 1:
                    return _revert(folder, volume, source, fd, thick)
            finally:
                if files.is_named(folder, partial, fd):
                    files.unlink(folder, partial, fd)
    raise BackendError(f"{folder.location(partial)} keeps being removed while it is used")


def _revert(folder: Folder, volume: BackendVolume, source: BackendVolume, partial_fd: int, thick: bool) -> bool:
    name = volume.backend_name
    stored = (tagging.read(folder, name) if folder.has_file(name) else None) or {}
    if stored.pop(REVERT_TAG, None) != volume.tags[REVERT_TAG] or not volume.owns(stored):
        return False
    if overlay := qcow2.overlay_of(folder, name):
        raise VolumeInUse(f"{folder.location(name)} is the backing file of {overlay!r}")
    with ExitStack() as stack:
        if source.is_snapshot:
            files.require_own(folder, source)
            new_name, fd = partial_name(name), partial_fd
            reflinks.clone(folder, source.backend_name, fd)
        else:
            # An earlier try may have given it the volume's tags.
            files.require_own(
                folder, volume if tagging.read(folder, source.backend_name) == stored else source, source.backend_name
            )
            new_name, fd = source.backend_name, stack.enter_context(locks.locked(folder, source.backend_name))
        data_bytes = os.fstat(fd).st_size
        # A report or a listing breaks the lease by a mere look. A real user has the file open at the next try.
        for _ in range(_MAX_ROUNDS):
            with ExitStack() as attempt:
                old_fd, leased = attempt.enter_context(locks.open_unused(folder, name, os.O_RDWR, fcntl.F_WRLCK))
                old = os.fstat(old_fd)
                os.ftruncate(fd, size_bytes := max(data_bytes, old.st_size, volume.size_bytes))
                os.fchmod(fd, stat.S_IMODE(old.st_mode))
                os.fsync(fd)
                if not leased or locks.still_leased(old_fd, fcntl.F_WRLCK):
                    stack.enter_context(attempt.pop_all())
                    break
        else:
            raise VolumeInUse(f"{folder.location(name)} is being opened")
        tagging.write(folder, name, fd, stored)
        # Only root can give a file away. Any other user keeps it, as it would a new one.
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(PermissionError):
                os.fchown(fd, *owner)
        os.fsync(fd)
        os.rename(folder.at(new_name), folder.at(name))
        files.free(folder, old_fd, may_truncate=leased and locks.still_leased(old_fd, fcntl.F_WRLCK))
        if thick:
            # Only now that the old blocks are free. Without it the holes are still promised, as after a trim.
            with suppress(OSError):
                start = data_bytes if folder.mount.kind == "btrfs" else 0
                os.posix_fallocate(fd, start, size_bytes - start)
    space.flush(folder)
    return True
