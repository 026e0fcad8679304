"""The option types that oslo.config lacks. Each also accepts a value that it has converted before.

The base classes take no type argument before oslo.config 10.8.
"""

import json
import re
from fractions import Fraction
from typing import Any

import orjson
from oslo_config import types

MAX_NAME_CHARS = 100
MAX_MULTIPLIER = 1e9

# Bounded, because Fraction("1e999999999") would compute the power.
_DECIMAL = re.compile(r"[+-]?([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})([eE][+-]?[0-9]{1,2})?")
# `#` and `@` join the parts of a pool's name, and the others make globs and lists of them.
_NOT_IN_NAMES = re.compile(r"[#@*?\[\],]")
_WEIGHER = re.compile(r"(?P<name>[^\W\d][\w-]*(?:\.[\w.]+(?::[^\W\d]\w*)?)?)(?:\s*:\s*(?P<multiplier>.*))?")


def check_number(text: str) -> None:
    """Refuse all but a plain decimal number, and say what to write."""
    if _DECIMAL.fullmatch(text):
        return
    if text.lower() == "auto":
        raise ValueError("'auto' is not supported: give a number")
    if re.fullmatch(r"[0-9.]+\s*%", text):
        raise ValueError(f"{text!r:.40} is not a number: leave out the % sign")
    if re.fullmatch(r"[0-9.,]*,[0-9.]+", text):
        raise ValueError(f"{text!r:.40} is not a number: write decimals with a point (1.5), and no other separator")
    raise ValueError(f"{text!r:.40} is not a number: write digits with no unit, like 10 or 1.5")


def check_name(name: str) -> str:
    """A backend's or a host's name."""
    if found := _NOT_IN_NAMES.search(name):
        raise ValueError(f"a name can't hold {found[0]!r}")
    if len(name) > MAX_NAME_CHARS:
        raise ValueError(f"a name can have at most {MAX_NAME_CHARS} characters")
    return name


class Name(types.String):
    def __call__(self, value: Any) -> str:
        return check_name(super().__call__(value))


class Rule(types.String):
    """An expression. The scheduler parses it."""


class Exact(types.ConfigType):  # type: ignore[type-arg]
    """A decimal number, read without rounding."""

    def __init__(self, min: int, max: int) -> None:
        super().__init__(type_name="decimal value")
        self.min = min
        self.max = max

    def __call__(self, value: Any) -> Fraction:
        if not isinstance(value, Fraction):
            check_number(str(value))
            value = Fraction(str(value))
        if not self.min <= value <= self.max:
            raise ValueError(f"must be from {self.min} to {self.max}")
        return Fraction(value)

    def _formatter(self, value: Any) -> str:
        return str(value)


class Words(types.List):
    """A list without empty or repeated items."""

    def __call__(self, value: Any) -> list[str]:
        items = (item.strip("\"'") for item in super().__call__(value))
        words = list(dict.fromkeys(filter(None, items)))
        if not words or any("\n" in word or ";" in word for word in words):
            raise ValueError("write the items with commas between them")
        if any(word[0] in "[(" and word.count("[") != word.count("]") for word in words):
            raise ValueError("write the items without brackets around them")
        return words


def split_weigher(text: str) -> tuple[str, float | None]:
    """The name and the multiplier in `Name` or `Name:multiplier`."""
    match = _WEIGHER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r:.60} is not a weigher: write Name or Name:multiplier, like CapacityWeigher:1.5")
    if match["multiplier"] is None:
        return match["name"], None
    check_number(match["multiplier"])
    if abs(multiplier := float(match["multiplier"])) > MAX_MULTIPLIER:
        raise ValueError(f"a multiplier must be from {-MAX_MULTIPLIER:g} to {MAX_MULTIPLIER:g}")
    return match["name"], multiplier


class Weighers(Words):
    def __call__(self, value: Any) -> list[str]:
        words = super().__call__(value)
        if len({split_weigher(word)[0] for word in words}) < len(words):
            raise ValueError("a weigher is listed twice")
        return words


class JsonObject(types.ConfigType):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__(type_name="JSON object")

    def __call__(self, value: Any) -> dict[str, Any]:
        hint = 'write a JSON object, like {"tier": "gold"}'
        try:
            found = value if isinstance(value, dict) else json.loads(value, object_pairs_hook=_without_repeats)
            # The ledger and the trace must be able to write it: no NaN, huge integer or deep nesting.
            json.dumps(found, allow_nan=False)
            orjson.dumps(found)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{hint} ({error})") from None
        if not isinstance(found, dict):
            raise ValueError(hint)
        return found

    def _formatter(self, value: Any) -> str:
        return json.dumps(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


class Shard(types.ConfigType):  # type: ignore[type-arg]
    """`2/4`, read as (1, 4)."""

    def __init__(self) -> None:
        super().__init__(type_name="string value")

    def __call__(self, value: Any) -> tuple[int, int]:
        if isinstance(value, tuple):
            return value
        match = re.fullmatch(r"([0-9]{1,4})\s*/\s*([0-9]{1,4})", value)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError("write it like 2/4, for the second of four shares")
        return int(match[1]) - 1, int(match[2])

    def _formatter(self, value: Any) -> str:
        return str(value)


class Ports(types.ConfigType):  # type: ignore[type-arg]
    """`49152-49215`, or one port."""

    def __init__(self) -> None:
        super().__init__(type_name="port range")

    def __call__(self, value: Any) -> range:
        if isinstance(value, range):
            return value
        match = re.fullmatch(r"([0-9]{1,5})(?:\s*[-:\u2013]\s*([0-9]{1,5}))?", value)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
            raise ValueError("write it like 49152-49215, with the lower port first")
        return range(int(match[1]), int(match[2] or match[1]) + 1)

    def _formatter(self, value: Any) -> str:
        return str(value)
