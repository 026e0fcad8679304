"""Every operation, fault, outside change, restart and restore, against a plain model of what the caller was told."""

import contextlib
import dataclasses
import math
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import mock
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from capacity import errors, hooks
from capacity.hooks import Point
from capacity.manager import admin
from capacity.testing import SimulatedDriver
from capacity.trace.replay import replay
from tests.cli.shell import Shell
from tests.support import hypervisor
from tests.support.faults import back_up, clock_stepped
from tests.support.site import Site, let_leases_run_out, sql

# Two thick pools share a store of 100; the thin one has 50 of its own at ratio 2. On b, the core copies.
# On a, volumes are mapped to their holders' host.
BACKENDS = {
    "a": {"size_gb": 100, "store": "disk", "maps_volumes": True},
    "b": {"size_gb": 100, "store": "disk", "snapshots": "none"},
    "t": {"size_gb": 50, "thin_provisioning": True, "max_over_subscription_ratio": 2, "snapshots": "unreported"},
}
QUOTA_GB = 70
IS_LONG_RUN = "CAPACITY_EXAMPLES" in os.environ
CONNECTOR = {"host": "n1"}
pools = st.sampled_from(sorted(BACKENDS))
sizes = st.sampled_from([5, 10, 20, 40])
tenants = st.sampled_from(["free", "limited"])
picks = st.integers(0, 100)
faults = st.sampled_from(
    [None] * 6
    + [("stop", writes) for writes in range(5)]
    + [(error, when) for error in ("error", "crash") for when in ("before", "after")]
    + [("timeout", when) for when in ("before", "after", "late")]
)


class Books(RuleBasedStateMachine):
    #: In all the examples that have ended well.
    steps_held = 0

    def __init__(self):
        super().__init__()
        self.site = Site(Path(tempfile.mkdtemp()))
        self.cap_gb, self.retention_s = 60, 0
        self.manager = self.start()
        self.manager.set_quota("limited", gb=QUOTA_GB)
        self.manager.create_type("thin", {"provisioning:type": "thin"})
        self.storage = {name: self.site.storage(name) for name in BACKENDS}
        self.patches = contextlib.ExitStack()
        self.patches.enter_context(mock.patch.object(SimulatedDriver, "get_capacity_info", self.with_trims()))
        #: The thick volumes, by pool and name, whose guests have trimmed all of their data.
        self.trimmed = set()
        #: What each volume's guest has last written.
        self.data = {}
        #: A manager with an older configuration, and one whose configuration lacks the pool b.
        self.stale = self.partial = None
        #: The newest backup of the ledger.
        self.backup = None
        #: Someone else has freed space, which a refusal within a second of the last report may not know.
        self.freed = False
        #: The least size of each volume that was acknowledged, and that nobody has asked to be rid of.
        self.volumes = {}
        #: The acknowledged volumes and snapshots in the trash, with their sizes.
        self.trash = {}
        self.claims = []
        self.outside = []
        #: The volumes whose trash mark timed out. It may land after that delete is called off, or over the next one's.
        self.late_marks = set()
        #: The volumes whose backend took the trash mark off, and then called that a failure.
        self.lost_marks = set()
        self.names = iter(range(10**6))
        #: No fault is waiting for `reconcile`, so the model knows exactly what fits.
        self.calm = True
        self.totals = {}
        self.adopted = False
        # The invariants are also checked before the first step.
        self.steps = -1

    def teardown(self):
        try:
            self.recover()
            assert replay([self.site.folder / "state" / "trace"]).different == 0
            if IS_LONG_RUN and not sys.exception():
                Books.steps_held += self.steps
                print(f"{Books.steps_held:,} steps have held")
        finally:
            self.site.close()
            self.patches.close()
            shutil.rmtree(self.site.folder)

    def start(self):
        return self.site.start(
            {"delete_retention": self.retention_s, "hypervisor": hypervisor.NAME},
            hypervisor.SECTION,
            **BACKENDS | {"b": BACKENDS["b"] | {"total_capacity_gb": self.cap_gb}},
        )

    def with_trims(self):
        """Reports as the file driver gives them: a pool sees its own holes, and takes others for free space."""
        real = SimulatedDriver.get_capacity_info

        def report(driver):
            info = real(driver)
            if driver.name == "t":
                return info
            holes = {
                name: sum(v.size_gb for v in self.storage[name].volumes() if (name, v.backend_name) in self.trimmed)
                for name in "ab"
            }
            own = holes.pop(driver.name)
            available_gb = info.available_gb + sum(holes.values())
            return dataclasses.replace(
                info, allocated_gb=info.allocated_gb - own, unbacked_gb=own, available_gb=available_gb
            )

        return report

    def pick(self, number):
        listed = self.manager.list_volumes()
        return listed[number % len(listed)]

    def pick_snapshot(self, number):
        listed = self.manager.list_snapshots()
        return listed[number % len(listed)]

    def has_snapshots(self):
        return bool(self.manager.list_snapshots())

    def live(self):
        return [*self.manager.list_volumes(), *self.manager.list_snapshots()]

    def trashed(self):
        """The pools and names of the volumes and snapshots in the trash, by id."""
        query = (
            "SELECT v.id, p.name, c.backend_name FROM volumes v JOIN claims c ON c.id = v.claim_id"
            " JOIN pools p ON p.id = c.pool_id WHERE trashed_us IS NOT NULL"
        )
        return {volume_id: (pool, name) for volume_id, pool, name in sql(self.manager, query)}

    def on_record(self):
        return {(each.pool, each.backend_name) for each in self.live()} | set(self.trashed().values())

    def acknowledge(self, made, source=None):
        self.volumes[made.id] = made.size_gb
        if source and source.id in self.volumes.keys() & self.data.keys():
            self.data[made.id] = self.data[source.id]

    def has_volumes(self):
        return bool(self.manager.list_volumes(limit=1))

    @contextlib.contextmanager
    def suffering(self, call, fault, where=BACKENDS):
        """Run an operation under a fault: a driver's, or Ctrl-C after so many of the ledger's commits."""
        self.calm = self.calm and fault is None
        me, left = threading.current_thread(), [fault[1] if fault and fault[0] == "stop" else -1]

        def stopping(point, _):
            if point is Point.COMMITTED and threading.current_thread() is me:
                left[0] -= 1
                if left[0] == -1:
                    raise KeyboardInterrupt

        if fault and fault[0] != "stop":
            for name in where:
                self.storage[name].fail(call, error=fault[0], when=fault[1])
        try:
            with hooks.observing(stopping):
                yield
        except KeyboardInterrupt:
            assert fault
        except (errors.BackendError, errors.OutcomeUnknown, errors.CreateFailed):
            assert not self.calm
        except errors.NotFound as error:
            # An operation first finishes an interrupted delete, which may put its volume in the trash.
            assert not self.calm and "is in the trash" in str(error)
        except (errors.NoValidPool, errors.QuotaExceeded, errors.Conflict, errors.VolumeInUse):
            pass
        finally:
            for storage in self.storage.values():
                storage.heal()

    def rooms(self):
        held = {name: sum(volume.size_gb for volume in storage.volumes()) for name, storage in self.storage.items()}
        for claim in self.claims:
            held[claim.pool] += claim.size_gb
        store = 100 - held["a"] - held["b"]
        return {"a": store, "b": min(store, self.cap_gb - held["b"]), "t": 100 - held["t"]}

    def fits(self, size, tenant):
        own = [each.size_gb for each in (*self.live(), *self.claims) if each.tenant == tenant]
        return max(self.rooms().values()) >= size and (tenant == "free" or sum(own) + size <= QUOTA_GB)

    @rule(size=sizes, tenant=tenants, fault=faults, where=st.sets(pools, min_size=1))
    def create(self, size, tenant, fault, where):
        fits, volume = self.fits(size, tenant), None
        with self.suffering("create_volume", fault, where):
            volume = self.manager.create_volume(size, tenant=tenant)
            self.volumes[volume.id] = size
        assert not self.calm or bool(volume) == fits or (fits and self.freed)
        assert not (volume and self.calm) or self.rooms()[volume.pool] >= 0

    @rule(size=sizes, tenant=tenants)
    def create_where_cleanup_fails(self, size, tenant):
        for storage in self.storage.values():
            storage.fail("delete_volume")
        self.create(size, tenant, ("error", "after"), ["a", "t"])

    @rule(size=sizes, tenant=tenants, count=st.integers(1, 3))
    def claim(self, size, tenant, count):
        with self.suffering("create_volume", None):
            self.claims += self.manager.claim(size, count, tenant=tenant)

    @precondition(lambda self: self.claims)
    @rule(action=st.sampled_from(["use", "renew", "release"]), fault=faults)
    def settle_claim(self, action, fault):
        claim = self.claims.pop()
        if action == "renew":
            self.claims.append(self.manager.renew(claim))
        elif action == "release":
            self.manager.release(claim)
        else:
            with self.suffering("create_volume", fault, [claim.pool]):
                self.volumes[self.manager.create_volume(claim.size_gb, claim=claim).id] = claim.size_gb

    @precondition(has_volumes)
    @rule(number=picks, more=sizes, fault=faults)
    def extend(self, number, more, fault):
        volume = self.pick(number)
        # A backend that grows a volume and then calls it a failure leaves a wrong size, as `audit` says.
        if fault not in (("error", "after"), ("crash", "after")):
            with self.suffering("extend_volume", fault), contextlib.suppress(errors.InvalidRequest):
                self.volumes[volume.id] = self.manager.extend_volume(volume, volume.size_gb + more).size_gb

    @precondition(has_volumes)
    @rule(number=picks, fault=faults, call=st.sampled_from(["delete_volume", "adopt_volume"]), cascade=st.booleans())
    def delete(self, number, fault, call, cascade):
        volume = self.pick(number)
        family = [volume, *self.manager.list_snapshots(volume)]
        doomed = {}
        # The delete first undoes an interrupted snapshot, which then no longer keeps the volume.
        if not volume.attachments and (cascade or all(each.status in ("error", "creating") for each in family[1:])):
            doomed = {each.id: self.volumes.pop(each.id) for each in family if each.id in self.volumes}
        if (call, fault) == ("adopt_volume", ("timeout", "late")):
            self.late_marks.add(volume.id)
        with self.suffering(call, fault):
            self.manager.delete_volume(volume, cascade=cascade)
            self.trash |= doomed

    @precondition(lambda self: self.manager.list_volumes(status="trashed"))
    @rule(purge=st.booleans(), fault=faults)
    def undelete_or_purge(self, purge, fault):
        volume = self.manager.list_volumes(status="trashed")[0]
        if not purge and fault in (("error", "after"), ("crash", "after")):
            self.lost_marks.add(volume.id)
        with self.suffering("delete_volume" if purge else "adopt_volume", fault), contextlib.suppress(errors.NotFound):
            if purge:
                self.manager.purge_volume(volume)
                return
            back = self.manager.undelete_volume(volume)
            for each in (back, *self.manager.list_snapshots(back)):
                self.volumes |= {each.id: self.trash.pop(each.id)} if each.id in self.trash else {}

    @rule(retention_s=st.sampled_from([0, 1800, 1800]))
    def the_trash_is_turned_on_or_off(self, retention_s):
        self.retention_s = retention_s
        self.manager = self.start()

    @precondition(has_volumes)
    @rule(number=picks, fault=faults, call=st.sampled_from(["snapshot_volume", "create_volume", "adopt_volume"]))
    def snapshot(self, number, fault, call):
        volume, made = self.pick(number), None
        size, idle = volume.size_gb, volume.status == "available"
        fits = idle and self.rooms()[volume.pool] >= size and self.fits(size, volume.tenant)
        with self.suffering(call, fault), contextlib.suppress(errors.NotFound):
            self.acknowledge(made := self.manager.create_snapshot(volume), volume)
        assert not (self.calm and idle) or bool(made) == fits or (fits and self.freed)

    @precondition(has_volumes)
    @rule(number=picks, size=st.none() | sizes, fault=faults, call=st.sampled_from(["clone_volume", "create_volume"]))
    def clone(self, number, size, fault, call):
        source = (listed := self.live())[number % len(listed)]
        if source.status == "extending":
            # The clone first finishes an interrupted extend, so no size that is known now need be enough.
            size = None
        keyword = {"snapshot" if source.noun == "snapshot" else "source_volume": source}
        with self.suffering(call, fault), contextlib.suppress(errors.NotFound):
            self.acknowledge(self.manager.create_volume(size and max(size, source.size_gb), **keyword), source)

    @rule(
        wanted=st.lists(sizes, min_size=2, max_size=3), tenant=tenants, fault=faults, where=st.sets(pools, min_size=1)
    )
    def create_a_set(self, wanted, tenant, fault, where):
        name = f"set {next(self.names)}"
        with self.suffering("create_volume", fault, where):
            for each in self.manager.create_volumes(
                [{"size_gb": size, "name": name} for size in wanted], tenant=tenant
            ):
                self.acknowledge(each)
        assert len(self.manager.list_volumes(name=name, status="available")) in (0, len(wanted))

    @precondition(has_snapshots)
    @rule(number=picks, fault=faults, call=st.sampled_from(["revert_volume", "create_volume", "adopt_volume"]))
    def revert(self, number, fault, call):
        snapshot = self.pick_snapshot(number)
        self.data.pop(snapshot.volume_id, None)
        with self.suffering(call, fault), contextlib.suppress(errors.NotFound):
            volume = self.manager.revert_volume(snapshot.volume_id, snapshot)
            if volume.id in self.volumes:
                self.acknowledge(volume, snapshot)

    @precondition(has_snapshots)
    @rule(number=picks, fault=faults)
    def delete_snapshot(self, number, fault):
        snapshot = self.pick_snapshot(number)
        self.volumes.pop(snapshot.id, None)
        with self.suffering("delete_volume", fault):
            self.manager.delete_snapshot(snapshot)

    @precondition(has_volumes)
    @rule(number=picks, fault=faults)
    def retype(self, number, fault):
        with self.suffering("create_volume", fault), contextlib.suppress(errors.NotFound):
            assert self.manager.retype_volume(self.pick(number), "thin").pool == "t"

    @precondition(has_volumes)
    @rule(number=picks, to=pools, call=st.sampled_from(["create_volume", "delete_volume"]), fault=faults)
    def move(self, number, to, call, fault):
        with self.suffering(call, fault):
            self.manager.move_volume(self.pick(number), to)

    @precondition(has_volumes)
    @rule(number=picks, attach=st.booleans(), fault=faults)
    def attach_or_detach(self, number, attach, fault):
        with self.suffering("connect_volume" if attach else "disconnect_volume", fault):
            if attach:
                self.manager.attach_volume(self.pick(number), "vm", connector=CONNECTOR)
            else:
                self.manager.detach_volume(self.pick(number), "vm")

    @precondition(lambda self: self.calm and self.has_volumes())
    @rule(
        number=picks,
        to=pools,
        how=st.sampled_from(["hypervisor", "hypervisor", "commit_move", "abort_move"]),
        call=st.sampled_from(["create_volume", "adopt_volume", "connect_volume", "disconnect_volume", "delete_volume"]),
        fault=faults,
    )
    def a_vm_runs_through_a_live_move(self, number, to, how, call, fault):
        volume = self.pick(number)
        if volume.status not in ("available", "in-use") or volume.pool == to:
            return
        self.manager.attach_volume(volume, "vm", connector=CONNECTOR)
        vm = hypervisor.start_vm(self.site, "vm", volume)
        move = None
        with self.suffering(call, fault):
            if how == "hypervisor":
                self.manager.move_volume(volume, to)
            else:
                move = self.manager.begin_move(volume, to)
                old, new = self.manager.connection_info(volume), move.connection_info
                if how == "commit_move":
                    vm.start_mirror(old, new, move.target_bytes, None)
                    vm.pivot(old, new)
                getattr(self.manager, how)(move)
        self.data[volume.id] = f"write {next(self.names):06}".encode()
        vm.write(self.data[volume.id])
        let_leases_run_out(self.manager)
        self.manager.reconcile()
        for each in [move] if move else self.manager.list_moves():
            (self.manager.commit_move if each.connection_info["name"] == vm.name else self.manager.abort_move)(each)
        assert self.manager.get_volume(volume).backend_name == vm.name
        vm.stop()
        self.recover()

    @precondition(has_volumes)
    @rule(number=picks)
    def forget(self, number):
        volume = self.pick(number)
        if self.calm and volume.status == "available" and not self.manager.list_snapshots(volume):
            self.manager.forget_volume(volume)
            self.volumes.pop(volume.id, None)
            self.outside.append((volume.pool, volume.backend_name))

    @precondition(lambda self: self.calm)
    @rule(pool=pools, size=sizes)
    def someone_else_takes_space(self, pool, size):
        if size <= self.rooms()[pool]:
            self.outside.append((pool, f"theirs{next(self.names)}"))
            self.storage[pool].put(self.outside[-1][1], size)
            self.manager.refresh()

    @precondition(lambda self: self.outside)
    @rule(adopt=st.booleans())
    def adopt_or_someone_else_frees_space(self, adopt):
        pool, name = self.outside.pop()
        if adopt:
            volume = self.manager.adopt_volume(pool, name, tenant="free")
            self.volumes[volume.id], self.adopted = volume.size_gb, True
            self.data.pop(volume.id, None)
        else:
            self.storage[pool].remove(name)
            self.freed = True

    @precondition(has_volumes)
    @rule(number=picks)
    def guest_writes(self, number):
        volume = self.pick(number)
        # A write takes physical space, which the model doesn't follow on the thin pool.
        if volume.id in self.volumes and volume.status in ("available", "in-use") and volume.pool != "t":
            self.data[volume.id] = f"write {next(self.names):06}".encode()
            self.storage[volume.pool].write_data(volume.backend_name, self.data[volume.id])

    @precondition(has_volumes)
    @rule(number=picks)
    def guest_trims(self, number):
        volume = self.pick(number)
        self.trimmed.add((volume.pool, volume.backend_name))

    @precondition(lambda self: self.calm)
    @rule(size=sizes)
    def a_process_without_pool_b_creates(self, size):
        self.partial = self.partial or self.site.manager(self.site.write(file="only-a.conf", a=BACKENDS["a"]))
        room = self.rooms()["a"]
        self.partial.refresh()
        with contextlib.suppress(errors.NoValidPool):
            self.volumes[self.partial.create_volume(size, tenant="free").id] = size
            assert size <= room or self.freed
        self.manager.refresh()

    @rule(seconds=st.sampled_from([-86400, -3600, -1, 1, 3600]))
    def clock_steps(self, seconds):
        self.patches.enter_context(clock_stepped(seconds))
        # It may hasten or delay the end of a lease.
        if self.claims or not self.calm:
            self.recover()

    @rule(cap_gb=st.sampled_from([20, 60, 100]))
    def the_cap_changes_while_a_process_runs(self, cap_gb):
        self.stale, self.cap_gb = self.site.manager(), cap_gb
        self.manager = self.start()
        self.manager.refresh()

    @precondition(lambda self: self.stale)
    @rule()
    def the_process_with_old_settings_reports(self):
        self.stale.refresh()
        assert self.manager.get_pool("b").total_gb == self.cap_gb

    @rule()
    def back_up(self):
        self.backup = back_up(self.site, f"{next(self.names)}.db")

    @precondition(has_volumes)
    @rule(
        number=picks,
        to=pools,
        call=st.sampled_from(["create_volume", "adopt_volume", "delete_volume"]),
        stays=st.booleans(),
    )
    def back_up_in_mid_move(self, number, to, call, stays):
        me, volume = threading.current_thread(), self.pick(number)

        def observe(point, detail):
            if (point, detail) == (Point.DRIVER_CALLED, call) and threading.current_thread() is me:
                self.back_up()

        with hooks.observing(observe), self.suffering("delete_volume", ("in_use", "before") if stays else None):
            self.manager.move_volume(volume, to)
        if self.has_volumes():
            self.guest_writes(number)

    @precondition(lambda self: self.backup)
    @rule(by_hand=st.booleans())
    def restore_and_follow_the_audit(self, by_hand):
        self.late_calls_land()
        listed = self.live()
        # A deleted volume's id can come back, on the empty leftover of a failed attempt to create it.
        kept = {each.id for each in listed if each.status != "deleting"} | self.volumes.keys() | self.trashed().keys()
        self.data, self.trash = {key: data for key, data in self.data.items() if key in kept}, {}
        live = {(v.pool, v.backend_name): v.id for v in listed if v.id in self.volumes}
        # After a revert that failed, only the storage knows which data a volume has.
        held = {volume_id: self.storage[pool].read_data(name, 12) for (pool, name), volume_id in live.items()}
        self.site.close()
        self.stale = self.partial = None
        if by_hand:
            self.site.put_back(self.backup)
        else:
            admin.restore_ledger(self.site.config(), self.backup, replace=True)
        self.manager, self.claims, self.calm, self.adopted = self.site.manager(), [], False, True
        let_leases_run_out(self.manager)
        self.manager.reconcile()
        for volume_id in live.values():
            # A copy may go only if the one that stays has all of its data.
            copies = [
                (p, v) for p, s in self.storage.items() for v in s.volumes() if v.tags.get("volume_id") == volume_id
            ]
            assert held[volume_id] in [self.storage[p].read_data(v.backend_name, 12) for p, v in copies]
        self.remove_mappings_that_are_not_on_record()
        self.follow_the_audit(live)
        there = {(name, each.backend_name) for name, storage in self.storage.items() for each in storage.volumes()}
        self.outside = sorted(there - self.on_record())
        self.recover()

    def remove_mappings_that_are_not_on_record(self):
        known = {name for (name,) in sql(self.manager, "SELECT backend_name FROM connections")}
        for name in {each.backend_name for each in self.storage["a"].volumes()} - known:
            self.storage["a"].unmap(name)

    def follow_the_audit(self, live):
        """As an operator who knows which copies were in use."""
        shell = Shell(self.site)
        for _ in range(100):
            if not (findings := self.manager.audit()):
                return
            first = min(
                findings,
                key=lambda each: (
                    each.code == "missing",
                    "snap-" in str(each.backend_name),
                    (each.pool, each.backend_name) not in live,
                ),
            )
            right = [r for r in first.remedies if any(f"{pool} {name}" in " ".join(r.commands) for pool, name in live)]
            for command in (right or first.remedies)[0].commands:
                shell(f"--config-file {self.site.path} {command.removeprefix('capacity ')}")
        raise AssertionError(findings)

    @rule()
    def late_calls_land(self):
        for storage in self.storage.values():
            storage.land()

    @rule()
    def restart(self):
        self.site.close()
        self.manager, self.stale, self.partial = self.site.manager(), None, None

    @precondition(lambda self: not self.calm)
    @rule(land_first=st.booleans())
    def recover(self, land_first=False):
        if land_first:
            self.late_calls_land()
        let_leases_run_out(self.manager)
        self.claims.clear()
        assert [repair for repair in self.manager.reconcile() if repair.error] == []
        self.late_calls_land()
        self.manager.reconcile()
        for each in self.manager.audit() if self.late_marks or self.lost_marks else ():
            if each.code == "marked_as_deleted" and each.volume_id in self.late_marks:
                assert self.manager.adopt_volume(each.pool, each.backend_name).id == each.volume_id
                self.adopted = True
            elif each.code == "unconfirmed_purge" and each.volume_id in self.late_marks | self.lost_marks:
                self.manager.purge_volume(each.volume_id)
        self.late_marks, self.lost_marks = set(), set()
        for each in reversed(self.live()):
            if each.status == "error":
                (self.manager.delete_snapshot if each.noun == "snapshot" else self.manager.delete_volume)(each)
        listed = self.live()
        assert {volume.status for volume in listed} <= {"available", "in-use"}
        there = {(name, each.backend_name) for name, storage in self.storage.items() for each in storage.volumes()}
        assert there == self.on_record() | set(self.outside)
        assert (self.manager.list_work(), self.manager.audit()) == ([], [])
        rooms = {name: max(0, room) for name, room in self.rooms().items()}
        # The few bytes that guests have written cost the thin pool no whole GB.
        assert {pool.name: math.ceil(pool.room_gb) for pool in self.manager.refresh()} == rooms
        self.calm, self.freed = True, False

    @invariant()
    def totals_are_the_sums_of_the_claims_and_grow_only_within_their_limits(self):
        query = (
            "SELECT id, ceiling, claimed, (SELECT COALESCE(SUM(amount), 0) FROM legs WHERE budget_id = id) FROM budgets"
        )
        for budget, limit, total, of_legs in sql(self.manager, query):
            assert total == of_legs
            assert self.adopted or limit is None or total <= max(limit, self.totals.get(budget, 0))
            self.totals[budget] = total
        self.adopted = False

    @invariant()
    def every_acknowledged_or_available_volume_exists_and_nothing_is_promised_twice(self):
        there = {(name, v.backend_name): v.size_gb for name, storage in self.storage.items() for v in storage.volumes()}
        listed = {volume.id: volume for volume in self.live()}
        resting = {key: volume.size_gb for key, volume in listed.items() if volume.status in ("available", "in-use")}
        for key, size in (*self.volumes.items(), *resting.items()):
            assert there[listed[key].pool, listed[key].backend_name] >= listed[key].size_gb >= size
        assert min(self.rooms()["a"], self.rooms()["t"]) >= 0

    @invariant()
    def every_acknowledged_volume_has_what_its_guest_last_wrote(self):
        for volume in self.live():
            if volume.id in self.volumes.keys() & self.data.keys():
                assert self.storage[volume.pool].read_data(volume.backend_name, 12) == self.data[volume.id]
        self.steps += 1


TestBooks = Books.TestCase
TestBooks.settings = settings(
    max_examples=int(os.environ.get("CAPACITY_EXAMPLES", 30 if os.environ.get("CAPACITY_SLOW_TESTS") else 5)),
    stateful_step_count=40,
    derandomize=not IS_LONG_RUN,
    # Shrinking replays whole examples, for so long that a run would end with no result.
    phases=[Phase.generate] if IS_LONG_RUN else list(Phase),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
