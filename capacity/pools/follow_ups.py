"""The report that follows an operation, so that the pool's figures show what it did."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress

from capacity import background, hooks
from capacity.backends.shares import ThreadShares
from capacity.errors import BackendBusy, CapacityError, LedgerError
from capacity.hooks import Point
from capacity.pools.cache import PoolCache
from capacity.pools.poller import BackendPoller, LocalPoller
from capacity.pools.rounds import Rounds

LOG = logging.getLogger(__name__)

# An operation waits for a report only if the last one was this quick, and then for a second at most. A slower backend
# is asked in the background, with pauses nine times as long as its reports. So is one on which operations overlap,
# since it would otherwise report without a break.
_QUICK_S = 0.02
_PATIENCE_S = 1.0
_REST_FACTOR = 9

#: Takes the name of a pool that is to report once the operation has ended.
ReportOn = Callable[[str], None]


class FollowUps:
    def __init__(self, cache: PoolCache, rounds: Rounds, shares: ThreadShares) -> None:
        self._cache = cache
        self._rounds = rounds
        self._shares = shares
        self._progress = threading.Condition()
        # For each backend that has a thread here: when the last operation ended that still needs a report, or None.
        self._pending: dict[BackendPoller, float | None] = {}
        # The backends whose report an operation is waiting for, and those on which another has ended meanwhile.
        self._awaited: set[BackendPoller] = set()
        self._busy: set[BackendPoller] = set()
        self._hurried = 0

    @contextmanager
    def after_block(self) -> Iterator[ReportOn]:
        """The pools that are named within the block report after it, unless the ledger has failed or we are exiting."""
        names: set[str] = set()
        try:
            yield names.add
        except (LedgerError, KeyboardInterrupt, SystemExit):
            names.clear()
            raise
        finally:
            for backend in {pool.backend for name in names if (pool := self._cache.get(name))}:
                if poller := self._rounds.poller(backend):
                    self._request(poller)

    def catch_up(self, backends: Collection[str] | None = None) -> None:
        """Wait for the reports that are pending, of these backends' stores or of all, and skip their pauses."""
        mates = None if backends is None else self._cache.with_store_mates(backends)
        with self._progress:
            now_s, pending = time.monotonic(), [each for each in self._pending if mates is None or each.name in mates]
            self._hurried += 1
            self._progress.notify_all()
        try:
            for poller in pending:
                with suppress(BackendBusy), self._shares.slot(poller.name), self._progress:
                    self._wait(poller, now_s, now_s + 2 * poller.timeout_s - time.monotonic())
            for name, each in self._rounds.after_recovery.copy().items():
                if not each.done.done() and (mates is None or name in mates):
                    with suppress(BackendBusy), self._shares.slot(name):
                        limit_s = 2 * max(poller.timeout_s for poller in each.pollers)
                        futures.wait([each.done], max(0, now_s + limit_s - time.monotonic()))
        finally:
            with self._progress:
                self._hurried -= 1

    def _request(self, poller: BackendPoller) -> None:
        with self._progress:
            if poller not in self._pending:
                background.start("follow-up report", lambda: self._follow(poller))
            self._pending[poller] = since_s = time.monotonic()
            if poller in self._awaited:
                self._busy.add(poller)
            if self._is_quick(poller) and not poller.hung:
                self._awaited.add(poller)
                try:
                    self._wait(poller, since_s, _PATIENCE_S)
                finally:
                    self._awaited.remove(poller)

    def _wait(self, poller: BackendPoller, since_s: float, limit_s: float) -> None:
        self._progress.wait_for(lambda: poller.asked_s >= since_s or poller not in self._pending, limit_s)

    def _follow(self, poller: BackendPoller) -> None:
        while True:
            with self._progress:
                self._progress.notify_all()
                if self._pending[poller] is None:
                    del self._pending[poller]
                    self._busy.discard(poller)
                    return
                if not self._is_quick(poller):
                    rest_s = poller.ended_s + _REST_FACTOR * poller.cost_s - time.monotonic()
                    self._progress.wait_for(lambda: self._hurried, rest_s)
                since_s, self._pending[poller] = self._pending[poller] or 0, None
            try:
                hooks.reached(Point.REPORTING_AFTER_WORK)
                for each in self._rounds.request({poller: since_s}).values():
                    each.done.result()
            except BaseException as error:
                # The operation before it stands, and the next round makes up for this one.
                LOG.warning("no report of %s: %s", poller.name, error, exc_info=not isinstance(error, CapacityError))

    def _is_quick(self, poller: BackendPoller) -> bool:
        """An agent's report takes a call and two processes' commits, which would double a create's time."""
        return isinstance(poller, LocalPoller) and poller.cost_s <= _QUICK_S and poller not in self._busy
