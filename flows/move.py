"""Move: claim the target, fence the source, claim its data, create, copy, verify, switch. Then the source goes."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from taskflow.patterns import linear_flow

from capacity.core import Core
from capacity.errors import BackendBusy, BackendError, CapacityError, NoValidPool, OutcomeUnknown, VolumeInUse, describe
from capacity.flows import copying, engine, leftovers, steps
from capacity.ledger import claims, copies, lifecycle
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Verdict, VerdictKind
from capacity.placement import Placed, Want
from capacity.units import MAX_VOLUME_BYTES, show_gb

LOG = logging.getLogger(__name__)


class TooLittlePhysicalSpace(NoValidPool):
    """The target was chosen by the volume's size, and has turned out to have no room for its data."""


class Options(NamedTuple):
    #: The operator vouches that nothing has the volume open, where its driver can't tell.
    assume_idle: bool = False
    rate_mb: float | None = None
    #: Called with the bytes done and the bytes in all. Each pass over the data is an equal part.
    progress: Callable[[int, int], object] | None = None


@dataclass
class _Job:
    core: Core
    owner: Owner
    touched: set[str]
    fence: ExitStack
    row: VolumeRow
    source: ClaimRow
    want: Want
    options: Options
    placed: Placed = field(init=False)
    target: ClaimRow | None = None
    #: None where the driver has no fence.
    intact: Callable[[], bool] | None = None
    digest: str = ""
    #: What the copy may write.
    data_bytes: int = MAX_VOLUME_BYTES
    passes_done: int = 0

    @property
    def claims_data(self) -> bool:
        """A thin claim is no promise of physical space, and a full pool would stall its other volumes."""
        figures = self.placed.bid.pool.state.figures
        return figures.thin and figures.measured

    def next_pass(self) -> copying.Tick:
        wait, size, done = copying.throttle(self.options.rate_mb), self.source.size_bytes, self.passes_done
        self.passes_done += 1

        def tick(offset: int, count: int) -> None:
            self.require_no_writer()
            if self.options.progress:
                self.options.progress((done * size + offset) // (3 + self.claims_data), size)
            wait(count)

        return tick

    def require_no_writer(self) -> None:
        if self.intact and not self.intact():
            raise VolumeInUse(f"volume {self.row.volume.id} was opened while it was being copied, so it stays")


def move(core: Core, row: VolumeRow, source: ClaimRow, want: Want, options: Options) -> None:
    """Returns once the volume is on its target, even if the source still awaits its removal."""
    steps.require_unused(*core.reach(source), vouched=options.assume_idle)
    with core.reporting() as touched, core.leases.operation() as owner, ExitStack() as fence:
        job = _Job(core, owner, touched, fence, row, source, want, options)
        tasks = (_Claim, _Fence, _ClaimData, _Make, _Copy, _Verify, _Switch)
        engine.run(linear_flow.Flow("move").add(*(each(job) for each in tasks)))
        # Nothing is undone from here on: it is only ever tried again.
        try:
            unchanged = job.intact and job.intact()
            fence.close()
            (leftovers.remove_unchanged_source if unchanged else leftovers.remove_source)(core, job.source, owner)
        except (CapacityError, Superseded) as error:
            LOG.warning(
                "the old copy of %s on %s is left for reconcile: %s", row.volume.id, source.pool, describe(error)
            )
            with engine.reverting(f"the old copy of {row.volume.id}"):
                core.db.write(claims.set_leases, [owner.token], 0)


class _Claim(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        (job.placed,) = job.core.placer.place(
            [job.want], job.owner, job.owner.lease_s, lambda tx, _: lifecycle.begin(tx, job.row, Status.MOVING)
        )
        job.target = job.placed.bid.claim
        job.touched.add(job.target.pool)

    def revert(self, flow_failures: Any, **kwargs: Any) -> None:
        # Begins with a swap from `copying`, so a switch that did commit is never undone.
        job = self.job
        if job.target:
            (error,) = (failure.exception for failure in flow_failures.values())
            cause = steps.cause_of(job.target, error)
            job.core.note_failure(job.placed.decision_id, cause)
            with engine.reverting(f"the failed move of {job.row.volume.id}"):
                job.fence.close()
            with engine.reverting(f"the cleanup of {job.target.backend_name} on {job.target.pool}"):
                steps.give_up(job.core, job.target, job.owner, cause, isinstance(error, OutcomeUnknown))


class _Fence(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        backend, volume = job.core.reach(job.source)
        if backend.supports("fence_volume"):
            intact = job.fence.enter_context(copying.entered(backend, "fence_volume", volume))
            job.intact = backend.translated()(intact)


class _ClaimData(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.target
        if not job.claims_data:
            return
        pool = job.placed.bid.pool.state
        job.data_bytes = copying.data_bytes(*job.core.reach(job.source), job.next_pass(), pool.figures.step_bytes)
        # The count may have taken hours, and guests have gone on writing.
        with suppress(BackendBusy):
            job.core.reporter.refresh([pool.backend])
        try:
            job.core.db.write(copies.claim_data, job.target, job.data_bytes, job.owner)
        except copies.NoPhysicalRoom as full:
            reason = f"its data needs {show_gb(job.data_bytes)} GB, and {show_gb(full.room_bytes)} is physically free"
            raise TooLittlePhysicalSpace(
                reason, verdicts=[Verdict(pool.name, VerdictKind.FULL, reason=reason)]
            ) from None


class _Make(engine.Step[_Job]):
    def execute(self) -> None:
        assert self.job.target
        self.job.target = steps.make(self.job.core, self.job.target)


class _Copy(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.target
        source, target = job.core.reach(job.source), job.core.reach(job.target)
        job.digest = copying.copy(source, target, job.next_pass(), job.data_bytes)


class _Verify(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.target
        backend, volume = job.core.reach(job.target)
        if copying.digest(backend, replace(volume, size_bytes=job.source.size_bytes), job.next_pass()) != job.digest:
            raise BackendError(f"{job.target.pool}: the copy's checksum differs from the source's")
        # No fence stops every writer, on every host.
        backend, volume = job.core.reach(job.source)
        if copying.digest(backend, volume, job.next_pass(), exact=True) != job.digest:
            raise VolumeInUse(f"volume {job.row.volume.id} was written to while it was being copied, so it stays")
        if job.intact is None:
            steps.require_unused(backend, volume)


class _Switch(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.target
        # From here on the target may be the live copy, and must not pass for an unfinished one.
        job.target = steps.write_tags(job.core, job.target)
        job.require_no_writer()
        zone = job.placed.bid.pool.state.settings.availability_zone
        job.source = job.core.db.write(lifecycle.switch, job.source, job.target, zone, job.digest, job.owner)
        job.touched.add(job.source.pool)
        job.core.note("move", job.target, source=job.source.pool)
