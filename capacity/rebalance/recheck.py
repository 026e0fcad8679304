"""Whether a planned move still evens the pools out, now that they may have changed."""

from collections.abc import Mapping

import numpy as np

from capacity.model import Policy, PoolState, Request
from capacity.model.load import SPACE_METRICS
from capacity.rebalance.cluster import Cluster
from capacity.rebalance.gauges import gauge_for
from capacity.rebalance.values import Move, PlacedVolume, Plan, PlannerInput


def still_helps(
    pools: Mapping[str, PoolState],
    plan: Plan,
    move: Move,
    written_bytes: int | None = None,
    last_written_bytes: int = 0,
) -> bool:
    """Always true if the plan has a metric other than space, because the pools' figures can't judge that."""
    group = next((group.pools for group in plan.groups if move.source in group.pools), ())
    if not set(plan.thresholds) <= set(SPACE_METRICS) or not {move.source, move.target} <= pools.keys() & set(group):
        return True
    stores = {pools[name].store for name in group if name in pools}
    volume = PlacedVolume(move.volume_id, move.source, move.size_bytes, written_bytes, Request(0), Policy(""))
    volume = volume._replace(last_written_bytes=last_written_bytes)
    cluster = Cluster(PlannerInput([pool for pool in pools.values() if pool.store in stores], [volume]))
    source, target = cluster.index[move.source], cluster.index[move.target]
    if cluster.endangers(0, target):
        return False
    for gauge in (gauge_for(metric, cluster, {}) for metric in plan.thresholds):
        cells = np.unique(gauge.cell[[cluster.index[name] for name in group if name in pools]])
        if np.nanstd(gauge.after(0, source, target)[cells]) < np.nanstd(gauge.shares[cells]):
            return True
    return False
