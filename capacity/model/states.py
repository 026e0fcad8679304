"""The state machine of a claim, as one table. The ledger's swap enforces it, and all else reads it.

docs/architecture.md draws it, and says how to add a state.
"""

from collections.abc import Callable, Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class ClaimKind(StrEnum):
    """A snapshot has a record of its own among the volumes, which its claim's `volume_id` names."""

    VOLUME = "volume"
    SNAPSHOT = "snapshot"


class ClaimState(StrEnum):
    HELD = "held"  # space for a volume that has not been asked for yet
    CREATING = "creating"
    FILLING = "filling"  # being made from a source, or as one of a set: an empty one in its place would be wrong
    SCRATCH = "scratch"  # a temporary snapshot to copy from, or a copy to revert to
    ACTIVE = "active"
    REVERTING = "reverting"
    TRASHING = "trashing"  # the trash mark is being written; a volume in the trash is `active` again
    UNDELETING = "undeleting"  # the trash mark is being cleared
    EXTENDING = "extending"  # the growth of its parent, which is active
    COPYING = "copying"  # a move's target, before the switch
    MIRRORING = "mirroring"  # a live move's target, which no VM has been told to switch to
    PIVOTING = "pivoting"  # the same, once its VM may have switched
    HANDED_OVER = "handed_over"  # a live move's target that is its caller's to fill, and to commit or abort
    RETIRING = "retiring"  # a move's source, after the switch
    DELETING = "deleting"
    CLEANUP = "cleanup"  # what a failed call may have left on the backend
    RELEASED = "released"
    RETAINED = "retained"  # deleted, but the backend keeps its space, and reports it as someone else's
    MERGED = "merged"  # growth that has gone into its parent
    ORPHANED = "orphaned"  # a second copy of a volume that has left the books; `audit` reports it
    FORGOTTEN = "forgotten"  # a volume that was taken off the books on purpose; `audit` doesn't report it

    @property
    def rule(self) -> "Rule":
        return RULES[self]


class Operation(StrEnum):
    """Each has a module of this name in `flows/`."""

    CREATE = "create"
    EXTEND = "extend"
    MOVE = "move"
    LIVE_MOVE = "live_move"
    REVERT = "revert"
    TRASH = "trash"
    DELETE = "delete"
    CLEANUP = "cleanup"


class Content(Enum):
    """What the ledger takes to be on the backend under the claim's name."""

    #: Nothing yet, or nothing that this claim answers for.
    NONE = auto()
    #: The volume's data, whole or in part.
    DATA = auto()
    #: The data of the claim's parent, which has the same name.
    PARENT_DATA = auto()
    #: Nothing of value: the name must be removed, and may not be adopted.
    GARBAGE = auto()


class Rule(NamedTuple):
    """One row of the table."""

    #: The states that may follow. A claim with a lease may also stay in its state, to change its owner or its lease.
    next: tuple[ClaimState, ...] = ()
    #: Its legs count against the budgets.
    counted: bool = False
    #: It has a lease, and `reconcile` takes it up once that has run out.
    leased: bool = False
    #: The operation that `reconcile` hands it to, and what that repair is called. `held` has a lease, but none.
    resumed_by: Operation | None = None
    repair: str = ""
    #: While it lasts, its volume's row has that operation, so a caller who waits for the volume may resume it.
    blocks_volume: bool = False
    content: Content = Content.NONE
    #: The driver methods that may be called for it.
    calls: tuple[str, ...] = ()
    #: Its volume is on this pool or is coming to it, so affinity rules go by it.
    places_volume: bool = False
    #: What is made in this state is tagged as unfinished, until all its data is there.
    unfinished: bool = False
    #: It is to take the place of its volume's copy on record. Data may still be on its way to it.
    move_target: bool = False
    #: It reads its parent, which must stay as it is meanwhile.
    reads_parent: bool = False
    #: Its row is dropped once no report can have been under way while it counted, unless it is a tombstone.
    pruned: bool = False


# fmt: off
_S = ClaimState
_CREATE, _EXTEND, _DELETE = "create_volume", "extend_volume", "delete_volume"
_SNAPSHOT, _CLONE, _REVERT = "snapshot_volume", "clone_volume", "revert_volume"
_ACCESS = ("is_in_use", "connection_info", "adopt_volume", "disconnect_volume")
_CONNECT, _PREALLOCATE = "connect_volume", "preallocate_volume"

RULES: Mapping[ClaimState, Rule] = {
    _S.HELD: Rule(
        next=(_S.CREATING, _S.FILLING),
        counted=True, leased=True, repair="release an expired claim", places_volume=True,
    ),
    _S.CREATING: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.CREATE, repair="finish a create", blocks_volume=True,
        content=Content.DATA, calls=(_CREATE, *_ACCESS), places_volume=True,
    ),
    _S.FILLING: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.CREATE, repair="undo an unfinished create", blocks_volume=True,
        content=Content.DATA, calls=(_CREATE, _SNAPSHOT, _CLONE, *_ACCESS), places_volume=True,
        unfinished=True, reads_parent=True,
    ),
    _S.SCRATCH: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.RELEASED, _S.RETAINED, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.CLEANUP, repair="remove a scratch copy",
        content=Content.GARBAGE, calls=(_CREATE, _SNAPSHOT, _DELETE, *_ACCESS), unfinished=True, reads_parent=True,
    ),
    _S.ACTIVE: Rule(
        next=(_S.REVERTING, _S.TRASHING, _S.UNDELETING, _S.RETIRING, _S.DELETING, _S.FORGOTTEN, _S.ORPHANED),
        counted=True,
        content=Content.DATA, calls=(_CONNECT, *_ACCESS), places_volume=True,
    ),
    _S.REVERTING: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.REVERT, repair="finish a revert", blocks_volume=True,
        content=Content.DATA, calls=(_REVERT, *_ACCESS), places_volume=True, reads_parent=True,
    ),
    _S.TRASHING: Rule(
        next=(_S.ACTIVE, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.TRASH, repair="finish a move to the trash", blocks_volume=True,
        content=Content.DATA, calls=_ACCESS, places_volume=True,
    ),
    _S.UNDELETING: Rule(
        next=(_S.ACTIVE, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.TRASH, repair="finish an undelete", blocks_volume=True,
        content=Content.DATA, calls=_ACCESS, places_volume=True,
    ),
    _S.EXTENDING: Rule(
        next=(_S.MERGED, _S.RELEASED, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.EXTEND, repair="finish an extend", blocks_volume=True,
        content=Content.PARENT_DATA, calls=(_EXTEND,),
    ),
    _S.COPYING: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.MOVE, repair="undo a move", blocks_volume=True,
        content=Content.DATA, calls=(_CREATE, *_ACCESS), places_volume=True, unfinished=True, move_target=True,
    ),
    _S.MIRRORING: Rule(
        next=(_S.PIVOTING, _S.HANDED_OVER, _S.ACTIVE, _S.CLEANUP, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.LIVE_MOVE, repair="undo a live move", blocks_volume=True,
        content=Content.DATA, calls=(_CREATE, _CONNECT, _PREALLOCATE, *_ACCESS), places_volume=True,
        unfinished=True, move_target=True,
    ),
    _S.PIVOTING: Rule(
        next=(_S.ACTIVE, _S.CLEANUP, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.LIVE_MOVE, repair="finish a live move", blocks_volume=True,
        content=Content.DATA, calls=(_CONNECT, _PREALLOCATE, *_ACCESS), places_volume=True, move_target=True,
    ),
    _S.HANDED_OVER: Rule(
        next=(_S.ACTIVE, _S.CLEANUP),
        counted=True,
        content=Content.DATA, calls=(_CONNECT, _PREALLOCATE, *_ACCESS), places_volume=True, move_target=True,
    ),
    _S.RETIRING: Rule(
        next=(_S.RELEASED, _S.RETAINED, _S.CLEANUP, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.MOVE, repair="remove a move's source",
        content=Content.DATA, calls=(_DELETE, *_ACCESS),
    ),
    _S.DELETING: Rule(
        next=(_S.RELEASED, _S.RETAINED, _S.ACTIVE, _S.FORGOTTEN, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.DELETE, repair="finish a delete", blocks_volume=True,
        content=Content.DATA, calls=(_DELETE, *_ACCESS),
    ),
    _S.CLEANUP: Rule(
        next=(_S.RELEASED, _S.RETAINED, _S.ORPHANED),
        counted=True, leased=True, resumed_by=Operation.CLEANUP, repair="clean up after a failure",
        content=Content.GARBAGE, calls=(_DELETE, *_ACCESS),
    ),
    _S.RELEASED: Rule(next=(_S.ORPHANED,), content=Content.GARBAGE, calls=(_DELETE,), pruned=True),
    _S.RETAINED: Rule(pruned=True),
    _S.MERGED: Rule(pruned=True),
    _S.ORPHANED: Rule(pruned=True),
    _S.FORGOTTEN: Rule(),
}
# fmt: on


def states_where(holds: Callable[[Rule], object]) -> tuple[ClaimState, ...]:
    return tuple(state for state, rule in RULES.items() if holds(rule))


COUNTED = states_where(lambda rule: rule.counted)
LEASED = states_where(lambda rule: rule.leased)
PRUNED = states_where(lambda rule: rule.pruned)
#: The states in which a claim waits for its name to be removed from the backend.
REMOVING = states_where(lambda rule: rule.counted and _DELETE in rule.calls)
#: The states in which its owner may be about to create it, or may have.
MAKING = states_where(lambda rule: _CREATE in rule.calls)
READING = states_where(lambda rule: rule.reads_parent)
MOVE_TARGETS = states_where(lambda rule: rule.move_target)
#: The states of a live move's target.
MIRRORED = states_where(lambda rule: rule.move_target and rule.resumed_by is not Operation.MOVE)


def may_follow(was: ClaimState, state: ClaimState) -> bool:
    return state in was.rule.next or (state is was and was.rule.leased)
