"""Measured load, as collectors give it and the planner reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

#: The metrics that come from the pools' own reports. Every other one needs a collector.
SPACE_METRICS = ("provisioned", "allocated")


@dataclass(frozen=True, slots=True)
class Load:
    """One metric, all in one unit. Leave out what was not measured: it is never taken as zero."""

    #: By pool name, with the load of volumes that are not ours.
    pools: Mapping[str, float] = field(default_factory=dict)
    #: By volume id.
    volumes: Mapping[str, float] = field(default_factory=dict)
    #: What each pool can bear. For `iops` and `throughput`, a pool's own declared total stands in.
    capacities: Mapping[str, float] = field(default_factory=dict)
    #: Why there are no figures at all.
    problem: str | None = None
