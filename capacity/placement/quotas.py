"""A tenant's legs on a claim."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from capacity.ledger import budgets
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.database import Database
from capacity.ledger.proposals import ProposedClaim, adds_a_volume
from capacity.model import Budget, Explanation, Request, Resource
from capacity.model.pool import TENANT_RESOURCES
from capacity.pools.cache import PoolCache
from capacity.units import GIB, MAX_VOLUME_BYTES, MIB, round_up, show_gb, to_gb, typed


class Quotas:
    def __init__(self, db: Database, cache: PoolCache) -> None:
        self._db = db
        self._cache = cache
        # A restore gives the budgets other ids.
        self._ids = functools.lru_cache(maxsize=4096)(lambda tenant, _restores: db.write(budgets.tenant_ids, tenant))

    def added_to(self, proposal: ProposedClaim, paid_bytes: int = 0) -> ProposedClaim:
        """With its tenant's legs. The tenant has paid for a moving volume, but not for its target's rounding."""
        amounts = {Resource.TENANT_SPACE: proposal.claim.size_bytes - paid_bytes}
        if adds_a_volume(proposal.volume_change):
            amounts[Resource.TENANT_COUNT] = 1
        elif not amounts[Resource.TENANT_SPACE]:
            return proposal
        ids = self._ids(proposal.claim.tenant, self._cache.restores)
        return proposal._replace(legs=[*proposal.legs, *(BudgetLeg(ids[r], r, n, n) for r, n in amounts.items())])

    def applied_to(self, found: Explanation, request: Request) -> Explanation:
        """A dry run's result, with the tenant's quota applied."""
        values = self._db.read(budgets.of_tenant, request.tenant).values
        space, count = (values.get(resource, Budget()) for resource in TENANT_RESOURCES)
        left_bytes, raises = MAX_VOLUME_BYTES, []
        if space.limit is not None:
            left_bytes = max(0, space.limit - space.claimed) // MIB * MIB
            if request.size_bytes > left_bytes:
                raises.append(f"{round_up(space.claimed + request.size_bytes, GIB) // GIB} GB")
        if count.limit is not None and count.claimed >= count.limit:
            left_bytes = 0
            raises.append(f"{count.claimed + 1} volumes")
        largest_gb = min(found.largest_gb, to_gb(left_bytes))
        if not raises:
            return replace(found, largest_gb=largest_gb)
        more = f"raise the quota of {request.tenant} to {' and '.join(raises)}"
        # The pools' own first suggestion, if they have room for anything, is a size that knows nothing of the quota.
        others = (
            [more] if found.pool else [f"{each}, and {more}" for each in found.suggestions[bool(found.largest_gb) :]]
        )
        smaller = [f"ask for {typed(round(largest_gb * GIB))}, the most that fits now"] if largest_gb else []
        reason = self.refusal(request.tenant, round_up(request.size_bytes, MIB), 1)
        return replace(found, pool=None, largest_gb=largest_gb, suggestions=(*smaller, *others), quota=reason)

    def refusal_of(self, proposals: Iterable[ProposedClaim]) -> str | None:
        needed: Counter[tuple[str, Resource]] = Counter()
        for each in proposals:
            needed.update({(each.claim.tenant, leg.resource): leg.amount for leg in each.legs})
        reasons = (
            self.refusal(tenant, needed[tenant, Resource.TENANT_SPACE], needed[tenant, Resource.TENANT_COUNT])
            for tenant in sorted({tenant for tenant, _ in needed})
        )
        return next(filter(None, reasons), None)

    def refusal(self, tenant: str, size_bytes: int, count: int) -> str | None:
        """Why the tenant's quota has no room for this much more, if it hasn't."""
        values = self._db.read(budgets.of_tenant, tenant).values
        for resource, more, show, unit in (
            (Resource.TENANT_SPACE, size_bytes, show_gb, "GB"),
            (Resource.TENANT_COUNT, count, str, "volumes"),
        ):
            limit, claimed = values.get(resource, Budget())
            if more and limit is not None and claimed + more > limit:
                return (
                    f"tenant {tenant} needs {show(more)} more, and has used {show(claimed)} of its {show(limit)} {unit}"
                )
        return None
