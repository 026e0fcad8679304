"""The trash. A volume in it keeps its `active` claim on the pool, without the legs on its tenant."""

import itertools
import math
from collections import Counter

import sqlalchemy as sa

from capacity.ledger import budgets, claims, dependants, events, lifecycle, quotas, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.clock import NOW, to_us
from capacity.ledger.schema import claims as claim_table
from capacity.ledger.schema import pools
from capacity.ledger.schema import volumes as table
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import Resource, Volume
from capacity.model.pool import TENANT_RESOURCES
from capacity.model.states import ClaimState, Operation

_TRASHED = table.c.trashed_us >= 0
_PURGEABLE = _TRASHED & table.c.parent_id.is_(None) & table.c.operation.is_(None)
_BYTES_BY_POOL = (
    sa.select(pools.c.name, sa.func.sum(table.c.size_bytes), sa.func.count() - sa.func.count(table.c.parent_id))
    .join_from(table, claim_table, table.c.claim_id == claim_table.c.id)
    .join(pools, claim_table.c.pool_id == pools.c.id)
    .where(_TRASHED)
    .group_by(pools.c.name)
)


def begin(tx: sa.Connection, seen: VolumeRow, owner: Owner, asked: lifecycle.Deletion) -> ClaimRow:
    """Raises Superseded if another delete came first."""
    row = volumes.lock(tx, seen.volume.id)
    if claim := lifecycle.begun_by(tx, row, owner):
        return claim
    if row.volume.trashed_at or row.operation in (Operation.TRASH, Operation.DELETE):
        raise Superseded
    dependants.require_deletable(tx, row, asked.cascade, asked.tenant)
    volumes.require_idle(row.volume, Operation.TRASH)
    if row.claim_id != seen.claim_id:
        raise Superseded
    for snapshot in (each for each in volumes.snapshots_of(tx, row.volume.id) if each.operation):
        raise volumes.busy(snapshot.volume, "put in the trash")
    return lifecycle.begin_on_own_claim(tx, row, ClaimState.TRASHING, owner, mark=owner.token)


def confirm(tx: sa.Connection, claim: ClaimRow, retention_s: float) -> None:
    if lifecycle.end_on_own_claim(tx, claim, claim.mark):
        rows = _with_snapshots(tx, str(claim.volume_id))
        for row in rows:
            put(tx, row, retention_s)
        events.finished(tx, rows[0], "delete", "to the trash")


def put(tx: sa.Connection, row: VolumeRow, retention_s: float) -> None:
    """With no retention, it stays until someone purges it."""
    cap_bytes = quotas.of_tenant(tx, row.volume.tenant)[Resource.TENANT_SPACE].limit
    values = {"trashed_us": NOW, "retention_us": to_us(retention_s) or None, "trash_cap_bytes": cap_bytes}
    tx.execute(sa.update(table).where(table.c.id == row.volume.id).values(values))
    budgets.give_back(tx, row.claim_id or row.volume.id, TENANT_RESOURCES)


def begin_undelete(tx: sa.Connection, volume_id: str, owner: Owner) -> ClaimRow:
    """This swap is the one that a purge competes with."""
    row = volumes.lock(tx, volume_id)
    if claim := lifecycle.begun_by(tx, row, owner):
        return claim
    if not row.volume.trashed_at:
        raise volumes.not_found(volume_id, Among.TRASH)
    if row.operation:
        raise volumes.busy(row.volume, "undeleted")
    claim = lifecycle.begin_on_own_claim(tx, row, ClaimState.UNDELETING, owner)
    charge_again(tx, volume_id, check=True)
    return claim


def confirm_undelete(tx: sa.Connection, claim: ClaimRow) -> Volume:
    if lifecycle.end_on_own_claim(tx, claim):
        take_out(tx, str(claim.volume_id))
        return events.finished(tx, volumes.require(tx, str(claim.volume_id)), "undelete")
    return volumes.require(tx, str(claim.volume_id)).volume


def cancel_undelete(tx: sa.Connection, claim: ClaimRow) -> None:
    if lifecycle.end_on_own_claim(tx, claim, claim.mark):
        for row in _with_snapshots(tx, str(claim.volume_id)):
            budgets.give_back(tx, row.claim_id or row.volume.id, TENANT_RESOURCES)


def charge_again(tx: sa.Connection, volume_id: str, check: bool) -> None:
    """Put a volume and its snapshots back on their tenants' quotas."""
    quotas.charge_anew(tx, _with_snapshots(tx, volume_id), check)


def take_out(tx: sa.Connection, volume_id: str) -> None:
    for row in _with_snapshots(tx, volume_id):
        volumes.change(tx, row.volume.id, {}, trashed_us=None, retention_us=None)


def due(tx: sa.Connection, retention_s: float) -> list[ClaimRow]:
    """Those that have been there for both the retention that they were promised and today's."""
    age_us = NOW - table.c.trashed_us
    old = sa.select(table.c.claim_id).where(_PURGEABLE, age_us >= table.c.retention_us, age_us >= to_us(retention_s))
    return claims.by_ids(tx, filter(None, tx.execute(old).scalars().all()))


def over_the_cap(tx: sa.Connection, tenant: str, newest_id: str) -> list[ClaimRow]:
    """Oldest first, those that must go for the tenant's trash to be within its GB quota. The newest always stays.

    For each, the quota is the largest that any delete since its own has met, so that lowering one destroys nothing.
    """
    space = quotas.of_tenant(tx, tenant)[Resource.TENANT_SPACE]
    if space.limit is None:
        return []
    rows = tx.execute(sa.select(table).where(_TRASHED, table.c.tenant == tenant).order_by(table.c.trashed_us)).all()
    sizes: Counter[str] = Counter()
    for row in (row for row in rows if row.claim_id):
        sizes[row.parent_id or row.id] += row.size_bytes
    leaving = {row.id for row in rows if row.operation}
    from_here_on, found = sum(sizes[row.id] for row in rows if row.id not in leaving), []
    # What came later is for its own delete to judge, or two deletes could purge each other's volumes.
    ids = [row.id for row in rows]
    older = rows[: ids.index(newest_id)] if newest_id in ids else []
    caps = (math.inf if row.trash_cap_bytes is None else row.trash_cap_bytes for row in reversed(rows))
    largest = dict(zip(["", *reversed(ids)], itertools.accumulate(caps, max, initial=float(space.limit)), strict=True))
    for row in (row for row in older if not row.parent_id and row.id not in leaving):
        if from_here_on > largest[row.id] and (claim := claims.get(tx, row.claim_id)):
            found.append(claim)
        from_here_on -= sizes[row.id]
    return found


def bytes_by_pool(tx: sa.Connection) -> dict[str, tuple[int, int]]:
    """What the trash holds on each pool: bytes, and volumes."""
    rows = tx.execute(_BYTES_BY_POOL)
    return {name: (int(size_bytes), int(volume_count)) for name, size_bytes, volume_count in rows}


def _with_snapshots(tx: sa.Connection, volume_id: str) -> list[VolumeRow]:
    ids = [volume_id, *(row.volume.id for row in volumes.snapshots_of(tx, volume_id))]
    return [volumes.require(tx, each) for each in ids if volumes.change(tx, each, {})]
