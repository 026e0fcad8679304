"""A move claims the physical space that its data will take."""

from contextlib import ExitStack

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.units import GIB, MIB
from tests.support.faults import at, interrupt, skipping
from tests.support.site import claimed, in_mid_call


def gb(mib):
    return mib / 1024


def thin(size_mib, **options):
    return {"size_gb": gb(size_mib), "thin_provisioning": True, "max_over_subscription_ratio": 10, **options}


def with_data(site, manager, data_mib=6):
    volume = manager.create_volume(gb(8), pools="a")
    site.storage("a").write_data(volume.backend_name, b"x" * data_mib * MIB)
    return volume


def room_mib(manager, pool):
    return manager.get_pool(pool).room_gb * GIB / MIB


@pytest.mark.parametrize("limit", [{}, {"size_gb": 1, "total_capacity_gb": gb(10)}], ids=["disk", "cap"])
def test_two_moves_are_not_both_promised_the_same_physical_space(any_site, limit):
    manager = any_site.start(a=1, t=thin(10, reserved_percentage=20) | limit)
    first, second = (with_data(any_site, manager) for _ in range(2))
    with in_mid_call(
        any_site.storage("t"), "create_volume", "before", lambda: manager.move_volume(first, "t")
    ) as moved:
        with pytest.raises(errors.NoValidPool, match=r"t: its data needs 0\.0059 GB, and 0\.002 is physically free"):
            any_site.manager().move_volume(second, "t")
    assert (moved.result().pool, manager.get_volume(second).status, manager.audit()) == ("t", "available", [])
    assert manager.move_volume(with_data(any_site, manager, 2), "t").pool == "t"


def test_a_report_in_mid_copy_counts_the_data_once(site):
    manager = site.start(a=1, t=thin(20, store="disk"), thick={"size_gb": gb(20), "store": "disk"})
    volume, rooms = with_data(site, manager), []

    def look():
        manager.refresh()
        rooms.append(room_mib(manager, "thick"))

    # Six chunks are counted, and then three are copied.
    with at(Point.CHUNK_READ, look, skip=9):
        manager.move_volume(volume, "t")
    look()
    assert rooms == [14, 14]


def test_a_report_from_before_the_copy_does_not_free_its_space_after_the_switch(site):
    manager = site.start(a=1, t=thin(20, store="disk"), thick={"size_gb": gb(20), "store": "disk"})
    volume, slow = with_data(site, manager), site.manager()
    slow.refresh()
    with skipping(Point.REPORTING_AFTER_WORK), ExitStack() as held:

        def begin_report():
            held.enter_context(in_mid_call(site.storage("t"), "get_capacity_info", "after", slow.refresh))

        with at(Point.DRIVER_CALLED, begin_report, "create_volume"):
            manager.move_volume(volume, "t")
    assert room_mib(slow, "thick") == 14


def test_a_pool_with_too_little_physical_space_is_passed_over(site):
    manager = site.start(a=1, roomy=thin(5), other={"size_gb": gb(9)})
    assert manager.move_volume(with_data(site, manager)).pool == "other"
    assert (claimed(manager)["roomy"], manager.audit()) == (0, [])
    with pytest.raises(errors.NoValidPool, match=r"roomy: its data needs.*other: needs"):
        manager.move_volume(with_data(site, manager))


def test_an_interrupted_copy_keeps_its_claim_through_a_new_ratio_until_it_is_removed(any_site):
    backends = {"a": 1, "thick": {"size_gb": gb(20), "store": "disk"}}
    manager = any_site.start(t=thin(20, store="disk"), **backends)
    volume = with_data(any_site, manager)
    interrupt("create_volume", lambda: manager.move_volume(volume, "t"))
    manager = any_site.start(t=thin(20, store="disk", max_over_subscription_ratio=8), **backends)
    assert room_mib(manager, "thick") == 14
    manager.reconcile()
    assert (room_mib(manager, "thick"), manager.audit()) == (20, [])


def test_a_guests_writes_are_not_taken_for_a_copy_that_has_written_nothing_yet(site):
    manager = site.start(a=1, t=thin(20, reserved_percentage=20))
    guest, first, second = manager.create_volume(gb(8), pools="t"), *(with_data(site, manager) for _ in range(2))
    with in_mid_call(site.storage("t"), "create_volume", "before", lambda: manager.move_volume(first, "t")):
        site.storage("t").write(guest.backend_name, gb(6))
        with pytest.raises(errors.NoValidPool, match="physically free"):
            manager.move_volume(second, "t")


def test_space_that_is_freed_while_a_copy_is_verified_can_be_used(site):
    manager = site.start(a=1, t=thin(20, store="disk"), thick={"size_gb": gb(20), "store": "disk"})
    other, rooms = manager.create_volume(gb(8), pools="t"), []
    site.storage("t").write(other.backend_name, gb(8))
    volume = with_data(site, manager)

    def delete():
        manager.delete_volume(other)
        rooms.append(room_mib(manager, "thick"))

    with at(Point.CHUNK_READ, delete, skip=13):
        manager.move_volume(volume, "t")
    assert rooms == [14]


def test_an_interrupted_delete_on_the_target_is_finished_before_a_move_is_refused(site):
    manager = site.start(a=1, t=thin(10))
    other = manager.create_volume(gb(8), pools="t")
    site.storage("t").write(other.backend_name, gb(8))
    interrupt("delete_volume", lambda: manager.delete_volume(other))
    assert manager.move_volume(with_data(site, manager), "t").pool == "t"
