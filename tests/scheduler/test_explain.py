import re

import pytest

from capacity.model import PoolStatus
from capacity.scheduler.engine import Scheduler
from capacity.units import parse_gb
from tests.scheduler.pools import SPREAD, ask, down, holding, pool

IOPS = {"resources:iops_per_gb": "10"}


def explain(pools, request):
    return Scheduler(pools).explain(request, SPREAD)


def test_what_fits_needs_no_advice():
    explanation = explain([pool("a", 30), pool("b", 50), down("c")], ask(10))
    assert (explanation.pool, explanation.largest_gb, explanation.suggestions) == ("b", 50, ())


@pytest.mark.parametrize(
    ("pools", "specs", "largest_gb"),
    [
        ([pool("a", 30), pool("b", 40, thin=True)], {"provisioning:type": "thick"}, 30),
        ([pool("a", 30), pool("b", 900, filter_function="volume.size <= 35")], {}, 35),
        ([pool("a", 900, total_iops=120), pool("b", 800, total_iops=250)], IOPS, 25),
        ([pool("a", 10 + 1 / 1024)], {}, 10 + 1 / 1024),
    ],
)
def test_the_largest_size_fits_when_typed_back_and_no_more_does(pools, specs, largest_gb):
    explanation = explain(pools, ask(50, extra_specs=specs))
    typed = re.match(r"ask for (.*),", explanation.suggestions[0])[1]
    assert explanation.largest_gb == parse_gb(typed) == largest_gb
    assert explain(pools, ask(largest_gb, extra_specs=specs)).pool
    assert not explain(pools, ask(largest_gb + 1 / 1024, extra_specs=specs)).pool


@pytest.mark.parametrize(
    ("settings", "key", "option", "enough", "too_little"),
    [
        ({"cap_gb": 40, "reserve": 10, "size_gb": 500}, "cap_gb", "total_capacity_gb", 78, 77),
        ({"reserve": 50}, "reserve", "reserved_percentage", 30, 31),
        ({"size_gb": 60, "thin": True}, "ratio", "max_over_subscription_ratio", "1.17", "1.16"),
        ({"max_volumes": 1}, "max_volumes", "max_volumes", 2, 1),
        ({"total_iops": 300}, "total_iops", "total_iops", 700, 699),
    ],
)
def test_the_advised_value_is_the_least_that_fits(settings, key, option, enough, too_little):
    def under(**change):
        return explain([holding(pool("a", **settings | change), 20, IOPS)], ask(50, extra_specs=IOPS))

    assert [each for each in under().suggestions if each.startswith("set")] == [f"set {option} = {enough} on a"]
    assert under(**{key: enough}).pool == "a"
    assert under(**{key: too_little}).pool is None


def test_a_higher_cap_is_not_advised_when_the_disk_is_too_small():
    assert explain([pool("a", 20, cap_gb=10)], ask(50)).suggestions == ("ask for 10 GB, the most that fits now (on a)",)


def test_a_pool_that_is_out_of_use_is_named_only_if_it_would_do():
    pools = [pool("a", status=PoolStatus.DISABLED), pool("b", 1, status=PoolStatus.DISABLED), down("c")]
    assert explain(pools, ask(50)).suggestions == ("enable a", "bring c back up: it had room when last seen")
