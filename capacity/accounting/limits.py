"""How a round of reports corrects a store's limits.

While a driver measures, our own volumes come and go, so its report holds an unknown share of them, between
`lo` and `hi`. A limit moves only as far as that share can't explain. docs/architecture.md has the formulas.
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
    #: Thin pools only: the range of the correction for moves. It is positive for data that both the report and a
    #: move's claim may count, and negative for data that neither may: the claim has ended, and the report is older.
    copies_lo: int = 0
    copies_hi: int = 0
    #: The physical space that it has given back to the store since its report before.
    trimmed: int = 0
    #: Its driver says that it can take nothing new.
    full: bool = False


class TotalBound(NamedTuple):
    """The most that a store's total can be believed to be while some of its pools aren't measured.

    A guest's trim on such a pool looks to the others like more free space, though that space is still promised.
    """

    total: int
    #: The total that each pool's own rounds have shown since then. A change counts once all of them have shown it.
    shown: Mapping[str, int] = {}


class Limits(NamedTuple):
    """A store's total and limits, and its members' cap limits. None is unknown, or no cap."""

    total: int | None = None
    promise: int | None = None
    disk: int | None = None
    caps: Mapping[str, int | None] = {}
    #: None after a round that measured every member.
    ceiling: TotalBound | None = None


def corrected_limits(members: Sequence[Member], previous: Limits) -> Limits:
    """The limits after a round in which at least one member answered."""
    if not members[0].figures.measured:
        # Without a report the pool is its own store, and the cap is all that is known of it.
        (only,) = members
        cap = only.settings.cap_bytes
        return Limits(cap, cap, cap, {only.name: _top(only)})

    free = min(m.figures.available_bytes + m.figures.unbacked_bytes for m in members if m.answered)
    free -= sum(m.figures.unbacked_bytes for m in members)
    used = sum(used_bytes(m.figures) for m in members)
    ceiling = _ceiling(members, free + used, previous.ceiling)
    if ceiling:
        may_have_freed = sum(m.figures.allocated_bytes + _uncertain_bytes(m) for m in members if not m.answered)
        free -= _fit(free + used - ceiling.total, 0, may_have_freed)

    seen = _fit(free + used, 0, _LARGEST)
    uncertain = sum(map(_uncertain_bytes, members))
    total = seen if previous.total is None else _fit(previous.total, seen - uncertain, seen + uncertain)

    # A thin pool's allocated and the store's free space are read at different moments, so data that we deleted or
    # copied in between is in both or in neither. The total has been corrected for that, and shows by how much.
    thin_uncertain = sum(_uncertain_bytes(m) for m in members if m.figures.thin)
    low = high = free + _fit(total - seen, -thin_uncertain, thin_uncertain)
    for m in members:
        r = ratio(m.settings, m.figures)
        provisioned, written = (m.figures.provisioned_bytes, m.figures.allocated_bytes) if m.figures.thin else (0, 0)
        low += written + (m.lo - provisioned) * r.denominator // r.numerator
        high += written + (m.hi - provisioned) * r.denominator // r.numerator
    promise = max(-_LARGEST, min(_fit(previous.promise, low, high), total))

    least = free + sum(m.copies_lo if m.figures.thin else m.lo for m in members)
    most = free + sum(m.copies_hi if m.figures.thin else m.hi for m in members)
    disk = min(_fit(previous.disk, least, most), total)
    caps = {m.name: _cap_limit(m, previous.caps.get(m.name)) for m in members if m.answered}
    return Limits(total, promise, disk, {**previous.caps, **caps}, ceiling)


def _uncertain_bytes(member: Member) -> int:
    return member.hi - member.lo


def _ceiling(members: Sequence[Member], seen: int, previous: TotalBound | None) -> TotalBound | None:
    # An empty pool has no figures that could have gone stale, so its silence doesn't matter.
    silent = {m.name for m in members if not m.answered and (m.hi or held_bytes(m.figures))}
    if not silent:
        return None
    if previous is None:
        return TotalBound(seen)
    # Take off the trims that this round reports: to the other pools, they may have looked like new space.
    trimmed = sum(m.trimmed for m in members if m.answered)
    shown = {
        name: _fit(total - trimmed, min(total, previous.total), total)
        for name, total in previous.shown.items()
        if name in silent
    }
    if shown.keys() < silent:
        return TotalBound(previous.total, shown | {m.name: seen for m in members if m.answered})
    totals = [seen, *shown.values()]
    return TotalBound(_fit(previous.total, min(totals), max(totals)), {m.name: seen for m in members if m.answered})


def _fit(previous: int | None, low: int, high: int) -> int:
    return low if previous is None else max(low, min(previous, high))


def _top(member: Member) -> int | None:
    cap = cap_bytes(member.settings, member.figures)
    if cap is None:
        return None
    usable = 1 - Fraction(member.settings.reserved_percentage, 100)
    return min(_LARGEST, math.floor(cap * usable * ratio(member.settings, member.figures)))


def _cap_limit(member: Member, previous: int | None) -> int | None:
    if member.full:
        return 0
    top = _top(member)
    if top is None:
        return None
    headroom = top - held_bytes(member.figures)
    return min(_fit(previous, headroom + member.lo, headroom + member.hi), top)
