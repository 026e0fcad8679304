"""Volume types and API tokens."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from capacity.errors import Conflict, NotFound
from capacity.ledger.database import Row
from capacity.ledger.schema import NOW, ClaimState, claims, revoked_tokens, to_datetime, tokens, volume_types, volumes
from capacity.model import Token, VolumeType

_TYPE = sa.select(volume_types).where(
    (volume_types.c.name == sa.bindparam("reference")) | (volume_types.c.id == sa.bindparam("reference"))
)
_SHARE_TYPE = sa.select(volume_types.c.id).where(volume_types.c.name == sa.bindparam("name")).with_for_update(read=True)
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


def require_type(tx: sa.Connection, name: str) -> None:
    """Within a claim's transaction, after its first write: keep the type from being deleted until the commit."""
    if not tx.execute(_SHARE_TYPE, {"name": name}).first():
        raise NotFound(f"there is no volume type {name!r}")


def delete_type(tx: sa.Connection, reference: str) -> None:
    kind = get_type(tx, reference)
    # First, since this waits for the claims that are being taken with it. Then claims, which turn into volumes.
    tx.execute(sa.delete(volume_types).where(volume_types.c.id == kind.id))
    held = sa.select(claims.c.spec).where(claims.c.state == ClaimState.HELD)
    if any(spec.get("volume_type") == kind.name for spec in tx.execute(held).scalars().all()):
        raise Conflict(f"volume type {kind.name!r} can't be deleted while claims have it")
    if tx.execute(sa.select(volumes.c.id).where(volumes.c.volume_type == kind.name).limit(1)).first():
        raise Conflict(f"volume type {kind.name!r} can't be deleted while volumes have it")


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
    tx.execute(sa.insert(revoked_tokens).values(id=token_id))


def _token(row: Row) -> Token:
    return Token(row.id, row.tenant, row.admin, to_datetime(row.created_us))
