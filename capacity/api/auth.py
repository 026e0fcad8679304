"""Finds the caller behind a request's token."""

import base64
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import falcon

from capacity.auth.principal import Principal
from capacity.auth.rules import Rule, Rules
from capacity.auth.tokens import PREFIX, Tokens

if TYPE_CHECKING:
    from capacity.auth.keystone import Keystone

_KEYSTONE_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True)
class Caller:
    principal: Principal
    rules: Rules

    @property
    def tenant(self) -> str:
        return self.principal.project

    def may(self, rule: Rule, owner: str | None = None) -> bool:
        """`owner` is the tenant whose thing it is, if not the caller's own."""
        return self.rules.allow(rule, self.principal, self.tenant if owner is None else owner)

    def require(self, rule: Rule, owner: str | None = None) -> None:
        if not self.may(rule, owner):
            raise falcon.HTTPForbidden(description=f"The policy's rule {rule} doesn't allow this token to do that.")

    @property
    def scope(self) -> str | None:
        """The tenant whose volumes exist for this caller. None is all."""
        return None if self.may(Rule.ALL_TENANTS) else self.tenant


class Authenticator:
    """Only a token says who is asking. With Keystone, ours open just /ui and /metrics, where none could be renewed."""

    def __init__(self, tokens: Tokens, rules: Rules, keystone: "Keystone | None") -> None:
        self._tokens = tokens
        self._rules = rules
        self._keystone = keystone

    def identify(self, req: falcon.Request) -> Caller:
        secret, principal = req.get_header("X-Auth-Token") or _from_authorization(req) or "", None
        if self._keystone and not _is_ours_alone(req):
            # One of ours must not be sent on, and a header can't take every text.
            if _KEYSTONE_TOKEN.fullmatch(secret) and not secret.startswith(PREFIX):
                asked = req.get_header("X-Service-Token"), req.method, req.env["PATH_INFO"]
                principal = self._keystone.authenticate(secret, *asked)
            if principal is None:
                challenge = f'Keystone uri="{self._keystone.uri}"'
                raise falcon.HTTPUnauthorized(description="Send a valid token from Keystone.", challenges=[challenge])
        elif not secret or (principal := self._tokens.authenticate(secret)) is None:
            raise unauthorized(req)
        return Caller(principal, self._rules)


def unauthorized(req: falcon.Request) -> falcon.HTTPUnauthorized:
    return falcon.HTTPUnauthorized(
        description="Send a valid token: in X-Auth-Token, as a bearer token, or as a basic-auth password.",
        challenges=['Basic realm="capacity"' if req.path.startswith("/ui") else 'Bearer realm="capacity"'],
    )


def _is_ours_alone(req: falcon.Request) -> bool:
    return req.path.lstrip("/").partition("/")[0] in ("ui", "metrics")


def _from_authorization(req: falcon.Request) -> str | None:
    scheme, _, value = (req.auth or "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() != "basic":
        return None
    # A browser adds its password to a form that any other site posts here, but no form can claim to be JSON.
    if req.method == "POST" and not (req.content_type or "").lower().startswith(falcon.MEDIA_JSON):
        raise falcon.HTTPUnsupportedMediaType(description="With basic auth, send Content-Type: application/json.")
    try:
        return base64.b64decode(value).decode("latin-1").partition(":")[2]
    except ValueError:
        return None
