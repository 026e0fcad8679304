"""The manager over a real cluster."""

from pathlib import Path

import pytest

from capacity import errors
from capacity.units import MIB
from tests.support.broker import through_agents
from tests.support.ceph import wait_for
from tests.support.lvm import write_with_holes
from tests.support.site import at_once, claimed

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("ceph")]


def backend(cluster, pool, **options):
    return {"volume_driver": "rbd", **cluster.options(pool, **options)}


def rooms(manager):
    return {pool.name: pool.room_gb for pool in manager.list_pools()}


def test_pools_on_the_same_disks_are_never_promised_twice(site, cluster, scratch):
    cluster.run("ceph", "osd", "pool", "set-quota", scratch, "max_bytes", "2G")
    manager = site.start(a=backend(cluster, "a"), b=backend(cluster, "b"), small=backend(cluster, scratch))
    manager.refresh()
    empty = rooms(manager)
    # One pool's quota binds no other.
    assert empty["small"] == pytest.approx(2, abs=0.002)
    assert 8 < empty["a"] == empty["b"] < 10
    results = at_once(*(lambda pool=pool: manager.create_volume(4, pools=[pool]) for pool in "aabb"))
    volumes = [result for result in results if not isinstance(result, errors.NoValidPool)]
    assert [volume.size_gb for volume in volumes] == [4, 4]
    manager.refresh()
    assert rooms(manager) == pytest.approx(dict.fromkeys(empty, empty["a"] - 8), abs=0.05)
    for volume in volumes:
        manager.delete_volume(volume.id)
    assert rooms(manager) == pytest.approx(empty, abs=0.05)


def test_data_and_holes_survive_moves_between_files_and_rbd(site, cluster):
    manager = site.start(files=site.files("files", thin_provisioning=True), ceph=backend(cluster, "b"))
    volume = manager.create_volume(64 / 1024, pools=["files"])
    data = write_with_holes(volume.location, 64)
    manager.move_volume(volume.id, "ceph")
    image = manager.get_volume(volume.id).location
    assert cluster.run("rbd", "export", image, "-") == data
    wait_for(lambda: MIB < cluster.stats("b")["stored"] < 12 * MIB, "only the data to be stored")
    assert MIB < manager.measure_volume(volume).written_bytes <= 16 * MIB and manager.measure_volumes() == {}
    assert MIB < manager.get_volume(volume).written_bytes <= 16 * MIB

    def write_meanwhile(*_):
        if not intrusions:
            intrusions.append(cluster.run("rbd", "import-diff", "-", image, stdin=patch))

    intrusions, patch = [], b"rbd diff v1\nw" + bytes(8) + (4).to_bytes(8, "little") + b"latee"
    with pytest.raises(errors.VolumeInUse):
        manager.move_volume(volume.id, "files", progress=write_meanwhile)
    assert claimed(manager) == {"files": 0, "ceph": 64 / 1024}

    manager.move_volume(volume.id, "files")
    file = Path(manager.get_volume(volume.id).location)
    assert file.read_bytes() == b"late" + data[4:]
    assert file.stat().st_blocks * 512 < 2 * MIB
    assert (cluster.json("rbd", "list", "b"), manager.audit()) == ([], [])


def test_data_survives_moves_between_the_agents_of_files_and_rbd(site, cluster, scratch):
    ceph = {"volume_driver": "rbd", **cluster.options(scratch)}
    with through_agents(site, files=site.files("files"), ceph=ceph) as manager:
        volume = manager.create_volume(24 / 1024, pools="files")
        data = write_with_holes(volume.location, 24)
        assert cluster.run("rbd", "export", manager.move_volume(volume).location, "-") == data
        assert manager.measure_volumes() == {} and manager.measure_volume(volume).written_bytes > MIB
        assert Path(manager.move_volume(volume).location).read_bytes() == data
        assert (cluster.json("rbd", "list", scratch), manager.list_work(), manager.audit()) == ([], [], [])
