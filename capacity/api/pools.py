"""The pools, under the names that Cinder gives their figures."""

from falcon import Response

from capacity.api import paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.model import Pool, PoolStatus

_UNREPORTED = {"vendor_name": "capacity", "driver_version": "unknown", "storage_protocol": "unknown"}


class Pools(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.POOLS)
        detailed = wire.truth("detail", req.query("detail", *paging.PARAMETERS).get("detail"))
        view = _view if detailed else lambda pool: {"name": pool.name}
        resp.media = paging.page_of_all(req, "pools", self.manager.list_pools(), lambda pool: pool.name, view)


def _view(pool: Pool) -> Json:
    figures = {
        "volume_backend_name": pool.volume_backend_name,
        "availability_zone": pool.availability_zone,
        "backend_state": "up" if pool.state is PoolStatus.UP else "down",
        "total_capacity_gb": pool.total_gb,
        "free_capacity_gb": pool.available_gb,
        "provisioned_capacity_gb": pool.provisioned_gb,
        # Cinder means by this what the scheduler has given out, and has no word for what is written.
        "allocated_capacity_gb": pool.claimed_gb,
        "total_volumes": pool.volume_count,
        "reserved_percentage": pool.reserved_percentage,
        "max_over_subscription_ratio": pool.max_over_subscription_ratio,
        "thin_provisioning_support": pool.thin,
        "thick_provisioning_support": not pool.thin,
        "timestamp": pool.reported_at,
        "state": pool.state,
        "reason": pool.reason,
        "room_gb": pool.room_gb,
        "limit_gb": pool.limit_gb,
        "physical_used_gb": pool.allocated_gb,
        "resources": pool.resources,
    }
    return {"name": pool.name, "capabilities": {**_UNREPORTED, **pool.capabilities, **figures}}
