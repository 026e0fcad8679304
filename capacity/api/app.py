"""The routes, and what happens around every request."""

import functools
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote

import falcon
import orjson

from capacity import actors
from capacity.api import faults, metadata
from capacity.api.auth import Authenticator
from capacity.api.counters import Counters
from capacity.api.dashboard import PAGES, Dashboard
from capacity.api.discovery import VERSION, Extensions, Health, Versions
from capacity.api.metrics import Metrics
from capacity.api.pages import Pages, home
from capacity.api.pools import Pools
from capacity.api.quotas import Projects, Quotas
from capacity.api.scheduler_actions import SchedulerActions
from capacity.api.services import Services
from capacity.api.snapshots import Snapshots
from capacity.api.transfers import Transfers
from capacity.api.volume_actions import VolumeActions
from capacity.api.volume_types import ExtraSpecs, Types
from capacity.api.volumes import Volumes
from capacity.api.wire import Request
from capacity.auth.tokens import Tokens
from capacity.errors import CapacityError, InvalidRequest
from capacity.manager import VolumeManager
from capacity.manager.jobs import Jobs, TooManyJobs

LOG = logging.getLogger(__name__)

#: These need no token.
OPEN_PATHS = ("/", "/v3", "/healthz")
#: Cinder has these, and we don't. They get a 400, because on a 404 a client tells its user that the name is wrong.
_UNSUPPORTED = ("backups", "images", "attachments", "groups", "consistencygroups", "qos-specs")
_WITH_IDS = ("/v3/volumes", "/v3/snapshots", "/v3/types", "/v3/os-volume-transfer")
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
_HEADERS = {
    "OpenStack-API-Version": f"volume {VERSION}",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}

#: By path: the resource, and the suffix of its methods.
Routes = Mapping[str, tuple[object, str | None]]


def make_app(
    manager: VolumeManager, tokens: Tokens, authenticator: Authenticator, jobs: Jobs, counters: Counters
) -> "falcon.App[Any, Any]":
    table = routes(manager, tokens, jobs, Metrics(manager, counters))
    every_request = _EveryRequest(table, authenticator, counters, manager.config.conf.api.public_endpoint)
    middleware: list[Any] = [every_request, Pages(manager.config)]
    app = falcon.App(request_type=Request, middleware=middleware)
    app.resp_options.media_handlers[falcon.MEDIA_JSON] = falcon.media.JSONHandler(
        dumps=functools.partial(orjson.dumps, default=dict)
    )
    for path, (resource, suffix) in table.items():
        app.add_route(path, resource, suffix=suffix)
    app.add_sink(_no_route)
    app.add_error_handler(Exception, faults.of_bugs)
    app.add_error_handler(falcon.HTTPError, faults.of_http)
    app.add_error_handler(TooManyJobs, faults.of_jobs)
    app.add_error_handler(CapacityError, faults.of_ours)
    return app


def routes(manager: VolumeManager, tokens: Tokens, jobs: Jobs, metrics: Metrics) -> Routes:
    volumes, snapshots, transfers = Volumes(manager, jobs), Snapshots(manager, jobs), Transfers(manager)
    of_volume, of_snapshot = (metadata.Metadata(manager, kind) for kind in (metadata.VOLUME, metadata.SNAPSHOT))
    types, specs, quotas, projects = Types(manager), ExtraSpecs(manager), Quotas(manager), Projects(manager, tokens)
    pools, services = Pools(manager), Services(manager)
    actions, dashboard = SchedulerActions(manager), Dashboard(manager)
    return {
        "/": (Versions(home(manager.config)), None),
        "/v3": (Versions(home(manager.config)), None),
        "/healthz": (Health(manager), None),
        "/metrics": (metrics, None),
        "/ui": (dashboard, None),
        **{f"/ui/{page.replace('_', '-')}": (dashboard, page) for page in PAGES},
        "/ui/volumes/{volume_id}": (dashboard, "volume"),
        "/ui/decisions/{decision_id}": (dashboard, "decision"),
        "/v3/volumes": (volumes, None),
        "/v3/volumes/detail": (volumes, "detail"),
        "/v3/volumes/{volume_id}": (volumes, "one"),
        "/v3/volumes/{volume_id}/action": (VolumeActions(manager, jobs), None),
        "/v3/volumes/{volume_id}/metadata": (of_volume, None),
        "/v3/volumes/{volume_id}/metadata/{key:path}": (of_volume, "one"),
        "/v3/os-volume-manage": (volumes, "manage"),
        "/v3/snapshots": (snapshots, None),
        "/v3/snapshots/detail": (snapshots, "detail"),
        "/v3/snapshots/{snapshot_id}": (snapshots, "one"),
        "/v3/snapshots/{snapshot_id}/action": (snapshots, "action"),
        "/v3/snapshots/{snapshot_id}/metadata": (of_snapshot, None),
        "/v3/snapshots/{snapshot_id}/metadata/{key:path}": (of_snapshot, "one"),
        "/v3/os-snapshot-manage": (snapshots, "manage"),
        "/v3/os-volume-transfer": (transfers, None),
        "/v3/os-volume-transfer/detail": (transfers, "detail"),
        "/v3/os-volume-transfer/{transfer_id}": (transfers, "one"),
        "/v3/os-volume-transfer/{transfer_id}/accept": (transfers, "accept"),
        "/v3/types": (types, None),
        "/v3/types/default": (types, "default"),
        "/v3/types/{type_id}": (types, "one"),
        "/v3/types/{type_id}/action": (types, "action"),
        "/v3/types/{type_id}/os-volume-type-access": (types, "access"),
        "/v3/types/{type_id}/extra_specs": (specs, None),
        "/v3/types/{type_id}/extra_specs/{key:path}": (specs, "one"),
        "/v3/os-quota-sets/{tenant}": (quotas, None),
        "/v3/os-quota-sets/{tenant}/defaults": (quotas, "defaults"),
        "/v3/os-quota-class-sets/{name}": (quotas, "class"),
        "/v3/limits": (quotas, "limits"),
        "/v3/projects": (projects, None),
        "/v3/projects/{tenant}": (projects, "one"),
        "/v3/scheduler-stats/get_pools": (pools, None),
        "/v3/capabilities/{host}": (pools, "capabilities"),
        "/v3/os-availability-zone": (pools, "zones"),
        "/v3/os-availability-zone/detail": (pools, "zones"),
        "/v3/os-services": (services, None),
        "/v3/os-services/{action}": (services, "one"),
        "/v3/os-hosts": (services, "hosts"),
        "/v3/os-hosts/{host}": (services, "host"),
        "/v3/extensions": (Extensions(), None),
        "/v3/scheduler-actions": (actions, None),
        "/v3/scheduler-actions/dry-run": (actions, "dry_run"),
        "/v3/scheduler-actions/{decision_id}": (actions, "one"),
    }


class _EveryRequest:
    """Authenticates, logs and counts each request. So a route needs a token unless OPEN_PATHS lists it."""

    def __init__(self, table: Routes, authenticator: Authenticator, counters: Counters, endpoint: str | None) -> None:
        self._nouns = {path.split("/")[2] for path in table if path.startswith("/v3/")} | set(_UNSUPPORTED)
        self._authenticator = authenticator
        self._counters = counters
        self._root = endpoint and endpoint.rstrip("/").removesuffix("/v3")

    def process_request(self, req: Request, resp: falcon.Response) -> None:
        req.context.id, req.context.began_s = f"req-{uuid.uuid4()}", time.monotonic()
        req.context.acting = ExitStack()
        req.root = self._root or f"{req.scheme}://{req.netloc}"
        # Routed as it was sent, since once it is decoded, a slash in a name can't be told from the others.
        req.sent_path = req.env["REQUEST_URI"].partition("?")[0]
        req.path = self._route_path(req.sent_path.rstrip("/") or "/")
        if req.path not in OPEN_PATHS:
            req.caller = self._authenticator.identify(req)
            req.context.acting.enter_context(actors.acting_as(req.caller.principal.actor))
        # A script whose variable for the id is empty must not be given the whole list.
        if req.path in _WITH_IDS and req.sent_path.endswith("/") and req.method != "POST":
            raise falcon.HTTPNotFound(description="The id at the end of the path is empty.")

    def process_resource(self, req: Request, resp: falcon.Response, resource: object, params: dict[str, Any]) -> None:
        params.update({name: unquote(value) for name, value in params.items()})

    def process_response(self, req: Request, resp: falcon.Response, resource: object, succeeded: bool) -> None:
        req.context.acting.close()
        resp.set_headers({**_HEADERS, "X-OpenStack-Request-Id": req.context.id})
        # The route and not the URL, into which a user may have put a token.
        method, route = req.method if req.method in _METHODS else "other", req.uri_template or "other"
        took_s = time.monotonic() - req.context.began_s
        self._counters.observe(method, route, resp.status_code, took_s, req.context.get("error_code"))
        tenant = req.caller.tenant if hasattr(req, "caller") else "-"
        LOG.info("%s %s %s %s %d %.3f s", req.context.id, tenant, method, route, resp.status_code, took_s)

    def _route_path(self, path: str) -> str:
        """The token alone says whose request it is, so a project in the path is dropped."""
        match path.split("/"):
            case ["", "v3", project, noun, *rest] if project not in self._nouns and noun in self._nouns:
                return "/".join(["", "v3", noun, *rest])
            case ["", noun, *_] if noun in self._nouns:
                # What `openstack` asks for when its endpoint has no version.
                return f"/v3{path}"
        return path


def _no_route(req: falcon.Request, resp: falcon.Response, **_: Any) -> None:
    match req.path.split("/"):
        case ["", "v3", noun, *_] if noun in _UNSUPPORTED:
            raise InvalidRequest(f"{noun} are not supported by this service")
    raise falcon.HTTPNotFound(description="This service has no such route.")
