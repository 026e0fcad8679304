"""Whose configuration counts: the one that was read last, whichever process reports last."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import order
from capacity.ledger.database import chunks
from capacity.ledger.order import Moment
from capacity.ledger.schema import backends, forgotten_pools, pools
from capacity.model import PoolSettings


class Section(NamedTuple):
    """A backend's settings, as one process read them."""

    settings: PoolSettings
    thin_provisioning: bool
    read_at: Moment

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"settings": self.settings.to_json()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Section":
        return cls(PoolSettings.from_json(values["settings"]), values["thin_provisioning"], Moment(*values["read_at"]))


class Forgotten(NamedTuple):
    pool: str
    backend: str
    at: Moment


def forgotten(tx: sa.Connection) -> list[Forgotten]:
    """The pools that only a process which read its configuration later may bring back."""
    return [Forgotten(name, backend, Moment(*at)) for name, backend, at in tx.execute(sa.select(forgotten_pools))]


def record_forgotten(tx: sa.Connection, backend: str, pools: Iterable[str]) -> None:
    now = order.moment(tx)
    for chunk in chunks(pools):
        tx.execute(sa.insert(forgotten_pools), [{"name": name, "backend": backend, "moment": now} for name in chunk])


def record_returned(tx: sa.Connection, pools: Iterable[str]) -> None:
    for chunk in chunks(pools):
        tx.execute(sa.delete(forgotten_pools).where(forgotten_pools.c.name.in_(chunk)))


class Decisions(NamedTuple):
    """What operators have decided about the pools, which a restore must not undo for a process that is running."""

    sections: Mapping[str, Section]
    forgotten: list[Forgotten]


def decisions(tx: sa.Connection) -> Decisions:
    rows = tx.execute(sa.select(backends.c.name, backends.c.section).where(backends.c.section.is_not(None)))
    return Decisions({name: Section.from_json(section) for name, section in rows}, forgotten(tx))


def keep_newer(tx: sa.Connection, replaced: Decisions) -> None:
    """After a backup has been loaded. A pool that was forgotten since may hold volumes in it, so it is disabled."""
    restored = decisions(tx)
    for name, section in replaced.sections.items():
        if name not in restored.sections or section.read_at.is_after(restored.sections[name].read_at):
            tx.execute(sa.update(backends).where(backends.c.name == name).values(section=section.to_json()))
    record_returned(tx, (each.pool for each in replaced.forgotten))
    for each in replaced.forgotten:
        if not tx.execute(sa.update(pools).where(pools.c.name == each.pool).values(disabled=True)).rowcount:
            tx.execute(sa.insert(forgotten_pools).values(name=each.pool, backend=each.backend, moment=each.at))
