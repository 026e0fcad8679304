"""Newer settings win, whichever process speaks last."""

import shutil

import mock
import pytest

from capacity import VolumeManager, errors, uptime
from capacity.manager import admin
from tests.support import drivers
from tests.support.faults import back_up, clock_stepped


def capped(gb, **options):
    return {"size_gb": 1000, "total_capacity_gb": gb, **options}


def totals(manager):
    return [pool.total_gb for pool in manager.refresh()]


def test_a_manager_that_is_first_used_after_a_change_does_not_undo_it(any_site):
    old, new = any_site.start(a=capped(100)), any_site.start(a=capped(20))
    assert [totals(each) for each in (new, old, new)] == [[20]] * 3
    with pytest.raises(errors.NoValidPool):
        old.create_volume(80)


def test_settings_that_were_changed_and_changed_back_are_not_changed_again(site):
    first, between, last = (site.start(a=capped(gb)) for gb in (100, 20, 100))
    assert [totals(each) for each in (first, last, between)] == [[100]] * 3


@pytest.mark.parametrize("step_s", [-3600, 3600])
@pytest.mark.parametrize("machine", ["the same", "another"])
def test_the_newer_settings_win_across_a_step_of_the_clock(site, step_s, machine):
    old = site.start(a=capped(100))
    site.manager().refresh()
    boot_id = uptime.boot_id() if machine == "the same" else "other"
    with clock_stepped(step_s), mock.patch.object(uptime, "boot_id", lambda: boot_id):
        new = site.start(a=capped(20))
    assert [totals(each) for each in (new, old)] == [[20]] * 2


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_configuration_that_is_kept_and_opened_again_is_as_old_as_it_was(site, machine):
    kept = site.start(a=capped(100)).config
    boot_id = uptime.boot_id() if machine == "the same" else "other"
    with mock.patch.object(uptime, "boot_id", lambda: boot_id):
        assert totals(site.start(a=capped(20))) == [20]
    with VolumeManager(kept) as again:
        assert totals(again) == [20]


def test_a_pool_that_only_the_old_process_has_seen_gets_the_new_settings(site):
    old = site.start(a=capped(100, pools="x, y"))
    site.start(a=capped(20, pools="x")).refresh()
    assert totals(old) == [20, 20]


def test_a_process_that_would_provision_the_old_way_leaves_the_backend_alone(site):
    old = site.start(a=site.files("a", thin_provisioning=True, max_over_subscription_ratio=5))
    old.refresh()
    new = site.start(a=site.files("a"))
    assert not new.get_pool("a").thin
    assert "restart it" in old.refresh()[0].reason
    assert (new.get_pool("a").thin, new.get_pool("a").state) == (False, "up")


def test_a_forgotten_pool_stays_gone_for_a_process_that_was_running(any_site):
    running, unused = any_site.start(keep=2, old=9), any_site.manager()
    running.drain_pool("old")
    any_site.start(keep=2).forget_pool("old")
    for each in (running, unused):
        assert [pool.name for pool in each.refresh()] == ["keep"]
        assert each.create_volume(1).pool == "keep"
    assert any_site.start(keep=2, old=9).create_volume(1).pool == "old"
    assert [(pool.name, pool.state) for pool in running.refresh()] == [("keep", "up"), ("old", "up")]


def test_the_manager_that_forgets_a_pool_does_not_bring_it_back_once_its_section_is_gone(site):
    manager = site.start(keep=2, old=9)
    manager.drain_pool("old")
    site.write(keep=2)
    manager.forget_pool("old")
    assert [pool.name for pool in manager.refresh()] == ["keep"]


def test_one_forgotten_pool_of_a_backend_stays_gone(site):
    running = site.start(a={"size_gb": 10, "pools": "x, y"})
    running.refresh()
    site.manager().forget_pool("a#y")
    assert [pool.name for pool in running.refresh()] == ["a#x"]


def test_a_running_process_does_not_mark_the_folder_of_a_forgotten_pool(site):
    running = site.start(keep=2, old=site.files("old"))
    running.refresh()
    shutil.rmtree(site.folder / "old")
    site.files("old")
    site.start(keep=2).forget_pool("old")
    running.refresh()
    assert list((site.folder / "old").iterdir()) == []


def test_a_running_process_does_not_enter_a_renamed_pool_a_second_time(site):
    nameless = drivers.section(drivers.Minimal, total_capacity_gb=10)
    running = site.start(old=nameless)
    running.create_volume(10)
    renamer = site.start(new=nameless)
    renamer.rename_pool("old", "new")
    with pytest.raises(errors.NoValidPool):
        running.refresh()
        running.create_volume(10)
    assert [pool.name for pool in renamer.refresh()] == ["new"]


def test_a_configuration_that_is_first_opened_after_another_machine_has_stored_a_newer_one_loses(site):
    site.write(a=capped(100))
    kept = site.config()
    with mock.patch.object(uptime, "boot_id", lambda: "other"):
        assert totals(site.start(a=capped(20))) == [20]
    with VolumeManager(kept) as late:
        assert totals(late) == [20]


def test_a_restore_brings_back_neither_old_settings_nor_a_forgotten_pool_for_a_running_process(any_site):
    running = any_site.start(keep=capped(100), old=900)
    running.refresh()
    backup = back_up(any_site)
    newer = any_site.start(keep=capped(20))
    newer.refresh()
    newer.forget_pool("old")
    admin.restore_ledger(newer.config, backup, replace=True)
    assert [(pool.total_gb, pool.state) for pool in running.refresh()] == [(20, "up"), (900, "disabled")]
