"""Move: claim the target, fence the source, claim its data, create, copy, verify, switch, remove the source."""

import glob
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from capacity.backends import calls, copying, tags
from capacity.errors import (
    BackendError,
    CapacityError,
    Conflict,
    InvalidRequest,
    NoValidPool,
    OutcomeUnknown,
    VolumeInUse,
    describe,
)
from capacity.flows.cleanup import Cleanup, cause_of
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.flows.delete import delete_data
from capacity.ledger import claims, dependants, lifecycle, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.proposals import BeginOperation
from capacity.ledger.volumes import VolumeRow
from capacity.model import CLAIM_TAG, BackendVolume, Request, Status, Verdict, Volume
from capacity.model.states import ClaimState, Operation
from capacity.placement.placer import Placed, reasons
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier, NoRoomForData, Progress, Reading
from capacity.pools.inventory import is_resized
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer
from capacity.scheduler.filters import matches
from capacity.trace.events import Events

LOG = logging.getLogger(__name__)


class MoveOptions(NamedTuple):
    #: The operator knows that nothing has the volume open, where its driver can't tell.
    assume_idle: bool
    rate_limit_mb: float | None
    progress: Progress | None


class _Retiring(NamedTuple):
    """The source after the switch, and its fence."""

    claim: ClaimRow
    intact: Callable[[], bool] | None


@dataclass(eq=False, repr=False)
class Move:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _storage: Storage
    _copier: Copier
    _events: Events
    _runs: Runs
    _claimer: Claimer
    _cleanup: Cleanup
    _resumer: "MoveResumer"

    def run(
        self, row: VolumeRow, target: str | None, options: MoveOptions, by_hand: bool = False, cant_stay: str = ""
    ) -> Volume:
        """To the named pool, or to the best other one. A pool named `by_hand` needn't be on the volume's host.

        `cant_stay` is for a retype: why its pool doesn't suit the type in `row.spec`, which the switch gives it.
        """
        volume, retype = row.volume, bool(cant_stay)
        self._reporter.ensure_fresh([name.partition("#")[0] for name in (volume.pool, target) if name])
        if target is None:
            # Until a backend has answered, nothing is known of whether it can take a copy.
            self._reporter.ensure_contact()
        elif self._cache.record(target).state.name == volume.pool and volume.status is not Status.MOVING:
            return volume
        volumes.require_idle(volume, Operation.MOVE)
        self._db.read(dependants.require_no_snapshots, volume, "moved")
        self._db.read(dependants.require_unread, row, "moved")
        source = claim_of(self._db, row)
        request, too_full = self._request(row, source, target, by_hand), list[Verdict]()
        while True:
            change = BeginOperation(row, Operation.MOVE, retype)
            try:
                asked = ClaimRequest(request, Affinity(volume.id), ClaimState.COPYING, volume.id, change)
                self._flow(source, asked._replace(left_out={source.pool: cant_stay} if retype else {}), options, retype)
                return self._db.read(volumes.find, volume.id, None).volume
            except Superseded:
                raise Conflict(f"the move of volume {volume.id} stalled past its lease, and was taken over") from None
            except NoRoomForData as refusal:
                too_full += refusal.verdicts
                request = request._replace(excluded=(*request.excluded, refusal.verdicts[0].pool))
                if target is not None:
                    break
            except NoValidPool as refusal:
                if not too_full:
                    raise
                tried = {verdict.pool for verdict in too_full}
                too_full += [verdict for verdict in refusal.verdicts if verdict.pool not in tried]
                break
        raise NoValidPool(f"no pool can take volume {volume.id}: {reasons(too_full)}", verdicts=too_full)

    def _request(self, row: VolumeRow, source: ClaimRow, target: str | None, by_hand: bool) -> Request:
        volume, pools = row.volume, self._cache.states()
        no_copy = self._copier.no_copy_reasons(
            pool for pool in pools if target is None or pool.name in (source.pool, target)
        )
        for name in (source.pool, target):
            if name in no_copy:
                text = f"volume {volume.id} can't be moved: {name}: {no_copy[name]}"
                raise InvalidRequest(text, public="It can't be moved.")
        request = ClaimRequest.from_spec(row.spec, volume.tenant, volume.size_bytes, volume.id).request
        patterns = None if target is None else (glob.escape(target),)
        # A name also matches the same section on other hosts.
        namesakes = [pool.name for pool in pools if patterns and pool.name != target and matches(pool, patterns)]
        excluded = (source.pool, *no_copy, *namesakes)
        return request._replace(pools=patterns, excluded=excluded, host=None if by_hand else request.host)

    # The flow

    def _flow(self, source: ClaimRow, asked: ClaimRequest, options: MoveOptions, retype: bool) -> None:
        """Returns once the volume is on its target, even if the source still awaits its removal."""
        self._storage.locate(source).require_unused(options.assume_idle)
        steps = [
            Step(self._claim_target, provides="placed", revert=self._clean_up),
            Step(self._fence_source, provides="fenced", revert=self._lift_fence),
            Step(self._claim_data, provides="data_bytes"),
            Step(self._create_target, provides="target", revert=self._record_location),
            Step(self._copy, provides="digest"),
            Step(self._verify),
            Step(self._tag_as_finished, provides="finished", revert=self._record_location),
            Step(self._switch, provides="retiring"),
        ]
        with self._runs.begin() as run, ExitStack() as fence:
            retiring: _Retiring = engine.run(
                "move", steps, run=run, source=source, asked=asked, options=options, fence=fence, retype=retype
            )
            # Nothing is undone from here on: removing the source is only ever tried again.
            try:
                unchanged = retiring.intact and retiring.intact()
                fence.close()
                (self._resumer.delete_source if unchanged else self._resumer.remove_source)(retiring.claim, run.owner)
            except (CapacityError, Superseded) as error:
                LOG.warning(
                    "the old copy of %s on %s is left for reconcile: %s", source.volume_id, source.pool, describe(error)
                )
                with engine.best_effort(f"the old copy of {source.volume_id}"):
                    self._db.write(claims.set_leases, [run.owner.token], 0)

    def _claim_target(self, run: Run, asked: ClaimRequest) -> Placed:
        (placed,) = self._claimer.place([asked], run.owner)
        run.report_on(placed.claim.pool)
        return placed

    def _clean_up(self, run: Run, result: Placed | None, error: Exception) -> None:
        # The cleanup begins with a swap from `copying`, so a switch that did commit is never undone.
        if result:
            self._events.record_failure(result.decision_id, cause_of(result.claim, error))
            with engine.best_effort(f"the cleanup of {result.claim.backend_name} on {result.claim.pool}"):
                self._cleanup.run(result.claim, run.owner, error)

    def _fence_source(self, source: ClaimRow, options: MoveOptions, fence: ExitStack, placed: Placed) -> Reading:
        copy = self._storage.locate(source)
        intact = fence.enter_context(copying.fenced(copy))
        subject = f"volume {source.volume_id}"
        return Reading(copy, subject, placed.claim, placed.pool, intact, True, options.progress, options.rate_limit_mb)

    def _lift_fence(self, source: ClaimRow, fence: ExitStack) -> None:
        with engine.best_effort(f"the failed move of {source.volume_id}"):
            fence.close()

    def _claim_data(self, run: Run, fenced: Reading) -> int:
        return self._copier.claim_data(fenced, run.owner, self._claimer.look_again)

    def _create_target(self, placed: Placed) -> ClaimRow:
        return self._storage.create(placed.claim)

    def _record_location(self, result: ClaimRow | None) -> None:
        """So that the cleanup can hand it to the driver. Reverts run backward, so the newest location is recorded."""
        if result and result.location is not None:
            with engine.best_effort(f"the failed move of {result.volume_id}"):
                self._db.write(claims.record_location, result)

    def _copy(self, run: Run, fenced: Reading, target: ClaimRow, data_bytes: int) -> str:
        return self._copier.copy(fenced, target, run.owner, data_bytes)

    def _verify(self, fenced: Reading, target: ClaimRow, digest: str) -> None:
        self._copier.verify(fenced, target, digest)

    def _tag_as_finished(self, target: ClaimRow) -> ClaimRow:
        """Before the switch, since from then on the target may be the live copy."""
        return self._storage.write_tags(target)

    def _switch(
        self, run: Run, source: ClaimRow, fenced: Reading, finished: ClaimRow, digest: str, retype: bool
    ) -> _Retiring:
        fenced.require_no_writer()
        zone = fenced.pool.settings.availability_zone
        retiring = self._db.write(lifecycle.switch, source, finished, zone, digest, run.owner, retype)
        run.report_on(source.pool)
        self._events.record("move", finished, source=source.pool)
        return _Retiring(retiring, fenced.intact)


@dataclass(eq=False, repr=False)
class MoveResumer(Resumer):
    """Removes the copy that a move leaves behind, but only when the backend shows that no data goes with it.

    The ledger may be an old backup, in which a move that has long since ended is still under way.
    """

    _db: Database
    _cache: PoolCache
    _storage: Storage
    _cleanup: Cleanup

    def resume(self, claim: ClaimRow, owner: Owner) -> None:
        (self._remove_target if claim.state is ClaimState.COPYING else self.remove_source)(claim, owner)

    def _remove_target(self, target: ClaimRow, owner: Owner) -> None:
        """Undo a move that was interrupted before its switch."""
        if found := self._find(target):
            source = self._copy_that_stays(target)
            if tags.UNFINISHED not in found.tags:
                with self._reading(target):
                    # Without the claim in its tags, or a way to change them, it never was tagged as unfinished.
                    finished = CLAIM_TAG in found.tags and self._storage.supports(calls.ADOPT, target)
                    if self._is_resized(target, found) or not self._is_copy(target, source, finished):
                        self._dispute(target)
        self._cleanup.run(target, owner, None)

    def remove_source(self, source: ClaimRow, owner: Owner) -> None:
        """Finish a move whose source may have been written to since the switch."""
        if found := self._find(source):
            target = self._copy_that_stays(source)
            with self._reading(source):
                if self._is_resized(source, found):
                    unchanged = False
                elif source.digest:
                    unchanged = copying.digest(self._storage.locate(source)) == source.digest
                else:
                    # Ledger version 0001 dropped the digest once a delete had begun.
                    unchanged = self._is_copy(source, target, finished=True)
                if not unchanged:
                    self._dispute(source)
        self.delete_source(source, owner)

    def delete_source(self, source: ClaimRow, owner: Owner) -> None:
        """Only for one that is known to be unchanged."""
        try:
            space_kept = delete_data(self._db, self._storage, source, owner)
        except (VolumeInUse, BackendError, OutcomeUnknown):
            self._db.write(claims.defer_to_reconcile, source)
            raise
        self._db.write(claims.release, source, space_kept)

    def _find(self, claim: ClaimRow) -> BackendVolume | None:
        """What stands under the claim's name. Raises where that can't be known."""
        copy = self._storage.locate(claim)
        if copy.backend.supports(calls.LIST):
            return self._storage.listed(claim)
        with copying.opened(copy):
            return copy.volume

    def _copy_that_stays(self, claim: ClaimRow) -> ClaimRow:
        """The volume's copy on record, once its backend has shown it to be whole."""
        row = self._db.read(volumes.get, str(claim.volume_id))
        other = self._db.read(claims.get, row and row.claim_id)
        found = self._find(other) if other and other.id != claim.id else None
        if other and found and found.size_bytes < other.size_bytes and claim.state is ClaimState.RETIRING:
            # The target was cut short. Growing it wouldn't bring the data back, so an operator must decide.
            self._db.write(claims.defer_to_reconcile, claim, disputed=True)
        if not (
            other and found and found.size_bytes >= other.size_bytes and not self._storage.is_foreign(other, found)
        ):
            raise BackendError(f"{_named(claim)} may be the only whole copy, and is kept; see `capacity audit`")
        return other

    @contextmanager
    def _reading(self, claim: ClaimRow) -> Iterator[None]:
        """Keep writers out while it is compared, and raise at the end of the block if one came."""
        if claim.disputed:
            raise _disputed(claim)
        copy = self._storage.locate(claim)
        if not copy.backend.supports(calls.OPEN):
            raise BackendError(f"{_named(claim)} must be read first; run `capacity reconcile` on the host that has it")
        with copying.fenced(copy) as intact:
            yield
            if intact and not intact():
                raise VolumeInUse(f"{_named(claim)} was opened while it was being read")

    def _is_resized(self, claim: ClaimRow, found: BackendVolume) -> bool:
        return is_resized(claim, found, self._cache.record(claim.pool))

    def _is_copy(self, part: ClaimRow, whole: ClaimRow, finished: bool) -> bool:
        original = self._storage.locate(whole)
        if not original.backend.supports(calls.OPEN):
            raise BackendError(
                f"{_named(part)} must be compared first; run `capacity reconcile` where the move was run"
            )
        return copying.is_copy(self._storage.locate(part), original, finished)

    def _dispute(self, claim: ClaimRow) -> NoReturn:
        self._db.write(claims.defer_to_reconcile, claim, disputed=True)
        raise _disputed(claim)


def _disputed(claim: ClaimRow) -> BackendError:
    return BackendError(f"{_named(claim)} was written to after it was copied, and is kept; see `capacity audit`")


def _named(claim: ClaimRow) -> str:
    return f"{claim.backend_name} on {claim.pool}"
