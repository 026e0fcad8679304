"""One call's use of the records and of a child."""

from dataclasses import dataclass
from typing import Any

from capacity.drivers.cinder import names, report
from capacity.drivers.cinder.process import Child
from capacity.drivers.cinder.records import Record, Records
from capacity.errors import BackendError
from capacity.model import BackendVolume
from capacity.units import GIB


def whole_gb(size_bytes: int) -> int:
    return -(-size_bytes // GIB)


@dataclass
class Session:
    records: Records
    child: Child
    names: names.Names
    #: The child reads the storage itself, so what it doesn't see is not there.
    sees_all: bool
    timeout_s: float
    settle_s: float
    #: None for a call that changes nothing.
    lock_fd: int | None

    def call(self, method: str, **arguments: Any) -> Any:
        return self.child.call(method, arguments, self.timeout_s, self.lock_fd)

    def change(self, method: str, record: Record, **arguments: Any) -> Any:
        """Call the driver, and note in the record, without storing it, what the driver wants kept."""
        host_data = self.records.note("host_data", [])
        answer = self.call(method, item=self.item(record), host_data=host_data, **arguments)
        if isinstance(answer, dict):
            record.fields, record.location = answer["fields"], answer["location"]
            if answer["host_data"] != host_data:
                self.records.set_note("host_data", answer["host_data"])
        return answer

    def item(self, record: Record) -> dict[str, Any]:
        """The record as the child takes it."""
        parent = None
        if record.origin:
            known = self.records.get(record.origin)
            parent = self.item(known or self.planned(BackendVolume(record.origin, record.pool, record.size_gb * GIB)))
        return {**vars(record), "parent": parent}

    def look(self, record: Record) -> Any:
        """What the storage has under its name. It raises if the storage can't be reached."""
        return self.call("look", item=self.item(record))

    def verify(self, volume: BackendVolume) -> None:
        found = report.pool_id(self.records.note("id"), self.call("storage_id", pool=volume.pool))
        if volume.pool_id not in (None, found):
            raise BackendError(
                f"the storage and the records in {self.records.folder} are {found}, not {volume.pool_id}"
            )

    def planned(self, volume: BackendVolume, origin: str | None = None) -> Record:
        """The record that it would have. An adopted one has Cinder's name, with the id in it."""
        origin = origin or (volume.origin if volume.is_snapshot else None)
        name = volume.backend_name
        own_id = self.names.id_in(name, bool(origin)) or names.new_id(name)
        location, size_gb = self.names.location(own_id, bool(origin)), whole_gb(volume.size_bytes)
        tags, specs = dict(volume.tags), dict(volume.extra_specs)
        return Record(name, own_id, location, volume.pool, size_gb, tags=tags, extra_specs=specs, origin=origin)

    def find(self, volume: BackendVolume) -> Record | None:
        """Its record. It raises if that name is another volume's."""
        record = self.records.get(volume.backend_name)
        if record is None or record.state == "deleted":
            return None
        if record.state == "offered" or record.pool != volume.pool or not volume.owns(record.tags):
            raise BackendError(f"{record.location} has other tags, so it is not this volume")
        return record

    def require(self, volume: BackendVolume) -> tuple[Record, Any]:
        """The record of a finished volume, and what the storage shows of it."""
        record = self.find(volume)
        if record is None or record.state != "ready":
            raise BackendError(
                f"{volume.backend_name} is not a finished volume in the records in {self.records.folder}"
            )
        seen = self.measure(record)
        if self.sees_all and not seen:
            raise BackendError(f"{record.location} is not on the storage")
        return record, seen

    def measure(self, record: Record) -> Any:
        """As `look`. If the volume has grown, so does its record, since drivers copy and wipe only that much."""
        seen = self.look(record)
        if seen and not record.origin and (seen["size_bytes"] // GIB > record.size_gb or record.size_in_doubt):
            record.raise_size(seen["size_bytes"] // GIB)
            if self.lock_fd is not None:
                self.records.put(record)
        return seen
