from unittest import mock

import pytest

from capacity import errors
from capacity.testing.simulated import SimulatedDriver
from tests.support.site import eventually

THIN = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2}


def written(site, manager, pool, size_gb, written_gb, name=None):
    volume = manager.create_volume(size_gb, name, pools=[pool])
    site.storage(pool).write(volume.backend_name, written_gb)
    return volume


def test_audit_and_the_plan_see_a_thin_pool_that_is_89_percent_written(site):
    manager = site.start(a=THIN, b=THIN)
    empty = written(site, manager, "a", 14, 0)
    for size_gb in (30, 30, 29):
        written(site, manager, "a", 30, size_gb)
    (finding,) = manager.audit()
    assert (finding.code, finding.pool) == ("nearly_written", "a")
    assert finding.message.startswith(
        "89% of its physical space is taken: 11 GB is free, and volumes may still write 15 GB"
    )
    assert (manager.get_pool("a").fill, manager.get_pool("a").warnings) == (pytest.approx(0.89), (finding.message,))
    plan = manager.plan_rebalance()
    assert [plan.shares["a"][metric].before for metric in ("provisioned", "allocated")] == pytest.approx([0.52, 0.89])
    assert plan.moves and empty.id not in [move.volume_id for move in plan.moves]
    assert {each.outcome for each in manager.apply_plan(plan, assume_idle=True)} == {"moved"} and manager.audit() == []


def test_an_empty_volume_goes_neither_off_nor_onto_such_a_pool(site):
    manager = site.start(a=THIN, b=THIN)
    written(site, manager, "a", 14, 0)
    manager.attach_volume(written(site, manager, "a", 90, 89), "vm")
    manager.refresh()
    assert manager.plan_rebalance().moves == ()
    for _ in range(19):
        written(site, manager, "b", 10, 0)
    assert manager.plan_rebalance().moves == ()


def test_a_saved_plan_does_not_move_onto_a_pool_that_has_filled_since(site):
    manager = site.start(a=THIN, b=THIN)
    quiet = written(site, manager, "a", 101, 0)
    for _ in range(19):
        written(site, manager, "b", 10, 0)
    plan = manager.plan_rebalance()
    site.storage("a").write(quiet.backend_name, 85)
    assert {each.outcome for each in manager.apply_plan(plan, assume_idle=True)} == {"skipped"}


def test_a_pool_that_cannot_run_out_is_no_finding_and_is_planned_by_its_promises(site):
    manager = site.start(a=THIN | {"max_over_subscription_ratio": 1}, b=100)
    written(site, manager, "a", 95, 89)
    assert manager.audit() == [] and list(manager.plan_rebalance().thresholds) == ["provisioned"]


def test_what_store_mates_write_and_may_write_counts(site):
    manager = site.start(a=THIN | {"store": "one"}, b=THIN | {"store": "one"})
    written(site, manager, "a", 12, 2), written(site, manager, "b", 93, 83)
    assert [(each.pool, each.message[:3]) for each in manager.audit()] == [("a", "85%"), ("b", "85%")]


def test_written_sizes_are_measured_on_thin_pools_and_kept_for_every_host(any_site):
    manager = any_site.start(a=THIN, thick=10)
    one, other = written(any_site, manager, "a", 10, 3), written(any_site, manager, "a", 10, 0)
    thick = manager.create_volume(1, pools=["thick"])
    assert [manager.measure_volume(each).written_gb for each in (one, thick)] == [3, None]
    assert manager.get_volume(other).written_gb is None
    any_site.storage("a").write(one.backend_name, 1)
    assert manager.measure_volumes() == {}
    assert [each.written_gb for each in any_site.manager().list_volumes()] == [4, 0, None]
    any_site.storage("a").fail("list_volumes", times=2)
    assert list(manager.measure_volumes()) == ["a"] and manager.get_volume(one).written_gb == 4
    with pytest.raises(errors.BackendError):
        manager.measure_volume(one)


def test_the_collector_measures_them(site):
    volume = written(site, manager := site.start(a=THIN), "a", 10, 3)
    site.manager(background=True)
    assert eventually(lambda: manager.get_volume(volume).written_gb) == 3


@pytest.mark.parametrize("written_gb", [72, 85])
@pytest.mark.parametrize("mate", [False, True])
def test_no_move_from_a_full_thick_pool_leaves_a_thin_one_nearly_written(site, written_gb, mate):
    thin = THIN | {"max_over_subscription_ratio": 10, "store": "one"}
    manager = site.start(thick=100, thin=thin, **({"mate": thin} if mate else {}))
    manager.create_volumes([{"size_gb": 10, "pools": ["thick"]}] * 10)
    manager.attach_volume(written(site, manager, "thin", 150, written_gb), "vm")
    manager.refresh()
    assert manager.plan_rebalance().moves == ()


def test_a_backend_that_hangs_in_a_listing_leaves_the_last_figures(site):
    manager = site.start(a=THIN | {"report_timeout": 1}, b=THIN)
    volume = written(site, manager, "a", 10, 3)
    manager.measure_volumes()
    with site.storage("a").pause("list_volumes"), pytest.raises(errors.OutcomeUnknown, match=r"within 0\.05 s"):
        manager.measure_volume(volume, timeout_s=0.05)
    with site.storage("a").pause("list_volumes"):
        assert manager.plan_rebalance().balanced and manager.get_volume(volume).written_gb == 3


def test_what_was_written_since_it_was_measured_counts_in_planning_and_applying(site):
    manager = site.start(
        a=THIN | {"size_gb": 200, "max_over_subscription_ratio": 1.5}, b=THIN | {"max_over_subscription_ratio": 10}
    )
    manager.attach_volume(written(site, manager, "a", 200, 120), "vm")
    manager.attach_volume(written(site, manager, "b", 100, 60), "vm")
    volume = written(site, manager, "a", 60, 0)
    manager.refresh()
    plan = manager.plan_rebalance()
    assert [move.volume_id for move in plan.moves] == [volume.id]
    site.storage("a").write(volume.backend_name, 25)
    assert [each.outcome for each in manager.apply_plan(plan)] == ["skipped"]
    site.storage("a").write(volume.backend_name, 30)
    manager.refresh()
    site.storage("a").fail("list_volumes")
    assert manager.plan_rebalance().moves == ()


def test_a_move_onto_a_thick_pool_spares_each_of_its_thin_store_mates(site):
    thin = THIN | {"max_over_subscription_ratio": 10, "store": "one"}
    manager = site.start(capped=thin | {"total_capacity_gb": 10}, thin=thin, thick={"store": "one"}, full=100)
    manager.create_volumes([{"size_gb": 5, "pools": ["full"]}] * 20)
    manager.attach_volume(written(site, manager, "thin", 150, 76), "vm")
    manager.refresh()
    assert manager.plan_rebalance().moves == ()


def test_no_plan_fills_a_thin_pool_by_a_move_to_its_thick_store_mate(site):
    thin = THIN | {"store": "one", "total_capacity_gb": 99, "max_over_subscription_ratio": 2}
    manager = site.start(thin=thin, thick={"store": "one", "total_capacity_gb": 90})
    manager.attach_volume(written(site, manager, "thin", 110, 66), "vm")
    written(site, manager, "thin", 30, 1)
    manager.refresh()
    assert manager.plan_rebalance().moves == ()


def test_a_volume_that_cannot_be_measured_counts_for_at_least_its_last_figure(site):
    a, b = THIN | {"size_gb": 200, "max_over_subscription_ratio": 1.5}, THIN | {"max_over_subscription_ratio": 10}
    manager = site.start(a=a, b=b)
    manager.attach_volume(written(site, manager, "a", 200, 70), "vm")
    manager.attach_volume(written(site, manager, "b", 100, 40), "vm")
    volume = written(site, manager, "a", 60, 5)
    manager.refresh()
    plan = manager.plan_rebalance()
    site.storage("a").write(volume.backend_name, 50)
    manager.refresh()
    manager.measure_volume(volume)
    with mock.patch.object(SimulatedDriver, "list_volumes", side_effect=errors.BackendError("no listing")):
        assert [each.outcome for each in manager.apply_plan(plan, assume_idle=True)] == ["skipped"]
        assert manager.plan_rebalance().moves == ()
