"""Move a volume under its running VM: claim and create the target, mirror, pivot, switch, remove the source.

The target is tagged as unfinished until the ledger says `pivoting`, and the VM is told to pivot only after both.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from capacity.backends import calls
from capacity.backends.vms import Vms
from capacity.errors import (
    BackendError,
    CapacityError,
    Conflict,
    HypervisorError,
    LedgerError,
    OutcomeUnknown,
    VmNotRunning,
    VolumeInUse,
    describe,
)
from capacity.flows.cleanup import Cleanup
from capacity.flows.common import engine
from capacity.flows.common.mirror_targets import MirrorTargets
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.steps import Step
from capacity.flows.common.targets import Moving, Wanted, Way
from capacity.flows.move import MoveResumer
from capacity.hypervisors.base import Disk, Info, Vm
from capacity.ledger import attachments, claims, lifecycle, live_moves, volumes
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.database import Database
from capacity.ledger.lifecycle import Switch
from capacity.model import BackendVolume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimState
from capacity.placement.placer import Placed
from capacity.pools.cache import PoolCache
from capacity.pools.connections import Connections
from capacity.pools.follow_ups import FollowUps
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Resumer
from capacity.trace.events import Events
from capacity.units import MIB

LOG = logging.getLogger(__name__)

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.02, 1.0


@dataclass(eq=False, repr=False)
class LiveMove(Way):
    _db: Database
    _cache: PoolCache
    _storage: Storage
    _vms: Vms
    _runs: Runs
    _targets: MirrorTargets
    _resumer: "LiveMoveResumer"

    def check(self, wanted: Wanted) -> Moving:
        volume = wanted.row.volume
        if not self._vms.enabled:
            text = f"volume {volume.id} can't be moved while it is attached to {', '.join(volume.attachments)}"
            how = "detach it, set [DEFAULT] hypervisor = libvirt, or mirror it yourself after `capacity move begin`"
            raise VolumeInUse(f"{text}; {how}", public=text)
        moving = self._targets.check(wanted, by_hypervisor=True)
        if not (guest := moving.asked.mirror):
            raise Conflict(f"volume {volume.id} has just been detached by someone else")
        try:
            with self._runs.begin() as run, self._vms.open(guest["holder"], guest["host"]) as vm:
                disk = self._disk(vm, moving.source, self._resumer.info(moving.source, run.owner))
        except VmNotRunning as error:
            text = f"volume {volume.id} can't be moved: {error}; start it, or detach the volume"
            raise VmNotRunning(text, public=error.public) from None
        return moving._replace(keeps_holes=disk.keeps_holes)

    def _disk(self, vm: Vm, source: ClaimRow, info: Info) -> Disk:
        if (disk := vm.disk(info)) is None:
            raise _not_its_disk(source)
        return disk

    def _require_open(self, vm: Vm, source: ClaimRow, info: Info) -> None:
        """The VM's disk may be a namesake: another host may have the same path, and another cluster the same name."""
        if self._storage.call(calls.IS_IN_USE, source) is False:
            # This raises if it is the VM that has gone.
            vm.disk(info)
            raise _not_its_disk(source)

    def claim_data(self, run: Run, moving: Moving, placed: Placed) -> int:
        return self._targets.claim_data(run, moving, placed)

    def transfer(self, run: Run, moving: Moving) -> None:
        source = moving.source
        steps = [
            *self._targets.steps(),
            Step(self._mirror, revert=self._stop_mirror),
            Step(self._begin_pivot, provides="pivoting"),
        ]
        try:
            target = engine.run("live move", steps, run=run, moving=moving)
        except VmNotRunning as error:
            text = f"volume {source.volume_id} stays on {source.pool}: {error}"
            raise VmNotRunning(text, public=error.public) from None
        try:
            committed = self._resumer.end(target, run.owner)
        except HypervisorError as error:
            text = f"volume {source.volume_id} may be on either pool, which `capacity reconcile` will find out"
            raise OutcomeUnknown(f"{text}: {error}") from error
        if not committed:
            raise HypervisorError(f"volume {source.volume_id} stays on {source.pool}: its mirror or its VM has stopped")

    def _mirror(self, run: Run, moving: Moving, target: ClaimRow) -> None:
        source, options, began_s = moving.source, moving.wanted.options, time.monotonic()
        rate_bytes = max(1, round(options.rate_limit_mb * MIB)) if options.rate_limit_mb else None
        with self._resumer.vm_of(target) as vm:
            old, new = self._resumer.info(source, run.owner), self._resumer.info(target, run.owner)
            unseen_bytes = source.size_bytes - self._disk(vm, source, old).size_bytes
            # A mirror copies only what the guest sees. Less than a step is what an earlier move has rounded up.
            if unseen_bytes >= self._cache.record(source.pool).state.figures.step_bytes:
                self._require_open(vm, source, old)
                vm.grow(old, source.size_bytes)
            vm.start_mirror(old, new, target.size_bytes, rate_bytes)
            # Only now, since a driver may take a moment over it, and the mirror needn't wait.
            self._require_open(vm, source, old)
            while mirror := vm.mirror(old, new):
                if options.progress:
                    done = 1 if mirror.ready else mirror.done_bytes / max(1, mirror.total_bytes)
                    options.progress(str(source.volume_id), int(done * source.size_bytes), source.size_bytes)
                if mirror.ready:
                    return
                time.sleep(min(_LONGEST_POLL_S, max(_SHORTEST_POLL_S, (time.monotonic() - began_s) / 50)))
            # This raises if it is the VM that has gone.
            vm.disk(old)
        raise HypervisorError(
            f"volume {source.volume_id} stays on {source.pool}: its mirror to {target.pool} failed or was cancelled; "
            "the VM's log says why"
        )

    def _stop_mirror(self, run: Run, target: ClaimRow) -> None:
        with engine.best_effort(f"the failed move of {target.volume_id}"):
            now = self._db.read(claims.get, target.id)
            # Even after a takeover, whose cancel may have come before this mirror began.
            if now is None or now.state not in (ClaimState.PIVOTING, ClaimState.ACTIVE):
                self._resumer.end(target, run.owner, never_pivoted=True)

    def _begin_pivot(self, run: Run, target: ClaimRow) -> ClaimRow:
        return self._db.write(live_moves.begin_pivot, target, run.owner)


def _not_its_disk(source: ClaimRow) -> Conflict:
    text = f"volume {source.volume_id} can't be moved: its holder's VM does not have it open as a disk"
    return Conflict(f"{text}; to move it idle, detach it, and then give the VM's definition the new path", public=text)


class _Seen(NamedTuple):
    """What the hypervisor says of a VM once its mirror has ended. One that is not running is on neither copy."""

    on_source: bool = False
    on_target: bool = False
    #: How the mirror was ended just now, if it was still there.
    pivoted: bool = False
    cancelled: bool = False


@dataclass(eq=False, repr=False)
class LiveMoveResumer(Resumer):
    """Gives up one of the two copies only once it is certain that the other has every write."""

    _db: Database
    _cache: PoolCache
    _storage: Storage
    _connections: Connections
    _vms: Vms
    _follow_ups: FollowUps
    _events: Events
    _cleanup: Cleanup
    _moving: MoveResumer

    def resume(self, claim: ClaimRow, owner: Owner) -> str | None:
        source, found = self.source_of(claim), self.find(claim)
        if found is None and claim.state is ClaimState.MIRRORING and not claim.disputed:
            return self._undo(claim, owner)
        if found is None or claim.disputed or self.find(source) is None:
            self._dispute(claim, "nothing shows that the copy on record has all its data")
        unfinished, by_caller = UNFINISHED_TAG in found.tags, not live_moves.has_vm(claim)
        if by_caller and not unfinished:
            # The ledger may be an old backup, and the caller's VM on the target.
            self.hand_over(claim, owner)
            return "leave a move to its caller"
        unused = claim.state is ClaimState.MIRRORING and self._storage.is_known_idle(claim)
        if unfinished and (by_caller or unused):
            return self._undo(claim, owner)
        return ClaimState.PIVOTING.rule.repair if self.end(claim, owner) else ClaimState.MIRRORING.rule.repair

    def _undo(self, target: ClaimRow, owner: Owner) -> str:
        self._cleanup.run(target, owner, None)
        return ClaimState.MIRRORING.rule.repair

    def end(self, target: ClaimRow, owner: Owner, never_pivoted: bool = False) -> bool:
        """End the mirror, and follow the VM. Returns whether the volume is on the target."""
        source = self.source_of(target)
        with self._or_deferred(target):
            seen = self._end_mirror(source, target, owner)
            # Read last: a paused owner may have taken the tag off, and pivoted, until the mirror had ended.
            found = None if seen.pivoted and seen.on_target else self.find(target)
            unfinished = never_pivoted or bool(found and UNFINISHED_TAG in found.tags)
        if seen.on_target and not (seen.on_source or unfinished):
            self.switch(source, target, owner)
            return True
        if not seen.on_target and (unfinished or (seen.on_source and seen.cancelled)):
            self._undo(target, owner)
            return False
        if seen.on_target:
            self._dispute(target, "its VM has a copy that it was not told to switch to")
        if target.state is ClaimState.MIRRORING:
            self._dispute(target, "the ledger may be old, and no tag shows that its VM never switched over")
        where = "is on the old copy, and may have been restarted" if seen.on_source else "has stopped, or let it go"
        return self._dispute(target, f"its VM was about to switch over, and {where}")

    def _end_mirror(self, source: ClaimRow, target: ClaimRow, owner: Owner) -> _Seen:
        detached = not self._db.read(attachments.of_volume, str(target.volume_id))
        if detached and not all(self._storage.supports(calls.CONNECTION_INFO, each) for each in (source, target)):
            # Without a connector there is nothing to ask about, and the detach has unmapped it.
            return _Seen()
        try:
            with self.vm_of(target) as vm:
                old, new = self.info(source, owner), self.info(target, owner)
                mirror = vm.mirror(old, new)
                if pivots := bool(mirror and mirror.ready and target.state is ClaimState.PIVOTING):
                    self._storage.write_tags(target)
                    vm.pivot(old, new)
                elif mirror:
                    vm.cancel_mirror(old, new)
                on_source, on_target = vm.disk(old) is not None, vm.disk(new) is not None
                if on_source and vm.mirror(old, new):
                    raise HypervisorError(f"the mirror of volume {source.volume_id} has not ended")
                if on_target and not on_source:
                    vm.redefine(old, new)
                return _Seen(on_source, on_target, pivots, bool(mirror) and not pivots)
        except VmNotRunning:
            return _Seen()

    @contextmanager
    def _or_deferred(self, target: ClaimRow) -> Iterator[None]:
        """Giving the claim up also keeps the flow's own cleanup off a target that may still be mirrored to."""
        try:
            yield
        except CapacityError as error:
            if not isinstance(error, LedgerError):
                self._db.write(claims.defer_to_reconcile, target)
            raise

    def _dispute(self, target: ClaimRow, reason: str) -> NoReturn:
        self._db.write(claims.defer_to_reconcile, target, disputed=True)
        raise BackendError(f"both copies of volume {target.volume_id} are kept: {reason}; see `capacity audit`")

    # These serve a caller's own move too.

    def switch(
        self, source: ClaimRow, target: ClaimRow, owner: Owner, disputed: bool = False, checked: bool = True
    ) -> None:
        """Make the target the copy on record, and remove the source if it was `checked`."""
        pools = [self._cache.record(each.pool).state for each in (source, target)]
        with self._follow_ups.after_block() as report_on:
            report_on(source.pool)
            report_on(target.pool)
            self._preallocate(target, pools[1].figures.thin)
            how = Switch(pools[0], pools[1], retype=True, disputed=disputed, checked=checked)
            retiring = self._db.write(lifecycle.switch, source, target, owner, how)
            self._events.record("move", target, source=source.pool)
            with self._moving.or_left_for_reconcile(retiring):
                if checked:
                    self._moving.delete_source(retiring, owner)
                else:
                    self._db.write(claims.defer_to_reconcile, retiring)

    def _preallocate(self, target: ClaimRow, thin: bool) -> None:
        try:
            if not thin and self._storage.supports(calls.PREALLOCATE, target):
                self._storage.call(calls.PREALLOCATE, target)
        except (BackendError, OutcomeUnknown) as error:
            # Its holes stay promised to it, as those that a guest's trim leaves.
            LOG.warning("volume %s is not preallocated on %s: %s", target.volume_id, target.pool, describe(error))

    def hand_over(self, target: ClaimRow, owner: Owner) -> ClaimRow:
        has_info = self._storage.supports(calls.CONNECTION_INFO, target)
        return self._db.write(
            live_moves.hand_over, target, self._connections.info(target, None, owner) if has_info else {}
        )

    def source_of(self, target: ClaimRow) -> ClaimRow:
        row = self._db.read(volumes.require, str(target.volume_id))
        source = self._db.read(claims.get, row.claim_id)
        if source is None or source.id == target.id:
            raise claims.Superseded
        return source

    def find(self, claim: ClaimRow) -> BackendVolume | None:
        """Its own copy. Where the driver can't list, the ledger's word stands."""
        copy = self._storage.locate(claim)
        found = self._storage.searched(claim) if copy.backend.supports(calls.LIST) else copy.volume
        return found if found and not self._storage.is_foreign(claim, found) else None

    def info(self, copy: ClaimRow, owner: Owner) -> Mapping[str, Any]:
        """As the volume's one holder reaches it."""
        holders = self._db.read(attachments.of_volume, str(copy.volume_id))
        return self._connections.info(copy, holders[0].connector if holders else None, owner)

    def vm_of(self, target: ClaimRow) -> AbstractContextManager[Vm]:
        assert target.mirror
        return self._vms.open(target.mirror["holder"], target.mirror["host"])
