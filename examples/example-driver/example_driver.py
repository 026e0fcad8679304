"""A driver to start your own from. Its "array" is a SQLite table; replace `_array` with your storage's client."""

import json
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from oslo_config import cfg

from capacity import BackendVolume, BaseDriver, CapacityInfo, errors
from capacity.drivers.base import PathOpt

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
            # A repeat finds the volume there, and leaves it alone.
            array.execute(
                "INSERT OR IGNORE INTO volumes VALUES (?, 0, ?)", (volume.backend_name, json.dumps(dict(volume.tags)))
            )
            _grow(array, volume)

    def extend_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            _grow(array, volume)

    def delete_volume(self, volume: BackendVolume) -> None:
        with self._array() as array:
            if array.execute("SELECT 1 FROM sessions WHERE volume = ?", (volume.backend_name,)).fetchone():
                raise errors.VolumeInUse(f"a host is connected to {volume.backend_name}")
            array.execute("DELETE FROM volumes WHERE name = ?", (volume.backend_name,))

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        with self._array() as array:
            rows = array.execute("SELECT name, size, tags FROM volumes")
            return [BackendVolume(name, pool, size, tags=json.loads(tags)) for name, size, tags in rows]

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


def _grow(array: sqlite3.Connection, volume: BackendVolume) -> None:
    # max(), since a late call must not shrink it.
    query = "UPDATE volumes SET size = max(size, ?) WHERE name = ?"
    if not array.execute(query, (volume.size_bytes, volume.backend_name)).rowcount:
        raise errors.BackendError(f"{volume.backend_name} does not exist")
    _, size, used = _usage(array)
    if used > size:
        raise errors.BackendError("the array is full")
