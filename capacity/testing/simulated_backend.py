"""A test's handle on simulated storage: it injects faults, pauses calls and makes outside changes."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from capacity.errors import BackendError, CapacityError, InvalidRequest, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume
from capacity.testing.simulated_state import StateFile
from capacity.testing.simulated_storage import Storage
from capacity.units import GIB

ERRORS: Mapping[str, type[Exception]] = {
    "error": BackendError,
    "timeout": OutcomeUnknown,
    "crash": RuntimeError,
    "invalid": InvalidRequest,
    "in_use": VolumeInUse,
}
SHARING_CALLS = ("snapshot_volume", "clone_volume", "revert_volume")
MAPPING_CALLS = ("connect_volume", "disconnect_volume")
CHANGING_CALLS = ("create_volume", "extend_volume", "delete_volume", "adopt_volume", *SHARING_CALLS, *MAPPING_CALLS)
CALLS = (
    *CHANGING_CALLS,
    *("setup", "get_capacity_info", "list_volumes", "is_in_use", "open_volume", "fence_volume", "connection_info"),
    "preallocate_volume",
)


def wait_until(happened: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not happened():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class SimulatedBackend:
    """Works from any process, before or after the driver is set up. It keeps nothing open."""

    def __init__(self, state_file: str | os.PathLike[str], section: str) -> None:
        self.state_file = Path(state_file).absolute()
        self.section = section

    @contextmanager
    def _storage(self) -> Iterator[Storage]:
        with StateFile(self.state_file).transaction() as db:
            yield Storage(db, self.section)

    def _run(self, query: str, *values: object) -> Any:
        with self._storage() as storage:
            return storage.one(query, *values)

    def fail(
        self,
        call: str,
        *,
        error: Literal["error", "timeout", "crash", "invalid", "in_use"] = "error",
        when: Literal["before", "after", "late"] = "before",
        times: int | None = 1,
        pool: str | None = None,
    ) -> None:
        """Make the next `times` such calls raise; with None, all until `heal`.

        "before" leaves the work undone, "after" does it first, and "late" leaves it to `land`.
        """
        _one_of("call", call, CHANGING_CALLS if when == "late" else CALLS)
        _one_of("error", error, tuple(ERRORS))
        _one_of("when", when, ("before", "after", "late"))
        if times is not None and times < 1:
            raise ValueError(f"times must be None or at least 1, not {times}")
        self._run("INSERT INTO faults VALUES (NULL, ?, ?, ?, ?, ?, ?)", self.section, call, pool, error, when, times)

    def pause(self, call: str, when: Literal["before", "after"] = "before") -> "Gate":
        """Pause the next such call, in whichever process, before or after its work."""
        _one_of("call", call, CALLS)
        _one_of("when", when, ("before", "after"))
        query = "INSERT INTO gates (section, call, moment) VALUES (?, ?, ?) RETURNING id"
        return Gate(self, self._run(query, self.section, call, when)[0])

    def heal(self) -> None:
        """Drop every fault and resume every gate. Late work still waits for `land`."""
        self._run("DELETE FROM faults WHERE section = ?", self.section)
        self._run("UPDATE gates SET resumed = 1 WHERE section = ?", self.section)

    def land(self) -> int:
        """Do the work of the calls that failed "late", in order, and say how many there were."""
        with self._storage() as storage:
            late = storage.db.execute("SELECT * FROM late WHERE section = ? ORDER BY id", (self.section,)).fetchall()
            storage.db.execute("DELETE FROM late WHERE section = ?", (self.section,))
            for row in late:
                # Nobody is left to hear that a late call was refused.
                with suppress(CapacityError):
                    stored = json.loads(row["volume"])
                    arguments = (each["connector"] if "connector" in each else BackendVolume(**each) for each in stored)
                    getattr(storage, row["call"])(*arguments)
            return len(late)

    @property
    def calls(self) -> Counter[str]:
        """How often each driver method has been called, by all processes."""
        with self._storage() as storage:
            rows = storage.db.execute("SELECT call, count FROM calls WHERE section = ?", (self.section,))
            return Counter(dict(rows.fetchall()))

    def volumes(self, pool: str | None = None) -> list[BackendVolume]:
        with self._storage() as storage:
            return storage.volumes(pool)

    def put(
        self, name: str, size_gb: float, pool: str = "", written_gb: float = 0, tags: Mapping[str, str] | None = None
    ) -> None:
        """Someone else makes a volume, whether it fits or not."""
        with self._storage() as storage:
            storage.put(pool, name, round(size_gb * GIB), tags)
            storage.use(_named(storage, name, pool), round(written_gb * GIB))

    def remove(self, name: str, pool: str | None = None) -> None:
        """Someone else deletes a volume. Here and below, `pool` is needed only where two pools have the name."""
        with self._storage() as storage:
            storage.remove(_named(storage, name, pool))

    def write(self, name: str, gb: float, pool: str | None = None) -> None:
        """A guest takes this much more physical space, up to the volume's size. No data is stored."""
        with self._storage() as storage:
            storage.use(_named(storage, name, pool), round(gb * GIB))

    def write_data(self, name: str, data: bytes, offset: int = 0, pool: str | None = None) -> None:
        with self._storage() as storage:
            storage.write(_named(storage, name, pool), offset, data)

    def read_data(self, name: str, count: int, offset: int = 0, pool: str | None = None) -> bytes:
        with self._storage() as storage:
            return storage.read(_named(storage, name, pool), offset, count)

    def set_in_use(self, name: str, in_use: bool | None, pool: str | None = None) -> None:
        """What `is_in_use` answers. True also refuses a delete, and breaks a fence."""
        with self._storage() as storage:
            query = "UPDATE volumes SET in_use = ?, touches = touches + ? WHERE id = ?"
            storage.db.execute(query, (in_use, bool(in_use), _named(storage, name, pool)["id"]))

    def mappings(self, name: str, pool: str | None = None) -> list[dict[str, Any]]:
        """The connectors that it is mapped to."""
        with self._storage() as storage:
            query = "SELECT connector FROM mappings WHERE volume = ? ORDER BY connector"
            return [json.loads(text) for (text,) in storage.db.execute(query, (_named(storage, name, pool)["id"],))]

    def unmap(self, name: str, pool: str | None = None) -> None:
        """Someone else removes all its mappings."""
        with self._storage() as storage:
            storage.db.execute("DELETE FROM mappings WHERE volume = ?", (_named(storage, name, pool)["id"],))

    def set_pool_id(self, pool_id: str | None) -> None:
        """Other storage appears under this section. None brings the first back."""
        with self._storage() as storage:
            storage.set_identity(pool_id)

    def resize(self, size_gb: float) -> None:
        """Set the physical size of each pool, or of their shared store, over the option `size_gb`."""
        with self._storage() as storage:
            storage.resize(round(size_gb * GIB))


class Gate:
    """Pauses one call until `resume`, or for a minute at most. Leaving it as a context resumes it too."""

    def __init__(self, backend: SimulatedBackend, number: int) -> None:
        self._backend = backend
        self._number = number

    @property
    def reached(self) -> bool:
        return bool(self._backend._run("SELECT reached FROM gates WHERE id = ?", self._number)[0])

    def wait_reached(self, timeout: float = 30) -> bool:
        """Return True once a call is paused here, or raise `TimeoutError` after that many seconds."""
        if not wait_until(lambda: self.reached, timeout):
            raise TimeoutError(f"no call reached the gate within {timeout} s")
        return True

    def resume(self) -> None:
        self._backend._run("UPDATE gates SET resumed = 1 WHERE id = ?", self._number)

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()


def _one_of(what: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise ValueError(f"{what} must be one of {', '.join(known)}, not {value!r}")


def _named(storage: Storage, name: str, pool: str | None) -> Any:
    rows = storage.db.execute(
        "SELECT * FROM volumes INDEXED BY volumes_by_name WHERE name = ? AND section = ? AND pool = coalesce(?, pool)",
        (name, storage.section, pool),
    ).fetchall()
    if len(rows) != 1:
        raise LookupError(f"{storage.section} has {len(rows)} volumes named {name!r}")
    return rows[0]
