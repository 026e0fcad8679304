from collections import Counter
from unittest import mock

import pytest

from capacity.model import Policy, PoolStatus, VerdictKind
from capacity.scheduler.engine import Scheduler
from capacity.units import GIB
from tests.scheduler.plugins import OwnerFilter
from tests.scheduler.pools import PACK, SPREAD, ask, down, holding, place, pool

BARE = Policy("bare")
PLUGINS = "tests.scheduler.plugins."


def fitting(pools, request, policy=SPREAD):
    return [each.pool for each in Scheduler(pools).verdicts(request, policy) if each.kind is VerdictKind.FITS]


def test_spread_takes_the_most_room_and_pack_the_least_that_fits():
    scheduler = Scheduler([pool("a", 5), pool("b", 20), pool("c", 100)])
    assert scheduler.decide(ask(10), SPREAD) == ("c", (("c", 1.0), ("b", 0.0)), {"CapacityFilter": 1})
    assert scheduler.decide(ask(10), PACK).pool == "b"


def test_with_no_pools_nothing_is_chosen():
    assert Scheduler().decide(ask(1), SPREAD) == (None, (), {})


def test_landing_exactly_on_the_reserve_fits():
    scheduler = Scheduler([pool("a", 100, reserve=20), pool("b", 100, reserve=100)])
    assert scheduler.decide(ask(80), SPREAD).pool == "a"
    assert scheduler.decide(ask(80)._replace(size_bytes=80 * GIB + 1), SPREAD).pool is None


def test_a_size_is_rounded_up_to_the_pools_step():
    pools = [pool("a", 10, step_bytes=4 * GIB)]
    assert (fitting(pools, ask(8)), fitting(pools, ask(9))) == (["a"], [])


def test_unwritten_thin_volumes_are_spread_evenly():
    scheduler = Scheduler([pool("a", 1000, thin=True), pool("b", 990, thin=True)])
    assert Counter(place(scheduler, ask(100)) for _ in range(10)) == {"a": 5, "b": 5}


@pytest.mark.parametrize(("policy", "order"), [(SPREAD, "abab"), (PACK, "aaaa")])
def test_two_folders_on_one_disk_alternate_unless_the_policy_packs(policy, order):
    scheduler = Scheduler([pool("b", store=1), pool("a", store=1)])
    assert "".join(place(scheduler, ask(25), policy) for _ in range(4)) == order
    assert place(scheduler, ask(1), policy) is None


def test_verdicts_tell_full_from_unsuitable_from_down():
    pools = [
        down("a"),
        pool("b", 1, availability_zone="west"),
        holding(pool("c", 20, availability_zone="east"), 8),
        pool("d", availability_zone="east"),
        pool("e", status=PoolStatus.DISABLED),
    ]
    verdicts = Scheduler(pools).verdicts(ask(50, availability_zone="east"), SPREAD)
    assert [(each.pool, each.kind, each.reason) for each in verdicts] == [
        ("d", "fits", None),
        ("c", "full", "needs 50 GB, has room for 12 (20 total, 8 claimed)"),
        ("b", "unsuitable", "is in zone west, and the request is for east"),
        ("a", "down", "it is unplugged"),
        ("e", "down", "is disabled"),
    ]


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (("h1@fast#a",), ["h1@fast#a"]),
        (("fast#a",), ["h1@fast#a", "h2@fast#a"]),
        (("fast",), ["h1@fast#a", "h1@fast#b", "h2@fast#a"]),
        (("h1@fast", "odd#[1]"), ["h1@fast#a", "h1@fast#b", "odd#[1]"]),
        (("*#b", "o?d"), ["h1@fast#b", "odd#[1]"]),
        (("fas",), []),
        ((), []),
    ],
)
def test_pools_are_asked_for_by_name_backend_or_glob(patterns, names):
    pools = [pool(name) for name in ("h1@fast#a", "h1@fast#b", "h2@fast#a", "odd#[1]")]
    assert fitting(pools, ask(1, pools=patterns)) == names
    assert fitting(pools, ask(1), Policy("narrow", pools=patterns)) == names


def test_a_host_gets_its_own_pools_and_the_shared_ones():
    pools = [pool("h1@a"), pool("h2@a"), pool("h2@ceph", capabilities={"shared": True}), pool("nfs")]
    assert fitting(pools, ask(1, host="h1")) == ["h1@a", "h2@ceph", "nfs"]


def test_affinity_and_earlier_tries_narrow_the_choice():
    pools = [pool(name) for name in "abcd"]
    assert fitting(pools, ask(1, together_on=("a", "b", "c"), apart_from=("a",), excluded=("b",)), BARE) == ["c"]
    assert fitting(pools, ask(1, together_on=()), BARE) == []


def test_shards_divide_the_pools_and_stay_as_pools_come():
    pools = [pool(f"p{number}") for number in range(200)]
    shares = [fitting(pools, ask(1, shard=(index, 4))) for index in range(4)]
    assert sorted(name for share in shares for name in share) == sorted(each.name for each in pools)
    assert min(map(len, shares)) > 30
    assert set(fitting(pools[:50], ask(1, shard=(1, 4)))) < set(shares[1])


def test_no_filter_list_switches_off_capacity_zone_rule_or_provisioning():
    pools = [
        pool("small", 1, thin=True, availability_zone="z"),
        pool("elsewhere", thin=True),
        pool("ruled", thin=True, availability_zone="z", filter_function="volume.size < 2"),
        pool("thick", availability_zone="z"),
        pool("good", thin=True, availability_zone="z"),
    ]
    request = ask(5, availability_zone="z", extra_specs={"provisioning:type": "thin", "tier": "gold"})
    assert fitting(pools, request, BARE) == ["good"]
    assert fitting(pools, request, SPREAD) == []


def test_a_type_may_name_its_zones():
    pools = [pool(zone, availability_zone=zone) for zone in "abc"]
    assert fitting(pools, ask(1, extra_specs={"RESKEY:availability_zones": "a, c"})) == ["a", "c"]


def test_iops_and_count_fill_a_pool_that_has_space():
    scheduler = Scheduler([pool("a", 1000, total_iops=1000), pool("b", 500, max_volumes=1)])
    request = ask(10, extra_specs={"resources:iops_per_gb": "50"})
    assert [place(scheduler, request) for _ in range(4)] == ["a", "a", "b", None]
    assert {each.kind for each in scheduler.verdicts(request, SPREAD)} == {VerdictKind.FULL}


def test_goodness_wins_over_room_without_being_listed():
    pools = [pool("a", 1000, goodness_function="89"), pool("b", 10, goodness_function="90"), pool("c", 2000)]
    assert fitting(pools, ask(1)) == ["b", "a", "c"]
    assert fitting(pools, ask(1), PACK) == ["b", "a", "c"]


def test_a_listed_goodness_weigher_has_its_own_multiplier():
    pools = [pool("a", 1000), pool("b", 10, goodness_function="90")]
    assert fitting(pools, ask(1), Policy("p", (), (("CapacityWeigher", 1.0), ("GoodnessWeigher", 0.5)))) == ["a", "b"]


@pytest.mark.parametrize("text", ["capabilities.missing", "101"])
def test_a_broken_goodness_function_counts_as_zero_and_says_so(text):
    pools = [pool("a", 1000, goodness_function=text), pool("b", goodness_function="1")]
    _, verdict = Scheduler(pools).verdicts(ask(1), SPREAD)
    assert (verdict.pool, verdict.kind) == ("a", VerdictKind.FITS)
    assert "counts as 0" in verdict.reason


def test_weighers_are_scaled_then_multiplied_and_summed():
    pools = [holding(pool("a", 150), 50), holding(holding(pool("b", 70), 10), 10), pool("c", 75)]
    weighers = (("CapacityWeigher", 2.0), ("AllocatedCapacityWeigher", -1.0), ("VolumeNumberWeigher", -0.5))
    leaders = Scheduler(pools).decide(ask(1), Policy("p", (), weighers)).leaders
    assert leaders == (("c", 1.0), ("a", 0.75), ("b", -0.9))


def test_chance_is_even_and_repeats_with_its_seed():
    scheduler, policy = Scheduler(map(pool, "abcd")), Policy("p", (), (("ChanceWeigher", 1.0),))
    draws = [[scheduler.decide(ask(1, seed=str(seed)), policy).pool for seed in range(800)] for _ in range(2)]
    assert draws[0] == draws[1]
    assert all(160 < Counter(draws[0])[name] < 240 for name in "abcd")


@pytest.mark.parametrize(
    "policy", [Policy("p", (PLUGINS + "MoodyFilter",)), Policy("p", (), ((PLUGINS + "MoodyWeigher", 1.0),))]
)
def test_a_failing_plugin_excludes_only_that_pool(policy):
    scheduler = Scheduler(pool(mood, capabilities={"mood": mood}) for mood in ("raises", "nonsense", "well"))
    well, nonsense, raises = scheduler.verdicts(ask(1), policy)
    assert scheduler.decide(ask(1), policy).pool == well.pool == "well"
    assert nonsense.kind is raises.kind is VerdictKind.UNSUITABLE
    assert "returned" in nonsense.reason
    assert "RuntimeError: boom" in raises.reason


def test_a_plugin_is_asked_again_only_about_a_pool_that_changed():
    scheduler = Scheduler(pool(name) for name in "abc")
    policy = Policy("p", (PLUGINS + "OwnerFilter",))
    with mock.patch.object(OwnerFilter, "reject", autospec=True, side_effect=OwnerFilter.reject) as reject:
        for size_gb in (1, 2, 3):
            place(scheduler, ask(size_gb), policy)
    assert [call.args[1].name for call in reject.call_args_list] == ["a", "b", "c", "a", "b"]


def test_any_pool_can_be_judged_whether_held_or_not():
    assert Scheduler().judge(ask(5), SPREAD, pool("a", 4)).kind is VerdictKind.FULL
    assert Scheduler().judge(ask(4), SPREAD, pool("a", 4)).kind is VerdictKind.FITS


def test_a_stored_rule_that_cannot_be_read_excludes_only_its_pool():
    assert fitting([pool("a", filter_function="1 +"), pool("b")], ask(1)) == ["b"]
