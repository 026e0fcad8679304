"""`capacity init`, `config`, `driver` and `token`"""

import math
import re
import shlex
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from capacity.cli import formats, params, services
from capacity.cli.screen import Screen, Styled
from capacity.cli.session import Command, Exit, Group, Session
from capacity.model import Token

if TYPE_CHECKING:
    from capacity.auth.tokens import Tokens
    from capacity.manager.admin import DriverInfo
    from capacity.testing.conformance import CheckResult

config = Group("config", help="Check the configuration.")
driver = Group("driver", help="List the installed drivers, or test a backend's.")
token = Group("token", help="Manage the tokens that `capacity serve` accepts.")

_HOME = "~/.capacity"


@click.command(cls=Command)
@click.argument("folder", metavar="[DIR]", type=params.PATH, required=False)
def init(session: Session, folder: Path | None) -> None:
    """Write a working configuration with two small pools.

    It goes into DIR, or ~/.capacity, where every command finds it. Nothing is overwritten.
    """
    from capacity.config import starter

    if folder is None and session.config_file is not None:
        raise click.UsageError("init takes a folder, not --config-file: it writes DIR/capacity.conf.")
    path = starter.init(folder or _HOME)
    found_unasked = folder is None or path.parent == Path(_HOME).expanduser()
    program = "capacity" if found_unasked else f"capacity --config-file {shlex.quote(str(path))}"

    def view(screen: Screen, _: object) -> None:
        screen.say(f"Wrote {path}, with the pools fast and bulk in folders beside it.")
        screen.heading("Next")
        for words in ("volume create first --size 100M", "pool list"):
            screen.verbatim(f"  {program} {words}")

    session.show({"path": path}, view)


@config.command("check")
def check_config(session: Session) -> Exit:
    """Check every option, rule, plugin and driver.

    It makes and changes nothing.
    """
    from capacity.config import inspect
    from capacity.manager import admin

    read, problems = inspect(session.config_file)
    problems.sort(key=_line)
    path = read.path if read else None
    if read:
        session.logs.hide_secrets_of(read)
        problems += admin.check_config(read) + services.check(read)
    for problem in problems:
        session.complain(problem)
    if session.json or not problems:
        session.show({"path": path, "problems": problems}, f"{path} has no problems.")
    return Exit.BAD_INPUT if problems else Exit.DONE


def _line(problem: str) -> float:
    """A problem's line number. They are sorted by it, so that they can be mended from the top of the file down."""
    return int(found[1]) if (found := re.search(r", line (\d+): ", problem)) else math.inf


@driver.command("list")
def list_drivers(session: Session) -> None:
    """List the installed drivers and their options."""
    from capacity.manager import admin

    session.show(admin.list_drivers(), _drivers)


@driver.command("check")
@click.argument("backend", type=params.NAME)
def check_driver(session: Session, backend: str) -> Exit:
    """Run the conformance checks on a configured backend.

    They make small volumes of their own, named check-..., and remove them.
    """
    from capacity.manager import admin
    from capacity.testing.conformance import run_checks
    from capacity.testing.hooks import Hooks

    # The checks' volumes are not in the ledger, so nothing else would remove them. These signals are therefore
    # handled like Ctrl-C, which lets the checks clean up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Unless it is ignored, as under nohup.
        if signal.getsignal(number) is not signal.SIG_IGN:
            before = signal.signal(number, signal.default_int_handler)
            click.get_current_context().call_on_close(partial(signal.signal, number, before))
    with admin.checked_driver(session.config, backend) as (checked, neighbours):
        results = run_checks(checked, hooks=Hooks(neighbours=neighbours))
    results = [replace(each, message=session.logs.masked(each.message)) for each in results]
    session.show(results, _checks)
    return Exit.FAILED if any(each.status == "failed" for each in results) else Exit.DONE


@token.command()
@click.option("--tenant", type=params.TENANT, required=True, help="The tenant that it acts as.")
@click.option("--admin", is_flag=True, help="Also let it see pools, traces, metrics and all tenants.")
def create(session: Session, tenant: str, admin: bool) -> None:
    """Make a token, and print it this once."""
    made = _tokens(session).create(tenant, admin)
    session.show(made, str(made.token))
    if not session.json:
        session.err.say(f"It can't be shown again. Its id is {made.id}.")


@token.command("list")
def list_tokens(session: Session) -> None:
    """List the tokens, without their secrets."""
    session.show(_tokens(session).list(), _token_table)


@token.command()
@click.argument("token_id", metavar="ID", type=params.NAME)
def revoke(session: Session, token_id: str) -> None:
    """Revoke a token, by the id that `token list` shows."""
    _tokens(session).revoke(token_id)
    session.show({"id": token_id}, f"Revoked {token_id}.")


def _tokens(session: Session) -> "Tokens":
    from capacity.auth.tokens import Tokens

    return click.get_current_context().with_resource(closing(Tokens(session.config)))


def _token_table(screen: Screen, tokens: Sequence[Token]) -> None:
    if not tokens:
        screen.say("No tokens.")
        return
    rows = [(each.id, each.tenant, "yes" if each.admin else "no", formats.when(each.created_at)) for each in tokens]
    screen.table(("ID", "TENANT", "ADMIN", "CREATED"), rows)


def _drivers(screen: Screen, drivers: Sequence["DriverInfo"]) -> None:
    screen.fields(
        (
            each.name,
            Styled(each.error, "red")
            if each.error
            else [*filter(None, [each.description]), f"Options: {', '.join(each.options) or 'none'}"],
        )
        for each in drivers
    )


def _checks(screen: Screen, results: Sequence["CheckResult"]) -> None:
    words = ["NOT CHECKED" if each.unchecked else each.status for each in results]
    names = [f"{each.pool}: {each.name}" if each.pool else each.name for each in results]
    rows = [(formats.state(word), name) for word, name in zip(words, names, strict=True)]
    screen.table(("RESULT", "CHECK"), rows, dict(enumerate(each.message for each in results)))
    counts = Counter(words)
    screen.say(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    if unchecked := counts["NOT CHECKED"]:
        screen.say(Styled(f"NOT CHECKED: {unchecked} more. A fault there would have gone unseen.", "red"))
