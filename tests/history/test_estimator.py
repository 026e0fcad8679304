import math

import numpy as np
import pytest

from benchmarks import growth
from capacity import wording
from capacity.accounting import usage
from capacity.forecast import outlook
from capacity.model import Forecast
from capacity.units import DAY_US

SEEDS = range(500, 600)


def forecast(used, total=1000):
    used = np.array(used, float)
    return growth.ours(growth.History(used, np.broadcast_to(total, len(used)), 0))


def line(days, rate=2, start=100):
    return start + rate * np.arange(days, dtype=float)


@pytest.mark.parametrize("shape", growth.SHAPES)
def test_it_beats_a_line_and_its_range_holds(shape):
    """With the slack of a hundred series. The benchmark has the targets, on two thousand."""
    score = growth.score(shape, SEEDS)
    assert score.ours <= score.theirs * (1.15 if "steady" in shape else 0.5)
    assert score.held >= 0.85


def test_exact_growth_gives_the_exact_day():
    found = forecast(line(30))
    assert (found.days_until_full, found.gb_per_day, found.limited_by) == (421, 2, "provisioned")
    assert (found.earliest_days, found.latest_days) == pytest.approx((421, 421), abs=0.02)


@pytest.mark.parametrize("days", [5, 10, 20, 60])
@pytest.mark.parametrize("jump", [-90, 300])
def test_a_one_off_on_any_day_leaves_the_rate_alone_and_counts_in_what_is_left(days, jump):
    for day in range(1, days):
        used = line(days) + jump * (np.arange(days) >= day)
        found = forecast(used)
        assert found.days_until_full == pytest.approx((1000 - used[-1]) / 2, rel=0.01), day
        assert f"one-off {'rise' if jump > 0 else 'fall'}" in found.note


def test_growth_by_a_few_large_volumes_is_growth():
    found = forecast(100 + 50 * (np.arange(91) // 12))
    assert found.gb_per_day == pytest.approx(50 / 12, rel=0.15) and "one-off" not in found.note


def test_an_import_stands_out_among_such_volumes():
    assert forecast(100 + 5 * (np.arange(91) // 12) + 500 * (np.arange(91) > 40)).gb_per_day == pytest.approx(
        0.4, rel=0.2
    )


def test_disks_that_are_added_again_and_again_are_not_taken_for_deletes():
    assert forecast(line(91, 5), 500 + 100 * (np.arange(91) // 15)).gb_per_day == pytest.approx(5)


def test_it_fills_at_the_peak_of_a_week_wherever_in_the_week_today_is():
    for days in range(28, 35):
        used = line(400, 1) + 20 * (np.arange(400) % 7)
        found = forecast(used[:days], 300.5)
        assert found.days_until_full == (used >= 300.5).argmax() - days + 1 and "weekly cycle" in found.note


@pytest.mark.parametrize(
    "used", [np.full(30, 100), line(30, -1), 100 + 20 * (np.arange(60) % 7), 100 + 400 * (np.arange(30) > 20)]
)
def test_no_growth_is_said_plainly(used):
    found = forecast(used)
    assert (found.days_until_full, found.earliest_days, found.latest_days, found.limited_by) == (None,) * 4
    assert found.note.startswith(("no growth", "no clear growth"))


def test_noise_alone_seldom_gives_a_date():
    dates = [forecast(np.random.default_rng(seed).normal(500, 5, 45)).days_until_full for seed in range(100)]
    assert sum(days is not None for days in dates) <= 8 and min(days or math.inf for days in dates) > 365


def test_too_little_history_is_said_plainly():
    assert forecast(line(3)) == Forecast("pool", note="too little history: it needs reports on 4 days, and has 3 days")
    assert "a weekly cycle would not show yet" in forecast(line(4)).note


def test_samples_at_any_days_and_hours_give_a_sound_range():
    for seed in range(150):
        chance = np.random.default_rng(seed)
        days = np.sort(chance.choice(91, chance.integers(4, 60), replace=False)) + 20_000.0
        days += chance.choice([0, 0.5, 0.9999], len(days))
        used = 5000 + np.cumsum(chance.choice([0, 0, 1, -1, 40, -40], len(days)) * chance.choice([0, 1e-6, 1]))
        states = [growth.thick_pool(each, 10_000) for each in used]
        readings = [usage.reading(state, int(day * DAY_US)) for state, day in zip(states, days, strict=True)]
        found = outlook.forecast(
            states[-1],
            outlook.Store.of(states[-1:]),
            outlook.trends_of(states[-1:], {"pool": readings}),
            readings[-1].time_us,
        )
        if found.days_until_full is not None:
            assert 0 <= found.earliest_days <= found.days_until_full <= (found.latest_days or math.inf), seed
        assert math.isfinite(found.gb_per_day) and found.note


@pytest.mark.parametrize(
    ("days", "words"),
    [
        ((0.2, 0.1, 3), ("under a day", "under a day to 3 days")),
        ((40, 37, 49), ("40 days", "37 to 49 days")),
        ((400, 200, None), ("400 days", "200 days to never")),
        ((1000, 500, 5000), ("2.7 years", "500 days to over 10 years")),
        ((0, 0, 0), ("now", None)),
    ],
)
def test_days_in_words(days, words):
    found = Forecast("a", *days)
    assert (wording.full_in(found), wording.full_between(found)) == words


@pytest.mark.parametrize(
    ("size_gb", "words"),
    [
        (0, "0 GB"),
        (2**-17, "8 KB"),
        (2**-30, "1 B"),
        (2**-8, "4 MB"),
        (4.996, "4.99 GB"),
        (20480, "20 TB"),
        (2**21, "2 PB"),
    ],
)
def test_a_figure_has_a_fitting_unit_and_is_never_rounded_up(size_gb, words):
    assert wording.amount(size_gb) == words


def test_small_disks_that_are_added_monthly_are_not_taken_for_deletes():
    found = forecast(used := line(91, 100, 90_000), used[-1] + 2500 + 3000 * (np.arange(91) // 30 - 3))
    assert (found.days_until_full, found.note) == (25, "by the last 90 days")


@pytest.mark.parametrize(("days", "likely"), [(1, 50), (2, 50), (3, 500 / 110), (6, 500 / 110), (12, 500 / 110)])
def test_a_runaway_is_in_the_range_at_once_and_the_date_from_its_third_day(days, likely):
    used = line(91, 10) + np.random.default_rng(1).normal(0, 1, 91) + 100 * np.clip(np.arange(91) - 90 + days, 0, None)
    found = forecast(used, used[-1] + 500)
    assert found.days_until_full == pytest.approx(likely, rel=0.2) and found.earliest_days < 4.6


def test_a_pool_that_will_fill_before_its_monthly_cleanup_has_a_date():
    used = line(91, 10, 500) - 300 * ((np.arange(91) + 20) // 30)
    assert forecast(used, used[-1] + 50).days_until_full == pytest.approx(5, abs=0.1)
    assert forecast(used, used[-1] + 500).days_until_full is None


def test_a_rise_is_no_runaway_if_it_is_one_step_over_a_gap_or_has_been_undone():
    def days_left(days, used, now):
        states = [growth.thick_pool(each, 1000) for each in (*used, now)]
        readings = [usage.reading(state, (20_000 + day) * DAY_US) for day, state in zip(days, states, strict=False)]
        trends = outlook.trends_of(states[-1:], {"pool": readings})
        return outlook.forecast(states[-1], outlook.Store.of(states[-1:]), trends, readings[-1].time_us).days_until_full

    assert days_left([*range(30), 32], [*line(30), 464], 464) == pytest.approx(268, rel=0.01)
    assert days_left(range(33), [*line(30), 260, 362, 464], 164) == pytest.approx(418, rel=0.01)
    assert days_left(range(32), [*[100] * 30, 500, 900], 900) == 0.25
