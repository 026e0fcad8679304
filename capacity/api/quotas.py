"""Quotas, and as much of the identity API's projects as `openstack quota` needs to find a tenant."""

import math
from dataclasses import replace

from falcon import Response

from capacity.api import paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.auth.tokens import Tokens
from capacity.errors import InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.manager.inputs import UNLIMITED
from capacity.model import Quota

_SETTABLE = {"gigabytes": "gb", "volumes": "volumes", "snapshots": "snapshots"}
#: Cinder's other limits, which clients expect to find.
_FIXED = {"per_volume_gigabytes": UNLIMITED, "backups": 0, "backup_gigabytes": 0, "groups": 0}
#: What /limits calls each one's limit and its use.
_ABSOLUTE = {
    "gigabytes": ("VolumeGigabytes", "Gigabytes"),
    "volumes": ("Volumes", "Volumes"),
    "snapshots": ("Snapshots", "Snapshots"),
    "backups": ("Backups", "Backups"),
    "backup_gigabytes": ("BackupGigabytes", "BackupGigabytes"),
}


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
        resp.media = _view(self.manager.set_quota(tenant, **_limits(req.member("quota_set"))))

    def on_delete(self, req: Request, resp: Response, tenant: str) -> None:
        req.caller.require(Rule.SET_QUOTA, tenant)
        self.manager.reset_quota(tenant)

    def on_get_class(self, req: Request, resp: Response, name: str) -> None:
        req.caller.require(Rule.GET_QUOTA)
        _require_default(name)
        resp.media = {"quota_class_set": {"id": name, **_shown(self.manager.get_default_quota())}}

    def on_put_class(self, req: Request, resp: Response, name: str) -> None:
        # The default applies to all, so the rule must hold whoever the owner is. No tenant has the empty name.
        req.caller.require(Rule.SET_QUOTA, "")
        _require_default(name)
        limits = _limits(req.member("quota_class_set"))
        resp.media = {"quota_class_set": _shown(self.manager.set_default_quota(**limits))}

    def on_get_limits(self, req: Request, resp: Response) -> None:
        query = req.query("project_id", "tenant_id")
        tenant = query.get("project_id") or query.get("tenant_id") or req.caller.tenant
        req.caller.require(Rule.GET_QUOTA, tenant)
        quota = self.manager.get_quota(tenant)
        limits, used = _shown(quota), _used(quota)
        absolute = {f"maxTotal{most}": limits[key] for key, (most, _) in _ABSOLUTE.items()}
        absolute |= {f"total{taken}Used": used.get(key, 0) for key, (_, taken) in _ABSOLUTE.items()}
        resp.media = {"limits": {"rate": [], "absolute": absolute}}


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


def _require_default(name: str) -> None:
    if name != "default":
        raise NotFound(f"the only quota class is default, not {name!r:.60}")


def _limits(fields: Json) -> Json:
    """As the library's keywords. What a GET gave can be sent back."""
    wire.only("a quota", fields, (*_SETTABLE, *_FIXED, "id", "tenant_id", "class_name"))
    given = {key: wire.whole(key, fields[key]) for key in (*_SETTABLE, *_FIXED) if fields.get(key) is not None}
    for key in (key for key in _FIXED if given.get(key, _FIXED[key]) != _FIXED[key]):
        raise InvalidRequest(f"{key} is always {_FIXED[key]} here, since any other limit would have no effect")
    return {word: given.get(key) for key, word in _SETTABLE.items()}


def _shown(quota: Quota) -> Json:
    return _FIXED | {
        "gigabytes": UNLIMITED if quota.limit_gb is None else math.floor(quota.limit_gb),
        "volumes": UNLIMITED if quota.limit_volumes is None else quota.limit_volumes,
        "snapshots": UNLIMITED if quota.limit_snapshots is None else quota.limit_snapshots,
    }


def _used(quota: Quota) -> Json:
    return {
        "gigabytes": math.ceil(quota.claimed_gb),
        "volumes": quota.claimed_volumes,
        "snapshots": quota.claimed_snapshots,
    }


def _view(quota: Quota, with_usage: bool = False) -> Json:
    limits, used = _shown(quota), _used(quota)
    if with_usage:
        limits = {key: {"limit": limit, "in_use": used.get(key, 0), "reserved": 0} for key, limit in limits.items()}
    return {"quota_set": {"id": quota.tenant, **limits}}
