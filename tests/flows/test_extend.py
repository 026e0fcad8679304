import os

import pytest

from capacity import errors
from tests.support import drivers
from tests.support.site import claimed, in_mid_call, let_leases_run_out


def test_only_the_growth_is_claimed_and_a_refusal_changes_nothing(any_site):
    manager = any_site.start(a={"size_gb": 60, "thin_provisioning": True, "max_over_subscription_ratio": 2})
    volume = manager.create_volume(10)
    with pytest.raises(errors.NoValidPool, match="needs 390 GB, has room for 110"):
        manager.extend_volume(volume, 400)
    assert manager.get_volume(volume) == volume
    with in_mid_call(
        any_site.storage("a"), "extend_volume", "before", lambda: manager.extend_volume(volume, 120)
    ) as done:
        assert (manager.get_volume(volume).status, claimed(manager)) == ("extending", {"a": 120})
    assert (done.result().size_gb, done.result().status, manager.audit()) == (120, "available", [])
    manager.delete_volume(volume)
    assert (claimed(manager), manager.get_quota("default").claimed_gb) == ({"a": 0}, 0)


def test_the_same_size_is_a_repeat_and_a_smaller_one_an_error(site):
    manager = site.start(a=10)
    volume = manager.create_volume(5.0001)
    assert manager.extend_volume(volume, 5.0001) == volume
    with pytest.raises(errors.InvalidRequest, match="shrink"):
        manager.extend_volume(volume, 4)


def test_an_attached_volume_grows_and_stays_in_use(site):
    manager = site.start(a=10)
    volume = manager.attach_volume(manager.create_volume(1), "vm")
    assert manager.extend_volume(volume, 2).status == "in-use"


def test_a_failed_extend_releases_its_growth(any_site):
    manager = any_site.start(a=100)
    volume = manager.create_volume(10)
    any_site.storage("a").fail("extend_volume", error="crash")
    with pytest.raises(errors.BackendError):
        manager.extend_volume(volume, 20)
    assert (manager.get_volume(volume).status, claimed(manager), manager.audit()) == ("available", {"a": 10}, [])


def test_an_extend_that_timed_out_stays_counted_and_is_finished(any_site):
    manager = any_site.start(a=100)
    volume = manager.create_volume(10)
    any_site.storage("a").fail("extend_volume", error="timeout", when="late")
    with pytest.raises(errors.OutcomeUnknown):
        manager.extend_volume(volume, 20)
    assert claimed(manager) == {"a": 20}
    let_leases_run_out(manager)
    assert manager.extend_volume(volume, 30).size_gb == 30
    any_site.storage("a").land()
    assert (any_site.storage("a").volumes()[0].size_gb, manager.audit()) == (30, [])


def test_a_driver_that_cannot_extend_is_named(site):
    manager = site.start(a=drivers.section(drivers.Minimal, total_capacity_gb=10))
    with pytest.raises(errors.InvalidRequest, match="no extend_volume"):
        manager.extend_volume(manager.create_volume(1), 2)
    assert claimed(manager) == {"a": 1}


def test_an_extend_that_failed_after_its_work_can_be_repeated(any_site):
    manager = any_site.start(a=100)
    volume = manager.create_volume(10)
    any_site.storage("a").fail("extend_volume", when="after")
    with pytest.raises(errors.BackendError):
        manager.extend_volume(volume, 80)
    assert (claimed(manager), [finding.code for finding in manager.audit()]) == ({"a": 10}, ["wrong_size"])
    assert manager.extend_volume(volume, 80).size_gb == 80
    assert (manager.list_pools()[0].room_gb, manager.audit()) == (20, [])


def test_extending_to_the_size_on_record_mends_a_volume_that_was_cut_down(site):
    manager = site.start(a=site.files("a", total_capacity_gb=4 / 1024))
    volume = manager.create_volume(4 / 1024)
    os.truncate(volume.location, 1 << 20)
    assert manager.extend_volume(volume, volume.size_gb).size_bytes == os.path.getsize(volume.location) == 4 << 20
    assert (claimed(manager), manager.audit()) == ({"a": volume.size_gb}, [])
