"""Every operation, fault, outside change and restart, against a plain model of what the caller was told."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import mock
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from capacity import errors
from capacity.ledger.database import Database
from capacity.reports import reporter
from capacity.trace.replay import replay
from tests.support.site import Site, let_leases_run_out, sql

# Two thick pools share a store of 100; the thin one has 50 of its own at ratio 2.
BACKENDS = {
    "a": {"size_gb": 100, "store": "disk"},
    "b": {"size_gb": 100, "store": "disk", "total_capacity_gb": 60},
    "t": {"size_gb": 50, "thin_provisioning": True, "max_over_subscription_ratio": 2},
}
QUOTA_GB = 70
pools = st.sampled_from(sorted(BACKENDS))
sizes = st.sampled_from([5, 10, 20, 40])
tenants = st.sampled_from(["free", "limited"])
picks = st.integers(0, 100)
faults = st.sampled_from(
    [None] * 6
    + [("stop", writes) for writes in range(4)]
    + [(error, when) for error in ("error", "crash") for when in ("before", "after")]
    + [("timeout", when) for when in ("before", "after", "late")]
)


class Books(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site = Site(Path(tempfile.mkdtemp()))
        self.manager = self.site.start(**BACKENDS)
        self.manager.set_quota("limited", gb=QUOTA_GB)
        self.storage = {name: self.site.storage(name) for name in BACKENDS}
        self.always_ask = mock.patch.object(reporter, "_RECENT_S", 0)
        self.always_ask.start()
        #: The least size of each volume that was acknowledged, and that nobody has asked to be rid of.
        self.volumes = {}
        self.claims = []
        self.outside = []
        self.names = iter(range(10**6))
        #: No fault is waiting for `reconcile`, so the model knows exactly what fits.
        self.calm = True
        self.totals = {}
        self.adopted = False

    def teardown(self):
        try:
            self.recover()
            assert replay([self.site.folder / "state" / "trace"]).different == 0
        finally:
            self.always_ask.stop()
            self.site.close()
            shutil.rmtree(self.site.folder)

    def pick(self, number):
        listed = self.manager.list_volumes()
        return listed[number % len(listed)]

    def has_volumes(self):
        return bool(self.manager.list_volumes(limit=1))

    @contextlib.contextmanager
    def suffering(self, call, fault, where=BACKENDS):
        """Run an operation under a fault: a driver's, or Ctrl-C after so many of the ledger's commits."""
        self.calm = self.calm and fault is None
        write, left = Database.write, [fault[1] if fault and fault[0] == "stop" else -1]

        def stopping(db, step, *args, **kwargs):
            result = write(db, step, *args, **kwargs)
            if step.__name__ not in ("fold", "prune", "set_leases"):
                left[0] -= 1
                if left[0] == -1:
                    raise KeyboardInterrupt
            return result

        if fault and fault[0] != "stop":
            for name in where:
                self.storage[name].fail(call, error=fault[0], when=fault[1])
        try:
            with mock.patch.object(Database, "write", stopping):
                yield
        except KeyboardInterrupt:
            assert fault
        except (errors.BackendError, errors.OutcomeUnknown, errors.CreateFailed):
            assert not self.calm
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
        return {"a": store, "b": min(store, 60 - held["b"]), "t": 100 - held["t"]}

    def fits(self, size, tenant):
        own = [each.size_gb for each in (*self.manager.list_volumes(), *self.claims) if each.tenant == tenant]
        return max(self.rooms().values()) >= size and (tenant == "free" or sum(own) + size <= QUOTA_GB)

    @rule(size=sizes, tenant=tenants, fault=faults, where=st.sets(pools, min_size=1))
    def create(self, size, tenant, fault, where):
        fits, volume = self.fits(size, tenant), None
        with self.suffering("create_volume", fault, where):
            volume = self.manager.create_volume(size, tenant=tenant)
            self.volumes[volume.id] = size
        assert not self.calm or bool(volume) == fits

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
    @rule(number=picks, fault=faults)
    def delete(self, number, fault):
        volume = self.pick(number)
        if not volume.attachments:
            self.volumes.pop(volume.id, None)
        with self.suffering("delete_volume", fault):
            self.manager.delete_volume(volume)

    @precondition(has_volumes)
    @rule(number=picks, to=pools, call=st.sampled_from(["create_volume", "delete_volume"]), fault=faults)
    def move(self, number, to, call, fault):
        with self.suffering(call, fault):
            self.manager.move_volume(self.pick(number), to)

    @precondition(has_volumes)
    @rule(number=picks, attach=st.booleans())
    def attach_or_detach(self, number, attach):
        with self.suffering("create_volume", None):
            (self.manager.attach_volume if attach else self.manager.detach_volume)(self.pick(number), "vm")

    @precondition(has_volumes)
    @rule(number=picks)
    def forget(self, number):
        volume = self.pick(number)
        if self.calm and volume.status == "available":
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
        else:
            self.storage[pool].remove(name)

    @rule()
    def late_calls_land(self):
        for storage in self.storage.values():
            storage.land()

    @rule()
    def restart(self):
        self.site.close()
        self.manager = self.site.manager()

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
        for volume in self.manager.list_volumes(status="error"):
            self.manager.delete_volume(volume)
        listed = self.manager.list_volumes()
        assert {volume.status for volume in listed} <= {"available", "in-use"}
        there = {(name, each.backend_name) for name, storage in self.storage.items() for each in storage.volumes()}
        assert there == {(volume.pool, volume.backend_name) for volume in listed} | set(self.outside)
        assert (self.manager.list_work(), self.manager.audit()) == ([], [])
        assert {pool.name: pool.room_gb for pool in self.manager.refresh()} == self.rooms()
        self.calm = True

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
        listed = {volume.id: volume for volume in self.manager.list_volumes()}
        resting = {key: volume.size_gb for key, volume in listed.items() if volume.status in ("available", "in-use")}
        for key, size in (*self.volumes.items(), *resting.items()):
            assert there[listed[key].pool, listed[key].backend_name] >= listed[key].size_gb >= size
        assert min(self.rooms().values()) >= 0


TestBooks = Books.TestCase
TestBooks.settings = settings(
    max_examples=30, stateful_step_count=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
