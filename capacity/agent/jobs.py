"""Work on volumes' data that outlasts a call. A job ends when its caller says so, or has gone by the ledger."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from capacity import background
from capacity.errors import BackendError, CapacityError, LedgerError
from capacity.ledger import claims
from capacity.ledger.database import Database

#: How long a poll waits for the result, and so how often its caller sees progress.
_POLL_S = 0.25
_WATCH_EVERY_S = 0.05
_JOIN_S = 10

#: Gives the job's result, and holds what it has opened for as long as the context lasts.
Work = Callable[["Job"], AbstractContextManager[Any]]


class Needs(NamedTuple):
    backend: str
    #: The claims of the copies that the job has open.
    claim_ids: set[str]
    #: The operations that need the job. It ends once none of them is still running.
    owners: set[str]
    is_fence: bool


class Job:
    def __init__(self, needs: Needs, work: Work) -> None:
        self.needs = needs
        #: Raises if what the job holds is no longer good. The work may set it.
        self.check: Callable[[], object] = lambda: None
        self._offset = 0
        self._checking = threading.Lock()
        self._result: futures.Future[Any] = futures.Future()
        self._stopped = threading.Event()
        self._error: CapacityError | None = None
        self.done = background.start("job", lambda: self._run(work))

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set() or self.done.done()

    def on_offset(self, offset: int) -> None:
        self._offset = offset
        if self._error:
            raise self._error

    def status(self) -> dict[str, Any]:
        futures.wait([self._result, self.done], _POLL_S, futures.FIRST_COMPLETED)
        if self.done.done():
            self.done.result()
        self._look()
        return {"offset": self._offset} | ({"result": self._result.result()} if self._result.done() else {})

    def stop(self, error: CapacityError) -> None:
        """This never waits, though a check may hang."""
        self._error = self._error or error
        self._stopped.set()

    def _look(self) -> None:
        with self._checking:
            try:
                if not self._error:
                    self.check()
            except CapacityError as error:
                self._error = self._error or error
        # Read after the check: one that passed means nothing if the job was already being stopped.
        if self._error:
            raise self._error

    def _run(self, work: Work) -> None:
        with work(self) as result:
            self._result.set_result(result)
            while not self._stopped.wait(_WATCH_EVERY_S):
                self._look()


class Jobs:
    def __init__(self, db: Database, lease_s: float) -> None:
        self._db = db
        self._lease_s = lease_s
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()
        self._confirmed_s = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def start(self, job_id: str, needs: Needs, work: Work) -> dict[str, Any]:
        with self._lock:
            if job_id not in self._jobs:
                self._jobs[job_id], self._confirmed_s = Job(needs, work), time.monotonic()
        try:
            return self.poll(job_id)
        except BaseException:
            self.end(job_id)
            raise

    def poll(self, job_id: str) -> dict[str, Any]:
        if (job := self._jobs.get(job_id)) is None:
            raise _given_up()
        return job.status()

    def end(self, job_id: str) -> None:
        """Returns once its volume is closed, unless the driver hangs."""
        self._end([job_id])

    def lift(self, job_id: str | None) -> bool:
        """End a fence, and say whether it had held until now."""
        if job_id is None:
            return False
        try:
            return "result" in self.poll(job_id)
        except CapacityError:
            return False
        finally:
            self.end(job_id)

    def stop_readers(self, fence: Job, error: CapacityError) -> None:
        """Stop a fence. If it is its copy's last, stop the copy's readers too, which may be using its descriptor."""
        fence.stop(error)
        same = [job for job in self._jobs.copy().values() if job.needs.claim_ids & fence.needs.claim_ids]
        if all(job.is_stopped for job in same if job.needs.is_fence):
            _stop([job for job in same if not job.needs.is_fence], error)

    def end_abandoned(self, backend: str | None = None) -> None:
        """End the jobs whose owners' leases have run out. Once the ledger has been away for a whole lease, all have."""
        if jobs := {key: job for key, job in self._jobs.copy().items() if backend in (None, job.needs.backend)}:
            try:
                at_work = self._db.read(claims.still_at_work, {it for job in jobs.values() for it in job.needs.owners})
                self._confirmed_s = time.monotonic()
            except LedgerError:
                if time.monotonic() < self._confirmed_s + self._lease_s:
                    raise
                at_work = set()
            self._end([job_id for job_id, job in jobs.items() if at_work.isdisjoint(job.needs.owners)])

    def close(self) -> None:
        self._end(list(self._jobs))

    def _end(self, job_ids: Collection[str]) -> None:
        _stop([job for job_id in job_ids if (job := self._jobs.get(job_id))], _given_up())
        for job_id in job_ids:
            self._jobs.pop(job_id, None)


def _stop(jobs: Collection[Job], error: CapacityError) -> None:
    for job in jobs:
        job.stop(error)
    futures.wait([job.done for job in jobs], _JOIN_S)


def _given_up() -> BackendError:
    return BackendError("its agent gave the copy up, because it is stopping or the operation's lease had run out")
