"""`capacity agent`"""

from collections.abc import Sequence
from importlib import import_module

import click

from capacity import wording
from capacity.cli import formats, params
from capacity.cli.screen import Screen
from capacity.cli.session import Group, Session, common_options
from capacity.extras import needing
from capacity.model import Agent
from capacity.units import show_age


@click.group(cls=Group, invoke_without_command=True, params=common_options(hidden=True))
@click.pass_context
def agent(context: click.Context) -> None:
    """Serve this host's backends, or list and retire agents.

    With no command, it serves them to managers on other hosts, logs to stderr, and runs until SIGTERM or Ctrl-C.
    """
    if context.invoked_subcommand:
        return
    session: Session = context.obj
    session.logs.start(debug=session.debug, service=True)
    with needing("agent"):
        import_module("oslo_messaging")
    from capacity.agent import run

    run(session.config)


@agent.command("list")
def list_(session: Session) -> None:
    """List the agents, with their machines, versions and heartbeats."""
    session.show(session.manager.list_agents(), _table)


@agent.command()
@click.argument("name", metavar="HOST", type=params.NAME)
def forget(session: Session, name: str) -> None:
    """Retire a host's agents, or one by its id.

    Stop it and forget its pools first. It comes back if it is started again.
    """
    ids = session.manager.forget_agent(name)
    session.show({"ids": ids}, f"Forgot {wording.count(len(ids), 'agent')}: {', '.join(ids)}.")


def _table(screen: Screen, agents: Sequence[Agent]) -> None:
    if not agents:
        screen.say("No agents.")
        return
    rows = [
        (
            *(each.id, each.host, each.machine, formats.state(each.state), each.version),
            *(show_age(each.heartbeat_age_s), ", ".join(each.backends)),
        )
        for each in agents
    ]
    notes = ("; ".join(filter(None, [it.reason, *map(": ".join, it.faults.items())])) for it in agents)
    screen.table(("ID", "HOST", "MACHINE", "STATE", "VERSION", ">HEARTBEAT", "BACKENDS"), rows, dict(enumerate(notes)))
