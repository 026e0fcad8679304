"""A tenant's legs on a claim."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from capacity.ledger import quotas
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.database import Database
from capacity.ledger.proposals import ProposedClaim, adds_a_volume
from capacity.model import Explanation, Request, Resource
from capacity.model.pool import count_of
from capacity.model.states import ClaimKind, ClaimState
from capacity.pools.cache import PoolCache
from capacity.units import GIB, MAX_VOLUME_BYTES, MIB, round_up, to_gb, typed


class Quotas:
    def __init__(self, db: Database, cache: PoolCache) -> None:
        self._db = db
        self._cache = cache
        # A restore gives the budgets other ids.
        self._ids = functools.lru_cache(maxsize=4096)(lambda tenant, _restores: db.write(quotas.tenant_ids, tenant))

    def added_to(self, proposal: ProposedClaim, paid_bytes: int = 0) -> ProposedClaim:
        """With its tenant's legs. The tenant has paid for a moving volume, but not for its target's rounding."""
        if proposal.claim.state is ClaimState.SCRATCH:
            return proposal
        amounts = {Resource.TENANT_SPACE: proposal.claim.size_bytes - paid_bytes}
        if adds_a_volume(proposal.volume_change):
            amounts[count_of(proposal.claim.kind == ClaimKind.SNAPSHOT)] = 1
        elif not amounts[Resource.TENANT_SPACE]:
            return proposal
        ids = self._ids(proposal.claim.tenant, self._cache.restores)
        return proposal._replace(legs=[*proposal.legs, *(BudgetLeg(ids[r], r, n, n) for r, n in amounts.items())])

    def applied_to(self, found: Explanation, request: Request) -> Explanation:
        """A dry run's result, with the tenant's quota applied."""
        values = self._db.read(quotas.of_tenant, request.tenant)
        counted = count_of(request.space_only)
        space, count = values[Resource.TENANT_SPACE], values[counted]
        left_bytes, raises = MAX_VOLUME_BYTES, []
        if space.limit is not None:
            left_bytes = max(0, space.limit - space.claimed) // MIB * MIB
            if request.size_bytes > left_bytes:
                raises.append(f"{round_up(space.claimed + request.size_bytes, GIB) // GIB} GB")
        if count.limit is not None and count.claimed >= count.limit:
            left_bytes = 0
            raises.append(f"{count.claimed + 1} {'snapshots' if request.space_only else 'volumes'}")
        largest_gb = min(found.largest_gb, to_gb(left_bytes))
        if not raises:
            return replace(found, largest_gb=largest_gb)
        more = f"raise the quota of {request.tenant} to {' and '.join(raises)}"
        # The pools' own first suggestion, if they have room for anything, is a size that knows nothing of the quota.
        others = (
            [more] if found.pool else [f"{each}, and {more}" for each in found.suggestions[bool(found.largest_gb) :]]
        )
        smaller = [f"ask for {typed(round(largest_gb * GIB))}, the most that fits now"] if largest_gb else []
        needed = {Resource.TENANT_SPACE: round_up(request.size_bytes, MIB), counted: 1}
        reason = self._db.read(quotas.refusal, request.tenant, needed)
        return replace(found, pool=None, largest_gb=largest_gb, suggestions=(*smaller, *others), quota=reason)

    def refusal_of(self, proposals: Iterable[ProposedClaim]) -> str | None:
        needed: dict[str, Counter[Resource]] = {}
        for each in proposals:
            needed.setdefault(each.claim.tenant, Counter()).update({leg.resource: leg.amount for leg in each.legs})
        reasons = (self._db.read(quotas.refusal, tenant, needed[tenant]) for tenant in sorted(needed))
        return next(filter(None, reasons), None)
