import mock
import pytest

from capacity import errors, uptime
from capacity.hooks import Point
from capacity.recovery import reconciler
from tests.support import drivers
from tests.support.faults import at, back_up, clock_stepped, interrupt, raising, skipping
from tests.support.site import claimed, in_mid_call, let_leases_run_out, sql


@pytest.fixture
def no_renewals():
    """As for an owner whose process is paused."""
    with skipping(Point.RENEWING_LEASES):
        yield


def test_a_restart_keeps_what_is_available_attached_and_in_mid_operation(any_site):
    manager = any_site.start(a=100)
    manager.create_volume(10)
    manager.attach_volume(manager.create_volume(20), "vm")
    interrupt("create_volume", lambda: manager.create_volume(30))
    assert claimed(manager) == {"a": 60}
    any_site.close()
    manager = any_site.manager()
    assert (claimed(manager), manager.list_pools()[0].room_gb) == ({"a": 60}, 40)
    assert [repair.action for repair in manager.reconcile()] == ["finish a create"]
    assert (claimed(manager), manager.audit()) == ({"a": 60}, [])


def test_work_whose_lease_still_runs_is_left_alone(any_site):
    manager = any_site.start(a=100)
    manager.claim(1)
    with in_mid_call(any_site.storage("a"), "create_volume", "after", lambda: manager.create_volume(10)):
        other = any_site.manager()
        assert (other.reconcile(), other.audit()) == ([], [])


@pytest.mark.parametrize("then_fails", [False, True])
def test_an_owner_that_resumes_after_its_create_was_finished_keeps_the_data(any_site, no_renewals, then_fails):
    manager, a = any_site.start(a=100, b=50), any_site.storage("a")
    if then_fails:
        a.fail("create_volume", when="after")
    with in_mid_call(a, "create_volume", "after", lambda: manager.create_volume(10, name="db")) as made:
        let_leases_run_out(manager)
        any_site.manager().reconcile()
        a.write_data(manager.get_volume("db").backend_name, b"data")
    assert (made.result().status, a.read_data(made.result().backend_name, 4)) == ("available", b"data")
    assert (a.calls["delete_volume"], claimed(manager), manager.audit()) == (0, {"a": 10, "b": 0}, [])


def test_an_owner_that_resumes_after_its_volume_was_deleted_leaks_nothing(any_site, no_renewals):
    manager, a = any_site.start(a=100), any_site.storage("a")
    with in_mid_call(a, "create_volume", "before", lambda: manager.create_volume(10, name="db")) as made:
        let_leases_run_out(manager)
        manager.reconcile()
        manager.delete_volume("db")
    assert isinstance(made.exception(), errors.Conflict)
    manager.reconcile()
    assert (a.volumes(), manager.audit()) == ([], [])


def test_an_extend_that_resumes_after_a_later_one_shrinks_nothing(any_site, no_renewals):
    manager, a = any_site.start(a=100), any_site.storage("a")
    volume = manager.create_volume(10)
    with in_mid_call(a, "extend_volume", "before", lambda: manager.extend_volume(volume, 20)) as first:
        let_leases_run_out(manager)
        manager.reconcile()
        manager.extend_volume(volume, 30)
    assert (first.result().size_gb, a.volumes()[0].size_gb, claimed(manager), manager.audit()) == (
        30,
        30,
        {"a": 30},
        [],
    )


def test_a_create_that_fails_again_ends_in_error(any_site):
    manager = any_site.start(a=100)
    interrupt("create_volume", lambda: manager.create_volume(10, name="db"))
    any_site.storage("a").fail("create_volume")
    assert manager.reconcile()[0].error
    assert (manager.get_volume("db").status, claimed(manager), manager.audit()) == ("error", {"a": 0}, [])


def test_a_create_that_stopped_between_two_attempts_ends_in_error(any_site):
    manager = any_site.start(a=100, b=50)
    manager.set_quota("default", volumes=1)
    any_site.storage("a").fail("create_volume")
    with at(Point.DECIDED, raising(KeyboardInterrupt), skip=1), pytest.raises(KeyboardInterrupt):
        manager.create_volume(10, name="db")
    assert [finding.code for finding in manager.audit()] == ["interrupted"]
    manager.reconcile()
    assert (manager.get_volume("db").status, manager.audit()) == ("error", [])


def test_work_on_a_pool_that_is_down_waits_for_it(site):
    manager = site.start(a=100)
    interrupt("create_volume", lambda: manager.create_volume(10, name="db"))
    site.storage("a").fail("get_capacity_info", times=None)
    assert "a is down" in site.manager().reconcile()[0].error
    assert manager.get_volume("db").status == "creating"


def test_a_refusal_finishes_an_interrupted_delete_first(site):
    manager = site.start(a=10)
    volume = manager.create_volume(10)
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    assert manager.create_volume(10).status == "available"


def test_ended_claims_go_after_an_hour_and_tombstones_after_a_day(site):
    manager, real_us = site.start(a=100), uptime.now_us
    manager.delete_volume(manager.create_volume(1))
    site.storage("a").fail("create_volume", error="timeout")
    with pytest.raises(errors.CreateFailed):
        manager.create_volume(1)
    let_leases_run_out(manager)
    manager.reconcile()
    for hours, left in ((0, 2), (2, 1), (25, 0)):
        site.close()
        with (
            clock_stepped(hours * 3600),
            mock.patch.object(uptime, "now_us", lambda h=hours: real_us() + h * 3600 * 10**6),
        ):
            # A process tidies up after its first report.
            site.manager().reconcile()
            site.manager().refresh()
        assert len(sql(manager, "SELECT id FROM claims")) == left
    assert len(sql(manager, "SELECT id FROM rounds")) <= 4


def test_a_create_from_an_old_backup_is_not_undone_while_its_volume_is_there(site):
    manager, a = site.start(a=100), site.storage("a")
    with in_mid_call(a, "create_volume", "before", lambda: manager.create_volume(10)) as made:
        backup = back_up(site)
    a.write_data(made.result().backend_name, b"data")
    manager = site.put_back(backup)
    a.fail("create_volume")
    assert [bool(manager.reconcile()[0].error) for _ in range(2)] == [True, False]
    assert a.read_data(manager.get_volume(made.result()).backend_name, 4) == b"data"


def test_a_create_that_fails_again_is_not_undone_where_the_driver_cannot_list(site):
    manager = site.start(a=drivers.section(drivers.Minimal, total_capacity_gb=10))
    interrupt("create_volume", lambda: manager.create_volume(10, name="db"))
    with mock.patch.object(drivers.Minimal, "create_volume", side_effect=errors.BackendError("no")):
        assert manager.reconcile()[0].error
    assert (manager.get_volume("db").status, claimed(manager)) == ("creating", {"a": 10})
    manager.delete_volume("db")
    manager.reconcile()
    assert claimed(manager) == {"a": 0}


def test_a_pool_that_times_out_is_called_once_a_run(site):
    manager, a = site.start(a=100), site.storage("a")
    for volume in [manager.create_volume(10) for _ in range(3)]:
        interrupt("delete_volume", lambda v=volume: manager.delete_volume(v))
    a.fail("delete_volume", error="timeout", times=None)
    assert (len(manager.reconcile()), a.calls["delete_volume"]) == (3, 1)


def test_work_that_fails_slowly_does_not_hold_up_every_refusal(site):
    manager, a = site.start(a=10), site.storage("a")
    volume = manager.create_volume(10)
    interrupt("delete_volume", lambda: manager.delete_volume(volume))
    a.fail("delete_volume", times=None)
    # Each call takes a second on this clock.
    with mock.patch.object(reconciler, "time", mock.Mock(monotonic=lambda: a.calls["delete_volume"])):
        for _ in range(5):
            with pytest.raises(errors.NoValidPool):
                manager.claim(1)
    assert a.calls["delete_volume"] == 1
