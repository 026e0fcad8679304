"""What an agent's record says of it: whether it can be called, and why not."""

from collections.abc import Iterable
from typing import NamedTuple

from capacity.backends.bus import PROTOCOL
from capacity.errors import AgentIncompatible, BackendError, BrokerUnavailable, ConfigError
from capacity.ledger.agents import AgentRow
from capacity.ledger.clock import to_datetime
from capacity.model import Agent


class Outage(NamedTuple):
    """Why no agent of a backend can be called."""

    reason: str
    kind: type[BackendError] = BackendError

    @property
    def storage_may_be_well(self) -> bool:
        """It is the way to the agent that fails, so the pools are neither full nor gone."""
        return self.kind is not BackendError or self == RESTARTING

    @property
    def has_no_agent(self) -> bool:
        return self in (SILENT, STOPPED)


SILENT = Outage("its agent is silent: it has died, or has lost the database")
STOPPED = Outage("its agent is silent: it has stopped")
RESTARTING = Outage("its agent is silent, and may be restarting")


def outage(agent: AgentRow, backend: str | None = None) -> Outage | None:
    """Of the agent as a whole, or for one of its backends."""
    if not agent.is_recent:
        return SILENT if agent.is_started else STOPPED
    if agent.broker_fault:
        return Outage(f"for its agent on {agent.machine}, {agent.broker_fault}", BrokerUnavailable)
    if agent.queue is None:
        return RESTARTING
    if _numbers(agent.protocol)[0] != _numbers(PROTOCOL)[0] or _numbers(agent.protocol) < _numbers(PROTOCOL):
        older = "the agent" if _numbers(agent.protocol) < _numbers(PROTOCOL) else "this process"
        return Outage(f"its {_versions(agent)}; upgrade {older}", AgentIncompatible)
    if backend is None or agent.serves(backend):
        return None
    if (fault := agent.backends[backend]) is None and agent.is_new:
        return RESTARTING
    return Outage(f"its agent on {agent.machine} can't use it: {fault or 'it has not answered'}")


def of_backend(agents: Iterable[AgentRow], backend: str) -> Outage | None:
    """None if any of its agents can be called. Otherwise the most hopeful of their reasons."""
    found = [outage(each, backend) for each in agents if backend in each.backends]
    if None in found:
        return None
    return max(
        filter(None, found),
        key=lambda it: (it == RESTARTING, it.storage_may_be_well, not it.has_no_agent),
        default=SILENT,
    )


def require_same_protocol(agents: Iterable[AgentRow]) -> None:
    """For a service or an agent that starts. Versions with one major number can run side by side."""
    for agent in agents:
        if agent.is_running and _numbers(agent.protocol)[0] != _numbers(PROTOCOL)[0]:
            raise ConfigError(f"the {_versions(agent)}; stop all agents and services of the older version first")


def describe(agent: AgentRow) -> Agent:
    found, stopped = outage(agent), not agent.is_started
    reason = agent.broker_fault if agent.is_running else "it is silent: it has died, or has lost the database"
    return Agent(
        id=agent.id,
        host=agent.host,
        machine=agent.machine,
        address=agent.address,
        version=agent.version,
        state="stopped" if stopped else "down" if found else "up",
        reason=(reason or found.reason.removeprefix("its ")) if found and not stopped else None,
        backends=tuple(sorted(agent.backends)),
        faults={name: said for name, said in agent.backends.items() if isinstance(said, str)},
        started_at=to_datetime(agent.started_us),
        heartbeat_at=to_datetime(agent.beat_us),
        heartbeat_age_s=max(0, agent.age_us) / 10**6,
    )


def _versions(agent: AgentRow) -> str:
    return (
        f"agent on {agent.machine} is capacity {agent.version}, with calls of version {agent.protocol}, "
        f"and this process makes those of {PROTOCOL}"
    )


def _numbers(protocol: str) -> tuple[int, ...]:
    return tuple(map(int, protocol.split(".")))
