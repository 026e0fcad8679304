"""Writes one process's numbered stream of decisions, and of the changes to pools between them."""

import logging
import math
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from capacity.errors import describe
from capacity.model import Decision, Policy, PoolState, Request
from capacity.trace import codec
from capacity.trace.codec import Json
from capacity.trace.files import Appender
from capacity.trace.pool_changes import PoolChanges

LOG = logging.getLogger(__name__)

_MAX_TEXT = 1000
_POOLS_PER_RECORD = 20


class TraceWriter:
    """Thread-safe, and never raises: a trace that can't be written must not fail the work that it records."""

    def __init__(self, folder: Path, max_file_bytes: int, max_files: int) -> None:
        self._folder = folder
        self._file = Appender(folder, max_file_bytes, max_files)
        self._lock = threading.Lock()
        #: Set after each line.
        self.written = threading.Event()
        self._pools = PoolChanges()
        self._failing = False
        self._to_skip = 0
        # Past this, a few writers would fill each file with their states and little else.
        self._large_state_bytes = max_file_bytes / 4
        self._begin_stream()

    def _begin_stream(self) -> None:
        self._pid = os.getpid()
        self._stream = secrets.token_hex(6)
        self._seq = 0
        self._state_due = True

    def update(
        self, changed: Iterable[PoolState] = (), removed: Iterable[str] = (), with_mates: Iterable[PoolState] = ()
    ) -> None:
        """Follow the scheduler's pools. The next decision is recorded as made from exactly these."""
        with self._lock:
            self._pools.update(changed, removed, with_mates)

    def decision(
        self,
        request: Request,
        policy: Policy,
        decision: Decision,
        outcome: str,
        *,
        operation: str = "create",
        volume_id: str | None = None,
        claim_id: str | None = None,
        attempt: int = 1,
        same_pool_as: Sequence[str] = (),
        different_pool_from: Sequence[str] = (),
        source_id: str | None = None,
        detail: str | None = None,
    ) -> str:
        """Record one pass, and return its id. The outcome is placed, refused, quota or retried."""
        fields = {
            "operation": operation,
            "outcome": outcome,
            "attempt": attempt,
            "pool": decision.pool,
            **_given(volume_id=volume_id, claim_id=claim_id, source_id=source_id, detail=detail and _brief(detail)),
            **_given(same_pool_as=tuple(same_pool_as), different_pool_from=tuple(different_pool_from)),
            "request": codec.request_json(request),
            "policy": codec.policy_json(policy),
            "leaders": decision.leaders,
            "filtered": decision.filtered,
        }
        return self._record("decision", lambda: fields | self._pools.since_last())

    def failed(self, decision_id: str, cause: str) -> None:
        """The backend failed after that decision."""
        self._record("failed", lambda: {"decision": decision_id, "cause": _brief(cause)})

    def event(
        self,
        kind: str,
        *,
        volume_id: str | None = None,
        claim_id: str | None = None,
        tenant: str | None = None,
        pool: str | None = None,
        size_bytes: int = 0,
        from_bytes: int = 0,
        source: str | None = None,
        snapshot: bool = False,
        extra_specs: Mapping[str, str] | None = None,
    ) -> None:
        """Record work that took no decision: use, release, delete, forget, adopt, extend, move or retype."""
        names = _given(volume_id=volume_id, claim_id=claim_id, tenant=tenant, pool=pool, source=source)
        more = _given(size_bytes=size_bytes, from_bytes=from_bytes, snapshot=snapshot, extra_specs=extra_specs)
        self._record(kind, lambda: names | more)

    def close(self) -> None:
        with self._lock, suppress(OSError):
            try:
                if self._file.is_open and self._pid == os.getpid():
                    # Lets a reader drop this stream's pools.
                    self._append("end", {})
            finally:
                self._file.close()

    def _record(self, kind: str, fields: Callable[[], Json]) -> str:
        with self._lock:
            if self._pid != os.getpid():
                # After a fork, the parent goes on with the stream, and with the file's offset.
                self._file.close()
                self._begin_stream()
            if self._to_skip:
                self._to_skip -= 1
                self._seq += 1
                return f"{self._stream}-{self._seq}"
            try:
                self._write(kind, fields)
                self._failing = False
                if not self.written.is_set():
                    self.written.set()
            except Exception as error:
                self._note_failure(error)
            return f"{self._stream}-{self._seq}"

    def _note_failure(self, error: Exception) -> None:
        # The number that is skipped tells a reader of the gap.
        self._seq += 1
        if self._failing:
            # Each try encodes every pool, which a disk that stays full must not add to each decision.
            self._to_skip = len(self._pools) // _POOLS_PER_RECORD
        else:
            LOG.warning("The trace in %s can't be written, and will have a gap: %s", self._folder, describe(error))
        self._failing = True

    def _write(self, kind: str, fields: Callable[[], Json]) -> None:
        # The state is due until the line is known to be written, whatever interrupts that.
        due, self._state_due = self._state_due, True
        due |= self._file.turn()
        if due and kind == "decision":
            self._write_state()
            due = False
        self._append(kind, fields())
        self._state_due = due

    def _write_state(self) -> None:
        state_bytes = self._append("state", {"pools": self._pools.whole()})
        if state_bytes > self._large_state_bytes:
            self._large_state_bytes = math.inf
            LOG.warning("The pools take %d bytes of each trace file; raise [trace] max_file_mb", state_bytes)

    def _append(self, kind: str, fields: Json) -> int:
        record = {"v": codec.VERSION, "kind": kind, "stream": self._stream, "seq": self._seq + 1}
        record["time"] = datetime.now(UTC)
        line = orjson.dumps(record | fields, default=dict, option=orjson.OPT_APPEND_NEWLINE)
        self._file.append(line)
        self._seq += 1
        return len(line)


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _brief(text: str) -> str:
    # A cause may quote a file name that is not valid Unicode.
    return text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
