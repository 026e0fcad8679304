"""The RBD driver on a real cluster, beside Ceph's other features and under a site's settings."""

import json
import subprocess
from dataclasses import replace

import mock
import pytest

from capacity.drivers.command import Runner
from capacity.drivers.rbd import RbdDriver
from capacity.drivers.rbd.client import Client
from capacity.errors import BackendError, InvalidRequest, VolumeInUse
from capacity.testing import make_driver
from capacity.units import GIB, MIB
from tests.drivers.test_rbd import create, names, ready, write
from tests.support.ceph import wait_for
from tests.support.lvm import planned

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]


@pytest.fixture(scope="module")
def pool(cluster):
    cluster.add_pools("site")
    yield "site"
    cluster.remove_pool("site")


@pytest.fixture(scope="module")
def driver(cluster, pool):
    return ready(cluster, pool, **cluster.add_user("site", f"profile rbd pool={pool}"))


@pytest.fixture
def volume(cluster, driver):
    volume = create(driver, planned(16))
    yield volume
    driver.delete_volume(volume)
    assert names(cluster, "site") == []


def assert_kept(driver, volume, why, in_use):
    assert driver.is_in_use(volume) is in_use
    with pytest.raises(VolumeInUse, match=why), driver.fence_volume(volume):
        pass
    with mock.patch("time.sleep"), pytest.raises(VolumeInUse, match=why):
        driver.delete_volume(volume)


def test_a_delete_frees_the_space_though_the_pool_keeps_a_trash(cluster, scratch):
    driver = ready(cluster, scratch, **cluster.add_user(scratch, f"profile rbd pool={scratch}"))
    for setting in ("rbd_move_to_trash_on_remove true", "rbd_move_to_trash_on_remove_expire_seconds 86400"):
        cluster.run("rbd", "config", "pool", "set", scratch, *setting.split())
    cluster.run("rbd", "create", f"{scratch}/twice", "--size=1G")
    cluster.run("rbd", "remove", f"{scratch}/twice")
    driver.delete_volume(create(driver, planned(2048, "twice")))
    # As a delete leaves it that is killed half way.
    cluster.run("rbd", "remove", (volume := create(driver, planned(4096))).location)
    driver.delete_volume(volume)
    assert driver.get_capacity_info().provisioned_gb == 1


def test_a_member_of_a_group_is_not_called_open_and_the_message_frees_it(cluster, driver, volume):
    cluster.run("rbd", "group", "create", "site/web")
    cluster.run("rbd", "group", "image", "add", "site/web", volume.location)
    remedy = f"rbd group image remove site/web {volume.location}"
    assert_kept(driver, volume, f"belongs to the group site/web: take it out with `{remedy}`", in_use=False)
    cluster.run(*remedy.split())


# Watches what an rbd-mirror daemon watches.
_DAEMON = """
import rados, rbd, sys
with rados.Rados(conffile=sys.argv[1]) as cluster, cluster.open_ioctx(sys.argv[2]) as pool:
    with pool.watch("rbd_mirroring", lambda *_: None), rbd.Image(pool, sys.argv[3]):
        print(flush=True)
        sys.stdin.read()
"""


def test_mirroring_is_no_user_and_only_the_primary_is_deleted(cluster, scratch):
    driver = ready(cluster, scratch, **cluster.add_user(scratch, f"profile rbd pool={scratch}"))
    volume = create(driver, planned())
    cluster.run("rbd", "mirror", "pool", "enable", scratch, "image")
    cluster.run("rbd", "mirror", "image", "enable", volume.location, "snapshot")
    cluster.run("rbd", "mirror", "image", "demote", volume.location)
    assert_kept(driver, volume, "not primary here", in_use=False)
    cluster.run("rbd", "mirror", "image", "promote", volume.location)
    daemon = ["/usr/bin/python3", "-c", _DAEMON, cluster.conf, scratch, volume.backend_name]
    with subprocess.Popen(daemon, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mirror:
        assert mirror.stdout.readline()
        assert driver.is_in_use(volume) is False
        with driver.fence_volume(volume) as untouched:
            assert untouched()
    driver.delete_volume(volume)
    assert names(cluster, scratch) == []


def test_an_admins_lock_is_named(cluster, driver, volume):
    cluster.run("rbd", "lock", "add", volume.location, "backup")
    assert_kept(driver, volume, "has the lock 'backup'", in_use=True)
    cluster.run(
        "rbd",
        "lock",
        "remove",
        volume.location,
        "backup",
        cluster.json("rbd", "lock", "list", volume.location)[0]["locker"],
    )


def test_the_lock_of_a_writer_that_is_no_longer_watching_stops_a_move_but_not_a_delete(cluster, driver, volume):
    bench = cluster.argv("rbd", "bench", volume.location, "--io-type=write", "--io-size=4K", "--io-total=1T")
    with subprocess.Popen([*bench, "--rbd-qos-iops-limit=5"], stdout=subprocess.DEVNULL) as writer:
        wait_for(lambda: cluster.json("rbd", "lock", "list", volume.location), "the writer to take the lock")
        writer.kill()
    wait_for(lambda: not driver.is_in_use(volume), "Ceph to forget the writer")
    with pytest.raises(VolumeInUse, match="rbd lock remove"), driver.fence_volume(volume):
        pass


def test_a_volume_in_a_live_migration_is_not_called_open(cluster, driver, volume):
    cluster.run("rbd", "migration", "prepare", volume.location, volume.location)
    driver.adopt_volume(volume)
    assert_kept(driver, volume, "live migration", in_use=False)
    cluster.run("rbd", "migration", "abort", volume.location)


def test_someone_elses_clone_that_cannot_be_opened_is_not_removed(cluster, scratch):
    cluster.run("rbd", "create", f"{scratch}/parent", "--size=4M")
    cluster.run("rbd", "snap", "create", f"{scratch}/parent@base")
    cluster.run("rbd", "clone", "--rbd-default-clone-format=2", f"{scratch}/parent@base", f"{scratch}/clone")
    cluster.run(
        "rados", "--pool", scratch, "rm", f"rbd_header.{cluster.json('rbd', 'info', f'{scratch}/parent')['id']}"
    )
    with pytest.raises(BackendError, match="someone else's"):
        ready(cluster, scratch).delete_volume(planned(4, "clone"))
    assert "clone" in names(cluster, scratch)


def test_an_image_with_its_data_in_another_pool_is_not_adopted(cluster, pool):
    cluster.run("rbd", "create", "site/split", "--size=4M", "--data-pool=b")
    with pytest.raises(InvalidRequest, match="keeps its data in pool b"):
        ready(cluster, pool).adopt_volume(planned(4, "split"))
    cluster.run("rbd", "remove", "site/split")


def test_the_sites_client_settings_change_nothing(cluster, pool, tmp_path):
    conf = tmp_path / "ceph.conf"
    settings = ["log_file = /dev/stdout", "log_to_stderr = true", "debug_rbd = 20", "rbd_default_format = 1"]
    settings += ["rbd_move_to_trash_on_remove = true", "rbd_default_data_pool = b", "err_to_stderr = false"]
    conf.write_text("\n".join([cluster.conf.read_text().removesuffix("log_file =\n"), *settings, ""]))
    driver = ready(cluster, pool, rbd_ceph_conf=conf)
    volume = create(driver, planned(4))
    write(driver, volume, b"x" * MIB)
    with driver.open_volume(volume, "rb") as stream:
        assert stream.read() == b"x" * MIB + bytes(3 * MIB)
    driver.extend_volume(replace(volume, size_bytes=8 * MIB))
    driver.delete_volume(volume)
    assert driver.get_capacity_info().provisioned_gb == 0


def test_a_quota_of_objects_is_a_quota_of_space(cluster, scratch):
    cluster.run("ceph", "osd", "pool", "set-quota", scratch, "max_objects", 288)
    assert ready(cluster, scratch).get_capacity_info().quota_gb * GIB == pytest.approx(GIB, abs=MIB)


def test_a_pool_that_cannot_take_images_says_why(cluster, driver):
    def assert_down(pool, why):
        with pytest.raises(BackendError, match=why):
            make_driver(RbdDriver, **cluster.options(pool)).get_capacity_info()

    cluster.run("ceph", "osd", "pool", "create", "coded", 1, 1, "erasure")
    assert_down("coded", "erasure-coded")
    cluster.remove_pool("coded")
    cluster.run("ceph", "osd", "pool", "create", "snapped", 1)
    cluster.run("ceph", "osd", "pool", "mksnap", "snapped", "once")
    wait_for(lambda: cluster.stats("snapped"), "the pool's first figures")
    assert "pool snapshots" in make_driver(RbdDriver, **cluster.options("snapped")).get_capacity_info().full_because
    cluster.remove_pool("snapped")
    cluster.run("ceph", "osd", "pause")
    try:
        assert_down("site", "is paused")
    finally:
        cluster.run("ceph", "osd", "unpause")


def test_the_bare_infinities_of_ceph_18_are_read():
    output = '{"name": "inf \\" nan", "scores": [inf, -nan, 1.5], "info": 1}'
    with mock.patch.object(Runner, "run", return_value=output):
        found = Client(Runner({}, 1), (), "a", "").ceph("osd", "dump")
    assert json.dumps(found) == '{"name": "inf \\" nan", "scores": [null, null, 1.5], "info": 1}'
