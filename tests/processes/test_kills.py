"""A process is killed, or paused past its lease, before and after each commit and each driver call."""

import contextlib
import itertools
import os
import signal
import threading
from pathlib import Path

import pytest

from capacity import VolumeManager, errors, hooks
from capacity.hooks import Point
from tests.support.databases import on_server
from tests.support.processes import running
from tests.support.site import eventually, let_leases_run_out

SIZE_GB = 2 / 1024
DATA = b"precious" * 1000
STEPS = (Point.COMMITTED, Point.DRIVER_ANSWERED, Point.CHUNK_READ)
#: How many steps each operation has, so that a change to the core can't thin them out unseen.
STEP_COUNTS = {"create": 3, "reschedule": 8, "extend": 3, "delete": 5, "move": 14}
OPERATIONS = {
    "create": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "reschedule": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "extend": lambda manager: manager.extend_volume("old", 2 * SIZE_GB),
    "delete": lambda manager: manager.delete_volume("old"),
    "move": lambda manager: manager.move_volume("old", "b"),
}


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
            OPERATIONS[operation](manager)


def is_stopped(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def interrupt_at_each_step(site, operation, how):
    manager = site.start(a=site.files("a"), b=site.files("b", thin_provisioning=True))
    for at_step in range(50):
        old = manager.create_volume(SIZE_GB, name="old", pools=["a"])
        with open(old.location, "r+b") as file:
            file.write(DATA)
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


def check_and_clear(site, manager, operation):
    assert manager.audit() == []
    volumes = manager.list_volumes()
    placed = [volume for volume in volumes if volume.status != "error"]
    assert {volume.status for volume in placed} <= {"available"}
    files = {str(path): path.stat().st_size for path in site.folder.glob("[ab]/*") if "capacity-pool" not in path.name}
    assert files == {volume.location: volume.size_bytes for volume in placed}
    assert sum(pool.claimed_gb for pool in manager.list_pools()) == sum(volume.size_gb for volume in placed)
    if operation != "delete":
        assert Path(manager.get_volume("old").location).read_bytes().rstrip(b"\0") == DATA
    for volume in volumes:
        manager.delete_volume(volume)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "any_site", ["sqlite", *(on_server(name, pytest.mark.slow) for name in ("postgresql", "mariadb"))], indirect=True
)
def test_a_kill_at_any_step_leaves_clean_books(any_site, operation):
    assert interrupt_at_each_step(any_site, operation, signal.SIGKILL) >= STEP_COUNTS[operation]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_pause_past_the_lease_at_any_step_leaves_clean_books(site, operation):
    assert interrupt_at_each_step(site, operation, signal.SIGSTOP) >= STEP_COUNTS[operation]
