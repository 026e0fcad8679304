"""What all kinds of move share: the checks, the request for a target, and its claim."""

import abc
import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from capacity.errors import Conflict, InvalidRequest, NoValidPool
from capacity.flows.cleanup import Cleanup, cause_of
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run
from capacity.ledger import affinity, dependants, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.database import Database
from capacity.ledger.proposals import BeginOperation
from capacity.ledger.volumes import VolumeRow
from capacity.model import PoolState, Status, Verdict
from capacity.model.pool import backend_of
from capacity.model.states import ClaimState, Operation
from capacity.placement.placer import Placed
from capacity.placement.refusals import reasons
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.copier import NoRoomForData, Progress
from capacity.pools.reporter import Reporter
from capacity.scheduler.filters import matches
from capacity.trace.events import Events

T = TypeVar("T")

#: Of these pools, those that one kind of move can't use, with the reasons.
Unable = Callable[[Iterable[PoolState]], Mapping[str, str]]


class MoveOptions(NamedTuple):
    #: The operator knows that nothing has the volume open, where its driver can't tell.
    assume_idle: bool = False
    rate_limit_mb: float | None = None
    progress: Progress | None = None


class Wanted(NamedTuple):
    """A move as it is asked for."""

    row: VolumeRow
    #: None for the best other pool.
    target: str | None = None
    options: MoveOptions = MoveOptions()
    #: An operator named the pool, so it needn't be on the host that the volume was created for.
    by_hand: bool = False
    #: For a retype: why its pool doesn't suit the type in `row.spec`, which the switch gives it.
    cant_stay: str = ""


class Moving(NamedTuple):
    """A move that has passed its checks."""

    wanted: Wanted
    source: ClaimRow
    asked: ClaimRequest
    #: For a live move: whether the mirror leaves holes as holes.
    keeps_holes: bool = True
    #: For one of a group, which is claimed as a whole before any member moves.
    placed: Placed | None = None
    data_bytes: int | None = None

    def along_with(self, volume_ids: Iterable[str]) -> "Moving":
        """So that its rules with these volumes don't hold it back."""
        rules = self.asked.affinity._replace(moving_with=frozenset(volume_ids))
        return self._replace(asked=self.asked._replace(affinity=rules))


class Way(abc.ABC):
    """One way to get a volume's data onto its target."""

    @abc.abstractmethod
    def check(self, wanted: Wanted) -> Moving:
        """Raise if it can't move so. Nothing is changed."""

    @abc.abstractmethod
    def claim_data(self, run: Run, moving: Moving, placed: Placed) -> int:
        """The physical space that it may take on a thin target."""

    @abc.abstractmethod
    def transfer(self, run: Run, moving: Moving) -> None:
        """Returns once the volume is on its target, even if the source still awaits its removal."""


@dataclass(eq=False, repr=False)
class Targets:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _events: Events
    _claimer: Claimer
    _cleanup: Cleanup

    def is_there(self, wanted: Wanted) -> bool:
        """Whether it is on the pool that was named. This also brings the pools' figures up to date."""
        volume, target = wanted.row.volume, wanted.target
        self._reporter.ensure_fresh([backend_of(name) for name in (volume.pool, target) if name])
        if target is None:
            # Until a backend has answered, nothing is known of whether it can take a copy.
            self._reporter.ensure_contact()
            return False
        return self._cache.record(target).state.name == volume.pool and volume.status is not Status.MOVING

    def source_of(self, row: VolumeRow, operation: Operation) -> ClaimRow:
        volumes.require_idle(row.volume, operation)
        self._db.read(dependants.require_no_snapshots, row.volume, "moved")
        self._db.read(dependants.require_unread, row, "moved")
        return claim_of(self._db, row)

    def ask(
        self,
        wanted: Wanted,
        source: ClaimRow,
        host: str | None,
        unable: Unable,
        mirror: Mapping[str, Any] | None = None,
    ) -> Moving:
        """For a pool that this host can reach. With a `mirror`, it is a live move."""
        row, target, pools = wanted.row, wanted.target, self._cache.states()
        volume = row.volume
        left_out = dict(unable(pool for pool in pools if target is None or pool.name in (source.pool, target)))
        for name in (source.pool, target):
            if name in left_out:
                text = f"volume {volume.id} can't be moved: {name}: {left_out[name]}"
                raise InvalidRequest(text, public="It can't be moved.")
        left_out[source.pool] = wanted.cant_stay or "is the pool that the volume is leaving"
        request = ClaimRequest.from_spec(row.spec, volume.tenant, volume.size_bytes, volume.id).request
        patterns = None if target is None else (glob.escape(target),)
        # A name also matches the same section on other hosts.
        namesakes = [pool.name for pool in pools if patterns and pool.name != target and matches(pool, patterns)]
        request = request._replace(pools=patterns, excluded=(*left_out, *namesakes), host=host)
        state = ClaimState.COPYING if mirror is None else ClaimState.MIRRORING
        change = BeginOperation(row, Operation.MOVE if mirror is None else Operation.LIVE_MOVE, bool(wanted.cant_stay))
        asked = ClaimRequest(request, Affinity(volume.id), state, volume.id, change, mirror=mirror, left_out=left_out)
        return Moving(wanted, source, asked)

    def until_room(self, members: Sequence[Moving], attempt: Callable[[Sequence[Moving]], T]) -> T:
        """A thin pool is chosen by the volumes' sizes. If it lacks physical space for their data, try the next best."""
        volume_id, too_full = members[0].source.volume_id, list[Verdict]()
        while True:
            try:
                return attempt(members)
            except Superseded:
                raise Conflict(f"the move of volume {volume_id} stalled past its lease, and was taken over") from None
            except NoRoomForData as refusal:
                too_full += refusal.verdicts
                members = [_without(each, refusal.verdicts[0].pool) for each in members]
                if members[0].wanted.target is not None:
                    break
            except NoValidPool as refusal:
                if not too_full:
                    self._blame_ties(members, refusal)
                    raise
                tried = {verdict.pool for verdict in too_full}
                too_full += [verdict for verdict in refusal.verdicts if verdict.pool not in tried]
                break
        raise NoValidPool(f"no pool can take volume {volume_id}: {reasons(too_full)}", verdicts=too_full)

    def _blame_ties(self, members: Sequence[Moving], refusal: NoValidPool) -> None:
        for each in members:
            volume_id = str(each.source.volume_id)
            if self._db.read(affinity.rule, each.asked.affinity).together_on in ((), (each.source.pool,)):
                drain = "" if each.asked.affinity.moving_with else "drain its pool, which moves them together, or "
                if drain and each.asked.mirror == {}:
                    drain = "move its group one by one with `capacity move begin --split`, or "
                hint = f"{drain}free it from the volumes that it must be with: `capacity volume untie {volume_id}`"
                raise NoValidPool(str(refusal), verdicts=refusal.verdicts, hint=hint) from None

    def claim(self, run: Run, moving: Moving) -> Placed:
        return moving.placed or self.claim_all(run, [moving])[0]

    def claim_all(self, run: Run, members: Sequence[Moving]) -> list[Placed]:
        placed = self._claimer.place([each.asked for each in members], run.owner)
        run.report_on(placed[0].claim.pool)
        return placed

    def give_up(self, run: Run, result: Placed | None, error: Exception) -> None:
        # The cleanup begins with a swap from the claim's first state, so a switch that did commit is never undone.
        if result:
            self._events.record_failure(result.decision_id, cause_of(result.claim, error))
            with engine.best_effort(f"the cleanup of {result.claim.backend_name} on {result.claim.pool}"):
                self._cleanup.run(result.claim, run.owner, error)


def _without(moving: Moving, pool: str) -> Moving:
    request = moving.asked.request
    return moving._replace(asked=moving.asked._replace(request=request._replace(excluded=(*request.excluded, pool))))
