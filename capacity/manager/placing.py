"""Claims and creates: from a caller's words to a want, and on to a volume."""

import glob
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypedDict

from capacity import units
from capacity.core import Core
from capacity.errors import Conflict, CreateFailed, InvalidRequest, NotFound, NoValidPool, QuotaExceeded
from capacity.ledger import catalog, holds, volumes
from capacity.ledger.affinity import Wishes
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.schema import ClaimState, to_datetime, to_us
from capacity.ledger.volumes import AlreadyExists, NewVolume, VolumeRow
from capacity.manager import inputs, repeats
from capacity.model import Claim, Request, Status, Volume
from capacity.placement import Want
from capacity.placement.gate import may_name
from capacity.plugins import nearest
from capacity.recovery import Reconciler
from capacity.scheduler.filters import labels, matches

DEFAULT_TENANT = "default"
MAX_CLAIMS = 1000


class Placement(TypedDict, total=False):
    """The keywords that `create_volume`, `claim` and `explain` share."""

    volume_type: str | None
    tenant: str | None
    #: Names or globs, of pools or backends.
    pools: Sequence[str] | str | None
    #: That host's pools, and the shared ones.
    host: str | None
    availability_zone: str | None
    #: The tenant's volumes, by id or name.
    same_pool_as: Any
    different_pool_from: Any


class Asked(NamedTuple):
    """A request that is well formed, with its names not yet looked up."""

    size_bytes: int
    tenant: str | None
    volume_type: str | None
    pools: tuple[str, ...] | None
    host: str | None
    availability_zone: str | None
    same_pool_as: tuple[str, ...]
    different_pool_from: tuple[str, ...]

    @classmethod
    def of(cls, size_gb: object, words: Mapping[str, Any]) -> "Asked":
        for unknown in words.keys() - cls._fields[1:]:
            raise InvalidRequest(f"unknown keyword {unknown!r}{nearest(str(unknown), cls._fields[1:])}")
        pools = None if words.get("pools") is None else inputs.references("pools", words["pools"])
        if pools == ():
            raise InvalidRequest("pools names no pool; leave it out to allow all")
        return cls(
            units.volume_bytes(size_gb),
            inputs.scope(words.get("tenant")),
            inputs.optional("a volume type", words.get("volume_type")),
            pools,
            inputs.optional("a host", words.get("host")),
            inputs.optional("an availability zone", words.get("availability_zone")),
            inputs.references("same_pool_as", words.get("same_pool_as")),
            inputs.references("different_pool_from", words.get("different_pool_from")),
        )

    @property
    def placement(self) -> dict[str, Any]:
        return {word: value for word, value in self._asdict().items() if word not in ("size_bytes", "tenant")}


def want_for(core: Core, asked: Asked, volume_id: str | None = None) -> Want:
    """Look up the request's type, pools and volumes."""
    tenant = asked.tenant or DEFAULT_TENANT
    type_name, specs = type_of(core, asked.volume_type or core.config.conf.default_volume_type)
    pools = _patterns(core, asked.pools) if asked.pools else None
    seed = volume_id or secrets.token_hex(8)
    request = Request(asked.size_bytes, tenant, type_name, specs, pools, asked.host, asked.availability_zone, seed=seed)
    same, different = (
        tuple(core.db.read(volumes.find, each, tenant).volume.id for each in named)
        for named in (asked.same_pool_as, asked.different_pool_from)
    )
    if both := set(same) & set(different):
        raise InvalidRequest(f"a volume can't be both with {min(both)} and apart from it")
    return Want(
        request, Wishes(None, same, different), ClaimState.CREATING if volume_id else ClaimState.HELD, volume_id
    )


def type_of(core: Core, reference: str | None) -> tuple[str | None, Mapping[str, str]]:
    if not reference:
        return None, {}
    kind = core.db.read(catalog.get_type, reference)
    return kind.name, kind.extra_specs


def claim(core: Core, size_gb: object, count: int, words: Mapping[str, Any]) -> list[Claim]:
    listed = size_gb if isinstance(size_gb, list | tuple) else [size_gb]
    if not 0 < inputs.whole("count", count, 1, MAX_CLAIMS) * len(listed) <= MAX_CLAIMS:
        raise InvalidRequest(f"one call can take 1 to {MAX_CLAIMS} claims")
    asks = []
    for each in listed:
        own = {**words, **each} if isinstance(each, Mapping) else {**words, "size_gb": each}
        asks.append(Asked.of(own.pop("size_gb", None), own))
    wants = [want_for(core, asked) for asked in asks for _ in range(count)]
    lease_s = core.config.conf.claim_lease
    return [
        shown(placed.bid.claim, to_datetime(placed.at_us + to_us(lease_s)))
        for placed in core.placer.place(wants, None, lease_s)
    ]


def shown(held: ClaimRow, expires_at: datetime) -> Claim:
    return Claim(held.id, held.pool, held.tenant, held.size_bytes, expires_at)


def create(
    core: Core, reconciler: Reconciler, asked: Asked, new: NewVolume, claim_id: str | None, keyed: bool
) -> Volume:
    """`keyed`: the id is the caller's, so the volume may exist already."""
    from capacity.flows.create import create as run_flow

    new = new._replace(fingerprint=repeats.fingerprint(asked.size_bytes, new, claim_id, asked.placement))
    require_same = partial(_require_same, core, asked, new, claim_id)
    row = core.db.read(volumes.get, new.id) if keyed else None
    try:
        if row is None:
            held = _held(core, asked, claim_id) if claim_id else None
            want = (
                Want.from_spec(held.spec, held.tenant, asked.size_bytes, new.id)
                if held
                else want_for(core, asked, new.id)
            )
            return run_flow(core, want, new, held)
        require_same(row)
        if row.volume.status is Status.ERROR:
            return run_flow(core, Want.from_spec(row.spec, row.volume.tenant, asked.size_bytes, new.id), None)
    except (AlreadyExists, Superseded):
        if row := core.db.read(volumes.get, new.id):
            require_same(row)
    except (NoValidPool, QuotaExceeded, NotFound):
        # A twin of this request may have taken the last room, or the claim, for this very volume.
        twin = core.db.read(volumes.get, new.id) if keyed else None
        if twin is None or (row and twin.volume.status is Status.ERROR):
            raise
        require_same(twin)
    return _result(reconciler, new.id)


def _held(core: Core, asked: Asked, claim_id: str) -> ClaimRow:
    held = core.db.read(holds.find, claim_id, asked.tenant)
    if held is None:
        raise holds.gone(claim_id)
    step_bytes = core.board.record(held.pool).state.figures.step_bytes
    if units.round_up(asked.size_bytes, step_bytes) != held.size_bytes:
        raise InvalidRequest(
            f"claim {claim_id} is for {units.show_gb(held.size_bytes)} GB, not {units.show_gb(asked.size_bytes)}"
        )
    # Repeating the claim's own words is harmless; anything else would be silently ignored.
    if differing := _differing(core, asked, held.tenant, held.spec, only_given=True):
        raise InvalidRequest(f"claim {claim_id} was not taken with this {differing[0]}=; give that when claiming")
    return held


def _differing(core: Core, asked: Asked, tenant: str, spec: Mapping[str, Any], only_given: bool) -> list[str]:
    """The keywords that mean something else than a stored spec does, once their names are looked up."""
    words = [word for word, value in asked.placement.items() if value or not only_given]
    if not words:
        return []
    wanted, stored = map(repeats.meaning, (want_for(core, asked._replace(tenant=tenant)).spec(), spec))
    return [word for word in words if wanted.get(word) != stored.get(word)]


def _require_same(core: Core, asked: Asked, new: NewVolume, claim_id: str | None, row: VolumeRow) -> None:
    tenant = row.volume.tenant
    # A create from a claim may leave its tenant to the claim.
    if tenant == (asked.tenant or (tenant if claim_id else DEFAULT_TENANT)):
        # The same words need no looking up, which might by now find other volumes, or none.
        if row.fingerprint in (
            new.fingerprint,
            repeats.fingerprint_0001(asked.size_bytes, new, claim_id, asked.placement),
        ):
            return
        with suppress(NotFound):
            same_volume = repeats.asks_for_the_same(row.fingerprint, new.fingerprint)
            if same_volume and not _differing(core, asked, tenant, row.spec, only_given=claim_id is not None):
                return
    raise Conflict(f"the volume id {new.id} was used for a different request")


def _result(reconciler: Reconciler, volume_id: str) -> Volume:
    """What someone else has made of this request."""
    volume = reconciler.wait(volume_id, lambda volume: volume.status is Status.CREATING)
    if volume is None or volume.status is Status.DELETING:
        raise Conflict(f"volume {volume_id} was deleted meanwhile")
    if volume.status is Status.ERROR:
        text = f"volume {volume_id} was not created: {'; '.join(volume.causes)}"
        raise CreateFailed(text, volume_id=volume_id, causes=volume.causes)
    return volume


def pools_named(core: Core, name: str) -> dict[str, Any]:
    """A listing's filter for a name that `pools=` takes: a pool's or a backend's, with or without its host."""
    with core.board.held():
        core.board.sync()
        named = [pool for pool in core.board.states.values() if name in labels(pool)]
    if not named:
        raise core.board.not_found(name)
    # A backend may have thousands of pools.
    whole = {pool.backend for pool in named if "#" not in name}
    return {"backends": whole, "pool_names": [pool.name for pool in named if pool.backend not in whole]}


def _patterns(core: Core, patterns: Sequence[str]) -> tuple[str, ...]:
    """A misspelt pool is an error, not a pool that happens to be full."""

    def unknown() -> list[str]:
        with core.board.held():
            states = core.board.states
            return [p for p in patterns if p not in states and not any(matches(pool, [p]) for pool in states.values())]

    if unknown():
        core.reporter.ensure_fresh([name for name in core.config.backends if may_name(core.board, name, patterns)])
        core.board.sync(everything=True)
        # One of a backend that is down may well exist.
        for pattern in unknown():
            if pattern.partition("#")[0] not in core.board.states:
                raise core.board.not_found(pattern)
    # A pool's own name is never read as a glob.
    return tuple(glob.escape(each) if each in core.board.states else each for each in patterns)
