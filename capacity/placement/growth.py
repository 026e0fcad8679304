"""An extend's claim, which needs no choice of pool."""

from capacity import accounting
from capacity.errors import NoValidPool
from capacity.ledger import claims
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.database import Database
from capacity.ledger.proposals import BeginOperation, ProposedClaim
from capacity.model import PoolStatus, Request, Resource, Verdict, VerdictKind
from capacity.model.decision import Verdicts
from capacity.model.states import ClaimState
from capacity.placement import trash
from capacity.placement.request import budget_legs
from capacity.pools.cache import PoolCache
from capacity.units import show_gb, to_gb

_ALWAYS_FITS = -(1 << 62)


def proposed(
    db: Database,
    cache: PoolCache,
    claim: ClaimRow,
    size_bytes: int,
    owner: Owner,
    change: BeginOperation,
    unchecked: bool,
) -> ProposedClaim:
    """Without its tenant's legs. Raises NoValidPool. The cache must be locked."""
    record = cache.record(claim.pool)
    pool, specs = cache[claim.pool], claim.spec.get("extra_specs", {})
    if pool.status is not PoolStatus.UP:
        kind, reason = VerdictKind.DOWN, f"is {pool.status}" + (f": {pool.reason}" if pool.reason else "")
    else:
        kind, reason = VerdictKind.FULL, accounting.shortfall(pool, size_bytes, specs, claim.size_bytes) or ""
    if reason and not (unchecked and kind is VerdictKind.FULL):
        room_gb, disabled = to_gb(accounting.room_bytes(pool)), pool.status is PoolStatus.DISABLED
        verdict = Verdict(pool.name, kind, reason=reason, room_gb=room_gb, disabled=disabled)
        text = f"volume {claim.volume_id} can't grow to {show_gb(size_bytes)} GB: {pool.name}: {reason}"
        hint = trash.to_blame(
            db, cache, Request(size_bytes, extra_specs=specs), Verdicts.of([verdict]), claim.size_bytes
        )
        raise NoValidPool(text, verdicts=[verdict], hint=hint)
    legs = accounting.legs(pool, size_bytes, specs, claim.size_bytes)
    if unchecked:
        legs = {resource: leg._replace(need=_ALWAYS_FITS) for resource, leg in legs.items()}
    growth = claims.new(record, ClaimState.EXTENDING, claim.tenant, legs[Resource.SPACE].amount, claim.spec)
    growth = growth._replace(
        parent_id=claim.id, volume_id=claim.volume_id, backend_name=claim.backend_name, owner=owner.token
    )
    return ProposedClaim(growth, record, budget_legs(record, legs), change)


def as_request(claim: ClaimRow, size_bytes: int) -> Request:
    """One that can go to one pool only, so that a refusal can be explained and replayed like any other."""
    kind = claim.spec.get("volume_type"), claim.spec.get("extra_specs", {})
    return Request(size_bytes, claim.tenant, *kind, beside=claim.pool, space_only=True, from_bytes=claim.size_bytes)
