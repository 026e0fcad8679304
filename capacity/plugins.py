"""Finds drivers, filters, weighers and collectors by entry point name or dotted class path."""

import difflib
import pkgutil
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import TypeVar

from stevedore import DriverManager
from stevedore.exception import NoMatches

from capacity.errors import ConfigError, describe

T = TypeVar("T")


class UnknownPlugin(ConfigError):
    """Nothing is installed under that name, as opposed to a plugin that fails to import."""


def names(group: str) -> list[str]:
    """What is installed in an entry point group, without importing any of it."""
    return sorted(entry_points(group=group).names)


def nearest(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: its likeliest spelling, if there is one."""
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[close[0]]}?" if close else ""


def load(group: str, name: str, base: type[T]) -> type[T]:
    """Import one plugin class, and no other of its group."""
    kind = group.removeprefix("capacity.").removesuffix("s")
    try:
        found: object = pkgutil.resolve_name(name) if "." in name else DriverManager(group, name).driver
    except NoMatches:
        known = names(group)
        hint = nearest(name, known) or f"; installed are {', '.join(known)}"
        raise UnknownPlugin(f"unknown {kind} {name!r}{hint}") from None
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{kind} {name!r} can't be imported: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{kind} {name!r} is not a subclass of {base.__name__}")
    return found
