"""Many moves: all of a pool's volumes, or those of a plan. Each move resumes by itself, so nothing here does."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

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
from capacity.flows.common.targets import MoveOptions, Wanted
from capacity.flows.mover import Mover
from capacity.ledger import affinity, claims, pools, volume_pages, volumes
from capacity.ledger.database import Database
from capacity.ledger.volume_pages import Window
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import MoveResult, Volume
from capacity.model.pool import backend_of
from capacity.model.states import MIRRORED
from capacity.pools.cache import PoolCache
from capacity.pools.follow_ups import FollowUps
from capacity.pools.reporter import Reporter
from capacity.pools.written import Written
from capacity.rebalance import values
from capacity.rebalance.values import Plan
from capacity.recovery.reconciler import Reconciler
from capacity.units import to_gb


@dataclass(eq=False, repr=False)
class Rebalance:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _follow_ups: FollowUps
    _reconciler: Reconciler
    _written: Written
    _mover: Mover

    def drain(self, pool: str, options: MoveOptions) -> list[MoveResult]:
        self._reporter.ensure_fresh([backend_of(pool)])
        record = self._cache.record(pool)
        self._db.write(pools.set_disabled, record, True)
        self._reconciler.run([record.state.backend])
        listed = (
            self._db.read(volume_pages.page, Window(), {}, each, pool_names=[pool])
            for each in (Among.VOLUMES, Among.TRASH)
        )
        groups = _tied(list(itertools.chain(*listed)), self._db.read(affinity.everything)[0])
        results: list[MoveResult] = []
        # Largest first, while there is most room.
        for first, *others in sorted(groups, key=lambda group: -sum(volume.size_bytes for volume in group)):
            if others:
                results += self._move_group([first, *others], pool, options)
            else:
                results.append(self._move_one(first.id, pool, first.size_gb, options))
        for each in self._db.read(claims.in_states, MIRRORED):
            if each.pool == pool:
                reason = f"move {each.id} has its target here; see `capacity move list`"
                results.append(MoveResult(str(each.volume_id), pool, None, to_gb(each.size_bytes), "failed", reason))
        return results

    def apply(self, plan: Plan, options: MoveOptions) -> list[MoveResult]:
        """In order, since a move may need the room that an earlier one leaves."""
        self._reconciler.run({backend_of(pool) for each in plan.moves for pool in (each.source, each.target)})
        self._reporter.refresh()
        return [self._move_one(each.volume_id, each.source, each.size_gb, options, (plan, each)) for each in plan.moves]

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
        if isinstance(row := self._still_there(volume_id, source, target), str):
            return result("skipped", row)
        try:
            if planned and (reason := self._why_outdated(row.volume, *planned)):
                return result("skipped", reason)
            return MoveResult(volume_id, source, self._mover.one(Wanted(row, target, options)).pool, size_gb, "moved")
        except CapacityError as error:
            return result(_outcome(error), str(error))

    def _move_group(self, group: Sequence[Volume], source: str, options: MoveOptions) -> Iterator[MoveResult]:
        rows = []
        for volume in group:
            if isinstance(row := self._still_there(volume.id, source, None), str):
                yield MoveResult(volume.id, source, None, volume.size_gb, "skipped", row)
            else:
                rows.append(row)
        try:
            results = self._mover.group(rows, options) if rows else []
            why = "its group has moved, so drain the pool again for it to follow"
        except CapacityError as error:
            results, why = [error] * len(rows), f"it is one of {len(group)} volumes that must share a pool"
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, Volume):
                yield MoveResult(result.id, source, result.pool, row.volume.size_gb, "moved")
            else:
                yield MoveResult(row.volume.id, source, None, row.volume.size_gb, _outcome(result), f"{why}: {result}")

    def _still_there(self, volume_id: str, source: str, target: str | None) -> VolumeRow | str:
        """The volume, or why it is not to be moved."""
        # An interrupted move of it may have gone to any pool.
        self._reconciler.unblock(volume_id)
        if (row := self._db.read(volumes.get, volume_id)) is None:
            return "it no longer exists"
        if row.volume.pool != source:
            return "it is there already" if row.volume.pool == target else f"it has left {source}"
        return "it is in the trash; purge it, or undelete it so that it can move" if row.volume.trashed_at else row

    def _why_outdated(self, volume: Volume, plan: Plan, move: values.Move) -> str | None:
        from capacity.rebalance.recheck import still_helps

        if volume.size_bytes != move.size_bytes:
            return "its size has changed since the plan was made"
        self._follow_ups.catch_up()
        written = None
        if "allocated" in plan.thresholds:
            with suppress(BackendError, OutcomeUnknown):
                written = self._written.measure_one(move.source, str(volume.backend_name), None, timeouts=1)
        states = {pool.name: pool for pool in self._cache.states()}
        if not still_helps(states, plan, move, written, volume.written_bytes or 0):
            return "the pools have changed, and this move would no longer even them out"
        return None


def _outcome(error: CapacityError) -> Literal["skipped", "failed"]:
    """Without the ledger, no other move could be made either."""
    if isinstance(error, LedgerError):
        raise error
    refused = VolumeInUse, NoValidPool, Conflict, InvalidRequest, NotFound, QuotaExceeded
    return "skipped" if isinstance(error, refused) else "failed"


def _tied(found: Sequence[Volume], partners: Mapping[str, Mapping[str, bool]]) -> Iterator[list[Volume]]:
    """In groups that must share a pool, directly or through each other. Most are of one."""
    left = {volume.id: volume for volume in found}
    for volume in (each for each in found if each.id in left):
        group = [left.pop(volume.id)]
        for member in group:
            group += [left.pop(key) for key, tied in partners.get(member.id, {}).items() if tied and key in left]
        yield group
