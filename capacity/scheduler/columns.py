"""Runs each filter and weigher over all pools of a table at once, from cached columns wherever it can."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from capacity import accounting
from capacity.accounting.room import own_room_bytes, store_room_bytes
from capacity.model import PoolState, PoolStatus, Request, Resource
from capacity.scheduler import extra_specs, filters, formulas, policy, weighers
from capacity.scheduler.base import Filter, Plugin, Weigher
from capacity.scheduler.table import Column, Table
from capacity.units import round_up


def passing(table: Table, plugin: Filter, request: Request) -> Column | None:
    """Which pools pass a filter, or None if it has nothing against any."""
    return _FILTERS.get(type(plugin), _any_filter)(table, plugin, request)


def scores(table: Table, plugin: Weigher, request: Request) -> Column | None:
    """Each pool's score, NaN where the plugin failed, or None if all are alike."""
    if built_in := _WEIGHERS.get(type(plugin)):
        return built_in(table, request)
    shown = policy.visible(plugin, request)

    def answer(pool: PoolState) -> float:
        return policy.score(plugin, pool, shown)[0] if pool.status is PoolStatus.UP else 0

    return table.column(_key(plugin, shown), answer, float, usage=True)


def room(table: Table) -> Column:
    return table.column("room", accounting.room_bytes, float, usage=True, follow_store=_follow_store_room)


def _follow_store_room(table: Table, values: Column, changed: PoolState) -> None:
    own = table.own_column("own room", own_room_bytes)
    for rows in table.groups_of(changed.store):
        shared_bytes = store_room_bytes(table.pool(rows[0]).with_budgets(changed.store_budgets))
        values[rows] = np.minimum(own[rows], float(shared_bytes))


def claimed(table: Table) -> Column:
    return table.own_column("claimed", lambda pool: pool.claimed_bytes)


def fitting(table: Table, request: Request) -> Column:
    """Which pools pass the capacity check."""
    # Room is a whole number of steps, so a size that fits will still fit once it is rounded up to a step.
    fits = room(table) >= request.size_bytes
    if not any(key.startswith("resources:") for key in request.extra_specs):
        return fits
    steps = table.rows_by("steps", lambda pool: [pool.figures.step_bytes])
    for step in steps:
        others = len(steps) > 1 and table.column("step", lambda p: p.figures.step_bytes, int, usage=False) != step
        for resource, amount in accounting.demands(request.extra_specs, round_up(request.size_bytes, step)).items():
            if amount:
                fits &= others | (table.own_column(resource, partial(_left, resource)) >= amount)
    return fits


def _left(resource: Resource, pool: PoolState) -> float:
    limit, taken = pool.budgets[resource]
    return math.inf if limit is None else limit - taken


def _key(plugin: Plugin, shown: Request) -> tuple[Any, ...]:
    return type(plugin), *(tuple(value.items()) if isinstance(value, Mapping) else value for value in shown)


def _cached(table: Table, plugin: Filter, request: Request, *key: Hashable, usage: bool = False) -> Column:
    def answer(pool: PoolState) -> bool:
        return policy.rejection(plugin, pool, request) is None

    return table.column((type(plugin), *key), answer, bool, usage=usage)


def _any_filter(table: Table, plugin: Filter, request: Request) -> Column | None:
    shown = policy.visible(plugin, request)

    def answer(pool: PoolState) -> bool:
        return pool.status is PoolStatus.UP and policy.rejection(plugin, pool, shown) is None

    return table.column(_key(plugin, shown), answer, bool, usage=True)


def _pools(table: Table, plugin: Filter, request: Request) -> Column | None:
    if request.pools is None:
        return None
    if any(sign in pattern for pattern in request.pools for sign in "*?["):
        return _cached(table, plugin, request, request.pools)
    rows = table.rows_by("labels", filters.labels)
    return table.marked([row for label in request.pools for row in rows.get(label, [])])


def _host(table: Table, plugin: Filter, request: Request) -> Column | None:
    if request.host is None:
        return None
    own = table.marked(table.rows_by("hosts", lambda pool: [pool.host]).get(request.host, []))
    own |= table.column("shared", lambda pool: pool.shared, bool, usage=False)
    return own


def _affinity(table: Table, plugin: Filter, request: Request) -> Column | None:
    if request.together_on is not None:
        return table.named(set(request.together_on) - set(request.apart_from))
    return ~table.named(request.apart_from) if request.apart_from else None


def _zone(table: Table, plugin: Filter, request: Request) -> Column | None:
    zones = request.availability_zone, request.extra_specs.get(extra_specs.ZONES)
    return None if zones == (None, None) else _cached(table, plugin, request, zones)


def _provisioning(table: Table, plugin: Filter, request: Request) -> Column | None:
    thin = extra_specs.asks_for_thin(request.extra_specs)
    return None if thin is None else _cached(table, plugin, request, thin)


def _capabilities(table: Table, plugin: Filter, request: Request) -> Column | None:
    if not (specs := request.extra_specs):
        return None
    return _cached(table, plugin, request, *specs.items(), usage=extra_specs.reads_usage(specs))


def _driver(table: Table, plugin: Filter, request: Request) -> Column | None:
    values = formulas.values(table, "filter_function", request, unset=1.0)
    return None if values is None else values > 0


def _goodness(table: Table, request: Request) -> Column | None:
    values = formulas.values(table, "goodness_function", request, unset=0.0)
    return None if values is None else np.where((values >= 0) & (values <= 100), values, 0.0)


def _chance(table: Table, request: Request) -> Column:
    hashes = table.column("hash", lambda pool: filters.stable_hash(pool.name), np.uint64, usage=False)
    drawn: Column = weighers.draw(hashes, request.seed)
    return drawn.astype(float)


_FILTERS: Mapping[type, Callable[[Table, Any, Request], Column | None]] = {
    filters.StatusFilter: _cached,
    filters.PolicyFilter: lambda table, plugin, request: _cached(table, plugin, request, plugin.patterns),
    filters.PoolsFilter: _pools,
    filters.HostFilter: _host,
    filters.RetryFilter: lambda table, _, request: ~table.named(request.excluded) if request.excluded else None,
    filters.AffinityFilter: _affinity,
    filters.AvailabilityZoneFilter: _zone,
    filters.ProvisioningFilter: _provisioning,
    filters.CapabilitiesFilter: _capabilities,
    filters.DriverFilter: _driver,
    filters.ShardFilter: lambda table, plugin, request: (
        request.shard and _cached(table, plugin, request, request.shard)
    ),
}
_WEIGHERS: Mapping[type, Callable[[Table, Request], Column | None]] = {
    weighers.CapacityWeigher: lambda table, _: room(table),
    weighers.AllocatedCapacityWeigher: lambda table, _: claimed(table),
    weighers.VolumeNumberWeigher: lambda table, _: table.own_column("volumes", lambda pool: pool.volume_count),
    weighers.GoodnessWeigher: _goodness,
    weighers.ChanceWeigher: _chance,
}
