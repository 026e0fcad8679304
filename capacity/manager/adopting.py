"""Adoption: decides which volume, if any, each thing on a pool is."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from capacity import tags
from capacity.core import Core
from capacity.errors import CapacityError, Conflict, InvalidRequest, LedgerError, NotFound
from capacity.flows import steps
from capacity.ledger import claims, custody, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.schema import ClaimState
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.manager import copies, inputs, placing
from capacity.model import Adoption, BackendVolume, Volume
from capacity.model.backend import digest
from capacity.plugins import nearest
from capacity.survey import Survey, is_resized
from capacity.tags import Standing


def adopt_one(core: Core, pool: str, backend_name: str, new: NewVolume, tenant: str | None, kind: str | None) -> Volume:
    with core.reporting() as touched:
        adopter = _Adopter(core, pool, tenant, kind, touched, by_name=True)
        if backend_name not in (listed := adopter.listing.volumes):
            raise NotFound(f"{pool} has no volume {backend_name!r}{nearest(backend_name, listed)}")
        return adopter.adopt(backend_name, new)


def adopt_all(core: Core, pool: str, tenant: str | None, kind: str | None) -> list[Adoption]:
    """One result for each volume on the pool that the ledger doesn't have, or whose tags it has to put right."""
    results = []
    with core.reporting() as touched:
        adopter = _Adopter(core, pool, tenant, kind, touched, by_name=False)
        listed = adopter.listing.volumes
        in_order = {
            claim.backend_name
            for claim in core.db.read(claims.on_pool, adopter.listing.pool.id)
            if claim.state is ClaimState.ACTIVE and claim.backend_name in listed
            if not core.is_foreign(claim, listed[claim.backend_name])
        }
        for name in sorted(listed.keys() - in_order):
            try:
                results.append(Adoption(name, adopter.adopt(name, NewVolume(""))))
            except LedgerError:
                raise
            except CapacityError as error:
                results.append(Adoption(name, None, str(error)))
    return results


class _Adopter:
    """An operator who names one copy has chosen it. For a whole pool, nothing is guessed."""

    def __init__(
        self, core: Core, pool: str, tenant: str | None, kind: str | None, touched: set[str], by_name: bool
    ) -> None:
        self._core = core
        self._tenant = tenant
        self._touched = touched
        self._by_name = by_name
        type_name, specs = placing.type_of(core, kind)
        self._spec = {"volume_type": type_name, "extra_specs": specs} if type_name else {}
        # A new ledger must know every pool, to see whether another holds the same volume.
        core.board.sync()
        core.reporter.ensure_fresh([name for name in core.config.backends if not core.board.knows(name)])
        self.listing = copies.listing(core, pool)
        backend = core.reporter.backend(self.listing.pool.state.backend)
        backend.require("list_volumes", "list volumes, so none can be adopted")
        with core.board.held():
            self._pool_digests = {digest(record.identity) for record in core.board.view.records.values()}
        touched.add(pool)

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self._core)

    def adopt(self, name: str, new: NewVolume) -> Volume:
        core, pool = self._core, self.listing.pool
        found = self.listing.volumes[inputs.text("the name on the backend", name)]
        ending = []
        for claim in core.db.read(claims.on_pool, pool.id, name):
            row = core.db.read(volumes.get, str(claim.volume_id))
            if row and row.claim_id == claim.id:
                if self._is_wrong(claim, found) and self._is_still_wrong(claim, found):
                    return self._put_right(row, claim, found, new)
            elif claim.state in custody.DISCARDED and claim.expired and core.is_mistagged(claim, found):
                ending.append(claim)
        core.db.read(custody.require_stranger, pool.id, name, self.listing.began_round, ending)
        volume_id = self._claimed_id(found)
        if volume_id and (row := core.db.read(volumes.get, volume_id)):
            if (lost := self._lost_copies(row, found)) is not None:
                return self._as_volume(row, name, [*ending, *lost], new)
            volume_id = None
        new = new._replace(id=volume_id or str(uuid.uuid4()), name=new.name or name)
        tenant = self._tenant or _tagged_tenant(found) or placing.DEFAULT_TENANT
        return copies.as_new_volume(core, self.listing, name, new, tenant, self._spec, ending)

    def _is_wrong(self, claim: ClaimRow, found: BackendVolume) -> bool:
        resized = claim.state is ClaimState.ACTIVE and is_resized(claim, found, self.listing.pool)
        return resized or self._core.is_mistagged(claim, found)

    def _is_still_wrong(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """An extend or a rival's adoption may have ended between the listing and the reading of the claim."""
        again = steps.listed(self._core, claim)
        return again is not None and (again.size_bytes, again.tags) == (found.size_bytes, found.tags)

    def _put_right(self, row: VolumeRow, claim: ClaimRow, found: BackendVolume, new: NewVolume) -> Volume:
        """The name is on record, but its tags or its size are not as the ledger has them."""
        if not self._by_name and tags.volume_id(found.tags) != row.volume.id:
            raise Conflict(
                f"{found.backend_name} is on record as volume {row.volume.id}, but has another volume's tags; "
                "see `capacity audit`"
            )
        return self._as_volume(row, found.backend_name, [claim], new)

    def _claimed_id(self, found: BackendVolume) -> str | None:
        """The id in its tags, unless it is known not to be that volume."""
        standing = tags.standing(found, self.listing.pool.identity, self._pool_digests)
        volume_id, place = tags.volume_id(found.tags), (self.listing.pool.state.name, found.backend_name)
        if standing is Standing.UNFINISHED and not self._by_name:
            raise Conflict(f"it is a copy of volume {volume_id} that was never finished; adopt it by name to delete it")
        if volume_id is None or standing in (Standing.COPY, Standing.UNFINISHED):
            return None
        if self._by_name:
            return volume_id
        if rivals := [each.place for each in self._survey.claimants_of(volume_id) if each.place != place]:
            places = " and ".join(f"{name} on {pool}" for pool, name in (place, *rivals))
            raise Conflict(
                f"{places} have the id {volume_id}, and nothing shows which is current; adopt that one by name"
            )
        if self._survey.unchecked:
            raise Conflict(
                f"{', '.join(self._survey.unchecked[:5])} can't be checked for a newer copy of volume {volume_id}; "
                "bring that back or retire it, or adopt this one by name"
            )
        return volume_id

    def _lost_copies(self, row: VolumeRow, found: BackendVolume) -> list[ClaimRow] | None:
        """The volume's claims, if none of them has a copy on its backend: then it was moved here."""
        if not tags.is_tenants(found.tags, row.volume.tenant):
            return None
        held = self._core.db.read(claims.copies_of, row.volume.id)
        there = [claim for claim in held if claim.id not in self._survey.absent]
        if there and not self._by_name:
            raise Conflict(
                f"it has the id of volume {row.volume.id}, which is on record as {there[0].backend_name} on "
                f"{there[0].pool}; choose one with `capacity volume keep`, or adopt this one by name to have both"
            )
        return None if there else held

    def _as_volume(self, row: VolumeRow, name: str, ending: Sequence[ClaimRow], new: NewVolume) -> Volume:
        volume = row.volume
        asked = {
            "name": new.name not in (None, volume.name),
            "metadata": new.metadata not in ({}, volume.metadata),
            "tenant": self._tenant not in (None, volume.tenant),
            "type": self._spec.get("volume_type") not in (None, volume.volume_type),
        }
        if self._by_name and (differing := [word for word, differs in asked.items() if differs]):
            raise InvalidRequest(f"{name} is volume {volume.id}, which keeps its {differing[0]}; adopt it without one")
        self._touched.update(claim.pool for claim in ending)
        return copies.as_volume(self._core, self.listing, name, row, ending)


def _tagged_tenant(found: BackendVolume) -> str | None:
    with suppress(InvalidRequest, ValueError):
        return inputs.scope(tags.tenant(found.tags))
    return None
