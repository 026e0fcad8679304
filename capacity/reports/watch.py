"""Asking one backend for its report: one call at a time, within a time limit."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import orjson

from capacity import accounting
from capacity.backends import Backend
from capacity.config.values import BackendConfig
from capacity.errors import AccessDenied, BackendError, OutcomeUnknown
from capacity.ledger.rounds import Answer, PoolReport, pool_name
from capacity.model import CapacityInfo, Figures

#: How long a backend that is known to hang is waited for.
PROBE_S = 0.25
_MAX_NAME_CHARS = 255
_MAX_CAPABILITIES_CHARS = 64 << 10


class Outcome(NamedTuple):
    #: For the ledger, if there is anything that other processes should know.
    answer: Answer | None = None
    #: Why this process can't use the backend.
    fault: str | None = None
    hung: bool = False
    cost_s: float = 0


class Watch:
    """What this process knows of one backend's reports. The reporter holds `turn` while it asks."""

    def __init__(self, backend: Backend, timeout_s: float, interval_s: float) -> None:
        self.backend = backend
        self.timeout_s = timeout_s
        self.interval_s = interval_s
        self.turn = threading.Lock()
        #: When its last round began, on our clock and the database's, and when that round ended.
        self.asked_s = -math.inf
        self.asked_us = 0
        self.ended_s = 0.0
        self.cost_s = 0.0
        self.hung = False
        #: The pools that have given this process a good answer, and so have its settings.
        self.settled_keys: frozenset[str] = frozenset()
        #: When the newest work ended that no report has followed, and whether a thread is seeing to that.
        self.owed_s: float | None = None
        self.trailing = False
        self._call: futures.Future[Outcome] | None = None

    @property
    def proven(self) -> bool:
        """It has shown this process that it is the storage which the ledger knows."""
        return bool(self.settled_keys)

    def start(self, first_contact: bool, patient: bool, recovered: Callable[[], object]) -> Callable[[], Outcome]:
        """Begin asking. The result waits for the outcome, as long as is right for this backend."""
        if self._call and futures.wait([self._call], 1 if patient else 0).not_done:
            return lambda: self._late(news=False)
        call: futures.Future[Outcome] = futures.Future()
        self._call, began_s, probing = call, time.monotonic(), self.hung and not patient
        threading.Thread(
            target=lambda: call.set_result(self._ask(first_contact)), name=f"report {self.backend.name}", daemon=True
        ).start()

        def watch_on(done: futures.Future[Outcome]) -> None:
            if not done.result().hung and time.monotonic() - began_s <= self.timeout_s:
                self.hung = False
                recovered()

        def finish() -> Outcome:
            limit_s = min(PROBE_S, self.timeout_s) if probing else self.timeout_s
            if futures.wait([call], max(0, began_s + limit_s - time.monotonic())).done:
                self.hung = call.result().hung
                return call.result()
            self.hung = True
            call.add_done_callback(watch_on)
            return self._late(news=not probing)

        return finish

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
        if (config := self.backend.config) is None:
            return None
        fresh_s = 2 * self.interval_s + self.timeout_s
        return Answer(config.name, config.host, config.settings, self.settled_keys, fresh_s, **said)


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
    return PoolReport(figures, info.pool_id or None, info.store_id or None, float(info.age_s), capabilities)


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
