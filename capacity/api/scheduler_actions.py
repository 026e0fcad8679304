"""The scheduler's decisions, from every host's trace, and the dry run."""

from datetime import UTC, datetime

from falcon import Response

from capacity.api import new_volumes, paging
from capacity.api.wire import Request, Resource
from capacity.auth.rules import Rule
from capacity.errors import InvalidRequest

_FILTERS = ("since", "until", "volume_id", "project_id", "outcome")
_DEFAULT_PAGE = 50


class SchedulerActions(Resource):
    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.ACTIONS)
        query, size = req.query(*_FILTERS, *paging.MARKED), paging.limit(req, _DEFAULT_PAGE)
        found = self.manager.decisions.list(
            since=_time("since", query.get("since")),
            until=_time("until", query.get("until")),
            volume_id=query.get("volume_id"),
            tenant=query.get("project_id"),
            outcome=query.get("outcome"),
            limit=size + 1,
            marker=query.get("marker"),
        )
        resp.media = paging.page(req, "scheduler_actions", found, size, lambda each: each.id, lambda each: each)

    def on_get_one(self, req: Request, resp: Response, decision_id: str) -> None:
        req.caller.require(Rule.ACTIONS)
        resp.media = {"scheduler_action": self.manager.decisions.show(decision_id)}

    def on_post_dry_run(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.DRY_RUN)
        tenant = req.query("project_id").get("project_id", req.caller.tenant)
        if tenant != req.caller.tenant:
            req.caller.require(Rule.ALL_TENANTS)
        wanted = new_volumes.read(self.manager, req, tenant)
        resp.media = {"dry_run": self.manager.explain(wanted.size_gb, **wanted.keywords)}


def _time(what: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"{what} must be a time like 2030-01-31T12:00:00Z, with a + written as %2B, not {text!r:.40}"
        ) from None
