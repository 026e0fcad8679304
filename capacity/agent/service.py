"""An agent's life: report, say that it is alive, and serve until it is told to stop."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from capacity.agent.endpoint import Endpoint
from capacity.backends.remote import Bus
from capacity.config.values import Config
from capacity.errors import CapacityError, ConfigError, LedgerError
from capacity.ledger import pools
from capacity.manager.wiring import Services
from capacity.pools.cache import NOT_ASKED
from capacity.signals import Stop

LOG = logging.getLogger(__name__)

_BEATS_PER_DOWN_TIME = 5
_LONGEST_STOP_S = 60


def run(config: Config) -> None:
    """Blocks until SIGTERM or SIGINT, and then finishes the calls in hand."""
    if not config.conf.transport_url:
        raise ConfigError(f"{config.place('DEFAULT', 'transport_url')}: an agent needs it")
    if not config.backends:
        raise ConfigError(f"{config.place('DEFAULT', 'enabled_backends')}: an agent needs at least one")
    with closing(Stop()) as stop, closing(Services(config)) as services:
        agent = _Agent(config, services, Bus(config, services.ledger_id))
        agent.start()
        while not stop.wait(1):
            pass
        agent.finish()


class _Agent:
    def __init__(self, config: Config, services: Services, bus: Bus) -> None:
        self._config = config
        self._services = services
        self._bus = bus
        self._stop = threading.Event()
        self._down_s: float = config.conf.service_down_time
        self._beat_s = self._down_s / _BEATS_PER_DOWN_TIME
        self._servers: dict[str, Any] = {}
        self._faults: dict[str, str | None] = {}

    def start(self) -> None:
        # A thread each: the broker, a backend and the ledger can all hang, and none may hold up another.
        _spawn(lambda: self._repeat(self._listen))
        _spawn(lambda: self._repeat(self._report))
        _spawn(lambda: self._repeat(lambda: self._beat(self._down_s)))

    def finish(self) -> None:
        LOG.info("stopping")
        self._stop.set()
        # Soon silent, unless another agent serves the same backends.
        with suppress(LedgerError):
            self._beat(2 * self._beat_s)
        _spawn(self._drain).join(_LONGEST_STOP_S)

    def _listen(self) -> None:
        messaging, config, services = self._bus.messaging, self._config, self._services
        for name in [name for name in config.backends if name not in self._servers]:
            target = self._bus.target(name)
            parts = services.db, services.reporter, services.storage, services.copier
            endpoints = [Endpoint(*parts, services.registry[name], target)]
            server = messaging.get_rpc_server(self._bus.transport, target(server=config.conf.host), endpoints)
            # It waits for a broker that is away, and logs why.
            server.start()
            self._servers[name] = server
            LOG.info("serving %s", name)

    def _report(self) -> None:
        self._services.reporter.ask_due()
        for name in self._config.backends:
            fault = self._services.cache.fault(name)
            if fault and fault not in (NOT_ASKED, self._faults.get(name)):
                LOG.error("%s can't be used: %s", name, fault)
            self._faults[name] = fault

    def _beat(self, for_s: float) -> None:
        if serving := [name for name in list(self._servers) if self._services.reporter.is_verified(name)]:
            self._services.db.write(pools.heartbeat, serving, for_s)

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._stop.is_set():
            try:
                work()
            except Exception as error:
                LOG.warning("%s", error, exc_info=not isinstance(error, CapacityError))
            self._stop.wait(min(1, self._beat_s))

    def _drain(self) -> None:
        for server in list(self._servers.values()):
            server.stop()
        for server in list(self._servers.values()):
            server.wait()
        self._bus.close()


def _spawn(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
