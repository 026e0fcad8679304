"""The steps of create, extend, move and delete: each changes a claim and its volume in one transaction."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from capacity.errors import Conflict, VolumeInUse
from capacity.ledger import affinity, budgets, claims, copies, volumes
from capacity.ledger.budgets import Draw
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import in_doubt
from capacity.ledger.schema import NEWEST_ROUND, NOW, ClaimState, to_us
from capacity.ledger.schema import claims as claim_table
from capacity.ledger.schema import volumes as volume_table
from capacity.ledger.volumes import VolumeRow
from capacity.model import Resource, Status, Volume
from capacity.model.pool import TENANT_RESOURCES

_COUNT_DELETES = (
    sa.update(claim_table)
    .where(claim_table.c.id == sa.bindparam("claim"))
    .values(
        deletes=claim_table.c.deletes + sa.bindparam("begun"),
        open_deletes=claim_table.c.open_deletes + sa.bindparam("unanswered"),
    )
)


def reclaim(tx: sa.Connection, claim: ClaimRow, zone: str | None, owner: Owner, after_error: bool) -> None:
    """Put a volume on the claim of its next attempt."""
    expect = {"status": Status.ERROR} if after_error else {"status": Status.CREATING, "owner": owner.token}
    values = {"claim_id": claim.id, "size_bytes": claim.size_bytes, "availability_zone": zone, "owner": owner.token}
    if not volumes.change(tx, claim.volume_id, {**expect, "claim_id": None}, status=Status.CREATING, **values):
        raise Superseded
    lease = {"lease_until_us": NOW + to_us(owner.lease_s)}
    tx.execute(sa.update(volume_table).where(volume_table.c.id == claim.volume_id).values(lease))
    budgets.hand_over(tx, Resource.TENANT_COUNT, str(claim.volume_id), claim.id)


def confirm(tx: sa.Connection, claim: ClaimRow, location: str | None) -> Volume:
    if claims.swap(tx, claim, ClaimState.ACTIVE, location=location):
        volumes.change(tx, claim.volume_id, {"claim_id": claim.id}, status=Status.AVAILABLE)
    if (row := volumes.get(tx, str(claim.volume_id))) is None:
        raise Superseded
    return row.volume


def condemn(tx: sa.Connection, claim: ClaimRow, owner: Owner, cause: str, may_land: bool) -> ClaimRow:
    """Give up on the copy that a create or a move was making. It stays counted until it is known to be gone."""
    values = {"tombstone": claim.tombstone or may_land, "location": claim.location}
    if claims.swap(tx, claim, ClaimState.CLEANUP, owner.lease_s, **values):
        # The tenant pays for the next attempt's space instead. The volume counts as one of its own even in error.
        budgets.hand_over(tx, Resource.TENANT_COUNT, claim.id, str(claim.volume_id))
        budgets.give_back(tx, claim.id, TENANT_RESOURCES)
        volume = volumes.hold(tx, str(claim.volume_id)).volume
        if claim.state is ClaimState.COPYING:
            volumes.change(tx, volume.id, {}, status=Status.AVAILABLE)
        else:
            volumes.change(tx, volume.id, {}, claim_id=None, causes=volumes.with_cause(volume, cause))
    return claim._replace(state=ClaimState.CLEANUP, tombstone=claim.tombstone or may_land)


def fail_create(tx: sa.Connection, volume_id: str, token: str | None, cause: str | None) -> Volume:
    expect = {"status": Status.CREATING, "owner": token, "claim_id": None}
    changed = volumes.change(tx, volume_id, expect, status=Status.ERROR)
    row = volumes.get(tx, volume_id)
    if row is None or not (changed or (in_doubt(tx) and (row.volume.status, row.owner) == (Status.ERROR, token))):
        raise Superseded
    if changed and cause:
        volumes.change(tx, volume_id, {}, causes=volumes.with_cause(row.volume, cause))
    return volumes.hold(tx, volume_id).volume


def begin(tx: sa.Connection, seen: VolumeRow, status: Status) -> None:
    """Mark a volume as extending or moving, if it is still as the decision saw it."""
    now = volumes.hold(tx, seen.volume.id)
    require_idle(now.volume, status)
    if (now.claim_id, now.volume.size_bytes) != (seen.claim_id, seen.volume.size_bytes):
        raise Conflict(f"volume {seen.volume.id} has just been extended or moved by someone else")
    volumes.change(tx, seen.volume.id, {}, status=status)


def require_idle(volume: Volume, for_status: Status) -> None:
    verb = {Status.EXTENDING: "extended", Status.MOVING: "moved", Status.DELETING: "deleted"}[for_status]
    if volume.attachments and for_status is not Status.EXTENDING:
        text = f"volume {volume.id} can't be {verb} while it is attached to {', '.join(volume.attachments)}"
        raise VolumeInUse(text, public=text)
    if volume.status not in (Status.AVAILABLE, Status.IN_USE):
        raise volumes.busy(volume, verb)


def confirm_growth(tx: sa.Connection, growth: ClaimRow) -> Volume:
    """Fold the growth into the volume's own claim."""
    if claims.swap(tx, growth, ClaimState.MERGED):
        row = volumes.hold(tx, str(growth.volume_id))
        size_bytes = row.volume.size_bytes + growth.size_bytes
        tx.execute(sa.update(claim_table).where(claim_table.c.id == row.claim_id).values(size_bytes=size_bytes))
        _join_legs(tx, str(row.claim_id), budgets.lift_legs(tx, growth.id))
        volumes.change(tx, row.volume.id, {}, size_bytes=size_bytes, status=volumes.resting(row.volume))
    return volumes.hold(tx, str(growth.volume_id)).volume


def drop_growth(tx: sa.Connection, growth: ClaimRow) -> None:
    if claims.release(tx, growth):
        volume = volumes.hold(tx, str(growth.volume_id)).volume
        volumes.change(tx, volume.id, {}, status=volumes.resting(volume))


def switch(
    tx: sa.Connection, source: ClaimRow, target: ClaimRow, zone: str | None, digest: str, owner: Owner
) -> ClaimRow:
    """Make the target the copy on record. Returns the source, now to be removed."""
    if claims.swap(tx, target, ClaimState.ACTIVE, location=target.location):
        claims.swap(tx, source, ClaimState.RETIRING, owner.lease_s, owner=owner.token, digest=digest)
        copies.count_as_written(tx, target)
        _join_legs(tx, target.id, budgets.lift_legs(tx, source.id, TENANT_RESOURCES))
        values = {"claim_id": target.id, "size_bytes": target.size_bytes, "availability_zone": zone}
        volumes.change(tx, target.volume_id, {}, status=Status.AVAILABLE, **values)
    return source._replace(state=ClaimState.RETIRING, owner=owner.token, digest=digest)


def begin_delete(tx: sa.Connection, volume_id: str, owner: Owner) -> ClaimRow | None:
    """The claim of the copy to delete, if there is one."""
    row = volumes.hold(tx, volume_id)
    claim = claims.get(tx, row.claim_id) if row.claim_id else None
    if row.volume.status is Status.CREATING and (claim.expired if claim else row.expired):
        if claim:
            condemn(tx, claims.take_over(tx, claim, owner), owner._replace(lease_s=0), "it was interrupted", True)
        claim = None
    elif row.volume.status not in (Status.ERROR, Status.DELETING):
        require_idle(row.volume, Status.DELETING)
    volumes.change(tx, volume_id, {}, status=Status.DELETING)
    if claim is None:
        return None
    # A delete may run beside its twin, so a second one needn't wait for the first one's lease.
    values: dict[str, Any] = {
        "owner": owner.token,
        "digest": None,
        "delete_ids": claims.join_delete_ids(claim.delete_ids, owner.token[:8]),
    }
    claims.swap(tx, claim, ClaimState.DELETING, owner.lease_s, **values)
    return claim._replace(state=ClaimState.DELETING, **values)


def count_delete(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> None:
    """Note that its backend is about to be told to delete it."""
    claims.swap(tx, claim, claim.state, owner.lease_s)
    tx.execute(_COUNT_DELETES, {"claim": claim.id, "begun": 1, "unanswered": 1})


def count_answer(tx: sa.Connection, claim: ClaimRow, untouched: bool) -> None:
    """Note that a delete call failed and is over, whoever owns the claim by now."""
    # Counting one too many only keeps it `deleting`; one too few could hand out a volume that is half cleared.
    if not in_doubt(tx):
        tx.execute(_COUNT_DELETES, {"claim": claim.id, "begun": -int(untouched), "unanswered": -1})


def undo_delete(tx: sa.Connection, claim: ClaimRow) -> ClaimRow | None:
    """After a refusal, the volume is available again, whoever owns the delete, unless any call may have erased.

    Returns its claim if so.
    """
    intact = (claim_table.c.state == ClaimState.DELETING) & (claim_table.c.deletes == 0)
    revival = sa.update(claim_table).where(claim_table.c.id == claim.id, intact)
    values = {"state": ClaimState.ACTIVE, "settled_round": NEWEST_ROUND}
    if tx.execute(revival.values(values)).rowcount:
        volumes.change(tx, claim.volume_id, {}, status=Status.AVAILABLE)
    now = claims.get(tx, claim.id)
    return now if now and now.state is ClaimState.ACTIVE else None


def call_off_delete(tx: sa.Connection, claim: ClaimRow) -> None:
    """The backend shows that this delete was called off after the ledger was backed up."""
    if claims.swap(tx, claim, ClaimState.ACTIVE, digest=None, deletes=0, open_deletes=0):
        volumes.change(tx, claim.volume_id, {}, status=Status.AVAILABLE)


def finish_delete(tx: sa.Connection, volume_id: str, claim: ClaimRow | None) -> bool:
    """Whether that has left a move's source to be cleaned up."""
    if claim and not claims.release(tx, claim):
        return False
    if not volumes.change(tx, volume_id, {"status": Status.DELETING, "claim_id": claim and claim.id}):
        return False
    volumes.remove(tx, volume_id)
    affinity.drop(tx, volume_id)
    if claim is None:
        budgets.give_back(tx, volume_id)
    # The source of an earlier move no longer has anything to be kept for.
    sources = [old for old in claims.of_volume(tx, volume_id) if old.state is ClaimState.RETIRING]
    for old in sources:
        claims.swap(tx, old, ClaimState.CLEANUP, owner=None, digest=None, copy_bytes=0)
    return bool(sources)


def _join_legs(tx: sa.Connection, claim_id: str, more: list[Draw]) -> None:
    sums: Counter[tuple[int, Resource]] = Counter()
    for draw in budgets.lift_legs(tx, claim_id) + more:
        sums[draw.budget_id, draw.resource] += draw.amount
    budgets.write_legs(tx, {claim_id: [Draw(*key, amount) for key, amount in sums.items()]})
