"""Snapshots."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from falcon import Response

from capacity.api import records, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.manager.jobs import Jobs
from capacity.model import Snapshot, Status

_FIELDS = ("volume_id", "name", "description", "metadata")
_ACTIONS = {"os-force_delete": Rule.DELETE_SNAPSHOT, "os-unmanage": Rule.MANAGE}


class Snapshots(Resource):
    def __init__(self, manager: VolumeManager, jobs: Jobs) -> None:
        super().__init__(manager)
        self._jobs = jobs

    def on_post(self, req: Request, resp: Response) -> None:
        fields = records.with_plain_names(req.member("snapshot"))
        wire.only("a snapshot", fields, (*_FIELDS, "force"))
        volume = records.volume(self.manager, req, fields.get("volume_id"), Rule.CREATE_SNAPSHOT)
        if not wire.truth("force", fields.get("force")) and volume.attachments:
            raise InvalidRequest(f"volume {volume.id} is attached; with force, its snapshot is as after a power cut")
        new_id = str(records.new_id(req) or uuid.uuid4())
        take = partial(self.manager.create_snapshot, volume, snapshot_id=new_id, tenant=volume.tenant)
        made = self._jobs.run_until_it_copies(
            volume.tenant,
            f"snapshot {new_id} was not taken",
            lambda progress: take(progress=progress, **records.descriptive(fields)),
        )
        resp.status, resp.media = 202, {"snapshot": _summary(made or self.manager.get_snapshot(new_id))}

    def on_get(self, req: Request, resp: Response) -> None:
        resp.media = self._page(req, _summary)

    def on_get_detail(self, req: Request, resp: Response) -> None:
        resp.media = self._page(req, _whole)

    def on_get_one(self, req: Request, resp: Response, snapshot_id: str) -> None:
        resp.media = {"snapshot": _whole(records.snapshot(self.manager, req, snapshot_id, Rule.GET_SNAPSHOT))}

    def on_put_one(self, req: Request, resp: Response, snapshot_id: str) -> None:
        snapshot = records.snapshot(self.manager, req, snapshot_id, Rule.UPDATE_SNAPSHOT)
        edits = records.edits(snapshot, req.member("snapshot"))
        resp.media = {"snapshot": _summary(self.manager.update_snapshot(snapshot, **edits, tenant=snapshot.tenant))}

    def on_delete_one(self, req: Request, resp: Response, snapshot_id: str) -> None:
        snapshot = records.snapshot(self.manager, req, snapshot_id, Rule.DELETE_SNAPSHOT)
        self.manager.delete_snapshot(snapshot, tenant=snapshot.tenant)
        resp.status = 202

    def on_post_action(self, req: Request, resp: Response, snapshot_id: str) -> None:
        name, _ = req.action(_ACTIONS)
        snapshot = records.snapshot(self.manager, req, snapshot_id, _ACTIONS[name])
        act = self.manager.forget_volume if name == "os-unmanage" else self.manager.delete_snapshot
        act(snapshot, tenant=snapshot.tenant)
        resp.status = 202

    def on_post_manage(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.MANAGE)
        wire.only("a snapshot to manage", fields := req.member("snapshot"), (*_FIELDS, "ref"))
        volume = records.volume(self.manager, req, fields.get("volume_id"), Rule.MANAGE)
        snapshot = self.manager.adopt_snapshot(volume, records.reference(fields), **records.descriptive(fields))
        resp.status, resp.media = 202, {"snapshot": _summary(snapshot)}

    def _page(self, req: Request, view: Callable[[Snapshot], Json]) -> Json:
        volume_id = req.query(*records.FILTERS, "volume_id").get("volume_id")

        def fetch(**filters: Any) -> list[Snapshot]:
            try:
                return self.manager.list_snapshots(volume_id, **filters)
            except NotFound:
                return []

        return records.page(req, "snapshots", Rule.GET_SNAPSHOT, fetch, view)


def _summary(snapshot: Snapshot) -> Json:
    return {
        "id": snapshot.id,
        "name": snapshot.name,
        "description": snapshot.description,
        "metadata": snapshot.metadata,
        "volume_id": snapshot.volume_id,
        "size": math.ceil(snapshot.size_gb),
        "status": records.STATUS_NAMES[snapshot.status],
        "created_at": wire.time(snapshot.created_at),
        "updated_at": wire.time(snapshot.updated_at),
    }


def _whole(snapshot: Snapshot) -> Json:
    unfinished = snapshot.status in (Status.CREATING, Status.ERROR)
    return _summary(snapshot) | {
        "os-extended-snapshot-attributes:project_id": snapshot.tenant,
        "os-extended-snapshot-attributes:progress": "0%" if unfinished else "100%",
    }
