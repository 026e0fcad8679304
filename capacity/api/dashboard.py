"""/ui: pages with no script, that load nothing."""

import base64
import functools
import hashlib
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import urlsplit

import falcon
import jinja2

from capacity.api.wire import Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import CapacityError
from capacity.manager import VolumeManager
from capacity.model import Pool, PoolStatus
from capacity.trace.reader import ShownDecision
from capacity.units import show_age

MAX_POOLS = 50
MAX_WORK = 25
MAX_DECISIONS = 20
MAX_VERDICTS = 200
# Working a decision's verdicts out again reads a whole file of the trace.
_MAX_EXPLAINED = 3
_BRIEF_VERDICTS = 3


class Dashboard(Resource):
    def __init__(self, manager: VolumeManager) -> None:
        super().__init__(manager)
        self._brief = functools.lru_cache(maxsize=64)(self._explain_briefly)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("capacity.api"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters.update(size=_size, age=_age)
        style = self._templates.get_template("style.css").render()
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        self._security_policy = (
            f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; "
            "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
        )

    def on_get(self, req: Request, resp: falcon.Response) -> None:
        req.caller.require(Rule.DASHBOARD)
        search = (req.get_param("pool") or "").strip()
        pools, work = self.manager.list_pools(wait=False), self.manager.list_work()
        matching = sorted((pool for pool in pools if search.lower() in pool.name.lower()), key=_urgency)
        self._render(
            resp,
            "overview.html",
            states=Counter(pool.state.value for pool in pools),
            volume_count=sum(pool.volume_count for pool in pools),
            claimed_gb=sum(pool.claimed_gb for pool in pools),
            largest_gb=max((pool.room_gb for pool in pools), default=0),
            search=search,
            pools=matching[:MAX_POOLS],
            pool_count=len(matching),
            work=sorted(work, key=lambda each: not each.overdue)[:MAX_WORK],
            work_count=len(work),
            overdue_count=sum(each.overdue for each in work),
            **self._recent(),
        )

    def on_get_decision(self, req: Request, resp: falcon.Response, decision_id: str) -> None:
        req.caller.require(Rule.DASHBOARD)
        decision = self.manager.decisions.show(decision_id)
        self._render(resp, "decision.html", decision=decision, verdicts=decision.verdicts[:MAX_VERDICTS])

    def _recent(self) -> dict[str, object]:
        """A trace that can't be read must not hide the pools."""
        try:
            decisions = self.manager.decisions.list(limit=MAX_DECISIONS)
            refused = [each.id for each in decisions if each.outcome == "refused"][:_MAX_EXPLAINED]
            explained = {each: self._brief(each) for each in refused}
        except CapacityError as error:
            return {"decisions": [], "explained": {}, "no_decisions": str(error)}
        none = "None yet." if self.manager.config.conf.trace.enabled else "The trace is turned off."
        return {"decisions": decisions, "explained": explained, "no_decisions": none}

    def _explain_briefly(self, decision_id: str) -> ShownDecision:
        shown = self.manager.decisions.show(decision_id)
        return replace(shown, verdicts=shown.verdicts[:_BRIEF_VERDICTS], suggestions=shown.suggestions[:1])

    def _render(self, resp: falcon.Response, template: str, **values: object) -> None:
        # Behind a proxy, the service may have a path in front of its own.
        home = urlsplit(self.manager.config.conf.api.public_endpoint or "").path.rstrip("/").removesuffix("/v3") + "/ui"
        page = self._templates.get_template(template).render(home=home, now=datetime.now(UTC), **values)
        resp.data, resp.content_type = page.encode(errors="replace"), falcon.MEDIA_HTML
        resp.set_headers({"Content-Security-Policy": self._security_policy, "Referrer-Policy": "no-referrer"})


def _urgency(pool: Pool) -> tuple[bool, float, str]:
    """Those that are down, and then the fullest."""
    return pool.state is not PoolStatus.DOWN, -pool.provisioned_gb / (pool.limit_gb or 1), pool.name


def _size(gb: float) -> str:
    value, unit = next(((gb / n, unit) for n, unit in ((1 << 20, "PB"), (1024, "TB")) if gb >= n), (gb, "GB"))
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _age(moment: datetime) -> str:
    return show_age((datetime.now(UTC) - moment).total_seconds())
