"""Delete: mark, delete on the backend, release."""

from contextlib import suppress
from dataclasses import dataclass

from taskflow.patterns import linear_flow

from capacity.core import Core
from capacity.flows import engine, steps
from capacity.ledger import claims, lifecycle
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import ClaimState


@dataclass
class _Job:
    core: Core
    owner: Owner
    touched: set[str]
    volume_id: str
    claim: ClaimRow | None = None


def delete(core: Core, volume_id: str) -> None:
    """A failure leaves it `deleting`, unless it was in use and nothing was touched."""
    with core.reporting() as touched, core.leases.operation() as owner:
        job = _Job(core, owner, touched, volume_id)
        engine.run(linear_flow.Flow("delete").add(_Mark(job), _Delete(job), _Release(job)))


class _Mark(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        job.claim = job.core.db.write(lifecycle.begin_delete, job.volume_id, job.owner)


class _Delete(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        if job.claim:
            job.touched.add(job.claim.pool)
            steps.delete(job.core, job.claim, job.owner)
            return
        # A volume in error has only what its attempts left. One whose call may still land waits out its lease.
        for claim in job.core.db.read(claims.of_volume, job.volume_id):
            if claim.state is ClaimState.CLEANUP and claim.expired:
                job.touched.add(claim.pool)
                with suppress(Superseded):
                    steps.clean_up(job.core, job.core.db.write(claims.take_over, claim, job.owner))


class _Release(engine.Step[_Job]):
    def execute(self) -> None:
        steps.finish_delete(self.job.core, self.job.volume_id, self.job.claim)
