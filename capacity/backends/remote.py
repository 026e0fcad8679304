"""Backends that an agent serves, called over oslo.messaging. `agent/endpoint.py` is the other end."""

import dataclasses
import threading
from concurrent import futures
from typing import Any

from oslo_config import cfg

from capacity import background
from capacity.backends import calls
from capacity.backends.backend import DRIVER_ERRORS, Backend
from capacity.backends.calls import Call
from capacity.config.values import Config
from capacity.errors import BackendError, ConfigError, OutcomeUnknown, describe
from capacity.model import BackendVolume
from capacity.plugins import did_you_mean

#: Of the calls between managers and agents. Raise the minor for an addition, the major for any other change.
RPC_VERSION = "1.1"
#: Among the calls that an agent names: it can copy between two of its own backend's volumes.
COPY = "copy"

_RABBIT = "oslo_messaging_rabbit"
# An agent at work on a call keeps saying so, and may go on for this long: clearing a large volume takes hours.
_LONGEST_CALL_S = 12 * 3600
_HELLO_S = 10
_CLOSE_S = 2


class Bus:
    """Making one checks the options, and connects to nothing."""

    def __init__(self, config: Config, ledger_id: str = "") -> None:
        place = config.place("DEFAULT", "transport_url")
        try:
            import oslo_messaging
            from oslo_messaging import opts
        except ImportError:
            raise ConfigError(f"{place}: install volume-capacity with its agent extra") from None
        self.messaging: Any = oslo_messaging
        self._ledger_id = ledger_id
        self.timeout_s = config.conf.rpc_response_timeout
        conf = _library_options(config, dict(opts.list_opts())[_RABBIT])
        try:
            self.transport = oslo_messaging.get_rpc_transport(conf, config.conf.transport_url)
        except Exception:
            # Its message would repeat the password.
            raise ConfigError(f"{place}: not a URL like rabbit://USER:PASSWORD@HOST:5672/") from None
        self._greeting: futures.Future[Any] | None = None
        self._lock = threading.Lock()

    def target(self, backend: str) -> Any:
        # With the ledger's id, two deployments can share a broker.
        topic = f"capacity.{self._ledger_id}.{backend}"
        return self.messaging.Target(exchange="capacity", topic=topic, version=RPC_VERSION)

    def greet(self, backend: str) -> list[str]:
        """The names of the calls that an agent's driver has.

        The library's first call waits for the broker without end, so it is made in a thread, one at a time.
        """
        limit_s = min(_HELLO_S, self.timeout_s)
        with self._lock:
            if self._greeting is None:
                self._greeting = background.start("first call", lambda: self.call(backend, "hello", limit_s))
        if futures.wait([self._greeting], 1.5 * limit_s).not_done:
            raise BackendError("the message broker can't be reached")
        try:
            return list(self.call(backend, "hello", limit_s))
        except OutcomeUnknown as error:
            # Nothing that could land later has been sent.
            raise BackendError(str(error)) from None

    def call(self, backend: str, method: str, limit_s: float | None = None, **arguments: Any) -> Any:
        limits = (
            {"timeout": limit_s} if limit_s else {"timeout": _LONGEST_CALL_S, "call_monitor_timeout": self.timeout_s}
        )
        client = self.messaging.get_rpc_client(self.transport, self.target(backend), retry=1, **limits)
        try:
            reply = client.call({}, method, **arguments)
        except self.messaging.MessagingTimeout:
            raise OutcomeUnknown(f"its agent did not answer within {limit_s or self.timeout_s:g} s") from None
        except Exception as error:
            # The message may have got through all the same.
            raise OutcomeUnknown(f"the call to its agent failed: {describe(error)}") from None
        if "error" in reply:
            raise next((kind for kind in DRIVER_ERRORS if kind.code == reply["error"]), BackendError)(reply["detail"])
        return reply["result"]

    def close(self) -> None:
        # The cleanup needs locks that a call holds for as long as it waits for the broker.
        if self._greeting is None or self._greeting.done():
            futures.wait([background.start("close bus", self.transport.cleanup)], _CLOSE_S)


class RemoteBackend(Backend):
    def __init__(self, name: str, bus: Bus) -> None:
        super().__init__(name, bus.timeout_s)
        self._bus = bus
        self._calls: list[str] | None = None
        self._lock = threading.Lock()

    def greet(self) -> list[str]:
        """Once for each process, before any other call. A greeting that failed is tried again."""
        with self._lock:
            if self._calls is None:
                self._calls = self._bus.greet(self.name)
            return self._calls

    def report(self) -> None:
        """The agent has the pools' settings and store-mates, so it puts the report into the ledger itself."""
        self._bus.call(self.name, "report")

    def copy(self, target: BackendVolume) -> Any:
        """Have the agent make the target, and fill it from the source that the ledger names. Returns its location."""
        with self.translated():
            return self._bus.call(self.name, "on_volume", call=COPY, volume=to_wire(target))

    def _has(self, call: Call[Any, Any]) -> bool:
        return call.name in self.greet()

    def _invoke(self, call: Call[Any, Any], *args: Any) -> Any:
        if not call.over_bus:
            raise BackendError(f"{call.name} doesn't travel over the message bus")
        self.greet()
        if call is calls.LIST:
            return [BackendVolume(**fields) for fields in self._bus.call(self.name, call.name, pool=args[0])]
        if call in (calls.CONNECT, calls.DISCONNECT):
            return self._bus.call(
                self.name, "on_connection", call=call.name, volume=to_wire(args[0]), connector=args[1]
            )
        # The agent takes a second volume, if the call has one, from the ledger.
        return self._bus.call(self.name, "on_volume", call=call.name, volume=to_wire(args[0]))


def to_wire(volume: BackendVolume) -> dict[str, Any]:
    fields = {field.name: getattr(volume, field.name) for field in dataclasses.fields(volume)}
    return fields | {"extra_specs": dict(volume.extra_specs), "tags": dict(volume.tags)}


def _library_options(config: Config, options: list[cfg.Opt]) -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[], use_env=False)
    conf.register_opts(options, _RABBIT)
    # RabbitMQ refuses the library's default kind of queue from 4.3 on.
    for option in ("rabbit_quorum_queue", "rabbit_transient_quorum_queue"):
        conf.set_default(option, True, _RABBIT)
    known = [option.dest for option in options]
    for option, text in config.foreign[_RABBIT].items():
        place = config.place(_RABBIT, option)
        if option not in known:
            raise ConfigError(f"{place}: unknown option{did_you_mean(option, known)}")
        try:
            conf.set_override(option, text, _RABBIT)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
    return conf
