"""Claims: their rows, and the swap that takes one from state to state."""

import functools
import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.errors import LedgerError
from capacity.ledger import budgets, changes, order
from capacity.ledger.clock import NOW, to_us
from capacity.ledger.database import Row, chunks, may_have_committed
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import NEWEST_ROUND, NOT_ENDED, claims, connections, pools, to_text, volumes
from capacity.model.decision import Choice
from capacity.model.pool import backend_of
from capacity.model.states import LEASED, MAKING, PRUNED, READING, ClaimKind, ClaimState, Content, Operation, may_follow

TOMBSTONE_S = 24 * 3600
# Longer than any report's window: its timeout and its age.
_ENDED_KEPT_S = 3600


class LostRace(Exception):
    """What the decision read has changed. Nothing was claimed; decide again."""


class Superseded(Exception):
    """Someone else has taken this work over. Touch nothing on the backend."""


class Owner(NamedTuple):
    """One operation's token, and how long its leases last without a renewal."""

    token: str
    lease_s: float


class ClaimRow(NamedTuple):
    """`schema.claims` says what each column means."""

    id: str
    state: ClaimState
    pool_id: int
    pool: str
    store_id: int
    tenant: str
    size_bytes: int
    backend_name: str
    #: The request's type, extra specs and placement keywords.
    spec: Mapping[str, Any]
    kind: str = ClaimKind.VOLUME
    parent_id: str | None = None
    volume_id: str | None = None
    location: str | None = None
    owner: str | None = None
    #: Its lease has run out. That means nothing in a state that has no lease.
    expired: bool = False
    tombstone: bool = False
    digest: str | None = None
    disputed: bool = False
    copy_bytes: int = 0
    open_deletes: int = 0
    delete_ids: str | None = None
    mark: str | None = None
    mirror: Mapping[str, Any] | None = None

    @property
    def backend(self) -> str:
        return backend_of(self.pool)

    @property
    def in_progress(self) -> bool:
        """Whether someone may be at work on it now."""
        return self.state.rule.leased and not self.expired

    @property
    def is_busy(self) -> bool:
        """Whether it is in progress, or is the target of a move that only its caller may end."""
        return self.in_progress or self.state is ClaimState.HANDED_OVER

    @property
    def may_be_erased(self) -> bool:
        """Whether a delete or revert of it may yet land: a call that timed out or was paused outlives its lease."""
        return self.open_deletes > 0 or self.state is ClaimState.REVERTING


_LEASE = NOW + sa.bindparam("lease_us")
_EXPIRED = claims.c.lease_until_us < NOW
#: Its name has gone from the backend.
_DELETED = claims.c.state.in_([ClaimState.RELEASED, ClaimState.RETAINED])
_COLUMNS: dict[str, sa.ColumnElement[Any]] = dict(claims.c.items())
_COLUMNS |= {"pool": pools.c.name, "store_id": pools.c.store_id, "expired": _EXPIRED}
_SELECT = sa.select(*map(_COLUMNS.__getitem__, ClaimRow._fields)).join_from(
    claims, pools, claims.c.pool_id == pools.c.id
)
_BY_ID = _SELECT.where(claims.c.id == sa.bindparam("claim"))
_READING = _SELECT.where(sa.or_(*(claims.c.state == state.value for state in READING)))
_READERS = _READING.where(claims.c.parent_id == sa.bindparam("claim"))
_EXPIRED_READERS = _READING.where(_EXPIRED)
_OF_VOLUME = _SELECT.where(claims.c.volume_id == sa.bindparam("volume"))
_ALL_EXPIRED = _SELECT.where(claims.c.state.in_(LEASED), _EXPIRED)
_DEFERRED = (claims.c.state == ClaimState.CLEANUP) & claims.c.owner.is_(None) & ~_EXPIRED
_TOMBSTONES = _SELECT.where((claims.c.state == ClaimState.RELEASED) | _DEFERRED, claims.c.tombstone)
_INSERT = Prepared(
    sa.insert(claims).values(
        {column.name: sa.bindparam(column.name) for column in claims.c} | {"lease_until_us": _LEASE}
    )
)


def new(
    pool: PoolRecord,
    state: ClaimState,
    tenant: str,
    size_bytes: int,
    spec: Mapping[str, Any],
    kind: ClaimKind = ClaimKind.VOLUME,
) -> ClaimRow:
    """A claim that is not yet in the ledger, with a name on the backend that has never been used."""
    # Ids are in order of time, so that new rows go at the end of their indexes and a commit writes fewer pages.
    claim_id = f"{time.time_ns():016x}{secrets.token_hex(8)}"
    name = f"{'snap' if kind is ClaimKind.SNAPSHOT else 'vol'}-{secrets.token_hex(8)}"[:20]
    return ClaimRow(claim_id, state, pool.id, pool.state.name, pool.state.store, tenant, size_bytes, name, spec, kind)


def insert(
    tx: sa.Connection, new_claims: Iterable[tuple[ClaimRow, Choice | None]], lease_s: float, ended_round: int
) -> None:
    same = {"lease_us": to_us(lease_s), "ended_round": ended_round, "deletes": 0, "sent_bytes": 0, "copied_round": None}
    rows = [
        c._asdict()
        | same
        | {
            "spec": to_text(c.spec),
            "location": to_text(c.location),
            "mirror": to_text(c.mirror),
            "decision": to_text(why),
        }
        for c, why in new_claims
    ]
    _INSERT.run(tx, *rows)


def swap(
    tx: sa.Connection,
    /,
    claim: ClaimRow,
    state: ClaimState,
    lease_s: float = 0,
    only_if: sa.ColumnElement[bool] | None = None,
    **values: Any,
) -> bool:
    """Move a claim on from the state and owner that `claim` shows, or raise Superseded. No state changes otherwise.

    Returns False if an earlier run of this transaction has committed. The caller then skips its other writes.
    """
    statement = _transition(claim.state, state)
    match = {"claim": claim.id, "token": claim.owner or "", "lease_us": to_us(lease_s)}
    if tx.execute(statement if only_if is None else statement.where(only_if), match | values).rowcount:
        return True
    now = get(tx, claim.id) if may_have_committed(tx) else None
    if now and (now.state, now.owner) == (state, values.get("owner", claim.owner)):
        return False
    raise Superseded


@functools.cache
def _transition(was: ClaimState, state: ClaimState) -> sa.Update:
    if not may_follow(was, state):
        raise LedgerError(f"a claim can't go from {was} to {state}: the ledger is damaged, or this is a bug")
    owner = sa.func.coalesce(claims.c.owner, "") == sa.bindparam("token")
    ended_round = NOT_ENDED if state.rule.leased or state.rule.move_target else NEWEST_ROUND
    return (
        sa.update(claims)
        .where(claims.c.id == sa.bindparam("claim"), claims.c.state == was.value, owner)
        .values(state=state.value, lease_until_us=_LEASE, ended_round=ended_round)
    )


def lock(tx: sa.Connection, claim_id: str) -> ClaimRow | None:
    """Read a claim, and keep others from changing it until the commit."""
    tx.execute(sa.update(claims).where(claims.c.id == claim_id).values(owner=claims.c.owner))
    return get(tx, claim_id)


def release(tx: sa.Connection, claim: ClaimRow, space_kept: bool = False) -> bool:
    """Give a claim's space back. Only for a name that is known to be gone from the backend.

    If the backend has kept the space, the limits fall by as much, and rise only once a report shows it to be free.
    """
    state = ClaimState.RETAINED if space_kept else ClaimState.RELEASED
    if not (swap(tx, claim, state, tombstone=False) if space_kept else swap(tx, claim, state)):
        return False
    budgets.give_back(tx, claim.id, shift_limits=space_kept)
    changes.record(tx, changes.store_of(tx, claim.pool_id), totals_only=True)
    return True


def defer_to_reconcile(tx: sa.Connection, /, claim: ClaimRow, after_s: float = 0, **values: Any) -> None:
    """Leave a claim in its state and without an owner, for `reconcile` to take up after so many seconds."""
    swap(tx, claim, claim.state, after_s, owner=None, **values)


def take_over(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> ClaimRow:
    """Become the owner of a claim whose lease has run out."""
    # Its old owner may only be paused, just before its create call, which could then land at any time.
    tombstone = claim.tombstone or claim.state in MAKING
    free = _EXPIRED | (claims.c.owner == owner.token)
    swap(tx, claim, claim.state, owner.lease_s, only_if=free, owner=owner.token, tombstone=tombstone)
    if claim.state.rule.resumed_by is Operation.CREATE:
        mine = {"owner": owner.token, "lease_until_us": NOW + to_us(owner.lease_s)}
        tx.execute(sa.update(volumes).where(volumes.c.id == claim.volume_id).values(mine))
    if (taken := get(tx, claim.id)) is None:
        raise Superseded
    return taken


def take_over_with_set(tx: sa.Connection, claim: ClaimRow, owner: Owner) -> ClaimRow:
    """The members of a set stand or fall together, so one owner takes them all."""
    others = of_set(tx, claim.mark) if claim.state is ClaimState.FILLING else []
    members = {each.id: each for each in (*others, claim)}
    return {key: take_over(tx, members[key], owner) for key in sorted(members)}[claim.id]


def record_location(tx: sa.Connection, claim: ClaimRow) -> None:
    """A location that the claim has already is kept."""
    this = (claims.c.id == claim.id) & claims.c.location.is_(None)
    tx.execute(sa.update(claims).where(this).values(location=claim.location))


def set_leases(tx: sa.Connection, tokens: Collection[str], lease_s: float) -> None:
    """Renew all that these operations own; with 0, hand it to `reconcile`."""
    until = {"lease_until_us": NOW + to_us(lease_s)}
    tx.execute(sa.update(claims).where(claims.c.state.in_(LEASED), claims.c.owner.in_(tokens)).values(until))
    creating = volumes.c.operation == Operation.CREATE
    tx.execute(sa.update(volumes).where(creating, volumes.c.owner.in_(tokens)).values(until))
    tx.execute(sa.update(connections).where(connections.c.owner.in_(tokens)).values(until))


def join_delete_ids(*lists: str | None) -> str:
    """As many of the newest as fit in a tag."""
    ids = dict.fromkeys(each for joined in lists for each in (joined or "").split(".") if each)
    return ".".join(list(ids)[-14:])


def get(tx: sa.Connection, claim_id: str | None) -> ClaimRow | None:
    row = tx.execute(_BY_ID, {"claim": claim_id}).first() if claim_id else None
    return None if row is None else _claim(row)


def choice_of_volume(tx: sa.Connection, volume_id: str) -> Choice | None:
    return choice_of(tx, sa.select(volumes.c.claim_id).where(volumes.c.id == volume_id).scalar_subquery())


def choice_of(tx: sa.Connection, claim_id: str | sa.ScalarSelect[str]) -> Choice | None:
    """Why it went to its pool."""
    stored = tx.execute(sa.select(claims.c.decision).where(claims.c.id == claim_id)).scalar()
    return Choice(*stored) if stored else None


def of_volume(tx: sa.Connection, volume_id: str) -> list[ClaimRow]:
    """The volume's claims that count against the budgets."""
    return [claim for claim in map(_claim, tx.execute(_OF_VOLUME, {"volume": volume_id})) if claim.state.rule.counted]


def copies_of(tx: sa.Connection, volume_id: str, with_growth: bool = False) -> list[ClaimRow]:
    """The claims under whose names the volume's data may be. What a failed attempt left is not among them."""
    contents = (Content.DATA, Content.PARENT_DATA) if with_growth else (Content.DATA,)
    return [c for c in of_volume(tx, volume_id) if c.state.rule.content in contents]


def readers_of(tx: sa.Connection, claim_id: str | None) -> list[ClaimRow]:
    """The unfinished snapshots, clones and reverts that have this claim as their source."""
    return [_claim(row) for row in tx.execute(_READERS, {"claim": claim_id})]


def owners_at_work_on(tx: sa.Connection, claim: ClaimRow) -> set[str]:
    """The tokens of the operations that are under way on its volume, or that are reading it."""
    related = (*of_volume(tx, str(claim.volume_id)), *readers_of(tx, claim.id))
    return {each.owner for each in related if each.owner and each.in_progress}


def still_at_work(tx: sa.Connection, tokens: Collection[str]) -> set[str]:
    live = claims.c.state.in_(LEASED) & claims.c.owner.in_(tokens) & ~_EXPIRED
    return set(tx.execute(sa.select(claims.c.owner).where(live)).scalars())


def make_tombstone(tx: sa.Connection, claim: ClaimRow) -> None:
    """An earlier call to create it may still land, whatever becomes of the claim."""
    tx.execute(sa.update(claims).where(claims.c.id == claim.id).values(tombstone=True))


def expired_readers(tx: sa.Connection) -> list[ClaimRow]:
    return [_claim(row) for row in tx.execute(_EXPIRED_READERS)]


def of_set(tx: sa.Connection, mark: str | None) -> list[ClaimRow]:
    return _where(tx, claims.c.state == ClaimState.FILLING, claims.c.mark == mark)


def by_ids(tx: sa.Connection, claim_ids: Iterable[str]) -> list[ClaimRow]:
    return [claim for chunk in chunks(claim_ids) for claim in _where(tx, claims.c.id.in_(chunk))]


def on_pool(tx: sa.Connection, pool_id: int, backend_name: str | None = None) -> list[ClaimRow]:
    """The claims that reserve a name on the pool: those that count, forgotten ones, and tombstones."""
    reserves = claims.c.state.not_in(PRUNED) | claims.c.tombstone
    named = sa.true() if backend_name is None else claims.c.backend_name == backend_name
    return _where(tx, claims.c.pool_id == pool_id, named, reserves)


def was_deleted(tx: sa.Connection, claim_id: str) -> bool:
    return bool(_where(tx, claims.c.id == claim_id, _DELETED))


def released_since(tx: sa.Connection, pool_id: int, round_number: int) -> set[str]:
    """The names of the claims on a pool that were released since that round began."""
    recent = _DELETED & (claims.c.ended_round >= round_number)
    return set(tx.execute(sa.select(claims.c.backend_name).where(claims.c.pool_id == pool_id, recent)).scalars())


def unfinished(tx: sa.Connection) -> list[ClaimRow]:
    """The claims that have a lease, whether or not it has run out."""
    return in_states(tx, LEASED)


def in_states(tx: sa.Connection, states: Collection[ClaimState]) -> list[ClaimRow]:
    return _where(tx, claims.c.state.in_(states))


def expired(tx: sa.Connection) -> list[ClaimRow]:
    return [_claim(row) for row in tx.execute(_ALL_EXPIRED)]


def overdue(tx: sa.Connection) -> list[ClaimRow]:
    """The work whose owner has gone."""
    return [claim for claim in expired(tx) if claim.state.rule.resumed_by]


def tombstones(tx: sa.Connection) -> list[ClaimRow]:
    """Names that must not exist, but under which a create may still land."""
    return [_claim(row) for row in tx.execute(_TOMBSTONES)]


def prune(tx: sa.Connection) -> None:
    """Drop the rounds and ended claims that are older than any report's window. `reconcile` ends tombstones."""
    cutoff = order.round_before(tx, order.newest_round(tx), _ENDED_KEPT_S)
    tx.execute(sa.delete(claims).where(claims.c.state.in_(PRUNED), claims.c.ended_round < cutoff, ~claims.c.tombstone))
    order.drop_rounds_before(tx, cutoff)


def drop_old_tombstone(tx: sa.Connection, claim_id: str) -> None:
    # A released claim's lease ran out when it was released, and so gives its age.
    old = (claims.c.state == ClaimState.RELEASED) & (claims.c.lease_until_us < NOW - to_us(TOMBSTONE_S))
    tx.execute(sa.update(claims).where(claims.c.id == claim_id, old).values(tombstone=False))


def stores_freed_since(tx: sa.Connection, round_number: int) -> dict[int, int]:
    """The newest round when a claim was last released on each store."""
    return dict(
        tx.execute(
            sa.select(pools.c.store_id, sa.func.max(claims.c.ended_round))
            .join_from(claims, pools, claims.c.pool_id == pools.c.id)
            .where(_DELETED, claims.c.ended_round >= round_number)
            .group_by(pools.c.store_id)
        ).all()
    )


def _where(tx: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[ClaimRow]:
    return [_claim(row) for row in tx.execute(_SELECT.where(*conditions))]


def _claim(row: Row) -> ClaimRow:
    return ClaimRow(row[0], ClaimState(row[1]), *row[2:])
