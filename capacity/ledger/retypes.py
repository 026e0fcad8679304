"""A retype that leaves the volume where it is."""

from collections.abc import Mapping

import sqlalchemy as sa

from capacity.errors import Conflict
from capacity.ledger import budgets, changes, claims, lifecycle, volumes
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.claims import LostRace
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.schema import claims as claim_table
from capacity.ledger.volumes import VolumeRow
from capacity.model import Resource, Status, Volume

DEMANDED = (Resource.IOPS, Resource.THROUGHPUT)


def in_place(tx: sa.Connection, seen: VolumeRow, pool: PoolRecord, demands: Mapping[Resource, int]) -> Volume:
    """Give it the type in `seen.spec`, and `demands` for its legs. Raises LostRace if a rise has no room."""
    row = volumes.lock(tx, seen.volume.id, seen.volume.tenant)
    if row.volume.status not in (Status.AVAILABLE, Status.IN_USE):
        raise volumes.busy(row.volume, "retyped")
    claim = claims.lock(tx, str(row.claim_id))
    if claim is None or (claim.id, claim.size_bytes) != (seen.claim_id, seen.volume.size_bytes):
        raise Conflict(f"volume {row.volume.id} has just been extended or moved by someone else")
    lifecycle.set_type(tx, row, seen.spec)
    typed = lifecycle.with_type(claim.spec, seen.spec)
    tx.execute(sa.update(claim_table).where(claim_table.c.id == claim.id).values(spec=typed))
    budgets.lock_stores(tx, [claim.store_id])
    had = {leg.resource: leg.amount for leg in budgets.pop_legs(tx, claim.id, DEMANDED)}
    budgets.write_legs(tx, {claim.id: [BudgetLeg(pool.budget_id(r), r, amount) for r, amount in demands.items()]})
    more = {resource: demands.get(resource, 0) - had.get(resource, 0) for resource in DEMANDED}
    legs = [BudgetLeg(pool.budget_id(resource), resource, amount, amount) for resource, amount in more.items()]
    budgets.add(tx, [leg for leg in legs if leg.amount < 0])
    rising = [leg for leg in legs if leg.amount > 0]
    if rising and not budgets.charge_if_room(tx, [(pool.id, pool.generation, rising)]):
        raise LostRace
    changes.record(tx, [claim.store_id], totals_only=True)
    return volumes.require(tx, row.volume.id).volume
