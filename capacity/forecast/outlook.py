"""Which of a pool's limits it will reach first, and when."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from capacity.accounting import room, usage
from capacity.forecast.trend import WEEK, Span, Trend
from capacity.model import Forecast, PoolState
from capacity.model.history import LimitedBy, Reading
from capacity.units import DAY_US, GIB
from capacity.wording import amount, count

#: How far back the readings go.
WINDOW_DAYS = 91
LEAST_SAMPLES = 4
# A store that grows by this share in one step was given a disk. Smaller changes are other people's files.
_NEW_DISK = 1.05


class Trends(NamedTuple):
    """Of one store. A trend is None where there is too little history, or no need for it."""

    samples: int
    days: float
    promise: Trend | None
    disk: Trend | None
    #: By pool, for those with a cap: what is provisioned, and what is allocated.
    capped: Mapping[str, tuple[Trend | None, Trend | None]]


class _Limit(NamedTuple):
    kind: LimitedBy
    trend: Trend
    #: The pool's bytes for one of the trend's.
    scale: float
    span: Span | None
    #: It grows, but will stop short of the limit.
    is_backed: bool = False


def trends_of(store: Sequence[PoolState], readings: Mapping[str, Sequence[Reading]]) -> Trends:
    """From each pool's daily readings, oldest first. The store's budgets count all its users, so they go together."""
    everyones = sorted(each for pool in store for each in readings.get(pool.name, ()))
    daily = [next(alike) for _, alike in itertools.groupby(everyones, lambda each: each.time_us // DAY_US)]
    grown = [new.store_total_bytes > _NEW_DISK * old.store_total_bytes for old, new in itertools.pairwise(daily)]
    has_thin = any(pool.figures.thin for pool in store)
    return Trends(
        len(daily) - sum(grown),
        (daily[-1].time_us - daily[0].time_us) / DAY_US if daily else 0,
        _fit(daily, lambda each: -each.promise_left_bytes, grown),
        _fit(daily, lambda each: -each.disk_left_bytes, grown) if has_thin else None,
        {
            pool.name: (_fit(own, _promised), _fit(own, _allocated) if pool.figures.thin else None)
            for pool in store
            if room.cap_bytes(pool.settings, pool.figures) is not None and (own := readings.get(pool.name))
        },
    )


def forecast(pool: PoolState, store_unwritten_bytes: int, trends: Trends, now_us: int) -> Forecast:
    if not usage.has_figures(pool):
        return Forecast(pool.name, note="it has never reported")
    limits = list(_limits(pool, store_unwritten_bytes, trends, now_us))
    found = _earliest(pool.name, limits, trends)
    if reason := usage.why_full(pool):
        kind: LimitedBy = "allocated" if usage.is_physically_bound(pool) else "provisioned"
        rate = found.gb_per_day if found.limited_by in (kind, None) else None
        found = Forecast(pool.name, 0, 0, 0, kind, rate, f"it is full: {reason}")
    return replace(found, note=f"it is down, so this is by its last figures; {found.note}") if pool.reason else found


def _promised(reading: Reading) -> int:
    return max(reading.provisioned_bytes, reading.claimed_bytes)


def _allocated(reading: Reading) -> int:
    return reading.allocated_bytes


def _fit(readings: Sequence[Reading], figure: Callable[[Reading], int], unknown: Sequence[bool] = ()) -> Trend | None:
    if len(readings) - sum(unknown) < LEAST_SAMPLES:
        return None
    # It brings NumPy, which a listing of pools shouldn't pay for.
    from capacity.forecast.fitting import fit

    days = [each.time_us / DAY_US for each in readings]
    return fit(days, list(map(figure, readings)), unknown or [False] * (len(readings) - 1))


def _limits(pool: PoolState, store_unwritten_bytes: int, trends: Trends, now_us: int) -> Iterator[_Limit]:
    now, reserve = usage.reading(pool, now_us), room.reserve_bytes(pool)
    ratio, cap = float(room.ratio(pool.settings, pool.figures)), room.cap_bytes(pool.settings, pool.figures)
    provisioned, allocated = trends.capped.get(pool.name, (None, None)) if cap is not None else (None, None)

    def limit(kind: LimitedBy, trend: Trend, figure: int, headroom: int, scale: float = 1) -> _Limit:
        return _Limit(kind, trend, scale, trend.days_until(now_us / DAY_US, figure, headroom))

    promises = []
    if provisioned:
        promises.append(limit("provisioned", provisioned, _promised(now), room.growth_bounds(pool)[0]))
    if trends.promise:
        left = now.promise_left_bytes
        promises.append(limit("provisioned", trends.promise, -left, left - reserve, ratio))
    yield from promises

    physical = []
    if allocated and cap is not None:
        physical.append(limit("allocated", allocated, now.allocated_bytes, cap - now.allocated_bytes - reserve))
    if trends.disk:
        physical.append(limit("allocated", trends.disk, -now.disk_left_bytes, now.disk_left_bytes - reserve))
    # Volumes write no more than their sizes, so more must first have been promised than there is.
    backed = -usage.unbacked_bytes(pool, store_unwritten_bytes) - reserve
    if not pool.figures.thin:
        backed = now.disk_left_bytes - store_unwritten_bytes - reserve
    promised_a_day = max((each.trend.per_day * each.scale for each in promises if each.span), default=0)
    for each in physical:
        if not each.span or backed < 0:
            yield each
        elif promised_a_day:
            yield each._replace(span=Span(*(max(days, backed / promised_a_day) for days in each.span)))
        else:
            yield each._replace(span=None, is_backed=True)


def _earliest(pool: str, limits: Sequence[_Limit], trends: Trends) -> Forecast:
    if not limits:
        have = count(trends.samples, "day")
        return Forecast(pool, note=f"too little history: it needs reports on {LEAST_SAMPLES} days, and has {have}")
    spans = [(each.span, each) for each in limits if each.span]
    if not spans:
        own = limits[0]
        rate = _gb_per_day(own)
        words = "no growth" if rate <= 0 else "no clear growth"
        if any(each.is_backed for each in limits):
            words = "no growth in what is provisioned, and all of that can be written"
        return Forecast(pool, gb_per_day=rate, note="; ".join([words, *_basis(own, trends)]))
    span, first = min(spans, key=lambda pair: round(pair[0].likely, 2))
    latest = max(0.01, span.likely, min(each.latest for each, _ in spans))
    return Forecast(
        pool,
        # 0 is for a pool that is full already.
        max(0.01, round(span.likely, 2)),
        round(min(each.earliest for each, _ in spans), 2),
        round(latest, 2) if latest < math.inf else None,
        first.kind,
        _gb_per_day(first),
        "; ".join(_basis(first, trends)),
    )


def _gb_per_day(limit: _Limit) -> float:
    # Adding 0 turns -0.0 into 0.0.
    return round(limit.trend.per_day * limit.scale / GIB, 6) + 0


def _basis(limit: _Limit, trends: Trends) -> Iterator[str]:
    trend = limit.trend
    if trend.changed_day:
        yield f"by the rate since {_date(trend.changed_day)}, when it changed"
    else:
        yield f"by the last {count(round(trends.days), 'day')}"
    if trends.days < 2 * WEEK:
        yield "a weekly cycle would not show yet"
    elif any(trend.weekly):
        yield "with a weekly cycle"
    for each in sorted(trend.one_offs):
        size = amount(abs(each.amount) * limit.scale / GIB)
        yield f"without a one-off {'rise' if each.amount > 0 else 'fall'} of {size} on {_date(each.day)}"


def _date(day: float) -> str:
    return f"{datetime.fromtimestamp(day * 86400, UTC):%Y-%m-%d}"
