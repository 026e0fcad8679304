"""API tokens. They are long and random, so a plain hash keeps them safe."""

import hashlib
import secrets
import uuid
from dataclasses import replace

from capacity.auth.principal import ADMIN, MEMBER, Principal
from capacity.config import Config
from capacity.ledger import migrate, tokens
from capacity.ledger.database import Database
from capacity.model import Token, checks

PREFIX = "cap_"


class Tokens:
    def __init__(self, config: Config) -> None:
        self._db = Database(config)
        try:
            migrate.open_ledger(self._db)
        except BaseException:
            self._db.close()
            raise

    def create(self, tenant: str, admin: bool = False) -> Token:
        checks.flag("admin", admin)
        secret = f"{PREFIX}{secrets.token_urlsafe(32)}"
        stored = self._db.write(tokens.add_token, str(uuid.uuid4()), _hash(secret), checks.tenant(tenant), admin)
        return replace(stored, token=secret)

    def authenticate(self, secret: str) -> Principal | None:
        if (token := self._db.read(tokens.find_token, _hash(secret))) is None:
            return None
        return Principal(token.id, token.tenant, frozenset((ADMIN, MEMBER) if token.admin else (MEMBER,)))

    def list(self) -> list[Token]:
        return self._db.read(tokens.list_tokens)

    def revoke(self, token_id: str) -> None:
        self._db.write(tokens.revoke_token, checks.text("a token's id", token_id))

    def close(self) -> None:
        self._db.close()


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
