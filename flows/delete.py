"""Delete a volume or a snapshot: mark it, delete its snapshots and then itself on the backend, release its claim."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from capacity.backends import calls, tags
from capacity.errors import (
    AgentIncompatible,
    BackendBusy,
    BackendError,
    BrokerUnavailable,
    CapacityError,
    Conflict,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    VolumeInUse,
)
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.ledger import claims, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.lifecycle import Deletion
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status
from capacity.model.states import ClaimKind, ClaimState
from capacity.pools.connections import Connections
from capacity.pools.inventory import Scanner
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Reconciler, Resumer
from capacity.trace.events import Events

LOG = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Delete:
    _db: Database
    _storage: Storage
    _scanner: Scanner
    _runs: Runs
    _cleanup: Cleanup
    _reconciler: Reconciler
    _resumer: "DeleteResumer"

    def run(self, row: VolumeRow, asked: Deletion) -> None:
        """Nothing is reverted: a failure leaves it `deleting`, unless it was in use and nothing was touched."""
        steps = [
            Step(self._mark, provides="claim"),
            Step(self._delete_on_backend, provides="space_kept"),
            Step(self._release),
        ]
        try:
            with self._runs.begin() as run:
                engine.run(
                    "delete", steps, run=run, volume_id=row.volume.id, asked=asked, idle_claim_id=self._check(run, row)
                )
        except Superseded:
            if volume := self._reconciler.wait(row.volume.id, lambda volume: volume.status is Status.DELETING):
                raise volumes.busy(volume, "deleted") from None
            if row.claim_id and not self._db.read(claims.was_deleted, row.claim_id):
                raise Conflict(f"volume {row.volume.id} was forgotten meanwhile, and its data is still there") from None

    def _check(self, run: Run, row: VolumeRow) -> str | None:
        """Returns the claim's id if its copy was found to be unused.

        It comes before the mark, so that a backup of the ledger seldom holds a delete that was then refused.
        """
        if (claim := self._db.read(claims.get, row.claim_id)) is None:
            return None
        run.slot.take(claim.backend)
        if row.volume.status in (Status.AVAILABLE, Status.TRASHED):
            try:
                copy = self._storage.locate(claim)
                if copy.raise_if_in_use():
                    return claim.id
                if copy.backend.supports(calls.LIST) and not self._storage.listed(claim):
                    # Deleting a name that is gone would succeed, and leave the data wherever it is now.
                    self._scanner.require_nowhere_else(claim)
            except (BrokerUnavailable, AgentIncompatible):
                # The caller is told to try again, and so must find the volume as it was.
                raise
            except (BackendError, OutcomeUnknown):
                pass
        return None

    def _mark(self, run: Run, volume_id: str, asked: Deletion) -> ClaimRow | None:
        return self._db.write(lifecycle.begin_delete, volume_id, run.owner, asked)

    def _delete_on_backend(self, run: Run, volume_id: str, claim: ClaimRow | None, idle_claim_id: str | None) -> bool:
        if claim:
            run.report_on(claim.pool)
            try:
                return self._resumer.delete_or_restore(claim, run.owner, known_idle=idle_claim_id == claim.id)
            except BackendError as error:
                text = f"{error}; the delete is on record, and `reconcile` will finish it"
                raise type(error)(text, public=error.public) from error
        self._resumer.delete_snapshots(volume_id, run.owner)
        self._clean_up_leftovers(run, volume_id)
        return False

    def _release(self, run: Run, volume_id: str, claim: ClaimRow | None, space_kept: bool) -> None:
        # The source of an earlier move goes with the volume.
        if self._resumer.release(volume_id, claim, space_kept):
            with engine.best_effort(f"the old copy of {volume_id}"):
                self._clean_up_leftovers(run, volume_id)

    def _clean_up_leftovers(self, run: Run, volume_id: str) -> None:
        """What failed attempts left. A copy whose create may still land stays until its lease has run out."""
        for claim in self._db.read(claims.of_volume, volume_id):
            if claim.state is ClaimState.CLEANUP and claim.expired:
                with suppress(Superseded, BackendBusy):
                    run.slot.take(claim.backend)
                    run.report_on(claim.pool)
                    self._cleanup.resume(self._db.write(claims.take_over, claim, run.owner), run.owner)


@dataclass(eq=False, repr=False)
class DeleteResumer(Resumer):
    """The steps after the mark, which the flow and `reconcile` share. Any of them may be repeated."""

    _db: Database
    _storage: Storage
    _connections: Connections
    _scanner: Scanner
    _events: Events

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        found = self._storage.listed(claim)
        if found and self._storage.is_another_tenants(claim, found):
            self._db.write(lifecycle.cancel_delete, claim)
            return "keep a volume that is tagged as another tenant's"
        self._storage.require_tagged(claim, found)
        # In a ledger from a backup, the volume may have gone back into use since.
        if found and tags.delete_was_cancelled(found.tags, claim):
            self._db.write(lifecycle.cancel_delete, claim)
            return "keep a volume whose delete was called off"
        if claim.disputed and (found or not self._storage.supports(calls.LIST, claim)):
            raise BackendError(f"the delete of volume {claim.volume_id} may have been called off; see `capacity audit`")
        if not found and self._db.read(volumes.snapshots_of, str(claim.volume_id)):
            # A cascade deletes the volume after its snapshots, so this delete never got that far. It may have been
            # refused, and a revert may have given the volume another name since.
            self._scanner.require_nowhere_else(claim)
        self.release(str(claim.volume_id), claim, self.delete_or_restore(claim, owner))
        return None

    def resume_without_claim(self, row: VolumeRow) -> str | None:
        left = self._db.read(claims.of_volume, row.volume.id), self._db.read(volumes.snapshots_of, row.volume.id)
        if any(left):
            return None
        self.release(row.volume.id, None, space_kept=False)
        return ClaimState.DELETING.rule.repair

    def delete_or_restore(self, claim: ClaimRow, owner: Owner, known_idle: bool = False) -> bool:
        """A volume that turns out to be in use becomes available again. Returns whether the backend keeps its space."""
        try:
            if claim.kind == ClaimKind.VOLUME and (
                snapshots := self._db.read(volumes.snapshots_of, str(claim.volume_id))
            ):
                # All are checked first, or a refused delete would have cost it some of its snapshots.
                known_idle = known_idle or self._storage.locate(claim).raise_if_in_use()
                for each in self._db.read(claims.by_ids, [row.claim_id for row in snapshots if row.claim_id]):
                    self._storage.locate(each).raise_if_in_use()
                self.delete_snapshots(str(claim.volume_id), owner)
            return self.delete_data(claim, owner, known_idle)
        except VolumeInUse:
            if restored := self._db.write(lifecycle.undo_delete, claim):
                mark_cancelled(self._storage, restored)
            raise
        except OutcomeUnknown:
            self._db.write(claims.defer_to_reconcile, claim, owner.lease_s)
            raise

    def delete_snapshots(self, volume_id: str, owner: Owner) -> None:
        """Each is a delete of its own, which begins only while the volume's is still under way."""
        for row in self._db.read(volumes.snapshots_of, volume_id):
            with suppress(NotFound):
                claim = self._db.write(lifecycle.begin_delete, row.volume.id, owner, Deletion(part_of=volume_id))
                self.release(row.volume.id, claim, bool(claim and self.delete_or_restore(claim, owner)))

    def release(self, volume_id: str, claim: ClaimRow | None, space_kept: bool) -> bool:
        """Returns whether that has left a move's source to be cleaned up."""
        left = self._db.write(lifecycle.finish_delete, volume_id, claim, space_kept)
        if claim:
            self._events.record("delete", claim)
        return left

    def delete_data(self, claim: ClaimRow, owner: Owner, known_idle: bool = False) -> bool:
        """Delete a copy that has been the volume, and return whether the backend keeps its space.

        The call is on record in the ledger until it has answered.
        """
        copy = self._storage.locate(claim)
        # Where this can't tell, the driver's delete must itself refuse a volume in use.
        if not known_idle:
            copy.raise_if_in_use()
        with self._connections.unmapped(claim, owner):
            self._db.write(lifecycle.count_delete_call, claim, owner)
            try:
                return bool(self._storage.call(calls.DELETE, claim, copy))
            except (VolumeInUse, BackendError, InvalidRequest) as error:
                self._db.write(lifecycle.count_failed_delete, claim, untouched=isinstance(error, VolumeInUse))
                raise


def mark_cancelled(storage: Storage, claim: ClaimRow) -> None:
    """Tag the volume with its deletes that were called off, so that a ledger restored from before won't resume one."""
    try:
        if (found := storage.listed(claim)) and storage.locate(claim).volume.owns(found.tags):
            ids = claims.join_delete_ids(found.tags.get(tags.CANCELLED_DELETES), claim.delete_ids)
            storage.mark(claim, found, {tags.CANCELLED_DELETES: ids or "0"})
    except CapacityError as error:
        LOG.warning("the cancelled delete of %s on %s was not tagged: %s", claim.backend_name, claim.pool, error)
