"""How every live move begins, whoever mirrors: a target is claimed where the holder can reach it, and made empty."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from capacity import accounting
from capacity.backends import calls, passes
from capacity.backends.registry import Registry
from capacity.config.values import Config
from capacity.errors import BackendError, describe
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.runs import Run
from capacity.flows.common.steps import Step
from capacity.flows.common.targets import Moving, Targets, Wanted
from capacity.ledger import attachments, claims
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.model import Attachment, PoolState
from capacity.model.backend import SPARSE_MIRRORS
from capacity.model.states import Operation
from capacity.placement.placer import Placed
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier
from capacity.pools.storage import Storage


@dataclass(eq=False, repr=False)
class MirrorTargets:
    _config: Config
    _db: Database
    _cache: PoolCache
    _registry: Registry
    _storage: Storage
    _copier: Copier
    _claimer: Claimer
    _targets: Targets

    def check(self, wanted: Wanted, by_hypervisor: bool) -> Moving:
        source = self._targets.source_of(wanted.row, Operation.LIVE_MOVE)
        holder = next(iter(self._db.read(attachments.of_volume, wanted.row.volume.id)), None)
        pool = self._cache.record(source.pool).state
        host = None if wanted.by_hand else pool.bound_host(wanted.row.spec.get("host"))
        if holder:
            host = holder_host(holder, pool) or host or (None if wanted.by_hand else self._config.conf.host)
        mirror = {"holder": holder.holder, "host": holder.host} if holder and by_hypervisor else {}
        return self._targets.ask(wanted, source, host, partial(self._unable, holder), mirror)

    def _unable(self, holder: Attachment | None, pools: Iterable[PoolState]) -> dict[str, str]:
        """An agent's pools can be used too, since no data passes through this process."""
        found = {}
        for pool in (pool for pool in pools if not pool.reason):
            backend = self._registry[pool.backend]
            try:
                if backend.supports(calls.CONNECT) and (holder is None or holder.connector is None):
                    found[pool.name] = "must be mapped to a host, and the volume has no holder with a connector"
                elif not (backend.supports(calls.CONNECT) or backend.supports(calls.CONNECTION_INFO)):
                    found[pool.name] = "its driver has no connection_info"
            except BackendError as error:
                found[pool.name] = describe(error)
        return found

    def steps(self) -> list[Step]:
        """They take `run` and `moving`, and provide `target`."""
        return [
            Step(self._targets.claim, provides="placed", revert=self._targets.give_up),
            Step(self.claim_data),
            Step(self._create, provides="target"),
        ]

    def claim_data(self, run: Run, moving: Moving, placed: Placed) -> int:
        """The source is being written, so it isn't read: all of it counts but the holes that will stay holes."""
        figures, source = placed.pool.figures, self._storage.locate(moving.source)
        if moving.data_bytes is not None or not (figures.thin and figures.measured):
            return moving.data_bytes or 0
        keeps_holes = moving.keeps_holes and accounting.all_capabilities(placed.pool).get(SPARSE_MIRRORS) is True
        can_tell = keeps_holes and source.backend.supports(calls.OPEN)
        mapped = passes.mapped_bytes(source, figures.step_bytes) if can_tell else None
        data_bytes = placed.claim.size_bytes if mapped is None else min(mapped, placed.claim.size_bytes)
        return self._copier.claim_bytes(placed.claim, data_bytes, run.owner, self._claimer.look_again)

    def _create(self, placed: Placed) -> ClaimRow:
        target = self._storage.create(placed.claim)
        if target.location is not None:
            self._db.write(claims.record_location, target)
        return target


def holder_host(holder: Attachment, pool: PoolState) -> str | None:
    """Where a holder runs, if that is known. `pool` is where its volume is."""
    return holder.host or (None if pool.shared else pool.host)
