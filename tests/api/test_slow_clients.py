"""A client that is slow or silent holds no thread, and loses its connection in the end."""

import resource
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mock
import pytest

from capacity import hooks
from capacity.api import transport
from capacity.hooks import Point
from tests.api.conftest import TLS, connect, made, served
from tests.support.service import Client, Service
from tests.support.site import eventually

pytestmark = pytest.mark.servers

ONE_THREAD = "[api]\nthreads = 1"
HEAD = b"POST /v3/volumes HTTP/1.1\r\nHost: x\r\n"
#: How each begins. None of them is ever finished.
DRIPS = {
    "head": HEAD + b"Long: ",
    "second head": HEAD + b"\r\n" + HEAD + b"Long: ",
    "body": HEAD + b"Content-Length: 60000\r\n\r\n",
    "handshake": b"\x16\x03\x01\x3f\xff",
}
_ESTABLISHED = "01"


def impatient():
    return mock.patch.object(transport, "PATIENCE_S", 0.5)


def is_held(connection):
    """Asks the kernel about the service's end, since reading from ours would make it no slow client."""
    try:
        ends = [f"0100007F:{port:04X}" for _, port in (connection.getpeername(), connection.getsockname())]
    except OSError:
        return False
    return f"{' '.join(ends)} {_ESTABLISHED}" in Path("/proc/net/tcp").read_text()


def is_cut_off(connection):
    try:
        connection.send(b"x")
    except ConnectionError:
        return True
    return False


def create_request(api):
    head = HEAD + f"X-Auth-Token: {api.alice.token}\r\nContent-Length: 23\r\n\r\n".encode()
    return head + b'{"volume": {"size": 1}}'


def large_answers(api):
    """Requests whose answers are more than all the buffers on the way can hold."""
    for _ in range(8):
        api.manager.create_volume(1, tenant="alice", metadata={str(key): "x" * 255 for key in range(60)})
    return f"GET /v3/volumes/detail HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {api.alice.token}\r\n\r\n".encode() * 100


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("the hard limit on open files is under 4,096")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_2000_silent_connections_stop_no_one_under_the_usual_limit_on_files(site, many_files):
    with Service(site.write(None, ONE_THREAD, only=1), through=["prlimit", "--nofile=1024:"]) as service:
        alice = service.client("alice")
        with ExitStack() as stack:
            silent = [stack.enter_context(connect(service)) for _ in range(2000)]
            assert alice.get("/healthz").status == 200
            made(alice.create(1))
            assert is_held(silent[0]) and is_held(silent[-1])
            assert service.stop() == 0


@pytest.mark.parametrize("drip", DRIPS)
def test_clients_in_mid_request_hold_no_thread(site, openssl, serve, drip):
    tls = ssl.create_default_context(cafile=site.folder / "cert") if drip == "handshake" else None
    api = serve(None, TLS if tls else ONE_THREAD)
    with ExitStack() as stack:
        slow = [stack.enter_context(connect(api)) for _ in range(20)]
        for each in slow:
            each.sendall(DRIPS[drip])
        made(Client(api.url, api.alice.token, tls=tls).create(1))
        assert all(map(is_held, slow))


@pytest.mark.parametrize("drip", DRIPS)
def test_client_that_keeps_dripping_is_cut_off(site, openssl, drip):
    with impatient(), served(site, None, TLS if drip == "handshake" else "") as api, connect(api) as connection:
        connection.sendall(DRIPS[drip])
        eventually(lambda: is_cut_off(connection), 20)


def test_silent_connection_is_closed_and_a_body_that_stalls_is_a_408(site):
    with impatient(), served(site) as api, connect(api) as silent:
        for client in (api.alice, api.stranger):
            assert client.post("/v3/volumes", b"{", headers={"Content-Length": "9"}).fault["code"] == 408
        assert silent.recv(1) == b""


def test_client_that_never_reads_holds_no_thread(serve):
    api = serve(None, ONE_THREAD)
    with connect(api) as deaf:
        deaf.sendall(large_answers(api))
        # The one thread takes turns, so by the end it has had a turn for each of those requests.
        assert {api.stranger.get("/healthz").status for _ in range(100)} == {200}
        assert is_held(deaf)


def test_client_that_never_reads_is_cut_off(site):
    with impatient(), served(site) as api:
        # Before connecting, or the time that this takes counts as the client's silence.
        requests = large_answers(api)
        with connect(api) as deaf:
            deaf.sendall(requests)
            assert deaf.recv(12) == b"HTTP/1.1 200"
            eventually(lambda: not is_held(deaf), 20)


def test_operation_may_take_longer_than_a_client_may(site):
    with impatient(), served(site, only=1) as api, ExitStack() as stack:
        with site.storage("only").pause("create_volume") as gate:
            waiting = stack.enter_context(connect(api))
            waiting.sendall(create_request(api))
            gate.wait_reached()
            with connect(api) as later:
                assert later.recv(1) == b""
        assert waiting.recv(12) == b"HTTP/1.1 202"


@contextmanager
def change_held(api):
    """For the length of the block, a change keeps its thread and waits for the ledger."""
    entered, go_on = threading.Event(), threading.Event()

    def hold_the_thread(point, _):
        if point is Point.TRANSACTION_BEGINS and threading.current_thread().name.startswith("request"):
            entered.set()
            go_on.wait(60)

    with hooks.observing(hold_the_thread), ThreadPoolExecutor(1) as threads:
        first = threads.submit(api.admin.put, "/v3/os-quota-sets/eve", {"quota_set": {"volumes": 1}})
        assert entered.wait(60)
        try:
            yield
            assert not first.done()
        finally:
            go_on.set()
    assert first.result().status == 200


def test_reads_do_not_queue_behind_changes(serve):
    api = serve(None, ONE_THREAD, only=10)
    with change_held(api):
        assert [api.alice.get(path).status for path in ("/healthz", "/v3/volumes")] == [200, 200]


def test_request_whose_client_leaves_before_it_has_a_thread_is_dropped(serve):
    api = serve(None, ONE_THREAD, only=10)
    with change_held(api), connect(api) as leaving:
        leaving.sendall(create_request(api))
        leaving.shutdown(socket.SHUT_WR)
        assert leaving.recv(1) == b""
    made(api.alice.create(1))
    assert len(api.alice.get("/v3/volumes").json["volumes"]) == 1
