"""Who else has a file: kernel leases see every opener on this host, and locks may reach other hosts."""

import errno
import fcntl
import os
import random
import signal
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from capacity.drivers.file.folder import Folder
from capacity.errors import AccessDenied, OutcomeUnknown, VolumeInUse

LOCK_WAIT_S = 30
# A concurrent call, or a child between fork and exec, has the file open for a moment. A real user has it for longer.
_BRIEF_OPEN_S = 0.25
# Past any data, and clear of the bytes that QEMU locks.
_OUR_BYTE = 1 << 62
_FLOCK = struct.Struct("hhqqi4x")


@contextmanager
def locked(folder: Folder, name: str, flags: int = 0) -> Iterator[int]:
    """The file, open for writing, and locked against concurrent calls. A killed process releases the lock."""
    with open(folder.open(name, os.O_RDWR | flags), "r+b", buffering=0) as file:
        deadline = time.monotonic() + LOCK_WAIT_S
        while not _try_lock(file.fileno(), fcntl.F_WRLCK):
            if time.monotonic() > deadline:
                raise OutcomeUnknown(f"another process has had {folder.location(name)} locked for {LOCK_WAIT_S} s")
            time.sleep(0.005)
        try:
            yield file.fileno()
        finally:
            # Closing is not enough: a forked child may share the descriptor.
            _try_lock(file.fileno(), fcntl.F_UNLCK)


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, _OUR_BYTE, 1, 0))
    except BlockingIOError:
        return False
    return True


def _locked_by_a_user(fd: int) -> bool:
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, _OUR_BYTE, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


@contextmanager
def open_unused(folder: Folder, name: str, flags: int, kind: int) -> Iterator[tuple[int, bool]]:
    """The open file, and whether it is leased: against all openers with F_WRLCK, against writers with F_RDLCK.

    Raises `VolumeInUse` if there is such an opener or writer. A lease proves that there is none only on a local
    filesystem. On any other, users on other hosts are seen only if they lock the file.
    """
    deadline = time.monotonic() + _BRIEF_OPEN_S
    while True:
        with open(folder.open_lowest(name, flags), "rb", buffering=0) as file:
            leased = _lease(folder, name, file.fileno(), kind)
            if leased or (leased is None and not _locked_by_a_user(file.fileno())):
                yield file.fileno(), bool(leased)
                return
        if time.monotonic() > deadline:
            raise VolumeInUse(f"{folder.location(name)} is open")
        time.sleep(random.uniform(0, 0.02))


def _lease(folder: Folder, name: str, fd: int, kind: int) -> bool | None:
    """False if someone has it open, and None if nobody can be sure."""
    traits = folder.mount.traits
    if traits.delegates:
        return None
    try:
        _take_lease(fd, kind)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno == errno.EINVAL or not traits.local:
            return None
        if isinstance(error, PermissionError):
            right = "this user must own it or have CAP_LEASE"
            raise AccessDenied(f"to see whether {folder.location(name)} is open, {right}") from None
        raise
    if traits.local:
        return True
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return None


def _take_lease(fd: int, kind: int) -> None:
    # An opener is announced by SIGIO, which would kill this process. SIGURG is ignored by default.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)


def without_writers(fd: int, step: Callable[[], bool]) -> bool:
    """Runs a brief step on a local file, if nobody has it open for writing. False unless that held and it succeeded."""
    try:
        _take_lease(fd, fcntl.F_RDLCK)
    except OSError:
        return False
    try:
        return step() and still_leased(fd, fcntl.F_RDLCK)
    finally:
        # Closing is not enough: a forked child may share the descriptor.
        with suppress(BlockingIOError):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def still_leased(fd: int, kind: int) -> bool:
    """False from the moment that an opener is waiting."""
    return fcntl.fcntl(fd, fcntl.F_GETLEASE) == kind


def watch(folder: Folder, name: str) -> Callable[[], bool]:
    """Where there is no lease: a function that turns false once the file has been changed or locked."""

    def look() -> tuple[int, int, int, bool] | None:
        try:
            # Opening it anew makes an NFS client ask the server.
            with open(folder.open(name, os.O_RDONLY), "rb", buffering=0) as file:
                seen = os.fstat(file.fileno())
                return seen.st_ino, seen.st_size, seen.st_mtime_ns, _locked_by_a_user(file.fileno())
        except OSError:
            return None

    first = look()
    return lambda: first is not None and look() == first
