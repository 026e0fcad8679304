"""Pools by name, kept so that a claim costs the same however many pools share its store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from capacity.model.pool import Budget, PoolState, Resource


class _StoreChange(NamedTuple):
    budgets: Mapping[Resource, Budget]
    #: The store's pools that have been put since, and so are right as they are.
    newer: set[str]


class PoolSet(Mapping[str, PoolState]):
    """Each pool has a copy of its store's budgets. A change to those is noted once, and applied as a pool is read.

    Reading changes nothing, so one pool can be read while another thread writes.
    """

    def __init__(self, pools: Iterable[PoolState] = ()) -> None:
        self._pools = {pool.name: pool for pool in pools}
        self._store_sizes = Counter(pool.store for pool in self._pools.values())
        self._store_changes: dict[int, _StoreChange] = {}

    def __getitem__(self, name: str) -> PoolState:
        if (pool := self.get(name)) is None:
            raise KeyError(name)
        return pool

    def get(self, name: str) -> PoolState | None:  # type: ignore[override]
        pool = self._pools.get(name)
        change = pool and self._store_changes.get(pool.store)
        return pool.with_budgets(change.budgets) if pool and change and name not in change.newer else pool

    def __contains__(self, name: object) -> bool:
        return name in self._pools

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __len__(self) -> int:
        return len(self._pools)

    def store_size(self, store: int) -> int:
        return self._store_sizes[store]

    def put(self, pool: PoolState) -> None:
        """This pool alone."""
        old, self._pools[pool.name] = self._pools.get(pool.name), pool
        if old is None or old.store != pool.store:
            self._store_sizes[pool.store] += 1
            if old:
                self._leave_store(old)
        if change := self._store_changes.get(pool.store):
            change.newer.add(pool.name)

    def put_with_mates(self, pool: PoolState) -> bool:
        """Also give the other pools of its store the store's budgets as it has them. Returns whether there are any."""
        self.put(pool)
        if has_mates := self._store_sizes[pool.store] > 1:
            self._store_changes[pool.store] = _StoreChange(pool.store_budgets, {pool.name})
        return has_mates

    def remove(self, name: str) -> None:
        if old := self._pools.pop(name, None):
            self._leave_store(old)

    def agreed_on(self, store: int) -> PoolState | None:
        """Any pool of the store, if all of them still have the store's budgets as `put_with_mates` left them."""
        change = self._store_changes.get(store)
        newer = [self._pools[name] for name in change.newer] if change else []
        return newer[0] if change and newer and all(pool.store_budgets == change.budgets for pool in newer) else None

    def copy(self) -> "PoolSet":
        twin = PoolSet()
        twin._pools, twin._store_sizes = self._pools.copy(), self._store_sizes.copy()
        twin._store_changes = {
            store: _StoreChange(change.budgets, change.newer.copy()) for store, change in self._store_changes.items()
        }
        return twin

    def _leave_store(self, pool: PoolState) -> None:
        self._store_sizes[pool.store] -= 1
        if not self._store_sizes[pool.store]:
            del self._store_sizes[pool.store]
            self._store_changes.pop(pool.store, None)
        elif change := self._store_changes.get(pool.store):
            change.newer.discard(pool.name)
