"""Volume types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.ledger.database import Row
from capacity.ledger.schema import claims, volume_types, volumes
from capacity.model import VolumeType
from capacity.model.checks import MAX_METADATA_KEYS
from capacity.model.states import MOVE_TARGETS, ClaimState
from capacity.scheduler import extra_specs

MAX_TENANTS = 10_000

_TYPE = sa.select(volume_types).where(
    (volume_types.c.name == sa.bindparam("reference")) | (volume_types.c.id == sa.bindparam("reference"))
)
_SHARE_TYPE = sa.select(volume_types.c.id).where(volume_types.c.name == sa.bindparam("name")).with_for_update(read=True)


def get_type(tx: sa.Connection, reference: str) -> VolumeType:
    """By name or id."""
    if (row := tx.execute(_TYPE, {"reference": reference}).first()) is None:
        raise NotFound(f"there is no volume type {reference!r}")
    return _type(row)


def list_types(tx: sa.Connection) -> list[VolumeType]:
    return sorted(map(_type, tx.execute(sa.select(volume_types))), key=lambda kind: kind.name)


def create_type(tx: sa.Connection, kind: VolumeType) -> None:
    if (row := tx.execute(_TYPE, {"reference": kind.name}).first()) is None:
        values = {"description": kind.description, "extra_specs": kind.extra_specs, "tenants": kind.tenants}
        tx.execute(sa.insert(volume_types).values(id=kind.id, name=kind.name, **values))
    elif row.id != kind.id:
        raise Conflict(f"there is already a volume type {kind.name!r}")


def update_type(
    tx: sa.Connection, reference: str, specs: Mapping[str, str | None], values: Mapping[str, Any], private: bool | None
) -> VolumeType:
    """Set columns, and merge in extra specs, where None removes one."""
    kind = _lock(tx, reference)
    merged = {key: value for key, value in {**kind.extra_specs, **specs}.items() if value is not None}
    if len(merged) > MAX_METADATA_KEYS:
        raise InvalidRequest(f"extra specs must be a mapping of at most {MAX_METADATA_KEYS} keys")
    extra_specs.check(merged)
    if (name := values.get("name", kind.name)) != kind.name:
        if tx.execute(_TYPE, {"reference": name}).first():
            raise Conflict(f"there is already a volume type {name!r}")
        # Volumes and claims know their type by its name.
        _require_unused(tx, kind, "renamed")
    tenants = kind.tenants if private is None else (kind.tenants or ()) if private else None
    return _set(tx, kind, extra_specs=merged, tenants=tenants, **values)


def set_access(tx: sa.Connection, reference: str, tenant: str, allowed: bool) -> VolumeType:
    if (kind := _lock(tx, reference)).tenants is None:
        raise InvalidRequest(f"volume type {kind.name!r} is public; make it private first")
    others = set(kind.tenants) - {tenant}
    if allowed and len(others) >= MAX_TENANTS:
        raise InvalidRequest(f"a private type can have at most {MAX_TENANTS} tenants")
    return _set(tx, kind, tenants=tuple(sorted(others | {tenant} if allowed else others)))


def require_type(tx: sa.Connection, name: str) -> None:
    """Within a claim's transaction, after its first write: keep the type from being deleted until the commit."""
    if not tx.execute(_SHARE_TYPE, {"name": name}).first():
        raise NotFound(f"there is no volume type {name!r}")


def delete_type(tx: sa.Connection, reference: str) -> None:
    kind = get_type(tx, reference)
    tx.execute(sa.delete(volume_types).where(volume_types.c.id == kind.id))
    _require_unused(tx, kind, "deleted")


def _require_unused(tx: sa.Connection, kind: VolumeType, verb: str) -> None:
    """The caller must have written the type's row, which waits for any claim that is being taken with this type."""
    # Unused claims and moves' targets are checked before volumes, since one can turn into a volume meanwhile.
    held = sa.select(claims.c.spec).where(claims.c.state.in_([ClaimState.HELD, *MOVE_TARGETS]))
    if any(spec.get("volume_type") == kind.name for spec in tx.execute(held).scalars().all()):
        raise Conflict(f"volume type {kind.name!r} can't be {verb} while claims have it")
    if tx.execute(sa.select(volumes.c.id).where(volumes.c.volume_type == kind.name).limit(1)).first():
        raise Conflict(f"volume type {kind.name!r} can't be {verb} while volumes have it")


def _lock(tx: sa.Connection, reference: str) -> VolumeType:
    type_id = get_type(tx, reference).id
    tx.execute(sa.update(volume_types).where(volume_types.c.id == type_id).values(name=volume_types.c.name))
    return get_type(tx, type_id)


def _set(tx: sa.Connection, kind: VolumeType, **values: Any) -> VolumeType:
    tx.execute(sa.update(volume_types).where(volume_types.c.id == kind.id).values(values))
    return replace(kind, **values)


def _type(row: Row) -> VolumeType:
    tenants = None if row.tenants is None else tuple(row.tenants)
    return VolumeType(row.id, row.name, row.description, row.extra_specs, tenants)
