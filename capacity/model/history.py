"""What was, and what is to come: samples of a pool's use, its forecast, and the events of a volume."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

LimitedBy = Literal["provisioned", "allocated"]


class Reading(NamedTuple):
    """A pool's figures at one report, as the ledger keeps them."""

    time_us: int
    total_bytes: int
    provisioned_bytes: int
    allocated_bytes: int
    available_bytes: int
    claimed_bytes: int
    room_bytes: int
    #: Its store's size, and that store's physical space that was left.
    store_total_bytes: int
    disk_left_bytes: int


@dataclass(frozen=True, slots=True)
class Sample:
    """The figures mean what a `Pool`'s do, but that a disabled pool keeps its room."""

    time: datetime
    total_gb: float
    provisioned_gb: float
    allocated_gb: float
    available_gb: float
    claimed_gb: float
    room_gb: float


@dataclass(frozen=True, slots=True)
class Forecast:
    pool: str
    #: None where there is too little history, or no growth. `note` says which.
    days_until_full: float | None = None
    earliest_days: float | None = None
    #: None where the growth is so unsure that it may never fill.
    latest_days: float | None = None
    #: What runs out first: the room for new volumes, or the physical space.
    limited_by: LimitedBy | None = None
    #: How fast that is used up, by anyone on its store.
    gb_per_day: float | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that was done to a volume. Its name, pool and size are as they were just after."""

    time: datetime
    action: str
    #: Who asked for it, even if `reconcile` had to finish it.
    actor: str
    name: str | None
    volume_id: str
    tenant: str
    pool: str | None
    size_gb: float | None
    detail: str | None
