import contextlib
import hashlib
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import mock
import pytest

from capacity import errors
from capacity.backends import copying
from capacity.backends.checksum import Checksum
from capacity.drivers.file import FileDriver, streams
from capacity.testing import SimulatedDriver
from capacity.units import MIB
from tests.support.site import at_once, claimed, eventually, in_mid_call, sql

DATA = random.Random(1).randbytes(10_000)


@pytest.fixture
def two(any_site):
    """A manager, and a volume of 40 with data on the first of two pools."""
    manager = any_site.start(a=100, b=100)
    volume = manager.create_volume(40, pools=["a"])
    any_site.storage("a").write_data(volume.backend_name, DATA, 5 * MIB)
    return manager, volume


def data_of(site, volume):
    return site.storage(volume.pool).read_data(volume.backend_name, len(DATA), 5 * MIB)


@pytest.fixture
def files(site):
    manager = site.start(a=site.files("a"), b=site.files("b", thin_provisioning=True))
    volume = manager.create_volume(16 / 1024, pools=["a"])
    with open(volume.location, "r+b") as file:
        for offset in (0, 3 * MIB - 5000, 16 * MIB - len(DATA)):
            file.seek(offset)
            file.write(DATA)
    return manager, volume


def test_a_move_keeps_data_and_holes_and_shows_progress(files):
    manager, volume = files
    content, seen = Path(volume.location).read_bytes(), []
    moved = manager.move_volume(volume, "b", progress=lambda *args: seen.append(args))
    assert Path(moved.location).read_bytes() == content
    assert os.stat(moved.location).st_blocks * 512 < 100_000
    assert not os.path.exists(volume.location)
    assert seen == sorted(seen)
    assert seen[-1] == (volume.id, volume.size_bytes, volume.size_bytes)
    assert Path(manager.move_volume(volume).location).read_bytes() == content


def test_a_rate_limit_paces_the_bytes_read(files):
    manager, volume = files
    clock = mock.Mock(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    with mock.patch.object(copying, "time", clock):
        wait = copying.throttle(2)
        for _ in range(16):
            wait(MIB)
        assert clock.now == pytest.approx(8)
        manager.move_volume(volume, "b", rate_limit_mb=2)
    # At least the four chunks with data, once copied and twice verified.
    assert clock.now >= 8 + 6


def test_a_writer_during_the_copy_stops_the_move_and_keeps_its_write(files):
    manager, volume = files
    writers = []

    def start_writer(*_):
        if not writers:
            script = "import sys; open(sys.argv[1], 'r+b').write(b'late')"
            writers.append(subprocess.Popen([sys.executable, "-c", script, volume.location]))
            eventually(lambda: writers[0].poll() is not None or "BREAK" in Path("/proc/locks").read_text())

    with pytest.raises(errors.VolumeInUse):
        manager.move_volume(volume, "b", progress=start_writer)
    assert writers[0].wait(60) == 0
    assert Path(manager.get_volume(volume).location).read_bytes()[:4] == b"late"
    assert (claimed(manager)["b"], manager.audit()) == (0, [])


def test_a_write_that_no_fence_sees_is_caught_by_the_checksum(site):
    manager = site.start(a=100, b=100)
    volume = manager.create_volume(1, pools=["a"])
    written = []

    def write_once(_, done, total):
        if done >= total // 3 and not written:
            written.append(site.storage("a").write_data(volume.backend_name, b"late"))

    with mock.patch.object(SimulatedDriver, "fence_volume", lambda *_: contextlib.nullcontext(lambda: True)):
        with pytest.raises(errors.VolumeInUse, match="written to"):
            manager.move_volume(volume, "b", progress=write_once)
    assert claimed(manager) == {"a": 1, "b": 0}


def test_a_target_that_takes_no_bytes_fails_the_move(files):
    manager, volume = files
    stuck = mock.patch.object(streams.Writer, "write", side_effect=[0, 0, AssertionError("it goes on trying")])
    with stuck, pytest.raises(errors.BackendError, match="took no bytes"):
        manager.move_volume(volume, "b")
    assert claimed(manager)["b"] == 0


def test_a_corrupt_copy_is_thrown_away(site):
    manager, b = site.start(a=100, b=100), site.storage("b")
    volume = manager.create_volume(1, pools=["a"])
    with pytest.raises(errors.BackendError, match="checksum"):
        manager.move_volume(volume, "b", progress=lambda *_: b.write_data(b.volumes()[0].backend_name, b"rot"))
    assert (manager.get_volume(volume).pool, b.volumes()) == ("a", [])


def test_a_moving_volume_is_charged_on_both_pools_and_once_to_its_tenant(any_site, two):
    manager, volume = two
    manager.set_quota("default", gb=40)
    with in_mid_call(any_site.storage("b"), "open_volume", "before", lambda: manager.move_volume(volume, "b")) as moved:
        assert (claimed(manager), manager.get_quota("default").claimed_gb) == ({"a": 40, "b": 40}, 40)
        for refused in (manager.delete_volume, manager.connection_info, lambda v: manager.attach_volume(v, "vm")):
            with pytest.raises(errors.Conflict, match="moving"):
                refused(volume)
    assert data_of(any_site, moved.result()) == DATA
    assert (claimed(manager), manager.get_quota("default").claimed_gb, manager.audit()) == ({"a": 0, "b": 40}, 40, [])


@pytest.mark.parametrize(("pool", "call"), [("b", "create_volume"), ("b", "open_volume"), ("a", "fence_volume")])
def test_a_failure_before_the_switch_leaves_the_volume_where_it_was(any_site, two, pool, call):
    manager, volume = two
    any_site.storage(pool).fail(call, error="crash", when="after")
    with pytest.raises(errors.BackendError):
        manager.move_volume(volume, "b")
    assert (claimed(manager), any_site.storage("b").volumes()) == ({"a": 40, "b": 0}, [])
    assert data_of(any_site, manager.get_volume(volume)) == DATA


def test_a_failure_after_the_switch_leaves_the_source_for_reconcile(any_site, two):
    manager, volume = two
    any_site.storage("a").fail("delete_volume")
    moved = manager.move_volume(volume, "b")
    assert (moved.pool, moved.status, claimed(manager)) == ("b", "available", {"a": 40, "b": 40})
    manager.reconcile()
    assert (claimed(manager), any_site.storage("a").volumes(), data_of(any_site, moved)) == (
        {"a": 0, "b": 40},
        [],
        DATA,
    )


@pytest.mark.parametrize("error", ["in_use", "error", "timeout"])
def test_a_source_that_was_written_to_after_the_switch_is_kept(any_site, two, error):
    (manager, volume), a = two, any_site.storage("a")
    a.fail("delete_volume", error=error)
    manager.move_volume(volume, "b")
    a.write_data(volume.backend_name, b"late")
    assert "written to" in manager.reconcile()[0].error
    assert [finding.code for finding in manager.audit()] == ["diverged"]
    a.remove(volume.backend_name)
    manager.reconcile()
    assert (claimed(manager), manager.audit()) == ({"a": 0, "b": 40}, [])


@pytest.mark.parametrize("written_since", [False, True])
def test_a_source_is_compared_with_a_digest_of_the_older_form_too(site, written_since):
    manager, storage, data = site.start(a=1, b=1), site.storage("a"), random.randbytes(2 * MIB)
    volume = manager.create_volume(8 / 1024, pools=["a"])
    storage.write_data(volume.backend_name, data, MIB)
    storage.fail("delete_volume")
    manager.move_volume(volume, "b")
    older = hashlib.sha256(MIB.to_bytes(8) + data[:MIB] + (2 * MIB).to_bytes(8) + data[MIB:]).hexdigest()
    sql(manager, f"UPDATE claims SET digest = '{older}' WHERE state = 'retiring'")
    if written_since:
        storage.write_data(volume.backend_name, b"late")
    manager.reconcile()
    assert len(storage.volumes()) == written_since


def test_a_digest_stays_as_ledgers_have_stored_it():
    chunks = [(number * MIB, bytes([number + 1]) * 10) for number in range(6)]
    with Checksum() as checksum:
        for each in chunks:
            checksum.add(*each)
    lanes = (b"".join(offset.to_bytes(8) + chunk for offset, chunk in chunks[lane::4]) for lane in range(4))
    whole = hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in lanes))
    assert checksum.digest() == "4x:" + whole.hexdigest()[:61]


def test_the_source_is_kept_if_the_target_has_vanished(any_site, two):
    manager, volume = two
    any_site.storage("a").fail("delete_volume")
    any_site.storage("b").remove(manager.move_volume(volume, "b").backend_name)
    manager.reconcile()
    assert data_of(any_site, volume) == DATA
    assert [finding.code for finding in manager.audit()] == ["only_copy"]


def test_a_volume_is_moved_only_if_known_or_assumed_to_be_idle(site):
    manager, a = site.start(a=100, b=100), site.storage("a")
    volume = manager.create_volume(1, pools=["a"])
    a.set_in_use(volume.backend_name, True)
    with pytest.raises(errors.VolumeInUse, match="open"):
        manager.move_volume(volume, "b", assume_idle=True)
    a.set_in_use(volume.backend_name, None)
    with pytest.raises(errors.VolumeInUse, match="can't tell"):
        manager.move_volume(volume, "b")
    assert manager.move_volume(volume, "b", assume_idle=True).pool == "b"


def test_a_volume_that_was_grown_behind_our_back_is_not_cut_short(files):
    manager, volume = files
    os.truncate(volume.location, volume.size_bytes + MIB)
    with pytest.raises(errors.BackendError, match="larger than the ledger says"):
        manager.move_volume(volume, "b")
    assert os.path.exists(volume.location)


def test_moving_out_of_a_nearly_full_pool_needs_room_only_on_the_target(site):
    manager = site.start(a=1050, b=5000)
    assert manager.move_volume(manager.create_volume(1000, pools=["a"]), "b").pool == "b"


def test_a_larger_step_on_the_target_is_charged(site):
    manager = site.start(a=10, b={"size_gb": 10, "step_mb": 1024})
    volume = manager.create_volume(0.5, pools=["a"])
    manager.set_quota("default", gb=0.75)
    with pytest.raises(errors.QuotaExceeded):
        manager.move_volume(volume, "b")
    manager.set_quota("default", gb=1)
    assert manager.move_volume(volume, "b").size_gb == 1
    assert (manager.get_quota("default").claimed_gb, manager.audit()) == (1, [])


def test_simultaneous_moves_take_only_the_room_that_there_is(any_site):
    manager = any_site.start(a=3000, b=1800)
    volumes = [manager.create_volume(500, pools=["a"]) for _ in range(6)]
    results = at_once(*(lambda v=v, m=any_site.manager(): m.move_volume(v, "b") for v in volumes))  # noqa: B008
    assert sum(isinstance(result, errors.NoValidPool) for result in results) == 3
    assert claimed(manager) == {"a": 1500, "b": 1500}


def test_the_old_copy_of_a_deleted_volume_gives_way_to_a_new_request(any_site, two):
    manager, volume = two
    any_site.storage("a").fail("delete_volume", error="in_use")
    manager.delete_volume(manager.move_volume(volume, "b"))
    assert manager.create_volume(100, pools=["a"])


def test_forgetting_a_moves_target_pool_leaves_its_source_to_be_adopted(any_site, two):
    manager, volume = two
    any_site.storage("a").fail("delete_volume")
    manager.move_volume(volume, "b")
    any_site.close()
    manager = any_site.start(a=100)
    assert manager.forget_pool("b", force=True) == [volume.id]
    assert [(finding.code, finding.backend_name) for finding in manager.audit()] == [("unknown", volume.backend_name)]
    again = manager.adopt_volume("a", volume.backend_name)
    assert (again.id, data_of(any_site, again), claimed(manager)) == (volume.id, DATA, {"a": 40})


def test_forgetting_a_volume_in_an_interrupted_move_removes_the_partial_copy(any_site, two):
    manager, volume = two
    with pytest.raises(KeyboardInterrupt):
        manager.move_volume(volume, "b", progress=mock.Mock(side_effect=KeyboardInterrupt))
    manager.forget_volume(volume)
    assert (any_site.storage("b").volumes(), data_of(any_site, volume)) == ([], DATA)


def test_a_target_that_cannot_be_written_fails_that_move_and_not_the_drain(files):
    manager, volume = files
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def lower_the_largest_file_size(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (15 * MIB, before[1]))

    try:
        (result,) = manager.drain_pool("a", progress=lower_the_largest_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (result.outcome, manager.get_volume(volume).pool, manager.audit()) == ("failed", "a", [])


def test_the_cleanup_of_a_failed_move_hands_the_driver_the_targets_location(site):
    manager = site.start(a=site.files("a"), b=site.files("b"))
    volume = manager.create_volume(1 / 1024, pools="a")
    delete = mock.patch.object(FileDriver, "delete_volume", autospec=True, side_effect=FileDriver.delete_volume)
    with delete as calls, pytest.raises(ZeroDivisionError):
        manager.move_volume(volume, "b", progress=lambda *_: 1 / 0)
    ((_, target),) = (call.args for call in calls.call_args_list)
    assert target.location == str(site.folder / "b" / target.backend_name)


def test_the_cleanup_after_a_failed_switch_gets_the_location_that_the_retagging_gave(site):
    manager = site.start(a=site.files("a"), b=site.files("b"))
    volume = manager.create_volume(1 / 1024, pools="a")
    delete = mock.patch.object(FileDriver, "delete_volume", autospec=True, side_effect=FileDriver.delete_volume)
    with (
        delete as calls,
        mock.patch.object(FileDriver, "adopt_volume", return_value="elsewhere") as retag,
        mock.patch.object(FileDriver, "fence_volume", lambda *_: contextlib.nullcontext(lambda: not retag.called)),
        pytest.raises(errors.VolumeInUse),
    ):
        manager.move_volume(volume, "b")
    assert [call.args[1].location for call in calls.call_args_list] == ["elsewhere"]
