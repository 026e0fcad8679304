"""Decides where a request goes, and says why."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from capacity import accounting
from capacity.model import Decision, Explanation, Policy, PoolState, PoolStatus, Request, Verdict, VerdictKind
from capacity.scheduler import advice, columns, extra_specs
from capacity.scheduler.filters import CapacityFilter, RetryFilter, StatusFilter
from capacity.scheduler.policy import Plan, is_built_in, plan, rejection, score, visible
from capacity.scheduler.table import Column, Table
from capacity.scheduler.weighers import goodness
from capacity.units import to_gb

LEADERS = 3
#: The key of `Decision.filtered` that counts the pools which suit the request but are full.
FULL = CapacityFilter.__name__

_KINDS = list(VerdictKind)
_SPACE_ONLY_FILTERS = [(each.__name__, each()) for each in (StatusFilter, RetryFilter)]


class _Weighed(NamedTuple):
    #: The rows of the pools that fit, in name order, and their weights.
    rows: Column
    weights: Column
    filtered: dict[str, int]


class Scheduler:
    """Every answer is a function of the pools, the request and the policy alone. Not thread-safe."""

    def __init__(self, pools: Iterable[PoolState] = ()) -> None:
        self._pools = {pool.name: pool for pool in pools}
        self.pools: Mapping[str, PoolState] = MappingProxyType(self._pools)
        # Pools seldom come or go, so the table is then simply made again.
        self._table: Table | None = None
        self._plan = lru_cache(maxsize=1024)(plan)

    def put(self, pool: PoolState) -> None:
        old = self._pools.get(pool.name)
        self._pools[pool.name] = pool
        if old is None:
            self._table = None
        elif self._table is not None and old is not pool:
            self._table.replace(pool)

    def remove(self, name: str) -> None:
        if self._pools.pop(name, None) is not None:
            self._table = None

    def decide(self, request: Request, policy: Policy) -> Decision:
        if request.space_only:
            verdicts = self.verdicts(request, policy)
            leaders = tuple((each.pool, 0.0) for each in verdicts if each.kind is VerdictKind.FITS)
            return Decision(request.beside if leaders else None, leaders, {v.filter: 1 for v in verdicts if v.filter})
        table, steps = self._current_table(), self._plan(policy)
        weighed = _weigh(table, request, steps)
        leaders = _leaders(table, weighed, steps.packs)
        return Decision(leaders[0][0] if leaders else None, leaders, weighed.filtered)

    def judge(self, request: Request, policy: Policy, pool: PoolState) -> Verdict:
        """The verdict on any one pool. It has no weight, because weights come from comparing pools."""
        extra_specs.check(request.extra_specs)
        return _judge(pool, request, self._plan(policy))

    def verdicts(self, request: Request, policy: Policy) -> list[Verdict]:
        """The pools that fit, best first; then the full ones, roomiest first; the unsuitable; and those down."""
        if request.space_only:
            pool = self._pools.get(str(request.beside))
            return [_judge(pool, request, self._plan(policy))] if pool else []
        table, steps = self._current_table(), self._plan(policy)
        rows, weights, _ = _weigh(table, request, steps)
        fitting = [
            replace(_judge(table.pools[rows[at]], request, steps), weight=float(weights[at]))
            for at in np.lexsort((_tiebreak(table, rows, steps.packs), -weights))
        ]
        taken = set(rows.tolist())
        others = [_judge(pool, request, steps) for row, pool in enumerate(table.pools) if row not in taken]
        others.sort(key=lambda each: (_KINDS.index(each.kind), -each.room_gb if each.kind is VerdictKind.FULL else 0))
        return fitting + others

    def explain(self, request: Request, policy: Policy) -> Explanation:
        verdicts, steps = self.verdicts(request, policy), self._plan(policy)
        choice = verdicts[0].pool if verdicts and verdicts[0].kind is VerdictKind.FITS else None
        adviser = advice.Adviser(self.pools, request, lambda pool, request: _judge(pool, request, steps))
        # A snapshot's size is not the caller's to choose.
        largest_bytes, where = (0, None) if request.space_only else adviser.largest()
        suggestions = () if choice else adviser.suggestions(verdicts, largest_bytes, where)
        return Explanation(
            choice, policy.name, to_gb(request.size_bytes), tuple(verdicts), to_gb(largest_bytes), suggestions
        )

    def _current_table(self) -> Table:
        if self._table is None:
            self._table = Table(self._pools.values())
        return self._table


def _judge(pool: PoolState, request: Request, steps: Plan) -> Verdict:
    room_gb = to_gb(accounting.room_bytes(pool))
    for name, plugin in _SPACE_ONLY_FILTERS if request.space_only else steps.filters:
        if reason := rejection(plugin, pool, visible(plugin, request)):
            if type(plugin) is StatusFilter:
                return Verdict(pool.name, VerdictKind.DOWN, name, reason, disabled=pool.status is PoolStatus.DISABLED)
            return Verdict(pool.name, VerdictKind.UNSUITABLE, name, reason, room_gb=room_gb)
    for name, weigher, _ in () if request.space_only else steps.weighers:
        if not is_built_in(weigher) and (reason := score(weigher, pool, visible(weigher, request))[1]):
            return Verdict(pool.name, VerdictKind.UNSUITABLE, name, reason, room_gb=room_gb)
    if reason := CapacityFilter().reject(pool, request):
        return Verdict(pool.name, VerdictKind.FULL, FULL, reason, room_gb=room_gb)
    return Verdict(pool.name, VerdictKind.FITS, reason=goodness(pool, request)[1], room_gb=room_gb)


def _weigh(table: Table, request: Request, steps: Plan) -> _Weighed:
    if request.extra_specs:
        extra_specs.check(request.extra_specs)
    masks = [(name, columns.passing(table, plugin, request)) for name, plugin in steps.filters]
    scored = []
    for name, weigher, multiplier in steps.weighers:
        if (values := columns.scores(table, weigher, request)) is not None:
            scored.append((values, multiplier))
            if not is_built_in(weigher):
                masks.append((name, ~np.isnan(values)))
    masks.append((FULL, columns.fitting(table, request)))
    rows, filtered = _survivors(masks, len(table.pools))
    weights = np.zeros(len(rows))
    for values, multiplier in scored if len(rows) > 1 else ():
        if len(rows) < len(values):
            values = values[rows]
        low, high = values[values.argmin()], values[values.argmax()]
        if high > low:
            weights += (values - low) / (high - low) * multiplier
    if request.beside and len(rows) > 1:
        weights[rows == table.rows.get(request.beside, -1)] = weights.max() + 1
    return _Weighed(rows, weights, filtered)


def _survivors(masks: list[tuple[str, Column | None]], count: int) -> tuple[Column, dict[str, int]]:
    """The rows that pass every mask, and how many each mask was the first to exclude."""
    filtered: dict[str, int] = {}
    alive = None
    for name, mask in masks:
        if mask is None:
            continue
        both = mask if alive is None else alive & mask
        if lost := count - int(np.count_nonzero(both)):
            filtered[name] = filtered.get(name, 0) + lost
            alive, count = both, count - lost
    return np.arange(count) if alive is None else alive.nonzero()[0], filtered


def _tiebreak(table: Table, rows: Column, packs: bool) -> Column:
    """Less is better."""
    claimed: Column = columns.claimed(table)[rows]
    return -claimed if packs else claimed


def _leaders(table: Table, weighed: _Weighed, packs: bool) -> tuple[tuple[str, float], ...]:
    """The first few pools in the order of `verdicts`, found without sorting thousands. Overwrites the weights."""
    rows, weights, _ = weighed
    count = min(LEADERS, len(rows))
    leaders: list[tuple[str, float]] = []
    while len(leaders) < count:
        best = weights[weights.argmax()]
        tied = (weights == best).nonzero()[0]
        tiebreak = _tiebreak(table, rows[tied], packs)
        for _ in range(min(len(tied), count - len(leaders))):
            at = tiebreak.argmin()
            leaders.append((table.pools[rows[tied[at]]].name, float(best)))
            tiebreak[at], weights[tied[at]] = np.inf, -np.inf
    return tuple(leaders)
