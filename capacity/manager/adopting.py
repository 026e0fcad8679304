"""Puts volumes that are already on a backend onto the books."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from capacity import accounting
from capacity.core import Core, tagged_tenant
from capacity.errors import CapacityError, Conflict, InvalidRequest, LedgerUnavailable, NotFound
from capacity.ledger import claims, custody, volumes
from capacity.ledger.claims import Bid, LostRace
from capacity.ledger.schema import LIVE, ClaimState
from capacity.ledger.view import PoolRecord
from capacity.ledger.volumes import AlreadyExists, NewVolume
from capacity.manager import inputs, placing
from capacity.model import VOLUME_TAG, Adoption, BackendVolume, Resource, Volume
from capacity.placement.wants import new_claim, pool_draws
from capacity.plugins import nearest
from capacity.units import MAX_VOLUME_BYTES


class _Listing(NamedTuple):
    pool: PoolRecord
    volumes: dict[str, BackendVolume]
    began_us: int


def adopt_one(core: Core, pool: str, backend_name: str, new: NewVolume, tenant: str | None, kind: str | None) -> Volume:
    with core.reporting() as touched:
        listing = _listing(core, pool)
        if backend_name not in listing.volumes:
            raise NotFound(f"{pool} has no volume {backend_name!r}{nearest(backend_name, listing.volumes)}")
        touched.add(pool)
        return _adopt(core, listing, backend_name, new, tenant, kind)


def adopt_all(core: Core, pool: str, tenant: str | None, kind: str | None) -> list[Adoption]:
    """One result for each volume on the pool that the ledger doesn't have."""
    results = []
    with core.reporting() as touched:
        listing = _listing(core, pool)
        placing.type_of(core, kind)
        touched.add(pool)
        ours = {c.backend_name for c in core.db.read(claims.on_pool, listing.pool.id) if c.state is ClaimState.ACTIVE}
        for name in sorted(listing.volumes.keys() - ours):
            try:
                results.append(Adoption(name, _adopt(core, listing, name, NewVolume(""), tenant, kind)))
            except LedgerUnavailable:
                raise
            except CapacityError as error:
                results.append(Adoption(name, None, str(error)))
    return results


def _listing(core: Core, pool: str) -> _Listing:
    core.reporter.ensure_fresh()
    backend, record = core.reporter.reach(pool)
    backend.require("list_volumes", "list volumes, so none can be adopted")
    began_us = core.db.now_us()
    listed = {each.backend_name: each for each in backend.call("list_volumes", record.driver_key)}
    # The limits rise by what is adopted, which is right only if the stored report has counted it.
    core.reporter.refresh([backend.name])
    return _Listing(core.board.record(pool), listed, began_us)


def _adopt(
    core: Core, listing: _Listing, backend_name: str, new: NewVolume, tenant: str | None, kind: str | None
) -> Volume:
    record, found = listing.pool, listing.volumes[inputs.text("the name on the backend", backend_name)]
    if not 0 < found.size_bytes <= MAX_VOLUME_BYTES:
        raise InvalidRequest(f"{backend_name} has {found.size_bytes} bytes, which is no size for a volume")
    core.db.read(custody.require_stranger, record.id, backend_name, listing.began_us)
    volume_id, tagged = _identity(core, found.tags)
    new = new._replace(id=volume_id, name=new.name or backend_name)
    type_name, specs = placing.type_of(core, kind)
    spec: dict[str, Any] = {"volume_type": type_name, "extra_specs": specs} if type_name else {}
    claim = new_claim(record, ClaimState.ACTIVE, tenant or tagged or placing.DEFAULT_TENANT, found.size_bytes, spec)
    claim = claim._replace(volume_id=volume_id, backend_name=backend_name, location=found.location)
    # Tags first: a driver changes only volumes that carry ours, so one on the books without them would be stuck.
    claim = claim._replace(location=_tag(core, claim) or found.location)

    amounts = accounting.space_amounts(record.state.settings, record.state.figures, found.size_bytes)
    amounts |= {Resource.COUNT: 1} | accounting.demands(specs, found.size_bytes)
    draws = pool_draws(record, {resource: accounting.Leg(amount, 0) for resource, amount in amounts.items()})
    try:
        volume = core.db.write(
            custody.adopt, core.placer.quotas.added_to(Bid(claim, record, draws)), new, listing.began_us
        )
    except (Conflict, AlreadyExists, LostRace) as error:
        # A rival adopted it meanwhile, and our tags may have replaced its own.
        for winner in core.db.read(claims.on_pool, record.id, backend_name):
            if winner.state in LIVE:
                _tag(core, winner)
        raise Conflict(str(error) or f"{backend_name} or its pool has just been changed; try again") from None
    core.note("adopt", claim)
    return volume


def _tag(core: Core, claim: claims.ClaimRow) -> str | None:
    backend, volume = core.reach(claim)
    location: str | None = backend.call("adopt_volume", volume) if backend.supports("adopt_volume") else None
    return location


def _identity(core: Core, tags: Mapping[str, str]) -> tuple[str, str | None]:
    """The id and tenant in a volume's tags, so far as they are well formed and the id is free."""
    volume_id, tenant = str(uuid.uuid4()), None
    with suppress(InvalidRequest):
        if core.db.read(volumes.get, tagged := inputs.volume_id(tags.get(VOLUME_TAG))) is None:
            volume_id = tagged
    with suppress(InvalidRequest, ValueError):
        tenant = inputs.scope(tagged_tenant(tags))
    return volume_id, tenant
