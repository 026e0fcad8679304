"""Attach and detach: record the holder, and where its driver needs that, map the volume to the holder's host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from capacity.backends import calls
from capacity.errors import BackendError, Conflict, OutcomeUnknown, describe
from capacity.flows.common import engine
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.ledger import attachments, claims, connections, volumes
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.connections import State
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import Attachment, Volume
from capacity.model.states import ClaimState
from capacity.pools.connections import Connections
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Chore


@dataclass(eq=False, repr=False)
class Attach:
    _db: Database
    _storage: Storage
    _connections: Connections
    _runs: Runs

    def attach(self, row: VolumeRow, asked: Attachment, reserved: bool) -> Volume:
        """After a crash the holder stays on record, with its mapping, until a repeat or a detach."""
        volume_id = row.volume.id
        if asked.connector is None:
            self._db.write(attachments.attach, row.volume, asked, reserved)
        else:
            steps = [Step(self._record, provides="row_id", revert=self._take_back), Step(self._connect)]
            with self._runs.begin() as run:
                engine.run(
                    "attach", steps, run=run, seen=row.volume, volume_id=volume_id, asked=asked, reserved=reserved
                )
        return self._db.read(volumes.require, volume_id).volume

    def _record(self, seen: Volume, asked: Attachment, reserved: bool) -> str | None:
        return self._db.write(attachments.attach, seen, asked, reserved)

    def _take_back(self, run: Run, volume_id: str, asked: Attachment, result: str | None) -> None:
        if result:
            with engine.best_effort(f"the failed attach of {volume_id}"):
                self._db.write(attachments.take_back, volume_id, asked.holder, result)
                self._disconnect(run, volume_id)

    def _connect(self, run: Run, volume_id: str, asked: Attachment) -> None:
        # Read now that it has a holder: until then it could have been moved.
        claim = self._copy_on_record(self._db.read(volumes.require, volume_id))
        run.slot.take(claim.backend)
        if self._storage.supports(calls.CONNECT, claim):
            self._connections.info(claim, asked.connector, run.owner)

    def detach(self, seen: Volume, holder: str) -> Volume:
        return self._unmapped(self._db.write(attachments.detach, seen, holder), f"{holder} is detached")

    def disconnect(self, seen: Volume, holder: str | None) -> Volume:
        volume = self._db.write(attachments.drop_connector, seen, holder) if holder else seen
        return self._unmapped(volume, f"volume {seen.id} has lost a connector")

    def _unmapped(self, volume: Volume, done: str) -> Volume:
        volume_id = volume.id
        if any(each.state == State.UNNEEDED for each in self._db.read(connections.of_volume, volume_id)):
            try:
                with self._runs.begin() as run:
                    self._disconnect(run, volume_id)
            except (BackendError, OutcomeUnknown) as error:
                text = f"{done}, but its mapping is left for a repeat or reconcile: {describe(error)}"
                raise type(error)(text) from error
        return volume

    def _disconnect(self, run: Run, volume_id: str) -> None:
        for claim in self._db.read(claims.copies_of, volume_id):
            run.slot.take(claim.backend)
            self._connections.disconnect_unneeded(claim, run.owner)

    def connection_info(self, row: VolumeRow, holder: str | None) -> Mapping[str, Any]:
        """In a caller's own move, it is the source's. In any other, the answer could be stale before it is given."""
        volume_id = row.volume.id
        if not (
            row.operation and any(c.state is ClaimState.HANDED_OVER for c in self._db.read(claims.of_volume, volume_id))
        ):
            volumes.require_usable(row, "connected to")
        connector = None if holder is None else self._db.read(attachments.require, volume_id, holder).connector
        claim = self._copy_on_record(row)
        with self._runs.begin() as run:
            run.slot.take(claim.backend)
            info = self._connections.info(claim, connector, run.owner)
        return {**info, "readonly": True} if row.volume.readonly else info

    def _copy_on_record(self, row: VolumeRow) -> ClaimRow:
        """Unlike `claim_of`, it doesn't mind an extend."""
        claim = self._db.read(claims.get, row.claim_id)
        if claim is None or claim.state is not ClaimState.ACTIVE:
            raise Conflict(f"volume {row.volume.id} has just been changed by someone else")
        return claim


@dataclass(eq=False, repr=False)
class Disconnect(Chore):
    """What a detach that failed or died has left, and what a connect that timed out may have made since."""

    _db: Database
    _storage: Storage
    _connections: Connections

    repair = "remove a mapping that no holder needs"

    def due(self) -> list[ClaimRow]:
        return self._db.read(connections.overdue, [State.UNNEEDED, State.TOMBSTONE])

    def do(self, claim: ClaimRow, owner: Owner) -> str | None:
        # In a ledger from a backup, that host may have attached it again since.
        if not self._db.read(attachments.of_volume, str(claim.volume_id)):
            self._storage.locate(claim).raise_if_in_use()
        return None if self._connections.disconnect_unneeded(claim, owner, tombstones=True) else ""
