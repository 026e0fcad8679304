import ctypes
import os
import shlex
import signal
import sys
from contextlib import closing

import mock
import pytest

from capacity import config
from capacity.auth.tokens import Tokens
from tests.cli.shell import row
from tests.support.site import eventually


@pytest.mark.parametrize("words", [[], ["my pools"]])
def test_what_init_says_to_type_next_works(shell, words):
    create, pools = shell.text("init", *words).partition("Next\n")[2].splitlines()
    for line in (create, pools):
        program, *rest = shlex.split(line)
        assert program == "capacity"
        shown = shell.text("", *rest)
    assert row(shown, "bulk")[1] == "up"
    assert "exists already" in shell.error("init", *words, status=1)


def test_without_a_configuration_it_says_how_to_get_one(shell):
    with mock.patch("oslo_config.cfg.find_config_files", return_value=[]):
        assert "capacity init" in shell.error("pool list", status=2)


def test_the_common_options_may_follow_the_command(cli):
    other = cli.site.write({"state_path": "other"}, file="other.conf", c=1)
    for line in (f"--config-file {other} pool list", f"pool list --config-file {other}"):
        assert [each["name"] for each in cli.json(line)] == ["c"]


def test_config_check_prints_every_problem_and_makes_nothing(shell):
    shell.site.write(a={"volume_driver": "file", "path": "no-a"}, b={"volume_driver": "no.such.Driver"})
    result = shell("config check")
    assert (result.status, result.out) == (2, "")
    assert [line.split()[1] for line in result.err.splitlines()] == ["a:", "b:"]
    assert len(shell.json("config check", status=2)["problems"]) == 2
    shell.site.write(a={"reserved_percentag": 20})
    assert "reserved_percentage" in shell.json("config check", status=2)["problems"][0]
    shell.site.write(a=shell.site.files("a"))
    assert shell.json("config check") == {"path": str(shell.site.path), "problems": []}
    assert not (shell.site.folder / "state").exists()


def test_config_check_reads_the_services_certificate(shell):
    shell.site.write(extra="[api]\ntls_cert_file = no.pem\ntls_key_file = no.key", a=1)
    assert "no.pem" in shell.error("config check", status=2)


def test_driver_list_needs_no_configuration(shell):
    assert "path" in next(each for each in shell.json("driver list") if each["name"] == "file")["options"]
    assert "Options: path" in shell.text("driver list")


def test_driver_check_passes_a_right_driver_and_fails_a_wrong_one(shell):
    shell.site.write(a=100, wrong={"volume_driver": "tests.cli.drivers.Indiscreet", "password": "sesame-42"})
    shown = shell.text("driver check a")
    assert " 0 failed" in shown
    assert shown.splitlines()[-1].startswith("NOT CHECKED: ")
    assert shell.site.storage("a").volumes() == []
    for words in ("", "--json"):
        shown = shell.text(f"driver check wrong {words}", status=1)
        assert "login with *** refused" in shown


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
def test_driver_check_removes_its_volumes_when_it_is_terminated(cli, number):
    cli.text("pool list")
    storage = cli.site.storage("a")
    with storage.pause("create_volume", "after") as gate, cli.start("driver check a") as process:
        gate.wait_reached(120)
        process.send_signal(number)
        process.communicate(timeout=120)
    assert (process.returncode, storage.volumes()) == (130, [])


def test_a_backup_is_a_working_ledger_and_overwrites_nothing(cli):
    assert cli.json("db upgrade")["before"] is None
    assert "already" in cli.text("db upgrade")
    cli.text("volume create db --size 1")
    cli.text("db backup copy.db")
    assert "exists" in cli.error("db backup copy.db", status=1)
    cli.text("volume forget db")
    cli.site.url = "sqlite:///copy.db"
    cli.site.write(a=100, b=50)
    assert cli.json("volume show db")["size_gb"] == 1


def test_a_token_is_shown_once_and_works_until_it_is_revoked(cli):
    made = cli.json("token create --tenant ops --admin")
    plain = cli.text("token create --tenant blue").strip()
    assert made["token"] not in cli.text("token list") + cli.text("token list --json")
    assert row(cli.text("token list"), "ops")[:3] == [made["id"], "ops", "yes"]
    with closing(Tokens(config.load(cli.site.path))) as tokens:
        assert tokens.authenticate(made["token"])[:3] == (made["id"], "ops", {"admin", "member"})
        assert tokens.authenticate(plain)[1:3] == ("blue", {"member"})
        cli.text("token revoke", made["id"])
        assert tokens.authenticate(made["token"]) is None


def test_audit_and_reconcile_are_silent_for_cron_until_something_disagrees(cli):
    made = cli.json("volume create --size 1")
    assert cli("audit") == cli("reconcile") == (0, "", "")
    assert cli.json("audit") == cli.json("reconcile") == []
    assert "agree" in cli.text("audit", terminal=True)
    cli.site.storage("a").remove(made["backend_name"])
    assert f"capacity volume forget {made['id']}" in cli.text("audit", status=4)
    assert [each["code"] for each in cli.json("audit", status=4)] == ["missing"]


def test_ctrl_c_names_reconcile_which_puts_the_books_right(shell):
    shell.site.start({"claim_lease": 0.5}, a=100).list_pools()
    with shell.site.storage("a").pause("create_volume", "after") as gate, shell.start("volume create --size 1") as run:
        gate.wait_reached(120)
        run.send_signal(signal.SIGINT)
        out, err = run.communicate(timeout=120)
    assert (run.returncode, out, err.strip()) == (130, "", "Interrupted. `capacity reconcile` finishes what had begun.")
    manager = shell.site.manager()
    eventually(lambda: shell("reconcile").status == 0 and not manager.list_work())
    assert shell("audit") == (0, "", "")


@pytest.mark.parametrize(
    ("command", "package", "library", "extra"),
    [("serve", "capacity.api", "falcon", "service"), ("agent", "capacity.agent", "oslo_messaging", "agent")],
)
def test_a_missing_extra_is_named(shell, command, package, library, extra):
    shell.site.write({"transport_url": "fake:/"}, a=1)
    with mock.patch.dict(sys.modules, {library: None}):
        for name in [name for name in sys.modules if name.startswith((package, f"{library}."))]:
            del sys.modules[name]
        assert f"volume-capacity[{extra}]" in shell.error(command, status=2)
    assert not (shell.site.folder / "state").exists()


@pytest.mark.servers
def test_serve_logs_where_it_listens_and_ends_on_sigterm(cli):
    with cli.start("serve --host 127.0.0.1 --port 0") as process:
        try:
            line = next(line for line in process.stderr if "127.0.0.1" in line)
        finally:
            process.terminate()
        out, _ = process.communicate(timeout=120)
    assert "listening" in line
    assert (process.returncode, out) == (0, "")


@pytest.mark.servers
def test_the_agent_logs_at_info_and_ends_on_a_sigterm_to_any_of_its_threads(shell):
    shell.site.write({"transport_url": "fake:/", "host": "one"}, a=1)
    with shell.start("agent") as process:
        try:
            line = next(line for line in process.stderr if "one@a" in line)
            thread = min(int(each) for each in os.listdir(f"/proc/{process.pid}/task") if int(each) != process.pid)
            assert ctypes.CDLL(None).tgkill(process.pid, thread, signal.SIGTERM) == 0
            out, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert " INFO " in line
    assert (process.returncode, out) == (0, "")


def test_a_restore_shows_what_audit_finds(cli):
    cli.text("volume create db --size 1")
    cli.text("token create --tenant blue")
    cli.text("db backup copy.db")
    cli.site.lose_ledger()
    result = cli("db restore copy.db")
    assert (result.status, result.out) == (0, "Restored 1 volume from copy.db.\nThe ledger and the backends agree.\n")
    assert "Left out 1 token" in result.err
    cli.text("volume move db b")
    assert "--replace" in cli.error("db restore copy.db", status=1)
    restored = cli.json("db restore copy.db --replace --keep-tokens", status=4)
    assert (restored["volumes"], restored["tokens"], [each["code"] for each in restored["findings"]]) == (
        1,
        1,
        ["moved"],
    )
