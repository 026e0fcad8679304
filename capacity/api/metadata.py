"""The metadata of a volume or a snapshot."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from falcon import Response

from capacity.api import records, volume_views, wire
from capacity.api.wire import Json, Request
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.model import Volume


class _Kind(NamedTuple):
    find: Callable[[VolumeManager, Request, object, Rule], Volume]
    update: Callable[..., Volume]
    #: In the route.
    id_field: str
    read_rule: Rule
    write_rule: Rule


VOLUME = _Kind(records.volume, VolumeManager.update_volume, "volume_id", Rule.GET, Rule.UPDATE)
SNAPSHOT = _Kind(
    records.snapshot, VolumeManager.update_snapshot, "snapshot_id", Rule.GET_SNAPSHOT, Rule.UPDATE_SNAPSHOT
)


class Metadata:
    def __init__(self, manager: VolumeManager, kind: _Kind) -> None:
        self._manager = manager
        self._kind = kind

    def on_get(self, req: Request, resp: Response, **path: str) -> None:
        resp.media = {"metadata": volume_views.metadata(self._to_read(req, path))}

    def on_post(self, req: Request, resp: Response, **path: str) -> None:
        record = self._to_write(req, path)
        resp.media = {"metadata": self._merge(record, wire.texts("metadata", req.member("metadata")))}

    def on_put(self, req: Request, resp: Response, **path: str) -> None:
        record = self._to_write(req, path)
        resp.media = {"metadata": self._merge(record, records.replacing(record, req.member("metadata")))}

    def on_get_one(self, req: Request, resp: Response, key: str, **path: str) -> None:
        record = self._to_read(req, path)
        resp.media = {"meta": _item(record, volume_views.metadata(record), key)}

    def on_put_one(self, req: Request, resp: Response, key: str, **path: str) -> None:
        record, item = self._to_write(req, path), wire.texts("meta", req.member("meta"))
        if list(item) != [key]:
            raise InvalidRequest("meta must have one key, the same as in the path")
        self._merge(record, item)
        resp.media = {"meta": item}

    def on_delete_one(self, req: Request, resp: Response, key: str, **path: str) -> None:
        record = self._to_write(req, path)
        self._merge(record, dict.fromkeys(_item(record, dict(record.metadata), key)))

    def _to_read(self, req: Request, path: Mapping[str, str]) -> Volume:
        return self._kind.find(self._manager, req, path[self._kind.id_field], self._kind.read_rule)

    def _to_write(self, req: Request, path: Mapping[str, str]) -> Volume:
        return self._kind.find(self._manager, req, path[self._kind.id_field], self._kind.write_rule)

    def _merge(self, record: Volume, changes: Json) -> Json:
        return volume_views.metadata(self._kind.update(self._manager, record, metadata=changes, tenant=record.tenant))


def _item(record: Volume, metadata: Json, key: str) -> Json:
    if key not in metadata:
        raise NotFound(f"{record.noun} {record.id} has no metadata {key!r:.300}")
    return {key: metadata[key]}
