"""Stays behind as the worker's parent, and outlives every command that the worker starts.

The adapter hands it the backend's lock before each change. So if the adapter or the worker dies in the middle of one,
the lock stays taken until the last of those commands has ended.
"""

import ctypes
import os
import select
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
#: How long an idle worker gets to end by itself.
_GRACE_S = 0.5


def fork_worker(lifeline_fd: int) -> None:
    """Returns only in the worker."""
    prctl = ctypes.CDLL(None).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("the kernel won't hand orphaned commands to this process")
    if not (worker := os.fork()):
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        os.close(lifeline_fd)
        return
    os.close(0)
    os.close(1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    lifeline = socket.socket(fileno=lifeline_fd)
    # A worker that ended in peace may leave a daemon that a mount needs.
    if _watch(worker, lifeline) != 0:
        _end_descendants()
    os._exit(0)


def _watch(worker: int, lifeline: socket.socket) -> int | None:
    """The worker's status, or None if it runs on after the adapter has let go."""
    held: list[int] = []
    while (status := _reap(worker)) is None:
        if select.select([lifeline], [], [], 1)[0]:
            data, locks, _, _ = socket.recv_fds(lifeline, 1, 1)
            if not data:
                break
            for fd in held:
                os.close(fd)
            held = locks
    deadline_s = time.monotonic() + _GRACE_S
    while status is None and time.monotonic() < deadline_s:
        time.sleep(0.05)
        status = _reap(worker)
    return status


def _reap(worker: int) -> int | None:
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == worker:
            return ended[1]
    return None


def _end_descendants() -> None:
    """Each one's orphans become our children. One that can't be killed is waited for, with the lock held."""
    with suppress(ChildProcessError):
        while True:
            for pid in _children():
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found
