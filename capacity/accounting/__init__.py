"""The arithmetic of capacity, pure and in one place. docs/accounting.md explains it."""

from capacity.accounting.limits import Limits, Member, TotalBound, corrected_limits
from capacity.accounting.report import checked_figures
from capacity.accounting.room import (
    Leg,
    all_capabilities,
    charge,
    charged,
    demands,
    legs,
    legs_of,
    limit_bytes,
    physical_room_bytes,
    reported,
    room_bytes,
    sharing_margin,
    sharing_shortfall,
    shortfall,
    shortfall_of,
    space_amounts,
    total_bytes,
    used_bytes,
)
from capacity.accounting.usage import describe

__all__ = [
    "Leg",
    "Limits",
    "Member",
    "TotalBound",
    "all_capabilities",
    "charge",
    "charged",
    "checked_figures",
    "corrected_limits",
    "demands",
    "describe",
    "legs",
    "legs_of",
    "limit_bytes",
    "physical_room_bytes",
    "reported",
    "room_bytes",
    "sharing_margin",
    "sharing_shortfall",
    "shortfall",
    "shortfall_of",
    "space_amounts",
    "total_bytes",
    "used_bytes",
]
