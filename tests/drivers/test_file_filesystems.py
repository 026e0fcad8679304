"""The file driver on real filesystems, each with its own ways of counting space."""

import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import mock
import pytest

from capacity.drivers.file import LEDGER_HEADROOM_BYTES, SLACK_BYTES, FileDriver
from capacity.errors import BackendError
from capacity.testing import make_driver, run_checks
from capacity.units import GIB, MIB
from tests.drivers.test_file import names, start, volume
from tests.support.filesystems import KINDS, mounted, run
from tests.support.kit import shortcomings

pytestmark = pytest.mark.storage


@pytest.fixture(params=KINDS)
def disk(request, tmp_path):
    with mounted(request.param, 512, tmp_path / "disk") as filesystem:
        yield filesystem


def on(*kinds):
    return pytest.mark.parametrize("disk", kinds, indirect=True)


def free_mb(driver):
    return int(driver.get_capacity_info().available_gb * 1024)


@pytest.mark.parametrize("thin", [False, True], ids=["thick", "thin"])
@pytest.mark.slow
def test_passes_the_conformance_kit(disk, thin):
    results = run_checks(start(disk / "pool", thin_provisioning=thin))
    assert shortcomings(results) == {}
    assert os.listdir(disk / "pool") == [".capacity-pool"]


def test_all_that_is_reported_fits_and_fits_again_right_after_a_delete(disk):
    driver = start(disk / "pool")
    size_mb = free_mb(driver)
    for name in ("a", "b", "c"):
        driver.create_volume(volume(name, size_mb))
        assert free_mb(driver) == 0
        driver.delete_volume(volume(name, size_mb))
        assert free_mb(driver) >= size_mb - 1


@on("ext4", "xfs")
def test_reading_a_thick_volume_skips_what_was_never_written(disk):
    driver, data = start(disk / "pool"), os.urandom(8 * MIB)
    driver.create_volume(volume("a", 256))
    with driver.open_volume(volume("a"), "wb") as stream:
        for offset in (0, 128 * MIB):
            stream.seek(offset)
            stream.write(data)
    # The second pass finds in the page cache what the first has read ahead.
    for _ in range(2):
        with driver.open_volume(volume("a"), "rb") as stream:
            read = []
            with suppress(OSError):
                while True:
                    stream.seek(stream.tell(), os.SEEK_DATA)
                    read.append(stream.read(MIB))
        assert (len(read), b"".join(read) == 2 * data) == (16, True)


@on("ext4", "xfs", "btrfs")
def test_a_written_volume_is_read_back_from_the_disk(disk):
    def disk_bytes():
        return 512 * resource.getrusage(resource.RUSAGE_THREAD).ru_inblock

    driver = start(disk / "pool")
    driver.create_volume(volume("a", 40))
    with driver.open_volume(volume("a"), "wb") as stream:
        for _ in range(40):
            stream.write(os.urandom(MIB))
    before = disk_bytes()
    with driver.open_volume(volume("a"), "rb") as stream:
        stream.read()
    assert disk_bytes() - before >= 40 * MIB


def test_space_of_a_fragmented_volume_is_back_when_delete_returns(disk):
    driver = start(disk / "pool", thin_provisioning=True)
    before_mb = free_mb(driver)
    with open(driver.create_volume(volume("a", 400)), "r+b", buffering=0) as file:
        for offset in range(0, 320 * MIB, 64 << 10):
            os.pwrite(file.fileno(), b"x" * 4096, offset)
        os.fsync(file.fileno())
    assert free_mb(driver) <= before_mb - 19
    driver.delete_volume(volume("a", 400))
    assert free_mb(driver) >= before_mb - 1


def test_thick_files_count_as_exactly_their_size(disk):
    driver = start(disk / "pool")
    for name in ("a", "b"):
        driver.create_volume(volume(name, 128))
    info = driver.get_capacity_info()
    assert (info.provisioned_gb, info.allocated_gb, info.unbacked_gb) == (0.25, 0.25, 0)


def test_trimming_a_thick_file_frees_nothing(disk):
    driver = start(disk / "pool")
    path = driver.create_volume(volume("a", 128))
    run("fallocate", "--punch-hole", "--length", 64 * MIB, path)
    run("sync", "--file-system", path)
    info = driver.get_capacity_info()
    assert info.provisioned_gb * 1024 == 128
    assert info.unbacked_gb * 1024 == pytest.approx(64, abs=1)
    # Against the filesystem's figure of the same moment: btrfs adds and drops 64 MB of metadata chunks by itself.
    with mock.patch("os.statvfs", return_value=(space := os.statvfs(path))):
        assert free_mb(driver) == pytest.approx((space.f_bavail * space.f_frsize - SLACK_BYTES) / MIB - 64, abs=1)


def test_unflushed_writes_already_count(disk):
    driver = start(disk / "pool", thin_provisioning=True)
    before = driver.get_capacity_info()
    with open(driver.create_volume(volume("a", 128)), "r+b") as file:
        file.write(b"x" * 64 * MIB)
    after = driver.get_capacity_info()
    assert after.allocated_gb * 1024 == pytest.approx(64, abs=1)
    assert (before.available_gb - after.available_gb) * 1024 == pytest.approx(64, abs=1)


@on("btrfs")
def test_blocks_that_reflinks_share_are_not_counted_twice(disk):
    driver = start(disk / "pool", thin_provisioning=True)
    driver.create_volume(volume("a", 64))
    with driver.open_volume(volume("a", 64), "wb") as stream:
        stream.write(b"x" * 64 * MIB)
    run("cp", "--reflink=always", disk / "pool/a", disk / "pool/b")
    info = driver.get_capacity_info()
    assert info.provisioned_gb * 1024 == 128
    assert info.allocated_gb * 1024 == pytest.approx(64, abs=8)


def test_create_and_extend_that_run_out_of_space_leave_nothing(disk):
    driver = start(disk / "pool")
    driver.create_volume(volume("a", 16))
    before_mb = free_mb(driver)
    # As if someone else took the space just after it was looked at.
    with mock.patch("capacity.drivers.file.space.Free.usable_bytes", GIB):
        with pytest.raises(BackendError, match="No space left"):
            driver.create_volume(volume("b", 600))
        with pytest.raises(BackendError, match="No space left"):
            driver.extend_volume(volume("a", 600))
    assert names(disk / "pool") == ["a"]
    assert (disk / "pool/a").stat().st_size == 16 * MIB
    assert free_mb(driver) >= before_mb - 1


def test_duplicate_creates_need_the_space_only_once(disk):
    driver = start(disk / "pool")
    together = threading.Barrier(4)

    def create(_):
        together.wait(10)
        return driver.create_volume(volume("a", 300))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(create, range(4))) == {str(disk / "pool/a")}
    assert names(disk / "pool") == ["a"]


@on("ext4")
def test_root_does_not_take_the_reserved_blocks(disk):
    driver = start(disk / "pool")
    with pytest.raises(BackendError, match=r"needs .* GB, has .* free"):
        driver.create_volume(volume("a", free_mb(driver) + 8))


@on("ext4")
def test_file_too_large_for_the_filesystem_is_this_pools_failure(disk):
    with pytest.raises(BackendError, match="File too large"):
        start(disk / "pool", thin_provisioning=True).create_volume(volume("a", 100 << 20))
    assert names(disk / "pool") == []


def test_pools_on_the_ledgers_disk_leave_it_room(disk, tmp_path):
    state = disk / "state"
    elsewhere = start(disk / "c", state_path=tmp_path)
    thick, thin = start(disk / "a", state_path=state), start(disk / "b", state_path=state, thin_provisioning=True)
    assert free_mb(thick) == free_mb(thin) == free_mb(elsewhere) - LEDGER_HEADROOM_BYTES // MIB
    size_mb = free_mb(thick)
    thick.create_volume(volume("a", size_mb))
    more_mb = SLACK_BYTES // MIB + 2
    with pytest.raises(BackendError, match="needs"):
        thick.create_volume(volume("b", more_mb))
    with pytest.raises(BackendError, match="needs"):
        thick.extend_volume(volume("a", size_mb + more_mb))
    assert (disk / "ledger").write_bytes(bytes(32 * MIB))


def test_folders_and_bind_mounts_of_one_filesystem_share_a_store(disk, tmp_path):
    first = start(disk / "a").get_capacity_info()
    (disk / "b").mkdir()
    bound = tmp_path / "bound here"
    bound.mkdir()
    run("mount", "--bind", disk / "b", bound)
    try:
        second = start(bound).get_capacity_info()
    finally:
        run("umount", bound)
    assert first.store_id == second.store_id
    assert first.pool_id != second.pool_id


@on("btrfs")
def test_btrfs_subvolumes_share_a_store_and_the_ledgers_headroom(disk):
    run("btrfs", "subvolume", "create", disk / "sub")
    inside, outside = start(disk / "sub", state_path=disk.path), start(disk / "plain", state_path=disk.path)
    assert inside.get_capacity_info().store_id == outside.get_capacity_info().store_id
    assert free_mb(inside) == free_mb(outside)


@pytest.mark.parametrize("kind", KINDS)
def test_two_filesystems_are_two_stores(kind, tmp_path):
    with mounted(kind, 300, tmp_path / "a") as a, mounted(kind, 300, tmp_path / "b") as b:
        assert start(a.path).get_capacity_info().store_id != start(b.path).get_capacity_info().store_id


@on("ext4", "xfs", "btrfs")
def test_ids_survive_a_change_of_device(disk, tmp_path):
    driver = start(disk.path)
    before = driver.get_capacity_info()
    disk.unmount()
    # This one takes the loop device that has just come free.
    with mounted("ext4", 16, tmp_path / "other"):
        disk.mount()
    after = driver.get_capacity_info()
    assert (after.pool_id, after.store_id) == (before.pool_id, before.store_id)


@on("ext4")
def test_unmounted_pool_is_down_and_nothing_is_written_beneath_it(disk):
    driver = start(disk.path)
    made = replace(volume("a"), location=driver.create_volume(volume("a")))
    disk.unmount()
    restarted = make_driver(FileDriver, path=disk, first_contact=False)
    restarted.setup()
    for each in (driver, restarted):
        with pytest.raises(BackendError, match="is its filesystem mounted"):
            each.get_capacity_info()
        with pytest.raises(BackendError, match="is its filesystem mounted"):
            each.create_volume(volume("b"))
        with pytest.raises(BackendError, match="is its filesystem mounted"):
            each.delete_volume(made)
    assert os.listdir(disk) == []
    disk.mount()
    assert [listed.backend_name for listed in restarted.list_volumes("")] == ["a"]
