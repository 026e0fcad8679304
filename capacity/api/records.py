"""What the routes of volumes and of snapshots share: finding one, naming a new one, editing, and listing."""

import ast
import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from capacity.api import paging, wire
from capacity.api.wire import Json, Request
from capacity.auth.rules import Rule
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import Snapshot, Status, Volume

V = TypeVar("V", bound=Volume)

#: Cinder's word for a volume that is locked while it migrates.
STATUS_NAMES = {status: status.value for status in Status} | {Status.MOVING: "maintenance"}
FILTERS = ("name", "display_name", "status", "metadata", "all_tenants", "project_id", *paging.SORTED)

_STATUSES = {name: status for status, name in STATUS_NAMES.items()}
_MAX_KEY_CHARS = 255


def volume(manager: VolumeManager, req: Request, volume_id: object, rule: Rule) -> Volume:
    return _find(manager.get_volume, "volume", req, str(volume_id), rule)


def snapshot(manager: VolumeManager, req: Request, snapshot_id: object, rule: Rule) -> Snapshot:
    return _find(manager.get_snapshot, "snapshot", req, str(snapshot_id), rule)


def _find(get: Callable[..., V], noun: str, req: Request, its_id: str, rule: Rule) -> V:
    """By id alone: after a 404, clients search by name themselves. Another tenant's doesn't exist."""
    with suppress(NotFound, Conflict, InvalidRequest):
        found = get(its_id, tenant=req.caller.scope)
        if found.id == its_id.lower():
            req.caller.require(rule, found.tenant)
            return found
    raise NotFound(f"there is no {noun} with the id {its_id!r:.60}")


def new_id(req: Request) -> uuid.UUID | None:
    """The tenant is part of the id, so that no key can meet, and so reveal, another tenant's volume."""
    if (key := req.get_header("Idempotency-Key")) is None:
        return None
    if not 0 < len(key) <= _MAX_KEY_CHARS:
        raise InvalidRequest(f"an Idempotency-Key must have 1 to {_MAX_KEY_CHARS} characters")
    return uuid.UUID(bytes=hashlib.sha256(f"{req.caller.tenant}\0{key}".encode()).digest()[:16], version=4)


def with_plain_names(fields: Mapping[str, Any]) -> Json:
    """Cinder also takes `display_name` and `display_description`."""
    older = {"display_name": "name", "display_description": "description"}
    plain = {name: value for name, value in fields.items() if name not in older}
    return plain | {new: fields[old] for old, new in older.items() if old in fields and plain.get(new) is None}


def descriptive(fields: Json) -> Json:
    """A new volume's or snapshot's name, description and metadata, as keywords."""
    return {key: fields.get(key) for key in ("name", "description", "metadata")}


def reference(fields: Json) -> str:
    """What is to be managed: its name on the backend, or the id that it had."""
    match list(wire.texts("ref", fields.get("ref")).items()):
        case [("source-name" | "source-id", name)]:
            return name
    raise InvalidRequest('ref must be {"source-name": NAME} or {"source-id": ID}')


def edits(record: Volume, given: Json) -> Json:
    """The keywords of an update, in which null clears a text, and `metadata` replaces all."""
    fields = with_plain_names(given)
    wire.only(f"a {record.noun}'s update", fields, ("name", "description", "metadata"))
    texts = {key: "" if fields[key] is None else fields[key] for key in ("name", "description") if key in fields}
    return texts | {"metadata": None if fields.get("metadata") is None else replacing(record, fields["metadata"])}


def replacing(record: Volume, metadata: object) -> Json:
    return dict.fromkeys(record.metadata) | wire.texts("metadata", metadata)


def listed_tenant(req: Request, rule: Rule) -> str | None:
    """Whose things a list is of. None is everyone's."""
    caller = req.caller
    # Some clients add all_tenants to every search by name, so it is no error from a tenant.
    widest = caller.scope if wire.truth("all_tenants", req.get_param("all_tenants")) else caller.tenant
    tenant = req.get_param("project_id", default=widest)
    if tenant != caller.tenant:
        caller.require(Rule.ALL_TENANTS)
    # To list everyone's, the rule must hold whoever the owner is. The empty name tests that, as no tenant has it.
    caller.require(rule, tenant or "")
    return tenant


def page(req: Request, key: str, rule: Rule, fetch: Callable[..., list[V]], view: Callable[[V], Json]) -> Json:
    """`fetch` gets the keywords for FILTERS, which `req.query` must have checked."""
    query, size, tenant = with_plain_names(req.params), paging.limit(req), listed_tenant(req, rule)
    status = _STATUSES.get(query.get("status", ""))
    if "status" in query and status is None:
        return {key: []}
    found = fetch(
        tenant=tenant,
        status=status,
        name=query.get("name"),
        metadata=_metadata_filter(query["metadata"]) if "metadata" in query else None,
        sort=paging.sort(req),
        marker=query.get("marker"),
        offset=paging.offset(req),
        limit=max(size, 1),
    )
    # Cinder gives every full page a link to the next, and its tests demand that.
    return paging.page(req, key, found, size, lambda each: each.id, view, always=True)


def _metadata_filter(text: str) -> dict[str, str]:
    # The OpenStack clients send a Python literal.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return wire.texts("the metadata filter", parse(text))
    raise InvalidRequest('the metadata filter must be like {"key": "value"}')
