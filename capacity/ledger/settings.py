"""Whose configuration counts: the one that was read last, whichever process reports last."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import order
from capacity.ledger.database import chunks
from capacity.ledger.order import Moment
from capacity.ledger.schema import forgotten_pools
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


def note_forgotten(tx: sa.Connection, backend: str, pools: Iterable[str]) -> None:
    now = order.moment(tx)
    for chunk in chunks(pools):
        tx.execute(sa.insert(forgotten_pools), [{"name": name, "backend": backend, "moment": now} for name in chunk])


def note_returned(tx: sa.Connection, pools: Iterable[str]) -> None:
    for chunk in chunks(pools):
        tx.execute(sa.delete(forgotten_pools).where(forgotten_pools.c.name.in_(chunk)))
