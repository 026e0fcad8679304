"""Gathers what the rebalancer needs to know of the pools and volumes, and has it make a plan. Nothing is moved."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from capacity.config.values import Config
from capacity.errors import (
    CapacityError,
    LedgerError,
    VmNotRunning,
)
from capacity.flows.common.mirror_targets import holder_host
from capacity.flows.common.targets import Wanted
from capacity.flows.mover import Mover
from capacity.ledger import affinity, attachments, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.database import Database
from capacity.model import PoolState, PoolStatus, Request
from capacity.model.load import Load
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier
from capacity.pools.follow_ups import FollowUps
from capacity.pools.reporter import Reporter
from capacity.pools.written import Written
from capacity.rebalance import values
from capacity.rebalance.values import PlacedVolume, Plan, PlannerInput, Settings

_MAX_PLANS = 20


@dataclass(eq=False, repr=False)
class Planning:
    _config: Config
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _follow_ups: FollowUps
    _copier: Copier
    _written: Written
    _mover: Mover

    def plan(self, loads: Mapping[str, Load], settings: Settings, max_moves: int | None, max_gb: float | None) -> Plan:
        """Only the VMs of planned moves are asked, and it plans again without those that can't move now."""
        from capacity.rebalance import planner

        self._reporter.ensure_fresh()
        self._follow_ups.catch_up()
        self._cache.sync(everything=True)
        settings = settings.for_pools(states := self._cache.states())
        given = self._planner_input(states, loads, "allocated" in settings.metrics)
        unasked = set(self._db.read(attachments.everything)) if self._config.hypervisor else set()
        for _ in range(_MAX_PLANS):
            plan = planner.plan(given, settings, max_moves=max_moves, max_gb=max_gb)
            stuck = {m.volume_id: why for m in plan.moves if m.volume_id in unasked and (why := self._why_stuck(m))}
            if not stuck:
                break
            unasked -= {each.volume_id for each in plan.moves}
            pinned = [each._replace(pinned=stuck[each.id]) if each.id in stuck else each for each in given.volumes]
            given = replace(given, volumes=pinned)
        return plan

    def _why_stuck(self, move: values.Move) -> str | None:
        try:
            self._mover.check(Wanted(self._db.read(volumes.require, move.volume_id), move.target))
        except LedgerError:
            raise
        except VmNotRunning:
            return "its VM is not running; start it, or detach the volume"
        except CapacityError:
            return "its VM can't mirror it now; `volume move` says why"
        return None

    def _planner_input(
        self, states: Sequence[PoolState], loads: Mapping[str, Load], with_allocations: bool
    ) -> PlannerInput:
        no_copy = self._copier.no_copy_reasons(states)
        # Where this fails, an old figure could be far too low. The planner then estimates from the pool's own.
        measured = {p.name for p in states if with_allocations and p.status is PoolStatus.UP} - no_copy.keys()
        measured -= self._written.measure(measured, timeouts=1).keys()
        partners, where = self._db.read(affinity.everything)

        holders, by_name = self._db.read(attachments.everything), {pool.name: pool for pool in states}

        @functools.cache
        def request_for(tenant: str, spec: str) -> Request:
            # `pools` chose where it began, and doesn't bind it.
            return ClaimRequest.from_spec(json.loads(spec), tenant, 0, None).request._replace(pools=None)

        @functools.cache
        def request_on(tenant: str, spec: str, host: str | None) -> Request:
            return request_for(tenant, spec)._replace(host=host)

        placed = []
        for volume_id, pool, size_bytes, tenant, written, spec, pinned in self._db.read(volumes.placed):
            request, apart = request_for(tenant, spec), tuple[str, ...]()
            if (request.host or volume_id in holders) and pool in by_name:
                host = by_name[pool].bound_host(request.host)
                for holder in holders.get(volume_id, ()):
                    host = holder_host(holder, by_name[pool]) or host or self._config.conf.host
                    pinned = pinned or self._why_held(len(holders[volume_id]))
                request = request_on(tenant, spec, host)
            if rules := partners.get(volume_id):
                request = request._replace(**affinity.combine(Affinity(), rules, where)._asdict())
                apart = tuple(other for other, together in rules.items() if not together)
            now, policy = written if pool in measured else None, self._config.policy_for(tenant)
            placed.append(PlacedVolume(volume_id, pool, size_bytes, now, request, policy, pinned, apart, written or 0))
        return PlannerInput(states, placed, no_copy, loads)

    def _why_held(self, holders: int) -> str | None:
        if self._config.hypervisor is None:
            return "attached; detach it, or set [DEFAULT] hypervisor"
        return "attached to several holders; detach all but one" if holders > 1 else None
