"""Runs work that can take hours beyond the request that began it, for any front that must answer sooner."""

import contextvars
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from capacity import background
from capacity.errors import BackendBusy, CapacityError, Conflict
from capacity.manager.front import VolumeManager
from capacity.manager.process_slots import ProcessSlots
from capacity.model import Volume
from capacity.model.pool import backend_of
from capacity.pools.copier import Progress

LOG = logging.getLogger(__name__)

T = TypeVar("T")

#: In all of a service's workers together.
MAX_MOVES = 4
#: In each process: the snapshots, clones and retypes that go on copying after their requests were answered.
MAX_COPIES = 32
MAX_COPIES_PER_TENANT = 4
GRACE_S = 5


class TooManyJobs(Exception):
    """Nothing was changed. Try again when one has ended."""


class Jobs:
    """Each job has a thread. Its caller waits until it first reports progress, and gets any error from before then."""

    def __init__(self, manager: VolumeManager, move_slots: ProcessSlots) -> None:
        self._manager = manager
        self._move_slots = move_slots
        self._lock = threading.Lock()
        self._running: set[Future[None]] = set()
        #: By backend, the moves that have yet to show progress.
        self._starting = Counter[str]()
        #: By tenant.
        self._copies = Counter[str]()
        self._deadline_s = math.inf

    def start_move(self, volume: Volume, pool: str | None, assume_idle: bool) -> None:
        def move(progress: Progress) -> None:
            with self._move_slot():
                self._manager.move_volume(
                    volume, pool, tenant=volume.tenant, assume_idle=assume_idle, progress=progress
                )

        source, target = (backend_of(name or "") for name in (volume.pool, pool))
        with self._beginning({source, target} - {""}), self._manager.shares.slot(source):
            self._run_until_progress(f"volume {volume.id} was not moved", move)

    def run_until_it_copies(self, tenant: str, failure: str, work: Callable[[Progress], T]) -> T | None:
        """For work that is quick unless it has to copy data. Then it goes on alone, and this returns None."""
        with self._lock:
            self._require_room_for_copy(tenant)
        shares, is_copying = self._manager.shares, False
        helping = shares.for_helper()

        def begin_copy() -> None:
            nonlocal is_copying
            with self._lock:
                # Again, because requests that came together have all passed the first check.
                self._require_room_for_copy(tenant)
                self._copies[tenant] += 1
            is_copying = True
            shares.leave_for_good()

        def run(progress: Progress) -> T:
            try:
                with helping:
                    return work(progress)
            finally:
                if is_copying:
                    with self._lock:
                        self._copies -= Counter([tenant])

        return self._run_until_progress(failure, run, begin_copy)

    def wind_down(self) -> None:
        """A job that isn't done within GRACE_S from now is undone."""
        self._deadline_s = min(self._deadline_s, time.monotonic() + GRACE_S)

    def close(self) -> None:
        self.wind_down()
        futures.wait(self._running)

    def _run_until_progress(
        self, failure: str, work: Callable[[Progress], T], on_first_progress: Callable[[], None] = lambda: None
    ) -> T | None:
        """The work's result, or None if it reported progress first. An error after that is logged as `failure`."""
        answer = Future[T | None]()

        def progress(*_: object) -> None:
            if time.monotonic() > self._deadline_s:
                raise Conflict("it was given up, because the service is stopping")
            if not answer.done():
                on_first_progress()
                answer.set_result(None)

        def run() -> None:
            try:
                result = work(progress)
                if not answer.done():
                    answer.set_result(result)
            except BaseException as error:
                if answer.done():
                    LOG.warning("%s: %s", failure, error, exc_info=not isinstance(error, CapacityError))
                else:
                    answer.set_exception(error)

        # The request's context says who is asking.
        context = contextvars.copy_context()
        job = background.start("job", lambda: context.run(run))
        with self._lock:
            self._running = {job, *(each for each in self._running if not each.done())}
        return answer.result()

    def _require_room_for_copy(self, tenant: str) -> None:
        if self._copies.total() >= MAX_COPIES or self._copies[tenant] >= MAX_COPIES_PER_TENANT:
            raise TooManyJobs("This service is making as many copies as it may.")

    @contextmanager
    def _move_slot(self) -> Iterator[None]:
        if (slot := self._move_slots.take()) is None:
            raise TooManyJobs(f"This service is already making {MAX_MOVES} moves.")
        try:
            yield
        finally:
            self._move_slots.give_back(slot)

    @contextmanager
    def _beginning(self, backends: set[str]) -> Iterator[None]:
        """A backend that hangs before its moves get going must leave a slot for those of the others."""
        with self._lock:
            if stuck := [name for name in backends if self._starting[name] >= MAX_MOVES - 1]:
                raise BackendBusy(f"{stuck[0]} has yet to begin {MAX_MOVES - 1} other moves")
            self._starting += Counter(backends)
        try:
            yield
        finally:
            with self._lock:
                self._starting -= Counter(backends)
