"""Move an idle volume: claim the target, fence the source, claim its data, create, copy, verify, switch, remove."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from capacity.backends import calls, passes
from capacity.backends.remote import RemoteBackend
from capacity.errors import BackendError, CapacityError, OutcomeUnknown, VolumeInUse, describe
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.runs import Run
from capacity.flows.common.steps import Step
from capacity.flows.common.targets import Moving, Targets, Wanted, Way
from capacity.flows.delete import DeleteResumer
from capacity.ledger import claims, connections, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.lifecycle import Switch
from capacity.model import CLAIM_TAG, BackendVolume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimState, Operation
from capacity.placement.placer import Placed
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier, Reading
from capacity.pools.inventory import is_resized
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer
from capacity.trace.events import Events

LOG = logging.getLogger(__name__)


class _Retiring(NamedTuple):
    """The source after the switch, and its fence."""

    claim: ClaimRow
    intact: Callable[[], bool] | None


@dataclass(eq=False, repr=False)
class Move(Way):
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _copier: Copier
    _events: Events
    _claimer: Claimer
    _targets: Targets
    _resumer: "MoveResumer"

    def check(self, wanted: Wanted) -> Moving:
        source = self._targets.source_of(wanted.row, Operation.MOVE)
        host = self._cache.record(source.pool).state.bound_host(wanted.row.spec.get("host"))
        moving = self._targets.ask(wanted, source, None if wanted.by_hand else host, self._copier.no_copy_reasons)
        self._storage.locate(source).require_unused(wanted.options.assume_idle)
        return moving

    def claim_data(self, run: Run, moving: Moving, placed: Placed) -> int:
        """It needs no fence: a copy that finds more data than this is given up."""
        return self._claim_data(run, moving, self._reading(moving, placed, None))

    def transfer(self, run: Run, moving: Moving) -> None:
        steps = [
            Step(self._targets.claim, provides="placed", revert=self._targets.give_up),
            Step(self._fence_source, provides="fenced", revert=self._lift_fence),
            Step(self._claim_data, provides="data_bytes"),
            Step(self._create_target, provides="target", revert=self._record_location),
            Step(self._copy, provides="digest"),
            Step(self._verify),
            Step(self._tag_as_finished, provides="finished", revert=self._record_location),
            Step(self._switch, provides="retiring"),
        ]
        with ExitStack() as fence:
            retiring: _Retiring = engine.run("move", steps, run=run, moving=moving, source=moving.source, fence=fence)
            with self._resumer.or_left_for_reconcile(retiring.claim):
                if retiring.intact and retiring.intact():
                    self._resumer.delete_source(retiring.claim, run.owner, fence)
                else:
                    fence.close()
                    self._resumer.remove_source(retiring.claim, run.owner)

    def _fence_source(self, moving: Moving, fence: ExitStack, placed: Placed) -> Reading:
        copy = self._storage.locate(moving.source)
        if moving.placed:
            # It has waited for its turn, perhaps for hours.
            copy.require_unused(moving.wanted.options.assume_idle)
        return self._reading(moving, placed, fence.enter_context(passes.fenced(copy)))

    def _reading(self, moving: Moving, placed: Placed, intact: Callable[[], bool] | None) -> Reading:
        copy, subject = self._storage.locate(moving.source), f"volume {moving.source.volume_id}"
        options = moving.wanted.options
        return Reading(copy, subject, placed.claim, placed.pool, intact, True, options.progress, options.rate_limit_mb)

    def _lift_fence(self, source: ClaimRow, fence: ExitStack) -> None:
        with engine.best_effort(f"the failed move of {source.volume_id}"):
            fence.close()

    def _claim_data(self, run: Run, moving: Moving, fenced: Reading) -> int:
        if moving.data_bytes is not None:
            return moving.data_bytes
        return self._copier.claim_data(fenced, run.owner, self._claimer.look_again)

    def _create_target(self, placed: Placed) -> ClaimRow:
        return self._storage.create(placed.claim)

    def _record_location(self, result: ClaimRow | None) -> None:
        """So that the cleanup can hand it to the driver. Reverts run backward, so the newest location is recorded."""
        if result and result.location is not None:
            with engine.best_effort(f"the failed move of {result.volume_id}"):
                self._db.write(claims.record_location, result)

    def _copy(self, fenced: Reading, target: ClaimRow, data_bytes: int) -> str:
        return self._copier.copy(fenced, target, data_bytes)

    def _verify(self, fenced: Reading, target: ClaimRow, digest: str) -> None:
        self._copier.verify(fenced, target, digest)

    def _tag_as_finished(self, target: ClaimRow) -> ClaimRow:
        """Before the switch, since from then on the target may be the live copy."""
        return self._storage.write_tags(target)

    def _switch(self, run: Run, moving: Moving, fenced: Reading, finished: ClaimRow, digest: str) -> _Retiring:
        fenced.require_no_writer()
        source = moving.source
        how = Switch(self._cache.cached_record(source.pool).state, fenced.pool, bool(moving.wanted.cant_stay), digest)
        retiring = self._db.write(lifecycle.switch, source, finished, run.owner, how)
        run.report_on(source.pool)
        self._events.record("move", finished, source=source.pool)
        return _Retiring(retiring, fenced.intact)


@dataclass(eq=False, repr=False)
class MoveResumer(Resumer):
    """Removes the copy that a move leaves behind, but only when the backend shows that no data goes with it.

    The ledger may be an old backup, in which a move that has long since ended is still under way.
    """

    _db: Database
    _cache: PoolCache
    _storage: Storage
    _cleanup: Cleanup
    _deleting: DeleteResumer

    @contextmanager
    def or_left_for_reconcile(self, source: ClaimRow) -> Iterator[None]:
        """For the source's removal. Nothing is undone after the switch: that is only ever tried again."""
        try:
            yield
        except (CapacityError, Superseded) as error:
            text = "the old copy of %s on %s is left for reconcile: %s"
            LOG.warning(text, source.volume_id, source.pool, describe(error))
            with engine.best_effort(f"the old copy of {source.volume_id}"):
                self._db.write(claims.defer_to_reconcile, source)

    def resume(self, claim: ClaimRow, owner: Owner) -> None:
        (self._remove_target if claim.state is ClaimState.COPYING else self.remove_source)(claim, owner)

    def _remove_target(self, target: ClaimRow, owner: Owner) -> None:
        """Undo a move that was interrupted before its switch."""
        if found := self._find(target):
            source = self._copy_that_stays(target)
            if UNFINISHED_TAG not in found.tags:
                with ExitStack() as fence, self._reading(target, fence):
                    # Without the claim in its tags, or a way to change them, it never was tagged as unfinished.
                    finished = CLAIM_TAG in found.tags and self._storage.supports(calls.ADOPT, target)
                    if self._is_resized(target, found) or not self._is_copy(target, source, finished):
                        self._dispute(target)
        self._cleanup.run(target, owner, None)

    def remove_source(self, source: ClaimRow, owner: Owner, asked: bool = False) -> None:
        """Finish a move whose source may have been written to since the switch. It is `asked` for by a commit."""
        if (found := self._find(source)) is None:
            return self.delete_source(source, owner)
        target = self._copy_that_stays(source)
        if source.mark:
            # After a live move there is nothing to compare it with: its VM wrote to it up to the pivot.
            if (source.disputed and not asked) or self._is_resized(source, found):
                self._dispute(source)
            return self.delete_source(source, owner)
        with ExitStack() as fence:
            with self._reading(source, fence):
                if self._is_resized(source, found):
                    unchanged = False
                elif source.digest:
                    unchanged = passes.digest(self._storage.locate(source), like=source.digest) == source.digest
                else:
                    # Ledger version 0001 dropped the digest once a delete had begun.
                    unchanged = self._is_copy(source, target, finished=True)
                if not unchanged:
                    self._dispute(source)
            return self.delete_source(source, owner, fence)

    def delete_source(self, source: ClaimRow, owner: Owner, fence: ExitStack | None = None) -> None:
        """Only for one that is known to be unchanged, and that `fence` has kept so."""
        try:
            # A message can be held up for any time, so an agent lifts its fence itself, in the call that deletes.
            by_agent = isinstance(self._storage.locate(source).backend, RemoteBackend) and not source.mark
            # A mapping is removed only from a copy that nobody has open, and a fence has it open.
            if fence and (not by_agent or self._db.read(connections.of_copy, source)):
                fence.close()
            space_kept = self._deleting.delete_data(source, owner, known_idle=by_agent)
        except (VolumeInUse, BackendError, OutcomeUnknown) as error:
            # Without a digest, nothing would show later whether whoever has it open has written to it.
            doubt = source.disputed or (bool(source.mark) and isinstance(error, VolumeInUse))
            self._db.write(claims.defer_to_reconcile, source, disputed=doubt)
            raise
        self._db.write(claims.release, source, space_kept)

    def _find(self, claim: ClaimRow) -> BackendVolume | None:
        """What stands under the claim's name. Raises where that can't be known."""
        copy = self._storage.locate(claim)
        if copy.backend.supports(calls.LIST):
            return self._storage.searched(claim)
        passes.require_readable(copy)
        return copy.volume

    def _copy_that_stays(self, claim: ClaimRow) -> ClaimRow:
        """The volume's copy on record, once its backend has shown it to be whole."""
        row = self._db.read(volumes.get, str(claim.volume_id))
        other = self._db.read(claims.get, row and row.claim_id)
        found = self._find(other) if other and other.id != claim.id else None
        if other and found and found.size_bytes < other.size_bytes and claim.state is ClaimState.RETIRING:
            # The target was cut short. Growing it wouldn't bring the data back, so an operator must decide.
            self._db.write(claims.defer_to_reconcile, claim, disputed=True)
        if other and found and found.size_bytes >= other.size_bytes and not self._storage.is_foreign(other, found):
            return other
        if claim.state is ClaimState.RETIRING and self._goes_with_its_volume(claim):
            raise Superseded
        raise BackendError(f"{_named(claim)} may be the only whole copy, and is kept; see `capacity audit`")

    def _goes_with_its_volume(self, source: ClaimRow) -> bool:
        """A delete, which another thread may be finishing, hands a move's source over to cleanup."""
        row, now = self._db.read(volumes.get, str(source.volume_id)), self._db.read(claims.get, source.id)
        return bool(row and row.operation is Operation.DELETE) or now is None or now.state is not source.state

    @contextmanager
    def _reading(self, claim: ClaimRow, fence: ExitStack) -> Iterator[None]:
        """Keep writers out while it is compared, and raise at the end of the block if one came."""
        if claim.disputed:
            raise _disputed(claim)
        copy = self._storage.locate(claim)
        if not copy.backend.supports(calls.OPEN):
            raise BackendError(f"{_named(claim)} must be read first, and its driver has no open_volume")
        intact = fence.enter_context(passes.fenced(copy))
        yield
        if intact and not intact():
            raise VolumeInUse(f"{_named(claim)} was opened while it was being read")

    def _is_resized(self, claim: ClaimRow, found: BackendVolume) -> bool:
        return is_resized(claim, found, self._cache.record(claim.pool))

    def _is_copy(self, part: ClaimRow, whole: ClaimRow, finished: bool) -> bool:
        original = self._storage.locate(whole)
        if not original.backend.supports(calls.OPEN):
            raise BackendError(
                f"{_named(part)} must be compared first, and the driver of {whole.pool} has no open_volume"
            )
        return passes.is_copy(self._storage.locate(part), original, finished)

    def _dispute(self, claim: ClaimRow) -> NoReturn:
        self._db.write(claims.defer_to_reconcile, claim, disputed=True)
        raise _disputed(claim)


def _disputed(claim: ClaimRow) -> BackendError:
    fault = "may have been in use since the move" if claim.mark else "was written to after it was copied"
    return BackendError(f"{_named(claim)} {fault}, and is kept; see `capacity audit`")


def _named(claim: ClaimRow) -> str:
    return f"{claim.backend_name} on {claim.pool}"
