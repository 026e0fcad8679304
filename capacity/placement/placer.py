"""The loop around the scheduler: decide, claim, and never refuse on old knowledge."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from capacity import accounting, hooks
from capacity.backends.agent_status import RESTARTING
from capacity.backends.shares import Slot
from capacity.config.values import Config
from capacity.errors import AgentDown, BackendBusy, Conflict, NoValidPool, QuotaExceeded
from capacity.hooks import Point
from capacity.ledger import affinity, proposals
from capacity.ledger.claims import ClaimRow, LostRace, Owner
from capacity.ledger.database import Database
from capacity.ledger.proposals import BeginOperation, ProposedClaim
from capacity.model import Explanation, PoolState, PoolStatus, Request, VerdictKind
from capacity.model.decision import Choice, Verdicts
from capacity.model.pool import backend_of
from capacity.placement import growth, mismatch, packing, refusals, trash
from capacity.placement.decision_log import DecisionLog, Pass, as_they_are
from capacity.placement.quotas import Quotas
from capacity.placement.request import ClaimRequest
from capacity.placement.waits import BackendWaits, MustWait
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.trace.writer import TraceWriter
from capacity.units import to_gb

if TYPE_CHECKING:
    from capacity.scheduler.engine import Scheduler

T = TypeVar("T")
Shard = tuple[int, int] | None

MAX_LOSSES = 1000
_TRACED_REASONS = 3


class UnconfirmedRefusal(Exception):
    """There is no room by what is known. Bring these backends' figures up to date, and ask again with `final`."""

    def __init__(self, backends: set[str]) -> None:
        self.backends = backends


class Placed(NamedTuple):
    claim: ClaimRow
    #: As the decision saw it.
    pool: PoolState
    #: None where an unused claim was used, which takes no decision.
    decision_id: str | None = None
    #: The database's time shortly before the claim was taken.
    at_us: int = 0


class Placer:
    """A process's threads decide and claim with the pool cache locked, so they never race each other."""

    def __init__(
        self, config: Config, db: Database, cache: PoolCache, reporter: Reporter, trace: TraceWriter | None
    ) -> None:
        self._config = config
        self._db = db
        self._cache = cache
        self._reporter = reporter
        self.log = DecisionLog(config, cache, trace)
        self.quotas = Quotas(db, cache)

    def waits_for(self, asked: Sequence[ClaimRequest], slot: Slot | None = None) -> BackendWaits:
        """With a `slot`, the chosen backend will be one that has a place for this thread, and the slot takes it."""
        return BackendWaits(self._config, self._cache, self._reporter, (each.request for each in asked), slot)

    def place(
        self, asked: Sequence[ClaimRequest], owner: Owner | None, waits: BackendWaits, final: bool
    ) -> list[Placed]:
        """Take a claim for each request, or none. The result is in their order."""
        order = sorted(range(len(asked)), key=lambda at: -asked[at].request.size_bytes)
        attempt = functools.partial(self._place_once, [asked[at] for at in order], owner and owner.token, waits)
        placed = self._until_decided(attempt, final, waits, None if final else self._config.shard)
        return [each for _, each in sorted(zip(order, placed, strict=True), key=lambda pair: pair[0])]

    def grow(
        self, claim: ClaimRow, size_bytes: int, owner: Owner, change: BeginOperation, unchecked: bool, final: bool
    ) -> ClaimRow:
        """Claim a volume's growth to this size, where it is. Space that it has taken already is claimed `unchecked`."""

        def attempt(_: Shard, final: bool) -> ClaimRow:
            try:
                proposed = growth.proposed(self._db, self._cache, claim, size_bytes, owner, change, unchecked)
                self._take([self.quotas.added_to(proposed)])
                return proposed.claim
            except (NoValidPool, QuotaExceeded) as refusal:
                if final:
                    self.log.refused_growth(self._synced_scheduler(), claim, size_bytes, refusal)
                elif isinstance(refusal, NoValidPool):
                    raise UnconfirmedRefusal(self._worth_asking(Verdicts.of(refusal.verdicts))) from None
                raise

        return self._until_decided(attempt, final)

    def explain(self, asked: ClaimRequest) -> Explanation:
        def look(shard: Shard) -> Explanation:
            while True:
                try:
                    with self._cache.locked():
                        self._cache.sync(everything=True)
                        request = self._request(asked, shard)
                        found = self._synced_scheduler().explain(request, self._config.policy_for(request.tenant))
                        if found.pool:
                            waits.require_ready(found.pool)
                        return found
                except MustWait as chosen:
                    waits.wait_for(chosen.backend)

        waits = self.waits_for([asked])
        found = look(self._config.shard)
        if found.pool is None:
            self._reporter.before_refusal(self._worth_asking(Verdicts.of(found.verdicts), waits))
            found = look(None)
        verdicts = Verdicts.of(found.verdicts)
        if not found.pool and (hint := trash.to_blame(self._db, self._cache, asked.request, verdicts)):
            found = replace(found, suggestions=(*found.suggestions, hint))
        found = self.quotas.applied_to(replace(found, verdicts=tuple(asked.with_own_reasons(verdicts))), asked.request)
        if 0 < found.largest_gb < to_gb(asked.least_bytes) and not found.pool:
            # The first suggestion is a smaller size, which would be too small for its source.
            return replace(found, suggestions=found.suggestions[1:])
        return found

    def unsuitable(self, request: Request, pool: PoolState) -> str | None:
        """Why the filters don't let the pool have it, whatever its status and its room."""
        with self._cache.locked():
            policy, up = self._config.policy_for(request.tenant), pool._replace(status=PoolStatus.UP)
            verdict = self._scheduler.judge(request, policy, up)
            return verdict.reason if verdict.kind is VerdictKind.UNSUITABLE else None

    def why_none_match(self, specs: Mapping[str, str], tenant: str = "") -> str | None:
        return mismatch.why_none_match(self._cache.states(), specs, self._config.policy_for(tenant)) if specs else None

    def _worth_asking(self, verdicts: Verdicts, waits: BackendWaits | None = None, batch: bool = False) -> set[str]:
        """The backends whose next report could change a verdict. In a batch, any might take another member."""
        backends: set[str] = set()
        for name, kind in verdicts.kinds.items():
            if backend_of(name) in backends or (pool := self._cache.get(name)) is None:
                continue
            may_change = batch or kind is not VerdictKind.UNSUITABLE or pool.settings.filter_function
            if may_change and pool.status is not PoolStatus.DISABLED:
                backends.add(pool.backend)
        return {name for name in backends - waits.busy if waits.may_use(name)} if waits else backends

    def _until_decided(
        self,
        attempt: Callable[[Shard, bool], T],
        final: bool,
        waits: BackendWaits | None = None,
        shard: Shard = None,
    ) -> T:
        """Run `attempt(shard, final)` again after each lost race. Only a `final` refusal is raised as such."""
        losses = 0
        while losses < MAX_LOSSES:
            try:
                with self._cache.locked():
                    return attempt(shard, final)
            except LostRace:
                # What was known is out of date, so a refusal would again need a fresh look.
                final, losses = False, losses + 1
            except MustWait as chosen:
                assert waits
                waits.wait_for(chosen.backend)
            except NoValidPool:
                if waits and waits.busy:
                    busy = ", ".join(sorted(waits.busy))
                    raise BackendBusy(f"only {busy} can take it, and holds its whole share of the threads") from None
                raise
            except (UnconfirmedRefusal, QuotaExceeded) as refusal:
                if final:
                    raise
                if shard is None:
                    raise (UnconfirmedRefusal(set()) if isinstance(refusal, QuotaExceeded) else refusal) from None
                shard = None
        raise too_many_losses()

    def _place_once(
        self, asked: Sequence[ClaimRequest], token: str | None, waits: BackendWaits, shard: Shard, final: bool
    ) -> list[Placed]:
        self._cache.sync()
        scheduler = self._synced_scheduler()
        requests = [waits.without_busy(self._request(each, shard)) for each in asked]
        passes, verdicts = self._decide_all(scheduler, asked, requests)
        if verdicts is not None and not final:
            raise UnconfirmedRefusal(self._worth_asking(verdicts, waits, batch=len(asked) > 1))
        if verdicts is not None:
            raise self._refusal(passes, verdicts, len(asked), traced=not waits.busy)
        proposed = []
        for each, _, decision, _ in passes:
            waits.require_ready(str(decision.pool))
            pool = self._cache.cached_record(str(decision.pool))
            if each.source and accounting.sharing_margin(pool.state, each.request.size_bytes):
                each = self._copied_if_crowded(each, pool.state, passes)
            policy = self._config.policy_for(each.request.tenant).name
            choice = Choice(policy, [name for name, _ in decision.leaders], decision.filtered)
            proposed.append(self.quotas.added_to(each.proposed_on(pool, token, choice), each.paid_bytes))
        try:
            self._take(proposed)
        except LostRace:
            self.log.passes(passes, "retried", proposed)
            raise
        except QuotaExceeded as error:
            if final:
                self.log.passes(passes, "quota", proposed, str(error))
            raise
        ids, at_us = self.log.passes(passes, "placed", proposed), self._cache.synced_us
        return [Placed(p.claim, p.pool.state, decision_id, at_us) for p, decision_id in zip(proposed, ids, strict=True)]

    def _refusal(self, passes: Sequence[Pass], verdicts: Verdicts, count: int, traced: bool) -> NoValidPool:
        """Of a batch of `count`, whose last pass found no pool."""
        asked, request, _, _ = passes[-1]
        if traced:
            nearest = refusals.reasons(asked.with_own_reasons(verdicts), _TRACED_REASONS)
            self.log.passes(passes, "refused", detail=nearest)
        self._blame_outage(verdicts, request)
        hint = trash.to_blame(self._db, self._cache, request, verdicts)
        no_match = bool(self.why_none_match(request.extra_specs, request.tenant))
        return refusals.refusal(asked, verdicts, count, len(passes), hint, no_match)

    def _blame_outage(self, verdicts: Verdicts, request: Request) -> None:
        """A pool that has room and can't be reached just now must not make the cluster look full."""
        silent = []
        for pool in (self._cache[name] for name in verdicts.pools(VerdictKind.DOWN)):
            outage = self._reporter.outage(pool.backend)
            if outage and self._would_take(request, self._cache.cached_record(pool.name).state):
                text = f"{pool.name} has room, but {outage.reason}"
                if outage.storage_may_be_well:
                    raise LostRace if outage == RESTARTING else outage.kind(text)
                silent += [text] if outage.has_no_agent else []
        if silent:
            raise AgentDown(silent[0], verdicts=verdicts)

    def _would_take(self, request: Request, pool: PoolState) -> bool:
        return self._scheduler.judge(request, self._config.policy_for(request.tenant), pool).kind is VerdictKind.FITS

    def _copied_if_crowded(self, asked: ClaimRequest, pool: PoolState, passes: Sequence[Pass]) -> ClaimRequest:
        """A set's clones share blocks only if the store has a margin for the whole set."""
        on_store = (each for each in passes if self._cache[str(each.decision.pool)].store == pool.store)
        if asked.source and accounting.sharing_shortfall(pool, sum(each.request.size_bytes for each in on_store)):
            return asked._replace(source=asked.source._replace(native=False))
        return asked

    def _take(self, proposed: Sequence[ProposedClaim]) -> None:
        hooks.reached(Point.DECIDED)
        try:
            numbers = self._db.write(proposals.take, proposed, self._config.conf.claim_lease)
        except LostRace:
            # Quotas are not cached, so the swap is where a full one first shows.
            if reason := self.quotas.refusal_of(proposed):
                raise QuotaExceeded(reason) from None
            self._cache.sync(also={each.claim.store_id for each in proposed})
            raise
        self._cache.count_taken(proposed, numbers)

    def _request(self, asked: ClaimRequest, shard: Shard) -> Request:
        request = asked.request._replace(shard=shard) if shard and not asked.request.beside else asked.request
        if any(asked.affinity):
            request = request._replace(**self._db.read(affinity.rule, asked.affinity)._asdict())
        return request

    def _decide_all(
        self, scheduler: "Scheduler", asked: Sequence[ClaimRequest], requests: Sequence[Request]
    ) -> tuple[list[Pass], Verdicts | None]:
        """As `_decide`, but it looks for pools that leave room for the later requests."""
        if len(asked) == 1:
            return self._decide(scheduler, asked, requests)
        with_policies = [(request, self._config.policy_for(request.tenant)) for request in requests]
        if asked[0].affinity.moving_with:
            bound, refused = packing.on_one_pool(scheduler, with_policies)
            passes, verdicts = self._decide(scheduler, asked, bound)
            return passes, verdicts and Verdicts.of(refused.get(each.pool, each) for each in verdicts)
        passes, verdicts = self._decide(scheduler, asked, requests)
        if verdicts is not None and (packed := packing.search(scheduler, with_policies)):
            return self._decide(scheduler, asked, packed)
        return passes, verdicts

    def _decide(
        self, scheduler: "Scheduler", asked: Sequence[ClaimRequest], requests: Sequence[Request]
    ) -> tuple[list[Pass], Verdicts | None]:
        """A pass for each request, as if those before it were taken, and the verdicts if the last one found no pool."""
        passes: list[Pass] = []
        try:
            for each, request in zip(asked, requests, strict=True):
                policy = self._config.policy_for(request.tenant)
                decision, after = scheduler.decide(request, policy), None
                if decision.pool and len(passes) + 1 < len(asked):
                    after = packing.charged(scheduler.pools[decision.pool], request)
                passes.append(Pass(each, request, decision, after))
                if decision.pool is None:
                    # Within a shard, a miss is not yet a refusal that needs its reasons.
                    return passes, Verdicts.of([]) if request.shard else scheduler.verdicts(request, policy)
                if after:
                    scheduler.put_with_mates(after)
            return passes, None
        finally:
            for pool in as_they_are(self._cache, passes):
                scheduler.put_with_mates(pool)

    @functools.cached_property
    def _scheduler(self) -> "Scheduler":
        # It brings NumPy, which a command that places nothing shouldn't pay for.
        from capacity.scheduler.engine import Scheduler

        return Scheduler()

    def _synced_scheduler(self) -> "Scheduler":
        """The scheduler, with the cache's changes passed on to it and to the trace."""
        scheduler = self._scheduler
        changed, removed, with_mates = self._cache.take_changes()
        for pool in changed:
            scheduler.put(pool)
        for name in removed:
            scheduler.remove(name)
        for pool in with_mates:
            scheduler.put_with_mates(pool)
        self.log.follow(changed, removed, with_mates)
        return scheduler


def too_many_losses() -> Conflict:
    return Conflict(f"rivals took each chosen pool first, {MAX_LOSSES} times over; try again")
