"""Decides which reports a caller needs, and how long it waits for them."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from contextlib import suppress

from capacity.backends.agent_status import RESTARTING, Outage
from capacity.backends.backend import Backend
from capacity.backends.registry import Registry
from capacity.backends.remote import RemoteBackend
from capacity.backends.shares import ThreadShares
from capacity.errors import BackendBusy, BackendError
from capacity.ledger import claims, reports
from capacity.ledger.database import Database
from capacity.ledger.order import Moment
from capacity.ledger.pool_records import PoolRecord
from capacity.pools.cache import PoolCache
from capacity.pools.poller import BackendPoller
from capacity.pools.rounds import Round, Rounds

# How long a caller waits for a report that it can do without.
_PATIENCE_S = 1.0
# An answer this new is not asked for again before a refusal, and agents' heartbeats are read this often.
RECENT_S = 1.0


class Reporter:
    def __init__(
        self, db: Database, cache: PoolCache, registry: Registry, rounds: Rounds, shares: ThreadShares
    ) -> None:
        self._db = db
        self._cache = cache
        self._registry = registry
        self._rounds = rounds
        self._shares = shares
        self._restores = 0
        self._due_s = -math.inf

    def ask_due(self) -> dict[str, Round]:
        """Begin asking the backends that this process has not asked within their `report_interval`."""
        now_s = time.monotonic()
        if now_s < self._due_s:
            return {}
        pollers = self._pollers()
        self._due_s = min([*map(self._next_s, pollers), now_s + (RECENT_S if self._registry.agents else math.inf)])
        # A round that another thread has under way will do.
        return self._rounds.request({each: now_s - each.interval_s for each in pollers if self._next_s(each) <= now_s})

    def ensure_fresh(self, backends: Collection[str] | None = None) -> None:
        """Wait for the reports that are due, of these backends or of all."""
        due = self.ask_due()
        self._wait_if_free({name: each for name, each in due.items() if backends is None or name in backends})

    def ensure_contact(self, backends: Collection[str] | None = None) -> None:
        """Ask only the local backends, of these or of all, that this process has never asked."""
        pollers = self._pollers(self._registry.local if backends is None else set(backends))
        never_asked = {each: 0 for each in pollers if not each.asked_round}
        self._wait_if_free(self._rounds.request(never_asked))

    def refresh(self, backends: Collection[str] | None = None) -> None:
        """Ask these backends, or all, for a report now. Even one that has hung gets its whole `report_timeout`."""
        asked = self._rounds.request(dict.fromkeys(self._pollers(backends), time.monotonic()), patient=True)
        (self._wait_if_free if backends is None else self.wait)(asked)

    def refresh_and_reread(self) -> None:
        """For a periodic job: the list of changes can miss a late commit, which would skew the ranking for good."""
        self.refresh()
        self._cache.sync(everything=True)

    def before_decision(self, may_use: Callable[[str], bool]) -> dict[str, Round]:
        """Wait for the reports that a decision can't do without, and briefly for the others that are due.

        Returns those that are still under way: a decision that chooses such a backend must wait, and be made again.
        """
        due = {name: each for name, each in self.ask_due().items() if may_use(name)}
        # No claim is taken for a call that can't be sent.
        if (agents := self._registry.agents) and self._registry.remote and agents.bus.fault():
            self._rounds.read_backends()
        if not due:
            return {}
        # Until its first answer, a backend counts as down.
        self._wait_if_free(self._first_contacts(due))
        until_s = max(each.requested_s for each in due.values()) + _PATIENCE_S
        for done in futures.wait({each.done for each in due.values()}, max(0, until_s - time.monotonic())).done:
            done.result()
        return {name: each for name, each in due.items() if not each.done.done()}

    def before_refusal(self, backends: Collection[str]) -> None:
        """Ask these backends again. One that has just answered is spared, unless space on its store was freed since."""
        pollers = self._pollers(backends)
        if restarting := [name for name in backends if self.outage(name) == RESTARTING]:
            for name in restarting:
                with suppress(BackendError):
                    self._registry.remote[name].require_agent()
            self._rounds.read_backends()
        now_s = time.monotonic()
        recent = {each.name: each.asked_round for each in pollers if each.asked_s > now_s - RECENT_S}
        if self._restores != self._cache.restores:
            # Their answers went with the ledger that was replaced.
            self._restores, recent = self._cache.restores, {}
        freed = self._db.read(claims.stores_freed_since, min(recent.values())) if recent else {}
        with self._cache.locked():
            for store_id, freed_round in freed.items():
                for name in self._cache.store_members(store_id):
                    if recent.get(backend := self._cache[name].backend, math.inf) <= freed_round:
                        del recent[backend]
        asked = self._rounds.request({each: now_s for each in pollers if each.name not in recent})
        self._wait_if_free(asked)
        # A backend that has never answered this process has no last figures on which a refusal could rest.
        self.wait(self._first_contacts(asked))

    def wait(self, asked: Mapping[str, Round]) -> None:
        """Raises BackendBusy rather than take more than a backend's share of the threads."""
        for backend, each in asked.items():
            with self._shares.slot(None if each.done.done() else backend):
                each.done.result()

    def backend_for(self, pool: str, store_report: bool = True) -> tuple[Backend, PoolRecord]:
        """A pool's backend, once it has shown itself to be up and the right storage. The pool may be disabled."""
        record = self._cache.record(pool)
        name = record.state.backend
        if record.fault or self._cache.fault(name, "unknown"):
            self._rounds.read_backends()
            if remote := self._registry.remote.get(name):
                return remote, self._through_agent(remote, pool)
            if name in self._registry.local and not store_report:
                return self._probe(self._rounds.local[name], record), record
            if poller := self._rounds.poller(name):
                asked = self._rounds.request({poller: time.monotonic()})
                if (own := asked.get(name)) and len(own.pollers) > 1:
                    with self._shares.slot(name):
                        # A store-mate may be what hangs, and its figures are not needed here.
                        if futures.wait([own.done], max(0, own.requested_s + _PATIENCE_S - time.monotonic())).not_done:
                            return self._probe(poller, record), record
                self.wait(asked)
            with self._cache.locked():
                record = self._cache.record(pool)
                if reason := self._cache[pool].reason:
                    raise BackendError(f"{pool} is down: {reason}")
        return self._registry[name], record

    def outage(self, backend: str) -> Outage | None:
        """Why none of its agents could be called, a moment ago."""
        return self._rounds.outages.get(backend)

    def _through_agent(self, backend: RemoteBackend, pool: str) -> PoolRecord:
        try:
            backend.require_agent()
        except BackendError as error:
            raise type(error)(f"{pool} is down: {error}") from None
        if self._cache.record(pool).fault:
            self.wait(self._rounds.request(dict.fromkeys(self._pollers([backend.name]), time.monotonic())))
        if (record := self._cache.record(pool)).fault:
            raise BackendError(f"{pool} is down: {record.fault}")
        return record

    def start_over(self, backend: str, read_at: Moment | None) -> None:
        """One of its pools was forgotten. `read_at` is when its section was since found to be still enabled."""
        self._cache.sync()
        if poller := self._rounds.poller(backend):
            poller.asked_s, poller.asked_round, self._due_s = -math.inf, 0, -math.inf
        if read_at and (own := self._rounds.local.get(backend)):
            own.section = own.section._replace(read_at=read_at)

    def is_verified(self, backend: str) -> bool:
        return self._rounds.local[backend].verified

    def _pollers(self, backends: Collection[str] | None = None) -> list[BackendPoller]:
        """Of these backends or of all, the agents that have just appeared included."""
        self._rounds.read_backends()
        return [each for each in self._rounds.pollers() if backends is None or each.name in backends]

    def _first_contacts(self, asked: Mapping[str, Round]) -> dict[str, Round]:
        return {
            name: each for name, each in asked.items() if (own := self._rounds.poller(name)) and not own.asked_round
        }

    def _next_s(self, poller: BackendPoller) -> float:
        return poller.asked_s + poller.interval_s if poller.name in self._registry.local else math.inf

    def _wait_if_free(self, asked: Mapping[str, Round]) -> None:
        """A backend that has its whole share of the threads is not waited for, and its last figures stand."""
        for backend, each in asked.items():
            with suppress(BackendBusy):
                self.wait({backend: each})

    def _probe(self, poller: BackendPoller, record: PoolRecord) -> Backend:
        """Make sure of a backend without storing its report."""
        outcome = poller.probe()
        answers = [outcome.answer] if outcome.answer else []
        fault = poller.fault(outcome, self._db.read(reports.wrong_storage, answers))
        for answer in answers:
            said = answer.pools.get(record.driver_key, "its backend no longer reports it")
            fault = fault or answer.error or (said if isinstance(said, str) else None)
        if fault:
            raise BackendError(f"{record.state.name} is down: {fault}")
        return poller.backend
