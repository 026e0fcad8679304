# mypy: disable-error-code="import-not-found, import-untyped"
"""The requests that the adapter can make. Each calls the driver as Cinder's volume service would."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cinder import exception

from . import masking, startup
from .rows import Rows
from .storage import Storage

_CONNECTOR_KEYS = ("host", "initiator", "ip", "nqn", "wwnns", "wwpns")


class Calls:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._driver = storage, storage.driver
        self.stats, self.listing, self.look = storage.stats, storage.listing, storage.look
        self.storage_id, self.keeps = storage.storage_id, storage.keeps

    def facts(self) -> dict[str, Any]:
        return {"kind": self._storage.kind, "templates": startup.name_templates()}

    def _rows(self, host_data: Any) -> Rows:
        return Rows(self._driver.host, host_data)

    def make(self, item: Any, source: Any, host_data: Any) -> Any:
        rows, driver = self._rows(host_data), self._driver
        if source:
            self._storage.check_clone(source)
        if item["parent"]:
            made = rows.add(item, "creating")
            update = driver.create_snapshot(made)
        elif source is None:
            made = rows.add(item, "creating")
            update = driver.create_volume(made)
        elif source["parent"]:
            snapshot = rows.add(source)
            made = rows.add(item, "creating", snapshot_id=snapshot.id)
            update = driver.create_volume_from_snapshot(made, snapshot)
        else:
            volume = rows.add(source)
            made = rows.add(item, "creating", source_volid=volume.id)
            update = driver.create_cloned_volume(made, volume)
        rows.update(made, update)
        return rows.read_back(made)

    def extend(self, item: Any, size_gb: int, host_data: Any) -> Any:
        rows = self._rows(host_data)
        volume = rows.add(item, "extending")
        rows.update(volume, self._driver.extend_volume(volume, size_gb))
        return rows.read_back(volume)

    def delete(self, item: Any, ours: list[str], host_data: Any) -> bool:
        """Whether the storage keeps its space. `ours` has the storage's names of all that is on record."""
        rows = self._rows(host_data)
        thing = rows.add(item, "deleting")

        def delete() -> None:
            with suppress(exception.VolumeNotFound, exception.SnapshotNotFound):
                if item["parent"]:
                    self._driver.delete_snapshot(thing)
                else:
                    self._remove_export(rows, thing)
                    self._driver.delete_volume(thing)

        self._storage.remove(item, ours, delete)
        return self.keeps(item["location"])

    def export(self, item: Any, connector: Any, host_data: Any) -> Any:
        masking.hide_named(connector, for_good=False)
        rows = self._rows(host_data)
        volume = rows.add(item)
        with _reading(connector):
            self._driver.validate_connector(connector)
            rows.update(volume, self._driver.create_export(rows.context, volume, connector))
        return rows.read_back(volume)

    def connect(self, item: Any, connector: Any, host_data: Any) -> Any:
        rows = self._rows(host_data)
        volume = rows.add(item)
        with _reading(connector):
            info = self._driver.initialize_connection(volume, connector)
        masking.hide_named(info, for_good=False)
        rows.update(volume, None)
        return {**rows.read_back(volume), "info": info}

    def disconnect(self, item: Any, connector: Any, host_data: Any) -> Any:
        masking.hide_named(connector, for_good=False)
        rows = self._rows(host_data)
        volume = rows.add(item)
        with suppress(exception.VolumeNotFound):
            self._driver.terminate_connection(volume, connector, force=False)
        rows.update(volume, None)
        return rows.read_back(volume)

    def unexport(self, item: Any, host_data: Any) -> Any:
        rows = self._rows(host_data)
        self._remove_export(rows, volume := rows.add(item))
        rows.update(volume, None)
        return rows.read_back(volume)

    def _remove_export(self, rows: Rows, volume: Any) -> None:
        with suppress(exception.VolumeNotFound):
            self._driver.remove_export(rows.context, volume)


@contextmanager
def _reading(connector: Any) -> Iterator[None]:
    """Many drivers don't validate a connector, and stumble over the key that it lacks."""
    try:
        yield
    except KeyError as error:
        if error.args and error.args[0] in _CONNECTOR_KEYS and error.args[0] not in connector:
            raise exception.InvalidConnectorException(missing=error.args[0]) from error
        raise
