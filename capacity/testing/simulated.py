"""A driver for storage that is only a small SQLite file, and fails when a test tells it to."""

import errno
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, cast

from oslo_config import cfg

from capacity.drivers.base import BaseDriver, PathOpt, Report
from capacity.errors import BackendError, ConfigError, VolumeInUse
from capacity.model import BackendVolume, CapacityInfo
from capacity.testing.simulated_backend import ERRORS, MAPPING_CALLS, SHARING_CALLS, SimulatedBackend, wait_until
from capacity.testing.simulated_state import StateFile
from capacity.testing.simulated_storage import CHUNK_BYTES, Storage
from capacity.units import GIB, MAX_POOL_BYTES, MIB

__all__ = ["SimulatedBackend", "SimulatedDriver"]

T = TypeVar("T")

MAX_PAUSE_S = 60


class SimulatedDriver(BaseDriver):
    """Simulated storage, for tests and benchmarks."""

    options = [
        PathOpt("state_file", help="Holds the storage. By default simulated-SECTION.sqlite in state_path."),
        cfg.StrOpt("storage_name", help="The storage's name in that file, if it is not the section's."),
        cfg.FloatOpt("size_gb", default=100, min=0, max=MAX_POOL_BYTES // GIB, help="Each pool's physical size."),
        cfg.ListOpt("pools", help="The pools' keys. Unset, there is a single pool."),
        cfg.IntOpt("pool_count", min=1, max=100_000, help="Instead of pools: that many, named p0, p1 and so on."),
        cfg.StrOpt("store", help="Pools with the same state_file and the same store share one free space."),
        cfg.IntOpt("step_mb", default=1, min=1, help="The step that reports give for sizes."),
        cfg.FloatOpt("age_s", default=0, min=0, max=600, help="Reports lag by this many seconds, and say so."),
        cfg.StrOpt(
            "snapshots",
            default="native",
            choices=["native", "unreported", "none"],
            help="With `unreported`, a thin pool leaves them out of provisioned. With `none`, the core must copy.",
        ),
        cfg.BoolOpt("maps_volumes", default=False, help="Volumes must be mapped to a host, as on an iSCSI array."),
    ]

    @cached_property
    def backend(self) -> SimulatedBackend:
        """The handle on this driver's storage."""
        name = self.conf.storage_name or self.name
        if self.conf.state_file:
            return SimulatedBackend(self.conf.state_file, name)
        if not self.state_path:
            raise ConfigError(f"[{self.name}] needs state_file, as there is no state_path")
        return SimulatedBackend(Path(self.state_path, f"simulated-{name}.sqlite"), name)

    @cached_property
    def _state(self) -> StateFile:
        return StateFile(self.backend.state_file)

    def check(self) -> None:
        if self.conf.pools and self.conf.pool_count:
            raise ConfigError(f"[{self.name}] takes pools or pool_count, not both")

    def setup(self) -> None:
        self.check()
        conf = self.conf
        pools = conf.pools or [f"p{number}" for number in range(conf.pool_count or 0)] or [""]
        size_bytes, thin = round(conf.size_gb * GIB), bool(conf.thin_provisioning)
        self._call("setup", lambda storage: storage.configure(pools, size_bytes, conf.store, thin, conf.age_s))
        self._state.keep_open()

    def close(self) -> None:
        self._state.close()

    def supports(self, method: str) -> bool:
        if method in MAPPING_CALLS:
            return bool(self.conf.maps_volumes)
        return super().supports(method) and (method not in SHARING_CALLS or self.conf.snapshots != "none")

    def get_capacity_info(self) -> Report:
        pools = self._call("get_capacity_info", self._report)
        single = pools.get("")
        if isinstance(single, BackendError):
            raise single
        return single or pools

    def _report(self, storage: Storage) -> dict[str, CapacityInfo | BackendError]:
        pools: dict[str, CapacityInfo | BackendError] = {**storage.report(self.conf.step_mb * MIB, self.conf.age_s)}
        for pool, info in pools.items() if self.conf.snapshots == "unreported" else ():
            assert isinstance(info, CapacityInfo)
            provisioned_gb = max(0, info.provisioned_gb - storage.snapshot_bytes(pool) / GIB)
            pools[pool] = replace(info, provisioned_gb=provisioned_gb, omits_snapshots=True)
        query = "SELECT DISTINCT pool FROM faults WHERE section = ? AND call = 'get_capacity_info' AND pool NOT NULL"
        for (pool,) in storage.db.execute(query, (storage.section,)).fetchall():
            if pool in pools and _take_fault(storage, "get_capacity_info", pool, pool):
                pools[pool] = BackendError("simulated error in get_capacity_info")
        return pools

    def create_volume(self, volume: BackendVolume) -> str:
        return self._call("create_volume", lambda storage: storage.create_volume(volume), volume)

    def delete_volume(self, volume: BackendVolume) -> None:
        self._call("delete_volume", lambda storage: storage.delete_volume(volume), volume)

    def extend_volume(self, volume: BackendVolume) -> None:
        self._call("extend_volume", lambda storage: storage.extend_volume(volume), volume)

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        return self._call(
            "snapshot_volume", lambda storage: storage.snapshot_volume(snapshot, volume), snapshot, volume
        )

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        return self._call("clone_volume", lambda storage: storage.clone_volume(volume, source), volume, source)

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        return self._call("revert_volume", lambda storage: storage.revert_volume(volume, source), volume, source)

    def adopt_volume(self, volume: BackendVolume) -> str:
        return self._call("adopt_volume", lambda storage: storage.adopt_volume(volume), volume)

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        return self._call("list_volumes", lambda storage: storage.volumes(pool), BackendVolume("", pool, 0))

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        in_use = self._look_up("is_in_use", volume)["in_use"]
        return None if in_use is None else bool(in_use)

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        self._look_up("connection_info", volume)
        return {"kind": "simulated", "format": "raw", "pool": volume.pool, "name": volume.backend_name}

    def preallocate_volume(self, volume: BackendVolume) -> None:
        """Its thick volumes never lose their space, so it only has to be there."""
        self._look_up("preallocate_volume", volume)

    def connect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._call(
            "connect_volume", lambda storage: storage.connect_volume(volume, connector), volume, connector
        )

    def disconnect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> None:
        self._call("disconnect_volume", lambda storage: storage.disconnect_volume(volume, connector), volume, connector)

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        self._look_up("open_volume", volume)
        with _Stream(self._storage, volume, mode) as stream:
            yield cast(IO[bytes], stream)

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        fenced = self._look_up("fence_volume", volume)
        if fenced["in_use"]:
            raise VolumeInUse(f"{volume.backend_name} is open")

        def untouched() -> bool:
            with self._storage() as storage:
                query = "SELECT 1 FROM volumes WHERE id = ? AND touches = ?"
                return bool(storage.one(query, fenced["id"], fenced["touches"]))

        yield untouched

    @contextmanager
    def _storage(self) -> Iterator[Storage]:
        with self._state.transaction() as db:
            yield Storage(db, self.backend.section)

    def _look_up(self, call: str, volume: BackendVolume) -> Any:
        return self._call(call, lambda storage: storage.require(volume), volume)

    def _call(self, call: str, work: Callable[[Storage], T], *arguments: Any) -> T:
        with self._storage() as storage:
            key = (storage.section, call)
            storage.one("INSERT INTO calls VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1", *key)
            if not storage.one(
                "SELECT 1 FROM faults WHERE section = ? AND call = ? UNION ALL"
                " SELECT 1 FROM gates WHERE section = ? AND call = ? AND NOT reached AND NOT resumed",
                *key * 2,
            ):
                return work(storage)
        return self._scripted_call(call, work, *arguments)

    def _scripted_call(self, call: str, work: Callable[[Storage], T], *arguments: Any) -> T:
        self._pass_gate(call, "before")
        with self._storage() as storage:
            fault = _take_fault(storage, call, None, arguments[0].pool if arguments else None)
            if not fault or fault["moment"] == "after":
                result = work(storage)
            elif fault["moment"] == "late" and arguments:
                storage.one("INSERT INTO late VALUES (NULL, ?, ?, ?)", storage.section, call, _as_json(arguments))
        self._pass_gate(call, "after")
        if fault:
            raise ERRORS[fault["error"]](f"simulated {fault['error']} in {call}")
        return result

    def _pass_gate(self, call: str, moment: str) -> None:
        with self._storage() as storage:
            gate = storage.one(
                "UPDATE gates SET reached = 1 WHERE id = (SELECT min(id) FROM gates"
                " WHERE section = ? AND call = ? AND moment = ? AND NOT reached AND NOT resumed) RETURNING id",
                *(storage.section, call, moment),
            )

        def resumed() -> bool:
            with self._storage() as storage:
                return not storage.one("SELECT 1 FROM gates WHERE id = ? AND NOT resumed", gate["id"])

        if gate:
            wait_until(resumed, MAX_PAUSE_S)


def _take_fault(storage: Storage, call: str, *pools: str | None) -> Any:
    """Use up the oldest fault that was set for one of two pools, where None is the whole backend."""
    query = "SELECT * FROM faults WHERE section = ? AND call = ? AND (pool IS ? OR pool IS ?) ORDER BY id LIMIT 1"
    fault = storage.one(query, storage.section, call, *pools)
    if fault:
        storage.one("UPDATE faults SET times = times - 1 WHERE id = ?", fault["id"])
        storage.one("DELETE FROM faults WHERE times = 0")
    return fault


def _as_json(arguments: Sequence[BackendVolume | Mapping[str, Any]]) -> str:
    def fields(volume: BackendVolume) -> dict[str, Any]:
        names = ("backend_name", "pool", "size_bytes", "location", "pool_id", "origin")
        return {name: getattr(volume, name) for name in names} | {"tags": dict(volume.tags)}

    return json.dumps([fields(each) if isinstance(each, BackendVolume) else {"connector": each} for each in arguments])


class _Stream(io.RawIOBase):
    def __init__(self, storage: Callable[[], Any], volume: BackendVolume, mode: str) -> None:
        self._storage = storage
        self._volume = volume
        self._mode = mode
        self._offset = 0

    def readable(self) -> bool:
        return self._mode == "rb"

    def writable(self) -> bool:
        return self._mode == "wb"

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._storage() as storage:
            data = storage.read(storage.require(self._volume), self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        if not self.writable():
            raise io.UnsupportedOperation("not open for writing")
        with self._storage() as storage:
            storage.write(storage.require(self._volume), self._offset, bytes(data))
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._offset
        elif whence != os.SEEK_SET:
            with self._storage() as storage:
                row = storage.require(self._volume)
                offset = row["size"] + offset if whence == os.SEEK_END else _next(storage, row, offset, whence)
        self._offset = offset
        return offset


def _next(storage: Storage, row: Any, offset: int, whence: int) -> int:
    """Where the next data or hole starts, as lseek(2) has it."""
    number = offset // CHUNK_BYTES
    query = "SELECT number FROM chunks WHERE volume = ? AND number >= ? ORDER BY number"
    cursor = storage.db.execute(query, (row["id"], number))
    stored = next(cursor, None)
    if whence == os.SEEK_DATA and stored:
        number = stored[0]
    while whence == os.SEEK_HOLE and stored and stored[0] == number:
        number, stored = number + 1, next(cursor, None)
    cursor.close()
    if offset >= row["size"] or (whence == os.SEEK_DATA and not stored):
        raise OSError(errno.ENXIO, os.strerror(errno.ENXIO))
    return int(min(max(offset, number * CHUNK_BYTES), row["size"]))
