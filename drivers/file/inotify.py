"""The kernel's notices of changes to files and folders. Python's library has no binding for them."""

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MODIFY, ATTRIB, OPEN, MOVE_SELF = 0x2, 0x4, 0x20, 0x800
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
DONT_FOLLOW, MASK_ADD, ONESHOT = 0x2000000, 0x20000000, 0x80000000
#: The watch of the event which says that others were lost.
OVERFLOW = -1

_LIBC = ctypes.CDLL(None, use_errno=True)
# The watch, what happened, a cookie, and the length of the name that follows.
_EVENT = struct.Struct("iIII")
_READ_BYTES = 1 << 16


class Event(NamedTuple):
    watch: int
    #: Of a file in a watched folder. Empty if it is about the watched thing itself.
    name: str


class Inotify:
    def __init__(self) -> None:
        fd = _checked(_LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def watch(self, path: str, mask: int) -> int:
        """Returns the same number for as long as the same inode has been watched without a break."""
        return _checked(_LIBC.inotify_add_watch(self._file.fileno(), os.fsencode(path), ctypes.c_uint(mask | MASK_ADD)))

    def events(self) -> Iterator[Event]:
        """Those since the last call. This never waits."""
        while data := self._file.read(_READ_BYTES):
            offset = 0
            while offset < len(data):
                watch, _, _, name_bytes = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + name_bytes
                yield Event(watch, os.fsdecode(data[offset - name_bytes : offset].rstrip(b"\0")))


def max_watches() -> int:
    """For all of this user's processes together."""
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
