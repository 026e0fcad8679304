"""The bytes of a logical volume: opening, reading, writing, zeroing and watching its block device."""

import ctypes
import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from capacity.drivers.command import Runner
from capacity.errors import AccessDenied, BackendError, VolumeInUse
from capacity.units import MIB, round_up

_LIBC = ctypes.CDLL(None, use_errno=True)
#: All three flags of sync_file_range(2).
_WRITE_AND_WAIT = 0x07
# Modes of fallocate(2), each with KEEP_SIZE. Both leave zeros; the first fails unless the disk does it by itself.
_PUNCH_HOLE, _ZERO_RANGE = 0x03, 0x11
#: A multiple of every sector and page size.
_ALIGN_BYTES = 64 * 1024
#: Small enough that a signal is soon answered.
_ZERO_STEP_BYTES = 256 * MIB
_MAX_CHOWNS = 5


@contextmanager
def device_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise VolumeInUse(f"{path} is mounted, or held by another program") from error
        kind = AccessDenied if isinstance(error, PermissionError) else BackendError
        raise kind(f"{path}: {error.strerror}") from error


@contextmanager
def opened(runner: Runner, path: str, flags: int) -> Iterator[int]:
    with device_errors(path):
        fd = _open(runner, path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def _open(runner: Runner, path: str, flags: int) -> int:
    """If this user may not open the device, chown it to the user for the open, and back afterwards."""
    with suppress(PermissionError):
        return os.open(path, flags)
    owner = os.stat(path).st_uid
    # udev may put the owner back at any moment.
    for _ in range(_MAX_CHOWNS):
        runner.run("chown", str(os.geteuid()), path)
        try:
            with suppress(PermissionError):
                return os.open(path, flags)
        finally:
            # A failure to restore the owner must not lose the descriptor that was just opened.
            with suppress(BackendError):
                runner.run("chown", str(owner), path)
    raise AccessDenied(f"user {os.geteuid()} needs the right to open {path}")


def zero(fd: int, start: int, end: int) -> None:
    """Make these bytes read as zeros, without writing them where the disk can do that itself."""
    first = min(end, round_up(start, _ALIGN_BYTES))
    last = max(first, end - end % _ALIGN_BYTES)
    for edge_start, edge_end in ((start, first), (last, end)):
        if edge_start < edge_end:
            os.pwrite(fd, bytes(edge_end - edge_start), edge_start)
    for offset in range(first, last, _ZERO_STEP_BYTES):
        span = ctypes.c_int64(offset), ctypes.c_int64(min(_ZERO_STEP_BYTES, last - offset))
        if _LIBC.fallocate64(fd, _PUNCH_HOLE, *span):
            _require_success(_LIBC.fallocate64(fd, _ZERO_RANGE, *span))


def changed_sectors(fd: int) -> int:
    """How many sectors anyone has written or discarded since the device was activated."""
    # While we hold the device open, what others wrote may wait in the page cache, uncounted.
    # Unlike fsync, this leaves the disk's own cache alone, which keeps it cheap.
    _require_success(_LIBC.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _WRITE_AND_WAIT))
    device = os.fstat(fd).st_rdev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()
    return int(counters[6]) + int(counters[13])


def _require_success(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Reader(io.RawIOBase):
    """Keeps its own position, since it may share the descriptor with a fence."""

    def __init__(self, fd: int, path: str, is_open: Callable[[], bool]) -> None:
        self._fd, self._path, self._is_open, self._position = fd, path, is_open, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with device_errors(self._path):
            count = os.preadv(self._fd, [buffer], self._position)
        if not self._is_open():
            # The descriptor's number may be another volume's by now.
            raise BackendError(f"the fence around {self._path} was lifted while it was being read")
        self._position += count
        return count


class Writer(io.FileIO):
    """With `zero_gaps`, what is skipped is zeroed: a thick volume that wasn't zeroed has what its extents held."""

    def __init__(self, fd: int, path: str, *, zero_gaps: bool) -> None:
        super().__init__(fd, "wb", closefd=False)
        self._path, self._zero_gaps, self._done = path, zero_gaps, 0

    def write(self, data: Any) -> int:
        with device_errors(self._path):
            self._fill(self.tell())
            count = super().write(data)
            self._done = max(self._done, self.tell())
        return count

    def finish(self) -> None:
        with device_errors(self._path):
            self._fill(self.seek(0, os.SEEK_END))
            os.fsync(self.fileno())

    def _fill(self, end: int) -> None:
        if self._zero_gaps and end > self._done:
            zero(self.fileno(), self._done, end)
