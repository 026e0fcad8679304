"""The pools as an operator sees them: in what state, since when, and with figures how old."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from capacity.accounting import usage
from capacity.config.values import Config
from capacity.ledger import agents, pools
from capacity.ledger.agents import AgentRow
from capacity.ledger.clock import to_datetime
from capacity.ledger.database import Database
from capacity.model import Pool, PoolState
from capacity.pools.cache import PoolCache

_MAX_MATES = 100


@dataclass(eq=False, repr=False)
class Survey:
    _config: Config
    _db: Database
    _cache: PoolCache

    def everything(self) -> list[Pool]:
        """By name, as the ledger has them now."""
        self._cache.sync(everything=True)
        return self.describe(sorted(self._as_their_hosts_say(self._cache.states()), key=lambda pool: pool.name))

    def one(self, name: str) -> Pool:
        return self.describe([pool for store in self.store_of(name).values() for pool in store if pool.name == name])[0]

    def stores(self) -> dict[int, list[PoolState]]:
        """The cache's pools by store. Those that have yet to report are under 0."""
        found: dict[int, list[PoolState]] = {}
        for pool in self._as_their_hosts_say(self._cache.states()):
            found.setdefault(pool.store, []).append(pool)
        return found

    def store_of(self, name: str) -> dict[int, list[PoolState]]:
        with self._cache.locked():
            if (pool := self._cache.get(name)) is None:
                raise self._cache.not_found(name)
            states = [self._cache[each] for each in self._cache.store_members(pool.store)] or [pool]
        return {pool.store: self._as_their_hosts_say(states)}

    def describe(self, states: Sequence[PoolState]) -> list[Pool]:
        rows = self._db.read(pools.backend_rows, {pool.backend for pool in states})
        known = self._db.read(agents.everyone) if any(pool.host and pool.reason for pool in states) else []
        when = functools.cache(_when)
        stores: dict[int, tuple[tuple[str, ...], int]] = {}
        described = []
        for pool in states:
            names, unwritten = stores.get(pool.store) or stores.setdefault(pool.store, self._store(pool.store))
            mates = tuple([name for name in names if name != pool.name][:_MAX_MATES])
            figures_us, down_us = self._times(pool, rows.get(pool.backend), known)
            described.append(usage.describe(pool, unwritten, mates, when(figures_us), when(down_us)))
        return described

    def _store(self, store_id: int) -> tuple[tuple[str, ...], int]:
        """The first of its pools' names, and what all their volumes may still write."""
        names = sorted(self._cache.store_members(store_id))
        return tuple(names[: _MAX_MATES + 1]), usage.unwritten_bytes(filter(None, map(self._cache.get, names)))

    def _as_their_hosts_say(self, states: list[PoolState]) -> list[PoolState]:
        """Without a bus, another host's pools are not ours to use, and that host says how they are."""
        if self._config.conf.transport_url:
            return states
        if not (others := {pool.backend for pool in states if pool.host and not self._cache.can_call(pool.backend)}):
            return states
        rows, known = self._db.read(pools.backend_rows, others), self._db.read(agents.everyone)
        well = {name for name in others if name in rows and rows[name].fresh} - _unserved(known)
        return [
            record.state if pool.backend in well and (record := self._cache.known_record(pool.name)) else pool
            for pool in states
        ]

    def _times(
        self, pool: PoolState, row: pools.BackendRow | None, known: Collection[AgentRow]
    ) -> tuple[int | None, int | None]:
        """When it last gave figures, and since when it is down."""
        record = self._cache.known_record(pool.name)
        if record and record.fault:
            return record.figures_us, record.down_us
        figures_us = row.began_us if row and record else None
        if not pool.reason:
            return figures_us, None
        its = [each for each in known if pool.backend in each.backends]
        if its and not any(each.is_running for each in its):
            return figures_us, max(each.beat_us for each in its)
        return figures_us, self._cache.fault_seen_us.get(pool.backend)


def _unserved(known: Collection[AgentRow]) -> set[str]:
    """The backends that have agents, none of which serves them now. Whether we could call one doesn't matter here."""
    served = {name for each in known for name in each.backends if each.is_running and each.serves(name)}
    return {name for each in known for name in each.backends} - served


def _when(time_us: int | None) -> datetime | None:
    return to_datetime(time_us) if time_us else None
