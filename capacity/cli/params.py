"""Arguments and options. Each is checked as it is read, so bad input never gets as far as the ledger."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from capacity import units
from capacity.errors import InvalidRequest
from capacity.model import checks

F = TypeVar("F", bound=Callable[..., Any])
Pairs = tuple[tuple[str, str], ...]

_AGO = re.compile(r"([0-9]{1,6})([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NO_LIMIT = ("none", "unlimited", "-1")
_MAX_COUNT = 10**9


class Checked(click.ParamType):  # type: ignore[type-arg]  # Older versions of click take none.
    def __init__(self, name: str, read: Callable[[str], object]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value)
        except InvalidRequest as error:
            self.fail(str(error), param, ctx)


def _size_gb(text: str) -> float:
    size_gb = units.parse_gb(text)
    if not size_gb:
        raise InvalidRequest("a size must be above 0")
    return size_gb


def _volume_gb(text: str) -> float:
    return units.to_gb(units.volume_bytes(_size_gb(text)))


def _rate_mb(text: str) -> float:
    try:
        return _size_gb(f"{text}M" if text[-1:].isdigit() else text) * units.GIB / units.MIB
    except InvalidRequest:
        raise InvalidRequest(f"{text!r:.40} is not a rate above 0: write it like 50 (MB a second) or 1G") from None


def _quota_gb(text: str) -> float:
    if text.lower() in _NO_LIMIT:
        return -1
    if (size_gb := units.parse_gb(text)) * units.GIB > units.MAX_POOL_BYTES:
        raise InvalidRequest(f"a quota can be at most {units.show_gb(units.MAX_POOL_BYTES)} GB; `none` lifts it")
    return size_gb


def _quota_count(text: str) -> int:
    if text.lower() in _NO_LIMIT:
        return -1
    if not re.fullmatch("[0-9]{1,12}", text):
        raise InvalidRequest(f"{text!r:.40} is neither a whole number nor `none`")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise InvalidRequest(f"write KEY=VALUE, not {text!r:.40}")
    return key, value


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InvalidRequest('write a JSON object, like {"initiator": "iqn.2027-01.example:node1"}')


def _time(text: str) -> datetime:
    try:
        if ago := _AGO.fullmatch(text):
            return datetime.now(UTC) - timedelta(seconds=int(ago[1]) * _SECONDS[ago[2]])
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{text!r:.40} is not a time: write it like 2026-03-02T09:30, or 2h for ago") from None


def _path(text: str) -> Path:
    if not text:
        raise InvalidRequest("a path can't be empty")
    return Path(os.path.expanduser(text))


SIZE = Checked("size", _size_gb)
VOLUME_SIZE = Checked("size", _volume_gb)
RATE = Checked("mb", _rate_mb)
QUOTA_GB = Checked("size", _quota_gb)
QUOTA_COUNT = Checked("n", _quota_count)
COUNT = click.IntRange(1, _MAX_COUNT)
PAIR = Checked("key=value", _pair)
JSON_OBJECT = Checked("json", _json_object)
TIME = Checked("time", _time)
PATH = Checked("path", _path)
NAME = Checked("name", partial(checks.text, "it"))
NAME_OR_EMPTY = Checked("name", partial(checks.text, "it", may_be_empty=True))
TEXT = Checked("text", partial(checks.text, "it", longest=checks.MAX_VALUE_CHARS, may_be_empty=True))
LABEL = Checked("name", partial(checks.label, "it"))
TENANT = Checked("name", checks.tenant)
UUID = Checked("uuid", checks.volume_id)


def mapping(what: str, given: Pairs, removed: Iterable[str] = ()) -> dict[str, Any]:
    """The pairs, and None for each key that is to go."""
    values: dict[str, str | None] = {}
    for key, value in (*given, *((key, None) for key in removed)):
        if values.setdefault(key, value) != value:
            raise InvalidRequest(f"the key {key!r:.40} of {what} is given twice")
    return checks.pairs(what, values, removals=None in values.values())


def require_some(**options: object) -> None:
    if all(value in (None, ()) for value in options.values()):
        names = ", ".join(f"--{name}" for name in options)
        raise click.UsageError(f"Nothing to change: give one of {names}.")


def require_content(request: Mapping[str, Any]) -> None:
    if all(request.get(word) is None for word in ("size_gb", "snapshot", "source_volume", "image", "snapshot_of")):
        raise click.UsageError("Missing option '--size', or a source: --snapshot, --source or --image.")


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _several(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=NAME, metavar="VOLUME", multiple=True, help=f"{help} Repeatable.")


size = click.option("--size", "size_gb", type=VOLUME_SIZE, required=True, help="In GB, or like 512M or 1T.")

#: A size, a source, or both.
content = together(
    click.option("--size", "size_gb", type=VOLUME_SIZE, help="In GB, or like 512M or 1T. The default is its source's."),
    click.option("--snapshot", type=NAME, metavar="SNAPSHOT", help="With the data of this snapshot."),
    click.option("--source", "source_volume", type=NAME, metavar="VOLUME", help="With the data of this volume."),
    click.option("--image", type=PATH, metavar="FILE", help="With the data of this raw, qcow2 or vmdk image."),
)
metadata = click.option("--metadata", type=PAIR, multiple=True, help="A pair to keep with it. Repeatable.")
edits = together(
    click.option("--name", type=NAME_OR_EMPTY, help="Its new name. An empty one clears it."),
    click.option("--description", type=TEXT, help="Its new description. An empty one clears it."),
    metadata,
    click.option(
        "--unset", type=NAME, metavar="KEY", multiple=True, help="Remove this key of its metadata. Repeatable."
    ),
)
for_tenant = click.option("--for-tenant", type=TENANT, help="Whose it is to be, if not its source's tenant's.")
volume = together(
    click.argument("volume", type=NAME),
    click.option("--tenant", type=TENANT, help="Look only among this tenant's volumes."),
)

#: Under the names of the manager's keywords.
placement = together(
    click.option(
        "--pool",
        "pools",
        type=NAME,
        multiple=True,
        callback=lambda _context, _option, given: given or None,
        help="Only this pool, backend or glob. Repeatable.",
    ),
    click.option("--host", type=NAME, help="Only this host's pools and the shared ones."),
    click.option("--type", "volume_type", type=NAME, help="The volume type."),
    click.option(
        "--tenant", type=TENANT, help="Whose it is, and its source too. The default is `default`, or the source's."
    ),
    click.option("--availability-zone", type=NAME, help="Only pools in this zone."),
    _several("--same-pool-as", "On the pool of this volume."),
    _several("--different-pool-from", "Not on the pool of this volume."),
)
