"""Takes secrets out of whatever text leaves this process."""

import base64
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

SECRET_NAME = re.compile(r"(?i)(?!.*(uuid|_file|_path|_conf)$).*(passw|pass$|passphrase|pwd|secret|token|key$|keyring)")
_MAX_CHARS = 1500
_MAX_SECRETS = 10_000
_PATTERNS = [
    # A helper's arguments may hold a password that we never saw.
    (re.compile(r"(?m)^(Command: \S+).*"), r"\1 ..."),
    (re.compile(r"://[^/@\s]+@"), "://***@"),
    (re.compile(r"""(?i)((?:passw\w*|secret|token)["']?\s*[:=]\s*)("[^"]*"|'[^']*'|\S+)"""), r"\1***"),
    (re.compile(r"\b(Basic|Bearer) [\w+/=.-]{8,}"), r"\1 ***"),
]
_configured: set[str] = set()
#: Those that came with a call, the most recently seen last.
_passing: dict[str, None] = {}


def hide(value: object, for_good: bool = False) -> None:
    if isinstance(value, Mapping):
        hide_named(value, for_good)
    elif isinstance(value, list):
        for each in value:
            hide(each, for_good)
    elif isinstance(value, str) and value:
        spellings = (value, repr(value)[1:-1], quote(value, safe=""), base64.b64encode(value.encode()).decode())
        if for_good:
            _configured.update(spellings)
        else:
            _remember(spellings)


def _remember(spellings: Iterable[str]) -> None:
    """Only the oldest make room, since the call that is under way may yet raise an error with any of its own."""
    for spelling in spellings:
        _passing.pop(spelling, None)
        _passing[spelling] = None
    while len(_passing) > _MAX_SECRETS:
        del _passing[next(iter(_passing))]


def hide_named(values: Mapping[str, object], for_good: bool = True) -> None:
    """Those whose names suggest a secret, at any depth."""
    for name, value in values.items():
        if isinstance(value, Mapping) or SECRET_NAME.match(str(name)):
            hide(value, for_good)


def has_option(text: str) -> bool:
    """Whether it holds a secret option. A connector's secrets don't count, since a tenant chooses those."""
    return any(secret in text for secret in _configured)


def masked(text: str) -> str:
    for secret in sorted({*_configured, *_passing}, key=len, reverse=True):
        text = text.replace(secret, "***")
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())[:_MAX_CHARS]
