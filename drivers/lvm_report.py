"""One reading of a volume group, and the capacity that follows from it."""

import json
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from capacity.errors import BackendError
from capacity.model import CapacityInfo
from capacity.units import MIB, to_gb

#: One command, so that all of it is read under one lock. Segment fields stay out of `lv`: they would repeat its rows.
REPORT_ARGS = (  # noqa: SIM905
    "fullreport --reportformat json --units b --nosuffix --binary"
    " --configreport vg -o vg_uuid,vg_size,vg_free,vg_extent_size,vg_missing_pv_count"
    " --configreport pv -o pv_uuid,pv_name,pv_free,pv_allocatable,pe_start"
    " --configreport lv -o lv_uuid,lv_name,lv_size,lv_tags,lv_role,lv_layout,lv_permissions,lv_active_locally"
    ",lv_device_open,lv_health_status,origin,pool_lv,data_percent,metadata_percent,lv_metadata_size"
    " --configreport seg -o lv_uuid,chunk_size,zero"
    " --configreport pvseg -o pv_uuid,lv_uuid,pvseg_start,pvseg_size"
).split()

#: Every volume that we made or adopted has this tag, and one `capacity.KEY=VALUE` for each of the core's.
MARK = "capacity"
#: A mapping takes 16 bytes, in tree nodes that may be half empty.
_METADATA_BYTES_PER_CHUNK = 32

Row = Mapping[str, str]


class LogicalVolume(NamedTuple):
    row: Row

    @property
    def name(self) -> str:
        return self.row["lv_name"]

    @property
    def size_bytes(self) -> int:
        return int(self.row["lv_size"])

    @property
    def active(self) -> bool:
        return self.row["lv_active_locally"] == "1"

    @property
    def open(self) -> bool:
        return self.row["lv_device_open"] == "1"

    @property
    def own_lvm_tags(self) -> set[str]:
        return {tag for tag in self.row["lv_tags"].split(",") if tag.partition(".")[0] == MARK}

    @property
    def tags(self) -> dict[str, str] | None:
        """None if we neither made nor adopted it."""
        if MARK not in self.own_lvm_tags:
            return None
        pairs = (tag.removeprefix(f"{MARK}.").partition("=") for tag in self.own_lvm_tags - {MARK})
        return {key: value for key, _, value in pairs}

    @property
    def allocated_bytes(self) -> int | None:
        """None for an inactive thin volume or pool."""
        if "thin" not in self.row["lv_layout"]:
            return self.size_bytes
        return _share(self.size_bytes, self.row["data_percent"]) if self.row["data_percent"] else None


class Extents(NamedTuple):
    disk: str
    start: int
    end: int


def lvm_tags(tags: Mapping[str, str]) -> set[str]:
    return {MARK, *(f"{MARK}.{key}={value}" for key, value in tags.items())}


class Group:
    def __init__(self, name: str, report_json: str) -> None:
        (report,) = json.loads(report_json)["report"]
        self.name = name
        # With compact_output in lvm.conf, empty columns are left out.
        self._rows = {kind: [defaultdict(str, row) for row in rows] for kind, rows in report.items()}
        (self.row,) = self._rows["vg"]
        self.extent_bytes = int(self.row["vg_extent_size"])
        self.volumes = {row["lv_name"]: LogicalVolume(row) for row in self._rows["lv"]}

    def thin_pools(self) -> list[str]:
        return sorted(name for name, lv in self.volumes.items() if lv.row["lv_layout"] == "thin,pool")

    def snapshots_of(self, name: str) -> list[str]:
        return sorted(lv.name for lv in self.volumes.values() if lv.row["origin"] == name)

    def free_bytes(self) -> int:
        # vg_free also counts disks that are closed to new volumes.
        return sum(int(pv["pv_free"]) for pv in self._rows["pv"] if pv["pv_allocatable"] == "1")

    def segment(self, lv: LogicalVolume) -> Row:
        return next(row for row in self._rows["seg"] if row["lv_uuid"] == lv.row["lv_uuid"])

    def extents(self, lv: LogicalVolume) -> list[Extents]:
        """Where a linear or striped volume lies on the disks."""
        disks = {pv["pv_uuid"]: pv for pv in self._rows["pv"]}
        found = []
        for part in self._rows["pvseg"]:
            if part["lv_uuid"] == lv.row["lv_uuid"]:
                disk = disks[part["pv_uuid"]]
                start = int(disk["pe_start"]) + int(part["pvseg_start"]) * self.extent_bytes
                found.append(Extents(disk["pv_name"], start, start + int(part["pvseg_size"]) * self.extent_bytes))
        return found


class Pool:
    """A volume group, or one thin pool in it."""

    def __init__(self, group: Group, thin_pool: str | None) -> None:
        self.group = group
        self.thin = group.volumes[thin_pool] if thin_pool else None
        self.label = f"{group.name}/{thin_pool}" if thin_pool else group.name
        self.id = f"lvm:{group.row['vg_uuid']}" + (f":{self.thin.row['lv_uuid']}" if self.thin else "")
        self.volumes = {name: lv for name, lv in group.volumes.items() if self._holds(lv.row)}

    def _holds(self, row: Row) -> bool:
        if self.thin:
            return row["pool_lv"] == self.thin.name
        # Not a pool, a part of another volume, a thin volume or a snapshot's store of changes.
        return "public" in row["lv_role"] and "sparse" not in row["lv_layout"] and not row["origin"]

    def require_healthy(self) -> None:
        """Raise if no volume should be made or grown here."""
        if missing := int(self.group.row["vg_missing_pv_count"]):
            raise BackendError(f"volume group {self.group.name} is missing {missing} of its disks")
        if not self.thin:
            return
        if (health := self.thin.row["lv_health_status"]) not in ("", "out_of_data"):
            raise BackendError(f"thin pool {self.label} needs repair: LVM reports {health}")
        if self.group.segment(self.thin)["zero"] != "1":
            raise BackendError(
                f"thin pool {self.label} does not zero new blocks, so a volume could show a deleted one's data: "
                f"run `lvchange --zero y {self.label}`"
            )

    def capacity(self) -> CapacityInfo:
        self.require_healthy()
        if self.thin:
            provisioned = sum(lv.size_bytes for lv in self.volumes.values())
            allocated = self.thin.allocated_bytes
            if allocated is None:
                raise BackendError(f"thin pool {self.label} can't be activated, so LVM does not know its use")
            available = min(self.thin.size_bytes - allocated, self._mappable_bytes(self.thin))
        else:
            # By extents, so that mirrors, snapshots and thin pools count for what they take.
            provisioned = allocated = int(self.group.row["vg_size"]) - int(self.group.row["vg_free"])
            available = self.group.free_bytes()
        return CapacityInfo(
            provisioned_gb=to_gb(provisioned),
            allocated_gb=to_gb(allocated),
            available_gb=to_gb(available),
            thin=self.thin is not None,
            pool_id=self.id,
            store_id=self.id,
            step_bytes=self.group.extent_bytes,
        )

    def _mappable_bytes(self, thin: LogicalVolume) -> int:
        """How much more data the pool's metadata can keep track of."""
        size = int(thin.row["lv_metadata_size"])
        # LVM makes no more volumes once only this much is left.
        floor = min(4 * MIB, size // 4)
        spare = max(0, size - _share(size, thin.row["metadata_percent"]) - floor)
        return spare // _METADATA_BYTES_PER_CHUNK * int(self.group.segment(thin)["chunk_size"])


def _share(size_bytes: int, percent: str) -> int:
    return round(size_bytes * Fraction(percent) / 100)
