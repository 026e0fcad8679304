"""`capacity serve`"""

from typing import TYPE_CHECKING

import click

from capacity.cli import params
from capacity.cli.session import Command, Session
from capacity.errors import ConfigError
from capacity.extras import needing

if TYPE_CHECKING:
    from capacity.config import Config


@click.command(cls=Command, service=True)
@click.option("--host", type=params.NAME, metavar="ADDRESS", help="Over `[api] host`, which defaults to 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Over `[api] port`, 8776 by default.")
def serve(session: Session, host: str | None, port: int | None) -> None:
    """Serve the Block Storage API, dashboard and metrics.

    It logs to stderr, and runs until SIGTERM or Ctrl-C. Clients need a token from `capacity token create`.
    """
    with needing("service"):
        from capacity.api.server import serve

        serve(session.config, host=host, port=port)


def check(config: "Config") -> list[str]:
    """The problems that `serve` would have with the certificate, the rules and Keystone, if any are named."""
    api = config.conf.api
    if not (
        api.tls_cert_file or api.policy_file or api.auth_strategy == "keystone" or config.foreign.get("oslo_policy")
    ):
        return []
    try:
        with needing("service"):
            from capacity.api import server

            server.check(config)
    except ConfigError as error:
        return [str(error)]
    return []
