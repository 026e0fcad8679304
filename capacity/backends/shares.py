"""Keeps a slow or stuck backend from holding all the threads that call one manager."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from capacity.errors import BackendBusy

#: A caller waits for its turn only while some work on the backend begins or ends this often.
STALLED_S = 3.0
#: For each thread, so many more callers may be set aside to wait.
ASIDE_PER_THREAD = 16


@dataclass
class _Use:
    #: How many slots each thread has here. It counts once.
    threads: Counter[int] = field(default_factory=Counter)
    queue: deque[threading.Condition] = field(default_factory=deque)
    #: When a thread last came or left.
    moved_s: float = 0


class ThreadShares:
    """A backend may hold no more threads than are still free: half of them, then half of the rest, and always one.

    The places in which callers wait for their turn are shared out in the same way.
    """

    def __init__(self, threads: int | None) -> None:
        """With None, there is no limit."""
        self._threads = threads or 0
        self._uses: defaultdict[str, _Use] = defaultdict(_Use)
        self._taken = 0
        self._waiting = 0
        self._lock = threading.Lock()
        self._request = threading.local()

    @contextmanager
    def request(self, aside: Future[None]) -> Iterator[None]:
        """For a server. `aside` is set once this request only waits, so that another can run in its place."""
        self._request.aside = aside
        try:
            yield
        finally:
            del self._request.aside

    def for_helper(self) -> AbstractContextManager[None]:
        """To be entered by a thread that does this request's work, while this one waits for it."""
        aside = getattr(self._request, "aside", None)
        return self.request(aside) if aside else nullcontext()

    @contextmanager
    def slot(self, backend: str | None = None) -> Iterator["Slot"]:
        """Take one while waiting for a backend in any way. Raises BackendBusy."""
        slot = Slot(self)
        try:
            if backend is not None:
                slot.take(backend)
            yield slot
        finally:
            slot.give_back()

    def enter(self, backend: str, wait: bool) -> bool:
        if not self._threads or hasattr(self._request, "has_left"):
            return True
        me = threading.get_ident()
        with self._lock:
            use = self._uses[backend]
            if me not in use.threads:
                if (use.queue or not self._has_room(use)) and not (wait and self._wait_for_turn(use)):
                    return False
                self._taken += 1
                use.moved_s = time.monotonic()
                if self._taken >= self._threads:
                    self._step_aside()
            use.threads[me] += 1
            return True

    def leave(self, backend: str) -> None:
        if not self._threads or hasattr(self._request, "has_left"):
            return
        me = threading.get_ident()
        with self._lock:
            use = self._uses[backend]
            use.threads[me] -= 1
            if not use.threads[me]:
                del use.threads[me]
                self._taken -= 1
                use.moved_s = time.monotonic()
                for each in self._uses.values() if self._waiting else ():
                    _wake_first(each)

    def leave_for_good(self) -> None:
        """For a helper that goes on after its request was answered, and so no longer keeps a server's thread."""
        me = threading.get_ident()
        with self._lock:
            held = {backend: use.threads[me] for backend, use in self._uses.items()}
        for backend in Counter(held).elements():
            self.leave(backend)
        self._request.has_left = True

    def expect_progress(self, backend: str) -> None:
        """The backend's threads wait for something that ends soon, so callers in its queue should not give up."""
        with self._lock:
            self._uses[backend].moved_s = time.monotonic()

    def _has_room(self, use: _Use) -> bool:
        return len(use.threads) < max(1, self._threads - self._taken) and self._free_places() > 0

    def _free_places(self) -> int:
        return ASIDE_PER_THREAD * self._threads - self._taken - self._waiting

    def _wait_for_turn(self, use: _Use) -> bool:
        if len(use.queue) + 1 >= self._free_places():
            return False
        use.queue.append(turn := threading.Condition(self._lock))
        self._waiting += 1
        try:
            while not (use.queue[0] is turn and self._has_room(use)):
                if (left_s := use.moved_s + STALLED_S - time.monotonic()) <= 0:
                    return False
                self._step_aside()
                turn.wait(left_s)
            return True
        finally:
            self._waiting -= 1
            use.queue.remove(turn)
            _wake_first(use)

    def _step_aside(self) -> None:
        if (aside := getattr(self._request, "aside", None)) and not aside.done():
            aside.set_result(None)


def _wake_first(use: _Use) -> None:
    if use.queue:
        use.queue[0].notify()


class Slot:
    """One thread's place in the share of one backend at a time."""

    def __init__(self, shares: ThreadShares) -> None:
        self._shares = shares
        self._backend: str | None = None

    def try_take(self, backend: str, wait: bool = False) -> bool:
        if backend != self._backend:
            self.give_back()
            if self._shares.enter(backend, wait):
                self._backend = backend
        return backend == self._backend

    def take(self, backend: str) -> None:
        if not self.try_take(backend, wait=True):
            raise BackendBusy(f"{backend} is slow or stuck, and holds its whole share of the threads")

    def give_back(self) -> None:
        if self._backend is not None:
            self._shares.leave(self._backend)
            self._backend = None
