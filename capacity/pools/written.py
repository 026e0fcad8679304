"""Measures what the volumes on thin pools have written. That takes a listing, so no report does it."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent import futures
from functools import partial

from capacity import background
from capacity.backends import calls
from capacity.errors import BackendError, InvalidRequest, NotFound, OutcomeUnknown
from capacity.ledger import written
from capacity.ledger.database import Database
from capacity.ledger.pool_records import PoolRecord
from capacity.pools.cache import PoolCache
from capacity.pools.inventory import LISTING_TIMEOUTS
from capacity.pools.reporter import Reporter
from capacity.units import MAX_POOL_BYTES

LOG = logging.getLogger(__name__)

EVERY_S = 3600


class Written:
    def __init__(self, db: Database, cache: PoolCache, reporter: Reporter) -> None:
        self._db = db
        self._cache = cache
        self._reporter = reporter
        self._failed_s: dict[str, float] = {}

    def measure_one(self, pool: str, name: str, limit_s: float | None, timeouts: int = LISTING_TIMEOUTS) -> int | None:
        """The limit covers the wait for a report too."""
        if not (record := self._cache.record(pool)).state.figures.thin:
            return None
        asked = background.start(f"measure {pool}", lambda: self._sizes(pool, name, timeouts))
        if futures.wait([asked], limit_s).not_done:
            raise OutcomeUnknown(f"{pool} did not measure {name} within {limit_s:g} s")
        self._db.write(written.store, record.id, asked.result(), name)
        return asked.result().get(name)

    def measure(self, pools: Collection[str] | None = None, timeouts: int = LISTING_TIMEOUTS) -> dict[str, str]:
        """These pools or all, each within so many times its `report_timeout`. Returns, by pool, why one failed."""
        self._cache.sync()
        by_backend: dict[str, list[PoolRecord]] = {}
        for record in (each for each in self._cache.records() if pools is None or each.state.name in pools):
            pool = self._cache.get(record.state.name)
            if pool and not pool.reason and pool.figures.thin and pool.claimed_bytes:
                by_backend.setdefault(pool.backend, []).append(record)
        works = {
            f"measure {name}": partial(self._of_backend, records, timeouts) for name, records in by_backend.items()
        }
        return {pool: why for done in background.some_at_once(works) for pool, why in done.result().items()}

    def measure_due(self) -> None:
        """For a periodic job. The ledger's stamps keep several services from each doing it."""
        if not (stale := self._db.read(written.stale_pools, EVERY_S)):
            return
        # Until its first answer, a backend counts as down.
        self._reporter.ensure_contact()
        self._cache.sync()
        lately_failed = {name for name, at_s in self._failed_s.items() if time.monotonic() - at_s <= EVERY_S}
        due = {each.state.name for each in self._cache.records() if each.id in stale} - lately_failed
        for pool, reason in self.measure(due).items():
            self._failed_s[pool] = time.monotonic()
            LOG.warning("the volumes on %s were not measured: %s", pool, reason)

    def _of_backend(self, records: Sequence[PoolRecord], timeouts: int) -> dict[str, str]:
        failed = {}
        for at, record in enumerate(records):
            try:
                self._db.write(written.store, record.id, self._sizes(record.state.name, None, timeouts), None)
            except (BackendError, InvalidRequest, NotFound) as error:
                failed[record.state.name] = str(error)
            except OutcomeUnknown as error:
                return failed | {each.state.name: str(error) for each in records[at:]}
        return failed

    def _sizes(self, pool: str, name: str | None, timeouts: int) -> dict[str, int]:
        """By name, of all that the backend has figures for, or at least of that one."""
        backend, record = self._reporter.backend_for(pool)
        limit_s = timeouts * backend.timeout_s
        if backend.supports(calls.MEASURE):
            found = dict(backend.call_within(limit_s, calls.MEASURE, record.driver_key, name))
        else:
            listed = backend.call_within(limit_s, calls.LIST, record.driver_key) if backend.supports(calls.LIST) else []
            found = {
                each.backend_name: int(each.allocated_bytes) for each in listed if each.allocated_bytes is not None
            }
        return {key: size_bytes for key, size_bytes in found.items() if 0 <= size_bytes <= MAX_POOL_BYTES}
