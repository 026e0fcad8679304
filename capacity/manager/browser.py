"""What the dashboard shows. It waits for no backend, and a page costs little more on a large site than on a small."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from capacity import wording
from capacity.errors import InvalidRequest
from capacity.ledger import claims, listings, volumes
from capacity.ledger.database import Database
from capacity.ledger.listings import Share
from capacity.ledger.listings import Tenants as Tenants
from capacity.model import Event, Forecast, Pool, PoolStatus, Quota, Sample, Volume, checks
from capacity.pools.cache import PoolCache
from capacity.pools.history import History, Standing, soonest_first
from capacity.pools.reporter import Reporter
from capacity.pools.survey import Survey
from capacity.recovery.reconciler import Reconciler
from capacity.units import to_gb

SEARCHED_WITHIN = listings.SEARCHED_WITHIN
ORDERS: Mapping[str, Callable[[Standing], Any]] = {
    "fullest": lambda each: (not each.urgency[0], -each.urgency[1], each.state.name),
    "soonest": lambda each: soonest_first(each.forecast),
    "name": lambda each: each.state.name,
}


class PoolRow(NamedTuple):
    pool: Pool
    forecast: Forecast


class Trouble(NamedTuple):
    """The pools of one backend that are down, or those that are disabled."""

    backend: str
    number: int
    first: Pool


class Site(NamedTuple):
    states: Counter[PoolStatus]
    warnings: int
    volume_count: int
    claimed_gb: float
    largest_gb: float
    full_now: int
    next_full: Forecast | None
    #: Among the pools that are not down.
    fullest: list[PoolRow]
    troubles: list[Trouble]
    trouble_count: int


class PoolPage(NamedTuple):
    pool: Pool
    forecast: Forecast
    samples: list[Sample]
    volumes: list[Volume]
    shares: list[Share]


class Found(NamedTuple):
    pools: list[PoolRow]
    pool_count: int
    volumes: list[Volume]
    gone: list[Event]
    tenants: list[Quota]


@dataclass(eq=False, repr=False)
class Browser:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _reconciler: Reconciler
    _survey: Survey
    _history: History

    def site(self, limit: int) -> Site:
        everyone = self._standings()
        troubles: dict[tuple[PoolStatus, str], list[Standing]] = {}
        for each in (each for each in everyone if each.state.status is not PoolStatus.UP):
            troubles.setdefault((each.state.status, each.state.backend), []).append(each)
        # Those that are down first.
        keys = sorted(troubles, key=lambda key: (key[0] is not PoolStatus.DOWN, key[1]))[:limit]
        firsts = self._survey.describe([min(troubles[key], key=ORDERS["name"]).state for key in keys])
        answering = [each for each in everyone if each.state.status is not PoolStatus.DOWN]
        filling = [each.forecast for each in answering if each.forecast.days_until_full]
        return Site(
            Counter(each.state.status for each in everyone),
            sum(each.has_warning for each in everyone),
            sum(each.volume_count for each in everyone),
            to_gb(sum(each.claimed_bytes for each in everyone)),
            max((each.room_gb for each in everyone), default=0),
            sum(each.forecast.days_until_full == 0 for each in answering),
            min(filling, key=soonest_first, default=None),
            self._rows(sorted(answering, key=ORDERS["fullest"])[:limit]),
            [Trouble(key[1], len(troubles[key]), first) for key, first in zip(keys, firsts, strict=True)],
            len(troubles),
        )

    def pools(
        self, offset: int, limit: int, order: str = "fullest", state: str = "", text: str = "", backend: str = ""
    ) -> tuple[list[PoolRow], int]:
        """A page, and how many there are. `state` may also be `warning`."""
        if order not in ORDERS or state not in ("", "warning", *PoolStatus):
            raise InvalidRequest(
                f"pools are ordered by {', '.join(ORDERS)}, and are {', '.join(PoolStatus)} or warning"
            )
        matching, text = self._standings(), text.casefold()
        if state:
            matching = [
                each for each in matching if (each.has_warning if state == "warning" else each.state.status == state)
            ]
        if backend:
            matching = [each for each in matching if each.state.backend == backend]
        if text:
            matching = [each for each in matching if text in each.state.name.casefold()]
        return self._rows(sorted(matching, key=ORDERS[order])[offset : offset + limit]), len(matching)

    def pool(self, name: str, offset: int, limit: int, tenants: int) -> PoolPage:
        self._catch_up()
        standings = self._history.standings(self._survey.store_of(checks.text("a pool", name)))
        ((pool, forecast),) = self._rows([each for each in standings if each.state.name == name])
        record = self._cache.known_record(name)
        return PoolPage(
            pool,
            forecast,
            self._history.samples(pool),
            self._db.read(listings.on_pool, record.id, offset, limit) if record else [],
            self._db.read(listings.shares_of_pool, record.id, tenants) if record else [],
        )

    def volume(self, volume_id: str) -> Volume | None:
        """Also a snapshot, or one in the trash."""
        row = self._db.read(volumes.get, checks.text("a volume", volume_id).lower())
        return row.volume if row else None

    def snapshots(self, volume: Volume, offset: int, limit: int) -> list[Volume]:
        """Newest first."""
        return [row.volume for row in self._db.read(volumes.snapshots_of, volume.id)[::-1][offset : offset + limit]]

    def why_there(self, volume: Volume) -> str | None:
        """None for one that was adopted, or placed before the ledger kept the reasons."""
        choice = self._db.read(claims.choice_of_volume, volume.id)
        return wording.why_chosen(choice) if choice else None

    def volumes(self, tenant: str | None, offset: int, limit: int) -> list[Volume]:
        return self._db.read(listings.newest, checks.scope(tenant), offset, limit)

    def tenants(self, offset: int, limit: int) -> Tenants:
        return self._db.read(listings.tenants, offset, limit)

    def search(self, text: str, limit: int) -> Found:
        checks.text("the text to search for", text)
        found = self._db.read(listings.find_volumes, text, limit)
        back = {each.id for each in found}
        gone = {each.volume_id: each for each in reversed(self._db.read(listings.find_gone, text, limit))}
        return Found(
            *self.pools(0, limit, "name", text=text),
            found,
            [each for each in reversed(gone.values()) if each.volume_id not in back],
            self._db.read(listings.find_tenants, text, limit),
        )

    def _catch_up(self) -> None:
        self._reporter.ensure_contact()
        self._reconciler.release_expired()
        self._cache.sync()

    def _standings(self) -> list[Standing]:
        self._catch_up()
        return self._history.standings(self._survey.stores(), whole_site=True)

    def _rows(self, standings: Sequence[Standing]) -> list[PoolRow]:
        pools = self._survey.describe([each.state for each in standings])
        return [PoolRow(pool, each.forecast) for pool, each in zip(pools, standings, strict=True)]
