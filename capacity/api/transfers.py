"""Offers of a volume to another tenant."""

from collections.abc import Callable
from functools import partial

from falcon import Response

from capacity.api import paging, records, wire
from capacity.api.wire import Json, Request, Resource
from capacity.auth.rules import Rule
from capacity.model import Transfer

_SORT_KEYS: dict[str, Callable[[Transfer], object]] = {
    "id": lambda each: each.id,
    "name": lambda each: each.name or "",
    "volume_id": lambda each: each.volume_id,
    "created_at": lambda each: each.created_at,
}


class Transfers(Resource):
    def on_post(self, req: Request, resp: Response) -> None:
        wire.only("a transfer", fields := req.member("transfer"), ("volume_id", "name"))
        volume = records.volume(self.manager, req, fields.get("volume_id"), Rule.OFFER)
        made = self.manager.create_transfer(volume, fields.get("name"), tenant=volume.tenant)
        resp.status, resp.media = 202, {"transfer": _whole(req, made) | {"auth_key": made.auth_key}}

    def on_get(self, req: Request, resp: Response) -> None:
        resp.media = self._page(req, _summary)

    def on_get_detail(self, req: Request, resp: Response) -> None:
        resp.media = self._page(req, _whole)

    def on_get_one(self, req: Request, resp: Response, transfer_id: str) -> None:
        resp.media = {"transfer": _whole(req, self._find(req, transfer_id, Rule.GET))}

    def on_delete_one(self, req: Request, resp: Response, transfer_id: str) -> None:
        self.manager.delete_transfer(self._find(req, transfer_id, Rule.OFFER))
        resp.status = 202

    def on_post_accept(self, req: Request, resp: Response, transfer_id: str) -> None:
        req.caller.require(Rule.ACCEPT)
        wire.only("an accept", fields := req.member("accept"), ("auth_key",))
        offered = self.manager.get_transfer(transfer_id)
        self.manager.accept_transfer(offered, fields.get("auth_key", ""), req.caller.tenant)
        resp.status, resp.media = 202, {"transfer": _summary(req, offered)}

    def _find(self, req: Request, transfer_id: str, rule: Rule) -> Transfer:
        found = self.manager.get_transfer(transfer_id, tenant=req.caller.scope)
        req.caller.require(rule, found.tenant)
        return found

    def _page(self, req: Request, view: Callable[[Request, Transfer], Json]) -> Json:
        query = req.query("name", "volume_id", "all_tenants", "project_id", *paging.SORTED)
        found = [
            each
            for each in self.manager.list_transfers(tenant=records.listed_tenant(req, Rule.GET))
            if query.get("name", each.name) == each.name and query.get("volume_id", each.volume_id) == each.volume_id
        ]
        return paging.page_of_all(req, "transfers", found, lambda each: each.id, partial(view, req), _SORT_KEYS)


def _summary(req: Request, transfer: Transfer) -> Json:
    links = req.links(f"os-volume-transfer/{transfer.id}")
    return {"id": transfer.id, "name": transfer.name, "volume_id": transfer.volume_id, "links": links}


def _whole(req: Request, transfer: Transfer) -> Json:
    return _summary(req, transfer) | {"created_at": wire.time(transfer.created_at)}
