"""Reads the lines of a trace as checked records. A line that is torn, or isn't what its kind needs, is "damaged"."""

import abc
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from capacity.errors import CapacityError, InvalidRequest
from capacity.model import Decision, Policy, Request
from capacity.trace import codec, files


class File(abc.ABC):
    """One of a trace's files, wherever it is kept."""

    @abc.abstractmethod
    def changed_s(self) -> float:
        """When it last grew, in seconds since 1970."""

    @abc.abstractmethod
    def lines(self, backward: bool, stream: bytes) -> Iterator[bytes]:
        """With a `stream`, the lines of other writers may be left out."""


@dataclass(frozen=True)
class _LocalFile(File):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def changed_s(self) -> float:
        with _reading(self.path):
            return self.path.stat().st_mtime
        return 0

    def lines(self, backward: bool, stream: bytes) -> Iterator[bytes]:
        with _reading(self.path), self.path.open("rb") as file:
            yield from files.lines_backward(file) if backward else files.lines(file)


#: A folder's files, oldest first.
Folder = tuple[File, ...]
Folders = Iterable[Path | str | Folder]

_STATE = b'{"v":%d,"kind":"state"' % codec.VERSION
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


def distinct(folders: Folders) -> list[Folder]:
    given = list(folders)
    paths = sorted({Path(each).resolve() for each in given if not isinstance(each, tuple)})
    return [*map(files_in, paths), *(each for each in given if isinstance(each, tuple))]


def files_in(folder: Path) -> Folder:
    """A folder that is missing has seen no decision yet."""
    with _reading(folder):
        return tuple(_LocalFile(path) for _, path in files.numbered(folder))
    return ()


def of_file(
    file: File,
    *,
    backward: bool = False,
    stream: bytes = b"",
    states: bool = True,
    only: Callable[[bytes], bool] = bool,
) -> Iterator[Record]:
    """With a `stream`, only the lines that name it. Without `states`, not those long ones that have every pool."""
    for line in file.lines(backward, stream):
        if stream in line and line and not line.isspace() and (states or not line.startswith(_STATE)) and only(line):
            yield _parse(line, file)


def recorded(folders: Folders) -> Iterator[Record]:
    """Each folder's records as they were written, and the folders merged by time."""
    return heapq.merge(*map(_of_folder, distinct(folders)), key=lambda record: record.time)


def _of_folder(folder: Folder) -> Iterator[Record]:
    for file in folder:
        unended = set()
        for record in of_file(file):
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


def _parse(line: bytes, file: File) -> Record:
    try:
        fields = orjson.loads(line)
        if fields["v"] != codec.VERSION:
            raise InvalidRequest(
                f"{file} is in trace format {fields['v']!r:.20}, and this version of capacity reads format "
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
