"""Taking volumes onto the books and off them, while they stay on their backend."""

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound, VolumeInUse
from capacity.ledger import affinity, budgets, changes, claims, volumes
from capacity.ledger.claims import Bid, ClaimRow, LostRace
from capacity.ledger.database import in_doubt
from capacity.ledger.schema import NOW, ClaimState, pools
from capacity.ledger.schema import claims as table
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import Volume


def require_stranger(tx: sa.Connection, pool_id: int, backend_name: str, listed_us: int) -> None:
    """Raise if the ledger has any use for that name, or has deleted it since it was listed."""
    for claim in claims.on_pool(tx, pool_id, backend_name):
        if claim.state in (ClaimState.CLEANUP, ClaimState.RETIRING, ClaimState.RELEASED):
            raise Conflict(f"{backend_name} on {claim.pool} is awaiting cleanup, so it can't be adopted")
        if claim.state is not ClaimState.FORGOTTEN:
            raise Conflict(f"{backend_name} on {claim.pool} already belongs to volume {claim.volume_id}")
    if backend_name in claims.released_since(tx, pool_id, listed_us):
        raise NotFound(f"{backend_name} has just been deleted")


def adopt(tx: sa.Connection, bid: Bid, volume: NewVolume, listed_us: int) -> Volume:
    claim = bid.claim
    budgets.lock_stores(tx, [claim.store_id])
    if not (in_doubt(tx) and claims.get(tx, claim.id)):
        if tx.execute(sa.select(pools.c.terms).where(pools.c.id == claim.pool_id)).scalar() != bid.pool.terms:
            raise LostRace
        require_stranger(tx, claim.pool_id, claim.backend_name, listed_us)
        same_name = (table.c.pool_id == claim.pool_id) & (table.c.backend_name == claim.backend_name)
        tx.execute(sa.delete(table).where(same_name, table.c.state == ClaimState.FORGOTTEN))
        budgets.add(tx, bid.draws, move_limits=bid.pool.state.figures.measured)
        claims.insert(tx, [bid], lease_s=0, settled_us=tx.execute(sa.select(NOW)).scalar_one())
        volumes.insert(tx, volume, claim, bid.pool.state.settings.availability_zone, None)
        changes.note(tx, [claim.store_id], totals_only=True)
    return volumes.hold(tx, volume.id).volume


def forget(tx: sa.Connection, volume_id: str) -> list[ClaimRow]:
    """Returns the claims that it ended."""
    if in_doubt(tx) and volumes.get(tx, volume_id) is None:
        return []
    row = volumes.hold(tx, volume_id)
    if holders := row.volume.attachments:
        text = f"volume {volume_id} can't be forgotten while it is attached to {', '.join(holders)}"
        raise VolumeInUse(text, public=text)
    return strike_off(tx, row)


def strike_off(tx: sa.Connection, row: VolumeRow) -> list[ClaimRow]:
    """Remove a volume's record and end its claims. What failed attempts left behind is still cleaned up."""
    ended = [claim for claim in claims.of_volume(tx, row.volume.id) if claim.state is not ClaimState.CLEANUP]
    for claim in ended:
        if claim.state is not ClaimState.ACTIVE and not claim.expired:
            raise volumes.busy(row.volume, "forgotten")
        claims.swap(
            tx, claim, ClaimState.FORGOTTEN if claim.id == row.claim_id else ClaimState.ORPHANED, tombstone=False
        )
        # The space stays taken, now by someone else.
        budgets.give_back(tx, claim.id, move_limits=True)
        changes.note(tx, [claim.store_id], totals_only=True)
    volumes.remove(tx, row.volume.id)
    affinity.drop(tx, row.volume.id)
    return ended
