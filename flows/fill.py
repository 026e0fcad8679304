"""Fill: make a snapshot, a clone, a volume from an image, or a set of volumes. Claim, make, tag as finished, confirm.

Unlike a plain create, it is never finished by `reconcile`: by then the source may have changed, or the image gone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from capacity import accounting
from capacity.backends import calls
from capacity.config.values import Config
from capacity.errors import (
    BackendError,
    CapacityError,
    CopyInstead,
    CreateFailed,
    LedgerError,
    NoValidPool,
    OutcomeUnknown,
    describe,
)
from capacity.flows.cleanup import Cleanup, cause_of
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import AttemptsFailed, Retry, Step
from capacity.ledger import claims, lifecycle, proposals, unused_claims, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.proposals import RetryCreate
from capacity.ledger.volumes import NewVolume
from capacity.model import Volume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimKind, ClaimState
from capacity.placement.placer import Placed
from capacity.placement.refusals import reasons
from capacity.placement.request import ClaimRequest, Source
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier, NoRoomForData, Progress
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer
from capacity.trace.events import Events

#: Pools that turn out to be physically too full are no failed attempts, and only this bounds them.
_MAX_POOLS_TRIED = 1000


class Member(NamedTuple):
    asked: ClaimRequest
    #: None where it is on record, in error.
    new: NewVolume | None
    #: An unused claim to make it on.
    held: ClaimRow | None = None


class _Failed(Exception):
    """An attempt that ended at one member."""

    def __init__(self, claim: ClaimRow, error: Exception) -> None:
        self.claim, self.error = claim, error

    @property
    def by_backend(self) -> bool:
        return isinstance(self.error, BackendError | OutcomeUnknown)


class _Reschedule(_Failed):
    """One after which another pool might do better."""


@dataclass(eq=False, repr=False)
class Fill:
    _config: Config
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _copier: Copier
    _events: Events
    _runs: Runs
    _claimer: Claimer
    _cleanup: Cleanup

    def run(self, members: Sequence[Member], progress: Progress | None, as_set: bool = False) -> list[Volume]:
        """All or none. A backend's failure leaves a lone volume in error; a refusal, or a set, leaves no new record."""
        steps = [
            Step(self._claim, provides="placed"),
            Step(self._make, provides="finished", revert=self._clean_up),
            Step(self._confirm, provides="volumes"),
        ]
        retry = Retry(_Reschedule, _MAX_POOLS_TRIED)
        with self._runs.begin() as run:
            try:
                made: list[Volume] = engine.run("fill", steps, retry, run=run, members=members, progress=progress)
                return made
            except AttemptsFailed as failed:
                errors = failed.errors
            raise self._fail(members, run.owner, errors, as_set)

    def _claim(self, run: Run, members: Sequence[Member], failures: list[_Failed]) -> list[Placed]:
        if (first := members[0]).held and first.new and not failures:
            return [self._use(run, first.asked, first.new, first.held)]
        requests = []
        for asked, new, _ in members:
            tried = [f.claim.pool for f in failures if f.by_backend or f.claim.volume_id == asked.volume_id]
            request = asked.request._replace(excluded=(*asked.request.excluded, *tried))
            affinity = asked.affinity._replace(subject=asked.volume_id) if failures or not new else asked.affinity
            change = new if new and not failures else RetryCreate(after_error=not failures)
            asked = asked._replace(request=request, affinity=affinity, volume_change=change)
            requests.append(asked._replace(attempt=len(failures) + 1, mark=run.owner.token))
        return self._claimer.place(requests, run.owner, run.slot if len(members) == 1 else None)

    def _use(self, run: Run, asked: ClaimRequest, new: NewVolume, held: ClaimRow) -> Placed:
        run.slot.take(held.backend)
        pool, source = self._cache.record(held.pool).state, asked.source
        filling = {"spec": asked.spec_on(pool), "parent_id": source and source.claim.id, "mark": run.owner.token}
        zone, row = pool.settings.availability_zone, source.row if source else None
        claim = self._db.write(unused_claims.use, held, new, zone, run.owner, row, **filling)
        if "origin" in claim.spec and (margin_bytes := accounting.sharing_margin(pool, claim.size_bytes)):
            self._db.write(proposals.keep_back, self._cache.record(held.pool), margin_bytes)
        self._events.record("use", claim)
        return Placed(claim, pool)

    def _make(
        self,
        run: Run,
        members: Sequence[Member],
        placed: list[Placed],
        progress: Progress | None,
        failures: list[_Failed],
    ) -> list[ClaimRow]:
        """Each claim in `placed` gets its location as soon as it has one, for the cleanup."""
        for at, (member, each) in enumerate(zip(members, placed, strict=True)):
            with self._attempt(run, member, each.claim, failures):
                placed[at] = each._replace(claim=self._make_one(run, member.asked, each.claim, progress))
        # Only now, so that a member which is still unfinished proves that none was confirmed.
        for at, (member, each) in enumerate(zip(members, placed, strict=True)):
            with self._attempt(run, member, each.claim, failures):
                placed[at] = each._replace(claim=self._storage.write_tags(each.claim))
        return [each.claim for each in placed]

    @contextmanager
    def _attempt(self, run: Run, member: Member, claim: ClaimRow, failures: Sequence[_Failed]) -> Iterator[None]:
        run.report_on(claim.pool)
        try:
            run.slot.take(claim.backend)
            yield
        except (LedgerError, Superseded):
            raise
        except Exception as error:
            failed = _Failed(claim, error)
            attempts_left = sum(each.by_backend for each in failures) + 1 < self._config.conf.scheduler_max_attempts
            again = isinstance(error, NoRoomForData) or (failed.by_backend and attempts_left)
            raise _Reschedule(claim, error) if again and not member.asked.request.space_only else failed from None

    def _make_one(self, run: Run, asked: ClaimRequest, claim: ClaimRow, progress: Progress | None) -> ClaimRow:
        if asked.image:
            return self._copier.fill(asked.image.as_copy(), claim, run.owner, progress, self._claimer.look_again)
        if asked.source is None:
            return self._storage.create(claim)
        if "origin" in claim.spec:
            with suppress(*[CopyInstead] if claim.kind == ClaimKind.VOLUME else []):
                return self._storage.share(claim, asked.source.claim)
        with self._still(run, asked.source, claim) as source:
            return self._copier.fill(source, claim, run.owner, progress, self._claimer.look_again)

    @contextmanager
    def _still(self, run: Run, source: Source, target: ClaimRow) -> Iterator[ClaimRow]:
        """What to copy from: the source, or a temporary snapshot of it if it may be in use."""
        claim, attached = source.claim, source.row.volume.attachments
        can_snapshot = claim.kind == ClaimKind.VOLUME and self._storage.supports(calls.SNAPSHOT, claim)
        if not can_snapshot or (not attached and self._storage.is_known_idle(claim)):
            volumes.require_detached(source.row.volume, "copied")
            yield claim
            return
        asked = ClaimRequest.beside(
            source._replace(native=True),
            claim.size_bytes,
            target.tenant,
            ClaimState.SCRATCH,
            ClaimKind.SNAPSHOT,
            target.volume_id,
        )
        scratch = self._claimer.place([asked], run.owner)[0].claim
        run.report_on(scratch.pool)
        try:
            scratch = self._storage.share(scratch, claim)
            yield scratch
        except Exception as error:
            self._drop(scratch, run.owner, may_land=isinstance(error, OutcomeUnknown))
            raise
        self._drop(scratch, run.owner, may_land=False)

    def _drop(self, scratch: ClaimRow, owner: Owner, may_land: bool) -> None:
        with engine.best_effort(f"the temporary snapshot {scratch.backend_name} on {scratch.pool}"):
            if may_land:
                self._db.write(claims.defer_to_reconcile, scratch, owner.lease_s)
            else:
                self._cleanup.resume(scratch, owner)

    def _clean_up(self, run: Run, placed: list[Placed], error: Exception) -> None:
        # Where only the confirm failed, it may have committed: a finished volume is never undone.
        if not isinstance(error, _Failed):
            return
        cause = cause_of(error.claim, error.error)
        for each in placed:
            self._events.record_failure(each.decision_id, cause)
            if each.decision_id is None:
                self._events.record("delete", each.claim)
        may_land = error.claim.id if isinstance(error.error, OutcomeUnknown) else None
        with engine.best_effort(f"the cleanup of {error.claim.backend_name} on {error.claim.pool}"):
            self._cleanup.give_up_all([each.claim for each in placed], run.owner, cause, may_land)

    def _confirm(self, finished: list[ClaimRow]) -> list[Volume]:
        return self._db.write(lifecycle.confirm_filled, finished)

    def _fail(self, members: Sequence[Member], owner: Owner, errors: Sequence[Exception], as_set: bool) -> Exception:
        """Settle the records, and return what the caller is to get."""
        attempts = [each for each in errors if isinstance(each, _Failed)]
        last = errors[-1].error if isinstance(errors[-1], _Failed) else errors[-1]
        if not attempts or isinstance(last, LedgerError | Superseded):
            return last
        by_backend = [each for each in attempts if each.by_backend]
        # A new record stays, in error, only if the caller is told its id.
        reported = bool(by_backend) and isinstance(last, CapacityError)
        gone = [str(each.asked.volume_id) for each in members if each.new and (as_set or not reported)]
        self._db.write(lifecycle.discard, gone, owner.token)
        refusal = None if isinstance(errors[-1], _Failed) else describe(last)
        for volume_id in {str(each.asked.volume_id) for each in members} - set(gone):
            self._db.write(lifecycle.fail_create, volume_id, owner.token, refusal)
        if reported:
            causes, claim = [cause_of(each.claim, each.error) for each in attempts], by_backend[-1].claim
            what = "no volume of the set was" if as_set else f"{claim.kind} {claim.volume_id} was not"
            text = f"{what} created: {'; '.join(causes)}" + (f"; and then {refusal}" if refusal else "")
            failure = CreateFailed(text, volume_id=str(claim.volume_id), causes=causes)
            failure.__cause__ = by_backend[-1].error
            return failure
        too_full = {
            v.pool: v for each in attempts if isinstance(each.error, NoRoomForData) for v in each.error.verdicts
        }
        if too_full and isinstance(last, NoValidPool):
            verdicts = [*too_full.values(), *(verdict for verdict in last.verdicts if verdict.pool not in too_full)]
            return NoValidPool(f"no pool can take the copy: {reasons(verdicts)}", verdicts=verdicts)
        return last


@dataclass(eq=False, repr=False)
class FillResumer(Resumer):
    """What is unfinished is removed, and ends in error. What the backend shows to be whole is confirmed instead.

    In a ledger from a backup, that may be a volume which has been confirmed since, and written to.
    """

    _db: Database
    _storage: Storage
    _events: Events
    _cleanup: Cleanup

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        members = self._db.read(claims.of_set, claim.mark)
        if any(each.owner != owner.token for each in members):
            raise Superseded
        whole, unfinished, unknown = [], False, []
        for each in members:
            found = self._storage.listed(each)
            if found is None and self._storage.supports(calls.LIST, each):
                continue
            if found is None or not self._storage.can_mark(each):
                unknown.append(each)
            elif UNFINISHED_TAG in found.tags:
                unfinished = True
            else:
                self._storage.require_tagged(each, found)
                whole.append(each._replace(location=found.location))
        if not unfinished and any(each.disputed for each in unknown):
            raise BackendError(
                f"{claim.kind} {claim.volume_id} may have been finished, and is kept; see `capacity audit`"
            )
        # The members are tagged only once all have their data, so one that is whole vouches for those without tags.
        confirmed = [] if unfinished or not whole else [*whole, *unknown]
        self._db.write(lifecycle.confirm_filled, confirmed)
        lost = [each for each in members if each.id not in {kept.id for kept in confirmed}]
        self._cleanup.give_up_all(lost, owner, "it was interrupted")
        for each in lost:
            self._events.record("delete", each)
            self._db.write(lifecycle.fail_create, str(each.volume_id), owner.token, None)
        return "confirm a finished create" if confirmed else None
