"""The list of stores that have changed, and a reader's place in it."""

from collections.abc import Collection

import sqlalchemy as sa

from capacity.ledger.clock import NOW
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import changes, pools

_KEPT = 2000
# A number that hasn't shown after this many later ones was rolled back.
_LONGEST_GAP = 100
_NEW = sa.insert(changes).values(store_id=sa.bindparam("store"), totals_only=sa.bindparam("light"))
_INSERT = Prepared(_NEW)
_INSERT_RETURNING = Prepared(_NEW.returning(changes.c.id))
_STORE_OF = Prepared(sa.select(pools.c.store_id).where(pools.c.id == sa.bindparam("pool")))
_SINCE = Prepared(
    sa.select(changes.c.id, changes.c.store_id, changes.c.totals_only, NOW)
    .where(changes.c.id >= sa.bindparam("floor"))
    .order_by(changes.c.id)
)


def record(tx: sa.Connection, store_ids: Collection[int] | None, totals_only: bool = False) -> list[int]:
    """Record a change to these stores, or with None to anything. Returns the new rows' numbers."""
    numbers: list[int] = []
    for store_id in [None] if store_ids is None or len(store_ids) > 200 else store_ids:
        row = {"store": store_id, "light": totals_only}
        returns = tx.dialect.name == "postgresql"
        numbers.append(_INSERT_RETURNING.rows(tx, row)[0][0] if returns else _INSERT.run(tx, row).lastrowid)
        if numbers[-1] % 500 == 0:
            tx.execute(sa.delete(changes).where(changes.c.id < numbers[-1] - _KEPT))
    return numbers


def store_of(tx: sa.Connection, pool_id: int) -> list[int]:
    """The pool's store, if it still has one. A row that was read before this transaction may name an old one."""
    return [row[0] for row in _STORE_OF.rows(tx, {"pool": pool_id})]


class Cursor:
    """On a server it may miss a change that commits very late, so there only ranking rests on it, never a refusal."""

    def __init__(self, floor: int = 0, seen: Collection[int] = (), now_us: int = 0) -> None:
        #: Every number up to here has been read, and so have those in `seen`.
        self.floor = floor
        self.seen = set(seen)
        self.now_us = now_us

    def advance(self, tx: sa.Connection) -> "tuple[Cursor, dict[int, bool] | None]":
        """The cursor after the changes, and for each changed store whether only totals did. None: reread all."""
        rows = _SINCE.rows(tx, {"floor": self.floor})
        if not rows:
            return Cursor(), None
        unread: dict[int, bool] = {}
        # The row at the floor is gone once it has been pruned, perhaps with unread ones.
        everything = rows[0][0] != self.floor
        floor, newest = self.floor, rows[-1][0]
        for number, store_id, totals_only, _ in rows:
            if number > self.floor and number not in self.seen:
                everything = everything or store_id is None
                unread[store_id] = bool(totals_only) and unread.get(store_id, True)
            if number == floor + 1 or number < newest - _LONGEST_GAP or number == rows[0][0]:
                floor = number
        after = Cursor(floor, [row[0] for row in rows if row[0] > floor], rows[0][3])
        return after, None if everything else unread
