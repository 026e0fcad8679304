"""A live move that its caller mirrors: begin, and then commit or abort. Once handed over, nothing here is resumed.

Commit and abort are also how an operator ends a hypervisor's move that `reconcile` can't.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from capacity.backends import calls, passes
from capacity.errors import BackendError, Conflict, InvalidRequest, OutcomeUnknown, VmNotRunning
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.mirror_targets import MirrorTargets
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.flows.common.targets import Moving, Targets, Wanted
from capacity.flows.live_move import LiveMoveResumer
from capacity.flows.move import MoveResumer
from capacity.ledger import affinity, claims, lifecycle, live_moves, volumes
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.database import Database
from capacity.model import Move, Volume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import MIRRORED, ClaimState
from capacity.pools.storage import Storage

LOG = logging.getLogger(__name__)


class Ending(NamedTuple):
    #: The caller knows that the copy to be removed is closed, where its driver can't tell.
    assume_idle: bool
    #: Go on past a check that can't be made, or a target that seems to lack the data.
    force: bool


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

    def begin(self, wanted: Wanted, split: bool) -> Move:
        """With `split`, it may go ahead of the volumes that it must share a pool with."""
        if self._targets.is_there(wanted):
            raise InvalidRequest(f"volume {wanted.row.volume.id} is on {wanted.target} already")
        moving = self._mirror_targets.check(wanted, by_hypervisor=False)
        if self._live.find(moving.source) is None:
            # The move could only be committed, and the empty target would become the volume.
            raise BackendError(f"{moving.source.backend_name} is not on {moving.source.pool}; see `capacity audit`")
        # If a driver's doubt would refuse the commit, it must do so before the caller's VM has switched.
        # It may get no answer, as while libvirt owns the VM's file, and have one by then.
        with suppress(BackendError, OutcomeUnknown):
            self._storage.call(calls.IS_IN_USE, moving.source)
        if split:
            tied = self._db.read(affinity.of_volume, wanted.row.volume.id).same_pool_as
            rows = (self._db.read(volumes.get, each) for each in tied)
            moving = moving.along_with(row.volume.id for row in rows if row and row.volume.pool == moving.source.pool)
        return self._targets.until_room([moving], self._flow)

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

    def commit(self, move_id: str, tenant: str | None, how: Ending) -> Volume:
        with self._runs.begin() as run:
            target = self._db.read(live_moves.find, move_id, tenant)
            if target.state in MIRRORED:
                with suppress(Superseded):
                    self._commit(run, target, how)
            elif live_moves.was_checked(target):
                self._retry_removal(run, target, how)
            target = self._db.read(live_moves.find, move_id, tenant)
        if not live_moves.was_committed(target):
            raise _not_open(target)
        return self._db.read(volumes.require, str(target.volume_id)).volume

    def _commit(self, run: Run, target: ClaimRow, how: Ending) -> None:
        source = self._source(run, target)
        if (found := self._live.find(target)) is None:
            raise Conflict(f"the target of move {target.id} is not on {target.pool}, so the move can only be aborted")
        # Where no tag can show that the mirror had got ready, only the ledger's state does.
        unproven = target.state is ClaimState.MIRRORING and not self._storage.can_mark(target)
        incomplete, target, checked = UNFINISHED_TAG in found.tags or unproven, self._take(run, target), False
        with _unless_forced(how.force):
            if self._live.find(source):
                self._require_closed(source, target, how)
                incomplete = incomplete or self._was_never_filled(source, target)
                if how.force or not incomplete:
                    if incomplete and live_moves.has_vm(target):
                        # Otherwise, after a crash, `reconcile` would go by the tag and remove the VM's own disk.
                        self._db.write(claims.swap, target, target.state, run.owner.lease_s, disputed=True)
                    self._point_vm_at(run, target, old=source, new=target)
            checked = True
        if incomplete and not how.force:
            raise Conflict(f"the target of move {target.id} lacks the volume's data; if that is as meant, use --force")
        if UNFINISHED_TAG in found.tags:
            target = self._storage.write_tags(target)
        # Nothing shows `reconcile` that the caller's VM stays off the source, so only a commit removes that.
        self._live.switch(source, target, run.owner, disputed=True, checked=checked)

    def _was_never_filled(self, source: ClaimRow, target: ClaimRow) -> bool:
        """A commit with no mirror before it would delete the only data."""
        old, new = self._storage.locate(source), self._storage.locate(target)
        readable = old.backend.supports(calls.OPEN) and new.backend.supports(calls.OPEN)
        return readable and passes.is_blank(new) and not passes.is_blank(old)

    def abort(self, move_id: str, tenant: str | None, how: Ending) -> None:
        with self._runs.begin() as run:
            target = self._db.read(live_moves.find, move_id, tenant)
            with suppress(Superseded):
                if target.state in MIRRORED:
                    self._abort(run, target, how)
                elif not live_moves.was_committed(target):
                    self._retry_removal(run, target, how)
            target = self._db.read(live_moves.find, move_id, tenant)
        if target.state in MIRRORED or live_moves.was_committed(target):
            raise _not_open(target)

    def _abort(self, run: Run, target: ClaimRow, how: Ending) -> None:
        source, target, may_go = self._source(run, target), self._take(run, target), False
        with _unless_forced(how.force):
            if found := self._live.find(target):
                if self._live.find(source) is None:
                    raise Conflict(
                        f"the source of move {target.id} is not on {source.pool}, so it can only be committed"
                    )
                self._cancel_mirror(run, source, target)
                self._require_closed(target, target, how)
                self._point_vm_at(run, target, old=target, new=source)
            # One that isn't listed may turn up again, with the VM's last writes.
            may_go = bool(found) or target.state is ClaimState.MIRRORING
        run.report_on(target.pool)
        if not may_go:
            self._db.write(live_moves.abandon, target, run.owner)
            return
        garbage = self._db.write(lifecycle.mark_for_cleanup, target, run.owner, "it was aborted", False)
        with engine.best_effort(f"the target of move {target.id}"):
            self._cleanup.resume(garbage, run.owner)

    def _source(self, run: Run, target: ClaimRow) -> ClaimRow:
        if target.in_progress:
            raise _not_open(target)
        run.slot.take(target.backend)
        return self._live.source_of(target)

    def _take(self, run: Run, target: ClaimRow) -> ClaimRow:
        return self._db.write(claims.take_over, target, run.owner) if target.state.rule.leased else target

    def _require_closed(self, copy: ClaimRow, target: ClaimRow, how: Ending) -> None:
        """Where the driver can't tell, that takes the caller's word, or the hypervisor's in a move of its own."""
        self._storage.locate(copy).require_unused(how.assume_idle or self._vm_is_known(target))

    def _vm_is_known(self, target: ClaimRow) -> bool:
        """A VM that the hypervisor doesn't have may be running on another host."""
        if live_moves.has_vm(target):
            with suppress(VmNotRunning), self._live.vm_of(target):
                return True
        return False

    def _cancel_mirror(self, run: Run, source: ClaimRow, target: ClaimRow) -> None:
        if live_moves.has_vm(target):
            with suppress(VmNotRunning), self._live.vm_of(target) as vm:
                vm.cancel_mirror(self._live.info(source, run.owner), self._live.info(target, run.owner))

    def _point_vm_at(self, run: Run, target: ClaimRow, old: ClaimRow, new: ClaimRow) -> None:
        """A VM that has stopped in a hypervisor's move may be defined on either copy."""
        if live_moves.has_vm(target):
            with suppress(VmNotRunning), self._live.vm_of(target) as vm:
                old_info, new_info = self._live.info(old, run.owner), self._live.info(new, run.owner)
                with suppress(VmNotRunning):
                    if vm.disk(old_info):
                        raise Conflict(f"the VM has {old.backend_name} on {old.pool} open, so that can't be removed")
                vm.redefine(old_info, new_info)

    def _retry_removal(self, run: Run, target: ClaimRow, how: Ending) -> None:
        """Remove the copy that an earlier commit or abort gave up, and failed to remove."""
        for claim in self._db.read(claims.of_volume, str(target.volume_id)):
            replaced = claim.state is ClaimState.RETIRING and claim.mark == target.id
            if claim.expired and (replaced or (claim.id, claim.state) == (target.id, ClaimState.CLEANUP)):
                run.slot.take(claim.backend)
                run.report_on(claim.pool)
                try:
                    self._require_closed(claim, target, how)
                except (BackendError, OutcomeUnknown):
                    # A copy that has gone can't be asked about, and only its claim is left.
                    if self._live.find(claim):
                        raise
                with engine.best_effort(f"{claim.backend_name} on {claim.pool}"):
                    taken = self._db.write(claims.take_over, claim, run.owner)
                    if replaced:
                        self._moving.remove_source(taken, run.owner, asked=True)
                    else:
                        self._cleanup.resume(taken, run.owner)


@contextmanager
def _unless_forced(force: bool) -> Iterator[None]:
    """For checks that need a backend or the hypervisor, which may be gone for good."""
    try:
        yield
    except (BackendError, OutcomeUnknown, InvalidRequest) as error:
        if not force:
            raise type(error)(f"{error}; to end the move without removing anything, use --force") from error
        LOG.warning("%s; so the other copy is kept, and the VM's definition may still name it", error)


def _not_open(target: ClaimRow) -> Conflict:
    if target.state in MIRRORED:
        return Conflict(f"another process is at work on move {target.id}")
    return Conflict(f"move {target.id} has been {'committed' if live_moves.was_committed(target) else 'aborted'}")
