import pytest

from capacity import errors
from tests.support.site import at_once, claimed, in_mid_call, let_leases_run_out


@pytest.mark.parametrize("error", ["error", "timeout", "crash"])
@pytest.mark.parametrize("finish", ["delete", "reconcile"])
def test_a_failed_delete_stays_counted_until_it_is_repeated(site, error, finish):
    manager = site.start(a=10)
    volume = manager.create_volume(10)
    site.storage("a").fail("delete_volume", error=error)
    with pytest.raises((errors.BackendError, errors.OutcomeUnknown)):
        manager.delete_volume(volume)
    assert (manager.get_volume(volume).status, claimed(manager)) == ("deleting", {"a": 10})
    if error == "timeout":
        with pytest.raises(errors.Conflict):
            manager.forget_volume(volume)
    if error == "timeout" and finish == "reconcile":
        let_leases_run_out(manager)
    manager.delete_volume(volume) if finish == "delete" else manager.reconcile()
    assert (manager.list_volumes(), claimed(manager), site.storage("a").volumes()) == ([], {"a": 0}, [])


def test_space_is_released_only_after_the_backend_has_deleted(site):
    manager = site.start(a=10)
    volume = manager.create_volume(10)
    with in_mid_call(site.storage("a"), "delete_volume", "before", lambda: manager.delete_volume(volume)):
        with pytest.raises(errors.NoValidPool):
            manager.claim(10)
    assert manager.claim(10)


def test_an_attached_volume_is_kept_until_its_last_holder_detaches(any_site):
    manager = any_site.start(a=10)
    volume = manager.create_volume(1)
    for holder in ("vm-1", "vm-2", "vm-2"):
        manager.attach_volume(volume, holder)
    assert manager.detach_volume(volume, "vm-2").attachments == ("vm-1",)
    for refused in (manager.delete_volume, manager.forget_volume, manager.move_volume):
        with pytest.raises(errors.VolumeInUse, match="vm-1"):
            refused(volume)
    for _ in range(2):
        assert manager.detach_volume(volume, "vm-1").status == "available"
    manager.delete_volume(volume)


def test_an_open_file_is_not_deleted_and_stays_available(site):
    manager = site.start(a=site.files("a"))
    volume = manager.create_volume(1 / 1024)
    with open(volume.location, "rb"), pytest.raises(errors.VolumeInUse):
        manager.delete_volume(volume)
    assert manager.get_volume(volume).status == "available"
    assert (manager.reconcile(), manager.audit()) == ([], [])


def test_rival_deletes_free_a_volume_once(any_site):
    volume = any_site.start(a=30).create_volume(10)
    managers = [any_site.manager() for _ in range(4)]
    managers[0].create_volume(10)
    results = at_once(*(lambda m=m: m.delete_volume(volume) for m in managers))
    assert all(result is None or isinstance(result, errors.NotFound) for result in results)
    assert (claimed(managers[0]), managers[0].audit()) == ({"a": 10}, [])


def test_attach_and_delete_never_both_win(any_site):
    first, second = any_site.start(a=30), any_site.manager()
    for _ in range(10):
        volume = first.create_volume(1)
        deleted, attached = at_once(
            lambda v=volume: first.delete_volume(v), lambda v=volume: second.attach_volume(v, "vm")
        )
        assert isinstance(deleted, errors.VolumeInUse) != isinstance(attached, errors.CapacityError)


@pytest.mark.parametrize("call", ["is_in_use", "delete_volume"])
def test_twin_deletes_that_are_both_refused_leave_the_volume_available(any_site, call):
    manager, a = any_site.start(a=10), any_site.storage("a")
    volume = manager.create_volume(1)
    with in_mid_call(a, call, "before", lambda: manager.delete_volume(volume)) as first:
        a.set_in_use(volume.backend_name, True)
        with pytest.raises(errors.VolumeInUse):
            manager.delete_volume(volume)
    assert isinstance(first.exception(), errors.VolumeInUse)
    a.set_in_use(volume.backend_name, False)
    assert (manager.reconcile(), manager.get_volume(volume).status) == ([], "available")


def test_a_volume_that_a_delete_may_have_damaged_never_becomes_available_again(site):
    manager, a = site.start(a=10), site.storage("a")
    volume = manager.create_volume(1)
    a.fail("delete_volume")
    a.fail("delete_volume", error="in_use")
    for expected in (errors.BackendError, errors.VolumeInUse):
        with pytest.raises(expected):
            manager.delete_volume(volume)
    assert manager.get_volume(volume).status == "deleting"
