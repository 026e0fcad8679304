"""Decides where a request goes, and says why."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from capacity import accounting
from capacity.model import Decision, Explanation, Policy, PoolState, PoolStatus, Request, Verdict, VerdictKind
from capacity.model.decision import ALL, Verdicts
from capacity.model.pool_set import PoolSet
from capacity.scheduler import advice, columns, extra_specs
from capacity.scheduler.filters import CapacityFilter, DriverFilter, RetryFilter, StatusFilter
from capacity.scheduler.policy import Plan, is_built_in, plan, rejection, score, visible
from capacity.scheduler.table import Column, Table
from capacity.scheduler.weighers import goodness
from capacity.units import to_gb

LEADERS = 3
#: The key of `Decision.filtered` that counts the pools which suit the request but are full.
FULL = CapacityFilter.__name__

_SPACE_ONLY_FILTERS = [(each.__name__, each()) for each in (StatusFilter, RetryFilter)]


class _Weighed(NamedTuple):
    #: The rows of the pools that fit, in name order, and their weights.
    rows: Column
    weights: Column
    filtered: dict[str, int]
    #: Which pools pass each filter, with the status first and the capacity check last.
    masks: list[tuple[str, Column | None]]


class _Ranked(NamedTuple):
    """The rows of each kind of verdict, in the order of `Scheduler.verdicts`."""

    fitting: Column
    weights: Column
    full: Column
    unsuitable: Column
    down: Column


class Scheduler:
    """Every answer is a function of the pools, the request and the policy alone. Not thread-safe."""

    def __init__(self, pools: Iterable[PoolState] = ()) -> None:
        self._pools = PoolSet(pools)
        self.pools: Mapping[str, PoolState] = self._pools
        # Pools seldom come or go, so the table is then simply made again.
        self._table: Table | None = None
        self._plan = lru_cache(maxsize=1024)(plan)

    def put(self, pool: PoolState) -> None:
        old = self._pools.get(pool.name)
        self._pools.put(pool)
        if old is None:
            self._table = None
        elif self._table is not None and old is not pool:
            self._table.pool_changed(old, pool)

    def put_with_mates(self, pool: PoolState) -> None:
        """Also give the other pools of its store the store's budgets as it has them."""
        self.put(pool)
        if self._pools.put_with_mates(pool) and self._table is not None:
            self._table.store_changed(pool)

    def remove(self, name: str) -> None:
        if name in self._pools:
            self._pools.remove(name)
            self._table = None

    def decide(self, request: Request, policy: Policy) -> Decision:
        if request.space_only:
            verdicts = list(self.verdicts(request, policy))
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

    def verdicts(self, request: Request, policy: Policy) -> Verdicts:
        """The pools that fit, best first; then the full ones, roomiest first; the unsuitable; and those down.

        They are of the pools as they are now, whenever they are read.
        """
        steps = self._plan(policy)
        if request.space_only:
            pool = self._pools.get(str(request.beside))
            return Verdicts.of([_judge(pool, request, steps)] if pool else [])
        table, pools = self._current_table(), self._pools.copy()
        ranked = _rank(table, request, steps)
        kinds: dict[str, VerdictKind] = {}
        for kind, rows in (
            (VerdictKind.FITS, ranked.fitting),
            (VerdictKind.FULL, ranked.full),
            (VerdictKind.UNSUITABLE, ranked.unsuitable),
            (VerdictKind.DOWN, ranked.down),
        ):
            kinds |= dict.fromkeys(map(table.names.__getitem__, rows.tolist()), kind)
        # The pools that fit come first.
        weights = dict(zip(kinds, ranked.weights.tolist(), strict=False))
        return Verdicts(kinds, lambda name: _judge(pools[name], request, steps, weights.get(name)))

    def explain(self, request: Request, policy: Policy, part: slice = ALL) -> Explanation:
        """Only the verdicts in `part` are put into words, which is what takes time."""
        choice, steps = self.decide(request, policy).pool, self._plan(policy)
        adviser = advice.Adviser(self.pools, request, lambda pool, request: _judge(pool, request, steps))
        verdicts = self.verdicts(request, policy)
        if request.space_only:
            # A snapshot's size is not the caller's to choose.
            largest_bytes, where = 0, None
        else:
            table = self._current_table()
            largest_bytes, where = adviser.largest(table.at(_may_take_any_size(table, request, steps)))
        full, down = ([self._pools[n] for n in verdicts.pools(kind)] for kind in (VerdictKind.FULL, VerdictKind.DOWN))
        suggestions = () if choice else adviser.suggestions(full, down, largest_bytes, where)
        shown = tuple(map(verdicts.on, list(verdicts.kinds)[part]))
        return Explanation(choice, policy.name, to_gb(request.size_bytes), shown, to_gb(largest_bytes), suggestions)

    def _current_table(self) -> Table:
        if self._table is None:
            self._table = Table(self._pools)
        return self._table


def _judge(pool: PoolState, request: Request, steps: Plan, weight: float | None = None) -> Verdict:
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
    return Verdict(pool.name, VerdictKind.FITS, reason=goodness(pool, request)[1], weight=weight, room_gb=room_gb)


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
    rows, filtered = _survivors(masks, len(table.names))
    weights = np.zeros(len(rows))
    for values, multiplier in scored if len(rows) > 1 else ():
        if len(rows) < len(values):
            values = values[rows]
        low, high = values[values.argmin()], values[values.argmax()]
        if high > low:
            weights += (values - low) / (high - low) * multiplier
    if request.beside and len(rows) > 1:
        weights[rows == table.rows.get(request.beside, -1)] = weights.max() + 1
    return _Weighed(rows, weights, filtered, masks)


def _rank(table: Table, request: Request, steps: Plan) -> _Ranked:
    rows, weights, _, masks = _weigh(table, request, steps)
    best_first = np.lexsort((_tiebreak(table, rows, steps.packs), -weights))
    up, suitable = (table.marked(_survivors(some, len(table.names))[0]) for some in (masks[:1], masks[:-1]))
    full = _roomiest_first(table, (suitable & ~table.marked(rows)).nonzero()[0])
    return _Ranked(rows[best_first], weights[best_first], full, (up & ~suitable).nonzero()[0], (~up).nonzero()[0])


def _may_take_any_size(table: Table, request: Request, steps: Plan) -> Column:
    """The rows that pass each filter whose answer can't depend on the size, roomiest first."""
    blind = [(name, each) for name, each in steps.filters if is_built_in(each) and type(each) is not DriverFilter]
    masks = [(name, columns.passing(table, each, request)) for name, each in blind]
    return _roomiest_first(table, _survivors(masks, len(table.names))[0])


def _roomiest_first(table: Table, rows: Column) -> Column:
    return rows[np.argsort(-columns.room(table)[rows], kind="stable")]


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
    rows, weights = weighed.rows, weighed.weights
    count = min(LEADERS, len(rows))
    leaders: list[tuple[str, float]] = []
    while len(leaders) < count:
        best = weights[weights.argmax()]
        tied = (weights == best).nonzero()[0]
        tiebreak = _tiebreak(table, rows[tied], packs)
        for _ in range(min(len(tied), count - len(leaders))):
            at = tiebreak.argmin()
            leaders.append((table.names[rows[tied[at]]], float(best)))
            tiebreak[at], weights[tied[at]] = np.inf, -np.inf
    return tuple(leaders)
