"""What a decision must wait for. It waits only for the backend that it chose, and never with the board held."""

from collections.abc import Collection

from capacity.errors import BackendBusy
from capacity.model import Request
from capacity.reports import Board, Reporter
from capacity.scheduler.filters import matches
from capacity.shares import Slot


class MustWait(Exception):
    """For the chosen backend's report, or for a place in its share of the threads. Then decide again."""

    def __init__(self, backend: str) -> None:
        self.backend = backend


class Gate:
    """One request's. Making it asks for the reports that are due."""

    def __init__(
        self, board: Board, reporter: Reporter, pools: Collection[tuple[str, ...] | None], slot: Slot | None
    ) -> None:
        """`pools` has the patterns that each part of the request is held to, or None for any pool."""
        self._board = board
        self._reporter = reporter
        self._slot = slot
        self._reporting = reporter.before_decision(lambda name: any(may_use(board, name, each) for each in pools))
        #: The backends that were chosen, and had no place for this thread.
        self.busy: set[str] = set()

    def admit(self, pool: str) -> None:
        backend = self._board.states[pool].backend
        if backend in self._reporting or (self._slot and not self._slot.try_take(backend)):
            raise MustWait(backend)

    def wait_for(self, backend: str) -> None:
        try:
            if report := self._reporting.pop(backend, None):
                self._reporter.wait({backend: report})
            if self._slot:
                self._slot.take(backend)
        except BackendBusy:
            self.busy.add(backend)

    def without_busy(self, request: Request) -> Request:
        if not self.busy:
            return request
        pools = (pool.name for backend in sorted(self.busy) for pool in self._board.pools_of(backend))
        return request._replace(excluded=(*request.excluded, *pools))


def may_use(board: Board, backend: str, patterns: Collection[str] | None) -> bool:
    """Whether these patterns can name a pool of the backend, which may not have reported its pools yet."""
    if patterns is None:
        return True
    widened = [*patterns, *(pattern.partition("#")[0] for pattern in patterns)]
    return any(matches(pool, widened) for pool in board.pools_of(backend))
