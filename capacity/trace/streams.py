"""Rebuilds, record by record, the pools as each writer knew them."""

from collections.abc import Iterable, Mapping
from typing import Any

from capacity.model import PoolState
from capacity.scheduler.engine import Scheduler
from capacity.trace import codec
from capacity.trace.records import MALFORMED, Record

NO_STATE = "a line that it depends on is missing or damaged"


class WriterPools:
    """One writer's pools, from a full state onward."""

    def __init__(self, pools: Iterable[PoolState] = ()) -> None:
        self.scheduler = Scheduler(pools)
        self._stores: dict[int, dict[str, None]] = {}
        for pool in self.scheduler.pools.values():
            self._stores.setdefault(pool.store, {})[pool.name] = None
        #: The stores that the last record changed, and the pools that it removed.
        self.changed_stores: set[int] = set()
        self.removed: list[str] = []

    def stores(self) -> list[int]:
        return list(self._stores)

    def store(self, store: int) -> list[PoolState]:
        return [self.scheduler.pools[name] for name in self._stores.get(store, ())]

    def apply(self, fields: Mapping[str, Any]) -> None:
        self.changed_stores, self.removed = set(), fields.get("removed", [])
        for name in self.removed:
            self._leave_store(self.scheduler.pools[name])
            self.scheduler.remove(name)
        for name, changes in fields.get("pools", {}).items():
            self._change(name, changes)
        for changes in fields.get("stores", ()):
            for pool in self.store(changes["store"]):
                self._change(pool.name, changes)

    def _change(self, name: str, changes: Mapping[str, Any]) -> None:
        old = self.scheduler.pools.get(name)
        pool = codec.changed_pool(old, name, changes)
        if old is not None and old.store != pool.store:
            self._leave_store(old)
        self._stores.setdefault(pool.store, {})[name] = None
        self.changed_stores.add(pool.store)
        self.scheduler.put(pool)

    def _leave_store(self, pool: PoolState) -> None:
        del self._stores[pool.store][pool.name]
        self.changed_stores.add(pool.store)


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
                self._known[record.stream] = WriterPools(codec.state_from(record.fields["pools"]))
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
