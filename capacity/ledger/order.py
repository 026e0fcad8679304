"""The order of events, which doesn't depend on the time of day.

Each round of reports takes a number before it asks a backend, and each claim notes the newest number when its work
ends. So a claim with a lower number than a round's had ended before that round began.
"""

from typing import NamedTuple

import sqlalchemy as sa

from capacity import uptime
from capacity.ledger.clock import NOW, to_us
from capacity.ledger.schema import NEWEST_ROUND, rounds

_BEGIN = sa.insert(rounds)
_END = sa.update(rounds).where(rounds.c.id == sa.bindparam("round"), rounds.c.began_us == sa.bindparam("began"))
_NOW = sa.select(NEWEST_ROUND, NOW)


class Round(NamedTuple):
    number: int
    uptime_us: int
    #: On the database's clock, for people to read.
    time_us: int


class Moment(NamedTuple):
    """When a process did something outside the ledger, such as reading its configuration."""

    boot_id: str
    uptime_us: int
    #: The newest round and the database's time when this was noted, and how long before that it had happened.
    round: int
    noted_us: int
    age_us: int

    def is_after(self, other: "Moment") -> bool:
        if self.boot_id == other.boot_id:
            return self.uptime_us > other.uptime_us
        # Between machines the time of day decides, unless the rounds show that the clock was set back.
        if self.round != other.round and (self.round > other.round) != (self.noted_us > other.noted_us):
            return self.round > other.round
        return self.noted_us - self.age_us > other.noted_us - other.age_us


def moment(tx: sa.Connection, uptime_us: int | None = None) -> Moment:
    """The present, or an earlier reading of the uptime."""
    number, time_us = tx.execute(_NOW).one()
    now_us = uptime.now_us()
    then_us = now_us if uptime_us is None else uptime_us
    return Moment(uptime.boot_id(), then_us, number, time_us, now_us - then_us)


def newest_round(tx: sa.Connection) -> int:
    return int(tx.execute(_NOW).one()[0])


def begin_round(tx: sa.Connection) -> Round:
    began_us = uptime.now_us()
    key = tx.execute(_BEGIN, {"boot_id": uptime.boot_id(), "began_us": began_us}).inserted_primary_key
    assert key is not None
    return Round(key[0], began_us, tx.execute(_NOW).one()[1])


def end_round(tx: sa.Connection, began: Round) -> bool:
    """False if the ledger no longer knows the round: it began hours ago, or before a restore."""
    return bool(
        tx.execute(_END, {"round": began.number, "began": began.uptime_us, "ended_us": uptime.now_us()}).rowcount
    )


def round_before(tx: sa.Connection, number: int, seconds: float) -> int:
    """The newest round that surely began so many seconds before this one, or else the oldest on record.

    Only two readings of one machine's uptime prove that time has passed.
    """
    if not seconds:
        return number
    latest = sa.select(rounds.c.boot_id, sa.func.max(rounds.c.began_us)).where(rounds.c.id <= number)
    found = [tx.execute(sa.select(sa.func.min(rounds.c.id))).scalar_one()]
    for boot_id, began_us in tx.execute(latest.group_by(rounds.c.boot_id)).all():
        early = (rounds.c.boot_id == boot_id) & (rounds.c.ended_us <= began_us - to_us(seconds))
        found.append(tx.execute(sa.select(sa.func.max(rounds.c.id)).where(early)).scalar() or 0)
    return int(min(number, max(found)))


def drop_rounds_before(tx: sa.Connection, number: int) -> None:
    tx.execute(sa.delete(rounds).where(rounds.c.id < number))
