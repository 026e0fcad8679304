"""Moves under a simulated hypervisor: who is asked what, and which copy may go."""

import contextlib
import itertools
import threading

import mock
import pytest

from capacity import errors, hooks
from capacity.hooks import Point
from capacity.testing import SimulatedDriver
from capacity.units import GIB, MIB
from tests.cli.shell import Shell
from tests.live.conftest import SPARSE, THIN, Scene
from tests.support import hypervisor
from tests.support.drivers import TAGLESS, OnlyMaps, section
from tests.support.faults import at, back_up, interrupt
from tests.support.site import claimed, let_leases_run_out

ANSWERED = Point.HYPERVISOR_ANSWERED
STEPS = (Point.COMMITTED, Point.DRIVER_ANSWERED, ANSWERED)


def codes(manager):
    return [each.code for each in manager.audit()]


def follow(site, remedy):
    for command in remedy.commands:
        Shell(site).text(f"--config-file {site.path} {command.removeprefix('capacity ')}")


@contextlib.contextmanager
def at_step(number, act):
    """Yields a list that has an entry if the operation got that far."""
    me, steps, reached = threading.current_thread(), itertools.count(), []

    def observe(point, detail):
        if point in STEPS and threading.current_thread() is me and not reached and next(steps) == number:
            reached.append(detail)
            act()

    with hooks.observing(observe):
        yield reached


def test_an_attached_volume_moves_under_its_vm_with_progress_and_a_rate_limit(any_site):
    scene, seen = Scene(any_site, attach={"exclusive": True}), []

    def progress(*figures):
        seen.append(figures)
        scene.vm.write(b"second")
        assert claimed(scene.manager) == {"a": 10, "b": 10}
        assert (scene.manager.get_quota("default").claimed_gb, scene.manager.audit()) == (10, [])

    moved = scene.manager.move_volume("root", rate_limit_mb=2, progress=progress)
    assert (moved.id, moved.attachments, scene.vm.rate_bytes) == (scene.volume.id, ("vm",), 2 * MIB)
    assert seen == [(moved.id, 5 * GIB, 10 * GIB), (moved.id, 10 * GIB, 10 * GIB)]
    scene.assert_at_rest("b", b"second")


def test_a_retype_a_drain_and_a_plan_take_attached_volumes(site):
    scene = Scene(site, a=12, b=THIN)
    scene.manager.create_type("thin", {"provisioning:type": "thin"})
    scene.manager.create_type("any")
    assert scene.manager.retype_volume("root", "thin").volume_type == "thin"
    scene.manager.retype_volume("root", "any")
    assert [each.outcome for each in scene.manager.drain_pool("b")] == ["moved"]
    scene.manager.enable_pool("b")
    assert [each.outcome for each in scene.manager.apply_plan(scene.manager.plan_rebalance())] == ["moved"]
    scene.assert_at_rest("b", b"first")


def test_without_a_hypervisor_each_says_what_would_let_the_volume_move(site):
    manager = site.start(a=12, b=100)
    manager.attach_volume(manager.create_volume(10, "root", pools="a"), "vm")
    with pytest.raises(errors.VolumeInUse, match=r"attached to vm; detach it, set \[DEFAULT\] hypervisor.*move begin"):
        manager.move_volume("root")
    assert any("detach it, or set [DEFAULT] hypervisor" in note for note in manager.plan_rebalance().notes)
    (result,) = manager.drain_pool("a")
    assert result.outcome == "skipped" and "hypervisor" in result.reason


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda s: s.vm.stop(), errors.VmNotRunning, "VM vm: it is not running; start it, or detach"),
        (lambda s: s.manager.attach_volume("root", "other"), errors.VolumeInUse, r"several holders \(other, vm\)"),
        (lambda s: setattr(s.vm, "reachable", False), errors.HypervisorError, "VM vm: .*the hypervisor is away"),
        (lambda s: setattr(s.vm, "name", "another"), errors.Conflict, "does not have it open"),
        (lambda s: s.manager.create_snapshot("root"), errors.VolumeInUse, "has snapshots"),
    ],
    ids=["stopped", "two holders", "no hypervisor", "another disk", "snapshots"],
)
def test_a_volume_that_cant_be_mirrored_is_refused_before_anything_is_made(scene, spoil, error, words):
    spoil(scene)
    with pytest.raises(error, match=words):
        scene.manager.move_volume("root", "b")
    assert (scene.site.storage("b").calls["create_volume"], scene.manager.get_volume("root").status) == (0, "in-use")


def test_a_disk_that_only_has_the_volumes_name_is_never_switched_to(scene):
    scene.site.storage("a").set_in_use(scene.vm.name, False)
    with pytest.raises(errors.Conflict, match="does not have it open"):
        scene.manager.move_volume("root", "b")
    scene.assert_at_rest("a", b"first")


def test_a_holder_that_comes_as_the_move_is_decided_stops_it(scene):
    other = scene.site.manager()
    with at(Point.DECIDED, lambda: other.attach_volume("root", "other")), pytest.raises(errors.VolumeInUse):
        scene.manager.move_volume("root", "b")
    other.detach_volume("root", "other")

    def swap_holders():
        other.detach_volume("root", "vm")
        other.attach_volume("root", "other")

    with at(Point.DECIDED, swap_holders), pytest.raises(errors.Conflict, match="just been attached"):
        scene.manager.move_volume("root", "b")


@pytest.mark.parametrize("b", [100, TAGLESS], ids=["tagged", "untagged"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [(hypervisor.SimulatedVm.fail_mirror, errors.HypervisorError), (hypervisor.SimulatedVm.stop, errors.VmNotRunning)],
)
def test_a_mirror_or_a_vm_that_stops_leaves_the_volume_where_it_was(site, b, spoil, error):
    scene = Scene(site, b=b)
    with at(ANSWERED, lambda: spoil(scene.vm), "mirror"), pytest.raises(error, match="stays on a"):
        scene.manager.move_volume("root", "b")
    scene.assert_at_rest("a", b"first")


def test_an_error_from_progress_cancels_the_mirror(scene):
    with pytest.raises(ZeroDivisionError):
        scene.manager.move_volume("root", "b", progress=lambda *_: 1 / 0)
    assert scene.vm.target is None
    scene.assert_at_rest("a", b"first")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["crash", "pause", "hypervisor away", "vm stops", "crash and vm stops", "restore"])
@pytest.mark.parametrize("b", [THIN | {"maps_volumes": True}, TAGLESS], ids=["thin and mapped", "untagged"])
def test_whatever_happens_at_any_step_the_last_write_is_kept(site, b, fate):
    scene = Scene(site, attach={"connector": {"host": "n1"}}, b=b)
    manager, vm, other, asked = scene.manager, scene.vm, site.manager(), 0

    def act():
        vm.write(data)
        if fate == "restore":
            back_up(site, f"{step}.db")
        if fate == "pause":
            let_leases_run_out(other)
            other.reconcile()
        vm.reachable = fate != "hypervisor away"
        if "vm stops" in fate:
            vm.stop()
        if "crash" in fate:
            raise KeyboardInterrupt

    for step in range(60):
        data = b"at %d" % step
        with at_step(step, act) as reached, contextlib.suppress(KeyboardInterrupt, errors.CapacityError):
            manager.move_volume("root", "b")
        if not reached:
            break
        vm.reachable, last_on = True, vm.name
        if last_on:
            vm.write(data := b"after %d" % step)
        if fate == "restore":
            vm.stop()
            manager = scene.manager = site.put_back(site.folder / f"{step}.db")
        let_leases_run_out(manager)
        manager.reconcile()
        assert data in scene.copies().values()
        for _ in range(3):
            for finding in manager.audit()[:1]:
                asked += 1
                wrong = [name for name, held in scene.copies().items() if held != data]
                follow(site, next(r for r in finding.remedies if not any(f" on {n}," in r.purpose for n in wrong)))
        (pool,) = scene.copies()
        if fate == "restore" or manager.get_volume("root").backend_name != vm.defined:
            # Only the VM's own manager knows of a move that the ledger has lost.
            assert fate == "restore"
            vm.defined = manager.get_volume("root").backend_name
        scene.assert_at_rest(pool, data)
        vm.start()
        manager.move_volume("root", "a")
    assert step >= 20
    assert asked or fate in ("crash", "pause", "hypervisor away")
    assert not asked or b is TAGLESS or fate not in ("crash", "pause", "hypervisor away")


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(("choice", "pool", "data"), [(0, "b", b"newer"), (1, "a", b"first")])
def test_a_vm_that_dies_at_the_pivot_leaves_both_copies_for_the_operator(scene, restarted, choice, pool, data):
    def die():
        scene.vm.write(b"newer")
        scene.vm.stop()
        if restarted:
            scene.vm.start()

    with at(ANSWERED, die, "pivot"), pytest.raises(errors.BackendError, match=r"both copies .* are kept"):
        scene.manager.move_volume("root", "b")
    assert all(each.error for each in scene.manager.reconcile())
    assert (scene.copies(), claimed(scene.manager)) == ({"a": b"first", "b": b"newer"}, {"a": 10, "b": 10})
    (finding,), (move,) = scene.manager.audit(), scene.manager.list_moves()
    assert (finding.code, move.state) == ("undecided_move", "pivoting")
    if restarted:
        with pytest.raises(errors.VolumeInUse):
            scene.manager.commit_move(move)
    scene.vm.stop()
    follow(scene.site, finding.remedies[choice])
    scene.assert_at_rest(pool, data)


def test_the_tag_is_read_only_after_the_mirror_has_ended(scene):
    """An owner that was paused on its way to the pivot wakes while `reconcile` is asking the hypervisor."""
    interrupt("adopt_volume", lambda: scene.manager.move_volume("root", "b"))
    storage, vm = scene.site.storage("b"), scene.vm
    (target,) = storage.volumes()

    def wake(*_):
        storage.remove(target.backend_name)
        storage.put(target.backend_name, 10, tags={k: v for k, v in target.tags.items() if k != "unfinished"})
        storage.write_data(target.backend_name, b"newer")
        raise errors.VmNotRunning("it has stopped")

    with mock.patch.object(vm, "mirror", wake):
        assert all(each.error for each in scene.manager.reconcile())
    assert scene.copies() == {"a": b"first", "b": b"newer"}


def test_a_process_without_the_hypervisor_leaves_a_running_mirror_alone(scene):
    interrupt("mirror", lambda: scene.manager.move_volume("root", "b"), ANSWERED)
    (repair,) = scene.site.manager(scene.site.write(file="plain.conf", a=100, b=100)).reconcile()
    assert "hypervisor is not set" in repair.error and codes(scene.manager) == ["stalled_move"]
    assert [each.error for each in scene.manager.reconcile()] == [None]
    scene.assert_at_rest("a", b"first")


def test_a_source_that_someone_else_has_open_is_kept_for_the_operator(scene):
    storage, name = scene.site.storage("a"), scene.volume.backend_name
    with at(ANSWERED, lambda: storage.set_in_use(name, True), "pivot"):
        assert scene.manager.move_volume("root", "b").pool == "b"
    storage.set_in_use(name, False)
    assert all(each.error for each in scene.manager.reconcile()) and len(scene.copies()) == 2
    (finding,) = scene.manager.audit()
    assert finding.code == "diverged"
    follow(scene.site, finding.remedies[0])
    scene.assert_at_rest("b", b"first")


def test_an_idle_move_after_a_live_one_still_compares_its_source(scene):
    scene.manager.move_volume("root", "b")
    scene.vm.stop()
    scene.manager.detach_volume("root", "vm")
    interrupt("delete_volume", lambda: scene.manager.move_volume("root", "a"))
    scene.site.storage("b").write_data(scene.vm.defined, b"later")
    scene.manager.reconcile()
    assert codes(scene.manager) == ["diverged"]


def test_a_thin_target_is_claimed_for_all_that_the_mirror_may_write(site):
    scene = Scene(site, b=SPARSE, t=THIN)
    for pool, scene.vm.keeps_holes in (("b", False), ("t", True)):
        site.storage(pool).put("theirs", 100, written_gb=95)
        with pytest.raises(errors.NoValidPool, match="its data needs 10 GB, and 5 is physically free"):
            scene.manager.move_volume("root", pool)
    assert scene.manager.move_volume("root", "b").pool == "b"


def test_the_target_is_one_that_the_vms_host_can_reach(site):
    scene = Scene(site, attach={"host": "n1"}, b={"size_gb": 50, "backend_host": "n1"}, t={"backend_host": "n2"})
    with pytest.raises(errors.NoValidPool, match="is on host n2, not n1"):
        scene.manager.move_volume("root", "n2@t")
    site.storage("a").put("theirs", 85)
    scene.manager.refresh()
    assert [each.target for each in scene.manager.plan_rebalance().moves] == ["n1@b"]
    assert scene.manager.move_volume("root").pool == "n1@b"


def test_an_extend_tells_the_guest_and_a_repeat_makes_up_for_a_failure(scene):
    manager, vm = scene.manager, scene.vm
    manager.attach_volume("root", "no VM")
    assert manager.extend_volume("root", 11).size_bytes == vm.size_bytes == 11 * GIB
    vm.reachable = False
    with pytest.raises(errors.HypervisorError, match="now has 12 GB, but its guest was not told"):
        manager.extend_volume("root", 12)
    assert (manager.get_volume("root").size_gb, manager.get_volume("root").status) == (12, "in-use")
    vm.reachable = True
    assert manager.extend_volume("root", 12).size_bytes == vm.size_bytes
    interrupt("extend_volume", lambda: manager.extend_volume("root", 13))
    manager.reconcile()
    assert vm.size_bytes == 13 * GIB
    manager.disable_pool("a")
    assert manager.extend_volume("root", 13).size_gb == 13


def test_an_extend_that_was_taken_over_does_not_resize_the_guest(scene):
    other = scene.site.manager()

    def overtake():
        let_leases_run_out(other)
        other.extend_volume("root", 30)

    with at(Point.DRIVER_ANSWERED, overtake, "connection_info"), mock.patch.object(scene.vm, "grow") as grow:
        assert scene.manager.extend_volume("root", 20).size_gb == 30
    assert [call.args[1] for call in grow.call_args_list] == [20 * GIB, 30 * GIB]


def test_a_guest_that_missed_an_extend_is_told_before_its_disk_is_mirrored(scene):
    scene.vm.size_bytes = 5 * GIB
    scene.manager.move_volume("root", "b")
    assert scene.vm.size_bytes == 10 * GIB


def test_a_target_without_tags_that_was_never_ready_is_not_offered_as_whole(site):
    scene = Scene(site, b=TAGLESS)
    interrupt("start_mirror", lambda: scene.manager.move_volume("root", "b"), ANSWERED)
    scene.vm.stop()
    scene.manager.reconcile()
    (finding,), (move,) = scene.manager.audit(), scene.manager.list_moves()
    assert "never seen to be complete" in finding.message and "move abort" in finding.remedies[0].commands[0]
    with pytest.raises(errors.Conflict, match="use --force"):
        scene.manager.commit_move(move)
    assert scene.vm.defined == scene.volume.backend_name


def test_a_pivoted_target_that_one_listing_misses_is_kept(scene):
    interrupt("pivot", lambda: scene.manager.move_volume("root", "b"), ANSWERED)
    scene.vm.write(b"newer")
    scene.vm.stop()
    with mock.patch.object(SimulatedDriver, "list_volumes", return_value=[]):
        scene.manager.reconcile()
    scene.manager.reconcile()
    assert (scene.copies()["b"], codes(scene.manager)) == (b"newer", ["undecided_move"])


def test_an_abort_cancels_the_mirror_of_an_interrupted_move(scene):
    interrupt("mirror", lambda: scene.manager.move_volume("root", "b"), ANSWERED)
    scene.manager.abort_move(*scene.manager.list_moves())
    scene.assert_at_rest("a", b"first")


def test_an_interrupted_mirror_is_cancelled_though_the_targets_driver_has_doubts(scene):
    def lose_the_hypervisor(*_):
        scene.vm.reachable = False

    with pytest.raises(errors.HypervisorError):
        scene.manager.move_volume(scene.volume, "b", progress=lose_the_hypervisor)
    assert scene.vm.target
    scene.vm.reachable = True
    scene.site.storage("b").fail("is_in_use", error="in_use")
    scene.manager.reconcile()
    assert scene.vm.target is None
    scene.assert_at_rest("a", b"first")


def test_a_doubt_that_would_refuse_a_commit_refuses_the_begin(scene):
    scene.site.storage("a").fail("is_in_use", error="in_use")
    with pytest.raises(errors.VolumeInUse):
        scene.manager.begin_move(scene.volume, "b")
    scene.assert_at_rest("a", b"first")


@pytest.mark.parametrize("error", ["error", "timeout"])
def test_a_move_begins_though_its_source_cannot_be_asked(scene, error):
    scene.site.storage("a").fail("is_in_use", error=error)
    move = scene.manager.begin_move(scene.volume, "b")
    assert [each.id for each in scene.manager.list_moves()] == [move.id]


def test_a_detach_leaves_no_move_stuck_on_storage_that_is_only_ever_mapped(site):
    only_maps = section(OnlyMaps, state_file="storage.sqlite", maps_volumes=True)
    scene = Scene(site, attach={"connector": {}}, a=only_maps, b=only_maps)
    interrupt("pivot", lambda: scene.manager.move_volume("root", "b"), ANSWERED)
    scene.vm.stop()
    scene.manager.detach_volume("root", "vm")
    scene.manager.reconcile()
    assert codes(scene.manager) == ["undecided_move"]
    assert scene.manager.commit_move(*scene.manager.list_moves(), force=True).pool == "b"


def test_the_type_that_a_move_will_give_cant_be_deleted(site):
    scene = Scene(site, b=THIN)
    scene.manager.create_type("thin", {"provisioning:type": "thin"})

    def delete_type(*_):
        with pytest.raises(errors.Conflict):
            scene.manager.delete_type("thin")

    assert scene.manager.retype_volume("root", "thin", progress=delete_type).pool == "b"


def test_a_plan_does_without_the_volumes_of_stopped_vms(site):
    scene = Scene(site, a=25, b=25)
    idle = {scene.manager.create_volume(5, pools="a").id for _ in range(2)}
    assert [each.volume_id for each in scene.manager.plan_rebalance().moves] == [scene.volume.id]
    scene.vm.stop()
    plan = scene.manager.plan_rebalance()
    assert {each.volume_id for each in plan.moves} == idle and "its VM is not running" in "".join(plan.notes)
