"""The audit's findings on operations that were interrupted, and on moves that wait for an operator."""

import functools
from collections.abc import Iterator

from capacity.ledger import claims, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.volumes import VolumeRow
from capacity.model import Finding, Remedy
from capacity.model.states import MIRRORED, ClaimState, Operation, states_where
from capacity.recovery import remedies
from capacity.recovery.findings import Findings, about, named, places_text
from capacity.recovery.remedies import RECONCILE, command

MOVING = states_where(lambda rule: rule.resumed_by in (Operation.MOVE, Operation.LIVE_MOVE))


class StalledWork(Findings):
    @functools.cached_property
    def _overdue_claims(self) -> list[ClaimRow]:
        return self._db.read(claims.overdue)

    @functools.cached_property
    def _mistagged(self) -> set[str]:
        return {claim.id for each in self._inventory.pools.values() for claim, _ in each.mistagged}

    def moves(self) -> Iterator[Finding]:
        for claim in self._overdue_claims:
            if claim.state in MOVING and self.is_unreported(claim):
                yield self._stalled_move(claim)
        for claim in self._db.read(claims.in_states, [ClaimState.HANDED_OVER]):
            row = self._db.read(volumes.get, str(claim.volume_id))
            if row and self._inventory.absent & {claim.id, row.claim_id}:
                yield self._live_move(claim, row)

    def others(self) -> Iterator[Finding]:
        for claim in self._overdue_claims:
            if claim.state not in MOVING and self.is_unreported(claim):
                yield self._overdue(claim)

    def _overdue(self, claim: ClaimRow) -> Finding:
        place = (claim.pool, claim.backend_name)
        if claim.state.rule.resumed_by is Operation.CLEANUP:
            return about(
                claim, "awaiting_cleanup", "warning", f"{places_text([place])} is awaiting cleanup", [RECONCILE]
            )
        doubtful = claim.disputed and claim.id not in self._inventory.absent
        if doubtful and claim.state is ClaimState.DELETING and (volume := self.volume_on(claim)):
            text = f"{named(volume)} was being deleted when the backup was taken, and is still there"
            choices = [
                remedies.delete("To delete it", volume),
                remedies.keep("If the delete was called off", volume, *place, claim.may_be_erased),
            ]
            return about(claim, "unconfirmed_delete", "warning", text, choices)
        untagged = not (self._inventory.pools[claim.pool].can_mark or self._inventory.pools[claim.pool].error)
        if doubtful and untagged and claim.state is ClaimState.FILLING and (volume := self.volume_on(claim)):
            text = f"{named(volume)} was being made when the backup was taken, and may have been finished since"
            choices = [remedies.keep("If it was", volume, *place), remedies.delete("If not", volume)]
            return about(claim, "unconfirmed_create", "warning", text, choices)
        choices = [RECONCILE]
        if claim.state is ClaimState.REVERTING and (volume := self.volume_on(claim)):
            purpose = "If that keeps failing, to take it as it is, perhaps half reverted"
            choices.append(remedies.keep(purpose, volume, *place, force=True))
        return about(claim, "interrupted", "warning", f"{claim.kind} {claim.volume_id} was left {claim.state}", choices)

    def _stalled_move(self, claim: ClaimRow) -> Finding:
        place, row = (claim.pool, claim.backend_name), self._db.read(volumes.get, str(claim.volume_id))
        if row is None:
            return self._overdue(claim)
        if claim.state in MIRRORED:
            return self._live_move(claim, row)
        volume = row.volume
        both = [(str(volume.pool), str(volume.backend_name)), place]
        if claim.id not in self._inventory.absent and row.claim_id in self._inventory.absent:
            text = f"{places_text([place])} is the only copy of {named(volume)}, and is kept"
            text += "; it was never finished" if claim.id in self._inventory.unfinished else ""
            self._reported.add(both[0])
            return about(claim, "only_copy", "error", text, self.choices(volume, [place], [claim]))
        if claim.id not in self._inventory.absent and (claim.disputed or claim.id in self._mistagged):
            doubt = "may have been used since the switch" if claim.mark else "differs from the copy on record"
            what = doubt if claim.disputed else "has other tags"
            likely = (
                "If the ledger was restored from a backup, this is the copy that has been in use"
                if claim.state is ClaimState.COPYING
                else f"The volume has been on {volume.pool} since the move"
            )
            role = "new" if claim.state is ClaimState.COPYING else "old"
            text = f"{places_text([place])}, the {role} copy in a move of {named(volume)}, {what}. {likely}"
            return about(claim, "diverged", "error", text, self.choices(volume, both, [claim]))
        text = f"a move of {named(volume)} left {places_text([place])}"
        if self._inventory.pools[claim.pool].listed or self._inventory.pools[claim.pool].error:
            return about(claim, "stalled_move", "warning", text, [RECONCILE])
        # Without a listing, `reconcile` can't tell a copy that is absent from one that it can't open.
        return about(claim, "stalled_move", "warning", text, [RECONCILE, self.choices(volume, both, [claim])[0]])

    def _live_move(self, claim: ClaimRow, row: VolumeRow) -> Finding:
        volume, absent = row.volume, self._inventory.absent
        self._reported.add(source := (str(volume.pool), str(volume.backend_name)))
        old, new = places_text([source]), places_text([(claim.pool, claim.backend_name)])
        unproven = claim.state is ClaimState.MIRRORING and not self._inventory.pools[claim.pool].can_mark
        incomplete = unproven or claim.id in self._inventory.unfinished
        commit = command("move commit" + " --force" * incomplete, claim.id)
        if claim.id in absent:
            text = f"{new}, the target of a move of {named(volume)}, is not there"
            undone = claim.state is ClaimState.MIRRORING and not claim.disputed
            abort = Remedy("To end the move", (command("move abort", claim.id),))
            return about(claim, "stalled_move", "warning", text, [RECONCILE if undone else abort])
        if row.claim_id in absent:
            text = f"{new}, the target of a move, is the only copy of {named(volume)}, and is kept"
            text += "; it was never finished" if claim.id in self._inventory.unfinished else ""
            return about(claim, "only_copy", "error", text, [Remedy("To make it the volume", (commit,))])
        if not claim.disputed:
            return about(claim, "stalled_move", "warning", f"a live move of {named(volume)} left {new}", [RECONCILE])
        text = f"{named(volume)} was in a live move, and nothing shows which copy its VM wrote to last. "
        if incomplete:
            text += "The new one was never seen to be complete"
        else:
            text += "The new one has every write, unless the mirror had failed or the VM has run on the old one since"
        choices = [
            Remedy(f"To keep the new copy, {new}, and delete the old one", (commit,)),
            Remedy(f"To keep the old copy, {old}, and delete the new one", (command("move abort", claim.id),)),
        ]
        return about(claim, "undecided_move", "error", text, choices[::-1] if incomplete else choices)
