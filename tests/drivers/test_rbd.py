"""The RBD driver on a real cluster. Each test leaves the pools `a` and `b` as it found them."""

import contextlib
import json
import signal
import socket
import struct
import subprocess
import sys
from dataclasses import replace

import mock
import pytest

from capacity.drivers.command import Runner
from capacity.drivers.rbd import RbdDriver, images
from capacity.drivers.rbd.client import Client
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, OutcomeUnknown, VolumeInUse
from capacity.testing import Hooks, make_driver
from capacity.testing.conformance import CHECKS, run_check
from capacity.units import GIB, MIB
from tests.support.ceph import DISK_BYTES, wait_for
from tests.support.kit import NOT_FOR_BLOCK_DRIVERS
from tests.support.lvm import planned

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]


@pytest.fixture(scope="module")
def driver(cluster):
    """With no more than the rights that the manual asks for."""
    return ready(cluster, "a", **cluster.add_user("capacity", "profile rbd pool=a"))


@pytest.fixture
def volume(driver):
    volume = create(driver, planned(16))
    yield volume
    driver.delete_volume(volume)


def ready(cluster, pool, **options):
    driver = make_driver(RbdDriver, **cluster.options(pool, **options))
    driver.setup()
    return driver


def create(driver, volume):
    return replace(volume, location=driver.create_volume(volume))


def write(driver, volume, data):
    with driver.open_volume(volume, "wb") as stream:
        stream.write(data)


def names(cluster, pool="a"):
    return sorted(cluster.json("rbd", "list", pool))


@contextlib.contextmanager
def held_open(cluster, spec):
    with subprocess.Popen(cluster.argv("rbd", "watch", spec), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        yield


@contextlib.contextmanager
def unreachable(cluster):
    """New clients look for the monitor on a port of ours that nobody listens on, and soon give up."""
    before = cluster.conf.read_text()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        elsewhere = before.replace(f":{cluster.port}", f":{closed.getsockname()[1]}")
        cluster.conf.write_text(f"{elsewhere}client_mount_timeout = 1\n")
        try:
            yield
        finally:
            cluster.conf.write_text(before)


@pytest.mark.parametrize("check", CHECKS)
def test_the_contract_is_kept(cluster, driver, check):
    def write_as_a_guest(volume, data):
        name = driver.connection_info(volume)["name"]
        record = b"rbd diff v1\nw" + struct.pack("<QQ", 0, len(data)) + data + b"e"
        cluster.run("rbd", "import-diff", "--no-progress", "-", name, stdin=record)

    hooks = Hooks(
        hold_open=lambda volume: held_open(cluster, volume.location),
        write=write_as_a_guest,
        cut_off=lambda: unreachable(cluster),
        neighbours=[make_driver(RbdDriver, **cluster.options("b"))],
    )
    result = run_check(driver, check, "", hooks)
    lacks = check.startswith("thick_") or check in NOT_FOR_BLOCK_DRIVERS
    assert result.status == ("skipped" if lacks else "passed"), result.message


def test_trash_and_other_namespaces_are_provisioned_with_no_command_per_image(cluster, scratch):
    driver = ready(cluster, scratch)

    def report():
        with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
            return driver.get_capacity_info().provisioned_gb, run.call_count

    cluster.run("rbd", "namespace", "create", f"{scratch}/theirs")
    cluster.run("rbd", "create", f"{scratch}/theirs/one", "--size=1G")
    provisioned, commands = report()
    assert provisioned == 1
    cluster.run("rbd", "create", f"{scratch}/two", "--size=2G")
    cluster.run("rbd", "create", f"{scratch}/four", "--size=4G")
    cluster.run("rbd", "trash", "move", f"{scratch}/four")
    assert report() == (7, commands)


def test_namespaces_that_are_backends_count_each_byte_once(cluster, scratch):
    for name in ("red", "blue"):
        cluster.run("rbd", "namespace", "create", f"{scratch}/{name}")
    confined = cluster.add_user("blue", f"profile rbd pool={scratch} namespace=blue")
    drivers = [
        ready(cluster, scratch),
        ready(cluster, scratch, rbd_namespace="red"),
        ready(cluster, scratch, rbd_namespace="blue", **confined),
    ]
    for driver, size_mb in zip(drivers, (64, 128, 256), strict=True):
        write(driver, create(driver, planned(size_mb)), b"x" * (size_mb // 16 * MIB))
    wait_for(lambda: cluster.stats(scratch)["stored"] >= 28 * MIB, "the writes to show")
    infos = [driver.get_capacity_info() for driver in drivers]
    assert [info.provisioned_gb * 1024 for info in infos] == [64, 128, 256]
    assert [info.allocated_gb * 1024 for info in infos] == pytest.approx([4, 8, 16], abs=0.1)
    assert (len({info.pool_id for info in infos}), len({info.store_id for info in infos})) == (3, 1)


def test_namespaces_with_scattered_writes_do_not_each_count_what_the_pool_stores(cluster, scratch):
    drivers = []
    for name in ("red", "blue"):
        cluster.run("rbd", "namespace", "create", f"{scratch}/{name}")
        drivers.append(ready(cluster, scratch, rbd_namespace=name))
        with drivers[-1].open_volume(create(drivers[-1], planned(400)), "wb") as stream:
            for number in range(100):
                stream.seek(number * 4 * MIB)
                stream.write(b"x" * 16384)
    wait_for(lambda: cluster.stats(scratch)["objects"] >= 200, "the writes to show")
    wait_for(lambda: cluster.stats(scratch)["stored"] >= 200 * 16384, "the writes to show")
    allocated = sum(driver.get_capacity_info().allocated_gb * GIB for driver in drivers)
    assert allocated == pytest.approx(cluster.stats(scratch)["stored"], rel=0.15)


def test_replicas_count_though_their_disks_are_missing(cluster, scratch):
    cluster.run("rados", "--pool", scratch, "put", "stray", "-", stdin=b"x" * MIB)
    cluster.run("ceph", "osd", "pool", "set", scratch, "size", 3)
    cluster.run("ceph", "osd", "pool", "set", scratch, "min_size", 1)
    wait_for(lambda: cluster.stats(scratch)["stored"] >= MIB, "the write to show")
    wait_for(lambda: cluster.stats(scratch)["max_avail"] > DISK_BYTES / 2, "Ceph's figure for a degraded pool")
    info = ready(cluster, scratch).get_capacity_info()
    assert DISK_BYTES / 3 * 0.85 < info.available_gb * GIB < DISK_BYTES / 3
    # The stray object fulfils no image's promise.
    assert info.allocated_gb == 0


def test_a_pool_at_its_quota_refuses_at_once_and_can_still_be_emptied(cluster, scratch):
    driver = ready(cluster, scratch)
    volume, second = create(driver, planned(16)), create(driver, planned())
    write(driver, volume, b"x" * (8 * MIB))
    cluster.run("ceph", "osd", "pool", "set-quota", scratch, "max_objects", 2)
    wait_for(lambda: b"full_quota" in cluster.run("ceph", "osd", "dump"), "the pool to fill")
    info = driver.get_capacity_info()
    assert info.quota_gb == info.allocated_gb
    assert info.available_gb > 8
    for call in (driver.create_volume, lambda _: driver.extend_volume(replace(volume, size_bytes=GIB))):
        with pytest.raises(BackendError, match="reached its quota"):
            call(planned())
    with driver.fence_volume(volume) as untouched, driver.open_volume(volume, "rb") as stream:
        assert (stream.read(8 * MIB), untouched()) == (b"x" * (8 * MIB), True)
    driver.delete_volume(volume)
    assert names(cluster, scratch) == [second.backend_name]
    # Without this object, `rbd remove` fails here, and says that there is no such image.
    cluster.run("rados", "--pool", scratch, "rm", "rbd_trash", "--force-full")
    with pytest.raises(BackendError, match="quota exceeded"):
        driver.delete_volume(second)


def test_a_missing_or_replaced_pool_never_looks_like_a_deleted_volume(cluster, scratch):
    driver = ready(cluster, scratch)
    volume = replace(planned(), pool_id=driver.get_capacity_info().pool_id)
    with pytest.raises(BackendError, match="namespace 'gone' does not exist"):
        make_driver(RbdDriver, **cluster.options(scratch, rbd_namespace="gone")).delete_volume(planned())
    cluster.remove_pool(scratch)
    with pytest.raises(BackendError, match="has no pool"):
        driver.delete_volume(volume)
    cluster.run("ceph", "osd", "pool", "create", scratch, 1)
    with pytest.raises(BackendError, match=f"not {volume.pool_id}"):
        driver.delete_volume(volume)


def test_a_volume_with_a_snapshot_or_clone_stays_and_the_clone_is_not_ours(cluster, driver, volume):
    def assert_kept():
        assert driver.is_in_use(volume)
        with pytest.raises(VolumeInUse, match="snapshots or clones"):
            driver.delete_volume(volume)

    snapshot = f"{volume.location}@before"
    cluster.run("rbd", "snap", "create", snapshot)
    assert_kept()
    cluster.run("rbd", "clone", "--rbd-default-clone-format=2", snapshot, "a/clone")
    assert {each.backend_name: each.tags for each in driver.list_volumes("")} == {
        volume.backend_name: volume.tags,
        "clone": {},
    }
    cluster.run("rbd", "snap", "remove", snapshot)
    assert_kept()
    cluster.run("rbd", "remove", "a/clone")
    wait_for(lambda: not driver.is_in_use(volume), "Ceph to drop the snapshot")


def test_an_open_volume_is_neither_deleted_nor_fenced(cluster, driver, volume):
    with held_open(cluster, volume.location):
        assert driver.is_in_use(volume)
        with pytest.raises(VolumeInUse, match="is open"):
            driver.delete_volume(volume)
        with pytest.raises(VolumeInUse), driver.fence_volume(volume):
            pass
    assert names(cluster) == [volume.backend_name]


def test_a_fence_notices_a_writer_that_has_left_and_a_client_that_stays(cluster, driver, volume):
    with driver.fence_volume(volume) as untouched:
        assert untouched()
        cluster.run("rbd", "bench", volume.location, "--io-type=write", "--io-total=4K")
        assert not untouched()
    with driver.fence_volume(volume) as untouched, held_open(cluster, volume.location):
        wait_for(lambda: not untouched(), "the fence to notice", timeout_s=20)


def test_a_volume_is_free_once_the_process_that_fenced_it_is_killed(cluster, driver, volume):
    program = f"""
import os
from capacity.drivers.rbd import RbdDriver
from capacity.model import BackendVolume
from capacity.testing import make_driver
with make_driver(RbdDriver, **{cluster.options("a")!r}).fence_volume({volume!r}):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -signal.SIGKILL
    wait_for(lambda: not driver.is_in_use(volume), "the fence to go", timeout_s=20)
    write(driver, volume, b"still writable")


def test_a_volume_whose_writers_cant_be_seen_is_not_fenced(cluster, driver, volume):
    cluster.run("rbd", "feature", "disable", volume.location, "object-map", "fast-diff", "exclusive-lock")
    with pytest.raises(BackendError, match="rbd feature enable"), driver.fence_volume(volume):
        pass


@pytest.mark.parametrize("root_helper", ["", "env"], ids=["bindings", "commands"])
def test_a_read_that_breaks_off_is_an_error_and_not_the_end(cluster, driver, volume, root_helper):
    write(driver, volume, b"x" * (8 * MIB))
    reader = make_driver(RbdDriver, **cluster.options("a", root_helper=root_helper))
    with reader.open_volume(volume, "rb") as stream:
        assert stream.read(MIB) == b"x" * MIB
        stream._sender._child.kill()
        with pytest.raises(OutcomeUnknown):
            stream.read()
        with pytest.raises(OSError, match="only forwards"):
            stream.read()


def test_other_peoples_images_are_never_changed_until_adopted(cluster, driver):
    name = "--their disk é"
    cluster.run("rbd", "create", "--pool=a", f"--image={name}", "--size=1000001B")
    namesake = planned(8, name)
    for call in (driver.create_volume, driver.extend_volume, driver.delete_volume):
        with pytest.raises(BackendError, match="someone else's"):
            call(namesake)
    assert [(each.backend_name, each.size_bytes) for each in driver.list_volumes("")] == [(name, 1000001)]
    driver.adopt_volume(namesake)
    with pytest.raises(BackendError, match="someone else's"):
        driver.delete_volume(planned(8, name))
    assert names(cluster) == [name]
    driver.delete_volume(namesake)
    assert names(cluster) == []


def own_objects(cluster):
    return {name for name in cluster.run("rados", "--pool=a", "ls").split() if b"capacity" in name}


@pytest.mark.parametrize(
    ("dies_in", "finished"), [((Client, "rbd"), False), ((images, "write_tags"), False), ((images, "write_tags"), True)]
)
def test_a_create_that_died_is_finished_or_removed(cluster, driver, dies_in, finished):
    volume, before = planned(), own_objects(cluster)
    real = Client.rbd

    def die(self, *args):
        if args[0] == "info":
            return real(self, *args)
        raise SystemExit

    with mock.patch.object(*dies_in, die), pytest.raises(SystemExit):
        driver.create_volume(volume)
    if finished:
        driver.create_volume(volume)
        assert [each.tags for each in driver.list_volumes("")] == [volume.tags]
    else:
        assert driver.list_volumes("") == []
    driver.delete_volume(volume)
    assert names(cluster) == []
    assert own_objects(cluster) == before


def test_an_image_that_rbd_left_without_a_header_is_removed(cluster, driver, volume):
    cluster.run("rados", "--pool=a", "rm", f"rbd_header.{cluster.json('rbd', 'info', volume.location)['id']}")
    driver.delete_volume(volume)
    assert names(cluster) == []


def test_a_removal_that_died_hides_no_other_volume_and_is_finished(cluster, driver, volume):
    huge = create(driver, planned(32 << 10))
    cluster.run("rbd", "feature", "disable", huge.location, "object-map", "fast-diff")
    with subprocess.Popen(cluster.argv("rbd", "remove", huge.location), stderr=subprocess.PIPE) as removal:
        began = removal.stderr.read(len("\rRemoving image"))
        removal.kill()
    assert b"Removing image" in began
    assert [each.backend_name for each in driver.list_volumes("")] == [volume.backend_name]
    assert driver.get_capacity_info().provisioned_gb > 32

    def deleted():
        with contextlib.suppress(OutcomeUnknown):
            driver.delete_volume(huge)
            return True

    wait_for(deleted, "Ceph to forget the dead client")
    assert names(cluster) == [volume.backend_name]


def test_connection_info_is_enough_for_libvirt_and_has_no_key(cluster, driver, volume):
    info = driver.connection_info(volume)
    assert (info["name"], info["auth_username"]) == (f"a/{volume.backend_name}", "capacity")
    assert info["hosts"] == [{"name": "127.0.0.1", "port": cluster.port}]
    assert cluster.run("ceph", "auth", "get-key", "client.capacity").decode().strip() not in json.dumps(info)


def test_missing_rights_are_named_and_never_look_like_a_deleted_volume(cluster, driver, tmp_path):
    own = {"rbd_user": "capacity", "rbd_keyring_conf": driver.conf.rbd_keyring_conf}
    for pool, options in (("b", own), ("a", {**own, "rbd_user": "admin"})):
        outsider = make_driver(RbdDriver, **cluster.options(pool, **options))
        for call in (outsider.check, lambda outsider=outsider: outsider.delete_volume(planned())):
            with pytest.raises(AccessDenied, match=f"profile rbd pool={pool}"):
                call()
    with pytest.raises(ConfigError, match="rbd_keyring_conf"):
        make_driver(RbdDriver, **cluster.options("a", rbd_keyring_conf=tmp_path / "none")).check()


@pytest.mark.parametrize("name", ["b/other", "image@snapshot", ""])
def test_a_name_that_rbd_would_read_otherwise_is_refused(driver, name):
    with pytest.raises(InvalidRequest):
        driver.delete_volume(replace(planned(), backend_name=name))


@pytest.mark.parametrize("daemon", ["mon", "mgr", "osd"])
def test_a_cluster_with_a_dead_part_gives_no_figures(cluster, driver, daemon):
    impatient = make_driver(RbdDriver, **cluster.options("a", report_timeout=2))
    with cluster.frozen(daemon), pytest.raises(OutcomeUnknown, match="did not answer"):
        impatient.get_capacity_info()
    assert driver.get_capacity_info().available_gb > 8
