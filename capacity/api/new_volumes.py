"""Reads a request for a new volume, for a create and a dry run alike."""

from typing import NamedTuple

from capacity.api import records, volume_types, wire
from capacity.api.wire import Json, Request
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest
from capacity.manager import VolumeManager
from capacity.manager.inputs import CreateKeywords
from capacity.model import Snapshot, Volume

HINTS = ("OS-SCH-HNT:scheduler_hints", "os:scheduler_hints")

_FIELDS = ("size", "name", "description", "metadata", "volume_type", "availability_zone", "snapshot_id", "source_volid")
# Older clients send these, though they mean nothing in a create.
_IGNORED_FIELDS = ("status", "attach_status")
_OTHER_SOURCES = {
    "imageRef": "an image",
    "image_id": "an image",
    "source_replica": "a replica",
    "backup_id": "a backup",
}


class CreateRequest(NamedTuple):
    #: None takes the source's size.
    size_gb: int | None
    fields: Json
    keywords: CreateKeywords

    @property
    def has_source(self) -> bool:
        return "snapshot" in self.keywords or "source_volume" in self.keywords


def read(manager: VolumeManager, req: Request, tenant: str) -> CreateRequest:
    body = req.document()
    fields = records.with_plain_names(wire.mapping("the body's 'volume'", body.get("volume")))
    for name, what in _OTHER_SOURCES.items():
        if fields.get(name) is not None:
            raise InvalidRequest(f"a volume can't be created from {what} ({name}), only from a snapshot or a volume")
    wire.only("a volume", fields, (*_FIELDS, *_IGNORED_FIELDS))
    wire.only("the body", body, ("volume", *HINTS))
    hints = wire.mapping("the scheduler hints", next((body[key] for key in HINTS if body.get(key) is not None), {}))
    wire.only("the scheduler hints", hints, ("same_host", "different_host"))
    keywords = CreateKeywords(
        tenant=tenant,
        volume_type=volume_types.usable(manager, req, fields.get("volume_type")),
        availability_zone=fields.get("availability_zone"),
        same_pool_as=_volumes(hints, "same_host"),
        different_pool_from=_volumes(hints, "different_host"),
    )
    source: Volume | None = None
    if fields.get("snapshot_id") is not None:
        source = keywords["snapshot"] = records.snapshot(manager, req, fields["snapshot_id"], Rule.GET_SNAPSHOT)
    if fields.get("source_volid") is not None:
        source = keywords["source_volume"] = records.volume(manager, req, fields["source_volid"], Rule.GET)
    if source and not keywords["volume_type"]:
        typed = manager.get_volume(source.volume_id) if isinstance(source, Snapshot) else source
        if typed.volume_type and not volume_types.is_open(req, manager.get_type(typed.volume_type)):
            raise InvalidRequest(f"its source's type, {typed.volume_type}, is private; give another volume_type")
    if source and source.tenant != tenant:
        # A copy gives away the source's data, so the right to see the source is not enough.
        req.caller.require(Rule.CREATE, source.tenant)
        keywords.update({"tenant": None, "for_tenant": tenant})
    size_gb = None if source and fields.get("size") is None else wire.whole("size", fields.get("size"))
    return CreateRequest(size_gb, fields, keywords)


def _volumes(hints: Json, name: str) -> list[object]:
    given = hints.get(name)
    return given if isinstance(given, list) else [] if given is None else [given]
