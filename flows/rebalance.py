"""Many moves: all of a pool's volumes, or those of a plan. Each is a move of its own, so nothing here is resumed."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from capacity.config.values import Config
from capacity.errors import (
    BackendError,
    CapacityError,
    Conflict,
    InvalidRequest,
    LedgerError,
    NotFound,
    NoValidPool,
    OutcomeUnknown,
    QuotaExceeded,
    VolumeInUse,
)
from capacity.flows.move import Move, MoveOptions
from capacity.ledger import affinity, pools, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.database import Database
from capacity.ledger.volumes import Among
from capacity.model import MoveResult, PoolStatus, Request, Volume
from capacity.model.load import Load
from capacity.placement.request import ClaimRequest
from capacity.pools import storage
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier
from capacity.pools.follow_ups import FollowUps
from capacity.pools.reporter import Reporter
from capacity.rebalance import values
from capacity.rebalance.values import PlacedVolume, Plan, PlannerInput
from capacity.recovery.reconciler import Reconciler


@dataclass(eq=False, repr=False)
class Rebalance:
    _config: Config
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _follow_ups: FollowUps
    _reconciler: Reconciler
    _copier: Copier
    _move: Move

    def drain(self, pool: str, options: MoveOptions) -> list[MoveResult]:
        self._reporter.ensure_fresh([pool.partition("#")[0]])
        record = self._cache.record(pool)
        self._db.write(pools.set_disabled, record, True)
        self._reconciler.run([record.state.backend])
        # Largest first, while there is most room.
        listed = (
            self._db.read(volumes.page, {}, None, None, [pool], among=each) for each in (Among.VOLUMES, Among.TRASH)
        )
        found = sorted(itertools.chain(*listed), key=lambda volume: -volume.size_bytes)
        return [self._move_one(each.id, pool, each.size_gb, options) for each in found]

    def apply(self, plan: Plan, options: MoveOptions) -> list[MoveResult]:
        """In order, since a move may need the room that an earlier one leaves."""
        self._reconciler.run({pool.partition("#")[0] for each in plan.moves for pool in (each.source, each.target)})
        self._reporter.refresh()
        return [self._move_one(each.volume_id, each.source, each.size_gb, options, (plan, each)) for each in plan.moves]

    def planner_input(self, loads: Mapping[str, Load], with_allocations: bool) -> PlannerInput:
        self._reporter.ensure_fresh()
        self._follow_ups.catch_up()
        self._cache.sync(everything=True)
        states = self._cache.states()
        no_copy = self._copier.no_copy_reasons(states)
        thin = (p.name for p in states if p.figures.thin and p.status is PoolStatus.UP and p.name not in no_copy)
        allocated = self._allocations(thin) if with_allocations else {}
        partners, where = self._db.read(affinity.everything)

        @functools.cache
        def request_for(tenant: str, spec: str) -> Request:
            # `pools` chose where it began, and doesn't bind it.
            return ClaimRequest.from_spec(json.loads(spec), tenant, 0, None).request._replace(pools=None)

        placed = []
        for volume_id, pool, size_bytes, tenant, name, spec, pinned in self._db.read(volumes.placed):
            request, apart = request_for(tenant, spec), tuple[str, ...]()
            if rules := partners.get(volume_id):
                request = request._replace(**affinity.combine(Affinity(), rules, where)._asdict())
                apart = tuple(other for other, together in rules.items() if not together)
            written, policy = allocated.get((pool, name)), self._config.policy_for(tenant)
            placed.append(PlacedVolume(volume_id, pool, size_bytes, written, request, policy, pinned, apart))
        return PlannerInput(states, placed, no_copy, loads)

    def _allocations(self, names: Iterable[str]) -> dict[tuple[str, str], int | None]:
        found = {}
        for pool in names:
            # The planner then estimates from the pool's own figures.
            with suppress(BackendError, OutcomeUnknown):
                backend, record = self._reporter.backend_for(pool)
                listed = storage.listing(backend, record.driver_key)
                found.update({(pool, name): each.allocated_bytes for name, each in listed.items()})
        return found

    def _move_one(
        self,
        volume_id: str,
        source: str,
        size_gb: float,
        options: MoveOptions,
        planned: tuple[Plan, values.Move] | None = None,
    ) -> MoveResult:
        target = planned[1].target if planned else None
        result = partial(MoveResult, volume_id, source, target, size_gb)
        # An interrupted move of it may have gone to any pool.
        self._reconciler.unblock(volume_id)
        if (row := self._db.read(volumes.get, volume_id)) is None:
            return result("skipped", "it no longer exists")
        if row.volume.pool != source:
            return result("skipped", "it is there already" if row.volume.pool == target else f"it has left {source}")
        if row.volume.trashed_at:
            return result("skipped", "it is in the trash; purge it, or undelete it so that it can move")
        try:
            if planned and (reason := self._why_outdated(row.volume, *planned)):
                return result("skipped", reason)
            return MoveResult(volume_id, source, self._move.run(row, target, options).pool, size_gb, "moved")
        except LedgerError:
            raise
        except (VolumeInUse, NoValidPool, Conflict, InvalidRequest, NotFound, QuotaExceeded) as error:
            return result("skipped", str(error))
        except CapacityError as error:
            return result("failed", str(error))

    def _why_outdated(self, volume: Volume, plan: Plan, move: values.Move) -> str | None:
        from capacity.rebalance.recheck import still_helps

        if volume.size_bytes != move.size_bytes:
            return "its size has changed since the plan was made"
        self._follow_ups.catch_up()
        if not still_helps({pool.name: pool for pool in self._cache.states()}, plan, move):
            return "the pools have changed, and this move would no longer even them out"
        return None
