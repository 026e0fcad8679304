"""Reads a request for a new volume, for a create and a dry run alike."""

from typing import NamedTuple

from capacity.api import wire
from capacity.api.wire import Json
from capacity.errors import InvalidRequest
from capacity.manager.inputs import PlacementKeywords

HINTS = ("OS-SCH-HNT:scheduler_hints", "os:scheduler_hints")

# Older clients send the last two, which say nothing.
_FIELDS = ("size", "name", "description", "metadata", "volume_type", "availability_zone", "status", "attach_status")
_SOURCES = {
    "imageRef": "an image",
    "image_id": "an image",
    "snapshot_id": "a snapshot",
    "source_volid": "another volume",
    "source_replica": "a replica",
    "backup_id": "a backup",
}


class Wanted(NamedTuple):
    size_gb: int
    fields: Json
    placement: PlacementKeywords


def read(body: Json, tenant: str) -> Wanted:
    fields = wire.mapping("the body's 'volume'", body.get("volume"))
    for name, source in _SOURCES.items():
        if fields.get(name) is not None:
            raise InvalidRequest(f"a volume can't be created from {source} ({name}): only empty ones are supported")
    wire.only("a volume", fields, _FIELDS)
    wire.only("the body", body, ("volume", *HINTS))
    hints = wire.mapping("the scheduler hints", next((body[key] for key in HINTS if body.get(key) is not None), {}))
    wire.only("the scheduler hints", hints, ("same_host", "different_host"))
    placement = PlacementKeywords(
        tenant=tenant,
        volume_type=fields.get("volume_type"),
        availability_zone=fields.get("availability_zone"),
        same_pool_as=_volumes(hints, "same_host"),
        different_pool_from=_volumes(hints, "different_host"),
    )
    return Wanted(wire.whole("size", fields.get("size")), fields, placement)


def _volumes(hints: Json, name: str) -> list[object]:
    given = hints.get(name)
    return given if isinstance(given, list) else [] if given is None else [given]
