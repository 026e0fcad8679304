"""What every command has: the common options, the configuration, the manager and the two streams."""

import gc
import logging
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import click

from capacity import imports
from capacity.cli import data
from capacity.cli.logs import Logs
from capacity.cli.screen import Screen, Styled

if TYPE_CHECKING:
    from capacity.config import Config
    from capacity.manager import VolumeManager

LOG = logging.getLogger(__name__)

T = TypeVar("T")

# Fewer than for a command, since a service's garbage adds up.
_SERVICE_OBJECTS_PER_COLLECTION = 2000


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_ROOM = 3
    DISAGREEMENT = 4
    INTERRUPTED = 130


class Session:
    """Nothing is read or opened until a command asks for it, which it does once its input is checked."""

    def __init__(self) -> None:
        self.config_file: str | None = None
        self.debug = False
        self.json = False
        self.out = Screen(sys.stdout)
        self.err = Screen(sys.stderr)
        self.logs = Logs()

    @cached_property
    def config(self) -> "Config":
        return self.load(self.config_file)

    def load(self, path: str | None) -> "Config":
        with imports.deferring(*imports.UNUSED_BY_OSLO_CONFIG):
            from capacity.config import load

        config = load(path)
        self.logs.hide_secrets_of(config)
        LOG.debug("read %s, with the backends %s", config.path, ", ".join(config.backends))
        return config

    @cached_property
    def manager(self) -> "VolumeManager":
        from capacity.manager import VolumeManager

        return click.get_current_context().with_resource(VolumeManager(self.config))

    def show(self, value: T, view: Callable[[Screen, T], None] | str) -> None:
        """Print a command's result: as JSON if that was asked for, or else through its view or as a sentence."""
        if self.json:
            data.write(value, sys.stdout)
        elif isinstance(view, str):
            self.out.say(view)
        else:
            view(self.out, value)
        # A closed pipe must show itself now, and not as the interpreter exits.
        sys.stdout.flush()

    def complain(self, message: str) -> None:
        self.err.say(Styled("error: ", "bold red"), message)

    def close(self) -> None:
        self.logs.close()


def _keep(context: click.Context, option: click.Parameter, value: object) -> None:
    if value not in (None, False):
        setattr(context.obj, str(option.name), value)


def _setting(name: str, **details: Any) -> click.Option:
    return click.Option([name], expose_value=False, callback=_keep, **details)


def common_options(hidden: bool) -> list[click.Parameter]:
    places = "The default is the first capacity.conf in ~/.capacity, ~, /etc/capacity and /etc."
    return [
        _setting("--config-file", metavar="FILE", hidden=hidden, help=f"The configuration. {places}"),
        _setting("--debug", is_flag=True, hidden=hidden, help="Show logs on stderr."),
    ]


class Command(click.Command):
    """Its function gets the session first, and may return an exit status."""

    def __init__(self, *args: Any, service: bool = False, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._service = service
        self.params += common_options(hidden=True)
        if not service:
            self.params.append(_setting("--json", is_flag=True, help="Print the result as one JSON value."))

    def invoke(self, ctx: click.Context) -> Any:
        assert self.callback
        if self._service:
            gc.set_threshold(_SERVICE_OBJECTS_PER_COLLECTION)
        ctx.obj.logs.start(debug=ctx.obj.debug, service=self._service)
        return ctx.invoke(self.callback, ctx.obj, **ctx.params)


class Group(click.Group):
    command_class = Command
