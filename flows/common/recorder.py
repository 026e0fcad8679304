"""Puts one particular copy on a backend onto the books: as a new volume, or as one that is on record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from capacity import accounting
from capacity.backends import calls, tags
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.flows.common import engine
from capacity.ledger import adoption, claims, order, volumes
from capacity.ledger.claims import ClaimRow, LostRace, Superseded
from capacity.ledger.database import Database
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.proposals import ProposedClaim
from capacity.ledger.volumes import AlreadyExists, NewVolume, VolumeRow
from capacity.model import BackendVolume, Resource, Volume
from capacity.model.backend import TRASHED_TAG, UNFINISHED_TAG
from capacity.model.pool import backend_of
from capacity.model.states import ClaimKind, ClaimState, Content
from capacity.placement.quotas import Quotas
from capacity.placement.request import budget_legs
from capacity.plugins import did_you_mean
from capacity.pools import storage
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.trace.events import Events
from capacity.units import MAX_VOLUME_BYTES


class Listing(NamedTuple):
    pool: PoolRecord
    volumes: Mapping[str, BackendVolume]
    began_round: int

    def require(self, name: str) -> BackendVolume:
        if name not in self.volumes:
            raise NotFound(f"{self.pool.state.name} has no volume {name!r}{did_you_mean(name, self.volumes)}")
        return self.volumes[name]


@dataclass(eq=False, repr=False)
class Recorder:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _storage: storage.Storage
    _events: Events
    _quotas: Quotas
    _retention_s: float

    def listing(self, pool: str) -> Listing:
        """Where the driver can't list, the ledger's own claims stand in."""
        self._reporter.ensure_fresh([backend_of(pool)])
        backend, record = self._reporter.backend_for(pool)
        began = self._db.write(order.begin_round)
        if backend.supports(calls.LIST):
            listed = storage.listing(backend, record.driver_key)
        else:
            counted = (claim for claim in self._db.read(claims.on_pool, record.id) if claim.state.rule.counted)
            own = (claim for claim in counted if claim.state.rule.content is not Content.PARENT_DATA)
            listed = {claim.backend_name: self._storage.backend_volume(claim, record) for claim in own}
        # The limits rise by what is adopted, which is right only if the stored report has counted it.
        self._reporter.refresh([backend.name])
        return Listing(self._cache.record(pool), listed, began.number)

    def as_new_volume(
        self,
        listed: Listing,
        name: str,
        new: NewVolume,
        tenant: str,
        spec: Mapping[str, Any],
        replaced: Sequence[ClaimRow] = (),
        deleting: bool = False,
        trashed_by: str | None = None,
    ) -> Volume:
        def commit(proposal: ProposedClaim) -> Volume:
            # Without its name, only its time tells one snapshot from another.
            taken_us = tags.claimed_us(listed.volumes[name].tags) if new.parent_id else None
            return self._db.write(
                adoption.adopt, proposal, new, listed.began_round, replaced, deleting, self._retention_s, taken_us
            )

        return self._tag_and_commit(listed, name, new.id, tenant, spec, replaced, commit, trashed_by, deleting)

    def as_volume(self, listed: Listing, name: str, row: VolumeRow, replaced: Sequence[ClaimRow]) -> Volume:
        """It takes the place of the claims that are `replaced`. The volume keeps all else that is on record."""
        current = self._db.read(claims.copies_of, row.volume.id, with_growth=True)
        if row.between_attempts or any(claim.is_busy for claim in current):
            raise volumes.busy(row.volume, "changed")
        replaced = [*replaced, *(claim for claim in current if claim.state.rule.content is Content.PARENT_DATA)]

        def commit(proposal: ProposedClaim) -> Volume:
            volume = self._db.write(adoption.replace_copy, row, proposal, listed.began_round, replaced)
            for old in (claim for claim in replaced if claim.id == row.claim_id):
                self._events.record("forget", old)
            return volume

        return self._tag_and_commit(listed, name, row.volume.id, row.volume.tenant, row.spec, replaced, commit)

    def _tag_and_commit(
        self,
        listed: Listing,
        name: str,
        volume_id: str,
        tenant: str,
        spec: Mapping[str, Any],
        replaced: Sequence[ClaimRow],
        commit: Callable[[ProposedClaim], Volume],
        trashed_by: str | None = None,
        deleting: bool = False,
    ) -> Volume:
        pool, found = listed.pool, listed.volumes[name]
        if not 0 < found.size_bytes <= MAX_VOLUME_BYTES:
            raise InvalidRequest(f"{name} has {found.size_bytes} bytes, which is no size for a volume")
        self._db.read(adoption.require_unclaimed, pool.id, name, listed.began_round, replaced)
        kind = ClaimKind.SNAPSHOT if "snapshot_of" in spec else ClaimKind.VOLUME
        claim = claims.new(pool, ClaimState.ACTIVE, tenant, found.size_bytes, spec, kind)
        claim = claim._replace(volume_id=volume_id, backend_name=name, location=found.location, mark=trashed_by)
        # A driver that agreed to its delete may have gone by this tag.
        kept = {UNFINISHED_TAG: "1"} if deleting and UNFINISHED_TAG in found.tags else {}
        # Tags first: a driver changes only volumes that carry ours, so one on the books without them would be stuck.
        claim = self._storage.write_tags(claim, _trash_mark(claim) | kept)

        amounts = accounting.space_amounts(pool.state.settings, pool.state.figures, found.size_bytes)
        if kind is ClaimKind.VOLUME:
            amounts |= {Resource.COUNT: 1} | accounting.demands(spec.get("extra_specs", {}), found.size_bytes)
        legs = budget_legs(pool, {resource: accounting.Leg(amount, 0) for resource, amount in amounts.items()})
        try:
            volume = commit(self._quotas.added_to(ProposedClaim(claim, pool, legs)))
        except (Conflict, AlreadyExists, LostRace, Superseded) as error:
            # A rival has adopted it meanwhile, and our tags may have replaced the rival's.
            self._tag_for_winner(pool.id, name)
            raise Conflict(str(error) or f"{name} or its pool has just been changed; try again") from None
        self._events.record("adopt", claim)
        if replaced:
            # A rival that lost to the claim which ours replaces may have put that one's tags back.
            with engine.best_effort(f"the tags of {name}"):
                if (now := self._storage.listed(claim)) and self._storage.is_foreign(claim, now):
                    self._tag_for_winner(pool.id, name)
        return volume

    def _tag_for_winner(self, pool_id: int, name: str) -> None:
        """Write the tags of the claim that has this name now, and again if another replaces that one meanwhile."""
        written: set[str] = set()
        while winners := [
            each
            for each in self._db.read(claims.on_pool, pool_id, name)
            if each.state is ClaimState.ACTIVE and each.id not in written
        ]:
            self._storage.write_tags(winners[0], _trash_mark(winners[0]))
            written.add(winners[0].id)


def _trash_mark(claim: ClaimRow) -> dict[str, str]:
    return {TRASHED_TAG: claim.mark} if claim.mark else {}
