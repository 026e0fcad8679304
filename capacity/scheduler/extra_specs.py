"""Reads a volume type's extra specs, with Cinder's operators, and matches them against a pool."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from capacity import accounting
from capacity.errors import InvalidRequest
from capacity.model import PoolState
from capacity.scheduler import facts
from capacity.scheduler.expression import COMPARISONS

PROVISIONING = "provisioning:type"
ZONES = "RESKEY:availability_zones"
MULTIATTACH = "multiattach"

_OPERATOR = re.compile(r"(<[a-z-]+>|s?(?:[=!<>]=|[<>])|=|)\s*(.*)", re.DOTALL | re.IGNORECASE)
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def check(specs: Mapping[str, str]) -> None:
    """Raise InvalidRequest for a spec that can never be read."""
    accounting.demands(specs, 0)
    asks_for_thin(specs)
    zones(specs)
    for key, text in specs.items():
        if _path(key):
            _matcher(key, text)


def asks_for_thin(specs: Mapping[str, str]) -> bool | None:
    if PROVISIONING not in specs:
        return None
    kind = specs[PROVISIONING].strip().lower()
    if kind not in ("thin", "thick"):
        raise InvalidRequest(f"extra spec {PROVISIONING} must be thin or thick, not {specs[PROVISIONING]!r}")
    return kind == "thin"


def zones(specs: Mapping[str, str]) -> tuple[str, ...] | None:
    if ZONES not in specs:
        return None
    if not (names := tuple(filter(None, map(str.strip, specs[ZONES].split(","))))):
        raise InvalidRequest(f"extra spec {ZONES} must name at least one zone")
    return names


def allows_multiattach(specs: Mapping[str, str]) -> bool:
    return MULTIATTACH in specs and specs[MULTIATTACH].lower().split() == ["<is>", "true"]


def reads_usage(specs: Mapping[str, str]) -> bool:
    return any(key.removeprefix("capabilities:") in facts.USAGE for key in specs)


def mismatch(pool: PoolState, specs: Mapping[str, str]) -> str | None:
    """The first spec that the pool doesn't meet, with what it has instead."""
    for key, text in sorted(specs.items()):
        if not (path := _path(key)):
            continue
        value = facts.capability(pool, path[0])
        for name in path[1:]:
            value = value.get(name) if isinstance(value, Mapping) else None
        if value is None:
            return f"has no {':'.join(path)}, and the type asks for {text!r}"
        if not any(map(_matcher(key, text), value if isinstance(value, list | tuple) else [value])):
            return f"has {':'.join(path)} = {value!r:.80}, and the type asks for {text!r}"
    return None


def _path(key: str) -> list[str]:
    """The capability that a key names. It is empty for another scope, which is the driver's to read."""
    parts = key.split(":")
    if len(parts) > 1 and parts.pop(0) != "capabilities":
        return []
    if not all(parts):
        raise InvalidRequest(f"extra spec {key!r} names no capability")
    return parts


@lru_cache(maxsize=1024)
def _matcher(key: str, text: str) -> Callable[[Any], bool]:
    match = _OPERATOR.fullmatch(text.strip())
    assert match
    sign, operand = match[1].lower(), match[2]

    def unreadable(why: str) -> InvalidRequest:
        return InvalidRequest(f"extra spec {key} = {text!r} can't be read: {why}")

    if not sign:
        return lambda value: _equal(value, operand)
    if not operand:
        raise unreadable(f"{sign} needs a value after it")
    if sign == "<or>":
        choices = [choice.strip() for choice in re.split("(?i)<or>", operand)]
        return lambda value: any(_equal(value, choice) for choice in choices if choice)
    if sign == "<in>":
        return lambda value: operand in (value if isinstance(value, Mapping) else str(value))
    if sign == "<is>":
        if operand.lower() not in _TRUTHS:
            raise unreadable("<is> takes True or False")
        return lambda value: _TRUTHS.get(str(value).lower()) is _TRUTHS[operand.lower()]
    if sign.startswith("s"):
        return lambda value: COMPARISONS[sign[1:]](str(value), operand)
    if (compare := COMPARISONS.get(">=" if sign == "=" else sign)) is None:
        raise unreadable(f"there is no operator {sign}; there are <in>, <is> and <or>")
    if (bound := facts.number(operand)) is None:
        raise unreadable(f"{sign} compares numbers; s== and its like compare text")
    return lambda value: (found := facts.number(value)) is not None and compare(found, bound)


def _equal(value: Any, text: str) -> bool:
    if isinstance(value, str):
        return value == text
    return (found := facts.number(value)) is not None and found == facts.number(text)
