import dataclasses
import shutil
from pathlib import Path

import mock
import pytest

from capacity import errors
from capacity.testing import SimulatedDriver
from tests.support.site import at_once, claimed, fill, in_mid_call


def test_adopting_on_an_overfull_pool_changes_only_whose_it_is(any_site):
    manager = any_site.start(a={"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2})
    manager.create_volume(180)
    any_site.storage("a").put("old", 30)
    volume = manager.adopt_volume("a", "old", name="db")
    (pool,) = manager.list_pools()
    assert (volume.backend_name, pool.claimed_gb, pool.provisioned_gb, pool.room_gb) == ("old", 210, 210, 0)
    with pytest.raises(errors.Conflict, match=volume.id):
        manager.adopt_volume("a", "old")
    manager.delete_volume("db")
    assert (manager.list_pools()[0].room_gb, manager.audit()) == (20, [])


def test_forgetting_and_adopting_leave_the_room_as_it_is_even_with_lagging_figures(any_site):
    any_site.storage("a").put("old", 30)
    manager = any_site.start(a={"size_gb": 100, "age_s": 5, "total_capacity_gb": 80})
    volume = manager.adopt_volume("a", "old")
    assert manager.list_pools()[0].room_gb == 50
    manager.forget_volume(volume)
    assert (claimed(manager), manager.list_pools()[0].room_gb, manager.audit()) == ({"a": 0}, 50, [])
    assert manager.adopt_volume("a", "old").id == volume.id


def test_a_forgotten_volume_that_a_lagging_report_lacks_is_not_promised_again(site):
    manager = site.start(a={"size_gb": 100, "age_s": 30})
    manager.forget_volume(manager.create_volume(60))
    assert manager.refresh()[0].room_gb == 40


def test_rival_adoptions_make_one_volume_that_can_be_deleted(any_site):
    any_site.storage("a").put("old", 30)
    managers = [any_site.start(a=100) for _ in range(3)]
    results = at_once(*(lambda m=m: m.adopt_volume("a", "old") for m in managers))
    # One that finds a rival's tags on the winner's volume puts them right, and gets that same volume.
    (volume,) = managers[0].list_volumes()
    assert {result.id for result in results if not isinstance(result, errors.Conflict)} == {volume.id}
    assert managers[0].get_pool("a").claimed_gb == volume.size_gb
    managers[0].delete_volume("old")
    assert any_site.storage("a").volumes() == []


def test_after_a_lost_ledger_volumes_come_back_with_id_tenant_and_data(site):
    manager = site.start(a=site.files("a"))
    made = [manager.create_volume(1 / 1024, tenant=tenant) for tenant in ("blue", "équipe 😀")]
    with open(made[0].location, "r+b") as file:
        file.write(b"data")
    (site.folder / "a" / "empty").touch()
    site.close()
    shutil.rmtree(site.folder / "state")
    manager = site.manager()
    assert [finding.code for finding in manager.audit()] == ["unknown", "unknown"]
    results = manager.adopt_all("a")
    assert [result.backend_name for result in results if result.error] == ["empty"]
    assert {(v.id, v.tenant) for v in manager.list_volumes()} == {(v.id, v.tenant) for v in made}
    assert Path(manager.get_volume(made[0].id).location).read_bytes()[:4] == b"data"
    assert manager.audit() == []


def test_a_disabled_pool_takes_no_growth_but_gives_up_volumes(any_site):
    manager = any_site.start(a=100)
    volume = manager.create_volume(1)
    assert any_site.manager().disable_pool("a").state == "disabled"
    for grow in (manager.create_volume, lambda size: manager.extend_volume(volume, size)):
        with pytest.raises(errors.NoValidPool, match="disabled"):
            grow(2)
    manager.delete_volume(volume)
    assert manager.enable_pool("a").room_gb == 100


def test_rename_follows_a_renamed_section(any_site):
    volume = any_site.start(old=any_site.files("a")).create_volume(1 / 1024)
    any_site.close()
    manager = any_site.start(new=any_site.files("a"))
    assert "capacity pool rename old new" in manager.get_pool("new").reason
    assert "not in this configuration" in manager.get_pool("old").reason
    assert [(pool.name, pool.state) for pool in manager.rename_pool("old", "new")] == [("new", "up")]
    assert manager.get_volume(volume).pool == "new"
    manager.delete_volume(volume)
    assert claimed(manager) == {"new": 0}


def test_a_pool_is_forgotten_only_when_empty_or_gone(any_site):
    shared = {"size_gb": 100, "store": "disk"}
    manager = any_site.start(a=shared, b=shared, c=10)
    volume = manager.create_volume(30, pools=["a"])
    for force in (False, True):
        with pytest.raises(errors.Conflict):
            manager.forget_pool("a", force=force)
    any_site.close()
    manager = any_site.start(b=shared)
    assert [finding.code for finding in manager.audit()] == ["unreachable"]
    assert (manager.forget_pool("c"), manager.forget_pool("a", force=True)) == ([], [volume.id])
    assert (claimed(manager), manager.get_quota("default").claimed_gb, manager.audit()) == ({"b": 0}, 0, [])
    assert fill(manager, 10) == 70


def test_a_forgotten_pool_starts_afresh_on_a_new_disk(site):
    manager = site.start(a=site.files("a"))
    manager.create_volume(1 / 1024)
    shutil.rmtree(site.folder / "a")
    site.files("a")
    assert manager.refresh()[0].state == "down"
    manager.forget_pool("a", force=True)
    assert manager.create_volume(1 / 1024).pool == "a"


def test_a_pool_that_joins_another_store_takes_its_claims_along(any_site):
    manager = any_site.start(a=100, b={"size_gb": 100, "store": "disk"})
    for pool in "ab":
        manager.create_volume(30, pools=[pool])
    manager.claim(10, pools=["a"])
    report = SimulatedDriver.get_capacity_info

    def on_one_disk(driver):
        return dataclasses.replace(report(driver), store_id="one disk", available_gb=40)

    with mock.patch.object(SimulatedDriver, "get_capacity_info", on_one_disk):
        assert [pool.room_gb for pool in manager.refresh()] == [30, 30]
    assert [pool.room_gb for pool in manager.refresh()] == [60, 70]
    assert manager.audit() == []


def test_a_volume_that_was_deleted_after_the_listing_is_not_adopted(site):
    manager = site.start(a=100)
    volume = manager.create_volume(1)
    with in_mid_call(site.storage("a"), "list_volumes", "after", lambda: manager.adopt_all("a")) as results:
        manager.delete_volume(volume)
    assert "just been deleted" in results.result()[0].error
