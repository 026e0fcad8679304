"""What is posted to a volume's /action."""

from collections.abc import Callable

from falcon import Response

from capacity.api import hosts, records, volume_types, wire
from capacity.api.attach_actions import AttachActions
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import Conflict, InvalidRequest
from capacity.manager import VolumeManager
from capacity.manager.jobs import Jobs
from capacity.model import Status, Volume
from capacity.model.volume import RESERVED
from capacity.scheduler.extra_specs import allows_multiattach


class VolumeActions(Resource):
    def __init__(self, manager: VolumeManager, jobs: Jobs) -> None:
        super().__init__(manager)
        self._jobs = jobs
        attaching = AttachActions(manager)
        #: The rule, what does it, and the status of the answer.
        self._actions: dict[str, tuple[Rule, Callable[[Request, Volume, Json], Json | None], int]] = {
            "os-extend": (Rule.EXTEND, self._extend, 202),
            "os-retype": (Rule.RETYPE, self._retype, 202),
            "os-migrate_volume": (Rule.MIGRATE, self._migrate, 202),
            "os-force_delete": (Rule.DELETE, self._delete, 202),
            "os-unmanage": (Rule.MANAGE, self._unmanage, 202),
            "os-reset_status": (Rule.RESET_STATUS, self._reset_status, 202),
            "os-set_bootable": (Rule.UPDATE, self._set_bootable, 200),
            "os-update_readonly_flag": (Rule.UPDATE, self._set_readonly, 202),
            "os-reserve": (Rule.RESERVE, attaching.reserve, 202),
            "os-unreserve": (Rule.RESERVE, attaching.unreserve, 202),
            "os-initialize_connection": (Rule.ATTACH, attaching.connect, 200),
            "os-terminate_connection": (Rule.ATTACH, attaching.disconnect, 202),
            "os-attach": (Rule.ATTACH, attaching.attach, 202),
            "os-detach": (Rule.ATTACH, attaching.detach, 202),
            "os-force_detach": (Rule.ATTACH, attaching.detach, 202),
        }

    def on_post(self, req: Request, resp: Response, volume_id: str) -> None:
        name, fields = req.action(self._actions)
        rule, act, resp.status = self._actions[name]
        resp.media = act(req, records.volume(self.manager, req, volume_id, rule), fields)

    def _extend(self, req: Request, volume: Volume, fields: Json) -> None:
        self.manager.extend_volume(volume, wire.whole("new_size", fields.get("new_size")), tenant=volume.tenant)

    def _retype(self, req: Request, volume: Volume, fields: Json) -> None:
        wire.only("os-retype", fields, ("new_type", "migration_policy"))
        if (policy := fields.get("migration_policy") or "never") not in ("never", "on-demand"):
            raise InvalidRequest(f"migration_policy is never or on-demand, not {policy!r:.40}")
        kind = volume_types.find(self.manager, req, fields.get("new_type"))
        if volume.attachments and allows_multiattach(kind.extra_specs) != volume.multiattach:
            raise Conflict(f"volume {volume.id} must be detached for a retype that changes multiattach")
        self._jobs.run_until_it_copies(
            volume.tenant,
            f"volume {volume.id} was not retyped",
            lambda progress: self.manager.retype_volume(
                volume, kind.name, move=policy == "on-demand", tenant=volume.tenant, progress=progress
            ),
        )

    def _migrate(self, req: Request, volume: Volume, fields: Json) -> None:
        # The last two change nothing: every move is copied by this host, and locks the volume.
        wire.only("os-migrate_volume", fields, ("host", "assume_idle", "force_host_copy", "lock_volume"))
        pool = None if fields.get("host") is None else hosts.our_name(self.manager, fields["host"])
        self._jobs.start_move(volume, pool, wire.truth("assume_idle", fields.get("assume_idle")))

    def _delete(self, req: Request, volume: Volume, fields: Json) -> None:
        """A forced delete only ends a reservation. Any delete takes a volume in error, and none one in use."""
        only_reserved = volume.attachments == (RESERVED,)
        if only_reserved and not (volume.protected or self.manager.list_snapshots(volume, limit=1)):
            req.caller.require(Rule.RESERVE, volume.tenant)
            self.manager.unreserve_volume(volume, tenant=volume.tenant)
        self.manager.delete_volume(volume, tenant=volume.tenant)

    def _unmanage(self, req: Request, volume: Volume, fields: Json) -> None:
        if self.manager.list_snapshots(volume, limit=1):
            raise Conflict(f"volume {volume.id} has snapshots; unmanage or delete those first")
        self.manager.forget_volume(volume, tenant=volume.tenant)

    def _reset_status(self, req: Request, volume: Volume, fields: Json) -> None:
        """A status is not stored, and can't be set. This makes the change that leads to it, or refuses."""
        wire.only("os-reset_status", fields, ("status",))
        wanted, now = fields.get("status"), records.STATUS_NAMES[volume.status]
        without_reservation = Status.IN_USE if len(volume.attachments) > 1 else Status.AVAILABLE
        if (now, wanted) == (Status.ATTACHING, without_reservation):
            self.manager.unreserve_volume(volume)
        elif (now, wanted) == (Status.AWAITING_TRANSFER, Status.AVAILABLE):
            for offer in self.manager.list_transfers(tenant=volume.tenant):
                if offer.volume_id == volume.id:
                    self.manager.delete_transfer(offer)
        elif (now, wanted) == (Status.AVAILABLE, Status.ATTACHING):
            self.manager.reserve_volume(volume)
        elif wanted != now:
            raise InvalidRequest(
                f"volume {volume.id} is {now}, and calling it {wanted!r:.40} would not make it so. "
                "os-force_detach ends an attachment, and `capacity reconcile` ends work that was interrupted"
            )

    def _set_bootable(self, req: Request, volume: Volume, fields: Json) -> None:
        self.manager.update_volume(volume, bootable=_flag(fields, "bootable"), tenant=volume.tenant)

    def _set_readonly(self, req: Request, volume: Volume, fields: Json) -> None:
        self.manager.update_volume(volume, readonly=_flag(fields, "readonly"), tenant=volume.tenant)


def _flag(fields: Json, name: str) -> bool:
    if fields.get(name) is None:
        raise InvalidRequest(f"{name} is required, as true or false")
    return wire.truth(name, fields[name])
