"""Delete: mark, delete on the backend, release."""

from contextlib import suppress
from dataclasses import dataclass

from taskflow.patterns import linear_flow

from capacity import survey
from capacity.core import Core
from capacity.errors import BackendBusy, BackendError, OutcomeUnknown
from capacity.flows import engine, steps
from capacity.ledger import claims, lifecycle
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import ClaimState
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status
from capacity.shares import Slot


@dataclass
class _Job:
    core: Core
    owner: Owner
    touched: set[str]
    slot: Slot
    row: VolumeRow
    #: The claim of the copy that was found to be unused.
    unused: str | None = None
    claim: ClaimRow | None = None


def delete(core: Core, row: VolumeRow) -> None:
    """A failure leaves it `deleting`, unless it was in use and nothing was touched."""
    with core.reporting() as touched, core.leases.operation() as owner, core.shares.slot() as slot:
        job = _Job(core, owner, touched, slot, row)
        engine.run(linear_flow.Flow("delete").add(_Mark(job), _Delete(job), _Release(job)))


class _Mark(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        if job.row.claim_id and (claim := job.core.db.read(claims.get, job.row.claim_id)):
            job.slot.take(claim.backend)
            # Before the mark, so that a backup of the ledger seldom holds a delete that was then refused.
            if job.row.volume.status is Status.AVAILABLE:
                with suppress(BackendError, OutcomeUnknown):
                    self._check(claim)
        job.claim = job.core.db.write(lifecycle.begin_delete, job.row.volume.id, job.owner)

    def _check(self, claim: ClaimRow) -> None:
        core = self.job.core
        backend, volume = core.reach(claim)
        if steps.found_unused(backend, volume):
            self.job.unused = claim.id
        elif backend.supports("list_volumes") and not steps.listed(core, claim):
            # Deleting a name that is gone would succeed, and leave the data.
            survey.require_nowhere_else(core, claim)


class _Delete(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        if job.claim:
            job.touched.add(job.claim.pool)
            steps.delete(job.core, job.claim, job.owner, found_idle=job.unused == job.claim.id)
        else:
            _remove_discarded(job)


class _Release(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        # The source of an earlier move is discarded with the volume.
        if steps.finish_delete(job.core, job.row.volume.id, job.claim):
            with engine.reverting(f"the old copy of {job.row.volume.id}"):
                _remove_discarded(job)


def _remove_discarded(job: _Job) -> None:
    """One whose create may still land waits out its lease."""
    for claim in job.core.db.read(claims.of_volume, job.row.volume.id):
        if claim.state is ClaimState.CLEANUP and claim.expired:
            with suppress(Superseded, BackendBusy):
                job.slot.take(claim.backend)
                job.touched.add(claim.pool)
                steps.clean_up(job.core, job.core.db.write(claims.take_over, claim, job.owner))
