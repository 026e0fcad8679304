"""API tokens. Only their hashes are stored."""

import sqlalchemy as sa

from capacity.errors import NotFound
from capacity.ledger.clock import NOW, to_datetime
from capacity.ledger.database import Row
from capacity.ledger.schema import revoked_tokens, tokens
from capacity.model import Token

_TOKEN = sa.select(tokens).where(tokens.c.hash == sa.bindparam("hash"))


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
