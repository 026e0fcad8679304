"""Checks of the plain values that callers give. Each returns the value, or raises InvalidRequest."""

import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from capacity.errors import InvalidRequest

MAX_NAME_CHARS = 255
MAX_VALUE_CHARS = 1024
MAX_TENANT_BYTES = 90
MAX_METADATA_KEYS = 128
MAX_LISTED = 1000
DEFAULT_TENANT = "default"

# No database stores these.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def text(what: str, value: object, longest: int = MAX_NAME_CHARS, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be text, not {value!r:.40}")
    if _UNSTORABLE.search(value):
        raise InvalidRequest(f"{what} must be Unicode text without NUL characters, not {value!r:.40}")
    if len(value) > longest or not (value or may_be_empty):
        raise InvalidRequest(f"{what} must have {0 if may_be_empty else 1} to {longest} characters")
    return value


def label(what: str, value: object) -> str:
    """A name that is matched exactly, where MySQL would overlook a space at the end."""
    name = text(what, value)
    if not name.isprintable() or name != name.strip():
        raise InvalidRequest(f"{what} must be printable, with no space at either end, not {name!r}")
    return name


def tenant(value: object) -> str:
    name = label("a tenant", value)
    if len(name.encode()) > MAX_TENANT_BYTES:
        raise InvalidRequest(f"a tenant's name can have at most {MAX_TENANT_BYTES} bytes")
    return name


def optional(what: str, value: object, longest: int = MAX_NAME_CHARS) -> str | None:
    """Empty text is none."""
    return None if value is None or value == "" else text(what, value, longest)


def scope(value: object) -> str | None:
    """The tenant whose records a call may see. None is all, but empty text never is."""
    return None if value is None else tenant(value)


def reference(what: str, value: object) -> str:
    """An id or name, given as such or as the record itself."""
    found = getattr(value, "id", value)
    return text(what, str(found) if isinstance(found, uuid.UUID) else found)


def references(what: str, values: object) -> tuple[str, ...]:
    """None, one, or a list."""
    if values is None:
        return ()
    listed = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping) else [values]
    )
    if len(listed) > MAX_LISTED:
        raise InvalidRequest(f"{what} can list at most {MAX_LISTED}")
    return tuple(dict.fromkeys(reference(f"each of {what}", value) for value in listed))


def volume_id(value: object) -> str:
    try:
        return str(uuid.UUID(str(value)))
    except ValueError:
        raise InvalidRequest(f"a volume id must be a UUID, not {value!r:.60}") from None


def pairs(what: str, values: object, removals: bool = False) -> dict[str, Any]:
    """Metadata or extra specs. With `removals`, a value may be None."""
    if values is None:
        return {}
    if not isinstance(values, Mapping) or len(values) > MAX_METADATA_KEYS * (1 + removals):
        raise InvalidRequest(f"{what} must be a mapping of at most {MAX_METADATA_KEYS} keys")
    return {
        text(f"a key of {what}", key): None
        if value is None and removals
        else text(f"a value of {what}", value, MAX_VALUE_CHARS, may_be_empty=True)
        for key, value in values.items()
    }


def flag(what: str, value: object) -> bool:
    """Text like "no" would count as true."""
    if not isinstance(value, bool):
        raise InvalidRequest(f"{what} must be True or False, not {value!r:.40}")
    return value


def whole(what: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise InvalidRequest(f"{what} must be a whole number from {least} to {most}, not {value!r:.40}")
    return value


def sort_order(text: str, keys: Collection[str]) -> list[tuple[str, bool]]:
    """Each key, and whether it descends, from a text like "size:desc,name"."""
    found: dict[str, bool] = {}
    for key, _, direction in (each.strip().partition(":") for each in text.split(",")):
        if key not in keys or direction not in ("", "asc", "desc"):
            raise InvalidRequest(f"a list is sorted by {', '.join(keys)}, each asc or desc, not by {text!r:.60}")
        found.setdefault(key, direction == "desc")
    return list(found.items())
