"""The contract between the core and a storage backend."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

from oslo_config import cfg

from capacity.errors import BackendError
from capacity.model import BackendVolume, CapacityInfo

Report = CapacityInfo | Mapping[str, CapacityInfo | BackendError]


class PathOpt(cfg.StrOpt):
    """An option that names a file or folder. It is read as an absolute path, from the configuration's folder."""


class BaseDriver(abc.ABC):
    """Subclass this, and register the class in the entry point group `capacity.drivers`.

    Only `create_volume` and `delete_volume` are required. Any call may be repeated, arrive late, or run at
    the same time as a duplicate of itself in another thread or process.

    Raise `BackendError` when a call failed and is over, `OutcomeUnknown` when it timed out and may still
    land, `VolumeInUse` when you left a volume alone for that reason, and `InvalidRequest` when no pool could
    serve the request. Any other exception counts as a `BackendError`.
    """

    #: The options of this driver's section, read as `self.conf.NAME`. The common ones are there too.
    options: ClassVar[Sequence[cfg.Opt]] = ()

    def __init__(self, name: str, conf: Any) -> None:
        #: The section's name.
        self.name = name
        self.conf = conf
        #: True while the ledger knows no pool of this backend. This and the next are set before `setup`.
        self.first_contact = False
        #: The folder of the ledger and the trace. A pool on the same disk must leave them room.
        self.state_path: Path | None = None

    def check(self) -> None:  # noqa: B027
        """For `config check`: raise if a folder or program is missing. Runs without `setup`; changes nothing."""

    def setup(self) -> None:  # noqa: B027
        """Called once, before the first use. It may mark the storage as ours only while `first_contact`."""

    def close(self) -> None:  # noqa: B027
        """Release what `setup` opened."""

    def get_capacity_info(self) -> Report:
        """The pool's facts, or each of several pools' by your own key for it.

        Without this, the ledger's own count stands in, and the section needs `total_capacity_gb`.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def create_volume(self, volume: BackendVolume) -> str | None:
        """Make it at least this size, with its tags; never shrink or rewrite a finished one.

        May return a location, which is stored as JSON and handed back.
        """

    @abc.abstractmethod
    def delete_volume(self, volume: BackendVolume) -> bool | None:
        """Remove it, or what a failed create left of it. One that is *known* to be absent is a success.

        Return only once the name is gone. Raise `VolumeInUse`, with the data intact, if it is open or has snapshots
        or clones, and `BackendError` if what has the name is not this volume: see `BackendVolume.owns`.
        Return True if its space stays taken, as a parent's may until its last clone goes; go on reporting that space.
        """

    def extend_volume(self, volume: BackendVolume) -> None:
        """Make it at least this size. Never shrink it, and never create it."""
        raise NotImplementedError

    def list_volumes(self, pool: str) -> Iterable[BackendVolume]:
        """Every finished volume in the pool, ours or not, with its size, location and tags."""
        raise NotImplementedError

    def find_volume(self, pool: str, name: str) -> BackendVolume | None:
        """What `list_volumes` would give under this name, or None. Without this, the core lists the whole pool."""
        raise NotImplementedError

    def measure_volumes(self, pool: str, name: str | None) -> Mapping[str, int]:
        """The physical bytes that this volume takes, or each in the pool, by name. For where a listing can't say."""
        raise NotImplementedError

    def adopt_volume(self, volume: BackendVolume) -> str | None:
        """Replace all our tags on an existing volume with these, keeping its name and data. May return a location."""
        raise NotImplementedError

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        """Whether something has it open, or it has snapshots or clones that aren't ours. None if you can't tell.

        Where a delete would be refused because such a clone can't be ruled out, raise `VolumeInUse` to say why.
        """
        return None

    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> AbstractContextManager[IO[bytes]]:
        """The volume's bytes, for a move or a copy.

        "rb" is read once from the start; if the stream is `seekable`, `os.SEEK_DATA` is tried to skip holes.
        "wb" is a volume just created, which must keep its size. It gets `write` and forward `seek`; whatever is
        skipped, the tail too, must read as zeros, and all must be durable when the context ends without an error.
        """
        raise NotImplementedError

    def fence_volume(self, volume: BackendVolume) -> AbstractContextManager[Callable[[], bool]]:
        """Keep writers out while it is copied; `open_volume(volume, "rb")` must still work.

        Raise `VolumeInUse` if it has a writer already. The context gives a cheap function that turns false once
        a writer has come. A killed process must not leave the volume unusable.
        """
        raise NotImplementedError

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str | None:
        """Keep the volume's data as it is at one moment, even while it is written. A repeat never takes it anew.

        It must then be listed, retagged, opened for reading and deleted like a volume; see `is_snapshot`.
        """
        raise NotImplementedError

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str | None:
        """As `create_volume`, but with the data of a volume or snapshot in the same pool, as it is at one moment.

        It must not keep its source from being deleted. Raise `CopyInstead` if it can't be made at once.
        """
        raise NotImplementedError

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        """Give it the source's data, with zeros after that. It keeps its name, size, other tags and all snapshots.

        Act only while its stored tags have this call's REVERT_TAG, take that tag off as the last step, and return
        whether you acted: a late call must do nothing. Raise `VolumeInUse`, with nothing changed, if it is open.
        A source that is not `is_snapshot` is a scratch copy of the right size, which you may rename into its place.
        """
        raise NotImplementedError

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        """`kind`, `format` and whatever else a libvirt disk needs, as JSON values. Never a key."""
        raise NotImplementedError

    def connect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> Mapping[str, Any]:
        """Map it to the host that the connector describes, and return that host's connection info, secrets and all.

        A repeat changes nothing for a host that is using it. Never put a secret into an error.
        """
        raise NotImplementedError

    def disconnect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> None:
        """Remove that host's mapping, and no other. A mapping or a volume that is *known* to be absent is a success."""
        raise NotImplementedError

    def preallocate_volume(self, volume: BackendVolume) -> None:
        """Give a thick volume back the space that a mirror's discards freed. It is open, and its data must stay."""
        raise NotImplementedError

    def supports(self, method: str) -> bool:
        """Whether this driver has one of the optional methods."""
        return getattr(type(self), method) is not getattr(BaseDriver, method)
