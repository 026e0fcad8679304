"""Counts the placer's decisions, and writes them to the trace."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from capacity.config.values import Config
from capacity.errors import NoValidPool, QuotaExceeded
from capacity.ledger.claims import ClaimRow
from capacity.ledger.proposals import ProposedClaim
from capacity.model import Decision, PoolState, Request
from capacity.placement import growth, refusals
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.trace.writer import TraceWriter

if TYPE_CHECKING:
    from capacity.scheduler.engine import Scheduler


class Pass(NamedTuple):
    """One request's turn at the scheduler."""

    asked: ClaimRequest
    #: With its affinity, shard and exclusions filled in.
    request: Request
    decision: Decision
    #: In a batch: the chosen pool as the next request saw it.
    after: PoolState | None


def as_they_are(cache: PoolCache, passes: Iterable[Pass]) -> list[PoolState]:
    """The real states of the pools that a batch has charged on trial."""
    return [real for each in passes if each.after and (real := cache.get(each.after.name))]


class DecisionLog:
    """Call it with the pool cache locked."""

    def __init__(self, config: Config, cache: PoolCache, trace: TraceWriter | None) -> None:
        self._config = config
        self._cache = cache
        self._trace = trace
        #: Decisions by outcome, and "rescheduled".
        self.counts: Counter[str] = Counter()

    def follow(self, changed: Iterable[PoolState], removed: Iterable[str], with_mates: Iterable[PoolState]) -> None:
        """The scheduler has been given these changes."""
        if self._trace:
            self._trace.update(changed, removed, with_mates)

    def passes(
        self, passes: Sequence[Pass], outcome: str, proposed: Sequence[ProposedClaim] = (), detail: str | None = None
    ) -> list[str]:
        """Returns the decisions' ids."""
        ids = []
        for (asked, request, decision, after), proposal in itertools.zip_longest(passes, proposed):
            own = "retried" if outcome == "refused" and decision.pool else outcome
            self.counts[own] += 1
            self.counts["rescheduled"] += asked.attempt > 1 and own != "retried"
            if self._trace is None:
                ids.append("")
                continue
            about: dict[str, Any] = {
                "operation": asked.operation,
                "volume_id": asked.volume_id,
                "claim_id": proposal and proposal.claim.id,
                "attempt": asked.attempt,
                "same_pool_as": asked.affinity.same_pool_as,
                "different_pool_from": asked.affinity.different_pool_from,
                "source_id": asked.source and asked.source.row.volume.id,
                "detail": detail if own == outcome else None,
            }
            ids.append(self._trace.decision(request, self._config.policy_for(request.tenant), decision, own, **about))
            if after:
                self._trace.update(with_mates=[after])
        if self._trace and len(passes) > 1:
            self._trace.update(with_mates=as_they_are(self._cache, passes))
        return ids

    def refused_growth(
        self, scheduler: "Scheduler", claim: ClaimRow, size_bytes: int, refusal: NoValidPool | QuotaExceeded
    ) -> None:
        outcome = "refused" if isinstance(refusal, NoValidPool) else "quota"
        self.counts[outcome] += 1
        if self._trace:
            request, policy = growth.as_request(claim, size_bytes), self._config.policy_for(claim.tenant)
            detail = refusals.reasons(refusal.verdicts) if isinstance(refusal, NoValidPool) else str(refusal)
            decision = scheduler.decide(request, policy)
            self._trace.decision(
                request, policy, decision, outcome, operation="extend", volume_id=claim.volume_id, detail=detail
            )
