"""Placement's whole WSGI application, called in process and without authentication."""

import uuid
from http import HTTPStatus
from typing import Any

import webob
from oslo_config import cfg
from placement import conf as options
from placement import db_api, deploy

from benchmarks import workloads
from benchmarks.subjects.base import Subject

_HEADERS = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39", "Accept": "application/json"}


class Api(Subject):
    def __init__(self, url: str, make_tables: bool = True) -> None:
        super().__init__()
        conf = cfg.ConfigOpts()
        options.register_opts(conf)
        conf.set_override("auth_strategy", "noauth2", "api")
        conf.set_override("connection", url, "placement_database")
        conf.set_override("sync_on_startup", make_tables, "placement_database")
        conf([], default_config_files=[], default_config_dirs=[])
        db_api.configure(conf)
        self._app = deploy.loadapp(conf)
        self._provider = ""

    def add_pools(self, pools: int) -> None:
        for used_gb in workloads.used_gb(pools):
            self._provider = self.add_pool(workloads.POOL_GB, used_gb)

    def add_pool(self, total_gb: int, used_gb: int = 0) -> str:
        provider = str(uuid.uuid4())
        self._ask("POST", "/resource_providers", {"uuid": provider, "name": provider})
        stock = {
            "resource_provider_generation": 0,
            "inventories": {"DISK_GB": {"total": total_gb, "reserved": used_gb}},
        }
        self._ask("PUT", f"/resource_providers/{provider}/inventories", stock)
        return provider

    def aim_at(self, provider: str) -> None:
        self._provider = provider

    def claimed_gb(self) -> int:
        return int(self._ask("GET", f"/resource_providers/{self._provider}/usages").json["usages"]["DISK_GB"])

    def claim(self) -> bool:
        body = {
            "allocations": {self._provider: {"resources": {"DISK_GB": workloads.VOLUME_GB}}},
            "consumer_generation": None,
            "consumer_type": "VOLUME",
            "project_id": "project",
            "user_id": "user",
        }
        reply = self._ask("PUT", f"/allocations/{uuid.uuid4()}", body, HTTPStatus.CONFLICT)
        return bool(reply.status_int == HTTPStatus.NO_CONTENT)

    def choose_and_claim(self, more: str = "") -> bool:
        found = self._ask("GET", f"/allocation_candidates?resources=DISK_GB:{workloads.VOLUME_GB}{more}").json
        (self._provider,) = found["allocation_requests"][0]["allocations"]
        return self.claim()

    def choose_of_ten_and_claim(self) -> bool:
        return self.choose_and_claim("&limit=10")

    def _ask(self, method: str, path: str, body: object = None, refusal: int | None = None) -> Any:
        request = webob.Request.blank(path, method=method, headers=_HEADERS)
        if body:
            request.content_type, request.json = "application/json", body
        reply = request.get_response(self._app)
        assert reply.status_int < HTTPStatus.MULTIPLE_CHOICES or reply.status_int == refusal, reply.text
        return reply
