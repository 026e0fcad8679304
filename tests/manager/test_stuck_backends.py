"""One stuck thing holds up only those who need it. Each is held until the test has seen the others get through."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import mock
import pytest

from capacity import errors
from capacity.backends import shares
from capacity.recovery import reconciler
from tests.support.faults import interrupt
from tests.support.site import at_once, claimed, eventually, in_mid_call

PATIENT = {"report_timeout": 1000}


@pytest.fixture
def no_patience():
    with mock.patch.object(shares, "STALLED_S", 0):
        yield


@pytest.mark.parametrize("refusal", [errors.QuotaExceeded, errors.NoValidPool])
def test_a_refusal_does_not_touch_another_tenants_work_on_another_pool(site, refusal):
    manager, a = site.start(a=100, b=10), site.storage("a")
    volume = manager.create_volume(1, pools="a", tenant="red")
    manager.set_quota("blue", gb=1 if refusal is errors.QuotaExceeded else 100)
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    with a.pause("delete_volume") as gate:
        with pytest.raises(refusal):
            manager.create_volume(2 if refusal is errors.QuotaExceeded else 20, tenant="blue", pools="b")
        assert not gate.reached


def test_a_quota_refusal_finishes_the_tenants_own_interrupted_delete(site):
    manager = site.start(a=100, b=10)
    manager.set_quota("blue", gb=1)
    volume = manager.create_volume(1, pools="a", tenant="blue")
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    assert manager.create_volume(1, pools="b", tenant="blue").pool == "b"


def test_a_refusal_gives_up_on_work_that_hangs_on_the_pool_that_it_needs(site):
    manager, a = site.start(a=10), site.storage("a")
    volume = manager.create_volume(10, tenant="red")
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    with a.pause("delete_volume") as gate, mock.patch.object(reconciler, "REFUSAL_WAIT_S", 0.1):
        for _ in range(2):
            with pytest.raises(errors.NoValidPool):
                manager.create_volume(1, tenant="blue")
        gate.wait_reached()
    eventually(lambda: claimed(manager) == {"a": 0})


def test_background_reconcile_goes_on_around_a_call_that_hangs(site):
    manager, a = site.start(None, "[collector:capacity]\ninterval = 0.05", a=10, b=10), site.storage("a")
    stuck, *others = (manager.create_volume(1, pools=name) for name in "aab")
    interrupt("delete_volume", lambda: manager.delete_volume(stuck))
    with a.pause("delete_volume") as gate:
        site.manager(background=True)
        gate.wait_reached()
        for volume in others:
            interrupt("delete_volume", lambda v=volume: manager.delete_volume(v))
        eventually(lambda: [volume.id for volume in manager.list_volumes()] == [stuck.id], timeout_s=30)


def test_a_report_that_hangs_holds_up_only_the_requests_that_choose_its_backend(site):
    always_due = PATIENT | {"report_interval": 0}
    manager, a = site.start(a={"size_gb": 10} | always_due, b={"size_gb": 100} | always_due), site.storage("a")
    manager.refresh()
    with ThreadPoolExecutor(1) as threads, in_mid_call(a, "get_capacity_info", "before", manager.refresh) as report:
        needs_it = threads.submit(manager.create_volume, 1, pools="a")
        volume = manager.extend_volume(manager.create_volume(1), 2)
        with pytest.raises(errors.NoValidPool):
            manager.create_volume(200, pools="b")
        assert (manager.get_pool("b").provisioned_gb, manager.explain(1, pools="b").pool) == (2, "b")
        manager.delete_volume(volume)
        a.put("theirs", 10)
        assert (report.done(), needs_it.done()) == (False, False)
    assert isinstance(needs_it.exception(), errors.NoValidPool)


def test_a_new_process_does_not_wait_for_a_backend_that_its_request_cannot_use(site):
    site.start(a=10, b=10).refresh()
    with site.storage("a").pause("get_capacity_info") as gate:
        manager = site.start(a={"size_gb": 10} | PATIENT, b=10)
        assert manager.create_volume(1, pools="b").pool == "b"
        gate.wait_reached()
        # It is still held: had the create waited for it, the gate would have given way.
        site.storage("a").put("theirs", 4)
    assert manager.get_pool("a").room_gb == 6


def test_a_stuck_backend_holds_only_its_share_of_the_threads(site, no_patience):
    site.write(sick=1000, well=10)
    manager, sick, key = site.manager(threads=4), site.storage("sick"), uuid.uuid4()
    volume, (held,) = manager.create_volume(1), manager.claim(1)
    with ExitStack() as stuck:
        for volume_id in (key, None):
            create = lambda v=volume_id: manager.create_volume(1, volume_id=v)  # noqa: E731
            stuck.enter_context(in_mid_call(sick, "create_volume", "before", create))
        assert manager.create_volume(1).pool == "well"
        before = manager.list_volumes()
        for call in (
            lambda: manager.create_volume(100),
            lambda: manager.create_volume(1, volume_id=key),
            lambda: manager.create_volume(1, claim=held),
            lambda: manager.extend_volume(volume, 2),
            lambda: manager.delete_volume(volume),
            lambda: manager.connection_info(volume),
        ):
            with pytest.raises(errors.BackendBusy, match="sick"):
                call()
        assert manager.list_volumes() == before
    assert (manager.create_volume(100).pool, manager.audit()) == ("sick", [])


def test_a_second_stuck_backend_gets_a_share_of_what_the_first_has_left(site, no_patience):
    site.write(a=100, b=100, c=100)
    manager = site.manager(threads=8)
    with ExitStack() as stuck:
        for name, share in (("a", 4), ("b", 2), ("c", 1)):
            create = lambda n=name: manager.create_volume(1, pools=n)  # noqa: E731
            for _ in range(share):
                stuck.enter_context(in_mid_call(site.storage(name), "create_volume", "before", create))
            with pytest.raises(errors.BackendBusy):
                create()


def test_those_who_wait_for_a_report_that_hangs_count_in_the_share(site, no_patience):
    site.write(a={"size_gb": 100, "report_interval": 0} | PATIENT, b=10)
    manager = site.manager(threads=2)
    manager.refresh()
    with in_mid_call(site.storage("a"), "get_capacity_info", "before", lambda: manager.refresh("a")) as report:
        assert [pool.room_gb for pool in manager.list_pools()] == [100, 10]
        assert (manager.create_volume(1).pool, report.done()) == ("b", False)


def test_a_quick_backend_makes_the_threads_past_its_share_wait_their_turn(site):
    site.write(best=1000, other=10)
    manager = site.manager(threads=4)
    with mock.patch.object(shares, "STALLED_S", 60):
        assert {volume.pool for volume in at_once(*[lambda: manager.create_volume(1)] * 8)} == {"best"}


@pytest.mark.parametrize(
    "ask",
    [
        lambda manager: manager.claim([20, 20], pools="b"),
        lambda manager: manager.create_volume(20, pools="b"),
        lambda manager: manager.create_volume(20, availability_zone="zb"),
    ],
    ids=["batch", "pools", "zone"],
)
def test_a_new_process_refuses_without_the_report_of_a_backend_that_is_ruled_out(site, ask):
    zones = {name: {"size_gb": 10, "backend_availability_zone": f"z{name}"} | PATIENT for name in "ab"}
    site.start(**zones).refresh()
    with site.storage("a").pause("get_capacity_info"), ThreadPoolExecutor(1) as threads:
        assert isinstance(threads.submit(ask, site.manager()).exception(timeout=30), errors.NoValidPool)


def test_a_delete_does_not_wait_for_the_report_of_a_store_mate(site):
    shared = {"size_gb": 10, "store": "disk"} | PATIENT
    volume = site.start(a=shared, b=shared).create_volume(1, pools="b")
    site.close()
    with site.storage("a").pause("setup"), ThreadPoolExecutor(1) as threads:
        threads.submit(site.manager().delete_volume, volume).result(timeout=30)
    assert site.storage("b").volumes() == []


def test_a_busy_backend_neither_hides_room_elsewhere_nor_turns_a_refusal_into_an_error(site, no_patience):
    site.write(sick=100, well=50)
    manager = site.manager(threads=4)
    volume = manager.create_volume(50, pools="well")
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    with ExitStack() as stuck:
        for _ in range(2):
            create = lambda: manager.create_volume(1, pools="sick")  # noqa: E731
            stuck.enter_context(in_mid_call(site.storage("sick"), "create_volume", "before", create))
        assert manager.create_volume(40).pool == "well"
        with pytest.raises(errors.NoValidPool):
            manager.create_volume(5000)


def test_a_late_copy_is_removed_while_another_call_hangs_on_its_backend(site):
    manager, a = site.start(a=100), site.storage("a")
    volume = manager.create_volume(1)
    a.fail("create_volume", error="timeout", when="late")
    with pytest.raises(errors.CreateFailed):
        manager.create_volume(50)
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    with in_mid_call(a, "delete_volume", "before", manager.reconcile):
        a.land()
        manager.reconcile()
        assert [each.size_gb for each in a.volumes()] == [1]
