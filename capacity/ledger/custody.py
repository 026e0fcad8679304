"""Taking volumes onto the books and off them, while they stay on their backend."""

import sqlalchemy as sa

from capacity.errors import Conflict, VolumeInUse
from capacity.ledger import affinity, budgets, changes, claims, volumes
from capacity.ledger.claims import Bid, ClaimRow, LostRace
from capacity.ledger.database import in_doubt
from capacity.ledger.schema import NOW, ClaimState, pools
from capacity.ledger.schema import claims as table
from capacity.ledger.volumes import NewVolume
from capacity.model import Volume


def require_stranger(tx: sa.Connection, pool_id: int, backend_name: str) -> None:
    """Raise if the ledger has any use for that name."""
    for claim in claims.on_pool(tx, pool_id, backend_name):
        if claim.state in (ClaimState.CLEANUP, ClaimState.RETIRING, ClaimState.RELEASED):
            raise Conflict(f"{backend_name} on {claim.pool} is awaiting cleanup, so it can't be adopted")
        if claim.state is not ClaimState.FORGOTTEN:
            raise Conflict(f"{backend_name} on {claim.pool} already belongs to volume {claim.volume_id}")


def adopt(tx: sa.Connection, bid: Bid, volume: NewVolume) -> Volume:
    claim = bid.claim
    budgets.lock_stores(tx, [claim.store_id])
    if not (in_doubt(tx) and claims.get(tx, claim.id)):
        if tx.execute(sa.select(pools.c.terms).where(pools.c.id == claim.pool_id)).scalar() != bid.pool.terms:
            raise LostRace
        require_stranger(tx, claim.pool_id, claim.backend_name)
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
    volume = volumes.hold(tx, volume_id).volume
    if volume.attachments:
        text = f"volume {volume_id} can't be forgotten while it is attached to {', '.join(volume.attachments)}"
        raise VolumeInUse(text, public=text)
    # What failed attempts left behind is still cleaned up.
    ended = [claim for claim in claims.of_volume(tx, volume_id) if claim.state is not ClaimState.CLEANUP]
    for claim in ended:
        if claim.state is not ClaimState.ACTIVE and not claim.expired:
            raise volumes.busy(volume, "forgotten")
        claims.swap(tx, claim, ClaimState.FORGOTTEN, tombstone=False)
        # The space stays taken, now by someone else.
        budgets.give_back(tx, claim.id, move_limits=True)
        changes.note(tx, [claim.store_id], totals_only=True)
    volumes.remove(tx, volume_id)
    affinity.drop(tx, volume_id)
    return ended
