"""What a decision must wait for. It waits only for the backend that it chose, and never with the pool cache locked."""

from collections.abc import Collection, Iterable

from capacity.backends.shares import Slot
from capacity.config.values import BackendConfig, Config
from capacity.errors import BackendBusy
from capacity.model import Request
from capacity.model.pool import backend_of
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.scheduler.filters import matches


class MustWait(Exception):
    """For the chosen backend's report, or for a place in its share of the threads. Then decide again."""

    def __init__(self, backend: str) -> None:
        self.backend = backend


class BackendWaits:
    """What one request may have to wait for. Making it begins the reports that are due."""

    def __init__(
        self, config: Config, cache: PoolCache, reporter: Reporter, requests: Iterable[Request], slot: Slot | None
    ) -> None:
        self._config = config
        self._cache = cache
        self._reporter = reporter
        self._slot = slot
        self._restrictions = {(each.pools, self._binding_zone(each)) for each in requests}
        self._reporting = reporter.before_decision(self.may_use)
        #: The backends that were chosen, and had no place for this thread.
        self.busy: set[str] = set()

    def may_use(self, backend: str) -> bool:
        """False if no report of it could make it suit any of the requests."""
        own = self._config.backends.get(backend)
        return any(
            may_name(self._cache, backend, pools) and (own is None or zone is None or zone in self._zones(backend, own))
            for pools, zone in self._restrictions
        )

    def _zones(self, backend: str, own: BackendConfig) -> set[str | None]:
        """The configured zone and the stored ones, since only its next report shows which settings are newer."""
        return {own.settings.availability_zone, *(p.settings.availability_zone for p in self._cache.pools_of(backend))}

    def _binding_zone(self, request: Request) -> str | None:
        by_zone = (
            request.availability_zone and "AvailabilityZoneFilter" in self._config.policy_for(request.tenant).filters
        )
        return request.availability_zone if by_zone else None

    def require_ready(self, pool: str) -> None:
        backend = self._cache[pool].backend
        if backend in self._reporting or (self._slot and not self._slot.try_take(backend)):
            raise MustWait(backend)

    def wait_for(self, backend: str) -> None:
        try:
            if report := self._reporting.pop(backend, None):
                self._reporter.wait({backend: report})
            if self._slot:
                self._slot.take(backend)
        except BackendBusy:
            self.busy.add(backend)

    def without_busy(self, request: Request) -> Request:
        if not self.busy:
            return request
        pools = (pool.name for backend in sorted(self.busy) for pool in self._cache.pools_of(backend))
        return request._replace(excluded=(*request.excluded, *pools))


def may_name(cache: PoolCache, backend: str, patterns: Collection[str] | None) -> bool:
    """Whether these patterns can name a pool of the backend, which may not have reported its pools yet."""
    if patterns is None:
        return True
    widened = [*patterns, *(backend_of(pattern) for pattern in patterns)]
    return any(matches(pool, widened) for pool in cache.pools_of(backend))
