"""Revert: give a volume a snapshot's data. It is the one operation that overwrites a volume that is on record.

So it rests on a mark on the backend, which permits one revert and is taken off by it. A call that comes late finds no
mark and does nothing, and `reconcile` finishes only a revert whose mark it finds.
"""

from dataclasses import dataclass

from capacity.backends import calls
from capacity.errors import BackendError, Conflict, InvalidRequest, LedgerError, VolumeInUse
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.ledger import claims, dependants, reverts, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import REVERT_TAG, BackendVolume, Snapshot, Volume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimKind, ClaimState, Operation
from capacity.placement.request import ClaimRequest, Source
from capacity.pools.copier import Copier, Progress
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer


@dataclass(eq=False, repr=False)
class Revert:
    _db: Database
    _storage: Storage
    _copier: Copier
    _runs: Runs
    _claimer: Claimer
    _resumer: "RevertResumer"

    def run(self, row: VolumeRow, snapshot: VolumeRow, assume_idle: bool, progress: Progress | None) -> Volume:
        volume = row.volume
        if not isinstance(snapshot.volume, Snapshot) or snapshot.volume.volume_id != volume.id:
            raise InvalidRequest(f"snapshot {snapshot.volume.id} is not of volume {volume.id}")
        volumes.require_unprotected(volume, "reverted")
        volumes.require_idle(volume, Operation.REVERT)
        dependants.require_readable(snapshot.volume, "reverted to")
        if snapshot.volume.pool != volume.pool or snapshot.volume.size_bytes > volume.size_bytes:
            raise Conflict(
                f"volume {volume.id} has left its snapshot's pool, or has shrunk; clone the snapshot instead"
            )
        steps = [
            Step(self._begin, provides="claim", revert=self._call_off),
            Step(self._prepare_source, provides="source"),
            Step(self._permit, provides="permitted"),
        ]
        try:
            with self._runs.begin() as run:
                wanted = self._check(run, row, snapshot, assume_idle)
                claim, source = engine.run("revert", steps, run=run, row=row, wanted=wanted, progress=progress)
                # Nothing is undone from here on, unless the driver says that it has touched nothing.
                self._resumer.finish(claim, source, run.owner, first_try=True)
        except Superseded:
            raise Conflict(
                f"the revert of volume {volume.id} stalled past its lease, and was taken over: the volume is wholly "
                "as it was, or wholly the snapshot"
            ) from None
        return self._db.read(volumes.require, volume.id).volume

    def _check(self, run: Run, row: VolumeRow, snapshot: VolumeRow, assume_idle: bool) -> Source:
        claim, source = claim_of(self._db, row), claim_of(self._db, snapshot)
        run.slot.take(claim.backend)
        self._storage.locate(claim).require_unused(assume_idle)
        has_snapshots = self._storage.supports(calls.SNAPSHOT, claim)
        # A copy could take the volume's place, but the storage's own snapshots would still depend on the old one.
        if has_snapshots and not self._resumer.in_place(claim):
            raise InvalidRequest(
                f"{claim.pool} has snapshots of its own, but its driver can't revert; clone the snapshot instead",
                public="The storage can't revert. Make a volume from the snapshot instead.",
            )
        native = has_snapshots and "origin" in source.spec
        if not native and (reason := self._copier.no_copy_from(source)):
            raise InvalidRequest(f"{claim.pool} can't revert, or copy: {reason}", public="The storage can't revert.")
        return Source(snapshot, source, native)

    def _begin(self, run: Run, row: VolumeRow, wanted: Source) -> ClaimRow:
        in_place = self._resumer.in_place(wanted.claim)
        claim = self._db.write(reverts.begin, row.volume.id, wanted.row, run.owner, in_place)
        run.report_on(claim.pool)
        return claim

    def _call_off(self, run: Run, result: ClaimRow | None, error: Exception) -> None:
        if result and not isinstance(error, LedgerError):
            with engine.best_effort(f"the failed revert of {result.volume_id}"):
                try:
                    self._db.write(reverts.call_off, result, run.owner)
                finally:
                    # Even if it was taken over: the mark may have landed only after that.
                    self._resumer.clear_mark(result)
                self._resumer.end(result, run.owner, reverted=False)

    def _prepare_source(self, run: Run, claim: ClaimRow, wanted: Source, progress: Progress | None) -> ClaimRow:
        """The snapshot itself, or a scratch copy of it that can take the volume's place."""
        if wanted.native:
            return wanted.claim
        asked = ClaimRequest.beside(
            wanted, claim.size_bytes, claim.tenant, ClaimState.SCRATCH, ClaimKind.VOLUME, claim.volume_id
        )
        request = asked.request._replace(extra_specs=claim.spec.get("extra_specs", {}))
        scratch = self._claimer.place([asked._replace(request=request, mark=claim.mark)], run.owner)[0].claim
        return self._copier.fill(wanted.claim, scratch, run.owner, progress, self._claimer.look_again)

    def _permit(self, run: Run, claim: ClaimRow, source: ClaimRow) -> tuple[ClaimRow, ClaimRow]:
        if not self._resumer.in_place(claim):
            self._storage.locate(claim).require_unused()
            return claim, source
        found = self._storage.listed(claim)
        # The copy may have outlasted the lease. An owner that was taken over must not replace a later revert's mark.
        self._db.write(claims.swap, claim, claim.state, run.owner.lease_s)
        self._storage.mark(claim, found, {REVERT_TAG: claim.mark})
        self._db.write(reverts.permit, claim, source, run.owner)
        return claim, source


@dataclass(eq=False, repr=False)
class RevertResumer(Resumer):
    """The steps after the mark, which the flow and `reconcile` share. Any of them may be repeated."""

    _db: Database
    _storage: Storage
    _cleanup: Cleanup

    def in_place(self, claim: ClaimRow) -> bool:
        """Otherwise the scratch copy becomes the volume, under its own name."""
        return self._storage.supports(calls.REVERT, claim) and self._storage.can_mark(claim)

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        if not claim.disputed:
            if not self.in_place(claim):
                return None if self._resume_switch(claim, owner) else "undo a revert"
            source = self._db.read(claims.get, claim.parent_id)
            if source and ("origin" in source.spec or source.state is ClaimState.SCRATCH):
                self._db.write(reverts.permit, claim, source, owner)
                return None if self.finish(claim, source, owner, first_try=False) else "end a revert"
        self.clear_mark(claim)
        self.end(claim, owner, reverted=False)
        return "undo a revert"

    def finish(self, claim: ClaimRow, source: ClaimRow, owner: Owner, first_try: bool) -> bool:
        """Returns whether this call has reverted it."""
        if not self.in_place(claim):
            self._switch(claim, self._storage.write_tags(source), owner)
            return True
        try:
            reverted = self._storage.revert(claim, source)
        except (VolumeInUse, InvalidRequest, BackendError) as error:
            # After an earlier try, or a failure, it may be half done. Only without a source can it never be finished.
            untouched = first_try and not isinstance(error, BackendError)
            if untouched or (self._storage.listed(source) is None and self._marked(claim)):
                self._db.write(reverts.call_off, claim, owner)
                self.clear_mark(claim)
                self.end(claim, owner, reverted=False)
            raise
        self.end(claim, owner, reverted, was_done=not first_try)
        if first_try and not reverted:
            raise BackendError(f"{claim.backend_name} on {claim.pool} had lost the mark of this revert; try again")
        return reverted

    def clear_mark(self, claim: ClaimRow) -> None:
        if found := self._marked(claim):
            self._storage.mark(claim, found, {REVERT_TAG: None})

    def _marked(self, claim: ClaimRow) -> BackendVolume | None:
        found = self._storage.listed(claim)
        return found if found and found.tags.get(REVERT_TAG) == claim.mark else None

    def end(
        self, claim: ClaimRow, owner: Owner, reverted: bool, keep_scratch: bool = False, was_done: bool = False
    ) -> None:
        self._db.write(reverts.end, claim, owner, reverted, keep_scratch, was_done)
        self._clean_up(claim, owner)

    def _resume_switch(self, claim: ClaimRow, owner: Owner) -> bool:
        """In a ledger from a backup, a finished scratch copy may have been the volume for a long time."""
        scratch = self._db.read(reverts.scratch_of, claim)
        found = self._storage.listed(scratch) if scratch else None
        marks = self._storage.can_mark(claim)
        if scratch and found and (UNFINISHED_TAG not in found.tags if marks else not self._storage.searched(claim)):
            self._switch(claim, scratch._replace(location=found.location), owner)
            return True
        may_be_there = found or not self._storage.supports(calls.LIST, claim)
        self.end(claim, owner, False, keep_scratch=bool(scratch and scratch.disputed and may_be_there and not marks))
        return False

    def _switch(self, claim: ClaimRow, scratch: ClaimRow, owner: Owner) -> None:
        self._db.write(reverts.switch, claim, scratch, owner)
        self._clean_up(claim, owner)

    def _clean_up(self, claim: ClaimRow, owner: Owner) -> None:
        for left in self._db.read(claims.of_volume, str(claim.volume_id)):
            if left.state is ClaimState.CLEANUP and left.owner == owner.token:
                with engine.best_effort(f"the cleanup of {left.backend_name} on {left.pool}"):
                    self._cleanup.resume(left, owner)
