"""A file that is only in memory, and has no name but its descriptor's."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create(label: str) -> int:
    # Conda's builds of Python lack `os.memfd_create`.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
