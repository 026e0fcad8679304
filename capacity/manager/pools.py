"""What an operator does with pools: look at them, close them, follow a new name, and retire them."""

from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass

from capacity import background
from capacity import config as configuration
from capacity.errors import BackendError, ConfigError, Conflict, InvalidRequest
from capacity.ledger import order, pools
from capacity.ledger.database import Database
from capacity.model import Forecast, Pool
from capacity.model.pool import backend_of
from capacity.pools.cache import PoolCache
from capacity.pools.follow_ups import FollowUps
from capacity.pools.history import History, soonest_first
from capacity.pools.reporter import Reporter
from capacity.pools.survey import Survey
from capacity.recovery.reconciler import Reconciler

_PATIENCE_S = 3


@dataclass(eq=False, repr=False)
class Pools:
    _config: configuration.Config
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _follow_ups: FollowUps
    _reconciler: Reconciler
    _survey: Survey
    _history: History

    def all(self, wait: bool = True) -> list[Pool]:
        if wait:
            self._reporter.ensure_fresh()
            self._follow_ups.catch_up()
        else:
            self._reporter.ensure_contact()
        self._reconciler.release_expired()
        return self._survey.everything()

    def get(self, name: str) -> Pool:
        self._reporter.ensure_fresh([backend_of(name)])
        self._follow_ups.catch_up([backend_of(name)])
        self._reconciler.release_expired()
        self._cache.sync(everything=True)
        return self._survey.one(name)

    def forecast(self, name: str | None, wait: bool) -> list[Forecast]:
        if wait:
            backends = None if name is None else [backend_of(name)]
            self._reporter.ensure_fresh(backends)
            self._follow_ups.catch_up(backends)
            self._reconciler.release_expired()
        self._cache.sync(everything=wait)
        stores = self._survey.stores() if name is None else self._survey.store_of(name)
        found = (each.forecast for each in self._history.standings(stores, refit=wait, whole_site=name is None))
        return sorted((each for each in found if name in (None, each.pool)), key=soonest_first)

    def learn_of_new(self) -> None:
        """Ask the backends that the ledger has no figures of, unless this process has; and wait only briefly."""
        self._cache.sync()
        if new := [name for name in self._config.backends if not self._cache.has_figures(name)]:
            futures.wait([background.start("first reports", lambda: self._reporter.ensure_contact(new))], _PATIENCE_S)

    def keep_up(self) -> None:
        """For a periodic job: take the reports, and do for the next page or scrape what they have made necessary."""
        self._reporter.refresh_and_reread()
        if self._history.in_use:
            self._history.standings(self._survey.stores(), whole_site=True)

    def refresh(self, name: str | None) -> list[Pool]:
        if name is not None:
            self._cache.sync()
            if not self._cache.get(name):
                self.get(name)
        self._reporter.refresh(None if name is None else [backend_of(name)])
        return self.all()

    def set_disabled(self, name: str, disabled: bool) -> Pool:
        self._reporter.ensure_fresh([backend_of(name)])
        self._db.write(pools.set_disabled, self._cache.record(name), disabled)
        return self.get(name)

    def rename(self, old: str, new: str) -> list[Pool]:
        old, new = backend_of(old), backend_of(new)
        if new not in self._config.backends:
            raise InvalidRequest(f"the configuration has no backend {new!r}; rename the section first")
        if old in self._config.backends:
            raise Conflict(f"the configuration still has a backend {old!r}")
        self._db.write(pools.rename, old, new)
        self._reporter.refresh([new])
        return [pool for pool in self.all() if backend_of(pool.name) == new]

    def forget(self, name: str, force: bool) -> list[str]:
        record = self._cache.record(name)
        if force and (now := self.get(name)).reason is None and now.claimed_gb:
            raise Conflict(f"{name} is not gone: it answers, and holds volumes; drain it, or forget those one by one")
        outage = self._reporter.outage(record.state.backend)
        if force and now.claimed_gb and outage and outage.kind is not BackendError:
            raise Conflict(f"{name} holds volumes, and nothing shows that it is gone: {outage.reason}")
        lost = self._db.write(pools.forget, record, force)
        self._reporter.start_over(record.state.backend, self._still_enabled(record.state.backend))
        return lost

    def _still_enabled(self, backend: str) -> order.Moment | None:
        """The present, if the file still has the backend's section as this manager read it."""
        if own := self._config.backends.get(backend):
            with suppress(ConfigError):
                again = configuration.load(self._config.path)
                if backend in again.backends and dict(again.backends[backend].conf) == dict(own.conf):
                    return self._db.read(order.moment, again.read_uptime_us)
        return None
