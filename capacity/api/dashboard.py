"""/ui: what each page shows. Pools and tenants are named in the query, since a browser would rewrite a path of `..`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import falcon

from capacity.api import auth, chart, wire
from capacity.api.pages import Pages, home
from capacity.api.wire import Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import CapacityError, InvalidRequest, NotFound
from capacity.manager import VolumeManager
from capacity.manager.browser import ORDERS, SEARCHED_WITHIN
from capacity.model import Agent, Snapshot
from capacity.model.history import LimitedBy
from capacity.trace.reader import OUTCOMES

#: Those at /ui/NAME.
PAGES = ("pools", "pool", "volumes", "tenants", "tenant", "agents", "decisions", "work", "search", "sign_in")
PER_PAGE = 50
#: Rows in each part of a page that has several.
BRIEF = 10
_MAX_PAGE = 10**6
_CHART_DAYS = {"8": 8, "91": 91, "all": 1000}
_DECISION_ID = re.compile(r"[0-9A-Za-z]{12}-[0-9]+")


class Paging(NamedTuple):
    number: int
    has_next: bool
    #: The number of rows on all pages. None where it would be slow to count them.
    total: int | None = None


class Dashboard(Resource):
    def __init__(self, manager: VolumeManager) -> None:
        super().__init__(manager)
        self._pages = Pages(manager.config)
        self._browser = manager.browser

    def on_get(self, req: Request, resp: falcon.Response) -> None:
        _admit(req)
        work, agents = self.manager.list_work(), self.manager.list_agents()
        self._pages.render(
            req,
            resp,
            "overview.html",
            site=self._browser.site(BRIEF),
            work=sorted(work, key=lambda each: not each.overdue)[:BRIEF],
            work_count=len(work),
            overdue_count=sum(each.overdue for each in work),
            agents_away=sum(each.state != "up" for each in agents),
            agent_count=len(agents),
            **self._decisions(limit=BRIEF),
        )

    def on_get_pools(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        asked = {name: _text(req, name) for name in ("state", "text", "backend")}
        asked["order"] = _text(req, "order") or "fullest"
        rows, total = self._browser.pools(offset, PER_PAGE, **asked)
        paging = Paging(number, offset + PER_PAGE < total, total)
        self._pages.render(req, resp, "pools.html", rows=rows, paging=paging, orders=ORDERS, **asked)

    def on_get_pool(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        if (days := _text(req, "days") or "91") not in _CHART_DAYS:
            raise InvalidRequest(f"days is one of {', '.join(_CHART_DAYS)}")
        shown = self._browser.pool(_text(req, "name"), offset, PER_PAGE + 1, BRIEF)
        recent = [s for s in shown.samples if shown.samples[-1].time - s.time <= timedelta(_CHART_DAYS[days])]
        physical = shown.pool.thin or shown.forecast.limited_by == "allocated"
        kinds: Sequence[LimitedBy] = ("provisioned", "allocated") if physical else ("provisioned",)
        charts = [
            chart.chart(kind, recent, shown.forecast, bool(shown.pool.shares_store_with))
            for kind in kinds
            if len(recent) > 1
        ]
        values = shown._asdict() | _paged(number, "volumes", shown.volumes)
        self._pages.render(req, resp, "pool.html", charts=charts, days=days, **values)

    def on_get_volumes(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        page = _paged(number, "volumes", self._browser.volumes(None, offset, PER_PAGE + 1))
        self._pages.render(req, resp, "volumes.html", **page)

    def on_get_volume(self, req: Request, resp: falcon.Response, volume_id: str) -> None:
        number, offset = _admit(req)
        volume = self._browser.volume(volume_id)
        if isinstance(volume, Snapshot):
            raise falcon.HTTPFound(f"{home(self.manager.config)}/volumes/{volume.volume_id}")
        events = self.manager.volume_history(volume or volume_id)[::-1]
        if not volume:
            # Either it has gone, or it was asked for by name.
            own_id = events[0].volume_id if events else self.manager.get_volume(volume_id).id
            if own_id != volume_id.lower():
                raise falcon.HTTPFound(f"{home(self.manager.config)}/volumes/{own_id}")
        snapshots = self._browser.snapshots(volume, offset, PER_PAGE + 1) if volume else []
        values = _paged(number, "snapshots", snapshots) | {"why": volume and self._browser.why_there(volume)}
        self._pages.render(req, resp, "volume.html", volume=volume, events=events, **values)

    def on_get_tenants(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        found, default = self._browser.tenants(offset, PER_PAGE), self.manager.get_default_quota()
        paging = Paging(number, offset + PER_PAGE < found.number, found.number)
        self._pages.render(req, resp, "tenants.html", tenants=found, default=default, paging=paging)

    def on_get_tenant(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        quota = self.manager.get_quota(_text(req, "name"))
        page = _paged(number, "volumes", self._browser.volumes(quota.tenant, offset, PER_PAGE + 1))
        self._pages.render(req, resp, "tenant.html", quota=quota, **page)

    def on_get_agents(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        agents = sorted(self._agents(_text(req, "text")), key=lambda each: each.state == "up" and not each.faults)
        values = _paged_from_all(number, offset, "agents", agents) | {"broker_fault": self.manager.broker_fault()}
        self._pages.render(req, resp, "agents.html", **values)

    def on_get_work(self, req: Request, resp: falcon.Response) -> None:
        number, offset = _admit(req)
        work = sorted(self.manager.list_work(), key=lambda each: (not each.overdue, each.claim_id))
        self._pages.render(req, resp, "work.html", **_paged_from_all(number, offset, "work", work))

    def on_get_decisions(self, req: Request, resp: falcon.Response) -> None:
        _admit(req)
        asked = {name: _text(req, name) or None for name in ("outcome", "tenant", "volume_id", "marker")}
        found = self._decisions(limit=PER_PAGE + 1, **asked)
        older = found["decisions"][PER_PAGE - 1].id if len(found["decisions"]) > PER_PAGE else None
        found["decisions"] = found["decisions"][:PER_PAGE]
        self._pages.render(req, resp, "decisions.html", older=older, outcomes=OUTCOMES, **found, **asked)

    def on_get_decision(self, req: Request, resp: falcon.Response, decision_id: str) -> None:
        number, offset = _admit(req)
        decision = self.manager.decisions.show(decision_id, slice(offset, offset + PER_PAGE + 1))
        page = _paged(number, "verdicts", decision.verdicts)
        self._pages.render(req, resp, "decision.html", decision=decision, **page)

    def on_get_search(self, req: Request, resp: falcon.Response) -> None:
        _admit(req)
        text, decision = _text(req, "q").strip(), None
        if _DECISION_ID.fullmatch(text):
            with suppress(CapacityError):
                decision = self.manager.decisions.show(text, part=None)
        found = self._browser.search(text, PER_PAGE) if text else None
        values = {"agents": self._agents(text)[:PER_PAGE], "most": PER_PAGE, "within": SEARCHED_WITHIN}
        self._pages.render(req, resp, "search.html", q=text, found=found, decision=decision, **values)

    def on_get_sign_in(self, req: Request, resp: falcon.Response) -> None:
        """A browser asks for another password only when it gets a 401."""
        if not req.caller.may(Rule.DASHBOARD):
            raise auth.unauthorized(req)
        raise falcon.HTTPFound(home(self.manager.config))

    def _agents(self, text: str) -> list[Agent]:
        def words(agent: Agent) -> str:
            return "\n".join((agent.id, agent.host, agent.machine, *agent.backends)).casefold()

        return [each for each in self.manager.list_agents() if text.casefold() in words(each)]

    def _decisions(self, **filters: Any) -> dict[str, Any]:
        """A trace that can't be read must not hide the pools."""
        try:
            decisions = self.manager.decisions.list(**filters)
        except (InvalidRequest, NotFound):
            raise
        except CapacityError as error:
            return {"decisions": [], "no_decisions": str(error)}
        none = "None." if self.manager.config.conf.trace.enabled else "The trace is turned off."
        return {"decisions": decisions, "no_decisions": none}


def _admit(req: Request) -> tuple[int, int]:
    """Check the rule. Returns the page's number, and how many rows come before it."""
    req.caller.require(Rule.DASHBOARD)
    if not 1 <= (number := wire.whole("a page", _text(req, "page") or 1)) <= _MAX_PAGE:
        raise InvalidRequest(f"a page is a number from 1 to {_MAX_PAGE}")
    return number, (number - 1) * PER_PAGE


def _text(req: Request, name: str) -> str:
    return req.get_param(name) or ""


def _paged(number: int, name: str, rows: Sequence[object]) -> dict[str, Any]:
    """A template's values for rows that were read with one to spare, which shows that there is a next page."""
    return {name: rows[:PER_PAGE], "paging": Paging(number, len(rows) > PER_PAGE)}


def _paged_from_all(number: int, offset: int, name: str, rows: Sequence[object]) -> dict[str, Any]:
    return {name: rows[offset : offset + PER_PAGE], "paging": Paging(number, offset + PER_PAGE < len(rows), len(rows))}
