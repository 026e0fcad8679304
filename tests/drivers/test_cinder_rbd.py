"""Cinder's RBD driver on a real cluster. Each test leaves the pool `a` as it found it."""

import struct
import uuid

import pytest

from capacity import errors
from capacity.drivers.rbd import RbdDriver
from capacity.testing import Hooks, make_driver
from capacity.testing.conformance import CHECKS, run_check
from tests.drivers.test_rbd import held_open, unreachable
from tests.support import cinder
from tests.support.ceph import LAG_S
from tests.support.cinder import create

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]
#: They wait for Ceph's figures, or start more children.
LENGTHY = (
    *("thin_available_is_in_binary_gb", "outside_use_shows", "identity_never_changes", "identity_survives_a_restart"),
    *("pools_have_ids_of_their_own", "shared_space_is_one_store", "listing_keeps_to_its_pool"),
    "connection_info_leads_to_the_volume",
)


def options(cluster, pool):
    hasty = {"rados_connection_interval": 0, "rados_connection_retries": 1}
    return {"rbd_pool": pool, "rbd_ceph_conf": cluster.conf, "rbd_user": "admin", **hasty}


@pytest.fixture(scope="module")
def driver(cluster, tmp_path_factory):
    state = tmp_path_factory.mktemp("rbd")
    with cinder.adapter(cinder.RBD, state, options(cluster, "a"), cinder_stats_lag=LAG_S) as driver:
        yield driver


def write(cluster, spec, data):
    record = b"rbd diff v1\nw" + struct.pack("<QQ", 0, len(data)) + data + b"e"
    cluster.run("rbd", "import-diff", "--no-progress", "-", spec, stdin=record)


def start_of(cluster, spec):
    """As a diff, which leaves the holes out."""
    return cluster.run("rbd", "export-diff", "--no-progress", spec, "-")


def everything(cluster, pool="a"):
    return [*cluster.json("rbd", "list", pool), *cluster.json("rbd", "trash", "list", "--all", pool)]


@pytest.mark.parametrize(
    ("checks", "applicable"),
    [
        pytest.param([each for each in CHECKS if each not in LENGTHY], 24, id="most"),
        pytest.param(LENGTHY, 7, id="lengthy", marks=pytest.mark.exhaustive),
    ],
)
def test_the_contract_is_kept(cluster, driver, checks, applicable):
    hooks = Hooks(
        hold_open=lambda volume: held_open(cluster, f"a/{volume.location}"),
        write=lambda volume, data: write(cluster, driver.connection_info(volume)["name"], data),
        cut_off=lambda: unreachable(cluster),
        # Our own driver's pool on the same disks must be seen to share their space.
        neighbours=[make_driver(RbdDriver, **cluster.options("b"))],
    )
    passed, failed = cinder.outcomes([run_check(driver, check, "", hooks) for check in checks])
    assert (failed, len(passed), everything(cluster)) == ({}, applicable, [])


def test_it_shares_a_store_with_our_own_drivers_pools(cluster, driver):
    native = make_driver(RbdDriver, **cluster.options("b"))
    assert driver.get_capacity_info().store_id == native.get_capacity_info().store_id


def test_someone_elses_snapshot_or_clone_stops_a_delete(cluster, driver):
    volume = create(driver)
    cluster.run("rbd", "snap", "create", f"a/{volume.location}@backup.1.snap.2")
    with pytest.raises(errors.VolumeInUse, match=r"has the snapshot backup\.1"):
        driver.delete_volume(volume)
    cluster.run("rbd", "snap", "purge", f"a/{volume.location}")
    snapshot = cinder.snapshot(driver, volume)
    cluster.run("rbd", "clone", f"a/{volume.location}@{snapshot.location}", "b/theirs")
    with pytest.raises(errors.VolumeInUse, match="b/theirs, which is not ours"):
        driver.delete_volume(snapshot)
    cluster.run("rbd", "remove", "b/theirs")
    for each in (snapshot, volume):
        driver.delete_volume(each)
    assert everything(cluster) == []


def test_no_flatten_fills_the_pool(cluster, driver):
    volume = create(driver)
    write(cluster, f"a/{volume.location}", b"x" * (4 << 20))
    snapshot = cinder.snapshot(driver, volume)
    clones = [cinder.clone(driver, snapshot) for _ in range(3)]
    cluster.run("ceph", "osd", "pool", "set-quota", "a", "max_bytes", 20 << 20)
    try:
        with pytest.raises(errors.VolumeInUse, match="over half"):
            driver.delete_volume(snapshot)
        driver.delete_volume(clones.pop())
    finally:
        cluster.run("ceph", "osd", "pool", "set-quota", "a", "max_bytes", 0)
    for each in (snapshot, volume, *clones):
        driver.delete_volume(each)
    assert everything(cluster) == []


def test_deleted_parents_count_until_their_last_clone_goes(cluster, driver):
    first = create(driver)
    write(cluster, f"a/{first.location}", b"inherited")
    second = cinder.clone(driver, first)
    third = cinder.clone(driver, second)
    assert [driver.delete_volume(each) for each in (first, second, first)] == [True, True, True]
    assert [each.location for each in driver.list_volumes("")] == [third.location]
    assert driver.get_capacity_info().provisioned_gb == 3
    assert b"inherited" in start_of(cluster, f"a/{third.location}")
    assert driver.delete_volume(third) is False
    assert everything(cluster) == []


def test_an_image_that_was_left_half_removed_is_removed(cluster, driver):
    volume = create(driver)
    write(cluster, f"a/{volume.location}", b"data")
    image_id = cluster.json("rbd", "info", f"a/{volume.location}")["id"]
    cluster.run("rados", "--pool=a", "rm", f"rbd_header.{image_id}")
    driver.delete_volume(volume)
    assert everything(cluster) == []


def test_a_parent_that_ceph_keeps_in_its_trash_is_provisioned(cluster, driver):
    cluster.run("rbd", "create", "--size=1G", "a/parent")
    cluster.run("rbd", "snap", "create", "a/parent@base")
    cluster.run("rbd", "clone", "--rbd-default-clone-format=2", "a/parent@base", "a/child")
    try:
        cluster.run("rbd", "snap", "remove", "a/parent@base")
        cluster.run("rbd", "remove", "--rbd-move-parent-to-trash-on-remove=true", "a/parent")
        assert driver.get_capacity_info().provisioned_gb == 2
        driver.delete_volume(create(driver))
    finally:
        cluster.run("rbd", "remove", "a/child")
    assert everything(cluster) == []


def test_a_pools_trash_hides_nothing(cluster, driver):
    cluster.run("rbd", "create", "--size=2G", "a/theirs")
    cluster.run("rbd", "trash", "move", "a/theirs")
    cluster.run("rbd", "config", "pool", "set", "a", "rbd_move_to_trash_on_remove", "true")
    try:
        driver.delete_volume(create(driver))
        assert [each["name"] for each in everything(cluster)] == ["theirs"]
        assert driver.get_capacity_info().provisioned_gb == 2
    finally:
        cluster.run("rbd", "config", "pool", "remove", "a", "rbd_move_to_trash_on_remove")
        cluster.run("rbd", "trash", "purge", "a")


def test_a_site_is_taken_over_with_its_ids_snapshots_and_data(site, cluster):
    volume_id, snapshot_id = str(uuid.uuid4()), str(uuid.uuid4())
    image = f"a/volume-{volume_id}"
    cluster.run("rbd", "create", "--size=1G", image)
    write(cluster, image, b"as it was")
    for verb in ("create", "protect"):
        cluster.run("rbd", "snap", verb, f"{image}@snapshot-{snapshot_id}")
    write(cluster, image, b"as it is!")
    own = {"volume_driver": cinder.RBD, "cinder_python": cinder.python(), "cinder_stats_lag": LAG_S}
    manager = site.start(ceph={**own, **options(cluster, "a")})
    assert [each.volume.id for each in manager.adopt_all("ceph", tenant="blue")] == [volume_id, snapshot_id]
    manager.extend_volume(volume_id, 2)
    restored = manager.create_volume(None, snapshot=snapshot_id)
    assert b"as it is!" in start_of(cluster, manager.connection_info(volume_id)["name"])
    assert manager.audit() == []
    manager.delete_volume(volume_id, cascade=True)
    assert b"as it was" in start_of(cluster, manager.connection_info(restored)["name"])
    manager.delete_volume(restored)
    assert everything(cluster) == []
