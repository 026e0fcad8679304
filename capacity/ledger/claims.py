"""Claims: taking them, swapping their state, and releasing them."""

import functools
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import budgets, changes, order
from capacity.ledger.budgets import Draw
from capacity.ledger.database import Row, in_doubt
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import (
    ENDED,
    LEASED,
    NEWEST_ROUND,
    NOW,
    PASSING,
    UNSETTLED,
    ClaimState,
    claims,
    pools,
    to_text,
    to_us,
    volumes,
)
from capacity.ledger.view import PoolRecord
from capacity.model import Resource, Status
from capacity.model.pool import TENANT_RESOURCES

#: In place of a digest: the backend doesn't bear out that this copy may go, so only an operator removes it.
DISPUTED = "diverged"
TOMBSTONE_S = 24 * 3600
# Longer than any report's window: its timeout and its age.
_ENDED_KEPT_S = 3600


class LostRace(Exception):
    """What the decision read has changed. Nothing was claimed; decide again."""


class Superseded(Exception):
    """Someone else has taken this work over. Touch nothing on the backend."""


class Owner(NamedTuple):
    """One operation's token, and how long its hold lasts without a renewal."""

    token: str
    lease_s: float


class ClaimRow(NamedTuple):
    id: str
    state: ClaimState
    pool_id: int
    volume_id: str | None
    tenant: str
    size_bytes: int
    backend_name: str
    location: str | None
    #: The request's type, extra specs and placement wishes.
    spec: Mapping[str, Any]
    owner: str | None
    tombstone: bool
    digest: str | None
    pool: str
    store_id: int
    expired: bool = False
    copy_bytes: int = 0
    open_deletes: int = 0
    delete_ids: str | None = None

    @property
    def backend(self) -> str:
        return self.pool.partition("#")[0]


class Bid(NamedTuple):
    """A claim that has been decided on, but not yet taken."""

    claim: ClaimRow
    pool: PoolRecord
    draws: Sequence[Draw]

    @property
    def amounts(self) -> dict[Resource, int]:
        """What it takes from its pool and its store."""
        return {draw.resource: draw.amount for draw in self.draws if draw.resource not in TENANT_RESOURCES}


_STORED = ClaimRow._fields[:12]
_LEASE = NOW + sa.bindparam("lease_us")
_EXPIRED = claims.c.lease_until_us < NOW
#: What a new claim has in the columns that only later steps set.
_LATER = {"copy_bytes": 0, "open_deletes": 0, "delete_ids": None}
_SELECT = sa.select(
    *(claims.c[name] for name in _STORED),
    pools.c.name,
    pools.c.store_id,
    _EXPIRED,
    *(claims.c[name] for name in _LATER),
).join_from(claims, pools, claims.c.pool_id == pools.c.id)
_BY_ID = _SELECT.where(claims.c.id == sa.bindparam("claim"))
_INSERT = Prepared(
    sa.insert(claims).values(
        {column.name: sa.bindparam(column.name) for column in claims.c} | {"lease_until_us": _LEASE}
    )
)


def new_id() -> str:
    """In order of time, so that new rows go at the end of their indexes and a commit writes fewer pages."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


def join_delete_ids(*lists: str | None) -> str:
    """As many of the newest as fit in a tag."""
    ids = dict.fromkeys(each for joined in lists for each in (joined or "").split(".") if each)
    return ".".join(list(ids)[-14:])


def new_backend_name() -> str:
    return f"vol-{secrets.token_hex(8)}"


def take(tx: sa.Connection, bids: Sequence[Bid], lease_s: float, also: Callable[[sa.Connection], object]) -> list[int]:
    """Take all of the bids, or raise. `also` does the volume's part. Returns the numbers of the changes."""
    store_ids = {bid.claim.store_id for bid in bids}
    if in_doubt(tx):
        budgets.lock_stores(tx, store_ids)
        if get(tx, bids[0].claim.id):
            return []
    insert(tx, bids, lease_s, UNSETTLED)
    also(tx)
    numbers = changes.note(tx, store_ids, totals_only=True)
    # Last, because rivals wait for these rows from here to the commit.
    if not budgets.draw(tx, [(bid.pool.id, bid.pool.terms, bid.draws) for bid in bids]):
        raise LostRace
    return numbers


def insert(tx: sa.Connection, bids: Sequence[Bid], lease_s: float, settled_round: int) -> None:
    same = {
        "lease_us": to_us(lease_s),
        "settled_round": settled_round,
        "deletes": 0,
        "sent_bytes": 0,
        "copied_round": None,
        **_LATER,
    }
    rows = [
        dict(zip(_STORED, claim, strict=False), **same, spec=to_text(claim.spec), location=to_text(claim.location))
        for claim, _, _ in bids
    ]
    _INSERT.run(tx, rows)
    budgets.write_legs(tx, {bid.claim.id: bid.draws for bid in bids})


def swap(tx: sa.Connection, /, claim: ClaimRow, state: ClaimState, lease_s: float = 0, **values: Any) -> bool:
    """Move a claim on from the state and owner that `claim` shows, or raise Superseded.

    False means that an earlier run of this transaction did so, and all the rest of it too.
    """
    match = {"claim": claim.id, "was": claim.state, "token": claim.owner or "", "lease_us": to_us(lease_s)}
    if tx.execute(_swap_to(state), match | values).rowcount:
        return True
    if (
        in_doubt(tx)
        and (now := get(tx, claim.id))
        and (now.state, now.owner) == (state, values.get("owner", claim.owner))
    ):
        return False
    raise Superseded


@functools.cache
def _swap_to(state: ClaimState) -> sa.Update:
    return (
        sa.update(claims)
        .where(
            claims.c.id == sa.bindparam("claim"),
            claims.c.state == sa.bindparam("was"),
            sa.func.coalesce(claims.c.owner, "") == sa.bindparam("token"),
        )
        .values(state=state.value, lease_until_us=_LEASE, settled_round=UNSETTLED if state in LEASED else NEWEST_ROUND)
    )


def release(tx: sa.Connection, claim: ClaimRow) -> bool:
    """Give a claim's space back. Only for what is known to be gone from the backend."""
    if not swap(tx, claim, ClaimState.RELEASED):
        return False
    budgets.give_back(tx, claim.id)
    changes.note(tx, [claim.store_id], totals_only=True)
    return True


def park(tx: sa.Connection, /, claim: ClaimRow, for_s: float = 0, **values: Any) -> None:
    """Leave a claim as it is, for `reconcile` to take up after so many seconds."""
    swap(tx, claim, claim.state, for_s, owner=None, **values)


def take_over(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> ClaimRow:
    """Become the owner of a claim whose lease has run out."""
    # Its old owner may be only paused, just before its create.
    tombstone = claim.tombstone or claim.state in (ClaimState.CREATING, ClaimState.COPYING)
    match = {"claim": claim.id, "was": claim.state, "token": claim.owner or "", "lease_us": to_us(owner.lease_s)}
    tx.execute(_swap_to(claim.state).where(_EXPIRED), match | {"owner": owner.token, "tombstone": tombstone})
    taken = get(tx, claim.id)
    if taken is None or taken.owner != owner.token:
        raise Superseded
    if claim.state is ClaimState.CREATING:
        mine = {"owner": owner.token, "lease_until_us": NOW + to_us(owner.lease_s)}
        tx.execute(sa.update(volumes).where(volumes.c.id == claim.volume_id).values(mine))
    return taken


def set_leases(tx: sa.Connection, tokens: Collection[str], lease_s: float) -> None:
    """Renew all that these operations own; with 0, hand it to `reconcile`."""
    until = {"lease_until_us": NOW + to_us(lease_s)}
    tx.execute(sa.update(claims).where(claims.c.state.in_(LEASED), claims.c.owner.in_(tokens)).values(until))
    tx.execute(sa.update(volumes).where(volumes.c.status == Status.CREATING, volumes.c.owner.in_(tokens)).values(until))


def get(tx: sa.Connection, claim_id: str) -> ClaimRow | None:
    row = tx.execute(_BY_ID, {"claim": claim_id}).first()
    return None if row is None else _claim(row)


def of_volume(tx: sa.Connection, volume_id: str) -> list[ClaimRow]:
    """Those that hold space."""
    return _where(tx, claims.c.volume_id == volume_id, claims.c.state.not_in(ENDED))


def copies_of(tx: sa.Connection, volume_id: str, with_growth: bool = False) -> list[ClaimRow]:
    """Those under whose names the volume's data may be: not what a failed attempt left."""
    left_out = (ClaimState.CLEANUP,) if with_growth else (ClaimState.CLEANUP, ClaimState.EXTENDING)
    return [claim for claim in of_volume(tx, volume_id) if claim.state not in left_out]


def on_pool(tx: sa.Connection, pool_id: int, backend_name: str | None = None) -> list[ClaimRow]:
    """Those that say something of a name on the pool: all but the ones that have ended without a trace."""
    telling = claims.c.state.not_in(PASSING) | claims.c.tombstone
    named = sa.true() if backend_name is None else claims.c.backend_name == backend_name
    return _where(tx, claims.c.pool_id == pool_id, named, telling)


def released_since(tx: sa.Connection, pool_id: int, round_number: int) -> set[str]:
    """The names of the claims on a pool that were released since that round began."""
    recent = (claims.c.state == ClaimState.RELEASED) & (claims.c.settled_round >= round_number)
    return set(tx.execute(sa.select(claims.c.backend_name).where(claims.c.pool_id == pool_id, recent)).scalars())


def unfinished(tx: sa.Connection) -> list[ClaimRow]:
    """Those with a lease, run out or not."""
    return _where(tx, claims.c.state.in_(LEASED))


def expired(tx: sa.Connection) -> list[ClaimRow]:
    return _where(tx, claims.c.state.in_(LEASED), _EXPIRED)


def tombstones(tx: sa.Connection) -> list[ClaimRow]:
    """Names that must not exist, but under which a create may still land."""
    waiting = (claims.c.state == ClaimState.CLEANUP) & claims.c.owner.is_(None) & ~_EXPIRED
    return _where(tx, (claims.c.state == ClaimState.RELEASED) | waiting, claims.c.tombstone)


def prune(tx: sa.Connection) -> None:
    """Drop the rounds and ended claims that no report's window can reach. Tombstones are `reconcile`'s to drop."""
    cutoff = order.round_before(tx, order.newest_round(tx), _ENDED_KEPT_S)
    tx.execute(
        sa.delete(claims).where(claims.c.state.in_(PASSING), claims.c.settled_round < cutoff, ~claims.c.tombstone)
    )
    order.drop_rounds_before(tx, cutoff)


def drop_old_tombstone(tx: sa.Connection, claim_id: str) -> None:
    # The lease of a released claim ran out when it was released.
    old = (claims.c.state == ClaimState.RELEASED) & (claims.c.lease_until_us < NOW - to_us(TOMBSTONE_S))
    tx.execute(sa.update(claims).where(claims.c.id == claim_id, old).values(tombstone=False))


def stores_freed_since(tx: sa.Connection, round_number: int) -> dict[int, int]:
    """The newest round when a claim was last released on each store."""
    return dict(
        tx.execute(
            sa.select(pools.c.store_id, sa.func.max(claims.c.settled_round))
            .join_from(claims, pools, claims.c.pool_id == pools.c.id)
            .where(claims.c.state == ClaimState.RELEASED, claims.c.settled_round >= round_number)
            .group_by(pools.c.store_id)
        ).all()
    )


def _where(tx: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[ClaimRow]:
    return [_claim(row) for row in tx.execute(_SELECT.where(*conditions))]


def _claim(row: Row) -> ClaimRow:
    return ClaimRow(row[0], ClaimState(row[1]), *row[2:])
