"""Asking one backend for its report: one call at a time, within a time limit."""

import abc
import math
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

from capacity import background
from capacity.backends.backend import Backend, LocalBackend
from capacity.backends.remote import RemoteBackend
from capacity.backends.reports import pool_reports
from capacity.errors import AccessDenied, CapacityError, OutcomeUnknown
from capacity.ledger.order import Moment
from capacity.ledger.reports import BackendReport
from capacity.ledger.settings import Section

#: How long a backend that is known to hang is waited for.
PROBE_S = 0.25
# How long a patient poll waits for an earlier call that is still out.
_EARLIER_S = 1


class PollResult(NamedTuple):
    #: For the ledger, if there is anything that other processes should know.
    answer: BackendReport | None = None
    #: Why this process can't use the backend.
    fault: str | None = None
    hung: bool = False
    cost_s: float = 0


class Poll(NamedTuple):
    """A report that has been asked for."""

    call: "futures.Future[PollResult]"
    deadline_s: float
    #: Waits until the deadline at most. To be called once.
    outcome: Callable[[], PollResult]

    @classmethod
    def answered(cls, outcome: PollResult) -> "Poll":
        call: futures.Future[PollResult] = futures.Future()
        call.set_result(outcome)
        return cls(call, math.inf, call.result)

    @property
    def is_over(self) -> bool:
        return self.call.done() or time.monotonic() >= self.deadline_s


class BackendPoller(abc.ABC):
    """What this process knows of one backend's reports."""

    def __init__(self, backend: Backend, interval_s: float) -> None:
        self.backend = backend
        self.name = backend.name
        self.timeout_s = backend.timeout_s
        self.interval_s = interval_s
        #: When its last round began, that round's number, when it ended, and how long its part of it took.
        self.asked_s = -math.inf
        self.asked_round = 0
        self.ended_s = 0.0
        self.cost_s = 0.0
        self.hung = False
        #: It has shown this process that it is the storage which the ledger knows.
        self.verified = False
        self._call: futures.Future[PollResult] | None = None

    def start(self, first_contact: bool, patient: bool, on_recovery: Callable[[], object]) -> Poll:
        """Begin asking. One that has hung is not asked twice at once, and gets its full time only if `patient`.

        `on_recovery` is called if it answers after the poll has given up, but within its full time.
        """
        if (earlier := self._call) and not earlier.done():
            if not patient:
                return Poll.answered(self._timed_out(tell_others=False))

            def after_earlier() -> PollResult:
                futures.wait([earlier], _EARLIER_S)
                return self.start(first_contact, earlier.done(), on_recovery).outcome()

            again = background.start(f"report {self.name}", after_earlier)
            return Poll(again, time.monotonic() + 2 * _EARLIER_S + self.timeout_s, again.result)
        began_s, probing = time.monotonic(), self.hung and not patient
        deadline_s = began_s + (min(PROBE_S, self.timeout_s) if probing else self.timeout_s)
        self._call = call = background.start(f"report {self.name}", lambda: self._ask(first_contact))

        def on_late_answer(done: futures.Future[PollResult]) -> None:
            if not done.result().hung and time.monotonic() - began_s <= self.timeout_s:
                self.hung = False
                on_recovery()

        def finish() -> PollResult:
            if futures.wait([call], max(0, deadline_s - time.monotonic())).done:
                self.hung = call.result().hung
                return call.result()
            self.hung = True
            call.add_done_callback(on_late_answer)
            return self._timed_out(tell_others=not probing)

        return Poll(call, deadline_s, finish)

    def probe(self) -> PollResult:
        """Ask apart from the rounds, for an answer that is not stored."""
        if self.hung and self._call and not self._call.done():
            return self._timed_out(tell_others=False)
        call = background.start(f"report {self.name}", lambda: self._ask(first_contact=False))
        if futures.wait([call], min(PROBE_S, self.timeout_s) if self.hung else self.timeout_s).done:
            return call.result()
        self.hung = True
        return self._timed_out(tell_others=False)

    def fault(self, outcome: PollResult, rejected: Mapping[str, str]) -> str | None:
        """Why this process can't use the backend after that outcome. `rejected` has the ledger's objections."""
        if fault := rejected.get(self.name) or outcome.fault:
            return fault
        if outcome.answer and not (self.verified or outcome.answer.good):
            return outcome.answer.error or "; ".join(map(str, outcome.answer.pools.values())) or "it reports no pool"
        return None

    @abc.abstractmethod
    def _ask(self, first_contact: bool) -> PollResult: ...

    def _answer(self, **said: Any) -> BackendReport | None:
        return None

    def _timed_out(self, tell_others: bool) -> PollResult:
        text = f"it did not answer within {self.timeout_s:g} s"
        return PollResult(self._answer(error=text, hung=True) if tell_others else None, text, hung=True)

    def _failed(self, error: BaseException, began_s: float) -> PollResult:
        if isinstance(error, AccessDenied | PermissionError):
            return PollResult(fault=self.backend.describe(error))
        text, hung = self.backend.describe(error), isinstance(error, OutcomeUnknown | TimeoutError)
        answer = self._answer(error=text, hung=hung)
        # A verified backend is down only in the ledger, so that any process's next good report brings it up here too.
        return PollResult(answer, None if self.verified and answer else text, hung, time.monotonic() - began_s)


class LocalPoller(BackendPoller):
    backend: LocalBackend

    def __init__(self, backend: LocalBackend, read_at: Moment) -> None:
        """`read_at` is when the backend's section was read."""
        super().__init__(backend, backend.config.conf.report_interval)
        self.section = Section(backend.config.settings, bool(backend.config.conf.thin_provisioning), read_at)

    def _ask(self, first_contact: bool) -> PollResult:
        try:
            driver = self.backend.driver(first_contact)
        except BaseException as error:
            return PollResult(fault=self.backend.describe(error))
        began_s = time.monotonic()
        try:
            return PollResult(self._answer(pools=pool_reports(self.backend, driver)), cost_s=time.monotonic() - began_s)
        except BaseException as error:
            return self._failed(error, began_s)

    def _answer(self, **said: Any) -> BackendReport:
        return BackendReport(
            self.name, self.backend.config.host, self.section, 2 * self.interval_s + self.timeout_s, **said
        )


class AgentPoller(BackendPoller):
    """The agent stores its own reports, so this has no answers for the ledger."""

    backend: RemoteBackend

    def __init__(self, backend: RemoteBackend) -> None:
        # It is never due, since its agent keeps it fresh.
        super().__init__(backend, math.inf)

    def _ask(self, first_contact: bool) -> PollResult:
        began_s = time.monotonic()
        # Whether it can be called is for its heartbeat to say.
        try:
            self.backend.report()
        except CapacityError as error:
            return PollResult(hung=isinstance(error, OutcomeUnknown))
        return PollResult(cost_s=time.monotonic() - began_s)
