"""Each pool's first report of every hour and of every day.

They go into two rings of slots, so the table is bounded without pruning, and a clock that steps costs two samples.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger.database import chunks
from capacity.ledger.schema import samples
from capacity.model.history import Reading
from capacity.units import DAY_US, HOUR_US


class _Ring(NamedTuple):
    first_slot: int
    slots: int
    every_us: int

    def slot(self, time_us: int) -> int:
        return self.first_slot + time_us // self.every_us % self.slots

    def filled(self, tx: sa.Connection, pool_ids: Collection[int], time_us: int) -> set[int]:
        """Those of the pools that have a sample for that hour or day."""
        start_us = time_us // self.every_us * self.every_us
        query = sa.select(samples.c.pool_id).where(
            samples.c.slot == self.slot(time_us), samples.c.time_us.between(start_us, start_us + self.every_us - 1)
        )
        found = (tx.execute(query.where(samples.c.pool_id.in_(chunk))).scalars() for chunk in chunks(pool_ids))
        return {pool_id for each in found for pool_id in each}


_HOURLY = _Ring(0, 8 * 24, HOUR_US)
_DAILY = _Ring(_HOURLY.slots, 731, DAY_US)
_READINGS = sa.select(samples.c.pool_id, *(samples.c[name] for name in Reading._fields))


def due(tx: sa.Connection, pool_ids: Collection[int], time_us: int) -> set[int]:
    return set(pool_ids) - _HOURLY.filled(tx, pool_ids, time_us)


def add(tx: sa.Connection, readings: Mapping[int, Reading], time_us: int) -> None:
    """By pool, all of that time. A slot that another process has filled meanwhile stays as it is."""
    for ring in (_HOURLY, _DAILY):
        slot = ring.slot(time_us)
        for ids in chunks(sorted(readings.keys() - ring.filled(tx, readings.keys(), time_us))):
            tx.execute(sa.delete(samples).where(samples.c.pool_id.in_(ids), samples.c.slot == slot))
            tx.execute(
                sa.insert(samples), [{"pool_id": each, "slot": slot, **readings[each]._asdict()} for each in ids]
            )


def of_pool(tx: sa.Connection, pool_id: int, now_us: int) -> list[Reading]:
    """Oldest first. One from the future was taken before the clock was set back."""
    rows = tx.execute(_READINGS.where(samples.c.pool_id == pool_id, samples.c.time_us <= now_us))
    return sorted({Reading(*row[1:]) for row in rows})


def daily(tx: sa.Connection, pool_ids: Collection[int], now_us: int, days: int) -> dict[int, list[Reading]]:
    """Of the last so many days, oldest first."""
    slots = [_DAILY.slot(now_us - day * DAY_US) for day in range(days)]
    query = _READINGS.where(samples.c.slot.in_(slots), samples.c.time_us.between(now_us - days * DAY_US, now_us))
    found: dict[int, list[Reading]] = {}
    for chunk in chunks(pool_ids):
        for pool_id, *figures in tx.execute(query.where(samples.c.pool_id.in_(chunk))):
            found.setdefault(pool_id, []).append(Reading(*figures))
    return {pool_id: sorted(readings) for pool_id, readings in found.items()}


def drop(tx: sa.Connection, pool_id: int) -> None:
    tx.execute(sa.delete(samples).where(samples.c.pool_id == pool_id))
