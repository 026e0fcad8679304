"""The capacity of a Ceph pool, or of one namespace in it."""

from contextlib import suppress
from typing import Any, NamedTuple

from capacity.drivers.rbd import snapshots
from capacity.drivers.rbd.client import Client
from capacity.errors import AccessDenied, BackendError, OutcomeUnknown
from capacity.model import CapacityInfo
from capacity.units import MIB, to_gb

#: Set in a namespace that is a backend of its own, so that a backend on the whole pool doesn't count it as well.
BACKEND_FLAG = "capacity.backend"
_REPLICATED = 1
_OBJECT_BYTES = 4 * MIB
# An allowance for headers and directories, which in a nearly empty pool outnumber the objects with data.
_DATALESS_OBJECTS = 32


class _Share(NamedTuple):
    provisioned_bytes: int
    allocated_bytes: int
    #: How much of the Ceph pool's quota the other namespaces take.
    others_bytes: int


def is_full(pool: Any) -> bool:
    return not {"full", "full_quota"}.isdisjoint(pool["flags_names"].split(","))


def require_room(pool: Any) -> None:
    # Ceph doesn't refuse a write to a full pool: it lets it wait.
    if is_full(pool):
        raise BackendError(str(full_because(pool)))


def require_running(osd_map: Any) -> None:
    if {"pauserd", "pausewr"} & set(osd_map["flags"].split(",")):
        raise BackendError("the Ceph cluster is paused, and every call would wait for `ceph osd unpause`")


def require_replicated(pool: Any) -> None:
    if pool["type"] != _REPLICATED:
        raise BackendError(f"Ceph pool {pool['pool_name']} is erasure-coded, and can't hold an image's header")


def full_because(pool: Any) -> str | None:
    name = f"Ceph pool {pool['pool_name']}"
    if is_full(pool):
        return f"{name} is full, or has reached its quota"
    if pool["tiers"] or pool["tier_of"] >= 0:
        return f"{name} is part of a cache tier, so its figures lack some of its data"
    if "pool_snaps" in pool["flags_names"].split(","):
        return f"{name} has been given pool snapshots, after which RBD can make no image there"
    return None


def _quota_bytes(pool: Any) -> int | None:
    by_objects = pool["quota_max_objects"] and max(1, (pool["quota_max_objects"] - _DATALESS_OBJECTS) * _OBJECT_BYTES)
    return min(filter(None, (pool["quota_max_bytes"], by_objects)), default=None)


def measure(client: Client, lag_s: float) -> CapacityInfo:
    osd_map = client.ceph("osd", "dump")
    pool = client.find_pool(osd_map)
    require_running(osd_map)
    require_replicated(pool)
    _require_manager(client)
    stats = next((each["stats"] for each in client.ceph("df", "detail")["pools"] if each["id"] == pool["pool"]), None)
    if stats is None:
        raise BackendError(f"Ceph has no figures for pool {client.pool} yet")
    own = client.rbd_json("pool", "stats")
    has_snapshots = own["images"]["snap_count"] + own["trash"]["snap_count"] > 0
    share = _share(client, stats, _in_images(own) + (snapshots.kept_bytes(client) if has_snapshots else 0))
    # max_avail grows while replicas are missing, though they will be made again.
    available = min(stats["max_avail"], stats["avail_raw"] // pool["size"])
    # Images without data are still promised; what is stored beyond all promises belongs to no image.
    # With snapshots, only the core knows all the promises.
    allocated = share.allocated_bytes if has_snapshots else min(share.allocated_bytes, share.provisioned_bytes)
    quota = None
    if is_full(pool):
        quota = allocated
    elif limit := _quota_bytes(pool):
        quota = max(0, limit - share.others_bytes - (share.allocated_bytes - allocated))
    return CapacityInfo(
        provisioned_gb=to_gb(share.provisioned_bytes),
        allocated_gb=to_gb(allocated),
        available_gb=to_gb(available),
        quota_gb=None if quota is None else to_gb(quota),
        thin=True,
        pool_id=client.pool_id(osd_map),
        store_id=f"rbd:{osd_map['fsid']}:{store_name(pool, osd_map['pools'], client.ceph('osd', 'crush', 'dump'))}",
        age_s=lag_s,
        capabilities={"shared": True},
        full_because=full_because(pool),
        omits_snapshots=True,
    )


def _require_manager(client: Client) -> None:
    """`ceph df` repeats its last figures for as long as no manager runs, so one must answer."""
    try:
        # A refusal is an answer too.
        with suppress(AccessDenied):
            client.ceph("pg", "stat")
    except OutcomeUnknown as error:
        raise OutcomeUnknown(f"no Ceph manager answers, so the cluster's figures are old: {error}") from error


def _share(client: Client, stats: Any, provisioned_bytes: int) -> _Share:
    """Ceph measures what is stored only by pool, and what is provisioned only by namespace."""
    stored_bytes = stats["stored"]
    try:
        names = {"", *(each["name"] for each in client.at("").rbd_json("namespace", "list"))} - {client.namespace}
        others = {name: size for name in sorted(names) if (size := _provisioned_bytes(client.at(name)))}
    except AccessDenied:
        # This user sees only its own namespace.
        allocated_bytes = _stored_bytes(client, stats)
        return _Share(provisioned_bytes, allocated_bytes, stored_bytes - allocated_bytes)
    if client.namespace:
        allocated_bytes = _stored_bytes(client, stats) if others else stored_bytes
    else:
        for name in [name for name in others if not client.at(name).has_object(BACKEND_FLAG)]:
            provisioned_bytes += others.pop(name)
        allocated_bytes = max(0, stored_bytes - sum(_stored_bytes(client.at(name), stats) for name in others))
    return _Share(provisioned_bytes, allocated_bytes, max(sum(others.values()), stored_bytes - allocated_bytes))


def _provisioned_bytes(client: Client) -> int:
    return _in_images(client.rbd_json("pool", "stats"))


def _in_images(stats: Any) -> int:
    return int(stats["images"]["provisioned_bytes"] + stats["trash"]["provisioned_bytes"])


def _stored_bytes(client: Client, stats: Any) -> int:
    """A namespace's part of what the pool stores.

    `rbd du` counts a partly written object as whole, which would count unwritten space as allocated. So it is used
    only to find the namespace's share of the pool's objects.
    """
    used = int(client.rbd_json_all_images("du").get("total_used_size", 0))
    used_by_all = max(1, used, (stats["objects"] - _DATALESS_OBJECTS) * _OBJECT_BYTES)
    return int(min(used, stats["stored"] * used // used_by_all))


def store_name(pool: Any, pools: list[Any], crush: Any) -> str:
    """The same name for all pools of images that share a disk, directly or through another such pool."""
    children = {bucket["id"]: [item["id"] for item in bucket["items"]] for bucket in crush["buckets"]}

    def disks(item: int) -> set[int]:
        return {item} if item >= 0 else {disk for child in children[item] for disk in disks(child)}

    def roots(of: Any) -> dict[str, set[int]]:
        (rule,) = (rule for rule in crush["rules"] if rule["rule_id"] == of["crush_rule"])
        return {step["item_name"]: disks(step["item"]) for step in rule["steps"] if step["op"] == "take"}

    # Ceph's own small pools span every disk, and would make all stores one.
    for_images = (each for each in pools if "rbd" in (each["application_metadata"] or ["rbd"]))
    rules = [roots(each) for each in {each["crush_rule"]: each for each in for_images}.values()]
    store = roots(pool)
    for _ in rules:
        reached = set().union(*store.values())
        for rule in rules:
            if any(reached & each for each in rule.values()):
                store |= rule
    return min(store)
