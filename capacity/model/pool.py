"""Pools and their budgets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from fractions import Fraction
from typing import Any, NamedTuple

from capacity.units import MIB


def pool_name(backend: str, key: str) -> str:
    return f"{backend}#{key}" if key else backend


def backend_of(pool: str) -> str:
    return pool.partition("#")[0]


class Resource(StrEnum):
    """The kinds of budget that a claim can draw on."""

    PROMISE = "promise"  # the store's: bytes, each divided by its pool's ratio
    DISK = "disk"  # the store's: bytes of thick volumes
    SPACE = "space"  # the pool's: bytes, limited by its cap
    COUNT = "count"
    IOPS = "iops"
    THROUGHPUT = "throughput"
    TENANT_SPACE = "tenant_space"
    TENANT_COUNT = "tenant_count"
    TENANT_SNAPSHOTS = "tenant_snapshots"


STORE_RESOURCES = (Resource.PROMISE, Resource.DISK)
POOL_RESOURCES = (Resource.SPACE, Resource.COUNT, Resource.IOPS, Resource.THROUGHPUT)
TENANT_COUNTS = (Resource.TENANT_COUNT, Resource.TENANT_SNAPSHOTS)
TENANT_RESOURCES = (Resource.TENANT_SPACE, *TENANT_COUNTS)


def count_of(snapshots: bool) -> Resource:
    return Resource.TENANT_SNAPSHOTS if snapshots else Resource.TENANT_COUNT


class Budget(NamedTuple):
    limit: int | None = None
    claimed: int = 0


class PoolStatus(StrEnum):
    UP = "up"
    DOWN = "down"
    DISABLED = "disabled"


@dataclass(frozen=True, slots=True)
class PoolSettings:
    """What a deployer sets on a backend. Each of its pools gets all of it."""

    cap_bytes: int | None = None
    reserved_percentage: Fraction = Fraction(0)
    ratio: Fraction = Fraction(1)
    availability_zone: str | None = None
    volume_backend_name: str = ""
    extra_capabilities: Mapping[str, Any] = field(default_factory=dict)
    filter_function: str | None = None
    goodness_function: str | None = None
    total_iops: int | None = None
    total_throughput_mbps: int | None = None
    max_volumes: int | None = None

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return values | {"reserved_percentage": str(self.reserved_percentage), "ratio": str(self.ratio)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "PoolSettings":
        fractions: dict[str, Any] = {name: Fraction(values[name]) for name in ("reserved_percentage", "ratio")}
        return cls(**{**values, **fractions})


class Figures(NamedTuple):
    """A pool's last report, checked and in bytes."""

    provisioned_bytes: int = 0
    allocated_bytes: int = 0
    available_bytes: int = 0
    thin: bool = False
    step_bytes: int = MIB
    quota_bytes: int | None = None
    unbacked_bytes: int = 0
    #: False where the driver reports nothing, and the ledger's count stands in.
    measured: bool = True


class PoolState(NamedTuple):
    """All that a decision may know of a pool. Filters and weighers get this."""

    name: str
    backend: str
    #: Equal for pools that share one free space.
    store: int
    settings: PoolSettings
    figures: Figures
    store_total_bytes: int
    #: Every store and pool resource.
    budgets: Mapping[Resource, Budget]
    #: What the driver reported; the deployer's own are in `settings`.
    capabilities: Mapping[str, Any]
    host: str | None = None
    status: PoolStatus = PoolStatus.UP
    reason: str | None = None

    @property
    def claimed_bytes(self) -> int:
        return self.budgets[Resource.SPACE].claimed

    @property
    def volume_count(self) -> int:
        return self.budgets[Resource.COUNT].claimed

    @property
    def shared(self) -> bool:
        return self.host is None or self.capabilities.get("shared") is True

    @property
    def store_budgets(self) -> dict[Resource, Budget]:
        return {resource: self.budgets[resource] for resource in STORE_RESOURCES}

    def with_budgets(self, budgets: Mapping[Resource, Budget]) -> "PoolState":
        """With these in place of its own of the same resources."""
        return self._replace(budgets={**self.budgets, **budgets})

    def bound_host(self, asked_for: str | None) -> str | None:
        """The host to which a volume here is bound. One that was moved off the host that it asked for stays off."""
        return asked_for if asked_for is None or self.shared else self.host


@dataclass(frozen=True, slots=True)
class Pool:
    """A pool as an operator sees it."""

    name: str
    host: str | None
    state: PoolStatus
    reason: str | None
    thin: bool
    total_gb: float
    provisioned_gb: float
    allocated_gb: float
    available_gb: float
    claimed_gb: float
    room_gb: float
    #: The most that may be provisioned: the total less the reserve, times the ratio.
    limit_gb: float
    reserved_percentage: float
    max_over_subscription_ratio: float
    volume_count: int
    availability_zone: str | None
    volume_backend_name: str
    capabilities: Mapping[str, Any]
    #: {"limit", "claimed"} for each of count, iops and throughput that the pool declares.
    resources: Mapping[str, Mapping[str, int]]
    shares_store_with: tuple[str, ...] = ()
    #: When it last gave figures.
    reported_at: datetime | None = None
    down_since: datetime | None = None
    #: How near it is to having no room, where 1 is full: by promises or by physical space, whichever is nearer.
    fill: float = 0
    #: The share of its size that is physically taken, by anyone on its store.
    physical_fill: float = 0
    #: Why it has no room, and whether its volumes can run out of physical space soon.
    warnings: tuple[str, ...] = ()
