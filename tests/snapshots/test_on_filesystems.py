"""Snapshots, clones and the trash on real filesystems: by reflink on xfs and btrfs, and by copy on ext4."""

import fcntl
import mmap
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import mock
import pytest

from capacity import errors
from capacity.drivers.file import FileDriver, locks
from capacity.hooks import Point
from capacity.units import MIB
from tests.support import snapshot_cases as cases
from tests.support.faults import at
from tests.support.filesystems import mounted
from tests.support.site import eventually
from tests.support.snapshot_cases import Rig, gb, mb, noise

pytestmark = pytest.mark.storage

with_reflinks = pytest.mark.parametrize("kind", ["xfs", "btrfs"])


@pytest.fixture(params=["xfs", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ext4", "btrfs"))])
def kind(request):
    return request.param


@pytest.fixture
def disk(kind, tmp_path):
    with mounted(kind, 600 if kind == "btrfs" else 330, tmp_path / "disk") as filesystem:
        (filesystem / "pool").mkdir()
        yield filesystem


@pytest.fixture
def thick(site, disk, kind):
    rig = Rig(site, FileDriver, volume_driver="file", path=disk / "pool")
    rig.clones = kind != "ext4"
    yield rig
    rig.clear()
    assert os.listdir(disk / "pool") == [".capacity-pool"]


@pytest.fixture
def thin(thick):
    thick.section["thin_provisioning"] = True
    return thick


def take_all_room(manager, pool):
    """The free space of a small btrfs moves with its own records, so the first try may be refused."""

    def take():
        with suppress(errors.NoValidPool, errors.CreateFailed):
            manager.refresh()
            return manager.create_volume(manager.get_pool(pool).room_gb, pools=pool)

    eventually(take)


def used_mb(disk):
    os.sync()
    found = os.statvfs(disk)
    return (found.f_blocks - found.f_bfree) * found.f_frsize / MIB


def test_a_thick_snapshot_is_refused_or_can_always_be_diverged_from(thick, disk, kind):
    def fill_the_disk():
        (disk / "rest").mkdir()
        rest = {"volume_driver": "file", "path": disk / "rest"}
        both = thick.site.write(file="both.conf", a=thick.section | {"total_capacity_gb": gb(100)}, rest=rest)
        manager = thick.manager = thick.site.manager(both)
        take_all_room(manager, "rest")

    # The free space of a small btrfs moves with its own records, so there a cap gives the numbers.
    capped = (gb(100), fill_the_disk) if kind == "btrfs" else ()
    cases.a_thick_snapshot_is_refused_or_can_always_be_diverged_from(thick, *capped)


def test_a_clone_is_claimed_in_full(thin):
    cases.a_clone_is_claimed_in_full(thin)


def test_a_clone_stays_beside_its_source_if_it_fits(thick):
    cases.a_clone_stays_beside_its_source_if_it_fits(thick)


def test_a_clone_that_fails_to_grow_is_whole_or_gone(thick):
    cases.a_clone_that_fails_to_grow_is_whole_or_gone(thick)


def test_a_deleted_parent_no_longer_counts(thin):
    cases.a_deleted_parent_counts_for_as_long_as_it_is_kept(thin, through_snapshot=True)


def test_copies_never_fill_a_thin_pool(thin):
    cases.copies_never_fill_a_thin_pool(thin, copied=not thin.clones)


def test_an_interrupted_revert_is_whole_and_costs_no_quota(thick):
    moments = [cases.BEFORE_THE_MARK, cases.BEFORE_THE_CALL, cases.AFTER_THE_CALL]
    cases.an_interrupted_revert_is_whole_and_costs_no_quota(thick, moments)


def test_a_late_revert_does_nothing(thick):
    cases.a_late_revert_does_nothing(thick)


def test_an_old_ledger_purges_nothing_that_was_undeleted(thick):
    cases.an_old_ledger_purges_nothing_that_was_undeleted(thick)


def test_a_revert_that_dies_just_before_its_rename_is_finished(thick):
    manager = thick.start()
    volume = thick.volume(2, b"old")
    snapshot = manager.create_snapshot(volume)
    thick.write(volume, b"new")
    os.chmod(volume.location, 0o640)
    with mock.patch("os.rename", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        manager.revert_volume(volume, snapshot)
    assert thick.holds(volume, b"new")
    assert [repair.error for repair in manager.reconcile()] == [None]
    assert thick.holds(volume, b"old") and os.stat(volume.location).st_mode & 0o777 == 0o640
    assert os.stat(volume.location).st_blocks * 512 >= volume.size_bytes


@pytest.mark.parametrize("stays", [False, True], ids=["a look", "a user"])
def test_a_revert_gives_way_to_a_user_who_opens_it_but_not_to_a_look(thick, stays):
    manager = thick.start()
    volume = thick.volume(2, b"old")
    snapshot = manager.create_snapshot(volume)
    thick.write(volume, b"new")
    still_leased, openers = locks.still_leased, []

    def opened_first(fd, kind):
        if kind == fcntl.F_WRLCK and not openers:
            openers.append(thread.submit(os.open, volume.location, os.O_RDONLY | (0 if stays else os.O_NONBLOCK)))
            eventually(lambda: not still_leased(fd, kind))
        return still_leased(fd, kind)

    with ThreadPoolExecutor(1) as thread, mock.patch.object(locks, "still_leased", opened_first):
        with pytest.raises(errors.VolumeInUse) if stays else nullcontext():
            manager.revert_volume(volume, snapshot)
        with suppress(BlockingIOError):
            os.close(openers[0].result())
    assert thick.holds(volume, b"new" if stays else b"old")


@contextmanager
def writer(path, blocks, direct):
    """Writes the number of its pass to each block in turn, so one moment shows at most two numbers, in order."""
    stop, started = threading.Event(), threading.Event()

    def write():
        fd, block = os.open(path, os.O_WRONLY | (os.O_DIRECT if direct else 0)), mmap.mmap(-1, 4096)
        for step in range(10**8):
            block[:] = struct.pack("Q", step // blocks + 1) * 512
            os.pwrite(fd, block, step % blocks * 4096)
            started.set()
            if stop.is_set():
                break
        os.close(fd)

    (thread := threading.Thread(target=write)).start()
    try:
        assert started.wait(60)
        yield
    finally:
        stop.set()
        thread.join()


def passes_in(data):
    return [struct.unpack_from("Q", data, offset)[0] for offset in range(0, len(data), 4096)]


@with_reflinks
@pytest.mark.parametrize("direct", [False, True], ids=["buffered", "direct"])
def test_a_snapshot_or_clone_under_a_running_writer_is_never_torn(thin, direct):
    manager = thin.start(other_mb=100)
    volume = manager.attach_volume(thin.volume(1), "vm")
    with writer(volume.location, 256, direct):
        taken = [manager.create_snapshot(volume) for _ in range(6)]
        taken += [manager.create_volume(source_volume=volume, pools=pool) for pool in "aabb"]
    manager.detach_volume(volume, "vm")
    seen = [passes_in(thin.read(each)) for each in taken]
    assert all(passes == sorted(passes, reverse=True) and passes[0] - passes[-1] <= 1 for passes in seen)
    assert len({tuple(passes) for passes in seen}) > 1


@pytest.mark.parametrize("kind", ["ext4"])
def test_without_reflinks_a_writer_refuses_or_ends_the_copy(thick):
    manager = thick.start()
    volume = thick.volume(4, noise(4, 1))
    with writer(volume.location, 256, direct=False), pytest.raises(errors.VolumeInUse):
        manager.create_snapshot(volume)

    def try_to_open():
        with pytest.raises(BlockingIOError):
            os.open(volume.location, os.O_WRONLY | os.O_NONBLOCK)

    with at(Point.CHUNK_READ, try_to_open), pytest.raises(errors.VolumeInUse, match="opened while"):
        manager.create_snapshot(volume)
    assert (manager.list_snapshots(), mb(thick.pool().provisioned_gb)) == ([], 4)


@with_reflinks
def test_shared_blocks_count_once_whoever_made_them_first(thin, disk):
    manager = thin.start()
    first = thin.volume(32, noise(32, 1))
    before_mb = used_mb(disk)
    snapshot = manager.create_snapshot(first)
    clone = manager.create_volume(snapshot=snapshot)
    assert used_mb(disk) - before_mb < 1
    # The link between the two that remain goes with it.
    manager.delete_snapshot(snapshot)
    assert mb(thin.pool().allocated_gb) == 32
    thin.write(clone, noise(8, 2))
    assert mb(thin.pool().allocated_gb) == 40


@with_reflinks
def test_a_thick_clone_and_its_source_can_both_be_rewritten_on_a_full_disk(thick):
    manager = thick.start()
    source = thick.volume(40, noise(40, 1))
    clone = manager.create_volume(source_volume=source)
    take_all_room(manager, "a")
    for volume in (source, clone):
        # All but the last block, which keeps the old extent alive on btrfs.
        thick.write(volume, data := noise(40, 2)[:-4096])
        assert thick.read(volume).startswith(data)


@pytest.mark.parametrize("kind", ["xfs"])
def test_a_snapshot_that_would_leave_no_margin_for_its_records_is_refused(thick):
    manager = thick.start()
    volume = thick.volume(100)
    thick.volume(mb(thick.pool().room_gb) - 101)
    with pytest.raises(errors.NoValidPool, match="records of shared blocks"):
        manager.create_snapshot(volume)
    assert manager.create_volume(gb(100), source_volume=volume).pool == "a"


@pytest.mark.parametrize("kind", ["xfs"])
def test_the_margin_is_kept_from_the_claim_on_and_after_a_rewrite(thick):
    manager, other = thick.start(), thick.site.manager()
    volume = thick.volume(100, noise(100, 1))
    most_mb, rooms = mb(thick.pool().room_gb) - 100 - 2, []
    with at(Point.DRIVER_CALLED, lambda: rooms.append(other.refresh()[0].room_gb), "snapshot_volume"):
        manager.create_snapshot(volume)
    thick.write(volume, noise(100, 2))
    assert [most_mb - 1 <= mb(room_gb) <= most_mb for room_gb in (*rooms, thick.pool().room_gb)] == [True, True]


@pytest.mark.parametrize("kind", ["xfs"])
def test_a_clone_on_a_held_claim_keeps_its_margin_too(thick):
    manager, other = thick.start(), thick.site.manager()
    volume, (claim,) = thick.volume(50, b"old"), manager.claim(gb(50))
    most_gb, rooms = thick.pool().room_gb - gb(1), []
    with at(Point.DRIVER_CALLED, lambda: rooms.append(other.refresh()[0].room_gb), "clone_volume"):
        manager.create_volume(source_volume=volume, claim=claim)
    assert rooms == [most_gb]


@pytest.mark.parametrize("kind", ["xfs"])
def test_a_sets_clones_are_copied_where_their_margins_would_not_fit_together(thick, disk):
    manager = thick.start()
    volume = thick.volume(50, b"old")
    thick.volume(mb(thick.pool().room_gb) - 151)
    clones = manager.create_volumes([{"source_volume": volume}] * 3)
    assert thick.holds(clones[2], b"old") and not list((disk / "pool").glob(".capacity-shared-*"))
