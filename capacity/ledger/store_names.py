"""Which reports mean one store, where a driver knows that store by several names or only by its looks."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger.database import chunks
from capacity.ledger.schema import store_names as table
from capacity.ledger.schema import stores

#: A name that holds for one boot leaves a row behind. One that is dropped too early comes back with the next report.
MAX_NAMES = 200

_NAMED = sa.select(table).where(table.c.name.in_(sa.bindparam("names", expanding=True)))
_STORES = sa.select(stores.c.identity, stores.c.id).where(stores.c.identity.in_(sa.bindparam("names", expanding=True)))


class Names(NamedTuple):
    """What one report calls its store: `store_id`, `store_aliases` and `store_resembles`."""

    main: str
    aliases: tuple[str, ...] = ()
    resembles: str | None = None


class Directory:
    """The stores that these reports lead to. A store's identity is the first name that it was given."""

    def __init__(self, tx: sa.Connection, reported: Iterable[Names]) -> None:
        reported = dict.fromkeys(reported)
        asked = {name for each in reported for name in (each.main, *each.aliases, each.resembles) if name}
        rows = [row for names in chunks(asked) for row in tx.execute(_NAMED, {"names": names})]
        candidates = chunks(asked | {row.identity for row in rows})
        #: The ids of the stores that the round must lock, by identity.
        self.stores: dict[str, int] = {
            identity: store_id for names in candidates for identity, store_id in tx.execute(_STORES, {"names": names})
        }
        self._stored = {row.name for row in rows if row.sure}
        self._homes = {name: name for name in self.stores} | {row.name: row.identity for row in rows if row.sure}
        self._lookalikes: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            if not row.sure:
                self._lookalikes[row.name].add(row.identity)
        self._merged_into: dict[str, str] = {}
        self._new: list[dict[str, Any]] = []
        for each in reported:
            self._enter(each)

    def identity(self, name: str) -> str:
        """The identity of the store that has this name, once all merges are done."""
        found = self._homes.get(name, name)
        while found in self._merged_into:
            found = self._merged_into[found]
        return found

    def _enter(self, names: Names) -> None:
        sure = {names.main, *names.aliases}
        found = {self.identity(name) for name in (*sure, names.resembles) if name and name in self._homes}
        found |= {self.identity(other) for name in sure for other in self._lookalikes.get(name, ())}
        home = min(found, key=lambda each: (each not in self.stores, each), default=names.main)
        self._merged_into |= dict.fromkeys(found - {home}, home)
        self._homes |= dict.fromkeys(sure, home)
        if names.aliases:
            self._new += [{"name": name, "sure": True, "identity": home} for name in sorted(sure - self._stored)]
            self._stored |= sure
        if names.resembles and home not in map(self.identity, self._lookalikes[names.resembles]):
            self._lookalikes[names.resembles].add(home)
            self._new.append({"name": names.resembles, "sure": None, "identity": home})

    def save(self, tx: sa.Connection) -> None:
        """Call it with the stores locked."""
        if self._new:
            tx.execute(sa.insert(table), self._new)
        for merged in self._merged_into:
            tx.execute(sa.update(table).where(table.c.identity == merged).values(identity=self.identity(merged)))
        for identity in sorted({self.identity(row["identity"]) for row in self._new}):
            newest_first = sa.select(table.c.id).where(table.c.identity == identity).order_by(table.c.id.desc())
            if old := tx.execute(newest_first.offset(MAX_NAMES)).scalars().all():
                tx.execute(sa.delete(table).where(table.c.id.in_(old)))


def drop(tx: sa.Connection, store_ids: Collection[int]) -> None:
    """Forget the names of stores that are about to go."""
    identities = sa.select(stores.c.identity).where(stores.c.id.in_(store_ids))
    tx.execute(sa.delete(table).where(table.c.identity.in_(identities)))
