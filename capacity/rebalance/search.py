"""Finds the next move within one group of pools."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from capacity.model.load import SPACE_METRICS
from capacity.rebalance.cluster import Cluster, Floats, Ints, Mask
from capacity.rebalance.gauges import Gauge
from capacity.rebalance.refusals import Refusals
from capacity.rebalance.values import Settings

#: A move must lower the deviation by this fraction of the share that it shifts, divided by the number of pools.
#: A fixed amount wouldn't do: among a thousand pools, the best move changes the deviation in its fifth decimal.
MARGIN = 0.1
#: A deviation that lands on its threshold is within it, whatever rounding says.
EPSILON = 1e-9
#: Moves are ranked by gain / size ** an exponent, where 0 makes the fewest moves and 1 copies the fewest GB.
#: The exponent rises from the first of these to the second as the deviations near their thresholds.
FAR_EXPONENT, NEAR_EXPONENT = 0.25, 0.8
#: The gain of a move that meets every threshold is multiplied by this. One that falls just short needs another
#: after it, and most of that one would be copied for nothing.
LAST_MOVE_BONUS = 1.4

# A volume of which at most this share is written counts as empty.
_EMPTY_SHARE = 0.01
# How many of a pool's volumes, and how many targets, are compared before all the others are.
_FIRST_VOLUMES = 128
_FIRST_TARGETS = 8
# How many of the most loaded pools are searched for a move to quote in a note.
_EXAMPLE_SOURCES = 128
# The most pairs of a volume and a target that are scored at once, to bound the memory.
_BATCH_PAIRS = 1 << 16


class _Spread(NamedTuple):
    """One metric over one group, now."""

    gauge: Gauge
    weight: float
    threshold: float
    cells: Ints
    mean: float
    deviation: float

    @property
    def excess(self) -> float:
        return max(0.0, self.deviation - self.threshold - EPSILON)


class Search:
    def __init__(
        self,
        cluster: Cluster,
        refusals: Refusals,
        gauges: Mapping[str, Gauge],
        settings: Settings,
        pools: Ints,
        movable: list[Ints],
    ) -> None:
        self.pools = pools
        self._cluster = cluster
        self._refusals = refusals
        self._gauges = gauges
        self._settings = settings
        #: By pool, the volumes that may still move, largest first.
        self._movable = movable
        self._cells = {metric: np.unique(gauge.cell[pools]) for metric, gauge in gauges.items()}
        self._exhausted: Mask = np.zeros(len(pools), np.bool_)
        self._chance = random.Random(0)
        self._last_target = -1
        self.measure()

    def measure(self) -> None:
        """Read the gauges again."""
        self.spreads = {}
        for metric, gauge in self._gauges.items():
            cells, settings = self._cells[metric], self._settings
            self.spreads[metric] = _Spread(
                gauge, settings.weights[metric], settings.thresholds[metric], cells, *_moments(gauge.shares[cells])
            )
        self._over = [spread for spread in self.spreads.values() if spread.excess and spread.weight]
        self.excess = sum(spread.weight * spread.excess for spread in self._over)

    def retry_all_sources(self) -> None:
        """Forget which pools had no useful move, so that they are searched again."""
        self._exhausted[:] = False

    def next_move(self, left_bytes: float) -> tuple[int, int] | None:
        """A volume and its target: from the most loaded pool that has a move that is allowed and worth it."""
        self.measure()
        if not self._over:
            return None
        pressure = self._pressure()
        while not self._exhausted.all():
            position = np.where(self._exhausted, -np.inf, pressure).argmax()
            if found := self._move_from(int(self.pools[position]), pressure, left_bytes):
                self._last_target = found[1]
                return found
            self._exhausted[position] = True
        return None

    def best_ignoring_rules(self) -> tuple[int, int] | None:
        """A move from one of the most loaded pools that would help, whether or not it is allowed."""
        if not self._over:
            return None
        pressure = self._pressure()
        for source in self.pools[np.argsort(-pressure, kind="stable")[:_EXAMPLE_SOURCES]].tolist():
            volumes, emptier = _sample(self._movable[source]), self._emptier(source)
            targets = self.pools[emptier][np.argsort(pressure[emptier], kind="stable")[:_FIRST_TARGETS]]
            if (scores := self._scores(volumes, source, targets)).any():
                row, column = divmod(int(scores.argmax()), len(targets))
                if self._confirmed(int(volumes[row]), source, int(targets[column])):
                    return int(volumes[row]), int(targets[column])
        return None

    def _pressure(self) -> Floats:
        """How far each pool stands above the rest, in the metrics that are over their thresholds."""
        pressure = np.zeros(len(self.pools))
        for s in self._over:
            pressure += (s.gauge.shares[s.gauge.cell[self.pools]] - s.mean) * (s.weight / s.deviation)
        return pressure

    def _emptier(self, source: int) -> Mask:
        """The pools that are less loaded than the source, which are the only targets.

        Where pools differ in size, a move to a fuller pool can lower the deviation too, but is never useful.
        """
        emptier = np.zeros(len(self.pools), np.bool_)
        for s in self._over:
            emptier |= s.gauge.shares[s.gauge.cell[self.pools]] < s.gauge.shares[s.gauge.cell[source]]
        return emptier

    def _move_from(self, source: int, pressure: Floats, left_bytes: float) -> tuple[int, int] | None:
        volumes, sizes = self._movable[source], self._cluster.size_bytes
        if len(volumes) and sizes[volumes[0]] > left_bytes:
            volumes = volumes[sizes[volumes] <= left_bytes]
        if not len(volumes):
            return None
        useful = self._emptier(source) & (self._cluster.room_bytes[self.pools] >= sizes[volumes[-1]])
        targets, width = self._in_turn(self.pools[useful], pressure[useful])
        # The first few pools and a sample of the volumes nearly always hold a good move. Failing that, try all.
        for some in _batches(volumes, len(targets)):
            waiting, count = targets, width
            while len(waiting := waiting[~np.logical_and.reduce(self._refusals.known_refusals(some))[waiting]]):
                if found := self._best_of(some, source, waiting[:count]):
                    return found
                waiting, count = waiting[count:], count * 8
        return None

    def _in_turn(self, targets: Ints, pressure: Floats) -> tuple[Ints, int]:
        """The order in which `pool_choice` takes the targets, and how many it compares at first."""
        if self._settings.pool_choice == "retry":
            order = np.random.default_rng(self._chance.getrandbits(32)).permutation(targets)
            return order, max(1, self._settings.retry_count)
        if self._settings.pool_choice == "cycle":
            return np.roll(targets, -int(np.searchsorted(targets, self._last_target, side="right"))), 1
        return targets[np.argsort(pressure, kind="stable")], _FIRST_TARGETS

    def _best_of(self, volumes: Ints, source: int, targets: Ints) -> tuple[int, int] | None:
        scores = self._scores(volumes, source, targets)
        scores[self._cluster.size_bytes[volumes, None] > self._cluster.room_bytes[targets]] = 0
        scores[self._refusals.known_refusals(volumes)[:, targets]] = 0
        while True:
            row, column = divmod(int(scores.argmax()), len(targets))
            if not scores[row, column]:
                return None
            volume, target = int(volumes[row]), int(targets[column])
            if self._refusals.reason(volume, target) is None and self._confirmed(volume, source, target):
                return volume, target
            scores[row, column] = 0
            scores[self._refusals.known_refusals(volumes)[:, target], column] = 0

    def _scores(self, volumes: Ints, source: int, targets: Ints) -> Floats:
        """Each volume (a row) on each target (a column): above 0 where the move is worth making."""
        deviations, shifts = [], []
        for s in self.spreads.values():
            gauge, count = s.gauge, len(s.cells)
            out, into = gauge.leaving(volumes, source)[:, None], gauge.arriving(volumes, targets)
            source_off = gauge.shares[gauge.cell[source]] - s.mean
            target_off = gauge.shares[gauge.cell[targets]] - s.mean
            # What two changed shares do to the sum of squares, the mean's own shift included.
            change = out * (out - 2 * source_off) + into * (into + 2 * target_off) - (into - out) ** 2 / count
            change[:, gauge.cell[targets] == gauge.cell[source]] = 0
            deviations.append(np.sqrt(np.maximum(s.deviation**2 + change / count, 0)))
            shifts.append((out + into) / (2 * count))
        worth = self._worth(deviations, shifts) * self._relieves(volumes, source)[:, None]
        return worth / self._cluster.size_bytes[volumes, None] ** self._size_exponent()

    def _size_exponent(self) -> float:
        """How strongly to prefer small volumes.

        Far from the thresholds, all of a large volume is needed, and it saves moves. Near them, it would take its
        two pools further than the plan has to, and part of it would be copied for nothing.
        """
        nearness = sum(s.weight * s.threshold for s in self._over) / sum(s.weight * s.deviation for s in self._over)
        return FAR_EXPONENT + (NEAR_EXPONENT - FAR_EXPONENT) * nearness**2

    def _relieves(self, volumes: Ints, source: int) -> Mask:
        """Whether each volume's leaving helps its pool. An empty one frees nothing where physical space is scarcer."""
        cluster, (promised, written) = self._cluster, map(self._gauges.get, SPACE_METRICS)
        if promised and written and cluster.pools[source].figures.thin:
            cell = written.cell[source]
            if written.shares[cell] > promised.shares[cell]:
                return cluster.allocated_bytes[volumes] > _EMPTY_SHARE * cluster.size_bytes[volumes]
        return np.ones(len(volumes), np.bool_)

    def _worth(self, deviations: list[Floats], shifts: list[Floats]) -> Floats:
        """What it is worth to bring the deviations to these, or 0 where the margin is not met."""
        gain = excess = margin = np.zeros(1)
        for s, deviation, shift in zip(self.spreads.values(), deviations, shifts, strict=True):
            gain = gain + s.weight * (s.deviation - deviation)
            excess = excess + s.weight * np.maximum(deviation - (s.threshold + EPSILON), 0)
            margin = margin + (s.weight * MARGIN) * shift
        relief = self.excess - excess
        # The second test stops moves that only improve metrics which are within their thresholds already.
        enough = (gain > margin) & (relief >= np.minimum(margin, self.excess))
        return np.where(enough, np.where(excess, relief, relief * LAST_MOVE_BONUS), 0)

    def _confirmed(self, volume: int, source: int, target: int) -> bool:
        """`_scores` assumes that only two shares change. On a shared store more can, so compute them all."""
        cluster = self._cluster
        if all(len(cluster.stores[cluster.pools[p].store]) == 1 for p in (source, target)):
            return True
        deviations, shifts = [], []
        for s in self.spreads.values():
            after = s.gauge.after(volume, source, target)[s.cells]
            deviations.append(np.array([_moments(after)[1]]))
            shifts.append(np.array([np.abs(after - s.gauge.shares[s.cells]).mean() / 2]))
        return bool(self._worth(deviations, shifts)[0])


def _moments(shares: Floats) -> tuple[float, float]:
    """The mean and the standard deviation, in a quarter of the time that NumPy's own take."""
    mean = float(shares.sum()) / len(shares)
    offsets = shares - mean
    return mean, math.sqrt(float(offsets @ offsets) / len(shares))


def _sample(volumes: Ints) -> Ints:
    return volumes[:: len(volumes) // _FIRST_VOLUMES + 1] if len(volumes) > _FIRST_VOLUMES else volumes


def _batches(volumes: Ints, targets: int) -> Iterator[Ints]:
    yield _sample(volumes)
    if len(volumes) > _FIRST_VOLUMES:
        length = max(_FIRST_VOLUMES, _BATCH_PAIRS // max(1, targets))
        yield from (volumes[start : start + length] for start in range(0, len(volumes), length))
