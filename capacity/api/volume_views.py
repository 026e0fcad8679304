"""A volume in Cinder's form. Its fields are a fixed list, so a new one of Volume reaches no tenant by itself."""

import math
import uuid
from contextlib import suppress

from capacity.api import hosts, wire
from capacity.api.records import STATUS_NAMES
from capacity.api.wire import Json, Request
from capacity.auth.principal import keystone_user
from capacity.auth.rules import Rule
from capacity.errors import NotFound
from capacity.manager import VolumeManager
from capacity.model import Attachment, Status, Volume
from capacity.model.volume import NO_TYPE, RESERVED


def summary(req: Request, volume: Volume) -> Json:
    return {"id": volume.id, "name": volume.name, "links": req.links(f"volumes/{volume.id}")}


def changed(manager: VolumeManager, req: Request, volume: Volume) -> Json:
    """The answer to a create or an update, which may have none of the `os-vol-` fields."""
    held: list[Attachment] = []
    # It may have been detached and deleted since it was read.
    with suppress(NotFound):
        held = manager.list_attachments(volume) if volume.attachments else []
    shown = summary(req, volume) | {
        "size": math.ceil(volume.size_gb),
        "status": STATUS_NAMES[volume.status],
        "description": volume.description,
        "metadata": metadata(volume),
        "volume_type": volume.volume_type or NO_TYPE,
        "availability_zone": volume.availability_zone,
        "attachments": [_attachment(req, volume, each) for each in held if each.holder != RESERVED],
        "created_at": wire.time(volume.created_at),
        "updated_at": wire.time(volume.updated_at),
        "user_id": keystone_user(volume.created_by) or volume.tenant,
        "bootable": str(volume.bootable).lower(),
        "encrypted": False,
        "multiattach": volume.multiattach,
        "consistencygroup_id": None,
        "replication_status": None,
        "snapshot_id": volume.snapshot_id,
        "source_volid": volume.source_volume_id,
    }
    if req.caller.may(Rule.DETAILS):
        moved = "success" if volume.moved_at else None
        shown["migration_status"] = "migrating" if volume.status is Status.MOVING else moved
    return shown


def whole(manager: VolumeManager, req: Request, volume: Volume) -> Json:
    shown = changed(manager, req, volume) | {"os-vol-tenant-attr:tenant_id": volume.tenant}
    if req.caller.may(Rule.DETAILS):
        shown["os-vol-host-attr:host"] = volume.pool and hosts.of_pool(volume.pool)
        shown["os-vol-mig-status-attr:migstat"] = shown["migration_status"]
        if volume.causes:
            shown["capacity:causes"] = volume.causes
    return shown


def metadata(volume: Volume) -> Json:
    """Cinder shows the read-only flag here."""
    return {**volume.metadata} | ({} if volume.readonly is None else {"readonly": str(volume.readonly)})


def attachment_id(volume: Volume, holder: str) -> str:
    return str(uuid.uuid5(uuid.UUID(volume.id), holder))


def holder_for_host(host: str) -> str:
    """A digest, because a tenant can read its volume's holders and must not learn the host's name."""
    return f"host-{uuid.uuid5(uuid.NAMESPACE_DNS, host).hex[:12]}"


def _attachment(req: Request, volume: Volume, held: Attachment) -> Json:
    is_a_host = held.holder == holder_for_host(held.host or "")
    return {
        "id": volume.id,
        "volume_id": volume.id,
        "attachment_id": attachment_id(volume, held.holder),
        "server_id": None if is_a_host else held.holder,
        "host_name": held.host if req.caller.may(Rule.ATTACH, volume.tenant) else None,
        "device": held.device,
    }
