"""Keeps a peer off the network. On import, the oslo libraries look for the host's own address."""

import logging
import sys
from typing import Any

_LOOPBACK = (None, "localhost", "127.0.0.1", "::1")
_WITH_ADDRESS = ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg")
_WITH_HOST = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_WATCHED = frozenset(_WITH_ADDRESS + _WITH_HOST)


def refuse_outside(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook."""
    if event not in _WATCHED:
        return
    # An address that is no tuple is a Unix socket's path.
    address = arguments if event in _WITH_HOST else arguments[1]
    if isinstance(address, tuple) and address[0] not in _LOOPBACK:
        raise PermissionError(f"a benchmark stays on loopback: {event} for {address[0]!r} was refused")


def confine() -> None:
    """Call it before the peer is imported. It also spares the peer the cost of logging."""
    sys.addaudithook(refuse_outside)
    # The peers' deprecation warnings go the way of their logs.
    logging.captureWarnings(True)
    logging.disable()

    from oslo_utils import netutils

    netutils.get_my_ipv4 = lambda: "127.0.0.1"
    netutils.get_my_ipv6 = lambda: "::1"
