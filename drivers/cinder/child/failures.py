"""Sorts what a driver raises by what the caller can conclude from it."""

import re
from collections.abc import Iterator

from . import masking

_MAX_CAUSES = 10
_NO_ANSWER = re.compile("Timeout|TimedOut|ConnectionReset|ConnectionAborted|BrokenPipe|IncompleteRead")
#: A proxy's answer says nothing of what the array behind it will do.
_NO_ANSWER_TEXT = re.compile(r"(?i)timed?[ -]?out|gateway|(status|code|http)\D{0,12}50[24]\b")


class Refused(Exception):
    """Ours, with a message that stands by itself."""


class NoCinder(Refused):
    pass


class Misconfigured(Refused):
    pass


class Busy(Refused):
    pass


_KINDS = {
    "NoCinder": "no_cinder",
    "Misconfigured": "config",
    "Busy": "in_use",
    "VolumeIsBusy": "in_use",
    "SnapshotIsBusy": "in_use",
    "InvalidConnectorException": "invalid",
    "NotImplementedError": "unsupported",
}


def kind(error: BaseException) -> str:
    for cls in type(error).__mro__:
        if cls.__name__ in _KINDS:
            return _KINDS[cls.__name__]
    # Drivers wrap a request that got no answer in an ordinary error, though the array may yet act on it.
    for cause in _causes(error):
        killed = isinstance(status := getattr(cause, "exit_code", None), int) and status < 0
        unanswered = any(_NO_ANSWER.search(cls.__name__) for cls in type(cause).__mro__)
        if killed or unanswered or _NO_ANSWER_TEXT.search(str(cause)):
            return "unknown"
    return "failed"


def describe(error: BaseException) -> str:
    """Without secrets."""
    if isinstance(error, Misconfigured):
        # It names options such as a password, and quotes no secret.
        return str(error)
    return masking.masked(str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
