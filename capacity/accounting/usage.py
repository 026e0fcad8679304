"""How full a pool is, as an operator is told. The terminal, the dashboard, `audit` and the planner all go by this."""

from collections.abc import Iterable
from datetime import datetime

from capacity.accounting import room
from capacity.model import Pool, PoolState, PoolStatus, Resource
from capacity.model.backend import FULL_BECAUSE
from capacity.model.history import Reading
from capacity.units import GIB, to_gb
from capacity.wording import amount, percent

#: From this share of its size on, a thin pool that has promised more than is left is short of physical space.
NEARLY_WRITTEN = 0.8


def available_bytes(pool: PoolState) -> int:
    figures = room.reported(pool)
    return max(0, min(figures.available_bytes, room.total_bytes(pool) - room.used_bytes(figures)))


def physical_fill(pool: PoolState) -> float:
    """On a thin pool, what its store-mates have taken can't be written either."""
    total, figures = room.total_bytes(pool), room.reported(pool)
    taken = total - available_bytes(pool) if figures.thin else figures.allocated_bytes
    return taken / total if total else 0


def fill(pool: PoolState) -> float:
    """Above 1 where more is provisioned than may be."""
    if not (limit := room.limit_bytes(pool)):
        return float(bool(room.total_bytes(pool)))
    left = max(0, min(room.growth_bounds(pool)[:3]))
    return max(room.reported(pool).provisioned_bytes / limit, 1 - left / limit, physical_fill(pool))


def unwritten_bytes(pools: Iterable[PoolState]) -> int:
    """What these pools' volumes may still write, with no claim and no warning."""
    thin = (pool for pool in pools if pool.figures.thin and pool.figures.measured)
    return sum(max(0, max(p.figures.provisioned_bytes, p.claimed_bytes) - p.figures.allocated_bytes) for p in thin)


def unbacked_bytes(pool: PoolState, store_unwritten_bytes: int) -> int:
    """By how much its volumes and its store's could write more than there is. Above 0, it can run out."""
    own = unwritten_bytes([pool]) - available_bytes(pool)
    return max(own, store_unwritten_bytes - room.reported(pool).available_bytes)


def can_run_out(pool: PoolState) -> bool:
    """Whether it may promise more than it physically has, or has done so."""
    return room.ratio(pool.settings, pool.figures) > 1 or unbacked_bytes(pool, 0) > 0


def physical_shortage(pool: PoolState, store_unwritten_bytes: int) -> str | None:
    if not pool.figures.thin or (share := physical_fill(pool)) < NEARLY_WRITTEN or not unwritten_bytes([pool]):
        return None
    if (short := unbacked_bytes(pool, store_unwritten_bytes)) <= 0:
        return None
    free = available_bytes(pool)
    return (
        f"{percent(share)} of its physical space is taken: {amount(free / GIB)} is free, and volumes may still write "
        f"{amount((free + short) / GIB)}; writes fail once it is full"
    )


def why_full(pool: PoolState) -> str | None:
    """Why it has no room, if it has none."""
    if room.room_bytes(pool):
        return None
    if reason := pool.capabilities.get(FULL_BECAUSE):
        return str(reason)
    if room.left(count := pool.budgets[Resource.COUNT]) < 1:
        return f"it holds {count.claimed}, and max_volumes is {count.limit}"
    if is_physically_bound(pool):
        return "its physical space is used up" + (", but for the reserve" if room.reserve_bytes(pool) else "")
    if room.limit_bytes(pool) - max(pool.claimed_bytes, room.held_bytes(pool.figures)) >= pool.figures.step_bytes:
        return "other users of its store hold the rest"
    return "all of its limit is provisioned"


def is_physically_bound(pool: PoolState) -> bool:
    """Whether it is physical space that sets its room."""
    by_cap, by_promise, by_disk, _ = room.growth_bounds(pool)
    return by_disk + pool.figures.step_bytes <= min(by_cap, by_promise)


def has_figures(pool: PoolState) -> bool:
    return bool(pool.store) and pool.budgets[Resource.DISK].limit is not None


def reading(pool: PoolState, time_us: int) -> Reading:
    figures = room.reported(pool)
    return Reading(
        time_us,
        room.total_bytes(pool),
        figures.provisioned_bytes,
        figures.allocated_bytes,
        available_bytes(pool),
        pool.claimed_bytes,
        room.room_bytes(pool),
        pool.store_total_bytes,
        room.left(pool.budgets[Resource.DISK]),
    )


def describe(
    pool: PoolState,
    store_unwritten_bytes: int = 0,
    shares_store_with: tuple[str, ...] = (),
    reported_at: datetime | None = None,
    down_since: datetime | None = None,
) -> Pool:
    figures, is_up = room.reported(pool), pool.status is PoolStatus.UP
    room_bytes = room.room_bytes(pool) if is_up else 0
    no_room = why_full(pool) if is_up and not room_bytes else None
    return Pool(
        name=pool.name,
        host=pool.host,
        state=pool.status,
        reason=pool.reason,
        thin=figures.thin,
        total_gb=to_gb(room.total_bytes(pool)),
        provisioned_gb=to_gb(figures.provisioned_bytes),
        allocated_gb=to_gb(figures.allocated_bytes),
        available_gb=to_gb(available_bytes(pool)),
        claimed_gb=to_gb(pool.claimed_bytes),
        room_gb=to_gb(room_bytes),
        limit_gb=to_gb(room.limit_bytes(pool)),
        reserved_percentage=float(pool.settings.reserved_percentage),
        max_over_subscription_ratio=float(room.ratio(pool.settings, figures)),
        volume_count=pool.volume_count,
        availability_zone=pool.settings.availability_zone,
        volume_backend_name=pool.settings.volume_backend_name,
        capabilities=room.all_capabilities(pool),
        resources={
            resource.value: {"limit": budget.limit, "claimed": budget.claimed}
            for resource in room.UNITS
            if (budget := pool.budgets[resource]).limit is not None
        },
        shares_store_with=shares_store_with,
        reported_at=reported_at,
        down_since=down_since,
        fill=fill(pool),
        physical_fill=physical_fill(pool),
        warnings=tuple(
            filter(None, (physical_shortage(pool, store_unwritten_bytes), no_room and f"it has no room: {no_room}"))
        ),
    )
