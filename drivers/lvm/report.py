"""One reading of a volume group, and the capacity that follows from it."""

import json
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from capacity.errors import BackendError, VolumeInUse
from capacity.model import BackendVolume, CapacityInfo
from capacity.units import MIB, round_up, to_gb

#: One command, so that all of it is read under one lock. Segment fields stay out of `lv`: they would repeat its rows.
REPORT_ARGS = (  # noqa: SIM905
    "fullreport --all --reportformat json --units b --nosuffix --binary"
    " --configreport vg -o vg_uuid,vg_seqno,vg_size,vg_free,vg_extent_size,vg_missing_pv_count,vg_permissions"
    ",vg_shared,vg_exported,vg_mda_free,max_lv,lv_count"
    " --configreport pv -o pv_uuid,pv_name,pv_free,pv_allocatable,pe_start"
    " --configreport lv -o lv_uuid,lv_name,lv_size,lv_tags,lv_role,lv_layout,lv_permissions,lv_active_locally"
    ",lv_device_open,lv_health_status,lv_check_needed,origin,pool_lv,data_lv,data_percent,metadata_percent"
    ",lv_metadata_size"
    " --configreport seg -o lv_uuid,seg_start,seg_pe_ranges,chunk_size,zero,stripes,data_stripes,data_copies"
    " --configreport pvseg -o pv_uuid,lv_uuid,pvseg_start,pvseg_size"
).split()

#: Every volume that we made or adopted has this tag, and one `capacity.KEY=VALUE` for each of the core's.
MARK = "capacity"
#: A mapping takes 16 bytes, in tree nodes that may be half empty.
_METADATA_BYTES_PER_CHUNK = 32
#: Of the group's own records: enough for one more volume, and for the renames that deleting others takes.
_SPARE_RECORD_BYTES = 4096

Row = Mapping[str, str]


class LogicalVolume(NamedTuple):
    row: Row

    @property
    def name(self) -> str:
        return self.row["lv_name"]

    @property
    def uuid(self) -> str:
        return self.row["lv_uuid"]

    @property
    def layout(self) -> set[str]:
        return set(self.row["lv_layout"].split(","))

    @property
    def roles(self) -> set[str]:
        return set(self.row["lv_role"].split(","))

    @property
    def cached(self) -> bool:
        """Its `origin` is then the hidden volume that has the data, and no sign of a snapshot."""
        return bool(self.row["origin"] and self.layout & {"cache", "writecache"})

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
        if "thin" not in self.layout:
            return self.size_bytes
        return _share(self.size_bytes, self.row["data_percent"]) if self.row["data_percent"] else None


class Extents(NamedTuple):
    disk: str
    #: From the start of the disk.
    start_bytes: int
    end_bytes: int
    #: The numbers of the extents.
    first: int
    last: int

    @property
    def size_bytes(self) -> int:
        return self.end_bytes - self.start_bytes

    @property
    def argument(self) -> str:
        return self.disk.replace(":", r"\:") + f":{self.first}-{self.last}"


def lvm_tags(tags: Mapping[str, str]) -> set[str]:
    return {MARK, *(f"{MARK}.{key}={value}" for key, value in tags.items())}


class Group:
    def __init__(self, name: str, output: str) -> None:
        # LVM prints advice among the lines of its report, and no setting stops that.
        lines = (line for line in output.splitlines() if line.lstrip().startswith(tuple('{}[]",')))
        (self._rows,) = json.loads("".join(lines))["report"]
        self.name = name
        (self.row,) = self._rows["vg"]
        #: Rises with every change to the group.
        self.version = int(self.row["vg_seqno"])
        self.extent_bytes = int(self.row["vg_extent_size"])
        self.volumes = {row["lv_name"]: LogicalVolume(row) for row in self._rows["lv"]}

    def thin_pools(self) -> list[str]:
        return sorted(name for name, lv in self.volumes.items() if lv.layout == {"thin", "pool"})

    def beneath_cache(self, lv: LogicalVolume) -> LogicalVolume:
        return self.volumes[lv.row["origin"]] if lv.cached else lv

    def snapshots_of(self, name: str) -> list[str]:
        """Not our own snapshots and clones in its thin pool, which don't depend on it."""
        data = self.beneath_cache(self.volumes[name])
        found = (lv for lv in self.volumes.values() if lv.row["origin"] in (name, data.name) and not lv.cached)
        thin_pool = data.row["pool_lv"] if "thin" in data.layout else None
        return sorted(lv.name for lv in found if lv.tags is None or lv.row["pool_lv"] != thin_pool)

    def free_bytes(self) -> int:
        # vg_free also counts disks that are closed to new volumes.
        return sum(int(pv["pv_free"]) for pv in self._rows["pv"] if pv["pv_allocatable"] == "1")

    def segment(self, lv: LogicalVolume) -> Row:
        """Its last segment, whose layout an extend continues."""
        rows: list[Row] = [row for row in self._rows["seg"] if row["lv_uuid"] == lv.uuid]
        return max(rows, key=lambda row: int(row["seg_start"]))

    def growth(self, lv: LogicalVolume, size_bytes: int) -> tuple[int, int]:
        """On how many disks a thick volume needs more space to reach this size, and how much in all."""
        data = self.beneath_cache(lv)
        segment = self.segment(data)
        disks = data_disks = int(segment["stripes"])
        if data.layout & {"mirror", "raid1", "raid10"}:
            data_disks = max(1, disks // int(segment["data_copies"]))
        elif "raid" in data.layout:
            data_disks = int(segment["data_stripes"])
        return disks, round_up(size_bytes - lv.size_bytes, data_disks * self.extent_bytes) // data_disks * disks

    def extents(self, lv: LogicalVolume) -> list[Extents]:
        """Where a linear or striped volume lies on the disks."""
        return self._extents_of(lv.uuid)

    def room_near(self, lv: LogicalVolume, stripes: int, size_bytes: int) -> list[Extents]:
        """Where LVM itself would extend it: right behind its extents, or else on its disks. Empty without room."""
        data = self.beneath_cache(lv)
        image_name = re.compile(rf"{re.escape(data.name)}_.image_\d+")
        images = [each for name, each in self.volumes.items() if image_name.fullmatch(name)]
        own = [extents for part in (data, *images) for extents in self.extents(part)]
        disks = {each.disk for each in own} & {pv["pv_name"] for pv in self._rows["pv"] if pv["pv_allocatable"] == "1"}
        free, stripe_bytes = [each for each in self._extents_of("") if each.disk in disks], size_bytes // stripes
        last = {word for part in (data, *images) for word in re.split("[ ,]", self.segment(part)["seg_pe_ranges"])}
        ends = {(each.disk, each.end_bytes) for each in own if each.argument in last}
        behind = {f.disk: f for f in free if (f.disk, f.start_bytes) in ends and f.size_bytes >= stripe_bytes}
        if len(behind) >= stripes:
            return list(behind.values())
        by_disk = [sum(each.size_bytes for each in free if each.disk == disk) for disk in disks]
        enough = (
            sum(by_disk) >= size_bytes if stripes == 1 else sum(each >= stripe_bytes for each in by_disk) >= stripes
        )
        return free if enough else []

    def are_free(self, extents: Iterable[Extents]) -> bool:
        free = self._extents_of("")
        return all(any(f.disk == e.disk and f.first <= e.first and e.last <= f.last for f in free) for e in extents)

    def _extents_of(self, lv_uuid: str) -> list[Extents]:
        disks = {pv["pv_uuid"]: pv for pv in self._rows["pv"]}
        found = []
        for part in self._rows["pvseg"]:
            if part["lv_uuid"] == lv_uuid:
                disk, first, count = disks[part["pv_uuid"]], int(part["pvseg_start"]), int(part["pvseg_size"])
                start = int(disk["pe_start"]) + first * self.extent_bytes
                end = start + count * self.extent_bytes
                found.append(Extents(disk["pv_name"], start, end, first, first + count - 1))
        return found

    def require_healthy(self) -> None:
        if missing := int(self.row["vg_missing_pv_count"]):
            raise BackendError(f"volume group {self.name} is missing {missing} of its disks")
        if self.row["vg_exported"] == "1":
            raise BackendError(f"volume group {self.name} is exported")
        if self.row["vg_permissions"] != "writeable":
            raise BackendError(f"volume group {self.name} is read-only")

    def full_because(self) -> str | None:
        row, group = self.row, f"volume group {self.name}"
        if self.shared:
            return f"{group} is shared through lvmlockd, where a volume could be open on another host unseen"
        if 0 < int(row["max_lv"]) <= int(row["lv_count"]):
            return f"{group} has the {row['max_lv']} logical volumes that it may have: see `vgchange --logicalvolume`"
        if int(row["vg_mda_free"]) < _SPARE_RECORD_BYTES:
            return f"{group} has no room in its metadata area for another logical volume"
        return None

    @property
    def shared(self) -> bool:
        return bool(self.row["vg_shared"] == "1")


class Pool:
    """A volume group, or one thin pool in it."""

    def __init__(self, group: Group, thin_pool: str | None) -> None:
        self.group = group
        self.thin = group.volumes[thin_pool] if thin_pool else None
        self.label = f"{group.name}/{thin_pool}" if thin_pool else group.name
        self.id = f"lvm:{group.row['vg_uuid']}" + (f":{self.thin.row['lv_uuid']}" if self.thin else "")
        self.volumes = {name: lv for name, lv in group.volumes.items() if self._holds(lv)}

    def _holds(self, lv: LogicalVolume) -> bool:
        data = self.group.beneath_cache(lv)
        if "public" not in lv.roles:
            return False
        if self.thin:
            return data.row["pool_lv"] == self.thin.name
        # Not a thin or VDO volume, or a snapshot's store of changes.
        return "sparse" not in data.layout and not data.row["origin"]

    def existing(self, name: str) -> LogicalVolume:
        if name not in self.volumes:
            other = " (a logical volume of another kind has that name)" if name in self.group.volumes else ""
            raise BackendError(f"{self.label} holds no volume {name}{other}")
        return self.volumes[name]

    def own(self, volume: BackendVolume, name: str | None = None) -> LogicalVolume:
        """The logical volume called `name`, by default the volume's own. Raises unless it has the volume's tags."""
        lv = self.existing(name or volume.backend_name)
        if (tags := lv.tags) is None and volume.location is not None:
            raise BackendError(f"{volume.location} has lost its tags, and was left alone: adopt it again")
        if tags is None or not volume.owns(tags):
            raise BackendError(f"{self.group.name}/{lv.name} is someone else's volume, and was left alone")
        return lv

    def require_unused(self, name: str) -> None:
        if snapshots := self.group.snapshots_of(name):
            raise VolumeInUse(f"{self.group.name}/{name} has the snapshot {snapshots[0]}")
        if self.volumes[name].open:
            raise VolumeInUse(f"{self.group.name}/{name} is open")

    def size_arg(self, size_bytes: int) -> str:
        return f"{round_up(size_bytes, self.group.extent_bytes)}b"

    def full_because(self) -> str | None:
        if self.thin and "vdo" in self.group.beneath_cache(self.group.volumes[self.thin.row["data_lv"]]).layout:
            return f"thin pool {self.label} lies on VDO, where the free space that it shows may not exist"
        return self.group.full_because()

    def require_room(self) -> None:
        """Raise if no volume should be made or grown here."""
        self.require_healthy()
        if reason := self.full_because():
            raise BackendError(reason)

    def require_healthy(self) -> None:
        self.group.require_healthy()
        if not self.thin:
            return
        if (health := self.thin.row["lv_health_status"]) not in ("", "out_of_data"):
            raise BackendError(f"thin pool {self.label} needs repair: LVM reports {health}")
        if self.thin.row["lv_check_needed"] == "1":
            raise BackendError(f"thin pool {self.label} needs a check: see `lvconvert --repair`")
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
            full_because=self.full_because(),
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
