"""Runs an operation's flow, without importing taskflow until then."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from capacity.errors import describe
from capacity.flows.common.steps import Retry, Step
from capacity.ledger.claims import Superseded

LOG = logging.getLogger(__name__)


def run(name: str, steps: Sequence[Step], retry: Retry | None = None, **inputs: object) -> Any:
    """Returns what the last step provides."""
    # Importing taskflow takes longer than most commands do.
    from capacity.flows.common import tasks

    return tasks.run_steps(name, steps, retry, inputs)


@contextmanager
def best_effort(what: str) -> Iterator[None]:
    """For work that `reconcile` makes up for. A revert that raised would stop the rollback and hide the first error."""
    try:
        yield
    except Superseded:
        LOG.info("%s was taken over", what)
    except Exception as error:
        LOG.warning("%s is left for reconcile: %s", what, describe(error))
