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
from capacity.units import MIB, show_gb

LOG = logging.getLogger(__name__)

# A copy to a thin pool tells the ledger how far it has got in at most so many steps, of at least 4 MiB.
_SENDING_STEPS = 32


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
    #: On a thin target: what the copy may write, and how much of that the ledger knows to be on its way.
    data_bytes: int = 0
    sent_bytes: int = 0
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
        if refusal := self._claim(job.target):
            job.core.placer.look_again([refusal], [job.source.tenant])
            if refusal := self._claim(job.target):
                raise TooLittlePhysicalSpace(str(refusal.reason), verdicts=[refusal])

    def _claim(self, target: ClaimRow) -> Verdict | None:
        job = self.job
        try:
            job.core.db.write(copies.claim_data, target, job.data_bytes, job.owner)
        except copies.NoPhysicalRoom as full:
            reason = f"its data needs {show_gb(job.data_bytes)} GB, and {show_gb(full.room_bytes)} is physically free"
            return Verdict(target.pool, VerdictKind.FULL, reason=reason)
        return None


class _Make(engine.Step[_Job]):
    def execute(self) -> None:
        assert self.job.target
        self.job.target = steps.make(self.job.core, self.job.target)


class _Copy(engine.Step[_Job]):
    def execute(self) -> None:
        job = self.job
        assert job.target
        source, target = job.core.reach(job.source), job.core.reach(job.target)
        job.digest = copying.copy(source, target, job.next_pass(), self._before_write)
        if job.claims_data:
            job.core.db.write(copies.note_copied, job.target, job.data_bytes, job.owner)

    def _before_write(self, sent_bytes: int) -> None:
        job = self.job
        assert job.target
        if not job.claims_data or sent_bytes <= job.sent_bytes:
            return
        if sent_bytes > job.data_bytes:
            raise VolumeInUse(f"volume {job.row.volume.id} was written to while it was being copied, so it stays")
        job.sent_bytes = min(job.data_bytes, job.sent_bytes + max(4 * MIB, job.data_bytes // _SENDING_STEPS))
        job.core.db.write(copies.note_sending, job.target, job.sent_bytes, job.owner)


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
