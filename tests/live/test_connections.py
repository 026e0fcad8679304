"""Attachments with a host, a connector and exclusivity, on storage that must be mapped."""

import contextlib

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.model import Attachment
from tests.live.conftest import Scene
from tests.live.test_live_moves import at_step, codes
from tests.support.faults import at, back_up, interrupt, raising
from tests.support.site import at_once, let_leases_run_out, sql

N1, N2 = {"initiator": "iqn.n1"}, {"initiator": "iqn.n2"}
MAPPED = {"maps_volumes": True}


def start(site):
    manager = site.start(a=MAPPED, b=MAPPED)
    volume, storage = manager.create_volume(1, "root", pools="a"), site.storage("a")
    return manager, storage, lambda: storage.mappings(volume.backend_name)


def test_of_many_exclusive_attaches_at_once_one_succeeds(any_site):
    managers = any_site.start(a=10), any_site.manager(), any_site.manager()
    for _ in range(3):
        volume = managers[0].create_volume(1)
        results = at_once(
            *(lambda n=n, v=volume: managers[n % 3].attach_volume(v, f"vm{n}", exclusive=True) for n in range(6))
        )
        assert sum(isinstance(each, errors.VolumeInUse) for each in results) == 5
        assert len(managers[0].get_volume(volume).attachments) == 1


def test_exclusive_binds_both_ways_and_a_repeat_can_add_but_not_change(any_site):
    manager = any_site.start(a=10)
    manager.create_volume(1, "other")
    for holder in ("one", "two"):
        manager.attach_volume("root" if holder == "two" else manager.create_volume(1, "root"), holder)
    with pytest.raises(errors.VolumeInUse, match="exclusively while it is attached to two"):
        manager.attach_volume("root", "one", exclusive=True)
    manager.detach_volume("root", "two")
    manager.attach_volume("root", "one", exclusive=True, host="n1", connector=N1)
    manager.attach_volume("root", "one")
    with pytest.raises(errors.VolumeInUse, match="is attached exclusively to one"):
        manager.attach_volume("root", "two")
    for change in ({"host": "n2"}, {"connector": N2}):
        with pytest.raises(errors.Conflict, match="detach it first"):
            manager.attach_volume("root", "one", **change)
    assert manager.list_attachments("root") == [Attachment("one", "n1", True, N1)]
    assert [[each.name for each in manager.list_volumes(holder=name)] for name in ("one", "one ")] == [["root"], []]


@pytest.mark.parametrize(
    "bad",
    [
        {"connector": "iqn"},
        {"connector": {"a": object()}},
        {"connector": {"a": "x" * 20000}},
        {"host": ""},
        {"exclusive": "no"},
    ],
)
def test_bad_arguments_attach_nothing(site, bad):
    manager, _, _ = start(site)
    with pytest.raises(errors.InvalidRequest):
        manager.attach_volume("root", "vm", **bad)
    assert manager.list_attachments("root") == []


def test_holders_on_one_host_share_a_mapping_until_the_last_has_gone(any_site):
    manager, _, mappings = start(any_site)
    holders = {"one": N1, "two": N1, "far": N2}
    results = at_once(*(lambda h=h, c=c: manager.attach_volume("root", h, connector=c) for h, c in holders.items()))
    assert not any(isinstance(each, Exception) for each in results) and mappings() == [N1, N2]
    for holder, left in (("one", [N1, N2]), ("two", [N2]), ("far", [])):
        manager.detach_volume("root", holder)
        assert mappings() == left
    assert sql(manager, "SELECT * FROM connections") == []


def test_a_secret_reaches_the_holder_and_nothing_that_is_kept(site, caplog):
    caplog.set_level(1)
    scene = Scene(site, attach={"connector": N1}, a=MAPPED, b=MAPPED)
    manager = scene.manager
    secrets = [manager.connection_info("root", holder="vm")["password"]]
    manager.move_volume("root", "b")
    secrets.append(manager.connection_info("root", holder="vm")["password"])
    move = manager.begin_move("root", "a")
    secrets.append(move.connection_info["password"])
    with pytest.raises(errors.NotFound, match="not attached to 'stranger'"):
        manager.connection_info("root", holder="stranger")
    shown = [move, manager.list_moves()[0].connection_info, manager.connection_info("root"), manager.list_volumes()]
    site.close()
    kept = b"".join(path.read_bytes() for path in (site.folder / "state").rglob("*") if path.is_file())
    assert caplog.text and len(set(secrets)) == 3
    assert [each for each in secrets if each in f"{shown}{caplog.text}" or each.encode() in kept] == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_failed_connect_leaves_no_holder_and_no_mapping(site, when):
    manager, storage, mappings = start(site)
    storage.fail("connect_volume", when=when)
    with pytest.raises(errors.BackendError):
        manager.attach_volume("root", "vm", connector=N1)
    assert (manager.get_volume("root").status, mappings(), manager.audit()) == ("available", [], [])


def test_a_connect_that_lands_late_is_removed_unless_a_holder_has_come(site):
    manager, storage, mappings = start(site)
    storage.fail("connect_volume", error="timeout", when="late")
    with pytest.raises(errors.OutcomeUnknown):
        manager.attach_volume("root", "vm", connector=N1)
    storage.land()
    assert (mappings(), manager.reconcile(), mappings(), manager.audit()) == ([N1], [], [], [])
    manager.attach_volume("root", "vm", connector=N1)
    assert (manager.reconcile(), mappings()) == ([], [N1])
    manager.detach_volume("root", "vm")
    manager.delete_volume("root")
    assert sql(manager, "SELECT * FROM connections") == []


def test_a_connect_that_was_paused_past_its_lease_and_a_detach_is_removed(site):
    manager, _, mappings = start(site)
    other = site.manager()

    def detach():
        let_leases_run_out(other)
        other.detach_volume("root", "vm")

    with at(Point.DRIVER_CALLED, detach, "connect_volume"):
        manager.attach_volume("root", "vm", connector=N1)
    assert (mappings(), manager.reconcile(), mappings()) == ([N1], [], [])


def test_no_holder_is_connected_while_a_disconnect_may_still_land(site):
    manager, storage, mappings = start(site)
    manager.attach_volume("root", "vm", connector=N1)
    storage.fail("disconnect_volume", error="timeout", when="late")
    with pytest.raises(errors.OutcomeUnknown, match="vm is detached, but its mapping is left"):
        manager.detach_volume("root", "vm")
    with pytest.raises(errors.OutcomeUnknown, match="has not answered"):
        manager.attach_volume("root", "next", connector=N1)
    storage.land()
    let_leases_run_out(manager)
    assert (manager.attach_volume("root", "next", connector=N1).attachments, mappings()) == (("next",), [N1])


@pytest.mark.parametrize("call", ["attach", "detach"])
def test_after_a_crash_at_any_step_every_mapping_has_a_holder_or_is_removed(any_site, call):
    manager, _, mappings = start(any_site)
    for step in range(10):
        if call == "detach":
            manager.attach_volume("root", "vm", connector=N1)
        with at_step(step, raising(KeyboardInterrupt)) as reached, contextlib.suppress(KeyboardInterrupt):
            manager.attach_volume("root", "vm", connector=N1) if call == "attach" else manager.detach_volume(
                "root", "vm"
            )
        assert not mappings() or manager.list_attachments("root") or codes(manager) == ["leftover_mapping"]
        assert not any(each.error for each in manager.reconcile())
        assert not mappings() or manager.list_attachments("root")
        manager.detach_volume("root", "vm")
        assert (mappings(), manager.audit()) == ([], [])
        if not reached:
            break
    assert step >= 4


@pytest.mark.parametrize("then", ["delete_volume", "move_volume"])
def test_a_leftover_mapping_stops_a_forget_and_goes_before_its_copy(site, then):
    manager, storage, _ = start(site)
    manager.attach_volume("root", "vm", connector=N1)
    interrupt("disconnect_volume", lambda: manager.detach_volume("root", "vm"))
    with pytest.raises(errors.Conflict, match="may still be mapped"):
        manager.forget_volume("root")
    getattr(manager, then)("root")
    assert (storage.volumes(), sql(manager, "SELECT * FROM connections")) == ([], [])


def test_a_live_move_maps_the_target_and_needs_a_connector_for_that(site):
    scene = Scene(site, b=MAPPED)
    with pytest.raises(errors.InvalidRequest, match="no holder with a connector"):
        scene.manager.move_volume("root", "b")
    scene.manager.attach_volume("root", "vm", connector=N1)
    moved = scene.manager.move_volume("root", "b")
    assert site.storage("b").mappings(moved.backend_name) == [N1]
    scene.manager.move_volume("root", "a")
    assert sql(scene.manager, "SELECT * FROM connections") == []
    scene.assert_at_rest("a", b"first")


def test_a_failed_attach_does_not_undo_a_repeat_that_has_succeeded(site):
    manager, storage, mappings = start(site)
    other = site.manager()

    def repeat():
        other.attach_volume("root", "vm", connector=N1)
        storage.fail("connect_volume")

    with at(Point.COMMITTED, repeat), pytest.raises(errors.BackendError):
        manager.attach_volume("root", "vm", connector=N1)
    assert (manager.get_volume("root").attachments, mappings()) == (("vm",), [N1])


def test_a_connector_that_the_driver_cant_read_leaves_nothing(site):
    manager, storage, _ = start(site)
    for call in ("connect_volume", "disconnect_volume"):
        storage.fail(call, error="invalid", times=None)
    with pytest.raises(errors.InvalidRequest):
        manager.attach_volume("root", "vm", connector={})
    assert (manager.audit(), sql(manager, "SELECT * FROM connections")) == ([], [])


def test_an_old_ledger_does_not_unmap_a_volume_that_is_open(site):
    manager, storage, mappings = start(site)
    name = manager.attach_volume("root", "vm", connector=N1).backend_name
    with at(Point.DRIVER_CALLED, lambda: back_up(site), "disconnect_volume"):
        manager.detach_volume("root", "vm")
    manager.attach_volume("root", "vm", connector=N1)
    storage.set_in_use(name, True)
    manager = site.put_back(site.folder / "backup.db")
    assert all(each.error for each in manager.reconcile()) and mappings() == [N1]
    manager.attach_volume("root", "vm", connector=N1)
    assert manager.audit() == []
