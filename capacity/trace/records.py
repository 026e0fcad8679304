"""Reads the lines of a trace as checked records. A line that is torn, or isn't what its kind needs, is "damaged"."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from capacity.errors import CapacityError, InvalidRequest
from capacity.model import Decision, Policy, Request
from capacity.trace import codec, files

Folders = Iterable[Path | str]

_LONG_AGO = datetime.min.replace(tzinfo=UTC)
#: What JSON of the wrong shape raises on its way into our values.
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError)


class RecordedDecision(NamedTuple):
    """A decision, with its inputs apart from the pools."""

    operation: str
    outcome: str
    attempt: int
    request: Request
    policy: Policy
    decision: Decision


@dataclass(frozen=True, slots=True)
class Record:
    #: As written, or "damaged". At the end of a file, the reader adds a "file_end" for each stream that is still open.
    kind: str
    stream: str = ""
    seq: int = 0
    time: datetime = _LONG_AGO
    fields: Mapping[str, Any] = field(default_factory=dict)
    made: RecordedDecision | None = None

    @property
    def id(self) -> str:
        return f"{self.stream}-{self.seq}"


def distinct(folders: Folders) -> list[Path]:
    return sorted({Path(folder).resolve() for folder in folders})


def paths(folder: Path) -> list[Path]:
    """Oldest first. A folder that is missing has seen no decision yet."""
    with _reading(folder):
        return [path for _, path in files.numbered(folder)]
    return []


def of_file(path: Path, *, backward: bool = False, containing: bytes = b"") -> Iterator[Record]:
    with _reading(path), path.open("rb") as file:
        for line in files.lines_backward(file) if backward else files.lines(file):
            if containing in line and line and not line.isspace():
                yield _parse(line, path)


def recorded(folders: Folders) -> Iterator[Record]:
    """Each folder's records as they were written, and the folders merged by time."""
    return heapq.merge(*map(_of_folder, distinct(folders)), key=lambda record: record.time)


def _of_folder(folder: Path) -> Iterator[Record]:
    for path in paths(folder):
        unended = set()
        for record in of_file(path):
            if record.kind == "state":
                unended.add(record.stream)
            elif record.kind == "end":
                unended.discard(record.stream)
            yield record
        yield from (Record("file_end", stream) for stream in unended)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # Rotation may take a file at any moment.
    except OSError as error:
        raise CapacityError(f"the trace can't be read: {path}: {error.strerror}") from error


def _parse(line: bytes, path: Path) -> Record:
    try:
        fields = orjson.loads(line)
        if fields["v"] != codec.VERSION:
            raise InvalidRequest(
                f"{path} is in trace format {fields['v']!r:.20}, and this version of capacity reads format "
                f"{codec.VERSION}; read it with the version that wrote it"
            )
        kind, time = str(fields["kind"]), datetime.fromisoformat(fields["time"]).astimezone(UTC)
        made = _recorded_decision(fields) if kind == "decision" else None
        return Record(kind, str(fields["stream"]), int(fields["seq"]), time, fields, made)
    except MALFORMED:
        return Record("damaged")


def _recorded_decision(fields: Mapping[str, Any]) -> RecordedDecision:
    return RecordedDecision(
        fields["operation"],
        fields["outcome"],
        fields["attempt"],
        codec.request_from(fields["request"]),
        codec.policy_from(fields["policy"]),
        codec.decision_from(fields),
    )
