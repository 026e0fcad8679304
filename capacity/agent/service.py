"""An agent's life: report, say that it is alive, and serve until it is told to stop."""

import hashlib
import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import closing, suppress
from importlib import metadata

from capacity import background, uptime
from capacity.agent.dispatcher import CALLS_PER_BACKEND, Dispatcher
from capacity.agent.endpoint import Endpoint
from capacity.agent.jobs import Jobs
from capacity.agent.listening import Listening
from capacity.agent.passes import Passes
from capacity.agent.rivals import Rivals
from capacity.backends import agent_status
from capacity.backends.bus import PROTOCOL, Bus, LoginRefused
from capacity.backends.transfer import Network
from capacity.config.values import Config
from capacity.errors import BackendError, BrokerUnavailable, CapacityError, ConfigError, LedgerError
from capacity.ledger import agents
from capacity.ledger.agents import AgentRow
from capacity.ledger.clock import to_us
from capacity.ledger.database import LedgerMigrated
from capacity.manager.wiring import Services
from capacity.pools.cache import NOT_ASKED
from capacity.signals import Stop

LOG = logging.getLogger(__name__)

_LONGEST_STOP_S = 60
_STEP_S = 0.1
_SPARE_THREADS = 8
#: Rivals are looked for at each heartbeat while the agent is new, and then at one in so many.
_BEATS_PER_LOOK = 10


def run(config: Config) -> None:
    """Blocks until SIGTERM or SIGINT, and then finishes the calls in hand."""
    with closing(Stop()) as stop:
        serve(config, stop.wait)


def serve(config: Config, stop_within: Callable[[float], bool]) -> None:
    """Until `stop_within`, which waits for at most so many seconds, says so."""
    if not config.conf.transport_url:
        raise ConfigError(f"{config.place('DEFAULT', 'transport_url')}: an agent needs it")
    if not config.backends:
        raise ConfigError(f"{config.place('DEFAULT', 'enabled_backends')}: an agent needs at least one")
    with closing(Services(config)) as services, closing(_Agent(config, services)) as agent:
        while not agent.may_start():
            if stop_within(2 * _STEP_S):
                return
        agent.start()
        while not (stop_within(1) or agent.has_ended()):
            pass


class _Agent:
    def __init__(self, config: Config, services: Services) -> None:
        self._config = config
        self._services = services
        self._bus = bus = Bus(config, services.ledger_id)
        self._network = Network(config, bus.hosts)
        self._jobs = Jobs(services.db, config.conf.claim_lease)
        parts = services.db, services.reporter, services.storage
        endpoints = {name: Endpoint(*parts, self._jobs, services.registry[name]) for name in config.backends}
        passes = Passes(*parts, services.copier, self._network, self._jobs)
        self._dispatcher = Dispatcher(endpoints, passes, self._jobs)
        self._listening = Listening(bus, self._dispatcher, CALLS_PER_BACKEND * len(endpoints) + _SPARE_THREADS)
        self._rivals = Rivals(config)
        self._beat_s = config.conf.service_down_time / agents.BEATS_PER_DOWN_TIME
        self._me = _identity(config)
        #: What the ledger last heard, when, and how often.
        self._said: AgentRow | None = None
        self._said_s, self._beats = 0.0, 0
        self._beating = threading.Lock()
        self._stop = threading.Event()
        self._has_waited = self._has_listened = self._leaving = False
        #: Set if it must end by itself: with an error, or because a newer process has taken its place.
        self._ended: futures.Future[None] = futures.Future()

    def may_start(self) -> bool:
        """False while a rival or a predecessor may be running. A report made then would be taken for theirs."""
        known = self._services.db.read(agents.everyone)
        agent_status.require_same_protocol(each for each in known if each.id != self._me.id)
        if self._rivals.any_among(known, self._me, self._is_same_storage):
            return False
        if not any(each.id == self._me.id and self._may_be_alive(each) for each in known):
            return True
        if not self._has_waited:
            LOG.warning("an agent with this configuration file is running already; this one waits for it to stop")
        self._has_waited = True
        return False

    def _may_be_alive(self, other: AgentRow) -> bool:
        """A killed agent's record looks alive for a while. Its queue goes at once, so the broker is asked."""
        with suppress(BrokerUnavailable):
            return other.is_running and (other.queue is None or self._bus.ping(other.queue))
        return True

    def start(self) -> None:
        # A thread each: the broker, a backend and the ledger can all hang, and none may hold up another.
        self._repeat(self._listen, lambda: self._beat_s if self._me.queue else min(1, self._beat_s))
        self._repeat(self._report, lambda: 1 if self._said else _STEP_S)
        self._repeat(self._jobs.end_abandoned, lambda: 1)
        self._repeat(self._beat, lambda: _STEP_S)

    def has_ended(self) -> bool:
        if self._ended.done():
            self._ended.result()
        return self._ended.done()

    def close(self) -> None:
        """It serves on while long calls and moves end, so that no other call has to wait for those."""
        LOG.info("stopping")
        until_s, is_quiet = time.monotonic() + _LONGEST_STOP_S, self._dispatcher.wind_down()
        while not is_quiet() and time.monotonic() < until_s:
            time.sleep(_STEP_S)
        self._leaving = True
        self._dispatcher.close(0)
        self._last_beat()
        self._jobs.close()
        self._dispatcher.close(max(1, until_s - time.monotonic()))
        self._stop.set()
        self._last_beat()
        if self._ended.done():
            with suppress(LedgerError):
                self._services.db.write(agents.withdraw, self._me)
        self._listening.close()

    def _report(self) -> None:
        # An agent whose login the broker refuses must leave no pools on record.
        if self._me.is_started:
            self._services.reporter.ask_due()

    def _listen(self) -> None:
        try:
            queue, fault = self._listening.confirm(), None
        except BrokerUnavailable as error:
            if isinstance(error, LoginRefused) and not self._has_listened:
                raise ConfigError(f"{self._config.place('DEFAULT', 'transport_url')}: {error}") from None
            queue, fault = None, str(error)
        if fault and not self._me.broker_fault:
            LOG.error("%s", fault)
        address, self._has_listened = self._me.address, self._has_listened or bool(queue)
        if queue and queue != self._me.queue:
            with suppress(BackendError):
                address = self._network.address()
        self._me = self._me._replace(queue=queue, broker_fault=fault, address=address)

    def _beat(self, now: bool = False) -> None:
        with self._beating:
            me = self._me._replace(backends={name: self._state_of(name) for name in self._config.backends})
            if self._leaving:
                me = me._replace(queue=None, broker_fault=None)
            due = now or me != self._said or time.monotonic() >= self._said_s + self._beat_s
            # Until it knows whether it listens, its predecessor's record says the right thing.
            if not due or self._ended.done() or not (self._said or me.is_started):
                return
            began_s = time.monotonic()
            successor = self._services.db.write(agents.heartbeat, me, first=self._said is None)
            self._log_changes(me)
            self._said, self._said_s, self._beats = me, began_s, self._beats + 1
            if successor:
                LOG.info(
                    "a newer agent on %s has this one's configuration file, and takes its place", successor.machine
                )
                self._ended.set_result(None)
            elif self._beats <= _BEATS_PER_LOOK or not self._beats % _BEATS_PER_LOOK:
                known = self._services.db.read(agents.everyone)
                stored = next((each for each in known if each.process == me.process), me)
                # One of its own backends that is slow to answer is not yet in doubt.
                self._rivals.any_among(known, stored, lambda name: me.backends[name] is None)

    def _last_beat(self) -> None:
        with suppress(LedgerError, ConfigError):
            self._beat(now=True)

    def _state_of(self, name: str) -> list[str] | str | None:
        fault, backend = self._services.cache.fault(name), self._services.registry.local[name]
        if self._services.reporter.is_verified(name):
            return backend.methods()
        return None if fault == NOT_ASKED else fault or "it has not answered"

    def _is_same_storage(self, name: str) -> bool:
        self._services.cache.sync()
        records = [each for each in self._services.cache.records() if each.state.backend == name]
        with suppress(BackendError):
            for record in records:
                self._services.reporter.backend_for(record.state.name, store_report=False)
            return all(record.identity for record in records)
        return False

    def _log_changes(self, me: AgentRow) -> None:
        before = self._said or me._replace(backends={}, queue=None)
        for name, state in me.backends.items():
            if isinstance(state, str) and state != before.backends.get(name):
                LOG.error("%s can't be used: %s", name, state)
            elif me.queue and me.serves(name) and not (before.queue and before.serves(name)):
                LOG.info("serving %s", name)

    def _repeat(self, work: Callable[[], object], pause_s: Callable[[], float]) -> None:
        def loop() -> None:
            while not self._stop.is_set():
                try:
                    work()
                except (ConfigError, LedgerMigrated) as error:
                    with suppress(futures.InvalidStateError):
                        self._ended.set_exception(ConfigError(str(error)))
                    return
                except Exception as error:
                    LOG.warning("%s", error, exc_info=not isinstance(error, CapacityError))
                    self._stop.wait(min(1, self._beat_s))
                self._stop.wait(pause_s())

        background.start(work.__name__, loop)


def _identity(config: Config) -> AgentRow:
    machine = socket.gethostname()
    return AgentRow(
        id=hashlib.sha256(ascii((machine, config.conf.host, str(config.path))).encode()).hexdigest()[:12],
        process=uuid.uuid4().hex,
        host=config.conf.host,
        machine=machine,
        boot_id=uptime.boot_id(),
        version=metadata.version("volume-capacity"),
        protocol=PROTOCOL,
        down_after_us=to_us(config.conf.service_down_time),
        backends=dict.fromkeys(config.backends),
    )
