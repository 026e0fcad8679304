"""Decides when the backends are asked, and asks those of one store together."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from capacity.backends import Backend
from capacity.config.values import Config
from capacity.errors import BackendError, CapacityError
from capacity.ledger import claims, pools, rounds
from capacity.ledger.database import Database
from capacity.ledger.schema import to_us
from capacity.ledger.view import PoolRecord
from capacity.reports.board import Board
from capacity.reports.watch import Outcome, Watch

LOG = logging.getLogger(__name__)

# A report that takes longer than this is not waited for after an operation, and gets a tenth of the time.
_QUICK_S = 0.02
_REST_FACTOR = 9
# How long an operation waits for a report that used to be quick.
_PATIENCE_S = 1.0
# An answer this new is not asked for again before a refusal, and agents' heartbeats are read this often.
_RECENT_S = 1.0
_PRUNE_EVERY_S = 60
_RETRY_AGENT_S = 2
_SILENT = "its agent is silent: it has stopped, or its log says why it can't serve this backend"


class Reporter:
    def __init__(
        self, db: Database, config: Config, board: Board, remote: Callable[[str], Backend] | None = None
    ) -> None:
        """`remote` makes a backend for one that an agent serves."""
        self._db = db
        self._config = config
        self._board = board
        self._remote = remote
        self._watches = {
            name: Watch(
                Backend.configured(each, config.state_path), each.conf.report_timeout, each.conf.report_interval
            )
            for name, each in config.backends.items()
        }
        self._progress = threading.Condition()
        self._hurried = 0
        self._due_s = -math.inf
        self._pruned_s = -math.inf

    def ensure_fresh(self) -> None:
        """Ask those that this process has never asked, or not within their `report_interval`."""
        now_s = time.monotonic()
        if now_s < self._due_s:
            return
        self._read_backends()
        due = [watch for watch in self._all() if self._next_s(watch) <= now_s]
        # A round that another thread has under way will do.
        self._round(due, lambda watch: self._next_s(watch) <= now_s)
        self._due_s = min([*map(self._next_s, self._all()), now_s + (_RECENT_S if self._remote else math.inf)])

    def ensure_contact(self) -> None:
        """Ask only those that this process has never asked."""
        self._read_backends()
        self._round([w for w in self._all() if w.backend.config and not w.asked_us], lambda watch: not watch.asked_us)

    def refresh(self, backends: Collection[str] | None = None) -> None:
        """Ask now, and give even one that has hung its full time."""
        self._read_backends()
        chosen = [watch for watch in self._all() if backends is None or watch.backend.name in backends]
        self._round(chosen, _older_than(time.monotonic()), patient=True)

    def before_refusal(self, backends: Collection[str]) -> None:
        """Ask these again, but for those that have just answered and have had nothing deleted since."""
        now_s = time.monotonic()
        self._read_backends()
        watches = [watch for watch in self._all() if watch.backend.name in backends]
        recent = {watch.backend.name: watch.asked_us for watch in watches if watch.asked_s > now_s - _RECENT_S}
        freed = self._db.read(claims.stores_freed_since, min(recent.values())) if recent else {}
        with self._board.held():
            for store_id, freed_us in freed.items():
                for name in self._board.view.members.get(store_id, ()):
                    if recent.get(backend := self._board.states[name].backend, math.inf) <= freed_us:
                        del recent[backend]
        self._round([watch for watch in watches if watch.backend.name not in recent], _older_than(now_s))

    def reach(self, pool: str, store: bool = True) -> tuple[Backend, PoolRecord]:
        """A pool's backend, once it has shown itself to be up and the right storage. Disabled is no bar."""
        record = self._board.record(pool)
        name = record.state.backend
        if record.fault or self._board.faults.get(name, "unknown"):
            self._read_backends()
            if name in self._config.backends and not store:
                return self._look(self._watches[name], record), record
            if name in self._watches:
                self._round([self._watches[name]], _older_than(time.monotonic()))
            with self._board.held():
                record = self._board.record(pool)
                if reason := self._board.states[pool].reason:
                    raise BackendError(f"{pool} is down: {reason}")
        return self._watches[name].backend, record

    def after_work(self, backend: str) -> None:
        """See that a report follows. It is waited for only if the backend's reports are quick."""
        if (watch := self._watches.get(backend)) is None:
            return
        since_s = self._owe(watch)
        if watch.cost_s <= _QUICK_S and not watch.hung:
            with self._progress:
                self._progress.wait_for(lambda: watch.asked_s >= since_s or not watch.trailing, _PATIENCE_S)

    def catch_up(self) -> None:
        """Take now the reports that finished work is still owed."""
        with self._progress:
            now_s, owed = time.monotonic(), [watch for watch in self._all() if watch.trailing]
            self._hurried += 1
            try:
                self._progress.notify_all()
                self._progress.wait_for(
                    lambda: all(watch.asked_s >= now_s or not watch.trailing for watch in owed),
                    max((2 * watch.timeout_s for watch in owed), default=0),
                )
            finally:
                self._hurried -= 1

    def start_over(self, backend: str) -> None:
        """One of its pools was forgotten, so what this process knew of it no longer holds."""
        if watch := self._watches.get(backend):
            watch.settled_keys, watch.asked_s, self._due_s = frozenset(), -math.inf, -math.inf
        self._board.sync()

    def is_proven(self, backend: str) -> bool:
        return self._watches[backend].proven

    def backend(self, name: str) -> Backend:
        return self._watches[name].backend

    def close(self) -> None:
        self.catch_up()
        for watch in self._all():
            watch.backend.close()

    def _all(self) -> list[Watch]:
        return list(self._watches.values())

    def _next_s(self, watch: Watch) -> float:
        if watch.backend.config is None and self._board.faults.get(watch.backend.name) in (None, _SILENT):
            # Its agent keeps it fresh.
            return math.inf
        return watch.asked_s + watch.interval_s

    def _read_backends(self) -> None:
        """Learn from the ledger which backends have hung lately, and which have a live agent."""
        rows = self._db.read(pools.backend_rows)
        now_us, faults = self._db.now_us(), {}
        for name, row in rows.items():
            if self._remote and row.agent_alive is not None and name not in self._watches:
                self._watches.setdefault(
                    name, Watch(self._remote(name), self._config.conf.rpc_response_timeout, _RETRY_AGENT_S)
                )
            if (watch := self._watches.get(name)) is None:
                continue
            if watch.backend.config is None:
                if not row.agent_alive or self._board.faults.get(name, _SILENT) == _SILENT:
                    faults[name] = None if row.agent_alive else _SILENT
            elif not watch.asked_us and row.hung and now_us - row.began_us < to_us(watch.interval_s + watch.timeout_s):
                watch.hung = True
        self._board.set_faults(faults)

    def _owe(self, watch: Watch) -> float:
        with self._progress:
            watch.owed_s = since_s = time.monotonic()
            if not watch.trailing:
                threading.Thread(target=self._trail, args=[watch], name="trailing report", daemon=True).start()
                watch.trailing = True
        return since_s

    def _trail(self, watch: Watch) -> None:
        while True:
            with self._progress:
                self._progress.notify_all()
                if watch.owed_s is None:
                    watch.trailing = False
                    return
                if watch.cost_s > _QUICK_S:
                    rest_s = watch.ended_s + _REST_FACTOR * watch.cost_s - time.monotonic()
                    self._progress.wait_for(lambda: self._hurried, rest_s)
                since_s, watch.owed_s = watch.owed_s, None
            try:
                self._round([watch], _older_than(since_s))
            except Exception as error:
                # The operation before it stands, and the next round makes up for this one.
                LOG.warning(
                    "no report of %s: %s", watch.backend.name, error, exc_info=not isinstance(error, CapacityError)
                )

    def _round(self, watches: Iterable[Watch], wanted: Callable[[Watch], bool], patient: bool = False) -> None:
        """Ask those that are still `wanted` once their turn has come, and all that share a store with them."""
        watches = [watch for watch in watches if self._board.faults.get(watch.backend.name) != _SILENT]
        if not watches:
            return
        with self._board.held():
            self._board.sync()
            # An agent asks its own store-mates.
            local = [watch.backend.name for watch in watches if watch.backend.config]
            mates = self._board.with_store_mates(local) & self._config.backends.keys()
        group = [self._watches[name] for name in sorted(mates.union(watch.backend.name for watch in watches))]
        with ExitStack() as turns:
            for watch in group:
                turns.enter_context(watch.turn)
            if any(map(wanted, watches)):
                self._ask(group, patient)

    def _ask(self, group: Sequence[Watch], patient: bool) -> None:
        began_s, began_us = time.monotonic(), self._db.now_us()
        waits = [w.start(not self._board.knows(w.backend.name), patient, partial(self._owe, w)) for w in group]
        outcomes = [wait() for wait in waits]
        answers = [outcome.answer for outcome in outcomes if outcome.answer]
        folding_s = time.monotonic()
        strangers = self._db.write(rounds.fold, began_us, answers) if answers else {}
        faults = {w.backend.name: _fault(w, outcome, strangers) for w, outcome in zip(group, outcomes, strict=True)}
        with self._board.held():
            self._board.sync()
            self._board.set_faults(faults)
        ended_s = time.monotonic()
        pool_count = sum(len(answer.pools) for answer in answers) or 1
        for watch, outcome in zip(group, outcomes, strict=True):
            share = len(outcome.answer.pools) / pool_count if outcome.answer else 0
            watch.cost_s = outcome.cost_s + share * (ended_s - folding_s)
            watch.asked_s, watch.asked_us, watch.ended_s = began_s, began_us, ended_s
            # One that has been seen to be another storage stays out until it is seen to be the right one again.
            if watch.backend.name in strangers:
                watch.settled_keys = frozenset()
            elif outcome.answer:
                watch.settled_keys |= {key for key, _ in outcome.answer.good().values()}
            self._due_s = min(self._due_s, self._next_s(watch))
        if ended_s > self._pruned_s + _PRUNE_EVERY_S:
            self._pruned_s = ended_s
            self._db.write(claims.prune)

    def _look(self, watch: Watch, record: PoolRecord) -> Backend:
        """Make sure of a backend without storing its report."""
        with watch.turn:
            outcome = watch.start(False, False, lambda: None)()
        answers = [outcome.answer] if outcome.answer else []
        fault = _fault(watch, outcome, self._db.read(rounds.impostors, answers))
        for answer in answers:
            said = answer.pools.get(record.driver_key, "its backend no longer reports it")
            fault = fault or answer.error or (said if isinstance(said, str) else None)
        if fault:
            raise BackendError(f"{record.state.name} is down: {fault}")
        return watch.backend


def _older_than(since_s: float) -> Callable[[Watch], bool]:
    return lambda watch: watch.asked_s < since_s


def _fault(watch: Watch, outcome: Outcome, strangers: dict[str, str]) -> str | None:
    if fault := strangers.get(watch.backend.name) or outcome.fault:
        return fault
    if outcome.answer and not (watch.proven or outcome.answer.good()):
        return outcome.answer.error or "; ".join(map(str, outcome.answer.pools.values())) or "it reports no pool"
    return None
