"""Snapshots and reverts, with a driver that has its own and with one that has none."""

import uuid
from contextlib import nullcontext

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.manager import admin
from capacity.trace.replay import replay
from capacity.trace.simulate import simulate
from tests.support.drivers import UNTAGGED, Minimal, section
from tests.support.faults import at, back_up, interrupt, raising
from tests.support.site import at_once, in_mid_call, let_leases_run_out


def test_a_snapshot_takes_space_and_its_own_quota_and_nothing_else(any_disks, kind):
    manager = any_disks.start(a={"size_gb": 100, "snapshots": kind, "max_volumes": 1, "total_iops": 100}, b=500)
    manager.create_type("fast", {"resources:iops": "100"})
    manager.set_quota("blue", gb=80, volumes=1, snapshots=1)
    volume = any_disks.volume(20, pools="a", tenant="blue", volume_type="fast")
    snapshot = manager.create_snapshot(volume, "before", description="why", metadata={"k": "v"})
    assert (snapshot.volume_id, snapshot.tenant, snapshot.size_gb, snapshot.pool) == (volume.id, "blue", 20, "a")
    assert manager.list_snapshots() == manager.list_snapshots(volume, tenant="blue") == [manager.get_snapshot("before")]
    pool, quota = manager.get_pool("a"), manager.get_quota("blue")
    assert (pool.claimed_gb, pool.volume_count, pool.resources["iops"]["claimed"]) == (40, 1, 100)
    assert (quota.claimed_gb, quota.claimed_volumes, quota.claimed_snapshots) == (40, 1, 1)
    assert [each.id for each in manager.list_volumes()] == [volume.id]
    with pytest.raises(errors.QuotaExceeded, match="has used 1 of its 1 snapshots"):
        manager.create_snapshot(volume)
    assert manager.explain(snapshot_of=volume).suggestions == ("raise the quota of blue to 2 snapshots",)
    assert manager.update_snapshot(snapshot, name="after", metadata={"k": None}).metadata == {}
    manager.delete_snapshot("after")
    assert (any_disks.books(), manager.get_quota("blue").claimed_snapshots) == ({"a": 20, "b": 0}, 0)


@pytest.mark.parametrize(
    "options", [{}, {"thin_provisioning": True}, {"thin_provisioning": True, "snapshots": "unreported"}]
)
def test_room_is_the_same_before_and_after_the_volume_diverges(disks, options):
    manager = disks.start(a={"size_gb": 100, **options})
    volume, storage = manager.create_volume(40), disks.site.storage("a")
    storage.write(volume.backend_name, 40)
    snapshot = manager.create_snapshot(volume)
    assert manager.refresh()[0].room_gb == 20
    storage.write(volume.backend_name, 40)
    assert (manager.refresh()[0].room_gb, manager.get_pool("a").allocated_gb) == (20, 80)
    manager.delete_snapshot(snapshot)
    assert manager.refresh()[0].room_gb == 60


def test_a_refusal_gives_the_numbers_and_is_explained_and_replayed(disks):
    manager = disks.start(a={"size_gb": 200, "total_capacity_gb": 100}, b=500)
    volume = manager.create_volume(60, pools="a")
    with pytest.raises(errors.NoValidPool, match=r"a snapshot takes 60 GB .* a: needs 60 GB, has room for 40 \(100"):
        manager.create_snapshot(volume)
    found = manager.explain(snapshot_of=volume)
    assert (found.pool, [verdict.pool for verdict in found.verdicts]) == (None, ["a"])
    assert found.suggestions == ("set total_capacity_gb = 120 on a",)
    small = manager.create_volume(10, pools="a")
    assert manager.explain(source_volume=small).pool == manager.create_volume(source_volume=small).pool == "a"
    manager.delete_snapshot(manager.create_snapshot(small))
    manager.create_snapshot(small)
    manager.close()
    folders = [disks.site.folder / "state" / "trace"]
    assert (replay(folders).same, replay(folders).different) == (6, 0)
    roomier = disks.site.write(file="roomier.conf", a={"size_gb": 200, "total_capacity_gb": 150}, b=500)
    again = simulate(folders, disks.site.manager(roomier).config)
    assert (again.recorded.refused, again.simulated.refused, again.skipped) == (1, 0, {})
    assert [(pool.recorded_claimed_gb, pool.simulated_claimed_gb) for pool in again.pools] == [(90, 150), (0, 0)]


def test_rivals_never_get_the_same_space(any_disks):
    manager = any_disks.start(a=100)
    volume, others = manager.create_volume(30), [any_disks.site.manager() for _ in range(4)]
    results = at_once(*(lambda other=other: other.create_snapshot(volume) for other in others))
    assert sum(isinstance(each, errors.NoValidPool) for each in results) == 2
    assert any_disks.books() == {"a": 90}


def test_tenants_see_only_their_own(disks):
    manager = disks.start(a=100)
    volume = manager.create_volume(1, tenant="blue")
    snapshot, backup = manager.create_snapshot(volume), manager.create_snapshot(volume, for_tenant="backups")
    assert (snapshot.tenant, backup.tenant, manager.list_snapshots(tenant="red")) == ("blue", "backups", [])
    for call in (
        lambda: manager.create_snapshot(volume, tenant="red"),
        lambda: manager.get_snapshot(snapshot, tenant="red"),
        lambda: manager.delete_snapshot(snapshot, tenant="red"),
        lambda: manager.create_volume(snapshot=snapshot, tenant="red"),
        lambda: manager.create_volume(source_volume=volume, tenant="red"),
        lambda: manager.revert_volume(volume, backup, tenant="blue"),
        lambda: manager.get_volume(snapshot.id),
        lambda: manager.get_snapshot(volume.id),
    ):
        with pytest.raises(errors.NotFound):
            call()
    with pytest.raises(errors.InvalidRequest, match="for_tenant"):
        manager.create_snapshot(volume, tenant="blue", for_tenant="red")
    with pytest.raises(errors.Conflict, match="another tenant has a snapshot"):
        manager.delete_volume(volume, cascade=True, tenant="blue")
    assert manager.create_volume(snapshot=snapshot, for_tenant="red").tenant == "red"


def test_a_repeat_gives_the_same_snapshot_and_an_interrupted_one_is_never_retaken(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    volume, its_id = disks.volume(1), uuid.uuid4()
    interrupt("adopt_volume", lambda: manager.create_snapshot(volume, snapshot_id=its_id))
    (unfinished,) = disks.names() - {volume.backend_name}
    manager.reconcile()
    assert (manager.get_snapshot(its_id).status, disks.books()) == ("error", {"a": 1})
    snapshot = manager.create_snapshot(volume, snapshot_id=its_id)
    disks.write(volume, b"new")
    assert manager.create_snapshot(volume.id, snapshot_id=its_id) == snapshot
    assert (disks.read(snapshot), snapshot.backend_name != unfinished) == (b"old", True)
    with pytest.raises(errors.Conflict, match="different request"):
        manager.create_volume(1, volume_id=its_id)


def test_an_interrupted_snapshot_does_not_keep_its_volume_from_being_deleted(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    volume = disks.volume(1)
    interrupt("adopt_volume", lambda: manager.create_snapshot(volume))
    assert [each.status for each in manager.list_snapshots()] == ["creating"]
    manager.delete_volume(volume)
    assert (manager.list_volumes(), manager.list_snapshots(), disks.names()) == ([], [], set())


def test_a_volume_with_snapshots_is_not_moved_and_goes_only_with_cascade(any_disks, kind):
    manager = any_disks.start(a={"size_gb": 100, "snapshots": kind}, b=100)
    volume = any_disks.volume(30, pools="a")
    snapshot = manager.create_snapshot(volume, "nightly")
    for refused in (manager.delete_volume, manager.move_volume):
        with pytest.raises(errors.VolumeInUse, match="nightly"):
            refused(volume)
    assert any("has snapshots" in note for note in manager.plan_rebalance().notes)
    (result,) = manager.drain_pool("a")
    assert result.outcome == "skipped" and snapshot.id in result.reason
    any_disks.site.storage("a").set_in_use(volume.backend_name, True)
    with pytest.raises(errors.VolumeInUse, match="open"):
        manager.delete_volume(volume, cascade=True)
    assert manager.list_snapshots() == [snapshot]
    any_disks.site.storage("a").set_in_use(volume.backend_name, False)
    manager.delete_volume(volume, cascade=True)
    assert (any_disks.books(), any_disks.names(), manager.list_snapshots()) == ({"a": 0, "b": 0}, set(), [])


def test_an_old_ledger_does_not_resume_a_cascade_that_was_called_off(disks):
    manager = disks.start(a=100)
    volume = disks.volume(1)
    first, second = manager.create_snapshot(volume), manager.create_snapshot(volume)
    disks.site.storage("a").set_in_use(first.backend_name, True)
    with at(Point.COMMITTED, lambda: back_up(disks.site)), pytest.raises(errors.VolumeInUse):
        manager.delete_volume(volume, cascade=True)
    disks.site.storage("a").set_in_use(first.backend_name, False)
    manager = disks.restore(disks.site.folder / "backup.db")
    assert manager.get_volume(volume).status == "deleting"
    manager.reconcile()
    assert (disks.books(), disks.read(second)) == ({"a": 3}, b"old")


def test_a_revert_goes_to_any_snapshot_and_keeps_them_all(any_disks, kind):
    manager = any_disks.start(a={"size_gb": 100, "snapshots": kind, "total_iops": 50})
    manager.create_type("fast", {"resources:iops": "50"})
    volume, other = any_disks.volume(10, b"first", volume_type="fast"), any_disks.volume(1)
    manager.create_snapshot(other, "one")
    manager.create_snapshot(volume, "one")
    any_disks.write(volume, b"second")
    manager.create_snapshot(manager.extend_volume(volume, 20), "two")
    for name, data in (("one", b"first"), ("two", b"second"), ("one", b"first")):
        now = manager.revert_volume(volume, name)
        assert (now.id, now.size_gb, any_disks.read(now)) == (volume.id, 20, data)
        # Only the driver can put new data under the old name.
        assert (now.location == volume.location) == (kind == "native")
    assert (any_disks.books(), manager.get_quota("default").claimed_gb) == ({"a": 52}, 52)
    assert manager.get_pool("a").resources["iops"]["claimed"] == 50
    with pytest.raises(errors.InvalidRequest, match="is not of volume"):
        manager.revert_volume(other, manager.get_snapshot("two"))


def test_a_revert_is_refused_while_attached_open_or_protected(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    volume = disks.volume(1)
    snapshot, storage = manager.create_snapshot(volume), disks.site.storage("a")
    disks.write(volume, b"new")
    for begin, end, error in (
        (lambda: manager.attach_volume(volume, "vm"), lambda: manager.detach_volume(volume, "vm"), errors.VolumeInUse),
        (
            lambda: storage.set_in_use(volume.backend_name, True),
            lambda: storage.set_in_use(volume.backend_name, False),
            errors.VolumeInUse,
        ),
        (lambda: manager.update_volume(volume, protected=True), lambda: None, errors.Conflict),
    ):
        begin()
        with pytest.raises(error):
            manager.revert_volume(volume, snapshot)
        end()
    for refused in (lambda: manager.delete_volume(volume, cascade=True), lambda: manager.forget_volume(volume)):
        with pytest.raises(errors.Conflict, match="protected"):
            refused()
    assert (disks.read(volume), disks.books()) == (b"new", {"a": 2})
    manager.delete_volume(manager.update_volume(volume, protected=False), cascade=True)


def test_a_revert_by_copy_needs_scratch_space_and_says_so(disks):
    manager = disks.start(a={"size_gb": 100, "snapshots": "none"})
    volume = disks.volume(40)
    snapshot = manager.create_snapshot(volume)
    with pytest.raises(errors.NoValidPool, match=r"scratch copy for a revert takes 40 GB .* has room for 20"):
        manager.revert_volume(volume, snapshot)
    assert (manager.get_volume(volume).status, disks.books()) == ("available", {"a": 80})


@pytest.mark.parametrize("refused", [False, True])
def test_an_old_ledger_never_repeats_a_revert(disks, refused):
    manager = disks.start(a=100)
    volume = disks.volume(1)
    snapshot = manager.create_snapshot(volume)
    if refused:
        disks.site.storage("a").fail("revert_volume", error="in_use")
    with at(Point.DRIVER_CALLED, lambda: back_up(disks.site), "revert_volume"):
        with pytest.raises(errors.VolumeInUse) if refused else nullcontext():
            manager.revert_volume(volume, snapshot)
    disks.write(volume, b"since")
    disks.restore(disks.site.folder / "backup.db").reconcile()
    assert (disks.read(volume), disks.books()) == (b"since", {"a": 2})


@pytest.mark.parametrize("options", [{"snapshots": "none"}, UNTAGGED], ids=["tags", "no tags"])
def test_an_old_ledger_keeps_the_copy_that_a_revert_has_switched_to(disks, options):
    manager = disks.start(a=options)
    volume = disks.volume(1)
    snapshot = manager.create_snapshot(volume)
    with at(Point.CHUNK_READ, lambda: back_up(disks.site)):
        disks.write(manager.revert_volume(volume, snapshot), b"since")
    manager = disks.restore(disks.site.folder / "backup.db")
    manager.reconcile()
    assert (disks.read(manager.get_volume(volume)), disks.books()) == (b"since", {"a": 2})


def test_a_revert_that_times_out_lands_once_or_never(disks):
    manager = disks.start(a=100)
    volume, storage = disks.volume(1), disks.site.storage("a")
    snapshot = manager.create_snapshot(volume)
    storage.fail("revert_volume", error="timeout", when="late")
    with pytest.raises(errors.OutcomeUnknown):
        manager.revert_volume(volume, snapshot)
    disks.write(manager.attach_volume(volume, "vm"), b"guest")
    assert (storage.land(), disks.read(volume)) == (1, b"guest")


def test_a_mark_that_lands_after_the_revert_was_called_off_permits_nothing(disks):
    manager = disks.start(a=100)
    volume, other = disks.volume(1), disks.site.manager()
    snapshot = manager.create_snapshot(volume)
    with in_mid_call(
        disks.site.storage("a"), "adopt_volume", "before", lambda: manager.revert_volume(volume, snapshot)
    ) as late:
        let_leases_run_out(other)
        other.reconcile()
        disks.write(volume, b"guest")
    assert isinstance(late.exception(), errors.Conflict)
    assert (disks.read(volume), [each.tags.get("reverting") for each in disks.site.storage("a").volumes()]) == (
        b"guest",
        [None] * 2,
    )


def test_a_lost_ledger_gets_snapshots_back_but_not_unfinished_ones(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    volume = disks.volume(10, tenant="blue")
    snapshot = manager.create_snapshot(volume)
    interrupt("adopt_volume", lambda: manager.create_snapshot(volume))
    disks.write(volume, b"new")
    disks.site.lose_ledger()
    manager = disks.manager = disks.site.manager()
    results = manager.adopt_all("a")
    assert {each.volume.id for each in results if each.volume} == {volume.id, snapshot.id}
    assert ["never finished" in each.error for each in results if each.error] == [True]
    quota = manager.get_quota("blue")
    assert (quota.claimed_gb, quota.claimed_volumes, quota.claimed_snapshots) == (20, 1, 1)
    assert (manager.get_pool("a").volume_count, manager.get_pool("a").room_gb) == (1, 70)
    assert disks.read(manager.revert_volume(volume, snapshot.id)) == b"old"


def test_a_volume_is_forgotten_with_its_snapshots(disks):
    manager = disks.start(a=100)
    volume = disks.volume(10)
    snapshot = manager.create_snapshot(volume)
    manager.forget_volume(volume)
    assert (disks.books(), manager.get_pool("a").room_gb, manager.list_snapshots()) == ({"a": 0}, 80, [])
    manager.delete_volume(manager.adopt_volume("a", volume.backend_name))
    assert manager.adopt_volume("a", snapshot.backend_name).noun == "volume"


def test_an_unconfirmed_copy_without_tags_is_kept_after_a_restore(disks):
    manager = disks.start(a=UNTAGGED)
    volume = disks.volume(1)
    with at(Point.CHUNK_READ, lambda: back_up(disks.site)):
        disks.write(clone := manager.create_volume(source_volume=volume), b"since")
    admin.restore_ledger(disks.site.config(), disks.site.folder / "backup.db", replace=True)
    assert "may have been finished" in manager.reconcile()[0].error
    assert [finding.code for finding in manager.audit()] == ["unconfirmed_create"]
    assert disks.read(manager.keep_copy(clone, "a", clone.backend_name)) == b"since"
    with at(Point.CHUNK_READ, raising(KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        manager.create_snapshot(volume)
    manager.reconcile()
    assert ([each.status for each in manager.list_snapshots()], disks.books()) == (["error"], {"a": 2})


def test_a_driver_that_can_neither_snapshot_nor_copy_says_so(site):
    manager = site.start(a=section(Minimal, total_capacity_gb=10))
    volume = manager.create_volume(1)
    for call in (lambda: manager.create_snapshot(volume), lambda: manager.create_volume(source_volume=volume)):
        with pytest.raises(errors.InvalidRequest, match="has no open_volume"):
            call()
