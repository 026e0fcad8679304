"""Allows one change at a time among all processes, since a driver guards its storage only against its own threads."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from capacity.errors import BackendError

_RETRY_S = 0.02


@contextmanager
def held(path: Path, wait_s: float) -> Iterator[int]:
    """Gives the descriptor. It is closed and never unlocked, so the lock lasts while a child's keeper has a copy."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except OSError as error:
        raise BackendError(f"{path} can't be opened: {error.strerror}") from error
    try:
        deadline_s = time.monotonic() + wait_s
        while not _try_lock(fd):
            if time.monotonic() > deadline_s:
                raise BackendError(f"another call, or a command of one, has held {path} for {wait_s:g} s")
            time.sleep(_RETRY_S)
        yield fd
    finally:
        os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
