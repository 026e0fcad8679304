"""Claims that are held for a volume yet to be created. No backend hears of them, so there is nothing to resume."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from capacity.config.values import Config
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import Arguments, Lookup
from capacity.ledger import unused_claims
from capacity.ledger.claims import ClaimRow
from capacity.ledger.clock import to_datetime, to_us
from capacity.ledger.database import Database
from capacity.model import Claim
from capacity.trace.events import Events


@dataclass(eq=False, repr=False)
class Claims:
    _config: Config
    _db: Database
    _events: Events
    _lookup: Lookup
    _claimer: Claimer

    def take(self, requests: Sequence[Arguments]) -> list[Claim]:
        placed = self._claimer.place([self._lookup.claim_request(given) for given in requests], None)
        lease_us = to_us(self._config.conf.claim_lease)
        return [_shown(each.claim, to_datetime(each.at_us + lease_us)) for each in placed]

    def renew(self, claim_id: str, tenant: str | None) -> Claim:
        if (held := self._db.read(unused_claims.find, claim_id, tenant)) is None:
            raise unused_claims.gone(claim_id)
        return _shown(held, self._db.write(unused_claims.renew, claim_id, self._config.conf.claim_lease))

    def release(self, claim_id: str, tenant: str | None) -> None:
        held = self._db.read(unused_claims.find, claim_id, tenant)
        if held is None and tenant is not None:
            # To a tenant, another's claim must look like one that doesn't exist, and not like a success.
            raise unused_claims.gone(claim_id)
        if held and self._db.write(unused_claims.drop, held):
            self._events.record("release", held)


def _shown(held: ClaimRow, expires_at: datetime) -> Claim:
    return Claim(held.id, held.pool, held.tenant, held.size_bytes, expires_at)
