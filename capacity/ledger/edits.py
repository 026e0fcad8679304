"""Changes to a volume's name, description, metadata and flags."""

from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from capacity.errors import InvalidRequest
from capacity.ledger import events, volumes
from capacity.model import Status, Volume
from capacity.model.checks import MAX_METADATA_KEYS


def edit(tx: sa.Connection, seen: Volume, values: Mapping[str, Any], metadata: Mapping[str, str | None]) -> Volume:
    """Set columns, and merge in metadata, where None removes a key."""
    volume = volumes.lock(tx, seen.id, seen.tenant).volume
    if values.get("protected") and volume.status in (Status.REVERTING, Status.DELETING, Status.TRASHED):
        raise volumes.busy(volume, "protected")
    if values.get("readonly", bool(volume.readonly)) != bool(volume.readonly):
        # A holder learns of this flag only when it connects, and would go on with the old value.
        volumes.require_detached(volume, "made read-only" if values["readonly"] else "made writable")
    merged = {**volume.metadata, **metadata}
    kept = {key: value for key, value in merged.items() if value is not None}
    if len(kept) > MAX_METADATA_KEYS:
        raise InvalidRequest(f"a {volume.noun}'s metadata can have at most {MAX_METADATA_KEYS} keys")
    volumes.change(tx, seen.id, {}, **values, metadata=kept)
    edited = volumes.require(tx, seen.id).volume
    if changes := "; ".join(_changes(volume, edited)):
        events.done(tx, edited, "update", changes)
    return edited


def _changes(old: Volume, new: Volume) -> Iterator[str]:
    """What changed, in words. It has no description or metadata value: the history would outlast its removal."""
    if new.name != old.name:
        yield f"renamed from {old.name}" if old.name else "named"
    if new.protected != old.protected:
        yield "protected" if new.protected else "unprotected"
    if new.bootable != old.bootable:
        yield "bootable" if new.bootable else "not bootable"
    if bool(new.readonly) != bool(old.readonly):
        yield "read-only" if new.readonly else "writable"
    if new.description != old.description:
        yield "description"
    if keys := sorted({key for key, _ in old.metadata.items() ^ new.metadata.items()}):
        yield f"metadata {', '.join(keys)}"
