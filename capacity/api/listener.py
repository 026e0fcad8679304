"""The listening socket and its certificate. They are made once, and all workers share them."""

import ipaddress
import logging
import os
import socket
import ssl
from typing import NoReturn

from capacity.config import Config
from capacity.errors import ConfigError

LOG = logging.getLogger(__name__)

BACKLOG = 4096


class Listener:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        try:
            self.socket = _bind(host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            raise ConfigError(f"can't listen on {host} port {port}: {_reason(error)}") from None
        self.tls = tls
        host, port, *_ = self.socket.getsockname()
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        if not (tls or ipaddress.ip_address(host).is_loopback):
            LOG.warning("tokens reach %s unencrypted: set [api] tls_cert_file, or end TLS in a proxy", host)

    def close(self) -> None:
        self.socket.close()


def _bind(host: str, port: int) -> socket.socket:
    """To the first of the host's addresses that can be had."""
    failures = []
    for family, _, _, _, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
        try:
            return socket.create_server(
                (address[0], port, *address[2:]), family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::"
            )
        except OSError as error:
            failures.append(error)
    raise failures[0]


def _reason(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)


def load_tls(config: Config) -> ssl.SSLContext | None:
    api = config.conf.api
    if not api.tls_cert_file:
        return None

    def no_passphrase() -> NoReturn:
        raise ConfigError(f"{config.place('api', 'tls_key_file')}: the key has a passphrase; give one without")

    for option in ("tls_cert_file", "tls_key_file"):
        try:
            open(api[option], "rb").close()
        except OSError as error:
            raise ConfigError(f"{config.place('api', option)}: can't read {api[option]}: {error.strerror}") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without the callback, OpenSSL would ask for the passphrase on the terminal.
        context.load_cert_chain(api.tls_cert_file, api.tls_key_file, no_passphrase)
    except ssl.SSLError as error:
        raise ConfigError(
            f"{config.place('api', 'tls_cert_file')}: {api.tls_cert_file} and {api.tls_key_file} are not "
            f"a certificate and its key in PEM form ({error.reason or 'one of them has no such text'})"
        ) from None
    return context
