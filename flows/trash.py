"""The trash: a delete that only marks the volume, an undelete that clears the mark, and the purge that needs it."""

from dataclasses import dataclass

from capacity import actors
from capacity.backends import calls
from capacity.config.values import Config
from capacity.errors import BackendError, Conflict, NotFound
from capacity.flows.common import engine
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.flows.delete import Delete, DeleteResumer
from capacity.ledger import claims, dependants, lifecycle, trash, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.lifecycle import Deletion
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import BackendVolume, Status, Volume
from capacity.model.backend import FULL_BECAUSE, TRASHED_TAG
from capacity.model.states import ClaimState, Operation
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Chore, Reconciler, Resumer


@dataclass(eq=False, repr=False)
class Trash:
    _config: Config
    _db: Database
    _storage: Storage
    _runs: Runs
    _reconciler: Reconciler
    _delete: Delete
    _resumer: "TrashResumer"

    def delete(self, row: VolumeRow, asked: Deletion) -> None:
        """To the trash if there is one, and if the volume has data and no delete for good has begun."""
        retention_s = self._config.conf.delete_retention
        # In a ledger from a backup, a create may have been finished long ago.
        if retention_s and row.operation is Operation.CREATE and self._reconciler.unblock(row.volume.id):
            row = self._db.read(volumes.require, row.volume.id)
        if not retention_s or row.claim_id is None or row.operation in (Operation.CREATE, Operation.DELETE):
            self._delete.run(row, asked)
            return
        steps = [Step(self._begin, provides="claim"), Step(self._mark), Step(self._confirm)]
        try:
            with self._runs.begin() as run:
                claim = self._db.read(claims.get, row.claim_id)
                if row.operation is Operation.TRASH or claim is None:
                    raise Superseded
                self._db.read(dependants.require_deletable, row, asked.cascade, asked.tenant)
                run.slot.take(claim.backend)
                found = self._storage.searched(claim)
                if found or not self._storage.supports(calls.LIST, claim):
                    self._check(claim, found)
                    engine.run("trash", steps, run=run, row=row, asked=asked, found=found)
                    self._keep_within_cap(run, row.volume)
                    return
                # A move or a revert may have given it another copy since its row was read.
                if (now := self._db.read(volumes.get, row.volume.id)) is None or now.claim_id != claim.id:
                    raise Superseded
        except Superseded:
            volume = self._reconciler.wait(row.volume.id, lambda volume: volume.status is Status.DELETING)
            if volume and not volume.trashed_at:
                raise Conflict(f"volume {volume.id} was changed while it was being deleted, and stays") from None
            return
        # It is gone from the backend. Its snapshots may be all that is left, so they are not purged unasked.
        self._delete.run(row, asked._replace(cascade=False))

    def _check(self, claim: ClaimRow, found: BackendVolume | None) -> None:
        if found and self._storage.is_foreign(claim, found):
            raise BackendError(f"{claim.backend_name} on {claim.pool} is someone else's now; see `capacity audit`")
        self._storage.locate(claim).raise_if_in_use()

    def _begin(self, run: Run, row: VolumeRow, asked: Deletion) -> ClaimRow:
        return self._db.write(trash.begin, row, run.owner, asked)

    def _mark(self, claim: ClaimRow, found: BackendVolume | None) -> None:
        if not self._storage.can_mark(claim):
            return
        try:
            self._storage.mark(claim, found, {TRASHED_TAG: claim.mark})
        except BackendError:
            # A full pool may take no tags, and must still be emptied. Unmarked, the volume is purged only by hand.
            if FULL_BECAUSE not in self._storage.fresh_pool(claim).capabilities:
                raise

    def _confirm(self, claim: ClaimRow) -> None:
        try:
            self._db.write(trash.confirm, claim, self._config.conf.delete_retention)
        except Superseded:
            # The delete may have been called off before its mark landed.
            now = self._db.read(claims.get, claim.id)
            if now and now.state is ClaimState.ACTIVE and now.mark is None:
                self._resumer.clear_mark(now)
            raise

    def _keep_within_cap(self, run: Run, newest: Volume) -> None:
        for claim in self._db.read(trash.over_the_cap, newest.tenant, newest.id):
            actor = f"the trash's cap, after a delete by {actors.current()}"
            with engine.best_effort(f"the purge of {claim.volume_id}"), actors.acting_as(actor):
                run.slot.take(claim.backend)
                run.report_on(claim.pool)
                self._resumer.purge(claim, run.owner)

    def undelete(self, row: VolumeRow) -> Volume:
        steps = [
            Step(self._begin_undelete, provides="claim", revert=self._back_to_the_trash),
            Step(self._resumer.finish_undelete, provides="volume"),
        ]
        try:
            with self._runs.begin() as run:
                if row.operation:
                    raise volumes.busy(row.volume, "undeleted")
                claim = claim_of(self._db, row)
                run.slot.take(claim.backend)
                # A backend that is down should refuse it before anything has changed.
                self._storage.locate(claim)
                volume: Volume = engine.run("undelete", steps, run=run, volume_id=row.volume.id)
                return volume
        except Superseded:
            self._reconciler.wait(row.volume.id, lambda volume: volume.status is Status.TRASHED)
            return self._db.read(volumes.find, row.volume.id, None, False).volume

    def _begin_undelete(self, run: Run, volume_id: str) -> ClaimRow:
        return self._db.write(trash.begin_undelete, volume_id, run.owner)

    def _back_to_the_trash(self, result: ClaimRow | None, error: Exception) -> None:
        """A full backend may refuse new tags. If the undelete then stayed open, the volume couldn't be purged."""
        if result and isinstance(error, BackendError):
            with engine.best_effort(f"the failed undelete of {result.volume_id}"):
                self._db.write(trash.cancel_undelete, result)

    def purge(self, row: VolumeRow) -> None:
        """The caller has asked for it, so it needs no mark on the backend."""
        if (claim := self._db.read(claims.get, row.claim_id)) is None or claim.mark is None:
            raise volumes.not_found(row.volume.id, Among.TRASH)
        self._delete.run(row, Deletion(cascade=True, trashed_by=claim.mark))


@dataclass(eq=False, repr=False)
class TrashResumer(Resumer, Chore):
    _config: Config
    _db: Database
    _storage: Storage
    _deleting: DeleteResumer

    repair = "purge a volume from the trash"

    def due(self) -> list[ClaimRow]:
        return self._db.read(trash.due, self._config.conf.delete_retention)

    def do(self, claim: ClaimRow, owner: Owner) -> str | None:
        if not self._storage.can_mark(claim):
            return "leave a volume in the trash, for you to purge"
        self.purge(claim, owner)
        return None

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        if claim.state is ClaimState.UNDELETING:
            self.finish_undelete(claim)
        elif self._is_marked(claim, self._storage.listed(claim)):
            self._db.write(trash.confirm, claim, self._config.conf.delete_retention)
        else:
            self._db.write(lifecycle.end_on_own_claim, claim)
            return "keep a volume whose delete was interrupted"
        return None

    def finish_undelete(self, claim: ClaimRow) -> Volume:
        """The mark goes first, so that a ledger from before now can't purge the volume once it is back in use."""
        self.clear_mark(claim)
        return self._db.write(trash.confirm_undelete, claim)

    def clear_mark(self, claim: ClaimRow) -> None:
        found = self._storage.listed(claim)
        if found and TRASHED_TAG in found.tags and not self._storage.is_foreign(claim, found):
            self._storage.mark(claim, found, {TRASHED_TAG: None})

    def purge(self, claim: ClaimRow, owner: Owner) -> None:
        """Nobody has asked for this purge, so it needs the backend to show that this very delete still stands."""
        if not self._is_marked(claim, self._storage.listed(claim)):
            raise BackendError(
                f"{claim.backend_name} on {claim.pool} lacks its trash mark, and is kept; see `capacity audit`"
            )
        self._storage.locate(claim).raise_if_in_use()
        volume_id, asked = str(claim.volume_id), Deletion(cascade=True, trashed_by=claim.mark)
        try:
            deleting = self._db.write(lifecycle.begin_delete, volume_id, owner, asked)
        except (Conflict, NotFound):
            raise Superseded from None
        assert deleting
        self._deleting.release(volume_id, deleting, self._deleting.delete_or_restore(deleting, owner, known_idle=True))

    def _is_marked(self, claim: ClaimRow, found: BackendVolume | None) -> bool:
        return bool(found and found.tags.get(TRASHED_TAG) == claim.mark and not self._storage.is_foreign(claim, found))
