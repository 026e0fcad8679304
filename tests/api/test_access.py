"""Tokens, and what a tenant can learn."""

import base64
import logging
import re
from itertools import product

import mock
import pytest

from capacity import VolumeManager, errors
from capacity.api import app
from capacity.ledger.database import Database
from capacity.testing.simulated_backend import ERRORS
from tests.api.conftest import made
from tests.support.service import Client
from tests.support.site import eventually

pytestmark = pytest.mark.servers

TENANTS_FIELDS = {
    *("attachments", "availability_zone", "bootable", "consistencygroup_id", "created_at", "description", "encrypted"),
    *("id", "links", "metadata", "multiattach", "name", "replication_status", "size", "snapshot_id", "source_volid"),
    *("status", "updated_at", "user_id", "volume_type", "os-vol-tenant-attr:tenant_id"),
}


def operations(**values):
    """Every method of every route."""
    manager = mock.MagicMock(**{"config.conf.api.public_endpoint": None})
    for path, (resource, suffix) in app.routes(manager, None, None, app.Metrics(None, mock.MagicMock())).items():
        for method in ("GET", "POST", "PUT", "DELETE"):
            if hasattr(resource, f"on_{method.lower()}" + (f"_{suffix}" if suffix else "")):
                yield method, re.sub(r"\{(\w+).*?\}", lambda name: values.get(name[1], name[0]), path)


def basic(password):
    return {"Authorization": f"Basic {base64.b64encode(f'anyone:{password}'.encode()).decode()}"}


def test_only_discovery_and_health_need_no_token(api):
    revoked = api.tokens.create("ops", admin=True)
    api.tokens.revoke(revoked.id)
    for client in (api.stranger, Client(api.url, "notused"), Client(api.url, revoked.token)):
        statuses = {path: client.request(method, path).status for method, path in [*operations(), ("GET", "/nothing")]}
        assert {path: code for path, code in statuses.items() if code != 401} == {"/": 300, "/v3": 200, "/healthz": 200}


def test_token_is_a_header_a_bearer_or_a_password_and_reaches_no_log(api, caplog):
    caplog.set_level(logging.DEBUG)
    token = api.admin.token
    for headers in ({"X-Auth-Token": token}, {"Authorization": f"bearer {token}"}, basic(token)):
        assert api.stranger.get("/metrics", headers=headers).status == 200
    assert api.stranger.get(f"/ui?token={token}").headers["WWW-Authenticate"] == 'Basic realm="capacity"'
    assert api.admin.get(f"/v3/volumes/{token}").status == 404
    assert "/metrics 200" in caplog.text and token not in caplog.text


def test_form_that_a_browser_posts_with_its_password_is_refused(api):
    body, headers = {"volume": {"size": 1}}, basic(api.admin.token)
    assert api.stranger.post("/v3/volumes", body, headers=headers | {"Content-Type": "text/plain"}).status == 415
    assert api.stranger.post("/v3/volumes", body, headers=headers).status == 202


def test_tenant_can_do_nothing_to_anothers_and_nothing_of_an_admins(api):
    api.manager.create_type("gold", {"k": "v"})
    his = api.manager.create_volume(1, "his", tenant="bob", metadata={"k": "v"})
    snapshot = api.manager.create_snapshot(his, metadata={"k": "v"})
    transfer = api.manager.create_transfer(api.manager.create_volume(1, tenant="bob"))
    ids = {"volume_id": his.id, "snapshot_id": snapshot.id, "transfer_id": transfer.id}
    body = {"volume": {"size": 1, "name": "hers"}}
    bodies = {
        "action": {"os-force_delete": None},
        "snapshots": {"snapshot": {"volume_id": his.id}},
        "os-volume-transfer": {"transfer": {"volume_id": his.id}},
        "accept": {"accept": {"auth_key": "a guess"}},
    }
    before, allowed = api.bob.get("/v3/volumes/detail").json, set()
    for method, path in operations(**ids, tenant="bob", type_id="gold", key="k", decision_id="x", name="default"):
        sent = None if method == "GET" else bodies.get(path.rpartition("/")[2], body)
        reply = api.alice.request(method, path.replace("/v3/", "/v3/bob/"), sent)
        if reply.status not in (403, 404):
            allowed.add(f"{method} {path}")
            assert his.id not in reply.text and "bob" not in reply.text
    lists = ("volumes", "snapshots", "os-volume-transfer", "os-availability-zone")
    assert allowed == {
        *("GET /", "GET /v3", "GET /healthz", "GET /v3/projects", "GET /v3/types", "GET /v3/types/gold"),
        *("GET /v3/types/default", "GET /v3/types/gold/extra_specs", "POST /v3/volumes", "GET /ui/sign-in"),
        *("GET /v3/limits", "GET /v3/extensions", "GET /v3/os-quota-class-sets/default"),
        *(f"GET /v3/{each}{detail}" for each in lists for detail in ("", "/detail")),
        f"POST /v3/os-volume-transfer/{transfer.id}/accept",
    }
    assert api.bob.get("/v3/volumes/detail").json == before and api.manager.list_snapshots() == [snapshot]
    (hers,) = api.alice.get("/v3/volumes?all_tenants=1").json["volumes"]
    assert api.alice.act(hers["id"], "os-migrate_volume", host="fast").status == 403
    assert api.alice.put("/v3/os-quota-sets/alice", {"quota_set": {"volumes": 9}}).status == 403


def test_what_is_anothers_looks_like_what_does_not_exist(api):
    his, none = made(api.bob.create(1, name="his"))["id"], "00000000-0000-4000-8000-000000000000"
    asks = [
        (his, none, lambda name: api.alice.get(f"/v3/volumes/{name}")),
        (his, none, lambda name: api.alice.get(f"/v3/volumes?marker={name}")),
        (his, none, lambda name: api.alice.create(1, source_volid=name)),
        (his, none, lambda name: api.alice.get(f"/v3/snapshots?volume_id={name}")),
        (api.manager.create_snapshot(his).id, none, lambda name: api.alice.create(1, snapshot_id=name)),
        (
            api.manager.create_type("secret", private=True).name,
            "public",
            lambda name: api.alice.create(1, volume_type=name),
        ),
        (his, none, lambda name: api.alice.create(1, hints={"same_host": name})),
        ("his", "nix", lambda name: api.alice.create(1, hints={"different_host": name})),
        ("bob", "eve", lambda name: api.alice.get(f"/v3/volumes?project_id={name}")),
        ("bob", "eve", lambda name: api.alice.get(f"/v3/projects/{name}")),
        ("bob", "eve", lambda name: api.alice.get(f"/v3/projects?name={name}")),
        ("bob", "eve", lambda name: api.alice.get(f"/v3/os-quota-sets/{name}")),
        ("bulk", "lost", lambda name: api.alice.get(f"/v3/volumes?host={name}")),
    ]
    for real, unreal, ask in asks:
        assert ask(real).text.replace(real, unreal) == ask(unreal).text


def test_no_backends_fault_tells_a_tenant_of_the_storage(site, serve):
    api, storage, replies = serve(hidden=100), site.storage("hidden"), []
    for error, call in product(ERRORS, ("create_volume", "extend_volume", "delete_volume")):
        volume_id = made(api.alice.create(1))["id"]
        storage.fail(call, error=error)
        if call == "create_volume":
            replies.append(api.alice.create(1))
        elif call == "extend_volume":
            replies.append(api.alice.act(volume_id, "os-extend", new_size=2))
        else:
            replies.append(api.alice.delete(f"/v3/volumes/{volume_id}"))
    spare = made(api.alice.create(1))["id"]
    replies += [api.alice.create(101), api.alice.act(spare, "os-extend", new_size=101)]
    replies.append(api.alice.create(1, availability_zone="elsewhere"))
    storage.set_pool_id("other")
    replies += [api.alice.create(101), api.alice.create(1), api.alice.delete(f"/v3/volumes/{spare}")]
    assert {reply.status for reply in replies} == {400, 409, 413, 502, 504}

    listed = api.alice.get("/v3/volumes/detail")
    assert all(set(volume) == TENANTS_FIELDS for volume in listed.json["volumes"])
    secrets = ["hidden", "simulated", "RuntimeError", str(site.folder), "verdicts", " total"]
    secrets += [volume.backend_name for volume in storage.volumes()]
    seen = "".join(f"{reply.headers}{reply.text}" for reply in [*replies, listed])
    assert [secret for secret in secrets if secret in seen] == []
    # On a busy machine, the report that takes the pool down comes in the background.
    assert eventually(lambda: api.admin.create(1).fault.get("verdicts"))[0]["pool"] == "hidden"


def test_every_error_class_has_a_status_and_keeps_its_detail_for_admins(api, caplog):
    # pytest-xdist can't carry a log with a lone surrogate.
    caplog.set_level(logging.ERROR)
    expected = {
        400: {"InvalidRequest", "CreateRejected"},
        404: {"NotFound", "UnknownMarker"},
        409: {"Conflict", "VmNotRunning", "VolumeInUse"},
        413: {"NoValidPool", "QuotaExceeded"},
        500: {"CapacityError", "ConfigError", "LedgerError"},
        502: {"CreateFailed", "BackendError", "AccessDenied", "CopyInstead", "HypervisorError"},
        503: {
            "LedgerUnavailable",
            "BackendBusy",
            "BrokerUnavailable",
            "AgentIncompatible",
            "AgentDown",
            "IdentityUnavailable",
        },
        504: {"OutcomeUnknown"},
    }
    for kind in [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]:
        with mock.patch.object(VolumeManager, "create_volume", side_effect=kind("detail \udcff", public="plain")):
            hers, admins = api.alice.create(1), api.admin.create(1)
        assert kind.__name__ in expected[hers.status] and hers.fault["reason"] == kind.code
        assert hers.fault["message"].startswith("plain") and "detail" not in hers.text
        assert admins.fault["message"] == "detail ?"


def test_bug_is_logged_under_the_requests_id_and_not_shown(api, caplog):
    with mock.patch.object(VolumeManager, "create_volume", side_effect=KeyError("inner")):
        reply = api.alice.create(1)
    assert reply.status == 500 and "inner" not in reply.text
    assert reply.headers["X-OpenStack-Request-Id"] in caplog.text and "inner" in caplog.text


def test_ledger_that_is_away_is_a_503_that_does_not_say_where_it_is(api):
    with mock.patch.object(Database, "read", side_effect=errors.LedgerUnavailable("the ledger at db7")):
        replies = [api.stranger.get("/healthz"), api.alice.create(1), Client(api.url, "guess").get("/metrics")]
    assert {(each.status, each.headers["Retry-After"], "db7" in each.text) for each in replies} == {(503, "5", False)}
    assert api.stranger.get("/healthz").status == 200
