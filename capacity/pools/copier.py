"""Copies data into a claim's volume, for a move, a snapshot, a clone or a revert: count, claim, copy, verify."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple

from capacity.backends import calls, copying, remote
from capacity.backends.backend import Copy
from capacity.backends.registry import Registry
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
#: Tries all that could free room on these backends, or for these tenants.
LookAgain = Callable[[Collection[str], Collection[str]], object]

# A copy to a thin pool tells the ledger how far it has got in at most so many steps, of at least 4 MiB.
_SENDING_STEPS = 32


class NoRoomForData(NoValidPool):
    """The target was chosen by the volume's size, and has turned out to have too little physical space."""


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

    def written_to(self) -> VolumeInUse:
        return VolumeInUse(f"{self.subject} was written to while it was being copied, so the copy was given up")

    def tick(self, step: int) -> copying.Tick:
        """For one pass over the data: 0 counts it, 1 copies it, and 2 and 3 read the target and the source again."""
        wait, size = copying.throttle(self.rate_limit_mb), self.source.volume.size_bytes
        passes, before = 2 + self.claims_data + self.may_change, step - (not self.claims_data)

        def tick(offset: int, count: int) -> None:
            self.require_no_writer()
            if self.progress:
                self.progress(str(self.target.volume_id), (before * size + offset) // passes, size)
            wait(count)

        return tick


@dataclass(eq=False, repr=False)
class Copier:
    _db: Database
    _cache: PoolCache
    _registry: Registry
    _reporter: Reporter
    _storage: Storage
    _lease_s: float

    def no_copy_reasons(self, pools: Iterable[PoolState]) -> dict[str, str]:
        """Of these pools, those that are up, but that this process can't copy from or to."""
        found = {}
        for pool in (pool for pool in pools if not pool.reason):
            if pool.backend not in self._registry.local:
                found[pool.name] = (
                    "only its agent can reach it, and volume data doesn't travel over the message bus; "
                    "do it from a process that has both pools' sections"
                )
            elif not self._registry[pool.backend].supports(calls.OPEN):
                found[pool.name] = "its driver has no open_volume"
        return found

    def no_copy_within(self, claim: ClaimRow) -> str | None:
        """Why nothing can be copied from the claim to another volume of its own backend, which an agent does itself."""
        backend = self._storage.locate(claim).backend
        can = (
            remote.COPY in backend.greet()
            if isinstance(backend, remote.RemoteBackend)
            else backend.supports(calls.OPEN)
        )
        return None if can else "its driver has no open_volume"

    def fill(
        self, source: ClaimRow | Copy, target: ClaimRow, owner: Owner, progress: Progress | None, look_again: LookAgain
    ) -> ClaimRow:
        """Make the target, with the data of a claim or of an image. Returns it with its location."""
        backend, volume = self._storage.locate(target)
        if isinstance(backend, remote.RemoteBackend):
            return target._replace(location=backend.copy(volume))
        if isinstance(source, ClaimRow):
            copy, subject = self._storage.locate(source), f"{source.kind} {source.volume_id}"
            may_change = source.kind == ClaimKind.VOLUME
        else:
            copy, subject, may_change = source, source.backend.name, False
        with copying.fenced(copy) if may_change else nullcontext() as intact:
            if may_change and intact is None:
                copy.require_unused()
            reading = Reading(copy, subject, target, self._cache[target.pool], intact, may_change, progress)
            data_bytes = self.claim_data(reading, owner, look_again)
            target = self._storage.create(target)
            if target.location is not None:
                self._db.write(claims.record_location, target)
            self.verify(reading, target, self.copy(reading, target, owner, data_bytes))
            reading.require_no_writer()
        return target

    def fill_for_manager(self, source: ClaimRow, target: ClaimRow) -> ClaimRow:
        """In an agent, where a message may arrive twice."""
        owner = Owner(str(target.owner), self._lease_s)
        self._db.write(move_space.begin_once, target, owner)
        return self.fill(source, target, owner, None, lambda *_: None)

    def claim_data(self, reading: Reading, owner: Owner, look_again: LookAgain) -> int:
        """Returns the physical space that the copy may take on a thin target."""
        if not reading.claims_data:
            return 0
        data_bytes = copying.data_bytes(reading.source, reading.tick(0), reading.pool.figures.step_bytes)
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

    def copy(self, reading: Reading, target: ClaimRow, owner: Owner, data_bytes: int) -> str:
        """Returns the digest of what was read."""
        recorded_bytes = 0

        def before_write(sent_bytes: int) -> None:
            nonlocal recorded_bytes
            if not reading.claims_data or sent_bytes <= recorded_bytes:
                return
            if sent_bytes > data_bytes:
                raise reading.written_to()
            recorded_bytes = min(data_bytes, recorded_bytes + max(4 * MIB, data_bytes // _SENDING_STEPS))
            self._db.write(move_space.record_sending, target, recorded_bytes, owner)

        digest = copying.copy_data(reading.source, self._storage.locate(target), reading.tick(1), before_write)
        if reading.claims_data:
            self._db.write(move_space.record_copied, target, data_bytes, owner)
        return digest

    def verify(self, reading: Reading, target: ClaimRow, digest: str) -> None:
        copied_part = self._storage.locate(target._replace(size_bytes=reading.source.volume.size_bytes))
        if copying.digest(copied_part, reading.tick(2)) != digest:
            raise BackendError(f"{target.pool}: the copy's checksum differs from the source's")
        if not reading.may_change:
            return
        # No fence stops every writer, on every host.
        if copying.digest(reading.source, reading.tick(3), exact=True) != digest:
            raise reading.written_to()
        if reading.intact is None:
            reading.source.require_unused()
