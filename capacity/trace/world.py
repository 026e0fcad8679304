"""The pools as a simulation sees them.

They are never built from nothing. They are the recorded pools, with the other settings, and shifted by the
volumes that the simulation has put elsewhere. So outside use, outages and volumes older than the trace all stay
as they were, and a simulation that departs from the record in nothing decides from exactly the recorded inputs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from capacity import accounting
from capacity.model import PoolSettings, PoolState, Resource
from capacity.model.pool import STORE_RESOURCES
from capacity.scheduler.engine import Scheduler
from capacity.scheduler.whatif import with_settings
from capacity.trace.streams import WriterPools
from capacity.units import MIB, round_up

Shifts = dict[str, Counter[Resource]]


class Spot(NamedTuple):
    """A volume's place, and what it takes there."""

    pool: str
    size_bytes: int
    extra_specs: Mapping[str, str]
    #: A snapshot.
    space_only: bool = False

    def amounts(self) -> dict[Resource, int]:
        if self.space_only:
            return {Resource.SPACE: self.size_bytes}
        demands = accounting.demands(self.extra_specs, self.size_bytes)
        return {Resource.SPACE: self.size_bytes, Resource.COUNT: 1, **demands}


class _View(NamedTuple):
    scheduler: Scheduler
    #: The pools whose shift has changed since this writer's last decision.
    stale: set[str]


class World:
    def __init__(self, settings_by_backend: Mapping[str, PoolSettings]) -> None:
        self._settings = settings_by_backend
        # The simulated use minus the recorded use.
        self._difference: Shifts = {}
        # The recorded use that came after the last decision.
        self._since: Shifts = {}
        self._latest = WriterPools()
        self._views: WeakKeyDictionary[WriterPools, _View] = WeakKeyDictionary()

    def scheduler_at(self, known: WriterPools) -> Scheduler:
        """The simulated pools for the decision that this writer has just read. Call it for each of its decisions."""
        self._latest, self._since = known, {}
        if (view := self._views.get(known)) is None:
            view = self._views[known] = _View(Scheduler(), set(known.scheduler.pools))
        pools = known.scheduler.pools
        for name in known.removed:
            view.scheduler.remove(name)
        for store in known.changed_stores | {pools[name].store for name in view.stale if name in pools}:
            for pool in self._simulated(known.store(store)):
                view.scheduler.put(pool)
        view.stale.clear()
        return view.scheduler

    def spot(self, name: str, size_bytes: int, extra_specs: Mapping[str, str]) -> Spot:
        pool = self._latest.scheduler.pools.get(name)
        return Spot(name, round_up(size_bytes, pool.figures.step_bytes if pool else MIB), extra_specs)

    def count(self, recorded: Spot | None, simulated: Spot | None, sign: int) -> None:
        """A volume comes to these two places, or with a sign of -1 leaves them."""
        _add(self._since, recorded, sign)
        if recorded != simulated:
            _add(self._difference, recorded, -sign)
            _add(self._difference, simulated, sign)
            for view in self._views.values():
                view.stale.update(spot.pool for spot in (recorded, simulated) if spot)

    def takes(self, spot: Spot, from_bytes: int, recorded_pool: str) -> bool:
        """Whether an extend or a move fits in the simulation. In the record, it fitted on `recorded_pool`."""
        if (pool := self._latest.scheduler.pools.get(spot.pool)) is None:
            return True
        recorded, simulated = (next(each for each in side if each.name == spot.pool) for side in self._now(pool.store))
        # What the last writer knew may be out of date, but the record proves that this very pool had the room.
        if spot.pool == recorded_pool and simulated == recorded:
            return True
        return not accounting.shortfall(simulated, spot.size_bytes, spot.extra_specs, from_bytes)

    def pools_now(self) -> tuple[list[PoolState], list[PoolState]]:
        """The recorded pools and the simulated, in the same order."""
        sides = [self._now(store) for store in self._latest.stores()]
        return [pool for side, _ in sides for pool in side], [pool for _, side in sides for pool in side]

    def _now(self, store: int) -> tuple[list[PoolState], list[PoolState]]:
        recorded = _shifted(self._latest.store(store), self._since)
        return recorded, self._simulated(recorded)

    def _simulated(self, store: Sequence[PoolState]) -> list[PoolState]:
        settings = {pool.name: self._settings.get(pool.backend, pool.settings) for pool in store}
        return with_settings(_shifted(store, self._difference), settings)


def _add(shifts: Shifts, spot: Spot | None, sign: int) -> None:
    if spot is None:
        return
    shift = shifts.setdefault(spot.pool, Counter())
    shift.update({resource: sign * amount for resource, amount in spot.amounts().items()})
    if not any(shift.values()):
        del shifts[spot.pool]


def _shifted(store: Sequence[PoolState], shifts: Shifts) -> list[PoolState]:
    """The pools of one store with more or less in them. What a thin volume has written stays where it was."""
    shared: Counter[Resource] = Counter()
    for pool in store:
        if shift := shifts.get(pool.name):
            shared.update(accounting.space_amounts(pool.settings, pool.figures, shift[Resource.SPACE]))
    if not shared:
        return list(store)
    of_store = {resource: shared[resource] for resource in STORE_RESOURCES}
    return [_with_more(pool, Counter({**shifts.get(pool.name, {}), **of_store})) for pool in store]


def _with_more(pool: PoolState, amounts: Counter[Resource]) -> PoolState:
    figures, more_bytes = pool.figures, amounts[Resource.SPACE]
    figures = figures._replace(
        provisioned_bytes=max(0, figures.provisioned_bytes + more_bytes),
        allocated_bytes=max(0, figures.allocated_bytes + (0 if figures.thin else more_bytes)),
        available_bytes=max(0, figures.available_bytes - amounts[Resource.DISK]),
    )
    return accounting.charge([pool._replace(figures=figures)], pool.name, amounts)[0]
