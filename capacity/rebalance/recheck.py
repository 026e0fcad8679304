"""Whether a planned move still evens the pools out, now that they may have changed."""

from collections.abc import Mapping

import numpy as np

from capacity.model import Policy, PoolState, Request
from capacity.rebalance.cluster import Cluster
from capacity.rebalance.gauges import gauge_for
from capacity.rebalance.values import Move, PlacedVolume, Plan, PlannerInput


def still_helps(pools: Mapping[str, PoolState], plan: Plan, move: Move) -> bool:
    """Only a plan for `provisioned` alone can be judged from the pools' figures; any other's moves pass."""
    group = next((group.pools for group in plan.groups if move.source in group.pools), ())
    if set(plan.thresholds) != {"provisioned"} or not {move.source, move.target} <= pools.keys() & set(group):
        return True
    stores = {pools[name].store for name in group if name in pools}
    volume = PlacedVolume(move.volume_id, move.source, move.size_bytes, None, Request(0), Policy(""))
    cluster = Cluster(PlannerInput([pool for pool in pools.values() if pool.store in stores], [volume]))
    gauge = gauge_for("provisioned", cluster, {})
    cells = np.unique(gauge.cell[[cluster.index[name] for name in group if name in pools]])
    after = gauge.after(0, cluster.index[move.source], cluster.index[move.target])
    return bool(np.nanstd(after[cells]) < np.nanstd(gauge.shares[cells]))
