"""Cinder's FilterScheduler with its default filters and weighers, fed one backend's report."""

import uuid
from collections.abc import Sequence
from typing import Any

import oslo_messaging
from cinder import context, objects, rpc
from oslo_config import cfg
from oslo_utils import timeutils

from benchmarks import workloads
from benchmarks.subjects.base import Subject

_HOST = "host@backend"
_ZONE = "nova"


def _start(folder: str) -> Any:
    """Configure Cinder, enrol one volume service, and return an admin's context."""
    objects.register_all()
    # These need the objects to be registered.
    from cinder.common import config
    from cinder.db import migration
    from cinder.volume.rpcapi import VolumeAPI

    conf = config.CONF
    conf([], project="cinder", default_config_files=[], default_config_dirs=[])
    conf.set_override("state_path", folder)
    conf.set_override("connection", f"sqlite:///{folder}/cinder.sqlite", "database")
    conf.set_override("sqlite_synchronous", False, "database")
    # The service sends no heartbeats.
    conf.set_override("service_down_time", 86400)
    # The option exists only once a transport has been made, and its default is a real broker.
    oslo_messaging.get_rpc_transport(cfg.CONF, url="fake:/")
    conf.set_override("transport_url", "fake:/")
    rpc.init(conf)
    migration.db_sync()
    admin = context.get_admin_context()
    versions = {
        "rpc_current_version": VolumeAPI.RPC_API_VERSION,
        "object_current_version": objects.base.OBJ_VERSIONS.get_current(),
    }
    kind = "cinder-volume"
    objects.Service(admin, host=_HOST, binary=kind, topic=kind, availability_zone=_ZONE, **versions).create()
    return admin


def _scheduler(pool_gb: int, used_gb: Sequence[int]) -> Any:
    from cinder.scheduler.filter_scheduler import FilterScheduler

    pools = [
        {
            "pool_name": f"p{number}",
            "total_capacity_gb": pool_gb,
            "free_capacity_gb": pool_gb - used,
            "provisioned_capacity_gb": used,
            "allocated_capacity_gb": used,
            "reserved_percentage": 0,
            "max_over_subscription_ratio": 1.0,
            "thick_provisioning_support": True,
            "thin_provisioning_support": False,
        }
        for number, used in enumerate(used_gb)
    ]
    scheduler = FilterScheduler()
    report = {"volume_backend_name": "backend", "storage_protocol": "iSCSI", "pools": pools}
    scheduler.update_service_capabilities("volume", _HOST, report, None, timeutils.utcnow())
    return scheduler


class Schedulers(Subject):
    def __init__(self, folder: str, pools: int) -> None:
        super().__init__()
        self._admin = _start(folder)
        self._scheduler = _scheduler(workloads.POOL_GB, workloads.used_gb(pools))
        assert len(list(self._scheduler.host_manager.get_all_backend_states(self._admin))) == pools

    def decide(self) -> bool:
        return self._places(self._scheduler)

    def accepted_gb(self, schedulers: int, tries: int) -> int:
        """That many schedulers have had one report of an empty, small pool, and each is asked `tries` times."""
        rivals = [_scheduler(workloads.SMALL_POOL_GB, [0]) for _ in range(schedulers)]
        return workloads.VOLUME_GB * sum(self._places(rival) for _ in range(tries) for rival in rivals)

    def _places(self, scheduler: Any) -> bool:
        volume = {"size": workloads.VOLUME_GB, "availability_zone": _ZONE}
        request = {
            "volume_id": str(uuid.uuid4()),
            "volume_properties": volume,
            "resource_properties": dict(volume),
            "volume_type": {"name": "plain", "extra_specs": {}},
        }
        # The public call goes on to update a volume's row and to message its host.
        return scheduler._schedule(self._admin, request, {}) is not None
