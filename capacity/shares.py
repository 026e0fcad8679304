"""Keeps a slow or stuck backend from holding all the threads that call one manager."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from capacity.errors import BackendBusy

#: A thread waits for its turn only while the backend's work usually takes less than this, and keeps moving.
QUICK_S = 1.5
STALLED_S = 3.0


@dataclass
class _Use:
    #: How many slots each thread has here. It counts once.
    threads: Counter[int] = field(default_factory=Counter)
    moved_s: float = 0
    usual_s: float = 0


class Shares:
    """A backend may hold no more threads than are still free: half of them, then half of the rest, and always one."""

    def __init__(self, threads: int | None) -> None:
        """With None, there is no limit."""
        self._threads = threads
        self._uses: defaultdict[str, _Use] = defaultdict(_Use)
        self._held = 0
        self._changed = threading.Condition()

    @contextmanager
    def slot(self, backend: str | None = None) -> Iterator["Slot"]:
        """Hold one while waiting for a backend in any way. Raises BackendBusy."""
        slot = Slot(self)
        try:
            if backend is not None:
                slot.take(backend)
            yield slot
        finally:
            slot.give_back()

    def enter(self, backend: str, wait: bool) -> bool:
        if self._threads is None:
            return True
        me = threading.get_ident()
        with self._changed:
            use = self._uses[backend]
            while me not in use.threads and len(use.threads) >= max(1, self._threads - self._held):
                left_s = use.moved_s + STALLED_S - time.monotonic()
                if not wait or left_s <= 0 or use.usual_s > QUICK_S:
                    return False
                self._changed.wait(left_s)
            if me not in use.threads:
                self._held += 1
                use.moved_s = time.monotonic()
            use.threads[me] += 1
            return True

    def leave(self, backend: str, took_s: float) -> None:
        if self._threads is None:
            return
        me = threading.get_ident()
        with self._changed:
            use = self._uses[backend]
            use.threads[me] -= 1
            if not use.threads[me]:
                del use.threads[me]
                self._held -= 1
                use.moved_s = time.monotonic()
                # Capped, so that one long call doesn't make a quick backend count as slow.
                use.usual_s += (min(took_s, STALLED_S) - use.usual_s) / 4
                self._changed.notify_all()


class Slot:
    """One thread's place in the share of one backend at a time."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._backend: str | None = None
        self._since_s = 0.0

    def try_take(self, backend: str, wait: bool = False) -> bool:
        if backend != self._backend:
            self.give_back()
            if self._shares.enter(backend, wait):
                self._backend, self._since_s = backend, time.monotonic()
        return backend == self._backend

    def take(self, backend: str) -> None:
        if not self.try_take(backend, wait=True):
            raise BackendBusy(f"{backend} is slow or stuck, and holds its whole share of the threads")

    def give_back(self) -> None:
        if self._backend is not None:
            self._shares.leave(self._backend, time.monotonic() - self._since_s)
            self._backend = None
