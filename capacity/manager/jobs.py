"""Runs work that can take hours beyond the request that began it, for any front that must answer sooner."""

import contextvars
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from capacity import background
from capacity.errors import BackendBusy, CapacityError, Conflict
from capacity.manager.front import VolumeManager
from capacity.manager.process_slots import ProcessSlots
from capacity.model import Volume
from capacity.pools.copier import Progress

LOG = logging.getLogger(__name__)

T = TypeVar("T")

MAX_JOBS = 4
#: In each process, the snapshots, clones and retypes that copy on after their answers; and those of a tenant.
MAX_COPIES, MAX_COPIES_EACH = 32, 4
GRACE_S = 5


class TooManyJobs(Exception):
    """Nothing was begun. Try again when one has ended."""


class Jobs:
    def __init__(self, manager: VolumeManager, slots: ProcessSlots) -> None:
        self._manager = manager
        self._threads = ThreadPoolExecutor(MAX_JOBS, "job")
        self._slots = slots
        #: By backend, the jobs that have yet to show progress.
        self._starting = Counter[str]()
        self._lock = threading.Lock()
        #: Each one's end, and its tenant.
        self._copies: dict[Future[None], str] = {}
        self._deadline_s = math.inf

    def start_move(self, volume: Volume, pool: str | None, assume_idle: bool) -> None:
        def move(progress: Progress) -> None:
            self._manager.move_volume(volume, pool, tenant=volume.tenant, assume_idle=assume_idle, progress=progress)

        source, target = ((name if isinstance(name, str) else "").partition("#")[0] for name in (volume.pool, pool))
        self._start(f"volume {volume.id} was not moved", source, target, move)

    def run_until_it_copies(self, tenant: str, failure: str, work: Callable[[Progress], T]) -> T | None:
        """For work that is quick unless it has to copy data. Then it goes on alone, and this returns None."""
        with self._lock:
            if len(self._copies) >= MAX_COPIES or list(self._copies.values()).count(tenant) >= MAX_COPIES_EACH:
                raise TooManyJobs("This service is making as many copies as it may.")
        answer, ended, shares = Future[T | None](), Future[None](), self._manager.shares
        helping, context = shares.for_helper(), contextvars.copy_context()

        def progress(*_: object) -> None:
            self._require_running()
            if not answer.done():
                with self._lock:
                    self._copies[ended] = tenant
                shares.leave_for_good()
                answer.set_result(None)

        def run() -> None:
            try:
                with helping:
                    result = context.run(work, progress)
                if not answer.done():
                    answer.set_result(result)
            except Exception as error:
                _fail(answer, failure, error)
            finally:
                with self._lock:
                    self._copies.pop(ended, None)
                ended.set_result(None)

        background.start("copy", run)
        return answer.result()

    def wind_down(self) -> None:
        """A job that isn't done within GRACE_S from now is undone."""
        self._deadline_s = min(self._deadline_s, time.monotonic() + GRACE_S)

    def close(self) -> None:
        self.wind_down()
        self._threads.shutdown()
        with self._lock:
            copies = list(self._copies)
        futures.wait(copies)

    def _require_running(self) -> None:
        if time.monotonic() > self._deadline_s:
            raise Conflict("it was given up, because the service is stopping")

    def _start(self, failure: str, source: str, target: str, work: Callable[[Progress], object]) -> None:
        """Returns once the work first reports progress, and raises what comes before. A later error is logged."""
        with self._beginning({source, target} - {""}), self._manager.shares.slot(source):
            if (slot := self._slots.take()) is None:
                raise TooManyJobs(f"This service is already making {MAX_JOBS} moves.")
            begun: Future[None] = Future()
            # In the request's context, which says who is asking.
            self._threads.submit(contextvars.copy_context().run, self._run, failure, work, slot, begun)
            begun.result()

    @contextmanager
    def _beginning(self, backends: set[str]) -> Iterator[None]:
        """A backend that hangs before its jobs get going must leave a place for those of the others."""
        with self._lock:
            if stuck := [name for name in backends if self._starting[name] >= MAX_JOBS - 1]:
                raise BackendBusy(f"{stuck[0]} has yet to begin {MAX_JOBS - 1} other moves")
            self._starting += Counter(backends)
        try:
            yield
        finally:
            with self._lock:
                self._starting -= Counter(backends)

    def _run(self, failure: str, work: Callable[[Progress], object], slot: int, begun: Future[None]) -> None:
        def progress(*_: object) -> None:
            self._require_running()
            if not begun.done():
                begun.set_result(None)

        try:
            try:
                work(progress)
            finally:
                self._slots.give_back(slot)
        except Exception as error:
            _fail(begun, failure, error)
        if not begun.done():
            begun.set_result(None)


def _fail(answer: Future[T], failure: str, error: Exception) -> None:
    if answer.done():
        LOG.warning("%s: %s", failure, error, exc_info=not isinstance(error, CapacityError))
    else:
        answer.set_exception(error)
