"""Attachments are kept apart from what is being done to a volume, and its status comes from the two."""

import pytest

from capacity import errors
from capacity.model import Status
from tests.support.site import at_once, in_mid_call, sql


def by_status(manager):
    return {
        status.value: names for status in Status if (names := [v.name for v in manager.list_volumes(status=status)])
    }


def test_holders_come_and_go_during_an_extend(any_site):
    manager = any_site.start(a=10)
    manager.attach_volume(manager.create_volume(1, "left"), "vm")
    manager.create_volume(1, "joined")
    for name, change in (("left", manager.detach_volume), ("joined", manager.attach_volume)):
        with in_mid_call(any_site.storage("a"), "extend_volume", "before", lambda n=name: manager.extend_volume(n, 2)):
            assert change(name, "vm").status == "extending"
            assert by_status(manager)["extending"] == [name]
    any_site.storage("a").fail("create_volume")
    with pytest.raises(errors.CreateFailed):
        manager.create_volume(1, "failed")
    assert by_status(manager) == {"available": ["left"], "in-use": ["joined"], "error": ["failed"]}


def test_the_most_holders_of_the_longest_names_are_all_kept(any_site):
    manager = any_site.start(a=10)
    volume = manager.create_volume(1)
    holders = ["a", "a ", "A", 'x","y', *(f"{number:03}" + "\N{GRINNING FACE}" * 252 for number in range(252))]
    for holder in holders:
        manager.attach_volume(volume, holder)
    assert manager.attach_volume(volume, "a").attachments == tuple(sorted(holders))
    with pytest.raises(errors.InvalidRequest, match="at most 256"):
        manager.attach_volume(volume, "one more")
    assert manager.detach_volume(volume, "a").attachments == tuple(sorted(holders[1:]))


def test_a_holder_that_attaches_twice_at_once_is_there_once(any_site):
    managers = any_site.start(a=10), any_site.manager()
    volume = managers[0].create_volume(1)
    at_once(*(lambda each=each: each.attach_volume(volume, "vm") for each in managers * 3))
    assert managers[0].get_volume(volume).attachments == ("vm",)


def test_attachments_go_with_a_volume_that_is_lost_with_its_pool(site):
    manager = site.start(a=10)
    manager.attach_volume(manager.create_volume(1), "vm")
    site.storage("a").fail("get_capacity_info", times=None)
    manager.refresh()
    manager.forget_pool("a", force=True)
    assert sql(manager, "SELECT * FROM attachments") == []
