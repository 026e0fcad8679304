"""Start-up, and that the commands are the ones that the docs and messages name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from capacity.cli.program import root

TOP = Path(__file__).parents[2]


def _commands(command=root, path=""):
    yield path.strip(), command
    for name, each in getattr(command, "commands", {}).items():
        yield from _commands(each, f"{path} {name}")


COMMANDS = dict(_commands())


def _imported(lines):
    """The top-level packages that a new process has once it has run these."""
    code = (
        "import sys; from capacity.cli.program import run\n"
        "assert not any(run(line.split()) for line in sys.argv[1:])\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code, *lines], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()}


def test_help_imports_nothing_heavy(shell):
    imported = _imported([f"{path} --help" for path in COMMANDS] + ["--version"])
    assert "click" in imported
    assert not imported & {"sqlalchemy", "oslo_config", "stevedore", "rich"}


def test_pool_list_imports_only_what_it_needs(shell):
    shell.text("init")
    shell.text("db upgrade")
    imported = _imported(["pool list", "pool list --json"])
    assert "sqlalchemy" in imported
    assert not imported & {"numpy", "taskflow", "alembic", "lark", "rich"}


def test_every_command_and_option_is_in_the_manual():
    manual = (TOP / "docs/commands.md").read_text()
    for path, command in COMMANDS.items():
        assert isinstance(command, click.Group) or f"`{path}" in manual
        for option in (each for each in command.params if isinstance(each, click.Option)):
            assert option.help
            assert re.search(rf"{option.opts[0]}(?![\w-])", manual), (path, option.opts)


def test_every_command_that_a_doc_or_message_names_exists():
    patterns = ("README.md", "docs/*.md", "capacity/**/*.py", "flows/*.py", "drivers/*.py", "examples/*.sh")
    text = "\n".join(path.read_text() for pattern in patterns for path in TOP.glob(pattern))
    named = re.findall(r"(?:`|\$ |run )capacity ([a-z][^`\n|#]*)", text)
    assert len(named) > 20
    for line in named:
        words, command = line.split(), root
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        options = {"--help", *(name for each in command.params for name in each.opts)}
        assert set(re.findall(r"--[a-z-]+", line)) <= options, line


@pytest.mark.slow
def test_the_demo_refuses_then_fits_and_leaves_nothing(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    done = subprocess.run([TOP / "examples/demo.sh"], env=environment, capture_output=True, text=True, check=True)
    assert re.findall(r"(Created|Deleted) (\w+) .* on (\w+)", done.stdout) == [
        ("Created", "logs", "bulk"),
        ("Created", "db", "fast"),
        ("Deleted", "logs", "bulk"),
        ("Created", "cache", "bulk"),
        ("Created", "notes", "bulk"),
        ("Created", "snapshot", "bulk"),
    ]
    assert re.search(r"a failed upgrade.*Reverted notes.*before the upgrade", done.stdout, re.S)
    assert "fast: needs 0.125 GB, has room for 0.0625" in done.stdout
    assert list(tmp_path.iterdir()) == []
