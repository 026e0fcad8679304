"""Taking volumes onto the books and off them, while they stay on their backend."""

import secrets
from collections.abc import Sequence

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound, VolumeInUse
from capacity.ledger import affinity, budgets, catalog, changes, claims, lifecycle, order, volumes
from capacity.ledger.claims import Bid, ClaimRow, LostRace, Owner
from capacity.ledger.database import in_doubt
from capacity.ledger.schema import LIVE, ClaimState, pools
from capacity.ledger.schema import claims as table
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import Status, Volume

#: These say only that a name is to be removed.
DISCARDED = (ClaimState.CLEANUP, ClaimState.RELEASED)


def require_stranger(
    tx: sa.Connection, pool_id: int, backend_name: str, listed_round: int, ending: Sequence[ClaimRow] = ()
) -> None:
    """Raise if the ledger has any use for that name, but for the claims that are `ending`, or has just deleted it."""
    for claim in claims.on_pool(tx, pool_id, backend_name):
        if claim.state is ClaimState.FORGOTTEN or claim.id in (each.id for each in ending):
            continue
        if claim.state in DISCARDED:
            raise Conflict(f"{backend_name} on {claim.pool} is awaiting cleanup, so it can't be adopted")
        if claim.state in (ClaimState.COPYING, ClaimState.RETIRING):
            raise Conflict(f"{backend_name} on {claim.pool} is a copy in a move of volume {claim.volume_id}")
        raise Conflict(f"{backend_name} on {claim.pool} already belongs to volume {claim.volume_id}")
    if backend_name in claims.released_since(tx, pool_id, listed_round):
        raise NotFound(f"{backend_name} has just been deleted")


def adopt(
    tx: sa.Connection, bid: Bid, volume: NewVolume, listed_round: int, ending: Sequence[ClaimRow], deleting: bool
) -> Volume:
    """`ending` has the claims for a discarded copy whose name something else has taken.

    With `deleting` it goes onto the books only to be deleted, which `reconcile` does if the caller doesn't.
    """
    budgets.lock_stores(tx, [bid.claim.store_id])
    if not (in_doubt(tx) and claims.get(tx, bid.claim.id)):
        if kind := bid.claim.spec.get("volume_type"):
            catalog.require_type(tx, kind)
        _enter(tx, bid, listed_round, ending)
        volumes.insert(tx, volume, bid.claim, bid.pool.state.settings.availability_zone, None)
        if deleting:
            lifecycle.begin_delete(tx, volume.id, Owner(secrets.token_hex(16), lease_s=0))
    return volumes.hold(tx, volume.id).volume


def replace_copy(tx: sa.Connection, seen: VolumeRow, bid: Bid, listed_round: int, ending: Sequence[ClaimRow]) -> Volume:
    """Make what stands under the bid's name the volume's copy on record, in place of the claims that are `ending`."""
    row = volumes.hold(tx, seen.volume.id)
    if row.claim_id == bid.claim.id:
        return row.volume
    if (row.claim_id, row.volume.status, row.volume.size_bytes, row.volume.attachments) != (
        (seen.claim_id, seen.volume.status, seen.volume.size_bytes, seen.volume.attachments)
    ):
        raise LostRace
    budgets.lock_stores(tx, {claim.store_id for claim in (bid.claim, *ending)})
    budgets.give_back(tx, row.volume.id)
    _enter(tx, bid, listed_round, ending)
    copying = any(claim.state is ClaimState.COPYING for claim in claims.of_volume(tx, row.volume.id))
    volumes.change(
        tx,
        row.volume.id,
        {},
        claim_id=bid.claim.id,
        size_bytes=bid.claim.size_bytes,
        availability_zone=bid.pool.state.settings.availability_zone,
        status=Status.MOVING if copying else volumes.resting(row.volume),
    )
    return volumes.hold(tx, row.volume.id).volume


def forget(tx: sa.Connection, volume_id: str, force: bool) -> list[ClaimRow]:
    """Returns the claims that it ended."""
    if in_doubt(tx) and volumes.get(tx, volume_id) is None:
        return []
    row = volumes.hold(tx, volume_id)
    require_detached(row.volume, "forgotten")
    ended = strike_off(tx, row)
    if not force:
        require_no_open_delete(ended)
    return ended


def require_detached(volume: Volume, verb: str) -> None:
    if volume.attachments:
        text = f"volume {volume.id} can't be {verb} while it is attached to {', '.join(volume.attachments)}"
        raise VolumeInUse(text, public=text)


def require_no_open_delete(copies: Sequence[ClaimRow]) -> None:
    """A call that timed out, or whose process was paused, can land long after its lease."""
    if doomed := next((claim for claim in copies if claim.open_deletes), None):
        raise Conflict(
            f"a delete of {doomed.backend_name} on {doomed.pool} has not answered, and may still remove it; "
            "once you are sure that it can't, use --force",
            public="A delete of the volume is under way.",
        )


def strike_off(tx: sa.Connection, row: VolumeRow) -> list[ClaimRow]:
    """Remove a volume's record and end its claims. What failed attempts left behind is still cleaned up."""
    ended = claims.copies_of(tx, row.volume.id, with_growth=True)
    for claim in ended:
        if claim.state is not ClaimState.ACTIVE and not claim.expired:
            raise volumes.busy(row.volume, "forgotten")
        _end(tx, claim, ClaimState.FORGOTTEN if claim.id == row.claim_id else ClaimState.ORPHANED)
    budgets.give_back(tx, row.volume.id)
    volumes.remove(tx, row.volume.id)
    affinity.drop(tx, row.volume.id)
    return ended


def _end(tx: sa.Connection, claim: ClaimRow, state: ClaimState) -> None:
    claims.swap(tx, claim, state, tombstone=False)
    if claim.state in LIVE:
        # The space stays taken, now by someone else.
        budgets.give_back(tx, claim.id, move_limits=True)
        changes.note(tx, [claim.store_id], totals_only=True)


def _enter(tx: sa.Connection, bid: Bid, listed_round: int, ending: Sequence[ClaimRow]) -> None:
    claim = bid.claim
    if tx.execute(sa.select(pools.c.terms).where(pools.c.id == claim.pool_id)).scalar() != bid.pool.terms:
        raise LostRace
    for each in ending:
        _end(tx, each, ClaimState.ORPHANED)
    require_stranger(tx, claim.pool_id, claim.backend_name, listed_round)
    same_name = (table.c.pool_id == claim.pool_id) & (table.c.backend_name == claim.backend_name)
    tx.execute(sa.delete(table).where(same_name, table.c.state == ClaimState.FORGOTTEN))
    budgets.add(tx, bid.draws, move_limits=bid.pool.state.figures.measured)
    claims.insert(tx, [bid], lease_s=0, settled_round=order.newest_round(tx))
    changes.note(tx, [claim.store_id], totals_only=True)
