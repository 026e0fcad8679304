"""Starts the service, and stops it without losing work."""

import queue
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from capacity.admin import Tokens
from capacity.api import transport
from capacity.api.app import make_app
from capacity.api.listener import Listener, load_tls
from capacity.api.mover import Mover
from capacity.api.policy import Rules
from capacity.config import Config
from capacity.manager import VolumeManager

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def check(config: Config) -> None:
    """Raise what `serve` would for the policy files and the certificate. Nothing is started."""
    Rules(config)
    load_tls(config)


def serve(config: Config, host: str | None = None, port: int | None = None) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the work in flight. A second signal ends the process at once."""
    # Each connection is an open file, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Unlike an Event, it is safe to use in a signal handler.
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    before = {number: signal.signal(number, lambda got, _: signals.put(got)) for number in _SIGNALS}
    try:
        with running(config, host, port) as url:
            print(f"capacity is listening on {url}", file=sys.stderr, flush=True)
            signals.get()
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def running(config: Config, host: str | None = None, port: int | None = None) -> Iterator[str]:
    """The service, in threads of this process. Yields its URL; port 0 takes a free one."""
    api, rules, tls = config.conf.api, Rules(config), load_tls(config)
    with ExitStack() as stack:
        manager = stack.enter_context(VolumeManager(config, background=True))
        tokens = stack.enter_context(closing(Tokens(config)))
        mover = stack.enter_context(closing(Mover(manager)))
        app = make_app(manager, tokens, rules, mover)
        address = host or api.host, api.port if port is None else port
        listener = stack.enter_context(closing(Listener(*address, tls)))
        stack.enter_context(transport.serving(app, listener, api.threads))
        stack.callback(mover.wind_down)
        yield listener.url
