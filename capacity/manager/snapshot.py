"""What the planner is shown of the ledger and the backends."""

import functools
import json
from collections.abc import Iterable, Mapping

from capacity.core import Core
from capacity.errors import BackendError, OutcomeUnknown
from capacity.ledger import affinity, volumes
from capacity.ledger.affinity import Wishes
from capacity.model import PoolStatus, Request, Status
from capacity.model.load import Load
from capacity.placement import Want
from capacity.rebalance.values import PlacedVolume, PlannerInput

_PINNED = {Status.AVAILABLE: None, Status.IN_USE: "attached"}


def sealed_pools(core: Core, names: Iterable[str] | None = None) -> dict[str, str]:
    """Of the pools that are up, those that this process can't copy from or to, with the reason."""
    with core.board.held():
        states = core.board.states
        usable = [
            pool for name in (states if names is None else names) if (pool := states.get(name)) and not pool.reason
        ]

    @functools.cache
    def reason(name: str) -> str | None:
        backend = core.reporter.backend(name)
        if backend.config is None:
            return (
                "only its agent can reach it, and volume data doesn't travel over the message bus; "
                "move it from a process that has both pools' sections"
            )
        return None if backend.supports("open_volume") else "its driver has no open_volume"

    return {pool.name: why for pool in usable if (why := reason(pool.backend))}


def take(core: Core, loads: Mapping[str, Load], with_allocations: bool) -> PlannerInput:
    core.reporter.ensure_fresh()
    core.reporter.catch_up()
    with core.board.held():
        core.board.sync(everything=True)
        pools = list(core.board.states.values())
    sealed = sealed_pools(core)
    thin = (p.name for p in pools if p.figures.thin and p.status is PoolStatus.UP and p.name not in sealed)
    allocated = _allocations(core, thin) if with_allocations else {}
    partners, where = core.db.read(affinity.everything)

    @functools.cache
    def request_for(tenant: str, spec: str) -> Request:
        # `pools` chose where it began, and doesn't bind it.
        return Want.from_spec(json.loads(spec), tenant, 0, None).request._replace(pools=None)

    placed = []
    for volume_id, pool, size_bytes, status, tenant, backend_name, spec in core.db.read(volumes.placed):
        request, apart = request_for(tenant, spec), tuple[str, ...]()
        if rules := partners.get(volume_id):
            request = request._replace(**affinity.combine(Wishes(), rules, where)._asdict())
            apart = tuple(other for other, together in rules.items() if not together)
        policy, pinned = core.config.policy_for(tenant), _PINNED.get(status, status)
        written = allocated.get((pool, backend_name))
        placed.append(PlacedVolume(volume_id, pool, size_bytes, written, request, policy, pinned, apart))
    return PlannerInput(pools, placed, sealed, loads)


def _allocations(core: Core, pools: Iterable[str]) -> dict[tuple[str, str], int | None]:
    found = {}
    for pool in pools:
        try:
            backend, record = core.reporter.reach(pool)
            listed = backend.call("list_volumes", record.driver_key) if backend.supports("list_volumes") else []
        except (BackendError, OutcomeUnknown):
            # The planner then estimates from the pool's own figures.
            continue
        found.update({(pool, each.backend_name): each.allocated_bytes for each in listed})
    return found
