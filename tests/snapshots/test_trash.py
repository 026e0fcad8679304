"""The trash."""

import pytest

from capacity import errors
from capacity.hooks import Point
from tests.support.drivers import UNTAGGED
from tests.support.faults import at, back_up, clock_stepped, interrupt, one_listing_misses
from tests.support.site import at_once

HOUR = {"delete_retention": 3600}


def trashed(manager):
    return [volume.name for volume in manager.list_volumes(status="trashed")]


def test_a_deleted_volume_keeps_its_space_and_leaves_its_tenant(any_disks):
    manager = any_disks.start(HOUR, a=100)
    volume = any_disks.volume(30, b"old", "web", tenant="blue")
    snapshot, quota = manager.create_snapshot(volume), manager.get_quota("blue")
    at_once(*[lambda: manager.delete_volume(volume, cascade=True)] * 2)
    assert (manager.list_volumes(), manager.list_snapshots(), trashed(manager)) == ([], [], ["web"])
    left = manager.get_quota("blue")
    assert (any_disks.books(), left.claimed_gb, left.claimed_volumes, left.claimed_snapshots) == ({"a": 60}, 0, 0, 0)
    without_trash = any_disks.site.manager(any_disks.site.write(file="other.conf", a=100))
    for call in (
        *(manager.get_volume, manager.delete_volume, without_trash.delete_volume, manager.create_snapshot),
        lambda _: manager.undelete_volume(volume, tenant="red"),
        lambda _: manager.purge_volume(volume, tenant="red"),
        lambda _: manager.create_volume(snapshot=snapshot),
    ):
        with pytest.raises(errors.NotFound):
            call(volume)
    assert manager.reconcile() == without_trash.reconcile() == []
    assert "trash" in manager.drain_pool("a")[0].reason
    manager.set_quota("blue", gb=50)
    with pytest.raises(errors.QuotaExceeded, match="needs 60 more"):
        manager.undelete_volume("web")
    manager.set_quota("blue", gb=-1)
    back = manager.undelete_volume("web", tenant="blue")
    assert (back.status, any_disks.read(back), manager.get_quota("blue")) == ("available", b"old", quota)
    assert ([each.id for each in manager.list_snapshots()], any_disks.books()) == ([snapshot.id], {"a": 60})
    with pytest.raises(errors.NotFound, match="in the trash"):
        manager.purge_volume(volume)


def test_it_is_purged_after_the_longer_of_its_own_retention_and_todays(disks):
    manager = disks.start(HOUR, a=100)
    manager.create_snapshot(volume := manager.create_volume(10))
    manager.delete_volume(volume, cascade=True)
    shorter, longer = (disks.start({"delete_retention": seconds}, a=100) for seconds in (1, 7200))
    with clock_stepped(3500):
        assert manager.reconcile() == shorter.reconcile() == []
    with clock_stepped(3700):
        assert longer.reconcile() == []
        assert [(each.volume_id, each.error) for each in manager.reconcile()] == [(volume.id, None)]
    assert (disks.books(), disks.names()) == ({"a": 0}, set())


def test_a_refusal_that_the_trash_is_to_blame_for_says_so(disks):
    manager = disks.start(HOUR, a=100)
    kept = manager.create_volume(30)
    manager.delete_volume(manager.create_volume(60, "old"))
    hint = "purge the trash, which holds 60 GB on a"
    for call in (
        lambda: manager.create_volume(50),
        lambda: manager.extend_volume(kept, 50),
        lambda: manager.create_snapshot(kept),
    ):
        with pytest.raises(errors.NoValidPool, match=hint):
            call()
    assert hint in manager.explain(50).suggestions and hint not in manager.explain(80).suggestions
    manager.purge_volume("old")
    assert manager.create_volume(70).pool == "a"


def test_a_tenants_trash_is_capped_at_its_quota_oldest_out_first(any_disks):
    manager = any_disks.start(HOUR, a=100)
    manager.set_quota("blue", gb=20)
    manager.delete_volume(manager.create_volume(15, "theirs", tenant="red"))
    for name in ("first", "second", "third"):
        manager.delete_volume(manager.create_volume(8, name, tenant="blue"))
    assert (trashed(manager), any_disks.books()) == (["theirs", "second", "third"], {"a": 31})


def test_a_purge_and_an_undelete_never_both_win(any_disks):
    manager, other = any_disks.start(HOUR, a=100), any_disks.site.manager()
    for _ in range(3):
        manager.delete_volume(volume := any_disks.volume(1))
        purged, back = at_once(lambda v=volume: manager.purge_volume(v), lambda v=volume: other.undelete_volume(v))
        assert isinstance(purged, errors.CapacityError) != isinstance(back, errors.CapacityError)
        assert (volume.backend_name in any_disks.names()) == isinstance(purged, errors.CapacityError)


def test_a_purge_that_has_seen_the_mark_spares_what_was_undeleted_and_deleted_again(disks):
    manager = disks.start(HOUR, a=100)
    manager.delete_volume(volume := manager.create_volume(1, "web"))
    with clock_stepped(3700), disks.site.storage("a").pause("is_in_use") as gate:

        def meanwhile():
            gate.wait_reached()
            manager.delete_volume(manager.undelete_volume(volume))
            gate.resume()

        at_once(disks.site.manager().reconcile, meanwhile)
    assert trashed(manager) == ["web"]


@pytest.mark.parametrize(("point", "status"), [(Point.DRIVER_CALLED, "available"), (Point.DRIVER_ANSWERED, "trashed")])
def test_an_interrupted_delete_goes_by_the_mark(disks, point, status):
    manager = disks.start(HOUR, a=100)
    volume = manager.create_volume(1)
    interrupt("adopt_volume", lambda: manager.delete_volume(volume), point)
    manager.reconcile()
    assert ([each.id for each in manager.list_volumes(status=status)], disks.books()) == ([volume.id], {"a": 1})


def test_an_open_or_protected_volume_does_not_go_to_the_trash(disks):
    manager = disks.start(HOUR, a=100)
    protected, opened = manager.update_volume(manager.create_volume(1), protected=True), manager.create_volume(1)
    disks.site.storage("a").set_in_use(opened.backend_name, True)
    for volume, error in ((protected, errors.Conflict), (opened, errors.VolumeInUse)):
        with pytest.raises(error):
            manager.delete_volume(volume)
    assert trashed(manager) == []


def test_a_purge_that_is_refused_leaves_it_in_the_trash_even_for_an_old_ledger(disks):
    manager = disks.start(HOUR, a=100)
    manager.delete_volume(volume := manager.create_volume(1, "web"))
    disks.site.storage("a").fail("delete_volume", error="in_use")
    with at(Point.DRIVER_CALLED, lambda: back_up(disks.site), "delete_volume"), pytest.raises(errors.VolumeInUse):
        manager.purge_volume(volume)
    assert (trashed(manager), disks.books()) == (["web"], {"a": 1})
    disks.write(manager.undelete_volume(volume), b"since")
    disks.restore(disks.site.folder / "backup.db").reconcile()
    assert disks.read(volume) == b"since"


def test_after_a_lost_ledger_the_trash_is_trash_again(disks):
    manager = disks.start(HOUR, a=100)
    manager.create_snapshot(volume := disks.volume(10, tenant="blue"))
    manager.delete_volume(volume, cascade=True)
    disks.site.lose_ledger()
    manager = disks.manager = disks.site.manager()
    assert [each.volume.status for each in manager.adopt_all("a")] == ["trashed"] * 2
    assert (manager.get_quota("blue").claimed_gb, disks.books()) == (0, {"a": 20})
    manager.undelete_volume(volume)
    assert (manager.get_quota("blue").claimed_gb, len(manager.list_snapshots()), disks.books()) == (20, 1, {"a": 20})


def test_without_tags_only_an_operator_purges(disks):
    manager = disks.start(HOUR, a=UNTAGGED)
    manager.delete_volume(volume := manager.create_volume(1))
    assert manager.audit() == []
    with clock_stepped(3700):
        (repair,) = manager.reconcile()
        assert ("for you to purge" in repair.action, repair.error) == (True, None)
        assert [finding.code for finding in manager.audit()] == ["unconfirmed_purge"]
    manager.purge_volume(volume)
    assert disks.books() == {"a": 0}


def test_a_delete_that_races_a_move_never_skips_the_trash(site):
    manager = site.start(HOUR, a=10, b=10)
    volume, rival = manager.create_volume(4 / 1024, pools="a"), site.manager()
    site.storage("a").write_data(volume.backend_name, b"data")
    with at(Point.DRIVER_CALLED, lambda: rival.move_volume(volume, "b"), "list_volumes"):
        with pytest.raises(errors.Conflict, match="stays"):
            manager.delete_volume(volume)
    assert site.storage("b").read_data(manager.get_volume(volume).backend_name, 4) == b"data"


def test_a_volume_that_one_listing_misses_goes_to_the_trash(site):
    manager = site.start(HOUR, a=10)
    volume = manager.create_volume(1, "web")
    with one_listing_misses(volume.backend_name):
        manager.delete_volume(volume)
    assert trashed(manager) == ["web"]


def test_two_deletes_do_not_purge_each_others_volumes(site):
    manager = site.start(HOUR, a=100)
    first, second = (manager.create_volume(10, name) for name in ("first", "second"))
    manager.set_quota("default", gb=5)
    rival = site.manager()
    # After the mark and the confirm, and so just before it looks at the size of the trash.
    with at(Point.COMMITTED, lambda: rival.delete_volume(second), skip=1):
        manager.delete_volume(first)
    assert trashed(manager) == ["second"]
