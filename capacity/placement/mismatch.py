"""Tells a volume type that no pool matches from one whose pools are full."""

from collections.abc import Collection, Mapping

from capacity.accounting import room, usage
from capacity.model import Policy, PoolState, Request
from capacity.scheduler import facts, filters
from capacity.scheduler.base import Filter
from capacity.units import MIB

_NAMED_POOLS = 3


def why_none_match(pools: Collection[PoolState], specs: Mapping[str, str], policy: Policy) -> str | None:
    """Why no pool matches the specs, whatever its state and room. None if one does, or may once it has reported."""
    lasting = {key: text for key, text in specs.items() if key.removeprefix("capabilities:") not in facts.USAGE}
    request, reasons = Request(MIB, extra_specs=lasting), []
    checks: list[Filter] = [filters.AvailabilityZoneFilter(), filters.ProvisioningFilter()]
    checks += [filters.CapabilitiesFilter()] * any(name.endswith("CapabilitiesFilter") for name in policy.filters)
    for pool in pools:
        reason = next(filter(None, (each.reject(pool, request) for each in checks)), None) or _too_slow(pool, lasting)
        if reason is None or not usage.has_figures(pool):
            return None
        reasons.append(f"{pool.name} {reason}")
    more = [f"and {len(reasons) - _NAMED_POOLS} more"] if len(reasons) > _NAMED_POOLS else []
    return "; ".join(sorted(reasons)[:_NAMED_POOLS] + more) or None


def _too_slow(pool: PoolState, specs: Mapping[str, str]) -> str | None:
    for resource, amount in room.demands(specs, MIB).items():
        if (limit := pool.budgets[resource].limit) is not None and amount > limit:
            return f"has {limit} {room.UNITS[resource]} in all, and the type asks for {amount}"
    return None
