"""The correction of limits, against a model of volumes that land while reports are taken."""

import random
from fractions import Fraction

import pytest

from capacity.accounting import Limits, Member, TotalBound, corrected_limits
from capacity.model import Figures, PoolSettings


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_work_in_flight_never_moves_a_limit(seed, thin):
    rng, settings = random.Random(seed), PoolSettings(cap_bytes=900, ratio=Fraction(2))
    outside = rng.randrange(0, 200, 2)

    def member(landed, lo, hi):
        provisioned = outside + landed
        allocated = rng.randrange(provisioned // 2 + 1) if thin else provisioned
        return Member("a", settings, Figures(provisioned, allocated, 1000 - allocated, thin), lo, hi)

    limits = first = corrected_limits([member(0, 0, 0)], Limits())
    for _ in range(100):
        lo = rng.randrange(0, 400, 2)
        hi = lo + rng.randrange(0, 300, 2)
        limits = corrected_limits([member(rng.randrange(lo, hi + 1, 2), lo, hi)], limits)
        assert (limits.total, limits.promise, limits.caps) == (first.total, first.promise, first.caps)


def thick(name, size, trimmed, free, **more):
    """On a store whose physical free space is `free`."""
    return Member(
        name, PoolSettings(), Figures(size, size - trimmed, free - trimmed, unbacked_bytes=trimmed), size, size, **more
    )


def test_a_silent_members_trim_is_not_taken_for_free_space():
    limits = corrected_limits([thick("a", 0, 0, 40), thick("b", 60, 0, 40)], Limits())
    limits = limits._replace(ceiling=TotalBound(limits.total))
    for free, promise in ((100, 100), (10, 70), (40, 100), (1040, 1040)):
        limits = corrected_limits([thick("a", 0, 0, free), thick("b", 60, 0, 40, answered=False)], limits)
        assert limits.promise == promise


def test_members_that_never_answer_together_confirm_a_larger_disk_in_turn():
    limits = Limits(100, 100, 100, ceiling=TotalBound(100))
    for asked, promise in (("a", 100), ("b", 120), ("a", 120)):
        limits = corrected_limits([thick(name, 30, 0, 60, answered=name == asked) for name in "ab"], limits)
        assert limits.promise == promise


def test_two_members_that_trim_in_turn_do_not_confirm_each_others_rise():
    limits = Limits(100, 100, 100, ceiling=TotalBound(100))
    limits = corrected_limits([thick("a", 30, 0, 70), thick("b", 30, 0, 40, answered=False)], limits)
    limits = corrected_limits(
        [thick("a", 30, 0, 70, answered=False), thick("b", 30, 30, 100)._replace(trimmed=30)], limits
    )
    assert limits.promise == 100


@pytest.mark.parametrize("ratio", [1, 2, 20])
@pytest.mark.parametrize("landed", [0, 20])
def test_no_more_of_other_peoples_volumes_than_the_work_in_flight_stays_hidden_on_a_thin_pool(ratio, landed):
    settings = PoolSettings(ratio=Fraction(ratio))
    limits = corrected_limits([Member("a", settings, Figures(0, 0, 1000, True), 0, 0)], Limits())
    after = corrected_limits([Member("a", settings, Figures(100 + landed, 0, 1000, True), 0, 20)], limits)
    assert (limits.promise - after.promise) * ratio == 100 - 20 + landed


@pytest.mark.parametrize("ratio", [1, 4, 20])
def test_a_thin_delete_between_a_reports_two_readings_moves_no_limit(ratio):
    settings = PoolSettings(ratio=Fraction(ratio))
    limits = corrected_limits([Member("a", settings, Figures(500, 100, 900, True), 100, 100)], Limits())
    for figures in (Figures(500, 100, 1000, True), Figures(400, 0, 900, True)):
        assert corrected_limits([Member("a", settings, figures, 0, 100)], limits).promise == limits.promise


def test_the_holes_in_each_pools_thick_files_all_stay_promised():
    a = Member("a", PoolSettings(), Figures(20, 10, 70, unbacked_bytes=10), 20, 20)
    b = Member("b", PoolSettings(), Figures(30, 10, 60, unbacked_bytes=20), 30, 30)
    assert corrected_limits([a, b], Limits())[:3] == (100, 100, 100)
