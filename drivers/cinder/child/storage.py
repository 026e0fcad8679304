"""What can be learnt of a driver's storage. For most drivers that is only what they report and list."""

from collections.abc import Callable
from typing import Any

from . import masking
from .failures import Refused

_GIB = 1 << 30
_MAX_LISTED = 1_000_000
#: What we add to a report. A vendor's key of the same name must not pass for one of them.
_OUR_KEYS = ("ceph", "counts_snapshots", "full_because", "quota_gb", "shared", "storage_id", "store_id")


def seen(name: str, size_bytes: int, origin: str | None = None, busy: str | None = None, **more: Any) -> Any:
    """`busy` says who uses it. A look at one volume may add `snapshots`, with their names."""
    return {"name": name, "size_bytes": size_bytes, "origin": origin, "busy": busy, **more}


def of(driver: Any) -> "Storage":
    """To be called before the driver is set up."""
    modules = [cls.__module__ for cls in type(driver).__mro__]
    if "cinder.volume.drivers.rbd" in modules:
        from .ceph import Ceph

        return Ceph(driver)
    if "cinder.volume.drivers.lvm" in modules:
        from .lvm import Lvm

        return Lvm(driver)
    return Spdk(driver) if "cinder.volume.drivers.spdk" in modules else Storage(driver)


class Storage:
    """A vendor's listing proves that a volume is there, but never that one isn't: it may omit or rename some."""

    kind = "other"

    def __init__(self, driver: Any) -> None:
        self.driver = driver

    def stats(self) -> dict[str, Any]:
        """Each pool's report, by its name; "" for a driver that has no pools."""
        report = dict(self.driver.get_volume_stats(refresh=True) or {})
        pools = report.pop("pools", None)
        if report.get("backend_state") == "down" or pools == [] or not (report or pools):
            raise Refused("Cinder's driver reports that its storage is down, or has no pool")
        named = {"": report} if pools is None else {pool["pool_name"]: {**report, **pool} for pool in pools}
        return {
            key: {name: value for name, value in pool.items() if _is_plain(name, value)} for key, pool in named.items()
        }

    def storage_id(self, pool: str) -> str:
        """As in the pool's report, or its name where that has none."""
        found = self.stats().get(pool)
        if found is None or found.get("backend_state") == "down":
            raise Refused(f"Cinder's driver reports no working pool {pool!r}")
        return pool

    def listing(self) -> list[Any]:
        try:
            entries = self.driver.get_manageable_volumes([], None, _MAX_LISTED, 0, ["reference"], ["asc"])
        except (NotImplementedError, AttributeError):
            entries = []
        if not entries:
            # A driver that can't list says nothing without asking its storage, which may be down.
            self.stats()
        return [each for entry in entries or () if (each := _from_entry(entry))]

    def look(self, item: Any) -> Any:
        return next((each for each in self.listing() if each["name"] == item["location"]), None)

    def check_clone(self, source: Any) -> None:
        """Raise if a clone of it would write more than there is room for."""

    def remove(self, item: Any, ours: list[str], delete: Callable[[], None]) -> None:
        delete()

    def keeps(self, name: str) -> bool:
        """Whether a deleted volume still takes its space, as the parent of a clone."""
        return False


class Spdk(Storage):
    def stats(self) -> dict[str, Any]:
        pools = super().stats()
        first, *others = pools
        for key in others:
            pools[key]["full_because"] = f"Cinder's SPDK driver ignores the pool, and would put a volume in {first}"
        return pools

    def remove(self, item: Any, ours: list[str], delete: Callable[[], None]) -> None:
        delete()
        if item["source"] and item["state"] == "making":
            # A clone that was cut short leaves this, and the driver would then take it for the source.
            call = self.driver._rpc_call
            names = {
                alias.partition("/")[2]: each["name"] for each in call("bdev_get_bdevs") for alias in each["aliases"]
            }
            if leftover := names.get(f"snp-{item['source']}"):
                if source := names.get(item["source"]):
                    call("bdev_lvol_inflate", {"name": source})
                call("bdev_lvol_delete", {"name": leftover})


def _is_plain(name: str, value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    if (
        name in _OUR_KEYS
        or masking.SECRET_NAME.match(name)
        or not all(isinstance(each, str | int | float) for each in values)
    ):
        return False
    return not any(masking.has_option(each) for each in values if isinstance(each, str))


def _from_entry(entry: Any) -> Any:
    reference = entry["reference"]
    if not (name := reference.get("source-name") or reference.get("name")):
        return None
    reason = None if entry.get("safe_to_manage", True) else str(entry.get("reason_not_safe") or "no reason given")
    busy = f"is not free, says its driver: {masking.masked(reason)}" if reason and "managed" not in reason else None
    return seen(name, round(float(entry["size"]) * _GIB), busy=busy)
