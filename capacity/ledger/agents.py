"""The agents' own records: where each takes calls, what it serves, and its last heartbeat."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound
from capacity.ledger.clock import NOW
from capacity.ledger.database import may_have_committed
from capacity.ledger.schema import agents, pools

BEATS_PER_DOWN_TIME = 5


class AgentRow(NamedTuple):
    """`schema.agents` says what each column means."""

    id: str
    process: str
    host: str
    machine: str
    boot_id: str
    version: str
    protocol: str
    down_after_us: int
    backends: Mapping[str, Sequence[str] | str | None]
    queue: str | None = None
    address: str | None = None
    broker_fault: str | None = None
    started_us: int = 0
    beat_us: int = 0
    #: The time since its last heartbeat.
    age_us: int = 0

    @property
    def is_recent(self) -> bool:
        # A stamp from the future was made before the clock was set back, and says nothing.
        return 0 <= self.age_us < self.down_after_us

    @property
    def is_started(self) -> bool:
        """It listens, or says why it can't. One that has stopped does neither."""
        return bool(self.queue or self.broker_fault)

    @property
    def is_running(self) -> bool:
        return self.is_recent and self.is_started

    @property
    def is_late(self) -> bool:
        """It has missed a heartbeat."""
        return self.age_us > 1.5 * self.down_after_us / BEATS_PER_DOWN_TIME

    @property
    def is_new(self) -> bool:
        return self.beat_us + self.age_us - self.started_us < self.down_after_us

    def serves(self, backend: str) -> bool:
        return isinstance(self.backends.get(backend), list)


_SELECT = sa.select(*(agents.c[name] for name in AgentRow._fields[:-1]), NOW - agents.c.beat_us).order_by(
    agents.c.host, agents.c.id
)
_BY_IDS = _SELECT.where(agents.c.id.in_(sa.bindparam("ids", expanding=True)))


def everyone(tx: sa.Connection) -> list[AgentRow]:
    return [AgentRow(*row) for row in tx.execute(_SELECT)]


def by_ids(tx: sa.Connection, ids: Sequence[str]) -> list[AgentRow]:
    return [AgentRow(*row) for row in tx.execute(_BY_IDS, {"ids": ids})]


def heartbeat(tx: sa.Connection, me: AgentRow, first: bool) -> AgentRow | None:
    """The `first` takes the record over from an earlier process. Returns the process that has done so since, if any."""
    values = {name: getattr(me, name) for name in AgentRow._fields[:-3]} | {"beat_us": NOW}
    update = sa.update(agents).where(agents.c.id == me.id).values(values)
    if tx.execute(update.values(started_us=NOW) if first else update.where(agents.c.process == me.process)).rowcount:
        return None
    if successor := by_ids(tx, [me.id]):
        return successor[0]
    tx.execute(sa.insert(agents).values(started_us=NOW, **values))
    return None


def withdraw(tx: sa.Connection, me: AgentRow) -> None:
    """Remove the record of an agent that has found a rival serving its backends."""
    tx.execute(sa.delete(agents).where(agents.c.id == me.id, agents.c.process == me.process))


def note_absence(tx: sa.Connection, agent: AgentRow) -> None:
    """The broker has no such queue. If its agent lives, the next heartbeat says where it is."""
    tx.execute(sa.update(agents).where(agents.c.id == agent.id, agents.c.queue == agent.queue).values(queue=None))


def forget(tx: sa.Connection, name: str) -> list[str]:
    """One by its id, or all of a host's. Returns their ids."""
    known = everyone(tx)
    leaving = [each for each in known if name in (each.id, each.host)]
    if not leaving and not may_have_committed(tx):
        raise NotFound(f"there is no agent {name!r:.120}; see `capacity agent list`")
    if running := next((each for each in leaving if each.is_running), None):
        raise Conflict(f"the agent {running.id} is running on {running.machine}; stop it first, or name another by id")
    others = {backend for each in known if each not in leaving for backend in each.backends}
    own = {backend for each in leaving for backend in each.backends} - others
    if left := sorted(tx.execute(sa.select(pools.c.name).where(pools.c.backend.in_(own))).scalars()):
        raise Conflict(f"no other agent serves {', '.join(left):.500}; first run `capacity pool forget` on each")
    ids = [each.id for each in leaving]
    tx.execute(sa.delete(agents).where(agents.c.id.in_(ids)))
    return ids
