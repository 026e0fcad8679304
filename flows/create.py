"""Create: claim, create on the backend, confirm; on the next best pool if the backend fails."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from taskflow import retry
from taskflow.patterns import linear_flow
from taskflow.types.failure import Failure

from capacity.core import Core
from capacity.errors import (
    BackendBusy,
    CapacityError,
    CreateFailed,
    CreateRejected,
    InvalidRequest,
    LedgerError,
    NoValidPool,
    OutcomeUnknown,
    QuotaExceeded,
)
from capacity.flows import engine, steps
from capacity.ledger import holds, lifecycle, volumes
from capacity.ledger.claims import Bid, ClaimRow, Owner
from capacity.ledger.volumes import NewVolume
from capacity.model import Volume
from capacity.placement import Want
from capacity.shares import Slot


@dataclass
class _Job:
    core: Core
    owner: Owner
    touched: set[str]
    slot: Slot
    want: Want
    #: None where the volume is on record, in `error`.
    new: NewVolume | None
    held: ClaimRow | None
    #: Of the attempt under way.
    claim: ClaimRow | None = None
    decision_id: str | None = None
    failures: list[tuple[ClaimRow, BaseException]] = field(default_factory=list)
    #: The newest failure of any step.
    error: BaseException | None = None
    volume: Volume | None = None


class _Reschedule(retry.Retry):  # type: ignore[misc]
    """Tries again only where the backend failed, and another pool might do better."""

    def __init__(self, job: _Job) -> None:
        super().__init__("reschedule")
        self._job = job

    def execute(self, history: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def on_failure(self, history: Any, *args: Any, **kwargs: Any) -> Any:
        ((step, failure),) = history[-1][1].items()
        self._job.error = failure.exception
        hopeless = step != _Make.__name__ or isinstance(failure.exception, InvalidRequest | LedgerError)
        last = len(history) >= self._job.core.config.conf.scheduler_max_attempts
        return retry.REVERT if hopeless or last else retry.RETRY


class _Claim(engine.Step[_Job]):
    def execute(self) -> None:
        job, core = self.job, self.job.core
        if job.held and job.new and not job.failures:
            job.slot.take(job.held.backend)
            zone = core.board.record(job.held.pool).state.settings.availability_zone
            job.claim = core.db.write(holds.use, job.held, job.new, zone, job.owner)
            core.note("use", job.claim)
            return
        want = job.want._replace(attempt=len(job.failures) + 1, on_record=bool(job.failures) or not job.new)
        if job.failures:
            request = want.request._replace(excluded=tuple(claim.pool for claim, _ in job.failures))
            want = want._replace(request=request, wishes=want.wishes._replace(subject=want.volume_id))
        (placed,) = core.placer.place([want], job.owner, job.owner.lease_s, self._record_volume, job.slot)
        job.claim, job.decision_id = placed.bid.claim, placed.decision_id

    def _record_volume(self, tx: sa.Connection, bid: Bid) -> None:
        job, zone = self.job, bid.pool.state.settings.availability_zone
        if job.new and not job.failures:
            volumes.insert(tx, job.new, bid.claim, zone, job.owner)
        else:
            lifecycle.reclaim(tx, bid.claim, zone, job.owner, after_error=not job.failures)


class _Make(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.claim
        job.touched.add(job.claim.pool)
        job.claim = steps.make(job.core, job.claim, just_placed=job.decision_id is not None)

    def revert(self, result: Any, **kwargs: Any) -> None:
        # Where only the confirm failed, it may have committed: a finished volume is never undone.
        job = self.job
        if not isinstance(result, Failure) or isinstance(result.exception, LedgerError):
            return
        assert job.claim
        job.failures.append((job.claim, result.exception))
        cause = steps.cause_of(job.claim, result.exception)
        job.core.note_failure(job.decision_id, cause)
        if job.decision_id is None:
            job.core.note("delete", job.claim)
        with engine.reverting(f"the cleanup of {job.claim.backend_name} on {job.claim.pool}"):
            steps.give_up(job.core, job.claim, job.owner, cause, isinstance(result.exception, OutcomeUnknown))


class _Confirm(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.claim
        job.volume = job.core.db.write(lifecycle.confirm, job.claim, job.claim.location)


def create(core: Core, want: Want, new: NewVolume | None, held: ClaimRow | None = None) -> Volume:
    """Raises Superseded if another owner has taken the volume over, and AlreadyExists if a twin came first."""
    with core.reporting() as touched, core.leases.operation() as owner, core.shares.slot() as slot:
        job = _Job(core, owner, touched, slot, want, new, held)
        try:
            engine.run(linear_flow.Flow("create", retry=_Reschedule(job)).add(_Claim(job), _Make(job), _Confirm(job)))
        except Exception:
            # Taskflow wraps the errors of different attempts into one of its own.
            if job.error is None:
                raise
        if job.volume:
            return job.volume
        assert job.error
        if job.failures and isinstance(job.error, CapacityError) and not isinstance(job.error, LedgerError):
            raise _failed(job, job.error) from job.failures[-1][1]
        raise job.error


def _failed(job: _Job, last: CapacityError) -> CreateFailed:
    """Leave the volume in `error`."""
    volume_id = str(job.want.volume_id)
    refusal = str(last) if isinstance(last, NoValidPool | QuotaExceeded | BackendBusy) else None
    job.core.db.write(lifecycle.fail_create, volume_id, job.owner.token, refusal)
    causes = [steps.cause_of(claim, error) for claim, error in job.failures]
    ending = f"; and then {refusal}" if refusal else ""
    kind = CreateRejected if isinstance(last, InvalidRequest) else CreateFailed
    return kind(f"volume {volume_id} was not created: {'; '.join(causes)}{ending}", volume_id=volume_id, causes=causes)
