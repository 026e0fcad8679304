"""Takes an agent's messages off the bus, and turns away those that it can't begin now."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from capacity.agent.endpoint import Endpoint
from capacity.agent.jobs import Jobs
from capacity.agent.passes import Passes
from capacity.backends.agents import LATER
from capacity.errors import BackendError, CapacityError, LedgerError, OutcomeUnknown
from capacity.model import BackendVolume

#: A limit, so that a backend which hangs leaves threads for the other backends and for the heartbeat.
CALLS_PER_BACKEND = 64


class Dispatcher:
    def __init__(self, endpoints: Mapping[str, Endpoint], passes: Passes, jobs: Jobs) -> None:
        self._endpoints = endpoints
        self._passes = passes
        self._jobs = jobs
        self._changed = threading.Condition()
        #: The calls in hand, each with its backend.
        self._in_hand: dict[object, str] = {}
        self._winding_down = self._closed = False

    def answer(self, backend: str, name: str, arguments: dict[str, Any], again: bool) -> dict[str, Any]:
        with self._changed:
            if self._closed or (self._winding_down and arguments.get("call") == "fence"):
                return {"error": LATER, "detail": "its agent is stopping"}
            if Counter(self._in_hand.values())[backend] >= CALLS_PER_BACKEND:
                return {"error": LATER, "detail": f"its agent has {CALLS_PER_BACKEND} calls to it under way"}
            self._in_hand[key := object()] = backend
        try:
            return {"result": self._dispatch(backend, name, arguments, again)}
        except CapacityError as error:
            # After the driver's call, the ledger's failure doesn't mean that nothing was done.
            code = OutcomeUnknown.code if isinstance(error, LedgerError) else error.code
            return {"error": code, "detail": str(error).removeprefix(f"{backend}: ")}
        finally:
            with self._changed:
                del self._in_hand[key]
                self._changed.notify_all()

    def wind_down(self) -> Callable[[], bool]:
        """Begin no more moves, but answer all else. Gives a function that says when the work in hand has ended."""
        with self._changed:
            self._winding_down, earlier = True, set(self._in_hand)
        return lambda: not self._jobs and earlier.isdisjoint(self._in_hand.copy())

    def close(self, limit_s: float) -> None:
        """Turn every new call away, and wait for those in hand."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._in_hand, limit_s)

    def _dispatch(self, backend: str, name: str, arguments: dict[str, Any], again: bool) -> Any:
        if (endpoint := self._endpoints.get(backend)) is None:
            raise BackendError("its agent has no such backend")
        if name not in ("poll", "end"):
            # Whoever has taken an operation over must not find its old fence in the way.
            self._jobs.end_abandoned(backend)
        match name:
            case "report":
                return endpoint.report()
            case "list_volumes":
                return endpoint.list_volumes(**arguments)
            case "find_volume":
                return endpoint.find_volume(**arguments)
            case "measure_volumes":
                return endpoint.measure_volumes(**arguments)
            case "on_volume":
                return endpoint.on_volume(
                    arguments["call"], BackendVolume(**arguments["volume"]), again, arguments["fence"]
                )
            case "on_connection":
                volume = BackendVolume(**arguments["volume"])
                return endpoint.on_connection(arguments["call"], volume, arguments["connector"])
            case "inspect":
                return self._passes.inspect(backend, **arguments)
            case "start":
                return self._passes.start(backend, **arguments)
            case "poll":
                return self._jobs.poll(**arguments)
            case "end":
                return self._jobs.end(**arguments)
        raise BackendError(f"its agent knows no call {name!r:.40}")
