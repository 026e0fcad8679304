"""A pool's use over time and its forecast, as the points of an SVG in a box of 1000 by 100."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from capacity.model import Forecast, Sample
from capacity.model.history import LimitedBy

_DAY = timedelta(days=1)
# The future takes at most this many times the width of the past.
_MOST_AHEAD = 3


class Chart(NamedTuple):
    kind: LimitedBy
    top_gb: float
    ticks_gb: Sequence[float]
    start: datetime
    end: datetime
    #: In percent of the width.
    now: float
    #: Lists of points. The last two are empty unless this kind of space is the first to run out.
    used: str
    ceiling: str
    forecast: str
    spread: str


def chart(kind: LimitedBy, samples: Sequence[Sample], forecast: Forecast, has_mates: bool) -> Chart:
    """Of at least one sample. The ceiling is what is used plus what is left, so it sinks as store-mates fill up."""
    if kind == "allocated":
        used, left = [s.allocated_gb for s in samples], [s.available_gb for s in samples]
    else:
        used, left = [max(s.provisioned_gb, s.claimed_gb) for s in samples], [s.room_gb for s in samples]
    ceiling, now = [a + b for a, b in zip(used, left, strict=True)], samples[-1].time
    days = [(each.time - now) / _DAY for each in samples]
    past, top = max(-days[0], 1 / 24), max(ceiling) * 1.08 or 1
    likely = forecast.days_until_full or 0
    ahead = min(_MOST_AHEAD * past, 1.1 * min(forecast.latest_days or 2 * likely, 2 * likely))

    def points(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{1000 * (day + past) / (past + ahead):.1f},{100 - 100 * gb / top:.2f}" for day, gb in pairs)

    # If other pools of its store grow more than it does, the forecast is drawn as a ceiling that comes down.
    sinks = has_mates and (used[-1] - used[0]) / past < (forecast.gb_per_day or 0) / 2
    start, end = (ceiling[-1], used[-1]) if sinks else (used[-1], ceiling[-1])

    def towards(full_day: float | None) -> list[tuple[float, float]]:
        """From now to the day on which it is full, or to the chart's edge."""
        if full_day is not None and full_day <= ahead:
            return [(0, start), (full_day, end)]
        return [(0, start), (ahead, start + ((end - start) * ahead / full_day if full_day else 0))]

    line = spread = ""
    if likely and forecast.limited_by == kind:
        early, late = towards(forecast.earliest_days), towards(forecast.latest_days)
        corner = [(ahead, end)] if early[-1][0] < ahead == late[-1][0] else []
        line, spread = points(towards(likely)), points([*early, *corner, late[-1]])
    return Chart(
        kind,
        top,
        _ticks(top),
        now - past * _DAY,
        now + ahead * _DAY,
        100 * past / (past + ahead),
        points([(days[0], 0), *zip(days, used, strict=True), (0, 0)]),
        points([*zip(days, ceiling, strict=True), (ahead, ceiling[-1])]),
        line,
        spread,
    )


def _ticks(top_gb: float) -> list[float]:
    """Two to five round figures, in the unit that they will be shown in."""
    unit = 2.0 ** (10 * math.floor(math.log(top_gb / 10, 1024))) if not 2 < top_gb < 10 * 1024 else 1
    power = 10 ** math.floor(math.log10(top_gb / unit / 5))
    step = unit * next(power * each for each in (1, 2, 5, 10) if top_gb / unit / (power * each) <= 5)
    # The top one needs room for its label.
    return [step * number for number in range(1, 6) if step * number < 0.95 * top_gb]
