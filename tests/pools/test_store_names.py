"""Pools whose drivers know one store by several names."""

from dataclasses import replace

import pytest
from oslo_config import cfg

from capacity import errors
from capacity.hooks import Point
from capacity.ledger.store_names import MAX_NAMES
from capacity.manager import admin
from capacity.testing import SimulatedDriver
from tests.support.faults import at
from tests.support.site import at_once, claimed, fill, in_mid_call, sql


class Named(SimulatedDriver):
    options = [*SimulatedDriver.options, cfg.ListOpt("names"), cfg.StrOpt("resembles"), cfg.StrOpt("why_full")]
    reports = 0

    def get_capacity_info(self):
        self.reports += 1
        main, *aliases = (name.format(self.reports) for name in self.conf.names)
        return replace(
            super().get_capacity_info(),
            store_id=main,
            store_aliases=aliases,
            store_resembles=self.conf.resembles,
            full_because=self.conf.why_full,
        )


def pool(names, store="disk", **more):
    common = {"volume_driver": f"{__name__}.Named", "state_file": "storage.sqlite", "thin_provisioning": True}
    return {**common, "store": store, "names": names, **more}


def test_pools_with_a_name_in_common_promise_once_also_when_they_start_at_once(any_site):
    files = [any_site.write(file=f"{name}.conf", **{name: pool(f"{name}, disk")}) for name in "abc"]
    managers = [any_site.manager(file) for file in files]
    assert sum(at_once(*(lambda manager=manager: fill(manager, 10) for manager in managers))) == 100


@pytest.mark.parametrize("thin", [False, True], ids=["thick", "thin"])
def test_a_pool_that_links_two_stores_brings_along_those_that_are_not_asked(any_site, thin):
    for name, store in (("a", "one"), ("b", "two")):
        manager = any_site.start(**{name: pool(store, thin_provisioning=thin)})
        manager.create_volume(30)
        manager.refresh()
    linking = any_site.start(c=pool("one, two"))
    assert fill(linking, 10) == 40
    for name, store in (("a", "one"), ("b", "two")):
        assert fill(any_site.start(**{name: pool(store, thin_provisioning=thin)}), 10) == 0
    assert sql(linking, "SELECT count(*) FROM stores") == [(1,)]
    assert admin.recount_ledger(linking.config) == 0


@pytest.fixture
def merging(site):
    """A manager of the pool `a`, and a function that merges that pool's store into an older one."""
    site.manager(site.write(file="b.conf", b=pool("one", thin_provisioning=False))).refresh()
    manager = site.start(a=pool("two", thin_provisioning=False))
    linking = site.manager(site.write(file="c.conf", c=pool("one, two", thin_provisioning=False)))

    def merge():
        for each in (manager, linking, manager):
            each.refresh()

    return manager, merge


def test_a_delete_that_ends_after_its_pool_has_changed_store_frees_its_room(site, merging):
    manager, merge = merging
    volume = manager.create_volume(80)
    with in_mid_call(site.storage("a"), "delete_volume", "after", lambda: manager.delete_volume(volume)) as deleting:
        merge()
    deleting.result()
    assert claimed(manager)["a"] == 0
    assert manager.claim(100, pools="a")


def test_a_pool_that_changes_store_while_it_is_being_enabled_is_up(merging):
    manager, merge = merging
    manager.disable_pool("a")
    with at(Point.TRANSACTION_BEGINS, merge):
        assert manager.enable_pool("a").state == "up"
    assert manager.claim(100, pools="a")


def test_stores_that_resemble_each_other_stay_apart_until_a_pool_could_be_on_either(site):
    pools = {name: pool(name, store=name, resembles="100 GB") for name in "ab"}
    manager = site.start(**pools)
    assert [each.room_gb for each in manager.list_pools()] == [100, 100]
    manager.create_volume(60, pools="a")
    assert fill(site.start(c=pool("c, 100 GB", store="a")), 10) == 40


def test_a_pool_that_moves_to_another_store_takes_no_other_along(site):
    site.start(a=pool("old, disk"), b=pool("old, disk")).create_volume(60, pools="b")
    assert fill(site.start(a=pool("new, other", store="other")), 10) == 100


def test_names_that_keep_changing_do_not_pile_up(site):
    manager = site.start(a=pool("stable, boot-{}"))
    for _ in range(MAX_NAMES + 5):
        manager.refresh()
    assert sql(manager, "SELECT count(*) FROM store_names") == [(MAX_NAMES,)]
    assert sql(manager, "SELECT identity FROM stores") == [("stable",)]


def test_a_pool_that_calls_itself_full_says_why_limits_no_other_and_can_be_emptied(site):
    made = site.start(a=pool("disk")).create_volume(10)
    manager = site.start(a=pool("disk", why_full="no licence"), b=pool("disk"))
    for call in (lambda: manager.create_volume(1, pools="a"), lambda: manager.extend_volume(made, 11)):
        with pytest.raises(errors.NoValidPool, match="is full: no licence"):
            call()
    assert manager.explain(1, pools="a").suggestions == ()
    assert [(each.total_gb, each.room_gb) for each in manager.list_pools()] == [(100, 0), (100, 90)]
    manager.delete_volume(manager.move_volume(made, "b"))
