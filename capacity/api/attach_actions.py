"""The actions by which a host takes a volume: reserve, initialize_connection and attach; and their opposites.

Until `os-attach` names the holder, the reservation holds the volume and its connector.
"""

from typing import Any

from capacity.api import connections, volume_views, wire
from capacity.api.wire import Json, Request, Resource
from capacity.errors import CapacityError, Conflict, InvalidRequest, NotFound, VolumeInUse
from capacity.model import Attachment, Volume
from capacity.model.volume import RESERVED


class AttachActions(Resource):
    def reserve(self, req: Request, volume: Volume, fields: Json) -> None:
        try:
            self.manager.reserve_volume(volume, tenant=volume.tenant)
        except (Conflict, VolumeInUse) as error:
            # As Cinder's clients expect.
            raise InvalidRequest(str(error), public=error.public) from None

    def unreserve(self, req: Request, volume: Volume, fields: Json) -> None:
        self.manager.unreserve_volume(volume, tenant=volume.tenant)

    def connect(self, req: Request, volume: Volume, fields: Json) -> Json:
        connector = wire.mapping("the connector", fields.get("connector"))
        holder = _holder_for(self.manager.list_attachments(volume), connector)
        self._attach(volume, holder, host=connector.get("host"), connector=connector)
        try:
            info = self.manager.connection_info(volume, holder=holder, tenant=volume.tenant)
        except CapacityError:
            if holder not in volume.attachments:
                self.manager.detach_volume(volume, holder)
            raise
        return {"connection_info": connections.in_cinders_form(volume, info)}

    def disconnect(self, req: Request, volume: Volume, fields: Json) -> None:
        connector = wire.mapping("the connector", fields.get("connector"))
        holders = [each.holder for each in self.manager.list_attachments(volume) if each.connector == connector]
        if RESERVED in holders:
            self.manager.detach_volume(volume, RESERVED, tenant=volume.tenant)
        # Where two on one host share the mapping, nothing says which has let go, so it stays until both detach.
        elif len(holders) == 1:
            self.manager.disconnect_volume(volume, holders[0], tenant=volume.tenant)

    def attach(self, req: Request, volume: Volume, fields: Json) -> None:
        wire.only("os-attach", fields, ("instance_uuid", "host_name", "mountpoint", "mode"))
        if (holder := fields.get("instance_uuid") or fields.get("host_name")) in (None, RESERVED):
            raise InvalidRequest("os-attach needs instance_uuid or host_name")
        mode = "ro" if volume.readonly else "rw"
        if fields.get("mode") not in (None, mode):
            raise InvalidRequest(f"the mode of volume {volume.id} is {mode}; os-update_readonly_flag changes that")
        self._attach(volume, holder, host=fields.get("host_name"), device=fields.get("mountpoint"), reserved=True)

    def detach(self, req: Request, volume: Volume, fields: Json) -> None:
        wire.only("a detach", fields, ("attachment_id", "connector"))
        held = self.manager.list_attachments(volume)
        if wanted := fields.get("attachment_id"):
            held = [each for each in held if volume_views.attachment_id(volume, each.holder) == wanted]
            if not held:
                raise NotFound(f"volume {volume.id} has no attachment {wanted!r:.60}")
        elif fields.get("connector"):
            held = [each for each in held if each.connector == fields["connector"]]
        if len(held) > 1:
            raise InvalidRequest(f"volume {volume.id} has several holders; give an attachment_id")
        for each in held:
            self.manager.detach_volume(volume, each.holder, tenant=volume.tenant)

    def _attach(self, volume: Volume, holder: str, **how: Any) -> None:
        self.manager.attach_volume(volume, holder, exclusive=not volume.multiattach, tenant=volume.tenant, **how)


def _holder_for(held: list[Attachment], connector: Json) -> str:
    """The reservation; or a holder that asks again, or that was attached on that host with no connector."""
    if any(each.holder == RESERVED for each in held):
        return RESERVED
    again = [each for each in held if each.connector == connector]
    waiting = [each for each in held if each.connector is None and each.host == connector.get("host", "")]
    return next((each.holder for each in (*again, *waiting)), RESERVED)
