"""Decides when the backends are asked, and asks those of one store together."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent import futures
from contextlib import suppress

from capacity import background, hooks
from capacity.backends import Backend
from capacity.config.values import Config
from capacity.errors import BackendBusy, BackendError, CapacityError
from capacity.hooks import Point
from capacity.ledger import claims, pools, rounds
from capacity.ledger.database import Database
from capacity.ledger.order import Moment
from capacity.ledger.schema import to_us
from capacity.ledger.view import PoolRecord
from capacity.reports.board import Board
from capacity.reports.rounds import Round, Rounds
from capacity.reports.watch import Watch
from capacity.shares import Shares

LOG = logging.getLogger(__name__)

# A report that takes longer than this is not waited for after an operation, and gets a tenth of the time.
_QUICK_S = 0.02
_REST_FACTOR = 9
# How long an operation waits for a report that used to be quick, or that it can do without.
_PATIENCE_S = 1.0
# An answer this new is not asked for again before a refusal, and agents' heartbeats are read this often.
RECENT_S = 1.0
_RETRY_AGENT_S = 2
_SILENT = "its agent is silent: it has stopped, or its log says why it can't serve this backend"


class Reporter:
    def __init__(
        self,
        db: Database,
        config: Config,
        read_at: Moment,
        board: Board,
        shares: Shares,
        remote: Callable[[str], Backend] | None = None,
    ) -> None:
        """`remote` makes a backend for one that an agent serves."""
        self._db = db
        self._config = config
        self._board = board
        self._shares = shares
        self._remote = remote
        self._watches = {
            name: Watch(
                Backend.configured(each, config.state_path),
                each.conf.report_timeout,
                each.conf.report_interval,
                read_at,
            )
            for name, each in config.backends.items()
        }
        self._rounds = Rounds(db, board, self._owe)
        self._progress = threading.Condition()
        self._hurried = 0
        self._restores = 0
        self._due_s = -math.inf

    def ask_due(self) -> dict[str, Round]:
        """Begin asking those that this process has never asked, or not within their `report_interval`."""
        now_s = time.monotonic()
        if now_s < self._due_s:
            return {}
        self._read_backends()
        watches = self._all()
        self._due_s = min([*map(self._next_s, watches), now_s + (RECENT_S if self._remote else math.inf)])
        # A round that another thread has under way will do.
        return self._request({w: now_s - w.interval_s for w in watches if self._next_s(w) <= now_s})

    def ensure_fresh(self, backends: Collection[str] | None = None) -> None:
        """Wait for the reports that are due, of these backends or of all."""
        due = self.ask_due()
        self._wait_if_free({name: each for name, each in due.items() if backends is None or name in backends})

    def before_decision(self, may_use: Callable[[str], bool]) -> dict[str, Round]:
        """Wait for the reports that a decision can't do without, and briefly for the others that are due.

        Returns those that are still under way: a decision that chooses such a backend must wait, and be made again.
        """
        due = {name: each for name, each in self.ask_due().items() if may_use(name)}
        if not due:
            return {}
        # Until its first answer, a backend counts as down.
        self._wait_if_free({name: each for name, each in due.items() if not self._watches[name].asked_round})
        until_s = max(each.wanted_s for each in due.values()) + _PATIENCE_S
        for done in futures.wait({each.done for each in due.values()}, max(0, until_s - time.monotonic())).done:
            done.result()
        return {name: each for name, each in due.items() if not each.done.done()}

    def wait(self, asked: Mapping[str, Round]) -> None:
        """Raises BackendBusy rather than hold more than a backend's share of the threads."""
        for backend, each in asked.items():
            with self._shares.slot(None if each.done.done() else backend):
                each.done.result()

    def ensure_contact(self) -> None:
        """Ask only those that this process has never asked."""
        self._read_backends()
        self._wait_if_free(self._request({w: 0 for w in self._all() if w.backend.config and not w.asked_round}))

    def refresh(self, backends: Collection[str] | None = None) -> None:
        """Ask now, and give even one that has hung its full time."""
        self._read_backends()
        chosen = [watch for watch in self._all() if backends is None or watch.backend.name in backends]
        asked = self._request(dict.fromkeys(chosen, time.monotonic()), patient=True)
        (self._wait_if_free if backends is None else self.wait)(asked)

    def before_refusal(self, backends: Collection[str]) -> None:
        """Ask these again, but for those that have just answered and have had nothing deleted since."""
        now_s = time.monotonic()
        self._read_backends()
        watches = [watch for watch in self._all() if watch.backend.name in backends]
        recent = {watch.backend.name: watch.asked_round for watch in watches if watch.asked_s > now_s - RECENT_S}
        if self._restores != self._board.view.restores:
            # Their answers went with the ledger that was replaced.
            self._restores, recent = self._board.view.restores, {}
        freed = self._db.read(claims.stores_freed_since, min(recent.values())) if recent else {}
        with self._board.held():
            for store_id, freed_round in freed.items():
                for name in self._board.view.members.get(store_id, ()):
                    if recent.get(backend := self._board.states[name].backend, math.inf) <= freed_round:
                        del recent[backend]
        asked = self._request({watch: now_s for watch in watches if watch.backend.name not in recent})
        self._wait_if_free(asked)
        # Of one that has never answered this process, there are no last figures to refuse by.
        self.wait({name: each for name, each in asked.items() if not self._watches[name].asked_round})

    def reach(self, pool: str, store: bool = True) -> tuple[Backend, PoolRecord]:
        """A pool's backend, once it has shown itself to be up and the right storage. Disabled is no bar."""
        record = self._board.record(pool)
        name = record.state.backend
        if record.fault or self._board.faults.get(name, "unknown"):
            self._read_backends()
            if name in self._config.backends and not store:
                return self._look(self._watches[name], record), record
            if name in self._watches:
                asked = self._request({self._watches[name]: time.monotonic()})
                if (own := asked.get(name)) and len(own.watches) > 1:
                    with self._shares.slot(name):
                        # A store-mate may be what hangs, and its figures are not needed here.
                        if futures.wait([own.done], max(0, own.wanted_s + _PATIENCE_S - time.monotonic())).not_done:
                            return self._look(self._watches[name], record), record
                self.wait(asked)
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
                self._wait_for_trailing(watch, since_s, _PATIENCE_S)

    def catch_up(self, backends: Collection[str] | None = None) -> None:
        """Take now the reports that finished work is still owed, of these backends' stores or of all."""
        with self._board.held():
            wanted = self._watches.keys() if backends is None else self._board.with_store_mates(backends)
        with self._progress:
            now_s, owed = time.monotonic(), [w for w in self._all() if w.trailing and w.backend.name in wanted]
            self._hurried += 1
            self._progress.notify_all()
        try:
            for watch in owed:
                with suppress(BackendBusy), self._shares.slot(watch.backend.name), self._progress:
                    self._wait_for_trailing(watch, now_s, now_s + 2 * watch.timeout_s - time.monotonic())
        finally:
            with self._progress:
                self._hurried -= 1

    def start_over(self, backend: str, read_at: Moment | None) -> None:
        """One of its pools was forgotten. `read_at` is when its section was since found to be still enabled."""
        self._board.sync()
        if watch := self._watches.get(backend):
            watch.asked_s, watch.asked_round, self._due_s = -math.inf, 0, -math.inf
            if watch.section and read_at:
                watch.section = watch.section._replace(read_at=read_at)

    def is_proven(self, backend: str) -> bool:
        return self._watches[backend].proven

    def backend(self, name: str) -> Backend:
        return self._watches[name].backend

    def close(self) -> None:
        self.catch_up()
        self._rounds.close()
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
        faults = {}
        for name, row in rows.items():
            if self._remote and row.has_agent and name not in self._watches:
                self._watches.setdefault(
                    name, Watch(self._remote(name), self._config.conf.rpc_response_timeout, _RETRY_AGENT_S)
                )
            if (watch := self._watches.get(name)) is None:
                continue
            if watch.backend.config is None:
                if not row.agent_alive or self._board.faults.get(name, _SILENT) == _SILENT:
                    faults[name] = None if row.agent_alive else _SILENT
            elif not watch.asked_round and row.hung and 0 <= row.age_us < to_us(watch.interval_s + watch.timeout_s):
                watch.hung = True
        self._board.set_faults(faults)

    def _wait_for_trailing(self, watch: Watch, since_s: float, limit_s: float) -> None:
        self._progress.wait_for(lambda: watch.asked_s >= since_s or not watch.trailing, limit_s)

    def _owe(self, watch: Watch) -> float:
        with self._progress:
            watch.owed_s = since_s = time.monotonic()
            if not watch.trailing:
                background.start("trailing report", lambda: self._trail(watch))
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
                hooks.reached(Point.REPORTING_AFTER_WORK)
                for each in self._request({watch: since_s}).values():
                    each.done.result()
            except BaseException as error:
                # The operation before it stands, and the next round makes up for this one.
                LOG.warning(
                    "no report of %s: %s", watch.backend.name, error, exc_info=not isinstance(error, CapacityError)
                )

    def _request(self, since_s: Mapping[Watch, float], patient: bool = False) -> dict[str, Round]:
        """Have each of these asked after its time, together with all that share a store with it."""
        since_s = {w: since for w, since in since_s.items() if self._board.faults.get(w.backend.name) != _SILENT}
        if not since_s:
            return {}
        with self._board.held():
            self._board.sync()
            groups = self._groups(since_s)
        return {watch.backend.name: each for watch, each in self._rounds.request(groups, since_s, patient).items()}

    def _groups(self, watches: Iterable[Watch]) -> list[list[Watch]]:
        groups, grouped = [], set[str]()
        for watch in watches:
            if (name := watch.backend.name) not in grouped:
                # An agent asks its own store-mates.
                mates = self._board.with_store_mates([name]) & self._config.backends.keys() if watch.section else {name}
                groups.append([self._watches[each] for each in sorted(mates)])
                grouped |= mates
        return groups

    def _wait_if_free(self, asked: Mapping[str, Round]) -> None:
        """A backend that holds its share of the threads is not waited for, and its last figures stand."""
        for backend, each in asked.items():
            with suppress(BackendBusy):
                self.wait({backend: each})

    def _look(self, watch: Watch, record: PoolRecord) -> Backend:
        """Make sure of a backend without storing its report."""
        outcome = watch.look()
        answers = [outcome.answer] if outcome.answer else []
        fault = watch.fault(outcome, self._db.read(rounds.impostors, answers))
        for answer in answers:
            said = answer.pools.get(record.driver_key, "its backend no longer reports it")
            fault = fault or answer.error or (said if isinstance(said, str) else None)
        if fault:
            raise BackendError(f"{record.state.name} is down: {fault}")
        return watch.backend
