"""An operator's choice between the copies of one volume."""

import logging
import uuid

from capacity import tags
from capacity.core import Core
from capacity.errors import InvalidRequest, NotFound
from capacity.flows import copying, steps
from capacity.ledger import claims, custody, volumes
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.manager import changing, copies
from capacity.model import Volume
from capacity.plugins import nearest
from capacity.recovery import Reconciler
from capacity.survey import Survey

LOG = logging.getLogger(__name__)


def keep(core: Core, reconciler: Reconciler, row: VolumeRow, pool: str, name: str, force: bool) -> Volume:
    """Make that copy the volume, and delete the others that can be seen.

    Each of those first leaves the volume's record. After an interruption, `audit` reports it or `reconcile` deletes it.
    """
    volume, chosen = row.volume, (pool, name)
    with core.reporting() as touched:
        listing = copies.listing(core, pool)
        if name not in listing.volumes:
            raise NotFound(f"{pool} has no volume {name!r}{nearest(name, listing.volumes)}")
        held = core.db.read(claims.copies_of, volume.id)
        own = [claim for claim in held if (claim.pool, claim.backend_name) == chosen]
        marks = listing.volumes[name].tags
        if not own and not (tags.volume_id(marks) == volume.id and tags.is_tenants(marks, volume.tenant)):
            raise InvalidRequest(f"{name} on {pool} is not a copy of volume {volume.id}")
        if not force:
            custody.require_no_open_delete(own)
        if chosen != (volume.pool, volume.backend_name):
            custody.require_detached(volume, "put on another copy")

        survey = Survey(core)
        others = _other_copies(core, survey, row, held, chosen)
        unseen = [claim for claim in held if survey.pools[claim.pool].error]
        if tags.UNFINISHED in marks and (others or unseen):
            raise InvalidRequest(f"{name} on {pool} was never finished, so it can't take the place of a whole copy")
        if others and not survey.pools[pool].listed:
            # Only the ledger says that the chosen copy exists.
            with copying.opened(core.reporter.reach(pool)[0], listing.volumes[name], "rb"):
                pass
        for other, found in others:
            backend, _ = core.reporter.reach(other.pool.state.name)
            steps.found_unused(backend, other.volumes[found])
        touched |= {pool, *(claim.pool for claim in held)}
        kept = copies.as_volume(core, listing, name, row, held)
        for other, found in others:
            touched.add(other.pool.state.name)
            new = NewVolume(str(uuid.uuid4()), found, f"a copy of volume {volume.id} that was not kept")
            discarded = copies.as_new_volume(core, other, found, new, volume.tenant, {}, deleting=True)
            changing.delete(core, reconciler, core.db.read(volumes.find, discarded.id, None))
    for claim in unseen:
        LOG.warning(
            "%s was left on %s, which can't be reached; audit again when it can", claim.backend_name, claim.pool
        )
    return kept


def _other_copies(
    core: Core, survey: Survey, row: VolumeRow, held: list[claims.ClaimRow], chosen: tuple[str, str]
) -> list[tuple[copies.Listing, str]]:
    """Not those on a pool that can't be listed now, nor those that someone else has taken."""
    strays = survey.claimants_of(row.volume.id, row.volume.tenant)
    places: dict[tuple[str, str], claims.ClaimRow | None] = {
        each.place: None for each in strays if each.ledger_id == core.ledger_id and not each.forgotten
    }
    places |= {(claim.pool, claim.backend_name): claim for claim in held if not survey.pools[claim.pool].error}
    places.pop(chosen, None)
    found = []
    for (pool, name), claim in places.items():
        listing = copies.listing(core, pool)
        if name in listing.volumes and not (claim and core.is_foreign(claim, listing.volumes[name])):
            found.append((listing, name))
    return found
