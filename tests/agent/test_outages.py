"""An agent or the broker is dead, frozen, cut off, doubled, or of another version."""

import contextlib
import functools
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mock
import pytest

from capacity import errors
from capacity.backends.agents import Agents
from capacity.hooks import Point
from tests.cli.shell import Shell, row
from tests.support.broker import PASSWORD, Agent, agent, on_bus, states
from tests.support.faults import at
from tests.support.hosts import Relay, renamed
from tests.support.service import Service
from tests.support.site import claimed, eventually, in_mid_call, let_leases_run_out, sql

pytestmark = [pytest.mark.servers, pytest.mark.slow, pytest.mark.xdist_group("broker")]

#: A call that waited for this would outlast any test.
NEVER = {"rpc_response_timeout": 3600}


def wait_until_up(manager, count=1):
    eventually(lambda: [each.state for each in manager.list_agents()] == ["up"] * count)

    def all_have_reported():
        served = {name for each in manager.list_agents() for name in each.backends if name not in each.faults}
        found = states(manager)
        return set(found.values()) == {"up"} and served <= {name.partition("#")[0] for name in found}

    eventually(all_have_reported)


def through(relay, broker):
    return SimpleNamespace(url=broker.url.replace(str(broker.port), str(relay.port)))


def shell(site):
    return functools.partial(Shell(site), f"--config-file {site.path}")


def test_a_stopping_agent_answers_on_until_its_long_call_has_ended(site, broker):
    with agent(site, broker, "h1", a=100) as h1:
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        volume = manager.create_volume(1)
        with in_mid_call(
            site.storage("a"), "extend_volume", "before", lambda: manager.extend_volume(volume, 2)
        ) as slow:
            h1.process.terminate()
            eventually(lambda: "stopping" in h1.log.read_text())
            manager.delete_volume(manager.create_volume(1))
        assert (slow.result().size_gb, h1.process.wait(60), manager.list_agents()[0].state) == (2, 0, "stopped")


def test_a_call_waits_for_an_agent_that_was_killed_and_is_started_again(site, broker):
    with agent(site, broker, "h1", {"service_down_time": 120}, a=100) as h1, ThreadPoolExecutor(1) as thread:
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        with site.storage("a").pause("create_volume", "after") as gate:
            created = thread.submit(manager.create_volume, 1)
            eventually(lambda: gate.reached)
            h1.kill()
        h1.start()
        assert (created.result(60).status, len(site.storage("a").volumes()), manager.audit()) == ("available", 1, [])


def test_a_ledger_error_does_not_hide_that_a_call_was_lost(site, broker):
    with agent(site, broker, "h1", a=100) as h1, ThreadPoolExecutor(1) as thread:
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        with site.storage("a").pause("create_volume", "before") as gate:
            created = thread.submit(manager.create_volume, 1)
            eventually(lambda: gate.reached)
            with mock.patch.object(Agents, "choose", side_effect=errors.LedgerUnavailable):
                h1.kill()
                eventually(lambda: sql(manager, "SELECT 1 FROM claims WHERE tombstone"))
        assert isinstance(created.exception(60), errors.CapacityError)


def test_a_second_agent_with_the_same_file_waits_for_the_first_to_stop(site, broker):
    with agent(site, broker, "h1", a=100) as old:
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        (first,) = manager.list_agents()
        with Agent(old.config_path):
            eventually(lambda: "waits for it to stop" in old.log.read_text())
            assert (manager.list_agents()[0].started_at, old.stop()) == (first.started_at, 0)
            eventually(lambda: manager.list_agents()[0].started_at > first.started_at)
            assert manager.create_volume(1).pool == "h1@a"


def test_a_stopped_agents_room_is_not_reported_as_a_full_cluster(site, broker):
    with agent(site, broker, "h1", {"service_down_time": 1}, a=10) as h1:
        wait_until_up(manager := site.start(on_bus(broker)))
        volume = manager.create_volume(1)
        h1.stop()
    with pytest.raises(errors.AgentDown, match="h1@a has room, but its agent is silent: it has stopped"):
        manager.create_volume(1)
    assert [shell(site)("volume", "create", "--size", size).status for size in ("1", "100")] == [1, 3]
    with pytest.raises(errors.BackendError, match="the delete is on record"):
        manager.delete_volume(volume)


def test_the_other_agent_of_a_backend_serves_the_calls_of_a_frozen_one(site, broker, postgresql):
    # On SQLite, a process that is frozen in mid-commit blocks all others.
    site.url = postgresql.new_database()
    shared = {"size_gb": 100, "backend_host": "san"}
    with agent(site, broker, "h1", a=shared) as h1, agent(site, broker, "h2", a=shared):
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)), 2)
        h1.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(12) as threads:
            volumes = list(threads.map(manager.create_volume, [1] * 12))
        for volume in volumes[2:]:
            manager.delete_volume(volume)
        # It wakes up to the calls that it was sent.
        h1.process.send_signal(signal.SIGCONT)
        wait_until_up(manager, 2)
        assert (len(site.storage("a").volumes()), claimed(manager), manager.audit()) == (2, {"san@a": 2}, [])


def test_the_agent_that_has_fenced_a_moves_source_is_the_one_to_delete_it(site, broker):
    shared = site.files("a", backend_host="san", total_capacity_gb=1)
    with agent(site, broker, "h1", a=shared, b=1) as first:
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        with agent(site, broker, "h2", a=shared):
            wait_until_up(manager, 2)
            for _ in range(6):
                manager.move_volume(manager.create_volume(1 / 1024, pools="a"))
    assert (list(site.folder.glob("a/vol-*")), manager.list_work()) == ([], []), first.log.read_text()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("shorter", ["service_down_time", "rpc_response_timeout"])
def test_a_delete_on_a_dead_agent_waits_once_and_then_not_at_all(site, broker, postgresql, fate, shorter):
    site.url = postgresql.new_database()
    limits = {"service_down_time": 3600, **NEVER, shorter: 2}
    with agent(site, broker, "h1", limits, a=100) as h1:
        wait_until_up(manager := site.start(on_bus(broker, **limits)))
        volumes = [manager.create_volume(1) for _ in range(2)]
        # It waits for the reports that follow the creates.
        manager.list_pools()
        h1.process.send_signal(fate)
        with mock.patch.object(Agents, "_reply", autospec=True, side_effect=Agents._reply) as sent:
            with pytest.raises(errors.BackendError, match="silent"):
                manager.delete_volume(volumes[0])
            with mock.patch.object(Agents, "_pause", side_effect=AssertionError), pytest.raises(errors.BackendError):
                manager.delete_volume(volumes[1])
        # The broker may take one more before it notices a death.
        assert sent.call_count in ((1, 2) if fate == signal.SIGKILL else (1,))
        h1.kill()
        h1.start()
        wait_until_up(manager)
        let_leases_run_out(manager)
        assert ([repair.error for repair in manager.reconcile()], site.storage("a").volumes()) == ([None, None], [])


def test_an_agent_that_loses_only_the_broker_is_down_and_says_why(site, broker):
    with contextlib.closing(Relay(broker.port)) as relay, agent(site, through(relay, broker), "h1", a=100):
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        relay.flowing.clear()
        eventually(lambda: "message broker" in (manager.get_pool("h1@a").reason or ""))
        assert [(each.state, "can't be reached" in each.reason) for each in manager.list_agents()] == [("down", True)]
        with pytest.raises(errors.BrokerUnavailable, match="h1@a has room, but for its agent"):
            manager.create_volume(1)
        relay.flowing.set()
        wait_until_up(manager)
        assert manager.create_volume(1).pool == "h1@a"
        # Those from before the outage are closed.
        eventually(lambda: relay.open_connections <= 3)


@pytest.mark.parametrize("mistake", [(PASSWORD, "hunter3"), (r"/$", "/elsewhere")], ids=["password", "virtual host"])
def test_an_agent_that_the_broker_turns_away_exits_with_the_cause(site, broker, mistake):
    with agent(site, SimpleNamespace(url=re.sub(*mistake, broker.url)), "h1", a=1) as h1:
        assert h1.process.wait(60) == 2
    said = h1.log.read_text()
    assert "refuses the user, password or virtual host" in said.splitlines()[-1] and "hunter" not in said
    assert site.start(on_bus(broker)).list_pools() == []


def test_a_broker_that_is_away_is_named_and_nothing_is_blamed_on_the_pools(site, broker):
    with agent(site, broker, "h1", a=10):
        wait_until_up(manager := site.start(on_bus(broker, **NEVER)))
        volume, run = manager.create_volume(1), shell(site)
        with Service(site.path) as service:
            client, admin = service.client(), service.client(admin=True)
            assert client.create(1).status == 202
            broker.kill()
            try:
                eventually(lambda: "capacity_broker_up 0" in admin.get("/metrics").text)
                grow = functools.partial(client.act, volume.id, "os-extend", new_size=2)
                for reply in (client.create(1), client.delete(f"/v3/volumes/{volume.id}"), grow()):
                    assert (reply.status, reply.fault["reason"], reply.headers["Retry-After"]) == (
                        503,
                        "broker_unavailable",
                        "5",
                    )
                assert client.create(100).status == 413
                assert 'capacity_pool_state{pool="h1@a",state="down"} 1' in admin.get("/metrics").text
                listed, refused, audit = run("pool", "list"), run("volume", "create", "--size", "1"), run("audit")
                assert "down" in row(listed.out, "h1@a") and "message broker" in listed.out
                assert (refused.status, "message broker" in refused.err) == (1, True)
                assert "message broker" in audit.out and "forget" not in audit.out
                assert "nothing shows that it is gone" in run("pool", "forget", "--force", "h1@a").err
                assert ([each.status for each in manager.list_volumes()], manager.list_work()) == (
                    ["available"] * 2,
                    [],
                )
            finally:
                broker.start()
            wait_until_up(manager)
            eventually(lambda: "capacity_broker_up 1" in admin.get("/metrics").text)
            assert eventually(lambda: (reply := grow()).status != 503 and reply).status == 202


def test_a_move_outlasts_a_restart_of_the_broker(site, broker):
    patient = {"claim_lease": 120, "rpc_response_timeout": 120}
    with agent(site, broker, "h1", patient, a=1), agent(site, broker, "h2", patient, b=1):
        wait_until_up(manager := site.start(on_bus(broker, **patient)), 2)
        volume = manager.create_volume(8 / 1024, pools="a")
        site.storage("a").write_data(volume.backend_name, b"x" * volume.size_bytes)

        def restart():
            broker.kill()
            broker.start()

        with at(Point.AGENT_CALLED, restart, "poll", skip=2):
            moved = manager.move_volume(volume, rate_limit_mb=8)
        assert site.storage("b").read_data(moved.backend_name, volume.size_bytes) == b"x" * volume.size_bytes


def test_commands_and_restarts_leave_nothing_on_the_broker(site, broker):
    def queues():
        return broker.ask("list_queues", "--no-table-headers", "type", "exclusive").splitlines()

    with agent(site, broker, "h1", a=100) as h1:
        wait_until_up(manager := site.start(on_bus(broker)))
        manager.create_volume(1)
        # Only a quorum queue costs an Erlang atom.
        assert set(queues()) == {"classic\ttrue"}
        command = [sys.executable, "-m", "capacity", "--config-file", site.path, "volume", "create", "--size", "1"]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        for _ in range(10):
            with site.manager() as brief:
                brief.create_volume(1)
        h1.stop()
    manager.close()
    eventually(lambda: queues() == [])


@pytest.mark.parametrize("driver", ["file", "simulated"])
def test_a_second_agent_of_one_name_with_other_storage_refuses_to_start(site, broker, driver):
    own, other = (site.files(name) if driver == "file" else {"state_file": f"{name}.db"} for name in "xy")
    with agent(site, broker, "h1", a=own):
        wait_until_up(manager := site.start(on_bus(broker)))
        with Agent(site.write(on_bus(broker, host="h1"), file="second.conf", a=other)) as second:
            assert second.process.wait(60) == 2
        assert f"the agent on the machine {manager.list_agents()[0].machine}" in second.log.read_text()
        assert (len(manager.list_agents()), manager.create_volume(1 / 1024).pool) == (1, "h1@a")


@pytest.mark.storage
def test_a_cloned_machine_refuses_to_start_though_its_storage_has_the_same_ids(site, broker):
    with agent(site, broker, "h1", a=10) as first:
        wait_until_up(manager := site.start(on_bus(broker)))
        with Agent(first.config_path, renamed("clone")) as second:
            assert second.process.wait(60) == 2
        assert f"machine {manager.list_agents()[0].machine} (127.0.0.1) has the host name h1" in first.log.read_text()
        assert len(manager.list_agents()) == 1
        first.kill()
        # In its place, it is welcome.
        with Agent(first.config_path, renamed("clone")):
            eventually(lambda: {each.machine for each in manager.list_agents() if each.state == "up"} == {"clone"})


@pytest.mark.storage
def test_a_cloned_machine_refuses_to_start_while_the_broker_is_away_too(site):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = SimpleNamespace(url=f"rabbit://test:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/")
        with agent(site, away, "h1", a=10) as first:
            eventually(site.start(a=1).list_agents)
            with Agent(first.config_path, renamed("clone")) as second:
                assert (second.process.wait(60), first.process.poll()) == (2, None)


def test_agents_of_another_version_are_not_called_and_keep_others_from_starting(site, broker):
    with agent(site, broker, "h1", {"service_down_time": 3600}, a=10), agent(site, broker, "h2", b=1) as h2:
        wait_until_up(manager := site.start(on_bus(broker)), 2)
        h2.stop()
        for protocol in ("2.1", "3.0"):
            sql(manager, f"UPDATE agents SET protocol = '{protocol}', version = '9.9' WHERE host = 'h1'")
            with contextlib.suppress(errors.AgentIncompatible):
                site.manager().create_volume(2)
        assert site.storage("a").calls["create_volume"] == 1
        with pytest.raises(errors.AgentIncompatible, match=r"is capacity 9\.9.*upgrade this process"):
            site.manager().create_volume(2)
        h2.start()
        assert (h2.process.wait(60), "capacity 9.9" in h2.log.read_text()) == (2, True)
        served = shell(site)("serve", "--port", "0")
        assert (served.status, "capacity 9.9" in served.err) == (2, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_processes_stop_when_the_ledger_is_migrated_under_them(site, broker, workers):
    with agent(site, broker, "h1", a=10) as h1:
        wait_until_up(
            manager := site.start(on_bus(broker), f"[api]\nworkers = {workers}\n[collector:capacity]\ninterval = 1")
        )
        with Service(site.path) as service:
            sql(manager, "UPDATE alembic_version SET version_num = '0099'")
            assert (h1.process.wait(60), service.process.wait(60)) == (2, 2)
            assert all("now has version 0099" in log for log in (h1.log.read_text(), service.log))
        with pytest.raises(errors.LedgerUnavailable, match="now has version 0099"):
            manager.create_volume(1)
        assert site.storage("a").volumes() == []
