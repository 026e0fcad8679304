"""The volume group behind Cinder's LVM driver, which rounds its sizes and misses thin snapshots and open volumes."""

import json
import os
from collections.abc import Callable
from typing import Any

from .failures import Refused
from .storage import Storage, seen

_GIB = 1 << 30


class Lvm(Storage):
    kind = "lvm"

    def __init__(self, driver: Any) -> None:
        super().__init__(driver)
        # The driver gives lvm_conf_file to most of its commands, but not to lvremove.
        if os.path.isfile(path := driver.configuration.lvm_conf_file):
            os.environ["LVM_SYSTEM_DIR"] = os.path.dirname(path)

    def _report(self, program: str, columns: str) -> Any:
        group = self.driver.vg
        words = ("--reportformat", "json", "--units", "b", "--nosuffix", "-o", columns, group.vg_name)
        output, _ = group._run_lvm_command([*group.LVM_CMD_PREFIX, program, *words])
        return json.loads(output)["report"][0][program[:2]]

    def storage_id(self, pool: str) -> str:
        return self._group()[0]

    def _group(self) -> tuple[str, Any]:
        """Our own LVM driver's name for its space, and its row."""
        (group,), name = self._report("vgs", "vg_uuid,vg_size,vg_free,vg_missing_pv_count"), self.driver.vg.vg_name
        if int(group["vg_missing_pv_count"]):
            raise Refused(f"the volume group {name} lacks a disk")
        if self.driver.configuration.lvm_type != "thin":
            return f"lvm:{group['vg_uuid']}", group
        (thin,) = (row for row in self._report("lvs", "lv_name,lv_uuid") if row["lv_name"] == f"{name}-pool")
        return f"lvm:{group['vg_uuid']}:{thin['lv_uuid']}", group

    def stats(self) -> dict[str, Any]:
        # Its one pool is named after volume_backend_name, which a site may change.
        (pool,) = super().stats().values()
        pool["storage_id"], group = self._group()
        pool["store_id"] = pool["storage_id"]
        if pool["thin_provisioning_support"]:
            pool["counts_snapshots"] = True
        elif not self.driver.configuration.lvm_mirrors:
            pool["total_capacity_gb"] = int(group["vg_size"]) / _GIB
            pool["free_capacity_gb"] = int(group["vg_free"]) / _GIB
        return {"": pool}

    def listing(self) -> list[Any]:
        found = []
        for row in self._report("lvs", "lv_name,lv_size,lv_attr,origin,origin_size"):
            name, kind, is_open = row["lv_name"], row["lv_attr"][0], row["lv_attr"][5] == "o"
            escaped = name.startswith("_snapshot")
            # A thin clone has an origin too, but stands alone.
            origin = row["origin"] if kind in "sS" or escaped else None
            if kind != "t":
                size_bytes = int(row["origin_size"] if kind in "sS" else row["lv_size"])
                found.append(seen(name[escaped:], size_bytes, origin or None, "is open" if is_open else None))
        return found

    def look(self, item: Any) -> Any:
        listing, name = self.listing(), item["location"]
        snapshots = [each["name"] for each in listing if each["origin"] == name]
        return next(({**each, "snapshots": snapshots} for each in listing if each["name"] == name), None)

    def remove(self, item: Any, ours: list[str], delete: Callable[[], None]) -> None:
        if self.look(item):
            delete()
        # A thick clone that was cut short leaves this on its source, which could then never be deleted.
        leftover = f"clone-snap-{item['id']}"
        if item["source"] and self.look({"location": leftover}):
            self.driver.vg.delete(leftover)
