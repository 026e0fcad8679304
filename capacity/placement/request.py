"""A claim that is asked for, before a pool is chosen."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from capacity import accounting
from capacity.ledger import claims
from capacity.ledger.affinity import Affinity
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.proposals import ProposedClaim, VolumeChange
from capacity.ledger.view import PoolRecord
from capacity.model import Request, Resource
from capacity.model.states import ClaimState

_KEPT_FIELDS = ("volume_type", "extra_specs", "pools", "host", "availability_zone")


class ClaimRequest(NamedTuple):
    #: What the scheduler is asked.
    request: Request
    affinity: Affinity = Affinity()
    #: The state in which the claim begins.
    state: ClaimState = ClaimState.HELD
    volume_id: str | None = None
    volume_change: VolumeChange = None
    attempt: int = 1

    @property
    def paid_bytes(self) -> int:
        """What its tenant is charged for already."""
        return self.request.size_bytes if self.state is ClaimState.COPYING else 0

    def spec(self) -> dict[str, Any]:
        """What a later attempt or a move needs of the request, as the ledger stores it."""
        named = {"same_pool_as": self.affinity.same_pool_as, "different_pool_from": self.affinity.different_pool_from}
        kept = {field: getattr(self.request, field) for field in _KEPT_FIELDS} | named
        return {field: value for field, value in kept.items() if value}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], tenant: str, size_bytes: int, volume_id: str | None) -> "ClaimRequest":
        kept = {field: spec[field] for field in _KEPT_FIELDS if field in spec}
        if "pools" in kept:
            kept["pools"] = tuple(kept["pools"])
        affinity = Affinity(volume_id, tuple(spec.get("same_pool_as", ())), tuple(spec.get("different_pool_from", ())))
        return cls(Request(size_bytes, tenant, seed=volume_id or "", **kept), affinity, ClaimState.CREATING, volume_id)

    def proposed_on(self, pool: PoolRecord, owner: str | None) -> ProposedClaim:
        legs = accounting.legs(pool.state, self.request.size_bytes, self.request.extra_specs)
        claim = claims.new(pool, self.state, self.request.tenant, legs[Resource.SPACE].amount, self.spec())
        claim = claim._replace(volume_id=self.volume_id, owner=owner)
        return ProposedClaim(claim, pool, budget_legs(pool, legs), self.volume_change, self.affinity)


def budget_legs(pool: PoolRecord, legs: Mapping[Resource, accounting.Leg]) -> list[BudgetLeg]:
    return [BudgetLeg(pool.budget_ids[resource], resource, leg.amount, leg.need) for resource, leg in legs.items()]
