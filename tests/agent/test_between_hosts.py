"""Moves and clones between hosts that are in network namespaces of their own."""

import contextlib
import os
import random
from pathlib import Path

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.units import MIB
from tests.cli.shell import Shell
from tests.support.cluster import Cluster
from tests.support.faults import at
from tests.support.site import claimed, eventually, let_leases_run_out

pytestmark = [pytest.mark.servers, pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("broker")]

SIZE_GB = 16 / 1024
SECRET = b"what a tenant wrote "
THIN = {"total_capacity_gb": 2, "thin_provisioning": True}
QUICK = {"service_down_time": 2, "rpc_response_timeout": 2}


@pytest.fixture(scope="module")
def running(tmp_path_factory, broker, postgresql):
    sections = {"h1": {"total_capacity_gb": 2}, "h2": THIN}
    with Cluster(tmp_path_factory.mktemp("cluster"), broker, postgresql, QUICK, **sections) as made:
        yield made


@pytest.fixture
def cluster(running):
    yield running
    for pool in running.manager.list_pools():
        running.manager.enable_pool(pool.name)
    for volume in running.manager.list_volumes():
        running.manager.delete_volume(volume, cascade=True)


def written(manager, host="h1", size_gb=SIZE_GB):
    """A volume with a little data at odd places, and what it holds."""
    volume = manager.create_volume(size_gb, pools=f"{host}@disks")
    with open(volume.location, "r+b") as file:
        for offset, data in (
            (5, SECRET * 100),
            (3 * MIB - 7, random.Random(0).randbytes(2 * MIB)),
            (volume.size_bytes - 1, b"!"),
        ):
            file.seek(offset)
            file.write(data)
    return volume, Path(volume.location).read_bytes()


def content(manager, volume):
    return Path(manager.get_volume(volume).location).read_bytes()


def test_data_crosses_the_link_once_encrypted_and_without_its_holes(cluster):
    manager, source, seen = cluster.manager, cluster.hosts["h1"], []
    volume, data = written(manager, size_gb=0.25)
    with open(volume.location, "r+b") as file:
        # A few bytes in every chunk, and zeros that are stored.
        for offset in range(8 * MIB, 200 * MIB, MIB):
            os.pwrite(file.fileno(), b"x" + bytes(MIB // 2), offset)
    data, before = Path(volume.location).read_bytes(), source.sent_bytes()
    assert source.listening() == []
    with source.tapped() as packets, at(Point.AGENT_CALLED, lambda: seen.extend(source.listening()), "write"):
        moved = manager.move_volume(volume, progress=lambda _, done, total: seen.append(done / total))
    assert (moved.pool, content(manager, moved) == data, cluster.files()) == ("h2@disks", True, ["h2"])
    assert 2 * MIB < source.sent_bytes() - before < 4 * MIB
    assert len(packets) > 2 * MIB and SECRET not in packets
    (listener,), shares = ([each for each in seen if isinstance(each, kind)] for kind in (str, float))
    assert f"{source.address}:" in listener and shares == sorted(shares) and shares[-1] == 1
    assert [host.listening() for host in cluster.hosts.values()] == [[], []]
    assert os.stat(moved.location).st_blocks * 512 < 4 * MIB
    assert (claimed(manager), manager.audit()) == ({"h1@disks": 0, "h2@disks": 0.25}, [])


def test_a_clone_that_ends_leaves_the_fence_of_another_from_the_same_source(cluster):
    manager, clones = cluster.manager, []
    volume, data = written(manager)

    def clone():
        clones.append(manager.create_volume(source_volume=volume, host="h2"))

    with at(Point.AGENT_CALLED, clone, "write"):
        clone()
    assert [content(manager, each) == data for each in clones] == [True, True]


def test_clones_and_a_rebalance_cross_hosts(cluster):
    manager = cluster.manager
    volume, data = written(manager)
    snapshot = manager.create_snapshot(volume)
    for source in ({"snapshot": snapshot}, {"source_volume": volume}):
        clone = manager.create_volume(2 * SIZE_GB, host="h2", **source)
        assert (clone.pool, content(manager, clone) == data + bytes(len(data))) == ("h2@disks", True)
    for _ in range(4):
        manager.create_volume(0.4, pools="h2@disks")
    results = manager.apply_plan(manager.plan_rebalance())
    assert results and {(each.source, each.target, each.outcome) for each in results} == {
        ("h2@disks", "h1@disks", "moved")
    }
    assert manager.audit() == []


@pytest.mark.parametrize("step", ["export", "digest", "adopt_volume"])
def test_a_writer_that_comes_meanwhile_keeps_the_volume_where_it_is(cluster, step):
    manager = cluster.manager
    volume, data = written(manager)

    def write():
        with open(volume.location, "r+b") as file:
            file.write(b"late")

    with at(Point.AGENT_CALLED, write, step), pytest.raises(errors.VolumeInUse):
        manager.move_volume(volume)
    assert (content(manager, volume) == b"late" + data[4:], cluster.files(), manager.audit()) == (True, ["h1"], [])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_source_that_is_written_to_while_its_delete_is_on_the_way_is_kept(cluster, restarted):
    manager, source = cluster.manager, cluster.agents["h1"]
    volume, _ = written(manager)

    def write():
        if restarted:
            source.kill()
        with open(volume.location, "r+b") as file:
            file.write(b"late")
        if restarted:
            source.start()
            eventually(lambda: manager.list_agents()[0].started_at > volume.created_at)
            cluster.wait_until_up()

    with at(Point.AGENT_CALLED, write, "delete_volume"):
        manager.move_volume(volume)
    manager.reconcile()
    assert [each.code for each in manager.audit()] == ["diverged"]
    manager.keep_copy(volume, volume.pool, volume.backend_name)
    assert content(manager, volume)[:4] == b"late"


def test_a_copy_that_differs_on_the_targets_disk_is_given_up(cluster):
    manager = cluster.manager
    volume, data = written(manager)

    def damage():
        (path,) = cluster.site.folder.glob("h2/disks/vol-*")
        with open(path, "r+b") as file:
            file.write(b"?")

    with at(Point.AGENT_CALLED, damage, "digest"), pytest.raises(errors.BackendError, match="checksum"):
        manager.move_volume(volume)
    assert (content(manager, volume) == data, cluster.files()) == (True, ["h1"])


def test_a_control_host_that_dies_leaves_nothing_listening_or_fenced(cluster):
    manager, source = cluster.manager, cluster.hosts["h1"]
    volume, data = written(manager)
    with Shell(cluster.site).start(
        f"--config-file {cluster.site.path} volume move {volume.id} --rate-limit 8"
    ) as command:
        eventually(lambda: cluster.files() == ["h1", "h2"])
        command.kill()
    eventually(lambda: all(each.overdue for each in manager.list_work()))
    assert [repair.error for repair in manager.reconcile()] == [None]
    assert (source.listening(), cluster.files(), manager.audit()) == ([], ["h1"], [])
    assert content(manager, manager.move_volume(volume)) == data


#: Each message of a move, with how many of its name come before it. `poll` is in the midst of the data.
STEPS = [
    *((name, 0) for name in ("fence", "count", "create_volume", "export", "write", "digest")),
    *(("digest", 1), ("adopt_volume", 0), ("delete_volume", 0), ("in mid-copy", 0)),
]


#: The steps at which the target is called.
ON_TARGET = [("create_volume", 0), ("write", 0), ("digest", 0), ("adopt_volume", 0)]


def broken(fault, step):
    """Killing the host that a step doesn't call is much like killing it at the next step that does."""
    idle = "source killed" if step in ON_TARGET else "target killed"
    return pytest.param(
        fault, *step, marks=[pytest.mark.exhaustive] * (fault == idle and step[0] not in ("write", "in mid-copy"))
    )


@pytest.mark.parametrize(
    ("fault", "step", "skip"),
    [broken(fault, step) for step in STEPS for fault in ("source killed", "target killed", "link cut")],
)
def test_a_drain_that_is_broken_at_any_step_loses_nothing(cluster, fault, step, skip):
    manager, struck = cluster.manager, []
    volume, data = written(manager)
    # The link of the host that the step needs.
    on_target = (step, skip) in ON_TARGET
    victim = "h2" if fault == "target killed" or (fault == "link cut" and on_target) else "h1"

    def strike():
        struck.append(victim)
        cluster.hosts[victim].cut() if fault == "link cut" else cluster.agents[victim].kill()

    def in_mid_copy(*_):
        if not struck and any(path.stat().st_blocks > 1024 for path in cluster.site.folder.glob("h2/disks/vol-*")):
            strike()

    mid_copy = {"progress": in_mid_copy, "rate_limit_mb": 10} if step == "in mid-copy" else {}
    try:
        with contextlib.nullcontext() if mid_copy else at(Point.AGENT_CALLED, strike, step, skip):
            (result,) = manager.drain_pool("h1@disks", **mid_copy)
        assert struck and content(manager, volume) == data
        assert (result.outcome == "moved") == (manager.get_volume(volume).pool == "h2@disks")
    finally:
        if struck:
            cluster.hosts[victim].mend() if fault == "link cut" else cluster.agents[victim].start()
    since = max(each.heartbeat_at for each in manager.list_agents())
    eventually(lambda: all(each.heartbeat_at > since for each in manager.list_agents()))
    cluster.wait_until_up()
    let_leases_run_out(manager)
    # A call that the cut link has held up may land in the midst of the first run.
    manager.reconcile()
    assert [repair for repair in manager.reconcile() if repair.error] == []
    assert {each.outcome for each in manager.drain_pool("h1@disks")} <= {"moved"}
    assert (content(manager, volume) == data, cluster.files(), manager.audit()) == (True, ["h2"], [])
    assert claimed(manager) == {"h1@disks": 0, "h2@disks": SIZE_GB}
    assert [host.listening() for host in cluster.hosts.values()] == [[], []]
