"""How an operation describes its flow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """One task. Its methods get their arguments by name: the flow's inputs, and what earlier steps provided."""

    execute: Callable[..., object]
    provides: str | None = None
    #: Runs if this step or a later one fails, last step first. It may also take `error`, and `result`, which is what
    #: `execute` returned, or None if that is what failed.
    revert: Callable[..., None] | None = None


class Retry(NamedTuple):
    """Revert and start again after an error of this class. The steps may take `failures`: those errors so far."""

    after: type[Exception]
    max_attempts: int


class AttemptsFailed(Exception):
    """From a flow with a `Retry`: the error that ended each attempt."""

    def __init__(self, errors: Sequence[Exception]) -> None:
        self.errors = errors
