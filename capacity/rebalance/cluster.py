"""The pools and volumes as the moves planned so far would leave them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from capacity import accounting
from capacity.accounting import usage
from capacity.model import Budget, PoolState, Request, Resource, Verdict, VerdictKind
from capacity.rebalance.values import Move, PlacedVolume, PlannerInput
from capacity.scheduler.engine import Scheduler
from capacity.units import round_up, show_gb
from capacity.wording import percent

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Cluster:
    """Pools and volumes are identified by their index. Each array has one entry per pool, or one per volume."""

    def __init__(self, inputs: PlannerInput) -> None:
        # Sorted, so that the plan doesn't depend on the order in which the ledger gave its rows.
        self.pools = sorted(inputs.pools, key=lambda pool: pool.name)
        self.index = {pool.name: p for p, pool in enumerate(self.pools)}
        self.volumes = sorted((v for v in inputs.volumes if v.pool in self.index), key=lambda volume: volume.id)
        self.stores: dict[int, list[int]] = defaultdict(list)
        for p, pool in enumerate(self.pools):
            self.stores[pool.store].append(p)
        self.step_bytes: Ints = np.array([pool.figures.step_bytes for pool in self.pools], np.int64)
        self.room_bytes: Ints = np.array([accounting.room_bytes(pool) for pool in self.pools], np.int64)
        #: By volume: the index of its pool.
        self.home: Ints = np.array([self.index[volume.pool] for volume in self.volumes], np.int64)
        self.size_bytes: Ints = np.array([volume.size_bytes for volume in self.volumes], np.int64)
        self.allocated_bytes, self._most_allocated_bytes = self._allocations()
        #: By volume. To a filter, volumes of the same kind differ only in size and in anti-affinity.
        self.kind = _kinds(self.volumes)
        self._partners = _partners(self.volumes)
        self._scheduler = Scheduler()

    def request(self, volume: int) -> Request:
        """The request for a new volume of this one's kind and size. Anti-affinity is left to `obstacle`."""
        placed = self.volumes[volume]
        return placed.request._replace(size_bytes=placed.size_bytes, apart_from=())

    def judge(self, volume: int, target: int) -> Verdict:
        return self._scheduler.judge(self.request(volume), self.volumes[volume].policy, self.pools[target])

    def obstacle(self, volume: int, target: int) -> str | None:
        """Why this particular volume can't go to a pool that accepts its kind, or None if it can."""
        placed, pool = self.volumes[volume], self.pools[target]
        if any(self.home[partner] == target for partner in self._partners.get(volume, ())):
            return "it holds a volume that this one must stay apart from"
        if placed.request.apart_from:
            verdict = self._scheduler.judge(placed.request._replace(size_bytes=placed.size_bytes), placed.policy, pool)
            if verdict.kind is not VerdictKind.FITS:
                return verdict.reason
        # An estimate is good enough to compare pools by, but not to stake a thin pool's last free space on.
        needed = int(self._most_allocated_bytes[volume])
        if pool.figures.thin and needed > (free := accounting.physical_room_bytes(pool)):
            return f"up to {show_gb(needed)} GB of it are written, and {show_gb(max(0, free))} are physically free"
        return self.endangers(volume, target)

    def endangers(self, volume: int, target: int) -> str | None:
        """Why the move would leave a thin pool short of physical space, or None if it wouldn't.

        Such a move is allowed all the same if its source is shorter still.
        """
        size, pool, source = int(self.size_bytes[volume]), self.pools[target], self.pools[self.home[volume]]
        written = int(self.allocated_bytes[volume]) if pool.figures.thin else size
        # The pools of a store share its free space, so every thin pool on the target's store is at risk.
        before = [self.pools[m] for m in self.stores[pool.store] if self.pools[m].figures.thin]
        after = [_after_report(each, pool, size, written) for each in before]
        if source.store == pool.store:
            after = [_after_report(each, source, -size, -int(self.allocated_bytes[volume])) for each in after]
        for was, now, share in zip(before, after, _shortages(after), strict=True):
            worse = was is pool or share > usage.physical_fill(was)
            if share and worse and share >= self._shortage(source):
                return f"{percent(share)} of the physical space of {now.name} would be taken, and more is promised"
        return None

    def _shortage(self, pool: PoolState) -> float:
        members = [self.pools[m] for m in self.stores[pool.store]]
        return next(share for each, share in zip(members, _shortages(members), strict=True) if each is pool)

    def move(self, volume: int, target: int) -> Move:
        placed, allocated = self.volumes[volume], int(self.allocated_bytes[volume])
        size_bytes = round_up(placed.size_bytes, self.pools[target].figures.step_bytes)
        self._account(target, placed, size_bytes, allocated if self.pools[target].figures.thin else size_bytes)
        self._account(int(self.home[volume]), placed, -placed.size_bytes, -allocated)
        self.home[volume] = target
        return Move(placed.id, placed.pool, self.pools[target].name, placed.size_bytes)

    def _account(self, p: int, placed: PlacedVolume, provisioned_bytes: int, allocated_bytes: int) -> None:
        """Change a pool and its store as a claim and the report after it would. Negative amounts release."""
        pool, sign = self.pools[p], 1 if provisioned_bytes > 0 else -1
        legs = accounting.legs(pool, placed.size_bytes, placed.request.extra_specs)
        members = self.stores[pool.store]
        amounts = {resource: sign * leg.amount for resource, leg in legs.items()}
        charged = accounting.charge([self.pools[m] for m in members], pool.name, amounts)
        for m, member in zip(members, charged, strict=True):
            if member.figures.measured:
                member = _after_report(member, pool, provisioned_bytes, allocated_bytes)
            self.pools[m] = member
            self.room_bytes[m] = accounting.room_bytes(member)

    def _allocations(self) -> tuple[Ints, Ints]:
        """Each volume's physical space, and the most that it can be. They differ where it isn't known."""
        given = np.array([-1 if v.allocated_bytes is None else v.allocated_bytes for v in self.volumes], np.int64)
        known, count = given >= 0, len(self.pools)
        figures = [accounting.reported(pool) for pool in self.pools]
        allocated = np.array([f.allocated_bytes for f in figures]) - np.bincount(self.home, given * known, count)
        provisioned = np.array([f.provisioned_bytes for f in figures])
        provisioned = provisioned - np.bincount(self.home, self.size_bytes * known, count)
        # What the known volumes don't explain is spread over the others, by size.
        most = np.clip(allocated[self.home], 0, self.size_bytes)
        estimate = np.clip(self.size_bytes * (allocated / np.maximum(provisioned, 1))[self.home], 0, most)
        estimate = np.maximum(estimate, np.minimum([each.last_written_bytes for each in self.volumes], most))
        return np.where(known, given, estimate.astype(np.int64)), np.where(known, given, most.astype(np.int64))


def _shortages(store: Sequence[PoolState]) -> list[float]:
    """For each pool that is nearly written, the share of its physical space that is taken, and otherwise 0."""
    unwritten = usage.unwritten_bytes(store)
    return [usage.physical_fill(pool) if usage.physical_shortage(pool, unwritten) else 0 for pool in store]


def _after_report(member: PoolState, changed: PoolState, provisioned_bytes: int, allocated_bytes: int) -> PoolState:
    """A pool as its next report would show it, once `changed`, on the same store, has grown by these amounts."""
    figures, budgets = member.figures, member.budgets
    figures = figures._replace(
        available_bytes=figures.available_bytes - (allocated_bytes if changed.figures.thin else provisioned_bytes)
    )
    if member.name == changed.name:
        figures = figures._replace(
            provisioned_bytes=figures.provisioned_bytes + provisioned_bytes,
            allocated_bytes=figures.allocated_bytes + allocated_bytes,
        )
    disk = budgets[Resource.DISK]
    if changed.figures.thin and disk.limit is not None:
        # A thin claim draws nothing from this budget: what it writes lowers the limit.
        budgets = {**budgets, Resource.DISK: Budget(disk.limit - allocated_bytes, disk.claimed)}
    return member._replace(figures=figures, budgets=budgets)


def _kinds(volumes: Sequence[PlacedVolume]) -> Ints:
    by_value: dict[Hashable, int] = {}
    by_identity: dict[tuple[int, int], int] = {}
    kinds = []
    for volume in volumes:
        request, identity = volume.request, (id(volume.request), id(volume.policy))
        if identity not in by_identity:
            bare = request._replace(size_bytes=0, apart_from=(), seed="")._asdict()
            bare["extra_specs"] = frozenset(request.extra_specs.items())
            by_identity[identity] = by_value.setdefault((*bare.values(), volume.policy), len(by_value))
        kinds.append(by_identity[identity])
    return np.array(kinds, np.int64)


def _partners(volumes: Sequence[PlacedVolume]) -> dict[int, list[int]]:
    index = {volume.id: v for v, volume in enumerate(volumes)}
    partners = defaultdict(list)
    for v, volume in enumerate(volumes):
        for other in volume.apart:
            if other in index:
                partners[v].append(index[other])
                partners[index[other]].append(v)
    return partners
