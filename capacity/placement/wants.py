"""A claim that is wanted, and the bid that it becomes on a pool."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from capacity import accounting
from capacity.ledger.affinity import Wishes
from capacity.ledger.budgets import Draw
from capacity.ledger.claims import Bid, ClaimRow, new_backend_name, new_id
from capacity.ledger.schema import ClaimState
from capacity.ledger.view import PoolRecord
from capacity.model import Request, Resource

_KEPT_FIELDS = ("volume_type", "extra_specs", "pools", "host", "availability_zone")


class Want(NamedTuple):
    request: Request
    wishes: Wishes = Wishes()
    #: HELD, CREATING or COPYING.
    state: ClaimState = ClaimState.HELD
    volume_id: str | None = None
    attempt: int = 1
    #: The volume is on record already, and so counts among its tenant's.
    on_record: bool = False

    @property
    def operation(self) -> str:
        return {ClaimState.HELD: "claim", ClaimState.CREATING: "create", ClaimState.COPYING: "move"}[self.state]

    @property
    def paid_bytes(self) -> int:
        """What its tenant is charged for already."""
        return self.request.size_bytes if self.state is ClaimState.COPYING else 0

    def spec(self) -> dict[str, Any]:
        """What a later attempt or a move needs of the request, as the ledger stores it."""
        named = {"same_pool_as": self.wishes.same_pool_as, "different_pool_from": self.wishes.different_pool_from}
        kept = {field: getattr(self.request, field) for field in _KEPT_FIELDS} | named
        return {field: value for field, value in kept.items() if value}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], tenant: str, size_bytes: int, volume_id: str | None) -> "Want":
        kept = {field: spec[field] for field in _KEPT_FIELDS if field in spec}
        if "pools" in kept:
            kept["pools"] = tuple(kept["pools"])
        wishes = Wishes(volume_id, tuple(spec.get("same_pool_as", ())), tuple(spec.get("different_pool_from", ())))
        request = Request(size_bytes, tenant, seed=volume_id or "", **kept)
        return cls(request, wishes, ClaimState.CREATING, volume_id)

    def bid(self, pool: PoolRecord, owner: str | None) -> Bid:
        request = self.request
        draws = pool_draws(pool, accounting.legs(pool.state, request.size_bytes, request.extra_specs))
        claim = new_claim(pool, self.state, request.tenant, _space(draws), self.spec())
        return Bid(claim._replace(volume_id=self.volume_id, owner=owner), pool, draws)


def new_claim(pool: PoolRecord, state: ClaimState, tenant: str, size_bytes: int, spec: Mapping[str, Any]) -> ClaimRow:
    return ClaimRow(
        id=new_id(),
        state=state,
        pool_id=pool.id,
        volume_id=None,
        tenant=tenant,
        size_bytes=size_bytes,
        backend_name=new_backend_name(),
        location=None,
        spec=spec,
        owner=None,
        tombstone=False,
        digest=None,
        pool=pool.state.name,
        store_id=pool.state.store,
    )


def pool_draws(pool: PoolRecord, legs: Mapping[Resource, accounting.Leg]) -> list[Draw]:
    return [Draw(pool.budget_ids[resource], resource, leg.amount, leg.need) for resource, leg in legs.items()]


def _space(draws: list[Draw]) -> int:
    return next(draw.amount for draw in draws if draw.resource is Resource.SPACE)
