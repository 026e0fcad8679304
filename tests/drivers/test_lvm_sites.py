"""The LVM driver under other people's settings, leftovers and limits, on loop devices without activation."""

import json
import os
import subprocess
from dataclasses import replace

import mock
import pytest

from capacity.drivers.lvm import LvmDriver, device
from capacity.drivers.lvm.client import PINNED, Client
from capacity.drivers.lvm.report import REPORT_ARGS, Group, Pool
from capacity.errors import AccessDenied, BackendError
from capacity.testing import make_driver
from capacity.units import GIB, MIB
from tests.drivers.test_lvm import SECRET, create, on_disk
from tests.support.filesystems import layer
from tests.support.guest import ROOT
from tests.support.lvm import loop_group, planned
from tests.support.site import at_once, let_leases_run_out

pytestmark = pytest.mark.storage

ZEROS = bytes(len(SECRET))


@pytest.fixture
def driver(lvm):
    return make_driver(LvmDriver, **lvm.options("vg"))


def dirty_everything(lvm):
    for disk in lvm.disks:
        with open(disk, "r+b", buffering=0) as file:
            for offset in range(MIB, file.seek(0, os.SEEK_END) - 4 * MIB, 4 * MIB):
                os.pwrite(file.fileno(), SECRET, offset)


def starts_of_extents(lvm, name):
    group = Group("vg", lvm.run(*REPORT_ARGS, "vg"))
    found = []
    for extents in group.extents(group.volumes[name]):
        with open(extents.disk, "rb", buffering=0) as disk:
            offsets = range(extents.start_bytes, extents.end_bytes, 4 * MIB)
            found += [os.pread(disk.fileno(), len(SECRET), at) for at in offsets]
    return found


def test_new_and_added_extents_are_zeroed_and_no_others(driver, lvm):
    dirty_everything(lvm)
    volume = create(driver, planned(4))
    assert starts_of_extents(lvm, volume.backend_name) == [ZEROS]
    on_disk(lvm, 0, SECRET)
    driver.extend_volume(replace(volume, size_bytes=600 * MIB))
    driver.create_volume(volume)
    assert sorted(starts_of_extents(lvm, volume.backend_name)) == [ZEROS] * 149 + [SECRET]
    assert lvm.sizes("vg") == {volume.backend_name: 600 * MIB}


def test_a_volume_can_grow_into_the_last_extent(driver, lvm):
    volume = create(driver, planned(4))
    driver.extend_volume(replace(volume, size_bytes=GIB))
    assert lvm.sizes("vg") == {volume.backend_name: GIB}


def test_a_striped_volume_grows_onto_zeroed_stripes(driver, lvm):
    dirty_everything(lvm)
    lvm.run("lvcreate", "--name", "wide", "--stripes", "2", "--size", "8m", "vg")
    driver.adopt_volume(volume := planned(12, "wide"))
    driver.extend_volume(volume)
    assert sorted(starts_of_extents(lvm, "wide")) == [ZEROS, ZEROS, SECRET, SECRET]


def test_zeroed_extents_that_someone_else_takes_first_are_replaced_by_others(driver, lvm):
    dirty_everything(lvm)
    volume, remove = create(driver, planned(4)), Client.remove

    def remove_and_lose(client, name):
        remove(client, name)
        if "theirs" not in lvm.sizes("vg"):
            lvm.run("lvcreate", "--name", "theirs", "--size", "4m", "vg", f"{lvm.disks[0]}:1")

    with mock.patch.object(Client, "remove", remove_and_lose):
        driver.extend_volume(replace(volume, size_bytes=12 * MIB))
    assert starts_of_extents(lvm, volume.backend_name) == [ZEROS] * 3


def test_rivals_that_create_and_extend_at_once_all_get_zeros(driver, lvm):
    dirty_everything(lvm)
    volumes = [planned(4) for _ in range(4)]

    def make_and_grow(volume):
        driver.create_volume(volume)
        driver.extend_volume(replace(volume, size_bytes=12 * MIB))

    assert at_once(*(lambda each=each: make_and_grow(each) for each in volumes)) == [None] * 4
    assert [starts_of_extents(lvm, name) for name in lvm.sizes("vg")] == [[ZEROS] * 3] * 4


@pytest.mark.parametrize("then", ["repeated", "deleted"])
@pytest.mark.parametrize("call", ["create_volume", "extend_volume"])
def test_a_call_that_dies_while_zeroing_shows_no_old_data_and_leaves_nothing(driver, lvm, call, then):
    dirty_everything(lvm)
    volume = planned(8)
    if call == "extend_volume":
        driver.create_volume(replace(volume, size_bytes=4 * MIB))
    before = driver.list_volumes("")
    with mock.patch.object(device, "zero", side_effect=SystemExit), pytest.raises(SystemExit):
        getattr(driver, call)(volume)
    assert driver.list_volumes("") == before
    if then == "repeated":
        getattr(driver, call)(volume)
        assert starts_of_extents(lvm, volume.backend_name) == [ZEROS] * 2
        assert list(lvm.sizes("vg")) == [volume.backend_name]
    driver.delete_volume(volume)
    assert lvm.sizes("vg") == {}


@pytest.mark.parametrize("policy", ["normal", "cling", "contiguous"])
def test_a_volume_grows_on_its_own_disk_under_any_allocation_policy(driver, lvm, policy):
    if policy != "normal":
        lvm.run("vgchange", "--alloc", policy, "vg")
    lvm.run("lvcreate", "--name", "placed", "--size", "8m", "vg", first := f"{lvm.disks[0]}:0-1")
    lvm.run("lvextend", "--alloc", "normal", "--size", "48m", "vg/placed", f"{lvm.disks[1]}:60-69")
    driver.adopt_volume(volume := planned(56, "placed"))
    driver.extend_volume(volume)
    assert lvm.run("lvs", "--noheadings", "-o", "seg_pe_ranges", "vg").split() == [first, f"{lvm.disks[1]}:60-71"]


def test_an_extend_that_was_killed_is_finished_though_the_group_was_away_at_first(lvm, site):
    manager = site.start(bulk={"volume_driver": "lvm", **lvm.options("vg")})
    made = manager.create_volume(0.125)
    with mock.patch.object(device, "zero", side_effect=SystemExit), pytest.raises(SystemExit):
        manager.extend_volume(made, 0.875)
    with lvm.hidden():
        let_leases_run_out(manager)
        manager.reconcile()
    manager.refresh()
    let_leases_run_out(manager)
    manager.reconcile()
    assert (manager.get_volume(made).size_gb, list(lvm.sizes("vg").values())) == (0.875, [896 * MIB])


def test_what_an_extend_left_under_older_tags_does_not_keep_the_volume(driver, lvm):
    volume = create(driver, planned(4))
    with mock.patch.object(device, "zero", side_effect=SystemExit), pytest.raises(SystemExit):
        driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    driver.adopt_volume(volume := replace(volume, tags=planned().tags))
    driver.delete_volume(volume)
    assert lvm.sizes("vg") == {}


def test_a_create_that_a_delete_overtakes_does_not_start_again(driver, lvm):
    volume, make = planned(), Client.create

    def make_and_lose(*args):
        make(*args)
        driver.delete_volume(volume)

    with mock.patch.object(Client, "create", make_and_lose), pytest.raises(BackendError, match="was deleted while"):
        driver.create_volume(volume)
    assert lvm.sizes("vg") == {}


def test_an_extend_that_fails_gives_its_space_back(driver, lvm):
    volume = create(driver, planned(4))
    with mock.patch.object(device, "zero", side_effect=OSError(5, "Input/output error")):
        with pytest.raises(BackendError, match="Input/output error"):
            driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    assert lvm.sizes("vg") == {volume.backend_name: 4 * MIB}


KEEPING_COPIES = "backup { backup=1 archive=1 }"


def test_advice_among_the_lines_of_a_report_is_passed_over(lvm):
    with lvm.setting(KEEPING_COPIES):
        driver = make_driver(LvmDriver, **lvm.options("vg"))
        create(driver, planned())
        for number in range(100, 8400):
            (lvm.conf.parent / "archive" / f"vg_{number:05}-1.vg").touch()
        (lvm.conf.parent / "backup" / "vg").unlink()
        assert driver.get_capacity_info().provisioned_gb * GIB == 4 * MIB


def test_a_process_for_which_lvms_own_folder_is_read_only_says_so(lvm):
    with lvm.setting(KEEPING_COPIES), layer(lvm.conf.parent / "archive", "mount", "-t", "tmpfs", "-o", "ro", "tmpfs"):
        driver = make_driver(LvmDriver, **lvm.options("vg"))
        for call in (driver.check, driver.get_capacity_info):
            with pytest.raises(AccessDenied, match=f"ReadWritePaths={lvm.conf.parent}$"):
                call()


@pytest.mark.parametrize("unit", ["agent", "serve"])
def test_the_units_let_lvm_write_its_folder_and_sudo_gain_rights(unit):
    lines = (ROOT / "etc" / "systemd" / f"capacity-{unit}.service").read_text().splitlines()
    assert "ReadWritePaths=-/etc/lvm" in lines
    assert not [line for line in lines if line.startswith(("NoNewPrivileges", "PrivateDevices", "DynamicUser"))]


def test_a_group_that_can_take_no_volume_says_why_and_can_be_emptied(driver, lvm):
    volume = create(driver, planned())
    with lvm.setting("global { metadata_read_only=1 }"), pytest.raises(BackendError, match="metadata_read_only"):
        make_driver(LvmDriver, **lvm.options("vg")).get_capacity_info()
    lvm.run("vgchange", "--logicalvolume", "1", "vg")
    assert "has the 1 logical volumes" in driver.get_capacity_info().full_because
    driver.delete_volume(volume)
    assert driver.get_capacity_info().full_because is None
    lvm.run("vgexport", "vg")
    with pytest.raises(BackendError, match="exported"):
        driver.get_capacity_info()


def test_a_group_whose_metadata_area_is_full_says_so_before_lvm_fails(tmp_path):
    with loop_group(tmp_path, options=["--metadatasize", "32k", "--dataalignment", "4k"]) as lvm:
        driver, volumes = make_driver(LvmDriver, **lvm.options("vg")), []
        with pytest.raises(BackendError, match="no room in its metadata area"):
            for _ in range(100):
                volumes.append(create(driver, replace(planned(), tags={str(n): "x" * 128 for n in range(8)})))
        for volume in volumes:
            driver.delete_volume(volume)
        assert driver.get_capacity_info().provisioned_gb == 0


def test_what_this_machine_cannot_make_gets_no_volume(lvm):
    """LVM's own report of two plain volumes, with the fields changed as its manual gives them."""
    for name in ("pool", "data"):
        lvm.run("lvcreate", "--name", name, "--size", "4m", "vg")
    output = lvm.run(*REPORT_ARGS, "vg")

    def pool_with(vg=(), pool=(), data=()):
        (report,) = json.loads(output)["report"]
        rows = {row["lv_name"]: row for row in report["lv"]}
        report["vg"][0].update(vg)
        rows["pool"].update({"lv_layout": "thin,pool", "data_lv": "data"}, **dict(pool))
        rows["data"].update(data)
        for segment in report["seg"]:
            segment["zero"] = "1"
        return Pool(Group("vg", json.dumps({"report": [report]})), "pool")

    for changes, words in [
        ({"vg": {"vg_shared": "1"}}, "lvmlockd"),
        ({"vg": {"vg_permissions": "read-only"}}, "read-only"),
        ({"pool": {"lv_check_needed": "1"}}, "needs a check"),
        ({"data": {"lv_layout": "vdo,sparse"}}, "VDO"),
    ]:
        with pytest.raises(BackendError, match=words):
            pool_with(**changes).require_room()


@pytest.fixture
def helper(tmp_path):
    """A copy that reads its groups from the test's folder, in a file as an editor may leave it."""
    text = (ROOT / "etc" / "capacity-lvm-helper").read_text()
    (tmp_path / "groups").write_text("# ours\n\nv.g \r\n vg")
    (copy := tmp_path / "capacity-lvm-helper").write_text(
        text.replace("/etc/capacity-lvm-helper.groups", f"{tmp_path}/groups")
    )
    copy.chmod(0o755)
    return copy


def test_the_sudoers_sample_has_no_pattern_that_sudo_rs_would_take_literally():
    (rule,) = (line for line in (ROOT / "etc" / "sudoers").read_text().splitlines() if line and line[0] != "#")
    assert rule.partition("NOPASSWD: ")[2] == "/usr/local/sbin/capacity-lvm-helper"


def test_the_root_helper_runs_the_drivers_commands_on_its_groups_only(lvm, helper):
    with mock.patch.dict(os.environ, LVM_SYSTEM_DIR=str(lvm.conf.parent)):
        driver = make_driver(LvmDriver, volume_group="vg", root_helper=str(helper))
        volume = create(driver, planned())
        driver.extend_volume(replace(volume, size_bytes=8 * MIB))
        driver.adopt_volume(volume := replace(volume, tags=planned().tags))
        driver.delete_volume(volume)
        assert driver.get_capacity_info().provisioned_gb == 0
        with pytest.raises(AccessDenied, match="not one of the driver's commands"):
            make_driver(LvmDriver, volume_group="other", root_helper=str(helper)).check()


@pytest.mark.parametrize(
    "words",
    [
        ["lvm", "lvremove", "--yes", "vxg/volume"],
        ["lvm", "lvremove", "--yes", "vg"],
        ["lvm", "lvremove", "--yes", "vg/volume", "other/volume"],
        ["lvm", "lvremove", "--yes", "vg/volume", "--config", "global{test=1}"],
        ["lvm", "lvremove", "--yes", "vg/volume", "--config", "global{test=1}", "--config", PINNED],
        ["lvm", "lvremove", "--yes vg/volume"],
        ["lvm", "lvremove", "--yes", "vg/volume\nother/volume"],
        ["lvm", "lvextend", "--size", "4b", "vg/volume", "--resizefs"],
        ["chown", "4242", "/dev/vg/.."],
        ["chown", "4242", "/dev/vg/volume/../../missing"],
        ["lvm", "lvremove", "--yes", "ours/volume"],
        ["true", "x"],
        ["lvm"],
    ],
    ids=lambda words: " ".join(words)[:60],
)
def test_the_root_helper_refuses_all_else(lvm, helper, words):
    env = {"LVM_SYSTEM_DIR": str(lvm.conf.parent)}
    done = subprocess.run([helper, *words], env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.partition(":")[0]) == (1, "capacity-lvm-helper")
