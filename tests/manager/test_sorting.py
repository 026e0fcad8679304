from unittest import mock

import pytest

from capacity import errors
from capacity.ledger import volume_pages


def test_pages_in_any_order_give_each_volume_once(any_site):
    manager = any_site.start(a=100)
    made = [manager.create_volume(1 + n % 3, [None, "x", "y"][n % 2 * (1 + n % 4 // 2)]) for n in range(9)]
    manager.attach_volume(made[1], "vm")
    manager.reserve_volume(made[2])
    manager.create_transfer(made[3])
    manager.update_volume(made[4], bootable=True)
    everyone = manager.list_volumes()
    for key in volume_pages.SORT_KEYS:
        for way in ("asc", "desc"):
            field = "size_gb" if key == "size" else key
            expected = sorted(everyone, key=lambda each: each.name or "")
            expected.sort(
                key=lambda each: "" if getattr(each, field) is None else getattr(each, field), reverse=way == "desc"
            )
            asked, found = {"sort": f"{key}:{way},name", "limit": 4}, []
            with mock.patch.object(volume_pages, "_PAGE", 3):
                for _ in range(3):
                    found += manager.list_volumes(**asked, marker=found[-1].id if found else None)
                assert found == expected and manager.list_volumes(**asked, offset=4) == expected[4:8], asked
    statuses = ("in-use", "attaching", "awaiting-transfer")
    assert [manager.list_volumes(status=each) for each in statuses] == [[each] for each in everyone[1:4]]
    assert manager.list_volumes(status="available", bootable=False) == [everyone[0], *everyone[5:]]


@pytest.mark.parametrize("asked", [{"sort": "colour"}, {"sort": "id:up"}, {"offset": -1}, {"limt": 1}, {"marker": "x"}])
def test_a_bad_window_is_refused(site, asked):
    with pytest.raises(errors.InvalidRequest):
        site.start(a=1).list_snapshots(**asked)
