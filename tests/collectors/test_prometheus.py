import base64
import json
import math
import shlex
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import mock
import pytest

from capacity.collectors import Load, prometheus
from capacity.errors import ConfigError
from tests.collectors.conftest import until

EXPORTED = b"""\
pool_ops{pool="fast",op="read"} 600
pool_ops{pool="fast",op="write"} 300
pool_ops{pool="h1@bulk#a",op="read"} 0
pool_ops{pool="odd",op="read"} NaN
pool_ops_limit{pool="fast"} 1000
volume_ops{volume_id="v1",disk="d1"} 400
volume_ops{disk="system"} 5
"""
QUERIES = {"iops_pool_query": "sum by (pool) (pool_ops)", "iops_volume_query": "volume_ops"}
EMPTY = json.dumps({"status": "success", "data": {"resultType": "vector", "result": []}}).encode()


@contextmanager
def serving(answer, tls=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                answer(self)

        def reply(self, status, body, **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def stand_in():
    """A server for the answers that a healthy Prometheus doesn't give."""
    with ExitStack() as stack:
        yield lambda *args: stack.enter_context(serving(*args))


@pytest.fixture(scope="module")
def real_url(tmp_path_factory):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not installed")
    folder = tmp_path_factory.mktemp("prometheus")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with serving(lambda request: request.reply(200, EXPORTED, **{"Content-Type": "text/plain"})) as exporter:
        job = {
            "job_name": "pools",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [urlsplit(exporter).netloc]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        argv = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
        with subprocess.Popen([*argv, f"--web.listen-address={address}", "--web.route-prefix=/prom"], cwd=folder) as it:
            try:
                yield f"http://{address}/prom/"
            finally:
                it.terminate()


@pytest.fixture
def measure(collectors):
    def measure(url, metric="iops", **options):
        return collectors({"prometheus": {"url": url, **QUERIES, **options}}).loads([metric])[metric]

    return measure


@pytest.mark.servers
class TestRealServer:
    @pytest.fixture(autouse=True)
    def scraped(self, collectors, real_url):
        probe = collectors({"prometheus": {"url": real_url, **QUERIES}})
        until(lambda: probe.loads(["iops"])["iops"].pools, timeout_s=90)

    def test_loads_and_capacities_are_read_by_label(self, measure, real_url):
        load = measure(real_url, iops_capacity_query="pool_ops_limit")
        assert (load.pools["fast"], load.pools["h1@bulk#a"]) == (900, 0)
        assert math.isnan(load.pools["odd"])
        assert (load.volumes, load.capacities, load.problem) == ({"v1": 400}, {"fast": 1000}, None)

    def test_labels_and_queries_are_the_deployers_own(self, measure, real_url):
        load = measure(
            real_url,
            "throughput",
            volume_label="disk",
            throughput_pool_query='pool_ops{op=~"wr.+$$", pool!="a&b=c"} + 1',
            throughput_volume_query="sum by (disk) (volume_ops) / 5",
        )
        assert load == Load(pools={"fast": 301}, volumes={"d1": 80, "system": 1})

    def test_a_series_that_does_not_exist_is_left_out(self, measure, real_url):
        assert measure(real_url, iops_volume_query="never_exported").volumes == {}

    def test_the_background_job_fills_the_cache(self, collectors, real_url):
        running = collectors({"prometheus": {"url": real_url, **QUERIES}})
        running.start()
        assert running.loads(["iops"])["iops"].volumes == {"v1": 400}

    @pytest.mark.parametrize(
        ("query", "cause"),
        [
            ("sum by (pool", "parse error"),
            ("pool_ops", "write sum by (pool)"),
            ("sum(pool_ops)", "no series has the label 'pool'"),
            ("pool_ops[5m]", "the result is a matrix"),
            ("42", "the result is a scalar"),
        ],
    )
    def test_a_wrong_query_is_named_with_its_cause(self, measure, real_url, query, cause):
        load = measure(real_url, iops_pool_query=query)
        assert "iops_pool_query" in load.problem and cause in load.problem
        assert not load.pools


def test_a_server_that_is_down_is_named(measure):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"{address}: ConnectionRefusedError" in measure(f"http://{address}").problem


def test_an_answer_that_trickles_in_times_out(measure, stand_in):
    def trickle(request):
        request.reply(200, b"", **{"Content-Length": 500})
        for _ in range(500):
            request.wfile.write(b" ")
            time.sleep(0.02)

    assert "no answer within 0.2 s" in measure(stand_in(trickle), timeout=0.2).problem


@pytest.mark.parametrize("more", [{"warnings": ["store eu-1 is down"]}, {"isPartial": True}], ids=str)
def test_an_answer_that_may_lack_series_is_not_used(measure, stand_in, more):
    def answering(**fields):
        return stand_in(lambda request: request.reply(200, json.dumps({**json.loads(EMPTY), **fields}).encode()))

    assert "partial" in measure(answering(**more)).problem
    assert not measure(answering(warnings=[], infos=["metric might not be a counter"])).problem


def test_an_answer_past_the_limit_is_refused(measure, stand_in):
    with mock.patch.object(prometheus, "MAX_ANSWER_BYTES", 1 << 20):
        assert "over 1 MiB" in measure(stand_in(lambda request: request.reply(200, bytes(2 << 20)))).problem


@pytest.mark.parametrize(
    "body",
    [b"<html>", b"[]", b"{}", b"\xff", b"[" * 9999, EMPTY[:-3], EMPTY.replace(b"[]", b'[{"metric": 1}]')],
    ids=range(7),
)
def test_an_answer_from_some_other_server_is_named(measure, stand_in, body):
    assert "not that of a Prometheus server" in measure(stand_in(lambda request: request.reply(200, body))).problem


@pytest.mark.parametrize("status", [200, 302, 400, 401])
def test_credentials_are_sent_once_and_never_shown(measure, stand_in, caplog, status):
    sent, encoded = [], base64.b64encode(b"ops:hunter2").decode()

    def echo(request):
        sent.append(request.headers["Authorization"])
        request.reply(status, f"{request.headers} hunter2".encode(), Location="/elsewhere")

    shown = measure(stand_in(echo), username="ops", password="hunter2").problem + caplog.text
    assert sent == [f"Basic {encoded}"]
    assert f"HTTP {status}" in shown
    assert "hunter2" not in shown and encoded not in shown


def test_a_token_file_may_have_a_bom_and_a_line_end_but_no_more(measure, stand_in, tmp_path):
    url = stand_in(
        lambda request: request.reply(200 if request.headers["Authorization"] == "Bearer s3" else 401, EMPTY)
    )
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3\r\n")
    assert measure(url, token_file="token") == Load()
    (tmp_path / "token").write_text("hunter2\nmore")
    problem = measure(url, token_file="token").problem
    assert "must hold the token and nothing else" in problem and "hunter2" not in problem


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_trusts_only_a_known_certificate(measure, stand_in, tmp_path):
    argv = shlex.split("openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test -addext")
    subprocess.run([*argv, "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    url = stand_in(lambda request: request.reply(200, EMPTY), tls)
    assert "CERTIFICATE_VERIFY_FAILED" in measure(url).problem
    assert "ca_file" in measure(url, ca_file="missing").problem
    assert measure(url, ca_file="cert") == Load()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "http://ops:hunter2@127.0.0.1:9090"}, "set username and password"),
        ({"url": "127.0.0.1:9090"}, "url must look like"),
        ({"url": "http://127.0.0.1:hunter2"}, "url must look like"),
        ({"url": "http://127.0.0.1/graph?token=hunter2"}, "url must look like"),
        ({"iops_volume_query": ""}, "needs both iops_pool_query and iops_volume_query"),
        ({"throughput_capacity_query": "x"}, "needs both throughput_pool_query"),
        ({"iops_volume_query": "", "iops_pool_query": ""}, "needs queries"),
        ({"password": "hunter2"}, "either username with password"),
    ],
)
def test_options_that_make_no_sense_are_refused_before_anything_runs(collectors, options, cause):
    with pytest.raises(ConfigError, match=rf"capacity.conf: \[collector:prometheus\] .*{cause}") as caught:
        collectors({"prometheus": {"url": "http://127.0.0.1:9090", **QUERIES, **options}})
    assert "hunter2" not in str(caught.value)
