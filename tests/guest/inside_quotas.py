"""The file driver under the quotas of xfs and ext4, which the host's kernel may lack."""

import os

import pytest

from capacity.units import MIB
from tests.drivers.test_file import start, volume
from tests.support.filesystems import layer, run

DISK = "/dev/vdc"


@pytest.fixture(scope="module", params=["xfs", "ext4"])
def disk(request, tmp_path_factory):
    options = ["-f"] if request.param == "xfs" else ["-F", "-O", "quota,project", "-E", "nodiscard", "-N", "256"]
    run(f"mkfs.{request.param}", "-q", *options, DISK)
    with layer(tmp_path_factory.mktemp("disk"), "mount", "-o", "prjquota,usrquota", DISK) as disk:
        yield disk
    run("wipefs", "--all", DISK)


def project(disk, number):
    (folder := disk / f"project-{number}").mkdir()
    run("chattr", "-p", number, "+P", folder)
    run("setquota", "--project", number, 0, 100 * 1024, 0, 0, disk)
    return folder


def megabytes(info):
    return round(info.available_gb * 1024), info.quota_gb and round(info.quota_gb * 1024)


def test_a_project_quota_binds_its_pool_and_no_other(disk):
    driver = start(project(disk, 7) / "volumes")
    driver.create_volume(volume("a", 40))
    available, quota = megabytes(driver.get_capacity_info())
    assert (available > 700, quota) == (True, 95)
    assert megabytes(start(disk / "free").get_capacity_info()) == (available, None)
    driver.create_volume(volume("b", 55))
    assert os.stat(disk / "project-7/volumes/b").st_blocks * 512 >= 55 * MIB


def test_pools_under_one_project_quota_have_only_that_available(disk):
    top = project(disk, 8)
    drivers = [start(top / "a"), start(top / "b")]
    assert [megabytes(each.get_capacity_info()) for each in drivers] == [(96, None)] * 2


def test_the_owners_quota_is_all_that_is_available(disk):
    (folder := disk / "owned").mkdir()
    os.chown(folder, 4242, 4242)
    run("setquota", "--user", 4242, 0, 50 * 1024, 0, 0, disk)
    assert megabytes(start(folder).get_capacity_info()) == (46, None)
