"""The backends, as Cinder's volume services and hosts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from falcon import Response

from capacity.api import hosts, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest, NotFound
from capacity.model import Pool, PoolStatus
from capacity.model.pool import backend_of

BINARY = "cinder-volume"


class Services(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        query = req.query("host", "binary")
        found = [
            _service(name, pools)
            for name, pools in self._backends(req).items()
            if query.get("host", name) in (name, name.partition("@")[0]) and query.get("binary", BINARY) == BINARY
        ]
        resp.media = {"services": found}

    def on_put_one(self, req: Request, resp: Response, action: str) -> None:
        backends = self._backends(req)
        if action not in ("enable", "disable"):
            raise InvalidRequest(f"{action!r:.40} is not supported; a service takes enable and disable, with no reason")
        wire.only("a service", fields := req.document(), ("host", "binary"))
        if fields.get("binary") != BINARY or not isinstance(host := fields.get("host"), str) or host not in backends:
            raise NotFound("there is no such service; /os-services lists them")
        for pool in backends[host]:
            (self.manager.enable_pool if action == "enable" else self.manager.disable_pool)(pool.name)
        answer = {
            "host": host,
            "binary": BINARY,
            "service": "",
            "status": f"{action}d",
            "disabled": action == "disable",
        }
        resp.media = answer | ({"disabled_reason": None} if action == "enable" else {})

    def on_get_hosts(self, req: Request, resp: Response) -> None:
        zone = req.query("zone").get("zone")
        services = (_service(name, pools) for name, pools in self._backends(req).items())
        resp.media = {"hosts": [_host(each) for each in services if zone in (None, each["zone"])]}

    def on_get_host(self, req: Request, resp: Response, host: str) -> None:
        """What each tenant has on it."""
        if not (pools := self._backends(req).get(host)):
            raise NotFound(f"there is no host {host!r:.300}")
        names, counts = {pool.name for pool in pools}, defaultdict[str, Counter[str]](Counter, {"(total)": Counter()})
        volumes = self.manager.list_volumes(pool=backend_of(pools[0].name))
        for each in (each for each in (*volumes, *self.manager.list_snapshots()) if each.pool in names):
            for tenant in ("(total)", each.tenant):
                counts[tenant].update({f"{each.noun}_count": 1, f"total_{each.noun}_gb": math.ceil(each.size_gb)})
        keys = ("volume_count", "total_volume_gb", "snapshot_count", "total_snapshot_gb")
        shown = ({"host": host, "project": who, **{k: str(its[k]) for k in keys}} for who, its in counts.items())
        resp.media = {"host": [{"resource": each} for each in shown]}

    def _backends(self, req: Request) -> dict[str, list[Pool]]:
        req.caller.require(Rule.SERVICES)
        found: dict[str, list[Pool]] = {}
        for pool in self.manager.list_pools(wait=False):
            found.setdefault(hosts.of_backend(pool.name), []).append(pool)
        return found


def _service(name: str, pools: Sequence[Pool]) -> Json:
    times = [time for pool in pools if (time := pool.reported_at or pool.down_since)]
    return {
        "binary": BINARY,
        "host": name,
        "zone": pools[0].availability_zone or "",
        "state": "down" if all(pool.reason for pool in pools) else "up",
        "status": "disabled" if all(pool.state is PoolStatus.DISABLED for pool in pools) else "enabled",
        "disabled_reason": None,
        "updated_at": wire.time(max(times)) if times else None,
    }


def _host(service: Json) -> Json:
    return {
        "host_name": service["host"],
        "service": BINARY,
        "zone": service["zone"],
        "service-status": "available" if service["state"] == "up" else "unavailable",
        "service-state": service["status"],
        "last-update": service["updated_at"],
    }
