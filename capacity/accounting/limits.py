"""How a round of reports corrects a store's limits.

While a driver measures, our own volumes come and go, so its report holds an unknown share of them, between
`lo` and `hi`. A limit moves only as far as that share can't explain.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from capacity.accounting.room import cap_bytes, held_bytes, ratio, used_bytes
from capacity.model import Figures, PoolSettings, Resource
from capacity.units import MAX_POOL_BYTES

_LARGEST = 2 * MAX_POOL_BYTES


class Member(NamedTuple):
    """One pool of a store, in one round."""

    name: str
    settings: PoolSettings
    figures: Figures
    #: Of our claims, what the report surely holds and what it may hold, by promise, disk and space.
    lo: Mapping[Resource, int]
    hi: Mapping[Resource, int]
    #: It gave these figures in this round.
    answered: bool = True
    #: It was not asked, but its stored figures are fresh and no work has touched it since.
    vouched: bool = False


class Limits(NamedTuple):
    """A store's total and limits, and its members' cap limits. None is unknown, or no cap."""

    total: int | None = None
    promise: int | None = None
    disk: int | None = None
    caps: Mapping[str, int | None] = {}


def settle(members: Sequence[Member], previous: Limits) -> Limits:
    """The limits after a round in which at least one member answered."""
    if not members[0].figures.measured:
        # Without a report the pool is its own store, and the cap is all that is known of it.
        (only,) = members
        cap = only.settings.cap_bytes
        return Limits(cap, cap, cap, {only.name: _top(only)})

    free = min(m.figures.available_bytes + m.figures.unbacked_bytes for m in members if m.answered)
    free -= sum(m.figures.unbacked_bytes for m in members)
    # One that held nothing has no figures that could have gone stale.
    silent = {m.name for m in members if not (m.answered or m.vouched) and _holds_anything(m)}

    def doubt(member: Member, resource: Resource) -> int:
        return member.hi[resource] - (0 if member.name in silent else member.lo[resource])

    def fit(before: int | None, headroom: int, resource: Resource, slack: int = 0) -> int:
        lo, hi = sum(m.lo[resource] for m in members), sum(m.hi[resource] for m in members)
        return max(-_LARGEST, min(_fit(before, headroom + lo - slack, headroom + hi + slack), total))

    seen = min(_LARGEST, max(0, free + sum(used_bytes(m.figures) for m in members)))
    in_doubt = sum(doubt(m, Resource.SPACE) for m in members)
    total = seen if previous.total is None else _fit(previous.total, seen - in_doubt, seen + in_doubt)

    unwritten = sum(
        m.figures.provisioned_bytes / m.settings.ratio - m.figures.allocated_bytes for m in members if m.figures.thin
    )
    thin_doubt = sum(doubt(m, Resource.PROMISE) for m in members if m.figures.thin or m.name in silent)
    promise = fit(previous.promise, math.floor(free - unwritten), Resource.PROMISE, thin_doubt)
    if silent and previous.promise is not None:
        promise = min(promise, previous.promise)

    caps = {m.name: _cap_limit(m, previous.caps.get(m.name)) for m in members if m.answered}
    return Limits(total, promise, fit(previous.disk, free, Resource.DISK), {**previous.caps, **caps})


def _holds_anything(member: Member) -> bool:
    return bool(member.hi[Resource.SPACE] or held_bytes(member.figures))


def _fit(previous: int | None, low: int, high: int) -> int:
    return low if previous is None else max(low, min(previous, high))


def _top(member: Member) -> int | None:
    cap = cap_bytes(member.settings, member.figures)
    if cap is None:
        return None
    usable = 1 - Fraction(member.settings.reserved_percentage, 100)
    return min(_LARGEST, math.floor(cap * usable * ratio(member.settings, member.figures)))


def _cap_limit(member: Member, previous: int | None) -> int | None:
    top = _top(member)
    if top is None:
        return None
    headroom = top - held_bytes(member.figures)
    return min(_fit(previous, headroom + member.lo[Resource.SPACE], headroom + member.hi[Resource.SPACE]), top)
