"""Plans the moves that even out pools. Pure: the same input gives the same plan."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from capacity.errors import InvalidRequest
from capacity.model import PoolStatus
from capacity.model.load import SPACE_METRICS, Load
from capacity.rebalance.cluster import Cluster, Ints, Mask
from capacity.rebalance.gauges import DECLARED, gauge_for
from capacity.rebalance.groups import find_groups
from capacity.rebalance.refusals import Refusals
from capacity.rebalance.search import Search
from capacity.rebalance.values import Change, Group, Move, Plan, PlannerInput, Settings
from capacity.units import GIB, exact, show_gb

#: A volume is too small to be worth moving if its share of the pool, times the number of movable volumes there,
#: is less than this fraction of the threshold.
NEGLIGIBLE = 0.01
_MAX_NAMES = 5


def plan(
    inputs: PlannerInput, settings: Settings, *, max_moves: int | None = None, max_gb: float | None = None
) -> Plan:
    if max_moves is not None and (type(max_moves) is not int or max_moves < 0):
        raise InvalidRequest(f"max_moves must be a whole number from 0 up, not {max_moves!r:.40}")
    if max_gb is not None and (exact(max_gb) is None or max_gb < 0):
        raise InvalidRequest(f"max_gb must be a number from 0 up, not {max_gb!r:.40}")
    return _Planner(inputs, settings, max_moves, max_gb).run()


class _Planner:
    def __init__(self, inputs: PlannerInput, settings: Settings, max_moves: int | None, max_gb: float | None) -> None:
        self._inputs = inputs
        self._settings = settings
        self._max_moves = max_moves
        self._left_bytes = math.inf if max_gb is None else max_gb * GIB
        self._cluster = Cluster(inputs)
        self._refusals = Refusals(self._cluster)
        self._gauges = {metric: gauge_for(metric, self._cluster, inputs.loads) for metric in settings.metrics}
        self._moves: list[Move] = []
        self._notes: list[str] = []
        self._all_measured = True
        self._usable = self._usable_pools()
        self._note_shared_stores()
        self._movable = self._movable_volumes()

    def run(self) -> Plan:
        groups = find_groups(self._cluster, self._refusals, self._usable)
        if alone := [self._name(pools[0]) for pools in groups if len(pools) == 1]:
            self._notes.append(f"not compared, with no pool to exchange volumes with: {_listed(alone)}")
        searches = [
            Search(self._cluster, self._refusals, self._gauges, self._settings, pools, self._movable)
            for pools in groups
            if len(pools) > 1
        ]
        spreads, shares = [search.spreads for search in searches], self._shares()
        while self._round(searches):
            pass
        shortfalls = [note for search in searches if (note := self._shortfall(search))]
        after = self._shares()
        return Plan(
            moves=tuple(self._moves),
            balanced=bool(searches) and self._all_measured and not shortfalls,
            thresholds={metric: self._settings.thresholds[metric] for metric in self._gauges},
            groups=tuple(
                Group(
                    tuple(self._name(p) for p in search.pools),
                    {metric: Change(s.deviation, search.spreads[metric].deviation) for metric, s in before.items()},
                )
                for search, before in zip(searches, spreads, strict=True)
            ),
            shares={
                self._name(p): {metric: Change(shares[metric][p], after[metric][p]) for metric in self._gauges}
                for p in np.flatnonzero(self._usable).tolist()
            },
            notes=(*shortfalls, *self._notes),
        )

    def _round(self, searches: Sequence[Search]) -> bool:
        """Give every pool a turn, the worst group first. True if anything moved.

        Another round is then needed, because a move can make room for a pool that has had its turn.
        """
        count = len(self._moves)
        for search in searches:
            search.retry_all_sources()
            search.measure()
        queue = sorted((-search.excess, index) for index, search in enumerate(searches))
        while queue and len(self._moves) != self._max_moves:
            index = heapq.heappop(queue)[1]
            if found := searches[index].next_move(self._left_bytes):
                self._move(*found)
                searches[index].measure()
                heapq.heappush(queue, (-searches[index].excess, index))
        return len(self._moves) > count

    def _move(self, volume: int, target: int) -> None:
        cluster, source = self._cluster, int(self._cluster.home[volume])
        for gauge in self._gauges.values():
            gauge.shares = gauge.after(volume, source, target)
        self._movable[source] = self._movable[source][self._movable[source] != volume]
        self._moves.append(cluster.move(volume, target))
        self._left_bytes -= self._moves[-1].size_bytes
        self._refusals.freed(cluster.stores[cluster.pools[source].store])

    def _usable_pools(self) -> Mask:
        left_out = defaultdict(list)
        usable = np.ones(len(self._cluster.pools), np.bool_)
        for p, pool in enumerate(self._cluster.pools):
            if pool.status is not PoolStatus.UP:
                reason: str | None = f"{pool.status}: {pool.reason}" if pool.reason else pool.status
            elif (reason := self._inputs.no_copy_reasons.get(pool.name)) is None:
                reason = self._unknown_share(p)
            if reason is not None:
                usable[p] = False
                left_out[reason].append(pool.name)
        self._notes += [f"left out {_listed(names)}: {reason}" for reason, names in left_out.items()]
        return usable

    def _unknown_share(self, p: int) -> str | None:
        unknown = [metric for metric, gauge in self._gauges.items() if np.isnan(gauge.shares[gauge.cell[p]])]
        if not unknown:
            return None
        if set(unknown) & set(SPACE_METRICS):
            return "no usable capacity"
        self._all_measured = False
        metric = unknown[0]
        if problem := self._inputs.loads.get(metric, Load()).problem:
            return f"no measurement of {metric}: {problem}"
        if np.isnan(self._gauges[metric].capacity[p]):
            advice = f" (set {DECLARED[metric]}, or have the collector measure it)" if metric in DECLARED else ""
            return f"no known capacity for {metric}{advice}"
        return f"no valid measurement of {metric}"

    def _note_shared_stores(self) -> None:
        joined = defaultdict(set)
        for gauge in self._gauges.values():
            for p in np.flatnonzero(self._usable).tolist():
                joined[gauge.cell[p]].add(self._name(p))
        if stores := [" = ".join(sorted(names)) for names in joined.values() if len(names) > 1]:
            self._notes.append(f"counted as one for space, having one store and no caps: {_listed(stores):.500}")

    def _movable_volumes(self) -> list[Ints]:
        """By pool, largest first."""
        cluster = self._cluster
        free = self._usable[cluster.home]
        staying = defaultdict(list)
        for v, volume in enumerate(cluster.volumes):
            if volume.pinned is not None and free[v]:
                free[v] = False
                staying[volume.pinned].append(v)
        for metric, gauge in self._gauges.items():
            staying[f"no valid measurement of {metric}"] += np.flatnonzero(free & np.isnan(gauge.amounts)).tolist()
            free &= ~np.isnan(gauge.amounts)
        for reason, volumes in staying.items():
            if volumes:
                self._notes.append(f"can't move ({reason}): {_listed([cluster.volumes[v].id for v in volumes])}")
        chosen = self._without_negligible(np.flatnonzero(free))
        chosen = chosen[np.lexsort((-cluster.size_bytes[chosen], cluster.home[chosen]))]
        return np.split(chosen, np.searchsorted(cluster.home[chosen], np.arange(1, len(cluster.pools))))

    def _without_negligible(self, volumes: Ints) -> Ints:
        homes = self._cluster.home[volumes]
        volumes_on_pool = np.bincount(homes)[homes]
        matters = np.zeros(len(volumes), np.bool_)
        for metric, gauge in self._gauges.items():
            matters |= gauge.leaving(volumes, homes) * volumes_on_pool > NEGLIGIBLE * self._settings.thresholds[metric]
        return volumes[matters]

    def _shortfall(self, search: Search) -> str | None:
        over = [
            f"{metric} stays at {s.deviation:.4g}, above its threshold of {s.threshold:g}"
            + ("" if s.weight else " (its weight is 0)")
            for metric, s in search.spreads.items()
            if s.excess
        ]
        if not over:
            return None
        return f"among {_listed([self._name(p) for p in search.pools])}, {' and '.join(over)}: {self._cause(search)}"

    def _cause(self, search: Search) -> str:
        if len(self._moves) == self._max_moves:
            return f"the limit on moves ({self._max_moves}) is reached"
        move = search.best_ignoring_rules()
        if move is None:
            return "no volume that is free to move would lower the weighted deviation by a real margin"
        volume = self._cluster.volumes[move[0]]
        reason = self._refusals.reason(*move) or (
            f"it is {show_gb(volume.size_bytes)} GB, and the limit on GB leaves {show_gb(int(self._left_bytes))}"
        )
        example = f"{volume.id} from {volume.pool} to {self._name(move[1])}"
        return f"no move that would help is allowed, such as {example}: {reason}"

    def _shares(self) -> dict[str, list[float]]:
        return {metric: gauge.shares[gauge.cell].tolist() for metric, gauge in self._gauges.items()}

    def _name(self, p: int) -> str:
        return self._cluster.pools[p].name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else "")
