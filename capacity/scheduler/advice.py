"""The smallest changes that would let a refused request fit. Each is tried before it is offered."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

from capacity import accounting
from capacity.model import PoolState, PoolStatus, Request, Resource, Verdict, VerdictKind
from capacity.scheduler.whatif import with_settings
from capacity.units import GIB, MAX_POOL_BYTES, MIB, typed

_ADVISED_POOLS = 3
# Cinder's default. A higher ratio would never be sound advice.
_MAX_RATIO = 20


class _Knob(NamedTuple):
    option: str
    field: str
    #: In whole units, from the smallest change to the largest.
    choices: range
    #: The setting's value for one unit, and the option's.
    setting_unit: Any = 1
    option_unit: float = 1


@dataclass(frozen=True)
class Adviser:
    pools: Mapping[str, PoolState]
    request: Request
    judge: Callable[[PoolState, Request], Verdict]

    def largest(self, roomiest_first: Sequence[PoolState]) -> tuple[int, str | None]:
        """The largest size that fits now, and its pool."""
        best_bytes, where = 0, None
        for pool in roomiest_first:
            if (room_bytes := accounting.room_bytes(pool)) <= best_bytes:
                break
            if self._fits(pool, room_bytes):
                return room_bytes, pool.name
            # Something else limits the size: IOPS for each GB, or a rule.
            starts = (self.request.size_bytes, best_bytes + MIB, GIB)
            known = next((size for size in starts if size > best_bytes and self._fits(pool, size)), None)
            if known:
                best_bytes, where = self._search(pool, known, room_bytes), pool.name
        return best_bytes, where

    def _search(self, pool: PoolState, fitting_bytes: int, room_bytes: int) -> int:
        sizes = range(fitting_bytes // MIB * MIB + MIB, room_bytes + 1, MIB)
        first_refused = bisect_left(sizes, True, key=lambda size: not self._fits(pool, size))
        return sizes[first_refused - 1] if first_refused else fitting_bytes

    def _fits(self, pool: PoolState, size_bytes: int) -> bool:
        return self.judge(pool, self.request._replace(size_bytes=size_bytes)).kind is VerdictKind.FITS

    def suggestions(
        self, full: Sequence[PoolState], down: Sequence[PoolState], largest_bytes: int, where: str | None
    ) -> tuple[str, ...]:
        found = []
        if largest_bytes:
            found.append(f"ask for {typed(largest_bytes)}, the most that fits now (on {where})")
        for pool in full[:_ADVISED_POOLS]:
            found.extend(self._settings(pool))
        able = (pool for pool in down if self._fits(pool._replace(status=PoolStatus.UP), self.request.size_bytes))
        for pool in islice(able, _ADVISED_POOLS):
            disabled = pool.status is PoolStatus.DISABLED
            found.append(
                f"enable {pool.name}" if disabled else f"bring {pool.name} back up: it had room when last seen"
            )
        return tuple(found)

    def _settings(self, pool: PoolState) -> Iterator[str]:
        store = [pool, *(each for each in self.pools.values() if each.store == pool.store and each is not pool)]
        for knob in _knobs(pool):

            def fits(units: int, knob: _Knob = knob) -> bool:
                change: dict[str, Any] = {knob.field: units * knob.setting_unit}
                # An option is set on a backend, and so on all of its pools.
                settings = {
                    each.name: replace(each.settings, **change) for each in store if each.backend == pool.backend
                }
                return self._fits(with_settings(store, settings)[0], self.request.size_bytes)

            if knob.choices and fits(knob.choices[-1]):
                units = knob.choices[bisect_left(knob.choices, True, key=fits)]
                yield f"set {knob.option} = {units * knob.option_unit:.12g} on {pool.name}"


def _knobs(pool: PoolState) -> Iterator[_Knob]:
    settings = pool.settings
    if settings.cap_bytes is not None:
        caps_gb = range(settings.cap_bytes // GIB + 1, MAX_POOL_BYTES // GIB)
        yield _Knob("total_capacity_gb", "cap_bytes", caps_gb, GIB)
    percents = range(math.ceil(settings.reserved_percentage) - 1, -1, -1)
    yield _Knob("reserved_percentage", "reserved_percentage", percents, Fraction(1))
    if pool.figures.thin:
        hundredths = range(math.floor(settings.ratio * 100) + 1, 100 * _MAX_RATIO + 1)
        yield _Knob("max_over_subscription_ratio", "ratio", hundredths, Fraction(1, 100), 0.01)
    for option, resource in (
        ("max_volumes", Resource.COUNT),
        ("total_iops", Resource.IOPS),
        ("total_throughput_mbps", Resource.THROUGHPUT),
    ):
        if (limit := pool.budgets[resource].limit) is not None:
            yield _Knob(option, option, range(limit + 1, 10**12))
