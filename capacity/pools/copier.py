"""Copies data into a claim's volume, for a move, a snapshot, a clone or a revert: count, claim, copy, verify."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from capacity.backends import calls, copying, passes
from capacity.backends.backend import Copy
from capacity.backends.copying import Chunks
from capacity.backends.passes import Pace
from capacity.backends.registry import Registry
from capacity.backends.remote import RemoteBackend
from capacity.drivers.command import paced
from capacity.errors import BackendBusy, BackendError, NoValidPool, VolumeInUse
from capacity.ledger import claims, move_space
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.database import Database
from capacity.model import PoolState, Verdict, VerdictKind
from capacity.model.states import ClaimKind
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage
from capacity.units import MIB, show_gb

#: Called with a volume's id, the bytes done, and the bytes in all. Each pass over the data is an equal part.
Progress = Callable[[str, int, int], object]
#: Before a refusal: finishes interrupted work and takes new reports, for these backends and these tenants.
LookAgain = Callable[[Collection[str], Collection[str]], object]

# A copy to a thin pool tells the ledger how far it has got in at most so many steps, of at least 4 MiB.
_SENDING_STEPS = 32
_NO_OPEN = "its driver has no open_volume"


class NoRoomForData(NoValidPool):
    """The target was chosen by the volume's size, and has turned out to have too little physical space."""


class Pass(IntEnum):
    """Over the data, in order. Only a thin target needs the first, and only a source that may change the last."""

    COUNT = 0
    COPY = 1
    VERIFY_TARGET = 2
    VERIFY_SOURCE = 3


class Reading(NamedTuple):
    """A source that is being read for a target."""

    source: Copy
    #: What messages call it.
    subject: str
    target: ClaimRow
    pool: PoolState
    #: Turns false once a writer has come. None where there is no fence.
    intact: Callable[[], bool] | None
    #: False for a snapshot or an image, which needs no fence and no second look.
    may_change: bool
    progress: Progress | None = None
    rate_limit_mb: float | None = None

    @property
    def claims_data(self) -> bool:
        """A thin claim is no promise of physical space, so for a thin target the data is first counted and claimed."""
        return self.pool.figures.thin and self.pool.figures.measured

    def require_no_writer(self) -> None:
        if self.intact and not self.intact():
            raise VolumeInUse(f"{self.subject} was opened while it was being copied, so the copy was given up")

    def pace(self, current: Pass) -> Pace:
        """Watches the fence, shows the progress and limits the rate."""
        size_bytes, all_passes = self.source.volume.size_bytes, 2 + self.claims_data + self.may_change
        passes_done, watched = current - (not self.claims_data), self
        if self.intact and isinstance(self.source.backend, RemoteBackend):
            # Each check of the fence is a message, so fewer are made. That is safe: the agent watches the fence too,
            # and the check before the switch is never skipped.
            watched = self._replace(intact=paced(self.intact, burst_s=0))

        def on_offset(offset: int) -> None:
            watched.require_no_writer()
            if self.progress:
                self.progress(str(self.target.volume_id), (passes_done * size_bytes + offset) // all_passes, size_bytes)

        return Pace(on_offset, self.rate_limit_mb)


def _written_to(subject: str) -> VolumeInUse:
    return VolumeInUse(f"{subject} was written to while it was being copied, so the copy was given up")


@dataclass(eq=False, repr=False)
class Copier:
    _db: Database
    _cache: PoolCache
    _registry: Registry
    _reporter: Reporter
    _storage: Storage

    def no_copy_reasons(self, pools: Iterable[PoolState]) -> dict[str, str]:
        """Of these pools, those that are up, but that nothing can be copied from or to."""
        usable = (pool for pool in pools if not pool.reason)
        return {pool.name: _NO_OPEN for pool in usable if not self._registry[pool.backend].supports(calls.OPEN)}

    def no_copy_from(self, claim: ClaimRow) -> str | None:
        return None if self._storage.supports(calls.OPEN, claim) else _NO_OPEN

    def fill(
        self, source: ClaimRow | Copy, target: ClaimRow, owner: Owner, progress: Progress | None, look_again: LookAgain
    ) -> ClaimRow:
        """Make the target, with the data of a claim or of an image. Returns it with its location."""
        if isinstance(source, ClaimRow):
            copy, subject = self._storage.locate(source), f"{source.kind} {source.volume_id}"
            may_change = source.kind == ClaimKind.VOLUME
        else:
            copy, subject, may_change = source, source.backend.name, False
        with passes.fenced(copy) if may_change else nullcontext() as intact:
            if may_change and intact is None:
                copy.require_unused()
            reading = Reading(copy, subject, target, self._cache[target.pool], intact, may_change, progress)
            data_bytes = self.claim_data(reading, owner, look_again)
            target = self._storage.create(target)
            if target.location is not None:
                self._db.write(claims.record_location, target)
            self.verify(reading, target, self.copy(reading, target, data_bytes))
            reading.require_no_writer()
        return target

    def claim_data(self, reading: Reading, owner: Owner, look_again: LookAgain) -> int:
        """Returns the physical space that the copy may take on a thin target."""
        if not reading.claims_data:
            return 0
        data_bytes = passes.data_bytes(reading.source, reading.pace(Pass.COUNT), reading.pool.figures.step_bytes)
        return self.claim_bytes(reading.target, data_bytes, owner, look_again)

    def claim_bytes(self, target: ClaimRow, data_bytes: int, owner: Owner, look_again: LookAgain) -> int:
        # The count may have taken hours, and other guests have gone on writing.
        with suppress(BackendBusy):
            self._reporter.refresh([target.backend])
        with suppress(move_space.NoPhysicalRoom):
            self._db.write(move_space.claim_data, target, data_bytes, owner)
            return data_bytes
        look_again([target.backend], [target.tenant])
        try:
            self._db.write(move_space.claim_data, target, data_bytes, owner)
        except move_space.NoPhysicalRoom as full:
            reason = f"its data needs {show_gb(data_bytes)} GB, and {show_gb(full.room_bytes)} is physically free"
            verdict = Verdict(target.pool, VerdictKind.FULL, reason=reason)
            raise NoRoomForData(f"{target.pool}: {reason}", verdicts=[verdict]) from None
        return data_bytes

    def copy(self, reading: Reading, target: ClaimRow, data_bytes: int) -> str:
        """Returns the digest of what was read."""
        source, copy, pace = reading.source, self._storage.locate(target), reading.pace(Pass.COPY)
        limit = data_bytes if reading.claims_data else None
        if isinstance(copy.backend, RemoteBackend):
            options = {"owner": target.owner, "data_bytes": limit, "subject": reading.subject}
            return str(passes.with_source("write", source, copy, pace, exact=True, **options))
        with passes.read(source, pace, exact=True) as chunks:
            return self.write(chunks, target, limit, reading.subject)

    def write(self, chunks: Chunks, target: ClaimRow, data_bytes: int | None, subject: str) -> str:
        """In the process that has the target's driver. `data_bytes` is what was claimed for them on a thin pool."""
        recorded_bytes = 0

        def before_write(sent_bytes: int) -> None:
            nonlocal recorded_bytes
            if data_bytes is None or sent_bytes <= recorded_bytes:
                return
            if sent_bytes > data_bytes:
                raise _written_to(subject)
            recorded_bytes = min(data_bytes, recorded_bytes + max(4 * MIB, data_bytes // _SENDING_STEPS))
            self._db.write(move_space.record_sending, target, recorded_bytes)

        digest = copying.write(chunks, self._storage.locate(target), before_write)
        if data_bytes is not None:
            self._db.write(move_space.record_copied, target, data_bytes)
        return digest

    def verify(self, reading: Reading, target: ClaimRow, digest: str) -> None:
        copied_part = self._storage.locate(target._replace(size_bytes=reading.source.volume.size_bytes))
        if passes.digest(copied_part, reading.pace(Pass.VERIFY_TARGET)) != digest:
            raise BackendError(f"{target.pool}: the copy's checksum differs from the source's")
        if not reading.may_change:
            return
        # No fence stops every writer, on every host.
        if passes.digest(reading.source, reading.pace(Pass.VERIFY_SOURCE), exact=True) != digest:
            raise _written_to(reading.subject)
        if reading.intact is None:
            reading.source.require_unused()
