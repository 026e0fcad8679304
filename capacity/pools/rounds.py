"""Runs rounds of reports in the background, so that a backend that hangs holds up only its own store."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from capacity import background
from capacity.backends.agent_status import Outage
from capacity.backends.registry import Registry
from capacity.errors import Conflict, LedgerError, describe
from capacity.ledger import claims, events, order, pools, reports, settings
from capacity.ledger.clock import to_us
from capacity.ledger.database import Database
from capacity.ledger.order import Moment
from capacity.pools.cache import FORGOTTEN, PoolCache
from capacity.pools.poller import AgentPoller, BackendPoller, LocalPoller, Poll, PollResult
from capacity.pools.sampler import Sampler

LOG = logging.getLogger(__name__)

# The answers that come within this time are stored in one transaction.
_TOGETHER_S = 0.5
_PRUNE_EVERY_S = 60
_CLOSE_S = 1.0


@dataclass(eq=False)
class Round:
    """One report from each of the backends that share stores. A store's arithmetic needs their figures together."""

    pollers: Sequence[BackendPoller]
    #: Even a backend that has hung gets its whole `report_timeout`.
    patient: bool
    requested_s: float = field(default_factory=time.monotonic)
    began_s: float = math.inf
    #: Set once the answers are stored.
    done: futures.Future[None] = field(default_factory=futures.Future)


class Rounds:
    """A backend is in one round at a time. Those who ask meanwhile share the next."""

    def __init__(self, db: Database, cache: PoolCache, registry: Registry, read_at: Moment) -> None:
        self._db = db
        self._cache = cache
        self._registry = registry
        self.local = {name: LocalPoller(backend, read_at) for name, backend in registry.local.items()}
        #: By backend, the round that was requested when it last answered again after a hang.
        self.after_recovery: dict[str, Round] = {}
        self._agents: dict[str, AgentPoller] = {}
        #: By backend, why none of its agents could be called when they were last read.
        self.outages: dict[str, Outage] = {}
        self._outages_read_s = -math.inf
        self._lock = threading.Lock()
        self._running: dict[BackendPoller, Round] = {}
        self._queued: dict[frozenset[BackendPoller], Round] = {}
        self._pruned_s = -math.inf
        self._sampler = Sampler(db, cache)
        self._closed = False

    def poller(self, backend: str) -> BackendPoller | None:
        return self.local.get(backend) or self._agents.get(backend)

    def pollers(self) -> list[BackendPoller]:
        return [*self.local.values(), *self._agents.copy().values()]

    def read_backends(self) -> None:
        """Learn from the ledger which backends have hung lately, and which have an agent that can be called."""
        if unasked := [each for each in self.local.values() if not each.asked_round]:
            rows = self._db.read(pools.backend_rows)
            for own in unasked:
                if (row := rows.get(own.name)) and row.hung and 0 <= row.age_us < to_us(own.interval_s + own.timeout_s):
                    own.hung = True
        if self._registry.agents is None:
            return
        began_s = time.monotonic()
        outages = self._registry.agents.outages(but=self.local)
        with self._cache.locked():
            # Another thread may have read them since.
            if began_s > self._outages_read_s:
                for name in outages.keys() - self._agents.keys():
                    self._agents[name] = AgentPoller(self._registry.add_remote(name))
                self._outages_read_s, self.outages = began_s, {name: it for name, it in outages.items() if it}
                self._cache.set_faults({name: it.reason if it else None for name, it in outages.items()})

    def request(self, since_s: Mapping[BackendPoller, float], patient: bool = False) -> dict[str, Round]:
        """Have each backend report, unless it has since the time given for it. Returns the rounds to wait for."""
        since_s = {poller: since for poller, since in since_s.items() if poller.name not in self.outages}
        if not since_s:
            return {}
        with self._cache.locked():
            self._cache.sync()
            groups = self._by_shared_stores(since_s)
        found: dict[str, Round] = {}
        with self._lock:
            for group in groups:
                for poller in group:
                    if poller.asked_s >= since_s.get(poller, -math.inf):
                        continue
                    if (running := self._running.get(poller)) and running.began_s >= since_s[poller]:
                        found[poller.name] = running
                    else:
                        found[poller.name] = self._queued.setdefault(frozenset(group), Round(group, patient))
                        found[poller.name].patient |= patient
            self._dispatch()
        return found

    def close(self) -> None:
        """An answer that comes later is dropped."""
        with self._lock:
            running = {each.done for each in self._running.values()}
        futures.wait(running, _CLOSE_S)
        self._closed = True

    def _by_shared_stores(self, pollers: Iterable[BackendPoller]) -> list[Sequence[BackendPoller]]:
        groups: list[Sequence[BackendPoller]] = []
        grouped: set[str] = set()
        for poller in pollers:
            if poller.name not in self.local:
                # An agent asks its own store-mates.
                groups.append([poller])
            elif poller.name not in grouped:
                mates = self._cache.with_store_mates([poller.name]) & self.local.keys()
                groups.append([self.local[name] for name in sorted(mates)])
                grouped |= mates
        return groups

    def _dispatch(self) -> None:
        """Start the queued rounds none of whose backends is in another. Call it with the lock."""
        ready, now_s = [], time.monotonic()
        for key, queued in list(self._queued.items()):
            if not any(poller in self._running for poller in key):
                queued.began_s = now_s
                self._running |= dict.fromkeys(key, self._queued.pop(key))
                ready.append(queued)
        if ready:
            try:
                background.start("round of reports", partial(self._run, ready))
            except RuntimeError as error:
                self._end(ready, error)

    def _end(self, ended: Sequence[Round], error: BaseException | None) -> None:
        for each in ended:
            for poller in each.pollers:
                del self._running[poller]
            if error:
                each.done.set_exception(error)
            else:
                each.done.set_result(None)

    def _run(self, waiting: list[Round]) -> None:
        try:
            began, polls = self._start_polls(waiting)
            together_s = time.monotonic() + _TOGETHER_S
            while waiting:
                if complete := _wait_for_some(waiting, polls, together_s):
                    self._save(began, complete, polls)
                    waiting = [each for each in waiting if each not in complete]
                    with self._lock:
                        self._end(complete, None)
                        self._dispatch()
        except BaseException as error:
            # Perhaps nobody is waiting for it.
            LOG.info("a round of reports failed: %s", describe(error))
            with self._lock:
                self._end(waiting, error)
                self._dispatch()

    def _start_polls(self, started: Sequence[Round]) -> tuple[order.Round, dict[BackendPoller, Poll]]:
        self._require_open()
        began, polls = self._db.write(order.begin_round), {}
        names = (poller.name for each in started for poller in each.pollers)
        new = {name: self.local[name] for name in names if name in self.local and not self._cache.has_figures(name)}
        retired = {
            pool.backend
            for pool in (self._db.read(settings.forgotten) if new else [])
            if pool.backend in new and not new[pool.backend].section.read_at.is_after(pool.at)
        }
        for each in started:
            for poller in each.pollers:
                # A backend that was forgotten after its section was read is not asked: its driver would mark it anew.
                if poller.name in retired and not self._cache.has_pools(poller.name):
                    poller.verified = False
                    polls[poller] = Poll.answered(PollResult(fault=FORGOTTEN))
                else:
                    first_contact = poller.name in new and poller.name not in retired
                    polls[poller] = poller.start(first_contact, each.patient, partial(self._ask_again, poller))
        return began, polls

    def _ask_again(self, poller: BackendPoller) -> None:
        with suppress(LedgerError):
            self.after_recovery |= self.request({poller: time.monotonic()})

    def _save(self, began: order.Round, complete: Sequence[Round], polls: Mapping[BackendPoller, Poll]) -> None:
        self._require_open()
        outcomes = {poller: polls[poller].outcome() for each in complete for poller in each.pollers}
        answers = [outcome.answer for outcome in outcomes.values() if outcome.answer]
        storing_s = time.monotonic()
        rejected = self._db.write(reports.save_round, began, answers, self._cache.known_record) if answers else {}
        for poller, outcome in outcomes.items():
            # A backend that answered as another storage stays unverified until it answers as the right one.
            good = outcome.answer and outcome.answer.good
            poller.verified = poller.name not in rejected and bool(poller.verified or good)
        with self._cache.locked():
            self._cache.sync()
            own = {each: outcome for each, outcome in outcomes.items() if each.name in self.local}
            self._cache.set_faults({each.name: each.fault(outcome, rejected) for each, outcome in own.items()})
        ended_s = time.monotonic()
        pool_count = sum(len(answer.pools) for answer in answers) or 1
        for each in complete:
            for poller in each.pollers:
                outcome = outcomes[poller]
                share = len(outcome.answer.pools) / pool_count if outcome.answer else 0
                poller.cost_s = outcome.cost_s + share * (ended_s - storing_s)
                poller.asked_s, poller.asked_round, poller.ended_s = each.began_s, began.number, ended_s
        # Ended claims are kept only for the reports' sake, and every kind of process takes reports, so they go here.
        if prunes := ended_s > self._pruned_s + _PRUNE_EVERY_S:
            self._pruned_s = ended_s
            self._db.write(claims.prune)
        stored = (name for answer in answers if answer.backend not in rejected for name in answer.good)
        try:
            self._sampler.sample(stored, began.time_us)
            if prunes:
                self._db.write(events.prune)
        except LedgerError as error:
            # The report is stored, and whoever waits for it needs no more.
            LOG.warning("the history was not kept up: %s", error)

    def _require_open(self) -> None:
        if self._closed:
            raise Conflict("the manager is closed")


def _wait_for_some(waiting: Sequence[Round], polls: Mapping[BackendPoller, Poll], together_s: float) -> list[Round]:
    """The rounds whose backends have all answered or timed out. Until `together_s`, it waits for all rounds."""

    def complete() -> list[Round]:
        return [each for each in waiting if all(polls[poller].is_over for poller in each.pollers)]

    pending = [polls[poller] for each in waiting for poller in each.pollers if not polls[poller].is_over]
    now_s = time.monotonic()
    if pending and (now_s < together_s or not complete()):
        calls, until_s = [each.call for each in pending], min(each.deadline_s for each in pending)
        if now_s < together_s:
            futures.wait(calls, min(until_s, together_s) - now_s)
        else:
            futures.wait(calls, until_s - now_s, futures.FIRST_COMPLETED)
    return complete()
