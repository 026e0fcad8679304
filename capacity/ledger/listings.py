"""The dashboard's lists and its search. None reads all volumes, and only those of a pool read all of that one's."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import events, quotas, volumes
from capacity.ledger.schema import budgets, claims, written
from capacity.ledger.schema import events as event_table
from capacity.ledger.schema import volumes as table
from capacity.model import Event, Quota, Resource, Volume
from capacity.model.states import COUNTED, ClaimKind
from capacity.units import to_gb

#: No index finds a part of a name, so that is looked for only among so many. The start of one is always found.
SEARCHED_WITHIN = 5000

_SPACE = quotas.IS_TENANTS & (budgets.c.resource == Resource.TENANT_SPACE)


class Share(NamedTuple):
    """What one tenant has on a pool, with its snapshots, its trash and its work in flight."""

    tenant: str
    claimed_gb: float
    written_gb: float | None
    volumes: int


class Tenants(NamedTuple):
    #: Those that have claimed most, in that order.
    page: list[Quota]
    #: Of all.
    number: int
    claimed_gb: float


def on_pool(tx: sa.Connection, pool_id: int, offset: int, limit: int) -> list[Volume]:
    """Those that take the most space first, with snapshots and the trash."""
    joined = claims.join(table, (table.c.id == claims.c.volume_id) & (table.c.claim_id == claims.c.id))
    takes = sa.func.coalesce(written.c.written_bytes, claims.c.size_bytes)
    query = sa.select(table.c.id).select_from(joined.outerjoin(written, written.c.claim_id == claims.c.id))
    query = query.where(claims.c.pool_id == pool_id).order_by(takes.desc(), table.c.id)
    return volumes.by_ids(tx, tx.execute(query.offset(offset).limit(limit)).scalars().all())


def shares_of_pool(tx: sa.Connection, pool_id: int, limit: int) -> list[Share]:
    """Largest first."""
    claimed = sa.func.sum(claims.c.size_bytes)
    number = sa.func.count(sa.case((claims.c.kind == ClaimKind.VOLUME, claims.c.backend_name)).distinct())
    query = sa.select(claims.c.tenant, claimed, sa.func.sum(written.c.written_bytes), number)
    query = query.select_from(claims.outerjoin(written, written.c.claim_id == claims.c.id))
    # Written so that no database searches by the index of states, for what nearly every claim has.
    query = query.where(claims.c.pool_id == pool_id, sa.func.coalesce(claims.c.state, "").in_(COUNTED))
    rows = tx.execute(query.group_by(claims.c.tenant).order_by(claimed.desc(), claims.c.tenant).limit(limit))
    return [
        Share(name, to_gb(int(size)), None if used is None else to_gb(int(used)), n) for name, size, used, n in rows
    ]


def newest(tx: sa.Connection, tenant: str | None, offset: int, limit: int) -> list[Volume]:
    """With the trash, but without snapshots."""
    query = sa.select(table.c.id).where(sa.func.coalesce(table.c.parent_id, "") == "")
    query = query if tenant is None else query.where(table.c.tenant == tenant)
    query = query.order_by(table.c.created_us.desc(), table.c.id.desc()).offset(offset).limit(limit)
    return volumes.by_ids(tx, tx.execute(query).scalars().all())


def tenants(tx: sa.Connection, offset: int, limit: int) -> Tenants:
    largest = sa.select(budgets.c.tenant).where(_SPACE).order_by(budgets.c.claimed.desc(), budgets.c.tenant)
    names = tx.execute(largest.offset(offset).limit(limit)).scalars().all()
    by_name = {each.tenant: each for each in quotas.everyones(tx, names)}
    number, claimed = tx.execute(sa.select(sa.func.count(), sa.func.sum(budgets.c.claimed)).where(_SPACE)).one()
    return Tenants([by_name[name] for name in names if name in by_name], number, to_gb(int(claimed or 0)))


def find_tenants(tx: sa.Connection, text: str, limit: int) -> list[Quota]:
    some = sa.select(budgets.c.tenant.label("key"), budgets.c.tenant.label("name")).where(_SPACE)
    return quotas.everyones(tx, _keys(tx, some, budgets.c.tenant, budgets.c.tenant, text, limit))


def find_volumes(tx: sa.Connection, text: str, limit: int) -> list[Volume]:
    """By name, or by the start of the id. Snapshots and the trash too."""
    named = _keys(tx, sa.select(table.c.id, table.c.name), table.c.name, table.c.created_us.desc(), text, limit)
    by_id = _starting(tx, sa.select(table.c.id, table.c.id.label("name")), table.c.id, text.lower(), limit)
    return volumes.by_ids(tx, list(dict.fromkeys([*named, *(by_id if len(text) >= 4 else ())]))[:limit])


def find_gone(tx: sa.Connection, text: str, limit: int) -> list[Event]:
    """The last events of volumes that have left the books."""
    column = event_table.c
    ids = _keys(tx, sa.select(column.id, column.name).where(events.IS_LAST), column.name, column.id.desc(), text, limit)
    wanted = column.id.in_(ids) | ((column.volume_id == text.lower()) & (sa.cast(column.is_last, sa.Integer) == 1))
    rows = tx.execute(sa.select(event_table).where(wanted).order_by(column.id.desc()).limit(limit))
    return list(map(events.event, rows))


def _keys(
    tx: sa.Connection, query: sa.Select[Any, Any], name: sa.Column[Any], first: Any, text: str, limit: int
) -> list[Any]:
    """`query` gives keys and names. The keys of the names that start with the text, then of those that contain it."""
    # Here and not in SQL, since SQLite folds the case of ASCII alone.
    folded, some = text.casefold(), tx.execute(query.order_by(first).limit(SEARCHED_WITHIN))
    within = [key for key, found in some if found and folded in found.casefold()]
    return list(dict.fromkeys([*_starting(tx, query, name, text, limit), *within]))[:limit]


def _starting(tx: sa.Connection, query: sa.Select[Any, Any], name: sa.Column[Any], text: str, limit: int) -> list[Any]:
    # Not by LIKE, for which only MySQL would use the index. In any collation, these come right after the text.
    rows = tx.execute(query.where(name >= text).order_by(name).limit(limit))
    return [key for key, found in rows if found.startswith(text)]
