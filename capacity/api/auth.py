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
    """Only a token says who is asking.

    With Keystone, our own tokens still open /ui and /metrics, because a browser or Prometheus can't renew Keystone's.
    """

    def __init__(self, tokens: Tokens, rules: Rules, keystone: "Keystone | None") -> None:
        self._tokens = tokens
        self._rules = rules
        self._keystone = keystone

    def identify(self, req: falcon.Request) -> Caller:
        secret = req.get_header("X-Auth-Token") or _from_authorization(req) or ""
        if self._keystone and not _needs_our_token(req):
            return Caller(_from_keystone(self._keystone, req, secret), self._rules)
        if not secret or (principal := self._tokens.authenticate(secret)) is None:
            raise unauthorized(req)
        return Caller(principal, self._rules)


def unauthorized(req: falcon.Request) -> falcon.HTTPUnauthorized:
    return falcon.HTTPUnauthorized(
        description="Send a valid token: in X-Auth-Token, as a bearer token, or as a basic-auth password.",
        challenges=['Basic realm="capacity"' if req.path.startswith("/ui") else 'Bearer realm="capacity"'],
    )


def _from_keystone(keystone: "Keystone", req: falcon.Request, secret: str) -> Principal:
    # Keystone must not learn one of our own tokens, and only printable ASCII can be sent on in a header.
    if _KEYSTONE_TOKEN.fullmatch(secret) and not secret.startswith(PREFIX):
        service_token = req.get_header("X-Service-Token")
        if principal := keystone.authenticate(secret, service_token, req.method, req.env["PATH_INFO"]):
            return principal
    challenge = f'Keystone uri="{keystone.uri}"'
    raise falcon.HTTPUnauthorized(description="Send a valid token from Keystone.", challenges=[challenge])


def _needs_our_token(req: falcon.Request) -> bool:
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
