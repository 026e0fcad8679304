"""Finishes the work whose owner has gone."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from capacity.core import Core
from capacity.errors import BackendError, CapacityError, LedgerUnavailable, OutcomeUnknown, describe
from capacity.flows import steps
from capacity.ledger import claims, holds, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.schema import ClaimState
from capacity.model import Repair, Status, Volume

_LONGEST_WAIT_S = 3600
_SLOW_S = 0.5
_ACTIONS = {
    ClaimState.HELD: "release an expired claim",
    ClaimState.CREATING: "finish a create",
    ClaimState.EXTENDING: "finish an extend",
    ClaimState.COPYING: "undo a move",
    ClaimState.RETIRING: "remove a move's source",
    ClaimState.DELETING: "finish a delete",
    ClaimState.CLEANUP: "clean up after a failure",
}


class Reconciler:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._swept_s = -math.inf
        self._resting_until_s = -math.inf

    def run(self) -> list[Repair]:
        return self._run(self._core.db.read(claims.expired), sweep=True)

    def before_refusal(self) -> None:
        """What can be done while a caller waits: no volume is read whole, and tombstones only now and then."""
        began_s = time.monotonic()
        if began_s < self._resting_until_s:
            self.release_expired()
            return
        due = [claim for claim in self._core.db.read(claims.expired) if not claim.digest]
        repairs = self._run(due, sweep=began_s > self._swept_s + self._core.config.conf.claim_lease)
        spent_s = time.monotonic() - began_s
        # Work that fails slowly gets a tenth of the time, and doesn't hold up every refusal.
        if spent_s > _SLOW_S and any(repair.error for repair in repairs):
            self._resting_until_s = began_s + 10 * spent_s

    def release_expired(self) -> None:
        """All that a dry run may do: no backend hears of it."""
        for claim in self._core.db.read(claims.expired):
            if claim.state is ClaimState.HELD:
                with suppress(Superseded):
                    self._take_up(claim, set())

    def settle(self, volume_id: str) -> list[Repair]:
        """Finish what stands in the way of one volume, if its lease has run out."""
        found = self._core.db.read(claims.of_volume, volume_id)
        blocking = (ClaimState.CREATING, ClaimState.EXTENDING, ClaimState.COPYING, ClaimState.DELETING)
        return self._run([c for c in found if c.expired and c.state in blocking], sweep=False, volume_id=volume_id)

    def wait(self, volume_id: str, busy: Callable[[Volume], bool]) -> Volume | None:
        """Wait for another owner's result, or take the work back if that owner goes too. None if it is gone."""
        deadline, pause_s = time.monotonic() + _LONGEST_WAIT_S, 0.01
        failure = None
        while (row := self._core.db.read(volumes.get, volume_id)) and busy(row.volume):
            if failure or time.monotonic() > deadline:
                raise OutcomeUnknown(
                    f"volume {volume_id} is still {row.volume.status}: {failure or 'someone else has it'}"
                )
            time.sleep(pause_s := min(0.5, 2 * pause_s))
            failure = next((repair.error for repair in self.settle(volume_id) if repair.error), None)
        return row.volume if row else None

    def _run(self, due: list[ClaimRow], sweep: bool, volume_id: str | None = None) -> list[Repair]:
        core, repairs = self._core, []
        # A pool that is down or times out is tried once, not once for each of its claims.
        down: dict[str, str] = {}
        with core.reporting() as touched:
            for claim in due:
                with suppress(Superseded):
                    error = _outcome(partial(self._take_up, claim, touched), claim, core, down)
                    repairs.append(Repair(_ACTIONS[claim.state], claim.pool, claim.volume_id, error))
            repairs += self._end_stalled(volume_id)
            if sweep:
                self._swept_s = time.monotonic()
                repairs += self._sweep(touched, down)
        return repairs

    def _take_up(self, claim: ClaimRow, touched: set[str]) -> None:
        core = self._core
        if claim.state is ClaimState.HELD:
            if not core.db.write(holds.drop, claim, only_if_expired=True):
                raise Superseded
            core.note("release", claim)
            return
        with core.leases.operation() as owner:
            claim = core.db.write(claims.take_over, claim, owner)
            touched.add(claim.pool)
            _FINISHERS[claim.state](core, claim, owner)

    def _end_stalled(self, volume_id: str | None) -> Iterator[Repair]:
        db = self._core.db
        for row in db.read(volumes.stalled):
            volume = row.volume
            if volume_id not in (None, volume.id):
                continue
            with suppress(Superseded):
                if volume.status is Status.CREATING:
                    db.write(lifecycle.fail_create, volume.id, row.owner, "its create was interrupted")
                    yield Repair("end an interrupted create", None, volume.id)
                elif not db.read(claims.of_volume, volume.id):
                    db.write(lifecycle.finish_delete, volume.id, None)
                    yield Repair(_ACTIONS[ClaimState.DELETING], None, volume.id)

    def _sweep(self, touched: set[str], down: dict[str, str]) -> Iterator[Repair]:
        """Delete again each name under which a create may have landed late."""
        core = self._core
        for claim in core.db.read(claims.tombstones):
            if error := _outcome(partial(steps.erase, core, claim), claim, core, down):
                yield Repair("remove a late copy", claim.pool, claim.volume_id, error)
            else:
                touched.add(claim.pool)
                core.db.write(claims.drop_old_tombstone, claim.id)


def _outcome(work: Callable[[], None], claim: ClaimRow, core: Core, down: dict[str, str]) -> str | None:
    """Do work on a claim if its pool can be reached. Returns why it failed."""
    try:
        if claim.state is not ClaimState.HELD:
            if claim.pool not in down:
                try:
                    core.reach(claim)
                except BackendError as error:
                    down[claim.pool] = describe(error)
            if claim.pool in down:
                return down[claim.pool]
        work()
    except LedgerUnavailable:
        raise
    except CapacityError as error:
        if isinstance(error, OutcomeUnknown):
            down[claim.pool] = describe(error)
        return describe(error)
    return None


def _finish_create(core: Core, claim: ClaimRow, owner: Owner) -> None:
    try:
        made = steps.make(core, claim)
    except LedgerUnavailable:
        raise
    except CapacityError as error:
        # In a ledger from a backup, this may be a volume that was acknowledged since, and holds data.
        if steps.listed_bytes(core, claim) is not None:
            raise
        core.note("delete", claim)
        try:
            steps.give_up(core, claim, owner, steps.cause_of(claim, error), isinstance(error, OutcomeUnknown))
        finally:
            core.db.write(lifecycle.fail_create, str(claim.volume_id), owner.token, None)
        raise
    core.db.write(lifecycle.confirm, made, made.location)


def _finish_extend(core: Core, growth: ClaimRow, owner: Owner) -> None:
    try:
        before = steps.grow(core, growth)
    except LedgerUnavailable:
        raise
    except CapacityError as error:
        steps.give_up_growth(core, growth, owner, error)
        raise
    steps.confirm_growth(core, growth, before)


def _finish_delete(core: Core, claim: ClaimRow, owner: Owner) -> None:
    steps.delete(core, claim, owner)
    steps.finish_delete(core, str(claim.volume_id), claim)


def _undo_move(core: Core, target: ClaimRow, owner: Owner) -> None:
    _require_other_copy(core, target)
    steps.give_up(core, target, owner, "the move was interrupted", may_land=False)


def _finish_move(core: Core, source: ClaimRow, owner: Owner) -> None:
    _require_other_copy(core, source)
    steps.retire(core, source, owner)


def _require_other_copy(core: Core, claim: ClaimRow) -> None:
    """The ledger may be an old backup, or the backend may have lost a volume: see the copy that is to stay."""
    other = steps.current_claim(core, str(claim.volume_id))
    if other is None or other.id == claim.id or not steps.is_there(core, other):
        raise BackendError(
            f"{claim.backend_name} on {claim.pool} may be the only copy, and is kept; see `capacity audit`"
        )


_FINISHERS: dict[ClaimState, Callable[[Core, ClaimRow, Owner], None]] = {
    ClaimState.CREATING: _finish_create,
    ClaimState.EXTENDING: _finish_extend,
    ClaimState.COPYING: _undo_move,
    ClaimState.RETIRING: _finish_move,
    ClaimState.DELETING: _finish_delete,
    ClaimState.CLEANUP: lambda core, claim, _: steps.clean_up(core, claim),
}
