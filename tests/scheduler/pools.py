"""Pools and requests for tests, made by the product's own arithmetic."""

from fractions import Fraction

from capacity import accounting
from capacity.accounting import Limits, Member
from capacity.model import Budget, Figures, Policy, PoolSettings, PoolState, PoolStatus, Request, Resource
from capacity.scheduler.filters import stable_hash
from capacity.units import GIB, MIB

SPREAD = Policy("spread", ("CapabilitiesFilter",), (("CapacityWeigher", 1.0),))
PACK = Policy("pack", ("CapabilitiesFilter",), (("CapacityWeigher", -1.0),))


def pool(name, size_gb=100, *, thin=False, cap_gb=None, reserve=0, ratio=1, step_bytes=MIB, store=None, **more):
    """An empty pool. `more` has its capabilities, status and reason, and any other setting."""
    state = {key: more.pop(key) for key in ("status", "reason") if key in more}
    capabilities = more.pop("capabilities", {})
    cap_bytes = None if cap_gb is None else int(cap_gb * GIB)
    settings = PoolSettings(cap_bytes, Fraction(reserve), Fraction(ratio), **more)
    figures = Figures(0, 0, int(size_gb * GIB), thin, step_bytes)
    limits = accounting.corrected_limits([Member(name, settings, figures, 0, 0)], Limits())
    budgets = {
        Resource.PROMISE: Budget(limits.promise),
        Resource.DISK: Budget(limits.disk),
        Resource.SPACE: Budget(limits.caps[name]),
        Resource.COUNT: Budget(settings.max_volumes),
        Resource.IOPS: Budget(settings.total_iops),
        Resource.THROUGHPUT: Budget(settings.total_throughput_mbps),
    }
    host = name.partition("@")[0] if "@" in name else None
    store = stable_hash(name) if store is None else store
    backend = name.partition("#")[0]
    return PoolState(name, backend, store, settings, figures, limits.total, budgets, capabilities, host, **state)


def down(name, reason="it is unplugged"):
    return pool(name, status=PoolStatus.DOWN, reason=reason)


def ask(size_gb, **fields):
    return Request(int(size_gb * GIB), **fields)


def charged(pools, name, size_gb, extra_specs=None, sign=1):
    """The pools of the named one's store, after it has taken a volume."""
    target = pools[name]
    legs = accounting.legs(target, int(size_gb * GIB), extra_specs or {})
    store = [each for each in pools.values() if each.store == target.store]
    return accounting.charge(store, name, {resource: sign * leg.amount for resource, leg in legs.items()})


def holding(state, size_gb, extra_specs=None):
    return charged({state.name: state}, state.name, size_gb, extra_specs)[0]


def place(scheduler, request, policy=SPREAD):
    """Decide and claim."""
    name = scheduler.decide(request, policy).pool
    for each in charged(scheduler.pools, name, request.size_bytes / GIB, request.extra_specs) if name else ():
        scheduler.put(each)
    return name
