"""Caches the scheduler's refusals, so that it isn't asked again. A move that it allows is never cached."""

from functools import cache

import numpy as np

from capacity.model import VerdictKind
from capacity.rebalance.cluster import Cluster, Ints, Mask
from capacity.scheduler import columns, extra_specs, filters, policy
from capacity.scheduler.table import Table

# These read neither a volume's size nor how full a pool is, so no move changes their answer.
_FIXED_FILTERS = (
    filters.PolicyFilter,
    filters.PoolsFilter,
    filters.HostFilter,
    filters.AffinityFilter,
    filters.AvailabilityZoneFilter,
    filters.ProvisioningFilter,
    filters.CapabilitiesFilter,
)


class Refusals:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._table = Table({pool.name: pool for pool in cluster.pools})
        self._plan = cache(policy.plan)
        self._fixed, row_of_kind = self._fixed_refusals()
        self._fixed_row = row_of_kind[cluster.kind]
        # Volumes of the same kind and size get the same verdicts, so they form a class that shares its refusals.
        sizes, size_index = np.unique(cluster.size_bytes, return_inverse=True)
        self._class = np.unique(cluster.kind * len(sizes) + size_index, return_inverse=True)[1]
        # Row 0 stays empty, for the classes that were never refused.
        self._learnt = np.zeros((2, len(cluster.pools)), np.bool_)
        self._learnt_row = np.zeros(len(cluster.volumes), np.int64)
        self._rows_used = 1

    def known_refusals(self, volumes: Ints) -> Mask:
        """Whether each volume (a row) is known to be refused by each pool (a column)."""
        return self._fixed[self._fixed_row[volumes]] | self._learnt[self._learnt_row[self._class[volumes]]]

    def candidates(self, volume: int, among: Mask) -> Ints:
        """Before any move is planned: those of these pools that no filter refuses."""
        among = among & ~self._fixed[self._fixed_row[volume]]
        return np.flatnonzero(among & self._passing(volume, fixed_only=False) if among.any() else among)

    def suits(self, volume: int, target: int) -> bool:
        """Whether the volume could go there if there were room."""
        return self._cluster.judge(volume, target).kind in (VerdictKind.FITS, VerdictKind.FULL)

    def reason(self, volume: int, target: int) -> str | None:
        """Why the volume can't go there now, or None if it can."""
        verdict = self._cluster.judge(volume, target)
        if verdict.kind is VerdictKind.FITS:
            return self._cluster.obstacle(volume, target)
        self._learn(self._class[volume], target)
        return verdict.reason

    def freed(self, pools: list[int]) -> None:
        """Forget these pools' refusals, because they now have more room."""
        self._learnt[: self._rows_used, pools] = False

    def _learn(self, volume_class: int, target: int) -> None:
        if not self._learnt_row[volume_class]:
            if self._rows_used == len(self._learnt):
                self._learnt = np.concatenate((self._learnt, np.zeros_like(self._learnt)))
            self._learnt_row[volume_class] = self._rows_used
            self._rows_used += 1
        self._learnt[self._learnt_row[volume_class], target] = True

    def _fixed_refusals(self) -> tuple[Mask, Ints]:
        """The distinct sets of pools that some kind may never use, and which set is each kind's."""
        rows: dict[bytes, int] = {}
        row_of_kind = [
            rows.setdefault((~self._passing(example, fixed_only=True)).tobytes(), len(rows))
            for example in np.unique(self._cluster.kind, return_index=True)[1].tolist()
        ]
        sets = np.frombuffer(b"".join(rows), np.bool_).reshape(len(rows), len(self._table.pools))
        return sets, np.array(row_of_kind, np.int64)

    def _passing(self, volume: int, *, fixed_only: bool) -> Mask:
        """The scheduler's filters over all pools at once, as they were before any move."""
        request = self._cluster.request(volume)
        passing = np.ones(len(self._table.pools), np.bool_)
        for _, plugin in self._plan(self._cluster.volumes[volume].policy).filters:
            varies = type(plugin) is filters.CapabilitiesFilter and extra_specs.reads_usage(request.extra_specs)
            if fixed_only and (varies or type(plugin) not in _FIXED_FILTERS):
                continue
            if (column := columns.passing(self._table, plugin, request)) is not None:
                passing &= column
        return passing
