"""The backend calls of each operation with the ledger's step after them. The owner of a claim may repeat any."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import suppress

from capacity import tags
from capacity.backends import Backend
from capacity.core import Core
from capacity.errors import (
    BackendError,
    CapacityError,
    InvalidRequest,
    LedgerError,
    OutcomeUnknown,
    VolumeInUse,
    describe,
)
from capacity.ledger import claims, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import ClaimState
from capacity.model import BackendVolume, Volume

LOG = logging.getLogger(__name__)


def make(core: Core, claim: ClaimRow, just_placed: bool = False) -> ClaimRow:
    """Create the claim's volume on its backend. Returns the claim with its location."""
    backend, volume = core.reach(claim, just_placed)
    # Only a driver that can change tags can take this mark off again.
    if claim.state is ClaimState.COPYING and backend.supports("adopt_volume"):
        volume = dataclasses.replace(volume, tags={**volume.tags, tags.UNFINISHED: "1"})
    return claim._replace(location=backend.call("create_volume", volume))


def write_tags(core: Core, claim: ClaimRow, more: Mapping[str, str] | None = None) -> ClaimRow:
    """Put the claim's tags on what stands under its name. Returns the claim with its location."""
    backend, volume = core.reach(claim)
    volume = dataclasses.replace(volume, tags={**volume.tags, **(more or {})})
    location = backend.call("adopt_volume", volume) if backend.supports("adopt_volume") else None
    return claim._replace(location=location or claim.location)


def give_up(core: Core, claim: ClaimRow, owner: Owner, cause: str, may_land: bool) -> None:
    """Undo a create or a move's target. The claim is released only once the copy is known to be gone."""
    claim = core.db.write(lifecycle.condemn, claim, owner, cause, may_land)
    if may_land:
        core.db.write(claims.park, claim, owner.lease_s)
    else:
        clean_up(core, claim)


def clean_up(core: Core, claim: ClaimRow) -> None:
    try:
        erase(core, claim)
    except LedgerError:
        raise
    except CapacityError:
        core.db.write(claims.park, claim)
        raise
    core.db.write(claims.release, claim)


def erase(core: Core, claim: ClaimRow) -> None:
    """Delete a copy that the ledger has discarded."""
    # Only with a location can a driver take something without tags for ours.
    if claim.location is not None:
        require_tagged(core, claim, listed(core, claim))
    backend, volume = core.reach(claim)
    backend.call("delete_volume", volume)


def require_unused(backend: Backend, volume: BackendVolume, vouched: bool = True) -> None:
    in_use = backend.call("is_in_use", volume)
    if in_use:
        raise VolumeInUse(f"{backend.name}: {volume.backend_name} is open, or has snapshots or clones")
    if in_use is None and not vouched:
        raise VolumeInUse(
            f"{backend.name} can't tell whether {volume.backend_name} is open; vouch for it with --assume-idle"
        )


def found_unused(backend: Backend, volume: BackendVolume) -> bool:
    """Raises VolumeInUse. False where the backend didn't say, as when the volume is gone already."""
    with suppress(BackendError, OutcomeUnknown):
        require_unused(backend, volume)
        return True
    return False


def delete(core: Core, claim: ClaimRow, owner: Owner, found_idle: bool = False) -> None:
    """Delete a volume's own copy. One that is in use becomes available again."""
    try:
        erase_data(core, claim, owner, found_idle)
    except VolumeInUse:
        if spared := core.db.write(lifecycle.undo_delete, claim):
            mark_spared(core, spared)
        raise
    except OutcomeUnknown:
        core.db.write(claims.park, claim, owner.lease_s)
        raise


def erase_data(core: Core, claim: ClaimRow, owner: Owner, found_idle: bool = False) -> None:
    """Delete a copy that has been the volume. The ledger knows of the call until it has answered."""
    backend, volume = core.reach(claim)
    # Where this can't tell, the delete itself must refuse a volume in use.
    if not found_idle:
        found_unused(backend, volume)
    core.db.write(lifecycle.count_delete, claim, owner)
    try:
        backend.call("delete_volume", volume)
    except (VolumeInUse, BackendError, InvalidRequest) as error:
        core.db.write(lifecycle.count_answer, claim, untouched=isinstance(error, VolumeInUse))
        raise


def mark_spared(core: Core, claim: ClaimRow) -> None:
    """Leave word on the backend that its delete was called off, for a ledger that is restored from before."""
    try:
        if (found := listed(core, claim)) and core.reach(claim)[1].owns(found.tags):
            earlier = found.tags.get(tags.SPARED)
            write_tags(core, claim, {tags.SPARED: claims.join_delete_ids(earlier, claim.delete_ids) or "0"})
    except CapacityError as error:
        LOG.warning("%s on %s was not marked as spared: %s", claim.backend_name, claim.pool, error)


def finish_delete(core: Core, volume_id: str, claim: ClaimRow | None) -> bool:
    """Whether that has left a move's source to be cleaned up."""
    left = core.db.write(lifecycle.finish_delete, volume_id, claim)
    if claim:
        core.note("delete", claim)
    return left


def grow(core: Core, growth: ClaimRow) -> ClaimRow:
    """Extend a volume on its backend by this growth. Returns its claim as it was before."""
    before = current_claim(core, str(growth.volume_id))
    # Read second: while the growth is still ours, it has not been added to what was read first.
    still = core.db.read(claims.get, growth.id)
    if before is None or still is None or (still.state, still.owner) != (ClaimState.EXTENDING, growth.owner):
        raise Superseded
    backend, volume = core.reach(before)
    backend.call("extend_volume", dataclasses.replace(volume, size_bytes=before.size_bytes + growth.size_bytes))
    return before


def confirm_growth(core: Core, growth: ClaimRow, before: ClaimRow) -> Volume:
    volume = core.db.write(lifecycle.confirm_growth, growth)
    core.note("extend", before, from_bytes=before.size_bytes, size_bytes=before.size_bytes + growth.size_bytes)
    return volume


def give_up_growth(core: Core, growth: ClaimRow, owner: Owner, error: BaseException) -> None:
    if isinstance(error, OutcomeUnknown):
        core.db.write(claims.park, growth, owner.lease_s)
    else:
        core.db.write(lifecycle.drop_growth, growth)


def current_claim(core: Core, volume_id: str) -> ClaimRow | None:
    """The claim of the copy on record."""
    row = core.db.read(volumes.get, volume_id)
    return core.db.read(claims.get, row.claim_id) if row and row.claim_id else None


def listed(core: Core, claim: ClaimRow) -> BackendVolume | None:
    """What the backend lists under that name. None if nothing, or if it can't list."""
    backend, volume = core.reach(claim)
    found = backend.call("list_volumes", volume.pool) if backend.supports("list_volumes") else []
    return next((each for each in found if each.backend_name == claim.backend_name), None)


def listed_bytes(core: Core, claim: ClaimRow) -> int | None:
    found = listed(core, claim)
    return None if found is None else found.size_bytes


def require_tagged(core: Core, claim: ClaimRow, found: BackendVolume | None) -> None:
    """Before automatic work deletes a name. Someone may have put a file of their own there since it was freed."""
    if found and core.is_mistagged(claim, found):
        raise BackendError(f"{claim.backend_name} on {claim.pool} lacks its tags, and is kept; see `capacity audit`")


def cause_of(claim: ClaimRow, error: BaseException) -> str:
    """An attempt's failure, led by its pool's name."""
    text = describe(error)
    return text if text.startswith((f"{claim.pool}:", f"{claim.pool} ")) else f"{claim.pool}: {text}"
