"""Limits follow the order of events, whatever the time of day does."""

import mock
import pytest

from capacity import errors, uptime
from capacity.hooks import Point
from capacity.pools import reporter
from tests.support.faults import clock_stepped, skipping
from tests.support.site import in_mid_call

STEPS = pytest.mark.parametrize("step_s", [-3600, 3600, 10**7])
THIN = {"size_gb": 1000, "thin_provisioning": True, "total_capacity_gb": 100}


@STEPS
def test_outside_use_that_comes_after_a_step_is_seen(site, step_s):
    manager = site.start(a=THIN)
    manager.delete_volume(manager.create_volume(80))
    site.storage("a").put("theirs", 80)
    with clock_stepped(step_s):
        assert site.manager().refresh()[0].room_gb == 20


@STEPS
def test_outside_use_that_goes_after_a_step_is_seen(site, step_s):
    site.storage("a").put("theirs", 50)
    site.start(a=THIN).create_volume(50)
    site.storage("a").remove("theirs")
    with clock_stepped(step_s):
        assert site.manager().refresh()[0].room_gb == 50


@STEPS
def test_a_step_does_not_make_lagging_figures_pass_for_current(site, step_s):
    manager = site.start(a={"size_gb": 100, "age_s": 600})
    with mock.patch("time.time", return_value=0):
        site.storage("a").put("theirs", 50)
    manager.create_volume(40)
    with clock_stepped(step_s):
        assert site.manager().refresh()[0].room_gb == 10


@pytest.mark.parametrize("boot", ["the same", "another"])
def test_only_a_machines_own_uptime_shows_that_lagging_figures_have_caught_up(site, boot):
    manager, real_us, real_id = site.start(a={"size_gb": 100, "age_s": 600}), uptime.now_us, uptime.boot_id()
    with mock.patch("time.time", return_value=0):
        site.storage("a").put("theirs", 30)
        manager.create_volume(40)
        site.storage("a").remove("theirs")
    site.close()
    rooms = []
    for later_s in (601, 1203):
        with mock.patch.object(uptime, "now_us", lambda s=later_s: real_us() + s * 10**6):
            with mock.patch.object(uptime, "boot_id", lambda: real_id if boot == "the same" else "other"):
                rooms.append(site.manager().refresh()[0].room_gb)
    assert rooms == ([60, 60] if boot == "the same" else [30, 60])


@STEPS
def test_work_that_ends_during_a_slow_report_is_counted_once_across_a_step(site, step_s):
    site.storage("a").put("theirs", 50)
    slow, busy = site.start(a=100), site.manager()
    for each in (slow, busy):
        each.refresh()
    with skipping(Point.REPORTING_AFTER_WORK), clock_stepped(0):
        with in_mid_call(site.storage("a"), "get_capacity_info", "after", slow.refresh) as report:
            with clock_stepped(step_s):
                busy.create_volume(40)
        assert report.result()[0].room_gb == 10


@STEPS
def test_space_that_a_delete_freed_is_found_at_once_after_a_step(site, step_s):
    first, second = site.start(a={"size_gb": 100, "thin_provisioning": True}), site.manager()
    volume = first.create_volume(100)
    site.storage("a").write(volume.backend_name, 100)
    with mock.patch.object(reporter, "RECENT_S", 3600), skipping(Point.REPORTING_AFTER_WORK):
        with pytest.raises(errors.NoValidPool):
            second.create_volume(1)
        with clock_stepped(step_s):
            first.delete_volume(volume)
            assert second.create_volume(100).status == "available"
