"""A process's copy of the pools and their budgets, kept current by the list of changes."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from capacity.errors import LedgerUnavailable
from capacity.ledger import budgets
from capacity.ledger.changes import Cursor
from capacity.ledger.database import Database, chunks
from capacity.ledger.pool_records import PoolRecord, read_pools
from capacity.ledger.schema import ledger, stores
from capacity.model import PoolState
from capacity.model.pool_set import PoolSet

_LEDGER = sa.select(ledger.c.id, ledger.c.restores)
# SQLite has one writer, so no change commits late, and its list of changes misses nothing. It is trusted only for so
# long after a whole read, because someone may have changed the file by hand.
_TRUSTED_S = 60


def restores_of(tx: sa.Connection, ledger_id: str) -> int:
    """How often the ledger has been restored. Raises if it is no longer the one that this process opened."""
    found = tx.execute(_LEDGER).one()
    if found.id != ledger_id:
        raise LedgerUnavailable("another ledger was restored in place of this process's; restart it")
    return int(found.restores)


class Changes(NamedTuple):
    """What a view has taken in."""

    #: The pools that changed, came or went.
    pools: set[str]
    #: The stores whose budgets changed for all their pools, though not all of those are named above.
    stores: set[int]


class _Unread(NamedTuple):
    cursor: Cursor
    restores: int
    #: The pools that differ from the view's, and those that have gone.
    records: list[PoolRecord]
    gone: set[str]
    #: Of the stores where only budgets have changed: the pools whose own did, and one pool at least.
    charged: list[PoolState]


class PoolView:
    """Only `PoolCache` uses it. `get` may be called while another thread changes it, and nothing else may."""

    def __init__(self, db: Database, ledger_id: str) -> None:
        self._db = db
        self._ledger_id = ledger_id
        #: How often the ledger had been restored when it was last read whole.
        self.restores = 0
        self.cursor = Cursor()
        self._trusted_until_s = time.monotonic() + _TRUSTED_S
        self.states = PoolSet()
        self.members: dict[int, list[str]] = {}
        # Their own `state` may be out of date.
        self._records: dict[str, PoolRecord] = {}

    def get(self, name: str) -> PoolRecord | None:
        record, state = self._records.get(name), self.states.get(name)
        if record is None or state is None:
            return None
        return record if record.state is state else record._replace(state=state)

    def sync(self, everything: bool = False, also: Iterable[int] = ()) -> Changes:
        """Catch up, rereading also the given stores."""
        now_s = time.monotonic()
        all_stores = everything and (not self._db.file or now_s >= self._trusted_until_s)
        self.cursor, self.restores, records, gone, charged = self._db.read(
            self._read, everything, all_stores, tuple(also)
        )
        if all_stores:
            self._trusted_until_s = now_s + _TRUSTED_S
        moved = {r.state.name for r in records if (old := self.states.get(r.state.name)) and old.store != r.state.store}
        self._leave_stores(gone | moved)
        for name in gone:
            self.states.remove(name)
            del self._records[name]
        for record in records:
            if (name := record.state.name) in moved or name not in self._records:
                self.members.setdefault(record.state.store, []).append(name)
            self._records[name] = record
            self.states.put(record.state)
        changes = self.put_charged(charged)
        changes.pools.update(gone, (record.state.name for record in records))
        return changes

    def put_charged(self, pools: Iterable[PoolState]) -> Changes:
        """Take pools of which only the budgets have changed, their stores' included."""
        changes = Changes(set(), set())
        for pool in pools:
            changes.pools.add(pool.name)
            if self.states.put_with_mates(pool):
                changes.stores.add(pool.store)
        return changes

    def _leave_stores(self, names: set[str]) -> None:
        for store_id in {self.states[name].store for name in names}:
            if staying := [name for name in self.members[store_id] if name not in names]:
                self.members[store_id] = staying
            else:
                del self.members[store_id]

    def _read(self, tx: sa.Connection, everything: bool, all_stores: bool, also: tuple[int, ...]) -> _Unread:
        cursor, unread = self.cursor.advance(tx)
        restores = restores_of(tx, self._ledger_id) if unread is None or everything else self.restores
        if unread is None or restores != self.restores or all_stores:
            unread = dict.fromkeys([*tx.execute(sa.select(stores.c.id)).scalars(), *self.members], False)
        elif not (unread or also):
            return _Unread(cursor, restores, [], set(), [])
        unread.update(dict.fromkeys(also, False))
        whole = [store_id for store_id, totals_only in unread.items() if not totals_only]
        records, gone = [], {name for store_id in whole for name in self.members.get(store_id, ())}
        for record in read_pools(tx, whole):
            gone.discard(record.state.name)
            if record != self.get(record.state.name):
                records.append(record)
        reread = gone.union(record.state.name for record in records)
        charged = self._charged(tx, [store_id for store_id, totals_only in unread.items() if totals_only], reread)
        return _Unread(cursor, restores, records, gone, list(charged))

    def _charged(self, tx: sa.Connection, store_ids: Iterable[int], but: set[str]) -> Iterator[PoolState]:
        for chunk in chunks(store_ids):
            for store_id, (values, _) in budgets.of_stores(tx, chunk):
                shared = values[None]
                for name in (each for each in self.members.get(store_id, ()) if each not in but):
                    # Its own are missing if it has just left the store; that change is read next time.
                    pool, own = self.states[name], values[self._records[name].id]
                    if not (shared | own).items() <= pool.budgets.items():
                        yield pool.with_budgets(values[None] | own)
                        # That pool brings the store's budgets to the others.
                        shared = {}
