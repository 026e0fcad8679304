"""Volumes and their metadata."""

import ast
import hashlib
import json
import math
import uuid
from contextlib import suppress
from datetime import datetime

from falcon import Response

from capacity.api import paging, scheduler_hints, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import Status, Volume

#: Cinder's word for a volume that is locked while it migrates.
_STATUS_NAMES = {status: status.value for status in Status} | {Status.MOVING: "maintenance"}
_FILTERS = ("name", "status", "metadata", "all_tenants", "project_id", "host")
_MAX_KEY_CHARS = 255


class Volumes(Resource):
    def on_post(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.CREATE)
        wanted = scheduler_hints.read(req.document(), req.caller.tenant)
        volume = self.manager.create_volume(
            wanted.size_gb,
            wanted.fields.get("name"),
            description=wanted.fields.get("description"),
            metadata=wanted.fields.get("metadata"),
            volume_id=_keyed_id(req),
            **wanted.placement,
        )
        resp.status, resp.media = 202, {"volume": _view(req, volume)}

    def on_get(self, req: Request, resp: Response) -> None:
        found, size = self._list(req)
        resp.media = paging.page(req, "volumes", found, size, lambda each: each.id, lambda each: _summary(req, each))

    def on_get_detail(self, req: Request, resp: Response) -> None:
        found, size = self._list(req)
        resp.media = paging.page(req, "volumes", found, size, lambda each: each.id, lambda each: _view(req, each))

    def on_get_one(self, req: Request, resp: Response, volume_id: str) -> None:
        resp.media = {"volume": _view(req, find(self.manager, req, volume_id, Rule.GET))}

    def on_put_one(self, req: Request, resp: Response, volume_id: str) -> None:
        volume, fields = find(self.manager, req, volume_id, Rule.UPDATE), req.member("volume")
        wire.only("a volume's update", fields, ("name", "description", "metadata"))
        name, description = ("" if fields.get(key, "") is None else fields.get(key) for key in ("name", "description"))
        metadata = None if fields.get("metadata") is None else _replacing(volume, fields["metadata"])
        volume = self.manager.update_volume(
            volume, name=name, description=description, metadata=metadata, tenant=volume.tenant
        )
        resp.media = {"volume": _view(req, volume)}

    def on_delete_one(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = find(self.manager, req, volume_id, Rule.DELETE)
        cascade = wire.truth("cascade", req.get_param("cascade"))
        self.manager.delete_volume(volume, cascade=cascade, tenant=volume.tenant)
        resp.status = 202

    def _list(self, req: Request) -> tuple[list[Volume], int]:
        caller, query, size = req.caller, req.query(*_FILTERS, *paging.PARAMETERS), paging.limit(req)
        # Some clients add all_tenants to every search by name, so it is no error from a tenant.
        widest = caller.scope if wire.truth("all_tenants", query.get("all_tenants")) else caller.tenant
        tenant = query.get("project_id", widest)
        if tenant != caller.tenant:
            caller.require(Rule.ALL_TENANTS)
        # No tenant has an empty name, so only a rule that holds for anyone's volume lists everyone's.
        caller.require(Rule.GET, tenant or "")
        if "host" in query:
            caller.require(Rule.DETAILS)
        found = self.manager.list_volumes(
            tenant=tenant,
            pool=query.get("host"),
            status=_status(query["status"]) if "status" in query else None,
            name=query.get("name"),
            metadata=_metadata_filter(query["metadata"]) if "metadata" in query else None,
            limit=size + 1,
            marker=query.get("marker"),
        )
        return found, size


class Metadata(Resource):
    def on_get(self, req: Request, resp: Response, volume_id: str) -> None:
        resp.media = {"metadata": find(self.manager, req, volume_id, Rule.GET).metadata}

    def on_post(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = find(self.manager, req, volume_id, Rule.UPDATE)
        resp.media = {"metadata": self._merge(volume, wire.texts("metadata", req.member("metadata")))}

    def on_put(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = find(self.manager, req, volume_id, Rule.UPDATE)
        resp.media = {"metadata": self._merge(volume, _replacing(volume, req.member("metadata")))}

    def on_get_one(self, req: Request, resp: Response, volume_id: str, key: str) -> None:
        resp.media = {"meta": _item(find(self.manager, req, volume_id, Rule.GET), key)}

    def on_put_one(self, req: Request, resp: Response, volume_id: str, key: str) -> None:
        volume, item = find(self.manager, req, volume_id, Rule.UPDATE), wire.texts("meta", req.member("meta"))
        if list(item) != [key]:
            raise InvalidRequest("meta must have one key, the same as in the path")
        self._merge(volume, item)
        resp.media = {"meta": item}

    def on_delete_one(self, req: Request, resp: Response, volume_id: str, key: str) -> None:
        volume = find(self.manager, req, volume_id, Rule.UPDATE)
        self._merge(volume, dict.fromkeys(_item(volume, key)))

    def _merge(self, volume: Volume, changes: Json) -> Json:
        return dict(self.manager.update_volume(volume, metadata=changes, tenant=volume.tenant).metadata)


def find(manager: VolumeManager, req: Request, volume_id: str, rule: Rule) -> Volume:
    """By id alone: after a 404, clients search by name themselves. Another tenant's volume doesn't exist."""
    with suppress(NotFound, Conflict, InvalidRequest):
        volume = manager.get_volume(volume_id, tenant=req.caller.scope)
        if volume.id == volume_id.lower():
            req.caller.require(rule, volume.tenant)
            return volume
    raise NotFound(f"there is no volume with the id {volume_id!r:.60}")


def _keyed_id(req: Request) -> uuid.UUID | None:
    """The tenant is part of the id, so that no key can meet, and so reveal, another tenant's volume."""
    if (key := req.get_header("Idempotency-Key")) is None:
        return None
    if not 0 < len(key) <= _MAX_KEY_CHARS:
        raise InvalidRequest(f"an Idempotency-Key must have 1 to {_MAX_KEY_CHARS} characters")
    return uuid.UUID(bytes=hashlib.sha256(f"{req.caller.tenant}\0{key}".encode()).digest()[:16], version=4)


def _status(name: str) -> Status:
    for status, known in _STATUS_NAMES.items():
        if name == known:
            return status
    raise InvalidRequest(f"a status is one of {', '.join(_STATUS_NAMES.values())}, not {name!r:.40}")


def _metadata_filter(text: str) -> dict[str, str]:
    # The OpenStack clients send a Python literal.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return wire.texts("the metadata filter", parse(text))
    raise InvalidRequest('the metadata filter must be like {"key": "value"}')


def _replacing(volume: Volume, metadata: object) -> Json:
    return dict.fromkeys(volume.metadata) | wire.texts("metadata", metadata)


def _item(volume: Volume, key: str) -> dict[str, str]:
    if key not in volume.metadata:
        raise NotFound(f"volume {volume.id} has no metadata {key!r:.300}")
    return {key: volume.metadata[key]}


def _summary(req: Request, volume: Volume) -> Json:
    links = [{"rel": "self", "href": f"{req.root}/v3/volumes/{volume.id}"}]
    return {"id": volume.id, "name": volume.name, "links": links}


def _view(req: Request, volume: Volume) -> Json:
    """A fixed list, so that a field that is added to Volume reaches no tenant by itself."""
    shown = _summary(req, volume) | {
        "size": math.ceil(volume.size_gb),
        "status": _STATUS_NAMES[volume.status],
        "description": volume.description,
        "metadata": volume.metadata,
        "volume_type": volume.volume_type,
        "availability_zone": volume.availability_zone,
        "attachments": [_attachment(volume, holder) for holder in volume.attachments],
        "created_at": _time(volume.created_at),
        "updated_at": _time(volume.updated_at),
        "user_id": volume.tenant,
        "os-vol-tenant-attr:tenant_id": volume.tenant,
        "bootable": "false",
        "encrypted": False,
        "multiattach": False,
        "consistencygroup_id": None,
        "replication_status": None,
        "snapshot_id": volume.snapshot_id,
        "source_volid": volume.source_volume_id,
    }
    if req.caller.may(Rule.DETAILS):
        shown["os-vol-host-attr:host"] = volume.pool
        migration = "migrating" if volume.status is Status.MOVING else None
        shown["migration_status"] = shown["os-vol-mig-status-attr:migstat"] = migration
        if volume.causes:
            shown["capacity:causes"] = volume.causes
    return shown


def _attachment(volume: Volume, holder: str) -> Json:
    return {
        "id": volume.id,
        "volume_id": volume.id,
        "attachment_id": str(uuid.uuid5(uuid.UUID(volume.id), holder)),
        "server_id": holder,
        "host_name": None,
        "device": None,
    }


def _time(moment: datetime) -> str:
    """UTC with no zone, as Cinder writes it."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%f")
