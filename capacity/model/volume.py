"""The records that the manager hands out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Literal

from capacity.model.states import Operation
from capacity.units import to_gb

#: The holder of a volume that is reserved for one who has yet to attach it.
RESERVED = "(reserved)"
#: As a volume type, unless there is one of this name: none, whatever `default_volume_type` says.
NO_TYPE = "__DEFAULT__"


class Status(StrEnum):
    CREATING = "creating"
    AVAILABLE = "available"
    ATTACHING = "attaching"
    IN_USE = "in-use"
    AWAITING_TRANSFER = "awaiting-transfer"
    EXTENDING = "extending"
    MOVING = "moving"
    REVERTING = "reverting"
    DELETING = "deleting"
    TRASHED = "trashed"
    ERROR = "error"

    @classmethod
    def of(
        cls, operation: Operation | None, has_copy: bool, holders: Collection[str], trashed: bool, offered: bool
    ) -> "Status":
        """A status is not stored. A volume has no copy only while it is created or deleted, or after that failed."""
        if trashed and operation is not Operation.DELETE:
            return cls.TRASHED
        if operation:
            return STATUS_DURING[operation]
        if not has_copy:
            return cls.ERROR
        if holders:
            return cls.ATTACHING if RESERVED in holders else cls.IN_USE
        return cls.AWAITING_TRANSFER if offered else cls.AVAILABLE


#: These two have each operation that a volume's row can show.
PARTICIPLES = {
    Operation.CREATE: "created",
    Operation.EXTEND: "extended",
    Operation.MOVE: "moved",
    Operation.LIVE_MOVE: "moved",
    Operation.REVERT: "reverted",
    Operation.TRASH: "deleted",
    Operation.DELETE: "deleted",
}
STATUS_DURING = {
    Operation.CREATE: Status.CREATING,
    Operation.EXTEND: Status.EXTENDING,
    Operation.MOVE: Status.MOVING,
    Operation.LIVE_MOVE: Status.MOVING,
    Operation.REVERT: Status.REVERTING,
    Operation.TRASH: Status.DELETING,
    Operation.DELETE: Status.DELETING,
}


@dataclass(frozen=True, slots=True)
class Volume:
    id: str
    name: str | None
    tenant: str
    size_bytes: int
    status: Status
    #: None while no pool holds it.
    pool: str | None
    backend_name: str | None
    location: str | None
    volume_type: str | None
    availability_zone: str | None
    description: str | None
    metadata: Mapping[str, str] = field(hash=False)
    #: Its holders.
    attachments: tuple[str, ...]
    #: Each failed attempt's cause, for the operator.
    causes: tuple[str, ...]
    created_at: datetime
    updated_at: datetime
    #: It can't be deleted, forgotten or reverted.
    protected: bool = False
    #: For a clone, what it was made from. That may have gone since.
    snapshot_id: str | None = None
    source_volume_id: str | None = None
    trashed_at: datetime | None = None
    #: On a thin pool, the physical space that it took when it was last measured.
    written_bytes: int | None = field(default=None, compare=False)
    measured_at: datetime | None = field(default=None, compare=False)
    #: For those who boot from volumes. A snapshot or clone gets it from its source.
    bootable: bool = False
    #: Its connection info tells a host not to write. None if that was never set.
    readonly: bool | None = None
    #: Its type let the API attach it to several holders.
    multiattach: bool = False
    #: Who made it or was given it, as its history names them.
    created_by: str | None = None
    moved_at: datetime | None = None

    noun: ClassVar[str] = "volume"

    @property
    def size_gb(self) -> float:
        return to_gb(self.size_bytes)

    @property
    def written_gb(self) -> float | None:
        return None if self.written_bytes is None else to_gb(self.written_bytes)


@dataclass(frozen=True, slots=True)
class Snapshot(Volume):
    """A volume's data at one moment. It is never attached, and has no type."""

    volume_id: str = ""

    noun: ClassVar[str] = "snapshot"


@dataclass(frozen=True, slots=True)
class Attachment:
    holder: str
    #: Where the holder runs.
    host: str | None = None
    #: The volume can have no other holder.
    exclusive: bool = False
    #: What a driver needs to map the volume to that host.
    connector: Mapping[str, Any] | None = field(default=None, hash=False)
    #: What the holder calls it, such as /dev/vdb.
    device: str | None = None


@dataclass(frozen=True, slots=True)
class Transfer:
    """A volume's offer to whichever tenant has its key. Only the call that made it sets `auth_key`."""

    id: str
    name: str | None
    volume_id: str
    tenant: str
    created_at: datetime
    auth_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Affinities:
    """The ids of the volumes that one volume must share its pool with, and of those that it must not."""

    same_pool_as: tuple[str, ...]
    different_pool_from: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Move:
    """A live move that waits for `commit_move` or `abort_move`."""

    id: str
    volume_id: str
    #: Pools.
    source: str
    target: str
    #: `handed_over` from `begin_move`, or `mirroring` or `pivoting` if it was interrupted.
    state: str
    #: The volume's size, rounded up to the target's step.
    target_bytes: int
    #: Of the target. Only what `begin_move` returns can hold a secret.
    connection_info: Mapping[str, Any] = field(hash=False, repr=False)


@dataclass(frozen=True, slots=True)
class Claim:
    """Space that is held for a volume yet to be created."""

    id: str
    pool: str
    tenant: str
    size_bytes: int
    expires_at: datetime

    @property
    def size_gb(self) -> float:
        return to_gb(self.size_bytes)


@dataclass(frozen=True, slots=True)
class VolumeType:
    id: str
    name: str
    description: str | None
    extra_specs: Mapping[str, str]
    #: For a private type, the tenants that the API lets see and choose it.
    tenants: tuple[str, ...] | None = None

    def is_open_to(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


@dataclass(frozen=True, slots=True)
class Quota:
    """A limit of None is no limit."""

    tenant: str
    limit_gb: float | None
    claimed_gb: float
    limit_volumes: int | None
    claimed_volumes: int
    limit_snapshots: int | None = None
    claimed_snapshots: int = 0
    #: Which of gb, volumes and snapshots are limited by the default quota.
    defaults: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Token:
    """An API token. `token` is set only by the call that made it: the ledger keeps a hash."""

    id: str
    tenant: str
    admin: bool
    created_at: datetime
    token: str | None = None


@dataclass(frozen=True, slots=True)
class Remedy:
    """One way to resolve a finding."""

    #: When to choose it, as the start of a sentence.
    purpose: str
    #: To run in order, quoted for a shell.
    commands: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Finding:
    """A disagreement that `audit` found."""

    code: str
    severity: Literal["warning", "error"]
    message: str
    #: The remedies, as text.
    advice: str
    pool: str | None = None
    volume_id: str | None = None
    backend_name: str | None = None
    #: Any one of them resolves it.
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True, slots=True)
class Repair:
    """A piece of interrupted work that `reconcile` took up. `error` says why it isn't done."""

    action: str
    pool: str | None = None
    volume_id: str | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Work:
    """A claim that is unused, or whose operation hasn't ended."""

    claim_id: str
    #: One of the claim states that have a lease.
    state: str
    pool: str
    tenant: str
    size_gb: float
    volume_id: str | None
    #: Its lease has run out, so it waits for `reconcile`.
    overdue: bool


@dataclass(frozen=True, slots=True)
class MoveResult:
    """What became of one volume in a drain or a plan."""

    volume_id: str
    source: str
    target: str | None
    size_gb: float
    outcome: Literal["moved", "skipped", "failed"]
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Adoption:
    """One volume of a pool that was adopted whole: its record, or why it has none."""

    backend_name: str
    volume: Volume | None
    error: str | None = None
