"""A fixed set of pools in name order, with answers about them kept as columns."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from capacity.accounting.room import store_terms
from capacity.model import PoolState
from capacity.scheduler.facts import same

T = TypeVar("T")
Column = NDArray[Any]

_MAX_COLUMNS = 512
_MAX_COLUMN_BYTES = 8 << 20


@dataclass(slots=True)
class _Cached:
    values: Column
    tick: int


class Table:
    def __init__(self, pools: Mapping[str, PoolState]) -> None:
        """It must be told of each change to `pools`, and none may come or go."""
        self.pools = pools
        self.names = sorted(pools)
        self.rows = {name: row for row, name in enumerate(self.names)}
        self._tick = 0
        # By row, the tick of its last change, oldest first. The second ignores changes that affect only usage.
        self._changed: dict[int, int] = {}
        self._changed_beyond_usage: dict[int, int] = {}
        # The same by store, for the budgets that its pools share.
        self._changed_stores: dict[int, int] = {}
        self._last_changed: dict[int, PoolState] = {}
        self._columns: OrderedDict[Hashable, _Cached] = OrderedDict()
        self._column_bytes = 0
        self._indexes: dict[Hashable, Any] = {}
        self._groups: dict[int, list[Column]] = {}

    def pool(self, row: int) -> PoolState:
        return self.pools[self.names[row]]

    def pool_changed(self, old: PoolState, new: PoolState) -> None:
        row = self.rows[new.name]
        self._tick += 1
        self._note(self._changed, row)
        if (old.figures, old.store_total_bytes) != (new.figures, new.store_total_bytes):
            self._groups.pop(new.store, None)
        if not _same_setup(old, new):
            self._indexes.clear()
            self._groups.clear()
        elif old.status is new.status and same(old.capabilities, new.capabilities):
            return
        self._note(self._changed_beyond_usage, row)

    def store_changed(self, pool: PoolState) -> None:
        """All the pools of its store now have the store's budgets as it has them."""
        self._tick += 1
        self._note(self._changed_stores, pool.store)
        self._last_changed[pool.store] = pool

    def _note(self, changes: dict[int, int], key: int) -> None:
        changes.pop(key, None)
        changes[key] = self._tick

    def column(
        self,
        key: Hashable,
        answer: Callable[[PoolState], Any],
        kind: type,
        *,
        usage: bool,
        follow_store: Callable[["Table", Column, PoolState], object] | None = None,
    ) -> Column:
        """Every pool's answer, cached, so don't write to it. The key must cover all that `answer` reads but the pool.

        Without `usage`, the answer must not depend on budgets or on the figures that move with them.
        When a store's budgets change, each of its pools is asked again, unless `follow_store` mends the column. That
        gets the pool which brought the change.
        """
        cached = self._columns.get(key)
        if cached is None:
            return self._add(key, np.fromiter((answer(self.pools[name]) for name in self.names), kind, len(self.names)))
        self._columns.move_to_end(key)
        if cached.tick != self._tick:
            rows = _since(self._changed if usage else self._changed_beyond_usage, cached.tick)
            for store in _since(self._changed_stores, cached.tick) if usage else ():
                if follow_store:
                    follow_store(self, cached.values, self._last_changed[store])
                else:
                    rows += self._rows_of(store)
            for row in rows:
                cached.values[row] = answer(self.pool(row))
            cached.tick = self._tick
        return cached.values

    def own_column(self, key: Hashable, answer: Callable[[PoolState], float]) -> Column:
        """For an answer that depends on the pool's usage, but not on its store's budgets."""
        return self.column(key, answer, float, usage=True, follow_store=_ignore_store)

    def groups_of(self, store: int) -> list[Column]:
        """A store's rows, in groups to which its budgets leave the same room."""
        if store not in self._groups:
            groups: dict[Hashable, list[int]] = {}
            for row in self._rows_of(store):
                groups.setdefault(store_terms(self.pool(row)), []).append(row)
            self._groups[store] = list(map(np.array, groups.values()))
        return self._groups[store]

    def _rows_of(self, store: int) -> list[int]:
        return self.rows_by("stores", lambda pool: [pool.store]).get(store, [])

    def _add(self, key: Hashable, values: Column) -> Column:
        self._columns[key] = _Cached(values, self._tick)
        self._column_bytes += values.nbytes
        while len(self._columns) > _MAX_COLUMNS or self._column_bytes > _MAX_COLUMN_BYTES:
            self._column_bytes -= self._columns.popitem(last=False)[1].values.nbytes
        return values

    def index(self, key: str, build: Callable[[], T]) -> T:
        """Something worked out from the pools' names, hosts, stores, settings and steps, kept until one changes."""
        if key not in self._indexes:
            self._indexes[key] = build()
        found: T = self._indexes[key]
        return found

    def rows_by(self, key: str, values_of: Callable[[PoolState], Iterable[T]]) -> dict[T, list[int]]:
        """An index of the rows that have each value."""

        def build() -> dict[T, list[int]]:
            rows: dict[T, list[int]] = {}
            for row, name in enumerate(self.names):
                for value in values_of(self.pools[name]):
                    rows.setdefault(value, []).append(row)
            return rows

        return self.index(key, build)

    def named(self, names: Iterable[str]) -> Column:
        return self.marked([self.rows[name] for name in names if name in self.rows])

    def at(self, rows: Column) -> list[PoolState]:
        return list(map(self.pool, rows.tolist()))

    def marked(self, rows: list[int] | Column) -> Column:
        mask = np.zeros(len(self.names), bool)
        mask[rows] = True
        return mask


def _since(changes: dict[int, int], tick: int) -> list[int]:
    found = []
    for key, changed in reversed(changes.items()):
        if changed <= tick:
            break
        found.append(key)
    return found


def _ignore_store(table: Table, values: Column, changed: PoolState) -> None:
    pass


def _same_setup(old: PoolState, new: PoolState) -> bool:
    return (
        (old.backend, old.host, old.store, old.settings, old.figures.thin, old.figures.step_bytes)
        == (new.backend, new.host, new.store, new.settings, new.figures.thin, new.figures.step_bytes)
    ) and same(old.settings.extra_capabilities, new.settings.extra_capabilities)
