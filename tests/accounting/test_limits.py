"""The correction of limits, against a model of volumes that land while reports are taken."""

import random
from fractions import Fraction

import pytest

from capacity.accounting import Limits, Member, settle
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

    limits = first = settle([member(0, 0, 0)], Limits())
    for _ in range(100):
        lo = rng.randrange(0, 400, 2)
        hi = lo + rng.randrange(0, 300, 2)
        limits = settle([member(rng.randrange(lo, hi + 1, 2), lo, hi)], limits)
        assert (limits.total, limits.promise, limits.caps) == (first.total, first.promise, first.caps)


def test_a_silent_member_keeps_the_promise_limit_from_rising():
    thin = PoolSettings()
    quiet = Member("quiet", thin, Figures(50, 0, 100, True), 50, 50, answered=False)
    asked = Member("asked", thin, Figures(0, 0, 200, True), 0, 0)
    assert settle([quiet, asked], Limits(200, 100, 100)).promise == 100
    assert settle([quiet._replace(vouched=True), asked], Limits(200, 100, 100)).promise == 200


def test_the_holes_in_each_pools_thick_files_all_stay_promised():
    a = Member("a", PoolSettings(), Figures(20, 10, 70, unbacked_bytes=10), 20, 20)
    b = Member("b", PoolSettings(), Figures(30, 10, 60, unbacked_bytes=20), 30, 30)
    assert settle([a, b], Limits())[:3] == (100, 100, 100)
