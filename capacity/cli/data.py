"""Results as JSON, under their Python attribute names."""

import dataclasses
import json
import os
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, TextIO


def write(value: object, stream: TextIO) -> None:
    # In ASCII, so that it suits any locale and holds no control character.
    stream.write(json.dumps(value, default=_plain, indent=2 if stream.isatty() else None) + "\n")


def attributes(record: object) -> dict[str, Any]:
    """A dataclass's fields and properties."""
    kind: type = type(record)
    return {name: getattr(record, name) for name in _names(kind)}


@cache
def _names(kind: type) -> list[str]:
    properties = [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
    return [field.name for field in dataclasses.fields(kind)] + properties


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return attributes(value)
