"""An operator's choice between the copies of one volume."""

import uuid

from capacity import tags
from capacity.core import Core
from capacity.errors import InvalidRequest, NotFound
from capacity.flows import steps
from capacity.ledger import claims, custody, volumes
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.manager import changing, copies
from capacity.model import Volume
from capacity.plugins import nearest
from capacity.recovery import Reconciler
from capacity.recovery.survey import Survey


def keep(core: Core, reconciler: Reconciler, row: VolumeRow, pool: str, name: str, force: bool) -> Volume:
    """Make that copy the volume, and delete the others that can be seen.

    Each of those first leaves the volume's record, so that an interruption leaves it for `audit` to report again.
    """
    volume, chosen = row.volume, (pool, name)
    with core.reporting() as touched:
        listing = copies.listing(core, pool)
        if name not in listing.volumes:
            raise NotFound(f"{pool} has no volume {name!r}{nearest(name, listing.volumes)}")
        held = core.db.read(claims.copies_of, volume.id)
        own = [claim for claim in held if (claim.pool, claim.backend_name) == chosen]
        if not own and tags.volume_id(listing.volumes[name].tags) != volume.id:
            raise InvalidRequest(f"{name} on {pool} is not a copy of volume {volume.id}")
        if not force:
            custody.require_no_open_delete(own)
        if chosen != (volume.pool, volume.backend_name):
            custody.require_detached(volume, "put on another copy")

        others = _other_copies(core, row, held, chosen)
        for other, found in others:
            backend, _ = core.reporter.reach(other.pool.state.name)
            steps.found_unused(backend, other.volumes[found])
        touched |= {pool, *(claim.pool for claim in held)}
        kept = copies.as_volume(core, listing, name, row, held)
        for other, found in others:
            touched.add(other.pool.state.name)
            new = NewVolume(str(uuid.uuid4()), found, f"a copy of volume {volume.id} that was not kept")
            discarded = copies.as_new_volume(core, other, found, new, volume.tenant, {})
            changing.delete(core, reconciler, core.db.read(volumes.find, discarded.id, None))
    return kept


def _other_copies(
    core: Core, row: VolumeRow, held: list[claims.ClaimRow], chosen: tuple[str, str]
) -> list[tuple[copies.Listing, str]]:
    """Not those on a pool that can't be listed now, nor those that someone else has taken."""
    survey = Survey(core)
    strays = survey.claimants.get(row.volume.id, [])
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
