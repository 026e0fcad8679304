import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import mock
import pytest

from capacity import config
from capacity.api import server
from capacity.backends import shares
from capacity.errors import ConfigError
from tests.api.conftest import TLS, connect, is_alive, is_listening, made
from tests.support.service import Client, Service
from tests.support.site import eventually

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_the_create_in_flight_and_a_second_signal_does_not_wait(site, workers):
    with Service(site.write(None, f"[api]\nworkers = {workers}", only=10)) as service, ThreadPoolExecutor() as threads:
        alice = service.client("alice")
        with site.storage("only").pause("create_volume") as gate:
            reply = threads.submit(alice.create, 1)
            gate.wait_reached()
            service.process.terminate()
            eventually(lambda: not is_listening(service.port))
        assert made(reply.result())["status"] == "available"
        assert service.process.wait(60) == 0
        assert site.manager().audit() == []

        service.start()
        with site.storage("only").pause("create_volume") as gate:
            threads.submit(alice.create, 1)
            gate.wait_reached()
            service.process.send_signal(signal.SIGINT)
            eventually(lambda: not is_listening(service.port))
            assert service.stop() == -signal.SIGTERM
            eventually(lambda: not any(map(is_alive, service.workers.values())))
        assert alice.token not in service.log and "Traceback" not in service.log


def test_collectors_finish_what_another_process_left(site, serve):
    api = serve({"claim_lease": 0.1}, "[collector:capacity]\ninterval = 0.1", only=10)
    api.manager.claim(10)
    eventually(lambda: api.manager.list_work() == [])


def test_it_listens_on_loopback_and_a_taken_port_is_a_clear_error(site, api):
    assert urlsplit(api.url).hostname == "127.0.0.1"
    port = urlsplit(api.url).port
    with pytest.raises(ConfigError, match=f"^can't listen on 127.0.0.1 port {port}: Address already in use$"):
        server.serve(config.load(site.path), port=port)


def test_request_whose_body_is_on_its_way_is_finished_and_so_is_one_on_an_open_connection(site):
    body = b'{"volume": {"size": 1}}'
    with Service(site.write(only=10)) as service, connect(service) as late, connect(service) as early:
        head = f"POST /v3/volumes HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {service.client().token}\r\n"
        early.sendall(f"{head}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert early.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        service.process.terminate()
        eventually(lambda: not is_listening(service.port))
        late.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        answer = late.recv(4096)
        assert answer.startswith(b"HTTP/1.1 202") and b"Connection: close" in answer
        early.sendall(body)
        assert early.recv(12) == b"HTTP/1.1 202"
        assert service.process.wait(60) == 0


def test_during_its_stop_delay_it_serves_on_and_fails_only_the_health_check(site):
    with Service(site.write(None, "[api]\nstop_delay = 300", only=10)) as service:
        client = service.client()
        service.process.terminate()
        eventually(lambda: client.get("/healthz").status == 503)
        assert client.create(1).status == 202


def test_links_use_the_public_endpoint(serve):
    api = serve(None, "[api]\npublic_endpoint = https://cloud.example/volume/")
    assert api.stranger.get("/").json["versions"][0]["links"][0]["href"] == "https://cloud.example/volume/v3/"
    assert 'href="/volume/ui"' in api.admin.get("/ui").text


def test_tls_serves_though_other_clients_are_silent_or_speak_plain_http(site, openssl, serve):
    api = serve(None, TLS)
    client = Client(api.url, api.alice.token, 5, ssl.create_default_context(cafile=site.folder / "cert"))
    with pytest.raises(Client.UNREACHABLE):
        api.stranger.get("/healthz")
    with ExitStack() as silent:
        for _ in range(5):
            silent.enter_context(socket.create_connection(("127.0.0.1", urlsplit(api.url).port)))
        assert client.get("/v3/volumes").status == 200
    assert made(client.create(1))["links"][0]["href"].startswith("https://127.0.0.1:")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("genpkey -algorithm ed25519 -out key", "not a certificate and its key.*MISMATCH"),
        ("genpkey -algorithm ed25519 -out key -aes256 -pass pass:secret", "tls_key_file: the key has a passphrase"),
        ("rand -out cert 64", "not a certificate and its key"),
        (None, "tls_key_file: can't read .*key: No such file"),
    ],
)
def test_bad_certificate_is_a_clear_error(site, openssl, spoil, words):
    if spoil:
        openssl(spoil)
    else:
        (site.folder / "key").unlink()
    loaded = config.load(site.write(None, TLS, only=1))
    for start in (server.check, lambda loaded: server.serve(loaded, port=0)):
        with pytest.raises(ConfigError, match=words):
            start(loaded)


def test_64_clients_at_once_fill_a_pool_exactly(serve):
    api = serve(only=40)
    with ThreadPoolExecutor(64) as threads:
        statuses = sorted(threads.map(lambda _: api.alice.create(1).status, range(64)))
    assert statuses == [202] * 40 + [413] * 24


def test_a_backend_whose_creates_hang_leaves_the_service_to_everyone_else(site, serve):
    api, sick = serve(None, "[api]\nthreads = 4", sick=1000, well=100), site.storage("sick")
    with mock.patch.object(shares, "STALLED_S", 0), ThreadPoolExecutor(2) as threads, ExitStack() as gates:
        held = []
        for _ in range(2):
            gate = gates.enter_context(sick.pause("create_volume"))
            held.append(threads.submit(api.alice.create, 1))
            gate.wait_reached()
        assert [api.manager.get_volume(made(api.admin.create(1))["id"]).pool for _ in range(4)] == ["well"] * 4
        busy = api.bob.create(500)
        assert (busy.status, busy.fault["reason"], busy.headers["Retry-After"]) == (503, "backend_busy", "5")
        assert "sick" not in busy.text
        assert [api.admin.get(path).status for path in ("/healthz", "/v3/volumes", "/metrics")] == [200] * 3
    assert [reply.result().status for reply in held] == [202, 202]


@pytest.mark.parametrize("threads", [1, 4])
def test_requests_that_wait_their_turn_at_a_slow_backend_hold_no_thread(site, serve, threads):
    api, slow = serve(None, f"[api]\nthreads = {threads}", slow=1000, other=10), site.storage("slow")
    api.manager.create_type("other", {"volume_backend_name": "other"})
    with mock.patch.object(shares, "STALLED_S", 600), ThreadPoolExecutor(6) as clients:
        with ExitStack() as held:
            gates = [held.enter_context(slow.pause("create_volume")) for _ in range(max(1, threads // 2))]
            replies = [clients.submit(api.alice.create, 20) for _ in range(6)]
            for gate in gates:
                gate.wait_reached()
            for _ in range(5):
                assert (api.stranger.get("/healthz").status, api.bob.create(1, volume_type="other").status) == (
                    200,
                    202,
                )
            assert not any(reply.done() for reply in replies)
        assert [reply.result().status for reply in replies] == [202] * 6
