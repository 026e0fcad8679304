"""Volume types and API tokens."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound
from capacity.ledger.database import Row
from capacity.ledger.schema import NOW, to_datetime, tokens, volume_types, volumes
from capacity.model import Token, VolumeType

_TYPE = sa.select(volume_types).where(
    (volume_types.c.name == sa.bindparam("reference")) | (volume_types.c.id == sa.bindparam("reference"))
)
_TOKEN = sa.select(tokens).where(tokens.c.hash == sa.bindparam("hash"))


def get_type(tx: sa.Connection, reference: str) -> VolumeType:
    """By name or id."""
    if (row := tx.execute(_TYPE, {"reference": reference}).first()) is None:
        raise NotFound(f"there is no volume type {reference!r}")
    return VolumeType(*row)


def list_types(tx: sa.Connection) -> list[VolumeType]:
    return sorted((VolumeType(*row) for row in tx.execute(sa.select(volume_types))), key=lambda kind: kind.name)


def create_type(tx: sa.Connection, kind: VolumeType) -> None:
    if (row := tx.execute(_TYPE, {"reference": kind.name}).first()) is None:
        values = {"description": kind.description, "extra_specs": kind.extra_specs}
        tx.execute(sa.insert(volume_types).values(id=kind.id, name=kind.name, **values))
    elif row.id != kind.id:
        raise Conflict(f"there is already a volume type {kind.name!r}")


def hold_type(tx: sa.Connection, reference: str) -> VolumeType:
    """Read a type, and keep it so until the commit."""
    kind = get_type(tx, reference)
    edit_type(tx, kind.id, {"name": kind.name})
    return get_type(tx, kind.id)


def edit_type(tx: sa.Connection, type_id: str, values: Mapping[str, Any]) -> None:
    tx.execute(sa.update(volume_types).where(volume_types.c.id == type_id).values(**values))


def delete_type(tx: sa.Connection, reference: str) -> None:
    kind = get_type(tx, reference)
    if tx.execute(sa.select(volumes.c.id).where(volumes.c.volume_type == kind.name).limit(1)).first():
        raise Conflict(f"volume type {kind.name!r} can't be deleted while volumes have it")
    tx.execute(sa.delete(volume_types).where(volume_types.c.id == kind.id))


def add_token(tx: sa.Connection, token_id: str, digest: str, tenant: str, admin: bool) -> Token:
    if find_token(tx, digest) is None:
        tx.execute(sa.insert(tokens).values(id=token_id, hash=digest, tenant=tenant, admin=admin, created_us=NOW))
    return _token(tx.execute(_TOKEN, {"hash": digest}).one())


def find_token(tx: sa.Connection, digest: str) -> Token | None:
    row = tx.execute(_TOKEN, {"hash": digest}).first()
    return None if row is None else _token(row)


def list_tokens(tx: sa.Connection) -> list[Token]:
    return [_token(row) for row in tx.execute(sa.select(tokens).order_by(tokens.c.created_us))]


def revoke_token(tx: sa.Connection, token_id: str) -> None:
    if not tx.execute(sa.delete(tokens).where(tokens.c.id == token_id)).rowcount:
        # Not repeated, in case someone gave the secret in place of the id.
        raise NotFound("there is no token with that id; `capacity token list` shows the ids")


def _token(row: Row) -> Token:
    return Token(row.id, row.tenant, row.admin, to_datetime(row.created_us))
