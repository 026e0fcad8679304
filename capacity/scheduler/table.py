"""A fixed set of pools in name order, with answers about them kept as columns."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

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
    def __init__(self, pools: Iterable[PoolState]) -> None:
        self.pools = sorted(pools, key=lambda pool: pool.name)
        self.rows = {pool.name: row for row, pool in enumerate(self.pools)}
        self._tick = 0
        # By row, the tick of its last change, oldest first. The second ignores changes that affect only usage.
        self._changed: dict[int, int] = {}
        self._changed_beyond_usage: dict[int, int] = {}
        self._columns: OrderedDict[Hashable, _Cached] = OrderedDict()
        self._column_bytes = 0
        self._indexes: dict[Hashable, Any] = {}

    def replace(self, pool: PoolState) -> None:
        """Take a new state of a pool that the table has."""
        row = self.rows[pool.name]
        old, self.pools[row] = self.pools[row], pool
        self._tick += 1
        self._note(self._changed, row)
        if not _same_setup(old, pool):
            self._indexes.clear()
        elif old.status is pool.status and same(old.capabilities, pool.capabilities):
            return
        self._note(self._changed_beyond_usage, row)

    def _note(self, changes: dict[int, int], row: int) -> None:
        changes.pop(row, None)
        changes[row] = self._tick

    def column(self, key: Hashable, answer: Callable[[PoolState], Any], kind: type, *, usage: bool) -> Column:
        """Every pool's answer, cached, so don't write to it. The key must cover all that `answer` reads but the pool.

        Without `usage`, the answer must not depend on budgets or on the figures that move with them.
        """
        cached = self._columns.get(key)
        if cached is None:
            return self._add(key, np.fromiter(map(answer, self.pools), kind, len(self.pools)))
        self._columns.move_to_end(key)
        if cached.tick != self._tick:
            for row, tick in reversed((self._changed if usage else self._changed_beyond_usage).items()):
                if tick <= cached.tick:
                    break
                cached.values[row] = answer(self.pools[row])
            cached.tick = self._tick
        return cached.values

    def _add(self, key: Hashable, values: Column) -> Column:
        self._columns[key] = _Cached(values, self._tick)
        self._column_bytes += values.nbytes
        while len(self._columns) > _MAX_COLUMNS or self._column_bytes > _MAX_COLUMN_BYTES:
            self._column_bytes -= self._columns.popitem(last=False)[1].values.nbytes
        return values

    def index(self, key: str, build: Callable[[], T]) -> T:
        """Something worked out from the pools' names, hosts, settings and steps, kept until one of those changes."""
        if key not in self._indexes:
            self._indexes[key] = build()
        found: T = self._indexes[key]
        return found

    def rows_by(self, key: str, values_of: Callable[[PoolState], Iterable[T]]) -> dict[T, list[int]]:
        """An index of the rows that have each value."""

        def build() -> dict[T, list[int]]:
            rows: dict[T, list[int]] = {}
            for row, pool in enumerate(self.pools):
                for value in values_of(pool):
                    rows.setdefault(value, []).append(row)
            return rows

        return self.index(key, build)

    def named(self, names: Iterable[str]) -> Column:
        return self.marked([self.rows[name] for name in names if name in self.rows])

    def at(self, rows: Column) -> list[PoolState]:
        return [self.pools[row] for row in rows.tolist()]

    def marked(self, rows: list[int] | Column) -> Column:
        mask = np.zeros(len(self.pools), bool)
        mask[rows] = True
        return mask


def _same_setup(old: PoolState, new: PoolState) -> bool:
    return (
        (old.backend, old.host, old.settings, old.figures.thin, old.figures.step_bytes)
        == (new.backend, new.host, new.settings, new.figures.thin, new.figures.step_bytes)
    ) and same(old.settings.extra_capabilities, new.settings.extra_capabilities)
