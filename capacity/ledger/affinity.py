"""Which volumes must share a pool, and which must not. A rule binds both of its volumes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger.claims import LostRace
from capacity.ledger.database import chunks
from capacity.ledger.schema import ClaimState, affinities, claims, pools, volumes

_PLACED = (ClaimState.HELD, ClaimState.CREATING, ClaimState.ACTIVE, ClaimState.COPYING)
_OF_ONE = (affinities.c.subject == sa.bindparam("one")) | (affinities.c.other == sa.bindparam("one"))
_DROP = sa.delete(affinities).where(_OF_ONE)


class Wishes(NamedTuple):
    """Whose rules to follow: those stored for `subject`, and the volumes that its request names."""

    subject: str | None = None
    same_pool_as: tuple[str, ...] = ()
    different_pool_from: tuple[str, ...] = ()


class Rule(NamedTuple):
    together_on: tuple[str, ...] | None = None
    apart_from: tuple[str, ...] = ()


def rule(tx: sa.Connection, wishes: Wishes) -> Rule:
    stored = _stored(tx, wishes)
    return combine(wishes, stored, _pools_of(tx, {*stored, *wishes.same_pool_as, *wishes.different_pool_from}))


def combine(wishes: Wishes, stored: Mapping[str, bool], where: Mapping[str, set[str]]) -> Rule:
    """`stored` says of each partner whether to be with it, and `where` gives the pools that it is on."""

    def settled_on(volume_id: str) -> set[str]:
        # A volume in mid-move is on two pools, and could end on either.
        return found if len(found := where.get(volume_id, set())) == 1 else set()

    musts = [settled_on(other) for other, together in stored.items() if together and other in where]
    if wishes.same_pool_as:
        musts.append(set().union(*map(settled_on, wishes.same_pool_as)))
    shunned = [*wishes.different_pool_from, *(other for other, together in stored.items() if not together)]
    return Rule(
        tuple(sorted(set.intersection(*musts))) if musts else None,
        tuple(sorted({name for other in shunned for name in where.get(other, ())})),
    )


def bind(tx: sa.Connection, wishes: Wishes, subject: str, pool: str) -> None:
    """Within a claim's transaction: make sure that the pool still suits the rules, and store the new ones."""
    named = {*wishes.same_pool_as, *wishes.different_pool_from}
    if not (others := named | set(_stored(tx, wishes))):
        return
    # A rival that places one of them writes its row too, so one of us waits and then sees the other's choice.
    for chunk in chunks(sorted(others)):
        tx.execute(sa.update(volumes).where(volumes.c.id.in_(chunk)).values(tenant=volumes.c.tenant))
    now = rule(tx, wishes)
    if pool in now.apart_from or (now.together_on is not None and pool not in now.together_on):
        raise LostRace
    if named:
        where = _pools_of(tx, wishes.same_pool_as)
        rules = {other: True for other in wishes.same_pool_as if pool in where.get(other, ())}
        rules |= dict.fromkeys(wishes.different_pool_from, False)
        tx.execute(sa.delete(affinities).where(affinities.c.subject == subject))
        tx.execute(sa.insert(affinities), [{"subject": subject, "other": o, "together": t} for o, t in rules.items()])


def everything(tx: sa.Connection) -> tuple[dict[str, dict[str, bool]], dict[str, set[str]]]:
    """Each volume's partners, and their pools, as `combine` takes them."""
    partners: dict[str, dict[str, bool]] = {}
    for subject, other, together in tx.execute(sa.select(affinities)):
        partners.setdefault(subject, {})[other] = partners.setdefault(other, {})[subject] = together
    return partners, _pools_of(tx, partners)


def hand_over(tx: sa.Connection, claim_id: str, volume_id: str) -> None:
    tx.execute(sa.update(affinities).where(affinities.c.subject == claim_id).values(subject=volume_id))


def drop(tx: sa.Connection, volume_or_claim_id: str) -> None:
    tx.execute(_DROP, {"one": volume_or_claim_id})


def _stored(tx: sa.Connection, wishes: Wishes) -> dict[str, bool]:
    if wishes.subject is None:
        return {}
    rows = tx.execute(sa.select(affinities).where(_OF_ONE), {"one": wishes.subject})
    found = {(other if subject == wishes.subject else subject): together for subject, other, together in rows}
    # An earlier attempt's choice among these doesn't bind the next one.
    return {other: together for other, together in found.items() if other not in wishes.same_pool_as}


def _pools_of(tx: sa.Connection, ids: Collection[str]) -> dict[str, set[str]]:
    placed = sa.select(sa.func.coalesce(claims.c.volume_id, claims.c.id), pools.c.name, claims.c.state).join_from(
        claims, pools, claims.c.pool_id == pools.c.id
    )
    found: dict[str, set[str]] = {}
    for chunk in chunks(ids):
        for holder, name, state in tx.execute(placed.where(claims.c.volume_id.in_(chunk) | claims.c.id.in_(chunk))):
            if state in _PLACED:
                found.setdefault(holder, set()).add(name)
    return found
