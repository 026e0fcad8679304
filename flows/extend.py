"""Extend: claim the growth, extend on the backend, confirm."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from taskflow.patterns import linear_flow
from taskflow.types.failure import Failure

from capacity.core import Core
from capacity.errors import LedgerError, NoValidPool
from capacity.flows import engine, steps
from capacity.ledger import lifecycle
from capacity.ledger.claims import Bid, ClaimRow, Owner
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Volume


@dataclass
class _Job:
    core: Core
    owner: Owner
    touched: set[str]
    row: VolumeRow
    claim: ClaimRow
    size_bytes: int
    growth: ClaimRow | None = None
    volume: Volume | None = None


def extend(core: Core, row: VolumeRow, claim: ClaimRow, size_bytes: int) -> Volume:
    with core.reporting() as touched, core.leases.operation() as owner, core.shares.slot(claim.backend):
        job = _Job(core, owner, touched, row, claim, size_bytes)
        engine.run(linear_flow.Flow("extend").add(_Claim(job), _Grow(job), _Confirm(job)))
    assert job.volume
    return job.volume


class _Claim(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        grow = partial(job.core.placer.grow, job.claim, job.size_bytes, job.owner, self._mark)
        try:
            # With no growth, it only brings the copy on the backend up to the size that is claimed already.
            job.growth = grow(taken=job.size_bytes == job.claim.size_bytes)
        except NoValidPool:
            # An extend that failed after its work was done counts as outside use, and would stand in its own way.
            if (steps.listed_bytes(job.core, job.claim) or 0) < job.size_bytes:
                raise
            job.growth = grow(taken=True)

    def _mark(self, tx: sa.Connection, _: Bid) -> None:
        lifecycle.begin(tx, self.job.row, Status.EXTENDING)


class _Grow(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.growth
        job.touched.add(job.growth.pool)
        steps.grow(job.core, job.growth)

    def revert(self, result: Any, **kwargs: Any) -> None:
        job = self.job
        if job.growth and isinstance(result, Failure) and not isinstance(result.exception, LedgerError):
            with engine.reverting(f"the failed extend of {job.row.volume.id}"):
                steps.give_up_growth(job.core, job.growth, job.owner, result.exception)


class _Confirm(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.growth
        job.volume = steps.confirm_growth(job.core, job.growth, job.claim)
