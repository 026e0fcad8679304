"""The pools, under the names that Cinder gives their figures."""

import math

from falcon import Response

from capacity.api import hosts, paging, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.model import Pool, PoolStatus

_UNREPORTED = {"vendor_name": "capacity", "driver_version": "unknown", "storage_protocol": "unknown"}


class Pools(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.POOLS)
        detailed = wire.truth("detail", req.query("detail", *paging.PARAMETERS).get("detail"))
        view = _view if detailed else lambda pool: {"name": _name(pool)}
        resp.media = paging.page_of_all(req, "pools", self.manager.list_pools(), _name, view)

    def on_get_capabilities(self, req: Request, resp: Response, host: str) -> None:
        req.caller.require(Rule.POOLS)
        pool = hosts.pools(self.manager, host)[0]
        known = _view(pool)["capabilities"]
        resp.media = {
            **{key: str(known[key]) for key in (*_UNREPORTED, "volume_backend_name")},
            **dict.fromkeys(("description", "display_name", "visibility")),
            "namespace": f"OS::Storage::Capabilities::{host}",
            "pool_name": host.partition("#")[2] or None,
            "replication_targets": [],
            "properties": {},
        }

    def on_get_zones(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.GET_TYPES)
        zones = hosts.zones(self.manager).items()
        resp.media = {"availabilityZoneInfo": [{"zoneName": z, "zoneState": {"available": up}} for z, up in zones]}


def _name(pool: Pool) -> str:
    return hosts.of_pool(pool.name)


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
        "reserved_percentage": math.ceil(pool.reserved_percentage),
        "max_over_subscription_ratio": pool.max_over_subscription_ratio,
        "thin_provisioning_support": pool.thin,
        "thick_provisioning_support": not pool.thin,
        "timestamp": pool.reported_at,
        "name": pool.name,
        "state": pool.state,
        "reason": pool.reason,
        "room_gb": pool.room_gb,
        "limit_gb": pool.limit_gb,
        "physical_used_gb": pool.allocated_gb,
        "resources": pool.resources,
    }
    return {"name": _name(pool), "capabilities": {**_UNREPORTED, **pool.capabilities, **figures}}
