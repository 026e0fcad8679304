"""Runs moves, which can take hours, beyond the requests that began them."""

import logging
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import falcon

from capacity.api.faults import RETRY_AFTER_S
from capacity.api.slots import Slots
from capacity.errors import CapacityError, Conflict
from capacity.manager import VolumeManager
from capacity.model import Volume

LOG = logging.getLogger(__name__)

MAX_MOVES = 4
GRACE_S = 5
# Of the threads that serve requests. A backend that hangs holds those that wait for a copy to begin.
_WAITING_SHARE = 0.25


class Mover:
    def __init__(self, manager: VolumeManager, slots: Slots, request_threads: int) -> None:
        self._manager = manager
        self._threads = ThreadPoolExecutor(MAX_MOVES, "move")
        self._slots = slots
        self._waiters = threading.BoundedSemaphore(max(1, int(request_threads * _WAITING_SHARE)))
        self._deadline_s = math.inf

    def start(self, volume: Volume, pool: str | None, assume_idle: bool) -> None:
        """Returns once the copy has begun, and raises what comes before that."""
        if (slot := self._slots.take()) is None:
            text = f"This service is already making {MAX_MOVES} moves. Try again when one has ended."
            raise falcon.HTTPTooManyRequests(description=text, retry_after=30)
        if not self._waiters.acquire(blocking=False):
            self._slots.give_back(slot)
            text = "Other moves are still waiting for their backends to begin. Try again shortly."
            raise falcon.HTTPServiceUnavailable(description=text, retry_after=RETRY_AFTER_S)
        try:
            begun: Future[None] = Future()
            self._threads.submit(self._move, volume, pool, assume_idle, slot, begun)
            begun.result()
        finally:
            self._waiters.release()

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
