"""Adopt: decide which volume, if any, a thing on a pool is, and record it. One that is interrupted is run again."""

import functools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from capacity.backends import calls, tags
from capacity.backends.registry import Registry
from capacity.backends.tags import TagMatch
from capacity.errors import CapacityError, Conflict, InvalidRequest, LedgerError
from capacity.flows.common.lookup import Lookup
from capacity.flows.common.recorder import Listing, Recorder
from capacity.ledger import adoption, claims, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import REVERT_TAG, Adoption, BackendVolume, Snapshot, Volume, checks
from capacity.model.states import ClaimState, Content
from capacity.pools.cache import PoolCache
from capacity.pools.follow_ups import FollowUps, ReportOn
from capacity.pools.inventory import Inventory, Scanner, is_resized
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage


class _Call(NamedTuple):
    """What holds for all the volumes of one call."""

    listing: Listing
    tenant: str | None
    spec: Mapping[str, Any]
    #: An operator who names one copy has chosen it. For a whole pool, nothing is guessed.
    by_name: bool
    #: Of all pools, taken when it is first needed.
    inventory: Callable[[], Inventory]
    pool_digests: set[str]
    report_on: ReportOn


@dataclass(eq=False, repr=False)
class Adopt:
    _db: Database
    _cache: PoolCache
    _registry: Registry
    _reporter: Reporter
    _follow_ups: FollowUps
    _storage: Storage
    _scanner: Scanner
    _lookup: Lookup
    _recorder: Recorder

    def one(
        self, pool: str, name: str, new: NewVolume, tenant: str | None, volume_type: str | None, snapshots: bool
    ) -> Volume:
        with self._begin(pool, tenant, volume_type, by_name=True) as call:
            found = _named(call.listing, name)
            if not snapshots and self._parent(call, found, _id_from_tags(call, found)):
                raise InvalidRequest(f"{found.backend_name} is a snapshot, and not a volume")
            return self._adopt(call, found, new)

    def snapshot(self, volume: Volume, name: str, new: NewVolume) -> Volume:
        if volume.pool is None:
            raise volumes.busy(volume, "given a snapshot")
        with self._begin(volume.pool, volume.tenant, None, by_name=True) as call:
            found = _named(call.listing, name)
            if (parent := self._parent(call, found, _id_from_tags(call, found))) is None or parent.id != volume.id:
                raise InvalidRequest(f"{found.backend_name} is not a snapshot of volume {volume.id}")
            return self._adopt(call, found, new)

    def all(self, pool: str, tenant: str | None, volume_type: str | None) -> list[Adoption]:
        """One result for each volume on the pool that the ledger doesn't have, or whose tags it has to put right."""
        results = []
        with self._begin(pool, tenant, volume_type, by_name=False) as call:
            listed = call.listing.volumes
            recorded = {
                claim.backend_name
                for claim in self._db.read(claims.on_pool, call.listing.pool.id)
                if claim.state is ClaimState.ACTIVE and claim.backend_name in listed
                if not self._storage.is_foreign(claim, listed[claim.backend_name])
            }
            # A snapshot needs its volume to be on record.
            for name in sorted(listed.keys() - recorded, key=lambda n: (bool(tags.snapshot_of(listed[n].tags)), n)):
                try:
                    results.append(Adoption(name, self._adopt(call, listed[name], NewVolume(""))))
                except LedgerError:
                    raise
                except CapacityError as error:
                    results.append(Adoption(name, None, str(error)))
        return results

    @contextmanager
    def _begin(self, pool: str, tenant: str | None, volume_type: str | None, by_name: bool) -> Iterator[_Call]:
        type_name, specs = self._lookup.volume_type(volume_type)
        spec = {"volume_type": type_name, "extra_specs": specs} if type_name else {}
        # A new ledger must know every pool, to see whether another holds the same volume.
        self._cache.sync()
        self._reporter.ensure_fresh([name for name in self._registry.local if not self._cache.has_figures(name)])
        listing = self._recorder.listing(pool)
        self._registry[listing.pool.state.backend].require(calls.LIST, "list volumes, so none can be adopted")
        pool_digests = self._cache.digests()
        with self._follow_ups.after_block() as report_on:
            report_on(pool)
            yield _Call(listing, tenant, spec, by_name, functools.cache(self._scanner.scan), pool_digests, report_on)

    def _adopt(self, call: _Call, found: BackendVolume, new: NewVolume) -> Volume:
        pool, name, replaced = call.listing.pool, checks.text("the name on the backend", found.backend_name), []
        for claim in self._db.read(claims.on_pool, pool.id, name):
            row = self._db.read(volumes.get, str(claim.volume_id))
            if row and row.claim_id == claim.id:
                if self._storage.is_another_tenants(claim, found):
                    raise Conflict(
                        f"{name} is volume {row.volume.id}, tagged as another tenant's; see `capacity audit`"
                    )
                if self._is_wrong_on_record(call, claim, found):
                    if not call.by_name and tags.volume_id(found.tags) != row.volume.id:
                        raise Conflict(
                            f"{name} is on record as volume {row.volume.id}, but has another volume's tags; "
                            "see `capacity audit`"
                        )
                    return self._as_volume(call, row, name, [claim], new)
            elif (
                claim.state.rule.content is Content.GARBAGE
                and claim.expired
                and self._storage.is_mistagged(claim, found)
            ):
                replaced.append(claim)
        self._db.read(adoption.require_unclaimed, pool.id, name, call.listing.began_round, replaced)
        volume_id = _id_from_tags(call, found)
        parent = self._parent(call, found, volume_id)
        if volume_id and (row := self._db.read(volumes.get, volume_id)):
            same_kind = isinstance(row.volume, Snapshot) == bool(parent)
            if same_kind and (lost := self._lost_copies(call, row, found)) is not None:
                return self._as_volume(call, row, name, [*replaced, *lost], new)
            volume_id = None
        new = new._replace(id=volume_id or str(uuid.uuid4()), name=new.name or name)
        tenant = call.tenant or tags.tenant(found.tags) or checks.DEFAULT_TENANT
        spec, trashed_by = call.spec, None if call.by_name or not volume_id else tags.trashed_by(found.tags)
        if parent:
            new, spec = new._replace(parent_id=parent.id), {"snapshot_of": parent.id}
            spec |= {} if tags.COPIED in found.tags else {"origin": found.origin or parent.backend_name}
        return self._recorder.as_new_volume(call.listing, name, new, tenant, spec, replaced, trashed_by=trashed_by)

    def _parent(self, call: _Call, found: BackendVolume, snapshot_id: str | None) -> Volume | None:
        """The volume that it is a snapshot of. Without that, one that is named and can stand alone is a volume."""
        if not (parent_id := snapshot_id and tags.snapshot_of(found.tags)) and not found.origin:
            return None
        row = self._db.read(volumes.get, parent_id or "")
        if row and row.volume.pool == call.listing.pool.state.name and not isinstance(row.volume, Snapshot):
            return row.volume
        here = any(tags.volume_id(each.tags) == parent_id for each in call.listing.volumes.values())
        if found.origin or here or not call.by_name:
            instead = "" if found.origin or here else ", or adopt this one by name to have it as a volume"
            raise Conflict(f"it is a snapshot of {found.origin or f'volume {parent_id}'}; adopt that first{instead}")
        return None

    def _is_wrong_on_record(self, call: _Call, claim: ClaimRow, found: BackendVolume) -> bool:
        """Whether its tags or its size are not as the ledger has them."""
        resized = claim.state is ClaimState.ACTIVE and is_resized(claim, found, call.listing.pool)
        wrong_mark = tags.trashed_by(found.tags) != claim.mark or REVERT_TAG in found.tags
        marked = claim.state is ClaimState.ACTIVE and call.by_name and wrong_mark
        if not (resized or (marked and self._storage.can_mark(claim)) or self._storage.is_mistagged(claim, found)):
            return False
        # An extend or a rival's adoption may have ended between the listing and the reading of the claim.
        again = self._storage.listed(claim)
        return again is not None and (again.size_bytes, again.tags) == (found.size_bytes, found.tags)

    def _lost_copies(self, call: _Call, row: VolumeRow, found: BackendVolume) -> list[ClaimRow] | None:
        """The volume's claims, if none of them has a copy on its backend: then it was moved here."""
        if not tags.is_tenants(found.tags, row.volume.tenant):
            return None
        on_record = self._db.read(claims.copies_of, row.volume.id)
        there = [claim for claim in on_record if claim.id not in call.inventory().absent]
        if there and not call.by_name:
            raise Conflict(
                f"it has the id of volume {row.volume.id}, which is on record as {there[0].backend_name} on "
                f"{there[0].pool}; choose one with `capacity volume keep`, or adopt this one by name to have both"
            )
        return None if there else on_record

    def _as_volume(
        self, call: _Call, row: VolumeRow, name: str, replaced: Sequence[ClaimRow], new: NewVolume
    ) -> Volume:
        volume = row.volume
        asked = {
            "name": new.name not in (None, volume.name),
            "metadata": new.metadata not in ({}, volume.metadata),
            "tenant": call.tenant not in (None, volume.tenant),
            "type": call.spec.get("volume_type") not in (None, volume.volume_type),
        }
        if call.by_name and (differing := [word for word, differs in asked.items() if differs]):
            raise InvalidRequest(f"{name} is volume {volume.id}, which keeps its {differing[0]}; adopt it without one")
        for claim in replaced:
            call.report_on(claim.pool)
        return self._recorder.as_volume(call.listing, name, row, replaced)


def _named(listing: Listing, name: str) -> BackendVolume:
    """By its name on the backend or, if only one has it, by the id in its tags."""
    tagged = [each for each in listing.volumes.values() if tags.volume_id(each.tags) == name.lower()]
    if name in listing.volumes or not tagged:
        return listing.require(name)
    if len(tagged) > 1:
        names = " and ".join(sorted(each.backend_name for each in tagged)[:5])
        raise Conflict(f"{names} have the id {name}; give the name of the right one")
    return tagged[0]


def _id_from_tags(call: _Call, found: BackendVolume) -> str | None:
    """None if it is known not to be the volume that its tags name."""
    match = tags.match(found, call.listing.pool.identity, call.pool_digests)
    volume_id, place = tags.volume_id(found.tags), (call.listing.pool.state.name, found.backend_name)
    if match is TagMatch.UNFINISHED and found.origin and call.by_name:
        # It can be deleted only as the snapshot that it is.
        return volume_id
    if match is TagMatch.UNFINISHED and not call.by_name:
        raise Conflict(f"it is a copy of volume {volume_id} that was never finished; adopt it by name to delete it")
    if volume_id is None or match in (TagMatch.COPY, TagMatch.UNFINISHED):
        return None
    if call.by_name:
        return volume_id
    if rivals := [each.place for each in call.inventory().claimants_of(volume_id) if each.place != place]:
        places = " and ".join(f"{name} on {pool}" for pool, name in (place, *rivals))
        raise Conflict(f"{places} have the id {volume_id}, and nothing shows which is current; adopt that one by name")
    if unchecked := call.inventory().unchecked:
        raise Conflict(
            f"{', '.join(unchecked[:5])} can't be checked for a newer copy of volume {volume_id}; "
            "bring that back or retire it, or adopt this one by name"
        )
    return volume_id
