"""`[api] workers`: several processes that are one service."""

import os
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from capacity import VolumeManager
from capacity.manager import jobs
from tests.api.conftest import TLS, is_alive, is_listening, made
from tests.api.test_metrics import needs_promtool, promtool, scrape
from tests.api.test_moves import SLOW, with_data
from tests.support.service import Client, Service, new_token
from tests.support.site import eventually

pytestmark = [pytest.mark.servers, pytest.mark.slow]

TWO = "[api]\nworkers = 2"
#: The command, where opening a manager fails in a worker while the file `broken` is there.
WITH_A_FAULT = """
import os, sys, mock
from capacity import cli, errors
from capacity.api import server

def manager(config, **keywords):
    if os.getpid() != parent and config.path.with_name("broken").exists():
        raise errors.ConfigError("the fault")
    return real(config, **keywords)

parent, real = os.getpid(), server.VolumeManager
del sys.argv[1 : sys.argv.index("--config-file")]
with mock.patch.object(server, "VolumeManager", manager):
    cli.main()
"""
FAULTY = [sys.executable, "-c", WITH_A_FAULT]


class Pinned(Client):
    """An admin whose requests all go to one of the two workers."""

    def __init__(self, service, number, **keywords):
        super().__init__(service.url, new_token(service.config_path, "ops", admin=True), **keywords)
        self._other = lambda: service.workers[1 - number]

    def connect(self):
        """The other is frozen only until the connection is taken, because it may be holding the ledger."""
        connection, other = super().connect(), self._other()
        os.kill(other, signal.SIGSTOP)
        try:
            eventually(lambda: all("\nState:\tT" in each for each in thread_states(other)))
            connection.request("GET", "/v3")
            connection.getresponse().read()
        finally:
            os.kill(other, signal.SIGCONT)
        return connection


def thread_states(pid):
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):
            yield path.read_text()


def replace(service, number):
    before = service.workers[number]
    os.kill(before, signal.SIGKILL)
    eventually(lambda: service.workers[number] != before)


def counts(admin):
    """Without those that a scrape itself adds to."""
    found = scrape(SimpleNamespace(admin=admin))
    kinds = ("http_", "decisions_", "refusals_", "reschedules_")
    return {
        key: value for key, value in found.items() if key[0].startswith(kinds) and key[-1] not in ("/metrics", "/v3")
    }


def test_counters_are_the_sum_whoever_answers_and_outlive_a_worker(site):
    with Service(site.write(None, TWO, fast=10, bulk=20)) as service:
        admins = [Pinned(service, number) for number in (0, 1)]

        def work_on(number):
            site.storage("bulk").fail("create_volume")
            assert [admins[number].create(size).status for size in (1, 30)] == [202, 413]

        def expect(times):
            seen = list(map(counts, admins))
            each_time = {
                ("decisions_total", "placed"): 2,
                ("decisions_total", "refused"): 1,
                ("reschedules_total",): 1,
                ("refusals_total", "no_valid_pool"): 1,
                ("http_requests_total", "202", "POST", "/v3/volumes"): 1,
                ("http_request_duration_seconds_count", "POST", "/v3/volumes"): 2,
                ("http_request_duration_seconds_bucket", "+Inf", "POST", "/v3/volumes"): 2,
            }
            assert seen[0] == seen[1]
            assert {key: seen[0][key] / times for key in each_time} == each_time
            return seen[0]

        work_on(0)
        work_on(1)
        before = expect(2)
        replace(service, 0)
        assert expect(2) == before
        work_on(0)
        expect(3)
        assert "worker 0 was killed by signal 9" in service.log


def test_workers_fill_a_pool_exactly_and_count_every_request(any_site):
    with Service(any_site.write(None, TWO, only=40)) as service, ThreadPoolExecutor(64) as threads:
        admin = service.client(admin=True)
        assert sorted(threads.map(lambda _: admin.create(1).status, range(64))) == [202] * 40 + [413] * 24
        found = counts(admin)
        assert [found["http_requests_total", code, "POST", "/v3/volumes"] for code in ("202", "413")] == [40, 24]
        assert service.stop() == 0
    assert any_site.manager().audit() == []


def test_decision_of_a_request_that_hangs_is_counted_by_the_other_worker(site):
    with Service(site.write(None, TWO, only=10)) as service, ThreadPoolExecutor() as threads:
        busy, other = (Pinned(service, number) for number in (0, 1))
        with site.storage("only").pause("create_volume") as gate:
            reply = threads.submit(busy.create, 1)
            gate.wait_reached()
            assert eventually(lambda: counts(other)["decisions_total", "placed"]) == 1
        made(reply.result())


@needs_promtool
def test_each_worker_has_its_own_process_metrics(site):
    with Service(site.write(None, TWO, only=1)) as service:
        api = SimpleNamespace(admin=service.client(admin=True))
        promtool("check", "metrics", text=api.admin.get("/metrics").text)
        before = scrape(api)
        replace(service, 1)
        after = scrape(api)
        assert {key[1:] for key in after if key[0].startswith("process_")} == {("0",), ("1",)}
        started = [("process_start_time_seconds", worker) for worker in "01"]
        assert [after[key] == before[key] for key in started] == [True, False]


def test_four_moves_are_all_that_the_workers_make_together(site):
    manager = site.start(None, f"{TWO}\n{SLOW}", fast=10, bulk=20)
    volumes = [with_data(site, manager) for _ in range(jobs.MAX_MOVES + 1)]
    with Service(site.path) as service:
        admins = [Pinned(service, number) for number in (0, 1)]

        def migrate(number, volume):
            return admins[number].act(volume.id, "os-migrate_volume", host="bulk").status

        assert [migrate(0, each) for each in volumes[1:]] == [202] * jobs.MAX_MOVES
        assert migrate(1, volumes[0]) == 429
        replace(service, 0)
        assert migrate(1, volumes[0]) == 202


def test_workers_serve_tls_and_ctrl_c_to_them_all_is_one_signal(site, openssl):
    (temporary := site.folder / "temporary").mkdir()
    path = site.write(None, f"{TLS}\nworkers = 2", only=10)
    with Service(path, through=["env", f"TMPDIR={temporary}", "setsid"]) as service, ThreadPoolExecutor() as threads:
        tls = ssl.create_default_context(cafile=site.folder / "cert")
        first, second = (Pinned(service, number, tls=tls) for number in (0, 1))
        assert first.get("/v3/volumes").status == 200
        with site.storage("only").pause("create_volume") as gate:
            reply = threads.submit(second.create, 1)
            gate.wait_reached()
            os.killpg(service.process.pid, signal.SIGINT)
            eventually(lambda: not is_listening(service.port))
        made(reply.result())
        assert service.process.wait(60) == 0
        assert not any(map(is_alive, service.workers.values()))
        assert "WARNING" not in service.log and list(temporary.iterdir()) == []


def test_no_worker_outlives_a_parent_that_is_killed(site):
    with Service(site.write(None, TWO, only=1)) as service:
        replace(service, 0)
        service.kill()
        assert len(service.workers) == 2
        eventually(lambda: not any(map(is_alive, service.workers.values())))


def test_new_worker_has_the_settings_from_the_start_and_is_tried_until_it_can_serve(site):
    with Service(site.write(None, TWO, only=1), through=FAULTY) as service:
        admin, first = Pinned(service, 0), service.workers[0]
        site.path.write_text("no configuration")
        (site.folder / "broken").touch()
        os.kill(first, signal.SIGKILL)
        eventually(lambda: "worker 0 failed: the fault" in service.log)
        assert Client(service.url).get("/healthz").status == 200
        (site.folder / "broken").unlink()
        eventually(lambda: service.workers[0] != first)
        made(admin.create(1))


@pytest.mark.parametrize(
    ("file", "status", "words"), [("broken", 2, "the fault"), ("state/ledger.db", 1, "not a database")]
)
def test_start_that_fails_is_one_line(site, file, status, words):
    path = site.write(None, TWO, only=1)
    VolumeManager.from_config(path).close()
    (site.folder / file).write_text("x" * 1000)
    command = [*FAULTY, "--config-file", path, "serve", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status and line.startswith("error: ") and words in line
