"""Seeded histories of a pool's use, with the day on which each really fills, and two forecasts of that day."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from capacity.accounting import usage
from capacity.forecast import outlook
from capacity.model import Budget, Figures, Forecast, PoolSettings, PoolState, Resource
from capacity.model.pool import POOL_RESOURCES
from capacity.units import DAY_US, GIB

PAST_DAYS = outlook.WINDOW_DAYS
_DAYS = PAST_DAYS + 2000
_FIRST_DAY = 20_000
_GB_A_DAY = 10


class History(NamedTuple):
    """A figure for each day up to today, in GB."""

    used: np.ndarray
    total: np.ndarray
    true_days: float


def _traffic(chance: np.random.Generator) -> np.ndarray:
    """Volumes of 1 to 20 GB come and go at random, and a few more come."""
    sizes = np.array([1, 2, 5, 10, 20])
    creates, deletes = (chance.poisson(rate / sizes.sum(), (_DAYS, 5)) @ sizes for rate in (15, 5))
    return np.cumsum(creates - deletes, dtype=float)


def _lumps(chance: np.random.Generator) -> np.ndarray:
    """A fifth of the growth is by a volume of 500 GB every eight months."""
    return np.cumsum(chance.poisson([0.3, 0.1, 0.03, 0.004], (_DAYS, 4)) @ np.array([10, 20, 100, 500]), dtype=float)


def _line(chance: np.random.Generator) -> np.ndarray:
    return _GB_A_DAY * (np.arange(_DAYS) + chance.normal(0, chance.uniform(0.2, 2), _DAYS))


def _steady(chance: np.random.Generator) -> np.ndarray:
    return _traffic(chance) if chance.random() < 0.5 else _line(chance)


def _jump(chance: np.random.Generator, days: int = 1) -> np.ndarray:
    """One to three months' growth at once, on any day of the history."""
    start = chance.integers(0, PAST_DAYS - days)
    return _GB_A_DAY * chance.uniform(30, 90) * np.clip((np.arange(_DAYS) - start) / days, 0, 1)


def _week(chance: np.random.Generator) -> np.ndarray:
    """Scratch volumes pile up to between one and four weeks' growth, and go once a week."""
    return _GB_A_DAY * chance.uniform(7, 28) * ((np.arange(_DAYS) + chance.integers(7)) % 7) / 6


def _speeding_up(chance: np.random.Generator) -> np.ndarray:
    return _GB_A_DAY * chance.uniform(1, 3) * np.maximum(0, np.arange(_DAYS) - chance.integers(30, PAST_DAYS - 14))


#: Each gives what is used, and what has been added to the pool.
SHAPES: dict[str, Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray | float]]] = {
    "steady growth, by creates and deletes at random": lambda chance: (_traffic(chance), 0),
    "steady growth, on a line with noise": lambda chance: (_line(chance), 0),
    "one large delete": lambda chance: (_steady(chance) - _jump(chance), 0),
    "an import of one to three days": lambda chance: (_steady(chance) + _jump(chance, chance.integers(1, 4)), 0),
    "a disk that was added": lambda chance: (_steady(chance), _jump(chance)),
    "a weekly cycle": lambda chance: (_steady(chance) + _week(chance), 0),
    "growth that has sped up": lambda chance: (_steady(chance) + _speeding_up(chance), 0),
    "steady growth, by volumes of very unequal sizes": lambda chance: (_lumps(chance), 0),
}


def history(shape: str, seed: int, past_days: int = PAST_DAYS) -> History:
    """The pool has 14 to 120 days of its first rate of growth left."""
    chance = np.random.default_rng([list(SHAPES).index(shape), seed])
    used, added = SHAPES[shape](chance)
    used, added = used + 2000, np.broadcast_to(added, _DAYS)
    total_gb = used[PAST_DAYS - 7 : PAST_DAYS].max() + _GB_A_DAY * chance.uniform(14, 120)
    ahead = used[PAST_DAYS - 1 :]
    day = int((ahead >= total_gb).argmax())
    true_days = day - (ahead[day] - total_gb) / (ahead[day] - ahead[day - 1])
    past = slice(PAST_DAYS - past_days, PAST_DAYS)
    return History(used[past], (total_gb - added[-1] + added)[past], true_days)


def thick_pool(used_gb: float, total_gb: float) -> PoolState:
    used, total = round(used_gb * GIB), round(total_gb * GIB)
    budgets = dict.fromkeys(POOL_RESOURCES, Budget()) | {Resource.SPACE: Budget(None, used)}
    budgets |= dict.fromkeys((Resource.PROMISE, Resource.DISK), Budget(total, used))
    return PoolState("pool", "pool", 1, PoolSettings(), Figures(used, used, total - used), total, budgets, {})


def ours(past: History) -> Forecast:
    states = list(map(thick_pool, past.used, past.total))
    readings = [usage.reading(state, (_FIRST_DAY + day) * DAY_US) for day, state in enumerate(states)]
    return outlook.forecast(
        states[-1],
        outlook.Store.of(states[-1:]),
        outlook.trends_of(states[-1:], {"pool": readings}),
        readings[-1].time_us,
    )


def least_squares(past: History) -> float:
    """Where a line through the free space reaches 0, as `predict_linear` has it."""
    slope, today = np.polyfit(np.arange(1 - len(past.used), 1), past.total - past.used, 1)
    return max(0, -today / slope) if slope < 0 else math.inf


class Score(NamedTuple):
    #: Median errors, as shares of the true number of days. "Never" is an endless error.
    ours: float
    theirs: float
    #: The share of our ranges that hold the truth, and their median width as a share of it.
    held: float
    width: float


def score(shape: str, seeds: range, past_days: int = PAST_DAYS) -> Score:
    rows = []
    for past in (history(shape, seed, past_days) for seed in seeds):
        found, truth = ours(past), past.true_days
        days, first, last = (
            math.inf if each is None else each
            for each in (found.days_until_full, found.earliest_days, found.latest_days)
        )
        errors = (abs(each - truth) / truth for each in (days, least_squares(past)))
        rows.append((*errors, first <= truth <= last, (last - first) / truth if last < math.inf else last))
    own, theirs, held, widths = np.array(rows).T
    return Score(*map(float, (np.median(own), np.median(theirs), held.mean(), np.median(widths))))
