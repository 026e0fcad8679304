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


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: its likeliest spelling, if there is one."""
    return f"; did you mean {found}?" if (found := meant(word, known)) else ""


def meant(word: str, known: Iterable[str]) -> str | None:
    spellings = {each.lower(): each for each in known}
    likely = difflib.get_close_matches(word.lower(), spellings, cutoff=0.7)
    return next((spellings[each] for each in likely if _is_slip(word.lower(), each)), None)


def _is_slip(typed: str, known: str) -> bool:
    """Cut short, run on, or a few letters off. Long names that merely share a word are alike too, but no slip."""
    longest = max(len(typed), len(known))
    shared = sum(block.size for block in difflib.SequenceMatcher(None, typed, known).get_matching_blocks())
    return typed.startswith(known) or known.startswith(typed) or longest - shared <= 2 + longest // 20


def load(group: str, name: str, base: type[T]) -> type[T]:
    """Import one plugin class, and no other of its group."""
    kind = group.removeprefix("capacity.").removesuffix("s")
    try:
        found: object = pkgutil.resolve_name(name) if "." in name else DriverManager(group, name).driver
    except NoMatches:
        known = names(group)
        hint = did_you_mean(name, known) or f"; installed are {', '.join(known)}"
        raise UnknownPlugin(f"unknown {kind} {name!r}{hint}") from None
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{kind} {name!r} can't be imported: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{kind} {name!r} is not a subclass of {base.__name__}")
    return found
