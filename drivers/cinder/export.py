"""Reads rows from Cinder's database, for what only that knows: tenants, pools, and the drivers' own ids."""

import json
import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from capacity.drivers.cinder.names import Names, first_tags
from capacity.drivers.cinder.records import Record
from capacity.errors import ConfigError
from capacity.model import TENANT_TAG

_FIELDS = (
    *("_name_id", "provider_id", "provider_location", "provider_auth", "provider_geometry"),
    *("metadata", "admin_metadata"),
)


def read(path: str, section: str, names: Names, pools: Collection[str]) -> list[Record]:
    """The volumes of this section and their snapshots. Each line is a JSON object, and a snapshot's has `volume_id`."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cinder_export: {path} can't be read: {type(error).__name__}") from None
    found: dict[str, Record] = {}
    for snapshots in (False, True):
        for number, line in enumerate(lines, 1):
            try:
                if line.strip() and ("volume_id" in (row := json.loads(line))) == snapshots:
                    record = _snapshot(row, names, found) if snapshots else _volume(row, section, names, pools)
                    found |= {record.id: record} if record else {}
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                # The line may hold a CHAP password.
                why = f"it lacks {error}" if isinstance(error, KeyError) else "it is no row of Cinder's"
                raise ConfigError(f"cinder_export: {path}, line {number}: {why}") from None
    return list(found.values())


def _volume(row: Any, section: str, names: Names, pools: Collection[str]) -> Record | None:
    backend, _, pool = (row["host"] or "").partition("#")
    if backend.partition("@")[2].lower() != section.lower():
        return None
    if row.get("encryption_key_id"):
        raise ConfigError(f"cinder_export: volume {row['id']} is encrypted, and nothing here could hand out its key")
    location = names.location(str(uuid.UUID(row.get("_name_id") or row["id"])), is_snapshot=False)
    return _record(row, location, "" if "" in pools else pool, row["size"], None)


def _snapshot(row: Any, names: Names, volumes: dict[str, Record]) -> Record | None:
    if not (volume := volumes.get(row["volume_id"])):
        return None
    return _record(row, names.location(row["id"], is_snapshot=True), volume.pool, row["volume_size"], volume)


def _record(row: Any, location: str, pool: str, size_gb: int, volume: Record | None) -> Record:
    tags = first_tags(str(uuid.UUID(row["id"])), volume.id if volume else None)
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", row.get("project_id") or ""):
        tags[TENANT_TAG] = row["project_id"]
    fields = {name: row[name] for name in _FIELDS if row.get(name)}
    origin = volume.name if volume else None
    return Record(location, row["id"], location, pool, int(size_gb), "offered", tags, origin=origin, fields=fields)
