import getpass
import uuid

import mock
import pytest

from capacity import errors
from capacity.ledger import events
from tests.support.site import let_leases_run_out, sql


def story(manager, volume, **keywords):
    return [(each.action, each.actor) for each in manager.volume_history(volume, **keywords)]


def test_it_says_who_did_what_and_when_also_after_the_volume_is_gone(any_site):
    manager = any_site.start(a=10, b=10)
    manager.create_type("gold")
    with manager.acting_as("alice"):
        volume = manager.create_volume(1, "db", pools=["a"])
        manager.update_volume(volume, name="pg", metadata={"key": "a secret"})
        manager.update_volume(volume, name="pg")
        manager.extend_volume(volume, 2)
    with manager.acting_as("bob"):
        manager.move_volume(volume, "b", assume_idle=True)
        manager.retype_volume(volume, "gold")
        for call in (manager.attach_volume, manager.attach_volume, manager.detach_volume, manager.detach_volume):
            call(volume, "vm")
        snapshot = manager.create_snapshot(volume, "before")
        manager.revert_volume(volume, snapshot, assume_idle=True)
        manager.delete_volume(volume, cascade=True)
    history = any_site.manager().volume_history(volume.id)
    assert [(e.action, e.actor, e.name, e.size_gb, e.pool, e.detail) for e in history] == [
        ("create", "alice", "db", 1, "a", None),
        ("update", "alice", "pg", 1, "a", "renamed from db; metadata key"),
        ("extend", "alice", "pg", 2, "a", "from 1 GB"),
        ("move", "bob", "pg", 2, "b", "from a"),
        ("retype", "bob", "pg", 2, "b", "to gold"),
        ("attach", "bob", "pg", 2, "b", "to vm"),
        ("detach", "bob", "pg", 2, "b", "from vm"),
        ("create snapshot", "bob", "pg", 2, "b", f"before ({snapshot.id})"),
        ("revert", "bob", "pg", 2, "b", "to before"),
        ("delete snapshot", "bob", "pg", 2, "b", f"before ({snapshot.id})"),
        ("delete", "bob", "pg", 2, "b", None),
    ]
    times = [each.time for each in history]
    assert times == sorted(times) and times[0] >= volume.created_at and manager.volume_history("pg") == history


def test_the_actor_is_the_account_unless_a_user_is_named(site):
    manager = site.start(a=10)
    with pytest.raises(errors.NoValidPool), manager.acting_as("alice"):
        manager.create_volume(11)
    ((_, actor),) = story(manager, manager.create_volume(1))
    assert actor.startswith(f"{getpass.getuser()}@")
    with pytest.raises(errors.InvalidRequest):
        manager.acting_as("two\nlines")


def test_work_that_reconcile_finishes_is_put_down_to_the_one_who_asked(site):
    manager = site.start(a=10)
    volume = manager.create_volume(1)
    manager.create_snapshot(volume)
    site.storage("a").fail("delete_volume")
    with pytest.raises(errors.BackendError), manager.acting_as("alice"):
        manager.delete_volume(volume, cascade=True)
    assert "delete" not in dict(story(manager, volume))
    let_leases_run_out(manager)
    manager.reconcile()
    assert story(manager, volume)[-2:] == [("delete snapshot", "alice"), ("delete", "alice")]


def test_the_trash_clones_adoption_and_failures_are_on_record(site):
    manager = site.start({"delete_retention": 1000}, a=10)
    with manager.acting_as("alice"):
        volume = manager.create_volume(1)
        clone = manager.create_volume(source_volume=volume)
        manager.forget_volume(volume)
        manager.adopt_volume("a", volume.backend_name)
        manager.delete_volume(volume), manager.undelete_volume(volume), manager.delete_volume(volume)
        site.storage("a").fail("create_volume")
        with pytest.raises(errors.CreateFailed) as failed:
            manager.create_volume(1)
    sql(manager, "UPDATE volumes SET trashed_us = 1 WHERE trashed_us IS NOT NULL")
    manager.reconcile()
    done = ["create", "forget", "adopt", "delete", "undelete", "delete"]
    assert story(manager, volume) == [*((action, "alice") for action in done), ("purge", "reconcile")]
    assert manager.volume_history(clone)[0].detail == f"from volume {volume.id}"
    (event,) = manager.volume_history(failed.value.volume_id)
    assert event.action == "fail to create" and "simulated" in event.detail


def test_a_name_is_the_living_volumes_and_is_never_guessed_among_those_that_have_gone(site):
    manager = site.start(a=10)
    first, second, third = (manager.create_volume(1, "db") for _ in range(3))
    manager.delete_volume(first), manager.delete_volume(second)
    assert manager.volume_history("db")[0].volume_id == third.id
    manager.delete_volume(third)
    with pytest.raises(errors.Conflict, match=first.id):
        manager.volume_history("db")
    with pytest.raises(errors.NotFound, match="no history"):
        manager.volume_history(uuid.uuid4())


def test_a_tenant_sees_only_its_own(site):
    manager = site.start(a=10)
    volume = manager.create_volume(1, "db", tenant="blue")
    manager.create_snapshot(volume, "reds", for_tenant="red")
    assert [action for action, _ in story(manager, "db", tenant="blue")] == ["create"]
    for _ in range(2):
        for reference in (volume.id, "db"):
            with pytest.raises(errors.NotFound):
                manager.volume_history(reference, tenant="red")
        if manager.list_volumes():
            manager.delete_volume(volume, cascade=True)


def test_frequent_actions_push_out_only_their_like_and_the_gone_go_by_count(any_site):
    manager = any_site.start(a=10)
    gone, kept = manager.create_volume(1), manager.create_volume(1)
    manager.delete_volume(gone)
    manager.extend_volume(kept, 2)
    with mock.patch.multiple(events, KEPT_OF_AN_ACTION=3, KEPT_AFTER_THE_END=8):
        for number in range(6):
            manager.update_volume(kept, name=str(number))
        any_site.manager().refresh()
        assert len(manager.volume_history(gone)) == 2
        manager.update_volume(kept, name="6")
        any_site.manager().refresh()
    assert [each.name or each.action for each in manager.volume_history(kept)] == ["create", "extend", "4", "5", "6"]
    with pytest.raises(errors.NotFound):
        manager.volume_history(gone)


def test_an_id_that_changes_hands_shows_no_tenant_the_others_names(site):
    manager = site.start(a=10)
    manager.delete_volume(old := manager.create_volume(1, tenant="red"))
    volume = manager.create_volume(1, "blues", tenant="blue", volume_id=old.id)
    manager.revert_volume(volume, manager.create_snapshot(volume, "reds", for_tenant="red"), assume_idle=True)
    assert "blues" not in repr(manager.volume_history(old.id, tenant="red"))
    assert "reds" not in repr(manager.volume_history(old.id, tenant="blue"))
