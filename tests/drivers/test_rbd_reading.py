"""Reading images and their tags in bulk, on a real cluster."""

import os
import struct
from dataclasses import replace
from types import SimpleNamespace

import mock
import pytest

from capacity.backends import copying
from capacity.drivers.command import Process, Runner
from capacity.drivers.rbd import RbdDriver, bindings
from capacity.model.backend import KIND_TAG
from capacity.testing import make_driver
from capacity.units import GIB, MIB
from tests.drivers.test_rbd import create, ready
from tests.support.lvm import planned

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]

#: For an image of so many objects, it is less work to list the pool.
LARGE_MB = 100 << 10


@pytest.fixture(scope="module")
def pool(cluster):
    cluster.add_pools("reading")
    # With these, it is less work to look up a small image's objects by name.
    cluster.run("rados", "--pool=reading", "bench", 60, "write", "-b", 1, "--max-objects", 400, "--no-cleanup")
    cluster.run("rbd", "namespace", "create", "reading/own")
    yield "reading"
    cluster.remove_pool("reading")


@pytest.fixture(scope="module")
def driver(cluster, pool):
    """With no more than the rights that the manual asks for."""
    user = cluster.add_user("reading", f"profile rbd pool={pool} namespace=own")
    return ready(cluster, pool, rbd_namespace="own", **user)


def patch(cluster, spec, writes=(), discards=()):
    """A page of x at each offset in `writes`; `discards` has offsets and lengths."""
    records = [b"w" + struct.pack("<QQ", offset, 4096) + b"x" * 4096 for offset in writes]
    records += [b"z" + struct.pack("<QQ", *each) for each in discards]
    cluster.run("rbd", "import-diff", "-", spec, stdin=b"".join([b"rbd diff v1\n", *records, b"e"]))


def snapshot_of(driver, volume):
    new = planned(volume.size_bytes // MIB)
    snapshot = replace(new, origin=volume.backend_name, tags={**new.tags, KIND_TAG: "snapshot"})
    driver.snapshot_volume(snapshot, volume)
    return snapshot


def written_pages(driver, volume):
    """Their offsets, as one who skips the holes finds them. Little of a large image may have been sent."""
    pages, offset = set(), 0
    with mock.patch.object(Process, "fill", autospec=True, side_effect=Process.fill) as fill:
        with driver.open_volume(volume, "rb") as stream:
            while offset < volume.size_bytes:
                offset = stream.seek(stream.seek(offset, os.SEEK_DATA) // MIB * MIB)
                chunk = stream.read(MIB)
                pages |= {offset + at for at in range(0, MIB, 4096) if chunk[at]}
                offset += MIB
                assert sum(len(call.args[1]) for call in fill.call_args_list) < 48 * MIB
    return pages


@pytest.mark.parametrize("size_mb", [LARGE_MB, 64], ids=["listed", "looked up"])
def test_the_objects_alone_show_all_data_of_snapshots_and_clones(cluster, driver, size_mb, tmp_path):
    """So a fault in librbd's diff can't hide data from a copy and from its verification alike."""
    end = size_mb * MIB - 4096
    parent, clone = planned(size_mb), planned(size_mb)
    spec = f"reading/own/{parent.backend_name}"
    striped = ("--object-size=2M", "--stripe-unit=64K", "--stripe-count=3")
    cluster.run("rbd", "create", spec, f"--size={size_mb}M", *striped)
    driver.adopt_volume(parent)
    patch(cluster, spec, [0, 11 * MIB + 65536, 20 * MIB, end])
    snapshot = snapshot_of(driver, parent)
    clone = replace(clone, location=driver.clone_volume(clone, snapshot))
    patch(cluster, spec, [30 * MIB], discards=[(0, 24 * MIB)])
    patch(cluster, clone.location, [40 * MIB], discards=[(18 * MIB, 6 * MIB)])

    (blind := tmp_path / "blind.py").write_text(
        f"import sys; sys.path.append({str(bindings._PROGRAM.parent)!r}); sys.dont_write_bytecode = True\n"
        "import child; child._ranges_in_diff = lambda image: []; child.main()"
    )
    with mock.patch.object(bindings, "_PROGRAM", blind):
        assert written_pages(driver, snapshot) == {0, 11 * MIB + 65536, 20 * MIB, end}
        driver.delete_volume(snapshot)
        driver.delete_volume(parent)
        assert written_pages(driver, clone) == {0, 11 * MIB + 65536, 40 * MIB, end}
    assert written_pages(driver, clone) == {0, 11 * MIB + 65536, 40 * MIB, end}


def test_data_is_found_where_the_object_map_is_wrong_or_missing_or_invalid(cluster, driver):
    volume = create(driver, planned(1024))
    rados = ("rados", "--pool=reading", "--namespace=own")
    object_map = f"rbd_object_map.{cluster.json('rbd', 'info', volume.location)['id']}"
    empty = cluster.run(*rados, "get", object_map, "-")
    patch(cluster, volume.location, [GIB // 2])
    cluster.run(*rados, "put", object_map, "-", stdin=empty)
    assert cluster.json("rbd", "diff", "--whole-object", volume.location) == []
    assert written_pages(driver, volume) == {GIB // 2}
    for change in ("disable", "enable"):
        cluster.run("rbd", "feature", change, volume.location, "object-map", "fast-diff")
        assert written_pages(driver, volume) == {GIB // 2}
    assert "object map invalid" in cluster.json("rbd", "info", volume.location)["flags"]


def test_holes_do_not_lower_what_a_live_mirror_claims(driver):
    """QEMU may write them as zeros."""
    volume = create(driver, planned(16))
    with mock.patch.object(copying, "opened", lambda *_: driver.open_volume(volume, "rb")):
        assert copying.mapped_bytes(SimpleNamespace(volume=volume), MIB) is None


def test_a_listing_runs_no_command_per_image_and_agrees_with_the_commands(cluster, scratch, tmp_path, caplog):
    def listed(driver):
        with mock.patch.object(Runner, "start", autospec=True, side_effect=Runner.start) as start:
            return driver.list_volumes(""), start.call_count

    driver = ready(cluster, scratch)
    ours = create(driver, planned())
    _, commands = listed(driver)
    snapshot = snapshot_of(driver, ours)
    cluster.run("rbd", "copy", ours.location, f"{scratch}/copy")
    cluster.run("rbd", "create", f"{scratch}/theirs", "--size=4M")
    found, now = listed(driver)
    tags = {ours.backend_name: ours.tags, snapshot.backend_name: snapshot.tags, "copy": {}, "theirs": {}}
    assert ({each.backend_name: each.tags for each in found}, now) == (tags, commands)
    assert [driver.find_volume("", each.backend_name) for each in found] == found
    assert [driver.find_volume("", name) for name in ("none", "a@b")] == [None, None]

    with mock.patch.dict(os.environ, CEPH_ARGS=f"-c {cluster.conf} --name client.admin"):
        assert listed(make_driver(RbdDriver, rbd_pool=scratch)) == (found, commands)
    assert make_driver(RbdDriver, **cluster.options(scratch, root_helper="env")).list_volumes("") == found
    (broken := tmp_path / "child.py").write_text("import no_bindings")
    with mock.patch.object(bindings, "_PROGRAM", broken):
        assert driver.list_volumes("") == found
    assert "No module named 'no_bindings'" in caplog.text
