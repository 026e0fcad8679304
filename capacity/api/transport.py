"""Cheroot, made to answer every malformed request with a 4xx, and to let no silent client hold up the others."""

import io
import logging
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NoReturn

import orjson
from cheroot import server, wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from capacity.api.faults import fault
from capacity.config import Config
from capacity.errors import ConfigError

LOG = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 1024
MAX_HEAD_BYTES = 16 * 1024
SILENCE_S = 10
_MAX_CONNECTIONS = 512
_LINGER_S = 1


class _Request(server.HTTPRequest):
    def parse_request(self) -> None:
        try:
            super().parse_request()
        except (ValueError, UnboundLocalError):
            # Cheroot lets these out for a target like //[ and for a first header that begins with a space.
            self.simple_response("400", "The request is malformed.")

    def read_request_headers(self) -> bool:
        if not super().read_request_headers():  # type: ignore[no-untyped-call]
            return False
        length = self.inheaders.get(b"Content-Length", b"0")
        if b"Transfer-Encoding" in self.inheaders:
            # Cheroot would read a chunk's size without a bound, and take an unread chunk for the next request.
            self.simple_response("411", "Send the body with a Content-Length, and not in chunks.")
        elif not length.isdigit():
            self.simple_response("400", "The Content-Length is malformed.")
        elif int(length) > MAX_BODY_BYTES:
            self.simple_response("413", f"A request's body can have at most {MAX_BODY_BYTES // 1024} KB.")
        else:
            return True
        return False

    def simple_response(self, status: str, msg: str = "") -> None:
        """Cheroot's own answers, in the API's form. An unknown coding or version is the client's fault."""
        code = HTTPStatus(400 if status[:3] in ("501", "505") else int(status[:3]))
        body = orjson.dumps(fault(code.value, msg or status[4:]))
        head = f"HTTP/1.1 {code.value} {code.phrase}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        self.close_connection = True
        with suppress(OSError):
            self.conn.wfile.write(f"{head}\r\nConnection: close\r\n\r\n".encode() + body)
            # Closing on unread data resets the connection, and the client would never see the answer.
            self.conn.socket.settimeout(_LINGER_S)
            deadline = time.monotonic() + _LINGER_S
            while self.conn.socket.recv(MAX_BODY_BYTES) and time.monotonic() < deadline:
                pass


class _Connection(server.HTTPConnection):
    RequestHandlerClass = _Request

    def communicate(self) -> bool:
        if isinstance(self.socket, ssl.SSLSocket) and self.socket.version() is None:
            try:
                self.socket.do_handshake()
            except OSError as error:
                LOG.info("no TLS handshake with %s: %s", self.remote_addr, error)
                return False
        return bool(super().communicate())  # type: ignore[no-untyped-call]


class _Gateway(wsgi.Gateway_10):
    def get_environ(self) -> dict[str, Any]:  # type: ignore[override]
        """Reads the body ahead of the application, so that one that stalls is a 408 whatever the route."""
        environ = super().get_environ()  # type: ignore[no-untyped-call]
        return {**environ, "wsgi.input": io.BytesIO(self.req.rfile.read())}


class _Tls(BuiltinSSLAdapter):
    def wrap(self, sock: Any) -> tuple[ssl.SSLSocket, dict[str, str]]:
        """Leaves the handshake to a worker. Cheroot would wait for it in the one thread that accepts connections."""
        wrapped = self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return wrapped, {"wsgi.url_scheme": "https"}


class Server(wsgi.Server):
    ConnectionClass = _Connection
    max_request_header_size = MAX_HEAD_BYTES
    keep_alive_conn_limit = _MAX_CONNECTIONS
    # Also how soon it notices that it is to stop.
    expiration_interval = 0.1

    def __init__(self, host: str, port: int, app: Callable[..., Any], threads: int, tls: _Tls | None) -> None:
        super().__init__(
            (host, port),
            app,
            numthreads=threads,
            server_name="capacity",
            timeout=SILENCE_S,
            request_queue_size=_MAX_CONNECTIONS,
            accepted_queue_size=_MAX_CONNECTIONS,
            # However long the requests in flight take.
            shutdown_timeout=None,  # type: ignore[arg-type]
        )
        self.gateway = _Gateway
        self.ssl_adapter = tls

    def process_conn(self, conn: Any) -> None:
        # Browsers and proxies open connections ahead of need. Until it speaks, one needs no thread.
        if conn.last_used is None and self.can_add_keepalive_connection:
            self.put_conn(conn)
        else:
            super().process_conn(conn)

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        LOG.log(level, "%s", msg, exc_info=traceback)


def load_tls(config: Config) -> _Tls | None:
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
    try:
        # Tried here first, because OpenSSL would otherwise ask for the passphrase on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(api.tls_cert_file, api.tls_key_file, no_passphrase)
        return _Tls(api.tls_cert_file, api.tls_key_file)
    except ssl.SSLError as error:
        raise ConfigError(
            f"{config.place('api', 'tls_cert_file')}: {api.tls_cert_file} and {api.tls_key_file} are not "
            f"a certificate and its key in PEM form ({error.reason or 'one of them has no such text'})"
        ) from None
