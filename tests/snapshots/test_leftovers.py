"""What an interrupted revert, clone or cascade leaves behind, and what a restored ledger makes of it."""

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.manager import admin
from capacity.testing import SimulatedDriver
from tests.support.drivers import UNTAGGED
from tests.support.faults import at, back_up, interrupt, one_listing_misses


class WithoutRevert(SimulatedDriver):
    def supports(self, method):
        return method != "revert_volume" and super().supports(method)


def restore(disks):
    admin.restore_ledger(disks.site.config(), disks.site.folder / "backup.db", replace=True)
    disks.manager.refresh()


def test_a_revert_whose_call_may_still_land_is_given_up_only_by_force(disks):
    manager = disks.start(a=100)
    snapshot = manager.create_snapshot(volume := disks.volume(1))
    interrupt("revert_volume", lambda: manager.revert_volume(volume, snapshot))
    with pytest.raises(errors.Conflict, match="may still overwrite"):
        manager.keep_copy(volume, "a", volume.backend_name)
    assert manager.keep_copy(volume, "a", volume.backend_name, force=True).status == "available"


def test_a_mark_that_landed_late_permits_no_revert(any_disks):
    manager, storage = any_disks.start(a=100), any_disks.site.storage("a")
    snapshot = manager.create_snapshot(volume := any_disks.volume(1))
    storage.fail("adopt_volume", error="timeout", when="late")
    with at(Point.DRIVER_CALLED, lambda: back_up(any_disks.site), "adopt_volume"), pytest.raises(errors.OutcomeUnknown):
        manager.revert_volume(volume, snapshot)
    storage.land()
    any_disks.write(volume, b"since")
    assert [finding.code for finding in manager.audit()] == ["marked_for_revert"]
    restore(any_disks)
    assert [(repair.action, repair.error) for repair in manager.reconcile()] == [("undo a revert", None)]
    assert (any_disks.read(volume), any_disks.books()) == (b"since", {"a": 2})


def test_a_revert_is_refused_where_it_would_strand_the_storages_own_snapshots(disks):
    manager = disks.start(a={"volume_driver": f"{__name__}.WithoutRevert", "state_file": "storage.sqlite"})
    snapshot = manager.create_snapshot(volume := disks.volume(1))
    with pytest.raises(errors.InvalidRequest, match="clone the snapshot instead"):
        manager.revert_volume(volume, snapshot)
    assert disks.names() == {volume.backend_name, snapshot.backend_name}


def test_a_revert_needs_the_callers_word_where_the_driver_cant_tell(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    snapshot = manager.create_snapshot(volume := disks.volume(1))
    disks.write(volume, b"new")
    disks.site.storage("a").set_in_use(volume.backend_name, None)
    with pytest.raises(errors.VolumeInUse, match="assume-idle"):
        manager.revert_volume(volume, snapshot)
    assert disks.read(manager.revert_volume(volume, snapshot, assume_idle=True)) == b"old"


def test_a_restored_revert_is_not_misled_by_a_leftover_temporary_snapshot(disks):
    manager = disks.start(a=100, b={"size_gb": 100, "snapshots": "none"})
    source = manager.attach_volume(disks.volume(1, pools="a"), "vm")
    disks.site.storage("a").fail("delete_volume", times=100)
    clone = manager.create_volume(source_volume=source, pools="b")
    snapshot = manager.create_snapshot(clone)
    with at(Point.CHUNK_READ, lambda: back_up(disks.site)):
        disks.write(manager.revert_volume(clone, snapshot), b"since")
    restore(disks)
    for _ in range(2):
        manager.reconcile()
    assert disks.read(manager.get_volume(clone)) == b"since"


def test_a_cascade_takes_no_snapshot_while_another_is_open(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    volume = disks.volume(1)
    snapshots = [manager.create_snapshot(volume) for _ in range(2)]
    disks.site.storage("a").set_in_use(snapshots[1].backend_name, True)
    with pytest.raises(errors.VolumeInUse, match=snapshots[1].backend_name):
        manager.delete_volume(volume, cascade=True)
    assert (manager.list_snapshots(), manager.get_volume(volume).status) == (snapshots, "available")


def test_a_refused_cascade_is_not_resumed_once_a_revert_has_renamed_the_volume(disks):
    manager, storage = disks.start(a={"size_gb": 100, "snapshots": "none"}), disks.site.storage("a")
    snapshot = manager.create_snapshot(volume := disks.volume(1))
    storage.set_in_use(snapshot.backend_name, True)
    with at(Point.COMMITTED, lambda: back_up(disks.site)), pytest.raises(errors.VolumeInUse):
        manager.delete_volume(volume, cascade=True)
    storage.set_in_use(snapshot.backend_name, False)
    volume = manager.revert_volume(volume, snapshot)
    restore(disks)
    assert "capacity audit" in manager.reconcile()[0].error
    manager.adopt_volume("a", volume.backend_name)
    assert (disks.read(manager.get_snapshot(snapshot)), disks.books()) == (b"old", {"a": 2})


def test_a_clone_that_a_restored_ledger_has_as_unfinished_goes_to_the_trash(disks):
    manager = disks.start({"delete_retention": 3600}, a=100)
    source = disks.volume(1)
    with at(Point.DRIVER_CALLED, lambda: back_up(disks.site), "clone_volume"):
        clone = manager.create_volume(source_volume=source)
    disks.write(clone, b"since")
    restore(disks)
    manager.delete_volume(clone)
    assert disks.read(manager.undelete_volume(clone)) == b"since"


def test_a_failed_undelete_leaves_the_volume_in_the_trash(disks):
    manager = disks.start({"delete_retention": 3600}, a=100)
    manager.delete_volume(volume := disks.volume(1))
    disks.site.storage("a").fail("adopt_volume", times=100)
    with pytest.raises(errors.BackendError):
        manager.undelete_volume(volume)
    assert (manager.get_quota("default").claimed_gb, disks.books()) == (0, {"a": 1})
    manager.purge_volume(volume)
    assert disks.names() == set()


def test_the_audit_of_a_missing_volume_names_the_snapshots_that_are_left(site):
    manager = site.start(a=site.files("a"))
    snapshot = manager.create_snapshot(volume := manager.create_volume(1 / 1024))
    (site.folder / "a" / volume.backend_name).unlink()
    (finding,) = manager.audit()
    assert snapshot.id in finding.message
    assert manager.create_volume(snapshot=snapshot).status == "available"


def test_the_audits_advice_brings_a_snapshot_back_as_one_with_its_time(disks):
    manager = disks.start(a={"size_gb": 100, "snapshots": "none"})
    backup = back_up(disks.site)
    snapshot = manager.create_snapshot(volume := disks.volume(1))
    manager = disks.restore(backup)
    with pytest.raises(errors.Conflict, match="adopt that first"):
        manager.adopt_volume("a", snapshot.backend_name)
    for finding in manager.audit():
        manager.adopt_volume("a", finding.backend_name)
    (adopted,) = manager.list_snapshots(volume)
    assert adopted.id == snapshot.id and adopted.created_at < manager.get_volume(volume).created_at
    assert abs((adopted.created_at - snapshot.created_at).total_seconds()) < 60


def test_a_revert_is_not_finished_onto_an_empty_copy_because_one_listing_missed_the_volume(site):
    manager, storage = site.start(a=UNTAGGED | {"size_gb": 10}), site.storage("a")
    volume = manager.create_volume(4 / 1024)
    storage.write_data(volume.backend_name, b"data")
    snapshot = manager.create_snapshot(volume)
    interrupt("create_volume", lambda: manager.revert_volume(volume, snapshot), Point.DRIVER_ANSWERED)
    with one_listing_misses(volume.backend_name, skip=1):
        manager.reconcile()
    assert storage.read_data(manager.get_volume(volume).backend_name, 4) == b"data"
