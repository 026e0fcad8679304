"""Counts that a service's workers keep together, in memory that they inherit from their parent.

prometheus_client's own mode for this needs a folder, which a kill leaves behind and which grows with each new worker.
"""

import ctypes
import mmap
import os
import threading
from collections import defaultdict

#: Words in ASCII, from a fixed set.
Key = tuple[str, ...]

# Several times what all routes, methods and statuses come to. Pages that aren't used take no memory.
_MAX_KEYS = 16_384
_SEPARATOR = "\t"


class _Entry(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 120), ("value", ctypes.c_double))


class _Page(ctypes.Structure):
    """Only one process at a time writes to it, so there is no lock that a killed worker could take with it."""

    _fields_ = (("pid", ctypes.c_int64), ("used", ctypes.c_int64), ("entries", _Entry * _MAX_KEYS))


class Tally:
    """Make it before the fork."""

    def __init__(self, workers: int) -> None:
        self._pages = [_Page.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Page))) for _ in range(workers)]

    def writer(self, worker: int) -> "Writer":
        """For this process. It counts on from where the worker that it replaces had got to."""
        return Writer(self._pages[worker])

    def pid(self, worker: int) -> int:
        return int(self._pages[worker].pid)

    @property
    def workers(self) -> int:
        return len(self._pages)

    def totals(self) -> dict[Key, float]:
        totals = defaultdict[Key, float](float)
        for page in self._pages:
            for key, entry in _entries(page).items():
                totals[key] += entry.value
        return dict(totals)


class Writer:
    def __init__(self, page: _Page) -> None:
        page.pid = os.getpid()
        self._page = page
        self._entries = _entries(page)
        self._lock = threading.Lock()

    def add(self, key: Key, amount: float = 1) -> None:
        with self._lock:
            if key not in self._entries:
                entry = self._entries[key] = self._page.entries[self._page.used]
                entry.key = _SEPARATOR.join(key).encode()
                # Last, so that no reader meets half a key.
                self._page.used += 1
            self._entries[key].value += amount


def _entries(page: _Page) -> dict[Key, _Entry]:
    return {tuple(entry.key.decode().split(_SEPARATOR)): entry for entry in page.entries[: page.used]}
