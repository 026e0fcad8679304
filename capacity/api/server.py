"""Starts the service, and stops it without losing work."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from capacity.api import transport
from capacity.api.app import make_app
from capacity.api.auth import Authenticator
from capacity.api.counters import Counters
from capacity.api.listener import Listener, load_tls
from capacity.api.tally import Tally
from capacity.api.workers import Workers
from capacity.auth.rules import Rules
from capacity.auth.tokens import Tokens
from capacity.config import Config
from capacity.extras import needing
from capacity.manager import VolumeManager
from capacity.manager.jobs import MAX_MOVES, Jobs
from capacity.manager.process_slots import ProcessSlots
from capacity.signals import Stop

if TYPE_CHECKING:
    from capacity.auth.keystone import Keystone

_SHARE_EVERY_S = 1


@dataclass(frozen=True, slots=True)
class _Common:
    """What all workers have from the start. Nothing here has a thread or a connection, so it can be forked."""

    config: Config
    rules: Rules
    keystone: "Keystone | None"
    listener: Listener
    tally: Tally
    move_slots: ProcessSlots


def check(config: Config) -> None:
    """Raise what `serve` would for the policy files, the certificate and Keystone's options. Nothing is started."""
    Rules(config)
    load_tls(config)
    _keystone(config)


def serve(config: Config, host: str | None = None, port: int | None = None) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the work in flight. A second signal ends everything at once."""
    _allow_many_files()
    count = config.conf.api.workers
    with closing(Stop()) as stop, _common(config, host, port, count) as common:

        def announce() -> None:
            url = common.listener.url
            print(f"capacity is listening on {url}\nits dashboard is at {url}/ui", file=sys.stderr, flush=True)

        def work(number: int, ready: Callable[[], object]) -> None:
            with _worker(common, number) as (manager, counters):
                # What start-up has made stays for good, so no later collection need hold requests up to search it.
                gc.freeze()
                ready()
                # A request shares its decisions as it ends. This is for one that hangs, and for moves.
                while not stop.wait(_SHARE_EVERY_S):
                    counters.share_decisions()
                    manager.require_compatible()

        if count == 1:
            work(0, announce)
            return
        # It sets the ledger up, and shows what is wrong with it, once for all workers.
        VolumeManager(config).close()
        # The listener is closed first, since the port takes connections for as long as any process has it open.
        with closing(Workers(work, stop)) as workers, closing(common.listener):
            workers.start(count)
            announce()
            workers.keep_until_stopped()


@contextmanager
def running(config: Config, host: str | None = None, port: int | None = None) -> Iterator[str]:
    """The service as one worker, in threads of this process. Yields its URL; port 0 takes a free one."""
    with _common(config, host, port, workers=1) as common, _worker(common, 0):
        yield common.listener.url


@contextmanager
def _common(config: Config, host: str | None, port: int | None, workers: int) -> Iterator[_Common]:
    api, rules, tls, keystone = config.conf.api, Rules(config), load_tls(config), _keystone(config)
    with (
        closing(Listener(host or api.host, api.port if port is None else port, tls)) as listener,
        closing(ProcessSlots(MAX_MOVES)) as move_slots,
    ):
        yield _Common(config, rules, keystone, listener, Tally(workers), move_slots)


@contextmanager
def _worker(common: _Common, number: int) -> Iterator[tuple[VolumeManager, Counters]]:
    config, threads = common.config, common.config.conf.api.threads
    with ExitStack() as stack:
        manager = stack.enter_context(VolumeManager(config, background=True, threads=threads))
        manager.require_compatible(with_agents=True)
        tokens = stack.enter_context(closing(Tokens(config)))
        counters = Counters(common.tally, number, manager.decision_counts)
        stack.callback(counters.share_decisions)
        jobs = stack.enter_context(closing(Jobs(manager, common.move_slots)))
        app = make_app(manager, tokens, Authenticator(tokens, common.rules, common.keystone), jobs, counters)
        stack.enter_context(
            transport.serving(app, common.listener, threads, manager.shares, config.conf.api.stop_delay)
        )
        stack.callback(jobs.wind_down)
        yield manager, counters


def _keystone(config: Config) -> "Keystone | None":
    if config.conf.api.auth_strategy != "keystone":
        return None
    with needing("keystone"):
        from capacity.auth.keystone import Keystone
    return Keystone(config)


def _allow_many_files() -> None:
    """Each connection is an open file, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
