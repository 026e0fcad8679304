import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from capacity import errors
from tests.support import hypervisor
from tests.support.broker import PASSWORD, agent, on_bus, states
from tests.support.service import Client, Service
from tests.support.site import claimed, eventually, let_leases_run_out

pytestmark = [pytest.mark.servers, pytest.mark.slow, pytest.mark.xdist_group("broker")]
SMALL_GB = 1 / 1024


def test_a_manager_uses_an_agents_pools_as_its_own(site, broker):
    with agent(site, broker, "h1", a=site.files("a", total_capacity_gb=1)) as h1, agent(site, broker, "h2", b=0.5):
        manager = site.start(on_bus(broker, rpc_response_timeout=30))
        eventually(lambda: states(manager) == {"h1@a": "up", "h2@b": "up"})
        volume = manager.extend_volume(manager.create_volume(SMALL_GB, tenant="blue"), 2 * SMALL_GB)
        assert (volume.pool, os.path.getsize(volume.location)) == ("h1@a", volume.size_bytes)
        assert manager.connection_info(volume)["path"] == volume.location
        assert manager.get_pool("h1@a").provisioned_gb == 2 * SMALL_GB
        volume = manager.move_volume(manager.move_volume(volume), "h1@a")
        with open(volume.location, "rb"), pytest.raises(errors.VolumeInUse):
            manager.delete_volume(volume)
        manager.forget_volume(volume)
        assert manager.adopt_volume("h1@a", volume.backend_name).id == volume.id
        site.storage("b").fail("create_volume", when="after")
        with pytest.raises(errors.CreateFailed, match="h2@b: simulated error"):
            manager.create_volume(SMALL_GB, host="h2")
        assert (site.storage("b").volumes(), manager.audit()) == ([], [])
        manager.delete_volume(volume)
        assert (os.path.exists(volume.location), set(claimed(manager).values())) == (False, {0})

        h1.process.send_signal(signal.SIGTERM)
        assert h1.process.wait(60) == 0
        eventually(lambda: states(manager)["h1@a"] == "down")
        assert "silent" in manager.get_pool("h1@a").reason
        assert manager.create_volume(SMALL_GB).pool == "h2@b"
        assert PASSWORD not in h1.log.read_text()


def test_agents_with_one_backend_host_serve_one_backend(site, broker):
    shared = {"size_gb": 10, "backend_host": "san"}
    with agent(site, broker, "h1", a=shared) as h1, agent(site, broker, "h2", a=shared) as h2:
        manager = site.start(on_bus(broker, rpc_response_timeout=30))
        eventually(lambda: all("serving" in each.log.read_text() for each in (h1, h2)))
        h1.process.terminate()
        h1.process.wait(60)
        eventually(lambda: states(manager) == {"san@a": "up"})
        assert [manager.create_volume(5).pool for _ in range(2)] == ["san@a"] * 2


def test_a_broker_that_was_never_there_is_an_error_and_not_a_hang(site, broker):
    with agent(site, broker, "h1", a=10), socket.socket() as closed:
        watcher = site.start(on_bus(broker))
        eventually(lambda: states(watcher) == {"h1@a": "up"})
        closed.bind(("127.0.0.1", 0))
        url = f"rabbit://test:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/"
        path = site.write(on_bus(broker, transport_url=url, rpc_response_timeout=1), file="astray.conf")
        # In a process of its own, which takes the library's endless retries with it.
        command = [sys.executable, "-m", "capacity", "--config-file", path, "volume", "create", "--size", "1"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (result.returncode, "message broker at 127.0.0.1" in result.stderr) == (1, True)
        assert PASSWORD not in result.stderr


class Tenant:
    """Creates and deletes through whichever service answers, and notes what was acknowledged."""

    def __init__(self, clients, stop):
        self.clients, self.stop = clients, stop
        self.kept, self.deleted = set(), set()

    def run(self):
        for number in range(20_000):
            client = self.clients[number % 2]
            with contextlib.suppress(*Client.UNREACHABLE):
                reply = client.create(1, key=str(uuid.uuid4()))
                if reply.status == 202:
                    volume_id = reply.json["volume"]["id"]
                    if number % 3:
                        self.kept.add(volume_id)
                    elif client.delete(f"/v3/volumes/{volume_id}").status == 202:
                        self.deleted.add(volume_id)
            if self.stop.wait(0.05):
                return


def test_killing_an_agent_a_service_and_the_broker_loses_nothing(site, broker, postgresql):
    site.url, hosts, stop = postgresql.new_database(), ("h1", "h2", "h3"), threading.Event()
    manager = site.start(on_bus(broker), "[collector:capacity]\ninterval = 2")
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(agent(site, broker, host, **{f"{host}-disk": 10_000})) for host in hosts]
        services = [stack.enter_context(Service(site.path)) for _ in range(2)]
        eventually(lambda: list(states(manager).values()) == ["up"] * 3)
        tenants = [Tenant([service.client(f"t{n}") for service in services], stop) for n in range(3)]
        threads = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(stop.set)
        runs = [threads.submit(tenant.run) for tenant in tenants]

        def work_goes_on():
            before = sum(len(tenant.kept) for tenant in tenants)
            eventually(lambda: sum(len(tenant.kept) for tenant in tenants) > before + 10, 180)

        for victim in (agents[0], services[0], broker):
            work_goes_on()
            victim.kill()
            if victim is not broker:
                work_goes_on()
            victim.start()
        work_goes_on()
        stop.set()
        for run in runs:
            run.result()

        for service in services:
            assert service.stop() == 0
        eventually(lambda: [pool.state for pool in manager.refresh()] == ["up"] * 3, 180)
        let_leases_run_out(manager)
        assert [repair for repair in manager.reconcile() if repair.error] == []
        assert manager.audit() == []
        available = {volume.id: volume.backend_name for volume in manager.list_volumes(status="available")}
        for tenant in tenants:
            assert tenant.kept <= available.keys()
            assert tenant.deleted.isdisjoint(available)
        there = {volume.backend_name for host in hosts for volume in site.storage(f"{host}-disk").volumes()}
        assert there == set(available.values())


def test_an_agent_takes_snapshots_and_copies_between_its_own_backends(site, broker):
    with agent(site, broker, "h1", a=site.files("a", total_capacity_gb=1), b=1):
        manager = site.start(on_bus(broker, rpc_response_timeout=30, claim_lease=60, delete_retention=3600))
        eventually(lambda: states(manager) == {"h1@a": "up", "h1@b": "up"})
        storage = site.storage("b")

        def write(volume, data):
            if volume.pool == "h1@b":
                return storage.write_data(volume.backend_name, data)
            with open(volume.location, "r+b") as file:
                return file.write(data)

        def read(volume):
            on_b = volume.pool == "h1@b"
            return storage.read_data(volume.backend_name, 3) if on_b else Path(volume.location).read_bytes()[:3]

        for pool, other in ("ab", "ba"):
            write(volume := manager.create_volume(SMALL_GB, pools=pool), b"old")
            snapshot = manager.create_snapshot(volume)
            write(volume, b"new")
            clones = [
                manager.create_volume(pools=pool, **it) for it in ({"snapshot": snapshot}, {"source_volume": volume})
            ]
            assert [(clone.pool, read(clone)) for clone in clones] == [(volume.pool, b"old"), (volume.pool, b"new")]
            assert manager.revert_volume(volume, snapshot).location == volume.location and read(volume) == b"old"
            elsewhere = manager.create_volume(snapshot=snapshot, pools=other)
            assert (elsewhere.pool, read(elsewhere)) == (f"h1@{other}", b"old")
            manager.delete_volume(elsewhere)
            manager.purge_volume(elsewhere)
            manager.delete_volume(volume, cascade=True)
            manager.delete_volume(manager.undelete_volume(volume), cascade=True)
            manager.purge_volume(volume)
        assert (claimed(manager), manager.audit()) == ({"h1@a": 2 * SMALL_GB, "h1@b": 2 * SMALL_GB}, [])


def test_a_vms_disk_is_mapped_and_moved_between_an_agents_pools(site, broker):
    with agent(site, broker, "h1", a={"maps_volumes": True}, b={"maps_volumes": True}):
        manager = site.start(on_bus(broker, rpc_response_timeout=30, hypervisor=hypervisor.NAME), hypervisor.SECTION)
        eventually(lambda: states(manager) == {"h1@a": "up", "h1@b": "up"})
        volume = manager.attach_volume(manager.create_volume(1, pools="a"), "vm", connector={"host": "h1"})
        hypervisor.start_vm(site, "vm", volume, "ab").write(b"data")
        name, storage = manager.move_volume(volume).backend_name, site.storage("b")
        assert (storage.read_data(name, 4), storage.mappings(name)) == (b"data", [{"host": "h1"}])
        assert "password" in manager.connection_info(volume, holder="vm")
        manager.detach_volume(volume, "vm")
        assert (storage.mappings(name), site.storage("a").volumes(), manager.audit()) == ([], [], [])
