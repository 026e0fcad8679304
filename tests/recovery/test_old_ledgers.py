"""A ledger that is an old backup, or is new, destroys no data and guesses nothing."""

import os
import shutil
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import mock
import pytest

from capacity import errors, hooks
from capacity.drivers.base import BaseDriver
from capacity.drivers.file import FileDriver
from capacity.flows.delete import DeleteResumer
from capacity.hooks import Point
from capacity.testing import SimulatedDriver
from tests.support.faults import at, back_up, interrupt, raising, skipping
from tests.support.site import claimed, in_mid_call, let_leases_run_out

SIZE_GB = 3 / 1024
OLD = b"old" * 1_000_000


@pytest.fixture
def web(site):
    """A manager on the folders a and b, and a volume with data on a."""
    manager = site.start(a=site.files("a"), b=site.files("b"))
    volume = manager.create_volume(SIZE_GB, "web", pools="a", tenant="blue", metadata={"k": "v"})
    write(volume, OLD)
    return manager, volume


def write(volume, data, offset=0):
    with open(volume.location, "r+b") as file:
        file.seek(offset)
        file.write(data)


def start_of(volume):
    return Path(volume.location).read_bytes()[:3]


def codes(manager):
    return [finding.code for finding in manager.audit()]


def files(site):
    return sorted(str(path) for path in site.folder.glob("[ab]/[!.]*"))


def moved_with_a_backup_in_mid_copy(site, manager, volume):
    """The source stays, since a reader has it open."""
    with ExitStack() as reading:

        def back_up_and_read():
            back_up(site)
            reading.enter_context(open(volume.location, "rb"))

        with at(Point.CHUNK_READ, back_up_and_read):
            return manager.move_volume(volume, "b")


def test_a_delete_of_a_volume_that_another_ledger_has_retagged_fails(site, web):
    _, volume = web
    backup = back_up(site)
    site.lose_ledger()
    site.manager().adopt_all("a")
    manager = site.put_back(backup)
    assert codes(manager) == ["wrong_tags"]
    with pytest.raises(errors.BackendError, match="someone else's"):
        manager.delete_volume(volume)
    assert (manager.reconcile()[0].error is not None, claimed(manager)["a"], start_of(volume)) == (
        True,
        SIZE_GB,
        b"old",
    )
    manager.adopt_volume("a", volume.backend_name)
    manager.delete_volume(volume)
    assert (files(site), codes(manager)) == ([], [])


def test_a_volume_is_not_forgotten_while_a_delete_of_it_may_still_land(any_site):
    manager, a = any_site.start(a=10), any_site.storage("a")
    volume = manager.create_volume(1)
    with (
        skipping(Point.RENEWING_LEASES),
        in_mid_call(a, "delete_volume", "before", lambda: manager.delete_volume(volume)),
    ):
        let_leases_run_out(manager)
        a.fail("delete_volume")
        # Not even after a later call has failed and is over.
        assert any_site.manager().reconcile()[0].error
        with pytest.raises(errors.Conflict, match="may still remove it"):
            manager.forget_volume(volume)
    assert (manager.list_volumes(), a.volumes()) == ([], [])


def test_a_late_delete_does_not_hit_a_volume_that_was_forgotten_by_force_and_adopted(any_site):
    manager, a = any_site.start(a=10), any_site.storage("a")
    volume = manager.create_volume(1)
    a.fail("delete_volume", error="timeout", when="late")
    with pytest.raises(errors.OutcomeUnknown):
        manager.delete_volume(volume)
    let_leases_run_out(manager)
    manager.forget_volume(volume, force=True)
    assert manager.adopt_volume("a", volume.backend_name).id == volume.id
    a.land()
    assert (len(a.volumes()), codes(manager)) == (1, [])


@pytest.mark.parametrize("called_off_by", ["its user", "forget"])
def test_a_delete_that_was_called_off_after_the_backup_is_not_resumed(site, called_off_by):
    manager, a = site.start(a=10), site.storage("a")
    volume = manager.create_volume(1)
    a.fail("delete_volume", error="in_use" if called_off_by == "its user" else "error")
    with at(Point.DRIVER_CALLED, lambda: back_up(site), "delete_volume"), pytest.raises(errors.CapacityError):
        manager.delete_volume(volume)
    if called_off_by == "forget":
        manager.forget_volume(volume)
    manager = site.put_back(site.folder / "backup.db")
    assert [(repair.action, repair.error) for repair in manager.reconcile()] == [
        ("keep a volume whose delete was called off", None)
    ]
    assert (manager.get_volume(volume).status, len(a.volumes()), codes(manager)) == ("available", 1, [])
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    manager.reconcile()
    assert a.volumes() == []


@pytest.mark.parametrize("copy", ["a/before-upgrade", "a/zz", "b/SAME"])
def test_a_stale_copy_never_gets_the_id(site, web, copy):
    _, volume = web
    subprocess.run(["cp", "-a", volume.location, site.folder / copy.replace("SAME", volume.backend_name)], check=True)
    site.lose_ledger()
    manager = site.manager()
    assert [result.error for pool in "ba" for result in manager.adopt_all(pool)] == [None, None]
    assert (manager.get_volume(volume.id).location, codes(manager)) == (volume.location, [])


def test_a_hard_link_is_not_adopted_from_under_its_volume(site, web):
    manager, volume = web
    os.link(volume.location, site.folder / "a" / "link")
    assert ("hard link" in manager.adopt_all("a")[0].error, codes(manager)) == (True, [])
    site.lose_ledger()
    manager = site.manager()
    manager.adopt_all("a")
    assert [(each.id, each.location) for each in manager.list_volumes()] == [(volume.id, volume.location)]


def test_volumes_get_their_ids_back_though_the_pools_marker_was_lost_too(site, web):
    _, volume = web
    site.lose_ledger()
    (site.folder / "a" / ".capacity-pool").unlink()
    assert site.manager().adopt_all("a")[0].volume.id == volume.id


def test_an_unfinished_target_never_gets_the_id(site, web):
    manager, volume = web
    with at(Point.CHUNK_READ, raising(KeyboardInterrupt), skip=1), pytest.raises(KeyboardInterrupt):
        manager.move_volume(volume, "b")
    site.lose_ledger()
    manager = site.manager()
    (partial,) = manager.adopt_all("b")
    assert "never finished" in partial.error
    assert manager.adopt_volume("b", partial.backend_name).id != volume.id
    assert manager.adopt_all("a")[0].volume.id == volume.id


def test_of_two_whole_copies_neither_gets_the_id_until_one_is_named(site, web):
    manager, volume = web
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    site.lose_ledger()
    manager = site.manager()
    for pool in "ab":
        (result,) = manager.adopt_all(pool)
        assert volume.backend_name in result.error and moved.backend_name in result.error
    assert manager.adopt_volume("b", moved.backend_name).id == volume.id


@pytest.mark.parametrize(
    ("data", "offset"), [(b"new", 0), (b"new", len(OLD)), (bytes(2 << 20), 1 << 20)], ids=["over", "after", "zeroed"]
)
def test_a_target_that_was_used_after_the_backup_is_kept(site, web, data, offset):
    manager, volume = web
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    write(moved, data, offset)
    manager = site.put_back(site.folder / "backup.db")
    for _ in range(2):
        assert "is kept" in manager.reconcile()[0].error
    assert (files(site), claimed(manager)) == ([volume.location, moved.location], {"a": SIZE_GB, "b": SIZE_GB})
    assert codes(manager) == ["diverged"]
    with pytest.raises(errors.Conflict, match="moving"):
        manager.attach_volume(volume, "vm")


def test_a_target_that_holds_only_what_its_source_does_is_removed(site, web):
    manager, volume = web
    moved_with_a_backup_in_mid_copy(site, manager, volume)
    manager = site.put_back(site.folder / "backup.db")
    assert manager.reconcile()[0].error is None
    assert (files(site), codes(manager)) == ([volume.location], [])


def test_an_unfinished_target_is_removed_though_its_source_has_changed_since(site, web):
    manager, volume = web
    with at(Point.CHUNK_READ, raising(KeyboardInterrupt), skip=2), pytest.raises(KeyboardInterrupt):
        manager.move_volume(volume, "b")
    write(volume, b"new")
    manager.reconcile()
    assert (files(site), codes(manager)) == ([volume.location], [])


@pytest.mark.parametrize("used", [False, True])
def test_where_a_driver_cannot_mark_a_target_its_content_decides(site, web, used):
    manager, volume = web
    with mock.patch.object(FileDriver, "adopt_volume", BaseDriver.adopt_volume):
        with at(Point.CHUNK_READ, raising(KeyboardInterrupt), skip=2), pytest.raises(KeyboardInterrupt):
            manager.move_volume(volume, "b")
        if used:
            with open(files(site)[1], "r+b") as file:
                file.write(b"new")
        manager.reconcile()
    assert len(files(site)) == 1 + used


def test_a_source_that_was_written_to_after_its_delete_was_refused_is_kept(site):
    manager, a = site.start(a=10, b=10), site.storage("a")
    volume = manager.create_volume(1, pools="a")
    a.fail("delete_volume", error="in_use")
    with at(Point.DRIVER_CALLED, lambda: back_up(site), "delete_volume"):
        manager.move_volume(volume, "b")
    a.write_data(volume.backend_name, b"late")
    manager = site.put_back(site.folder / "backup.db")
    manager.reconcile()
    assert (a.read_data(volume.backend_name, 4), codes(manager)) == (b"late", ["diverged"])


def test_a_write_while_reconcile_reads_a_source_keeps_it(site):
    manager, a = site.start(a=10, b=10), site.storage("a")
    volume = manager.create_volume(1, pools="a")
    a.write_data(volume.backend_name, b"data")
    a.fail("delete_volume")
    manager.move_volume(volume, "b")

    def write_behind_the_reader(point, _):
        if point is Point.CHUNK_READ:
            a.write_data(volume.backend_name, b"late")

    with hooks.observing(write_behind_the_reader):
        assert "was opened" in manager.reconcile()[0].error
    assert a.read_data(volume.backend_name, 4) == b"late"


def test_a_volume_that_was_moved_after_the_backup_is_one_finding_and_is_adopted_as_itself(site, web):
    manager, volume = web
    manager.attach_volume(volume, "vm")
    backup = back_up(site)
    manager.detach_volume(volume, "vm")
    moved = manager.move_volume(volume, "b")
    manager = site.put_back(backup)
    (finding,) = manager.audit()
    assert (finding.code, finding.message) == (
        "moved",
        f"volume web ({volume.id}) is now on b, as {moved.backend_name}",
    )
    with pytest.raises(errors.InvalidRequest, match="keeps its tenant"):
        manager.adopt_volume("b", moved.backend_name, tenant="red")
    (result,) = manager.adopt_all("b")
    assert manager.list_volumes() == [result.volume]
    assert (result.volume.id, result.volume.name, result.volume.metadata) == (volume.id, "web", {"k": "v"})
    assert (result.volume.attachments, result.volume.created_at) == (("vm",), volume.created_at)
    quota = manager.get_quota("blue")
    assert (claimed(manager), quota.claimed_gb, quota.claimed_volumes) == ({"a": 0, "b": SIZE_GB}, SIZE_GB, 1)
    assert codes(manager) == []


def test_a_copy_is_not_given_a_new_id_while_the_pool_on_record_cannot_be_checked(site, web):
    manager, volume = web
    backup = back_up(site)
    moved = manager.move_volume(volume, "b")
    shutil.rmtree(site.folder / "a")
    manager = site.put_back(backup)
    assert "a can't be checked" in manager.adopt_all("b")[0].error
    assert sorted(codes(manager)) == ["two_copies", "unreachable"]
    assert start_of(manager.keep_copy(volume, "b", moved.backend_name)) == b"old"
    assert codes(manager) == []


def test_keeping_a_copy_is_refused_where_it_would_harm(site, web):
    manager, volume = web
    other, backup = manager.create_volume(SIZE_GB, pools="b"), back_up(site, "early.db")
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    manager = site.put_back(backup)
    with pytest.raises(errors.InvalidRequest, match="not a copy"):
        manager.keep_copy(volume, "b", other.backend_name)
    with open(moved.location, "rb"), pytest.raises(errors.VolumeInUse):
        manager.keep_copy(volume, "a", volume.backend_name)
    manager.attach_volume(volume, "vm")
    with pytest.raises(errors.VolumeInUse, match="attached"):
        manager.keep_copy(volume, "b", moved.backend_name)
    assert (len(files(site)), codes(manager)) == (3, ["two_copies"])


def test_keeping_a_copy_leaves_another_ledgers_volume_of_the_same_id(site):
    manager, b = site.start(a=10, b=10), site.storage("b")
    volume = manager.create_volume(1, pools="a")
    b.put("theirs", 1, tags={"ledger_id": "other", "volume_id": volume.id})
    manager.keep_copy(volume, "a", volume.backend_name)
    assert [each.backend_name for each in b.volumes()] == ["theirs"]


def test_a_driver_that_cannot_retag_is_not_blamed_for_an_adopted_volumes_tags(site):
    with mock.patch.object(SimulatedDriver, "adopt_volume", BaseDriver.adopt_volume):
        site.storage("a").put("old", 1, tags={"ledger_id": "other"})
        manager = site.start(a=10)
        manager.adopt_volume("a", "old")
        assert codes(manager) == []


def test_a_delete_that_was_called_off_does_not_call_off_a_later_one(site):
    manager, a = site.start(a=10), site.storage("a")
    volume, backup = manager.create_volume(1), back_up(site)
    a.fail("delete_volume", error="in_use")
    with pytest.raises(errors.VolumeInUse):
        manager.delete_volume(volume)
    manager = site.put_back(backup)
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    assert ([repair.action for repair in manager.reconcile()], a.volumes()) == (["finish a delete"], [])


def test_a_resumed_delete_leaves_a_file_that_someone_has_put_under_the_name_since(site, web):
    manager, _ = web
    (path := site.folder / "b" / "disk.img").write_bytes(b"ours")
    volume = manager.adopt_volume("b", "disk.img")
    interrupt("delete_volume", lambda: manager.delete_volume(volume), Point.DRIVER_ANSWERED)
    path.write_bytes(b"theirs")
    assert "is kept" in manager.reconcile()[0].error
    assert (path.read_bytes(), codes(manager)) == (b"theirs", ["wrong_tags"])


def test_a_resumed_create_puts_no_empty_volume_in_place_of_one_that_was_moved_since(site):
    manager = site.start(a=site.files("a"), b=site.files("b"))
    with at(Point.DRIVER_CALLED, lambda: back_up(site), "create_volume"):
        volume = manager.create_volume(SIZE_GB, pools="a")
    moved = manager.move_volume(volume, "b")
    manager = site.put_back(site.folder / "backup.db")
    assert "but on b" in manager.reconcile()[0].error
    assert (files(site), codes(manager)) == ([moved.location], ["moved"])
    assert manager.adopt_volume("b", moved.backend_name).status == "available"


def test_a_delete_does_not_succeed_on_a_volume_that_was_moved_after_the_backup(site, web):
    manager, volume = web
    backup = back_up(site)
    manager.move_volume(volume, "b")
    manager = site.put_back(backup)
    with pytest.raises(errors.Conflict, match="but on b"):
        manager.delete_volume(volume)
    assert (manager.get_volume(volume).status, codes(manager)) == ("available", ["moved"])


def test_a_delete_does_not_succeed_on_a_volume_that_was_forgotten_meanwhile(site, web):
    manager, volume = web

    def forget():
        let_leases_run_out(manager)
        site.manager().forget_volume(volume)

    with (
        skipping(Point.RENEWING_LEASES),
        at(Point.COMMITTED, forget),
        pytest.raises(errors.Conflict, match="forgotten"),
    ):
        manager.delete_volume(volume)
    assert files(site) == [volume.location]


def test_a_delete_takes_a_moves_source_along(site, web):
    manager, volume = web
    manager.delete_volume(moved_with_a_backup_in_mid_copy(site, manager, volume))
    assert (files(site), manager.list_work()) == ([], [])


@pytest.fixture
def half_deleted(site, web):
    """Only the source of its move is left, and its delete has yet to be recorded as done."""
    manager, volume = web
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    interrupt("delete_volume", lambda: manager.delete_volume(moved), Point.DRIVER_ANSWERED)
    let_leases_run_out(manager)
    return manager, volume


def test_a_moves_source_raises_no_alarm_while_its_volumes_delete_is_being_finished(site, half_deleted):
    manager, volume = half_deleted
    with mock.patch.object(FileDriver, "delete_volume", side_effect=errors.BackendError("busy")):
        assert [(each.action, each.error) for each in manager.reconcile()] == [("finish a delete", "b: busy")]
    assert files(site) == [volume.location]
    for _ in range(2):
        let_leases_run_out(manager)
        assert [each.error for each in manager.reconcile() if each.error] == []
    assert (files(site), manager.list_work()) == ([], [])


def test_a_moves_source_raises_no_alarm_if_its_volumes_delete_ends_meanwhile(site, half_deleted):
    manager, volume = half_deleted
    taken, ended, find, release = threading.Event(), threading.Event(), FileDriver.find_volume, DeleteResumer.release

    def find_late(driver, pool, name):
        if name == volume.backend_name:
            taken.set()
            assert ended.wait(60)
        return find(driver, pool, name)

    def release_meanwhile(*arguments):
        assert taken.wait(60)
        release(*arguments)
        ended.set()

    with (
        mock.patch.object(FileDriver, "find_volume", find_late),
        mock.patch.object(DeleteResumer, "release", release_meanwhile),
    ):
        assert [(each.action, each.error) for each in manager.reconcile()] == [("finish a delete", None)]
    let_leases_run_out(manager)
    manager.reconcile()
    assert (files(site), manager.list_work()) == ([], [])


def test_a_moves_source_stays_until_a_mapping_that_the_backup_lacks_is_removed(site):
    manager = site.start(a={"size_gb": 10, "maps_volumes": True}, b={"size_gb": 10})
    volume = manager.create_volume(1, pools="a")
    backup = back_up(site)
    manager.attach_volume(volume, "vm", connector={"host": "n1"})
    manager = site.put_back(backup)
    manager.move_volume(volume, "b")
    assert [each.error for each in manager.reconcile()] == [f"a: {volume.backend_name} is mapped to a host"]
    site.storage("a").unmap(volume.backend_name)
    assert [each.error for each in manager.reconcile()] == [None]
    assert (site.storage("a").volumes(), codes(manager)) == ([], [])


def test_an_unfinished_copy_cannot_be_kept_in_place_of_a_whole_one(site, web):
    manager, volume = web
    interrupt("create_volume", lambda: manager.move_volume(volume, "b"), Point.DRIVER_ANSWERED)
    with pytest.raises(errors.InvalidRequest, match="never finished"):
        manager.keep_copy(volume, "b", Path(files(site)[1]).name)
    assert start_of(volume) == b"old"


def test_an_interrupted_choice_is_finished_by_reconcile(site, web):
    manager, volume = web
    backup = back_up(site, "early.db")
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    manager = site.put_back(backup)
    with at(Point.DRIVER_CALLED, raising(KeyboardInterrupt), "is_in_use", skip=1), pytest.raises(KeyboardInterrupt):
        manager.keep_copy(volume, "b", moved.backend_name)
    manager.reconcile()
    assert ([each.location for each in manager.list_volumes()], codes(manager)) == (files(site), [])
    assert files(site) == [moved.location]


def test_no_id_is_given_back_unasked_while_a_pool_that_may_have_a_newer_copy_is_down(site, web):
    manager, volume = web
    moved_with_a_backup_in_mid_copy(site, manager, volume)
    site.lose_ledger()
    (site.folder / "b").rename(site.folder / "away")
    assert "b can't be checked" in site.manager().adopt_all("a")[0].error


def test_another_tenants_volume_with_a_reused_id_is_not_taken_for_the_one_on_record(site, web):
    manager, volume = web
    backup = back_up(site)
    manager.delete_volume(volume)
    manager.create_volume(SIZE_GB, tenant="red", volume_id=volume.id, pools="b")
    manager = site.put_back(backup)
    assert codes(manager) == ["missing", "unknown"]
    (result,) = manager.adopt_all("b")
    assert (result.volume.tenant, result.volume.id != volume.id) == ("red", True)


def test_a_source_is_kept_once_its_target_was_found_cut_down(site, web):
    manager, volume = web
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    os.truncate(moved.location, 1 << 20)
    manager.reconcile()
    manager.extend_volume(moved, SIZE_GB)
    manager.reconcile()
    assert (Path(volume.location).read_bytes()[: len(OLD)], codes(manager)) == (OLD, ["diverged"])


def test_where_a_driver_cannot_list_a_copy_that_is_gone_is_not_kept_in_place_of_another(site, web):
    manager, volume = web
    moved = moved_with_a_backup_in_mid_copy(site, manager, volume)
    os.unlink(moved.location)
    with mock.patch.multiple(FileDriver, list_volumes=BaseDriver.list_volumes, adopt_volume=BaseDriver.adopt_volume):
        with pytest.raises(errors.BackendError, match="does not exist"):
            manager.keep_copy(volume, "b", moved.backend_name)
    assert files(site) == [volume.location]
