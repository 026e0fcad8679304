"""Which of a pool's limits it will reach first, and when."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from capacity.accounting import room, usage
from capacity.forecast.trend import WEEK, Growth, Outcome, Span
from capacity.model import Forecast, PoolState, PoolStatus, Resource
from capacity.model.history import LimitedBy, Reading
from capacity.units import DAY_US, GIB
from capacity.wording import amount, count

#: How far back the readings go.
WINDOW_DAYS = 91
LEAST_SAMPLES = 4
# A store was given a disk if its size is the first of these times the day before's, or the second times its highest.
# Other changes of its size are other people's files.
_NEW_DISK, _NEW_HIGH = 1.05, 1.002


class Trends(NamedTuple):
    """Of one store. Each is None where there is too little history, or no need for it."""

    samples: int
    days: float
    promise: Growth | None
    disk: Growth | None
    #: By pool, for those with a cap: what is provisioned, and what is allocated.
    capped: Mapping[str, tuple[Growth | None, Growth | None]]


class Store(NamedTuple):
    """Its pools' present figures, added up."""

    unwritten_bytes: int
    #: Each pool's, divided by its ratio.
    promised_bytes: float
    highest_ratio: float

    @classmethod
    def of(cls, pools: Sequence[PoolState]) -> "Store":
        promised = sum(_promised_bytes(usage.reading(pool, 0)) / _ratio(pool) for pool in pools)
        return cls(usage.unwritten_bytes(pools), promised, max(map(_ratio, pools)))


class _Limit(NamedTuple):
    kind: LimitedBy
    growth: Growth
    #: Turns the trend's bytes into the pool's: its oversubscription ratio, for a store's promises.
    scale: float
    outcome: Outcome
    #: It grows, but will stop short of the limit.
    is_backed: bool = False


def trends_of(store: Sequence[PoolState], readings: Mapping[str, Sequence[Reading]]) -> Trends:
    """From each pool's daily readings, oldest first. A store's trends count all its users, so its pools go together."""
    everyones = sorted((each, pool.name, _ratio(pool)) for pool in store for each in readings.get(pool.name, ()))
    daily, promised, by_pool = [], [], dict[str, float]()
    for _, group in itertools.groupby(everyones, lambda each: each[0].time_us // DAY_US):
        alike = list(group)
        # Past figures are divided by today's ratios, because those are what limits future growth.
        by_pool |= {name: _promised_bytes(reading) / ratio for reading, name, ratio in alike}
        daily.append(alike[-1][0])
        promised.append(sum(by_pool.values()))
    to_come = _disks_to_come([each.store_total_bytes for each in daily])
    promises = [used - each.store_total_bytes - more for used, each, more in zip(promised, daily, to_come, strict=True)]
    disks = [-each.disk_left_bytes - more for each, more in zip(daily, to_come, strict=True)]
    return Trends(
        len(daily),
        (daily[-1].time_us - daily[0].time_us) / DAY_US if daily else 0,
        _fit(daily, promises),
        _fit(daily, disks) if any(pool.figures.thin for pool in store) else None,
        {
            pool.name: (
                _fit(own, list(map(_promised_bytes, own))),
                _fit(own, [each.allocated_bytes for each in own]) if pool.figures.thin else None,
            )
            for pool in store
            if room.cap_bytes(pool.settings, pool.figures) is not None and (own := readings.get(pool.name))
        },
    )


def forecast(pool: PoolState, store: Store, trends: Trends, now_us: int) -> Forecast:
    if not usage.has_figures(pool):
        return Forecast(pool.name, note="it has never reported")
    found = _earliest(pool.name, list(_limits(pool, store, trends, now_us)), trends)
    if reason := usage.why_full(pool):
        kind: LimitedBy = "allocated" if usage.is_physically_bound(pool) else "provisioned"
        rate = found.gb_per_day if found.limited_by in (kind, None) else None
        found = Forecast(pool.name, 0, 0, 0, kind, rate, f"it is full: {reason}")
    elif pool.status is PoolStatus.DISABLED and found.limited_by == "provisioned":
        found = Forecast(pool.name, note="it is disabled, and takes nothing new")
    return replace(found, note=f"it is down, so this is by its last figures; {found.note}") if pool.reason else found


def _ratio(pool: PoolState) -> float:
    return float(room.ratio(pool.settings, pool.figures))


def _promised_bytes(reading: Reading) -> int:
    return max(reading.provisioned_bytes, reading.claimed_bytes)


def _disks_to_come(totals: Sequence[int]) -> list[int]:
    """For each day, the bytes of the disks that were added after it.

    They are counted as if they had always been there, or a new disk would look like a large delete.
    """
    highs = itertools.accumulate(totals, max)
    added = [
        new - old if new > min(_NEW_DISK * old, _NEW_HIGH * high) else 0
        for (old, new), high in zip(itertools.pairwise(totals), highs, strict=False)
    ]
    return list(itertools.accumulate(reversed(added), initial=0))[::-1][: len(totals)]


def _fit(readings: Sequence[Reading], figures: Sequence[float]) -> Growth | None:
    if len(readings) < LEAST_SAMPLES:
        return None
    # It brings NumPy, which a listing of pools shouldn't pay for.
    from capacity.forecast.fitting import fit

    return fit([each.time_us / DAY_US for each in readings], figures)


def _limits(pool: PoolState, store: Store, trends: Trends, now_us: int) -> Iterator[_Limit]:
    now, reserve, cap = (
        usage.reading(pool, now_us),
        room.reserve_bytes(pool),
        room.cap_bytes(pool.settings, pool.figures),
    )
    provisioned, allocated = trends.capped.get(pool.name, (None, None)) if cap is not None else (None, None)

    def limit(kind: LimitedBy, growth: Growth, figure: float, headroom_bytes: int, scale: float = 1) -> _Limit:
        return _Limit(kind, growth, scale, growth.outcome(now_us / DAY_US, figure, headroom_bytes))

    promised_bytes_a_day = 0.0
    if provisioned:
        yield (own := limit("provisioned", provisioned, _promised_bytes(now), room.growth_bounds(pool)[0]))
        promised_bytes_a_day = own.outcome.per_day if own.outcome.span else 0
    if trends.promise:
        figure, left = store.promised_bytes - now.store_total_bytes, room.left(pool.budgets[Resource.PROMISE])
        yield (shared := limit("provisioned", trends.promise, figure, left - reserve, _ratio(pool)))
        promised_bytes_a_day = max(
            promised_bytes_a_day, shared.outcome.per_day * store.highest_ratio if shared.outcome.span else 0
        )

    physical = []
    if allocated and cap is not None:
        physical.append(limit("allocated", allocated, now.allocated_bytes, cap - now.allocated_bytes - reserve))
    if trends.disk:
        physical.append(limit("allocated", trends.disk, -now.disk_left_bytes, now.disk_left_bytes - reserve))
    # Volumes write no more than their sizes, so physical space can't run out until more is promised than there is.
    backed = now.disk_left_bytes - store.unwritten_bytes - reserve
    if pool.figures.thin:
        backed = min(backed, -usage.unbacked_bytes(pool, store.unwritten_bytes) - reserve)
    for each in physical:
        if (span := each.outcome.span) and backed >= 0:
            later = Span(*(max(days, backed / promised_bytes_a_day) for days in span)) if promised_bytes_a_day else None
            each = each._replace(outcome=each.outcome._replace(span=later), is_backed=not later)
        yield each


def _earliest(pool: str, limits: Sequence[_Limit], trends: Trends) -> Forecast:
    if not limits:
        have = count(trends.samples, "day")
        return Forecast(pool, note=f"too little history: it needs reports on {LEAST_SAMPLES} days, and has {have}")
    spans = [(each.outcome.span, each) for each in limits if each.outcome.span]
    if not spans:
        rate = _gb_per_day(limits[0])
        words = "no growth" if rate <= 0 else "no clear growth"
        if any(each.is_backed for each in limits):
            words = "no growth in what is provisioned, and all of that can be written"
        return Forecast(pool, gb_per_day=rate, note="; ".join([words, *_basis(limits[0], trends)]))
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
    return round(limit.outcome.per_day * limit.scale / GIB, 6) + 0


def _basis(limit: _Limit, trends: Trends) -> Iterator[str]:
    trend, surge = limit.growth.usual, limit.growth.surge
    if surge and limit.outcome.basis == "surge":
        yield f"by the steep rise in its last {surge.steps} samples, should it go on"
        return
    if limit.outcome.basis == "cleanups":
        yield "by the growth between its large deletes, unless another comes first"
        return
    if trend.changed_day:
        yield f"by the rate since {_date(trend.changed_day)}, when it changed"
    else:
        yield f"by the last {count(round(trends.days), 'day')}"
    if trends.days < 2 * WEEK:
        yield "a weekly cycle would not show yet"
    elif any(trend.weekly):
        yield "with a weekly cycle"
    for each in limit.growth.one_offs:
        size = amount(abs(each.amount) * limit.scale / GIB)
        yield f"without a one-off {'rise' if each.amount > 0 else 'fall'} of {size} on {_date(each.day)}"
    if surge:
        yield "that rise may still be going on"


def _date(day: float) -> str:
    return f"{datetime.fromtimestamp(day * 86400, UTC):%Y-%m-%d}"
