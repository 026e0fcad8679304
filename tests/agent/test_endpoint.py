"""An agent acts only on what the ledger backs, so a call that comes late or twice does no harm."""

import dataclasses
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import mock
import pytest

from capacity import config, errors, hooks
from capacity.agent import dispatcher as dispatching
from capacity.agent import jobs, run
from capacity.agent.dispatcher import Dispatcher
from capacity.agent.endpoint import Endpoint
from capacity.agent.jobs import Jobs
from capacity.agent.passes import Passes
from capacity.backends import calls
from capacity.backends.bus import Bus
from capacity.backends.remote import to_wire
from capacity.backends.transfer import Network
from capacity.drivers.file import FileDriver
from capacity.hooks import Point
from capacity.manager import admin
from capacity.manager.wiring import Services
from capacity.testing import SimulatedDriver
from capacity.units import GIB
from tests.support.broker import through_agents
from tests.support.faults import at, interrupt
from tests.support.site import in_mid_call, let_leases_run_out, sql


@contextmanager
def dispatcher(manager):
    """An agent of the manager's backend a, without a bus."""
    with closing(Services(manager.config)) as agent, closing(Jobs(agent.db, 60)) as own_jobs:
        parts = agent.db, agent.reporter, agent.storage
        passes = Passes(*parts, agent.copier, Network(manager.config, [("127.0.0.1", 1)]), own_jobs)
        yield Dispatcher({"a": Endpoint(*parts, own_jobs, agent.registry["a"])}, passes, own_jobs)


@pytest.fixture
def scene(site):
    manager, storage = site.start(a=100), site.storage("a")
    volume = manager.create_volume(10)
    (message,) = storage.volumes()
    with dispatcher(manager) as agent:

        def send(call, again=False, **changes):
            arguments = {"call": call, "volume": to_wire(dataclasses.replace(message, **changes)), "fence": None}
            return agent.answer("a", "on_volume", arguments, again)

        yield manager, storage, volume, send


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


def test_a_create_that_was_sent_to_two_agents_is_swept_up_if_the_first_lands_after_the_delete(scene):
    manager, storage, volume, send = scene
    (late,) = storage.volumes()
    send("create_volume", again=True)
    manager.delete_volume(volume)
    manager._parts.registry.local["a"].driver().create_volume(late)
    manager.reconcile()
    assert storage.volumes() == []


def test_a_late_delete_keeps_a_moves_source_that_has_changed(site):
    manager, storage = site.start(a=10, b=10), site.storage("a")
    volume = manager.create_volume(4 / 1024, pools="a")
    storage.fail("delete_volume", error="timeout")
    manager.move_volume(volume)
    with dispatcher(manager) as agent:
        late = {"call": "delete_volume", "volume": to_wire(storage.volumes()[0]), "fence": "gone"}
        storage.write_data(volume.backend_name, b"late")
        assert agent.answer("a", "on_volume", late, False)["error"] == "volume_in_use"
        manager.reconcile()
        storage.write_data(volume.backend_name, bytes(4))
        assert "is kept" in agent.answer("a", "on_volume", late, False)["detail"]
        assert len(storage.volumes()) == 1
        # An operator removes it by hand.
        manager._parts.registry.local["a"].driver().delete_volume(storage.volumes()[0])
        assert agent.answer("a", "on_volume", late, False) == {"result": None}


def test_a_source_without_a_digest_is_kept_if_its_fence_has_gone(site):
    manager, storage = site.start(a=10, b=10), site.storage("a")
    storage.fail("delete_volume", error="timeout")
    manager.move_volume(manager.create_volume(4 / 1024, pools="a"))
    sql(manager, "UPDATE claims SET digest = NULL")
    with dispatcher(manager) as agent:
        late = {"call": "delete_volume", "volume": to_wire(storage.volumes()[0]), "fence": "gone"}
        assert agent.answer("a", "on_volume", late, False)["error"] == "volume_in_use"


def test_a_stalled_move_does_not_delete_its_source_under_the_fence_of_its_successor(site):
    fenced, ended = threading.Event(), threading.Event()
    with through_agents(site, a=1, b=1) as manager, ThreadPoolExecutor(1) as thread:
        volume = manager.create_volume(4 / 1024, pools="a")

        def hold_before_the_comparison(point, detail):
            if (point, detail) == (Point.AGENT_CALLED, "digest"):
                fenced.set()
                ended.wait(120)

        def stall():
            site.storage("a").write_data(volume.backend_name, b"late")
            let_leases_run_out(manager)
            with hooks.observing(hold_before_the_comparison):
                thread.submit(manager.reconcile)
                assert fenced.wait(60)

        with at(Point.DRIVER_CALLED, stall, "delete_volume"):
            manager.move_volume(volume)
        ended.set()
    assert site.storage("a").read_data(volume.backend_name, 4) == b"late"


def test_a_fence_whose_check_hangs_holds_up_no_other_call(site):
    manager, storage, stuck, released = site.start(a=10, b=10), site.storage("a"), threading.Event(), threading.Event()
    volume = manager.create_volume(4 / 1024, pools="a")

    def hanging():
        stuck.set()
        return released.wait(120)

    def fence_and_die():
        with mock.patch.object(SimulatedDriver, "fence_volume", return_value=nullcontext(hanging)):
            threading.Thread(target=start, args=(agent, "fence", storage.volumes()[0])).start()
            assert stuck.wait(60)
        raise KeyboardInterrupt

    with dispatcher(manager) as agent, mock.patch.object(jobs, "_JOIN_S", 0):
        with at(Point.DRIVER_CALLED, fence_and_die, "create_volume"), pytest.raises(KeyboardInterrupt):
            manager.move_volume(volume)
        assert len(agent.answer("a", "list_volumes", {"pool": ""}, False)["result"]) == 1
        assert "gave the copy up" in agent.answer("a", "poll", {"job_id": "1"}, False)["detail"]
        released.set()


def test_an_agent_looks_up_one_name_without_listing_the_pool(site):
    no_listing = mock.patch.object(FileDriver, "list_volumes", side_effect=errors.BackendError("no listing"))
    with (
        through_agents(site, a=site.files("a")) as manager,
        closing(Services(manager.config, use_agents=True)) as caller,
    ):
        volume = manager.create_volume(0.001)
        backend, _ = caller.reporter.backend_for(volume.pool)
        (listed,) = backend.call(calls.LIST, "")
        with no_listing:
            assert (backend.find("", volume.backend_name), backend.find("", "other")) == (listed, None)


def start(agent, call, volume, job_id="1", **options):
    arguments = {"call": call, "job_id": job_id, "volume": to_wire(volume), "options": options}
    return agent.answer("a", "start", arguments, False)


def test_data_is_touched_only_for_an_operation_that_is_at_work(site):
    manager, storage = site.start(a=100), site.storage("a")
    manager.create_volume(1)
    storage.put("theirs", 1)
    with dispatcher(manager) as agent:
        for volume, call in itertools.product(storage.volumes(), ("export", "fence", "digest", "write")):
            assert "no operation" in start(agent, call, volume)["detail"]
    assert storage.calls["open_volume"] == storage.calls["fence_volume"] == 0


def test_a_copy_is_made_once_by_its_owner_and_never_into_its_source(site):
    manager, storage, replies = site.start(a={"snapshots": "none"}), site.storage("a"), []
    volume = manager.create_volume(4 / 1024)
    storage.write_data(volume.backend_name, b"old")

    def write_in_the_managers_place():
        source, target = sorted(storage.volumes(), key=lambda each: each.backend_name != volume.backend_name)
        ((token,),) = sql(manager, "SELECT owner FROM claims WHERE state = 'filling'")
        place = {"backend": "a", "volume": to_wire(source), "rate_mb": None, "exact": True}
        for number, (into, owner) in enumerate([(source, token), (target, "x"), (target, token), (target, token)]):
            options = {"source": place, "owner": owner, "data_bytes": None, "subject": ""}
            reply = start(agent, "write", into, str(number), **options)
            while "result" in reply and "result" not in reply["result"]:
                reply = agent.answer("a", "poll", {"job_id": str(number)}, False)
            replies.append(reply.get("error"))

    with dispatcher(manager) as agent, at(Point.DRIVER_ANSWERED, write_in_the_managers_place, "create_volume"):
        manager.create_volume(source_volume=volume)
    assert replies == ["backend_error", "backend_error", None, "backend_error"]


def test_a_backend_that_hangs_gets_only_its_share_of_an_agents_threads(site):
    manager, storage = site.start(a=1), site.storage("a")
    manager.refresh()
    with dispatcher(manager) as agent, mock.patch.object(dispatching, "CALLS_PER_BACKEND", 1):
        listing = functools.partial(agent.answer, "a", "list_volumes", {"pool": ""}, False)
        with in_mid_call(storage, "list_volumes", "before", listing):
            assert listing()["error"] == "later"
        assert listing() == {"result": []}


def test_a_connect_or_disconnect_that_comes_late_does_nothing(site):
    manager, storage, connector = site.start(a={"maps_volumes": True}), site.storage("a"), {"host": "n1"}
    volume = manager.attach_volume(manager.create_volume(1), "vm", connector=connector)
    with dispatcher(manager) as agent:

        def send(call):
            arguments = {"call": call, "volume": to_wire(storage.volumes()[0]), "connector": connector}
            return agent.answer("a", "on_connection", arguments, False)

        assert "password" in send("connect_volume")["result"]
        for call in ("disconnect_volume", "delete_volume"):
            assert "does not back" in send(call)["detail"] and storage.mappings(volume.backend_name) == [connector]
        manager.detach_volume(volume, "vm")
        assert "does not back" in send("connect_volume")["detail"] and storage.mappings(volume.backend_name) == []


def test_a_bus_that_hangs_as_it_closes_holds_nothing_up(site):
    bus, released = Bus(config.load(site.write({"transport_url": "fake:/"}, a=1))), threading.Event()
    ended = []
    with mock.patch.object(bus._transport, "cleanup", lambda: ended.append(released.wait(120))):
        bus.close()
    assert ended == []
    released.set()


def test_a_volume_moves_between_two_agents_and_its_target_is_opened_by_its_location(site):
    real, locations = SimulatedDriver.open_volume, []

    def open_volume(driver, volume, mode):
        locations.append(volume.location)
        return real(driver, volume, mode)

    with through_agents(site, a=1, b=1) as manager, mock.patch.object(SimulatedDriver, "open_volume", open_volume):
        volume = manager.create_volume(4 / 1024, pools="a")
        site.storage("a").write_data(volume.backend_name, b"data")
        moved = manager.move_volume(volume)
    assert (site.storage("b").read_data(moved.backend_name, 4), site.storage("a").volumes()) == (b"data", [])
    assert set(locations) == {volume.location, moved.location} and None not in locations
