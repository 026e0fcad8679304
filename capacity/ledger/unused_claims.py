"""Claims in state `held`, which have no volume yet."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from capacity.errors import NotFound
from capacity.ledger import affinity, budgets, changes, claims, dependants, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.clock import NOW, to_datetime, to_us
from capacity.ledger.schema import claims as table
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model.states import ClaimState

_HELD = table.c.state == ClaimState.HELD
_RUNNING = table.c.lease_until_us >= NOW


def find(tx: sa.Connection, claim_id: str, tenant: str | None) -> ClaimRow | None:
    claim = claims.get(tx, claim_id)
    return claim if claim and claim.state is ClaimState.HELD and tenant in (None, claim.tenant) else None


def gone(claim_id: str) -> NotFound:
    return NotFound(f"there is no claim {claim_id!r:.60}: it may have expired, or been used or released")


def renew(tx: sa.Connection, claim_id: str, lease_s: float) -> datetime:
    until_us = tx.execute(sa.select(NOW)).scalar_one() + to_us(lease_s)
    renewal = sa.update(table).where(table.c.id == claim_id, _HELD, _RUNNING).values(lease_until_us=until_us)
    if not tx.execute(renewal).rowcount:
        raise gone(claim_id)
    return to_datetime(until_us)


def drop(tx: sa.Connection, claim: ClaimRow, only_if_expired: bool = False) -> bool:
    """Release it. No backend has heard of it, so no record is kept."""
    due = ~_RUNNING if only_if_expired else sa.true()
    if not tx.execute(sa.delete(table).where(table.c.id == claim.id, _HELD, due)).rowcount:
        return False
    budgets.give_back(tx, claim.id)
    affinity.drop(tx, claim.id)
    changes.record(tx, changes.store_of(tx, claim.pool_id), totals_only=True)
    return True


def use(
    tx: sa.Connection,
    /,
    claim: ClaimRow,
    volume: NewVolume,
    zone: str | None,
    owner: Owner,
    source: VolumeRow | None = None,
    **filling: Any,
) -> ClaimRow:
    """Begin creating a volume on it. `filling` has the columns that a claim with a source needs besides."""
    values: dict[str, Any] = {"owner": owner.token, "volume_id": volume.id, **filling}
    used = claim._replace(state=ClaimState.FILLING if filling else ClaimState.CREATING, **values)
    try:
        if not claims.swap(tx, claim, used.state, owner.lease_s, only_if=_RUNNING, **values):
            return used
    except Superseded:
        # A duplicate of this request may have used it for this very volume.
        raise (volumes.AlreadyExists() if volumes.get(tx, volume.id) else gone(claim.id)) from None
    if source:
        dependants.require_source(tx, source)
    volumes.insert(tx, volume, used, zone, owner)
    affinity.hand_over(tx, claim.id, volume.id)
    return used
