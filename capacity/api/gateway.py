"""Takes in a whole request, within the limits, and only then gives it to a thread that runs the application."""

import asyncio
import io
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote
from wsgiref.types import WSGIApplication, WSGIEnvironment

import orjson
from aiohttp import HttpVersion11, web

from capacity.api.faults import RETRY_AFTER_S, fault
from capacity.backends.shares import ThreadShares

MAX_BODY_BYTES = 64 * 1024
MAX_HEAD_BYTES = 16 * 1024

# Python refuses to read a number that is padded with thousands of zeros.
_MAX_LENGTH_DIGITS = 32
_SERVER = {"Server": "capacity"}
_LAST_REQUESTS_S = 0.05

#: The status, the headers and the body.
_Answer = tuple[int, list[tuple[str, str]], bytes]


class Gateway:
    """All of its methods are for the event loop's thread."""

    def __init__(
        self, app: WSGIApplication, callers: ThreadPoolExecutor, threads: int, shares: ThreadShares, patience_s: float
    ) -> None:
        """`threads` reads run at once, and as many changes. Other `callers` hold those that wait for a backend."""
        self._app = app
        self._callers = callers
        # Apart, because changes wait for each other and for the disk, and a read needs neither.
        self._read_places, self._change_places = asyncio.Semaphore(threads), asyncio.Semaphore(threads)
        self._shares = shares
        self._patience_s = patience_s
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._stopping = self._drained = False

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if self._drained or (self._stopping and request.raw_path.partition("?")[0].rstrip("/") == "/healthz"):
            refusal = _refusal(503, "This service is stopping.")
            refusal.headers["Retry-After"] = str(RETRY_AFTER_S)
            return refusal
        task = asyncio.current_task()
        assert task
        self._in_flight.add(task)
        try:
            answer = await self._answer(request)
        finally:
            self._in_flight.remove(task)
        if self._stopping:
            answer.force_close()
        return answer

    def announce_stop(self) -> None:
        """Fail the health check, and close each connection after its next answer."""
        self._stopping = True

    async def drain(self) -> None:
        """Once no more connections come: wait until the requests in flight have their answers, and take no more."""
        # A connection that has just been accepted has yet to bring its request.
        await asyncio.sleep(_LAST_REQUESTS_S)
        # A task goes on to send its answer, and a client that is slow to read must not hold up the stop.
        while self._in_flight:
            await asyncio.wait(self._in_flight, timeout=1)
        self._drained = True

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if objection := _objection(request):
            return _refusal(*objection)
        try:
            async with asyncio.timeout(self._patience_s):
                body = await _body(request)
        except TimeoutError:
            return _refusal(408, f"The body did not arrive within {self._patience_s:g} s.")
        places = self._read_places if request.method in ("GET", "HEAD") else self._change_places
        status, headers, data = await self._call_in_thread(_environ(request, body), places)
        return web.Response(status=status, headers=[*headers, *_SERVER.items()], body=data)

    async def _call_in_thread(self, environ: WSGIEnvironment, places: asyncio.Semaphore) -> _Answer:
        await places.acquire()
        loop, aside = asyncio.get_running_loop(), Future[None]()

        def free_place(_: object) -> None:
            # The loop is closed if the service has stopped, and this request's client had left.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(places.release)

        # The place is the thread's until it steps aside or is done, even if the client leaves before.
        aside.add_done_callback(free_place)
        called = self._callers.submit(self._call, environ, aside)
        called.add_done_callback(lambda _: aside.cancel())
        return await asyncio.wrap_future(called)

    def _call(self, environ: WSGIEnvironment, aside: Future[None]) -> _Answer:
        heads, data = [], io.BytesIO()

        def start_response(status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
            heads.append((int(status[:3]), headers))
            return data.write

        with self._shares.request(aside):
            data.writelines(self._app(environ, start_response))
        return *heads[-1], data.getvalue()


def _objection(request: web.BaseRequest) -> tuple[int, str] | None:
    if request.version.major != 1:
        return 400, "This service speaks HTTP/1.1."
    if not request.raw_path.startswith("/"):
        return 400, "The request's target must be a path."
    # The parser bounds each line, but not their sum.
    lines = (name + b": " + value + b"\r\n" for name, value in request.raw_headers)
    if len(request.raw_path) + sum(map(len, lines)) > MAX_HEAD_BYTES:
        return 413, f"A request's URL and headers can have at most {MAX_HEAD_BYTES // 1024} KB."
    if "Transfer-Encoding" in request.headers:
        return 411, "Send the body with a Content-Length, and not in chunks."
    if len(request.headers.get("Content-Length", "")) > _MAX_LENGTH_DIGITS:
        return 400, "The Content-Length is malformed."
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return 413, f"A request's body can have at most {MAX_BODY_BYTES // 1024} KB."
    return None


def _refusal(status: int, message: str) -> web.Response:
    body = orjson.dumps(fault(status, message))
    answer = web.Response(status=status, headers=_SERVER, body=body, content_type="application/json")
    answer.force_close()
    return answer


async def _body(request: web.BaseRequest) -> bytes:
    if not request.content_length:
        return b""
    expects = request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return await request.read()


def _environ(request: web.BaseRequest, body: bytes) -> WSGIEnvironment:
    path, _, query = request.raw_path.partition("?")
    host, port, *_ = request.get_extra_info("sockname") or ("", 0)
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": request.method,
        "REQUEST_URI": request.raw_path,
        "PATH_INFO": unquote(path, "latin-1"),
        "QUERY_STRING": query,
        "SERVER_NAME": f"[{host}]" if ":" in host else host,
        "SERVER_PORT": str(port),
        "SERVER_PROTOCOL": f"HTTP/1.{request.version.minor}",
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
    }
    for name, value in request.raw_headers:
        # WSGI spells a dash as an underscore, so a name that has one could pass for another header.
        if b"_" not in name:
            key, text = name.decode("latin-1").upper().replace("-", "_"), value.decode("latin-1").strip(" \t")
            key = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"
            environ[key] = f"{environ[key]}, {text}" if key in environ else text
    return environ
