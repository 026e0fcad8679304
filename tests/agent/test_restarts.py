"""Agents and services are restarted one by one under load, on hosts of their own."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster
from tests.support.service import Client, Service
from tests.support.site import eventually

pytestmark = [pytest.mark.servers, pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("broker")]

# A call that is dropped would outlast its client, and so fail the test.
PATIENT = {"service_down_time": 120, "rpc_response_timeout": 600, "claim_lease": 600}
THIN = {"total_capacity_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 100}


class Balancer:
    """Sends each request once, to a service whose last health check passed."""

    def __init__(self, services, stop):
        self._services, self._stop = services, stop
        self.healthy, self._turns = list(services), itertools.count()

    def check_on(self):
        for _ in range(100_000):
            self.healthy = [each for each in self._services if self._is_well(each)]
            if self._stop.wait(0.05):
                return

    def client(self, token):
        healthy = self.healthy
        return Client(healthy[next(self._turns) % len(healthy)].url, token)

    def _is_well(self, service):
        with contextlib.suppress(*Client.UNREACHABLE):
            return Client(service.url).get("/healthz").status == 200


def test_a_rolling_restart_of_agents_and_services_fails_no_request(tmp_path, broker, postgresql):
    stop, answers = threading.Event(), []
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(
            Cluster(
                tmp_path,
                broker,
                postgresql,
                PATIENT,
                **{host: THIN | {"backend_availability_zone": host} for host in ("h1", "h2")},
            )
        )
        with cluster.site.path.open("a") as file:
            file.write("\n[api]\nstop_delay = 2\nthreads = 2\n")
        services = [stack.enter_context(Service(cluster.site.path)) for _ in range(2)]
        balancer, token = Balancer(services, stop), services[0].client().token
        threads = stack.enter_context(ThreadPoolExecutor(7))
        stack.callback(stop.set)

        def load(host):
            """With a host, it can go nowhere else while that restarts."""
            for _ in range(100_000):
                made = balancer.client(token).create(1, availability_zone=host)
                answers.append(made)
                if made.status == 202:
                    volume_id = made.json["volume"]["id"]
                    answers.append(balancer.client(token).act(volume_id, "os-extend", new_size=2))
                    answers.append(balancer.client(token).delete(f"/v3/volumes/{volume_id}"))
                if stop.wait(0.05):
                    return

        runs = [threads.submit(balancer.check_on), *(threads.submit(load, each) for each in ("h1", "h2", None) * 2)]

        def work_goes_on():
            before = len(answers)
            eventually(lambda: len(answers) > before + 30 or any(run.done() for run in runs))

        for each in (*cluster.agents.values(), *services):
            work_goes_on()
            assert each.stop() == 0
            each.start()
            cluster.wait_until_up()
            eventually(lambda: len(balancer.healthy) == 2)
        work_goes_on()
        stop.set()
        for run in runs:
            run.result()
        assert [each.text for each in answers if each.status != 202] == []
        assert (cluster.manager.list_work(), cluster.manager.audit(), cluster.files()) == ([], [], [])
