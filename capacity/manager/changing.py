"""Extend, delete and forget: the flow, or the result of whoever took it over."""

from capacity.core import Core
from capacity.errors import BackendError, Conflict, InvalidRequest
from capacity.flows import steps
from capacity.ledger import claims, custody, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.schema import ClaimState
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Volume
from capacity.recovery import Reconciler
from capacity.units import round_up, show_gb


def claim_of(core: Core, row: VolumeRow) -> ClaimRow:
    """The claim of the copy that `row` shows."""
    claim = core.db.read(claims.get, row.claim_id) if row.claim_id else None
    if claim is None or claim.size_bytes != row.volume.size_bytes:
        raise Conflict(f"volume {row.volume.id} has just been changed by someone else")
    return claim


def extend(core: Core, reconciler: Reconciler, row: VolumeRow, size_bytes: int) -> Volume:
    from capacity.flows.extend import extend as run_flow

    lifecycle.require_idle(row.volume, Status.EXTENDING)
    claim, volume_id = claim_of(core, row), row.volume.id
    if size_bytes <= claim.size_bytes:
        if round_up(size_bytes, core.board.record(claim.pool).state.figures.step_bytes) < claim.size_bytes:
            raise InvalidRequest(f"volume {volume_id} has {show_gb(claim.size_bytes)} GB, and can't shrink")
        if not _has_shrunk(core, claim):
            return row.volume
        size_bytes = claim.size_bytes
    core.reach(claim)[0].require("extend_volume", "extend volumes")
    try:
        return run_flow(core, row, claim, size_bytes)
    except Superseded:
        volume = reconciler.wait(volume_id, lambda v: v.status is Status.EXTENDING and v.size_bytes < size_bytes)
    if volume is None:
        raise volumes.not_found(volume_id)
    if volume.size_bytes < size_bytes:
        raise BackendError(f"the extend of volume {volume_id} was taken over, and failed")
    return volume


def _has_shrunk(core: Core, claim: ClaimRow) -> bool:
    """Whether someone has cut it down behind our back."""
    with core.shares.slot(claim.backend):
        size_bytes = steps.listed_bytes(core, claim)
    return size_bytes is not None and size_bytes < claim.size_bytes


def delete(core: Core, reconciler: Reconciler, row: VolumeRow) -> None:
    from capacity.flows.delete import delete as run_flow

    try:
        run_flow(core, row)
    except Superseded:
        if volume := reconciler.wait(row.volume.id, lambda volume: volume.status is Status.DELETING):
            raise volumes.busy(volume, "deleted") from None
        ended = core.db.read(claims.get, row.claim_id) if row.claim_id else None
        if row.claim_id and (ended is None or ended.state is not ClaimState.RELEASED):
            raise Conflict(f"volume {row.volume.id} was forgotten meanwhile, and its data is still there") from None


def forget(core: Core, row: VolumeRow, force: bool) -> None:
    with core.reporting() as touched:
        try:
            forgotten = core.db.write(custody.forget, row.volume.id, force)
        except Superseded:
            raise volumes.busy(row.volume, "forgotten") from None
        for claim in forgotten:
            touched.add(claim.pool)
            if claim.id == row.claim_id:
                core.note("forget", claim)
            if claim.state is ClaimState.DELETING:
                steps.mark_spared(core, claim)
