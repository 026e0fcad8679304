"""Which volumes must share a pool, and which must not. A rule binds both of its volumes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger.claims import LostRace
from capacity.ledger.database import chunks
from capacity.ledger.schema import affinities, claims, pools, volumes
from capacity.model import Affinities
from capacity.model.states import ClaimState

_OF_ONE = (affinities.c.subject == sa.bindparam("one")) | (affinities.c.other == sa.bindparam("one"))
_DROP = sa.delete(affinities).where(_OF_ONE)


class Affinity(NamedTuple):
    """Whose rules to follow: those stored for `subject`, and the volumes that its request names."""

    subject: str | None = None
    same_pool_as: tuple[str, ...] = ()
    different_pool_from: tuple[str, ...] = ()
    #: The volumes that are claimed on one pool with it, in one transaction. Where they are now doesn't bind it.
    moving_with: frozenset[str] = frozenset()


class Rule(NamedTuple):
    together_on: tuple[str, ...] | None = None
    apart_from: tuple[str, ...] = ()


def rule(tx: sa.Connection, affinity: Affinity) -> Rule:
    stored = _stored(tx, affinity)
    return combine(affinity, stored, _pools_of(tx, {*stored, *affinity.same_pool_as, *affinity.different_pool_from}))


def combine(affinity: Affinity, stored: Mapping[str, bool], where: Mapping[str, set[str]]) -> Rule:
    """`stored` says of each partner whether to be with it, and `where` gives the pools that it is on."""

    def sole_pool(volume_id: str) -> set[str]:
        # A volume in mid-move is on two pools, and could end on either.
        return found if len(found := where.get(volume_id, set())) == 1 else set()

    required = [sole_pool(other) for other, together in stored.items() if together and other in where]
    if affinity.same_pool_as:
        required.append(set().union(*map(sole_pool, affinity.same_pool_as)))
    avoided = [*affinity.different_pool_from, *(other for other, together in stored.items() if not together)]
    return Rule(
        tuple(sorted(set.intersection(*required))) if required else None,
        tuple(sorted({name for other in avoided for name in where.get(other, ())})),
    )


def bind(tx: sa.Connection, affinity: Affinity, subject: str, pool: str) -> None:
    """Within a claim's transaction: make sure that the pool still suits the rules, and store the new ones."""
    named = {*affinity.same_pool_as, *affinity.different_pool_from}
    if not (others := named | set(_stored(tx, affinity))):
        return
    # Lock the partners' rows. A rival that is placing one of them writes its row too, so one of the two
    # transactions waits, and then sees the pool that the other chose.
    for chunk in chunks(sorted(others)):
        tx.execute(sa.update(volumes).where(volumes.c.id.in_(chunk)).values(tenant=volumes.c.tenant))
    now = rule(tx, affinity)
    if pool in now.apart_from or (now.together_on is not None and pool not in now.together_on):
        raise LostRace
    if named:
        where = _pools_of(tx, affinity.same_pool_as)
        rules = {other: True for other in affinity.same_pool_as if pool in where.get(other, ())}
        rules |= dict.fromkeys(affinity.different_pool_from, False)
        tx.execute(sa.delete(affinities).where(affinities.c.subject == subject))
        tx.execute(sa.insert(affinities), [{"subject": subject, "other": o, "together": t} for o, t in rules.items()])


def everything(tx: sa.Connection) -> tuple[dict[str, dict[str, bool]], dict[str, set[str]]]:
    """Each volume's partners, and their pools, as `combine` takes them."""
    partners: dict[str, dict[str, bool]] = {}
    for subject, other, together in tx.execute(sa.select(affinities)):
        partners.setdefault(subject, {})[other] = partners.setdefault(other, {})[subject] = together
    return partners, _pools_of(tx, partners)


def of_volume(tx: sa.Connection, volume_id: str) -> Affinities:
    stored = sorted(_stored(tx, Affinity(volume_id)).items())
    return Affinities(*(tuple(other for other, together in stored if together is want) for want in (True, False)))


def remove(tx: sa.Connection, volume_id: str, other_id: str | None) -> Affinities:
    """Its rule with that volume, or all its rules. Returns those that are left."""
    pair = sa.true() if other_id is None else (affinities.c.subject == other_id) | (affinities.c.other == other_id)
    tx.execute(_DROP.where(pair), {"one": volume_id})
    return of_volume(tx, volume_id)


def hand_over(tx: sa.Connection, claim_id: str, volume_id: str) -> None:
    tx.execute(sa.update(affinities).where(affinities.c.subject == claim_id).values(subject=volume_id))


def drop(tx: sa.Connection, volume_or_claim_id: str) -> None:
    tx.execute(_DROP, {"one": volume_or_claim_id})


def _stored(tx: sa.Connection, affinity: Affinity) -> dict[str, bool]:
    if affinity.subject is None:
        return {}
    rows = tx.execute(sa.select(affinities).where(_OF_ONE), {"one": affinity.subject})
    found = {(other if subject == affinity.subject else subject): together for subject, other, together in rows}
    # An earlier attempt's choice among these doesn't bind the next one.
    unbound = {*affinity.same_pool_as, *affinity.moving_with}
    return {other: together for other, together in found.items() if other not in unbound}


def _pools_of(tx: sa.Connection, ids: Collection[str]) -> dict[str, set[str]]:
    columns = (sa.func.coalesce(claims.c.volume_id, claims.c.id), pools.c.name, claims.c.state)
    placed = sa.select(*columns).join_from(claims, pools, claims.c.pool_id == pools.c.id)
    found: dict[str, set[str]] = {}
    for chunk in chunks(ids):
        # The state is checked here, or SQLite would search by it instead of by the ids.
        for subject, name, state in tx.execute(placed.where(claims.c.volume_id.in_(chunk) | claims.c.id.in_(chunk))):
            if ClaimState(state).rule.places_volume:
                found.setdefault(subject, set()).add(name)
    return found
