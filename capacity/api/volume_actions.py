"""What is posted to a volume's /action."""

from falcon import HTTPTooManyRequests, Response

from capacity.api import volumes, wire
from capacity.api.wire import Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest
from capacity.manager import VolumeManager
from capacity.manager.jobs import MAX_JOBS, Jobs, TooManyJobs
from capacity.model import Volume


class VolumeActions(Resource):
    def __init__(self, manager: VolumeManager, jobs: Jobs) -> None:
        super().__init__(manager)
        self._jobs = jobs
        self._actions = {
            "os-extend": (Rule.EXTEND, self._extend),
            "os-migrate_volume": (Rule.MIGRATE, self._migrate),
            "os-force_delete": (Rule.DELETE, self._delete),
        }

    def on_post(self, req: Request, resp: Response, volume_id: str) -> None:
        body = req.document()
        if len(body) != 1 or not body.keys() <= self._actions.keys():
            raise InvalidRequest(f"{list(body)!r:.80} is not supported; give one action of {', '.join(self._actions)}")
        ((name, arguments),) = body.items()
        rule, act = self._actions[name]
        act(volumes.find(self.manager, req, volume_id, rule), arguments)
        resp.status = 202

    def _extend(self, volume: Volume, arguments: object) -> None:
        size_gb = wire.whole("new_size", wire.mapping("os-extend", arguments).get("new_size"))
        self.manager.extend_volume(volume, size_gb, tenant=volume.tenant)

    def _migrate(self, volume: Volume, arguments: object) -> None:
        fields = wire.mapping("os-migrate_volume", arguments)
        # Every move is copied by this host, and locks the volume.
        wire.only("os-migrate_volume", fields, ("host", "assume_idle", "force_host_copy", "lock_volume"))
        pool, assume_idle = fields.get("host"), wire.truth("assume_idle", fields.get("assume_idle"))
        try:
            self._jobs.start_move(volume, pool, assume_idle)
        except TooManyJobs:
            text = f"This service is already making {MAX_JOBS} moves. Try again when one has ended."
            raise HTTPTooManyRequests(description=text, retry_after=30) from None

    def _delete(self, volume: Volume, _: object) -> None:
        """Nothing is forced: a plain delete already takes a volume in error, and one in use must stay."""
        self.manager.delete_volume(volume, tenant=volume.tenant)
