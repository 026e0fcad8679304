"""Makes a ledger that was edited or damaged agree with itself again. The claims' sizes are taken to be right."""

import sqlalchemy as sa

from capacity.ledger import budgets, changes, checks, claims, pools, volumes
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.pool_records import read_pools
from capacity.ledger.schema import budgets as budget_table
from capacity.ledger.schema import legs, stores
from capacity.model import Resource
from capacity.model.states import ClaimState


def recount(tx: sa.Connection) -> int:
    """Returns how many disagreements there were."""
    store_ids = list(tx.execute(sa.select(stores.c.id)).scalars())
    budgets.lock_stores(tx, store_ids)
    # The tenants' too, since a volume without a claim changes those alone.
    tx.execute(sa.update(budget_table).values(claimed=budget_table.c.claimed))
    found = len(checks.inconsistencies(tx))
    records = {record.id: record for record in read_pools(tx, store_ids)}
    for claim in (claims.get(tx, row.id) for row in checks.wrong_sizes(tx)):
        assert claim
        pool = records[claim.pool_id]
        budgets.pop_legs(tx, claim.id, [Resource.SPACE])
        budgets.write_legs(
            tx, {claim.id: [BudgetLeg(pool.budget_id(Resource.SPACE), Resource.SPACE, claim.size_bytes)]}
        )
        pools.rewrite_legs(tx, pool)
    for volume_id in checks.volumes_without_their_claim(tx):
        row = volumes.lock(tx, volume_id)
        copies = claims.copies_of(tx, volume_id)
        if claim := next((c for c in copies if c.id == row.claim_id or c.state is ClaimState.ACTIVE), None):
            volumes.change(tx, volume_id, {}, claim_id=claim.id, size_bytes=claim.size_bytes)
        else:
            # `audit` then finds its copy by the tags, if there is one.
            causes = volumes.with_cause(row.volume, "its claim was lost from the ledger")
            volumes.change(tx, volume_id, {}, operation=None, claim_id=None, causes=causes)
            budgets.hand_over_count(tx, str(row.claim_id), volume_id)
    tx.execute(sa.delete(legs).where(~checks.COUNTED_LEG))
    for total in checks.wrong_totals(tx):
        tx.execute(sa.update(budget_table).where(budget_table.c.id == total.id).values(claimed=int(total.amount)))
    changes.record(tx, None)
    return found
