"""The transactions of a live move, between its claim and its switch. A move's id is that of its target's claim."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from capacity.errors import NotFound
from capacity.ledger import adoption, claims, connections, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.database import may_have_committed
from capacity.model import Move
from capacity.model.states import MIRRORED, ClaimState


def begin_pivot(tx: sa.Connection, target: ClaimRow, owner: Owner) -> ClaimRow:
    """From here on, the target may have writes that the source lacks."""
    claims.swap(tx, target, ClaimState.PIVOTING, owner.lease_s)
    return target._replace(state=ClaimState.PIVOTING)


def hand_over(tx: sa.Connection, target: ClaimRow, info: Mapping[str, Any]) -> ClaimRow:
    """`info` is what listings will show, so it must hold no secret."""
    values: dict[str, Any] = {"owner": None, "location": target.location, "mirror": {"info": dict(info)}}
    claims.swap(tx, target, ClaimState.HANDED_OVER, **values)
    return target._replace(state=ClaimState.HANDED_OVER, **values)


def abandon(tx: sa.Connection, target: ClaimRow, owner: Owner) -> None:
    """End the move on its source, and take the target off the books unremoved. `audit` reports it if it is there."""
    if not (may_have_committed(tx) and (now := claims.get(tx, target.id)) and now.state is ClaimState.ORPHANED):
        orphan(tx, lifecycle.mark_for_cleanup(tx, target, owner, "it was aborted", may_land=False))


def orphan(tx: sa.Connection, garbage: ClaimRow) -> None:
    connections.give_up_all(tx, garbage)
    adoption.end(tx, garbage, ClaimState.ORPHANED)


def has_vm(target: ClaimRow) -> bool:
    """Whether the hypervisor mirrors onto it, and not the caller."""
    return "holder" in (target.mirror or {})


def find(tx: sa.Connection, move_id: str, tenant: str | None) -> ClaimRow:
    """Also one that has ended, for as long as its target's claim is on record."""
    target = claims.get(tx, move_id.lower())
    if target is None or target.mirror is None or tenant not in (None, target.tenant):
        raise NotFound(f"there is no move {move_id!r:.60}")
    return target


def was_committed(target: ClaimRow) -> bool:
    return "committed" in (target.mirror or {})


def was_checked(target: ClaimRow) -> bool:
    """Whether it was committed, and its source was then seen to be stale and closed."""
    return bool((target.mirror or {}).get("checked"))


def waiting(tx: sa.Connection, tenant: str | None) -> list[Move]:
    """Those that no process is at work on, oldest first."""
    targets = sorted(claims.in_states(tx, MIRRORED), key=lambda each: each.id)
    found = ((each, volumes.get(tx, str(each.volume_id))) for each in targets if not each.in_progress)
    return [record(each, str(row.volume.pool)) for each, row in found if row and tenant in (None, each.tenant)]


def record(target: ClaimRow, source_pool: str) -> Move:
    info = (target.mirror or {}).get("info", {})
    return Move(target.id, str(target.volume_id), source_pool, target.pool, target.state.value, target.size_bytes, info)
