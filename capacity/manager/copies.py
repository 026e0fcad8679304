"""Puts one particular copy on a backend onto the books: as a new volume, or as one that is on record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from capacity import accounting
from capacity.core import Core
from capacity.errors import Conflict, InvalidRequest
from capacity.flows import steps
from capacity.ledger import claims, custody, order, volumes
from capacity.ledger.claims import Bid, ClaimRow, LostRace, Superseded
from capacity.ledger.schema import LIVE, ClaimState
from capacity.ledger.view import PoolRecord
from capacity.ledger.volumes import AlreadyExists, NewVolume, VolumeRow
from capacity.model import BackendVolume, Resource, Status, Volume
from capacity.placement.wants import new_claim, pool_draws
from capacity.units import MAX_VOLUME_BYTES


class Listing(NamedTuple):
    pool: PoolRecord
    volumes: Mapping[str, BackendVolume]
    began_round: int


def listing(core: Core, pool: str) -> Listing:
    """Where the driver can't list, the ledger's own claims stand in."""
    core.reporter.ensure_fresh([pool.partition("#")[0]])
    backend, record = core.reporter.reach(pool)
    began = core.db.write(order.begin_round)
    if backend.supports("list_volumes"):
        listed = backend.call("list_volumes", record.driver_key)
    else:
        live = (c for c in core.db.read(claims.on_pool, record.id) if c.state in LIVE)
        listed = [core.on_backend(claim, record) for claim in live if claim.state is not ClaimState.EXTENDING]
    # The limits rise by what is adopted, which is right only if the stored report has counted it.
    core.reporter.refresh([backend.name])
    return Listing(core.board.record(pool), {each.backend_name: each for each in listed}, began.number)


def as_new_volume(
    core: Core,
    listed: Listing,
    name: str,
    new: NewVolume,
    tenant: str,
    spec: Mapping[str, Any],
    ending: Sequence[ClaimRow] = (),
    deleting: bool = False,
) -> Volume:
    def record(bid: Bid) -> Volume:
        return core.db.write(custody.adopt, bid, new, listed.began_round, ending, deleting)

    return _enter(core, listed, name, new.id, tenant, spec, ending, record)


def as_volume(core: Core, listed: Listing, name: str, row: VolumeRow, ending: Sequence[ClaimRow]) -> Volume:
    """It takes the place of the claims that are `ending`. The volume keeps all else that is on record."""
    in_mid_create = row.claim_id is None and row.volume.status is not Status.ERROR and not row.expired
    held = core.db.read(claims.copies_of, row.volume.id, with_growth=True)
    if in_mid_create or any(claim.state is not ClaimState.ACTIVE and not claim.expired for claim in held):
        raise volumes.busy(row.volume, "changed")
    ending = [*ending, *(claim for claim in held if claim.state is ClaimState.EXTENDING)]

    def record(bid: Bid) -> Volume:
        volume = core.db.write(custody.replace_copy, row, bid, listed.began_round, ending)
        for old in (claim for claim in ending if claim.id == row.claim_id):
            core.note("forget", old)
        return volume

    return _enter(core, listed, name, row.volume.id, row.volume.tenant, row.spec, ending, record)


def _enter(
    core: Core,
    listed: Listing,
    name: str,
    volume_id: str,
    tenant: str,
    spec: Mapping[str, Any],
    ending: Sequence[ClaimRow],
    record: Callable[[Bid], Volume],
) -> Volume:
    pool, found = listed.pool, listed.volumes[name]
    if not 0 < found.size_bytes <= MAX_VOLUME_BYTES:
        raise InvalidRequest(f"{name} has {found.size_bytes} bytes, which is no size for a volume")
    core.db.read(custody.require_stranger, pool.id, name, listed.began_round, ending)
    claim = new_claim(pool, ClaimState.ACTIVE, tenant, found.size_bytes, spec)
    claim = claim._replace(volume_id=volume_id, backend_name=name, location=found.location)
    # Tags first: a driver changes only volumes that carry ours, so one on the books without them would be stuck.
    claim = steps.write_tags(core, claim)

    amounts = accounting.space_amounts(pool.state.settings, pool.state.figures, found.size_bytes)
    amounts |= {Resource.COUNT: 1} | accounting.demands(spec.get("extra_specs", {}), found.size_bytes)
    draws = pool_draws(pool, {resource: accounting.Leg(amount, 0) for resource, amount in amounts.items()})
    try:
        volume = record(core.placer.quotas.added_to(Bid(claim, pool, draws)))
    except (Conflict, AlreadyExists, LostRace, Superseded) as error:
        # A rival was at it meanwhile, and our tags may have replaced its own.
        for winner in core.db.read(claims.on_pool, pool.id, name):
            if winner.state is ClaimState.ACTIVE:
                steps.write_tags(core, winner)
        raise Conflict(str(error) or f"{name} or its pool has just been changed; try again") from None
    core.note("adopt", claim)
    return volume
