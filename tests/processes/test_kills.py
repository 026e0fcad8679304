"""A process is killed, or paused past its lease, before and after each commit and each driver call."""

import contextlib
import itertools
import os
import signal
import threading
from pathlib import Path

import mock
import pytest

from capacity import VolumeManager, errors
from capacity.backends import Backend
from capacity.flows import copying
from capacity.ledger.database import Database
from tests.support.processes import running
from tests.support.site import eventually, let_leases_run_out

SIZE_GB = 2 / 1024
DATA = b"precious" * 1000
OPERATIONS = {
    "create": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "reschedule": lambda manager: manager.create_volume(SIZE_GB, name="new"),
    "extend": lambda manager: manager.extend_volume("old", 2 * SIZE_GB),
    "delete": lambda manager: manager.delete_volume("old"),
    "move": lambda manager: manager.move_volume("old", "b"),
}


def act(path, operation, at_step, how):
    steps, failures = itertools.count(), [errors.BackendError("no")] if operation == "reschedule" else []

    def step():
        if threading.current_thread() is threading.main_thread() and next(steps) == at_step:
            # Not while another thread is in a transaction, which would hold SQLite's one lock for the pause.
            with manager._core.db._writer or contextlib.nullcontext():
                os.kill(os.getpid(), how)

    def stepping(owner, name):
        real = getattr(owner, name)

        def wrapper(*args, **kwargs):
            result = real(*args, **kwargs)
            step()
            if "create_volume" in args[1:2] and failures:
                raise failures.pop()
            return result

        return mock.patch.object(owner, name, wrapper)

    with VolumeManager.from_config(path) as manager:
        manager.refresh()
        with stepping(Database, "write"), stepping(Backend, "call"), stepping(copying, "_add"):
            # One that was paused may find that its work was undone meanwhile.
            with contextlib.suppress(errors.Conflict, errors.CreateFailed, errors.BackendError):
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
def test_a_kill_at_any_step_leaves_clean_books(any_site, operation):
    assert interrupt_at_each_step(any_site, operation, signal.SIGKILL) >= 3


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_pause_past_the_lease_at_any_step_leaves_clean_books(site, operation):
    assert interrupt_at_each_step(site, operation, signal.SIGSTOP) >= 3
