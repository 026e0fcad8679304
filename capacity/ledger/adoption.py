"""Taking volumes onto the books and off them, while they stay on their backend."""

import secrets
from collections.abc import Sequence

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound
from capacity.ledger import (
    affinity,
    budgets,
    changes,
    claims,
    connections,
    dependants,
    events,
    lifecycle,
    order,
    trash,
    volume_types,
    volumes,
)
from capacity.ledger.claims import ClaimRow, LostRace, Owner
from capacity.ledger.database import may_have_committed
from capacity.ledger.proposals import ProposedClaim
from capacity.ledger.schema import claims as table
from capacity.ledger.schema import pools
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import Snapshot, Volume
from capacity.model.backend import OMITS_SNAPSHOTS
from capacity.model.pool import TENANT_RESOURCES
from capacity.model.states import ClaimKind, ClaimState, Content


def require_unclaimed(
    tx: sa.Connection, pool_id: int, backend_name: str, listed_round: int, replaced: Sequence[ClaimRow] = ()
) -> None:
    """Raise if a claim other than those `replaced` has that name, or if it was deleted after the listing began."""
    for claim in claims.on_pool(tx, pool_id, backend_name):
        if claim.state is ClaimState.FORGOTTEN or claim.id in (each.id for each in replaced):
            continue
        if claim.state.rule.content is Content.GARBAGE:
            raise Conflict(f"{backend_name} on {claim.pool} is awaiting cleanup, so it can't be adopted")
        if claim.state.rule.move_target or claim.state is ClaimState.RETIRING:
            raise Conflict(f"{backend_name} on {claim.pool} is a copy in a move of volume {claim.volume_id}")
        raise Conflict(f"{backend_name} on {claim.pool} already belongs to volume {claim.volume_id}")
    if backend_name in claims.released_since(tx, pool_id, listed_round):
        raise NotFound(f"{backend_name} has just been deleted")


def adopt(
    tx: sa.Connection,
    proposal: ProposedClaim,
    volume: NewVolume,
    listed_round: int,
    replaced: Sequence[ClaimRow],
    deleting: bool,
    retention_s: float,
    created_us: int | None,
) -> Volume:
    """Record what stands under the proposed name as a new volume.

    `replaced` has the claims that were to remove this name, before something else was put there.
    With `deleting` it goes onto the books only to be deleted, which `reconcile` does if the caller doesn't.
    One whose claim has a mark goes to the trash, for that retention; a snapshot is where its volume is.
    """
    parent = volumes.lock(tx, volume.parent_id) if volume.parent_id else None
    budgets.lock_stores(tx, [proposal.claim.store_id])
    if not (may_have_committed(tx) and claims.get(tx, proposal.claim.id)):
        if kind := proposal.claim.spec.get("volume_type"):
            volume_types.require_type(tx, kind)
        _insert_claim(tx, proposal, listed_round, replaced)
        volumes.insert(tx, volume, proposal.claim, proposal.pool.state.settings.availability_zone, None)
        if created_us:
            volumes.change(tx, volume.id, {}, created_us=created_us)
        if parent and (parent.operation or parent.volume.pool != proposal.claim.pool):
            raise volumes.busy(parent.volume, "given a snapshot")
        events.done(tx, volumes.require(tx, volume.id).volume, "adopt", f"as {proposal.claim.backend_name}")
        if proposal.claim.mark or (parent and parent.volume.trashed_at):
            trash.put(tx, volumes.require(tx, volume.id), retention_s)
        if deleting:
            lifecycle.begin_delete(tx, volume.id, Owner(secrets.token_hex(16), lease_s=0), lifecycle.Deletion())
    return volumes.require(tx, volume.id).volume


def replace_copy(
    tx: sa.Connection, seen: VolumeRow, proposal: ProposedClaim, listed_round: int, replaced: Sequence[ClaimRow]
) -> Volume:
    """Make what has the proposed name the volume's copy on record, in place of the claims that are `replaced`."""
    row = volumes.lock(tx, seen.volume.id, seen.volume.tenant)
    if row.claim_id == proposal.claim.id:
        return row.volume
    dependants.require_unread(tx, row, "changed")
    if (row.claim_id, row.spec, row.volume.status, row.volume.size_bytes, row.volume.attachments) != (
        (seen.claim_id, seen.spec, seen.volume.status, seen.volume.size_bytes, seen.volume.attachments)
    ):
        raise LostRace
    budgets.lock_stores(tx, {claim.store_id for claim in (proposal.claim, *replaced)})
    budgets.give_back(tx, row.volume.id)
    _insert_claim(tx, proposal, listed_round, replaced)
    _orphan_scratch_copies(tx, row.volume.id)
    # A move that was interrupted may have a claim that is not among those replaced.
    rules = (claim.state.rule for claim in claims.of_volume(tx, row.volume.id))
    volumes.change(
        tx,
        row.volume.id,
        {},
        claim_id=proposal.claim.id,
        size_bytes=proposal.claim.size_bytes,
        availability_zone=proposal.pool.state.settings.availability_zone,
        operation=next((rule.resumed_by for rule in rules if rule.blocks_volume), None),
        actor=row.actor,
    )
    if row.volume.trashed_at and isinstance(row.volume, Snapshot):
        budgets.give_back(tx, proposal.claim.id, TENANT_RESOURCES)
    elif row.volume.trashed_at:
        # Its new tags have no trash mark.
        trash.charge_again(tx, row.volume.id, check=False)
        trash.take_out(tx, row.volume.id)
    volume, was = volumes.require(tx, row.volume.id).volume, row.volume
    instead = f", in place of {was.backend_name} on {was.pool}" if was.pool else ""
    same = (was.pool, was.backend_name) == (volume.pool, volume.backend_name)
    events.done(tx, volume, "adopt", f"as {volume.backend_name}{', again' if same else instead}")
    return volume


def forget(tx: sa.Connection, seen: Volume, force: bool) -> list[ClaimRow]:
    """Returns the claims that it ended."""
    volume_id = seen.id
    if may_have_committed(tx) and volumes.get(tx, volume_id) is None:
        return []
    row = volumes.lock(tx, volume_id, seen.tenant)
    volumes.require_detached(row.volume, "forgotten")
    volumes.require_unprotected(row.volume, "forgotten")
    for each in (row, *volumes.snapshots_of(tx, volume_id)):
        dependants.require_unread(tx, each, "forgotten")
    if not force and any(each.state == connections.State.UNNEEDED for each in connections.of_volume(tx, volume_id)):
        raise Conflict(
            f"volume {volume_id} may still be mapped to a host; run `capacity reconcile`, or unmap it and use --force"
        )
    ended = remove_volume(tx, row, "its data was left on the backend")
    if not force:
        require_no_open_call(ended)
    return ended


def require_no_open_call(copies: Sequence[ClaimRow]) -> None:
    if unanswered := next((claim for claim in copies if claim.may_be_erased), None):
        call, harm = ("revert", "overwrite") if unanswered.state is ClaimState.REVERTING else ("delete", "remove")
        raise Conflict(
            f"a {call} of {unanswered.backend_name} on {unanswered.pool} has not answered, and may still {harm} it; "
            "once you are sure that it can't, use --force",
            public=f"A {call} of the volume is under way.",
        )


def remove_volume(tx: sa.Connection, row: VolumeRow, why: str) -> list[ClaimRow]:
    """Remove the records of a volume and its snapshots, and end their claims. Leftovers are still cleaned up."""
    ended = claims.copies_of(tx, row.volume.id, with_growth=True)
    for claim in ended:
        if claim.is_busy:
            raise volumes.busy(row.volume, "forgotten")
        connections.drop(tx, claim)
        end(tx, claim, ClaimState.FORGOTTEN if claim.id == row.claim_id else ClaimState.ORPHANED)
    _orphan_scratch_copies(tx, row.volume.id)
    budgets.give_back(tx, row.volume.id)
    events.done(tx, row.volume, "forget", why, last=True)
    volumes.remove(tx, row.volume.id)
    affinity.drop(tx, row.volume.id)
    for snapshot in volumes.snapshots_of(tx, row.volume.id):
        ended += remove_volume(tx, volumes.lock(tx, snapshot.volume.id), why)
    return ended


def end(tx: sa.Connection, claim: ClaimRow, state: ClaimState) -> None:
    claims.swap(tx, claim, state, tombstone=False)
    if claim.state.rule.counted:
        # The space stays taken, now by someone else.
        budgets.give_back(tx, claim.id, shift_limits=True)
        changes.record(tx, changes.store_of(tx, claim.pool_id), totals_only=True)


def _orphan_scratch_copies(tx: sa.Connection, volume_id: str) -> None:
    """For an operator who ends a revert: its copy may be all that is left of the data."""
    for claim in claims.of_volume(tx, volume_id):
        if claim.state is ClaimState.SCRATCH and claim.kind == ClaimKind.VOLUME:
            end(tx, claim, ClaimState.ORPHANED)


def _insert_claim(tx: sa.Connection, proposal: ProposedClaim, listed_round: int, replaced: Sequence[ClaimRow]) -> None:
    claim = proposal.claim
    if (
        tx.execute(sa.select(pools.c.generation).where(pools.c.id == claim.pool_id)).scalar()
        != proposal.pool.generation
    ):
        raise LostRace
    for each in replaced:
        end(tx, each, ClaimState.ORPHANED)
    require_unclaimed(tx, claim.pool_id, claim.backend_name, listed_round)
    same_name = (table.c.pool_id == claim.pool_id) & (table.c.backend_name == claim.backend_name)
    tx.execute(sa.delete(table).where(same_name, table.c.state == ClaimState.FORGOTTEN))
    pool = proposal.pool.state
    omitted = claim.kind == ClaimKind.SNAPSHOT and OMITS_SNAPSHOTS in pool.capabilities
    budgets.add(tx, proposal.legs, shift_limits=pool.figures.measured and not omitted)
    claims.insert(tx, [(claim, None)], lease_s=0, ended_round=order.newest_round(tx))
    budgets.write_legs(tx, {claim.id: proposal.legs})
    changes.record(tx, [claim.store_id], totals_only=True)
