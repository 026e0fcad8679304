"""Reads pools, with their budgets and their stores'."""

import functools
import json
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import budgets
from capacity.ledger.database import chunks
from capacity.ledger.prepared import PreparedForIds
from capacity.ledger.schema import pools, stores, to_text
from capacity.model import Budget, Figures, PoolSettings, PoolState, PoolStatus, Resource
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES

# As text, so that the many pools with the same settings are parsed once and share the result.
_SELECT = sa.select(
    *(pools.c[name] for name in ("id", "name", "backend", "driver_key", "host", "identity", "store_id", "disabled")),
    sa.type_coerce(pools.c.fault, sa.Text),
    pools.c.generation,
    sa.type_coerce(pools.c.settings, sa.Text),
    sa.type_coerce(pools.c.capabilities, sa.Text),
    stores.c.total_bytes,
    stores.c.identity,
    pools.c.down_us,
    pools.c.figures_us,
    *(pools.c[name] for name in Figures._fields),
).join_from(pools, stores, pools.c.store_id == stores.c.id)
_OF_STORES = PreparedForIds(_SELECT, pools.c.store_id)
_PLACES = {resource: at for at, resource in enumerate((*STORE_RESOURCES, *POOL_RESOURCES))}
_STORE_IDS, _POOL_IDS = operator.itemgetter(*STORE_RESOURCES), operator.itemgetter(*POOL_RESOURCES)


class PoolRecord(NamedTuple):
    """A pool's state, and what the ledger needs in order to claim on it."""

    id: int
    driver_key: str
    identity: str | None
    store_identity: str | None
    generation: int
    disabled: bool
    fault: str | None
    #: Its store's and then its own. Not a mapping, which would take a tenth of a pool's memory.
    budget_ids: tuple[int, ...]
    state: PoolState
    #: While it has a fault, where these are known: since when, and when it last gave figures.
    down_us: int | None = None
    figures_us: int | None = None

    def budget_id(self, resource: Resource) -> int:
        return self.budget_ids[_PLACES[resource]]


def read_pools(tx: sa.Connection, store_ids: Iterable[int]) -> Iterator[PoolRecord]:
    """The pools of these stores, read a few hundred stores at a time."""
    for chunk in chunks(store_ids):
        rows: dict[int, list[Any]] = {}
        for row in _OF_STORES.rows(tx, chunk):
            rows.setdefault(row[6], []).append(row)
        for store_id, (values, ids) in budgets.of_stores(tx, chunk):
            # Budgets are missing if the pool left this store between the two reads; that change is read next time.
            for row in rows.pop(store_id, ()) if None in ids else ():
                if (pool_id := row[0]) in ids:
                    yield _record(row, values[None] | values[pool_id], _STORE_IDS(ids[None]) + _POOL_IDS(ids[pool_id]))


def _record(row: Sequence[Any], values: Mapping[Resource, Budget], budget_ids: tuple[int, ...]) -> PoolRecord:
    pool_id, name, backend, key, host, identity, store_id, disabled, fault, generation = row[:10]
    settings, capabilities, total, store_identity, down_us, figures_us = row[10:16]
    provisioned, allocated, available, thin, step, quota, unbacked, measured = row[16:]
    figures = Figures(provisioned, allocated, available, bool(thin), step, quota, unbacked, bool(measured))
    fault = fault and json.loads(fault)
    status = PoolStatus.DISABLED if disabled else PoolStatus.DOWN if fault else PoolStatus.UP
    state = PoolState(
        name, sys.intern(backend), store_id, _settings(settings), figures, total or 0, values,
        _capabilities(capabilities), host, status, fault,
    )  # fmt: skip
    return PoolRecord(
        pool_id,
        key,
        identity,
        store_identity,
        generation,
        bool(disabled),
        fault,
        budget_ids,
        state,
        down_us,
        figures_us,
    )


def as_stored(settings: PoolSettings) -> PoolSettings:
    """The very object that the pools with these settings have, so that comparing it with thousands is quick."""
    return _settings(str(to_text(settings.to_json())))


@functools.lru_cache(maxsize=1024)
def _settings(text: str) -> PoolSettings:
    return PoolSettings.from_json(json.loads(text))


@functools.lru_cache(maxsize=1024)
def _capabilities(text: str) -> Mapping[str, Any]:
    return dict(json.loads(text))
