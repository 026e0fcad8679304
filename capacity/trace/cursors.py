"""Makes recorded decisions again. The pools of the last one are kept, so a nearby one costs only the changes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from capacity.errors import CapacityError, describe
from capacity.model import Explanation, PoolState
from capacity.trace import records
from capacity.trace.records import MALFORMED, File, Record
from capacity.trace.streams import NO_STATE, WriterPools

_WRITERS_KEPT = 3
# These two bound the memory. Each counts one for a record, and one more for each pool that the record changes.
# Records that are read backward are all held at once. Beyond this many, the file is read from its start instead.
_MAX_STEPS = 4000
# How much of a cursor's past is kept, so that it can step back without reading.
_MAX_UNDO = 3000


class Cursors:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The least recently used first.
        self._cursors = [_Cursor() for _ in range(_WRITERS_KEPT)]

    def explain(self, file: File, target: Record, earlier: Iterator[Record], part: slice) -> Explanation | str:
        """The decision made again, or why it can't be. `earlier` goes on backward from it through its file."""
        assert target.made
        with self._lock:
            cursor = next((each for each in self._cursors if each.stream == target.stream), self._cursors[0])
            self._cursors.sort(key=lambda each: each is cursor)
            if not cursor.seek(file, target, earlier):
                return NO_STATE
            try:
                return cursor.pools.scheduler.explain(target.made.request, target.made.policy, part)
            except (CapacityError, *MALFORMED) as error:
                return describe(error)


class _Cursor:
    """A writer's pools as of one of its records."""

    def __init__(self) -> None:
        self.pools = WriterPools()
        #: The writer's id. It is empty after a missing record, since the pools may then be wrong.
        self.stream = ""
        self._seq = 0
        # The last decisions' numbers and what they replaced, oldest first. They lead back to `_oldest_seq`.
        self._undo: deque[tuple[int, Mapping[str, PoolState | None]]] = deque()
        self._undo_size = self._oldest_seq = 0

    def seek(self, file: File, target: Record, earlier: Iterator[Record]) -> bool:
        """Bring the pools to the target record. False if a line that it depends on is missing."""
        if self.stream == target.stream and self._oldest_seq <= target.seq <= self._seq:
            self._step_back(target.seq)
            return True
        for record in self._way_to(file, target, earlier):
            if record.stream == target.stream:
                self._follow(record)
            if record.id == target.id:
                return bool(self.stream)
        return False

    def _way_to(self, file: File, target: Record, earlier: Iterator[Record]) -> Iterable[Record]:
        way, steps = [target], 0
        for record in (each for each in earlier if each.stream == target.stream):
            if (record.stream, record.seq) == (self.stream, self._seq):
                break
            way.append(record)
            if record.kind == "state":
                break
            if (steps := steps + 1 + len(record.fields.get("pools") or ())) > _MAX_STEPS:
                return records.of_file(file, stream=target.stream.encode())
        return reversed(way)

    def _follow(self, record: Record) -> None:
        is_next = (record.stream, record.seq) == (self.stream, self._seq + 1)
        self.stream, self._seq = "", record.seq
        with suppress(*MALFORMED):
            if record.kind == "state":
                self.pools.load(record.fields["pools"])
                self._undo.clear()
                self._undo_size, self._oldest_seq = 0, record.seq
            elif not is_next:
                return
            elif record.made:
                self.pools.apply(record.fields)
                self._keep(record.seq, self.pools.replaced)
            self.stream = record.stream

    def _keep(self, seq: int, replaced: Mapping[str, PoolState | None]) -> None:
        self._undo.append((seq, replaced))
        self._undo_size += 1 + len(replaced)
        while self._undo_size > _MAX_UNDO:
            self._oldest_seq, dropped = self._undo.popleft()
            self._undo_size -= 1 + len(dropped)

    def _step_back(self, seq: int) -> None:
        while self._undo and self._undo[-1][0] > seq:
            replaced = self._undo.pop()[1]
            self._undo_size -= 1 + len(replaced)
            self.pools.undo(replaced)
        self._seq = seq
