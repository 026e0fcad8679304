"""The transaction that takes claims: their rows, their volumes' part, and the compare-and-swap on the budgets."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger import affinity, budgets, changes, claims, dependants, lifecycle, volume_types, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.claims import ClaimRow, LostRace, Owner
from capacity.ledger.database import may_have_committed
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.schema import NOT_ENDED
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model.decision import Choice
from capacity.model.pool import STORE_RESOURCES
from capacity.model.states import Operation


class RetryCreate(NamedTuple):
    """Put a volume that has no claim on this one: after a failed attempt, or when it is in error."""

    after_error: bool


class BeginOperation(NamedTuple):
    """Mark the volume as busy, if it is still as the caller saw it."""

    seen: VolumeRow
    operation: Operation
    #: `seen` has the type that the operation will give it, not the one that it had.
    retypes: bool = False


#: What happens to the volume in the claim's transaction. A new one is inserted. An unused claim has none yet.
VolumeChange = NewVolume | RetryCreate | BeginOperation | None


def adds_a_volume(change: VolumeChange) -> bool:
    """Whether the claim adds one to its tenant's number of volumes or snapshots."""
    return change is None or isinstance(change, NewVolume)


class ProposedClaim(NamedTuple):
    """A claim that has been decided on, but not yet taken."""

    claim: ClaimRow
    pool: PoolRecord
    legs: Sequence[BudgetLeg]
    volume_change: VolumeChange = None
    affinity: Affinity = Affinity()
    #: What it is made from, as the caller saw it.
    source: VolumeRow | None = None
    #: What its driver will keep back for the records of shared blocks.
    margin_bytes: int = 0
    choice: Choice | None = None


def take(tx: sa.Connection, proposals: Sequence[ProposedClaim], lease_s: float) -> list[int]:
    """Take all of them, or raise. Returns the numbers that this got in the list of changes."""
    store_ids = {each.claim.store_id for each in proposals}
    if may_have_committed(tx):
        # The lock waits for the earlier run, should it still be committing.
        budgets.lock_stores(tx, store_ids)
        if claims.get(tx, proposals[0].claim.id):
            return []
    claims.insert(tx, [(each.claim, each.choice) for each in proposals], lease_s, NOT_ENDED)
    budgets.write_legs(tx, {each.claim.id: each.legs for each in proposals})
    for each in proposals:
        _change_volume(tx, each, lease_s)
    numbers = changes.record(tx, store_ids, totals_only=True)
    # Last, because rivals wait for these rows from here to the commit.
    if not budgets.charge_if_room(tx, [(each.pool.id, each.pool.generation, each.legs) for each in proposals]):
        raise LostRace
    for each in (each for each in proposals if each.margin_bytes):
        keep_back(tx, each.pool, each.margin_bytes)
    return numbers


def keep_back(tx: sa.Connection, pool: PoolRecord, margin_bytes: int) -> None:
    """Lower the limits now, as the report that first shows this margin would."""
    changes.record(tx, [pool.state.store], totals_only=True)
    budgets.lower_limits(tx, [pool.budget_id(resource) for resource in STORE_RESOURCES], margin_bytes)


def _change_volume(tx: sa.Connection, proposal: ProposedClaim, lease_s: float) -> None:
    claim, change, zone = proposal.claim, proposal.volume_change, proposal.pool.state.settings.availability_zone
    if (adds_a_volume(change) or claim.state.rule.move_target) and (type_name := claim.spec.get("volume_type")):
        volume_types.require_type(tx, type_name)
    if proposal.source:
        dependants.require_source(tx, proposal.source)
    match change:
        case NewVolume():
            volumes.insert(tx, change, claim, zone, Owner(str(claim.owner), lease_s))
        case RetryCreate(after_error):
            lifecycle.retry_create(tx, claim, zone, Owner(str(claim.owner), lease_s), after_error)
        case BeginOperation(seen, operation, retypes):
            lifecycle.begin(tx, seen, operation, retypes)
    if any(proposal.affinity):
        affinity.bind(tx, proposal.affinity, claim.volume_id or claim.id, claim.pool)
