"""Snapshots, clones and the trash on a real cluster."""

import struct
from contextlib import contextmanager

import mock
import pytest

from capacity import errors
from capacity.drivers.rbd import RbdDriver, creation
from capacity.drivers.rbd.client import Client
from tests.support import snapshot_cases as cases
from tests.support.site import eventually
from tests.support.snapshot_cases import gb, mb

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]


class CephRig(cases.Rig):
    clones = keeps_parents = True

    def write(self, volume, data):
        diff = b"rbd diff v1\nw" + struct.pack("<QQ", 0, len(data)) + data + b"e"
        self.cluster.run("rbd", "import-diff", "--no-progress", "-", volume.location, stdin=diff)

    def read(self, volume):
        return self.cluster.run("rbd", "export", volume.location, "-")


@pytest.fixture
def rig(site, cluster, scratch):
    rig = CephRig(site, RbdDriver, volume_driver="rbd", **cluster.options(scratch))
    rig.cluster, rig.growing_step = cluster, (creation, "grow")
    yield rig
    rig.clear()
    assert cluster.json("rbd", "list", scratch) == cluster.json("rbd", "trash", "list", "--all", scratch) == []


@contextmanager
def before_the_rollback(act):
    """Between the driver's last look at the mark and its command."""
    real, acts = Client.rbd, [act]

    def rbd(client, *args):
        if "rollback" in args and acts:
            acts.pop()()
        return real(client, *args)

    with mock.patch.object(Client, "rbd", rbd):
        yield
    assert not acts


def test_a_snapshot_counts_once_though_ceph_leaves_it_out(rig):
    manager = rig.start(total_capacity_gb=gb(100))
    volume = rig.volume(40, b"old")
    snapshot = manager.create_snapshot(volume)
    with pytest.raises(errors.NoValidPool, match=r"needs 0\.0391 GB, has room for 0\.0195"):
        manager.create_snapshot(volume)
    rig.write(volume, cases.noise(40, 1))
    eventually(lambda: mb(rig.pool().allocated_gb) >= 40)
    assert (mb(rig.pool().room_gb), rig.holds(snapshot, b"old")) == (20, True)


def test_a_clone_is_claimed_in_full(rig):
    cases.a_clone_is_claimed_in_full(rig)


def test_a_clone_stays_beside_its_source_if_it_fits(rig):
    cases.a_clone_stays_beside_its_source_if_it_fits(rig)


def test_a_clone_that_fails_to_grow_is_whole_or_gone(rig):
    cases.a_clone_that_fails_to_grow_is_whole_or_gone(rig)


@pytest.mark.parametrize("through_snapshot", [False, True])
def test_a_deleted_parent_counts_for_as_long_as_it_is_kept(rig, through_snapshot):
    cases.a_deleted_parent_counts_for_as_long_as_it_is_kept(rig, through_snapshot)


def test_a_deleted_snapshot_counts_until_its_last_clone_goes(rig, cluster, scratch):
    manager = rig.start(total_capacity_gb=gb(200))
    snapshot = manager.create_snapshot(rig.volume(40, b"old"))
    clone = manager.create_volume(snapshot=snapshot)
    manager.delete_snapshot(snapshot)
    assert mb(manager.get_pool("a").room_gb) <= 80
    eventually(lambda: mb(rig.pool().room_gb) == 80)
    assert (mb(rig.pool().provisioned_gb), mb(manager.get_quota("default").claimed_gb)) == (120, 80)
    manager.delete_volume(clone)
    assert mb(rig.pool().provisioned_gb) == 40
    assert cluster.run("rados", "--pool", scratch, "listomapkeys", "capacity.kept") == b""


def test_copies_never_fill_a_thin_pool(rig):
    cases.copies_never_fill_a_thin_pool(rig, copied=True, size_mb=20, reports_lag=True, rbd_max_clone_depth=0)


def test_a_chain_of_clones_is_bounded(rig, cluster):
    manager = rig.start(rbd_max_clone_depth=2)
    chain = [rig.volume(4, b"data")]
    for _ in range(3):
        chain.append(manager.create_volume(source_volume=chain[-1]))
    assert ["parent" in cluster.json("rbd", "info", each.location) for each in chain] == [False, True, True, False]
    assert rig.holds(chain[-1], b"data")


def test_an_interrupted_revert_is_whole_and_costs_no_quota(rig):
    cases.an_interrupted_revert_is_whole_and_costs_no_quota(rig, [cases.BEFORE_THE_MARK, cases.BEFORE_THE_CALL])


def test_a_late_revert_does_nothing(rig):
    cases.a_late_revert_does_nothing(rig, before_the_rollback)


def test_an_old_ledger_purges_nothing_that_was_undeleted(rig):
    cases.an_old_ledger_purges_nothing_that_was_undeleted(rig)


def test_snapshots_come_back_after_a_lost_ledger(rig):
    manager = rig.start(other_mb=100)
    volume = rig.volume(4, b"old")
    snapshot = manager.create_snapshot(volume)
    rig.write(volume, b"new")
    rig.site.lose_ledger()
    rig.manager = manager = rig.site.manager()
    assert [each.volume.id for each in manager.adopt_all("a")] == [volume.id, snapshot.id]
    assert cases.Rig.read(rig, manager.create_volume(snapshot=snapshot.id, pools="b")).startswith(b"old")
    assert rig.holds(manager.revert_volume(volume, snapshot), b"old")


def test_a_full_pool_can_be_emptied_through_the_trash(rig, cluster, scratch):
    manager = rig.start({"delete_retention": 3600})
    volume = rig.volume(8, b"old")
    cluster.run("ceph", "osd", "pool", "set-quota", scratch, "max_objects", 2)
    eventually(lambda: b"full_quota" in cluster.run("ceph", "osd", "dump"))
    manager.delete_volume(volume)
    manager.purge_volume(volume)
    assert cluster.json("rbd", "list", scratch) == []
