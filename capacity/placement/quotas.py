"""A tenant's legs on a claim."""

import functools
from collections import Counter
from collections.abc import Iterable

from capacity.ledger import budgets
from capacity.ledger.budgets import Draw
from capacity.ledger.claims import Bid
from capacity.ledger.database import Database
from capacity.ledger.schema import ClaimState
from capacity.model import Budget, Resource
from capacity.units import show_gb


class Quotas:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._ids = functools.lru_cache(maxsize=4096)(lambda tenant: db.write(budgets.tenant_ids, tenant))

    def added_to(self, bid: Bid) -> Bid:
        """The bid with its tenant's legs. A move's target has none: the tenant pays for the source."""
        claim = bid.claim
        if claim.state is ClaimState.COPYING:
            return bid
        ids = self._ids(claim.tenant)
        amounts = {Resource.TENANT_SPACE: claim.size_bytes}
        if claim.state is not ClaimState.EXTENDING:
            amounts[Resource.TENANT_COUNT] = 1
        return bid._replace(draws=[*bid.draws, *(Draw(ids[r], r, amount, amount) for r, amount in amounts.items())])

    def refusal_of(self, bids: Iterable[Bid]) -> str | None:
        wanted: Counter[tuple[str, Resource]] = Counter()
        for bid in bids:
            wanted.update({(bid.claim.tenant, draw.resource): draw.amount for draw in bid.draws})
        reasons = (
            self.refusal(tenant, wanted[tenant, Resource.TENANT_SPACE], wanted[tenant, Resource.TENANT_COUNT])
            for tenant in sorted({tenant for tenant, _ in wanted})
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
                return f"tenant {tenant} needs {show(more)} more, and has {show(claimed)} of its {show(limit)} {unit}"
        return None
