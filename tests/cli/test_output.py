"""What holds for all that any command prints."""

import os
import socket

import mock
import pytest
from rich.cells import cell_len

from tests.cli.shell import uncoloured

MARKUP = "[red]x[/] :smile: [/nothing] {0}"


@pytest.mark.parametrize("terminal", [False, True])
def test_markup_is_text_and_control_characters_are_escaped(cli, terminal):
    name, escaped = "a\x1b[2J\r\n\x9b\u202eb", r"a\x1b[2J\r\n\x9b\u202eb"
    for given, shown in ((MARKUP, MARKUP), (name, escaped)):
        results = [
            cli("volume create --size 1 --metadata", f"{given}={given}", given, terminal=terminal),
            cli("volume attach", given, given, terminal=terminal),
            cli("volume show", given, terminal=terminal),
            cli("volume list", terminal=terminal),
            cli("volume delete", given, terminal=terminal),
            cli("--debug volume delete", given, terminal=terminal),
        ]
        for result in results:
            text = uncoloured(result.out + result.err)
            assert shown in " ".join(text.split())
            assert text.replace("\n", "").isprintable()
        assert cli.json("volume show", given)["name"] == given


@pytest.mark.parametrize("terminal", [False, True])
def test_ids_and_names_are_never_cut(cli, terminal):
    name = "long-" * 50
    made = cli.json("volume create --size 1", name)
    for line in ("volume list", f"volume show {name}", f"volume move {name}"):
        shown = cli.text(line, terminal=terminal)
        assert made["id"] in shown
        assert name in shown


def test_a_pipe_gets_one_line_for_each_row(cli):
    cli.text("volume create --size 1", "long name " * 20)
    assert len(cli.text("volume list").splitlines()) == 2


def test_all_fits_a_terminal_of_80_columns(cli):
    cli.text("volume create --size 60 --tenant a-long-tenant --description", "\u65e5\u672c " * 40, "postgres-primary")
    decision = cli.json("trace list")[0]["id"]
    lines = ["volume list", "volume show postgres-primary", "pool list", "pool show a", "explain --size 70"]
    for line in (*lines, "trace list", f"trace show {decision}", "rebalance plan", "pool drain a", "driver list"):
        result = cli(line, terminal=True)
        assert 0 < max(map(cell_len, uncoloured(result.out + result.err).splitlines())) <= 80, line


def test_wide_characters_keep_columns_straight(cli):
    for name in ("\u65e5\u672c\u8a9e", "abc"):
        cli.text("volume create --size 1", name)
    assert len({cell_len(line) for line in cli.text("volume list").splitlines()[1:]}) == 1


def test_no_color_is_honoured(cli, monkeypatch):
    assert "\x1b[32mup" in cli.text("pool list", terminal=True)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli.text("pool list", terminal=True)


def test_an_ascii_locale_gets_escapes(cli):
    cli.text("volume create --size 1 caf\u00e9")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = cli.process("volume list", env=ascii_only)
    assert (result.status, result.err) == (0, "")
    assert r"caf\xe9" in result.out


def test_a_closed_pipe_is_quiet(cli):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        assert cli.process("pool list", stdout=pipe) == (1, None, "")


def test_a_closed_stdout_fails_nothing(cli):
    assert cli.process("pool list", preexec_fn=lambda: os.close(1)) == (0, "", "")


def test_a_full_disk_under_the_output_is_one_line(cli):
    with open("/dev/full", "w") as full:
        result = cli.process("pool list", stdout=full, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "No space left" in result.err


def test_only_debug_shows_logs_and_tracebacks(cli):
    with mock.patch("capacity.manager.VolumeManager.list_pools", side_effect=KeyError("oops")):
        assert "KeyError: 'oops'" in cli.error("pool list", status=1)
        assert "Traceback" in cli("--debug pool list").err
    assert "DEBUG" in cli("--debug pool list --json").err


def test_a_drivers_password_stays_out_of_the_logs(shell):
    shell.site.write(a={"volume_driver": "tests.cli.drivers.Indiscreet", "password": "sesame-42"})
    result = shell("--debug volume create --size 1")
    assert "RuntimeError: login with *** refused \\x1b[2J" in result.err
    assert "sesame" not in result.out + result.err


def test_the_databases_password_stays_out_of_errors_and_logs(shell):
    # Bound but not listening, so that the connection is refused.
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        shell.site.url = f"postgresql://me:open%2Fsesame@127.0.0.1:{ours.getsockname()[1]}/books"
        shell.site.write(a=1)
        failure = RuntimeError(f"{shell.site.url} means open/sesame")
        with mock.patch("capacity.ledger.migrate.open_ledger", side_effect=failure):
            unexpected = shell("--debug pool list")
        for result in (unexpected, shell("--debug pool list")):
            assert result.status == 1
            assert "127.0.0.1" in result.err
            assert "sesame" not in result.out + result.err
