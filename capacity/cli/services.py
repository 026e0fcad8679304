"""`capacity serve` and `capacity agent`"""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from capacity.cli import params
from capacity.cli.session import Command, Session
from capacity.errors import ConfigError


@click.command(cls=Command, service=True)
@click.option("--host", type=params.NAME, metavar="ADDRESS", help="Over `[api] host`, which defaults to 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Over `[api] port`, 8776 by default.")
def serve(session: Session, host: str | None, port: int | None) -> None:
    """Serve the Block Storage API, dashboard and metrics.

    It logs to stderr, and runs until SIGTERM or Ctrl-C. Clients need a token from `capacity token create`.
    """
    with _needing("service"):
        from capacity.api.server import serve

        serve(session.config, host=host, port=port)


@click.command(cls=Command, service=True)
def agent(session: Session) -> None:
    """Serve this host's backends to managers on other hosts.

    It logs to stderr, and runs until SIGTERM or Ctrl-C.
    """
    with _needing("agent"):
        from capacity.agent import run

        run(session.config)


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"this needs the {extra} extra: pip install 'volume-capacity[{extra}]' ({error})") from None
