"""Quotas, and as much of the identity API's projects as `openstack quota` needs to find a tenant."""

import math
from dataclasses import replace

from falcon import Response

from capacity.api import paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.auth.tokens import Tokens
from capacity.errors import NotFound
from capacity.manager import VolumeManager
from capacity.manager.inputs import UNLIMITED
from capacity.model import Quota

_SETTABLE = ("gigabytes", "volumes", "snapshots")
#: Cinder's other limits, which clients expect to find.
_FIXED = {"per_volume_gigabytes": UNLIMITED, "backups": 0, "backup_gigabytes": 0, "groups": 0}


class Quotas(Resource):
    def on_get(self, req: Request, resp: Response, tenant: str) -> None:
        req.caller.require(Rule.GET_QUOTA, tenant)
        with_usage = wire.truth("usage", req.query("usage").get("usage"))
        resp.media = _view(self.manager.get_quota(tenant), with_usage)

    def on_get_defaults(self, req: Request, resp: Response, tenant: str) -> None:
        req.caller.require(Rule.GET_QUOTA, tenant)
        resp.media = _view(replace(self.manager.get_default_quota(), tenant=tenant))

    def on_put(self, req: Request, resp: Response, tenant: str) -> None:
        req.caller.require(Rule.SET_QUOTA, tenant)
        fields = req.member("quota_set")
        wire.only("a quota", fields, (*_SETTABLE, "id", "tenant_id"))
        gb, count, snapshots = (None if fields.get(k) is None else wire.whole(k, fields[k]) for k in _SETTABLE)
        resp.media = _view(self.manager.set_quota(tenant, gb=gb, volumes=count, snapshots=snapshots))

    def on_delete(self, req: Request, resp: Response, tenant: str) -> None:
        req.caller.require(Rule.SET_QUOTA, tenant)
        self.manager.reset_quota(tenant)


class Projects(Resource):
    def __init__(self, manager: VolumeManager, tokens: Tokens) -> None:
        super().__init__(manager)
        self._tokens = tokens

    def on_get(self, req: Request, resp: Response) -> None:
        wanted, names = req.query("name", *paging.PARAMETERS).get("name"), {req.caller.tenant}
        if req.caller.may(Rule.ALL_TENANTS):
            names |= {quota.tenant for quota in self.manager.list_quotas()}
            names |= {token.tenant for token in self._tokens.list()}
        found = sorted(name for name in names if wanted in (None, name))
        resp.media = paging.page_of_all(req, "projects", found, str, _project)

    def on_get_one(self, req: Request, resp: Response, tenant: str) -> None:
        """Tenants aren't registered: any name is one, and can be given a quota before it has a token."""
        if req.caller.scope not in (None, tenant):
            raise NotFound(f"there is no project {tenant!r:.100}")
        resp.media = {"project": _project(tenant)}


def _project(tenant: str) -> Json:
    return {"id": tenant, "name": tenant, "enabled": True}


def _view(quota: Quota, with_usage: bool = False) -> Json:
    limits: Json = _FIXED | {
        "gigabytes": UNLIMITED if quota.limit_gb is None else math.floor(quota.limit_gb),
        "volumes": UNLIMITED if quota.limit_volumes is None else quota.limit_volumes,
        "snapshots": UNLIMITED if quota.limit_snapshots is None else quota.limit_snapshots,
    }
    if with_usage:
        used = {
            "gigabytes": math.ceil(quota.claimed_gb),
            "volumes": quota.claimed_volumes,
            "snapshots": quota.claimed_snapshots,
        }
        limits = {key: {"limit": limit, "in_use": used.get(key, 0), "reserved": 0} for key, limit in limits.items()}
    return {"quota_set": {"id": quota.tenant, **limits}}
