import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mock
import pytest

from capacity import CapacityInfo, errors
from capacity.hooks import Point
from capacity.manager import admin
from capacity.pools import follow_ups, reporter
from capacity.testing import SimulatedDriver
from tests.support import drivers
from tests.support.faults import skipping
from tests.support.site import claimed, eventually, fill, in_mid_call, sql


@pytest.fixture
def only_when_asked():
    """No report counts as old before a refusal, however slow the machine."""
    with mock.patch.object(reporter, "RECENT_S", 3600):
        yield


def test_the_first_request_asks_the_backend_and_listing_volumes_does_not(site):
    manager = site.start(a=10)
    assert (manager.list_volumes(), site.storage("a").calls["setup"]) == ([], 0)
    assert manager.create_volume(10).pool == "a"


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_report_during_a_slow_create_neither_frees_nor_doubles_it(any_site, when):
    manager = any_site.start(a=100)
    with in_mid_call(any_site.storage("a"), "create_volume", when, lambda: manager.create_volume(80)):
        assert manager.refresh()[0].room_gb == 20
        with pytest.raises(errors.NoValidPool):
            manager.create_volume(80)


@pytest.mark.parametrize("when", ["before", "after"])
def test_work_that_ends_during_a_slow_report_is_counted_once(any_site, when):
    slow, busy = any_site.start(a=100), any_site.manager()
    old, grown = busy.create_volume(30), busy.create_volume(10)
    busy.list_pools()
    with skipping(Point.REPORTING_AFTER_WORK):
        with in_mid_call(any_site.storage("a"), "get_capacity_info", when, slow.refresh) as report:
            busy.create_volume(5)
            busy.delete_volume(old)
            busy.extend_volume(grown, 50)
    assert report.result()[0].room_gb == 45


def test_an_unused_claim_does_not_hide_outside_use(site):
    manager = site.start(a=100)
    manager.claim(50)
    site.storage("a").put("theirs", 30)
    assert manager.refresh()[0].room_gb == 20


def test_a_report_that_began_before_the_stored_one_is_dropped(any_site):
    slow, quick = any_site.start(a=100), any_site.manager()
    slow.refresh()
    with in_mid_call(any_site.storage("a"), "get_capacity_info", "after", slow.refresh) as report:
        any_site.storage("a").put("theirs", 30)
        quick.refresh()
    assert report.result()[0].room_gb == 70


def test_lagging_figures_do_not_give_a_burst_the_same_space_twice(any_site):
    any_site.storage("a").put("theirs", 50)
    assert fill(any_site.start(a={"size_gb": 100, "age_s": 5}), 10) == 50


def test_space_is_usable_everywhere_the_moment_a_delete_returns(any_site, only_when_asked):
    first, second = any_site.start(a={"size_gb": 100, "thin_provisioning": True}), any_site.manager()
    volume = first.create_volume(100)
    any_site.storage("a").write(volume.backend_name, 100)
    assert second.refresh()[0].room_gb == 0
    with skipping(Point.REPORTING_AFTER_WORK):
        first.delete_volume(volume)
    assert second.create_volume(100).status == "available"


def test_space_that_someone_else_freed_is_found_before_a_refusal(site):
    site.storage("a").put("theirs", 100)
    manager = site.start(a=100)
    manager.refresh()
    site.storage("a").remove("theirs")
    with mock.patch.object(reporter, "RECENT_S", 0):
        assert manager.create_volume(100)


def test_a_storm_of_refusals_asks_the_backend_once(site, only_when_asked):
    manager = site.start(a=1)
    for _ in range(20):
        with pytest.raises(errors.NoValidPool):
            manager.create_volume(2)
    assert site.storage("a").calls["get_capacity_info"] == 1


def test_a_report_is_taken_again_once_it_is_older_than_the_interval(site):
    manager = site.start(a={"size_gb": 100, "report_interval": 0.1})
    manager.list_pools()
    site.storage("a").put("theirs", 30)
    eventually(lambda: manager.list_pools()[0].room_gb == 70)


def test_a_backend_that_stops_answering_is_down_alone_until_it_answers(site):
    manager, a = site.start(a={"size_gb": 900, "report_timeout": 1}, b=200), site.storage("a")
    manager.refresh()
    with a.pause("get_capacity_info"):
        manager.refresh()
        assert manager.create_volume(10).pool == "b"
        with pytest.raises(errors.NoValidPool, match=r"a: .*did not answer within 1 s"):
            manager.create_volume(500)
        assert a.calls["get_capacity_info"] == 2
    eventually(lambda: manager.refresh()[0].state == "up")
    assert manager.create_volume(500).pool == "a"


def test_a_new_process_does_not_wait_for_a_backend_that_is_known_to_hang(site):
    a = site.storage("a")
    with a.pause("get_capacity_info"), a.pause("get_capacity_info") as second:
        site.start(a={"size_gb": 900, "report_timeout": 1}, b=200).refresh()
        patient = site.start(a={"size_gb": 900, "report_timeout": 1000}, b=200)
        assert patient.create_volume(10).pool == "b"
        second.wait_reached()
    eventually(lambda: patient.get_pool("a").state == "up")


def test_a_backend_that_answers_late_is_up_at_the_next_look(site):
    a, real = site.storage("a"), SimulatedDriver.get_capacity_info
    with a.pause("get_capacity_info"), a.pause("get_capacity_info") as second:
        site.start(a={"size_gb": 9, "report_timeout": 0.1}).refresh()
        manager = site.start(a={"size_gb": 9, "report_timeout": 1000})
        assert manager.get_pool("a").state == "down"
        second.wait_reached()
        asked_again = threading.Event()
        slow = mock.patch.object(
            SimulatedDriver, "get_capacity_info", lambda d: (asked_again.set(), time.sleep(0.3), real(d))[2]
        )
        with slow:
            second.resume()
            assert asked_again.wait(60)
            assert manager.get_pool("a").state == "up"


def test_a_failed_report_takes_the_pool_down_but_not_the_create_before_it(any_site):
    manager, other = any_site.start(a=10), any_site.manager()
    for each in (manager, other):
        each.refresh()
    any_site.storage("a").fail("get_capacity_info", error="crash")
    assert manager.create_volume(1).status == "available"
    assert [each.get_pool("a").state for each in (manager, other)] == ["down", "down"]
    other.refresh()
    assert manager.get_pool("a").state == "up"


def test_one_pool_of_a_backend_can_be_down_or_missing(site):
    manager = site.start(a={"size_gb": 10, "pools": "x, y, z"})
    volume = manager.create_volume(1, pools=["a#z"])
    site.storage("a").fail("get_capacity_info", pool="x", times=None)
    fewer = site.start(a={"size_gb": 10, "pools": "x, y"})
    assert {pool.name: pool.state for pool in fewer.list_pools()} == {"a#x": "down", "a#y": "up", "a#z": "down"}
    assert fewer.get_volume(volume).pool == "a#z"


def test_a_driver_that_cannot_be_imported_takes_down_only_its_backend(site):
    manager = site.start(a=10, b={"volume_driver": "no.such.Driver"}, c=10)
    assert {manager.create_volume(10).pool for _ in range(2)} == {"a", "c"}
    assert (manager.get_pool("b").state, "can't be imported" in manager.get_pool("b").reason) == ("down", True)
    (problem,) = admin.check_config(manager.config)
    assert "no.such.Driver" in problem


@pytest.mark.parametrize("call", ["setup", "get_capacity_info"])
def test_a_process_without_rights_does_not_take_the_pool_from_the_others(site, call):
    allowed, denied = site.start(a=10), site.manager()
    allowed.refresh()
    with mock.patch.object(SimulatedDriver, call, side_effect=PermissionError("no")):
        assert denied.get_pool("a").state == "down"
    assert allowed.get_pool("a").state == "up"


def test_other_storage_under_a_pools_name_is_not_used(any_site):
    manager, a = any_site.start(a=10), any_site.storage("a")
    volume = manager.create_volume(1)
    a.set_pool_id("impostor")
    late = any_site.manager()
    with pytest.raises(errors.NoValidPool, match="pinned"):
        late.create_volume(1)
    with pytest.raises(errors.BackendError, match="pinned"):
        late.delete_volume(volume)
    assert (a.calls["delete_volume"], claimed(late)) == (0, {"a": 1})
    a.set_pool_id(None)
    late.delete_volume(volume)


def test_two_sections_on_one_folder_are_not_two_pools(site):
    manager = site.start(a=site.files("a"), b=site.files("a"))
    assert [pool.state for pool in manager.list_pools()] == ["up", "down"]
    assert "same storage as a" in manager.get_pool("b").reason


def test_slow_reports_leave_the_callers_path_and_a_last_one_is_taken_on_close(site):
    real = SimulatedDriver.get_capacity_info

    def slow(driver):
        time.sleep(0.05)
        return real(driver)

    manager, storage = site.start(a=100), site.storage("a")
    with mock.patch.object(SimulatedDriver, "get_capacity_info", slow):
        manager.refresh()
    with storage.pause("get_capacity_info", "after") as gate, ThreadPoolExecutor(1) as thread:
        manager.create_volume(1)
        eventually(lambda: gate.reached)
        # The report after the first is still out, and none of these waits for it or begins another.
        thread.submit(lambda: [manager.create_volume(1) for _ in range(9)]).result(60)
        assert storage.calls["get_capacity_info"] == 2
    manager.close()
    assert storage.calls["get_capacity_info"] == 3
    assert sql(manager, "SELECT provisioned_bytes FROM pools") == [(10 << 30,)]


def test_a_drivers_secret_reaches_no_reason_and_no_log(site, caplog):
    caplog.set_level(logging.DEBUG)
    manager = site.start(a=drivers.section(drivers.Indiscreet, password="hunter2"))
    assert manager.get_pool("a").reason == "RuntimeError: can't log in with ***"
    with mock.patch.object(drivers.Indiscreet, "get_capacity_info", return_value=CapacityInfo(0, 0, 9)):
        manager.refresh()
        failing = mock.patch.object(drivers.Indiscreet, "create_volume", side_effect=RuntimeError("no hunter2"))
        with failing, pytest.raises(errors.CreateFailed, match=r"no \*\*\*") as failure:
            manager.create_volume(1)
    assert "hunter2" not in caplog.text + str(failure.value)


def test_background_mode_reports_and_reconciles_by_itself(site):
    site.write({"claim_lease": 0.1}, "[collector:capacity]\ninterval = 0.1", a=100)
    manager = site.manager(background=True)
    manager.claim(10)
    site.storage("a").put("theirs", 30)
    # Neither of these takes a report or releases a claim itself.
    eventually(lambda: manager.list_work() == [])
    eventually(lambda: sql(manager, "SELECT provisioned_bytes FROM pools") == [(30 << 30,)])


def test_new_settings_reach_a_pool_that_was_down_at_first_contact(site):
    site.start(a={"size_gb": 100, "pools": "x, y"}).refresh()
    site.storage("a").fail("get_capacity_info", pool="y")
    manager = site.start(a={"size_gb": 100, "pools": "x, y", "total_capacity_gb": 50})
    assert [pool.state for pool in manager.list_pools()] == ["up", "down"]
    assert [pool.room_gb for pool in manager.refresh()] == [50, 50]


def test_a_batch_asks_again_the_pools_that_any_of_its_members_could_use(site):
    site.storage("a").put("theirs", 100)
    manager = site.start(a=100, b=100)
    manager.refresh()
    site.storage("a").remove("theirs")
    with mock.patch.object(reporter, "RECENT_S", 0):
        assert [claim.pool for claim in manager.claim([60, {"size_gb": 50, "pools": ["b"]}])] == ["a", "b"]


def test_a_pool_that_is_down_from_the_start_is_shown_with_its_reason(any_site):
    any_site.storage("a").fail("get_capacity_info", pool="y")
    manager = any_site.start(a={"size_gb": 100, "pools": "x, y", "store": "disk"})
    assert [(pool.state, pool.reason) for pool in manager.list_pools()][1] == (
        "down",
        "simulated error in get_capacity_info",
    )
    manager.create_volume(30)
    assert ([pool.room_gb for pool in manager.refresh()], manager.audit()) == ([70, 70], [])


def test_pools_can_be_listed_while_a_report_hangs(site):
    manager = site.start(a={"size_gb": 100, "report_interval": 0.01, "report_timeout": 1000})
    assert manager.list_pools(wait=False)[0].room_gb == 100
    with in_mid_call(site.storage("a"), "get_capacity_info", "before", manager.refresh) as report:
        assert (manager.list_pools(wait=False)[0].room_gb, report.done()) == (100, False)


def test_operations_that_overlap_share_paced_reports_and_the_figures_still_catch_up(site):
    manager = site.start(a=100)
    manager.list_pools()
    with ThreadPoolExecutor(1) as threads, site.storage("a").pause("get_capacity_info", "after") as gate:
        with mock.patch.object(follow_ups, "_QUICK_S", 60), mock.patch.object(follow_ups, "_PATIENCE_S", 600):
            first = threads.submit(manager.create_volume, 10)
            eventually(lambda: gate.reached)
            manager.create_volume(20)
            assert not first.done()
    assert manager.get_pool("a").provisioned_gb == 30
