"""Reads requests. A field or filter that would be ignored is refused instead."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

import falcon
import orjson

from capacity.api.auth import Caller
from capacity.errors import InvalidRequest
from capacity.manager import VolumeManager
from capacity.plugins import did_you_mean

_WHOLE = re.compile(r"-?[0-9]{1,18}")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

Json = dict[str, Any]


class Request(falcon.Request):
    #: Not set on the routes that need no token.
    caller: Caller
    #: Where clients reach the service, with no slash at the end.
    root: str
    #: The path as it was sent, with any project in it.
    sent_path: str

    def document(self) -> Json:
        try:
            found = orjson.loads(self.bounded_stream.read())
            # orjson reads deeper nesting than Python can print in a message, but refuses to write it.
            orjson.dumps(found)
        except orjson.JSONEncodeError:
            raise InvalidRequest("the body is nested too deep") from None
        except ValueError as error:
            raise InvalidRequest(f"the body is not JSON in UTF-8: {error}") from None
        return mapping("the body", found)

    def member(self, key: str) -> Json:
        """The object in a body like {"volume": {...}}."""
        return mapping(f"the body's {key!r}", self.document().get(key))

    def action(self, known: Collection[str]) -> tuple[str, Json]:
        """The name and the arguments in a body like {"os-extend": {...}}."""
        body = self.document()
        if len(body) != 1 or not body.keys() <= set(known):
            raise InvalidRequest(f"{list(body)!r:.80} is not supported; give one action of {', '.join(known)}")
        ((name, arguments),) = body.items()
        # Clients send null or "" for none.
        return name, mapping(name, arguments or {})

    def links(self, path: str) -> list[Json]:
        return [{"rel": "self", "href": f"{self.root}/v3/{path}"}]

    def query(self, *known: str) -> dict[str, str]:
        values = {}
        for name, value in self.params.items():
            if name not in known:
                raise InvalidRequest(f"the parameter {name!r:.60} is not supported; there are: {', '.join(known)}")
            if not isinstance(value, str):
                raise InvalidRequest(f"the parameter {name} is given more than once")
            values[name] = value
        return values


class Resource:
    def __init__(self, manager: VolumeManager) -> None:
        self.manager = manager


def mapping(what: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{what} must be a JSON object")
    return value


def texts(what: str, value: object) -> dict[str, str]:
    pairs = mapping(what, value)
    if not all(isinstance(each, str) for each in pairs.values()):
        raise InvalidRequest(f"each value of {what} must be text")
    return pairs


def only(what: str, values: Mapping[str, Any], known: Collection[str]) -> None:
    """Clients send null or false for the fields that they have no use for."""
    for name, value in values.items():
        if name not in known and value is not None and value is not False:
            raise InvalidRequest(f"{name!r:.60} is not supported in {what}{did_you_mean(name[:60], known)}")


def whole(what: str, value: object) -> int:
    """As in Cinder, it may be written as text."""
    if isinstance(value, int | str) and _WHOLE.fullmatch(str(value)):
        return int(value)
    raise InvalidRequest(f"{what} must be a whole number of at most 18 digits, not {value!r:.40}")


def truth(what: str, value: object) -> bool:
    found = False if value is None else _TRUTHS.get(str(value).lower())
    if found is None:
        raise InvalidRequest(f"{what} must be true or false, not {value!r:.40}")
    return found


def time(moment: datetime) -> str:
    """UTC with no zone, as Cinder writes it."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%f")
