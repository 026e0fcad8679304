"""Rebuilds, record by record, the pools as each writer knew them."""

from collections.abc import Mapping
from typing import Any

import orjson

from capacity.model import PoolState
from capacity.scheduler.engine import Scheduler
from capacity.trace import codec
from capacity.trace.records import MALFORMED, Record

NO_STATE = "a line that it depends on is missing or damaged"


class WriterPools:
    """One writer's pools, from a full state onward."""

    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self._stores: dict[int, dict[str, None]] = {}
        # The fields of each pool that is still as the last state gave it. As JSON, in which 1, 1.0 and true differ.
        self._as_loaded: dict[str, bytes] = {}
        #: The stores that the last record changed, and the pools that it removed.
        self.changed_stores: set[int] = set()
        self.removed: list[str] = []
        #: What each pool that it changed was before, or None if it is new.
        self.replaced: dict[str, PoolState | None] = {}

    def stores(self) -> list[int]:
        return list(self._stores)

    def store(self, store: int) -> list[PoolState]:
        return [self.scheduler.pools[name] for name in self._stores.get(store, ())]

    def load(self, state: Mapping[str, Any]) -> None:
        """Take a full state, of any writer. A pool that it leaves as it is keeps its cached answers."""
        for name in self.scheduler.pools.keys() - state.keys():
            self._set(name, None)
        before, fields = None, {}
        for name in sorted(state):
            fields.update(state[name])
            if (whole := orjson.dumps(fields)) != self._as_loaded.get(name):
                self._set(name, codec.changed_pool(before, name, state[name]))
                self._as_loaded[name] = whole
            before = self.scheduler.pools[name]
        self.changed_stores = set()

    def apply(self, fields: Mapping[str, Any]) -> None:
        self.changed_stores, self.removed, self.replaced = set(), fields.get("removed", []), {}
        for name in self.removed:
            self.replaced[name] = self.scheduler.pools[name]
            self._set(name, None)
        for name, changes in fields.get("pools", {}).items():
            self._change(name, changes)
        for changes in fields.get("stores", ()):
            for pool in self.store(changes["store"]):
                self._change(pool.name, changes)

    def undo(self, replaced: Mapping[str, PoolState | None]) -> None:
        for name, pool in replaced.items():
            self._set(name, pool)

    def _change(self, name: str, changes: Mapping[str, Any]) -> None:
        old = self.scheduler.pools.get(name)
        self.replaced.setdefault(name, old)
        self._set(name, codec.changed_pool(old, name, changes))

    def _set(self, name: str, pool: PoolState | None) -> None:
        old = self.scheduler.pools.get(name)
        self._as_loaded.pop(name, None)
        if old is not None and (pool is None or old.store != pool.store):
            del self._stores[old.store][name]
            self.changed_stores.add(old.store)
        if pool is None:
            self.scheduler.remove(name)
            return
        self._stores.setdefault(pool.store, {})[name] = None
        self.changed_stores.add(pool.store)
        self.scheduler.put(pool)


class Streams:
    """Holds pools only for the writers of the files being read: each file gives their state afresh."""

    def __init__(self) -> None:
        self.damaged_lines = 0
        self.missing_records = 0
        self._known: dict[str, WriterPools] = {}
        self._seqs: dict[str, int] = {}

    def follow(self, record: Record) -> WriterPools | None:
        """The pools of the record's writer as of this record, if no gap has put them in doubt."""
        if record.kind == "damaged":
            self.damaged_lines += 1
            return None
        if record.kind == "file_end" or not self._is_next(record) or record.kind == "end":
            self._known.pop(record.stream, None)
        try:
            if record.kind == "state":
                self._known[record.stream] = WriterPools()
                self._known[record.stream].load(record.fields["pools"])
            elif record.kind == "decision" and record.stream in self._known:
                self._known[record.stream].apply(record.fields)
        except MALFORMED:
            self.damaged_lines += 1
            self._known.pop(record.stream, None)
        return self._known.get(record.stream)

    def _is_next(self, record: Record) -> bool:
        expected = self._seqs.pop(record.stream, record.seq)
        if record.kind != "end":
            self._seqs[record.stream] = record.seq + 1
        self.missing_records += max(0, record.seq - expected)
        return record.seq == expected
