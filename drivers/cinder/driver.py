"""The adapter's calls."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from capacity.drivers.base import BaseDriver, Report
from capacity.drivers.cinder import export, inventory, lock, mappings, report, volumes
from capacity.drivers.cinder.names import Names
from capacity.drivers.cinder.options import OPTIONS
from capacity.drivers.cinder.process import Children
from capacity.drivers.cinder.records import Records
from capacity.drivers.cinder.session import Session
from capacity.errors import BackendError, ConfigError
from capacity.model import BackendVolume

_DEFAULT_LAG_S = 15
#: A change may have to wait for another one's child to start, however short the timeout for a call is.
_LEAST_WAIT_S = 30


class CinderDriver(BaseDriver):
    """Any of Cinder's volume drivers, in a child process. Name it as Cinder does: cinder.volume.drivers..."""

    options = OPTIONS

    def check(self) -> None:
        self._children.check()

    def setup(self) -> None:
        if not self.first_contact:
            # This raises if the records are lost. New ones would make every volume look deleted.
            self._records.note("id")
        self._records.make()
        try:
            with self._session(changes=bool(self.conf.cinder_export)) as session:
                if self.conf.cinder_export:
                    rows = export.read(self.conf.cinder_export, self.name, session.names, session.call("stats"))
                    inventory.take_rows(session, rows)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if children := vars(self).pop("_children", None):
            children.close()

    def supports(self, method: str) -> bool:
        # Any host reaches an RBD image as it is. All other storage must be mapped to it.
        is_rbd = self._children.facts.get("kind") == "rbd"
        if method in ("connect_volume", "disconnect_volume"):
            return not is_rbd
        return is_rbd if method == "connection_info" else super().supports(method)

    def get_capacity_info(self) -> Report:
        with self._session(changes=False, timeout_s=self.conf.report_timeout) as session:
            pools = session.call("stats")
        records_id, records, lag_s = self._records.note("id"), self._records.all(), self.conf.cinder_stats_lag
        if lag_s is None:
            lag_s = 0 if self._children.facts["kind"] == "lvm" else _DEFAULT_LAG_S
        found = {}
        for key, stats in pools.items():
            own = [each for each in records if each.pool == key]
            found[key] = report.measure(
                stats, own, report.pool_id(records_id, stats.get("storage_id", key)), self.conf, lag_s
            )
        if isinstance(only := found.get(""), BackendError):
            raise only
        return only or found

    def create_volume(self, volume: BackendVolume) -> str:
        with self._session(volume) as session:
            return volumes.make(session, volume, None)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        with self._session(volume) as session:
            return volumes.make(session, volume, source)

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        with self._session(volume) as session:
            return volumes.make(session, snapshot, volume, is_snapshot=True)

    def extend_volume(self, volume: BackendVolume) -> None:
        with self._session(volume) as session:
            volumes.grow(session, *session.require(volume), volume.size_bytes)

    def delete_volume(self, volume: BackendVolume) -> bool:
        with self._session(volume) as session:
            return volumes.delete(session, volume)

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        with self._session(changes=False) as session:
            return inventory.listing(session, pool)

    def find_volume(self, pool: str, name: str) -> BackendVolume | None:
        with self._session(changes=False) as session:
            return inventory.find(session, pool, name)

    def adopt_volume(self, volume: BackendVolume) -> str:
        with self._session(volume) as session:
            return inventory.adopt(session, volume)

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        with self._session(volume, changes=False) as session:
            record = self._records.get(volume.backend_name) or session.planned(volume)
            seen = session.look(record)
            if volumes.use(session, record, seen, for_delete=False):
                return True
            return False if seen and session.sees_all else None

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        if not self.supports("connection_info"):
            raise NotImplementedError
        with self._session(volume, changes=False) as session:
            return mappings.of_rbd_image(session, volume)

    def connect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> Mapping[str, Any]:
        with self._session(volume) as session:
            return mappings.connect(session, volume, connector)

    def disconnect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> None:
        with self._session(volume) as session:
            mappings.disconnect(session, volume, connector)

    @contextmanager
    def _session(
        self, volume: BackendVolume | None = None, changes: bool = True, timeout_s: float | None = None
    ) -> Iterator[Session]:
        timeout_s = timeout_s or self.conf.command_timeout
        wait_s, children = max(timeout_s, _LEAST_WAIT_S), self._children
        locked = lock.held(self._records.lock_path, wait_s) if changes else nullcontext()
        with locked as lock_fd, children.one(wait_s) as child:
            self._records.notice_restore()
            names, sees_all = Names(children.facts["templates"]), children.facts["kind"] != "other"
            session = Session(self._records, child, names, sees_all, timeout_s, self.conf.cinder_settle_time, lock_fd)
            if volume:
                session.verify(volume)
            yield session

    @cached_property
    def _records(self) -> Records:
        if self.conf.cinder_records:
            return Records(Path(self.conf.cinder_records))
        if self.state_path is None:
            raise ConfigError("without a state_path, cinder_records is required")
        return Records(self.state_path / "cinder" / self.name.lower())

    @cached_property
    def _children(self) -> Children:
        driver = self.conf.cinder_driver or self.conf.volume_driver
        if "." not in (driver or ""):
            raise ConfigError("give the class of Cinder's driver, as volume_driver or cinder_driver")
        settings = {
            "driver": driver,
            "section": self.name,
            "host": self.conf.backend_host or socket.gethostname(),
            "folder": str(self._records.folder),
            "backend_name": self.conf.volume_backend_name or self.name,
            "entries": self.conf.vendor_options or (),
        }
        return Children(self.conf.cinder_python, settings, self.conf.command_timeout)
