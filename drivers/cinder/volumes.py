"""Create, extend and delete, made safe to repeat. Each runs under the backend's lock, and writes its intent first."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from capacity.drivers.cinder import report
from capacity.drivers.cinder.process import Unsupported
from capacity.drivers.cinder.records import Record
from capacity.drivers.cinder.session import Session, whole_gb
from capacity.errors import BackendError, CapacityError, CopyInstead, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume
from capacity.units import GIB


def make(session: Session, volume: BackendVolume, source: BackendVolume | None, is_snapshot: bool = False) -> str:
    """A volume, a clone of `source`, or a snapshot of it."""
    record = session.find(volume)
    if volume.location is not None or (record and record.state == "ready"):
        record, seen = session.require(volume)
        if not is_snapshot:
            grow(session, record, seen, volume.size_bytes)
        return record.location
    original = _source_record(session, source) if source else None
    if record:
        _remove_unfinished(session, record)
    planned = _plan(session, volume, original, is_snapshot)
    if not record:
        _require_unclaimed(session, planned)
    session.records.put(planned)
    free_gb = _free_gb(session, planned) if is_snapshot else None
    try:
        made = session.change("make", planned, source=session.item(original) if original and not is_snapshot else None)
    except Unsupported:
        if original and not is_snapshot:
            session.records.drop(planned.name)
            raise CopyInstead("Cinder's driver can't make this clone") from None
        raise
    # A delete needs the driver's own ids, whatever happens next.
    session.records.put(planned)
    if planned.pool and made["pool"] not in ("", planned.pool):
        raise BackendError(f"Cinder's driver put {planned.location} in {made['pool']}, and not in {planned.pool}")
    seen = session.measure(planned)
    if session.sees_all and not seen:
        raise BackendError(f"Cinder's driver reported success, but {planned.location} is not on the storage")
    if free_gb is not None and (left_gb := _free_gb(session, planned)) is not None:
        planned.reserved = 0.99 <= (free_gb - left_gb) / planned.size_gb <= 1.05
    if not is_snapshot:
        grow(session, planned, seen, volume.size_bytes)
    session.records.put(replace(planned, state="ready"))
    return planned.location


def _source_record(session: Session, source: BackendVolume) -> Record:
    """A stored record has only the whole GB that the volume fills. A copy needs the part of one beyond those too."""
    record, seen = session.require(source)
    _require_known_size(record)
    if session.sees_all:
        record.raise_size(whole_gb(seen["size_bytes"]))
    return record


def _require_known_size(record: Record) -> None:
    if record.size_in_doubt:
        raise BackendError(
            f"{record.location} may have grown since its records were backed up, and the driver doesn't list it; "
            "give its size in cinder_export"
        )


def _remove_unfinished(session: Session, record: Record) -> None:
    """No caller has been told that it is finished, so it holds nobody's data. It may be half a copy."""
    if (wait_s := record.settles_at - time.time()) > 0:
        raise BackendError(f"a request about {record.location} got no answer, and may still land; wait {wait_s:.0f} s")
    with _in_doubt(session, record):
        _remove(session, record)


@contextmanager
def _in_doubt(session: Session, record: Record, **noted: Any) -> Iterator[None]:
    """For a request that would do harm by landing late. The record says so beforehand, in case this process dies."""
    session.records.put(replace(record, settles_at=time.time() + session.timeout_s + session.settle_s, **noted))
    try:
        yield
    except OutcomeUnknown:
        session.records.put(replace(record, settles_at=time.time() + session.settle_s, **noted))
        raise
    except CapacityError:
        session.records.put(record)
        raise


def _plan(session: Session, volume: BackendVolume, original: Record | None, is_snapshot: bool) -> Record:
    planned = session.planned(volume, original.name if original and is_snapshot else None)
    if original and is_snapshot:
        planned.size_gb, planned.extra_specs = original.size_gb, original.extra_specs
    elif original:
        # Some drivers would cut the clone to the size that they are given.
        planned.size_gb = max(planned.size_gb, original.size_gb)
        planned.source = (session.item(original)["parent"] or vars(original))["location"]
    return planned


def _free_gb(session: Session, record: Record) -> float | None:
    return report.gb(session.call("stats").get(record.pool, {}).get("free_capacity_gb"))


def _require_unclaimed(session: Session, planned: Record) -> None:
    if session.look(planned) or any(each.location == planned.location for each in session.records.all()):
        raise BackendError(f"{planned.location} is on the storage, but is not on record as this volume; adopt it")


def grow(session: Session, record: Record, seen: Any, size_bytes: int) -> None:
    """Cinder's extend sets the size, so the driver is asked only for more than the volume can possibly have."""
    size_gb, has_bytes = whole_gb(size_bytes), seen["size_bytes"] if seen else 0
    if not (seen and session.sees_all):
        has_bytes = max(has_bytes, record.size_gb * GIB)
    if has_bytes >= size_bytes:
        return
    _require_known_size(record)
    _require_settled(record, size_gb, session.sees_all)
    with _in_doubt(session, record, unanswered_gb=size_gb):
        session.change("extend", record, size_gb=size_gb)
    # The doubt about an earlier request for this size stays, since that may still be on its way.
    record.size_gb = size_gb
    session.records.put(record)
    if session.sees_all and (session.look(record) or {}).get("size_bytes", 0) < size_bytes:
        raise BackendError(f"Cinder's driver reported success, but {record.location} has less than {size_gb} GB")


def _require_settled(record: Record, size_gb: int, sees_all: bool) -> None:
    earlier = f"an extend of {record.location} to {record.unanswered_gb} GB got no answer"
    wait_s = record.settles_at - time.time()
    if size_gb < record.unanswered_gb and (wait_s > 0 or not sees_all):
        raise BackendError(f"{earlier}, so one to {size_gb} GB could shrink it; ask for {record.unanswered_gb} GB")
    if size_gb > record.unanswered_gb and wait_s > 0:
        raise BackendError(f"{earlier}, and would shrink it by landing after this one; try again in {wait_s:.0f} s")


def delete(session: Session, volume: BackendVolume) -> bool:
    record = session.find(volume)
    if record is None:
        record = session.planned(volume)
        _require_unclaimed(session, record)
        if session.sees_all or record.location == record.name:
            return bool(session.call("keeps", name=record.location))
        # A create that got no answer may have landed since the last delete, and nothing but a delete would find it.
        return _remove(session, record)
    kept = _remove(session, record)
    if record.location == record.name:
        session.records.put(Record(record.name, record.id, record.location, record.pool, 0, "deleted"))
    else:
        session.records.drop(record.name)
    return kept


def _remove(session: Session, record: Record) -> bool:
    if how := use(session, record, session.measure(record), for_delete=True):
        raise VolumeInUse(f"{record.location} {how}")
    ours = [each.location for each in session.records.all() if each.state != "offered"]
    kept = session.change("delete", record, ours=ours)
    if session.look(record):
        raise BackendError(f"Cinder's driver reported success, but {record.location} is still on the storage")
    return bool(kept)


def use(session: Session, record: Record, seen: Any, for_delete: bool) -> str | None:
    """How it is in use. For a delete, our own snapshots and a mapping that is half removed count too."""
    if connectors := [each for each in record.connectors if for_delete or each != record.leaving]:
        return f"is mapped to {connectors[0].get('host') or 'a host'}, say its records"
    if record.connectors and not session.sees_all:
        # Only the mapping that is being removed is left, and a vendor's listing calls the volume busy for that one.
        return None
    if seen and seen["busy"]:
        return str(seen["busy"])
    recorded = [each for each in session.records.all() if each.origin == record.name]
    snapshots = set(seen["snapshots"] if seen and "snapshots" in seen else (each.location for each in recorded))
    if not for_delete:
        snapshots -= {each.location for each in recorded if each.state != "offered"}
    return f"has the snapshot {min(snapshots)}" if snapshots else None
