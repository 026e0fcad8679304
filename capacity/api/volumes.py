"""Volumes."""

import uuid
from functools import partial

from falcon import Response

from capacity.api import hosts, new_volumes, records, volume_types, volume_views, wire
from capacity.api.wire import Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest, NoValidPool
from capacity.manager import VolumeManager
from capacity.manager.jobs import Jobs
from capacity.model import Volume

_FILTERS = (*records.FILTERS, "host", "availability_zone", "bootable")
_MANAGED = ("host", "ref", "name", "description", "metadata", "volume_type", "availability_zone", "bootable")


class Volumes(Resource):
    def __init__(self, manager: VolumeManager, jobs: Jobs) -> None:
        super().__init__(manager)
        self._jobs = jobs

    def on_post(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.CREATE)
        wanted = new_volumes.read(self.manager, req, req.caller.tenant)
        try:
            volume = self._create(wanted, req.caller.tenant, records.new_id(req))
        except NoValidPool:
            # The zone is checked only after a refusal, since that reads every pool.
            zone, zones = wanted.keywords["availability_zone"], hosts.zones(self.manager)
            if zone is not None and zone not in zones:
                raise InvalidRequest(f"there is no zone {zone!r}; there are: {', '.join(zones) or 'none'}") from None
            raise
        resp.status, resp.media = 202, {"volume": volume_views.changed(self.manager, req, volume)}

    def on_get(self, req: Request, resp: Response) -> None:
        resp.media = records.page(req, "volumes", Rule.GET, self._lister(req), partial(volume_views.summary, req))

    def on_get_detail(self, req: Request, resp: Response) -> None:
        view = partial(volume_views.whole, self.manager, req)
        resp.media = records.page(req, "volumes", Rule.GET, self._lister(req), view)

    def on_get_one(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = records.volume(self.manager, req, volume_id, Rule.GET)
        resp.media = {"volume": volume_views.whole(self.manager, req, volume)}

    def on_put_one(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = records.volume(self.manager, req, volume_id, Rule.UPDATE)
        volume = self.manager.update_volume(volume, **records.edits(volume, req.member("volume")), tenant=volume.tenant)
        resp.media = {"volume": volume_views.changed(self.manager, req, volume)}

    def on_delete_one(self, req: Request, resp: Response, volume_id: str) -> None:
        volume = records.volume(self.manager, req, volume_id, Rule.DELETE)
        if cascade := wire.truth("cascade", req.get_param("cascade")):
            req.caller.require(Rule.DELETE_SNAPSHOT, volume.tenant)
        self.manager.delete_volume(volume, cascade=cascade, tenant=volume.tenant)
        resp.status = 202

    def on_post_manage(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.MANAGE)
        wire.only("a volume to manage", fields := req.member("volume"), _MANAGED)
        pool, *others = hosts.pools(self.manager, fields.get("host"))
        if others:
            raise InvalidRequest(f"{fields['host']} has several pools; name one, like {hosts.of_pool(pool.name)}")
        if fields.get("availability_zone") not in (None, pool.availability_zone):
            raise InvalidRequest(f"{fields['host']} is not in the zone {fields['availability_zone']!r:.60}")
        bootable = wire.truth("bootable", fields.get("bootable"))
        volume = self.manager.adopt_volume(
            pool.name,
            records.reference(fields),
            tenant=req.caller.tenant,
            volume_type=volume_types.usable(self.manager, req, fields.get("volume_type")),
            snapshots=False,
            **records.descriptive(fields),
        )
        volume = self.manager.update_volume(volume, bootable=True) if bootable else volume
        resp.status, resp.media = 202, {"volume": volume_views.whole(self.manager, req, volume)}

    def _create(self, wanted: new_volumes.CreateRequest, tenant: str, keyed_id: uuid.UUID | None) -> Volume:
        create = partial(
            self.manager.create_volume, wanted.size_gb, **records.descriptive(wanted.fields), **wanted.keywords
        )
        if not wanted.has_source:
            return create(volume_id=keyed_id)
        new_id = str(keyed_id or uuid.uuid4())
        made = self._jobs.run_until_it_copies(
            tenant, f"volume {new_id} was not created", lambda progress: create(volume_id=new_id, progress=progress)
        )
        return made or self.manager.get_volume(new_id)

    def _lister(self, req: Request) -> "partial[list[Volume]]":
        query = req.query(*_FILTERS)
        if "host" in query:
            req.caller.require(Rule.DETAILS)
        return partial(
            self.manager.list_volumes,
            pool=hosts.our_name(self.manager, query["host"]) if "host" in query else None,
            availability_zone=query.get("availability_zone"),
            bootable=wire.truth("bootable", query["bootable"]) if "bootable" in query else None,
        )
