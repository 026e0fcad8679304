"""The physical space that each volume on a thin pool takes, as last measured."""

from collections.abc import Mapping

import sqlalchemy as sa

from capacity.ledger.clock import NOW, to_us
from capacity.ledger.database import chunks
from capacity.ledger.schema import claims, pools, written
from capacity.model.states import COUNTED


def stale_pools(tx: sa.Connection, age_s: float) -> set[int]:
    """A stamp from the future was made before the clock was set back, and says nothing."""
    fresh = pools.c.written_us.between(NOW - to_us(age_s), NOW)
    return set(tx.execute(sa.select(pools.c.id).where(pools.c.thin, ~fresh)).scalars())


def store(tx: sa.Connection, pool_id: int, sizes: Mapping[str, int], only_name: str | None) -> None:
    """By the name on the backend: of one copy, or in place of all the pool's."""
    query = sa.select(claims.c.id, claims.c.backend_name).where(
        claims.c.pool_id == pool_id, claims.c.state.in_(COUNTED)
    )
    names = dict(tx.execute(query if only_name is None else query.where(claims.c.backend_name == only_name)).all())
    tx.execute(sa.delete(written).where(written.c.claim_id.in_(names) if only_name else written.c.pool_id == pool_id))
    same = {"pool_id": pool_id, "written_us": tx.execute(sa.select(NOW)).scalar_one()}
    for rows in chunks(
        {"claim_id": key, "written_bytes": sizes[name], **same} for key, name in names.items() if name in sizes
    ):
        tx.execute(sa.insert(written), rows)
    if only_name is None:
        tx.execute(sa.update(pools).where(pools.c.id == pool_id).values(written_us=NOW))


def drop(tx: sa.Connection, pool_id: int) -> None:
    tx.execute(sa.delete(written).where(written.c.pool_id == pool_id))
