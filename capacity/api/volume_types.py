"""Volume types and their extra specs."""

import json
from contextlib import suppress

from falcon import Response

from capacity.api import paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import VolumeType
from capacity.scheduler.extra_specs import PROVISIONING, ZONES

_PUBLIC = ("is_public", "os-volume-type-access:is_public")


class Types(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.GET_TYPES)
        public = req.query("is_public", "all_tenants", *paging.PARAMETERS).get("is_public", "none")
        found = self.manager.list_types() if public.lower() == "none" or wire.truth("is_public", public) else []
        resp.media = paging.page_of_all(req, "volume_types", found, lambda each: each.id, lambda each: _view(req, each))

    def on_post(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        fields = _fields(req, "extra_specs")
        kind = self.manager.create_type(
            fields.get("name", ""), fields.get("extra_specs"), description=fields.get("description")
        )
        _warn(self.manager, resp, kind.id)
        resp.media = {"volume_type": _view(req, kind)}

    def on_get_default(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.GET_TYPES)
        # Clients ask here for a type of this very name too, and must not be handed another to change or delete.
        for name in filter(None, ("default", self.manager.config.conf.default_volume_type)):
            with suppress(NotFound):
                resp.media = {"volume_type": _view(req, self.manager.get_type(name))}
                return
        raise NotFound("there is no default volume type")

    def on_get_one(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = {"volume_type": _view(req, self.manager.get_type(type_id))}

    def on_put_one(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        kind, fields = self.manager.get_type(type_id), _fields(req)
        if fields.get("name") not in (None, kind.name):
            raise InvalidRequest("a volume type can't be renamed; create another")
        kind = self.manager.update_type(kind.id, description=fields.get("description"))
        resp.media = {"volume_type": _view(req, kind)}

    def on_delete_one(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        self.manager.delete_type(type_id)
        resp.status = 202


class ExtraSpecs(Resource):
    def on_get(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = {"extra_specs": _specs(req, self.manager.get_type(type_id))}

    def on_post(self, req: Request, resp: Response, type_id: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        kind = self.manager.update_type(type_id, wire.texts("extra_specs", req.member("extra_specs")))
        _warn(self.manager, resp, kind.id)
        resp.media = {"extra_specs": _specs(req, kind)}

    def on_get_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        req.caller.require(Rule.GET_TYPES)
        resp.media = self._item(req, type_id, key)

    def on_put_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        if list(item := wire.texts("the body", req.document())) != [key]:
            raise InvalidRequest("the body must have one key, the same as in the path")
        self.manager.update_type(type_id, item)
        _warn(self.manager, resp, type_id)
        resp.media = item

    def on_delete_one(self, req: Request, resp: Response, type_id: str, key: str) -> None:
        req.caller.require(Rule.MANAGE_TYPES)
        self.manager.update_type(type_id, dict.fromkeys(self._item(req, type_id, key)))
        resp.status = 202

    def _item(self, req: Request, type_id: str, key: str) -> dict[str, str]:
        if key not in (specs := _specs(req, self.manager.get_type(type_id))):
            raise NotFound(f"the volume type has no extra spec {key!r:.300}")
        return {key: specs[key]}


def _warn(manager: VolumeManager, resp: Response, type_id: str) -> None:
    """In a header, since clients check a body against Cinder's schema."""
    if problem := manager.check_type(type_id):
        resp.set_header("Warning", f"199 capacity {json.dumps(problem[:1000])}")


def _fields(req: Request, *more: str) -> Json:
    fields = req.member("volume_type")
    wire.only("a volume type", fields, ("name", "description", *_PUBLIC, *more))
    if any(fields.get(key) is not None and not wire.truth(key, fields[key]) for key in _PUBLIC):
        raise InvalidRequest("private volume types are not supported")
    return fields


def _specs(req: Request, kind: VolumeType) -> dict[str, str]:
    """A tenant reads the specs that say what its volume gets. Any other can name a pool, a backend or a vendor."""
    return {
        key: value
        for key, value in kind.extra_specs.items()
        if key in (PROVISIONING, ZONES) or key.startswith("resources:") or req.caller.may(Rule.DETAILS)
    }


def _view(req: Request, kind: VolumeType) -> Json:
    shown = {"id": kind.id, "name": kind.name, "description": kind.description, "extra_specs": _specs(req, kind)}
    return shown | dict.fromkeys(_PUBLIC, True)
