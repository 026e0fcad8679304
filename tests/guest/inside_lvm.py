"""LVM with active volumes, thick and thin."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import mock
import pytest

from capacity import VolumeManager
from capacity.drivers.lvm import LvmDriver
from capacity.errors import AccessDenied, BackendError, VolumeInUse
from capacity.testing import Hooks, make_driver
from capacity.testing.conformance import CHECKS, run_check
from capacity.units import GIB, MIB
from tests.support.guest import ROOT
from tests.support.kit import LVM_NEEDS_THE_GUEST, NOT_FOR_BLOCK_DRIVERS
from tests.support.lvm import planned
from tests.support.site import eventually

HELPER = "/usr/local/sbin/capacity-lvm-helper"
SECRET = b"secret!\n" * (MIB // 8)


def create(driver, volume):
    return replace(volume, location=driver.create_volume(volume))


def fill(path, megabytes):
    with open(path, "r+b") as device:
        device.write(SECRET * megabytes)
        os.fsync(device.fileno())


@contextlib.contextmanager
def own_pool(lvm, *args):
    lvm.run("lvcreate", "--thin", *args, "vg/own")
    try:
        yield make_driver(LvmDriver, volume_group="vg", lvm_thin_pool="own")
    finally:
        lvm.run("lvremove", "--yes", "vg/own")


def case(kind, check):
    runs_on_the_host_too = kind == "thick" and check not in LVM_NEEDS_THE_GUEST
    return pytest.param(kind, check, marks=[pytest.mark.exhaustive] * runs_on_the_host_too)


@pytest.mark.parametrize(
    ("driver", "check"), [case(kind, check) for kind in ("thick", "thin") for check in CHECKS], indirect=["driver"]
)
def test_the_contract_is_kept(driver, thick, thin, lvm, check):
    other_kind = "thick_" if driver is thin else ("thin_", "snapshot_", "clone_")
    result = run_check(driver, check, "", Hooks(cut_off=lvm.hidden, neighbours=[thick if driver is thin else thin]))
    lacks = check.startswith(other_kind) or check in NOT_FOR_BLOCK_DRIVERS
    assert result.status == ("skipped" if lacks else "passed"), result.message


def test_no_deleted_data_shows_after_a_crash_or_an_extend(driver):
    earlier = create(driver, planned(8))
    fill(earlier.location, 8)
    with mock.patch("capacity.drivers.lvm.device.zero", side_effect=SystemExit), contextlib.suppress(SystemExit):
        driver.delete_volume(earlier)
    assert not os.path.exists(earlier.location)
    driver.delete_volume(earlier)
    volume = create(driver, planned(4))
    driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    # A thin volume shows old data only in a block that it has touched.
    with open(volume.location, "r+b") as device:
        device.write(bytes(512))
    assert Path(volume.location).read_bytes() == bytes(8 * MIB)
    driver.delete_volume(volume)


def leave_dirty(lvm, megabytes, *where):
    lvm.run("lvcreate", "--name", "theirs", "--size", f"{megabytes}m", *(where or ["vg"]))
    fill(f"/dev/{(where or ['vg'])[0]}/theirs", megabytes)
    lvm.run("lvremove", "--yes", f"{(where or ['vg'])[0]}/theirs")


def test_extents_that_someone_else_left_dirty_read_as_zeros_also_in_an_open_volume_that_grows(thick, lvm):
    leave_dirty(lvm, 12)
    volume = create(thick, planned(4))
    assert Path(volume.location).read_bytes() == bytes(4 * MIB)
    fill(volume.location, 4)
    with open(volume.location, "rb", buffering=0) as guest:
        thick.extend_volume(replace(volume, size_bytes=12 * MIB))
        assert guest.readall() == SECRET * 4 + bytes(8 * MIB)
    thick.delete_volume(volume)


@pytest.mark.parametrize("layout", ["writecache", "cache", "raid1"])
def test_a_volume_that_an_admin_has_converted_is_listed_extended_and_deleted(lvm, layout):
    lvm.run("vgcreate", "two", "/dev/vdb", "/dev/vdc")
    driver = make_driver(LvmDriver, volume_group="two")
    volume = create(driver, planned(8))
    fill(volume.location, 8)
    spec = f"two/{volume.backend_name}"
    if layout == "raid1":
        lvm.run("lvconvert", "--yes", "--type", "raid1", "--mirrors", "1", spec)
        eventually(lambda: "100.00" in lvm.run("lvs", "-o", "sync_percent", spec))
    else:
        lvm.run("lvcreate", "--activate", "n", "--zero", "n", "--name", "fast", "--size", "32m", "two", "/dev/vdc")
        lvm.run("lvconvert", "--yes", "--type", layout, "--cachevol", "fast", spec)
    for disk in ("/dev/vdb", "/dev/vdc"):
        leave_dirty(lvm, 8, "two", disk)
    assert [(each.backend_name, each.tags) for each in driver.list_volumes("")] == [(volume.backend_name, volume.tags)]
    assert driver.is_in_use(volume) is False
    driver.extend_volume(replace(volume, size_bytes=12 * MIB))
    assert Path(volume.location).read_bytes() == SECRET * 8 + bytes(4 * MIB)
    driver.delete_volume(volume)
    assert (lvm.sizes("two"), driver.get_capacity_info().provisioned_gb) == ({}, 0)
    with open("/dev/vdb", "rb") as disk:
        assert b"secret" not in disk.read(9 * MIB)
    lvm.run("vgremove", "two")


def test_a_thin_pool_past_the_sites_autoextend_threshold_still_takes_volumes(lvm):
    with own_pool(lvm, "--size", "8m") as driver, lvm.setting("activation { thin_pool_autoextend_threshold=50 }"):
        fill(create(driver, planned(8)).location, 6)
        create(driver, planned(4))
        assert len(driver.list_volumes("")) == 2


def test_without_clearing_a_moves_holes_still_read_as_zeros(lvm):
    thick = make_driver(LvmDriver, volume_group="vg", volume_clear="none")
    leave_dirty(lvm, 4)
    volume = create(thick, planned(4))
    assert b"secret" in Path(volume.location).read_bytes()
    wanted = bytearray(4 * MIB)
    with thick.open_volume(volume, "wb") as stream:
        for offset in (5000, 5100, MIB + 1, 3 * MIB):
            stream.seek(offset)
            stream.write(b"data")
            wanted[offset : offset + 4] = b"data"
    assert Path(volume.location).read_bytes() == wanted
    thick.delete_volume(volume)


def test_a_volume_that_is_open_or_has_a_snapshot_stays(driver, lvm):
    def assert_kept(why):
        assert driver.is_in_use(volume)
        with pytest.raises(VolumeInUse, match=why):
            driver.delete_volume(volume)

    volume = create(driver, planned(4))
    fill(volume.location, 4)
    with open(volume.location, "rb"):
        assert_kept("is open")
    size = [] if driver.conf.lvm_thin_pool else ["--size", "4m"]
    lvm.run("lvcreate", "--snapshot", "--name", "snap", *size, f"vg/{volume.backend_name}")
    assert_kept("has the snapshot snap")
    assert [each.backend_name for each in driver.list_volumes("") if each.tags] == [volume.backend_name]
    lvm.run("lvremove", "--yes", "vg/snap")
    assert Path(volume.location).read_bytes() == SECRET * 4
    driver.delete_volume(volume)


def test_a_fence_keeps_out_mounts_and_qemu_and_notices_other_writers(driver):
    volume = create(driver, planned(4))
    with driver.fence_volume(volume) as untouched:
        with pytest.raises(OSError, match="busy"):
            os.open(volume.location, os.O_RDWR | os.O_EXCL)
        assert untouched()
        with open(volume.location, "r+b") as device:
            # QEMU asks this of the byte that stands for "no writer but me".
            asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 201, 1, 0)
            assert fcntl.fcntl(device, fcntl.F_OFD_GETLK, asked) != struct.pack("h", fcntl.F_UNLCK) + asked[2:]
            device.write(b"into the page cache, and gone")
        assert not untouched()
    with driver.fence_volume(volume) as untouched, open(volume.location, "r+b"):
        assert not untouched()
    driver.delete_volume(volume)


def test_a_read_only_inactive_volume_can_be_adopted_read_and_deleted(thick, lvm):
    lvm.run("lvcreate", "--name", "old", "--size", "4m", "vg")
    fill("/dev/vg/old", 4)
    lvm.run("lvchange", "--permission", "r", "vg/old")
    lvm.run("lvchange", "--activate", "n", "vg/old")
    volume = planned(4, "old")
    thick.adopt_volume(volume)
    with thick.open_volume(volume, "rb") as stream:
        assert stream.read() == SECRET * 4
    thick.delete_volume(volume)
    assert list(lvm.sizes("vg")) == ["pool"]


def test_thick_and_thin_in_one_group_count_and_touch_only_their_own(thick, thin, lvm):
    before = thick.get_capacity_info()
    volumes = [create(thick, planned(8)), create(thin, planned(100 << 10))]
    assert thick.get_capacity_info().provisioned_gb == before.provisioned_gb + 8 / 1024
    assert thin.get_capacity_info().provisioned_gb == 100
    assert before.store_id != thin.get_capacity_info().store_id
    with pytest.raises(BackendError, match="of another kind"):
        thick.delete_volume(replace(volumes[1], location=None))
    for driver, volume in zip((thick, thin), volumes, strict=True):
        assert [each.backend_name for each in driver.list_volumes("")] == [volume.backend_name]
        driver.delete_volume(volume)


def test_an_inactive_thin_pool_is_activated_to_be_measured(thin, lvm):
    lvm.run("lvchange", "--activate", "n", "vg/pool")
    assert thin.get_capacity_info().available_gb == 1


def test_a_thin_pool_that_does_not_zero_takes_no_volume(lvm):
    with own_pool(lvm, "--size", "8m", "--zero", "n") as driver:
        for call in (driver.get_capacity_info, lambda: driver.create_volume(planned())):
            with pytest.raises(BackendError, match="lvchange --zero y vg/own"):
                call()


def test_a_full_thin_pool_has_nothing_available_and_can_be_emptied(lvm):
    with own_pool(lvm, "--size", "8m", "--errorwhenfull", "y") as driver:
        volume = create(driver, planned(16))
        with pytest.raises(BackendError), driver.open_volume(volume, "wb") as stream:
            stream.write(SECRET * 16)
        assert driver.get_capacity_info().available_gb == 0
        driver.delete_volume(volume)
        assert driver.get_capacity_info().available_gb * GIB == 8 * MIB


def test_a_thin_pool_offers_only_what_its_metadata_can_map(lvm):
    lvm.run("vgcreate", "large", "/dev/vdb")
    lvm.run("lvcreate", "--thin", "--size", "100g", "--chunksize", "64k", "--poolmetadatasize", "4m", "large/only")
    info = make_driver(LvmDriver, volume_group="large", lvm_type="thin").get_capacity_info()
    lvm.run("vgremove", "--yes", "large")
    # Under 3 MiB of it are usable, at 32 bytes for each 64 KiB.
    assert 4 < info.available_gb < 6


def _as_service_user(options):
    os.setgroups([])
    os.setgid(4242)
    os.setuid(4242)
    driver = make_driver(LvmDriver, root_helper=f"sudo -n {HELPER}", **options)
    driver.check()
    volume = create(driver, planned(4))
    driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    with driver.open_volume(volume, "wb") as stream:
        stream.write(SECRET)
    volume = replace(volume, tags=planned().tags)
    driver.adopt_volume(volume)
    with driver.fence_volume(volume) as untouched, driver.open_volume(volume, "rb") as stream:
        seen = stream.read() == SECRET + bytes(7 * MIB), untouched(), os.stat(volume.location).st_uid
    driver.delete_volume(volume)
    return seen


def _share_as_service_user(config):
    os.setgroups([])
    os.setgid(4242)
    os.setuid(4242)
    with VolumeManager.from_config(config) as manager:
        snapshot = manager.create_snapshot(volume := manager.create_volume(4 / 1024))
        manager.delete_volume(manager.create_volume(8 / 1024, snapshot=snapshot))
        status = manager.revert_volume(volume, snapshot).status
        manager.delete_volume(volume, cascade=True)
    return status


@pytest.fixture(scope="module")
def service_user(lvm):
    """Runs a function as a user who has the sample's rights, in the guest's own layer over /etc."""
    with open("/etc/passwd", "a") as passwd:
        passwd.write("capacity:*:4242:4242::/:/bin/false\n")
    rules = (ROOT / "etc" / "sudoers").read_text()
    Path("/etc/capacity-lvm-helper.groups").write_text("vg\n")
    shutil.copy(ROOT / "etc" / "capacity-lvm-helper", HELPER)
    Path("/etc/sudoers").write_text(
        f"Defaults !fqdn, !pam_acct_mgmt, !pam_session, secure_path=/usr/sbin:/usr/bin\n{rules}"
    )
    os.chmod("/tmp", 0o1777)
    # A manager imports as it goes, and Python may be in root's home.
    for folder in {parent for path in (ROOT, Path(sys.base_prefix), Path(sys.prefix)) for parent in path.parents}:
        folder.chmod(folder.stat().st_mode | 0o001)

    def run(*args):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            return process.submit(*args).result()

    return run


def test_an_ordinary_user_can_do_everything_with_the_sudoers_sample(service_user, driver, lvm):
    options = {"volume_group": "vg", "lvm_thin_pool": driver.conf.lvm_thin_pool}
    assert service_user(_as_service_user, options) == (True, True, 0)
    assert list(lvm.sizes("vg")) == ["pool"]


def test_an_ordinary_user_can_snapshot_clone_and_revert(service_user, driver, lvm):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 4242, 4242)
        (config := Path(folder, "capacity.conf")).write_text(
            f"[DEFAULT]\nenabled_backends = a\n[a]\nvolume_driver = lvm\nvolume_group = vg\n"
            f"lvm_thin_pool = {driver.conf.lvm_thin_pool or ''}\nroot_helper = sudo -n {HELPER}\n"
        )
        assert service_user(_share_as_service_user, config) == "available"
    assert list(lvm.sizes("vg")) == ["pool"]


def test_the_sudoers_sample_allows_no_other_group_and_no_other_program(service_user):
    with pytest.raises(AccessDenied, match="needs the right to run `lvm fullreport"):
        service_user(_as_service_user, {"volume_group": "other"})
    allowed = {f"{HELPER} lvm lvremove --yes vg/volume": True, "lvm lvremove --yes vg/volume": False}
    # --list only asks; nothing is run.
    asked = {line: subprocess.run(["sudo", "--list", "--other-user=capacity", *line.split()]) for line in allowed}
    assert {line: answer.returncode == 0 for line, answer in asked.items()} == allowed
