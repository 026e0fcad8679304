import contextlib
import subprocess
import sys

import pytest

from capacity import errors
from capacity.ledger import samples
from capacity.ledger.database import Database
from capacity.model.history import Reading
from capacity.units import DAY_US, HOUR_US
from tests.support.history import give_past, let_time_pass
from tests.support.site import at_once, sql

THIN = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 10}


def days_of(site, manager, days, change):
    """Real reports, from a new manager on each day."""
    for day in range(days):
        if day:
            let_time_pass(manager, 24)
        change(day)
        if not day:
            sql(manager, "DELETE FROM samples")
        with contextlib.closing(site.manager()) as cron:
            cron.refresh()
    return site.manager()


def test_commands_from_cron_leave_samples(site):
    manager = site.start(a=100)
    manager.create_volume(10)
    let_time_pass(manager, 24)
    subprocess.run([sys.executable, "-m", "capacity", "--config-file", site.path, "pool", "list"], check=True)
    let_time_pass(manager, 24)
    manager.create_volume(5)
    first, second, now = manager.usage_history("a")
    assert [each.provisioned_gb for each in (first, second, now)] == [0, 10, 15]
    assert (now.total_gb, now.claimed_gb, now.room_gb, now.time) == (100, 15, 85, manager.get_pool("a").reported_at)


def test_rivals_leave_one_sample_an_hour_and_a_pool_that_is_down_none(any_site):
    any_site.storage("b").fail("get_capacity_info", times=None)
    any_site.start(a=100, b=100).close()
    managers = [any_site.manager() for _ in range(3)]
    for _ in range(2):
        assert not any(isinstance(each, Exception) for each in at_once(*(each.refresh for each in managers)))
    rows = sql(managers[0], "SELECT pool_id, slot, time_us FROM samples")
    assert len({pool for pool, _, _ in rows}) == 1 and len(rows) == 2 * len({at // HOUR_US for _, _, at in rows})
    assert managers[0].usage_history("b") == [] and managers[0].forecast("b")[0].note == "it has never reported"
    managers[0].forget_pool("a")
    assert sql(managers[0], "SELECT * FROM samples") == []


def test_samples_are_thinned_and_bounded_and_a_wrong_clock_costs_two(site):
    manager, now_us = site.start(a=1), 20_000 * DAY_US

    def add(tx, times):
        for time_us in times:
            samples.add(tx, {7: Reading(time_us, *[0] * 8)}, time_us)
        return [each.time_us for each in samples.of_pool(tx, 7, now_us)]

    with contextlib.closing(Database(manager.config)) as db:
        db.write(add, range(now_us - 800 * DAY_US, now_us - 10 * DAY_US, DAY_US))
        kept = db.write(add, range(now_us - 10 * DAY_US, now_us + 1, HOUR_US // 2))
        assert kept == sorted({now_us - n * DAY_US for n in range(731)} | {now_us - n * HOUR_US for n in range(192)})
        assert len(set(kept) - set(db.write(add, [now_us + 3650 * DAY_US + HOUR_US]))) <= 2


def test_a_thick_pool_is_full_when_its_room_runs_out(site):
    manager = site.start(a={"size_gb": 100, "reserved_percentage": 10}, idle=50)
    (found, idle) = days_of(site, manager, 5, lambda _: manager.create_volume(2, pools=["a"])).forecast()
    assert (found.pool, found.limited_by, found.gb_per_day) == ("a", "provisioned", pytest.approx(2, rel=0.01))
    assert found.earliest_days <= found.days_until_full == pytest.approx(40, abs=0.1)
    assert idle.days_until_full is None and idle.note.startswith("no growth")


def test_a_thin_pool_is_full_when_its_physical_space_runs_out(site):
    manager = site.start(a=THIN)
    name = manager.create_volume(150).backend_name
    (found,) = days_of(site, manager, 5, lambda day: site.storage("a").write(name, 5 if day else 30)).forecast("a")
    assert (found.limited_by, found.gb_per_day) == (
        "allocated",
        pytest.approx(5, rel=0.01),
    ) and found.days_until_full == pytest.approx(10, abs=0.1)


def test_writes_that_can_never_fill_the_pool_give_no_date(site):
    manager = site.start(a=THIN)
    name = manager.create_volume(80).backend_name
    (found,) = days_of(site, manager, 5, lambda day: site.storage("a").write(name, 5 if day else 30)).forecast("a")
    assert found.days_until_full is None and "all of that can be written" in found.note


def test_pools_of_one_store_run_out_together_unless_a_cap_comes_first(site):
    shared = {"size_gb": 100, "store": "one"}
    manager = site.start(
        busy=shared, idle=shared, capped=shared | {"total_capacity_gb": 10}, roomy=shared | {"total_capacity_gb": 10}
    )
    manager = days_of(
        site, manager, 5, lambda _: [manager.create_volume(1, pools=[name]) for name in ("busy", "capped")]
    )
    days = {each.pool: each.days_until_full for each in manager.forecast()}
    assert days == pytest.approx({"capped": 5, "busy": 45, "idle": 45, "roomy": 45}, abs=0.1)


def test_a_pool_that_is_full_needs_no_history_and_says_why(site):
    manager = site.start(a={"size_gb": 10, "max_volumes": 1}, b=THIN, c=1)
    manager.create_volume(1, pools=["a"]), manager.create_volume(1, pools=["c"])
    site.storage("b").write(manager.create_volume(150).backend_name, 100)
    manager.refresh()
    assert [(each.days_until_full, each.limited_by, each.note) for each in manager.forecast()] == [
        (0, "provisioned", "it is full: it holds 1, and max_volumes is 1"),
        (0, "allocated", "it is full: its physical space is used up"),
        (0, "provisioned", "it is full: all of its limit is provisioned"),
    ]
    with pytest.raises(errors.NotFound, match="no pool 'd'"):
        manager.forecast("d")


def test_a_server_that_does_not_wait_has_the_same_forecast_and_follows_claims(site):
    manager = site.start(a=1000, b=1000)
    manager.create_volume(400, pools=["a"])
    give_past(manager, 20, lambda ago: 3 * ago, pools=["a"])
    assert manager.forecast("a", wait=False) == site.manager().forecast("a")
    site.manager().claim(300, pools=["a"])
    assert manager.forecast("a", wait=False)[0].days_until_full == pytest.approx(100, abs=0.1)


def test_a_pool_that_goes_down_keeps_the_time_of_its_figures_and_says_since_when(any_site):
    manager = any_site.start(a=10)
    before = manager.get_pool("a")
    any_site.storage("a").fail("get_capacity_info", times=3)
    (down,), (still,), (elsewhere,) = manager.refresh(), manager.refresh(), any_site.manager().list_pools()
    assert before.down_since is None and down.reported_at == before.reported_at < down.down_since
    assert {(each.reported_at, each.down_since) for each in (still, elsewhere)} == {(down.reported_at, down.down_since)}
    assert manager.forecast()[0].note.startswith("it is down")
    (back,) = manager.refresh()
    assert back.down_since is None and back.reported_at > down.down_since


def test_a_sample_that_cannot_be_stored_fails_no_request(site, caplog):
    manager = site.start(a=10)
    sql(manager, "DROP TABLE samples")
    assert manager.create_volume(1).status == "available" and "the history was not kept up" in caplog.text


@pytest.mark.parametrize(("ratio", "days"), [(1.5, 5), (20, 190)])
def test_a_new_ratio_applies_to_the_growth_so_far(site, ratio, days):
    manager = site.start(a=THIN)
    days_of(site, manager, 10, lambda _: manager.create_volume(10)).close()
    (found,) = site.start(a=THIN | {"max_over_subscription_ratio": ratio}).forecast()
    assert (found.days_until_full, found.gb_per_day) == pytest.approx((days, 10), rel=0.02)


def test_an_empty_pool_runs_out_of_physical_space_with_its_store_mate(site):
    manager = site.start(a=THIN | {"store": "one"}, empty=THIN | {"store": "one"}, thick={"store": "one"})
    name = manager.create_volume(150, pools=["a"]).backend_name
    found = days_of(site, manager, 5, lambda _: site.storage("a").write(name, 10)).forecast()
    assert [each.days_until_full for each in found] == pytest.approx([5] * 3, abs=0.1)


def test_a_disabled_pool_has_no_date_for_its_room(site):
    manager = site.start(a=100)
    days_of(site, manager, 4, lambda _: manager.create_volume(10)).disable_pool("a")
    assert [(each.days_until_full, each.note) for each in manager.forecast()] == [
        (None, "it is disabled, and takes nothing new")
    ]
