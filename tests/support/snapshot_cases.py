"""What snapshots, clones and the trash must do on every real backend, with real data. Sizes are in MiB."""

import contextlib
import os
import random
import time

import mock
import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.units import MIB
from tests.support.faults import at, back_up, raising
from tests.support.site import claimed, eventually, let_leases_run_out


def gb(size_mb):
    return size_mb / 1024


def mb(size_gb):
    return size_gb * 1024


def noise(size_mb, seed):
    return random.Random(seed).randbytes(size_mb * MIB)


class Rig:
    """The backend under test as the pool a. Its volumes are files or devices, unless a subclass says otherwise."""

    #: Whether it clones at once, and whether it keeps a deleted parent for its clones.
    clones = keeps_parents = False

    def __init__(self, site, driver_class, **section):
        self.site, self.driver_class, self.section = site, driver_class, section
        self.growing_step = driver_class, "_grow"

    def start(self, default=None, other_mb=None, **options):
        other = {"b": self.site.files("b", total_capacity_gb=gb(other_mb))} if other_mb else {}
        self.manager = self.site.start(default, a=self.section | options, **other)
        return self.manager

    def volume(self, size_mb, data=b"", **keywords):
        volume = self.manager.create_volume(gb(size_mb), pools="a", **keywords)
        if data:
            self.write(volume, data)
        return volume

    def write(self, volume, data):
        with open(volume.location, "r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file)

    def read(self, volume):
        with open(volume.location, "rb") as file:
            return file.read()

    def holds(self, volume, data):
        """That data, and then zeros."""
        return self.read(volume) == data.ljust(volume.size_bytes, b"\0")

    def pool(self):
        return next(pool for pool in self.manager.refresh("a") if pool.name == "a")

    def clear(self):
        for volume in self.manager.list_volumes():
            self.manager.delete_volume(volume, cascade=True)
        for volume in self.manager.list_volumes(status="trashed"):
            self.manager.purge_volume(volume)
        assert self.manager.audit() == []


def a_thick_snapshot_is_refused_or_can_always_be_diverged_from(rig, cap_gb=None, fill_the_disk=lambda: None):
    manager = rig.start(**({"total_capacity_gb": cap_gb} if cap_gb else {}))
    if not cap_gb:
        # What is left for the test is really all that the disk has.
        rig.volume(mb(rig.pool().room_gb) - 100)
    large = rig.volume(60)
    with pytest.raises(errors.NoValidPool, match=r"a: needs 0\.0586 GB, has room for 0\.03[89]"):
        manager.create_snapshot(large)
    manager.delete_volume(large)
    volume = rig.volume(40, data := noise(30, 1))
    snapshot = manager.create_snapshot(volume)
    room_mb = mb(rig.pool().room_gb)
    assert 18 <= room_mb <= 20
    rig.write(volume, noise(20, 2))
    assert mb(rig.pool().room_gb) == pytest.approx(room_mb, abs=1)
    room_mb = int(mb(rig.pool().room_gb))
    rig.volume(room_mb, noise(room_mb, 3))
    fill_the_disk()
    if os.path.isfile(volume.location):
        blocks = random.Random(4).sample(range(40 * 256), 40 * 256)
        with open(volume.location, "r+b", buffering=0) as file:
            for count, block in enumerate(blocks):
                os.pwrite(file.fileno(), b"x" * 4096, block * 4096)
                if count % 512 == 0:
                    os.fsync(file)
    rig.write(volume, noise(40, 5))
    assert rig.holds(snapshot, data)


def a_clone_is_claimed_in_full(rig):
    manager = rig.start(total_capacity_gb=gb(100), max_over_subscription_ratio=2)
    source = rig.volume(50, b"data")
    rig.volume(140)
    with pytest.raises(errors.NoValidPool, match=r"needs 0\.0488 GB, has room for 0\.0098"):
        manager.create_volume(source_volume=source)
    assert (len(manager.list_volumes()), mb(claimed(manager)["a"])) == (2, 190)


def a_clone_stays_beside_its_source_if_it_fits(rig):
    manager = rig.start(other_mb=500, total_capacity_gb=gb(50))
    source = rig.volume(20, data := noise(2, 1))
    large, small = (manager.create_volume(gb(size), source_volume=source) for size in (40, 20))
    assert (small.pool, large.pool) == ("a" if rig.clones else "b", "b")
    rig.write(source, b"later")
    assert rig.holds(small, data) and Rig.read(rig, large) == data.ljust(40 * MIB, b"\0")


def a_clone_that_fails_to_grow_is_whole_or_gone(rig):
    manager = rig.start({"scheduler_max_attempts": 1})
    source, new_id = rig.volume(10, data := noise(1, 1)), "0" * 32
    with mock.patch.object(*rig.growing_step, side_effect=errors.BackendError("no")):
        with pytest.raises(errors.CreateFailed):
            manager.create_volume(gb(30), source_volume=source, volume_id=new_id)
    assert (mb(claimed(manager)["a"]), mb(rig.pool().provisioned_gb)) == (10, 10)
    clone = manager.create_volume(gb(30), source_volume=source, volume_id=new_id)
    assert (mb(claimed(manager)["a"]), mb(manager.get_quota("default").claimed_gb)) == (40, 40)
    assert clone.size_bytes == 30 * MIB and rig.holds(clone, data)


def a_deleted_parent_counts_for_as_long_as_it_is_kept(rig, through_snapshot=False):
    manager = rig.start(total_capacity_gb=gb(200))
    parent = rig.volume(40, data := noise(1, 1))
    source = {"snapshot": manager.create_snapshot(parent)} if through_snapshot else {"source_volume": parent}
    clone = manager.create_volume(**source)
    manager.delete_volume(parent, cascade=True)
    held_mb = 80 if rig.keeps_parents else 40
    assert mb(manager.get_pool("a").room_gb) <= 200 - held_mb
    eventually(lambda: mb(rig.pool().room_gb) == 200 - held_mb)
    assert (mb(rig.pool().provisioned_gb), mb(manager.get_quota("default").claimed_gb)) == (held_mb, 40)
    with pytest.raises(errors.NotFound):
        manager.adopt_volume("a", parent.backend_name)
    assert rig.holds(clone, data) and manager.audit() == []
    manager.delete_volume(clone)
    assert rig.pool().provisioned_gb == 0


def copies_never_fill_a_thin_pool(rig, copied, size_mb=50, reports_lag=False, **options):
    manager = rig.start(total_capacity_gb=gb(3 * size_mb + 1), max_over_subscription_ratio=10, **options)
    source = rig.volume(size_mb, data := noise(size_mb, 1))
    eventually(lambda: mb(rig.pool().allocated_gb) >= size_mb - 1)

    def clone():
        # Under a cap, a copy also counts beside the reports that may or may not hold it: for a while, if they lag.
        with contextlib.suppress(*[errors.NoValidPool] if reports_lag else []):
            return manager.create_volume(source_volume=source)

    clones = [eventually(clone) for _ in range(2)]
    if copied:
        with pytest.raises(errors.NoValidPool, match="physically free"):
            manager.create_volume(source_volume=source)
    else:
        clones.append(manager.create_volume(source_volume=source))
    assert mb(rig.pool().allocated_gb) <= (3 if copied else 1) * size_mb + 1
    assert len(manager.list_volumes()) == 1 + len(clones) and rig.holds(clones[-1], data)


def an_interrupted_revert_is_whole_and_costs_no_quota(rig, moments):
    manager = rig.start()
    volume = rig.volume(2, old := noise(2, 1))
    snapshot = manager.create_snapshot(volume)
    volume = manager.extend_volume(volume, gb(4))
    quota = manager.set_quota("default", gb=gb(6), volumes=1, snapshots=1)
    for point, call, finished in moments:
        rig.write(volume, new := noise(4, 2))
        with at(point, raising(KeyboardInterrupt), call), pytest.raises(KeyboardInterrupt):
            manager.revert_volume(volume, snapshot)
        assert (manager.get_volume(volume).status, manager.get_quota("default")) == ("reverting", quota)
        assert [repair.error for repair in manager.reconcile()] == [None]
        now = manager.get_volume(volume)
        assert (now.status, now.location, manager.get_quota("default")) == ("available", volume.location, quota)
        assert rig.holds(volume, old if finished else new)
    assert mb(claimed(manager)["a"]) == 6


BEFORE_THE_MARK = (Point.DRIVER_CALLED, "adopt_volume", False)
BEFORE_THE_CALL = (Point.DRIVER_CALLED, "revert_volume", True)
AFTER_THE_CALL = (Point.DRIVER_ANSWERED, "revert_volume", True)


def a_late_revert_does_nothing(rig, pausing=None):
    """`pausing(act)` is a context that runs `act` in mid-revert. By default that is just before the driver's call."""
    manager = rig.start()
    volume = rig.volume(2, b"old")
    snapshot, other = manager.create_snapshot(volume), rig.site.manager()
    rig.write(volume, b"new")

    def take_over():
        let_leases_run_out(other)
        assert [repair.error for repair in other.reconcile()] == [None]
        assert rig.holds(volume, b"old")
        rig.write(volume, b"guest")

    with pausing(take_over) if pausing else at(Point.DRIVER_CALLED, take_over, "revert_volume"):
        with pytest.raises((errors.Conflict, errors.BackendError)):
            manager.revert_volume(volume, snapshot)
    assert rig.holds(volume, b"guest")
    assert (manager.get_volume(volume).status, manager.audit()) == ("available", [])


def an_old_ledger_purges_nothing_that_was_undeleted(rig):
    manager = rig.start({"delete_retention": 0.01})
    kept, gone = rig.volume(2, b"old"), rig.volume(2)
    for volume in (kept, gone):
        manager.delete_volume(volume)
    backup = back_up(rig.site)
    rig.write(manager.undelete_volume(kept), b"since")
    rig.manager = manager = rig.site.put_back(backup)
    time.sleep(0.02)
    assert {repair.volume_id: bool(repair.error) for repair in manager.reconcile()} == {kept.id: True, gone.id: False}
    assert [(finding.code, finding.volume_id) for finding in manager.audit()] == [("unconfirmed_purge", kept.id)]
    assert rig.holds(manager.undelete_volume(kept), b"since")
    assert mb(claimed(manager)["a"]) == 2
