"""The pools' and backends' own records: disabling, renaming and forgetting."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from capacity import accounting
from capacity.errors import Conflict, NotFound
from capacity.ledger import (
    adoption,
    affinity,
    budgets,
    changes,
    claims,
    move_space,
    report_limits,
    samples,
    settings,
    store_names,
    volumes,
    written,
)
from capacity.ledger.budgets import BudgetLeg
from capacity.ledger.clock import NOW
from capacity.ledger.database import chunks, may_have_committed
from capacity.ledger.pool_records import PoolRecord, read_pools
from capacity.ledger.schema import backends, connections, legs, pools, stores
from capacity.ledger.schema import budgets as budget_table
from capacity.ledger.schema import claims as claim_table
from capacity.model import Resource
from capacity.model.pool import STORE_RESOURCES
from capacity.model.states import COUNTED, MIRRORED, ClaimKind

# A stamp from the future was made before the clock was set back, and says nothing.
_BACKENDS = sa.select(
    backends.c.name,
    backends.c.began_us,
    (backends.c.began_us <= NOW) & (backends.c.fresh_until_us > NOW),
    backends.c.hung,
    NOW - backends.c.began_us,
)


class BackendRow(NamedTuple):
    name: str
    began_us: int
    fresh: bool
    hung: bool
    age_us: int


def backend_rows(tx: sa.Connection, names: Collection[str] | None = None) -> dict[str, BackendRow]:
    """By name. With many `names` or none, every backend's row is read."""
    query = _BACKENDS.where(backends.c.name.in_(names)) if names is not None and len(names) < 500 else _BACKENDS
    return {row[0]: BackendRow(*row) for row in tx.execute(query)}


def add_backends(tx: sa.Connection, names: Sequence[str]) -> None:
    known = set(tx.execute(sa.select(backends.c.name).where(backends.c.name.in_(names))).scalars())
    if rows := [
        {"name": name, "began_us": 0, "fresh_until_us": 0, "hung": False} for name in names if name not in known
    ]:
        tx.execute(sa.insert(backends), rows)


def set_disabled(tx: sa.Connection, record: PoolRecord, disabled: bool) -> None:
    budgets.lock_stores(tx, store_ids := changes.store_of(tx, record.id))
    tx.execute(sa.update(pools).where(pools.c.id == record.id).values(disabled=disabled))
    changes.record(tx, store_ids)


def rewrite_legs(tx: sa.Connection, before: PoolRecord) -> None:
    """Bring a pool's claims in line with its new ratio, provisioning or store."""
    store_id = tx.execute(sa.select(pools.c.store_id).where(pools.c.id == before.id)).scalar_one()
    tx.execute(sa.update(budget_table).where(budget_table.c.pool_id == before.id).values(store_id=store_id))
    after = next(record for record in read_pools(tx, [store_id]) if record.id == before.id)
    now = after.state
    live = (claim_table.c.pool_id == before.id) & claim_table.c.state.in_(COUNTED)
    # This also locks the claims: it waits for the transactions that are changing one, and keeps new ones out.
    tx.execute(
        sa.update(claim_table).where(live).values(copy_bytes=claim_table.c.copy_bytes if now.figures.thin else 0)
    )
    amounts = {}
    for row in tx.execute(sa.select(*claim_table.c["id", "state", "size_bytes", "copy_bytes"]).where(live)):
        amounts[row.id] = accounting.space_amounts(now.settings, now.figures, row.size_bytes)
        amounts[row.id][Resource.DISK] += row.copy_bytes if row.state in move_space.STATES_WITH_LEG else 0
    for resource in STORE_RESOURCES:
        old_id, new_id = before.budget_id(resource), after.budget_id(resource)
        ours = (legs.c.budget_id == old_id) & legs.c.claim_id.in_(sa.select(claim_table.c.id).where(live))
        was = sum(tx.execute(sa.select(legs.c.amount).where(ours)).scalars())
        tx.execute(sa.delete(legs).where(ours))
        budgets.add(tx, [BudgetLeg(old_id, resource, -was)], shift_limits=old_id != new_id)
        new_legs = {claim_id: [BudgetLeg(new_id, resource, each[resource])] for claim_id, each in amounts.items()}
        budgets.write_legs(tx, new_legs)
        budgets.add(tx, [BudgetLeg(new_id, resource, sum(leg.amount for (leg,) in new_legs.values()))])


def rename(tx: sa.Connection, old: str, new: str) -> None:
    """Follow a backend's new name. All of its pools go with it."""
    rows = tx.execute(sa.select(pools.c.id, pools.c.name, pools.c.store_id).where(pools.c.backend == old)).all()
    if not rows:
        raise NotFound(f"there is no pool of a backend {old!r}")
    if tx.execute(sa.select(pools.c.id).where(pools.c.backend == new)).first():
        raise Conflict(
            f"the ledger already has a pool of {new}; if that one is empty, run `capacity pool forget` on it"
        )
    budgets.lock_stores(tx, {row.store_id for row in rows})
    for row in rows:
        names = {"backend": new, "name": new + row.name.removeprefix(old), "generation": pools.c.generation + 1}
        tx.execute(sa.update(pools).where(pools.c.id == row.id).values(names))
    # A process that still has the old section must not enter the same storage a second time.
    settings.record_forgotten(tx, old, (row.name for row in rows))
    settings.record_returned(tx, (new + row.name.removeprefix(old) for row in rows))
    add_backends(tx, [new])
    tx.execute(sa.delete(backends).where(backends.c.name == old))
    changes.record(tx, None)


def forget(tx: sa.Connection, seen: PoolRecord, with_volumes: bool) -> list[str]:
    """Remove a pool and its claims. Returns the ids of the volumes that went with it."""
    name, lost = seen.state.name, list[str]()
    budgets.lock_stores(tx, [seen.state.store])
    record = next((each for each in read_pools(tx, [seen.state.store]) if each.id == seen.id), None)
    if record is None and may_have_committed(tx):
        return lost
    if record is None:
        raise Conflict(f"{name} has just been changed by someone else")
    live = [claim for claim in claims.on_pool(tx, record.id) if claim.state in COUNTED]
    if live and not with_volumes:
        raise Conflict(
            f"{name} still holds {len(live)} volumes or claims, with snapshots and the trash; drain it or, if it is "
            "gone for good, forget it with --force"
        )
    for move in claims.in_states(tx, MIRRORED):
        # Its VM may be on either copy, so the other must not be dropped from the books, nor taken for the volume.
        if move.volume_id in (claim.volume_id for claim in live):
            end = f"capacity move {'abort' if move.pool_id == record.id else 'commit'} --force {move.id}"
            raise Conflict(f"volume {move.volume_id} is in a live move; to keep its other copy, first run `{end}`")
    for claim in live:
        if claim.owner and claim.in_progress:
            raise Conflict(f"work on volume {claim.volume_id} is under way on {name}")
        if claim.state.rule.move_target:
            volumes.change(tx, claim.volume_id, {}, operation=None)
        elif claim.volume_id and volumes.change(tx, claim.volume_id, {"claim_id": claim.id}):
            adoption.remove_volume(tx, volumes.lock(tx, claim.volume_id), "its pool was forgotten")
            lost += [claim.volume_id] if claim.kind == ClaimKind.VOLUME else []
        budgets.give_back(tx, claim.id, shift_limits=True)
        affinity.drop(tx, claim.id)
    tx.execute(sa.delete(connections).where(connections.c.pool_id == record.id))
    tx.execute(sa.delete(claim_table).where(claim_table.c.pool_id == record.id))
    tx.execute(sa.delete(budget_table).where(budget_table.c.pool_id == record.id))
    tx.execute(sa.delete(pools).where(pools.c.id == record.id))
    samples.drop(tx, record.id)
    written.drop(tx, record.id)
    if not tx.execute(sa.select(pools.c.id).where(pools.c.backend == record.state.backend)).first():
        tx.execute(sa.delete(backends).where(backends.c.name == record.state.backend))
    settings.record_forgotten(tx, record.state.backend, [name])
    report_limits.leave_store(tx, record)
    drop_empty_stores(tx, [record.state.store])
    changes.record(tx, None)
    return lost


def drop_empty_stores(tx: sa.Connection, store_ids: Collection[int]) -> None:
    for chunk in chunks(store_ids):
        empty = set(chunk) - set(tx.execute(sa.select(pools.c.store_id).where(pools.c.store_id.in_(chunk))).scalars())
        tx.execute(sa.delete(budget_table).where(budget_table.c.store_id.in_(empty)))
        store_names.drop(tx, empty)
        tx.execute(sa.delete(stores).where(stores.c.id.in_(empty)))
