"""Pages of a list, by `limit` and `marker`, with a link to the next."""

from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import urlencode

from capacity.api.wire import Json, Request, whole
from capacity.errors import InvalidRequest

T = TypeVar("T")

MAX_PAGE = 1000
PARAMETERS = ("limit", "marker")


def limit(req: Request, default: int = MAX_PAGE) -> int:
    asked = whole("limit", req.params.get("limit", default))
    if asked < 1:
        raise InvalidRequest(f"limit must be at least 1, not {asked}")
    return min(asked, MAX_PAGE)


def page(
    req: Request, key: str, found: Sequence[T], size: int, mark: Callable[[T], str], view: Callable[[T], object]
) -> Json:
    """`found` has more than `size` items if there is a next page."""
    body: Json = {key: [view(each) for each in found[:size]]}
    if len(found) > size:
        query = urlencode({**req.params, "marker": mark(found[size - 1])})
        body[f"{key}_links"] = [{"rel": "next", "href": f"{req.root}{req.path}?{query}"}]
    return body


def page_of_all(
    req: Request, key: str, everything: Sequence[T], mark: Callable[[T], str], view: Callable[[T], object]
) -> Json:
    start = 0
    if marker := req.get_param("marker"):
        start = next((at for at, each in enumerate(everything, 1) if mark(each) == marker), 0)
        if not start:
            raise InvalidRequest(f"the marker {marker!r:.60} is not in the list")
    return page(req, key, everything[start:], limit(req), mark, view)
