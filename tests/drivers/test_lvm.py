"""A real volume group on loop devices, without activation. What needs devices is in tests/guest."""

import os
from dataclasses import replace

import mock
import pytest

from capacity.drivers.command import Runner
from capacity.drivers.lvm import LvmDriver, device
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, NoValidPool
from capacity.model import VOLUME_TAG
from capacity.testing import make_driver
from capacity.testing.conformance import run_checks
from capacity.units import GIB, MIB
from tests.support.kit import LVM_NEEDS_THE_GUEST, NOT_FOR_BLOCK_DRIVERS
from tests.support.lvm import planned
from tests.support.site import at_once

pytestmark = pytest.mark.storage

SECRET = b"secret" * 1000


@pytest.fixture
def driver(lvm):
    return make_driver(LvmDriver, **lvm.options("vg"))


def create(driver, volume):
    return replace(volume, location=driver.create_volume(volume))


def on_disk(lvm, extent, data=None):
    """The start of an extent of the first disk, after writing `data` there."""
    with open(lvm.disks[0], "r+b", buffering=0) as disk:
        offset = MIB + extent * 4 * MIB
        if data:
            os.pwrite(disk.fileno(), data, offset)
        return os.pread(disk.fileno(), len(SECRET), offset)


@pytest.mark.slow
def test_the_contract_is_kept(driver, lvm):
    results = run_checks(driver)
    assert {result.name: result.status for result in results if result.status != "passed"} == dict.fromkeys(
        [*LVM_NEEDS_THE_GUEST, *NOT_FOR_BLOCK_DRIVERS], "skipped"
    )
    assert lvm.sizes("vg") == {}


def test_figures_are_exact_and_count_a_volume_in_several_pieces_once(driver, lvm):
    volume = create(driver, replace(planned(), size_bytes=10_000_000))
    lvm.run("lvcreate", "--name", "theirs", "--size", "100m", "vg")
    driver.extend_volume(replace(volume, size_bytes=600 * MIB))
    info = driver.get_capacity_info()
    assert (info.provisioned_gb, info.allocated_gb, info.available_gb) == (700 / 1024, 700 / 1024, 324 / 1024)
    assert (info.thin, info.step_bytes) == (False, 4 * MIB)
    assert sorted((each.size_bytes, each.tags) for each in driver.list_volumes("")) == [
        (100 * MIB, {}),
        (600 * MIB, volume.tags),
    ]


def test_all_that_is_available_can_be_had_and_no_more(driver):
    create(driver, planned(int(driver.get_capacity_info().available_gb * 1024)))
    with pytest.raises(BackendError, match="insufficient free space"):
        create(driver, planned())


def test_a_disk_that_is_closed_to_new_volumes_is_not_available(driver, lvm):
    lvm.run("pvchange", "--allocatable", "n", lvm.disks[1])
    assert driver.get_capacity_info().available_gb == 0.5


def test_a_group_that_misses_a_disk_is_down(driver, lvm):
    lvm.conf.write_text(lvm.conf.read_text().replace(f'"a|^{lvm.disks[1]}$|", ', ""))
    with pytest.raises(BackendError, match="missing 1 of its disks"):
        driver.get_capacity_info()


def test_the_deployers_settings_change_nothing(driver, lvm):
    create(driver, planned())
    before = driver.get_capacity_info(), driver.list_volumes("")
    with lvm.conf.open("a") as conf:
        conf.write('report { compact_output=1 prefixes=1 list_item_separator=";" output_format="json" }\n')
        conf.write('log { report_command_log=1 prefix="lvm says " command_names=1 verbose=4 }\nglobal { test=1 }\n')
    driver = make_driver(LvmDriver, **lvm.options("vg"))
    with mock.patch.dict(os.environ, LVM_REPORT_FD="2", LVM_COMMAND_PROFILE="missing"):
        assert (driver.get_capacity_info(), driver.list_volumes("")) == before
        create(driver, planned())
        assert len(driver.list_volumes("")) == 2
        with pytest.raises(BackendError, match="insufficient free space"):
            create(driver, planned(2000))


def test_a_report_is_one_command_however_many_volumes_there_are(driver):
    for _ in range(3):
        create(driver, planned())
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        driver.get_capacity_info()
    assert run.call_count == 1


def test_a_deleted_volume_is_zeroed_with_what_an_extend_added_and_nothing_else(driver, lvm):
    volume, _neighbour = create(driver, planned()), create(driver, planned())
    driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    for extent in range(3):
        on_disk(lvm, extent, SECRET)
    driver.delete_volume(volume)
    assert [on_disk(lvm, extent) for extent in range(3)] == [bytes(len(SECRET)), SECRET, bytes(len(SECRET))]


def test_a_delete_that_dies_while_clearing_frees_nothing_until_it_is_repeated(driver, lvm):
    volume = create(driver, planned())
    on_disk(lvm, 0, SECRET)
    with mock.patch.object(device, "zero", side_effect=SystemExit), pytest.raises(SystemExit):
        driver.delete_volume(volume)
    assert (driver.get_capacity_info().provisioned_gb * GIB, driver.list_volumes("")) == (4 * MIB, [])
    driver.delete_volume(volume)
    assert (lvm.sizes("vg"), on_disk(lvm, 0)) == ({}, bytes(len(SECRET)))


def test_clearing_can_be_turned_off(lvm):
    driver = make_driver(LvmDriver, **lvm.options("vg", volume_clear="none"))
    volume = create(driver, planned())
    on_disk(lvm, 0, SECRET)
    driver.delete_volume(volume)
    assert (lvm.sizes("vg"), on_disk(lvm, 0)) == ({}, SECRET)


def test_other_peoples_volumes_are_never_changed(driver, lvm):
    lvm.run("lvcreate", "--name", "untagged", "--size", "4m", "vg")
    create(driver, planned(name="tagged"))
    for name in ("untagged", "tagged"):
        namesake = planned(8, name)
        for call in (driver.create_volume, driver.extend_volume, driver.delete_volume):
            with pytest.raises(BackendError, match="someone else's"):
                call(namesake)
    assert lvm.sizes("vg") == {"untagged": 4 * MIB, "tagged": 4 * MIB}


def test_a_volume_that_lost_its_tags_is_neither_deleted_nor_taken_for_gone(driver, lvm):
    volume = create(driver, planned(name="ours"))
    lvm.run("lvchange", "--deltag", "capacity", "vg/ours")
    with pytest.raises(BackendError, match="lost its tags"):
        driver.delete_volume(volume)
    assert "ours" in lvm.sizes("vg")


def test_an_adopted_volume_keeps_other_tags_and_becomes_ours(driver, lvm):
    name = "Old_disk+1." + "x" * 100
    lvm.run("lvcreate", "--name", name, "--size", "4m", "--addtag", "backup", "--addtag", "capacity.old=1", "vg")
    volume = planned(8, name)
    assert driver.adopt_volume(volume) == f"/dev/vg/{name}"
    tags = lvm.run("lvs", "--noheadings", "-o", "tags", "vg").strip().split(",")
    assert tags == [
        "backup",
        "capacity",
        "capacity.ledger_id=ledger-1",
        f"capacity.volume_id={volume.tags[VOLUME_TAG]}",
    ]
    driver.extend_volume(volume)
    driver.delete_volume(volume)
    assert lvm.sizes("vg") == {}


def test_a_missing_group_never_looks_like_a_deleted_volume(driver, lvm):
    volume = create(driver, planned())
    lvm.run("vgrename", "vg", "elsewhere")
    for call in (driver.check, driver.get_capacity_info, lambda: driver.delete_volume(volume)):
        with pytest.raises(BackendError, match="no volume group vg"):
            call()


def test_another_group_of_the_same_name_is_refused(driver, lvm):
    volume = replace(planned(), pool_id=driver.get_capacity_info().pool_id)
    lvm.run("vgremove", "vg")
    lvm.run("vgcreate", "vg", *lvm.disks)
    for call in (driver.create_volume, driver.delete_volume):
        with pytest.raises(BackendError, match=f"not {volume.pool_id}"):
            call(volume)


@pytest.mark.parametrize("options", [{"lvm_type": "thin"}, {"thin_provisioning": True}, {"lvm_thin_pool": "vg-pool"}])
def test_a_thin_backend_without_a_thin_pool_says_how_to_make_one(lvm, options):
    with pytest.raises(BackendError, match=r"lvcreate --thin .* vg/vg-pool"):
        make_driver(LvmDriver, **lvm.options("vg", **options)).check()


@pytest.mark.parametrize("name", ["--all", "../sda", "other/volume", "a b", "a\n", ""])
def test_a_name_that_lvm_would_read_otherwise_is_refused(driver, name):
    with pytest.raises(InvalidRequest):
        driver.delete_volume(replace(planned(), backend_name=name))


def test_an_ordinary_user_is_told_of_root_helper(driver):
    with mock.patch("os.geteuid", return_value=1000), pytest.raises(AccessDenied, match="root_helper"):
        driver.check()


def test_a_missing_lvm_conf_is_refused_before_lvm_runs(lvm, driver):
    lvm.conf.unlink()
    with mock.patch.object(Runner, "start", side_effect=AssertionError), pytest.raises(ConfigError, match="must exist"):
        driver.check()


def test_the_manager_fills_a_group_to_the_last_extent_around_someone_elses_volume(lvm, site):
    lvm.run("lvcreate", "--name", "theirs", "--size", "256m", "vg")
    manager = site.start(bulk={"volume_driver": "lvm", **lvm.options("vg")})
    # Each is rounded up to 256 MiB.
    results = at_once(*[lambda: manager.create_volume(253 / 1024)] * 5)
    assert sorted(isinstance(result, NoValidPool) for result in results) == [False, False, False, True, True]
    manager.delete_volume(manager.adopt_volume("bulk", "theirs").id)
    assert manager.create_volume(0.25).size_gb == 0.25
    assert (list(lvm.sizes("vg").values()), manager.audit()) == ([256 * MIB] * 4, [])
