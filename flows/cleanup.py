"""Cleanup: remove what a failed create or move may have left, and only then release its claim."""

from collections.abc import Sequence
from dataclasses import dataclass

from capacity.errors import BackendError, CapacityError, LedgerError, OutcomeUnknown, VolumeInUse, describe
from capacity.flows.common import engine
from capacity.ledger import claims, lifecycle, live_moves, volumes
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.database import Database
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimKind, ClaimState, Operation
from capacity.pools.connections import Connections
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer


@dataclass(eq=False, repr=False)
class Cleanup(Resumer):
    _db: Database
    _storage: Storage
    _connections: Connections

    def run(self, claim: ClaimRow, owner: Owner, error: BaseException | None) -> None:
        """Give up on the copy that was being made. `error` is why, or None if its owner has gone."""
        # A create that timed out may still land, so it is given a lease's time before its name is deleted.
        may_land = isinstance(error, OutcomeUnknown)
        cause = cause_of(claim, error) if error else "it was interrupted"
        claim = self._db.write(lifecycle.mark_for_cleanup, claim, owner, cause, may_land)
        if may_land:
            self._db.write(claims.defer_to_reconcile, claim, owner.lease_s)
        else:
            self.resume(claim, owner)

    def give_up_all(self, made: Sequence[ClaimRow], owner: Owner, cause: str, may_land: str | None = None) -> None:
        """As `run`, for a set. `may_land` is the id of a claim whose create call timed out."""
        for claim in self._db.write(lifecycle.mark_all_for_cleanup, made, owner, cause, may_land):
            with engine.best_effort(f"the cleanup of {claim.backend_name} on {claim.pool}"):
                if claim.id == may_land:
                    self._db.write(claims.defer_to_reconcile, claim, owner.lease_s)
                else:
                    self.resume(claim, owner)

    def resume(self, claim: ClaimRow, owner: Owner) -> None:
        if claim.state is ClaimState.SCRATCH and claim.kind == ClaimKind.VOLUME:
            row = self._db.read(volumes.get, str(claim.volume_id))
            if row and row.operation is Operation.REVERT:
                raise BackendError(f"{claim.backend_name} on {claim.pool} is kept until its volume's revert has ended")
        try:
            with self._connections.unmapped(claim, owner):
                space_kept = self._storage.delete_garbage(claim)
        except LedgerError:
            raise
        except CapacityError as error:
            in_use = isinstance(error, VolumeInUse) and self._may_have_been_pivoted_to(claim)
            self._db.write(live_moves.orphan if in_use else claims.defer_to_reconcile, claim)
            raise
        self._db.write(claims.release, claim, space_kept)

    def _may_have_been_pivoted_to(self, claim: ClaimRow) -> bool:
        """If so, a VM may be writing to this aborted target, and only an operator can choose between the copies."""
        found = None if claim.mirror is None else self._storage.listed(claim)
        return claim.mirror is not None and not (found and UNFINISHED_TAG in found.tags)


def cause_of(claim: ClaimRow, error: BaseException) -> str:
    """An attempt's failure, led by its pool's name."""
    text = describe(error)
    return text if text.startswith((f"{claim.pool}:", f"{claim.pool} ")) else f"{claim.pool}: {text}"
