"""Each host writes its own trace, and finds the others' decisions in the ledger."""

import shutil

import mock
import pytest

from capacity import errors
from capacity.ledger import trace_copies
from capacity.manager import admin
from capacity.trace import reader
from tests.cli.shell import Shell
from tests.support.faults import back_up
from tests.support.service import Service
from tests.support.site import eventually, sql


def host(site, name, trace=""):
    """The configuration of a host with a trace of its own."""
    site.url = site.url or f"sqlite:///{site.folder}/ledger.db"
    return site.write({"state_path": name}, f"[trace]\n{trace}", file=f"{name}.conf", a=1000)


def test_every_host_finds_the_same_decisions_as_the_files_hold(any_site):
    first, second = (any_site.manager(host(any_site, name)) for name in ("one", "two"))
    volumes = [manager.create_volume(1) for manager in (first, second) * 3]
    with pytest.raises(errors.NoValidPool):
        first.create_volume(5000)
    folders = [any_site.folder / name / "trace" for name in ("one", "two")]
    expected = reader.list_decisions(folders)
    assert second.decisions.show(expected[0].id) == reader.show_decision(folders, expected[0].id)
    for manager in (first, second):
        eventually(lambda manager=manager: manager.decisions.list() == expected)
        assert manager.decisions.list(marker=expected[2].id, limit=2) == expected[3:5]
        assert len(manager.decisions.list(volume_id=volumes[0].id)) == 1
    with pytest.raises(errors.NotFound):
        first.decisions.show("%-1")


@pytest.mark.servers
def test_one_service_shows_the_decision_of_another_that_has_stopped(site):
    with Service(host(site, "one")) as first, Service(host(site, "two")) as second:
        client = first.client(admin=True)
        client.create(1)
        (made,) = client.get("/v3/scheduler-actions").json["scheduler_actions"]
        first.stop()
        client = second.client(admin=True)
        assert client.get(f"/v3/scheduler-actions/{made['id']}").json["scheduler_action"]["pool"] == "a"
        assert made["id"] in client.get("/ui").text and client.get(f"/ui/decisions/{made['id']}").status == 200


def test_a_command_finds_another_hosts_commands_and_its_own_without_the_ledger(site):
    shell, paths = Shell(site), [host(site, name) for name in ("one", "two")]
    made = [shell.json(f"--config-file {path} volume create --size 1")["id"] for path in paths]
    listed = shell.json(f"--config-file {paths[0]} trace list")
    assert [each["volume_id"] for each in listed] == made[::-1]
    assert shell.json(f"--config-file {paths[0]} trace show {listed[0]['id']}")["volume_id"] == made[1]
    (site.folder / "ledger.db").write_bytes(b"damaged" * 1000)
    result = shell(f"--config-file {paths[0]} trace list")
    assert (result.status, made[0] in result.out, "only this host's" in result.err) == (0, True, True)


def test_the_copies_are_rotated_with_their_files_and_outlast_a_restore(site):
    small, reading = host(site, "one", "max_file_mb = 0.002\nmax_files = 2"), site.manager(host(site, "two"))
    shutil.copy(small, site.path)
    backup = back_up(site)
    for _ in range(3):
        # Two processes of one host.
        with site.manager(small) as first, site.manager(small) as second:
            for manager in (first, second) * 3:
                manager.create_volume(1)
    admin.restore_ledger(site.config(), backup, replace=True)
    kept = reader.list_decisions([site.folder / "one" / "trace"])
    assert 0 < len(kept) < 18 and reading.decisions.list() == kept
    assert sql(reading, "SELECT count(DISTINCT file_id) FROM trace_parts") == [(2,)]


def test_what_was_written_while_the_ledger_was_away_is_copied_later(site):
    path, reading = host(site, "one"), site.manager(host(site, "two"))
    with mock.patch.object(trace_copies, "append", side_effect=errors.LedgerUnavailable), site.manager(path) as manager:
        manager.create_volume(1)
    assert reading.decisions.list() == []
    with site.manager(path) as manager:
        manager.create_volume(1)
    assert len(reading.decisions.list()) == 2


def test_a_renamed_machine_shows_no_decision_twice_and_old_copies_go(site):
    path, reading = host(site, "one"), site.manager(host(site, "two"))
    for machine in ("old", "new"):
        with mock.patch("socket.gethostname", return_value=machine), site.manager(path) as manager:
            manager.create_volume(1)
    assert len(reading.decisions.list()) == 2
    sql(reading, "UPDATE trace_files SET changed_us = 0")
    reading.create_volume(1)
    eventually(lambda: len(reading.decisions.list()) == 1)
