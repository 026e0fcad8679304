"""What the ledger can store as a name, whether a caller typed it or a backend listed it."""

import re

from capacity.errors import InvalidRequest

MAX_NAME_CHARS = 255
MAX_TENANT_BYTES = 90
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
