"""A volume's data on its way between two machines: one HTTPS request, answered with the ranges that aren't zeros.

Each export has a port and a key pair of its own. Both ends prove that they have it, so no name or date is checked.
It isn't NBD, because that needs random access to both volumes, and a driver gives only a stream.
"""

import errno
import http.client
import ipaddress
import os
import re
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from capacity import background
from capacity.backends import copying, memory_file
from capacity.backends.copying import CHUNK, Chunks, Tick
from capacity.config.values import Config
from capacity.drivers.command import Runner
from capacity.errors import BackendError, CapacityError, describe
from capacity.units import MIB

#: Where an export listens, its key, and what it holds, as JSON values.
Ticket = Mapping[str, Any]
Read = Callable[[Tick], AbstractContextManager[Chunks]]

_CONNECT_S = 10
_MAX_HANDSHAKES = 16
_JOIN_S = 10
#: While it reads only zeros, an export sends one this often, to show that it is alive.
_QUIET_S = 0.5
_NO_CHECK_TIME = 0x200000
_OPENSSL = Runner({"openssl": "openssl"}, timeout_s=30)
_NEW_KEY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=capacity -keyout -"
_RANGE = re.compile(rb"Content-Range: bytes (\d{1,19})-(\d{1,19})/\d+\r\n")


class Network:
    """This machine's end of a copy between two."""

    def __init__(self, config: Config, brokers: Sequence[tuple[str, int]]) -> None:
        self._config = config
        self._brokers = brokers

    def problems(self) -> Iterator[str]:
        """For `config check`."""
        try:
            _OPENSSL.check()
        except CapacityError as error:
            yield f"{self._config.place('DEFAULT', 'transport_url')}: for moves between hosts, {error}"
        if address := self._config.conf.transfer_address:
            place = self._config.place("DEFAULT", "transfer_address")
            if ipaddress.ip_address(address).is_unspecified:
                yield f"{place}: other hosts connect to it, so give one of this machine's own addresses"
            with socket.socket(_family(address)) as probe:
                try:
                    probe.bind((address, 0))
                except OSError as error:
                    yield f"{place}: this machine can't listen on {address}: {error.strerror}"

    def address(self, peer: str | None = None) -> str:
        """The one at which a peer reaches this machine. A peer that knows itself only by loopback runs the broker."""
        if configured := self._config.conf.transfer_address:
            return str(configured)
        near = [(peer, 1)] if peer and not ipaddress.ip_address(peer).is_loopback else []
        for host, port in (*near, *self._brokers):
            with suppress(OSError):
                family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
                # This only looks the route up, and sends nothing.
                with socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.connect(address)
                    return str(probe.getsockname()[0])
        raise BackendError("this machine's address can't be worked out; set [DEFAULT] transfer_address")

    @contextmanager
    def export(self, read: Read, size_bytes: int, rate_mb: float | None, peer: str | None) -> Iterator["Export"]:
        """It listens until its one reader has come, or the block ends."""
        key = _OPENSSL.run(*_NEW_KEY.split())
        with (
            self._listen(self.address(peer)) as listener,
            closing(Export(listener, key, read, size_bytes, rate_mb)) as it,
        ):
            yield it

    @contextmanager
    def fetch(self, ticket: Ticket, on_offset: Callable[[int], object]) -> Iterator[Chunks]:
        """The chunks of an export. It is given up after `rpc_response_timeout` of silence."""
        patience_s = max(4 * _QUIET_S, self._config.conf.rpc_response_timeout)
        tls = _context(ssl.PROTOCOL_TLS_CLIENT, ticket["key"])
        with closing(
            http.client.HTTPSConnection(ticket["address"], ticket["port"], timeout=_CONNECT_S, context=tls)
        ) as link:
            with _link_errors(
                ticket, "can't be fetched from", "; check the firewall, and that host's transfer_address"
            ):
                link.request("GET", "/", headers={"Range": "bytes=0-"})
                link.sock.settimeout(patience_s + (2 * CHUNK / MIB / ticket["rate_mb"] if ticket["rate_mb"] else 0))
                answer = link.getresponse()
                if answer.status != HTTPStatus.PARTIAL_CONTENT:
                    raise http.client.HTTPException(answer.reason)
            with answer:
                yield _joined(_parts(ticket, answer), ticket["size"], on_offset)

    def _listen(self, address: str) -> socket.socket:
        for port in self._config.conf.transfer_ports or [0]:
            try:
                return socket.create_server((address, port), family=_family(address))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise BackendError(
                        f"can't listen on {address} port {port}: {os.strerror(error.errno or 0)}"
                    ) from None
        raise BackendError(f"every one of transfer_ports is in use on {address}")


class Export:
    def __init__(self, listener: socket.socket, key: str, read: Read, size_bytes: int, rate_mb: float | None) -> None:
        address, port, *_ = listener.getsockname()
        self.ticket: Ticket = {"address": address, "port": port, "key": key, "size": size_bytes, "rate_mb": rate_mb}
        self._listener, self._read = listener, read
        self._tls = _context(ssl.PROTOCOL_TLS_SERVER, key)
        self._lock = threading.Lock()
        self._closed = False
        #: A second handle on each connection, by which `close` wakes its thread.
        self._connections: set[socket.socket] = set()
        self._sent: futures.Future[None] | None = None
        self._error: CapacityError | None = None
        background.start("export", self._accept)

    def raise_if_failed(self) -> None:
        """What went wrong with the volume, of which its reader sees only that the answer broke off."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Returns once the volume is closed, unless its driver hangs."""
        with self._lock:
            self._closed = True
            for each in (self._listener, *self._connections):
                _shut(each)
        futures.wait([self._sent] if self._sent else [], _JOIN_S)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with self._lock:
                    if self._closed or len(self._connections) >= _MAX_HANDSHAKES:
                        connection.close()
                    else:
                        self._connections.add(handle := connection.dup())
                        background.start("export", partial(self._answer, connection, handle))

    def _answer(self, connection: socket.socket, handle: socket.socket) -> None:
        try:
            connection.settimeout(_CONNECT_S)
            with connection, self._tls.wrap_socket(connection, server_side=True) as secured:
                _Handler(secured, ("", 0), self)  # type: ignore[arg-type]
        finally:
            with self._lock:
                self._connections.remove(handle)
                handle.close()

    def send(self, handler: "_Handler") -> None:
        with self._lock:
            if self._sent or self._closed:
                return handler.send_error(HTTPStatus.GONE)
            self._sent = sent = futures.Future[None]()
            _shut(self._listener)
        try:
            # Its reader may take hours over a gap that it must zero.
            handler.connection.settimeout(None)
            self._send_ranges(handler)
        except CapacityError as error:
            self._error = error
        finally:
            sent.set_result(None)
        return None

    def _send_ranges(self, handler: "_Handler") -> None:
        boundary, size, due_s = secrets.token_hex(16), self.ticket["size"], time.monotonic() + _QUIET_S
        handler.send_response(HTTPStatus.PARTIAL_CONTENT)
        handler.send_header("Content-Type", f"multipart/byteranges; boundary={boundary}")
        handler.end_headers()

        def part(start: int, data: bytes) -> None:
            nonlocal due_s
            head = f"\r\n--{boundary}\r\nContent-Range: bytes {start}-{start + len(data) - 1}/{size}\r\n\r\n"
            handler.connection.sendall(head.encode() + data)
            due_s = time.monotonic() + _QUIET_S

        sent_to = 0

        def on_offset(offset: int) -> None:
            if self._closed:
                raise ConnectionAbortedError
            if offset > sent_to and time.monotonic() > due_s:
                part(offset - 1, b"\0")

        with self._read(copying.paced(on_offset, self.ticket["rate_mb"])) as chunks:
            for offset, chunk in chunks:
                sent_to = offset + len(chunk)
                for start, end in copying.runs(chunk):
                    part(offset + start, chunk[start:end])
        # Only after the volume was closed without an error.
        handler.connection.sendall(f"\r\n--{boundary}--\r\n".encode())


class _Handler(BaseHTTPRequestHandler):
    server: Export  # type: ignore[assignment]
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.server.send(self)

    def log_message(self, *_: Any) -> None:
        pass


def _parts(ticket: Ticket, answer: http.client.HTTPResponse) -> Chunks:
    boundary, position = f"--{answer.headers.get_boundary()}".encode(), 0
    while True:
        with _link_errors(ticket, "broke off on its way from"):
            line = answer.read(len(boundary) + 4)
            if line == b"\r\n" + boundary + b"--":
                return
            found = _RANGE.fullmatch(answer.readline(100)) if line == b"\r\n" + boundary + b"\r\n" else None
            start, last = map(int, found.groups()) if found else (0, -1)
            fits = position <= start <= last < ticket["size"] and start // CHUNK == last // CHUNK
            data = answer.read(last + 1 - start) if fits and answer.read(2) == b"\r\n" else b""
            if not data or len(data) <= last - start:
                raise http.client.HTTPException("the answer ended early")
        position = last + 1
        yield start, data


def _joined(parts: Chunks, size_bytes: int, on_offset: Callable[[int], object]) -> Chunks:
    """The chunks as their source read them, so that the digests agree."""
    offset, pieces, filled = 0, list[bytes](), 0
    for start, data in parts:
        if pieces and start >= offset + CHUNK:
            yield offset, b"".join(pieces).ljust(CHUNK, b"\0")
            pieces, filled = [], 0
        on_offset(start + len(data))
        if data != b"\0":
            offset = start // CHUNK * CHUNK
            pieces += [bytes(gap), data] if (gap := start - offset - filled) else [data]
            filled = start - offset + len(data)
    if pieces:
        yield offset, b"".join(pieces).ljust(min(CHUNK, size_bytes - offset), b"\0")
    on_offset(size_bytes)


@contextmanager
def _link_errors(ticket: Ticket, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or str(error) or describe(error)
        raise BackendError(f"the data {what} {ticket['address']} port {ticket['port']}: {cause}{advice}") from None


def _context(side: "ssl._SSLMethod", key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= _NO_CHECK_TIME
    # The library reads a key only from a file, and this one is never on a disk.
    with open(memory_file.create("key"), "w") as file:
        file.write(key)
        file.flush()
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _shut(each: socket.socket) -> None:
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
