"""The loop around the scheduler: decide, claim, and never refuse on old knowledge."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import sqlalchemy as sa

from capacity import accounting, hooks
from capacity.config.values import Config
from capacity.errors import BackendBusy, Conflict, NoValidPool, QuotaExceeded
from capacity.hooks import Point
from capacity.ledger import affinity, catalog, claims
from capacity.ledger.claims import Bid, ClaimRow, LostRace, Owner
from capacity.ledger.database import Database
from capacity.ledger.schema import ClaimState
from capacity.model import Decision, Explanation, PoolState, PoolStatus, Request, Resource, Verdict, VerdictKind
from capacity.placement import packing
from capacity.placement.gate import Gate, MustWait
from capacity.placement.quotas import Quotas
from capacity.placement.wants import Want, new_claim, pool_draws
from capacity.reports import Board, Reporter
from capacity.shares import Slot
from capacity.trace.writer import TraceWriter
from capacity.units import show_gb, to_gb

if TYPE_CHECKING:
    from capacity.scheduler.engine import Scheduler

T = TypeVar("T")
#: The volume's part of a claim's transaction.
Also = Callable[[sa.Connection, Bid], object]

_MAX_LOSSES = 1000
_MAX_NAMED_POOLS = 20
_ALWAYS_FITS = -(1 << 62)


class Placed(NamedTuple):
    bid: Bid
    decision_id: str
    #: The database's time shortly before the claim was taken.
    at_us: int


class _Pass(NamedTuple):
    want: Want
    request: Request
    decision: Decision
    #: How the pools stood for the next of a batch.
    after: Sequence[PoolState]


class Placer:
    """A process's threads take turns here, so they never race each other and its trace is one sequence."""

    def __init__(
        self, db: Database, config: Config, board: Board, reporter: Reporter, trace: TraceWriter | None
    ) -> None:
        self._db = db
        self._config = config
        self._board = board
        self._reporter = reporter
        self._trace = trace
        self.quotas = Quotas(db, board.view)
        #: Finishes interrupted work, of these tenants and on these backends, which may free space. Set by the part
        #: that can.
        self.recover: Callable[[Collection[str], Collection[str]], object] = lambda *_: None
        #: Decisions by outcome, and "rescheduled".
        self.counts: Counter[str] = Counter()

    def place(
        self,
        wants: Sequence[Want],
        owner: Owner | None,
        lease_s: float,
        also: Also | None = None,
        slot: Slot | None = None,
    ) -> list[Placed]:
        """Claim for all of the wants, or for none. The result is in their order.

        With a `slot`, the chosen backend is one that has a place for this thread, and the slot holds that place.
        """
        order = sorted(range(len(wants)), key=lambda at: -wants[at].request.size_bytes)
        ordered = [wants[at] for at in order]
        gate = Gate(self._config, self._board, self._reporter, (want.request for want in wants), slot)
        attempt = functools.partial(self._place_once, ordered, owner and owner.token, lease_s, also, gate)
        tenants = {want.request.tenant for want in wants}
        placed = self._persist(attempt, gate, tenants, self._config.shard, batch=len(wants) > 1)
        return [each for _, each in sorted(zip(order, placed, strict=True), key=lambda pair: pair[0])]

    def grow(self, claim: ClaimRow, size_bytes: int, owner: Owner, also: Also, taken: bool = False) -> ClaimRow:
        """Claim a volume's growth to this size, where it is. Space that it has `taken` already needs no room."""
        self._reporter.ensure_fresh([claim.backend])
        return self._persist(lambda *_: self._grow_once(claim, size_bytes, owner, also, taken), None, [claim.tenant])

    def explain(self, want: Want) -> Explanation:
        def look(shard: tuple[int, int] | None) -> Explanation:
            while True:
                try:
                    with self._board.held():
                        self._board.sync(everything=True)
                        request = self._request(want, shard)
                        found = self._caught_up().explain(request, self._config.policy_for(request.tenant))
                        if found.pool:
                            gate.admit(found.pool)
                        return found
                except MustWait as chosen:
                    gate.wait_for(chosen.backend)

        gate = Gate(self._config, self._board, self._reporter, [want.request], None)
        found = look(self._config.shard)
        if found.pool is None:
            self._reporter.before_refusal(self._worth_asking(found.verdicts, gate))
            found = look(None)
        return self.quotas.applied_to(found, want.request)

    def _persist(
        self,
        attempt: Callable[[tuple[int, int] | None, bool], T],
        gate: Gate | None,
        tenants: Collection[str],
        shard: tuple[int, int] | None = None,
        batch: bool = False,
    ) -> T:
        """Run `attempt(shard, final)` until it has claimed, or has been refused with all that can be known."""
        final, losses = False, 0
        while losses < _MAX_LOSSES:
            try:
                with self._board.held():
                    return attempt(shard, final)
            except LostRace:
                # What was known is out of date, so a refusal would again need a fresh look.
                final, losses = False, losses + 1
            except MustWait as chosen:
                assert gate
                gate.wait_for(chosen.backend)
            except (NoValidPool, QuotaExceeded) as refusal:
                if final and gate and gate.busy and isinstance(refusal, NoValidPool):
                    busy = ", ".join(sorted(gate.busy))
                    raise BackendBusy(f"only {busy} can take it, and holds its whole share of the threads") from None
                if final:
                    raise
                if shard is None:
                    self.look_again(refusal.verdicts if isinstance(refusal, NoValidPool) else [], tenants, gate, batch)
                    final = True
                shard = None
        raise Conflict(f"rivals took each chosen pool first, {_MAX_LOSSES} times over; try again")

    def look_again(
        self, verdicts: Sequence[Verdict], tenants: Collection[str], gate: Gate | None = None, batch: bool = False
    ) -> None:
        """Learn all that could overturn a refusal."""
        backends = self._worth_asking(verdicts, gate, batch)
        with self._board.held():
            sharing = self._board.with_store_mates(backends)
        self.recover(tenants, sharing)
        self._reporter.before_refusal(backends)
        self._board.sync(everything=True)

    def _worth_asking(self, verdicts: Sequence[Verdict], gate: Gate | None, batch: bool = False) -> set[str]:
        """The backends whose next report could change a verdict. In a batch, any might take another member."""
        with self._board.held():
            backends = {
                pool.backend
                for verdict in verdicts
                if (pool := self._board.states.get(verdict.pool)) and pool.status is not PoolStatus.DISABLED
                if batch or verdict.kind is not VerdictKind.UNSUITABLE or pool.settings.filter_function
            }
        return {name for name in backends - gate.busy if gate.may_use(name)} if gate else backends

    def _place_once(
        self,
        wants: Sequence[Want],
        token: str | None,
        lease_s: float,
        also: Also | None,
        gate: Gate,
        shard: tuple[int, int] | None,
        final: bool,
    ) -> list[Placed]:
        self._board.sync()
        scheduler = self._caught_up()
        requests = [gate.without_busy(self._request(want, shard)) for want in wants]
        passes, verdicts = self._decide(scheduler, wants, requests)
        if verdicts is not None and len(wants) > 1:
            asks = [(request, self._config.policy_for(request.tenant)) for request in requests]
            if packed := packing.search(scheduler, self._board.view.members, asks):
                passes, verdicts = self._decide(scheduler, wants, packed)
        if verdicts is not None:
            if final and not gate.busy:
                self._record(passes, "refused")
            raise _refusal(passes[-1].request.size_bytes, verdicts, len(wants), len(passes))
        bids = []
        for want, _, decision, _ in passes:
            gate.admit(str(decision.pool))
            bid = want.bid(self._board.view.records[str(decision.pool)], token)
            bids.append(self.quotas.added_to(bid, want.paid_bytes, new_volume=not want.on_record))

        def volumes_part(tx: sa.Connection) -> None:
            for want, bid in zip(wants, bids, strict=True):
                if want.request.volume_type and not want.on_record:
                    catalog.require_type(tx, want.request.volume_type)
                if also:
                    also(tx, bid)
                if any(want.wishes):
                    affinity.bind(tx, want.wishes, want.volume_id or bid.claim.id, bid.claim.pool)

        try:
            self._take(bids, lease_s, volumes_part)
        except LostRace:
            self._record(passes, "retried", bids)
            raise
        except QuotaExceeded as error:
            if final:
                self._record(passes, "quota", bids, str(error))
            raise
        ids = self._record(passes, "placed", bids)
        return [Placed(bid, each, self._board.view.cursor.now_us) for bid, each in zip(bids, ids, strict=True)]

    def _grow_once(self, claim: ClaimRow, size_bytes: int, owner: Owner, also: Also, taken: bool) -> ClaimRow:
        record = self._board.record(claim.pool)
        pool, specs = self._board.states[claim.pool], claim.spec.get("extra_specs", {})
        if pool.status is not PoolStatus.UP:
            kind, reason = VerdictKind.DOWN, f"is {pool.status}" + (f": {pool.reason}" if pool.reason else "")
        else:
            kind, reason = VerdictKind.FULL, accounting.shortfall(pool, size_bytes, specs, claim.size_bytes) or ""
        if reason and not (taken and kind is VerdictKind.FULL):
            verdict = Verdict(pool.name, kind, reason=reason, room_gb=to_gb(accounting.room_bytes(pool)))
            text = f"volume {claim.volume_id} can't grow to {show_gb(size_bytes)} GB: {pool.name}: {reason}"
            raise NoValidPool(text, verdicts=[verdict])
        legs = accounting.legs(pool, size_bytes, specs, claim.size_bytes)
        if taken:
            legs = {resource: leg._replace(need=_ALWAYS_FITS) for resource, leg in legs.items()}
        growth = new_claim(record, ClaimState.EXTENDING, claim.tenant, legs[Resource.SPACE].amount, claim.spec)
        growth = growth._replace(volume_id=claim.volume_id, backend_name=claim.backend_name, owner=owner.token)
        bid = self.quotas.added_to(Bid(growth, record, pool_draws(record, legs)), new_volume=False)
        self._take([bid], owner.lease_s, lambda tx: also(tx, bid))
        return growth

    def _take(self, bids: Sequence[Bid], lease_s: float, also: Callable[[sa.Connection], object]) -> None:
        hooks.reached(Point.DECIDED)
        try:
            numbers = self._db.write(claims.take, bids, lease_s, also)
        except LostRace:
            if reason := self.quotas.refusal_of(bids):
                raise QuotaExceeded(reason) from None
            self._board.sync(also={bid.claim.store_id for bid in bids})
            raise
        self._board.apply(bids, numbers)

    def _request(self, want: Want, shard: tuple[int, int] | None) -> Request:
        request = want.request._replace(shard=shard) if shard else want.request
        return request._replace(**self._db.read(affinity.rule, want.wishes)._asdict()) if any(want.wishes) else request

    def _decide(
        self, scheduler: "Scheduler", wants: Sequence[Want], requests: Sequence[Request]
    ) -> tuple[list[_Pass], list[Verdict] | None]:
        """A pass for each want, each after those before it, and the verdicts if the last one found no pool."""
        passes: list[_Pass] = []
        try:
            for want, request in zip(wants, requests, strict=True):
                policy = self._config.policy_for(request.tenant)
                decision, after = scheduler.decide(request, policy), []
                if decision.pool and len(passes) + 1 < len(wants):
                    store = list(self._board.view.members[scheduler.pools[decision.pool].store])
                    after = packing.charged(scheduler, store, decision.pool, request)
                passes.append(_Pass(want, request, decision, after))
                if decision.pool is None:
                    # Within a shard, a miss is not yet a refusal that needs its reasons.
                    return passes, [] if request.shard else scheduler.verdicts(request, policy)
                for pool in after:
                    scheduler.put(pool)
            return passes, None
        finally:
            for name in _supposed(passes):
                scheduler.put(self._board.states[name])

    def _record(
        self, passes: Sequence[_Pass], outcome: str, bids: Sequence[Bid] = (), detail: str | None = None
    ) -> list[str]:
        ids = []
        for (want, request, decision, after), bid in itertools.zip_longest(passes, bids):
            own = "retried" if outcome == "refused" and decision.pool else outcome
            self.counts[own] += 1
            self.counts["rescheduled"] += want.attempt > 1 and own != "retried"
            if self._trace is None:
                ids.append("")
                continue
            about: dict[str, Any] = {
                "operation": want.operation,
                "volume_id": want.volume_id,
                "claim_id": bid and bid.claim.id,
                "attempt": want.attempt,
                "same_pool_as": want.wishes.same_pool_as,
                "different_pool_from": want.wishes.different_pool_from,
                "detail": detail,
            }
            ids.append(self._trace.decision(request, self._config.policy_for(request.tenant), decision, own, **about))
            self._trace.update(after)
        self._board.unseen.update(_supposed(passes))
        return ids

    @functools.cached_property
    def _scheduler(self) -> "Scheduler":
        # It brings NumPy, which a command that places nothing shouldn't pay for.
        from capacity.scheduler.engine import Scheduler

        return Scheduler()

    def _caught_up(self) -> "Scheduler":
        """The scheduler, with the board's changes passed on to it and to the trace."""
        scheduler, states = self._scheduler, self._board.states
        changed = [states[name] for name in self._board.unseen if name in states]
        removed = [name for name in self._board.unseen if name not in states]
        for pool in changed:
            scheduler.put(pool)
        for name in removed:
            scheduler.remove(name)
        if self._trace:
            self._trace.update(changed, removed)
        self._board.unseen.clear()
        return scheduler


def _supposed(passes: Sequence[_Pass]) -> Iterator[str]:
    return (pool.name for each in passes for pool in each.after)


def _refusal(size_bytes: int, verdicts: Sequence[Verdict], count: int, position: int) -> NoValidPool:
    reasons = [f"{verdict.pool}: {verdict.reason}" for verdict in verdicts[:_MAX_NAMED_POOLS]]
    if len(verdicts) > _MAX_NAMED_POOLS:
        reasons.append(f"and {len(verdicts) - _MAX_NAMED_POOLS} more pools")
    batch = f" once {position - 1} of the {count} claims are placed" if count > 1 else ""
    text = f"no pool can take {show_gb(size_bytes)} GB{batch}: {'; '.join(reasons) or 'there are no pools'}"
    return NoValidPool(text, verdicts=verdicts)
