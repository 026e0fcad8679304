"""Asking one backend for its report: one call at a time, within a time limit."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import orjson

from capacity import accounting, background
from capacity.backends import Backend
from capacity.config.values import BackendConfig
from capacity.errors import AccessDenied, BackendError, OutcomeUnknown
from capacity.ledger.order import Moment
from capacity.ledger.rounds import Answer, PoolReport, pool_name
from capacity.ledger.settings import Section
from capacity.ledger.store_names import Names
from capacity.model import CapacityInfo, Figures
from capacity.model.backend import FULL_BECAUSE

#: How long a backend that is known to hang is waited for.
PROBE_S = 0.25
# How long a patient asker waits for a call that is still out.
_EARLIER_S = 1
_MAX_ALIASES = 8
_MAX_NAME_CHARS = 255
_MAX_CAPABILITIES_CHARS = 64 << 10


class Outcome(NamedTuple):
    #: For the ledger, if there is anything that other processes should know.
    answer: Answer | None = None
    #: Why this process can't use the backend.
    fault: str | None = None
    hung: bool = False
    cost_s: float = 0


class Asking(NamedTuple):
    """A report that has been asked for."""

    call: "futures.Future[Outcome]"
    deadline_s: float
    #: Waits until the deadline at most. To be called once.
    outcome: Callable[[], Outcome]

    @classmethod
    def answered(cls, outcome: Outcome) -> "Asking":
        call: futures.Future[Outcome] = futures.Future()
        call.set_result(outcome)
        return cls(call, math.inf, call.result)

    @property
    def is_over(self) -> bool:
        return self.call.done() or time.monotonic() >= self.deadline_s


class Watch:
    """What this process knows of one backend's reports."""

    def __init__(self, backend: Backend, timeout_s: float, interval_s: float, read_at: Moment | None = None) -> None:
        """`read_at` is when the backend's section was read. One that an agent serves has none here."""
        self.backend = backend
        self.timeout_s = timeout_s
        self.interval_s = interval_s
        self.section: Section | None = None
        if backend.config and read_at:
            self.section = Section(backend.config.settings, bool(backend.config.conf.thin_provisioning), read_at)
        #: When its last round began, that round's number, and when it ended.
        self.asked_s = -math.inf
        self.asked_round = 0
        self.ended_s = 0.0
        self.cost_s = 0.0
        self.hung = False
        #: It has shown this process that it is the storage which the ledger knows.
        self.proven = False
        #: When the newest work ended that no report has followed, and whether a thread is seeing to that.
        self.owed_s: float | None = None
        self.trailing = False
        self._call: futures.Future[Outcome] | None = None

    def read_before(self, moment: Moment) -> bool:
        return self.section is not None and not self.section.read_at.is_after(moment)

    def start(self, first_contact: bool, patient: bool, recovered: Callable[[], object]) -> Asking:
        """Begin asking, for as long as is right for this backend. One that has hung is not asked twice at once."""
        if (earlier := self._call) and not earlier.done():
            if not patient:
                return Asking.answered(self._late(news=False))

            def after_earlier() -> Outcome:
                futures.wait([earlier], _EARLIER_S)
                return self.start(first_contact, earlier.done(), recovered).outcome()

            again = background.start(f"report {self.backend.name}", after_earlier)
            return Asking(again, time.monotonic() + 2 * _EARLIER_S + self.timeout_s, again.result)
        began_s, probing = time.monotonic(), self.hung and not patient
        deadline_s = began_s + (min(PROBE_S, self.timeout_s) if probing else self.timeout_s)
        self._call = call = background.start(f"report {self.backend.name}", lambda: self._ask(first_contact))

        def watch_on(done: futures.Future[Outcome]) -> None:
            if not done.result().hung and time.monotonic() - began_s <= self.timeout_s:
                self.hung = False
                recovered()

        def finish() -> Outcome:
            if futures.wait([call], max(0, deadline_s - time.monotonic())).done:
                self.hung = call.result().hung
                return call.result()
            self.hung = True
            call.add_done_callback(watch_on)
            return self._late(news=not probing)

        return Asking(call, deadline_s, finish)

    def look(self) -> Outcome:
        """Ask apart from the rounds, for an answer that is not stored."""
        if self.hung and self._call and not self._call.done():
            return self._late(news=False)
        call = background.start(f"report {self.backend.name}", lambda: self._ask(first_contact=False))
        if futures.wait([call], min(PROBE_S, self.timeout_s) if self.hung else self.timeout_s).done:
            return call.result()
        self.hung = True
        return self._late(news=False)

    def fault(self, outcome: Outcome, turned_away: Mapping[str, str]) -> str | None:
        """Why this process can't use the backend after that outcome."""
        if fault := turned_away.get(self.backend.name) or outcome.fault:
            return fault
        if outcome.answer and not (self.proven or outcome.answer.good()):
            return outcome.answer.error or "; ".join(map(str, outcome.answer.pools.values())) or "it reports no pool"
        return None

    def _late(self, news: bool) -> Outcome:
        text = f"it did not answer within {self.timeout_s:g} s"
        return Outcome(self._answer(error=text, hung=True) if news else None, text, hung=True)

    def _ask(self, first_contact: bool) -> Outcome:
        try:
            driver = self.backend.driver(first_contact)
        except BaseException as error:
            # An agent that can't be greeted has kept us waiting, and may again.
            return Outcome(fault=self.backend.describe(error), hung=self.backend.config is None)
        began_s = time.monotonic()
        try:
            if self.backend.config is None:
                # An agent's: asked for a report, it stores that itself.
                driver.get_capacity_info()
                return Outcome(cost_s=time.monotonic() - began_s)
            pools = _pool_reports(self.backend, self.backend.config, driver.get_capacity_info)
            return Outcome(self._answer(pools=pools), cost_s=time.monotonic() - began_s)
        except (AccessDenied, PermissionError) as error:
            return Outcome(fault=self.backend.describe(error))
        except BaseException as error:
            text, hung = self.backend.describe(error), isinstance(error, OutcomeUnknown | TimeoutError)
            answer = self._answer(error=text, hung=hung)
            # Once proven, it follows the ledger, where any process's good report brings it up again.
            return Outcome(answer, None if self.proven and answer else text, hung, time.monotonic() - began_s)

    def _answer(self, **said: Any) -> Answer | None:
        if (config := self.backend.config) is None or self.section is None:
            return None
        fresh_s = 2 * self.interval_s + self.timeout_s
        return Answer(config.name, config.host, self.section, fresh_s, **said)


def _pool_reports(backend: Backend, config: BackendConfig, ask: Callable[[], object]) -> dict[str, PoolReport | str]:
    thin = bool(config.conf.thin_provisioning)
    try:
        report = ask()
    except NotImplementedError:
        if config.settings.cap_bytes is None:
            raise BackendError("its driver reports no capacity, so its section needs total_capacity_gb") from None
        return {"": PoolReport(Figures(thin=thin, measured=False))}
    if not isinstance(report, Mapping):
        return {"": _pool_report(report, thin)}
    pools: dict[str, PoolReport | str] = {}
    for key, info in report.items():
        _require_name("a pool's key", key)
        _require_name("a pool's name", pool_name(config.name, key))
        if not isinstance(info, CapacityInfo | Exception):
            raise BackendError(f"the driver reported {info!r:.60} for its pool {key!r}, and not a CapacityInfo")
        try:
            pools[key] = backend.describe(info) if isinstance(info, Exception) else _pool_report(info, thin)
        except BackendError as error:
            pools[key] = str(error)
    return pools


def _pool_report(info: object, thin: bool) -> PoolReport:
    if not isinstance(info, CapacityInfo):
        raise BackendError(f"the driver reported {info!r:.60}, which is not a CapacityInfo")
    for field, value in (("pool_id", info.pool_id), ("store_id", info.store_id)):
        if value is not None:
            _require_name(field, value)
    figures = accounting.checked_figures(info, thin)
    capabilities = _as_json(info.capabilities) if info.capabilities else {}
    if info.full_because:
        capabilities[FULL_BECAUSE] = str(info.full_because)
    return PoolReport(figures, info.pool_id or None, _store(info), float(info.age_s), capabilities)


def _store(info: CapacityInfo) -> Names | None:
    if not info.store_id:
        return None
    aliases, resembles = info.store_aliases, info.store_resembles
    if not isinstance(aliases, list | tuple) or len(aliases) > _MAX_ALIASES:
        raise BackendError(f"store_aliases must be a list of at most {_MAX_ALIASES} names, not {aliases!r:.60}")
    for alias in aliases:
        _require_name("each of store_aliases", alias)
    if resembles is not None:
        _require_name("store_resembles", resembles)
    return Names(info.store_id, tuple(filter(None, aliases)), resembles or None)


def _require_name(what: str, value: object) -> None:
    if not (isinstance(value, str) and len(value) <= _MAX_NAME_CHARS and value.isprintable()):
        raise BackendError(f"{what} must be printable text of at most {_MAX_NAME_CHARS} characters, not {value!r:.60}")


def _as_json(capabilities: Mapping[str, Any]) -> Any:
    """As the ledger will give them back, so that an unchanged report compares equal."""
    try:
        text = orjson.dumps(dict(capabilities))
    except (TypeError, ValueError) as error:
        raise BackendError(f"the driver reported capabilities that are not JSON values: {error}") from None
    if len(text) > _MAX_CAPABILITIES_CHARS:
        raise BackendError(f"the driver reported more than {_MAX_CAPABILITIES_CHARS >> 10} KB of capabilities")
    return orjson.loads(text)
