"""Where the ledger disagrees with itself. Each check is one statement, so that work in flight can't fool it."""

import sqlalchemy as sa

from capacity.ledger.schema import LIVE, budgets, claims, legs, pools, volumes
from capacity.model import Finding, Resource, Status

_ADVICE = "The ledger was edited or damaged. Restore it from a backup, or start a new one and adopt the volumes."


def inconsistencies(tx: sa.Connection) -> list[Finding]:
    return [*_totals(tx), *_sizes(tx), *_volumes(tx)]


def _totals(tx: sa.Connection) -> list[Finding]:
    sums = (
        sa.select(legs.c.budget_id, sa.func.sum(legs.c.amount).label("amount"))
        .join_from(legs, claims, (legs.c.claim_id == claims.c.id) & claims.c.state.in_(LIVE))
        .group_by(legs.c.budget_id)
        .subquery()
    )
    amount = sa.func.coalesce(sums.c.amount, 0)
    joined = budgets.outerjoin(sums, sums.c.budget_id == budgets.c.id).outerjoin(pools, budgets.c.pool_id == pools.c.id)
    query = sa.select(budgets, pools.c.name, amount.label("amount")).select_from(joined)
    return [
        Finding(
            "wrong_total",
            "error",
            f"the {row.resource} total of {row.name or row.tenant or f'store {row.store_id}'} is {row.claimed}, "
            f"but its claims add up to {row.amount}",
            _ADVICE,
            pool=row.name,
        )
        for row in tx.execute(query.where(budgets.c.claimed != amount))
    ]


def _sizes(tx: sa.Connection) -> list[Finding]:
    joined = claims.outerjoin(legs, (legs.c.claim_id == claims.c.id) & (legs.c.resource == Resource.SPACE))
    amount = sa.func.coalesce(legs.c.amount, 0)
    query = sa.select(claims.c.id, claims.c.volume_id, claims.c.size_bytes, amount).select_from(joined)
    return [
        Finding("wrong_claim", "error", f"claim {claim} is for {size} bytes, but takes {taken}", _ADVICE, None, volume)
        for claim, volume, size, taken in tx.execute(
            query.where(claims.c.state.in_(LIVE), claims.c.size_bytes != amount)
        )
    ]


def _volumes(tx: sa.Connection) -> list[Finding]:
    joined = volumes.outerjoin(claims, (volumes.c.claim_id == claims.c.id) & claims.c.state.in_(LIVE))
    query = (
        sa.select(volumes.c.id)
        .select_from(joined)
        .where(
            volumes.c.status.not_in([Status.CREATING, Status.DELETING, Status.ERROR]),
            sa.func.coalesce(claims.c.size_bytes, -1) != volumes.c.size_bytes,
        )
    )
    return [
        Finding("wrong_claim", "error", f"volume {volume_id} has no claim of its size", _ADVICE, None, volume_id)
        for volume_id in tx.execute(query).scalars()
    ]
