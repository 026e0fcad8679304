"""The names by which extra specs and expressions read a pool and a request. They are Cinder's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from capacity import accounting
from capacity.accounting.room import ratio, used_bytes
from capacity.model import PoolState, Request
from capacity.units import GIB, to_gb


def _free_bytes(pool: PoolState) -> int:
    figures = accounting.reported(pool)
    return max(0, min(figures.available_bytes, accounting.total_bytes(pool) - used_bytes(figures)))


def _utilization(pool: PoolState) -> float:
    total = accounting.total_bytes(pool)
    return 100 * (total - _free_bytes(pool)) / total if total else 100


_FIXED: Mapping[str, Callable[[PoolState], Any]] = {
    "host": lambda pool: pool.name,
    "pool_name": lambda pool: pool.name.partition("#")[2] or pool.backend.rpartition("@")[2],
    "volume_backend_name": lambda pool: pool.settings.volume_backend_name,
    "availability_zone": lambda pool: pool.settings.availability_zone or "",
    "reserved_percentage": lambda pool: float(pool.settings.reserved_percentage),
    "max_over_subscription_ratio": lambda pool: float(ratio(pool.settings, pool.figures)),
    "thin_provisioning_support": lambda pool: pool.figures.thin,
    "thick_provisioning_support": lambda pool: not pool.figures.thin,
    "multiattach": lambda pool: True,
}
#: These change as volumes come and go.
USAGE: Mapping[str, Callable[[PoolState], Any]] = {
    "total_capacity_gb": lambda pool: to_gb(accounting.total_bytes(pool)),
    "free_capacity_gb": lambda pool: to_gb(_free_bytes(pool)),
    "allocated_capacity_gb": lambda pool: to_gb(pool.claimed_bytes),
    "provisioned_capacity_gb": lambda pool: to_gb(accounting.reported(pool).provisioned_bytes),
    "room_gb": lambda pool: to_gb(accounting.room_bytes(pool)),
    "total_volumes": lambda pool: pool.volume_count,
    "utilization": _utilization,
}
_OWN = {**_FIXED, **USAGE}
# In Cinder these come from the driver, so a value from the driver or the deployer replaces ours.
_OVERRIDABLE = ("multiattach", "total_volumes", "utilization")
STATS = (*_OWN, "vendor_name", "driver_version", "storage_protocol", "QoS_support")

VOLUME: Mapping[str, Callable[[Request], float | str]] = {
    "size": lambda request: request.size_bytes / GIB,
    "project_id": lambda request: request.tenant,
    "tenant": lambda request: request.tenant,
    "volume_type": lambda request: request.volume_type or "",
    "availability_zone": lambda request: request.availability_zone or "",
}


def capability(pool: PoolState, name: str) -> Any:
    """One of the pool's figures or capabilities, or None if it has none of that name."""
    value = accounting.all_capabilities(pool).get(name)
    if name in _OWN and (value is None or name not in _OVERRIDABLE):
        return _OWN[name](pool)
    # JSON has no such numbers, so a replay would see nothing there.
    return None if isinstance(value, float) and not math.isfinite(value) else value


def number(value: object) -> float | None:
    """The finite number that a value stands for: 80, "80" or, as 1 and 0, true and false."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.lower(), value)
    if not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether capabilities are equal, telling 1 from 1.0 and true, as a string operator does."""
    return one is other or repr(one) == repr(other)
