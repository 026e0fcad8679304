"""How each kind of interrupted work is finished, by the owner that has taken it over."""

from collections.abc import Callable
from typing import NamedTuple

from capacity import tags
from capacity.core import Core
from capacity.errors import CapacityError, LedgerError, OutcomeUnknown
from capacity.flows import leftovers, steps
from capacity.ledger import lifecycle
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.schema import ClaimState


class Finisher(NamedTuple):
    action: str
    #: Returns what it did, if that was something else.
    finish: Callable[[Core, ClaimRow, Owner], str | None]


def _finish_create(core: Core, claim: ClaimRow, owner: Owner) -> None:
    try:
        made = steps.make(core, claim)
    except LedgerError:
        raise
    except CapacityError as error:
        # In a ledger from a backup, this may be a volume that was acknowledged since, and holds data.
        if not core.reach(claim)[0].supports("list_volumes") or steps.listed(core, claim):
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
        steps.give_up_growth(core, growth, owner, error)
        raise
    steps.confirm_growth(core, growth, before)


def _finish_delete(core: Core, claim: ClaimRow, owner: Owner) -> str | None:
    found = steps.listed(core, claim)
    # In a ledger from a backup, the volume may have gone back into use since.
    if found and not core.is_foreign(claim, found) and (spared := tags.spared(found.tags)) > claim.spared:
        core.db.write(lifecycle.call_off_delete, claim, spared)
        return "keep a volume whose delete was called off"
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
