"""The transactions of create, extend, move and delete. Each changes a claim and its volume together."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity import actors, wording
from capacity.errors import Conflict
from capacity.ledger import affinity, budgets, claims, dependants, events, move_space, volume_types, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.clock import NOW, to_us
from capacity.ledger.database import may_have_committed
from capacity.ledger.schema import claims as claim_table
from capacity.ledger.schema import volumes as volume_table
from capacity.ledger.volumes import VolumeRow
from capacity.model import PoolState, Status, Volume
from capacity.model.pool import TENANT_RESOURCES
from capacity.model.states import ClaimState, Operation
from capacity.model.volume import PARTICIPLES

_SOURCES = ("snapshot", "source_volume", "image")
_COUNT_DELETES = (
    sa.update(claim_table)
    .where(claim_table.c.id == sa.bindparam("claim"))
    .values(
        deletes=claim_table.c.deletes + sa.bindparam("begun"),
        open_deletes=claim_table.c.open_deletes + sa.bindparam("unanswered"),
    )
)


def retry_create(tx: sa.Connection, claim: ClaimRow, zone: str | None, owner: Owner, after_error: bool) -> None:
    """Put a volume on the claim of its next attempt."""
    expect: dict[str, Any] = (
        {"operation": None} if after_error else {"operation": Operation.CREATE, "owner": owner.token}
    )
    values = {"claim_id": claim.id, "size_bytes": claim.size_bytes, "availability_zone": zone, "owner": owner.token}
    if not volumes.change(tx, claim.volume_id, {**expect, "claim_id": None}, operation=Operation.CREATE, **values):
        raise Superseded
    lease = {"lease_until_us": NOW + to_us(owner.lease_s)}
    tx.execute(sa.update(volume_table).where(volume_table.c.id == claim.volume_id).values(lease))
    budgets.hand_over_count(tx, str(claim.volume_id), claim.id)


def confirm_create(tx: sa.Connection, claim: ClaimRow) -> Volume:
    if is_first := claims.swap(tx, claim, ClaimState.ACTIVE, location=claim.location):
        volumes.change(tx, claim.volume_id, {"claim_id": claim.id}, operation=None)
    if (row := volumes.get(tx, str(claim.volume_id))) is None:
        raise Superseded
    if is_first:
        events.finished(tx, row, "create")
    return row.volume


def confirm_filled(tx: sa.Connection, filled: Sequence[ClaimRow]) -> list[Volume]:
    """The members of a set are confirmed in one transaction, so that it is all of them or none."""
    return [_confirm_one(tx, claim) for claim in filled]


def _confirm_one(tx: sa.Connection, claim: ClaimRow) -> Volume:
    values: dict[str, Any] = {"location": claim.location, "parent_id": None, "mark": None, "disputed": False}
    if not claims.swap(tx, claim, ClaimState.ACTIVE, **values):
        return volumes.require(tx, str(claim.volume_id)).volume
    move_space.count_as_written(tx, claim)
    read = (volumes.get(tx, claim.spec[w]) for w in ("snapshot", "source_volume", "snapshot_of") if w in claim.spec)
    inherited = {"bootable": True} if any(row and row.volume.bootable for row in read) else {}
    volumes.change(tx, claim.volume_id, {"claim_id": claim.id}, operation=None, **inherited)
    sources = (f"from {word.removeprefix('source_')} {claim.spec[word]}" for word in _SOURCES if word in claim.spec)
    return events.finished(tx, volumes.require(tx, str(claim.volume_id)), "create", next(sources, None))


def mark_for_cleanup(tx: sa.Connection, claim: ClaimRow, owner: Owner, cause: str, may_land: bool) -> ClaimRow:
    """Give up on the copy that a create or a move was making. It stays counted until it is known to be gone."""
    values: dict[str, Any] = {"owner": owner.token, "disputed": False}
    # An agent may have set it since the claim was read.
    values |= {"tombstone": True} if claim.tombstone or may_land else {}
    if claims.swap(tx, claim, ClaimState.CLEANUP, owner.lease_s, **values):
        # The tenant will pay for the next attempt's space instead. The volume still counts as one of the tenant's
        # volumes, even if it ends in error.
        budgets.hand_over_count(tx, claim.id, str(claim.volume_id))
        budgets.give_back(tx, claim.id, TENANT_RESOURCES)
        row = volumes.lock(tx, str(claim.volume_id))
        if row.claim_id == claim.id:
            volumes.change(tx, claim.volume_id, {}, claim_id=None, causes=volumes.with_cause(row.volume, cause))
        else:
            volumes.change(tx, claim.volume_id, {}, operation=None)
    if (marked := claims.get(tx, claim.id)) is None or marked.owner != owner.token:
        raise Superseded
    return marked


def mark_all_for_cleanup(
    tx: sa.Connection, made: Sequence[ClaimRow], owner: Owner, cause: str, may_land: str | None
) -> list[ClaimRow]:
    """In one transaction. Otherwise a crash could leave only a set's finished members, which would pass for the set."""
    marked = []
    for claim in made:
        if claim.location is not None:
            claims.record_location(tx, claim)
        marked.append(mark_for_cleanup(tx, claim, owner, cause, claim.id == may_land))
    return marked


def fail_create(tx: sa.Connection, volume_id: str, token: str | None, cause: str | None) -> Volume:
    """End the create of a volume that has no claim, which leaves it in error."""
    expect = {"operation": Operation.CREATE, "owner": token, "claim_id": None}
    changed = volumes.change(tx, volume_id, expect, operation=None)
    row = volumes.get(tx, volume_id)
    if row is None or not (
        changed or (may_have_committed(tx) and (row.volume.status, row.owner) == (Status.ERROR, token))
    ):
        raise Superseded
    if changed and cause:
        volumes.change(tx, volume_id, {}, causes=volumes.with_cause(row.volume, cause))
    row = volumes.require(tx, volume_id)
    if changed:
        events.finished(tx, row, "fail to create", "; ".join(row.volume.causes[-3:]))
    return row.volume


def discard(tx: sa.Connection, volume_ids: Sequence[str], token: str) -> None:
    """Remove the records of a refused create, which have no claim, as if they had never been asked for."""
    for volume_id in volume_ids:
        if volumes.change(tx, volume_id, {"operation": Operation.CREATE, "owner": token, "claim_id": None}):
            volumes.remove(tx, volume_id)
            affinity.drop(tx, volume_id)
            budgets.give_back(tx, volume_id)


def begin(tx: sa.Connection, seen: VolumeRow, operation: Operation, retypes: bool) -> None:
    """Mark a volume as being extended or moved, if it is still as the decision saw it."""
    now = volumes.lock(tx, seen.volume.id, seen.volume.tenant)
    volumes.require_idle(now.volume, operation)
    if (now.claim_id, now.volume.size_bytes) != (seen.claim_id, seen.volume.size_bytes):
        raise Conflict(f"volume {seen.volume.id} has just been extended or moved by someone else")
    if now.spec != seen.spec and not retypes:
        raise Conflict(f"volume {seen.volume.id} has just been retyped by someone else")
    if operation is Operation.LIVE_MOVE and now.volume.attachments != seen.volume.attachments:
        raise Conflict(f"volume {seen.volume.id} has just been attached or detached by someone else")
    dependants.require_unread(tx, now, PARTICIPLES[operation])
    if operation is not Operation.EXTEND:
        dependants.require_no_snapshots(tx, now.volume, "moved")
    volumes.change(tx, seen.volume.id, {}, operation=operation)


def begun_by(tx: sa.Connection, row: VolumeRow, owner: Owner) -> ClaimRow | None:
    """The volume's claim, if an earlier run of this transaction has committed and made it this owner's."""
    claim = claims.get(tx, row.claim_id) if may_have_committed(tx) else None
    return claim if claim and claim.owner == owner.token else None


def begin_on_own_claim(tx: sa.Connection, row: VolumeRow, state: ClaimState, owner: Owner, **values: Any) -> ClaimRow:
    """For an operation that takes no new claim. The volume's row must be locked."""
    if (claim := claims.get(tx, row.claim_id)) is None or row.operation:
        raise volumes.busy(row.volume, "changed")
    values = {"owner": owner.token, "disputed": False, **values}
    claims.swap(tx, claim, state, owner.lease_s, **values)
    volumes.change(tx, row.volume.id, {}, operation=state.rule.resumed_by)
    return claim._replace(state=state, **values)


def end_on_own_claim(tx: sa.Connection, claim: ClaimRow, mark: str | None = None) -> bool:
    """False if an earlier run of this transaction has committed."""
    if not claims.swap(tx, claim, ClaimState.ACTIVE, mark=mark, parent_id=None, disputed=False):
        return False
    return volumes.change(tx, claim.volume_id, {}, operation=None)


def set_type(tx: sa.Connection, row: VolumeRow, spec: Mapping[str, Any], actor: str | None = None) -> None:
    """Give a locked volume the type and extra specs in `spec`."""
    if (changed := with_type(row.spec, spec)) != row.spec:
        if name := changed.get("volume_type"):
            volume_types.require_type(tx, name)
        volumes.change(tx, row.volume.id, {}, spec=changed, volume_type=name)
        row = volumes.require(tx, row.volume.id)._replace(actor=actor or actors.current())
        events.finished(tx, row, "retype", f"to {name or 'no type'}")


def with_type(spec: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    words = ("volume_type", "extra_specs")
    return {k: v for k, v in spec.items() if k not in words} | {k: typed[k] for k in words if typed.get(k)}


def confirm_growth(tx: sa.Connection, growth: ClaimRow) -> Volume:
    """Merge the growth into its parent."""
    if claims.swap(tx, growth, ClaimState.MERGED):
        before = volumes.lock(tx, str(growth.volume_id)).volume
        size_bytes = before.size_bytes + growth.size_bytes
        tx.execute(sa.update(claim_table).where(claim_table.c.id == growth.parent_id).values(size_bytes=size_bytes))
        budgets.join_legs(tx, str(growth.parent_id), budgets.pop_legs(tx, growth.id))
        volumes.change(tx, growth.volume_id, {}, size_bytes=size_bytes, operation=None)
        return events.finished(tx, volumes.require(tx, before.id), "extend", f"from {wording.size(before.size_gb)}")
    return volumes.require(tx, str(growth.volume_id)).volume


def drop_growth(tx: sa.Connection, growth: ClaimRow) -> None:
    if claims.release(tx, growth):
        volumes.change(tx, growth.volume_id, {}, operation=None)


class Switch(NamedTuple):
    """What a move's switch needs besides its two claims."""

    source_pool: PoolState
    target_pool: PoolState
    #: The volume takes the type that the target was claimed with.
    retype: bool
    #: Of the source's data. A live move has none, since its VM writes on.
    digest: str | None = None
    #: `reconcile` is not to remove the source.
    disputed: bool = False
    #: False if a live move was committed without its checks. Then no repeat of the commit removes the source either.
    checked: bool = True


def switch(tx: sa.Connection, source: ClaimRow, target: ClaimRow, owner: Owner, how: Switch) -> ClaimRow:
    """Make a move's target the copy on record. Returns the source, now to be removed."""
    retiring: dict[str, Any] = {"owner": owner.token, "digest": how.digest, "mark": None if how.digest else target.id}
    retiring["disputed"] = how.disputed
    mirror = None if how.digest else {"committed": True, "checked": how.checked}
    if claims.swap(tx, target, ClaimState.ACTIVE, location=target.location, mirror=mirror, disputed=False):
        claims.swap(tx, source, ClaimState.RETIRING, owner.lease_s, **retiring)
        move_space.count_as_written(tx, target)
        budgets.join_legs(tx, target.id, budgets.pop_legs(tx, source.id, TENANT_RESOURCES))
        row, zone = volumes.lock(tx, str(target.volume_id)), how.target_pool.settings.availability_zone
        if host := how.target_pool.bound_host(how.source_pool.bound_host(row.spec.get("host"))):
            row = row._replace(spec={**row.spec, "host": host})
        values = {"claim_id": target.id, "size_bytes": target.size_bytes, "availability_zone": zone, "spec": row.spec}
        volumes.change(tx, target.volume_id, {}, operation=None, **values)
        tx.execute(sa.update(volume_table).where(volume_table.c.id == target.volume_id).values(moved_us=NOW))
        moved = f"from {source.pool}" + ("" if how.digest else ", live")
        events.finished(tx, volumes.require(tx, row.volume.id), "move", moved)
        if how.retype:
            set_type(tx, row, target.spec, row.actor)
    return source._replace(state=ClaimState.RETIRING, **retiring)


class Deletion(NamedTuple):
    """What a delete may take."""

    #: The volume's snapshots too. With a tenant, only if all are that tenant's.
    cascade: bool = False
    tenant: str | None = None
    #: For a purge: the id of the delete that put it in the trash. No other delete takes what is there.
    trashed_by: str | None = None
    #: For a snapshot in a cascade: its volume, whose delete must still be under way.
    part_of: str | None = None


def begin_delete(tx: sa.Connection, volume_id: str, owner: Owner, asked: Deletion) -> ClaimRow | None:
    """The claim of the copy to delete, if there is one."""
    if asked.part_of and not volumes.change(tx, asked.part_of, {"operation": Operation.DELETE}):
        raise Superseded
    row = volumes.lock(tx, volume_id)
    claim = claims.get(tx, row.claim_id)
    if asked.trashed_by and not (row.volume.trashed_at and claim and claim.mark == asked.trashed_by):
        raise Conflict(f"volume {volume_id} has just been taken out of the trash")
    if row.volume.trashed_at and not (asked.trashed_by or asked.part_of):
        raise volumes.not_found(volume_id)
    if row.operation is not Operation.DELETE:
        dependants.require_deletable(tx, row, asked.cascade, asked.tenant)
    if row.operation is Operation.CREATE and (claim.expired if claim else row.expired):
        if claim:
            taken = claims.take_over(tx, claim, owner)
            mark_for_cleanup(tx, taken, owner._replace(lease_s=0), "it was interrupted", may_land=True)
        claim = None
    elif row.operation not in (None, Operation.DELETE):
        raise volumes.busy(row.volume, "deleted")
    if row.operation is not Operation.DELETE:
        actor = volumes.require(tx, asked.part_of).actor if asked.part_of else actors.current()
        volumes.change(tx, volume_id, {}, operation=Operation.DELETE, actor=actor)
    if claim is None:
        return None
    # Two deletes of one volume may run at once, so a second one needn't wait for the first one's lease.
    delete_ids = claims.join_delete_ids(claim.delete_ids, owner.token[:8])
    values: dict[str, Any] = {"owner": owner.token, "disputed": False, "delete_ids": delete_ids}
    claims.swap(tx, claim, ClaimState.DELETING, owner.lease_s, **values)
    return claim._replace(state=ClaimState.DELETING, **values)


def count_delete_call(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> None:
    """Record that its backend is about to be told to delete it."""
    claims.swap(tx, claim, claim.state, owner.lease_s)
    tx.execute(_COUNT_DELETES, {"claim": claim.id, "begun": 1, "unanswered": 1})


def count_failed_delete(tx: sa.Connection, claim: ClaimRow, untouched: bool) -> None:
    """Record that a delete call failed and is over, whoever owns the claim by now."""
    # This must not be counted twice. One call too many on record only keeps the volume `deleting`, but one too few
    # could make a half-cleared volume available again.
    if not may_have_committed(tx):
        tx.execute(_COUNT_DELETES, {"claim": claim.id, "begun": -int(untouched), "unanswered": -1})


def undo_delete(tx: sa.Connection, claim: ClaimRow) -> ClaimRow | None:
    """After a refusal, the volume is available again, whoever owns the delete, unless any call may have erased data.

    Returns its claim if so.
    """
    now = claims.lock(tx, claim.id)
    deletes = tx.execute(sa.select(claim_table.c.deletes).where(claim_table.c.id == claim.id)).scalar()
    if now and now.state is ClaimState.DELETING and deletes == 0:
        claims.swap(tx, now, ClaimState.ACTIVE)
        volumes.change(tx, claim.volume_id, {}, operation=None)
        return now._replace(state=ClaimState.ACTIVE)
    return now if now and now.state is ClaimState.ACTIVE else None


def cancel_delete(tx: sa.Connection, claim: ClaimRow) -> None:
    """The backend shows that this delete was called off after the ledger was backed up."""
    if claims.swap(tx, claim, ClaimState.ACTIVE, disputed=False, deletes=0, open_deletes=0):
        volumes.change(tx, claim.volume_id, {}, operation=None)


def finish_delete(tx: sa.Connection, volume_id: str, claim: ClaimRow | None, space_kept: bool) -> bool:
    """Release the claim and remove the volume. Returns whether that has left a move's source to be cleaned up."""
    if claim and not claims.release(tx, claim, space_kept):
        return False
    if not volumes.change(tx, volume_id, {"operation": Operation.DELETE, "claim_id": claim and claim.id}):
        return False
    row = volumes.require(tx, volume_id)
    events.finished(tx, row, "purge" if row.volume.trashed_at else "delete", last=True)
    volumes.remove(tx, volume_id)
    affinity.drop(tx, volume_id)
    if claim is None:
        budgets.give_back(tx, volume_id)
    # With the volume gone, there is no reason left to keep the source of an earlier move.
    sources = [old for old in claims.copies_of(tx, volume_id) if old.state is ClaimState.RETIRING]
    for old in sources:
        claims.swap(tx, old, ClaimState.CLEANUP, owner=None, digest=None, disputed=False, copy_bytes=0)
    return bool(sources)
