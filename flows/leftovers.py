"""Removes the copy that a move leaves behind, but only when the backend shows that no data goes with it.

The ledger may be an old backup, in which a move that has long since ended is still under way.
"""

from contextlib import ExitStack
from typing import NoReturn

from capacity import survey, tags
from capacity.core import Core
from capacity.errors import BackendError, OutcomeUnknown, VolumeInUse
from capacity.flows import copying, steps
from capacity.ledger import claims
from capacity.ledger.claims import DISPUTED, ClaimRow, Owner
from capacity.ledger.schema import ClaimState
from capacity.model import CLAIM_TAG, BackendVolume


def remove_target(core: Core, target: ClaimRow, owner: Owner) -> None:
    """Undo a move that was interrupted before its switch."""
    with ExitStack() as fence:
        if found := _find(core, target):
            source = _other_copy(core, target)
            if tags.UNFINISHED not in found.tags:
                _require_undisputed(target)
                _fence(core, target, fence)
                # Without the claim in its tags, or a way to change them, it never had the mark.
                finished = CLAIM_TAG in found.tags and core.reach(target)[0].supports("adopt_volume")
                if _is_resized(core, target, found) or not _is_copy(core, target, source, finished):
                    _keep(core, target)
    steps.give_up(core, target, owner, "the move was interrupted", may_land=False)


def remove_source(core: Core, source: ClaimRow, owner: Owner) -> None:
    """Finish a move whose source may have been written to since the switch."""
    with ExitStack() as fence:
        if found := _find(core, source):
            target = _other_copy(core, source)
            _require_undisputed(source)
            _fence(core, source, fence)
            if _is_resized(core, source, found):
                unchanged = False
            elif source.digest:
                unchanged = copying.digest(*core.reach(source)) == source.digest
            else:
                # Ledger version 0001 dropped the digest once a delete had begun.
                unchanged = _is_copy(core, source, target, finished=True)
            if not unchanged:
                _keep(core, source)
    remove_unchanged_source(core, source, owner)


def remove_unchanged_source(core: Core, source: ClaimRow, owner: Owner) -> None:
    try:
        steps.erase_data(core, source, owner)
    except (VolumeInUse, BackendError, OutcomeUnknown):
        core.db.write(claims.park, source)
        raise
    core.db.write(claims.release, source)


def _find(core: Core, claim: ClaimRow) -> BackendVolume | None:
    """What stands under the claim's name. Raises where that can't be known."""
    backend, volume = core.reach(claim)
    if backend.supports("list_volumes"):
        return steps.listed(core, claim)
    with copying.opened(backend, volume, "rb"):
        return volume


def _other_copy(core: Core, claim: ClaimRow) -> ClaimRow:
    """The copy that is to stay, once its backend has shown it."""
    other = steps.current_claim(core, str(claim.volume_id))
    found = _find(core, other) if other and other.id != claim.id else None
    if other and found and found.size_bytes < other.size_bytes and claim.state is ClaimState.RETIRING:
        # For good: growing the other again would not bring its data back.
        core.db.write(claims.park, claim, digest=DISPUTED)
    if not (other and found and found.size_bytes >= other.size_bytes and not core.is_foreign(other, found)):
        raise BackendError(f"{_named(claim)} may be the only whole copy, and is kept; see `capacity audit`")
    return other


def _fence(core: Core, claim: ClaimRow, fence: ExitStack) -> None:
    """Keep writers out while it is read, and raise at the end of the block if one came."""
    backend, volume = core.reach(claim)
    if not backend.supports("open_volume"):
        raise BackendError(f"{_named(claim)} must be read first; run `capacity reconcile` on the host that has it")
    if backend.supports("fence_volume"):
        intact = backend.translated()(fence.enter_context(copying.entered(backend, "fence_volume", volume)))

        def require_intact(failure: object, *_: object) -> None:
            if not failure and not intact():
                raise VolumeInUse(f"{_named(claim)} was opened while it was being read")

        fence.push(require_intact)


def _is_resized(core: Core, claim: ClaimRow, found: BackendVolume) -> bool:
    return survey.is_resized(claim, found, core.board.record(claim.pool))


def _is_copy(core: Core, copy: ClaimRow, other: ClaimRow, finished: bool) -> bool:
    backend, volume = core.reach(other)
    if not backend.supports("open_volume"):
        raise BackendError(f"{_named(copy)} must be compared first; run `capacity reconcile` where the move was run")
    return copying.is_copy(core.reach(copy), (backend, volume), finished)


def _require_undisputed(claim: ClaimRow) -> None:
    if claim.digest == DISPUTED:
        raise _disputed(claim)


def _keep(core: Core, claim: ClaimRow) -> NoReturn:
    core.db.write(claims.park, claim, digest=DISPUTED)
    raise _disputed(claim)


def _disputed(claim: ClaimRow) -> BackendError:
    return BackendError(f"{_named(claim)} was written to after it was copied, and is kept; see `capacity audit`")


def _named(claim: ClaimRow) -> str:
    return f"{claim.backend_name} on {claim.pool}"
