"""Runs a flow on a fresh engine: a reused one carries history from run to run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from taskflow import task
from taskflow.engines.action_engine.engine import SerialActionEngine
from taskflow.persistence.models import FlowDetail

from capacity.errors import describe
from capacity.ledger.claims import Superseded

LOG = logging.getLogger(__name__)


Job = TypeVar("Job")


class Step(task.Task, Generic[Job]):  # type: ignore[misc]
    """A task, named by its class, that shares one job with the others of its flow."""

    def __init__(self, job: Job) -> None:
        # Its arguments needn't be found by inspection: it has none.
        super().__init__(type(self).__name__, auto_extract=False)
        self.job = job


class _Forgetful:
    """A persistence backend that stores nothing. Taskflow's own in-memory one takes 40% of a run."""

    def get_connection(self) -> "_Forgetful":
        return self

    def update_flow_details(self, details: Any) -> Any:
        return details

    update_atom_details = update_flow_details

    def close(self) -> None:
        pass


def run(flow: Any) -> None:
    SerialActionEngine(flow, FlowDetail(flow.name, flow.name), _Forgetful(), {}).run()


@contextmanager
def reverting(what: str) -> Iterator[None]:
    """A revert that raises would stop the rollback and hide the first error. `reconcile` does what it couldn't."""
    try:
        yield
    except Superseded:
        LOG.info("%s was taken over", what)
    except Exception as error:
        LOG.warning("%s is left for reconcile: %s", what, describe(error))
