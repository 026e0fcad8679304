"""A set of volumes, all or none. `fill.py` makes them; this finds out which of them a repeat has yet to make."""

from collections.abc import Sequence
from dataclasses import dataclass

from capacity.errors import Conflict, NoValidPool, QuotaExceeded
from capacity.flows.common import fingerprint
from capacity.flows.common.lookup import Arguments
from capacity.flows.common.repeats import Repeats
from capacity.flows.common.sources import Sources
from capacity.flows.fill import Fill, Member
from capacity.ledger import volumes
from capacity.ledger.claims import Superseded
from capacity.ledger.database import Database
from capacity.ledger.volumes import AlreadyExists, NewVolume, VolumeRow
from capacity.model import Status, Volume
from capacity.model.states import ClaimState
from capacity.pools.copier import Progress
from capacity.recovery.reconciler import Reconciler

_MAX_ROUNDS = 10


@dataclass(eq=False, repr=False)
class CreateSet:
    _db: Database
    _sources: Sources
    _repeats: Repeats
    _fill: Fill
    _reconciler: Reconciler

    def run(self, wanted: Sequence[tuple[Arguments, NewVolume]], progress: Progress | None) -> list[Volume]:
        """Those that exist already are left as they are, whatever becomes of the rest."""
        wanted = [
            (given, new._replace(fingerprint=fingerprint.of(given.size_bytes, new, None, given.placement)))
            for given, new in wanted
        ]
        for _ in range(_MAX_ROUNDS):
            rows = [self._at_rest(given, new) for given, new in wanted]
            members = [
                Member(
                    self._sources.claim_request(given, new.id)._replace(state=ClaimState.FILLING), None if row else new
                )
                for (given, new), row in zip(wanted, rows, strict=True)
                if row is None or row.volume.status is Status.ERROR
            ]
            try:
                made = self._fill.run(members, progress, as_set=True) if members else []
            except (AlreadyExists, Superseded):
                continue
            except (NoValidPool, QuotaExceeded):
                # A duplicate may have taken the last room, for these very volumes.
                now = (self._db.read(volumes.get, str(each.asked.volume_id)) for each in members)
                if not any(row and row.volume.status is not Status.ERROR for row in now):
                    raise
                continue
            by_id = {volume.id: volume for volume in (*(row.volume for row in rows if row), *made)}
            return [by_id[new.id] for _, new in wanted]
        raise Conflict("other requests keep taking over this set of volumes; try again")

    def _at_rest(self, given: Arguments, new: NewVolume) -> VolumeRow | None:
        """Its record, if it has one, once nobody is creating it."""
        if row := self._db.read(volumes.get, new.id):
            self._repeats.require_same(row, given, new)
            if row.volume.status is Status.DELETING:
                raise Conflict(f"volume {new.id} is being deleted")
            if row.volume.status is Status.CREATING:
                self._reconciler.wait(new.id, lambda volume: volume.status is Status.CREATING)
                return self._db.read(volumes.get, new.id)
        return row
