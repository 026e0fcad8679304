"""Create: claim, create on the backend, confirm. If the backend fails, clean up and try the next best pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from capacity import units
from capacity.backends import calls
from capacity.config.values import Config
from capacity.errors import (
    BackendBusy,
    BrokerUnavailable,
    CapacityError,
    Conflict,
    CreateFailed,
    CreateRejected,
    InvalidRequest,
    LedgerError,
    NotFound,
    NoValidPool,
    QuotaExceeded,
)
from capacity.flows.cleanup import Cleanup, cause_of
from capacity.flows.common import engine, fingerprint
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import Arguments
from capacity.flows.common.repeats import Repeats
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.sources import Sources
from capacity.flows.common.steps import AttemptsFailed, Retry, Step
from capacity.flows.fill import Fill, FillResumer, Member
from capacity.ledger import lifecycle, unused_claims, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.proposals import RetryCreate
from capacity.ledger.volumes import AlreadyExists, NewVolume, VolumeRow
from capacity.model import Status, Volume
from capacity.model.states import ClaimKind, ClaimState
from capacity.placement.placer import Placed
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Progress
from capacity.pools.inventory import Scanner
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer
from capacity.trace.events import Events


class _DriverFailed(Exception):
    """An attempt whose create call failed."""

    def __init__(self, claim: ClaimRow, error: Exception) -> None:
        self.claim, self.error = claim, error


class _Reschedule(_DriverFailed):
    """One after which another pool might do better."""


@dataclass(eq=False, repr=False)
class Create:
    _config: Config
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _events: Events
    _runs: Runs
    _sources: Sources
    _repeats: Repeats
    _claimer: Claimer
    _cleanup: Cleanup
    _fill: Fill

    def run(
        self, given: Arguments, new: NewVolume, claim_id: str | None, id_is_callers: bool, progress: Progress | None
    ) -> Volume:
        """With the caller's own id, the volume may exist already, or a duplicate request may be making it now."""
        new = new._replace(fingerprint=fingerprint.of(given.size_bytes, new, claim_id, given.placement))
        row = self._db.read(volumes.get, new.id) if id_is_callers else None
        try:
            if row:
                self._repeats.require_same(row, given, new, claim_id)
            if row is None or row.volume.status is Status.ERROR:
                member = self._member(given, new, claim_id, row)
                return self._fill.run([member], progress)[0] if given.source or given.image else self._flow(*member)
        except (AlreadyExists, Superseded):
            if row := self._db.read(volumes.get, new.id):
                self._repeats.require_same(row, given, new, claim_id)
        except (NoValidPool, QuotaExceeded, NotFound):
            # A duplicate may have taken the last room, or the claim, for this very volume.
            theirs = self._db.read(volumes.get, new.id) if id_is_callers else None
            if theirs is None or (row and theirs.volume.status is Status.ERROR):
                raise
            self._repeats.require_same(theirs, given, new, claim_id)
        return self._repeats.result_of_other_owner(new.id)

    def _member(self, given: Arguments, new: NewVolume, claim_id: str | None, in_error: VolumeRow | None) -> Member:
        """A claim's placement keywords stand, and so do those that a volume in error has on record."""
        held = self._unused_claim(given, claim_id) if claim_id and not in_error else None
        if in_error:
            spec, tenant = in_error.spec, in_error.volume.tenant
        elif held:
            spec, tenant = held.spec, held.tenant
        else:
            asked = self._sources.claim_request(given, new.id)
            parent = asked.source if asked.kind is ClaimKind.SNAPSHOT else None
            return Member(asked, new._replace(parent_id=parent.row.volume.id) if parent else new)
        asked = ClaimRequest.from_spec(spec, tenant, held.size_bytes if held else given.size_bytes, new.id)
        if given.source or given.image:
            asked = self._with_source(asked, given, held, in_error)
        return Member(asked, None if in_error else new, held)

    def _with_source(
        self, stored: ClaimRequest, given: Arguments, held: ClaimRow | None, in_error: VolumeRow | None
    ) -> ClaimRequest:
        asked = self._sources.claim_request(given._replace(size_bytes=stored.request.size_bytes), stored.volume_id)
        if asked.source and asked.request.tenant != stored.request.tenant:
            raise InvalidRequest(f"its source is tenant {asked.request.tenant}'s, and not {stored.request.tenant}'s")
        if held and held.pool in asked.request.excluded:
            raise InvalidRequest(f"claim {held.id} is on {held.pool}, to which this source can't be copied")
        if asked.kind is ClaimKind.VOLUME:
            found = {word: getattr(asked.request, word) for word in ("size_bytes", "excluded", "beside")}
            return asked._replace(request=stored.request._replace(**found), affinity=stored.affinity)
        if in_error and asked.spec()["snapshot_of"] != in_error.spec["snapshot_of"]:
            raise Conflict(f"snapshot {stored.volume_id} is of another volume of that name")
        return asked

    # The flow

    def _flow(self, asked: ClaimRequest, new: NewVolume | None, held: ClaimRow | None) -> Volume:
        """`new` is None where the volume is on record, in error."""
        # Each step gets, by its parameters' names: the inputs of `engine.run`, the results before it, and `failures`.
        steps = [
            Step(self._claim, provides="placed"),
            Step(self._create_on_backend, provides="created", revert=self._clean_up),
            Step(self._confirm, provides="volume"),
        ]
        retry = Retry(_Reschedule, self._config.conf.scheduler_max_attempts)
        with self._runs.begin() as run:
            try:
                volume: Volume = engine.run("create", steps, retry, run=run, asked=asked, new=new, held=held)
                return volume
            except AttemptsFailed as failed:
                errors = failed.errors
            raise self._fail(str(asked.volume_id), run.owner, errors)

    def _claim(
        self, run: Run, asked: ClaimRequest, new: NewVolume | None, held: ClaimRow | None, failures: list[_DriverFailed]
    ) -> Placed:
        """The volume's row is written in the same transaction as its claim."""
        if failures:
            request = asked.request._replace(excluded=tuple(each.claim.pool for each in failures))
            affinity = asked.affinity._replace(subject=asked.volume_id)
            asked = asked._replace(request=request, affinity=affinity, attempt=len(failures) + 1)
        elif held and new:
            run.slot.take(held.backend)
            pool = self._cache.record(held.pool).state
            claim = self._db.write(unused_claims.use, held, new, pool.settings.availability_zone, run.owner)
            self._events.record("use", claim)
            return Placed(claim, pool)
        change = new if new and not failures else RetryCreate(after_error=not failures)
        return self._claimer.place([asked._replace(volume_change=change)], run.owner, run.slot)[0]

    def _create_on_backend(self, run: Run, placed: Placed) -> ClaimRow:
        run.report_on(placed.claim.pool)
        try:
            return self._storage.create(placed.claim, just_taken=placed.decision_id is not None)
        except LedgerError:
            raise
        except Exception as error:
            raise (_DriverFailed if isinstance(error, InvalidRequest) else _Reschedule)(placed.claim, error) from None

    def _clean_up(self, run: Run, placed: Placed, error: Exception) -> None:
        # Where only the confirm failed, it may have committed: a finished volume is never undone.
        if not isinstance(error, _DriverFailed):
            return
        claim = placed.claim
        self._events.record_failure(placed.decision_id, cause_of(claim, error.error))
        if placed.decision_id is None:
            self._events.record("delete", claim)
        with engine.best_effort(f"the cleanup of {claim.backend_name} on {claim.pool}"):
            self._cleanup.run(claim, run.owner, error.error)

    def _confirm(self, created: ClaimRow) -> Volume:
        return self._db.write(lifecycle.confirm_create, created)

    def _fail(self, volume_id: str, owner: Owner, errors: Sequence[Exception]) -> Exception:
        """Leave the volume in error if a driver has failed on it. Returns what the caller is to get."""
        attempts = [each for each in errors if isinstance(each, _DriverFailed)]
        last = errors[-1].error if isinstance(errors[-1], _DriverFailed) else errors[-1]
        if not attempts or not isinstance(last, CapacityError) or isinstance(last, LedgerError):
            return last
        refusal = (
            str(last)
            if isinstance(last, NoValidPool | QuotaExceeded | BackendBusy | BrokerUnavailable) and errors[-1] is last
            else None
        )
        self._db.write(lifecycle.fail_create, volume_id, owner.token, refusal)
        causes = [cause_of(each.claim, each.error) for each in attempts]
        text = f"volume {volume_id} was not created: {'; '.join(causes)}" + (f"; and then {refusal}" if refusal else "")
        kind = CreateRejected if isinstance(last, InvalidRequest) else CreateFailed
        failure = kind(text, volume_id=volume_id, causes=causes)
        failure.__cause__ = attempts[-1].error
        return failure

    def _unused_claim(self, given: Arguments, claim_id: str) -> ClaimRow:
        if (held := self._db.read(unused_claims.find, claim_id, given.tenant)) is None:
            raise unused_claims.gone(claim_id)
        step_bytes = self._cache.record(held.pool).state.figures.step_bytes
        if given.size_bytes and units.round_up(given.size_bytes, step_bytes) != held.size_bytes:
            raise InvalidRequest(
                f"claim {claim_id} is for {units.show_gb(held.size_bytes)} GB, not {units.show_gb(given.size_bytes)}"
            )
        # Repeating the claim's own keywords is harmless; any other would be ignored in silence.
        keywords = given._replace(snapshot=None, source_volume=None, image=None)
        if differing := self._repeats.differing(keywords, held.tenant, held.spec, only_given=True):
            raise InvalidRequest(f"claim {claim_id} was not taken with this {differing[0]}=; give that when claiming")
        return held


@dataclass(eq=False, repr=False)
class CreateResumer(Resumer):
    """An interrupted create is finished where it was. It is not rescheduled, since its caller has gone."""

    _db: Database
    _storage: Storage
    _scanner: Scanner
    _events: Events
    _cleanup: Cleanup
    _filling: FillResumer

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        if claim.state is ClaimState.FILLING:
            return self._filling.resume(claim, owner)
        can_list = self._storage.supports(calls.LIST, claim)
        if can_list and not self._storage.listed(claim):
            # After a restore of the ledger, it may be on another pool. Don't make an empty one in its place.
            self._scanner.require_nowhere_else(claim)
        try:
            created = self._storage.create(claim)
        except LedgerError:
            raise
        except CapacityError as error:
            # In a ledger from a backup, this may be a volume that was acknowledged since, and holds data.
            if not can_list or self._storage.listed(claim):
                raise
            self._events.record("delete", claim)
            try:
                self._cleanup.run(claim, owner, error)
            finally:
                self._db.write(lifecycle.fail_create, str(claim.volume_id), owner.token, None)
            raise
        self._db.write(lifecycle.confirm_create, created)
        return None

    def resume_without_claim(self, row: VolumeRow) -> str:
        self._db.write(lifecycle.fail_create, row.volume.id, row.owner, "its create was interrupted")
        return "end an interrupted create"
