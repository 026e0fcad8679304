"""Where the ledger disagrees with itself. Each check is one statement, so that work in flight can't fool it."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger.database import Row
from capacity.ledger.schema import budgets, claims, legs, pools, volumes
from capacity.model import Resource
from capacity.model.states import COUNTED, ClaimState, Operation

COUNTED_LEG = sa.exists().where(claims.c.id == legs.c.claim_id, claims.c.state.in_(COUNTED)) | sa.exists().where(
    volumes.c.id == legs.c.claim_id
)


class Damage(NamedTuple):
    code: str
    text: str
    pool: str | None = None
    volume_id: str | None = None


def inconsistencies(tx: sa.Connection) -> list[Damage]:
    found = []
    for row in wrong_totals(tx):
        holder = row.name or row.tenant or f"store {row.store_id}"
        text = f"the {row.resource} total of {holder} is {row.claimed}, but its claims add up to {row.amount}"
        found.append(Damage("wrong_total", text, row.name))
    for row in wrong_sizes(tx):
        text = f"claim {row.id} is for {row.size_bytes} bytes, but takes {row.amount}"
        found.append(Damage("wrong_claim", text, None, row.volume_id))
    for volume_id in volumes_without_their_claim(tx):
        found.append(Damage("wrong_claim", f"volume {volume_id} has no claim of its size", None, volume_id))
    return found


def wrong_totals(tx: sa.Connection) -> Sequence[Row]:
    sums = (
        sa.select(legs.c.budget_id, sa.func.sum(legs.c.amount).label("amount"))
        .where(COUNTED_LEG)
        .group_by(legs.c.budget_id)
        .subquery()
    )
    amount = sa.func.coalesce(sums.c.amount, 0)
    joined = budgets.outerjoin(sums, sums.c.budget_id == budgets.c.id).outerjoin(pools, budgets.c.pool_id == pools.c.id)
    query = sa.select(budgets, pools.c.name, amount.label("amount")).select_from(joined)
    return tx.execute(query.where(budgets.c.claimed != amount)).all()


def wrong_sizes(tx: sa.Connection) -> Sequence[Row]:
    joined = claims.outerjoin(legs, (legs.c.claim_id == claims.c.id) & (legs.c.resource == Resource.SPACE))
    amount = sa.func.coalesce(legs.c.amount, 0)
    query = sa.select(claims.c.id, claims.c.volume_id, claims.c.size_bytes, amount.label("amount")).select_from(joined)
    return tx.execute(query.where(claims.c.state.in_(COUNTED), claims.c.size_bytes != amount)).all()


def volumes_without_their_claim(tx: sa.Connection) -> Sequence[str]:
    joined = volumes.outerjoin(claims, (volumes.c.claim_id == claims.c.id) & claims.c.state.in_(COUNTED))
    query = sa.select(volumes.c.id).select_from(joined)
    # One in error has no claim on record and no active one either.
    has_active = sa.select(claims.c.volume_id).where(claims.c.state == ClaimState.ACTIVE).correlate(None)
    has_copy = volumes.c.claim_id.is_not(None) | volumes.c.id.in_(has_active)
    finished = sa.func.coalesce(volumes.c.operation, "").not_in([Operation.CREATE, Operation.DELETE])
    wrong = sa.func.coalesce(claims.c.size_bytes, -1) != volumes.c.size_bytes
    return tx.execute(query.where(finished, wrong, has_copy)).scalars().all()
