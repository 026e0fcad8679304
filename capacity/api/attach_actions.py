"""The actions by which a host takes a volume: reserve, initialize_connection and attach; and their opposites.

Until `os-attach` names the holder, the reservation holds the volume and its connector.
"""

from typing import Any

from capacity.api import connections, volume_views, wire
from capacity.api.wire import Json, Request, Resource
from capacity.errors import Conflict, InvalidRequest, VolumeInUse
from capacity.model import Volume, checks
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
        holder = self._holder_to_connect(volume, connector)
        self._attach(volume, holder, connector=connector)
        info = self.manager.connection_info(volume, holder=holder, tenant=volume.tenant)
        return {"connection_info": connections.in_cinders_form(volume, info)}

    def disconnect(self, req: Request, volume: Volume, fields: Json) -> None:
        connector = wire.mapping("the connector", fields.get("connector"))
        holders = [each.holder for each in self.manager.list_attachments(volume) if each.connector == connector]
        if holders == [RESERVED]:
            self.manager.detach_volume(volume, RESERVED, tenant=volume.tenant)
        else:
            # Where two on one host share the mapping, nothing says which has let go, so it stays until both detach.
            self.manager.disconnect_volume(volume, holders[0] if len(holders) == 1 else None, tenant=volume.tenant)

    def attach(self, req: Request, volume: Volume, fields: Json) -> None:
        wire.only("os-attach", fields, ("instance_uuid", "host_name", "mountpoint", "mode"))
        host = checks.optional("host_name", fields.get("host_name"))
        if (holder := fields.get("instance_uuid") or (host and volume_views.holder_for_host(host))) in (None, RESERVED):
            raise InvalidRequest("os-attach needs instance_uuid or host_name")
        mode = "ro" if volume.readonly else "rw"
        if fields.get("mode") not in (None, mode):
            raise InvalidRequest(f"the mode of volume {volume.id} is {mode}; os-update_readonly_flag changes that")
        self._attach(
            volume, holder, host=host or self._connected_host(volume), device=fields.get("mountpoint"), reserved=True
        )

    def detach(self, req: Request, volume: Volume, fields: Json) -> None:
        wire.only("a detach", fields, ("attachment_id", "connector"))
        held = self.manager.list_attachments(volume)
        if wanted := fields.get("attachment_id"):
            held = [each for each in held if volume_views.attachment_id(volume, each.holder) == wanted]
        elif fields.get("connector"):
            held = [each for each in held if each.connector == fields["connector"]]
        if len(held) > 1:
            raise InvalidRequest(f"volume {volume.id} has several holders; give an attachment_id")
        if held:
            self.manager.detach_volume(volume, held[0].holder, tenant=volume.tenant)
        else:
            # This may be the repeat of one whose unmapping failed.
            self.manager.disconnect_volume(volume, tenant=volume.tenant)

    def _holder_to_connect(self, volume: Volume, connector: Json) -> str:
        """The request names no holder, so it is found by the connector. A new one begins as the reservation."""
        held = {each.holder: each for each in self.manager.list_attachments(volume)}
        reservation = held.pop(RESERVED, None)
        connected = [each.holder for each in held.values() if each.connector == connector]
        if reservation is None:
            waiting = (h.holder for h in held.values() if h.connector is None and h.host == connector.get("host", ""))
            return next(iter([*connected, *waiting]), RESERVED)
        if reservation.connector in (None, connector):
            return RESERVED
        if connected:
            return connected[0]
        # A holder that repeated its request while the volume was reserved has left its connector on the reservation.
        if any(each.connector == reservation.connector for each in held.values()):
            self.manager.disconnect_volume(volume, RESERVED, tenant=volume.tenant)
        return RESERVED

    def _attach(self, volume: Volume, holder: str, **how: Any) -> None:
        self.manager.attach_volume(volume, holder, exclusive=not volume.multiattach, tenant=volume.tenant, **how)

    def _connected_host(self, volume: Volume) -> object:
        """Where the holder of the reservation runs, by its connector."""
        reservations = (each for each in self.manager.list_attachments(volume) if each.holder == RESERVED)
        return next((each.connector.get("host") for each in reservations if each.connector), None)
