"""The cached, columnar scheduler against a naive one that asks every plugin about every pool."""

from collections import Counter
from dataclasses import replace
from unittest import mock

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from capacity.model import Policy, PoolStatus, VerdictKind
from capacity.scheduler import formulas, table
from capacity.scheduler.engine import Scheduler
from capacity.scheduler.policy import plan, score, visible
from capacity.units import GIB, MIB
from tests.scheduler.pools import PACK, SPREAD, ask, charged, pool

PLUGINS = "tests.scheduler.plugins."
NAMES = ["a", "b#1", "b#2", "h1@c", "h2@c", "d"]


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def sometimes(*values, usually=None):
    return st.sampled_from([usually] * 3 * len(values) + list(values))


def naive(pools, request, policy):
    steps, judge = plan(policy), Scheduler().judge
    verdicts = {each.name: judge(request, policy, each) for each in pools}
    fitting = [each for each in pools if verdicts[each.name].kind is VerdictKind.FITS]
    weights = {each.name: 0.0 for each in fitting}
    for _, weigher, multiplier in steps.weighers:
        scores = {each.name: score(weigher, each, visible(weigher, request))[0] for each in fitting}
        low, high = min(scores.values(), default=0), max(scores.values(), default=0)
        for name in weights if high > low else ():
            weights[name] += (scores[name] - low) / (high - low) * multiplier
    fitting.sort(key=lambda p: (-weights[p.name], -p.claimed_bytes if steps.packs else p.claimed_bytes, p.name))
    filtered = Counter(each.filter for each in verdicts.values() if each.filter)
    return [(each.name, weights[each.name]) for each in fitting], filtered


def assert_agrees(scheduler, request, policy):
    order, filtered = naive(list(scheduler.pools.values()), request, policy)
    assert scheduler.decide(request, policy) == (order[0][0] if order else None, tuple(order[:3]), filtered)
    verdicts = list(scheduler.verdicts(request, policy))
    assert [(each.pool, each.weight) for each in verdicts if each.kind is VerdictKind.FITS] == order
    assert sorted(each.pool for each in verdicts) == sorted(scheduler.pools)
    others = verdicts[len(order) :]
    kinds, is_full = list(VerdictKind), lambda each: each.kind is VerdictKind.FULL
    assert others == sorted(others, key=lambda each: (kinds.index(each.kind), -each.room_gb * is_full(each), each.pool))
    whole, part = scheduler.explain(request, policy), scheduler.explain(request, policy, slice(1, 3))
    assert whole.verdicts == tuple(verdicts) and part == replace(whole, verdicts=whole.verdicts[1:3])


POOLS = st.builds(
    pool,
    st.sampled_from(NAMES),
    st.sampled_from([100, 100, 40, 10]),
    thin=st.booleans(),
    cap_gb=sometimes(20),
    reserve=sometimes(10, usually=0),
    ratio=sometimes(3, usually=1),
    step_bytes=sometimes(4 * GIB, usually=MIB),
    store=st.sampled_from([None, 1, 1, 2]),
    status=sometimes(PoolStatus.DOWN, usually=PoolStatus.UP),
    availability_zone=sometimes("z"),
    total_iops=sometimes(100),
    max_volumes=sometimes(2),
    capabilities=st.fixed_dictionaries(
        {"n": st.sampled_from([1, 1.0, True, 5])},
        optional={"owner": st.just("blue"), "shared": st.just(True), "mood": sometimes("raises", "nonsense")},
    ),
    filter_function=sometimes(
        "volume.size + stats.allocated_capacity_gb < 12",
        "stats.total_volumes < 1",
        "stats.room_gb > 35",
        "capabilities.n > 1",
        "volume.project_id == capabilities.owner",
    ),
    goodness_function=sometimes("100 - stats.allocated_capacity_gb", "volume.size > 2", "volume.size ^ 2", "50"),
)
REQUESTS = st.builds(
    ask,
    st.sampled_from([1, 2.5, 9, 10, 30]),
    tenant=st.sampled_from(["blue", "red"]),
    extra_specs=sometimes(
        {"n": "s== 1"},
        {"allocated_capacity_gb": "<= 2"},
        {"provisioning:type": "thin"},
        {"resources:iops_per_gb": "10"},
        usually={},
    ),
    pools=sometimes(("b", "c"), ("*c", "a")),
    host=sometimes("h1"),
    availability_zone=sometimes("z"),
    together_on=sometimes(("a", "d", "gone")),
    apart_from=sometimes(("a",), usually=()),
    excluded=sometimes(("b#1", "gone"), usually=()),
    shard=sometimes((0, 2), (1, 2)),
    seed=st.sampled_from("xy"),
)
POLICIES = st.sampled_from(
    [
        SPREAD,
        PACK,
        Policy("narrow", (), (("ChanceWeigher", 1.0), ("VolumeNumberWeigher", -0.3)), ("b", "a", "h?@c")),
        Policy(
            "theirs",
            tuple(PLUGINS + name for name in ("OwnerFilter", "MoodyFilter", "PeekingFilter")),
            ((PLUGINS + "MoodyWeigher", 2.0), ("AllocatedCapacityWeigher", -1.0)),
        ),
    ]
)


@seeded(100)
@given(
    st.lists(POOLS, min_size=4, max_size=8),
    st.lists(st.tuples(REQUESTS, POLICIES), min_size=2, max_size=4),
    st.lists(st.one_of(POOLS, POOLS, st.sampled_from(NAMES)), min_size=3, max_size=8),
    st.sampled_from([3, 512]),
)
def test_a_decision_depends_on_no_history(pools, asks, changes, max_columns):
    scheduler = Scheduler(pools)
    with mock.patch.object(table, "_MAX_COLUMNS", max_columns):
        for change in changes:
            for request, policy in asks:
                assert_agrees(scheduler, request, policy)
            if name := scheduler.decide(*asks[0]).pool:
                after = {each.name: each for each in charged(scheduler.pools, name, 3, asks[0][0].extra_specs)}
                scheduler.put_with_mates(after[name])
                assert all(scheduler.pools[mate].store_budgets == after[name].store_budgets for mate in after)
            scheduler.remove(change) if isinstance(change, str) else scheduler.put(change)


TERMS = st.sampled_from(
    ["0", "1", "3", "0.5", "1e308", "true", "'blue'", "'3'", "capabilities.n", "extra.n", "stats.allocated_capacity_gb"]
    + ["volume.size"] * 4
    + ["volume.project_id"]
)
SIGNS = st.sampled_from(["+", "-", "*", "/", "^", "<", "<=", "==", "!=", ">", ">=", "and", "or"])
EXPRESSIONS = st.recursive(
    TERMS,
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, SIGNS, inner),
        st.builds("({} ? {} : {})".format, inner, inner, inner),
        st.builds("({}({}))".format, st.sampled_from(["not", "abs", "-"]), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
    ),
    max_leaves=8,
)


@seeded(400)
@given(EXPRESSIONS, EXPRESSIONS, st.sampled_from([{"n": 0}, {"n": "3"}]))
def test_an_expression_means_the_same_for_all_pools_at_once_as_for_each(one, other, odd):
    kinds = [{"n": 3}, {"n": True}, {}, odd]
    for option in ("filter_function", "goodness_function"):
        scheduler = Scheduler(
            pool(f"p{number}{at}", capabilities=capabilities, **{option: text})
            for number, text in enumerate([one, other])
            for at, capabilities in enumerate(kinds)
        )
        for request in (ask(3, tenant="blue", extra_specs={"n": "0"}), ask(0.5, tenant="3")):
            assert_agrees(scheduler, request, SPREAD)


def test_sizes_on_the_same_side_of_a_limit_share_their_answers():
    rule = "volume.size <= 50 and capabilities.utilization < 80"
    pools = table.Table({"a": pool("a", filter_function=rule)})
    small, medium, large = (formulas.values(pools, "filter_function", ask(size), 1.0) for size in (1, 50, 51))
    assert small is medium
    assert (list(small), list(large)) == ([1], [0])


def test_pools_with_a_size_limit_each_are_judged_by_their_own():
    scheduler = Scheduler(pool(f"p{limit}", filter_function=f"volume.size <= {limit}") for limit in range(1, 41))
    for size in (5, 39, 41, 5):
        assert_agrees(scheduler, ask(size), SPREAD)


def test_a_changed_rule_is_not_answered_from_what_was_kept_for_the_old_one():
    scheduler = Scheduler([pool("a", filter_function="volume.size < 5"), pool("b", filter_function="false")])
    assert scheduler.decide(ask(1), SPREAD).pool == "a"
    scheduler.put(pool("a", filter_function="volume.size > 5"))
    assert [scheduler.decide(ask(size), SPREAD).pool for size in (9, 1)] == ["a", None]


def test_the_kept_answers_stay_bounded_as_requests_vary():
    kept = table.Table({name: pool(name) for name in "abc"})
    answered = Counter()
    for key in [*range(600), 599, 0]:
        kept.column(key, lambda _, key=key: answered.update([key]) or 1, float, usage=True)
    assert (answered[599], answered[0]) == (3, 6)
