"""What the figures mean, through a manager on simulated storage."""

import pytest

from capacity import errors
from tests.support import drivers
from tests.support.site import claimed, fill


def thin(size_gb, ratio, **more):
    return {"size_gb": size_gb, "thin_provisioning": True, "max_over_subscription_ratio": ratio, **more}


def test_a_gb_is_two_to_the_thirty_bytes(site):
    volume = site.start(a=100).create_volume(100)
    assert volume.size_bytes == site.storage("a").volumes()[0].size_bytes == 107_374_182_400


def test_a_request_is_rounded_up_to_the_backends_step(site):
    manager = site.start(a={"size_gb": 1, "step_mb": 256})
    assert manager.create_volume(0.3).size_gb == 0.5
    assert claimed(manager) == {"a": 0.5}


def test_thin_pool_counts_what_is_provisioned_not_what_is_written(site):
    manager = site.start(a=thin(100, 2))
    site.storage("a").write(manager.create_volume(200).backend_name, 5)
    (pool,) = manager.refresh()
    assert (pool.provisioned_gb, pool.allocated_gb, pool.available_gb, pool.room_gb) == (200, 5, 95, 0)
    with pytest.raises(errors.NoValidPool):
        manager.create_volume(1)


def test_physically_full_thin_pool_takes_nothing(site):
    manager = site.start(a=thin(100, 20))
    site.storage("a").write(manager.create_volume(100).backend_name, 100)
    manager.refresh()
    with pytest.raises(errors.NoValidPool, match="too little is physically free"):
        manager.create_volume(1)


def test_thick_pool_ignores_the_ratio(site):
    assert fill(site.start(a={"size_gb": 100, "max_over_subscription_ratio": 5}), 10) == 100


@pytest.mark.parametrize(("ratio", "fits"), [("1", 100), ("1.1", 110), ("3", 300), ("1.7", 170)])
def test_landing_exactly_on_a_thin_limit_fits(site, ratio, fits):
    manager = site.start(a=thin(100, ratio))
    assert fill(manager, 10) == fits
    assert manager.list_pools()[0].room_gb == 0


def test_reserve_is_kept_back_and_the_refusal_has_the_numbers(site):
    manager = site.start(a={"size_gb": 100, "reserved_percentage": 20})
    with pytest.raises(errors.NoValidPool) as refusal:
        manager.create_volume(81)
    assert "a: needs 81 GB, has room for 80 (100 total, 0 claimed, 20 reserved)" in str(refusal.value)
    assert "a:" not in refusal.value.public
    assert manager.list_volumes() == []
    assert manager.create_volume(80).size_gb == 80


def test_wholly_reserved_pool_is_passed_over(site):
    manager = site.start(a=thin(1000, 20, reserved_percentage=100), b=100)
    assert manager.create_volume(10).pool == "b"


def test_cap_reserve_and_ratio_combine(site):
    manager = site.start(a=thin(1000, 2, total_capacity_gb=100, reserved_percentage=10))
    assert fill(manager, 20) == 180
    assert manager.list_pools()[0].total_gb == 100


def test_outside_use_lowers_the_room_but_is_not_claimed(site):
    manager = site.start(a=100)
    manager.create_volume(20)
    site.storage("a").put("theirs", 30)
    (pool,) = manager.refresh()
    assert (pool.provisioned_gb, pool.claimed_gb, pool.room_gb) == (50, 20, 50)


def test_unwritten_thin_volumes_are_spread(site):
    manager = site.start(a=thin(1000, 1), b=thin(990, 1))
    assert sorted(manager.create_volume(100).pool for _ in range(10)) == ["a"] * 5 + ["b"] * 5


@pytest.mark.parametrize("is_thin", [False, True])
def test_pools_on_one_store_promise_it_once(site, is_thin):
    shared = {"size_gb": 100, "store": "disk", "thin_provisioning": is_thin}
    manager = site.start(a=shared, b=shared)
    assert fill(manager, 10) == 100
    assert claimed(manager) == {"a": 50, "b": 50}
    assert manager.get_pool("a").shares_store_with == ("b",)


def test_reserves_on_one_store_do_not_add_up(site):
    shared = {"size_gb": 100, "store": "disk", "reserved_percentage": 20}
    assert fill(site.start(a=shared, b=shared), 10) == 80


def test_a_thick_volume_leaves_a_thin_neighbour_the_rest_at_its_ratio(site):
    manager = site.start(a={"size_gb": 100, "store": "disk"}, b=thin(100, 2, store="disk"))
    manager.create_volume(60, pools=["a"])
    assert {pool.name: pool.room_gb for pool in manager.list_pools()} == {"a": 40, "b": 80}


def test_thick_claims_share_what_a_thin_neighbour_has_not_written(any_site):
    thick = {"size_gb": 100, "store": "disk"}
    manager = any_site.start(t=thin(100, 2, store="disk"), a=thick, b=thick)
    any_site.storage("t").write(manager.create_volume(100, pools=["t"]).backend_name, 80)
    manager.refresh()
    manager.claim(20, pools=["a"])
    with pytest.raises(errors.NoValidPool):
        manager.claim(20, pools=["b"])


def test_the_ledgers_count_stands_in_for_a_driver_without_a_report(any_site):
    manager = any_site.start(a=drivers.section(drivers.Minimal, total_capacity_gb=30))
    assert fill(manager, 10) == 30
    manager.delete_volume(manager.list_volumes()[0])
    (pool,) = manager.list_pools()
    assert (pool.total_gb, pool.provisioned_gb, pool.allocated_gb, pool.available_gb, pool.room_gb) == (
        30,
        20,
        20,
        10,
        10,
    )
    assert manager.audit() == []


@pytest.mark.parametrize("figure", ["nan", "inf", "-1", "1e30", "infinite", "unknown"])
def test_a_figure_that_is_no_size_takes_the_pool_down(site, figure):
    manager = site.start(a=drivers.section(drivers.Saying, says=figure), b=10)
    assert manager.create_volume(1).pool == "b"
    pool = manager.get_pool("a")
    assert pool.state == "down"
    assert "available_gb" in pool.reason


def test_a_changed_ratio_applies_to_existing_claims_at_once(any_site):
    first = any_site.start(a=thin(100, 2))
    first.create_volume(150)
    held = first.claim(30)
    assert any_site.start(a=thin(100, 3)).list_pools()[0].room_gb == 120
    # The older process now reads the settings from the ledger.
    assert fill(first, 60) == 120
    tighter = any_site.start(a=thin(100, 1))
    assert tighter.list_pools()[0].room_gb == 0
    tighter.release(held[0])
    for volume in tighter.list_volumes():
        tighter.delete_volume(volume)
    assert fill(tighter, 50) == 100
    assert tighter.audit() == []
