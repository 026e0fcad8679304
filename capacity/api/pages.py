"""Renders the dashboard's pages, and its errors as pages. They load nothing, and run only their own script."""

import base64
import functools
import hashlib
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import falcon
import jinja2

from capacity import wording
from capacity.config import Config
from capacity.units import show_age

_TITLES = {400: "That can't be shown", 401: "Sign in", 403: "This token can't see the dashboard", 404: "Not found"}


def home(config: Config) -> str:
    """Behind a proxy, the service may have a path in front of its own."""
    return urlsplit(config.conf.api.public_endpoint or "").path.rstrip("/").removesuffix("/v3") + "/ui"


class Pages:
    """As middleware, it turns an error's JSON under /ui into a page."""

    def __init__(self, config: Config) -> None:
        self._home = home(config)

    def render(self, req: falcon.Request, resp: falcon.Response, template: str, **values: object) -> None:
        def link(path: str = "", key: str | None = None, **query: object) -> str:
            given = urlencode({name: value for name, value in query.items() if value})
            return "/".join(filter(None, (self._home, path, key and quote(key, safe="")))) + (given and f"?{given}")

        def here(**changes: object) -> str:
            query = {name: value for name, value in {**req.params, **changes}.items() if value}
            return "?" + urlencode(query, doseq=True)

        known = {"link": link, "here": here, "now": datetime.now(UTC), "path": req.path, "q": ""}
        page = _templates().get_template(template).render(known | values)
        resp.data, resp.content_type = page.encode(errors="replace"), falcon.MEDIA_HTML
        resp.set_headers({"Content-Security-Policy": _security_policy(), "Referrer-Policy": "no-referrer"})

    def process_response(self, req: falcon.Request, resp: falcon.Response, resource: object, succeeded: bool) -> None:
        if req.path.split("/")[1:2] == ["ui"] and resp.status_code >= 400 and isinstance(resp.media, dict):
            (fault,), status = resp.media.values(), resp.status_code
            resp.media = None
            title = _TITLES.get(status, "The service can't answer")
            self.render(req, resp, "error.html", status=status, title=title, message=fault["message"])


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("capacity.api"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(size=wording.size, amount=wording.amount, percent=wording.percent, age=_age, when=_when)
    shared: dict[str, Any] = {"wording": wording}
    templates.globals.update(shared)
    return templates


@functools.cache
def _security_policy() -> str:
    style, script = (
        base64.b64encode(hashlib.sha256(_templates().get_template(name).render().encode()).digest()).decode()
        for name in ("style.css", "refresh.js")
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )


def _age(moment: datetime) -> str:
    return show_age((datetime.now(UTC) - moment).total_seconds())


def _when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
