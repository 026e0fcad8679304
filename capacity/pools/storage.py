"""From a claim to its copy on the backend: the driver calls that operations make, and what that copy's tags say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from capacity.backends import calls, tags
from capacity.backends.backend import Backend, Copy
from capacity.backends.calls import Call
from capacity.backends.registry import Registry
from capacity.errors import BackendError, LedgerError, VolumeInUse
from capacity.ledger.claims import ClaimRow
from capacity.ledger.pool_records import PoolRecord
from capacity.model import REVERT_TAG, BackendVolume, PoolState
from capacity.model.backend import TRASHED_TAG, UNFINISHED_TAG
from capacity.model.states import ClaimKind
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter

R = TypeVar("R")


@dataclass(eq=False, repr=False)
class Storage:
    ledger_id: str
    _cache: PoolCache
    _registry: Registry
    _reporter: Reporter

    def locate(self, claim: ClaimRow) -> Copy:
        """Raises BackendError unless its backend is up, and is the storage that the ledger knows."""
        backend, pool = self._reporter.backend_for(claim.pool)
        return Copy(backend, self.backend_volume(claim, pool))

    def fresh_pool(self, claim: ClaimRow) -> PoolState:
        self._reporter.refresh([claim.backend])
        return self._cache.record(claim.pool).state

    def backend_volume(self, claim: ClaimRow, pool: PoolRecord) -> BackendVolume:
        """The claim's volume as its driver gets it."""
        specs, marks = claim.spec.get("extra_specs", {}), tags.of_claim(self.ledger_id, claim, pool.identity)
        place = claim.backend_name, pool.driver_key, claim.size_bytes, claim.location
        return BackendVolume(*place, specs, marks, pool.identity, origin=claim.spec.get("origin"))

    def call(self, call: Call[..., R], claim: ClaimRow, copy: Copy | None = None, *more: object) -> R:
        """Make a driver call that the claim's state allows. `copy` is for a caller that has located it already."""
        _require_allowed(call, claim)
        backend, volume = copy or self.locate(claim)
        return backend.call(call, volume, *more)

    def supports(self, call: Call[Any, Any], claim: ClaimRow) -> bool:
        return self.locate(claim).backend.supports(call)

    def is_known_idle(self, claim: ClaimRow) -> bool:
        """For a choice of how to go on, where a driver's doubt must not stop the caller."""
        try:
            return self.call(calls.IS_IN_USE, claim) is False
        except VolumeInUse:
            return False

    def create(self, claim: ClaimRow, just_taken: bool = False) -> ClaimRow:
        """Returns the claim with its location. `just_taken` skips the check of its pool, which taking it has made."""
        if just_taken:
            copy = Copy(
                self._registry[claim.backend], self.backend_volume(claim, self._cache.cached_record(claim.pool))
            )
        else:
            copy = self.locate(claim)
        return claim._replace(location=self.call(calls.CREATE, claim, _with_unfinished_tag(claim, copy)))

    def share(self, claim: ClaimRow, source: ClaimRow) -> ClaimRow:
        """Make a snapshot or clone by the backend's own means. Returns the claim with its location."""
        call: Call[..., str | None] = calls.SNAPSHOT if claim.kind == ClaimKind.SNAPSHOT else calls.CLONE
        _require_allowed(call, claim)
        backend, volume = _with_unfinished_tag(claim, self.locate(claim))
        return claim._replace(location=backend.call(call, volume, self._beside(source)))

    def revert(self, claim: ClaimRow, source: ClaimRow) -> bool:
        """False if the volume lacks the claim's mark, and so was left alone."""
        _require_allowed(calls.REVERT, claim)
        backend, volume = _with_tags(self.locate(claim), {REVERT_TAG: str(claim.mark)})
        return backend.call(calls.REVERT, volume, self._beside(source))

    def _beside(self, claim: ClaimRow) -> BackendVolume:
        """A call's second volume. It is in the same pool as the first, which `locate` has just checked."""
        return self.backend_volume(claim, self._cache.cached_record(claim.pool))

    def can_mark(self, claim: ClaimRow) -> bool:
        """Whether tags can be written and read back, to show later what became of an operation."""
        return self.supports(calls.ADOPT, claim) and self.supports(calls.LIST, claim)

    def mark(self, claim: ClaimRow, found: BackendVolume | None, changes: Mapping[str, str | None]) -> None:
        """Set tags on the claim's copy, or with None clear them, and keep its other marks. `found` is its listing."""
        if found is None or self.is_foreign(claim, found):
            fault = "is someone else's now" if found else "is not there"
            raise BackendError(f"{claim.backend_name} on {claim.pool} {fault}; see `capacity audit`")
        marks = {tags.CANCELLED_DELETES: found.tags.get(tags.CANCELLED_DELETES)}
        marks[TRASHED_TAG] = claim.mark if found.tags.get(TRASHED_TAG) == claim.mark else None
        self.write_tags(claim, {key: value for key, value in (marks | dict(changes)).items() if value})

    def write_tags(self, claim: ClaimRow, more: Mapping[str, str] | None = None) -> ClaimRow:
        """Put the claim's tags on what stands under its name. Returns the claim with its location."""
        copy = _with_tags(self.locate(claim), more or {})
        location = self.call(calls.ADOPT, claim, copy) if copy.backend.supports(calls.ADOPT) else None
        return claim._replace(location=location or claim.location)

    def delete_garbage(self, claim: ClaimRow) -> bool:
        """Delete a copy that the ledger has given up on. Returns whether the backend keeps its space."""
        # Only with a location can a driver take something without tags for ours.
        if claim.location is not None:
            self.require_tagged(claim, self.listed(claim))
        return bool(self.call(calls.DELETE, claim))

    def listed(self, claim: ClaimRow) -> BackendVolume | None:
        """What the backend lists under that name. None if nothing, or if it can't list."""
        backend, volume = self.locate(claim)
        return backend.find(volume.pool, claim.backend_name)

    def searched(self, claim: ClaimRow) -> BackendVolume | None:
        """As `listed`, where a miss would cost data. It looks twice, since a listing can miss what is being renamed."""
        return self.listed(claim) or self.listed(claim)

    def is_foreign(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """Whether what is listed under a claim's name was tagged for another volume, ledger or adoption."""
        volume = self.backend_volume(claim, self._cache.cached_record(claim.pool))
        return bool(found.tags) and not volume.owns(found.tags) and self._can_retag(claim)

    def is_another_tenants(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """Whether it is this volume, but for the tenant in its tags."""
        return self.is_foreign(claim, found) and not self.is_foreign(claim, tags.without_tenant(found))

    def is_mistagged(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """Whether it is foreign, or has lost its tags."""
        return self.is_foreign(claim, found) if found.tags else self._can_retag(claim)

    def require_tagged(self, claim: ClaimRow, found: BackendVolume | None) -> None:
        """Before automatic work deletes a name. Someone may have put a file of their own there since it was freed."""
        if found and self.is_mistagged(claim, found):
            raise BackendError(
                f"{claim.backend_name} on {claim.pool} lacks its tags, and is kept; see `capacity audit`"
            )

    def _can_retag(self, claim: ClaimRow) -> bool:
        """Where a driver can't change tags, an adopted volume keeps its old ones, so they prove nothing."""
        return self._registry[claim.backend].supports(calls.ADOPT)


def listing(backend: Backend, pool_key: str) -> dict[str, BackendVolume]:
    """A pool's volumes by name. Empty if its driver can't list."""
    found = backend.call(calls.LIST, pool_key) if backend.supports(calls.LIST) else []
    return {each.backend_name: each for each in found}


def _require_allowed(call: Call[Any, Any], claim: ClaimRow) -> None:
    if call.name not in claim.state.rule.calls:
        raise LedgerError(f"a claim that is {claim.state} allows no {call.name}: this is a bug")


def _with_unfinished_tag(claim: ClaimRow, copy: Copy) -> Copy:
    # Only a driver that can change tags can take this mark off again.
    unfinished = claim.state.rule.unfinished and copy.backend.supports(calls.ADOPT)
    return _with_tags(copy, {UNFINISHED_TAG: "1"}) if unfinished else copy


def _with_tags(copy: Copy, more: Mapping[str, str]) -> Copy:
    return copy._replace(volume=replace(copy.volume, tags={**copy.volume.tags, **more}))
