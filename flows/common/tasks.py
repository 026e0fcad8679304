"""Runs an operation's steps as a linear taskflow flow, on a fresh engine: a reused one carries history along."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from capacity import imports
from capacity.flows.common.steps import AttemptsFailed, Retry, Step

# Taskflow needs these only to store flows and to read them back.
with imports.deferring(
    "taskflow.utils.schema_utils",
    "oslo_serialization.jsonutils",
    "oslo_serialization.msgpackutils",
    "oslo_utils.netutils",
):
    from taskflow import retry, task
    from taskflow.engines.action_engine.engine import SerialActionEngine
    from taskflow.patterns import linear_flow
    from taskflow.persistence.models import FlowDetail
    from taskflow.types.failure import Failure


class _Task(task.Task):  # type: ignore[misc]
    def __init__(self, step: Step, inputs: Mapping[str, object]) -> None:
        self._step, self._inputs = step, inputs
        # The inputs never change, so only results go through taskflow's storage.
        names = {*_parameters(step.execute), *(_parameters(step.revert) if step.revert else ())}
        requires = sorted(names - inputs.keys() - {"error", "result"})
        super().__init__(step.execute.__name__, step.provides, requires, auto_extract=False)

    def execute(self, **results: object) -> object:
        return self._call(self._step.execute, results)

    def revert(self, result: object, flow_failures: Mapping[str, Failure], **results: object) -> None:
        if self._step.revert:
            (error,) = (failure.exception for failure in flow_failures.values())
            own = None if isinstance(result, Failure) else result
            self._call(self._step.revert, results | {"error": error, "result": own})

    def _call(self, method: Callable[..., object], results: Mapping[str, object]) -> object:
        return method(*(results[name] if name in results else self._inputs[name] for name in _parameters(method)))


class _Controller(retry.Retry):  # type: ignore[misc]
    def __init__(self, policy: Retry) -> None:
        super().__init__("retry", provides="failures", auto_extract=False)
        self._policy = policy
        # Taskflow drops its own history when it reverts the flow for good.
        self.errors: list[Exception] = []

    def execute(self, history: Any, *args: Any, **kwargs: Any) -> list[Exception]:
        return list(self.errors)

    def on_failure(self, history: Any, *args: Any, **kwargs: Any) -> Any:
        (failure,) = history[-1][1].values()
        self.errors.append(failure.exception)
        again = isinstance(failure.exception, self._policy.after) and len(history) < self._policy.max_attempts
        return retry.RETRY if again else retry.REVERT


class _NoPersistence:
    """A backend that stores nothing. Taskflow's own in-memory one takes 40% of a run."""

    def get_connection(self) -> "_NoPersistence":
        return self

    def update_flow_details(self, details: Any) -> Any:
        return details

    update_atom_details = update_flow_details

    def close(self) -> None:
        pass


def run_steps(name: str, steps: Sequence[Step], policy: Retry | None, inputs: Mapping[str, object]) -> Any:
    controller = _Controller(policy) if policy else None
    flow = linear_flow.Flow(name, retry=controller).add(*(_Task(step, inputs) for step in steps))
    try:
        engine = run_flow(flow)
    except Exception:
        if not (controller and controller.errors):
            raise
        raise AttemptsFailed(controller.errors) from None
    return engine.storage.get(steps[-1].execute.__name__)


def run_flow(flow: Any) -> Any:
    engine = SerialActionEngine(flow, FlowDetail(flow.name, flow.name), _NoPersistence(), {"gather_statistics": False})
    engine.run()
    return engine


def _parameters(method: Any) -> tuple[str, ...]:
    return _parameters_after_self(method.__func__)


@functools.cache
def _parameters_after_self(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]
