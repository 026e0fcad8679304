"""Finds the work whose owner has gone, takes it over, and hands it to the operation that the table of states names.

Each backend's work is done in a thread of its own, since any call can hang.
"""

import abc
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from capacity import actors, background
from capacity.backends.shares import ThreadShares
from capacity.errors import BackendBusy, BackendError, CapacityError, LedgerError, OutcomeUnknown, describe
from capacity.ledger import claims, unused_claims, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.leases import Leases
from capacity.ledger.volumes import VolumeRow
from capacity.model import Repair, Volume
from capacity.model.pool import backend_of
from capacity.model.states import ClaimState, Content, Operation
from capacity.pools.follow_ups import FollowUps, ReportOn
from capacity.pools.storage import Storage
from capacity.trace.events import Events

LOG = logging.getLogger(__name__)

#: How long after it began a refusal still waits for work that may free the space that it needs.
REFUSAL_WAIT_S = 5.0
_LONGEST_WAIT_S = 3600
_SLOW_S = 0.5
_CLOSE_S = 2.0
# A call that hangs keeps its own claim. Later runs get on with the backend's others, up to this many threads.
_MAX_RUNS_PER_BACKEND = 4


class Resumer(abc.ABC):
    """How an operation is finished or undone once its owner has gone. Each module in `flows/` has its own."""

    @abc.abstractmethod
    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        """`owner` has taken the claim over. Returns what was done, if not the repair that the table names."""

    def resume_without_claim(self, row: VolumeRow) -> str | None:
        """For a volume that was left in this operation with no claim. Returns what was done, if anything."""
        return None


class Chore(abc.ABC):
    """Work on a claim's copy that falls due although the claim has no lease."""

    #: What the repair is called.
    repair: ClassVar[str]

    @abc.abstractmethod
    def due(self) -> list[ClaimRow]: ...

    @abc.abstractmethod
    def do(self, claim: ClaimRow, owner: Owner) -> str | None:
        """Returns what was done, if not `repair`. Empty text is nothing worth a mention."""


class _Due(NamedTuple):
    claim: ClaimRow
    #: None where its lease has run out.
    chore: Chore | None = None

    @property
    def repair(self) -> str:
        return self.chore.repair if self.chore else self.claim.state.rule.repair


class _Run(NamedTuple):
    backend: str
    began_s: float
    done: "futures.Future[list[Repair]]"


@dataclass(eq=False, repr=False)
class Reconciler:
    _db: Database
    _leases: Leases
    _storage: Storage
    _follow_ups: FollowUps
    _shares: ThreadShares
    _events: Events
    _resumers: Mapping[Operation, Resumer]
    _chores: Sequence[Chore]

    def __post_init__(self) -> None:
        assert self._resumers.keys() == set(Operation), "every operation needs a resumer"
        self._lock = threading.Lock()
        self._runs: list[_Run] = []
        self._sweeping: set[str] = set()
        #: By backend, when a refusal may next sweep its tombstones, and when it may next take up any of its work.
        self._sweep_from_s: dict[str, float] = defaultdict(lambda: -math.inf)
        self._resting_until_s: dict[str, float] = defaultdict(lambda: -math.inf)
        self._closed = False

    def run(self, backends: Collection[str] | None = None) -> list[Repair]:
        """On these backends, or on all."""
        repairs = self.release_expired()
        for each in self._start_all(backends):
            repairs += each.done.result()
        return repairs + list(self._resume_without_claims())

    def start(self) -> None:
        """The same without waiting for any backend, for a job that must run again on time."""
        self.release_expired()
        list(self._resume_without_claims())
        self._start_all()

    def before_refusal(self, tenants: Collection[str], backends: Collection[str]) -> None:
        """Take up the work of these tenants and on these backends, and wait for it for a few seconds at most."""
        now_s = time.monotonic()
        self.release_expired()
        due = [
            d for d in self._due() if _is_quick(d.claim) and (d.claim.tenant in tenants or d.claim.backend in backends)
        ]
        late = [
            c
            for c in self._db.read(claims.tombstones)
            if c.backend in backends and now_s > self._sweep_from_s[c.backend]
        ]
        self._start(due, late, lambda backend: now_s >= self._resting_until_s[backend])
        needed = {*backends, *(each.claim.backend for each in due)}
        for each in (each for each in self._running() if each.backend in needed):
            if (left_s := each.began_s + REFUSAL_WAIT_S - time.monotonic()) > 0:
                with suppress(BackendBusy), self._shares.slot(each.backend):
                    futures.wait([each.done], left_s)
        list(self._resume_without_claims())

    def release_expired(self) -> list[Repair]:
        """Release the claims that no operation has begun on. No backend hears of it, so a dry run may do this."""
        repairs = []
        for claim in self._db.read(claims.expired):
            if not claim.state.rule.resumed_by and self._db.write(unused_claims.drop, claim, only_if_expired=True):
                self._events.record("release", claim)
                repairs.append(Repair(claim.state.rule.repair, claim.pool))
        return repairs

    def unblock(self, volume_id: str) -> list[Repair]:
        """Finish the operation that one volume is in, if its lease has run out."""
        repairs = []
        for claim in self._db.read(claims.of_volume, volume_id):
            if claim.expired and claim.state.rule.blocks_volume:
                with self._shares.slot(claim.backend):
                    repairs += self._finish([_Due(claim)], [])
        return repairs + list(self._resume_without_claims(volume_id))

    def unpin(self, row: VolumeRow) -> None:
        """End the interrupted work that reads a volume or its snapshots, and so keeps it from being changed."""
        for claim in self._db.read(claims.expired_readers):
            source = self._db.read(claims.get, claim.parent_id)
            if (
                source
                and row.volume.id in (source.volume_id, source.spec.get("snapshot_of"))
                and claim.volume_id != row.volume.id
            ):
                with self._shares.slot(claim.backend):
                    self._finish([_Due(claim)], [])

    def wait(self, volume_id: str, busy: Callable[[Volume], bool]) -> Volume | None:
        """Wait for another owner's result, or take the work back if that owner goes too. None if it is gone."""
        deadline, pause_s = time.monotonic() + _LONGEST_WAIT_S, 0.01
        failure = None
        with self._shares.slot() as slot:
            while (row := self._db.read(volumes.get, volume_id)) and busy(row.volume):
                if failure or time.monotonic() > deadline:
                    raise OutcomeUnknown(
                        f"volume {volume_id} is still {row.volume.status}: {failure or 'someone else has it'}"
                    )
                # Between two attempts it has no pool, and those who wait for such volumes share one limit.
                slot.take(backend_of(row.volume.pool or "") or "a failed attempt's backend")
                time.sleep(pause_s := min(0.5, 2 * pause_s))
                failure = next((repair.error for repair in self.unblock(volume_id) if repair.error), None)
        return row.volume if row else None

    def close(self) -> None:
        """Take up nothing more, and give the calls under way a moment to end."""
        self._closed = True
        futures.wait([each.done for each in self._running()], _CLOSE_S)

    def _due(self) -> list[_Due]:
        """Leftovers last, since the operation that left one may still need it."""
        found = [_Due(claim) for claim in self._db.read(claims.overdue)]
        found += [_Due(claim, chore) for chore in self._chores for claim in chore.due()]
        return sorted(found, key=lambda each: each.claim.state.rule.content is Content.GARBAGE)

    def _running(self) -> list[_Run]:
        return [each for each in self._runs if not each.done.done()]

    def _start_all(self, backends: Collection[str] | None = None) -> list[_Run]:
        return self._start(
            self._due(), self._db.read(claims.tombstones), lambda name: backends is None or name in backends
        )

    def _start(self, due: Sequence[_Due], tombstones: Sequence[ClaimRow], wanted: Callable[[str], bool]) -> list[_Run]:
        started, now_s = [], time.monotonic()
        with self._lock:
            running = self._running()
            for backend in filter(wanted, sorted({c.backend for c in (*(each.claim for each in due), *tombstones)})):
                own = [each for each in due if each.claim.backend == backend]
                late = [claim for claim in tombstones if claim.backend == backend]
                others = sum(each.backend == backend for each in running)
                if others >= _MAX_RUNS_PER_BACKEND:
                    work = partial(_turned_down, own, f"{backend} has not answered {others} earlier calls")
                else:
                    work = partial(self._finish_in_background, backend, own, late)
                started.append(_Run(backend, now_s, background.start(f"reconcile {backend}", work)))
            self._runs = running + started
        return started

    def _finish_in_background(self, backend: str, due: Sequence[_Due], late: Sequence[ClaimRow]) -> list[Repair]:
        began_s = time.monotonic()
        if late:
            self._sweep_from_s[backend] = began_s + self._leases.lease_s
        try:
            repairs = self._finish(due, late)
        except Exception as error:
            LOG.warning("%s was not reconciled: %s", backend, error, exc_info=not isinstance(error, CapacityError))
            raise
        # Work that fails slowly is then left alone for nine times as long, so that it doesn't hold up every refusal.
        if (spent_s := time.monotonic() - began_s) > _SLOW_S and any(repair.error for repair in repairs):
            self._resting_until_s[backend] = began_s + 10 * spent_s
        return repairs

    def _finish(self, due: Sequence[_Due], tombstones: Sequence[ClaimRow]) -> list[Repair]:
        repairs = []
        # A pool that is down or times out is tried once, not once for each of its claims.
        down: dict[str, str] = {}
        with self._follow_ups.after_block() as report_on:
            for each in due:
                with suppress(Superseded):
                    repairs.append(self._try(each.repair, partial(self._resume, each, report_on), each.claim, down))
            for claim in tombstones:
                repairs.append(self._try("remove a late copy", partial(self._sweep, claim, report_on), claim, down))
        return [repair for repair in repairs if repair.action]

    def _try(self, action: str, work: Callable[[], str | None], claim: ClaimRow, down: dict[str, str]) -> Repair:
        """Do work on a claim if its pool is up."""
        if self._closed:
            down[claim.pool] = "the manager is closed"
        if claim.pool not in down:
            try:
                self._storage.locate(claim)
            except BackendError as error:
                down[claim.pool] = describe(error)
        if claim.pool in down:
            return Repair(action, claim.pool, claim.volume_id, down[claim.pool])
        try:
            return Repair(action if (done := work()) is None else done, claim.pool, claim.volume_id)
        except LedgerError:
            raise
        except CapacityError as error:
            if isinstance(error, OutcomeUnknown):
                down[claim.pool] = describe(error)
            return Repair(action, claim.pool, claim.volume_id, describe(error))

    def _resume(self, due: _Due, report_on: ReportOn) -> str | None:
        with self._leases.operation() as owner, actors.acting_as(actors.RECONCILE):
            claim = due.claim if due.chore else self._db.write(claims.take_over_with_set, due.claim, owner)
            report_on(claim.pool)
            if due.chore:
                return due.chore.do(claim, owner)
            assert claim.state.rule.resumed_by
            return self._resumers[claim.state.rule.resumed_by].resume(claim, owner)

    def _sweep(self, claim: ClaimRow, report_on: ReportOn) -> str:
        """Delete again a name under which a create may have landed late."""
        # A sweep takes no lease, so nothing else would stop a second sweep of a name while the first one hangs.
        with self._lock:
            if claim.id in self._sweeping:
                return ""
            self._sweeping.add(claim.id)
        try:
            self._storage.delete_garbage(claim)
        finally:
            self._sweeping.discard(claim.id)
        report_on(claim.pool)
        self._db.write(claims.drop_old_tombstone, claim.id)
        return ""

    def _resume_without_claims(self, volume_id: str | None = None) -> Iterator[Repair]:
        for row in self._db.read(volumes.stalled):
            if row.operation and volume_id in (None, row.volume.id):
                with suppress(Superseded):
                    if action := self._resumers[row.operation].resume_without_claim(row):
                        yield Repair(action, None, row.volume.id)


def _is_quick(claim: ClaimRow) -> bool:
    """Whether a refusal may wait for its repair.

    A copy with a digest would have to be read whole. A disputed one waits for an operator, unless it is a revert's.
    """
    return not (claim.digest or claim.disputed) or claim.state is ClaimState.REVERTING


def _turned_down(due: Sequence[_Due], reason: str) -> list[Repair]:
    return [Repair(each.repair, each.claim.pool, each.claim.volume_id, reason) for each in due]
