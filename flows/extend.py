"""Extend: claim the growth, extend on the backend, tell the guests, merge the growth into the volume's claim."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from capacity.backends import calls
from capacity.backends.shares import ThreadShares
from capacity.backends.vms import Vms
from capacity.errors import (
    BackendError,
    CapacityError,
    HypervisorError,
    InvalidRequest,
    LedgerError,
    NoValidPool,
    OutcomeUnknown,
    VmNotRunning,
    describe,
)
from capacity.flows.common import engine
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import claim_of
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.hypervisors.base import Info, Vm
from capacity.ledger import attachments, claims, lifecycle, volumes
from capacity.ledger.claims import ClaimRow, Owner, Superseded
from capacity.ledger.database import Database
from capacity.ledger.proposals import BeginOperation
from capacity.ledger.volumes import VolumeRow
from capacity.model import Status, Volume
from capacity.model.states import Operation
from capacity.pools.cache import PoolCache
from capacity.pools.connections import Connections
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Reconciler, Resumer
from capacity.trace.events import Events
from capacity.units import round_up, show_gb


@dataclass(eq=False, repr=False)
class Extend:
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _shares: ThreadShares
    _runs: Runs
    _claimer: Claimer
    _reconciler: Reconciler
    _resumer: "ExtendResumer"

    def run(self, row: VolumeRow, size_bytes: int) -> Volume:
        volumes.require_idle(row.volume, Operation.EXTEND)
        claim, volume_id = claim_of(self._db, row), row.volume.id
        if size_bytes <= claim.size_bytes:
            if round_up(size_bytes, self._cache.record(claim.pool).state.figures.step_bytes) < claim.size_bytes:
                raise InvalidRequest(f"volume {volume_id} has {show_gb(claim.size_bytes)} GB, and can't shrink")
            with self._shares.slot(claim.backend):
                found = self._storage.listed(claim)
            # It has this size already, unless someone has cut it down on the backend, or a guest has yet to be told.
            if (found is None or found.size_bytes >= claim.size_bytes) and self._guests_know(claim):
                return row.volume
            size_bytes = claim.size_bytes
        self._storage.locate(claim).backend.require(calls.EXTEND, "extend volumes")
        try:
            return self._flow(row, claim, size_bytes)
        except Superseded:
            volume = self._reconciler.wait(
                volume_id, lambda v: v.status is Status.EXTENDING and v.size_bytes < size_bytes
            )
        if volume is None:
            raise volumes.not_found(volume_id)
        if volume.size_bytes < size_bytes:
            raise BackendError(f"the extend of volume {volume_id} was taken over, and failed")
        return volume

    def _guests_know(self, claim: ClaimRow) -> bool:
        def require_size(vm: Vm, info: Info) -> None:
            if (disk := vm.disk(info)) and disk.size_bytes < claim.size_bytes:
                raise HypervisorError

        with self._runs.begin() as run:
            run.slot.take(claim.backend)
            return not self._resumer.with_each_guest(claim, run.owner, require_size)

    def _flow(self, row: VolumeRow, claim: ClaimRow, size_bytes: int) -> Volume:
        steps = [
            Step(self._claim_growth, provides="growth"),
            Step(self._resumer.extend_on_backend, provides="parent", revert=self._give_up),
            Step(self._resumer.tell_guests_and_confirm, provides="volume"),
        ]
        with self._runs.begin() as run:
            run.slot.take(claim.backend)
            volume: Volume = engine.run(
                "extend", steps, run=run, owner=run.owner, row=row, claim=claim, size_bytes=size_bytes
            )
        return volume

    def _claim_growth(self, run: Run, row: VolumeRow, claim: ClaimRow, size_bytes: int) -> ClaimRow:
        grow = partial(self._claimer.grow, claim, size_bytes, run.owner, BeginOperation(row, Operation.EXTEND))
        try:
            # With no growth, it only brings the copy on the backend up to the size that is claimed already.
            growth = grow(unchecked=size_bytes == claim.size_bytes)
        except NoValidPool:
            # An earlier extend may have failed after it had grown the volume. Don't ask for that space twice.
            if (found := self._storage.listed(claim)) is None or found.size_bytes < size_bytes:
                raise
            growth = grow(unchecked=True)
        run.report_on(growth.pool)
        return growth

    def _give_up(self, run: Run, growth: ClaimRow, result: ClaimRow | None, error: Exception) -> None:
        # Once the backend has extended it, it is only ever confirmed.
        if result is None and not isinstance(error, LedgerError):
            with engine.best_effort(f"the failed extend of {growth.volume_id}"):
                self._resumer.give_up(growth, run.owner, may_land=isinstance(error, OutcomeUnknown))


@dataclass(eq=False, repr=False)
class ExtendResumer(Resumer):
    """The steps after the claim, which the flow and `reconcile` share. Any of them may be repeated."""

    _db: Database
    _storage: Storage
    _connections: Connections
    _vms: Vms
    _events: Events

    def resume(self, claim: ClaimRow, owner: Owner) -> None:
        try:
            parent = self.extend_on_backend(claim)
        except LedgerError:
            raise
        except CapacityError as error:
            # A backend that can't be asked has said nothing about what the interrupted call did or left.
            self.give_up(claim, owner, may_land=isinstance(error, OutcomeUnknown) or not self._answers(claim))
            raise
        self.tell_guests_and_confirm(claim, parent, owner)

    def extend_on_backend(self, growth: ClaimRow) -> ClaimRow:
        """Returns the volume's own claim, as it was before."""
        parent = self._db.read(claims.get, growth.parent_id)
        # Read second: if the growth is still ours, it had not been merged into the parent that was read first.
        still = self._db.read(claims.get, growth.id)
        if parent is None or still is None or (still.state, still.owner) != (growth.state, growth.owner):
            raise Superseded
        grown = self._storage.locate(parent._replace(size_bytes=parent.size_bytes + growth.size_bytes))
        self._storage.call(calls.EXTEND, growth, grown)
        return parent

    def with_each_guest(self, claim: ClaimRow, owner: Owner, act: Callable[[Vm, Info], None]) -> list[str]:
        """Returns what failed."""
        failures = []
        for each in self._db.read(attachments.of_volume, str(claim.volume_id)) if self._vms.enabled else ():
            try:
                # One that is stopped sees the new size when it starts, and a holder needn't be a VM at all.
                with suppress(VmNotRunning), self._vms.open(each.holder, each.host) as vm:
                    act(vm, self._connections.info(claim, each.connector, owner))
            except LedgerError:
                raise
            except CapacityError as error:
                failures.append(describe(error))
        return failures

    def tell_guests_and_confirm(self, growth: ClaimRow, parent: ClaimRow, owner: Owner) -> Volume:
        """The guests come first. Once it is confirmed a later extend could run, which telling them would undo."""
        size_bytes = parent.size_bytes + growth.size_bytes

        def tell(vm: Vm, info: Info) -> None:
            self._db.write(claims.swap, growth, growth.state, owner.lease_s)
            vm.grow(info, size_bytes)

        failures = self.with_each_guest(parent, owner, tell)
        volume = self._db.write(lifecycle.confirm_growth, growth)
        self._events.record("extend", parent, from_bytes=parent.size_bytes, size_bytes=size_bytes)
        if failures:
            text = f"volume {volume.id} now has {show_gb(size_bytes)} GB, but its guest was not told"
            raise HypervisorError(f"{text}, which a repeat tries again: {'; '.join(failures)}", public=f"The {text}.")
        return volume

    def give_up(self, growth: ClaimRow, owner: Owner, may_land: bool) -> None:
        if may_land:
            self._db.write(claims.defer_to_reconcile, growth, owner.lease_s)
        else:
            self._db.write(lifecycle.drop_growth, growth)

    def _answers(self, claim: ClaimRow) -> bool:
        try:
            self._storage.listed(claim)
        except CapacityError:
            return False
        return True
