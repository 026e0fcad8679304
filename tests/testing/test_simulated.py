import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mock
import pytest

from capacity.errors import BackendError, ConfigError, InvalidRequest, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume
from capacity.testing import SimulatedBackend, SimulatedDriver, make_driver
from capacity.units import GIB


def volume(name, size_gb=10, pool="", **fields):
    return BackendVolume(name, pool, size_gb * GIB, **fields)


def figures(info):
    return info.provisioned_gb, info.allocated_gb, info.available_gb


def names(backend):
    return [each.backend_name for each in backend.volumes()]


@pytest.fixture
def backend(tmp_path):
    return SimulatedBackend(tmp_path / "state", "test")


@pytest.fixture
def start(backend):
    drivers = []

    def start(name="test", **options):
        drivers.append(make_driver(SimulatedDriver, name, state_file=backend.state_file, **options))
        drivers[-1].setup()
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()


def other_process(backend, code):
    prelude = """
import sys
from capacity import BackendVolume, errors
from capacity.testing import SimulatedDriver, make_driver
driver = make_driver(SimulatedDriver, state_file=sys.argv[1])
driver.setup()
"""
    return subprocess.Popen([sys.executable, "-c", prelude + code, backend.state_file])


def test_state_file_is_private_and_in_state_path_by_default(tmp_path):
    driver = make_driver(SimulatedDriver, "fast", state_path=tmp_path / "new")
    driver.setup()
    driver.close()
    assert (tmp_path / "new/simulated-fast.sqlite").stat().st_mode & 0o777 == 0o600


def test_bad_options_and_faults_are_refused(start, backend):
    with pytest.raises(ConfigError, match="no option 'size'"):
        start(size=1)
    with pytest.raises(ConfigError, match="not both"):
        start(pools=["a"], pool_count=2)
    with pytest.raises(ValueError, match="not 'create'"):
        backend.fail("create")


def test_thick_pool_takes_exactly_what_fits(start):
    driver = start()
    driver.create_volume(volume("a", 60))
    for call, refused in ((driver.create_volume, volume("b", 41)), (driver.extend_volume, volume("a", 101))):
        with pytest.raises(BackendError, match="no space"):
            call(refused)
    driver.create_volume(volume("b", 40))
    assert figures(driver.get_capacity_info()) == (100, 100, 0)


def test_thin_pool_uses_only_what_is_written(start, backend):
    driver = start(thin_provisioning=True)
    driver.create_volume(volume("a", 500))
    backend.write("a", 20)
    backend.write("a", 10)
    assert figures(driver.get_capacity_info()) == (500, 30, 70)
    backend.remove("a")
    assert figures(driver.get_capacity_info()) == (0, 0, 100)


def test_changes_made_before_setup_count(start, backend):
    backend.put("theirs", 30, written_gb=5)
    backend.resize(50)
    assert figures(start().get_capacity_info()) == (30, 30, 20)
    assert figures(start(thin_provisioning=True).get_capacity_info()) == (30, 5, 45)


def test_sections_of_one_store_share_its_free_space(start):
    one, two, apart = start("one", store="disk"), start("two", store="disk", pool_count=2), start("apart")
    one.create_volume(volume("a", 60))
    pools = two.get_capacity_info()
    assert {key: figures(info) for key, info in pools.items()} == {"p0": (0, 0, 40), "p1": (0, 0, 40)}
    assert pools["p0"].store_id == one.get_capacity_info().store_id != apart.get_capacity_info().store_id
    with pytest.raises(BackendError, match="no space"):
        two.create_volume(volume("b", 41, "p1"))


def test_renamed_section_can_keep_its_storage(start):
    assert start("new", storage_name="test").get_capacity_info().pool_id == start().get_capacity_info().pool_id


def test_reports_lag_by_their_age(start):
    driver = start(age_s=500)
    driver.create_volume(volume("a"))
    info = driver.get_capacity_info()
    assert (figures(info), info.age_s) == ((0, 0, 100), 500)
    with mock.patch("time.time", return_value=time.time() + 501):
        assert figures(driver.get_capacity_info()) == (10, 10, 90)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        ("error", BackendError),
        ("timeout", OutcomeUnknown),
        ("crash", RuntimeError),
        ("invalid", InvalidRequest),
        ("in_use", VolumeInUse),
    ],
)
@pytest.mark.parametrize(
    ("when", "at_once", "after_landing"), [("before", [], []), ("after", ["a"], ["a"]), ("late", [], ["a"])]
)
def test_fault_raises_and_does_the_work_when_told(start, backend, error, raised, when, at_once, after_landing):
    backend.fail("create_volume", error=error, when=when)
    with pytest.raises(raised):
        start().create_volume(volume("a"))
    assert names(backend) == at_once
    backend.land()
    assert names(backend) == after_landing


def test_fault_lasts_its_times_or_until_healed(start, backend):
    driver = start()
    backend.fail("create_volume", times=2)
    backend.fail("delete_volume", times=None)
    for call in [driver.create_volume] * 2 + [driver.delete_volume] * 3:
        with pytest.raises(BackendError):
            call(volume("a"))
    driver.create_volume(volume("a"))
    backend.heal()
    driver.delete_volume(volume("a"))
    assert backend.calls == {"setup": 1, "create_volume": 3, "delete_volume": 4}


def test_fault_for_one_pool_spares_the_others(start, backend):
    driver = start(pools=["a", "b"])
    backend.fail("get_capacity_info", pool="a")
    backend.fail("create_volume", pool="a")
    driver.create_volume(volume("v", pool="b"))
    with pytest.raises(BackendError):
        driver.create_volume(volume("v", pool="a"))
    report = driver.get_capacity_info()
    assert isinstance(report["a"], BackendError)
    assert figures(report["b"]) == (10, 10, 90)


def test_report_paused_after_its_work_comes_back_stale_and_holds_up_nothing(start, backend):
    driver = start()
    with ThreadPoolExecutor(1) as thread:
        with backend.pause("get_capacity_info", when="after") as gate:
            report = thread.submit(driver.get_capacity_info)
            gate.wait_reached()
            driver.create_volume(volume("a"))
            assert driver.get_capacity_info().provisioned_gb == 10
            assert not report.done()
        assert report.result(30).provisioned_gb == 0


def test_gate_that_nothing_reaches_times_out(backend):
    with pytest.raises(TimeoutError):
        backend.pause("create_volume").wait_reached(0.01)


@pytest.mark.parametrize(("when", "left"), [("before", []), ("after", ["a"])])
def test_process_can_be_killed_at_a_step(backend, when, left):
    gate = backend.pause("create_volume", when)
    process = other_process(backend, "driver.create_volume(BackendVolume('a', '', 1 << 30))")
    try:
        gate.wait_reached()
    finally:
        process.kill()
        process.wait()
    assert names(backend) == left


def test_processes_that_start_together_fill_one_pool_exactly(backend):
    code = """
import contextlib, os
for number in range(50):
    with contextlib.suppress(errors.BackendError):
        driver.create_volume(BackendVolume(f"v{os.getpid()}-{number}", "", 1 << 30))
"""
    processes = [other_process(backend, code) for _ in range(4)]
    assert [process.wait(60) for process in processes] == [0] * 4
    assert (len(backend.volumes()), backend.calls["create_volume"]) == (100, 200)


def test_other_storage_under_the_section_refuses_calls_for_the_first(start, backend):
    driver = start()
    pinned = volume("a", pool_id=driver.get_capacity_info().pool_id)
    backend.set_pool_id("other")
    assert driver.get_capacity_info().pool_id == "other"
    with pytest.raises(BackendError, match="not the storage"):
        driver.delete_volume(pinned)
    backend.set_pool_id(None)
    assert driver.create_volume(pinned) == "test/a"


def test_someone_elses_volume_survives_a_create_and_its_cleanup(start, backend):
    backend.put("a", 1)
    with pytest.raises(BackendError, match="someone else's"):
        start().create_volume(volume("a"))
    with pytest.raises(BackendError, match="someone else's"):
        start().delete_volume(volume("a"))
    assert names(backend) == ["a"]


def test_volume_in_use_is_neither_deleted_nor_fenced(start, backend):
    driver = start()
    driver.create_volume(volume("a"))
    for answer in (False, None, True):
        backend.set_in_use("a", answer)
        assert driver.is_in_use(volume("a")) is answer
    with pytest.raises(VolumeInUse):
        driver.delete_volume(volume("a"))
    with pytest.raises(VolumeInUse), driver.fence_volume(volume("a")):
        pass


def test_write_breaks_a_fence(start, backend):
    driver = start()
    driver.create_volume(volume("a"))
    with driver.fence_volume(volume("a")) as untouched:
        assert untouched()
        backend.write_data("a", b"x")
        assert not untouched()


def test_data_is_sparse_and_holes_can_be_skipped(start, backend):
    driver = start(thin_provisioning=True)
    driver.create_volume(volume("a", 1000))
    backend.write_data("a", b"across", offset=500 * GIB - 3)
    assert backend.read_data("a", 8, offset=500 * GIB - 4) == b"\0across\0"
    with driver.open_volume(volume("a"), "rb") as stream:
        first = stream.seek(0, os.SEEK_DATA)
        assert stream.read(1 << 17).strip(b"\0") == b"across"
        hole = stream.seek(first, os.SEEK_HOLE)
        assert hole - first == driver.get_capacity_info().allocated_gb * GIB == 1 << 17
        with pytest.raises(OSError, match=str(errno.ENXIO)):
            stream.seek(hole, os.SEEK_DATA)
