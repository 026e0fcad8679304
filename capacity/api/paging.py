"""Pages of a list, with a link to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from capacity.api.wire import Json, Request, whole
from capacity.errors import InvalidRequest, UnknownMarker
from capacity.model import checks

T = TypeVar("T")

MAX_PAGE = 1000
MARKED = ("limit", "marker")
PARAMETERS = (*MARKED, "offset")
SORTED = (*PARAMETERS, "sort", "sort_key", "sort_dir")


def limit(req: Request, default: int = MAX_PAGE) -> int:
    return min(_number(req, "limit", default), MAX_PAGE)


def offset(req: Request) -> int:
    return _number(req, "offset", 0)


def _number(req: Request, name: str, default: int) -> int:
    if (asked := whole(name, req.params.get(name, default))) < 0:
        raise InvalidRequest(f"{name} must be at least 0, not {asked}")
    return asked


def sort(req: Request) -> str | None:
    """In the library's form. In Cinder's, a key without a direction descends."""
    keys, key, direction = (req.get_param(name) for name in ("sort", "sort_key", "sort_dir"))
    if keys and (key or direction):
        raise InvalidRequest("give either sort, or sort_key and sort_dir")
    if not (keys or key or direction):
        return None
    pairs = (each.strip().partition(":") for each in (keys or f"{key or 'created_at'}:{direction or ''}").split(","))
    return ",".join(f"{name.removeprefix('display_')}:{way.lower() or 'desc'}" for name, _, way in pairs)


def page(
    req: Request,
    key: str,
    found: Sequence[T],
    size: int,
    mark: Callable[[T], str],
    view: Callable[[T], object],
    always: bool = False,
) -> Json:
    """`found` has more than `size` items if there is a next page. With `always`, every full page has a link."""
    body: Json = {key: [view(each) for each in found[:size]]}
    if size and len(found) + always > size:
        query = {name: value for name, value in req.params.items() if name != "offset"}
        address = f"{req.root}{req.sent_path}?{urlencode(query | {'marker': mark(found[size - 1])})}"
        body[f"{key}_links"] = [{"rel": "next", "href": address}]
    return body


def page_of_all(
    req: Request,
    key: str,
    everything: Sequence[T],
    mark: Callable[[T], str],
    view: Callable[[T], object],
    sort_keys: Mapping[str, Callable[[T], Any]] | None = None,
) -> Json:
    if sort_keys and (order := sort(req)):
        for name, descending in reversed(checks.sort_order(order, sort_keys)):
            everything = sorted(everything, key=sort_keys[name], reverse=descending)
    start = 0
    if marker := req.get_param("marker"):
        start = next((at for at, each in enumerate(everything, 1) if mark(each) == marker), 0)
        if not start:
            raise UnknownMarker(f"the marker {marker!r:.60} is not in the list")
    return page(req, key, everything[start + offset(req) :], limit(req), mark, view)
