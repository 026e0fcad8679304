"""How a round of reports corrects a store's limits.

While a driver measures, our own volumes come and go, so its report holds an unknown share of them, between
`lo` and `hi`. A limit moves only as far as that share can't explain.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from capacity.accounting.room import cap_bytes, held_bytes, ratio, used_bytes
from capacity.model import Figures, PoolSettings
from capacity.units import MAX_POOL_BYTES

_LARGEST = 2 * MAX_POOL_BYTES


class Member(NamedTuple):
    """One pool of a store, in one round."""

    name: str
    settings: PoolSettings
    figures: Figures
    #: Of our claims, the bytes that the report surely holds and that it may hold.
    lo: int
    hi: int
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

    def doubt(member: Member) -> int:
        return member.hi - (0 if member.name in silent else member.lo)

    seen = min(_LARGEST, max(0, free + sum(used_bytes(m.figures) for m in members)))
    in_doubt = sum(map(doubt, members))
    total = seen if previous.total is None else _fit(previous.total, seen - in_doubt, seen + in_doubt)

    # h + lo - Fthin and h + hi + Fthin, a pool at a time, so that each is divided by its ratio only once.
    low = high = free
    for m in members:
        r = ratio(m.settings, m.figures)
        slack = doubt(m) if m.figures.thin or m.name in silent else 0
        provisioned, written = (m.figures.provisioned_bytes, m.figures.allocated_bytes) if m.figures.thin else (0, 0)
        low += written + (m.lo - slack - provisioned) * r.denominator // r.numerator
        high += written + (m.hi + slack - provisioned) * r.denominator // r.numerator
    promise = max(-_LARGEST, min(_fit(previous.promise, low, high), total))
    if silent and previous.promise is not None:
        promise = min(promise, previous.promise)

    thick = [m for m in members if not m.figures.thin]
    disk = min(_fit(previous.disk, free + sum(m.lo for m in thick), free + sum(m.hi for m in thick)), total)
    caps = {m.name: _cap_limit(m, previous.caps.get(m.name)) for m in members if m.answered}
    return Limits(total, promise, disk, {**previous.caps, **caps})


def _holds_anything(member: Member) -> bool:
    return bool(member.hi or held_bytes(member.figures))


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
    return min(_fit(previous, headroom + member.lo, headroom + member.hi), top)
