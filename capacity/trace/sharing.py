"""Lets every process find every host's decisions: trace files are copied into the ledger as they grow.

The copying is done in the background, so a decision still costs one line in a file.
"""

import functools
import hashlib
import itertools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from capacity import background
from capacity.config.values import Config
from capacity.errors import CapacityError, NotFound, describe
from capacity.ledger import trace_copies
from capacity.ledger.database import Database
from capacity.ledger.trace_copies import CopiedFile
from capacity.model.decision import ALL
from capacity.trace import files, reader, records
from capacity.trace.reader import ShownDecision, TracedDecision

if TYPE_CHECKING:
    from capacity.trace.cursors import Cursors

LOG = logging.getLogger(__name__)

_REST_S = 0.5
_RETRY_S = 5
_CLOSE_S = 2
_PART_BYTES = 1 << 18
_STREAM = re.compile(rb'"stream":"(\w+)"')


def is_shared(config: Config) -> bool:
    """With the default ledger and no bus, there is no other host."""
    return bool(config.conf.database.connection or config.conf.transport_url)


class Sharer:
    """Copies this host's folder, whichever of its processes wrote the lines, each time that `written` is set."""

    def __init__(self, db: Database, folder: Path, written: threading.Event) -> None:
        self._db = db
        self._folder = folder
        self._written = written
        self._closed = threading.Event()
        self._due = self._failing = self._pruned = False
        self._done = background.start("share the trace", self._run)

    def close(self) -> None:
        """Lines that it can't copy in time are copied after this host's next decision."""
        self._due |= self._written.is_set()
        self._closed.set()
        self._written.set()
        futures.wait([self._done], _CLOSE_S)

    def _run(self) -> None:
        while self._written.wait() and not self._closed.is_set():
            self._written.clear()
            self._try()
            if self._closed.wait(_RETRY_S if self._failing else _REST_S):
                break
        if self._due:
            self._try()

    def _try(self) -> None:
        try:
            self._copy_all()
            self._failing = False
        except (CapacityError, OSError) as error:
            if not self._failing:
                LOG.warning("Other hosts will see this one's decisions late: %s", describe(error))
            self._failing = True
            self._written.set()

    def _copy_all(self) -> None:
        folder_id = _folder_id(self._folder)
        left = self._db.read(trace_copies.of_folder, folder_id)
        # The newest first, since a process may end before it has caught up.
        for number, path in reversed(files.numbered(self._folder)):
            with suppress(FileNotFoundError), path.open("rb") as file:
                # Its first line has a random stream id, so a folder that was emptied starts afresh.
                new = CopiedFile(_digest(folder_id.encode() + file.readline(100)), folder_id, number)
                copied = left.pop(new.id, new)
                # A file within a day of the ledger's age limit is left out, or it could be dropped and copied again.
                if os.fstat(file.fileno()).st_mtime > time.time() - trace_copies.KEPT_S + 86400:
                    self._copy(file, copied)
        if left or not self._pruned:
            self._db.write(trace_copies.drop, left)
            self._pruned = True

    def _copy(self, file: BinaryIO, copied: CopiedFile) -> None:
        end = os.fstat(file.fileno()).st_size
        while file.seek(copied.size_bytes) < end:
            data = file.read(_PART_BYTES) + file.readline(files.MAX_LINE_BYTES)
            if not (lines := data[: data.rfind(b"\n") + 1]):
                return
            streams = {each.decode() for each in _STREAM.findall(lines)}
            if not self._db.write(trace_copies.append, copied, lines, streams):
                # Another process of this host copied first. Go on from where it stopped: it may have missed our lines.
                copied = self._db.read(trace_copies.of_folder, copied.folder).get(
                    copied.id, copied._replace(size_bytes=end)
                )
            else:
                copied = copied._replace(size_bytes=copied.size_bytes + len(lines))


class Decisions:
    """Those of this host, from its files, and those of the others, from the ledger."""

    def __init__(self, config: Config, db: Database | None) -> None:
        self._folder = Path(config.conf.trace.path)
        self._db = db if is_shared(config) else None

    def list(self, **filters: Any) -> list[TracedDecision]:
        """As `reader.list_decisions`."""
        return reader.list_decisions(self._folders(), **filters)

    def show(self, decision_id: str, part: slice | None = ALL) -> ShownDecision:
        """As `reader.show_decision`."""
        cursors = part and self._cursors
        if self._db:
            with suppress(NotFound):
                return reader.show_decision(self._folders(), decision_id, part, cursors)
            # Another host may have made it a moment ago.
            time.sleep(1.5 * _REST_S)
        return reader.show_decision(self._folders(), decision_id, part, cursors)

    @functools.cached_property
    def _cursors(self) -> "Cursors":
        return reader.new_cursors()

    def _folders(self) -> records.Folders:
        if self._db is None:
            return [self._folder]
        others = itertools.groupby(
            self._db.read(trace_copies.of_others, _folder_id(self._folder)), lambda it: it.folder
        )
        return [self._folder, *(tuple(_Copy(self._db, each) for each in copies) for _, copies in others)]


class _Copy(records.File):
    def __init__(self, db: Database, copied: CopiedFile) -> None:
        self._db = db
        self._copied = copied

    def __str__(self) -> str:
        return f"another host's trace file {self._copied.number}"

    def changed_s(self) -> float:
        return self._copied.changed_us / 10**6

    def lines(self, backward: bool, stream: bytes) -> Iterator[bytes]:
        for part in trace_copies.read(self._db, self._copied, backward, stream.decode(errors="replace")):
            yield from part.split(b"\n")[:: -1 if backward else 1]


def _folder_id(folder: Path) -> str:
    return _digest(os.fsencode(f"{socket.gethostname()}:{folder.resolve()}"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
