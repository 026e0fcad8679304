"""Runs rounds of reports in the background, so that a backend that hangs holds up only its own store."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial

from capacity import background
from capacity.errors import Conflict, describe
from capacity.ledger import claims, order, rounds, settings
from capacity.ledger.database import Database
from capacity.reports.board import FORGOTTEN, Board
from capacity.reports.watch import Asking, Outcome, Watch

LOG = logging.getLogger(__name__)

# The answers that come within this time are stored in one transaction.
_TOGETHER_S = 0.5
_PRUNE_EVERY_S = 60
_CLOSE_S = 1.0


@dataclass(eq=False)
class Round:
    """The asking of the backends that share stores."""

    watches: Sequence[Watch]
    #: Give even one that has hung its full time.
    patient: bool
    wanted_s: float = field(default_factory=time.monotonic)
    began_s: float = math.inf
    #: Set once the answers are stored.
    done: futures.Future[None] = field(default_factory=futures.Future)


class Rounds:
    def __init__(self, db: Database, board: Board, recovered: Callable[[Watch], object]) -> None:
        self._db = db
        self._board = board
        self._recovered = recovered
        self._lock = threading.Lock()
        self._running: dict[Watch, Round] = {}
        self._queued: dict[frozenset[Watch], Round] = {}
        self._pruned_s = -math.inf
        self._closed = False

    def request(
        self, groups: Sequence[Sequence[Watch]], since_s: Mapping[Watch, float], patient: bool
    ) -> dict[Watch, Round]:
        """For each watch whose last report began before its time in `since_s`, a round that begins after it."""
        found: dict[Watch, Round] = {}
        with self._lock:
            for group in groups:
                for watch in group:
                    if watch.asked_s >= since_s.get(watch, -math.inf):
                        continue
                    if (running := self._running.get(watch)) and running.began_s >= since_s[watch]:
                        found[watch] = running
                    else:
                        found[watch] = self._queued.setdefault(frozenset(group), Round(group, patient))
                        found[watch].patient |= patient
            self._dispatch()
        return found

    def close(self) -> None:
        """An answer that comes later is dropped."""
        with self._lock:
            running = {each.done for each in self._running.values()}
        futures.wait(running, _CLOSE_S)
        self._closed = True

    def _dispatch(self) -> None:
        ready, now_s = [], time.monotonic()
        for key, queued in list(self._queued.items()):
            if not any(watch in self._running for watch in key):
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
            for watch in each.watches:
                del self._running[watch]
            if error:
                each.done.set_exception(error)
            else:
                each.done.set_result(None)

    def _run(self, waiting: list[Round]) -> None:
        try:
            began, asking = self._ask(waiting)
            together_s = time.monotonic() + _TOGETHER_S
            while waiting:
                if complete := _wait_for_some(waiting, asking, together_s):
                    self._store(began, complete, asking)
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

    def _ask(self, started: Sequence[Round]) -> tuple[order.Round, dict[Watch, Asking]]:
        self._require_open()
        began, asking = self._db.write(order.begin_round), {}
        unknown = {w for each in started for w in each.watches if w.section and not self._board.knows(w.backend.name)}
        forgotten = self._db.read(settings.forgotten) if unknown else []
        for each in started:
            for watch in each.watches:
                name = watch.backend.name
                # Its driver must not even mark the storage again.
                retired = watch in unknown and any(p.backend == name and watch.read_before(p.at) for p in forgotten)
                if retired and not self._board.has_pools(name):
                    watch.proven = False
                    asking[watch] = Asking.answered(Outcome(fault=FORGOTTEN))
                else:
                    first_contact = watch in unknown and not retired
                    asking[watch] = watch.start(first_contact, each.patient, partial(self._recovered, watch))
        return began, asking

    def _store(self, began: order.Round, complete: Sequence[Round], asking: Mapping[Watch, Asking]) -> None:
        self._require_open()
        outcomes = {watch: asking[watch].outcome() for each in complete for watch in each.watches}
        answers = [outcome.answer for outcome in outcomes.values() if outcome.answer]
        folding_s = time.monotonic()
        strangers = self._db.write(rounds.fold, began, answers) if answers else {}
        for watch, outcome in outcomes.items():
            # One that has been seen to be another storage stays out until it is seen to be the right one again.
            good = outcome.answer and outcome.answer.good()
            watch.proven = watch.backend.name not in strangers and bool(watch.proven or good)
        with self._board.held():
            self._board.sync()
            self._board.set_faults({w.backend.name: w.fault(outcome, strangers) for w, outcome in outcomes.items()})
        ended_s = time.monotonic()
        pool_count = sum(len(answer.pools) for answer in answers) or 1
        for each in complete:
            for watch in each.watches:
                outcome = outcomes[watch]
                share = len(outcome.answer.pools) / pool_count if outcome.answer else 0
                watch.cost_s = outcome.cost_s + share * (ended_s - folding_s)
                watch.asked_s, watch.asked_round, watch.ended_s = each.began_s, began.number, ended_s
        if ended_s > self._pruned_s + _PRUNE_EVERY_S:
            self._pruned_s = ended_s
            self._db.write(claims.prune)

    def _require_open(self) -> None:
        if self._closed:
            raise Conflict("the manager is closed")


def _wait_for_some(waiting: Sequence[Round], asking: Mapping[Watch, Asking], together_s: float) -> list[Round]:
    """Those in which every backend has answered or is out of time: all of them, or after `together_s` any."""

    def complete() -> list[Round]:
        return [each for each in waiting if all(asking[watch].is_over for watch in each.watches)]

    pending = [asking[watch] for each in waiting for watch in each.watches if not asking[watch].is_over]
    now_s = time.monotonic()
    if pending and (now_s < together_s or not complete()):
        calls, until_s = [each.call for each in pending], min(each.deadline_s for each in pending)
        if now_s < together_s:
            futures.wait(calls, min(until_s, together_s) - now_s)
        else:
            futures.wait(calls, until_s - now_s, futures.FIRST_COMPLETED)
    return complete()
