"""Turns a pool's report from Cinder's driver into facts. Where the report leaves a doubt, the pool counts as fuller."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from capacity.drivers.cinder.records import Record
from capacity.drivers.rbd import report as ceph
from capacity.errors import BackendError
from capacity.model import CapacityInfo
from capacity.model.backend import digest
from capacity.units import GIB

#: Figures and settings that are the core's to work out, and what the child adds for us.
_NO_CAPABILITIES = frozenset(
    """
    allocated_capacity_gb backend_state ceph counts_snapshots filter_function free_capacity_gb full_because
    goodness_function location_info max_over_subscription_ratio pool_name provisioned_capacity_gb quota_gb
    reserved_percentage storage_id store_id thick_provisioning_support thin_provisioning_support total_capacity_gb
    total_volumes volume_backend_name
    """.split()  # noqa: SIM905
)


def gb(value: Any) -> float | None:
    """None for Cinder's `unknown` and `infinite`. Some drivers give their numbers as text."""
    try:
        return max(0.0, float(value)) if math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


def pool_id(records_id: str, storage_id: str) -> str:
    """The records are part of it, so that the ledger turns away a host that has other ones."""
    return f"cinder:{records_id}:{digest(storage_id)}"


def measure(
    stats: Mapping[str, Any], records: Sequence[Record], identity: str, conf: Any, lag_s: float
) -> CapacityInfo | BackendError:
    if stats.get("backend_state") == "down":
        return BackendError("Cinder's driver reports that this pool is down")
    thin = stats.get("thin_provisioning_support")
    thin = bool(conf.thin_provisioning) if thin is None else str(thin).lower() in ("true", "1")
    # One that is being made may or may not be in the report. The core allows for that.
    made = [each for each in records if each.state != "making"]
    volumes_gb = sum(each.size_gb for each in made if not each.origin)
    snapshots_gb = sum(each.size_gb for each in made if each.origin)
    # The child measures Ceph and LVM by itself.
    exact = "storage_id" in stats
    owed_gb: float = 0 if thin or exact else sum(each.size_gb for each in made if each.origin and not each.reserved)
    total_gb, free_gb = gb(stats.get("total_capacity_gb")), gb(stats.get("free_capacity_gb"))
    if total_gb is None or free_gb is None:
        if conf.total_capacity_gb is None:
            return BackendError("Cinder's driver reports no figures, so the section needs total_capacity_gb")
        taken_gb = volumes_gb + snapshots_gb - owed_gb
        left_gb = max(0, conf.total_capacity_gb - taken_gb)
        free_gb = left_gb if free_gb is None else min(free_gb, left_gb)
        used_gb, reported_gb = float(taken_gb), gb(volumes_gb)
    else:
        used_gb, reported_gb = max(0, total_gb - free_gb), gb(stats.get("provisioned_capacity_gb"))
    if not thin:
        if not exact:
            # An array that passes for thick may yet take space only as it is written.
            owed_gb = max(owed_gb, volumes_gb + snapshots_gb - used_gb)
        provisioned_gb = used_gb + owed_gb
    elif reported_gb is None:
        # Nothing tells our writes from other people's volumes, so all that is used may be theirs.
        provisioned_gb = volumes_gb + used_gb
    else:
        provisioned_gb = reported_gb if exact else max(reported_gb, volumes_gb)
    store_id, full_because = stats.get("store_id", identity), stats.get("full_because")
    if maps := stats.get("ceph"):
        # Our own RBD driver's name for it, so that its pools on the same disks are seen to share them.
        store_id = f"rbd:{maps['fsid']}:{ceph.store_name(maps['pool'], maps['pools'], maps['crush'])}"
        full_because = ceph.full_because(maps["pool"])
    return CapacityInfo(
        provisioned_gb=provisioned_gb,
        allocated_gb=used_gb,
        available_gb=max(0, free_gb - owed_gb),
        thin=thin,
        pool_id=identity,
        store_id=f"cinder:{conf.cinder_store}" if conf.cinder_store else store_id,
        store_aliases=[store_id] if conf.cinder_store else [],
        step_bytes=GIB,
        age_s=lag_s,
        # Cinder's drivers say so if they can.
        capabilities={"multiattach": False} | {name: v for name, v in stats.items() if name not in _NO_CAPABILITIES},
        quota_gb=stats.get("quota_gb") if maps else None,
        unbacked_gb=min(owed_gb, free_gb),
        full_because=full_because,
        omits_snapshots=thin and not stats.get("counts_snapshots"),
    )
