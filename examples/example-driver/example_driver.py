"""A driver to start your own from. Its "array" is a SQLite table; replace `_array` with your storage's client."""

import json
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from oslo_config import cfg

from capacity import BackendVolume, BaseDriver, CapacityInfo, errors
from capacity.drivers.base import PathOpt
from capacity.model import REVERT_TAG

GIB = 1 << 30


class ExampleDriver(BaseDriver):
    """A pretend array of thick volumes, which hold no data."""

    options = [
        PathOpt("array_file", required=True, help="The file that stands in for the array."),
        cfg.IntOpt("array_size_gb", default=100, min=1, help="The size of a new array."),
    ]

    def setup(self) -> None:
        # Later on, a missing array is an outage, and an empty one in its place would hide that.
        if self.first_contact:
            with self._array(mode="rwc") as array:
                array.execute("CREATE TABLE IF NOT EXISTS volumes (name TEXT PRIMARY KEY, size INT, tags TEXT)")
                array.execute("CREATE TABLE IF NOT EXISTS sessions (volume TEXT)")
                array.execute(
                    "CREATE TABLE IF NOT EXISTS system AS SELECT ? AS serial, ? AS size",
                    (str(uuid.uuid4()), self.conf.array_size_gb * GIB),
                )

    def get_capacity_info(self) -> CapacityInfo:
        with self._array() as array:
            serial, size, used = _usage(array)
        return CapacityInfo(
            provisioned_gb=used / GIB,
            allocated_gb=used / GIB,
            available_gb=(size - used) / GIB,
            thin=False,
            pool_id=serial,
        )

    def create_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            _create(array, volume)

    def extend_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            _grow(array, volume)

    def delete_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            _require_unused(array, volume)
            if (tags := _tags(array, volume)) is not None and not volume.owns(tags):
                raise errors.BackendError(f"{volume.backend_name} is someone else's")
            array.execute("DELETE FROM volumes WHERE name = ?", (volume.backend_name,))

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        with self._array() as array:
            rows = array.execute("SELECT name, size, tags FROM volumes")
            return [BackendVolume(name, pool, size, tags=json.loads(tags)) for name, size, tags in rows]

    def adopt_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            _retag(array, volume, volume.tags)

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> None:
        # This array reserves a snapshot's whole size, so its figures count it as they do any volume.
        self.clone_volume(snapshot, volume)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> None:
        with self._array() as array:
            if _tags(array, volume) is None and _tags(array, source) is None:
                raise errors.BackendError(f"{source.backend_name} does not exist")
            # A real array would be told here which volume's data the new one is to have.
            _create(array, volume)

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        # One transaction checks the mark, reverts, and takes the mark off. So a late call does nothing.
        with self._array() as array:
            tags = _tags(array, volume) or {}
            if tags.pop(REVERT_TAG, None) != volume.tags[REVERT_TAG]:
                return False
            _require_unused(array, volume)
            _retag(array, volume, tags)
            return True

    @contextmanager
    def _array(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        """A session for each call, so that threads share nothing. The client's errors become the contract's."""
        address = f"{Path(self.conf.array_file).as_uri()}?mode={mode}"
        try:
            with closing(sqlite3.connect(address, uri=True, timeout=30)) as array, array:
                array.execute("BEGIN IMMEDIATE")
                yield array
        except sqlite3.Error as error:
            raise errors.BackendError(f"{self.conf.array_file}: {error}") from error


def _usage(array: sqlite3.Connection) -> tuple[str, int, int]:
    query = "SELECT serial, size, (SELECT coalesce(sum(size), 0) FROM volumes) FROM system"
    serial, size, used = array.execute(query).fetchone()
    return serial, size, used


def _tags(array: sqlite3.Connection, volume: BackendVolume) -> dict[str, str] | None:
    row = array.execute("SELECT tags FROM volumes WHERE name = ?", (volume.backend_name,)).fetchone()
    return json.loads(row[0]) if row else None


def _retag(array: sqlite3.Connection, volume: BackendVolume, tags: Mapping[str, str]) -> None:
    query = "UPDATE volumes SET tags = ? WHERE name = ?"
    if not array.execute(query, (json.dumps(dict(tags)), volume.backend_name)).rowcount:
        raise errors.BackendError(f"{volume.backend_name} does not exist")


def _require_unused(array: sqlite3.Connection, volume: BackendVolume) -> None:
    if array.execute("SELECT 1 FROM sessions WHERE volume = ?", (volume.backend_name,)).fetchone():
        raise errors.VolumeInUse(f"a host is connected to {volume.backend_name}")


def _create(array: sqlite3.Connection, volume: BackendVolume) -> None:
    # A repeat finds the volume there, and leaves it alone.
    array.execute(
        "INSERT OR IGNORE INTO volumes VALUES (?, 0, ?)", (volume.backend_name, json.dumps(dict(volume.tags)))
    )
    _grow(array, volume)


def _grow(array: sqlite3.Connection, volume: BackendVolume) -> None:
    # max(), since a late call must not shrink it.
    query = "UPDATE volumes SET size = max(size, ?) WHERE name = ?"
    if not array.execute(query, (volume.size_bytes, volume.backend_name)).rowcount:
        raise errors.BackendError(f"{volume.backend_name} does not exist")
    _, size, used = _usage(array)
    if used > size:
        raise errors.BackendError("the array is full")
