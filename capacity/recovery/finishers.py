"""How each kind of interrupted work is finished, by the owner that has taken it over."""

from collections.abc import Callable
from typing import NamedTuple

from capacity import survey, tags
from capacity.core import Core
from capacity.errors import BackendError, CapacityError, LedgerError, OutcomeUnknown
from capacity.flows import leftovers, steps
from capacity.ledger import lifecycle
from capacity.ledger.claims import DISPUTED, ClaimRow, Owner
from capacity.ledger.schema import ClaimState


class Finisher(NamedTuple):
    action: str
    #: Returns what it did, if that was something else.
    finish: Callable[[Core, ClaimRow, Owner], str | None]


def _finish_create(core: Core, claim: ClaimRow, owner: Owner) -> None:
    can_list = core.reach(claim)[0].supports("list_volumes")
    if can_list and not steps.listed(core, claim):
        # Or an empty volume would stand in for the real one.
        survey.require_nowhere_else(core, claim)
    try:
        made = steps.make(core, claim)
    except LedgerError:
        raise
    except CapacityError as error:
        # In a ledger from a backup, this may be a volume that was acknowledged since, and holds data.
        if not can_list or steps.listed(core, claim):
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
    except LedgerError:
        raise
    except CapacityError as error:
        # A backend that can't be asked has said nothing about what the interrupted call did or left.
        steps.give_up_growth(core, growth, owner, error if _answers(core, growth) else OutcomeUnknown())
        raise
    steps.confirm_growth(core, growth, before)


def _answers(core: Core, claim: ClaimRow) -> bool:
    try:
        steps.listed(core, claim)
    except CapacityError:
        return False
    return True


def _finish_delete(core: Core, claim: ClaimRow, owner: Owner) -> str | None:
    found = steps.listed(core, claim)
    steps.require_tagged(core, claim, found)
    # In a ledger from a backup, the volume may have gone back into use since.
    if found and tags.is_spared(found.tags, claim):
        core.db.write(lifecycle.call_off_delete, claim)
        return "keep a volume whose delete was called off"
    if claim.digest == DISPUTED and (found or not core.reach(claim)[0].supports("list_volumes")):
        raise BackendError(f"the delete of volume {claim.volume_id} may have been called off; see `capacity audit`")
    steps.delete(core, claim, owner)
    steps.finish_delete(core, str(claim.volume_id), claim)
    return None


FINISHERS = {
    ClaimState.CREATING: Finisher("finish a create", _finish_create),
    ClaimState.EXTENDING: Finisher("finish an extend", _finish_extend),
    ClaimState.COPYING: Finisher("undo a move", leftovers.remove_target),
    ClaimState.RETIRING: Finisher("remove a move's source", leftovers.remove_source),
    ClaimState.DELETING: Finisher("finish a delete", _finish_delete),
    ClaimState.CLEANUP: Finisher("clean up after a failure", lambda core, claim, _: steps.clean_up(core, claim)),
}
