"""Messages to and from agents' queues. The library can wait for a broker without end, so it is called in threads."""

import math
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

from capacity import background
from capacity.config.values import Config
from capacity.errors import BrokerUnavailable, ConfigError, OutcomeUnknown

#: Of the calls between managers and agents. Raise the minor for an addition, and the major for any other change.
PROTOCOL = "2.0"

# An agent at work on a call keeps saying so, and may go on for this long: clearing a large volume takes hours.
_LONGEST_CALL_S = 12 * 3600
#: A broker that takes longer to accept a message counts as away.
_PATIENCE_S = 5
# How long a look at the broker is believed if it went well, and if it didn't.
_GOOD_FOR_S, _BAD_FOR_S = 0.1, 1
# During an outage, a caller waits only this long for the next look.
_GLANCE_S = 0.25
_CLOSE_S = 0.3


class LoginRefused(BrokerUnavailable):
    pass


class NobodyListens(Exception):
    """The broker has no such queue, so the call reached no one."""


class Listener(NamedTuple):
    queue: str
    #: Takes no more calls. Its result comes once those in hand have been answered.
    close: Callable[[], "futures.Future[None]"]


class Bus:
    """Making one checks the options, and connects to nothing."""

    def __init__(self, config: Config, ledger_id: str = "") -> None:
        try:
            import oslo_messaging

            from capacity.backends import rabbit
        except ImportError:
            place = config.place("DEFAULT", "transport_url")
            raise ConfigError(f"{place}: install volume-capacity with its agent extra") from None
        self._messaging: Any = oslo_messaging
        self._rabbit = rabbit
        self._config = config
        # With the ledger's id, two deployments can share a broker.
        self.target = oslo_messaging.Target("capacity", f"capacity-{ledger_id}", version=PROTOCOL)
        self.timeout_s: float = config.conf.rpc_response_timeout
        self._transport = rabbit.open_transport(config)
        url = oslo_messaging.TransportURL.parse(self._transport.conf, config.conf.transport_url)
        self.hosts = [(each.hostname, each.port or 5672) for each in url.hosts] or [("localhost", 5672)]
        self._lock = threading.Lock()
        self._look: futures.Future[None] | None = None
        self._look_until_s = self._looked_s = -math.inf
        self._fault: BrokerUnavailable | None = None
        #: How often its connections were given up. A reply to a call from before then can't arrive.
        self.outages = 0

    def fault(self) -> BrokerUnavailable | None:
        """Why the broker can't be used just now. Callers share one look at it."""
        with self._lock:
            age_s = time.monotonic() - self._looked_s
            if age_s < (_BAD_FOR_S if self._fault else _GOOD_FOR_S):
                return self._fault
            if self._look is None or self._look.done():
                self._look = background.start("look at the broker", self._look_now)
                self._look_until_s = time.monotonic() + (_GLANCE_S if self._fault and age_s < _PATIENCE_S else math.inf)
            look, until_s = self._look, self._look_until_s
        futures.wait([look], max(0, min(2 * _PATIENCE_S, until_s - time.monotonic())))
        return self._fault

    def ping(self, queue: str) -> bool:
        """Whether the broker has that queue. Raises BrokerUnavailable."""
        try:
            self._within_patience(lambda transport: self._client(transport, queue).cast({}, "ping"))
        except self._messaging.MessageUndeliverable:
            return False
        return True

    def call(self, queue: str, **arguments: Any) -> "futures.Future[Any]":
        """Its result is the reply, NobodyListens or OutcomeUnknown."""
        # The library's agent shows signs of life only to a caller that allows it two seconds.
        limits: dict[str, Any] = {"timeout": _LONGEST_CALL_S, "call_monitor_timeout": max(2, self.timeout_s)}
        client = self._client(self._transport, queue, **limits)

        def reply() -> Any:
            try:
                return client.call({}, "call", **arguments)
            except self._messaging.MessageUndeliverable:
                raise NobodyListens from None
            except self._messaging.MessagingTimeout:
                raise OutcomeUnknown(f"its agent did not answer within {self.timeout_s:g} s") from None
            except self._messaging.MessageDeliveryFailure as error:
                # The message may have got through all the same.
                raise OutcomeUnknown(str(self._unavailable(error))) from None
            except Exception as error:
                raise OutcomeUnknown(f"the call to its agent failed: {_first_line(error)}") from None

        return background.start("call an agent", reply)

    def listen(self, endpoint: object, threads: int) -> Listener:
        """On a new queue, with connections of its own. Raises BrokerUnavailable."""
        queue, transport = uuid.uuid4().hex, self._rabbit.open_transport(self._config)
        server = self._messaging.get_rpc_server(transport, self.target(server=queue), [endpoint])
        started = background.start("listen", lambda: server.start(threads))

        def stop() -> None:
            started.result()
            stopped = background.start("stop listening", server.stop)
            # It notices the stop only when a message wakes it.
            with suppress(BrokerUnavailable):
                while futures.wait([stopped], 0.01).not_done and self.ping(queue):
                    pass
            stopped.result()
            server.wait()
            self._rabbit.close_transport(transport)

        listener = Listener(queue, lambda: background.start("close a listener", stop))
        try:
            started.result(_PATIENCE_S)
        except Exception as error:
            listener.close()
            raise self._unavailable(error) from None
        return listener

    def close(self) -> None:
        futures.wait([self._discard(self._transport)], _CLOSE_S)

    def _discard(self, transport: Any) -> "futures.Future[None]":
        return background.start("close the bus", lambda: self._rabbit.close_transport(transport))

    def _client(self, transport: Any, queue: str, mandatory: bool = True, **limits: Any) -> Any:
        options = self._messaging.TransportOptions(at_least_once=mandatory)
        target, tries = self.target(server=queue), len(self.hosts)
        return self._messaging.get_rpc_client(transport, target, retry=tries, transport_options=options, **limits)

    def _look_now(self) -> None:
        with suppress(BrokerUnavailable):
            self._within_patience(lambda transport: self._client(transport, "nobody", mandatory=False).cast({}, "ping"))

    def _within_patience(self, send: Callable[[Any], object]) -> None:
        transport = self._transport
        try:
            background.start("ping", lambda: send(transport)).result(_PATIENCE_S)
        except self._messaging.MessageUndeliverable:
            raise
        except Exception as error:
            with self._lock:
                fault = self._unavailable(error)
                if transport is self._transport:
                    # Its connections may be dead without knowing, and the broker would keep their queue locked.
                    self._transport, self.outages = self._rabbit.open_transport(self._config), self.outages + 1
                    self._fault, self._looked_s = fault, time.monotonic()
                    self._discard(transport)
            raise fault from None
        self._fault, self._looked_s = None, time.monotonic()

    def _unavailable(self, error: BaseException) -> BrokerUnavailable:
        broker = f"the message broker at {', '.join(f'{host}:{port}' for host, port in self.hosts)}"
        if self._rabbit.is_refusal(error):
            return LoginRefused(f"{broker} refuses the user, password or virtual host: {_first_line(error)}")
        cause = _first_line(error) or f"it did not answer within {_PATIENCE_S} s"
        return BrokerUnavailable(f"{broker} can't be reached: {cause}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
