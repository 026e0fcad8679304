"""What the pools of a store would look like under other settings."""

from collections.abc import Mapping, Sequence

from capacity import accounting
from capacity.accounting import Limits, Member
from capacity.model import Budget, PoolSettings, PoolState, Resource
from capacity.model.backend import FULL_BECAUSE


def with_settings(store: Sequence[PoolState], settings: Mapping[str, PoolSettings]) -> list[PoolState]:
    """The store's pools once those named have these settings, and a report has been taken.

    A limit depends on earlier reports too, so it can't be computed anew. It is shifted by the difference between
    the limits that the old and the new settings would give.
    """
    changed = [pool._replace(settings=settings.get(pool.name, pool.settings)) for pool in store]
    if changed == list(store):
        return changed
    before, after = _limits(store), _limits(changed)
    promised = sum(map(_promised, changed)) - sum(map(_promised, store))
    result = []
    for pool in changed:
        budgets = dict(pool.budgets)
        for resource, old, new in (
            (Resource.PROMISE, before.promise, after.promise),
            (Resource.DISK, before.disk, after.disk),
            (Resource.SPACE, before.caps[pool.name], after.caps[pool.name]),
            (Resource.COUNT, None, pool.settings.max_volumes),
            (Resource.IOPS, None, pool.settings.total_iops),
            (Resource.THROUGHPUT, None, pool.settings.total_throughput_mbps),
        ):
            limit, claimed = budgets[resource]
            more = promised if resource is Resource.PROMISE else 0
            budgets[resource] = Budget(_moved(limit, old, new), claimed + more)
        total_bytes = _moved(pool.store_total_bytes, before.total, after.total) or 0
        result.append(pool._replace(budgets=budgets, store_total_bytes=total_bytes))
    return result


def _moved(actual: int | None, before: int | None, after: int | None) -> int | None:
    return after if actual is None or before is None or after is None else actual + after - before


def _promised(pool: PoolState) -> int:
    return accounting.space_amounts(pool.settings, pool.figures, pool.claimed_bytes)[Resource.PROMISE]


def _limits(store: Sequence[PoolState]) -> Limits:
    members = []
    for pool in store:
        seen_bytes = min(pool.claimed_bytes, pool.figures.provisioned_bytes)
        full = FULL_BECAUSE in pool.capabilities
        members.append(Member(pool.name, pool.settings, pool.figures, seen_bytes, seen_bytes, full=full))
    return accounting.corrected_limits(members, Limits())
