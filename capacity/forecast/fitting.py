"""Finds the trend in a figure's daily samples, by generalised least squares on the steps between them.

A large delete or an import is then one step that can be left out, where it would tilt a line through the samples.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capacity.forecast.trend import WEEK, OneOff, Trend

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: The shares of a step's variance that may be lasting. At 0 the fit is a line through the samples.
_LASTING = np.array([1, 0.6, 0.25, 0.05, 0.005, 0])
# What a model must gain in -2 log likelihood to be preferred: the cycle for its six figures, and a change of rate for
# having its pick of the days.
_CYCLE_GAIN, _CHANGE_GAIN = 22, 18
# A one-off is this many times an ordinary step, and the next this many times any like it that recur.
_ORDINARY_STEPS, _RECURRING_STEPS = 10, 4
# Bytes. Figures that are exact would otherwise have no variance to divide by.
_LEAST_STEP = 1e3
# For the rare columns that repeat each other.
_RIDGE = 1e-12


class _Fit(NamedTuple):
    #: -2 log likelihood, up to a constant.
    misfit: float
    #: The index in _LASTING.
    kind: int
    variance: float
    coefficients: Floats
    covariance: Floats


def fit(days: Sequence[float], figures: Sequence[float], unknown: Sequence[bool]) -> Trend:
    """At least four samples, oldest first. `unknown` marks the steps that say nothing, and leaves at least three."""
    times, steps = np.array(days), np.diff(np.array(figures, np.float64))
    lengths, kept = np.diff(times), ~np.array(unknown, np.bool_)
    weekdays = (np.floor(times) - math.floor(days[-1])).astype(int) % WEEK
    one_offs = []
    for run in _one_offs(steps, lengths, weekdays[1:], kept):
        kept[run] = False
        one_offs.append(OneOff(days[run[-1] + 1], float(steps[run].sum())))

    series = _Steps(steps * kept, lengths)
    # A step is left out by giving it a column of its own.
    rate, left_out = lengths[:, None], np.eye(len(steps))[:, ~kept]
    best = series.fit(columns := np.hstack((rate, left_out)))
    has_cycle = False
    if np.bincount(weekdays[1:][kept], minlength=WEEK).min() >= 2:
        with_cycle = series.fit(more := np.hstack((rate, np.diff(np.eye(WEEK)[weekdays, 1:], axis=0), left_out)))
        if has_cycle := best.misfit - with_cycle.misfit > _CYCLE_GAIN:
            best, columns = with_cycle, more
    changed_day, starts = None, times[:-1]
    if kept.sum() > 3 * WEEK:
        candidates = starts[kept][-WEEK : WEEK - 1 : -3]
        earlier = rate * (starts[:, None] < candidates)
        at = series.most_telling(best, columns, earlier)
        with_change = series.fit(more := np.hstack((columns, earlier[:, at, None])))
        if best.misfit - with_change.misfit > _CHANGE_GAIN:
            best, columns, changed_day = with_change, more, float(candidates[at])

    noise, noise_variance = series.last_noise(best, columns)
    weekly = np.concatenate(([0], best.coefficients[1:WEEK] if has_cycle else np.zeros(WEEK - 1)))
    freedom = len(steps) - columns.shape[1]
    return Trend(
        per_day=float(best.coefficients[0]),
        # The day of a change is itself a guess.
        per_day_variance=float(best.covariance[0, 0]) * (4 if changed_day else 1),
        wander_variance=best.variance * float(_LASTING[best.kind]),
        noise_variance=series.noise_variance(best),
        weekly=tuple((weekly - weekly.mean()).tolist()),
        last_day=days[-1],
        level=figures[-1] - noise + float(weekly.mean()),
        level_variance=noise_variance,
        # Close to Student's t for 96%.
        spread=2.05 + 2.7 / freedom + 5.5 / freedom**2,
        one_offs=tuple(one_offs),
        changed_day=changed_day,
    )


def _one_offs(steps: Floats, lengths: Floats, weekdays: NDArray[np.int64], known: Mask) -> Iterator[list[int]]:
    """The runs of steps that dwarf the others, and don't recur. A pool that grows by a few large volumes has none."""
    off = steps - np.median((steps / lengths)[known]) * lengths
    if np.bincount(weekdays[known], minlength=WEEK).min() >= 2:
        off -= np.array([np.median(off[known & (weekdays == day)]) for day in range(WEEK)])[weekdays]
    off = np.where(known, off / np.sqrt(np.maximum(lengths, 1)), 0)
    ordinary = np.sort(np.abs(off[known]))[: -math.ceil(known.sum() / 10)]
    signs = np.sign(off) * (np.abs(off) > _ORDINARY_STEPS * max(_LEAST_STEP, math.sqrt(np.mean(ordinary**2))))
    runs = [list(run) for sign, run in itertools.groupby(range(len(off)), signs.tolist().__getitem__) if sign]
    most = 1 if lengths.sum() < 4 * WEEK else 2
    for sign in (1, -1):
        sized = sorted(((abs(off[run].sum()), run) for run in runs if signs[run[0]] == sign), reverse=True)
        recurring = sized[most][0] if len(sized) > most else 0
        # What goes on for a week is a new rate.
        yield from (run for size, run in sized[:most] if size > _RECURRING_STEPS * recurring and len(run) < WEEK)


@functools.lru_cache(maxsize=32)
def _diagonal(lengths: tuple[float, ...]) -> tuple[Floats, Floats]:
    """The noise's variances, in the basis in which both they and the wandering's are independent. Most pools agree."""
    noise = 2 * np.eye(len(lengths)) - np.eye(len(lengths), k=1) - np.eye(len(lengths), k=-1)
    scale = 1 / np.sqrt(lengths)
    values, vectors = np.linalg.eigh(noise * scale * scale[:, None])
    return values, vectors.T * scale


class _Steps:
    """Wandering gives each step a variance of its own. A sample's noise is in two steps, with opposite signs."""

    def __init__(self, steps: Floats, lengths: Floats) -> None:
        self._steps = steps
        # Two samples on either side of midnight may be minutes apart, and still have a volume between them.
        whole_days = np.maximum(lengths.round(), 1)
        values, self._basis = _diagonal(tuple(whole_days.tolist()))
        # Few samples can't tell noise from wandering, and taking it for wandering gives the wider range.
        lasting = _LASTING[: None if len(steps) >= 2 * WEEK else 1, None]
        self._weights = 1 / (lasting + (1 - lasting) * values)

    def fit(self, columns: Floats) -> _Fit:
        """Under the mix that suits the steps best, by restricted maximum likelihood."""
        x, y, weights = self._basis @ columns, self._basis @ self._steps, self._weights
        weighted = x.T * weights[:, None, :]
        inverses = np.linalg.inv(normal := weighted @ x + _RIDGE * np.eye(x.shape[1]))
        coefficients = (inverses @ (weighted @ y)[..., None])[..., 0]
        freedom = len(y) - x.shape[1]
        squares = np.maximum(((y - coefficients @ x.T) ** 2 * weights).sum(axis=1), _LEAST_STEP**2)
        volumes = -np.log(weights).sum(axis=1)
        kind = int((freedom * np.log(squares) + volumes + np.linalg.slogdet(normal)[1]).argmin())
        variance, misfit = float(squares[kind] / freedom), float((len(y) * np.log(squares) + volumes).min())
        return _Fit(misfit, kind, variance, coefficients[kind], variance * inverses[kind])

    def most_telling(self, fitted: _Fit, columns: Floats, candidates: Floats) -> int:
        """The candidate column that would explain most of what these have left."""
        x, more, weights = self._basis @ columns, self._basis @ candidates, self._weights[fitted.kind]
        more -= x @ (fitted.covariance / fitted.variance) @ (x.T * weights) @ more
        left = self._basis @ (self._steps - columns @ fitted.coefficients)
        return int((((left * weights) @ more) ** 2 / np.maximum(weights @ more**2, 1e-12)).argmax())

    def noise_variance(self, fitted: _Fit) -> float:
        return fitted.variance * float(1 - _LASTING[fitted.kind])

    def last_noise(self, fitted: _Fit, columns: Floats) -> tuple[float, float]:
        """The likeliest noise in the last sample, and its variance."""
        share = float(1 - _LASTING[fitted.kind])
        last_row = (self._basis[:, -1] * self._weights[fitted.kind]) @ self._basis
        noise = share * float(last_row @ (self._steps - columns @ fitted.coefficients))
        return noise, self.noise_variance(fitted) * max(0, 1 - share * float(last_row[-1]))
