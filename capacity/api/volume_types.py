"""Volume types and their extra specs."""

import json
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import MappingProxyType

from falcon import Response

from capacity.api import paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import VolumeType, checks
from capacity.model.volume import NO_TYPE
from capacity.scheduler.extra_specs import MULTIATTACH, PROVISIONING, ZONES

_PUBLIC = ("is_public", "os-volume-type-access:is_public")
_ACCESS = {"addProjectAccess": True, "removeProjectAccess": False}
_SORT_KEYS = {key: attrgetter(key) for key in ("id", "name")}
#: Cinder's clients expect every volume to have a type, so this one stands in for none.
_NO_TYPE = VolumeType(
    "3d5f0a53-6c0e-4a0f-9c57-0f3c1b7e8d24", NO_TYPE, "The type of the volumes that have none", MappingProxyType({})
)


class Types(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.GET_TYPES)
        query, stored = req.query("name", "is_public", "all_tenants", *paging.SORTED), self.manager.list_types()
        found = stored if any(each.name == NO_TYPE for each in stored) else [*stored, _no_type(self.manager)]
        found = [each for each in found if is_open(req, each) and query.get("name", each.name) == each.name]
        if (public := query.get("is_public", "none")).lower() != "none":
            # Cinder counts a private type among the public ones of the tenants that may use it.
            wanted = wire.truth("is_public", public)
            found = [
                each for each in found if (each.is_open_to(req.caller.tenant) if wanted else each.tenants is not None)
            ]
        resp.media = paging.page_of_all(req, "volume_types", found, attrgetter("id"), partial(_view, req), _SORT_KEYS)

    def on_post(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        fields = _fields(req, None, "extra_specs")
        kind = self.manager.create_type(
            fields.get("name", ""),
            fields.get("extra_specs"),
            description=fields.get("description"),
            private=bool(_private(fields)),
        )
        _warn(self.manager, resp, kind.id)
        resp.media = {"volume_type": _view(req, kind)}

    def on_get_default(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.GET_TYPES)
        # Clients ask here for a type of this very name too, and must not be handed another to change or delete.
        try:
            kind = find(self.manager, req, "default")
        except NotFound:
            kind = find(self.manager, req, self.manager.config.conf.default_volume_type or NO_TYPE)
        resp.media = {"volume_type": _view(req, kind)}

    def on_get_one(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = {"volume_type": _view(req, find(self.manager, req, type_id))}

    def on_put_one(self, req: Request, resp: Response, type_id: str) -> None:
        kind = _to_change(self.manager, req, type_id)
        fields = _fields(req, kind.name)
        if fields.get("name") not in (None, kind.name) and kind.name == self.manager.config.conf.default_volume_type:
            raise Conflict(f"volume type {kind.name!r} can't be renamed while default_volume_type names it")
        kind = self.manager.update_type(
            kind.id, description=fields.get("description"), private=_private(fields), new_name=fields.get("name")
        )
        resp.media = {"volume_type": {key: value for key, value in _view(req, kind).items() if key != _PUBLIC[1]}}

    def on_delete_one(self, req: Request, resp: Response, type_id: str) -> None:
        self.manager.delete_type(_to_change(self.manager, req, type_id).id)
        resp.status = 202

    def on_get_access(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        if (kind := find(self.manager, req, type_id)).tenants is None:
            raise NotFound(f"volume type {kind.name!r} is public, so it has no list of tenants")
        resp.media = {"volume_type_access": [{"volume_type_id": kind.id, "project_id": each} for each in kind.tenants]}

    def on_post_action(self, req: Request, resp: Response, type_id: str) -> None:
        kind = _to_change(self.manager, req, type_id)
        name, fields = req.action(_ACCESS)
        self.manager.set_type_access(kind.id, fields.get("project", ""), _ACCESS[name])
        resp.status = 202


class ExtraSpecs(Resource):
    def on_get(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = {"extra_specs": _specs(req, find(self.manager, req, type_id))}

    def on_post(self, req: Request, resp: Response, type_id: str) -> None:
        kind, specs = _to_change(self.manager, req, type_id), wire.texts("extra_specs", req.member("extra_specs"))
        self.manager.update_type(kind.id, specs)
        _warn(self.manager, resp, kind.id)
        resp.media = {"extra_specs": specs}

    def on_get_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = self._item(req, type_id, key)

    def on_put_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        kind = _to_change(self.manager, req, type_id)
        if list(item := wire.texts("the body", req.document())) != [key]:
            raise InvalidRequest("the body must have one key, the same as in the path")
        self.manager.update_type(kind.id, item)
        _warn(self.manager, resp, kind.id)
        resp.media = item

    def on_delete_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        self.manager.update_type(
            _to_change(self.manager, req, type_id).id, dict.fromkeys(self._item(req, type_id, key))
        )
        resp.status = 202

    def _item(self, req: Request, type_id: str, key: str) -> dict[str, str]:
        if key not in (specs := _specs(req, find(self.manager, req, type_id))):
            raise NotFound(f"the volume type has no extra spec {key!r:.300}")
        return {key: specs[key]}


def find(manager: VolumeManager, req: Request, reference: object) -> VolumeType:
    """By name or id. A private type doesn't exist for a tenant that is not on its list."""
    named = checks.text("a volume type", reference)
    try:
        kind = manager.get_type(named)
    except NotFound:
        if named not in (_NO_TYPE.id, _NO_TYPE.name):
            raise
        kind = _no_type(manager)
    if not is_open(req, kind):
        raise NotFound(f"there is no volume type {named!r}")
    return kind


def usable(manager: VolumeManager, req: Request, reference: object) -> str | None:
    """A new volume's type, for the library. It is passed on as it was given, since a repeat is compared by that."""
    if reference in (None, ""):
        return None
    return NO_TYPE if find(manager, req, reference).id == _NO_TYPE.id else str(reference)


def _no_type(manager: VolumeManager) -> VolumeType:
    """It is private where there is a default type, which a deployer may rely on to keep tenants off some pools."""
    return _NO_TYPE if manager.config.conf.default_volume_type in (None, NO_TYPE) else replace(_NO_TYPE, tenants=())


def is_open(req: Request, kind: VolumeType) -> bool:
    return kind.is_open_to(req.caller.tenant) or req.caller.may(Rule.MANAGE_TYPES)


def _to_change(manager: VolumeManager, req: Request, reference: str) -> VolumeType:
    req.caller.require(Rule.MANAGE_TYPES)
    if (kind := find(manager, req, reference)).id == _NO_TYPE.id:
        raise InvalidRequest(f"{NO_TYPE} can't be changed; create a type, and name it in default_volume_type")
    return kind


def _warn(manager: VolumeManager, resp: Response, type_id: str) -> None:
    """In a header, since clients check a body against Cinder's schema."""
    if problem := manager.check_type(type_id):
        resp.set_header("Warning", f"199 capacity {json.dumps(problem[:1000])}")


def _fields(req: Request, present_name: str | None, *more: str) -> Json:
    fields = req.member("volume_type")
    wire.only("a volume type", fields, ("name", "description", *_PUBLIC, *more))
    if fields.get("name") == NO_TYPE != present_name:
        raise Conflict(f"there is already a volume type {NO_TYPE!r}")
    return fields


def _private(fields: Json) -> bool | None:
    given = [not wire.truth(key, fields[key]) for key in _PUBLIC if fields.get(key) is not None]
    return any(given) if given else None


def _specs(req: Request, kind: VolumeType) -> dict[str, str]:
    """A tenant reads the specs that say what its volume gets. Any other can name a pool, a backend or a vendor."""
    return {
        key: value
        for key, value in kind.extra_specs.items()
        if key in (MULTIATTACH, PROVISIONING, ZONES) or key.startswith("resources:") or req.caller.may(Rule.DETAILS)
    }


def _view(req: Request, kind: VolumeType) -> Json:
    shown = {"id": kind.id, "name": kind.name, "description": kind.description, "extra_specs": _specs(req, kind)}
    return shown | dict.fromkeys(_PUBLIC, kind.tenants is None)
