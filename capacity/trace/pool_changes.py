"""What a reader must be told, so that its pools are the writer's. `streams.py` is the reader's side."""

from collections.abc import Iterable
from typing import Any

from capacity.model import PoolState
from capacity.model.pool_set import PoolSet
from capacity.trace import codec
from capacity.trace.codec import Json


class PoolChanges:
    def __init__(self) -> None:
        self._pools = PoolSet()
        # As a reader of the trace has them.
        self._recorded = PoolSet()
        # The pools, and the stores' budgets, that may differ between the two.
        self._touched: dict[str, None] = {}
        self._touched_stores: set[int] = set()

    def __len__(self) -> int:
        return len(self._pools)

    def update(self, changed: Iterable[PoolState], removed: Iterable[str], with_mates: Iterable[PoolState]) -> None:
        for pool in changed:
            self._pools.put(pool)
            self._touched[pool.name] = None
        for name in removed:
            self._pools.remove(name)
            self._touched[name] = None
        for pool in with_mates:
            self._touched[pool.name] = None
            if self._pools.put_with_mates(pool):
                self._touched_stores.add(pool.store)

    def whole(self) -> Json:
        self._recorded, self._touched, self._touched_stores = self._pools.copy(), {}, set()
        return codec.state_json(self._pools.values())

    def since_last(self) -> Json:
        """A reader applies `removed`, then `pools`, and then `stores` to every pool of each."""
        agreed = {store: self._pools.agreed_on(store) for store in self._touched_stores}
        if mixed := {store for store, pool in agreed.items() if pool is None}:
            self._touched |= {pool.name: None for pool in self._pools.values() if pool.store in mixed}
        pools, removed = {}, []
        for name in self._touched:
            old, new = self._recorded.get(name), self._pools.get(name)
            if new is None:
                removed += [name] if old else []
                self._recorded.remove(name)
            elif new is not old:
                fields = codec.pool_changes(old, new)
                for resource in new.store_budgets if agreed.get(new.store) else ():
                    fields.pop(resource, None)
                pools[name] = fields
                self._recorded.put(new)
        stores = self._lift_store_fields(pools) if len(pools) > 1 else []
        for pool in filter(None, agreed.values()):
            stores.append({"store": pool.store, **{key.value: tuple(its) for key, its in pool.store_budgets.items()}})
            self._recorded.put_with_mates(pool)
        self._touched, self._touched_stores = {}, set()
        parts = {
            "pools": {name: fields for name, fields in pools.items() if fields},
            "stores": stores,
            "removed": removed,
        }
        return {key: part for key, part in parts.items() if part}

    def _lift_store_fields(self, pools: dict[str, Json]) -> list[Json]:
        """Record a change that all pools of a store share only once. Otherwise each report would list them all."""
        alike: dict[tuple[int, tuple[tuple[str, Any], ...]], list[Json]] = {}
        for name, fields in pools.items():
            store = self._pools[name].store
            if self._pools.store_size(store) > 1:
                shared = tuple((key, fields[key]) for key in codec.STORE_FIELDS if key in fields)
                alike.setdefault((store, shared), []).append(fields)
        stores = []
        for (store, shared), members in alike.items():
            if shared and len(members) == self._pools.store_size(store):
                stores.append({"store": store, **dict(shared)})
                for fields in members:
                    for key, _ in shared:
                        del fields[key]
        return stores
