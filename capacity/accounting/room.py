"""What a claim takes from a pool's budgets, and whether it fits."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from capacity.errors import InvalidRequest
from capacity.model import Budget, Figures, PoolSettings, PoolState, Request, Resource
from capacity.model.backend import FULL_BECAUSE, GROWTH_NEEDS_TWICE, SHARING_MARGIN
from capacity.model.pool import STORE_RESOURCES
from capacity.units import GIB, MAX_VOLUME_BYTES, exact, round_up, show_gb

_ONE = Fraction(1)
_AMOUNT = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})?")
_DEMAND_SPECS = {
    "resources:iops": (Resource.IOPS, False),
    "resources:iops_per_gb": (Resource.IOPS, True),
    "resources:throughput_mbps": (Resource.THROUGHPUT, False),
    "resources:throughput_mbps_per_gb": (Resource.THROUGHPUT, True),
}
UNITS = {Resource.COUNT: "volumes", Resource.IOPS: "IOPS", Resource.THROUGHPUT: "MB/s"}


class Leg(NamedTuple):
    """A claim adds `amount` to a budget, provided that `claimed + need <= limit`."""

    amount: int
    need: int


def ratio(settings: PoolSettings, figures: Figures) -> Fraction:
    return settings.ratio if figures.thin else _ONE


def cap_bytes(settings: PoolSettings, figures: Figures) -> int | None:
    """The tighter of the deployer's cap and the backend's own quota."""
    if settings.cap_bytes is None or figures.quota_bytes is None:
        return figures.quota_bytes if settings.cap_bytes is None else settings.cap_bytes
    return min(settings.cap_bytes, figures.quota_bytes)


def used_bytes(figures: Figures) -> int:
    return figures.allocated_bytes if figures.thin else held_bytes(figures)


def held_bytes(figures: Figures) -> int:
    return figures.provisioned_bytes if figures.thin else max(figures.provisioned_bytes, figures.allocated_bytes)


def reported(pool: PoolState) -> Figures:
    """The pool's figures, with the ledger's count standing in where the driver gives none."""
    if pool.figures.measured:
        return pool.figures
    claimed = pool.claimed_bytes
    return pool.figures._replace(
        provisioned_bytes=claimed, allocated_bytes=claimed, available_bytes=max(0, total_bytes(pool) - claimed)
    )


def total_bytes(pool: PoolState) -> int:
    cap = cap_bytes(pool.settings, pool.figures)
    return pool.store_total_bytes if cap is None else min(cap, pool.store_total_bytes)


def reserve_bytes(pool: PoolState) -> int:
    above, below = pool.settings.reserved_percentage.as_integer_ratio()
    return above and total_bytes(pool) * above // (100 * below)


def limit_bytes(pool: PoolState) -> int:
    """The most that may be provisioned on the pool, were it alone on its store."""
    r = ratio(pool.settings, pool.figures)
    return (total_bytes(pool) - reserve_bytes(pool)) * r.numerator // r.denominator


def space_amounts(settings: PoolSettings, figures: Figures, size_bytes: int) -> dict[Resource, int]:
    """What so many bytes on a pool take from each budget that reports correct."""
    r = ratio(settings, figures)
    return {
        Resource.PROMISE: size_bytes * r.denominator // r.numerator,
        Resource.DISK: 0 if figures.thin else size_bytes,
        Resource.SPACE: size_bytes,
    }


def demands(extra_specs: Mapping[str, str], size_bytes: int) -> dict[Resource, int]:
    """The IOPS and throughput that a type asks for at this size. Fixed and per-GB amounts add up."""
    wanted: dict[Resource, int] = {}
    for key, text in extra_specs.items():
        if not key.startswith("resources:"):
            continue
        if key not in _DEMAND_SPECS:
            raise InvalidRequest(f"unknown extra spec {key!r}; there are {', '.join(_DEMAND_SPECS)}")
        if not _AMOUNT.fullmatch(text.strip()):
            raise InvalidRequest(f"extra spec {key} must be a number from 0 to 999999999, not {text!r}")
        resource, per_gb = _DEMAND_SPECS[key]
        amount = Fraction(text) * (Fraction(size_bytes, GIB) if per_gb else 1)
        wanted[resource] = wanted.get(resource, 0) + math.ceil(amount)
    return wanted


def legs(pool: PoolState, size_bytes: int, extra_specs: Mapping[str, str], from_bytes: int = 0) -> dict[Resource, Leg]:
    """The legs of a new volume of this size, or of the growth of one that has `from_bytes`."""
    size_bytes = round_up(size_bytes, pool.figures.step_bytes)
    growth = size_bytes - from_bytes
    result = _space_legs(pool, growth, growth if from_bytes and pool.capabilities.get(GROWTH_NEEDS_TWICE) else 0)
    if not from_bytes:
        result[Resource.COUNT] = Leg(1, 1)
    had = demands(extra_specs, from_bytes) if from_bytes else {}
    for resource, amount in demands(extra_specs, size_bytes).items():
        if (more := amount - had.get(resource, 0)) > 0:
            result[resource] = Leg(more, more)
    return result


def legs_of(pool: PoolState, request: Request) -> dict[Resource, Leg]:
    if request.space_only:
        return _space_legs(pool, request.size_bytes, sharing_margin(pool, request.size_bytes))
    return legs(pool, request.size_bytes, request.extra_specs)


def _space_legs(pool: PoolState, size_bytes: int, margin_bytes: int) -> dict[Resource, Leg]:
    """The margin is what the driver will keep back besides. It must be free, and comes off the limits."""
    amounts, r = space_amounts(pool.settings, pool.figures, size_bytes), ratio(pool.settings, pool.figures)
    reserve = reserve_bytes(pool) + margin_bytes
    # A thin claim takes nothing from the disk budget, but needs its share to be physically free.
    backing = -(-size_bytes * r.denominator // r.numerator)
    return {
        Resource.PROMISE: Leg(amounts[Resource.PROMISE], amounts[Resource.PROMISE] + reserve),
        Resource.DISK: Leg(amounts[Resource.DISK], backing + reserve),
        Resource.SPACE: Leg(size_bytes, size_bytes),
    }


def sharing_margin(pool: PoolState, size_bytes: int) -> int:
    percent = exact(pool.capabilities.get(SHARING_MARGIN, 0)) or 0
    return max(0, min(size_bytes, size_bytes * percent // 100))


def room_bytes(pool: PoolState) -> int:
    """The largest volume that the pool's budgets would take now, whatever the pool's status."""
    return room_within(pool, growth_bounds(pool)) if left(pool.budgets[Resource.COUNT]) > 0 else 0


def room_within(pool: PoolState, bounds: Iterable[int]) -> int:
    step = pool.figures.step_bytes
    return max(0, min(bounds)) // step * step


def own_room_bytes(pool: PoolState) -> int:
    """Its room if its store had no limit. Its real room is the less of this and `store_room_bytes`."""
    return room_bytes(pool.with_budgets(dict.fromkeys(STORE_RESOURCES, Budget())))


def store_room_bytes(pool: PoolState) -> int:
    """Its room by its store's budgets alone. That is the same for all of a store's pools with equal `store_terms`."""
    return room_within(pool, _store_bounds(pool, left(pool.budgets[Resource.DISK])))


def store_terms(pool: PoolState) -> tuple[Fraction, int, int]:
    return ratio(pool.settings, pool.figures), reserve_bytes(pool), pool.figures.step_bytes


def physical_room_bytes(pool: PoolState, unreported_bytes: int = 0) -> int:
    """How much may still be written to a thin pool. Its cap must also leave room for data that its figures lack."""
    return _physically_free(pool, unreported_bytes) - reserve_bytes(pool)


def shortfall(pool: PoolState, size_bytes: int, extra_specs: Mapping[str, str], from_bytes: int = 0) -> str | None:
    """Both sides of the inequality that fails, or None if the claim fits."""
    wanted = legs(pool, size_bytes, extra_specs, from_bytes)
    growth = wanted[Resource.SPACE].amount
    # First, since its room is then 0 whatever space it has.
    if Resource.COUNT in wanted and left(count := pool.budgets[Resource.COUNT]) < 1:
        return f"holds {count.claimed} volumes, and may hold {count.limit}"
    if growth > min(growth_bounds(pool)):
        return _too_little_space(pool, growth)
    if from_bytes and any(wanted[resource].need > left(pool.budgets[resource]) for resource in STORE_RESOURCES):
        return f"copies volumes on write, so growth counts twice: {_too_little_space(pool, 2 * growth)}"
    for resource, unit in UNITS.items():
        budget = pool.budgets[resource]
        if resource in wanted and wanted[resource].need > left(budget):
            return (
                f"needs {wanted[resource].need} {unit}, has {max(0, left(budget))} left "
                f"({budget.limit} total, {budget.claimed} claimed)"
            )
    return None


def sharing_shortfall(pool: PoolState, size_bytes: int) -> str | None:
    """As `shortfall`, for what takes nothing but space, and may share its source's blocks."""
    if size_bytes > min(growth_bounds(pool)):
        return _too_little_space(pool, size_bytes)
    wanted = _space_legs(pool, size_bytes, margin := sharing_margin(pool, size_bytes))
    if any(wanted[resource].need > left(pool.budgets[resource]) for resource in STORE_RESOURCES):
        return f"keeps space for the records of shared blocks, so it {_too_little_space(pool, size_bytes + margin)}"
    return None


def shortfall_of(pool: PoolState, request: Request) -> str | None:
    if request.space_only and not request.from_bytes:
        return sharing_shortfall(pool, request.size_bytes)
    return shortfall(pool, request.size_bytes, request.extra_specs, request.from_bytes)


def charge(store: Iterable[PoolState], name: str, amounts: Mapping[Resource, int]) -> list[PoolState]:
    """The pools of one store after the named one has claimed these amounts."""
    shared = {resource: amount for resource, amount in amounts.items() if resource in STORE_RESOURCES}
    return [charged(pool, amounts if pool.name == name else shared) for pool in store]


def charged(pool: PoolState, amounts: Mapping[Resource, int]) -> PoolState:
    """The pool after it has claimed these amounts. Negative amounts release."""
    had = pool.budgets
    return pool.with_budgets({key: Budget(had[key].limit, had[key].claimed + more) for key, more in amounts.items()})


def all_capabilities(pool: PoolState) -> dict[str, Any]:
    """What the driver reported, under what the deployer added."""
    return {**pool.capabilities, **pool.settings.extra_capabilities}


def left(budget: Budget) -> int:
    return 1 << 63 if budget.limit is None else budget.limit - budget.claimed


def _physically_free(pool: PoolState, unreported_bytes: int = 0) -> int:
    free = left(pool.budgets[Resource.DISK])
    if pool.figures.thin and (cap := cap_bytes(pool.settings, pool.figures)) is not None:
        return min(free, cap - reported(pool).allocated_bytes - unreported_bytes)
    return free


def growth_bounds(pool: PoolState) -> tuple[int, int, int, int]:
    """The most growth that each rule allows: the cap, the store's promises, the physical space, any volume."""
    return left(pool.budgets[Resource.SPACE]), *_store_bounds(pool, _physically_free(pool)), MAX_VOLUME_BYTES


def _store_bounds(pool: PoolState, free_bytes: int) -> tuple[int, int]:
    (above, below), reserve = ratio(pool.settings, pool.figures).as_integer_ratio(), reserve_bytes(pool)
    promisable = left(pool.budgets[Resource.PROMISE]) - reserve
    # The first is the largest size whose floor(size / ratio) is still promisable.
    return ((promisable + 1) * above - 1) // below, (free_bytes - reserve) * above // below


def _too_little_space(pool: PoolState, growth: int) -> str:
    if reason := pool.capabilities.get(FULL_BECAUSE):
        return f"is full: {reason}"
    by_cap, by_promise, by_disk, _ = bounds = growth_bounds(pool)
    figures, step, room = reported(pool), pool.figures.step_bytes, room_within(pool, bounds)
    facts = [f"{show_gb(total_bytes(pool))} total", f"{show_gb(pool.claimed_bytes)} claimed"]
    if figures.provisioned_bytes > pool.claimed_bytes:
        facts.append(f"{show_gb(figures.provisioned_bytes)} provisioned")
    if reserve := reserve_bytes(pool):
        facts.append(f"{show_gb(reserve)} reserved")
    if (r := ratio(pool.settings, figures)) != 1:
        facts.append(f"ratio {float(r):g}")
    if by_disk + step <= min(by_cap, by_promise):
        facts.append(f"{show_gb(figures.allocated_bytes)} written, too little is physically free")
    elif room + step <= limit_bytes(pool) - max(pool.claimed_bytes, held_bytes(figures)):
        facts.append("other users of its store hold the rest")
    return f"needs {show_gb(growth)} GB, has room for {show_gb(room)} ({', '.join(facts)})"
