"""Turns every exception into an answer in Cinder's form, with only what the caller may read."""

import logging
from typing import Any

import falcon

from capacity import errors
from capacity.api.wire import Json
from capacity.auth.rules import Rule

LOG = logging.getLogger(__name__)

MAX_VERDICTS = 100
RETRY_AFTER_S = 5

#: The first that matches.
_STATUSES = (
    (errors.UnknownMarker, 404),
    (errors.InvalidRequest, 400),
    (errors.NotFound, 404),
    (errors.Conflict | errors.VolumeInUse, 409),
    (errors.AgentDown, 503),
    (errors.NoValidPool | errors.QuotaExceeded, 413),
    (errors.LedgerUnavailable | errors.BackendBusy | errors.BrokerUnavailable | errors.AgentIncompatible, 503),
    (errors.IdentityUnavailable, 503),
    (errors.CreateFailed | errors.BackendError, 502),
    (errors.OutcomeUnknown, 504),
    (errors.CapacityError, 500),
)
_NAMES = {
    401: "unauthorized",
    403: "forbidden",
    404: "itemNotFound",
    405: "badMethod",
    409: "conflictingRequest",
    413: "overLimit",
    415: "badMediaType",
    429: "overLimit",
    503: "serviceUnavailable",
}


def fault(status: int, message: str, **more: object) -> Json:
    name = _NAMES.get(status, "badRequest" if status < 500 else "computeFault")
    return {name: {"code": status, "message": message.encode(errors="replace").decode(), **more}}


def of_ours(req: falcon.Request, resp: falcon.Response, error: errors.CapacityError, _: dict[str, Any]) -> None:
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    caller = getattr(req, "caller", None)
    detailed = caller is not None and caller.may(Rule.DETAILS)
    message, more = (str(error) if detailed else error.public), dict[str, object](reason=error.code)
    if isinstance(error, errors.CreateFailed):
        message += "" if detailed else f" Volume {error.volume_id} is left in error."
        more["volume_id"] = error.volume_id
    if detailed and isinstance(error, errors.NoValidPool):
        more["verdicts"] = error.verdicts[:MAX_VERDICTS]
    if status >= 500:
        LOG.warning("%s failed: %s", req.context.id, error)
    if status == 503:
        resp.retry_after = RETRY_AFTER_S
    req.context.error_code = error.code
    resp.status, resp.media = status, fault(status, message, **more)


def of_http(req: falcon.Request, resp: falcon.Response, error: falcon.HTTPError, _: dict[str, Any]) -> None:
    if error.status_code >= 500:
        LOG.warning("%s failed: %s", req.context.id, error.description)
    resp.set_headers(error.headers or {})
    resp.status, resp.media = error.status_code, fault(error.status_code, error.description or error.title)


def of_jobs(req: falcon.Request, resp: falcon.Response, error: Exception, _: dict[str, Any]) -> None:
    resp.retry_after = 30
    resp.status, resp.media = 429, fault(429, f"{error} Try again when one has ended.")


def of_bugs(req: falcon.Request, resp: falcon.Response, error: Exception, _: dict[str, Any]) -> None:
    LOG.error("%s failed", req.context.id, exc_info=error)
    resp.content_type = falcon.MEDIA_JSON
    resp.status, resp.media = 500, fault(500, f"The request failed. The service's log has it as {req.context.id}.")
