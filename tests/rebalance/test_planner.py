import math
from fractions import Fraction

import pytest

from benchmarks import workloads
from capacity.errors import InvalidRequest
from capacity.model import Policy, PoolStatus
from capacity.model.load import Load
from capacity.rebalance.planner import plan
from capacity.rebalance.values import Change, PlannerInput
from capacity.units import GIB
from tests.rebalance.clusters import Layout, drifted, settings

CHOICES = ["fullsearch", "retry", "cycle"]


def planned(layout, chosen=None, **more):
    bounds = {name: more.pop(name) for name in ("max_moves", "max_gb") if name in more}
    return plan(layout.planner_input(**more), chosen or settings(), **bounds)


def moves(result):
    return [(move.volume_id, move.target) for move in result.moves]


def said(result, text):
    return any(text in note for note in result.notes)


def tier(name):
    return {"extra_capabilities": {"tier": name}}


class TestWhenToMove:
    def test_new_storage_is_filled_until_the_threshold_and_no_further(self):
        result = planned(Layout().pool("a", *[10] * 8).pool("b"))
        assert [(move.source, move.target, move.size_gb) for move in result.moves] == [("a", "b", 10)] * 3
        assert (result.total_gb, result.balanced, result.notes) == (30, True, ())
        assert result.deviations == {"provisioned": Change(pytest.approx(0.4), pytest.approx(0.1))}
        assert result.shares["b"] == {"provisioned": Change(0, pytest.approx(0.3))}

    def test_a_deviation_that_lands_on_its_threshold_is_within_it(self):
        result = planned(Layout().pool("a", *[5] * 16).pool("b", 60))
        assert (result.moves, result.balanced) == ((), True)

    @pytest.mark.parametrize("size", [35, 30, 29.5, 0.01], ids=["worse", "a swap", "nearly a swap", "dust"])
    def test_nothing_moves_without_a_real_gain(self, size):
        result = planned(Layout().pool("a", size, outside=90 - size).pool("b", outside=60))
        assert (result.moves, result.balanced) == ((), False)
        assert said(result, "provisioned stays at 0.15, above its threshold of 0.1: no volume that is free to move")

    def test_of_the_moves_that_finish_the_job_the_smallest_is_taken(self):
        assert moves(planned(Layout().pool("a", 20, 12, 28).pool("b", 20))) == [("a1", "b")]

    def test_a_move_that_finishes_the_job_goes_before_one_that_falls_just_short(self):
        assert moves(planned(Layout().pool("a", 9.5, 12, outside=38.5).pool("b", 20))) == [("a1", "b")]

    def test_near_the_threshold_a_large_volume_stays_where_two_small_ones_finish_the_job(self):
        result = planned(Layout().pool("a", 1, 1, 10, outside=48).pool("b", 36))
        assert moves(result) == [("a0", "b"), ("a1", "b")]

    def test_a_share_is_of_the_pools_own_capacity(self):
        layout = Layout().pool("small", *[10] * 9).pool("large", *[10] * 20, total=1000)
        assert {move.source for move in planned(layout).moves} == {"small"}

    def test_a_share_is_of_the_limit_with_its_reserve_ratio_and_cap(self):
        layout = Layout().pool("a", 40, reserved_percentage=Fraction(20)).pool("b", ratio=2)
        result = planned(layout.volume("v", "b", 100, written=1).pool("c", 5, cap_bytes=10 * GIB))
        assert [shares["provisioned"].before for shares in result.shares.values()] == [0.5] * 3

    def test_data_never_goes_to_a_fuller_pool(self):
        layout = Layout().pool("huge", *[10] * 10, total=10_000).pool("small", outside=10).pool("full", outside=95)
        assert planned(layout).moves == ()

    @pytest.mark.parametrize("layout", [Layout(), Layout().pool("a", 90), Layout().pool("a").pool("b")])
    def test_with_nothing_to_compare_the_plan_is_empty_and_not_balanced(self, layout):
        result = planned(layout)
        assert (result.moves, result.balanced, result.deviations) == ((), False, {})

    def test_a_pool_of_many_volumes_has_every_one_tried(self):
        layout = Layout().pool("a", total=1000).pool("b", total=1000, filter_function="volume.size == 2")
        for index, size in enumerate([3] * 101 + [2] + [1] * 200):
            layout.volume(f"v{index}", "a", size)
        assert moves(planned(layout.volume("w", "b", 2))) == [("v101", "b")]


class TestRules:
    def test_a_volume_that_a_rule_pins_stays_and_a_second_plan_is_empty(self):
        layout = Layout().pool("a", 10).pool("b", 20, 20, 20).pool("c").volume("v", "a", 80, pools=("a",))
        first = planned(layout)
        assert first.moves and "v" not in dict(moves(first))
        assert not first.balanced
        assert planned(layout.after(*first.moves)).moves == ()

    @pytest.mark.parametrize(
        ("rule", "pool"),
        [
            ({"pools": ("a", "c")}, {}),
            ({"policy": Policy("own", pools=("a", "c"))}, {}),
            ({"together_on": ("a", "c")}, {}),
            ({"apart_from": ("b",)}, {}),
            ({"host": "h1"}, {"state": {"host": "h2"}}),
            ({"availability_zone": "east"}, {"availability_zone": "west"}),
            ({"extra_specs": {"tier": "gold"}}, tier("bulk")),
            ({"extra_specs": {"resources:iops": "500"}}, {"total_iops": 499}),
            ({"tenant": "red"}, {"filter_function": 'volume.project_id == "blue"'}),
            ({}, {"filter_function": "volume.size < 30"}),
            ({}, {"max_volumes": 1}),
        ],
    )
    def test_the_emptiest_pool_is_passed_over_where_a_create_would_be_refused(self, rule, pool):
        gold = {"availability_zone": "east", **tier("gold")}
        layout = Layout().pool("a", outside=60, **gold).pool("b", 1, **pool).pool("c", outside=10, **gold)
        assert moves(planned(layout.volume("v", "a", 30, **rule))) == [("v", "c")]

    def test_a_refusal_is_quoted_as_the_reason_for_stopping_short(self):
        result = planned(Layout().pool("a", 20, 20, 20, 20).pool("b", max_volumes=1))
        assert len(result.moves) == 1
        assert said(result, "from a to b: holds 1 volumes, and may hold 1")

    def test_a_site_rule_sees_the_moves_planned_so_far(self):
        result = planned(Layout().pool("a", *[10] * 9).pool("b", filter_function="capabilities.utilization < 15"))
        assert len(result.moves) == 2

    def test_a_pool_that_refused_is_asked_again_once_it_has_lost_a_volume(self):
        layout = Layout().pool("a", outside=75).pool("b", 10, max_volumes=1, total=1000).pool("c", total=40)
        layout.pool("d", outside=9, total=10).volume("v", "a", 20, pools=("a", "b"))
        assert moves(planned(layout)) == [("b0", "c"), ("v", "b")]

    def test_pinned_volumes_stay_and_are_named(self):
        layout = Layout().pool("a").pool("b")
        for index in range(8):
            layout.volume(f"v{index}", "a", 10, pinned="attached")
        result = planned(layout)
        assert (result.moves, result.balanced) == ((), False)
        assert said(result, "can't move (attached): v0, v1, v2, v3, v4 and 3 more")

    @pytest.mark.parametrize("teller", ["x", "y"])
    def test_volumes_that_must_be_apart_are_not_planned_onto_one_pool(self, teller):
        layout = Layout().pool("a", outside=70).pool("b", outside=70).pool("c")
        for name, pool, other in [("x", "a", "y"), ("y", "b", "x")]:
            layout.volume(name, pool, 20, apart=(other,) if name == teller else ())
        result = planned(layout)
        assert moves(result) == [("x", "c")]
        assert said(result, "must stay apart")

    def test_a_size_is_rounded_up_to_the_targets_step(self):
        result = planned(Layout().pool("a", 10, outside=80).pool("b", step=8 * GIB))
        assert result.shares["b"]["provisioned"].after == pytest.approx(0.16)


class TestWhichPoolsAreCompared:
    def test_pools_that_are_down_disabled_uncopyable_or_all_reserve_are_left_out_by_name(self):
        layout = Layout().pool("a", 40, 10).pool("b", 40).pool("nfs").pool("kept", reserved_percentage=Fraction(100))
        layout.pool("dead", 90, state={"status": PoolStatus.DOWN, "reason": "no route"})
        layout.pool("shut", state={"status": PoolStatus.DISABLED})
        result = planned(layout, no_copy_reasons={"nfs": "its driver can't copy"})
        assert (result.moves, result.balanced, list(result.shares)) == ((), True, ["a", "b"])
        assert result.notes == (
            "left out dead: down: no route",
            "left out kept: no usable capacity",
            "left out nfs: its driver can't copy",
            "left out shut: disabled",
        )

    def tiers(self, gold_gb, bulk_gb):
        layout = Layout()
        for name, sizes in {"gold": gold_gb, "bulk": bulk_gb}.items():
            for index, size in enumerate(sizes):
                layout.pool(f"{name}{index}", **tier(name))
                for part in range(size // 10):
                    layout.volume(f"{name}{index}.{part}", f"{name}{index}", 10, extra_specs={"tier": name})
        return layout

    def test_tiers_that_cannot_trade_are_each_even_by_themselves(self):
        result = planned(self.tiers([90, 80], [10, 0]).pool("odd", **tier("tape")))
        assert (result.moves, result.balanced) == ((), True)
        assert [group.pools for group in result.groups] == [("bulk0", "bulk1"), ("gold0", "gold1")]
        assert result.notes == ("not compared, with no pool to exchange volumes with: odd",)

    def test_a_bounded_plan_spends_its_moves_on_the_worst_group(self):
        result = planned(self.tiers([90, 0], [40, 0]), max_moves=2)
        assert [move.target for move in result.moves] == ["gold1"] * 2
        assert result.deviations["provisioned"] == Change(pytest.approx(0.45), pytest.approx(0.25))

    def test_pools_that_rules_part_by_size_are_separate_groups(self):
        small, large = {"filter_function": "volume.size < 20"}, {"filter_function": "volume.size >= 20"}
        result = planned(
            Layout().pool("a", 5, **small).pool("b", **small).pool("c", 90, **large).pool("d", 80, **large)
        )
        assert [group.pools for group in result.groups] == [("a", "b"), ("c", "d")]

    def test_a_full_pool_is_compared_though_its_own_rule_now_refuses(self):
        layout = Layout().pool("a", 30, 30, 30, filter_function="capabilities.utilization < 80").pool("b")
        assert len(planned(layout).moves) == 1


class TestStoresAndThinPools:
    def test_folders_on_one_filesystem_have_nothing_to_even_out(self):
        result = planned(Layout().pool("a", 20, 20, 20, store="fs").pool("b", store="fs"))
        assert (result.moves, result.balanced) == ((), True)
        assert said(result, "one store and no caps: a = b")

    def test_pools_on_one_store_are_as_full_as_the_store(self):
        layout = Layout().pool("a", 15, 30, store="fs").pool("b", 45, store="fs").pool("c", 10, 45)
        result = planned(layout)
        assert moves(result) == [("a0", "c")]
        assert result.shares["b"]["provisioned"] == Change(pytest.approx(0.9), pytest.approx(0.75))

    def test_capped_pools_on_one_store_take_no_more_than_the_store_has(self):
        shared = {"store": "fs", "total": 100, "cap_bytes": 90 * GIB}
        layout = Layout().pool("a", *[10] * 95, total=1000).pool("b", **shared).pool("c", **shared)
        assert planned(layout).total_gb == 100

    @pytest.mark.parametrize(("total", "count"), [(99, 0), (100, 1)])
    def test_a_move_within_a_store_needs_room_for_both_copies(self, total, count):
        shared = {"store": "fs", "total": total, "cap_bytes": 80 * GIB}
        assert len(planned(Layout().pool("a", 30, outside=40, **shared).pool("b", **shared)).moves) == count

    def test_written_data_must_fit_a_thin_pools_physical_space(self):
        layout = Layout().pool("a", *[40] * 20, total=1000).pool("b", ratio=20, reserved_percentage=Fraction(25))
        result = planned(layout)
        assert result.total_gb == 40
        assert said(result, "up to 40 GB of it are written, and 35 are physically free")

    @pytest.mark.parametrize(("told", "count"), [(True, 1), (False, 0)])
    def test_a_thin_pools_last_space_is_not_staked_on_an_estimate(self, told, count):
        layout = Layout().pool("a", ratio=2, total=200).pool("b", ratio=20, total=50)
        layout.volume("v", "a", 100, written=5, told=told).volume("w", "a", 250, written=60, told=told, pinned="open")
        assert len(planned(layout).moves) == count

    def test_allocated_moves_what_is_written_and_not_what_is_large(self):
        layout = Layout().pool("a", ratio=10, outside=40).pool("b", ratio=10)
        layout.volume("hollow", "a", 300, written=1).volume("dense", "a", 40, written=35)
        assert moves(planned(layout, settings(allocated=0.1))) == [("dense", "b")]

    @pytest.mark.parametrize(("ratio", "share"), [(2, 0.1), (None, 0.4)])
    def test_unknown_use_is_estimated_from_what_known_volumes_leave(self, ratio, share):
        layout = Layout().pool("a", ratio=2).pool("b", ratio=ratio).volume("known", "a", 70, pinned="open")
        layout.volume("v", "a", 40, written=2, told=False).volume("w", "a", 40, written=18, told=False, pinned="open")
        result = planned(layout, settings(allocated=0.1))
        assert result.shares["b"]["allocated"].after == pytest.approx(share)


class TestMeasuredLoad:
    VOLUMES = {"a0": 400, "a1": 400, "a2": 0, "b0": 0, "b1": 0, "b2": 0}

    def run(self, chosen=None, b_iops=1000, **load):
        layout = Layout().pool("a", 20, 20, 20, total_iops=1000).pool("b", 20, 20, 20, total_iops=b_iops)
        load = {"pools": {"a": 800, "b": 0}, "volumes": self.VOLUMES} | load
        return planned(layout, chosen or settings(iops=0.1), loads={"iops": Load(**load)})

    def test_a_hot_volume_goes_to_the_idle_pool(self):
        assert moves(self.run()) == [("a0", "b")]

    def test_planning_goes_on_until_every_metric_is_within_its_threshold(self):
        result = self.run(settings(iops=0.1, provisioned=0.1))
        assert (moves(result), result.balanced) == ([("a0", "b"), ("b0", "a")], True)

    def test_a_move_that_raises_the_weighted_deviation_is_not_made(self):
        result = self.run(settings({"provisioned": 3}, iops=0.1, provisioned=0.1))
        assert (result.moves, result.balanced) == ((), False)

    def test_a_metric_of_no_weight_is_watched_but_not_pursued(self):
        result = self.run(settings({"iops": 0}, iops=0.1, provisioned=0.1))
        assert result.moves == ()
        assert said(result, "iops stays at 0.4, above its threshold of 0.1 (its weight is 0)")

    def test_a_metric_within_its_threshold_is_not_polished_while_another_is_stuck(self):
        layout = Layout().pool("a", *[2] * 30, total_iops=1000).pool("b", outside=45, total_iops=1000)
        load = Load({"a": 900, "b": 0}, dict.fromkeys(layout.written, 0.01))
        assert planned(layout, settings(iops=0.1, provisioned=0.1), loads={"iops": load}).moves == ()

    def test_a_measured_capacity_goes_before_the_declared_one(self):
        assert self.run(capacities={"a": 8000}).shares["a"]["iops"].before == 0.1

    @pytest.mark.parametrize("reading", [{}, {"b": math.nan}, {"b": math.inf}, {"b": -1}, {"b": "0"}])
    def test_a_pool_without_a_measurement_is_not_taken_for_idle(self, reading):
        result = self.run(pools={"a": 800} | reading)
        assert (result.moves, result.balanced) == ((), False)
        assert said(result, "left out b: no valid measurement of iops")

    def test_a_volume_without_a_measurement_stays(self):
        result = self.run(volumes={**self.VOLUMES, "a0": math.nan})
        assert moves(result) == [("a1", "b")]
        assert said(result, "can't move (no valid measurement of iops): a0")

    def test_a_pool_without_a_capacity_is_named_with_the_option_to_set(self):
        assert said(self.run(b_iops=None), "left out b: no known capacity for iops (set total_iops")

    def test_the_collectors_problem_is_passed_on(self):
        result = self.run(pools={}, volumes={}, problem="the last figures are stale")
        assert (result.balanced, result.notes) == (
            False,
            ("left out a, b: no measurement of iops: the last figures are stale",),
        )


class TestBoundsAndChoice:
    EIGHTY = Layout().pool("a", *[10] * 8).pool("b")

    @pytest.mark.parametrize("count", [0, 2])
    def test_max_moves_bounds_a_plan_and_says_so(self, count):
        result = planned(self.EIGHTY, max_moves=count)
        assert (len(result.moves), result.balanced) == (count, False)
        assert said(result, f"the limit on moves ({count}) is reached")

    def test_max_gb_is_filled_with_smaller_volumes_and_says_so(self):
        result = planned(Layout().pool("a", 20, 20, 20, 20, 5).pool("b"), max_gb=26)
        assert [move.size_gb for move in result.moves] == [20, 5]
        assert said(result, "it is 20 GB, and the limit on GB leaves 1")

    @pytest.mark.parametrize("bound", [{"max_moves": -1}, {"max_moves": 1.5}, {"max_gb": math.nan}, {"max_gb": "9"}])
    def test_a_bound_that_is_no_amount_is_refused(self, bound):
        with pytest.raises(InvalidRequest, match=next(iter(bound))):
            planned(self.EIGHTY, **bound)

    @pytest.mark.parametrize("choice", CHOICES)
    def test_every_choice_balances_and_gives_the_same_plan_whatever_the_order_of_rows(self, choice):
        inputs, chosen = drifted(30, seed=1).planner_input(), settings(pool_choice=choice)
        result = plan(inputs, chosen)
        assert result.balanced
        assert plan(PlannerInput(inputs.pools[::-1], inputs.volumes[::-1]), chosen) == result

    def test_cycle_takes_the_pools_in_turn(self):
        layout = Layout().pool("a", *[5] * 18).pool("b", outside=20).pool("c", outside=10).pool("d")
        assert [move.target for move in planned(layout, settings(pool_choice="cycle")).moves][:5] == list("bcdbc")

    def test_retry_needs_fewer_moves_the_more_pools_it_draws(self):
        one, many = (planned(drifted(50, 0), settings(pool_choice="retry", retry_count=n)) for n in (1, 20))
        assert len(many.moves) < len(one.moves)

    @pytest.mark.parametrize(("seed", "most_moves", "least_gb"), [(0, 52, 6142), (1, 52, 5810), (2, 44, 5075)])
    def test_a_hundred_drifted_pools_are_balanced_with_nearly_the_least_copying(self, seed, most_moves, least_gb):
        assert workloads.least_gb(workloads.cluster(100, 10, seed)) == pytest.approx(least_gb, abs=1)
        result = planned(drifted(100, seed))
        assert result.balanced
        assert len(result.moves) <= most_moves and least_gb <= result.total_gb <= 1.03 * least_gb
