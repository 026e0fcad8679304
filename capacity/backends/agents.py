"""Gets a call to an agent that can take it: chooses one, waits out a restart, and notices when it has gone."""

import random
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

from capacity import hooks
from capacity.backends import agent_status
from capacity.backends.agent_status import RESTARTING, Outage
from capacity.backends.backend import DRIVER_ERRORS
from capacity.backends.bus import Bus, NobodyListens
from capacity.backends.shares import ThreadShares
from capacity.errors import BackendError, BrokerUnavailable, CapacityError, LedgerError, OutcomeUnknown
from capacity.hooks import Point
from capacity.ledger import agents
from capacity.ledger.agents import AgentRow
from capacity.ledger.database import Database

#: An agent's reply when it has done nothing, because it is stopping or the backend has all its threads.
LATER = "later"

_WATCH_EVERY_S = 0.5
_PAUSE_S = 0.1
_MAX_SENDS = 3


class Call(NamedTuple):
    backend: str
    method: str
    arguments: Mapping[str, Any]
    #: It may be sent again while it is not known what has become of the first.
    repeatable: bool = False
    #: It waits for an agent that is restarting.
    patient: bool = True
    #: Only this process of an agent can take it.
    process: str | None = None
    #: This process is to take it, if it can.
    prefers: str | None = None


class _Lost(OutcomeUnknown):
    """The agent went silent with the call in hand."""


class Agents:
    def __init__(self, db: Database, bus: Bus, shares: ThreadShares) -> None:
        self._db = db
        self.bus = bus
        self._shares = shares
        #: By backend, its agents as they were last read.
        self._known: dict[str, list[AgentRow]] = {}
        #: By id, the last heartbeat of an agent that was waited for in vain. Nobody waits for it until its next one.
        self._given_up: dict[str, int] = {}
        self._methods: dict[str, Sequence[str]] = {}

    def outages(self, but: Collection[str]) -> dict[str, Outage | None]:
        """For each backend that has ever had an agent, except those in `but`."""
        self._read_all()
        found = {name: self._outage(name, self._known[name]) for name in self._known.keys() - but}
        if any(not (each and each.has_no_agent) for each in found.values()) and (fault := self.bus.fault()):
            return dict.fromkeys(found, Outage(str(fault), BrokerUnavailable))
        return found

    def of(self, backend: str) -> Sequence[AgentRow]:
        return self._known.get(backend, ())

    def methods(self, backend: str) -> Sequence[str]:
        """The methods of the contract that the backend's driver has."""
        if backend not in self._methods:
            self.choose(Call(backend, "", {}))
        return self._methods[backend]

    def call(self, call: Call) -> tuple[Any, AgentRow]:
        """The result, and who gave it."""
        lost: list[_Lost] = []
        try:
            while len(lost) < _MAX_SENDS:
                try:
                    return self._call_once(call, again=bool(lost))
                except _Lost as error:
                    if not call.repeatable:
                        raise
                    lost.append(error)
        except CapacityError as error:
            if lost:
                # Whatever a later call says, the first may still take effect.
                repeats = isinstance(error, BrokerUnavailable) and "message broker" in str(lost[0])
                raise OutcomeUnknown(str(lost[0]) if repeats else f"{lost[0]}; and then: {error}") from None
            raise
        raise lost[0]

    def choose(self, call: Call, avoid: str | None = None, until_s: float | None = None) -> AgentRow:
        """An agent that can take the call. Raises the reason if there is none."""
        until_s = until_s or time.monotonic() + self.bus.timeout_s
        while True:
            if fault := self.bus.fault():
                raise BrokerUnavailable(str(fault))
            known = self._read(call.backend)
            if call.process and not (known := [each for each in known if each.process == call.process]):
                raise BackendError("its agent was restarted, which ended its part of the work")
            if ready := [each for each in known if not self._outage(call.backend, [each])]:
                return min(
                    ready, key=lambda it: (it.is_late, it.process != call.prefers, it.id == avoid, random.random())
                )
            outage = self._outage(call.backend, known)
            assert outage
            if outage == RESTARTING and time.monotonic() >= until_s:
                self._given_up |= {each.id: each.beat_us for each in known}
            if outage != RESTARTING or not call.patient or time.monotonic() >= until_s:
                raise outage.kind(outage.reason)
            self._pause(call.backend)

    def _call_once(self, call: Call, again: bool) -> tuple[Any, AgentRow]:
        until_s, avoid = time.monotonic() + self.bus.timeout_s, None
        while True:
            agent = self.choose(call, avoid, until_s)
            hooks.reached(Point.AGENT_CALLED, call.arguments.get("call") or call.method)
            try:
                reply = self._reply(agent, call, again)
            except NobodyListens:
                self._db.write(agents.note_absence, agent)
                continue
            if "result" in reply:
                return reply["result"], agent
            if reply["error"] != LATER:
                raise next((it for it in DRIVER_ERRORS if it.code == reply["error"]), BackendError)(reply["detail"])
            if not call.patient or time.monotonic() >= until_s:
                raise BackendError(reply["detail"])
            avoid = agent.id
            self._pause(call.backend)

    def _reply(self, agent: AgentRow, call: Call, again: bool) -> Any:
        outages = self.bus.outages
        message = {"backend": call.backend, "name": call.method, "arguments": call.arguments, "again": again}
        reply = self.bus.call(str(agent.queue), **message)
        while futures.wait([reply], _WATCH_EVERY_S).not_done:
            # An agent that has just left may have sent its reply first.
            if (reason := self._why_lost(agent, call, outages)) and futures.wait([reply], _PAUSE_S).not_done:
                raise _Lost(reason)
        if isinstance(reply.exception(), OutcomeUnknown):
            # Had it been alive, it would have said so while it worked.
            self._given_up[agent.id] = agent.beat_us
        return reply.result()

    def _why_lost(self, agent: AgentRow, call: Call, outages: int) -> str | None:
        try:
            if not self.bus.ping(str(agent.queue)):
                return f"its agent on {agent.machine} left the bus without an answer"
        except BrokerUnavailable as error:
            return f"no answer came, and {error}"
        if self.bus.outages != outages:
            return "no answer came before the connection to the message broker was lost"
        with suppress(LedgerError):
            known = self._read(call.backend)
            for now in (each for each in known if each.process == agent.process):
                if not now.is_recent or now.broker_fault or now.queue not in (None, agent.queue):
                    return f"its agent on {agent.machine} went silent without an answer"
                stand_ins = (each for each in known if not (each.is_late or self._outage(call.backend, [each])))
                if now.is_late and call.repeatable and not call.process and any(stand_ins):
                    return f"its agent on {agent.machine} has missed a heartbeat"
        return None

    def _outage(self, backend: str, known: Sequence[AgentRow]) -> Outage | None:
        return agent_status.of_backend((it for it in known if self._given_up.get(it.id) != it.beat_us), backend)

    def _read(self, backend: str) -> Sequence[AgentRow]:
        """The backend's known agents, read anew. If none can be called, all are read, in case a new one has come."""
        found = self._db.read(agents.by_ids, [each.id for each in self.of(backend)])
        if self._outage(backend, found):
            self._read_all()
            return self.of(backend)
        self._note_methods(found)
        return [each for each in found if backend in each.backends]

    def _read_all(self) -> None:
        found: dict[str, list[AgentRow]] = {name: [] for name in self._known}
        for agent in (everyone := self._db.read(agents.everyone)):
            for name in agent.backends:
                found.setdefault(name, []).append(agent)
        self._known = found
        self._note_methods(everyone)

    def _note_methods(self, known: Sequence[AgentRow]) -> None:
        for agent in sorted(known, key=lambda each: each.beat_us):
            self._methods |= {name: said for name, said in agent.backends.items() if isinstance(said, list)}

    def _pause(self, backend: str) -> None:
        with self._shares.slot(backend):
            self._shares.expect_progress(backend)
            time.sleep(_PAUSE_S)
