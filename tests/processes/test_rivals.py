import contextlib
import os
import uuid

import pytest

from capacity import VolumeManager, errors
from tests.support.databases import MariaDB, PostgreSQL
from tests.support.processes import CONTEXT, running
from tests.support.site import claimed, eventually, fill, let_leases_run_out


def fill_up(path, barrier, results):
    barrier.wait(120)
    try:
        with VolumeManager.from_config(path) as manager:
            results.put(fill(manager, 1))
    except Exception as error:
        results.put(repr(error))


def test_eight_processes_start_on_an_empty_database_and_take_exactly_what_fits(any_site):
    path = any_site.write(a={"size_gb": 100, "thin_provisioning": True})
    barrier, results = CONTEXT.Barrier(8), CONTEXT.Queue()
    with running(fill_up, path, barrier, results, count=8):
        taken = [results.get(timeout=300) for _ in range(8)]
    assert all(isinstance(each, int) for each in taken), taken
    manager = any_site.manager()
    assert (sum(taken), claimed(manager), len(any_site.storage("a").volumes())) == (100, {"a": 100}, 100)
    assert manager.audit() == []


def churn(path, stop, log):
    """Create and delete until told to stop, noting each volume that was acknowledged and is to stay."""
    with VolumeManager.from_config(path) as manager:
        for number in range(10_000):
            if stop.is_set():
                return
            with contextlib.suppress(errors.LedgerUnavailable, errors.NoValidPool):
                volume = manager.extend_volume(manager.create_volume(1, volume_id=uuid.uuid4()), 2)
                if number % 2:
                    manager.delete_volume(volume)
                else:
                    with open(log, "a") as file:
                        print(volume.id, file=file)


@pytest.mark.servers
@pytest.mark.parametrize("kind", [PostgreSQL, MariaDB])
@pytest.mark.slow
def test_a_database_that_crashes_under_load_loses_no_acknowledged_volume(site, kind):
    log, stop = site.folder / "acknowledged", CONTEXT.Event()
    log.touch()

    def more_are_acknowledged():
        before = os.path.getsize(log)
        eventually(lambda: os.path.getsize(log) > before + 200, 120)

    with kind() as server:
        site.url = server.new_database()
        with running(churn, site.write(a=10_000), stop, log, count=3) as processes:
            for _ in range(2):
                more_are_acknowledged()
                server.stop()
                server.start()
            more_are_acknowledged()
            stop.set()
            for process in processes:
                process.join(120)
            assert [process.exitcode for process in processes] == [0] * 3
        manager = site.manager()
        let_leases_run_out(manager)
        manager.reconcile()
        assert manager.audit() == []
        listed = manager.list_volumes()
        assert set(log.read_text().split()) <= {volume.id for volume in listed if volume.size_gb == 2}
        assert {each.backend_name for each in site.storage("a").volumes()} == {v.backend_name for v in listed}
        site.close()
