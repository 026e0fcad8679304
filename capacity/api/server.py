"""Starts the service, and stops it without losing work."""

import ipaddress
import logging
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from capacity.admin import Tokens
from capacity.api import transport
from capacity.api.app import make_app
from capacity.api.mover import Mover
from capacity.api.policy import Rules
from capacity.config import Config
from capacity.errors import ConfigError
from capacity.manager import VolumeManager

LOG = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def check(config: Config) -> None:
    """Raise what `serve` would for the policy files and the certificate. Nothing is started."""
    Rules(config)
    transport.load_tls(config)


def serve(config: Config, host: str | None = None, port: int | None = None) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the work in flight. A second signal ends the process at once."""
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
    api, rules, tls = config.conf.api, Rules(config), transport.load_tls(config)
    with ExitStack() as stack:
        manager = stack.enter_context(VolumeManager(config, background=True))
        tokens = stack.enter_context(closing(Tokens(config)))
        mover = stack.enter_context(closing(Mover(manager)))
        app = make_app(manager, tokens, rules, mover)
        server = transport.Server(host or api.host, api.port if port is None else port, app, api.threads, tls)
        url = _listen(server)
        accepting = threading.Thread(target=server.serve, name="accept")
        accepting.start()
        stack.callback(accepting.join)
        stack.callback(server.stop)
        stack.callback(mover.wind_down)
        yield url


def _listen(server: transport.Server) -> str:
    host, port = server.bind_addr
    try:
        server.prepare()
    except (OSError, OverflowError, UnicodeError) as error:
        # Cheroot keeps the system's words only at the end of its own.
        reason = str(error).rpartition("] ")[2].removesuffix(")")
        raise ConfigError(f"can't listen on {host} port {port}: {reason}") from None
    host, port = server.bind_addr
    if not (server.ssl_adapter or ipaddress.ip_address(host).is_loopback):
        LOG.warning("tokens reach %s unencrypted: set [api] tls_cert_file, or end TLS in a proxy", host)
    return f"{'https' if server.ssl_adapter else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
