"""Watcher's workload_stabilization. It evens out hosts' memory, so a pool is a host and a volume an instance."""

import random
import uuid
from types import SimpleNamespace
from typing import Any

from watcher import conf, objects

from benchmarks import workloads
from benchmarks.subjects.base import Subject

_METRIC = "instance_ram_usage"
_NO_RESERVES = {"memory_mb_reserved": 0, "disk_gb_reserved": 0, "vcpu_reserved": 0}
_NO_OVERSUBSCRIPTION = {"memory_ratio": 1, "disk_ratio": 1, "vcpu_ratio": 1}


def _id(number: int) -> str:
    return str(uuid.UUID(int=number, version=4))


class Planner(Subject):
    """Good for one plan, as the strategy changes its model."""

    def __init__(self, pools: int, volumes_each: int, seed: int) -> None:
        super().__init__()
        objects.register_all()
        conf.CONF([], project="watcher", default_config_files=[], default_config_dirs=[])
        self._layout = workloads.cluster(pools, volumes_each, seed)
        self._usage: dict[str, int] = {}
        self._strategy = self._configured()
        self._strategy._compute_model = self._model()
        self._strategy._datasource_backend = SimpleNamespace(statistic_aggregation=self._measured)
        # `retry` draws its hosts by chance.
        random.seed(seed)

    def plan(self) -> None:
        self._strategy.execute()

    def outcome(self) -> dict[str, float]:
        asked = (action["input_parameters"] for action in self._strategy.solution.actions)
        moves = [(int(a["source_node"]), int(a["destination_node"]), self._usage[a["resource_id"]]) for a in asked]
        return workloads.outcome(self._layout, moves)

    def _measured(self, resource: Any, *_: object, **__: object) -> int:
        return self._usage[resource.uuid]

    def _configured(self) -> Any:
        # Here and below, the modules need the objects to be registered.
        from watcher.common.utils import Struct
        from watcher.decision_engine.strategy.strategies import WorkloadStabilization

        strategy = WorkloadStabilization(SimpleNamespace(datasources=None), osc=object())
        defaults = {name: each["default"] for name, each in strategy.get_schema()["properties"].items()}
        chosen = {"host_choice": "retry", "metrics": [_METRIC], "thresholds": {_METRIC: workloads.THRESHOLD}}
        strategy.input_parameters = Struct(defaults | chosen)
        return strategy

    def _model(self) -> Any:
        from watcher.decision_engine.model import element, model_root

        model, room = model_root.ModelRoot(), workloads.CLUSTER_POOL_GB
        limits = {"memory": room, "disk": room, "vcpus": 64, **_NO_RESERVES, **_NO_OVERSUBSCRIPTION}
        for pool, sizes in enumerate(self._layout):
            model.add_node(element.ComputeNode(uuid=_id(pool), hostname=str(pool), **limits))
            # A host's use is in KiB, and an instance's in MiB.
            self._usage[_id(pool)] = sum(sizes) * 1024
        for pool, sizes in enumerate(self._layout):
            for size in sizes:
                volume = _id(len(self._usage))
                self._usage[volume] = size
                model.add_instance(element.Instance(uuid=volume, name=volume, memory=size, disk=size, vcpus=1))
                model.map_instance(volume, _id(pool))
        return model
