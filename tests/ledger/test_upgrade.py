"""What a release stored opens whole. That release's own code writes it, from the repository's history."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from capacity import errors
from capacity.auth.tokens import Tokens
from capacity.manager import admin
from capacity.trace.replay import replay
from tests.ledger import written_by_release as old
from tests.support.faults import back_up
from tests.support.site import sql

#: The commit that has ledger version 0001, trace version 1, and tags without a claim.
RELEASE = "de2ddb3"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "capacity", "drivers", "flows"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs a clone with its history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def write_old_site(site, release):
    site.write({"claim_lease": 3600}, a=site.files("a"), b=site.files("b", thin_provisioning=True))
    done = subprocess.run(
        [sys.executable, "-P", old.__file__, site.path],
        env=os.environ | {"PYTHONPATH": str(release)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["code"] == str(release / "capacity")
    assert facts["work"] == ["copying", "creating", "deleting", "extending", "held", "retiring", "retiring"]
    return facts


def check_whole(site, facts):
    manager = site.manager()
    assert {repair.error for repair in manager.reconcile()} == {None}
    assert manager.audit() == []
    volumes = {volume.name: volume for volume in manager.list_volumes()}
    assert {name: (each.status, each.pool, each.size_gb / old.SIZE_GB) for name, each in volumes.items()} == {
        "web": ("in-use", "a", 1),
        "apart": ("available", "b", 1),
        "failed": ("error", None, 1),
        "creating": ("available", "a", 1),
        "extending": ("available", "a", 2),
        "copying": ("available", "a", 1),
        "retiring": ("available", "b", 1),
        "erasing": ("available", "b", 1),
    }
    assert {str(path) for path in site.folder.glob("[ab]/[!.]*")} == {v.location for v in volumes.values() if v.pool}
    for name in volumes.keys() - {"failed", "creating"}:
        assert Path(volumes[name].location).read_bytes().rstrip(b"\0") == old.content(name)

    assert manager.create_volume(old.SIZE_GB, volume_id=old.KEY, **old.REQUEST) == volumes["web"]
    with pytest.raises(errors.Conflict):
        manager.create_volume(old.SIZE_GB, volume_id=old.KEY, **old.REQUEST | {"name": "other"})
    assert manager.get_quota("blue").claimed_volumes == 3
    manager.set_default_quota(gb=7, snapshots=2)
    assert (manager.get_quota("blue").limit_gb, manager.get_quota("blue").defaults) == (1, ("snapshots",))
    assert [(e.action, e.actor, e.time) for e in manager.volume_history("web")] == [
        ("create", "unknown", volumes["web"].created_at)
    ]
    assert [each.action for each in manager.volume_history("creating")] == ["create"]
    assert manager.create_volume(old.SIZE_GB, "failed", tenant="blue", volume_id=old.FAILED_KEY).status == "available"
    assert manager.get_quota("blue").claimed_volumes == 3
    with pytest.raises(errors.NoValidPool, match="must be apart"):
        manager.move_volume("apart", "a")
    assert manager.create_volume(old.SIZE_GB, claim=facts["claim"]).pool == "a"
    with closing(Tokens(manager.config)) as tokens:
        assert tokens.authenticate(facts["token"]).project == "blue"

    assert volumes["web"].attachments == tuple(sorted(["vm-1", *old.ODD_HOLDERS]))
    assert manager.detach_volume("web", "vm-1").attachments == tuple(sorted(old.ODD_HOLDERS))
    for holder in old.ODD_HOLDERS:
        manager.detach_volume("web", holder)
    manager.extend_volume("web", 2 * old.SIZE_GB)
    manager.move_volume("copying", "b")
    for volume in manager.list_volumes():
        manager.delete_volume(volume)
    assert (list(site.folder.glob("[ab]/[!.]*")), manager.audit(), manager.get_quota("blue").claimed_volumes) == (
        [],
        [],
        0,
    )
    replayed = replay([site.folder / "state" / "trace"])
    assert (replayed.different, replayed.same > 15) == (0, True)


def test_a_released_ledger_with_work_in_flight_is_upgraded_whole(any_site, release):
    facts = write_old_site(any_site, release)
    with pytest.raises(errors.ConfigError, match="db upgrade"):
        any_site.manager()
    assert admin.upgrade_ledger(any_site.config()) == ("0001", "0002")
    check_whole(any_site, facts)


def test_a_released_ledger_is_backed_up_as_it_is_and_migrated_by_its_restore(any_site, release):
    facts = write_old_site(any_site, release)
    backup = back_up(any_site)
    untouched = backup.read_bytes()
    assert admin.restore_ledger(any_site.config(), backup, replace=True).version == "0001"
    assert backup.read_bytes() == untouched
    # That release left no mark on the backend of a delete that it called off.
    assert [finding.code for finding in any_site.manager().audit()].count("unconfirmed_delete") == 1
    any_site.manager().delete_volume("deleting")
    check_whole(any_site, facts)


def test_a_copy_that_the_release_found_changed_is_still_left_to_an_operator(any_site, release):
    write_old_site(any_site, release)
    sql(any_site.config(), "UPDATE claims SET digest = 'diverged' WHERE state = 'retiring'")
    admin.upgrade_ledger(any_site.config())
    manager = any_site.manager()
    manager.reconcile()
    assert [finding.code for finding in manager.audit()] == ["diverged"] * 2


def test_released_tags_give_ids_back_unless_a_copy_has_them_too(site, release):
    write_old_site(site, release)
    site.lose_ledger()
    manager = site.manager()
    results = [result for pool in "ab" for result in manager.adopt_all(pool)]
    assert manager.get_volume(old.KEY).tenant == "blue"
    # Three volumes were in mid-move.
    assert ["nothing shows which is current" in result.error for result in results if result.error] == [True] * 6


def test_an_upgrade_waits_until_the_releases_agents_have_stopped(site, release):
    write_old_site(site, release)
    sql(site.config(), f"UPDATE backends SET agent_until_us = {1 << 60} WHERE name = 'b'")
    with pytest.raises(errors.Conflict, match="agents still serve b;"):
        admin.upgrade_ledger(site.config())
    sql(site.config(), "UPDATE backends SET agent_until_us = 1")
    assert admin.upgrade_ledger(site.config()) == ("0001", "0002")
