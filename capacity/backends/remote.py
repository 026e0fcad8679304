"""A backend that agents serve. `agent/endpoint.py` and `agent/passes.py` are the other end."""

import dataclasses
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from capacity.backends import agents, calls
from capacity.backends.agents import Agents
from capacity.backends.backend import Backend
from capacity.backends.calls import Call
from capacity.errors import BackendError, BrokerUnavailable, CapacityError, LedgerUnavailable, OutcomeUnknown
from capacity.model import BackendVolume

if TYPE_CHECKING:
    from capacity.backends.transfer import Network

_RETRY_S = 0.5


class RemoteBackend(Backend):
    def __init__(self, name: str, callable_agents: Agents, network: "Network") -> None:
        super().__init__(name, callable_agents.bus.timeout_s)
        self._agents = callable_agents
        #: This machine's side of a copy to it or from it.
        self.network = network
        #: The fences that stand, each for the thread of the operation that has asked for it.
        self._fences: dict[tuple[int, str, str], Job] = {}

    @property
    def address(self) -> str | None:
        """The network address of one of its agents."""
        return next((each.address for each in self._agents.of(self.name) if each.is_recent), None)

    def is_beside(self, other: Backend) -> bool:
        """Whether each of its agents has that backend too."""
        return all(other.name in each.backends for each in self._agents.of(self.name))

    def require_agent(self) -> None:
        """Wait for an agent that is restarting, and raise the reason if there is none."""
        self._agents.choose(agents.Call(self.name, "", {}))

    def report(self) -> None:
        """The agent has the pools' settings and store-mates, so it puts the report into the ledger itself."""
        # An agent that is restarting is not waited for, since it reports as it starts.
        self._agents.call(agents.Call(self.name, "report", {}, repeatable=True, patient=False))

    def inspect(self, what: str, volume: BackendVolume, **arguments: Any) -> Any:
        """A look at a volume's data that gives none of it away."""
        with self.translated():
            return self._call("inspect", True, call=what, volume=to_wire(volume), **arguments)

    @contextmanager
    def job(self, what: str, volume: BackendVolume, tick: Callable[[int], object], **arguments: Any) -> Iterator["Job"]:
        """Have the agent work on a volume's data, and wait for the result. It keeps it open until the block ends."""
        job_id = uuid.uuid4().hex
        start = {"call": what, "job_id": job_id, "volume": to_wire(volume), "options": arguments}
        with self.translated():
            status, agent = self._agents.call(agents.Call(self.name, "start", start, repeatable=True))
        job = Job(self, self._agents, job_id, agent.process)
        try:
            if what == "fence":
                self._fences[_fence_key(volume)] = job
            tick(status["offset"])
            while "result" not in status:
                tick((status := job.poll())["offset"])
            job.result = status["result"]
            yield job
        finally:
            if what == "fence":
                self._fences.pop(_fence_key(volume), None)
            job.end()

    def _has(self, call: Call[Any, Any]) -> bool:
        return call.name in self._agents.methods(self.name)

    def _invoke(self, call: Call[Any, Any], *args: Any) -> Any:
        if call in (calls.OPEN, calls.FENCE):
            raise BackendError(f"{call.name} doesn't travel over the message bus: this is a bug")
        if call is calls.LIST:
            return [BackendVolume(**fields) for fields in self._call(call.name, call.repeatable, pool=args[0])]
        if call is calls.FIND:
            found = self._call(call.name, call.repeatable, pool=args[0], name=args[1])
            return found and BackendVolume(**found)
        if call is calls.MEASURE:
            return self._call(call.name, call.repeatable, pool=args[0], name=args[1])
        if call in (calls.CONNECT, calls.DISCONNECT):
            return self._call(
                "on_connection", call.repeatable, call=call.name, volume=to_wire(args[0]), connector=args[1]
            )
        fence = self._fences.get(_fence_key(args[0])) if call is calls.DELETE else None
        # The agent takes a second volume, if the call has one, from the ledger.
        arguments = {"call": call.name, "volume": to_wire(args[0]), "fence": fence and fence.id}
        asked = agents.Call(
            self.name, "on_volume", arguments, call.repeatable, prefers=fence.process if fence else None
        )
        return self._agents.call(asked)[0]

    def _call(self, method: str, repeatable: bool, **arguments: Any) -> Any:
        return self._agents.call(agents.Call(self.name, method, arguments, repeatable))[0]


class Job:
    def __init__(self, backend: RemoteBackend, callable_agents: Agents, job_id: str, process: str) -> None:
        self._backend = backend
        self._agents = callable_agents
        self.id, self.process = job_id, process
        self._poll = agents.Call(backend.name, "poll", {"job_id": job_id}, process=process)
        self.result: Any = None

    def poll(self) -> Any:
        """Raises what the job has raised. A copy that has run for hours outlasts a short outage on the way to it."""
        until_s = time.monotonic() + self._backend.timeout_s
        with self._backend.translated():
            while True:
                try:
                    status = self._agents.call(self._poll)[0]
                    break
                except (BrokerUnavailable, OutcomeUnknown, LedgerUnavailable):
                    if time.monotonic() > until_s:
                        raise
                    time.sleep(_RETRY_S)
        return status

    def end(self) -> None:
        # If this is lost, the agent ends the job once the ledger shows that its owner has gone.
        with suppress(CapacityError):
            self._agents.call(self._poll._replace(method="end", patient=False))


def _fence_key(volume: BackendVolume) -> tuple[int, str, str]:
    return threading.get_ident(), volume.pool, volume.backend_name


def to_wire(volume: BackendVolume) -> dict[str, Any]:
    fields = {field.name: getattr(volume, field.name) for field in dataclasses.fields(volume)}
    return fields | {"extra_specs": dict(volume.extra_specs), "tags": dict(volume.tags)}
