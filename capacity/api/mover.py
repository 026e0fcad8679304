"""Runs moves, which can take hours, beyond the requests that began them."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import falcon

from capacity.api.slots import Slots
from capacity.errors import BackendBusy, CapacityError, Conflict
from capacity.manager import VolumeManager
from capacity.model import Volume

LOG = logging.getLogger(__name__)

MAX_MOVES = 4
GRACE_S = 5


class Mover:
    def __init__(self, manager: VolumeManager, slots: Slots) -> None:
        self._manager = manager
        self._threads = ThreadPoolExecutor(MAX_MOVES, "move")
        self._slots = slots
        #: By backend, the moves whose copy has yet to begin.
        self._starting = Counter[str]()
        self._lock = threading.Lock()
        self._deadline_s = math.inf

    def start(self, volume: Volume, pool: str | None, assume_idle: bool) -> None:
        """Returns once the copy has begun, and raises what comes before that."""
        source, target = ((name if isinstance(name, str) else "").partition("#")[0] for name in (volume.pool, pool))
        with self._beginning({source, target} - {""}), self._manager.shares.slot(source):
            if (slot := self._slots.take()) is None:
                text = f"This service is already making {MAX_MOVES} moves. Try again when one has ended."
                raise falcon.HTTPTooManyRequests(description=text, retry_after=30)
            begun: Future[None] = Future()
            self._threads.submit(self._move, volume, pool, assume_idle, slot, begun)
            begun.result()

    @contextmanager
    def _beginning(self, backends: set[str]) -> Iterator[None]:
        """A backend that hangs before its copies begin must leave a place for the moves of the others."""
        with self._lock:
            if stuck := [name for name in backends if self._starting[name] >= MAX_MOVES - 1]:
                raise BackendBusy(f"{stuck[0]} has yet to begin {MAX_MOVES - 1} other moves")
            self._starting += Counter(backends)
        try:
            yield
        finally:
            with self._lock:
                self._starting -= Counter(backends)

    def wind_down(self) -> None:
        """A copy that isn't done within GRACE_S from now is undone, and its volume stays where it was."""
        self._deadline_s = min(self._deadline_s, time.monotonic() + GRACE_S)

    def close(self) -> None:
        self.wind_down()
        self._threads.shutdown()

    def _move(self, volume: Volume, pool: str | None, assume_idle: bool, slot: int, begun: Future[None]) -> None:
        def progress(*_: object) -> None:
            if time.monotonic() > self._deadline_s:
                raise Conflict("the move was given up, because the service is stopping")
            if not begun.done():
                begun.set_result(None)

        try:
            try:
                self._manager.move_volume(
                    volume, pool, tenant=volume.tenant, assume_idle=assume_idle, progress=progress
                )
            finally:
                self._slots.give_back(slot)
        except Exception as error:
            if begun.done():
                LOG.warning("volume %s was not moved: %s", volume.id, error, exc_info=_unexpected(error))
            else:
                begun.set_exception(error)
        if not begun.done():
            begun.set_result(None)


def _unexpected(error: Exception) -> bool:
    return not isinstance(error, CapacityError)
