"""Transfer: give a volume and its snapshots to another tenant. An offer keeps them as they are meanwhile.

The tags change before the ledger does. So should the ledger be lost, nothing that the new tenant has written goes to
the old one. A transfer that is interrupted leaves its offer, and is accepted again.
"""

import hashlib
import secrets
import uuid
from collections import Counter
from dataclasses import dataclass, replace

from capacity.backends import tags
from capacity.config.values import Config
from capacity.errors import CapacityError, InvalidRequest, QuotaExceeded
from capacity.flows.common import engine
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.ledger import claims, quotas, transfers
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import Resource, Transfer, Volume
from capacity.model.states import ClaimState
from capacity.pools.cache import PoolCache
from capacity.pools.storage import Storage
from capacity.scheduler.filters import matches


@dataclass(eq=False, repr=False)
class Transfers:
    _config: Config
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _runs: Runs

    def offer(self, volume: Volume, name: str | None, replacing: bool = False) -> Transfer:
        key = secrets.token_hex(16)
        made = self._db.write(transfers.offer, volume, str(uuid.uuid4()), name, _hash(key), replacing)
        return replace(made, auth_key=key)

    def accept(self, transfer_id: str, key: str, tenant: str) -> Volume:
        transfer = self._db.read(transfers.get, transfer_id, None, _hash(key))
        steps = [
            Step(self._check, provides="rows"),
            Step(self._retag, revert=self._tag_as_on_record),
            Step(self._hand_over, provides="volume"),
        ]
        with self._runs.begin() as run:
            volume: Volume = engine.run("transfer", steps, run=run, transfer=transfer, tenant=tenant)
            return volume

    def give(self, volume: Volume, tenant: str) -> Volume:
        """For an operator, who needs no key. Any other offer is withdrawn."""
        offered = self.offer(volume, None, replacing=True)
        try:
            return self.accept(offered.id, str(offered.auth_key), tenant)
        except CapacityError:
            with engine.best_effort(f"the failed transfer of {volume.id}"):
                self._db.write(transfers.withdraw, offered)
            raise

    def _check(self, run: Run, transfer: Transfer, tenant: str) -> list[VolumeRow]:
        rows = self._db.read(transfers.transferred, transfer.volume_id)
        claim = claim_of(self._db, rows[0])
        run.slot.take(claim.backend)
        if not self._storage.can_mark(claim):
            text = f"the driver of {claim.pool} can't list and change tags, which name the volume's tenant"
            raise InvalidRequest(text, public="The volume's storage can't transfer it.")
        if tenant == transfer.tenant:
            return rows
        policy = self._config.policy_for(tenant)
        if policy.pools is not None and not matches(self._cache.record(claim.pool).state, policy.pools):
            text = f"{claim.pool} is not among the pools of policy {policy.name}, which tenant {tenant} has"
            raise InvalidRequest(text, public="The volume is on storage that this tenant may not use.")
        needed = sum((Counter(quotas.amounts_of(row)) for row in rows), Counter[Resource]())
        if reason := self._db.read(quotas.refusal, tenant, needed):
            raise QuotaExceeded(reason)
        return rows

    def _retag(self, rows: list[VolumeRow], tenant: str) -> None:
        for claim in self._copies(rows):
            self._tag(claim._replace(tenant=tenant))

    def _hand_over(self, transfer: Transfer, rows: list[VolumeRow], tenant: str) -> Volume:
        volume = self._db.write(transfers.hand_over, transfer, rows, tenant)
        self._tag_as_on_record(transfer, rows)
        return volume

    def _tag_as_on_record(self, transfer: Transfer, rows: list[VolumeRow]) -> None:
        """Put the ledger's tenant back in the tags. A rival with the same key may have written its own meanwhile."""
        with engine.best_effort(f"the tags of {transfer.volume_id}"):
            for claim in self._copies(rows):
                self._tag(claim)

    def _copies(self, rows: list[VolumeRow]) -> list[ClaimRow]:
        found = (self._db.read(claims.get, row.claim_id) for row in rows)
        return [claim for claim in found if claim and claim.state is ClaimState.ACTIVE]

    def _tag(self, claim: ClaimRow) -> None:
        found = self._storage.searched(claim)
        if found is None or self._storage.is_mistagged(claim, found):
            self._storage.mark(claim, found and tags.without_tenant(found), {})


def _hash(key: str) -> str:
    """A key is long and random, so a plain hash keeps it safe."""
    return hashlib.sha256(key.encode()).hexdigest()
