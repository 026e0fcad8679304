"""The adapter under a driver that hangs, dies, lies and leaks."""

import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from capacity import errors
from capacity.drivers.cinder import lock
from capacity.drivers.cinder.records import Records
from capacity.units import GIB
from tests.support import cinder
from tests.support.cinder import create, planned, sized
from tests.support.site import eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder")]
PIN = "correct-horse-9"
ANOTHER_PROCESS = """
import pickle, sys, types
from capacity.drivers.cinder import CinderDriver
options, state_path, volume = pickle.load(sys.stdin.buffer)
driver = CinderDriver("test", types.SimpleNamespace(**options))
driver.state_path = state_path
driver.setup()
driver.extend_volume(volume)
"""


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="module")
def driver(shelf, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    python = cinder.python_with(Path(cinder.__file__).with_name("shelf_driver.py"), state / "venv")
    options = {"shelf_path": shelf, "shelf_pin": PIN}
    with cinder.adapter("shelf_driver.ShelfDriver", state, options, cinder_python=python) as driver:
        yield driver


@pytest.fixture
def volume(driver):
    yield (volume := create(driver, pool="thick"))
    driver.delete_volume(volume)


def file(shelf, volume):
    return shelf / volume.pool / volume.location


def helper(shelf):
    """The id of the command that the driver hangs in."""
    pid = int(eventually(lambda: (shelf / "helper").exists() and (shelf / "helper").read_text()))
    (shelf / "helper").unlink()
    return pid


def runs(pid):
    return Path(f"/proc/{pid}").exists()


def test_the_child_has_nothing_of_ours_and_no_secret_in_sight(shelf, driver, volume):
    worker = Path("/proc", (shelf / "worker").read_text())
    assert "cinder.volume.driver" in (modules := (shelf / "modules").read_text().split())
    assert not [name for name in modules if name.split(".")[0] == "capacity"]
    assert PIN.encode() not in (worker / "cmdline").read_bytes() + (worker / "environ").read_bytes()
    kept = [path for path in (driver.state_path / "cinder").rglob("*") if path.is_file()]
    assert kept and not any(PIN.encode() in path.read_bytes() for path in kept)
    assert (driver.state_path / "cinder/test/records.sqlite").stat().st_mode & 0o077 == 0
    assert driver.get_capacity_info()["thick"].capabilities == {"vendor_name": "Shelves", "multiattach": False}


def test_a_create_that_died_halfway_is_made_anew_and_a_finished_one_never(shelf, driver):
    volume = replace(planned(2, "thick"), extra_specs={"label": "gold"})
    (shelf / "create_volume").write_text("die")
    with pytest.raises(errors.OutcomeUnknown, match="died"):
        driver.create_volume(volume)
    assert driver.list_volumes("thick") == []
    made = replace(volume, location=driver.create_volume(volume))
    with file(shelf, made).open("r+b") as data:
        assert data.read(4) == b"gold"
        data.write(b"mine")
    driver.create_volume(volume)
    with file(shelf, made).open("rb") as data:
        assert (data.read(8), data.seek(0, os.SEEK_END)) == (b"goldmine", 2 * GIB)
    driver.delete_volume(volume)


def test_a_hung_driver_is_killed_with_its_commands_and_holds_up_no_report(shelf, driver, volume):
    (shelf / "extend_volume").write_text("hang")
    with cinder.setting(driver, command_timeout=4), ThreadPoolExecutor(1) as thread:
        extend = thread.submit(driver.extend_volume, sized(volume, 3))
        pid = helper(shelf)
        assert driver.get_capacity_info()["thick"].provisioned_gb == 3
        with pytest.raises(errors.OutcomeUnknown, match="killed after 4 s"):
            extend.result()
    eventually(lambda: not runs(pid))
    driver.extend_volume(sized(volume, 2))
    assert file(shelf, volume).stat().st_size == 3 * GIB


def test_a_killed_caller_keeps_the_lock_until_its_commands_have_ended(shelf, driver, volume):
    (shelf / "extend_volume").write_text("hang")
    records = Records(driver.state_path / "cinder" / "test")
    with subprocess.Popen([sys.executable, "-c", ANOTHER_PROCESS], stdin=subprocess.PIPE) as caller:
        caller.stdin.write(pickle.dumps((dict(driver.conf), driver.state_path, sized(volume, 3))))
        caller.stdin.close()
        pid = helper(shelf)
        keeper = int(Path("/proc", (shelf / "worker").read_text(), "stat").read_text().rpartition(")")[2].split()[1])
        # So that it can't end them yet.
        os.kill(keeper, signal.SIGSTOP)
        caller.kill()
    try:
        with pytest.raises(errors.BackendError, match="has held"), lock.held(records.lock_path, 0.1):
            pass
        assert runs(pid)
    finally:
        os.kill(keeper, signal.SIGCONT)
    with lock.held(records.lock_path, 60):
        assert not runs(pid)
    driver.extend_volume(sized(volume, 2))
    assert file(shelf, volume).stat().st_size == 3 * GIB


def test_a_child_that_died_while_idle_fails_no_call(shelf, driver, volume):
    worker = int((shelf / "worker").read_text())
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not runs(worker))
    driver.extend_volume(sized(volume, 2))
    assert file(shelf, volume).stat().st_size == 2 * GIB


def test_a_delete_counts_only_when_the_name_is_gone_and_spares_what_is_in_use(shelf, driver, volume):
    (shelf / "delete_volume").write_text("pretend")
    with pytest.raises(errors.BackendError, match="still on the storage"):
        driver.delete_volume(volume)
    (mark := shelf / f"{volume.location}.open").touch()
    with pytest.raises(errors.VolumeInUse, match="host attached"):
        driver.delete_volume(volume)
    mark.unlink()
    snapshot = cinder.snapshot(driver, volume)
    with pytest.raises(errors.VolumeInUse, match=f"has the snapshot {snapshot.location}"):
        driver.delete_volume(volume)
    driver.delete_volume(snapshot)
    assert file(shelf, volume).exists()


def test_a_volume_that_older_records_lack_is_neither_made_anew_nor_deleted(shelf, driver):
    path = driver.state_path / "cinder/test/records.sqlite"
    older, volume = path.read_bytes(), create(driver, pool="thick")
    newer = path.read_bytes()
    path.write_bytes(older)
    for call in (driver.create_volume, driver.delete_volume):
        with pytest.raises(errors.BackendError, match="not on record as this volume"):
            call(replace(volume, location=None))
    assert file(shelf, volume).exists()
    path.write_bytes(newer)
    driver.delete_volume(volume)


def test_doubtful_figures_make_a_pool_fuller(driver, volume):
    def figures(pool):
        info = driver.get_capacity_info()[pool]
        return info.provisioned_gb, info.available_gb, info.unbacked_gb

    made = [cinder.snapshot(driver, volume), create(driver, 2, "thin"), create(driver, 3, "vague")]
    made.append(create(driver, 4, "lazy"))
    assert figures("lazy") == (4, 6, 4)
    assert figures("thick") == (2, 8, 1)
    assert figures("thin") == (6, 6, 0)
    assert "needs total_capacity_gb" in str(driver.get_capacity_info()["vague"])
    with cinder.setting(driver, total_capacity_gb=20, cinder_store="array"):
        assert figures("vague") == (3, 17, 0)
        assert len({each.store_id for each in driver.get_capacity_info().values()}) == 1
    for each in made:
        driver.delete_volume(each)


def test_a_clone_that_the_driver_lacks_leaves_nothing(driver, volume):
    with pytest.raises(errors.CopyInstead):
        cinder.clone(driver, volume)
    assert [each.location for each in driver.list_volumes("thick")] == [volume.location]


def test_a_mapping_keeps_its_passwords_and_serves_two_holders_on_one_host(shelf, driver, volume):
    first, second = ({"initiator": "iqn.one", "mountpoint": each} for each in ("/dev/vdb", "/dev/vdc"))
    info = driver.connect_volume(volume, first)
    assert (info["kind"], info["data"]["auth_password"]) == ("iscsi", (shelf / "chap").read_text())
    driver.close()
    driver.setup()
    assert driver.connect_volume(volume, second) == info
    driver.disconnect_volume(volume, first)
    assert list(shelf.glob("*@iqn.one"))
    driver.disconnect_volume(volume, second)
    assert not list(shelf.glob("*@iqn.one"))


def test_errors_and_logs_hold_no_password(shelf, driver, volume, caplog):
    caplog.set_level(logging.DEBUG)
    (shelf / "delete_volume").write_text("fail")
    with pytest.raises(errors.BackendError, match=r"refused for \*\*\*$"):
        driver.delete_volume(volume)
    (shelf / "create_export").write_text("leak")
    with pytest.raises(errors.BackendError, match=r"won't take \*\*\*$"):
        driver.connect_volume(volume, {"initiator": "iqn.one"})
    driver.disconnect_volume(volume, {"initiator": "iqn.one"})
    assert PIN not in caplog.text and (shelf / "chap").read_text() not in caplog.text


@pytest.mark.parametrize("whole_folder", [False, True])
def test_restored_records_let_nothing_pass_for_garbage_and_still_unmap(shelf, driver, volume, tmp_path, whole_folder):
    folder, host = driver.state_path / "cinder/test", {"initiator": "iqn.one"}
    driver.adopt_volume(replace(volume, tags={**volume.tags, "trashed": "a-delete"}))
    made = planned(pool="thick")
    (shelf / "create_volume").write_text("die")
    with pytest.raises(errors.OutcomeUnknown):
        driver.create_volume(replace(made, tags={**made.tags, "unfinished": "1"}))
    assert ["trashed" in each.tags for each in driver.list_volumes("thick")] == [True]
    backup = shutil.copytree(folder, tmp_path / "backup")

    made = replace(made, location=driver.create_volume(made))
    driver.adopt_volume(made)
    driver.adopt_volume(volume)
    driver.connect_volume(volume, host)
    if whole_folder:
        shutil.copytree(backup, folder, dirs_exist_ok=True)
    else:
        shutil.copy(backup / "records.sqlite", folder)
    listed = {each.location: each.tags for each in driver.list_volumes("thick")}
    assert listed == {volume.location: volume.tags, made.location: {}}
    with pytest.raises(errors.BackendError, match="other tags"):
        driver.delete_volume(made)
    driver.adopt_volume(made)
    driver.disconnect_volume(volume, host)
    assert not list(shelf.glob("*@iqn.one"))
    driver.delete_volume(made)


def test_a_snapshot_takes_in_what_the_volume_grew_by_on_the_storage(shelf, driver, volume):
    os.truncate(file(shelf, volume), 3 * GIB)
    snapshot = cinder.snapshot(driver, sized(volume, 3))
    assert (shelf / snapshot.location).read_text().endswith(" 3 GB")
    driver.delete_volume(snapshot)


def test_an_extend_that_a_proxy_gave_up_on_may_still_land(shelf, driver, volume):
    (shelf / "extend_volume").write_text("proxy")
    with pytest.raises(errors.OutcomeUnknown):
        driver.extend_volume(sized(volume, 2))
    with pytest.raises(errors.BackendError, match="would shrink it by landing after this one"):
        driver.extend_volume(sized(volume, 5))


def test_a_connector_that_lacks_a_key_is_refused_and_leaves_nothing(driver, volume):
    with pytest.raises(errors.InvalidRequest, match="initiator"):
        driver.connect_volume(volume, {"host": "one", "key": "Shelves"})
    assert not driver.is_in_use(volume)
    assert driver.get_capacity_info()["thick"].capabilities["vendor_name"] == "Shelves"


def test_a_mapping_whose_removal_failed_does_not_keep_itself(shelf, driver, volume):
    host = {"host": "one", "initiator": "iqn.one"}
    driver.connect_volume(volume, host)
    assert driver.is_in_use(volume)
    (shelf / "terminate_connection").write_text("fail")
    with pytest.raises(errors.BackendError):
        driver.disconnect_volume(volume, host)
    assert not driver.is_in_use(volume)
    with pytest.raises(errors.VolumeInUse, match="is mapped to one"):
        driver.delete_volume(volume)
    driver.disconnect_volume(volume, host)
