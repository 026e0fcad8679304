"""Retype: one transaction if the volume's pool suits the new type, and otherwise a move. Nothing here is resumed."""

from dataclasses import dataclass

from capacity import accounting
from capacity.errors import InvalidRequest
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import Lookup, claim_of
from capacity.flows.common.targets import MoveOptions, Wanted
from capacity.flows.mover import Mover
from capacity.ledger import lifecycle, retypes, volumes
from capacity.ledger.claims import LostRace
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Volume
from capacity.placement.placer import Placer
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.trace.events import Events


@dataclass(eq=False, repr=False)
class Retype:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _events: Events
    _lookup: Lookup
    _placer: Placer
    _claimer: Claimer
    _mover: Mover

    def run(self, row: VolumeRow, volume_type: str, options: MoveOptions, may_move: bool) -> Volume:
        if row.volume.status not in (Status.AVAILABLE, Status.IN_USE):
            raise volumes.busy(row.volume, "retyped")
        claim, (name, specs) = claim_of(self._db, row), self._lookup.volume_type(volume_type)
        typed = row._replace(spec=lifecycle.with_type(row.spec, {"volume_type": name, "extra_specs": specs}))
        self._reporter.ensure_fresh([claim.backend])
        if isinstance(volume := self._in_place(typed, claim.pool), str):
            self._claimer.look_again([claim.backend], [claim.tenant])
            if isinstance(volume := self._in_place(typed, claim.pool), str):
                if not may_move:
                    text = f"volume {row.volume.id} would have to move to get that type, which was not allowed"
                    raise InvalidRequest(f"{text}: {claim.pool} {volume}", public=text)
                volume = self._mover.one(Wanted(typed, None, options, cant_stay=volume))
        self._events.record("retype", claim._replace(pool=str(volume.pool)), extra_specs=dict(specs))
        return volume

    def _in_place(self, typed: VolumeRow, pool: str) -> Volume | str:
        """The retyped volume, or why it can't stay."""
        volume, record = typed.volume, self._cache.record(pool)
        request = ClaimRequest.from_spec(typed.spec, volume.tenant, volume.size_bytes, volume.id).request
        # Only the type is new: what chose the volume's pool, or overruled that since, has no say.
        request = request._replace(pools=None, host=None, availability_zone=None)
        if reason := self._placer.unsuitable(request, record.state):
            return reason
        try:
            demands = accounting.demands(request.extra_specs, volume.size_bytes)
            return self._db.write(retypes.in_place, typed, record, demands)
        except LostRace:
            return "has too few IOPS or too little throughput left for that type"
