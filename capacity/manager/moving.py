"""Moves one volume, all of a pool's, or those of a plan."""

import glob
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from capacity.core import Core
from capacity.errors import (
    CapacityError,
    Conflict,
    InvalidRequest,
    LedgerError,
    NotFound,
    NoValidPool,
    QuotaExceeded,
    VolumeInUse,
)
from capacity.ledger import lifecycle, pools, volumes
from capacity.ledger.affinity import Wishes
from capacity.ledger.claims import Superseded
from capacity.ledger.schema import ClaimState
from capacity.ledger.volumes import VolumeRow
from capacity.manager import inputs
from capacity.manager.changing import claim_of
from capacity.manager.snapshot import sealed_pools
from capacity.model import MoveResult, Status, Verdict, Volume
from capacity.placement import Want
from capacity.rebalance.values import Move, Plan
from capacity.recovery import Reconciler
from capacity.scheduler.filters import matches
from capacity.units import exact

_MAX_NAMED_POOLS = 20

#: Called with a volume's id, the bytes done, and the bytes in all.
Progress = Callable[[str, int, int], object]


class How(NamedTuple):
    assume_idle: bool
    rate_limit_mb: float | None
    progress: Progress | None

    @classmethod
    def of(cls, core: Core, assume_idle: bool, rate_limit_mb: float | None, progress: Progress | None) -> "How":
        if rate_limit_mb is not None and (exact(rate_limit_mb) is None or rate_limit_mb <= 0):
            raise InvalidRequest(f"a rate limit must be a number of MB a second above 0, not {rate_limit_mb!r:.40}")
        if progress is not None and not callable(progress):
            raise InvalidRequest(f"progress must be a function, not {progress!r:.40}")
        return cls(
            inputs.flag("assume_idle", assume_idle), rate_limit_mb or core.config.conf.rebalance.rate_limit_mb, progress
        )


def move(core: Core, row: VolumeRow, target: str | None, how: How, by_hand: bool = False) -> Volume:
    """To the named pool, or to the best other one. A pool named `by_hand` needn't be on the volume's host."""
    from capacity.flows import move as flow

    volume = row.volume
    core.reporter.ensure_fresh([name.partition("#")[0] for name in (volume.pool, target) if name])
    if target is None:
        # Until a backend has answered, nothing is known of whether it can take a copy.
        core.reporter.ensure_contact()
    if (
        target is not None
        and core.board.record(target).state.name == volume.pool
        and volume.status is not Status.MOVING
    ):
        return volume
    lifecycle.require_idle(volume, Status.MOVING)
    source = claim_of(core, row)
    sealed = sealed_pools(core, None if target is None else [source.pool, target])
    for pool in (source.pool, target):
        if pool in sealed:
            raise InvalidRequest(
                f"volume {volume.id} can't be moved: {pool}: {sealed[pool]}", public="It can't be moved."
            )
    request = Want.from_spec(row.spec, volume.tenant, volume.size_bytes, volume.id).request
    pattern = None if target is None else glob.escape(target)
    with core.board.held():
        # A name also stands for the same section on other hosts.
        namesakes = [name for name, pool in core.board.states.items() if pattern and matches(pool, [pattern])]
    request = request._replace(
        pools=(pattern,) if pattern else None,
        excluded=(source.pool, *sealed, *(name for name in namesakes if name != target)),
        host=None if by_hand else request.host,
    )
    progress = partial(how.progress, volume.id) if how.progress else None
    options, too_full = flow.Options(how.assume_idle, how.rate_limit_mb, progress), list[Verdict]()
    while True:
        want = Want(request, Wishes(volume.id), ClaimState.COPYING, volume.id, on_record=True)
        try:
            flow.move(core, row, source, want, options)
            return core.db.read(volumes.find, volume.id, None).volume
        except Superseded:
            raise Conflict(f"the move of volume {volume.id} stalled past its lease, and was taken over") from None
        except flow.TooLittlePhysicalSpace as refusal:
            too_full += refusal.verdicts
            request = request._replace(excluded=(*request.excluded, refusal.verdicts[0].pool))
            if target is not None:
                raise _no_target(volume, too_full) from None
        except NoValidPool as refusal:
            if not too_full:
                raise
            tried = {verdict.pool for verdict in too_full}
            raise _no_target(volume, [*too_full, *(v for v in refusal.verdicts if v.pool not in tried)]) from None


def _no_target(volume: Volume, verdicts: list[Verdict]) -> NoValidPool:
    reasons = "; ".join(f"{verdict.pool}: {verdict.reason}" for verdict in verdicts[:_MAX_NAMED_POOLS])
    return NoValidPool(f"no pool can take volume {volume.id}: {reasons}", verdicts=verdicts)


def drain(core: Core, reconciler: Reconciler, pool: str, how: How) -> list[MoveResult]:
    core.reporter.ensure_fresh([pool.partition("#")[0]])
    record = core.board.record(pool)
    core.db.write(pools.set_disabled, record, True)
    reconciler.run([record.state.backend])
    # Largest first, while there is most room.
    held = sorted(core.db.read(volumes.page, {}, None, None, [pool]), key=lambda volume: -volume.size_bytes)
    return [_attempt(core, reconciler, each.id, pool, None, each.size_gb, how, lambda _: None) for each in held]


def apply(core: Core, reconciler: Reconciler, plan: Plan, how: How) -> list[MoveResult]:
    """In order, since a move may need the room that an earlier one leaves."""
    from capacity.rebalance.recheck import still_helps

    if not isinstance(plan, Plan):
        raise InvalidRequest(f"a plan is what plan_rebalance gives, not {plan!r:.40}")
    reconciler.run({pool.partition("#")[0] for each in plan.moves for pool in (each.source, each.target)})
    core.reporter.refresh()

    def one(planned: Move) -> MoveResult:
        def objection(volume: Volume) -> str | None:
            if volume.size_bytes != planned.size_bytes:
                return "its size has changed since the plan was made"
            core.reporter.catch_up()
            with core.board.held():
                states = dict(core.board.states)
            if not still_helps(states, plan, planned):
                return "the pools have changed, and this move would no longer even them out"
            return None

        return _attempt(
            core, reconciler, planned.volume_id, planned.source, planned.target, planned.size_gb, how, objection
        )

    return [one(planned) for planned in plan.moves]


def _attempt(
    core: Core,
    reconciler: Reconciler,
    volume_id: str,
    source: str,
    target: str | None,
    size_gb: float,
    how: How,
    objection: Callable[[Volume], str | None],
) -> MoveResult:
    def result(
        outcome: Literal["moved", "skipped", "failed"], reason: str | None, to: str | None = target
    ) -> MoveResult:
        return MoveResult(volume_id, source, to, size_gb, outcome, reason)

    # An interrupted move of it may have gone to any pool.
    reconciler.settle(volume_id)
    row = core.db.read(volumes.get, volume_id)
    if row is None:
        return result("skipped", "it no longer exists")
    if row.volume.pool != source:
        return result("skipped", "it is there already" if row.volume.pool == target else f"it has left {source}")
    try:
        if reason := objection(row.volume):
            return result("skipped", reason)
        return result("moved", None, move(core, row, target, how).pool)
    except LedgerError:
        raise
    except (VolumeInUse, NoValidPool, Conflict, InvalidRequest, NotFound, QuotaExceeded) as error:
        return result("skipped", str(error))
    except CapacityError as error:
        return result("failed", str(error))
