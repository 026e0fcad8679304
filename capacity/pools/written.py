"""Measures what the volumes on thin pools have written. That takes a listing, so no report does it."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection

from capacity.backends import calls
from capacity.errors import BackendError, OutcomeUnknown
from capacity.ledger import written
from capacity.ledger.database import Database
from capacity.ledger.view import PoolRecord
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
        self._tried_s: dict[str, float] = defaultdict(lambda: -math.inf)

    def sizes(self, pool: str, name: str | None = None, limit_s: float | None = None) -> dict[str, int]:
        """Ask the backend: by name, of all that it has figures for, or at least of that one."""
        backend, record = self._reporter.backend_for(pool)
        limit_s = limit_s or LISTING_TIMEOUTS * backend.timeout_s
        if backend.supports(calls.MEASURE):
            found = dict(backend.call_within(limit_s, calls.MEASURE, record.driver_key, name))
        else:
            listed = backend.call_within(limit_s, calls.LIST, record.driver_key) if backend.supports(calls.LIST) else []
            found = {
                each.backend_name: int(each.allocated_bytes) for each in listed if each.allocated_bytes is not None
            }
        return {key: size_bytes for key, size_bytes in found.items() if 0 <= size_bytes <= MAX_POOL_BYTES}

    def measure_one(self, pool: str, name: str, limit_s: float | None) -> None:
        if (record := self._cache.record(pool)).state.figures.thin:
            self._db.write(written.store, record.id, self.sizes(pool, name, limit_s), name)

    def measure(self, pools: Collection[str] | None = None) -> dict[str, str]:
        """These pools, or all. Returns, by pool, why one that is up could not be measured."""
        self._cache.sync()
        return self._measure([each for each in self._cache.records() if pools is None or each.state.name in pools])

    def measure_due(self) -> None:
        """For a periodic job. The ledger's stamps keep several services from each doing it."""
        stale, since_s = self._db.read(written.stale_pools, EVERY_S), time.monotonic() - EVERY_S
        if stale:
            # Until its first answer, a backend counts as down.
            self._reporter.ensure_contact()
            self._cache.sync()
        due = [each for each in self._cache.records() if each.id in stale and self._tried_s[each.state.name] < since_s]
        for pool, reason in self._measure(due).items():
            self._tried_s[pool] = time.monotonic()
            LOG.warning("the volumes on %s were not measured: %s", pool, reason)

    def _measure(self, records: Collection[PoolRecord]) -> dict[str, str]:
        failed: dict[str, str] = {}
        hung: dict[str, str] = {}
        for record in records:
            pool = self._cache.get(record.state.name)
            if pool is None or pool.reason or not (pool.figures.thin and pool.claimed_bytes):
                continue
            try:
                if pool.backend in hung:
                    raise BackendError(hung[pool.backend])
                self._db.write(written.store, record.id, self.sizes(pool.name), None)
            except BackendError as error:
                failed[pool.name] = str(error)
            except OutcomeUnknown as error:
                failed[pool.name] = hung[pool.backend] = str(error)
        return failed
