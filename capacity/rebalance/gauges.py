"""Each metric as shares of the pools' capacity, and what a move does to them."""

import math
from collections.abc import Mapping

import numpy as np

from capacity import accounting
from capacity.accounting.room import cap_bytes, ratio, reserve_bytes
from capacity.model import PoolState
from capacity.model.load import Load
from capacity.rebalance.cluster import Cluster, Floats, Ints, Mask
from capacity.units import round_up

#: The pool settings that stand in for a measured capacity.
DECLARED = {"iops": "total_iops", "throughput": "total_throughput_mbps"}


class Gauge:
    """One metric. NaN marks a figure that is unknown.

    Shares are kept per cell, and a cell is usually one pool. The exception is pools that share a store and have no
    cap of their own. They fill up together, so for space they form one cell, which counts everything on the store.
    """

    def __init__(self, cluster: Cluster, used: Floats, capacity: Floats, amounts: Floats) -> None:
        count = len(cluster.pools)
        self._cluster = cluster
        #: By volume.
        self.amounts = amounts
        #: By cell. A cell has the index of its first pool.
        self.capacity: Floats = np.where(capacity > 0, capacity, np.nan)
        self.shares: Floats = used / self.capacity
        #: By pool: its cell, and the cell of its whole store, in which a capped pool counts as well.
        self.cell: Ints = np.arange(count)
        self.outer_cell: dict[int, int] = {}
        #: By pool: what one unit on it counts for, and whether an arriving volume takes its whole size.
        self.scale: Floats = np.ones(count)
        self.takes_size: Mask = np.zeros(count, np.bool_)

    def leaving(self, volumes: Ints, source: int | Ints) -> Floats:
        """The share that each volume takes from its source."""
        return self.amounts[volumes] * (self.scale[source] / self.capacity[self.cell[source]])

    def arriving(self, volumes: Ints, targets: Ints) -> Floats:
        """The share that each volume (a row) adds to each target (a column)."""
        steps = self._cluster.step_bytes[targets]
        sizes = np.ceil(self._cluster.size_bytes[volumes, None] / steps) * steps
        amounts = np.where(self.takes_size[targets], sizes, self.amounts[volumes, None])
        return amounts * (self.scale[targets] / self.capacity[self.cell[targets]])

    def after(self, volume: int, source: int, target: int) -> Floats:
        """Every cell's share after one move."""
        step, size = int(self._cluster.step_bytes[target]), int(self._cluster.size_bytes[volume])
        arrives = round_up(size, step) if self.takes_size[target] else self.amounts[volume]
        shares = self.shares.copy()
        for pool, amount in ((source, -self.amounts[volume]), (target, arrives)):
            for cell in {self.cell[pool], self.outer_cell.get(pool, self.cell[pool])}:
                # Volumes and pools are measured separately, so a volume's load can seem larger than its pool's.
                shares[cell] = max(0, shares[cell] + amount * self.scale[pool] / self.capacity[cell])
        return shares


def gauge_for(metric: str, cluster: Cluster, loads: Mapping[str, Load]) -> Gauge:
    if metric == "provisioned":
        return _provisioned(cluster)
    if metric == "allocated":
        return _allocated(cluster)
    return _measured(metric, cluster, loads.get(metric, Load()))


def _provisioned(cluster: Cluster) -> Gauge:
    """Each volume's size is divided by its pool's oversubscription ratio, so that a share of 1 is the pool's limit."""
    pools = cluster.pools
    scale = np.array([1 / float(ratio(pool.settings, pool.figures)) for pool in pools])
    # A claim may be newer than the last report.
    used = scale * [float(max(pool.figures.provisioned_bytes, pool.claimed_bytes)) for pool in pools]
    capacity = np.array([accounting.total_bytes(pool) - reserve_bytes(pool) for pool in pools], np.float64)
    gauge = Gauge(cluster, used, capacity, cluster.size_bytes.astype(np.float64))
    gauge.scale = scale
    gauge.takes_size[:] = True
    return _join_stores(gauge, cluster, used)


def _allocated(cluster: Cluster) -> Gauge:
    pools = cluster.pools
    used = np.array([accounting.reported(pool).allocated_bytes for pool in pools], np.float64)
    capacity = np.array([accounting.total_bytes(pool) for pool in pools], np.float64)
    gauge = Gauge(cluster, used, capacity, cluster.allocated_bytes.astype(np.float64))
    gauge.takes_size[:] = [not pool.figures.thin for pool in pools]
    return _join_stores(gauge, cluster, used)


def _join_stores(gauge: Gauge, cluster: Cluster, used: Floats) -> Gauge:
    for members in cluster.stores.values():
        uncapped = [p for p in members if gauge.capacity[p] > 0 and not _capped(cluster.pools[p])]
        if uncapped and len(members) > 1:
            cell = uncapped[0]
            gauge.cell[uncapped] = cell
            gauge.outer_cell.update(dict.fromkeys(members, cell))
            gauge.capacity[cell] = gauge.capacity[uncapped].max()
            gauge.shares[cell] = used[members].sum() / gauge.capacity[cell]
    return gauge


def _capped(pool: PoolState) -> bool:
    cap = cap_bytes(pool.settings, pool.figures)
    return cap is not None and cap < pool.store_total_bytes


def _measured(metric: str, cluster: Cluster, load: Load) -> Gauge:
    def capacity(pool: PoolState) -> object:
        return load.capacities.get(pool.name, getattr(pool.settings, DECLARED[metric]) if metric in DECLARED else None)

    return Gauge(
        cluster,
        used=_figures([load.pools.get(pool.name) for pool in cluster.pools]),
        capacity=_figures([capacity(pool) for pool in cluster.pools]),
        amounts=_figures([load.volumes.get(volume.id) for volume in cluster.volumes]),
    )


def _figures(values: list[object]) -> Floats:
    return np.array([v if isinstance(v, int | float) and 0 <= v < math.inf else np.nan for v in values], np.float64)
