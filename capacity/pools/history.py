"""The pools' samples, and their forecasts. A store's trends change once a day, so a server keeps them."""

import logging
import math
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from capacity import background
from capacity.accounting import usage
from capacity.errors import CapacityError
from capacity.forecast import outlook
from capacity.forecast.outlook import Trends
from capacity.ledger import samples
from capacity.ledger.clock import to_datetime
from capacity.ledger.database import Database, chunks
from capacity.model import Forecast, Pool, PoolState, Sample
from capacity.pools.cache import PoolCache
from capacity.units import DAY_US, HOUR_US, to_gb

LOG = logging.getLogger(__name__)

PENDING = "it is still being worked out"
# How long a caller that can do without them waits for trends that are being fitted.
_PATIENCE_S = 1
# Until a store has today's sample, its trends are fitted again this often.
_RETRY_US = 300 * 10**6
_NAME = operator.attrgetter("name")

Stores = Mapping[int, Sequence[PoolState]]


class Standing(NamedTuple):
    """What the dashboard ranks a pool by."""

    state: PoolState
    #: Its fill, but at least 1 if it has no room. Before that comes whether writes to it can soon fail.
    urgency: tuple[bool, float]
    has_warning: bool
    room_gb: float
    claimed_bytes: int
    volume_count: int
    forecast: Forecast


class _Fitted(NamedTuple):
    trends: Trends
    restores: int
    from_us: int
    until_us: int


class _Judged(NamedTuple):
    #: The store's pools, its trends and the hour.
    basis: tuple[Sequence[PoolState], Trends | None, int]
    standings: list[Standing]


class History:
    """Thread-safe."""

    def __init__(self, db: Database, cache: PoolCache) -> None:
        self._db = db
        self._cache = cache
        self._fitted: dict[int, _Fitted] = {}
        self._judged: dict[int, _Judged] = {}
        self._lock = threading.Lock()
        self._fitting: futures.Future[None] | None = None
        self._closed = False

    @property
    def in_use(self) -> bool:
        return bool(self._judged)

    def samples(self, pool: Pool) -> list[Sample]:
        """Oldest first. The last is its newest report."""
        if (record := self._cache.known_record(pool.name)) is None:
            return []
        readings = self._db.read(samples.of_pool, record.id, self._db.now_us())
        if pool.reported_at and usage.has_figures(record.state):
            newest = usage.reading(record.state, round(pool.reported_at.timestamp() * 10**6))
            readings = [*(each for each in readings if each.time_us < newest.time_us), newest]
        return [Sample(to_datetime(each.time_us), *map(to_gb, each[1:7])) for each in readings]

    def standings(self, stores: Stores, refit: bool = False, whole_site: bool = False) -> list[Standing]:
        """Only the stores that have changed are judged again, so a page costs little more for many pools."""
        now_us, restores = self._db.now_us(), self._cache.restores
        due = {
            store: pools
            for store, pools in stores.items()
            if refit
            or not ((known := self._fitted.get(store)) and known.from_us <= now_us < known.until_us)
            or known.restores != restores
        }
        if refit or len(stores) == 1:
            self._fit(due, now_us)
        elif due:
            self._fit_in_background(due, now_us)
        if whole_site:
            for gone in self._judged.keys() - stores.keys():
                self._judged.pop(gone, None)
                self._fitted.pop(gone, None)
        return [each for store, pools in stores.items() for each in self._judge(store, pools, now_us)]

    def close(self) -> None:
        self._closed = True
        futures.wait(filter(None, [self._fitting]), _PATIENCE_S)

    def _judge(self, store: int, pools: Sequence[PoolState], now_us: int) -> list[Standing]:
        fitted = self._fitted.get(store)
        basis = (
            sorted(pools, key=_NAME) if len(pools) > 1 else pools,
            fitted.trends if fitted else None,
            now_us // HOUR_US,
        )
        if (judged := self._judged.get(store)) is None or judged.basis != basis:
            judged = self._judged[store] = _Judged(basis, list(_standings(*basis)))
        return judged.standings

    def _fit_in_background(self, stores: Stores, now_us: int) -> None:
        """Yesterday's trends serve meanwhile."""

        def fit() -> None:
            try:
                self._fit(stores, now_us)
            except Exception as error:
                LOG.warning("no forecast was made: %s", error, exc_info=not isinstance(error, CapacityError))

        with self._lock:
            if self._fitting and not self._fitting.done():
                return
            self._fitting = fitting = background.start("forecast", fit)
        futures.wait([fitting], _PATIENCE_S)

    def _fit(self, stores: Stores, now_us: int) -> None:
        restores, today = self._cache.restores, now_us // DAY_US
        for some in chunks(stores.items()):
            records = (self._cache.known_record(pool.name) for _, pools in some for pool in pools)
            names = {record.id: record.state.name for record in records if record}
            daily = self._db.read(samples.daily, names, now_us, outlook.WINDOW_DAYS)
            readings = {names[pool_id]: each for pool_id, each in daily.items()}
            for store, pools in some:
                if self._closed:
                    return
                newest = (readings[pool.name][-1].time_us if pool.name in readings else 0 for pool in pools)
                until_us = (today + 1) * DAY_US if min(newest) // DAY_US == today else now_us + _RETRY_US
                self._fitted[store] = _Fitted(outlook.trends_of(pools, readings), restores, now_us, until_us)


def _standings(pools: Sequence[PoolState], trends: Trends | None, hour: int) -> Iterator[Standing]:
    store = outlook.Store.of(pools)
    unwritten = store.unwritten_bytes
    # One moment for the whole hour, so that every process gives the same figures.
    now_us = hour * HOUR_US + HOUR_US // 2
    for pool in pools:
        shown = usage.describe(pool, unwritten)
        found = outlook.forecast(pool, store, trends, now_us) if trends else Forecast(pool.name, note=PENDING)
        fill = max(shown.fill, bool(shown.total_gb and usage.why_full(pool)))
        urgency = bool(usage.physical_shortage(pool, unwritten)), fill
        yield Standing(pool, urgency, bool(shown.warnings), shown.room_gb, pool.claimed_bytes, pool.volume_count, found)


def soonest_first(forecast: Forecast) -> tuple[float, str]:
    return math.inf if forecast.days_until_full is None else forecast.days_until_full, forecast.pool
