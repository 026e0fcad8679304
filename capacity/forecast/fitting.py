"""Finds the trend in a figure's daily samples, by generalised least squares on the steps between them.

A large delete or an import is then one step that can be left out, where it would tilt a line through the samples.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capacity.forecast.trend import WEEK, Growth, OneOff, Surge, Trend

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
#: Each run is the positions of steps that follow each other.
Runs = list[list[int]]

#: A step's variance is part random walk, which lasts, and part noise, which passes. These are the shares of random
#: walk that are tried. At 0 the fit is a line through the samples.
_WALK_SHARES = np.array([1, 0.6, 0.25, 0.05, 0.005, 0])
# How much a richer model must lower -2 log likelihood to be preferred. A weekly cycle always fits a little better,
# since it has six more parameters, and so does a change of rate, since the best of many days is picked for it.
_CYCLE_GAIN, _CHANGE_GAIN = 22, 18
# A one-off is at least the first of these times an ordinary step, and the second times any large step that recurs.
_ORDINARY_STEPS, _RECURRING_STEPS = 10, 4
# Where growth comes in lumps, a rise below this share of the rest of the growth is no one-off.
_LUMP_SHARE = 0.3
# Figures that are exact would otherwise have no variance to divide by.
_LEAST_STEP_BYTES = 1e3
# Keeps the normal equations solvable where two columns happen to be the same.
_RIDGE = 1e-12


class _Fit(NamedTuple):
    #: -2 log likelihood, up to a constant.
    misfit: float
    #: The index in _WALK_SHARES.
    kind: int
    variance: float
    coefficients: Floats
    covariance: Floats


def fit(days: Sequence[float], figures: Sequence[float]) -> Growth:
    """At least four samples, oldest first."""
    times, steps = np.array(days), np.diff(np.array(figures, np.float64))
    lengths, weekdays = np.diff(times), (np.floor(times) - math.floor(days[-1])).astype(int) % WEEK
    rises, falls = _large_runs(steps, lengths, weekdays[1:])
    rare_rises, rare_falls = (_rare(runs, steps, lengths) for runs in (rises, falls))
    rare_rises = [run for run in rare_rises if not _is_one_more_lump(run, steps, [*rare_rises, *rare_falls])]
    rare = sorted([*rare_rises, *rare_falls])
    trend_without = functools.partial(_trend, times, steps, weekdays, figures[-1])
    surge = next((run for run in rare_rises if run[-1] == len(steps) - 1), None)
    return Growth(
        trend_without(rare),
        tuple(OneOff(days[run[-1] + 1], float(steps[run].sum())) for run in rare),
        trend_without(falls) if sorted(falls) != rare else None,
        len(falls) > len(rare_falls),
        Surge(len(surge), float(steps[surge].sum() / max(1, lengths[surge].sum())), figures[-1])
        if surge and steps[surge].sum() > 0
        else None,
    )


def _trend(times: Floats, steps: Floats, weekdays: Ints, last_figure: float, without: Runs) -> Trend:
    lengths, kept = np.diff(times), np.ones(len(steps), np.bool_)
    kept[[at for run in without for at in run]] = False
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
        at = series.best_candidate(best, columns, earlier)
        with_change = series.fit(more := np.hstack((columns, earlier[:, at, None])))
        if best.misfit - with_change.misfit > _CHANGE_GAIN:
            best, columns, changed_day = with_change, more, float(candidates[at])

    noise, noise_variance = series.last_noise(best, columns)
    weekly = np.concatenate(([0], best.coefficients[1:WEEK] if has_cycle else np.zeros(WEEK - 1)))
    freedom = len(steps) - columns.shape[1]
    left = (steps - columns @ best.coefficients)[kept]
    return Trend(
        per_day=float(best.coefficients[0]),
        # The day of a change is itself a guess.
        per_day_variance=float(best.covariance[0, 0]) * (6 if changed_day else 1),
        walk_variance=best.variance * float(_WALK_SHARES[best.kind]),
        noise_variance=series.noise_variance(best),
        weekly=tuple((weekly - weekly.mean()).tolist()),
        last_day=float(times[-1]),
        level=last_figure - noise + float(weekly.mean()),
        level_variance=noise_variance,
        # Close to Student's t for 96%.
        spread=2.05 + 2.7 / freedom + 5.5 / freedom**2,
        skew=float(np.mean(left**3) / max(_LEAST_STEP_BYTES, left.std()) ** 3),
        changed_day=changed_day,
    )


def _large_runs(steps: Floats, lengths: Floats, weekdays: Ints) -> tuple[Runs, Runs]:
    """The rises and the falls that dwarf an ordinary step, largest first. What goes on for a week is a new rate."""
    usual = np.median(steps / lengths)
    off = steps - usual * lengths
    if np.bincount(weekdays, minlength=WEEK).min() >= 2:
        off -= np.array([np.median(off[weekdays == day]) for day in range(WEEK)])[weekdays]
    off /= np.sqrt(np.maximum(lengths, 1))
    ordinary = np.sort(np.abs(off))[: -math.ceil(len(off) / 10)]
    least = max(_ORDINARY_STEPS * max(_LEAST_STEP_BYTES, math.sqrt(np.mean(ordinary**2))), abs(usual))
    signs = (np.sign(off) * (np.abs(off) > least)).tolist()
    runs = [list(run) for sign, run in itertools.groupby(range(len(off)), signs.__getitem__) if sign]
    runs = sorted((run for run in runs if len(run) < WEEK), key=lambda run: -abs(off[run].sum()))
    return [run for run in runs if signs[run[0]] > 0], [run for run in runs if signs[run[0]] < 0]


def _rare(runs: Runs, steps: Floats, lengths: Floats) -> Runs:
    """The largest runs, if they dwarf the next. A pool that usually grows by large volumes has no such runs."""
    most = 1 if lengths.sum() < 4 * WEEK else 2
    recurring = abs(steps[runs[most]].sum()) if len(runs) > most else 0
    return [run for run in runs[:most] if abs(steps[run].sum()) > _RECURRING_STEPS * recurring]


def _is_one_more_lump(run: list[int], steps: Floats, rare: Runs) -> bool:
    """Where the rest of the growth comes in lumps too, and is far more, this is just the largest volume so far."""
    rest = np.delete(steps, [at for each in rare for at in each])
    return bool(rest.std() > rest.mean() and steps[run].sum() < _LUMP_SHARE * rest.sum()) and run[-1] < len(steps) - 1


@functools.lru_cache(maxsize=32)
def _diagonal(lengths: tuple[float, ...]) -> tuple[Floats, Floats]:
    """The noise's variances, and a basis in which both the noise and the random walk are uncorrelated.

    It is cached because most pools have their samples on the same days.
    """
    noise = 2 * np.eye(len(lengths)) - np.eye(len(lengths), k=1) - np.eye(len(lengths), k=-1)
    scale = 1 / np.sqrt(lengths)
    values, vectors = np.linalg.eigh(noise * scale * scale[:, None])
    return values, vectors.T * scale


class _Steps:
    """The steps between samples, as a random walk plus noise.

    The walk adds to each step independently. A sample's noise is in the steps on both sides, with opposite signs.
    """

    def __init__(self, steps: Floats, lengths: Floats) -> None:
        self._steps = steps
        # Two samples on either side of midnight may be minutes apart, and still have a volume between them.
        whole_days = np.maximum(lengths.round(), 1)
        values, self._basis = _diagonal(tuple(whole_days.tolist()))
        # Few samples can't tell noise from a random walk, and taking it all for the walk gives the wider range.
        walk = _WALK_SHARES[: None if len(steps) >= 2 * WEEK else 1, None]
        self._weights = 1 / (walk + (1 - walk) * values)

    def fit(self, columns: Floats) -> _Fit:
        """With the share of random walk that suits the steps best, by restricted maximum likelihood."""
        x, y, weights = self._basis @ columns, self._basis @ self._steps, self._weights
        weighted = x.T * weights[:, None, :]
        inverses = np.linalg.inv(normal := weighted @ x + _RIDGE * np.eye(x.shape[1]))
        coefficients = (inverses @ (weighted @ y)[..., None])[..., 0]
        freedom = len(y) - x.shape[1]
        squares = np.maximum(((y - coefficients @ x.T) ** 2 * weights).sum(axis=1), _LEAST_STEP_BYTES**2)
        log_determinants = -np.log(weights).sum(axis=1)
        kind = int((freedom * np.log(squares) + log_determinants + np.linalg.slogdet(normal)[1]).argmin())
        variance, misfit = float(squares[kind] / freedom), float((len(y) * np.log(squares) + log_determinants).min())
        return _Fit(misfit, kind, variance, coefficients[kind], variance * inverses[kind])

    def best_candidate(self, fitted: _Fit, columns: Floats, candidates: Floats) -> int:
        """The index of the candidate column that would explain most of the fit's residuals."""
        x, more, weights = self._basis @ columns, self._basis @ candidates, self._weights[fitted.kind]
        more -= x @ (fitted.covariance / fitted.variance) @ (x.T * weights) @ more
        left = self._basis @ (self._steps - columns @ fitted.coefficients)
        return int((((left * weights) @ more) ** 2 / np.maximum(weights @ more**2, 1e-12)).argmax())

    def noise_variance(self, fitted: _Fit) -> float:
        return fitted.variance * float(1 - _WALK_SHARES[fitted.kind])

    def last_noise(self, fitted: _Fit, columns: Floats) -> tuple[float, float]:
        """The likeliest noise in the last sample, and its variance."""
        share = float(1 - _WALK_SHARES[fitted.kind])
        last_row = (self._basis[:, -1] * self._weights[fitted.kind]) @ self._basis
        noise = share * float(last_row @ (self._steps - columns @ fitted.coefficients))
        return noise, self.noise_variance(fitted) * max(0, 1 - share * float(last_row[-1]))
