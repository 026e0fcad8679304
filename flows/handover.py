"""A live move that its caller mirrors: begin, and then commit or abort. Once handed over, nothing here is resumed.

Commit and abort are also how an operator ends a hypervisor's move that `reconcile` can't.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from capacity.backends import calls, copying, tags
from capacity.errors import BackendError, Conflict, InvalidRequest, OutcomeUnknown, VmNotRunning
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.mirror_targets import MirrorTargets
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.flows.common.targets import Moving, Targets, Wanted
from capacity.flows.live_move import LiveMoveResumer
from capacity.flows.move import MoveResumer
from capacity.ledger import claims, lifecycle, live_moves, volumes
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.database import Database
from capacity.model import Move, Volume
from capacity.model.states import MIRRORED, ClaimState
from capacity.pools.storage import Storage


@dataclass(eq=False, repr=False)
class Handover:
    _db: Database
    _storage: Storage
    _runs: Runs
    _targets: Targets
    _mirror_targets: MirrorTargets
    _cleanup: Cleanup
    _moving: MoveResumer
    _live: LiveMoveResumer

    def begin(self, wanted: Wanted) -> Move:
        if self._targets.is_there(wanted):
            raise InvalidRequest(f"volume {wanted.row.volume.id} is on {wanted.target} already")
        return self._targets.until_room([self._mirror_targets.check(wanted, by_hypervisor=False)], self._flow)

    def _flow(self, members: Sequence[Moving]) -> Move:
        steps = [*self._mirror_targets.steps(), Step(self._hand_over, provides="move")]
        with self._runs.begin() as run:
            move: Move = engine.run("begin move", steps, run=run, moving=members[0])
        return move

    def _hand_over(self, run: Run, moving: Moving, target: ClaimRow) -> Move:
        info = self._live.info(target, run.owner)
        # The caller pivots without a word, so from now on no tag may say that this copy is not the volume.
        handed = self._live.hand_over(self._storage.write_tags(target), run.owner)
        return replace(live_moves.record(handed, moving.source.pool), connection_info=dict(info))

    def commit(self, move_id: str, tenant: str | None, force: bool) -> Volume:
        with self._runs.begin() as run:
            target = self._db.read(live_moves.find, move_id, tenant)
            if target.state in MIRRORED:
                with suppress(Superseded):
                    self._commit(run, target, force)
            elif live_moves.was_committed(target):
                self._retry_removal(run, target)
            target = self._db.read(live_moves.find, move_id, tenant)
        if not live_moves.was_committed(target):
            raise _not_open(target)
        return self._db.read(volumes.require, str(target.volume_id)).volume

    def _commit(self, run: Run, target: ClaimRow, force: bool) -> None:
        source = self._source(run, target)
        if (found := self._live.find(target)) is None:
            raise Conflict(f"the target of move {target.id} is not on {target.pool}, so the move can only be aborted")
        has_source = False
        with _unless_forced(force):
            if has_source := self._live.find(source) is not None:
                self._storage.locate(source).require_unused()
        if not force and (tags.UNFINISHED in found.tags or (has_source and self._was_never_filled(source, target))):
            raise Conflict(f"the target of move {target.id} lacks the volume's data; if that is as meant, use --force")
        target = self._take(run, target)
        if tags.UNFINISHED in found.tags:
            target = self._storage.write_tags(target)
        if has_source:
            self._redefine(run, target, source, target, force)
        self._live.switch(source, target, run.owner)

    def _was_never_filled(self, source: ClaimRow, target: ClaimRow) -> bool:
        """A commit with no mirror before it would delete the only data."""
        old, new = self._storage.locate(source), self._storage.locate(target)
        readable = old.backend.supports(calls.OPEN) and new.backend.supports(calls.OPEN)
        return readable and copying.is_blank(new) and not copying.is_blank(old)

    def abort(self, move_id: str, tenant: str | None, force: bool) -> None:
        with self._runs.begin() as run:
            target = self._db.read(live_moves.find, move_id, tenant)
            with suppress(Superseded):
                if target.state in MIRRORED:
                    self._abort(run, target, force)
                elif not live_moves.was_committed(target):
                    self._retry_removal(run, target)
            target = self._db.read(live_moves.find, move_id, tenant)
        if target.state in MIRRORED or live_moves.was_committed(target):
            raise _not_open(target)

    def _abort(self, run: Run, target: ClaimRow, force: bool) -> None:
        source, has_target = self._source(run, target), False
        with _unless_forced(force):
            if has_target := self._live.find(target) is not None:
                self._storage.locate(target).require_unused()
                if self._live.find(source) is None:
                    raise Conflict(
                        f"the source of move {target.id} is not on {source.pool}, so it can only be committed"
                    )
        target = self._take(run, target)
        if has_target:
            self._redefine(run, target, target, source, force)
        garbage = self._db.write(lifecycle.mark_for_cleanup, target, run.owner, "it was aborted", False)
        run.report_on(target.pool)
        with engine.best_effort(f"the target of move {target.id}"):
            self._cleanup.resume(garbage, run.owner)

    def _source(self, run: Run, target: ClaimRow) -> ClaimRow:
        if target.in_progress:
            raise _not_open(target)
        run.slot.take(target.backend)
        return self._live.source_of(target)

    def _take(self, run: Run, target: ClaimRow) -> ClaimRow:
        return self._db.write(claims.take_over, target, run.owner) if target.state.rule.leased else target

    def _redefine(self, run: Run, target: ClaimRow, old: ClaimRow, new: ClaimRow, force: bool) -> None:
        """A VM that has stopped in a hypervisor's move may be defined on either copy."""
        if "holder" in (target.mirror or {}):
            with _unless_forced(force), suppress(VmNotRunning), self._live.vm_of(target) as vm:
                old_info, new_info = self._live.info(old, run.owner), self._live.info(new, run.owner)
                with suppress(VmNotRunning):
                    # Not every driver can tell that a copy is open.
                    if vm.disk(old_info) or vm.mirror(new_info, old_info):
                        raise Conflict(f"the VM has {old.backend_name} on {old.pool} open, so that can't be removed")
                vm.redefine(old_info, new_info)

    def _retry_removal(self, run: Run, target: ClaimRow) -> None:
        """Of the copy that an earlier commit or abort gave up, and failed to remove."""
        for claim in self._db.read(claims.of_volume, str(target.volume_id)):
            replaced = claim.state is ClaimState.RETIRING and claim.mark == target.id
            if claim.expired and (replaced or (claim.id, claim.state) == (target.id, ClaimState.CLEANUP)):
                run.slot.take(claim.backend)
                run.report_on(claim.pool)
                with engine.best_effort(f"{claim.backend_name} on {claim.pool}"):
                    taken = self._db.write(claims.take_over, claim, run.owner)
                    (self._moving if replaced else self._cleanup).resume(taken, run.owner)


@contextmanager
def _unless_forced(force: bool) -> Iterator[None]:
    """For a check that needs a backend or the hypervisor, which may be gone for good."""
    try:
        yield
    except (BackendError, OutcomeUnknown) as error:
        if not force:
            raise type(error)(f"{error}; to go on without that check, use --force") from error


def _not_open(target: ClaimRow) -> Conflict:
    if target.state in MIRRORED:
        return Conflict(f"another process is at work on move {target.id}")
    return Conflict(f"move {target.id} has been {'committed' if live_moves.was_committed(target) else 'aborted'}")
