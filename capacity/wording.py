"""Sizes, shares and spans of time as people read them, in the terminal and on the dashboard alike."""

import math
from collections.abc import Mapping

from capacity.model import Forecast, Pool, Quota
from capacity.model.decision import Choice
from capacity.units import GIB, MIB, show_gb

_YEAR_DAYS = 365.25
_HORIZON_YEARS = 10
# Up to here, a figure on a page has the very digits that the terminal's columns of GB have.
_MOST_GB = 10 * 1024
_RULED_OUT = {
    "CapacityFilter": "without room",
    "StatusFilter": "down or disabled",
    "PoolsFilter": "not asked for",
    "PolicyFilter": "outside the policy",
    "HostFilter": "on another host",
    "RetryFilter": "tried or left",
    "AffinityFilter": "by affinity",
    "AvailabilityZoneFilter": "in another zone",
    "ProvisioningFilter": "thin or thick unlike its type",
    "CapabilitiesFilter": "not matching its type",
    "DriverFilter": "by a filter_function",
    "ShardFilter": "in another shard",
}


def gb(size_gb: float) -> str:
    return show_gb(round(size_gb * GIB))


def size(size_gb: float) -> str:
    """Of a volume, with its unit: one that was asked for as 100M reads better as that than as 0.0977 GB."""
    return f"{size_gb * GIB / MIB:g} MB" if 0 < size_gb < 1 else f"{gb(size_gb)} GB"


def about_gb(size_gb: float) -> str:
    """Rounded down, so that a room that is shown fits when it is typed back."""
    steps = 100 if size_gb >= 1 else 10_000
    return gb(math.floor(size_gb * steps) / steps)


def amount(size_gb: float) -> str:
    """A measured figure, in the unit that suits it, and rounded down likewise."""
    if size_gb >= _MOST_GB:
        return f"{about_gb(size_gb / 2**20)} PB" if size_gb >= 2**20 else f"{about_gb(size_gb / 1024)} TB"
    if size_gb >= 1 or size_gb <= 0:
        return f"{about_gb(size_gb)} GB"
    size_bytes = round(size_gb * GIB)
    steps = ((MIB, "MB"), (1024, "KB"))
    return next((f"{about_gb(size_bytes / n)} {unit}" for n, unit in steps if size_bytes >= n), f"{size_bytes} B")


def percent(share: float) -> str:
    """Only what is full is at 100%."""
    return f"{round(100 * share) if share >= 1 else min(round(100 * share), 99)}%"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def days(number: float) -> str:
    if number > _HORIZON_YEARS * _YEAR_DAYS:
        return f"over {_HORIZON_YEARS} years"
    if number > 2 * _YEAR_DAYS:
        return f"{number / _YEAR_DAYS:.1f} years"
    return count(round(number), "day") if number >= 1 else "under a day"


def full_in(forecast: Forecast) -> str | None:
    if forecast.days_until_full is None:
        return None
    return days(forecast.days_until_full) if forecast.days_until_full else "now"


def full_between(forecast: Forecast) -> str | None:
    if not forecast.days_until_full or forecast.earliest_days is None:
        return None
    first, last = days(forecast.earliest_days), "never" if forecast.latest_days is None else days(forecast.latest_days)
    if first == last:
        return first
    number, _, unit = first.partition(" ")
    return f"{number if number[0].isdigit() and last.endswith(unit) and last[0].isdigit() else first} to {last}"


def growth(forecast: Forecast) -> str | None:
    if (rate := forecast.gb_per_day) is None:
        return None
    return f"{'-' if rate < 0 else ''}{amount(abs(rate))} a day"


def why_chosen(choice: Choice) -> str:
    others = " and ".join(choice.leaders[1:])
    if not others and choice.filtered.keys() == {"PoolsFilter"}:
        return "the pool that was asked for"
    text = f"best by the policy {choice.policy}, ahead of {others}" if others else "the only pool that could take it"
    return "; ".join(filter(None, (text, ruled_out(choice.filtered))))


def ruled_out(filtered: Mapping[str, int]) -> str:
    causes = (f"{number} {_RULED_OUT.get(name, f'by {name}')}" for name, number in filtered.items())
    return f"ruled out: {', '.join(causes)}" if filtered else ""


def quota_figures(quota: Quota) -> dict[str, tuple[str, str]]:
    """The use and the limit of each of gb, volumes and snapshots."""
    figures: dict[str, tuple[float, float | None]] = {
        "gb": (quota.claimed_gb, quota.limit_gb),
        "volumes": (quota.claimed_volumes, quota.limit_volumes),
        "snapshots": (quota.claimed_snapshots, quota.limit_snapshots),
    }
    return {
        name: (gb(used), "none" if limit is None else gb(limit) + " (default)" * (name in quota.defaults))
        for name, (used, limit) in figures.items()
    }


def pool_figures(pool: Pool) -> list[tuple[str, float, str]]:
    """Each one's name, GB and meaning."""
    return [
        ("total", pool.total_gb, "its size, or its cap"),
        ("limit", pool.limit_gb, "the most that may be provisioned"),
        ("provisioned", pool.provisioned_gb, "the sizes of all in it, ours or not"),
        ("allocated", pool.allocated_gb, "the physical space that those take"),
        ("available", pool.available_gb, "what the backend can still guarantee"),
        ("claimed", pool.claimed_gb, f"ours, for {count(pool.volume_count, 'volume')}"),
        ("room", pool.room_gb, "the largest volume that fits now"),
    ]
