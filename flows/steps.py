"""The backend calls of each operation with the ledger's step after them. The owner of a claim may repeat any."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress

from capacity.backends import Backend
from capacity.core import Core
from capacity.errors import BackendError, CapacityError, LedgerUnavailable, OutcomeUnknown, VolumeInUse, describe
from capacity.flows import copying
from capacity.ledger import claims, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import ClaimState
from capacity.model import BackendVolume, Volume

#: In place of the digest of a move's source that was written to after the switch.
DIVERGED = "diverged"


def make(core: Core, claim: ClaimRow, just_placed: bool = False) -> ClaimRow:
    """Create the claim's volume on its backend. Returns the claim with its location."""
    backend, volume = core.reach(claim, just_placed)
    return claim._replace(location=backend.call("create_volume", volume))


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
    except LedgerUnavailable:
        raise
    except CapacityError:
        core.db.write(claims.park, claim)
        raise
    core.db.write(claims.release, claim)


def erase(core: Core, claim: ClaimRow) -> None:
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


def delete(core: Core, claim: ClaimRow, owner: Owner) -> None:
    """Delete a volume's own copy. One that is in use becomes available again."""
    counted = False
    try:
        _require_deletable(core, claim)
        core.db.write(lifecycle.count_delete, claim, owner)
        counted = True
        erase(core, claim)
    except VolumeInUse:
        core.db.write(lifecycle.undo_delete, claim, counted)
        raise
    except OutcomeUnknown:
        # While the call may still land, the volume must not be forgotten and adopted again.
        core.db.write(claims.park, claim, owner.lease_s)
        raise


def _require_deletable(core: Core, claim: ClaimRow) -> None:
    backend, volume = core.reach(claim)
    # It may be gone already. The delete, which must itself refuse a volume in use, will say.
    with suppress(BackendError):
        require_unused(backend, volume)


def finish_delete(core: Core, volume_id: str, claim: ClaimRow | None) -> None:
    core.db.write(lifecycle.finish_delete, volume_id, claim)
    if claim:
        core.note("delete", claim)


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


def retire(core: Core, source: ClaimRow, owner: Owner, unfence: Callable[[], object] | None = None) -> None:
    """Remove a move's source. Unless a fence has kept it as it was, make sure first that no write came late."""
    if source.digest and unfence is None and is_there(core, source):
        backend, volume = core.reach(source)
        if source.digest == DIVERGED or copying.digest(backend, volume) != source.digest:
            core.db.write(claims.park, source, digest=DIVERGED)
            raise BackendError(f"{source.backend_name} on {source.pool} was written to after its move, and is kept")
    # A delete may clear it bit by bit, so from here its content says nothing.
    core.db.write(claims.swap, source, ClaimState.RETIRING, owner.lease_s, digest=None)
    if unfence:
        unfence()
    try:
        _require_deletable(core, source)
        erase(core, source)
    except (VolumeInUse, BackendError, OutcomeUnknown) as error:
        guarded = isinstance(error, VolumeInUse) or not _is_changed(core, source)
        core.db.write(claims.park, source, digest=source.digest if guarded else None)
        raise
    core.db.write(claims.release, source)


def _is_changed(core: Core, source: ClaimRow) -> bool:
    """Whether a failed delete is known to have begun clearing it."""
    with suppress(BackendError, OutcomeUnknown, VolumeInUse):
        return source.digest is not None and copying.digest(*core.reach(source)) != source.digest
    return False


def current_claim(core: Core, volume_id: str) -> ClaimRow | None:
    """The claim of the copy on record."""
    row = core.db.read(volumes.get, volume_id)
    return core.db.read(claims.get, row.claim_id) if row and row.claim_id else None


def listed_bytes(core: Core, claim: ClaimRow) -> int | None:
    """The size that the backend lists for that copy. None if it doesn't list it, or can't list."""
    backend, volume = core.reach(claim)
    listed = backend.call("list_volumes", volume.pool) if backend.supports("list_volumes") else []
    return next((each.size_bytes for each in listed if each.backend_name == claim.backend_name), None)


def is_there(core: Core, claim: ClaimRow) -> bool:
    """Whether the backend shows a copy of a volume that was being moved. Raises where that can't be known."""
    backend, volume = core.reach(claim)
    if backend.supports("list_volumes"):
        return listed_bytes(core, claim) is not None
    with copying.opened(backend, volume, "rb"):
        return True


def cause_of(claim: ClaimRow, error: BaseException) -> str:
    """An attempt's failure, led by its pool's name."""
    text = describe(error)
    return text if text.startswith((f"{claim.pool}:", f"{claim.pool} ")) else f"{claim.pool}: {text}"
