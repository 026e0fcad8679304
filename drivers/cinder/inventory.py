"""Listing and adopting: the records, joined with what the storage shows."""

from collections.abc import Iterator
from dataclasses import replace

from capacity.drivers.cinder.names import first_tags
from capacity.drivers.cinder.records import Record
from capacity.drivers.cinder.session import Session, whole_gb
from capacity.errors import BackendError, InvalidRequest
from capacity.model import VOLUME_TAG, BackendVolume
from capacity.units import GIB


def listing(session: Session, pool: str) -> list[BackendVolume]:
    return [_volume(record, size_bytes) for record, size_bytes in _everything(session, pool)]


def find(session: Session, pool: str, name: str) -> BackendVolume | None:
    """One look settles it for a finished volume that is on record and on the storage. All else takes a listing."""
    record = session.records.get(name)
    if session.sees_all and record and record.state == "ready" and record.pool == pool:
        seen = session.look(record)
        # It may have been retagged or deleted meanwhile.
        if seen and seen["size_bytes"] and session.records.get(name) == record:
            return _volume(record, seen["size_bytes"])
    return next((each for each in listing(session, pool) if each.backend_name == name), None)


def _volume(record: Record, size_bytes: int) -> BackendVolume:
    return BackendVolume(record.name, record.pool, size_bytes, record.location, tags=record.tags, origin=record.origin)


def _everything(session: Session, pool: str) -> Iterator[tuple[Record, int]]:
    """With its size in bytes. What has no record gets one that isn't stored, without an id if it can't be adopted."""
    # Before and after, so that a volume which is made or deleted meanwhile doesn't pass for someone else's.
    before = {each.location: each for each in session.records.all()}
    seen = {each["name"]: each for each in session.call("listing")}
    known = {each.location: each for each in session.records.all()}
    for location, record in known.items():
        size_bytes = seen[location]["size_bytes"] if location in seen else 0
        if not session.sees_all:
            size_bytes = max(size_bytes, record.size_gb * GIB)
        if size_bytes and record.pool == pool and record.state != "making":
            yield record, size_bytes
    # A vendor's listing doesn't say which pool a volume is in.
    if pool and list(session.call("stats")) != [pool]:
        return
    for name in sorted(seen.keys() - known.keys() - before.keys()):
        size_bytes, origin = seen[name]["size_bytes"], seen[name]["origin"]
        own_id, parent = session.names.id_in(name, bool(origin)), known.get(origin)
        # A vendor's other names may be its own spellings of our volumes.
        if own_id or session.sees_all:
            parent_id = parent.tags.get(VOLUME_TAG) if parent else origin and session.names.id_in(origin, False)
            tags = first_tags(own_id, parent_id) if own_id else {}
            origin = parent.name if parent else origin
            yield (
                Record(name, own_id or "", name, pool, whole_gb(size_bytes), "offered", tags, origin=origin),
                size_bytes,
            )


def adopt(session: Session, volume: BackendVolume) -> str:
    record = session.records.get(name := volume.backend_name)
    if record and record.state == "ready":
        if not session.look(record) and session.sees_all:
            record = None
    else:
        record = next((each for each, _ in _everything(session, volume.pool) if each.name == name), None)
    if record is None or record.pool != volume.pool:
        raise BackendError(f"there is no finished volume {name} in this pool")
    if not record.id:
        form = session.names.location("UUID", bool(record.origin))
        raise InvalidRequest(f"Cinder's driver finds only names like {form}; rename {name} on the storage first")
    specs = record.extra_specs if record.state == "ready" else dict(volume.extra_specs)
    session.records.put(replace(record, state="ready", tags=dict(volume.tags), extra_specs=specs))
    return record.location


def take_rows(session: Session, rows: list[Record]) -> None:
    """Offer Cinder's rows for adoption. Of what is ours already, a row can only settle a size that is in doubt."""
    known = {each.location: each for each in session.records.all(with_deleted=True) if each.state != "offered"}
    taken = []
    for row in rows:
        if (record := known.get(row.location)) is None:
            taken.append(row)
        elif record.size_in_doubt:
            record.raise_size(row.size_gb)
            taken.append(record)
    session.records.put(*taken)
