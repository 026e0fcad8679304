"""aiohttp's server, in a thread of its own. Its event loop does all the waiting for clients, and bounds each wait."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from wsgiref.types import WSGIApplication

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage

from capacity.api.gateway import MAX_HEAD_BYTES, Gateway
from capacity.api.listener import BACKLOG, Listener
from capacity.backends.shares import ASIDE_PER_THREAD, ThreadShares

LOG = logging.getLogger(__name__)

#: What a client gets for each of its steps: the handshake, the head, the body, and reading on in the answer.
PATIENCE_S = 10
MAX_HEADERS = 64
# Closing on unread data resets the connection, and the client would never see why it was refused.
_LINGER_S = 1


@contextmanager
def serving(
    app: WSGIApplication, listener: Listener, threads: int, shares: ThreadShares, stop_delay_s: float = 0
) -> Iterator[None]:
    """Leaving it closes the listener after the delay, and waits for the requests in flight however long they take."""
    started: Future[None] = Future()
    stop: Future[None] = Future()

    async def run() -> None:
        async with _server(Gateway(app, callers, threads, shares, PATIENCE_S), listener, stop_delay_s):
            started.set_result(None)
            await asyncio.wrap_future(stop)

    # For reads, changes, those that wait for a backend, and some to spare. Each is started only when it is needed.
    most = threads * (ASIDE_PER_THREAD + 3)
    with ThreadPoolExecutor(most, "request") as callers, ThreadPoolExecutor(1, "http") as looping:
        # Not asyncio's own loop, which fills 256 KB for each TLS connection before it has said a word.
        ended = looping.submit(uvloop.run, run())
        try:
            wait([started, ended], return_when=FIRST_COMPLETED)
            if started.done():
                yield
        finally:
            stop.set_result(None)
        ended.result()


@asynccontextmanager
async def _server(gateway: Gateway, listener: Listener, stop_delay_s: float) -> AsyncIterator[None]:
    http = web.Server(
        gateway.handle,
        request_factory=_request,
        # A request that still waits for a thread when its client leaves is dropped, which bounds the queue.
        handler_cancellation=True,
        keepalive_timeout=PATIENCE_S,
        lingering_time=_LINGER_S,
        max_line_size=MAX_HEAD_BYTES,
        max_field_size=MAX_HEAD_BYTES,
        max_headers=MAX_HEADERS,
        auto_decompress=False,
        access_log=None,
        logger=LOG,
    )
    runner = web.ServerRunner(http, shutdown_timeout=PATIENCE_S)
    await runner.setup()
    # Connections inherit it. The kernel then ends one whose client takes no more of its answer.
    listener.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(PATIENCE_S * 1000))
    tls_patience_s = PATIENCE_S if listener.tls else None
    accepting = await asyncio.get_running_loop().create_server(
        http,
        sock=listener.socket,
        backlog=BACKLOG,
        ssl=listener.tls,
        ssl_handshake_timeout=tls_patience_s,
        ssl_shutdown_timeout=tls_patience_s,
    )
    # Begun now, because once the server is closed, it would return without waiting for the connections.
    all_closed = asyncio.create_task(accepting.wait_closed())
    try:
        yield
    finally:
        gateway.announce_stop()
        await asyncio.sleep(stop_delay_s)
        accepting.close()
        await gateway.drain()
        await runner.cleanup()
        # The last answers may still be in the loop's buffers.
        await asyncio.wait([all_closed], timeout=PATIENCE_S)


def _request(message: RawRequestMessage, *parts: Any) -> web.BaseRequest:
    """Drops the host from an absolute URL. aiohttp fails on one like `xn--`, and then never closes the connection."""
    if message.url.absolute:
        message = message._replace(url=message.url.relative())
    payload, protocol, writer, task = parts
    return web.BaseRequest(message, payload, protocol, writer, task, asyncio.get_running_loop())


def _hide_request_text(record: logging.LogRecord) -> bool:
    """The parser's errors quote the request, which may hold a token."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        LOG.info("a request was not valid HTTP (%s)", type(error).__name__)
        return False
    return True


LOG.addFilter(_hide_request_text)
