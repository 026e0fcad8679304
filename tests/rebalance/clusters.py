"""Builds snapshots, with the budgets that the ledger would work out from the same reports."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from fractions import Fraction

from capacity import accounting
from capacity.model import Budget, Figures, Policy, PoolSettings, PoolState, Request, Resource
from capacity.rebalance.values import PlacedVolume, PlannerInput, Settings
from capacity.units import GIB, MIB, round_up

POLICY = Policy("default", ("CapabilitiesFilter",))


@dataclass
class Layout:
    pools: dict = field(default_factory=dict)
    volumes: list = field(default_factory=list)
    #: What is really written, by volume id, whether the planner is told or not.
    written: dict = field(default_factory=dict)

    def pool(self, name, *sizes, total=100, outside=0, store=None, ratio=None, step=MIB, state=None, **settings):
        """A pool with volumes of these sizes, called a0, a1... It is thin if it has a ratio."""
        settings = PoolSettings(ratio=Fraction(ratio or 1), **settings)
        figures = Figures(int(outside * GIB), int(outside * GIB), thin=ratio is not None, step_bytes=step)
        self.pools[name] = (store or name, int(total * GIB), settings, figures, state or {})
        for index, size in enumerate(sizes):
            self.volume(f"{name}{index}", name, size)
        return self

    def volume(self, id, pool, size, *, written=None, told=True, policy=POLICY, pinned=None, apart=(), **request):
        size_bytes = round_up(int(size * GIB), self.pools[pool][3].step_bytes)
        self.written[id] = size_bytes if written is None else int(written * GIB)
        allocated = self.written[id] if told else None
        self.volumes.append(PlacedVolume(id, pool, size_bytes, allocated, Request(0, **request), policy, pinned, apart))
        return self

    def after(self, *moves):
        volumes, written = {volume.id: volume for volume in self.volumes}, dict(self.written)
        for move in moves:
            figures = self.pools[move.target][3]
            size_bytes = round_up(move.size_bytes, figures.step_bytes)
            if not figures.thin:
                written[move.volume_id] = size_bytes
            volumes[move.volume_id] = volumes[move.volume_id]._replace(
                pool=move.target, size_bytes=size_bytes, allocated_bytes=written[move.volume_id]
            )
        return replace(self, volumes=list(volumes.values()), written=written)

    def planner_input(self, **more):
        held, stores = defaultdict(list), defaultdict(list)
        for volume in self.volumes:
            held[volume.pool].append(volume)
        for name, (store, *_) in self.pools.items():
            stores[store].append(self._member(name, held[name]))
        pools = [pool for key, members in enumerate(stores.values()) for pool in self._store(key, members)]
        return PlannerInput(pools, self.volumes, **more)

    def _member(self, name, volumes):
        _, _, settings, figures, _ = self.pools[name]
        claimed = Counter({Resource.COUNT: len(volumes)})
        for volume in volumes:
            claimed.update(accounting.space_amounts(settings, figures, volume.size_bytes))
            claimed.update(accounting.demands(volume.request.extra_specs, volume.size_bytes))
        figures = figures._replace(
            provisioned_bytes=figures.provisioned_bytes + claimed[Resource.SPACE],
            allocated_bytes=figures.allocated_bytes + sum(self.written[volume.id] for volume in volumes),
        )
        return accounting.Member(name, settings, figures, claimed[Resource.SPACE], claimed[Resource.SPACE]), claimed

    def _store(self, key, pairs):
        members, claims = zip(*pairs, strict=True)
        free = self.pools[members[0].name][1] - sum(accounting.room.used_bytes(m.figures) for m in members)
        members = [m._replace(figures=m.figures._replace(available_bytes=free)) for m in members]
        limits = accounting.corrected_limits(members, accounting.Limits())
        for (name, settings, figures, *_), claimed in zip(members, claims, strict=True):
            budgets = {
                Resource.PROMISE: Budget(limits.promise, sum(each[Resource.PROMISE] for each in claims)),
                Resource.DISK: Budget(limits.disk, sum(each[Resource.DISK] for each in claims)),
                Resource.SPACE: Budget(limits.caps[name], claimed[Resource.SPACE]),
                Resource.COUNT: Budget(settings.max_volumes, claimed[Resource.COUNT]),
                Resource.IOPS: Budget(settings.total_iops, claimed[Resource.IOPS]),
                Resource.THROUGHPUT: Budget(settings.total_throughput_mbps, claimed[Resource.THROUGHPUT]),
            }
            yield PoolState(name, name, key, settings, figures, limits.total, budgets, {}, **self.pools[name][4])


def settings(weights=None, pool_choice="fullsearch", retry_count=1, **thresholds):
    thresholds = thresholds or {"provisioned": 0.1}
    weights = dict.fromkeys(thresholds, 1.0) | (weights or {})
    return Settings(tuple(thresholds), thresholds, weights, pool_choice, retry_count)


def drifted(pools, seed, volumes_each=10):
    """Pools of 1,000 GB, each 10% to 95% full of volumes of unlike sizes."""
    chance, layout = random.Random(seed), Layout()
    for index in range(pools):
        fill_gb = chance.uniform(0.1, 0.95) * 1000
        parts = [chance.uniform(0.2, 1.8) for _ in range(volumes_each)]
        whole = sum(parts)
        layout.pool(f"p{index:04}-", *(max(1, round(fill_gb * part / whole)) for part in parts), total=1000)
    return layout
