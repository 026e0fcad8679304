"""Forget: take a volume off the books, and leave it on its backend. It is one transaction, so nothing is resumed."""

from dataclasses import dataclass

from capacity.flows.delete import mark_cancelled
from capacity.ledger import adoption, volumes
from capacity.ledger.claims import Superseded
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model.states import ClaimKind, ClaimState
from capacity.pools.follow_ups import FollowUps
from capacity.pools.storage import Storage
from capacity.trace.events import Events


@dataclass(eq=False, repr=False)
class Forget:
    _db: Database
    _storage: Storage
    _follow_ups: FollowUps
    _events: Events

    def run(self, row: VolumeRow, force: bool) -> None:
        with self._follow_ups.after_block() as report_on:
            try:
                ended = self._db.write(adoption.forget, row.volume, force)
            except Superseded:
                raise volumes.busy(row.volume, "forgotten") from None
            for claim in ended:
                report_on(claim.pool)
                if claim.id == row.claim_id or claim.kind == ClaimKind.SNAPSHOT:
                    self._events.record("forget", claim)
                if claim.state is ClaimState.DELETING:
                    mark_cancelled(self._storage, claim)
