"""A commit or abort that could not make its checks removes nothing, then or when it is repeated."""

import pytest

from capacity import errors
from capacity.hooks import Point
from tests.live.test_handover import files, start
from tests.live.test_live_moves import codes
from tests.support import hypervisor
from tests.support.faults import at, interrupt, one_listing_misses

ANSWERED = Point.HYPERVISOR_ANSWERED


def test_a_repeat_of_a_forced_commit_keeps_the_source_that_the_vm_wrote_last(scene):
    manager, vm = scene.manager, scene.vm
    with at(ANSWERED, vm.stop, "pivot"), pytest.raises(errors.CapacityError):
        manager.move_volume("root", "b")
    (move,) = manager.list_moves()
    vm.reachable = False
    manager.commit_move(move, force=True)
    vm.reachable = True
    vm.start()
    vm.write(b"last")
    vm.stop()
    for force in (True, False):
        manager.commit_move(move, force=force)
        assert (scene.copies()["a"][:4], codes(manager)) == (b"last", ["diverged"])


def test_a_repeat_of_a_forced_commit_keeps_a_source_that_was_never_mirrored(site):
    manager, volume = start(site)
    move = manager.begin_move(volume, "b")
    (site.folder / "a").rename(site.folder / "away")
    manager.commit_move(move, force=True)
    (site.folder / "away").rename(site.folder / "a")
    manager.refresh()
    manager.commit_move(move)
    assert (files(site)["a"], codes(manager)) == (b"data", ["diverged"])


def test_a_check_that_fails_does_not_count_as_closed(scene):
    manager, target = scene.manager, scene.site.storage("b")
    move = manager.begin_move("root", "b")
    target.fail("delete_volume")
    manager.abort_move(move)
    target.set_in_use(target.volumes()[0].backend_name, None)
    target.fail("is_in_use")
    with pytest.raises(errors.BackendError):
        manager.abort_move(move)
    assert set(scene.copies()) == {"a", "b"}


def test_a_source_that_one_listing_misses_is_kept(scene):
    move = scene.manager.begin_move("root", "b")
    scene.site.storage("a").set_in_use(scene.volume.backend_name, None)
    with one_listing_misses(scene.volume.backend_name), pytest.raises(errors.VolumeInUse):
        scene.manager.commit_move(move)
    assert scene.copies()["a"] == b"first"


def test_a_vm_that_is_not_found_may_be_running_elsewhere(scene):
    manager = scene.manager
    interrupt("pivot", lambda: manager.move_volume("root", "b"), ANSWERED)
    scene.vm.write(b"last")
    for storage in map(scene.site.storage, "ab"):
        storage.set_in_use(storage.volumes()[0].backend_name, None)
    hypervisor.migrate_away(scene.site, "vm")
    manager.reconcile()
    with pytest.raises(errors.VolumeInUse, match="assume-idle"):
        manager.abort_move(manager.list_moves()[0])
    assert scene.copies()["b"][:4] == b"last"


def test_a_target_that_a_forced_commit_gave_to_the_vm_outlives_its_crash(scene):
    manager, vm = scene.manager, scene.vm
    interrupt("adopt_volume", lambda: manager.move_volume("root", "b"))
    vm.stop()
    interrupt("adopt_volume", lambda: manager.commit_move(manager.list_moves()[0], force=True))
    vm.start()
    vm.write(b"last")
    vm.stop()
    manager.reconcile()
    assert (scene.copies()["b"][:4], codes(manager)) == (b"last", ["undecided_move"])
