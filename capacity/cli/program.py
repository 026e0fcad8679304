"""The tree of commands, and how a run ends."""

import logging
from collections.abc import Sequence
from contextlib import closing

import click

from capacity import errors
from capacity.cli import (
    admin,
    agents,
    catalog,
    explain,
    ledger,
    live_moves,
    moves,
    pools,
    recovery,
    services,
    snapshots,
    traces,
    volumes,
)
from capacity.cli.session import Exit, Group, Session, common_options

LOG = logging.getLogger(__name__)

MAX_REFUSING_POOLS = 20
_MAX_USAGE_ERROR_CHARS = 1000

# The first that matches counts. A create that a driver rejected is both of the first two, and has left a record.
_STATUSES = (
    (errors.CreateFailed | errors.AgentDown, Exit.FAILED),
    (errors.InvalidRequest | errors.ConfigError, Exit.BAD_INPUT),
    (errors.NoValidPool | errors.QuotaExceeded, Exit.NO_ROOM),
)

root = Group(
    "capacity",
    help="Places volumes on storage backends and keeps the books right. Start with `capacity init`.",
    epilog="Exit status: 0 done, 1 failed, 2 bad usage or configuration, 3 no room, 4 a disagreement was found.",
    params=common_options(hidden=False),
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        *(admin.init, admin.config, admin.driver, ledger.db, admin.token),
        *(volumes.volume, snapshots.snapshot, live_moves.move, pools.pool, catalog.type_, catalog.quota),
        *(explain.explain, traces.trace, moves.rebalance, recovery.audit, recovery.reconcile),
        *(services.serve, agents.agent),
    ],
)
click.version_option(package_name="volume-capacity", message="%(prog)s %(version)s")(root)


def run(args: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    with closing(Session()) as session:
        try:
            return int(root.main(args, "capacity", standalone_mode=False, obj=session) or Exit.DONE)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return Exit.BAD_INPUT
        except click.UsageError as error:
            session.complain(_usage(error))
            return Exit.BAD_INPUT
        except (click.Abort, KeyboardInterrupt):
            session.err.say("Interrupted. `capacity reconcile` finishes what had begun.")
            return Exit.INTERRUPTED
        except errors.CapacityError as error:
            _report(session, error)
            return next((status for kind, status in _STATUSES if isinstance(error, kind)), Exit.FAILED)
        except Exception as error:
            LOG.debug("the command failed", exc_info=True)
            session.complain(f"{session.logs.masked(errors.describe(error))} (--debug shows where)")
            return Exit.FAILED


def _usage(error: click.UsageError) -> str:
    message = error.format_message()[:_MAX_USAGE_ERROR_CHARS]
    if type(error) is click.BadParameter or getattr(error, "possibilities", None) or error.ctx is None:
        return message
    return f"{message} See `{error.ctx.command_path} --help`."


def _report(session: Session, error: errors.CapacityError) -> None:
    # What lies behind an error in the configuration may quote a password that is not yet known to be one.
    LOG.debug("the command ended with %s", error.code, exc_info=not isinstance(error, errors.ConfigError))
    if isinstance(error, errors.NoValidPool) and error.verdicts:
        reasons = [f"{verdict.pool}: {verdict.reason}" for verdict in error.verdicts]
        session.complain(str(error).partition(f": {reasons[0]}")[0])
        session.err.some(reasons, MAX_REFUSING_POOLS, "and {} more pools; `capacity explain --json` has them all")
        if error.hint:
            session.err.say(f"To make it fit, {error.hint}.")
        return
    start = "over quota: " if isinstance(error, errors.QuotaExceeded) else ""
    session.complain(start + (str(error) or error.code))
    if isinstance(error, errors.CreateFailed):
        noun = "snapshot" if str(error).startswith("snapshot") else "volume"
        session.err.say(f"It stays on record, in error, until `capacity {noun} delete {error.volume_id}`.")
