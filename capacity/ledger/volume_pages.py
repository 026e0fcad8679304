"""Lists of volumes or snapshots: filtered, sorted, and a page at a time."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.errors import UnknownMarker
from capacity.ledger import volumes
from capacity.ledger.database import Row
from capacity.ledger.schema import attachments, pools
from capacity.ledger.schema import volumes as table
from capacity.ledger.volumes import Among
from capacity.model import Status, Volume
from capacity.model.volume import RESERVED, STATUS_DURING

_PAGE = 1000
#: (column, descending)
_Keys = Sequence[tuple[sa.ColumnElement[Any], bool]]

_ATTACHED = sa.exists().where(attachments.c.volume_id == table.c.id)
_RESERVED = _ATTACHED.where(attachments.c.holder == RESERVED)
_AT_REST = table.c.operation.is_(None) & table.c.claim_id.is_not(None)
# Written so that no database searches by this index for what nearly every row has.
_OFFERED = sa.func.coalesce(table.c.transfer_id, "") != ""
#: `Status.of`, in SQL.
_HAS_STATUS: Mapping[str, sa.ColumnElement[bool]] = {
    Status.AVAILABLE: _AT_REST & ~_ATTACHED & ~_OFFERED,
    Status.AWAITING_TRANSFER: _AT_REST & _OFFERED,
    Status.ATTACHING: _AT_REST & _RESERVED,
    Status.IN_USE: _AT_REST & _ATTACHED & ~_RESERVED,
    Status.ERROR: table.c.operation.is_(None) & table.c.claim_id.is_(None),
    **{
        status: table.c.operation.in_([operation for operation, shown in STATUS_DURING.items() if shown is status])
        for status in STATUS_DURING.values()
    },
    Status.TRASHED: sa.true(),
}
#: None of them is ever null, since databases differ on where that goes.
SORT_KEYS: Mapping[str, sa.ColumnElement[Any]] = {
    "id": table.c.id,
    "name": sa.func.coalesce(table.c.name, ""),
    "size": table.c.size_bytes,
    "status": sa.case(*((has, sorted(Status).index(Status(status))) for status, has in _HAS_STATUS.items())),
    "availability_zone": sa.func.coalesce(table.c.availability_zone, ""),
    "bootable": sa.case((table.c.bootable, 1), else_=0),
    "created_at": table.c.created_us,
    "updated_at": table.c.updated_us,
}


class Window(NamedTuple):
    """Which part of a list, in which order."""

    #: (one of SORT_KEYS, descending). Ties go by age.
    order: Sequence[tuple[str, bool]] = ()
    #: The id after which it begins.
    marker: str | None = None
    offset: int = 0
    limit: int | None = None


def page(
    tx: sa.Connection,
    /,
    window: Window,
    metadata: Mapping[str, str],
    among: Among,
    status: str | None = None,
    pool_names: Collection[str] = (),
    backends: Collection[str] = (),
    holder: str | None = None,
    **equal: Any,
) -> list[Volume]:
    """With pools or backends, only those on any of them."""
    equal = {column: value for column, value in equal.items() if value is not None}
    query, keys = _listing(tuple(window.order), among, tuple(equal))
    after = None
    if window.marker is not None:
        marked = volumes.matching(Among.ALL, tenant=equal.get("tenant"), id=window.marker)
        if (after := tx.execute(marked.add_columns(*_labelled(keys))).first()) is None:
            raise UnknownMarker(f"the marker {window.marker!r:.60} is not the id of a volume")
    if status is not None:
        query = query.where(_HAS_STATUS[status])
    if holder is not None:
        query = query.where(table.c.id.in_(sa.select(attachments.c.volume_id).where(attachments.c.holder == holder)))
    if pool_names or backends:
        query = query.where(pools.c.name.in_(pool_names) | pools.c.backend.in_(backends))
    end = None if window.limit is None else window.offset + window.limit
    values = equal | {"page_size": _PAGE if metadata or end is None else min(end, _PAGE)}
    matching = (row for row in _rows(tx, query, values, keys, after) if metadata.items() <= row.metadata.items())
    return [volumes.volume_row(row).volume for row in islice(matching, window.offset, end)]


@functools.lru_cache(maxsize=256)
def _listing(asked: tuple[tuple[str, bool], ...], among: Among, equal: tuple[str, ...]) -> tuple[sa.Select[Any], _Keys]:
    """Kept, since making the query takes longer than running it. Its last columns are the keys."""
    order = dict(asked)
    order = order | {key: order.get("created_at", False) for key in ("created_at", "id") if key not in order}
    keys = [(SORT_KEYS[key], descending) for key, descending in order.items()]
    query = volumes.matching(among, **{column: sa.bindparam(column) for column in equal}).add_columns(*_labelled(keys))
    query = query.order_by(*(column.desc() if descending else column for column, descending in keys))
    return query.limit(sa.bindparam("page_size", type_=sa.Integer)), keys


def _labelled(keys: _Keys) -> list[sa.Label[Any]]:
    return [column.label(f"key_{at}") for at, (column, _) in enumerate(keys)]


def _rows(
    tx: sa.Connection, query: sa.Select[Any], values: Mapping[str, Any], keys: _Keys, after: Row | None
) -> Iterator[Row]:
    while True:
        rows = tx.execute(query if after is None else query.where(_past(keys, after[-len(keys) :])), values).all()
        yield from rows
        if len(rows) < values["page_size"]:
            return
        after = rows[-1]


def _past(keys: _Keys, values: Sequence[Any]) -> sa.ColumnElement[bool]:
    (column, descending), value = keys[0], values[0]
    beyond: sa.ColumnElement[bool] = column < value if descending else column > value
    if len(keys) == 1:
        return beyond
    # The first condition lets the database begin in the index.
    return sa.and_(column <= value if descending else column >= value, beyond | _past(keys[1:], values[1:]))
