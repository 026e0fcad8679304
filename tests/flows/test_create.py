import re
import uuid

import pytest

from capacity import errors
from capacity.hooks import Point
from tests.support.faults import at, interrupt, raising
from tests.support.site import at_once, claimed, in_mid_call, let_leases_run_out


def test_create_and_delete_on_a_real_folder(any_site):
    manager = any_site.start(a=any_site.files("a", total_capacity_gb=1))
    volume = manager.create_volume(1 / 64, name="../db [red]", metadata={"k": "v"})
    assert re.fullmatch("[a-z0-9-]{1,20}", volume.backend_name)
    path = any_site.folder / "a" / volume.backend_name
    assert (volume.status, volume.location, path.stat().st_size) == ("available", str(path), 16 << 20)
    assert manager.get_volume("../db [red]") == volume
    assert manager.connection_info(volume)["path"] == str(path)
    manager.delete_volume(volume.id)
    assert (path.exists(), manager.list_volumes(), claimed(manager)) == (False, [], {"a": 0})


def test_deleting_a_failed_volume_frees_nothing_twice(any_site):
    manager = any_site.start(a=100)
    any_site.storage("a").fail("create_volume", error="crash")
    with pytest.raises(errors.CreateFailed, match="RuntimeError") as failure:
        manager.create_volume(10)
    volume = manager.get_volume(failure.value.volume_id)
    assert (volume.status, volume.pool) == ("error", None)
    assert "RuntimeError" in volume.causes[0]
    manager.delete_volume(volume)
    assert (claimed(manager), manager.get_quota("default").claimed_gb, manager.audit()) == ({"a": 0}, 0, [])


def test_failed_create_on_a_and_b_is_charged_only_to_c(any_site):
    manager = any_site.start(a=300, b=200, c=100)
    any_site.storage("a").fail("create_volume", when="after")
    any_site.storage("b").fail("create_volume", error="crash")
    assert manager.create_volume(10).pool == "c"
    assert claimed(manager) == {"a": 0, "b": 0, "c": 10}
    assert any_site.storage("a").volumes() == []
    assert manager.decision_counts()["rescheduled"] == 2


def test_attempts_are_bounded(site):
    manager = site.start({"scheduler_max_attempts": 2}, a=300, b=200, c=100)
    for name in "ab":
        site.storage(name).fail("create_volume")
    with pytest.raises(errors.CreateFailed) as failure:
        manager.create_volume(10)
    assert [cause[:2] for cause in failure.value.causes] == ["a:", "b:"]
    assert site.storage("c").calls["create_volume"] == 0


def test_a_request_that_a_driver_calls_invalid_is_not_rescheduled(site):
    manager = site.start(a=200, b=100)
    site.storage("a").fail("create_volume", error="invalid")
    with pytest.raises(errors.CreateFailed) as failure:
        manager.create_volume(10)
    assert isinstance(failure.value, errors.InvalidRequest)
    assert claimed(manager) == {"a": 0, "b": 0}


def test_a_copy_whose_cleanup_failed_stays_counted_until_it_is_gone(any_site):
    manager, a = any_site.start(a=200, b=100), any_site.storage("a")
    manager.set_quota("default", gb=10)
    a.fail("create_volume", when="after")
    a.fail("delete_volume", times=None)
    assert manager.create_volume(10).pool == "b"
    assert claimed(manager) == {"a": 10, "b": 10}
    assert [finding.code for finding in manager.audit()] == ["awaiting_cleanup"]
    assert manager.reconcile()[0].error
    assert claimed(manager) == {"a": 10, "b": 10}
    a.heal()
    manager.reconcile()
    assert (claimed(manager), a.volumes(), manager.audit()) == ({"a": 0, "b": 10}, [], [])


@pytest.mark.parametrize("within_the_lease", [True, False])
def test_a_create_that_lands_after_its_volume_was_deleted_is_removed(any_site, within_the_lease):
    manager, a = any_site.start(a=100), any_site.storage("a")
    a.fail("create_volume", error="timeout", when="late")
    with pytest.raises(errors.CreateFailed) as failure:
        manager.create_volume(10)
    manager.delete_volume(failure.value.volume_id)
    manager.reconcile()
    assert claimed(manager) == {"a": 10}
    if not within_the_lease:
        let_leases_run_out(manager)
        manager.reconcile()
        assert claimed(manager) == {"a": 0}
    assert a.land() == 1
    assert [finding.code for finding in manager.audit()] == ([] if within_the_lease else ["late_copy"])
    with pytest.raises(errors.Conflict, match="awaiting cleanup"):
        manager.adopt_volume("a", a.volumes()[0].backend_name)
    manager.reconcile()
    assert a.volumes() == []
    let_leases_run_out(manager)
    manager.reconcile()
    assert (claimed(manager), manager.list_pools()[0].room_gb, manager.audit()) == ({"a": 0}, 100, [])


def test_the_same_id_and_request_give_the_same_volume(any_site):
    manager, key = any_site.start(a=10), uuid.uuid4()
    first = manager.create_volume(10, name="db", volume_id=key)
    assert manager.create_volume(10, name="db", volume_id=str(key).upper()) == first
    for different in ({"size_gb": 5}, {"name": "other"}, {"tenant": "other"}, {"metadata": {"a": "b"}}):
        with pytest.raises(errors.Conflict):
            manager.create_volume(**{"size_gb": 10, "name": "db", "volume_id": key} | different)


def test_twin_requests_for_the_last_room_both_get_the_one_volume(any_site):
    any_site.write(a=10)
    key, managers = uuid.uuid4(), [any_site.manager() for _ in range(4)]
    results = at_once(*(lambda m=m: m.create_volume(10, volume_id=key) for m in managers))
    assert {(volume.id, volume.status) for volume in results} == {(str(key), "available")}
    assert len(any_site.storage("a").volumes()) == 1


def test_repeating_a_failed_request_tries_again(any_site):
    manager, key = any_site.start(a=10), uuid.uuid4()
    any_site.storage("a").fail("create_volume")
    with pytest.raises(errors.CreateFailed):
        manager.create_volume(10, volume_id=key)
    assert manager.create_volume(10, volume_id=key).status == "available"
    assert manager.audit() == []


def test_a_volume_that_is_being_created_cannot_be_deleted(site):
    manager = site.start(a=10)
    with in_mid_call(site.storage("a"), "create_volume", "before", lambda: manager.create_volume(1, name="db")) as made:
        with pytest.raises(errors.Conflict, match="creating"):
            manager.delete_volume("db")
    assert made.result().status == "available"


def test_a_confirm_that_cannot_be_stored_does_not_cost_the_volume(site):
    manager = site.start(a=10)
    manager.release(manager.claim(1)[0])
    with at(Point.TRANSACTION_BEGINS, raising(errors.LedgerUnavailable("away")), skip=1):
        with pytest.raises(errors.LedgerUnavailable):
            manager.create_volume(10, name="db")
    assert (site.storage("a").calls["create_volume"], site.storage("a").calls["delete_volume"]) == (1, 0)
    let_leases_run_out(manager)
    manager.reconcile()
    assert manager.get_volume("db").status == "available"


@pytest.mark.parametrize("then", ["reconcile", "delete"])
def test_ctrl_c_leaves_a_create_that_can_be_finished_or_deleted_at_once(site, then):
    manager = site.start(a=10)
    interrupt("create_volume", lambda: manager.create_volume(10, name="db"))
    assert claimed(manager) == {"a": 10}
    if then == "reconcile":
        manager.reconcile()
        assert manager.get_volume("db").status == "available"
    else:
        manager.delete_volume("db")
        assert claimed(manager) == {"a": 0}
    assert manager.audit() == []


def test_a_repeat_is_matched_by_what_its_arguments_mean(site):
    manager, key = site.start({"default_volume_type": "gold"}, a=10, b=10), uuid.uuid4()
    gold, _ = manager.create_type("gold"), manager.create_type("other")
    peer = manager.create_volume(1, "peer")
    first = {"pools": ["a", "b"], "different_pool_from": "peer", "metadata": {"x": "1", "y": "2"}}
    made = manager.create_volume(1, volume_id=key, **first)
    for same in (
        {"pools": ("b", "a")},
        {"different_pool_from": [peer]},
        {"volume_type": gold.id},
        {"metadata": {"y": "2", "x": "1"}, "tenant": "default", "description": "", "same_pool_as": []},
    ):
        assert manager.create_volume(1.0, volume_id=key, **first | same) == made
    for other in ({"pools": ["b"]}, {"volume_type": "other"}, {"different_pool_from": None}, {"host": "h"}):
        with pytest.raises(errors.Conflict, match="different request"):
            manager.create_volume(1, volume_id=key, **first | other)
    manager.delete_volume(peer)
    manager.update_volume(made, name="renamed")
    assert manager.create_volume(1, volume_id=key, **first).id == made.id


def test_a_create_from_a_claim_can_be_repeated_with_or_without_the_claims_words(site):
    manager, key = site.start(a=10, b=10), uuid.uuid4()
    (held,) = manager.claim(1, pools="a", tenant="blue")
    made = manager.create_volume(1, volume_id=key, claim=held)
    assert manager.create_volume(1, volume_id=key, claim=held, pools="a", tenant="blue") == made
    with pytest.raises(errors.Conflict):
        manager.create_volume(1, volume_id=key, claim=held, pools="b")


def test_volumes_in_error_count_among_their_tenants(any_site):
    manager, keys = any_site.start(a=10, b=5), [uuid.uuid4() for _ in range(3)]
    manager.set_quota("default", volumes=3)
    for name in "ab":
        any_site.storage(name).fail("create_volume", times=3)
    for key in keys:
        with pytest.raises(errors.CreateFailed, match="b: simulated"):
            manager.create_volume(1, volume_id=key)
    with pytest.raises(errors.QuotaExceeded, match="3 of its 3 volumes"):
        manager.create_volume(1)
    quota = manager.get_quota("default")
    assert (quota.claimed_volumes, quota.claimed_gb, manager.audit()) == (3, 0, [])
    assert manager.create_volume(1, volume_id=keys[0]).status == "available"
    manager.delete_volume(keys[1])
    manager.forget_volume(keys[2])
    assert (manager.get_quota("default").claimed_volumes, manager.audit()) == (1, [])
