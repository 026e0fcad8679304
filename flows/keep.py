"""Keep: an operator's choice between the copies of one volume."""

import logging
import uuid
from dataclasses import dataclass

from capacity.backends import passes, tags
from capacity.backends.backend import Copy
from capacity.errors import InvalidRequest
from capacity.flows.common.recorder import Listing, Recorder
from capacity.flows.delete import Delete
from capacity.ledger import adoption, claims, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.lifecycle import Deletion
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import Volume
from capacity.model.backend import UNFINISHED_TAG
from capacity.pools.follow_ups import FollowUps
from capacity.pools.inventory import Inventory, Scanner
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage

LOG = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Keep:
    _db: Database
    _reporter: Reporter
    _follow_ups: FollowUps
    _storage: Storage
    _scanner: Scanner
    _recorder: Recorder
    _delete: Delete

    def run(self, row: VolumeRow, pool: str, name: str, force: bool) -> Volume:
        """Make that copy the volume, and delete the others that can be seen.

        Each of those first leaves the volume's record. After a crash, `audit` reports it or `reconcile` deletes it.
        """
        volume, chosen = row.volume, (pool, name)
        listing = self._recorder.listing(pool)
        its_tags, on_record = listing.require(name).tags, self._db.read(claims.copies_of, volume.id)
        own = [claim for claim in on_record if (claim.pool, claim.backend_name) == chosen]
        if not own and not (tags.volume_id(its_tags) == volume.id and tags.is_tenants(its_tags, volume.tenant)):
            raise InvalidRequest(f"{name} on {pool} is not a copy of volume {volume.id}")
        if not force:
            adoption.require_no_open_call(own)
        if chosen != (volume.pool, volume.backend_name):
            volumes.require_detached(volume, "put on another copy")

        inventory = self._scanner.scan()
        others = self._other_copies(inventory, volume, on_record, chosen)
        unseen = [claim for claim in on_record if inventory.pools[claim.pool].error]
        if UNFINISHED_TAG in its_tags and (others or unseen):
            raise InvalidRequest(f"{name} on {pool} was never finished, so it can't take the place of a whole copy")
        if others and not inventory.pools[pool].listed:
            # Only the ledger says that the chosen copy exists.
            passes.require_readable(self._copy(listing, name))
        for other, found in others:
            self._copy(other, found).raise_if_in_use()

        with self._follow_ups.after_block() as report_on:
            for each in (pool, *(claim.pool for claim in on_record), *(other.pool.state.name for other, _ in others)):
                report_on(each)
            kept = self._recorder.as_volume(listing, name, row, on_record)
            for other, found in others:
                new = NewVolume(str(uuid.uuid4()), found, f"a copy of volume {volume.id} that was not kept")
                discarded = self._recorder.as_new_volume(other, found, new, volume.tenant, {}, deleting=True)
                self._delete.run(self._db.read(volumes.find, discarded.id, None), Deletion())
        for claim in unseen:
            LOG.warning(
                "%s was left on %s, which can't be reached; audit again when it can", claim.backend_name, claim.pool
            )
        return kept

    def _copy(self, listing: Listing, name: str) -> Copy:
        return Copy(self._reporter.backend_for(listing.pool.state.name)[0], listing.volumes[name])

    def _other_copies(
        self, inventory: Inventory, volume: Volume, on_record: list[ClaimRow], chosen: tuple[str, str]
    ) -> list[tuple[Listing, str]]:
        """Not those on a pool that can't be listed now, nor those that someone else has taken."""
        strays = inventory.claimants_of(volume.id, volume.tenant)
        places: dict[tuple[str, str], ClaimRow | None] = {
            each.place: None for each in strays if each.ledger_id == self._storage.ledger_id and not each.forgotten
        }
        places |= {(c.pool, c.backend_name): c for c in on_record if not inventory.pools[c.pool].error}
        places.pop(chosen, None)
        found = []
        for (pool, name), claim in places.items():
            listing = self._recorder.listing(pool)
            if name in listing.volumes and not (claim and self._storage.is_foreign(claim, listing.volumes[name])):
                found.append((listing, name))
        return found
