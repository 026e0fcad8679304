"""Plans for mixed clusters, replayed move by move on books that are worked out afresh each time."""

import random
import statistics
from fractions import Fraction

import pytest

from capacity.model import PoolStatus, VerdictKind
from capacity.model.load import Load
from capacity.rebalance.planner import plan
from capacity.rebalance.values import Plan
from capacity.scheduler.engine import Scheduler
from capacity.units import GIB, MIB
from tests.rebalance.clusters import Layout, settings

RULES = [None, None, None, "volume.size < 12", "capabilities.utilization < 60"]
REQUESTS = [
    {},
    {},
    {"extra_specs": {"tier": "gold"}},
    {"extra_specs": {"resources:iops": "100"}},
    {"pools": ("p[0-3]",)},
]


def mixed(chance):
    layout = Layout()
    for index in range(chance.randint(2, 8)):
        name, shared = f"p{index}", index < 3 and chance.random() < 0.5
        layout.pool(
            name,
            total=400 if shared else chance.choice([130, 200, 500]),
            store="shared" if shared else None,
            ratio=chance.choice([None, None, 1, 4]),
            step=chance.choice([MIB, MIB, 2 * GIB]),
            cap_bytes=chance.choice([None, 128 * GIB]),
            reserved_percentage=Fraction(chance.choice([0, 0, 10])),
            max_volumes=chance.choice([None, None, 6]),
            total_iops=chance.choice([300, 1000]),
            filter_function=chance.choice(RULES),
            extra_capabilities={"tier": chance.choice(["gold", "bulk"])},
            state={"status": PoolStatus.DOWN if chance.random() < 0.1 else PoolStatus.UP},
        )
        for part in range(chance.choice([0, 1, 6, 6])):
            size, elsewhere = chance.randint(1, 20), [v.id for v in layout.volumes if v.pool != name]
            layout.volume(
                f"{name}.{part}",
                name,
                size,
                written=chance.randint(0, size) if layout.pools[name][3].thin else None,
                pinned="attached" if chance.random() < 0.1 else None,
                apart=tuple(chance.sample(elsewhere, min(len(elsewhere), chance.choice([0, 0, 2])))),
                **chance.choice(REQUESTS),
            )
    return layout


def input_of(layout, iops):
    pools = {name: sum(iops[v.id] for v in layout.volumes if v.pool == name) for name in layout.pools}
    return layout.planner_input(loads={"iops": Load(pools, iops)})


def weighted_deviation(layout, inputs, chosen, pools):
    shares, total = plan(inputs, chosen, max_moves=0).shares, 0
    for metric, weight in chosen.weights.items():
        # For space, the pools of one store that have no cap count once.
        cells = {
            layout.pools[name][0] if metric != "iops" and not layout.pools[name][2].cap_bytes else name: name
            for name in pools
        }
        total += weight * statistics.pstdev(shares[name][metric].before for name in cells.values())
    return total


@pytest.mark.parametrize("seed", range(150))
def test_every_move_is_allowed_when_its_turn_comes_and_does_what_the_plan_says(seed):
    chance = random.Random(seed)
    layout = mixed(chance)
    iops = {volume.id: chance.randint(0, 100) for volume in layout.volumes}
    metrics = chance.sample(["provisioned", "allocated", "iops"], chance.randint(1, 3))
    chosen = settings(
        {metric: chance.choice([0.5, 1, 2]) for metric in metrics},
        chance.choice(["fullsearch", "retry", "cycle"]),
        **{metric: chance.choice([0, 0.03, 0.1]) for metric in metrics},
    )
    max_gb = chance.choice([None, None, 30])
    inputs = input_of(layout, iops)
    result = plan(inputs, chosen, max_gb=max_gb)
    assert inputs == input_of(layout, iops)
    assert Plan.from_json(result.to_json()) == result
    assert len({move.volume_id for move in result.moves}) == len(result.moves)
    assert max_gb is None or result.total_gb <= max_gb

    for move in result.moves:
        (volume,) = (each for each in layout.volumes if each.id == move.volume_id)
        pools = {pool.name: pool for pool in inputs.pools}
        request = volume.request._replace(size_bytes=volume.size_bytes)
        assert (volume.pool, volume.pinned, pools[move.source].status) == (move.source, None, PoolStatus.UP)
        assert Scheduler().judge(request, volume.policy, pools[move.target]).kind is VerdictKind.FITS
        assert layout.written[volume.id] <= pools[move.target].figures.available_bytes
        neighbours = [each for each in layout.volumes if each.pool == move.target]
        assert not any(each.id in volume.apart or volume.id in each.apart for each in neighbours)

        (group,) = (each.pools for each in result.groups if {move.source, move.target} <= set(each.pools))
        before = weighted_deviation(layout, inputs, chosen, group)
        layout = layout.after(move)
        inputs = input_of(layout, iops)
        assert weighted_deviation(layout, inputs, chosen, group) < before - 1e-6

    second = plan(inputs, chosen)
    for name, shares in result.shares.items():
        assert {m: c.before for m, c in second.shares[name].items()} == pytest.approx(
            {m: c.after for m, c in shares.items()}
        )
    within = all(change.after <= chosen.thresholds[metric] + 1e-9 for metric, change in result.deviations.items())
    assert within == (not any("above its threshold" in note for note in result.notes))
    assert result.balanced == (within and bool(result.groups))
    if second.moves and max_gb is None and [g.pools for g in second.groups] == [g.pools for g in result.groups]:
        # The first plan left undone only what would have moved a volume twice.
        assert second.moves[0].volume_id in {move.volume_id for move in result.moves}
