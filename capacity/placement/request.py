"""A claim that is asked for, before a pool is chosen."""

import glob
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from capacity import accounting
from capacity.backends.images import Image
from capacity.ledger import claims
from capacity.ledger.affinity import Affinity
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.claims import ClaimRow
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.proposals import ProposedClaim, VolumeChange
from capacity.ledger.volumes import VolumeRow
from capacity.model import PoolState, Request, Resource, Snapshot, Verdict
from capacity.model.decision import Choice, Verdicts
from capacity.model.states import ClaimKind, ClaimState

_KEPT_FIELDS = ("volume_type", "extra_specs", "pools", "host", "availability_zone")


class Source(NamedTuple):
    """The volume or snapshot that a claim's data will come from."""

    row: VolumeRow
    claim: ClaimRow
    #: Its driver can make what is asked for at once, in the same pool.
    native: bool = False


class ClaimRequest(NamedTuple):
    #: What the scheduler is asked.
    request: Request
    affinity: Affinity = Affinity()
    #: The state in which the claim begins.
    state: ClaimState = ClaimState.HELD
    volume_id: str | None = None
    volume_change: VolumeChange = None
    attempt: int = 1
    kind: ClaimKind = ClaimKind.VOLUME
    source: Source | None = None
    image: Image | None = None
    #: The id of the set that it is made in.
    mark: str | None = None
    #: For a live move, what its claim records of it.
    mirror: Mapping[str, Any] | None = None
    #: Why pools are among the request's `excluded`, where there is more to say than the filter knows.
    left_out: Mapping[str, str] = {}

    @classmethod
    def beside(
        cls, source: Source, size_bytes: int, tenant: str, state: ClaimState, kind: ClaimKind, volume_id: str | None
    ) -> "ClaimRequest":
        """For a snapshot or a scratch copy."""
        pool, specs = source.claim.pool, source.claim.spec.get("extra_specs", {})
        request = Request(size_bytes, tenant, None, specs, (glob.escape(pool),), beside=pool, space_only=True)
        return cls(request, Affinity(), state, volume_id, kind=kind, source=source)

    @property
    def operation(self) -> str:
        """The name that the trace gives to this kind of request."""
        if self.state is ClaimState.SCRATCH:
            return "scratch"
        if self.source:
            return "snapshot" if self.kind is ClaimKind.SNAPSHOT else "clone"
        return "move" if self.state.rule.move_target else str(self.state.rule.resumed_by or "claim")

    @property
    def paid_bytes(self) -> int:
        """What its tenant is charged for already."""
        return self.request.size_bytes if self.state.rule.move_target else 0

    @property
    def least_bytes(self) -> int:
        """The size of its source or image, which it must be able to hold."""
        return self.source.claim.size_bytes if self.source else self.image.size_bytes if self.image else 0

    def with_own_reasons(self, verdicts: Verdicts) -> Verdicts:
        def on(pool: str) -> Verdict:
            return (
                replace(verdicts.on(pool), reason=self.left_out[pool]) if pool in self.left_out else verdicts.on(pool)
            )

        return Verdicts(verdicts.kinds, on)

    def spec(self) -> dict[str, Any]:
        """What a later attempt or a move needs of the request, as the ledger stores it."""
        named = {"same_pool_as": self.affinity.same_pool_as, "different_pool_from": self.affinity.different_pool_from}
        kept = {field: getattr(self.request, field) for field in _KEPT_FIELDS} | named
        if self.source:
            word = "snapshot" if isinstance(self.source.row.volume, Snapshot) else "source_volume"
            kept["snapshot_of" if self.kind is ClaimKind.SNAPSHOT else word] = self.source.row.volume.id
        kept["image"] = self.image and self.image.path
        return {field: value for field, value in kept.items() if value}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], tenant: str, size_bytes: int, volume_id: str | None) -> "ClaimRequest":
        kept = {field: spec[field] for field in _KEPT_FIELDS if field in spec}
        if "pools" in kept:
            kept["pools"] = tuple(kept["pools"])
        affinity = Affinity(volume_id, tuple(spec.get("same_pool_as", ())), tuple(spec.get("different_pool_from", ())))
        return cls(Request(size_bytes, tenant, seed=volume_id or "", **kept), affinity, ClaimState.CREATING, volume_id)

    def is_native_on(self, pool: PoolState) -> bool:
        """`pool` is as it was before the claim. A clone that would leave no margin for sharing is copied."""
        if not (self.source and self.source.native and self.source.claim.pool == pool.name):
            return False
        return not accounting.sharing_shortfall(pool, self.request.size_bytes)

    def spec_on(self, pool: PoolState) -> dict[str, Any]:
        """With `origin` where the driver will be asked for a snapshot or clone of its own."""
        source = self.source and self.source.claim
        return self.spec() | ({"origin": source.backend_name} if source and self.is_native_on(pool) else {})

    def proposed_on(self, pool: PoolRecord, owner: str | None, choice: Choice | None = None) -> ProposedClaim:
        legs, source = accounting.legs_of(pool.state, self.request), self.source
        size_bytes = legs[Resource.SPACE].amount
        claim = claims.new(pool, self.state, self.request.tenant, size_bytes, self.spec_on(pool.state), self.kind)
        parent_id = source.claim.id if source else None
        claim = claim._replace(
            volume_id=self.volume_id, owner=owner, parent_id=parent_id, mark=self.mark, mirror=self.mirror
        )
        row = source.row if source else None
        margin = accounting.sharing_margin(pool.state, size_bytes) if "origin" in claim.spec else 0
        return ProposedClaim(
            claim, pool, budget_legs(pool, legs), self.volume_change, self.affinity, row, margin, choice
        )


def budget_legs(pool: PoolRecord, legs: Mapping[Resource, accounting.Leg]) -> list[BudgetLeg]:
    return [BudgetLeg(pool.budget_id(resource), resource, leg.amount, leg.need) for resource, leg in legs.items()]
