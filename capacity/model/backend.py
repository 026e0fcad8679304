"""What passes between the core and a driver."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from capacity.units import MIB, to_gb

LEDGER_TAG = "ledger_id"
VOLUME_TAG = "volume_id"
TENANT_TAG = "tenant_id"
#: Changes when a volume is adopted, so that a call from before then can be told from a later one.
CLAIM_TAG = "claim_id"
#: Digests of the name and the pool that the tags were written for. A copy or a link carries them elsewhere.
WRITTEN_FOR = "written_for"
#: On a snapshot: "snapshot", and its volume's id. Its VOLUME_TAG has its own id.
KIND_TAG = "kind"
PARENT_TAG = "parent_id"
#: On a volume that is about to be reverted. It permits one revert, which takes it off.
REVERT_TAG = "reverting"
#: On a move's target, a snapshot or a clone, until all its data is there.
UNFINISHED_TAG = "unfinished"
#: The id of the delete that put it in the trash. Nothing is purged without being asked unless it has this.
TRASHED_TAG = "trashed"

#: The capability that carries `CapacityInfo.full_because`.
FULL_BECAUSE = "full_because"
#: The capability of a pool whose driver keeps back as much again as a volume grows by.
GROWTH_NEEDS_TWICE = "growth_needs_twice"
#: The capability of a pool whose driver keeps back this percentage of a snapshot's or clone's size besides.
SHARING_MARGIN = "sharing_margin_percent"
#: The capability of a thin pool on which the zeros that QEMU mirrors for a source's holes take no space.
SPARSE_MIRRORS = "sparse_mirrors"
#: The capability that carries `CapacityInfo.omits_snapshots`.
OMITS_SNAPSHOTS = "omits_snapshots"


def digest(name: str | None) -> str:
    return hashlib.sha256((name or "").encode(errors="surrogateescape")).hexdigest()[:12]


def is_for_another_name(tags: Mapping[str, str], name: str) -> bool:
    return WRITTEN_FOR in tags and not str(tags[WRITTEN_FOR]).startswith(digest(name))


@dataclass(frozen=True, slots=True)
class CapacityInfo:
    """One pool's facts, in GB of 2**30 bytes. Ratio, reserve and cap are the core's to apply."""

    #: The sum of the nominal sizes of everything in the pool, ours or not.
    provisioned_gb: float
    #: The physical space that those things take now.
    allocated_gb: float
    #: What the backend can still guarantee: physical free space if thin, space not yet promised if thick.
    available_gb: float
    #: None leaves it to the section's `thin_provisioning`.
    thin: bool | None = None
    #: Stable across reboots and unique across hosts. The ledger pins it at first contact.
    pool_id: str | None = None
    #: The same for all pools that draw on one free space.
    store_id: str | None = None
    #: Sizes are rounded up to a multiple of this.
    step_bytes: int = MIB
    #: How old the figures may be, at most 600.
    age_s: float = 0
    #: JSON values for extra specs and site rules to match. `shared: True` says that every host can reach it.
    capabilities: Mapping[str, Any] = field(default_factory=dict)
    #: A limit that the backend sets on this pool alone. Leave it out of `available_gb`, which the store shares.
    quota_gb: float | None = None
    #: What was taken off `available_gb` for promises that the store's other pools can't see (trimmed files).
    unbacked_gb: float = 0
    #: Other names for `store_id`. Pools that have any name in common are one store, and stay so.
    store_aliases: Sequence[str] = ()
    #: What a pool that can't tell which store it is on would call this one. Stores that merely resemble the same
    #: stay apart, until such a pool reports that name as its own.
    store_resembles: str | None = None
    #: Why it can take no new volume, whatever space it has. Unlike a pool that is down, it can still be emptied.
    full_because: str | None = None
    #: For a thin pool: `provisioned_gb` leaves out what `snapshot_volume` made, so the core counts that by itself.
    omits_snapshots: bool = False


@dataclass(frozen=True, slots=True)
class BackendVolume:
    """A volume as a driver gets it, and as it lists it."""

    #: At most 20 characters of [a-z0-9-], unless adopted: then the name that `list_volumes` gave.
    backend_name: str
    #: The driver's own key for the pool; "" where it reports a single one.
    pool: str
    size_bytes: int
    #: What `create_volume` returned, if it has.
    location: str | None = None
    extra_specs: Mapping[str, str] = field(default_factory=dict)
    #: To store and list back. Keys and values are at most 128 characters of [A-Za-z0-9_.-].
    tags: Mapping[str, str] = field(default_factory=dict)
    #: The id that the ledger pinned. A driver that can cheaply tell another pool from it should refuse the call.
    pool_id: str | None = None
    #: For a listing: the physical space that it takes, where that is cheap to know.
    allocated_bytes: int | None = None
    #: The name of the volume that `snapshot_volume` or `clone_volume` made it from. A listing gives it only for a
    #: snapshot that is part of that volume, and can't stand alone.
    origin: str | None = None

    @property
    def is_snapshot(self) -> bool:
        """Whether it is `snapshot_volume`'s. One that the core copied is a volume like any other to a driver."""
        return self.origin is not None and self.tags.get(KIND_TAG) == "snapshot"

    @property
    def size_gb(self) -> float:
        return to_gb(self.size_bytes)

    def owns(self, stored: Mapping[str, str]) -> bool:
        """Whether what stands under this name, with these tags, is this volume."""
        # A volume from before ledger version 0002 has no claim in its tags.
        # The tenant differs where the ledger is a backup from before a transfer.
        keys = (LEDGER_TAG, VOLUME_TAG, *(key for key in (CLAIM_TAG, TENANT_TAG) if key in stored))
        return all(stored.get(key) == self.tags[key] for key in keys if key in self.tags)
