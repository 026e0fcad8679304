"""The transactions of a revert. The volume's own claim is `reverting`, and its parent is what it will get."""

from typing import Any

import sqlalchemy as sa

from capacity.ledger import adoption, budgets, claims, dependants, events, lifecycle, move_space, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import claims as table
from capacity.ledger.volumes import VolumeRow
from capacity.model import Resource
from capacity.model.states import ClaimState, Operation

_NOT_SPACE = [resource for resource in Resource if resource not in budgets.MEASURED]


def begin(tx: sa.Connection, volume_id: str, snapshot: VolumeRow, owner: Owner, needs_mark: bool) -> ClaimRow:
    """With `needs_mark`, the claim is disputed until its mark is on the backend, so `reconcile` would call it off."""
    row = volumes.lock(tx, volume_id)
    if claim := lifecycle.begun_by(tx, row, owner):
        return claim
    volumes.require_unprotected(row.volume, "reverted")
    volumes.require_idle(row.volume, Operation.REVERT)
    dependants.require_unread(tx, row, "reverted")
    dependants.require_source(tx, snapshot)
    values: dict[str, Any] = {"mark": owner.token, "parent_id": snapshot.claim_id, "disputed": needs_mark}
    return lifecycle.begin_on_own_claim(tx, row, ClaimState.REVERTING, owner, **values)


def permit(tx: sa.Connection, claim: ClaimRow, source: ClaimRow, owner: Owner) -> None:
    """Once the mark is on the backend, and before each call. Raises Superseded if someone else has taken over."""
    claims.swap(tx, claim, claim.state, owner.lease_s, parent_id=source.id, disputed=False, sent_bytes=0)


def begin_call(tx: sa.Connection, claim: ClaimRow) -> None:
    """For an agent: raises Superseded unless this is the first call since `permit`. The manager keeps the lease."""
    first = (table.c.state == claim.state) & (table.c.mark == claim.mark) & (table.c.sent_bytes == 0)
    if not tx.execute(sa.update(table).where(table.c.id == claim.id, first).values(sent_bytes=1)).rowcount:
        raise Superseded


def call_off(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> None:
    """From now on it is never finished, even if its mark can't be cleared at once."""
    claims.swap(tx, claim, claim.state, owner.lease_s, disputed=True)


def scratch_of(tx: sa.Connection, claim: ClaimRow) -> ClaimRow | None:
    """By the revert's mark, since earlier work on the volume may have left others."""
    others = claims.of_volume(tx, str(claim.volume_id))
    return next((each for each in others if each.state is ClaimState.SCRATCH and each.mark == claim.mark), None)


def end(
    tx: sa.Connection, claim: ClaimRow, owner: Owner, reverted: bool, keep_scratch: bool = False, was_done: bool = False
) -> None:
    """Its scratch copy, if it has one, is left to be cleaned up, or with `keep_scratch` leaves the books.

    With `was_done`, its mark has gone, so an earlier call whose answer was lost should have reverted it.
    """
    if not lifecycle.end_on_own_claim(tx, claim):
        return
    if reverted or was_done:
        _record(
            tx, claim, "" if reverted else "; it was interrupted, and only its mark's being gone says that it ended"
        )
    if (scratch := scratch_of(tx, claim)) is None:
        return
    if keep_scratch:
        adoption.end(tx, scratch, ClaimState.ORPHANED)
        return
    if reverted:
        move_space.count_as_written(tx, scratch)
    values: dict[str, Any] = {"copy_bytes": 0 if reverted else scratch.copy_bytes}
    # Its create call may have timed out, or an earlier owner may only be paused just before it.
    values["tombstone"] = scratch.tombstone or scratch.owner != owner.token or not reverted
    claims.swap(tx, scratch, ClaimState.CLEANUP, owner.lease_s, owner=owner.token, disputed=False, **values)


def switch(tx: sa.Connection, claim: ClaimRow, scratch: ClaimRow, owner: Owner) -> None:
    """For a driver that can't revert: the scratch copy becomes the volume, and the old one is to be cleaned up."""
    if claims.swap(tx, claim, ClaimState.CLEANUP, owner.lease_s, mark=None, parent_id=None, copy_bytes=0):
        values: dict[str, Any] = {
            "location": scratch.location,
            "spec": claim.spec,
            "decision": claims.choice_of(tx, claim.id),
            "parent_id": None,
            "mark": None,
            "disputed": False,
        }
        claims.swap(tx, scratch, ClaimState.ACTIVE, **values)
        move_space.count_as_written(tx, scratch)
        budgets.join_legs(tx, scratch.id, budgets.pop_legs(tx, claim.id, _NOT_SPACE))
        volumes.change(tx, claim.volume_id, {}, claim_id=scratch.id, operation=None)
        _record(tx, claim)


def _record(tx: sa.Connection, claim: ClaimRow, doubt: str = "") -> None:
    # Its parent is the snapshot, or a scratch copy whose own parent that is.
    scratch = scratch_of(tx, claim)
    source = claims.get(tx, scratch.parent_id if scratch else claim.parent_id)
    row, to = volumes.require(tx, str(claim.volume_id)), source.volume_id if source else "a snapshot"
    # Another tenant's name for it is not this one's to read.
    if source and source.tenant == claim.tenant and (snapshot := volumes.get(tx, str(source.volume_id))):
        to = snapshot.volume.name or to
    events.finished(tx, row, "revert", f"to {to}{doubt}")
