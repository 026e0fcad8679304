"""A process is killed, or paused past its lease, before and after each commit and each driver call."""

import contextlib
import itertools
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest

from capacity import VolumeManager, errors, hooks
from capacity.hooks import Point
from tests.support.databases import on_server
from tests.support.filesystems import mounted
from tests.support.processes import running
from tests.support.site import eventually, let_leases_run_out

SIZE_GB = 2 / 1024
DATA, EARLIER = b"precious" * 1000, b"earlier" * 1000
STEPS = (Point.COMMITTED, Point.DRIVER_ANSWERED, Point.CHUNK_READ)
#: How many steps each operation has, so that a change to the core can't thin them out unseen.
STEP_COUNTS = {"create": 3, "reschedule": 8, "extend": 3, "delete": 5, "move": 14}
STEP_COUNTS |= {"snapshot": 5, "clone": 12, "image": 10, "set": 6, "revert": 8, "cascade": 10, "retype": 14}
STEP_COUNTS |= {"trash": 5, "undelete": 4, "purge": 10}

OPERATIONS = {
    "create": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "reschedule": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "extend": lambda manager: manager.extend_volume("old", 2 * SIZE_GB),
    "delete": lambda manager: manager.delete_volume("old"),
    "move": lambda manager: manager.move_volume("old", "b"),
}
OF_SNAPSHOTS = {
    "snapshot": lambda manager: manager.create_snapshot("old"),
    "clone": lambda manager: manager.create_volume(source_volume="old", pools="b"),
    "image": lambda manager: manager.create_volume(image=manager.config.path.with_name("image"), pools="b"),
    "set": lambda manager: manager.create_volumes([{"source_volume": "old", "name": "member"}] * 2),
    "revert": lambda manager: manager.revert_volume("old", "earlier"),
    "cascade": lambda manager: manager.delete_volume("old", cascade=True),
    "retype": lambda manager: manager.retype_volume("old", "thin"),
    "trash": lambda manager: manager.delete_volume("old", cascade=True),
    "undelete": lambda manager: manager.undelete_volume("old"),
    "purge": lambda manager: manager.purge_volume("old"),
}
WITH_TRASH = ("trash", "undelete", "purge")


def act(path, operation, at_step, how):
    steps, failures = itertools.count(), [errors.BackendError("no")] if operation == "reschedule" else []
    # Not while another thread is in a transaction, which would hold SQLite's one lock for the pause.
    outside_transactions = threading.Lock()

    def observe(point, detail):
        if point is Point.TRANSACTION_BEGINS:
            outside_transactions.acquire()
        elif point is Point.TRANSACTION_ENDED:
            outside_transactions.release()
        elif point in STEPS and threading.current_thread() is threading.main_thread():
            if next(steps) == at_step:
                with outside_transactions:
                    os.kill(os.getpid(), how)
            if (point, detail) == (Point.DRIVER_ANSWERED, "create_volume") and failures:
                raise failures.pop()

    with VolumeManager.from_config(path) as manager:
        manager.refresh()
        # One that was paused may find that its work was undone meanwhile.
        with hooks.observing(observe), contextlib.suppress(errors.Conflict, errors.CreateFailed, errors.BackendError):
            (OPERATIONS | OF_SNAPSHOTS)[operation](manager)


def write(volume, data):
    with open(volume.location, "r+b") as file:
        file.write(data)


def is_stopped(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def interrupt_at_each_step(site, operation, how):
    default = {"delete_retention": 3600 if operation in WITH_TRASH else 0}
    manager = site.start(default, a=site.files("a"), b=site.files("b", thin_provisioning=True))
    manager.create_type("thin", {"provisioning:type": "thin"})
    (site.folder / "image").write_bytes(DATA)
    for at_step in range(80):
        old = manager.create_volume(SIZE_GB, name="old", pools=["a"])
        if operation in ("revert", "cascade", *WITH_TRASH):
            write(old, EARLIER)
            manager.create_snapshot(old, "earlier")
        write(old, DATA)
        if operation in ("undelete", "purge"):
            manager.delete_volume(old, cascade=True)
        with running(act, site.path, operation, at_step, how) as (process,):
            eventually(lambda p=process: not p.is_alive() or is_stopped(p))
            ran_through = process.exitcode == 0
            if how == signal.SIGSTOP and not ran_through:
                let_leases_run_out(manager)
                manager.reconcile()
                os.kill(process.pid, signal.SIGCONT)
            process.join(60)
            assert process.exitcode in (0, -signal.SIGKILL)
        let_leases_run_out(manager)
        assert [repair for repair in manager.reconcile() if repair.error] == []
        check_and_clear(site, manager, operation)
        if ran_through:
            return at_step
    raise AssertionError("the operation never ran to its end")


def check_history(manager, volumes):
    """What was done is on record once, and nothing else."""
    for volume in (each for each in volumes if each.status != "error"):
        events = manager.volume_history(volume)
        done = Counter(each.action for each in events)
        assert (events[-1].pool, events[-1].size_gb) == (volume.pool, volume.size_gb)
        assert done["create"] == 1 and set(done.values()) == {1} and "reconcile" not in {e.actor for e in events}
        assert bool(done["revert"]) == (Path(volume.location).read_bytes().rstrip(b"\0") == EARLIER)


def check_and_clear(site, manager, operation):
    assert manager.audit() == []
    for volume in manager.list_volumes(status="trashed"):
        assert manager.get_quota("default").claimed_gb == 0
        manager.undelete_volume(volume)
    volumes = manager.list_volumes()
    placed = [each for each in (*volumes, *manager.list_snapshots()) if each.status != "error"]
    assert {volume.status for volume in placed} <= {"available"}
    ours = ("capacity-pool", "capacity-shared")
    files = {
        str(path): path.stat().st_size for path in site.folder.glob("[ab]/*") if not path.name[1:].startswith(ours)
    }
    assert files == {volume.location: volume.size_bytes for volume in placed}
    held_gb = sum(volume.size_gb for volume in placed)
    assert sum(pool.claimed_gb for pool in manager.list_pools()) == manager.get_quota("default").claimed_gb == held_gb
    names = [each.name for each in placed]
    assert ("old" in names or operation in ("delete", "cascade", "purge")) and names.count("member") in (0, 2)
    for each in placed:
        wanted = {"new": [b""], "earlier": [EARLIER], "old": [DATA, EARLIER] if operation == "revert" else [DATA]}
        assert Path(each.location).read_bytes().rstrip(b"\0") in wanted.get(each.name, [DATA])
        assert operation != "retype" or (each.pool, each.volume_type) in (("a", None), ("b", "thin"))
    check_history(manager, volumes)
    for volume in volumes:
        manager.delete_volume(volume, cascade=True)
    for volume in manager.list_volumes(status="trashed"):
        manager.purge_volume(volume)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "any_site",
    [
        "sqlite",
        on_server("postgresql", pytest.mark.slow),
        on_server("mariadb", pytest.mark.slow, pytest.mark.exhaustive),
    ],
    indirect=True,
)
def test_a_kill_at_any_step_leaves_clean_books(any_site, operation):
    assert interrupt_at_each_step(any_site, operation, signal.SIGKILL) >= STEP_COUNTS[operation]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_a_pause_past_the_lease_at_any_step_leaves_clean_books(site, operation):
    assert interrupt_at_each_step(site, operation, signal.SIGSTOP) >= STEP_COUNTS[operation]


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.exhaustive)], ids=["kill", "pause"]
)
@pytest.mark.parametrize("operation", OF_SNAPSHOTS)
def test_snapshots_clones_and_the_trash_by_copy(site, operation, how):
    assert interrupt_at_each_step(site, operation, how) >= STEP_COUNTS[operation]


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["snapshot", "set", "revert"])
@pytest.mark.parametrize("any_site", [on_server("postgresql")], indirect=True)
def test_snapshots_and_clones_by_reflink(any_site, operation):
    with mounted("xfs", 320, any_site.folder / "a"):
        assert interrupt_at_each_step(any_site, operation, signal.SIGKILL) >= STEP_COUNTS[operation]
