"""A process's copy of the pools and their budgets, kept current by the list of changes."""

import functools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.errors import LedgerUnavailable
from capacity.ledger import budgets
from capacity.ledger.changes import Cursor
from capacity.ledger.database import Database, Row, chunks
from capacity.ledger.schema import ledger, pools, stores
from capacity.model import Figures, PoolSettings, PoolState, PoolStatus, Resource

# As text, so that the many pools with the same settings are parsed once and share the result.
_SELECT = sa.select(
    *(pools.c[name] for name in ("id", "name", "backend", "driver_key", "host", "identity", "store_id", "disabled")),
    pools.c.fault,
    pools.c.generation,
    sa.type_coerce(pools.c.settings, sa.Text),
    sa.type_coerce(pools.c.capabilities, sa.Text),
    stores.c.total_bytes,
    stores.c.identity,
    pools.c.down_us,
    pools.c.figures_us,
    *(pools.c[name] for name in Figures._fields),
).join_from(pools, stores, pools.c.store_id == stores.c.id)
_OF_STORES = _SELECT.where(pools.c.store_id.in_(sa.bindparam("stores", expanding=True)))


class PoolRecord(NamedTuple):
    """A pool's state, and what the ledger needs in order to claim on it."""

    id: int
    driver_key: str
    identity: str | None
    store_identity: str | None
    generation: int
    disabled: bool
    fault: str | None
    budget_ids: Mapping[Resource, int]
    state: PoolState
    #: While it has a fault, where these are known: since when, and when it last gave figures.
    down_us: int | None = None
    figures_us: int | None = None


def read_pools(tx: sa.Connection, store_ids: Iterable[int]) -> Iterator[PoolRecord]:
    """The pools of these stores, read a few hundred stores at a time."""
    for chunk in chunks(store_ids):
        yield from _with_budgets(tx, map(_record, tx.execute(_OF_STORES, {"stores": chunk}).all()), chunk)


def restores_of(tx: sa.Connection, ledger_id: str) -> int:
    """How often the ledger has been restored. Raises if it is no longer the one that this process opened."""
    found = tx.execute(sa.select(ledger)).one()
    if found.id != ledger_id:
        raise LedgerUnavailable("another ledger was restored in place of this process's; restart it")
    return int(found.restores)


class PoolView:
    """Not thread-safe. Only `PoolCache` uses it."""

    def __init__(self, db: Database, ledger_id: str) -> None:
        self._db = db
        self._ledger_id = ledger_id
        #: How often the ledger had been restored when it was last read whole.
        self.restores = 0
        self.cursor = Cursor()
        self.records: dict[str, PoolRecord] = {}
        self.members: dict[int, set[str]] = {}

    def sync(self, everything: bool = False, also: Iterable[int] = ()) -> set[str]:
        """Catch up, rereading also the given stores. Returns the names of the pools that changed or went."""
        self.cursor, changed, gone = self._db.read(self._read, everything, tuple(also))
        for name in gone:
            self._leave_store(name)
            del self.records[name]
        for record in changed:
            self.put(record)
        return gone.union(record.state.name for record in changed)

    def put(self, record: PoolRecord) -> None:
        name = record.state.name
        if name in self.records and self.records[name].state.store != record.state.store:
            self._leave_store(name)
        self.records[name] = record
        self.members.setdefault(record.state.store, set()).add(name)

    def _leave_store(self, name: str) -> None:
        store_id = self.records[name].state.store
        self.members[store_id].discard(name)
        if not self.members[store_id]:
            del self.members[store_id]

    def _read(
        self, tx: sa.Connection, everything: bool, also: tuple[int, ...]
    ) -> tuple[Cursor, list[PoolRecord], set[str]]:
        cursor, unread = self.cursor.advance(tx)
        if unread is None or everything:
            self.restores = restores_of(tx, self._ledger_id)
            unread = dict.fromkeys([*tx.execute(sa.select(stores.c.id)).scalars(), *self.members], False)
        elif not (unread or also):
            return cursor, [], set()
        unread.update(dict.fromkeys(also, False))
        changed, gone = [], {name for store_id in unread for name in self.members.get(store_id, ())}
        for record in self._reread(tx, unread):
            gone.discard(record.state.name)
            if record != self.records.get(record.state.name):
                changed.append(record)
        return cursor, changed, gone

    def _reread(self, tx: sa.Connection, totals_only: Mapping[int, bool]) -> Iterator[PoolRecord]:
        for chunk in chunks(store_id for store_id, light in totals_only.items() if light):
            known = (self.records[name] for store_id in chunk for name in self.members.get(store_id, ()))
            yield from _with_budgets(tx, known, chunk)
        yield from read_pools(tx, (store_id for store_id, light in totals_only.items() if not light))


def _with_budgets(tx: sa.Connection, records: Iterable[PoolRecord], store_ids: list[int]) -> list[PoolRecord]:
    found, result = budgets.of_stores(tx, store_ids), []
    for record in records:
        shared, own = found.get((record.state.store, None)), found.get((record.state.store, record.id))
        # Missing if the pool left this store between the two reads; that change is read next time.
        if shared and own:
            state = record.state._replace(budgets=shared.values | own.values)
            result.append(record._replace(budget_ids=shared.ids | own.ids, state=state))
    return result


def _record(row: Row) -> PoolRecord:
    pool_id, name, backend, key, host, identity, store_id, disabled, fault, generation = row[:10]
    settings, capabilities, total, store_identity = row[10:14]
    status = PoolStatus.DISABLED if disabled else PoolStatus.DOWN if fault else PoolStatus.UP
    state = PoolState(
        name, sys.intern(backend), store_id, _settings(settings), Figures(*row[16:]), total or 0, {},
        _capabilities(capabilities), host, status, fault,
    )  # fmt: skip
    return PoolRecord(pool_id, key, identity, store_identity, generation, disabled, fault, {}, state, *row[14:16])


@functools.lru_cache(maxsize=1024)
def _settings(text: str) -> PoolSettings:
    return PoolSettings.from_json(json.loads(text))


@functools.lru_cache(maxsize=1024)
def _capabilities(text: str) -> Mapping[str, Any]:
    return dict(json.loads(text))
