"""An agent acts only on what the ledger backs, so a call that comes late or twice does no harm."""

import dataclasses
import threading
import uuid
from contextlib import closing

import mock
import pytest

from capacity import config, errors
from capacity.agent import run
from capacity.agent.endpoint import Endpoint
from capacity.backends.remote import Bus, to_wire
from capacity.manager import admin
from capacity.manager.wiring import Services
from capacity.testing import SimulatedDriver
from capacity.units import GIB
from tests.support.faults import interrupt


@pytest.fixture
def scene(site):
    manager, storage = site.start(a=100), site.storage("a")
    volume = manager.create_volume(10)
    (message,) = storage.volumes()
    agent = Services(manager.config)
    endpoint = Endpoint(agent.db, agent.reporter, agent.storage, agent.copier, agent.registry["a"], None)

    def send(call, **changes):
        return endpoint.on_volume({}, call, to_wire(dataclasses.replace(message, **changes)))

    yield manager, storage, volume, send
    agent.close()


def test_a_create_that_comes_twice_gets_the_first_answer(scene):
    _, storage, volume, send = scene
    assert (send("create_volume"), storage.calls["create_volume"]) == ({"result": volume.location}, 1)


def test_a_create_that_comes_after_the_delete_makes_nothing(scene):
    manager, storage, volume, send = scene
    manager.delete_volume(volume)
    assert (send("create_volume")["error"], storage.volumes()) == ("backend_error", [])
    assert send("delete_volume") == {"result": None}


def test_no_delete_or_extend_without_a_claim_for_it(scene):
    manager, storage, volume, send = scene
    storage.put("theirs", 1)
    assert "does not back" in send("delete_volume")["detail"]
    assert "does not back" in send("extend_volume", size_bytes=20 * GIB)["detail"]
    assert "does not back" in send("close")["detail"]
    manager.forget_volume(volume)
    for name in (volume.backend_name, "theirs"):
        send("delete_volume", backend_name=name)
    assert (storage.calls["delete_volume"], storage.calls["extend_volume"]) == (0, 0)


def test_a_late_adopt_cannot_change_whose_a_volume_is(scene):
    _, storage, _, send = scene
    before = storage.volumes()
    send("adopt_volume", tags={"volume_id": "other"})
    assert storage.volumes() == before


def test_an_agent_needs_a_transport_url(site):
    with pytest.raises(errors.ConfigError, match="transport_url"):
        run(config.load(site.write(a=1)))


@pytest.mark.parametrize(
    ("url", "extra", "text"),
    [
        ("rabit://me:hunter2@127.0.0.1/", "", "transport_url"),
        ("rabbit://me:hunter2@127.0.0.1/", "[oslo_messaging_rabbit]\nssl_ca_fil = x", "did you mean ssl_ca_file"),
        ("rabbit://me:hunter2@127.0.0.1/", "[oslo_messaging_rabbit]\nssl = maybe", "ssl"),
    ],
)
def test_the_buses_options_are_checked_without_connecting(site, url, extra, text):
    (problem,) = admin.check_config(config.load(site.write({"transport_url": url}, extra, a=1)))
    assert text in problem
    assert "hunter2" not in problem


def test_a_volume_on_record_can_be_tagged_for_a_new_claim(scene):
    _, storage, _, send = scene
    new_tags = {**storage.volumes()[0].tags, "claim_id": "new"}
    send("adopt_volume", tags=new_tags)
    assert storage.volumes()[0].tags == new_tags


def test_a_revert_is_done_only_for_the_mark_that_the_ledger_has(scene):
    manager, storage, volume, send = scene
    snapshot = manager.create_snapshot(volume)
    assert send("revert_volume")["error"] == "backend_error"
    interrupt("revert_volume", lambda: manager.revert_volume(volume, snapshot))
    tags = storage.volumes()[0].tags
    assert send("revert_volume", tags=tags | {"reverting": "another"}) == {"result": False}
    first, second = (send("revert_volume", tags=tags) for _ in range(2))
    assert (first, second["error"], storage.calls["revert_volume"]) == ({"result": True}, "backend_error", 1)
    assert [repair.error for repair in manager.reconcile()] == [None]
    assert send("adopt_volume", tags=tags)["error"] == "backend_error"


def test_a_copy_is_not_made_from_a_temporary_snapshot_that_earlier_work_has_left(scene):
    manager, storage, volume, send = scene
    asked = {"source_volume": manager.attach_volume(volume, "vm"), "volume_id": uuid.uuid4()}
    storage.write_data(volume.backend_name, b"old")
    storage.fail("snapshot_volume", error="timeout", when="after")
    with mock.patch.object(SimulatedDriver, "clone_volume", side_effect=errors.CopyInstead):
        with pytest.raises(errors.CreateFailed):
            manager.create_volume(**asked)
    storage.write_data(volume.backend_name, b"new")
    interrupt("clone_volume", lambda: manager.create_volume(**asked))
    name = manager.get_volume(str(asked["volume_id"])).backend_name
    assert ("result" in send("copy", backend_name=name), storage.read_data(name, 3)) == (True, b"new")


def test_a_copy_that_is_asked_for_twice_is_made_once(scene):
    manager, storage, volume, send = scene
    storage.write_data(volume.backend_name, b"old")
    interrupt("clone_volume", lambda: manager.create_volume(name="clone", source_volume=volume))
    name = manager.get_volume("clone").backend_name
    first, second = (send("copy", backend_name=name) for _ in range(2))
    assert ("result" in first, second["error"], storage.read_data(name, 3)) == (True, "backend_error", b"old")
    assert send("copy")["error"] == "backend_error"


def test_a_connect_or_disconnect_that_comes_late_does_nothing(site):
    manager, storage, connector = site.start(a={"maps_volumes": True}), site.storage("a"), {"host": "n1"}
    volume = manager.attach_volume(manager.create_volume(1), "vm", connector=connector)
    with closing(Services(manager.config)) as agent:
        endpoint = Endpoint(agent.db, agent.reporter, agent.storage, agent.copier, agent.registry["a"], None)

        def send(call):
            return endpoint.on_connection({}, call, to_wire(storage.volumes()[0]), connector)

        assert "password" in send("connect_volume")["result"]
        for call in ("disconnect_volume", "delete_volume"):
            assert "does not back" in send(call)["detail"] and storage.mappings(volume.backend_name) == [connector]
        manager.detach_volume(volume, "vm")
        assert "does not back" in send("connect_volume")["detail"] and storage.mappings(volume.backend_name) == []


def test_a_bus_that_hangs_as_it_closes_holds_nothing_up(site):
    bus, released = Bus(config.load(site.write({"transport_url": "fake:/"}, a=1))), threading.Event()
    ended = []
    with mock.patch.object(bus.transport, "cleanup", lambda: ended.append(released.wait(120))):
        bus.close()
    assert ended == []
    released.set()
