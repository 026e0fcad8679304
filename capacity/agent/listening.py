"""Keeps an agent on the bus. It counts as listening only while a message that it sends itself comes back."""

import logging
import threading
from concurrent import futures
from typing import Any

from capacity.agent.dispatcher import Dispatcher
from capacity.backends.bus import Bus, Listener
from capacity.errors import BrokerUnavailable

LOG = logging.getLogger(__name__)

_ECHO_S = 5
_CLOSE_S = 5


class _Receiver:
    """oslo.messaging calls its public methods, each with a context first."""

    def __init__(self, target: Any, dispatcher: Dispatcher, heard: threading.Event) -> None:
        self.target = target
        self._dispatcher = dispatcher
        self._heard = heard

    def ping(self, _context: object) -> None:
        self._heard.set()

    def call(self, _context: object, **message: Any) -> dict[str, Any]:
        return self._dispatcher.answer(**message)


class Listening:
    def __init__(self, bus: Bus, dispatcher: Dispatcher, threads: int) -> None:
        self._bus = bus
        self._threads = threads
        self._heard = threading.Event()
        self._receiver = _Receiver(bus.target, dispatcher, self._heard)
        self._listener: Listener | None = None

    def confirm(self) -> str:
        """The queue on which it listens, which is a new one after an outage. Raises BrokerUnavailable."""
        if self._listener:
            try:
                if self._echoes(self._listener):
                    return self._listener.queue
            except BrokerUnavailable as error:
                LOG.warning("%s", error)
            self._listener.close()
            self._listener = None
        if fault := self._bus.fault():
            raise type(fault)(str(fault))
        self._listener = self._bus.listen(self._receiver, self._threads)
        if not self._echoes(self._listener):
            raise BrokerUnavailable("the message broker does not deliver its calls")
        return self._listener.queue

    def close(self) -> None:
        """The last replies are sent first."""
        futures.wait([self._listener.close()] if self._listener else [], _CLOSE_S)
        self._bus.close()

    def _echoes(self, listener: Listener) -> bool:
        self._heard.clear()
        return self._bus.ping(listener.queue) and self._heard.wait(_ECHO_S)
