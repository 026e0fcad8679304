import base64
import logging
from contextlib import closing
from types import SimpleNamespace

import pytest

from capacity import config, errors
from capacity.api import server
from capacity.auth.tokens import Tokens
from tests.api.conftest import made
from tests.api.test_access import operations
from tests.support.databases import free_port
from tests.support.keystone import PASSWORD
from tests.support.service import Client
from tests.support.site import Site

pytest_plugins = ["tests.support.keystone"]
pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("openstack")]

FORGED = {
    "X-Identity-Status": "Confirmed",
    "X-Roles": "admin",
    "X-Role": "admin",
    "X-User-Id": "someone",
    "X-Project-Id": "bob",
    "X-Tenant-Id": "bob",
    "X-Service-Identity-Status": "Confirmed",
    "X-Service-Roles": "service",
    "OpenStack-System-Scope": "all",
}
SECTION = (
    "[api]\nauth_strategy = keystone\n[keystone_authtoken]\nauth_type = password\nauth_url = http://127.0.0.1:1/v3\n"
)


@pytest.fixture(scope="module")
def cloud(keystone, tmp_path_factory):
    site, project = Site(tmp_path_factory.mktemp("cloud")), keystone.new_project()
    loaded = config.load(site.write(None, keystone.sections(http_connect_timeout=3, http_request_max_retries=0), a=99))
    users = {role: keystone.new_user(project, role) for role in ("member", "reader", "service")}
    with server.running(loaded, port=0) as url, closing(Tokens(loaded)) as tokens:
        yield SimpleNamespace(
            url=url,
            project=project,
            users=users,
            manager=site.manager(),
            admin=Client(url, keystone.admin.token),
            ours=Client(url, tokens.create("ops", admin=True).token),
            **{role: Client(url, keystone.token(name, project={"id": project})) for role, (name, _) in users.items()},
        )
    site.close()


@pytest.mark.slow
def test_projects_are_tenants_and_the_roles_mean_what_they_do_in_openstack(cloud, caplog):
    caplog.set_level(logging.DEBUG)
    volume, (name, user_id) = made(cloud.member.create(1)), cloud.users["member"]
    assert (volume["user_id"], cloud.manager.get_volume(volume["id"]).tenant) == (user_id, cloud.project)
    assert cloud.manager.volume_history(volume["id"])[0].actor == f"user {user_id} ({name})"
    snapshot = cloud.manager.create_snapshot(volume["id"])
    transfer = cloud.manager.create_transfer(cloud.manager.create_volume(1, tenant=cloud.project))
    ids = {"volume_id": volume["id"], "snapshot_id": snapshot.id, "transfer_id": transfer.id, "tenant": cloud.project}
    bodies = {"action": {"os-force_delete": None}, "snapshots": {"snapshot": {"volume_id": volume["id"]}}}
    bodies["os-volume-transfer"] = {"transfer": {"volume_id": volume["id"]}}
    for method, path in (each for each in operations(**ids) if each[0] != "GET"):
        assert cloud.reader.request(method, path, bodies.get(path.rpartition("/")[2], {})).status == 403, path
    for path in (f"volumes/{volume['id']}", "snapshots/detail", "os-volume-transfer", "limits"):
        assert (cloud.reader.get(f"/v3/{path}").status, cloud.service.get(f"/v3/{path}").status) == (200, 403)
    assert "os-vol-host-attr:host" in cloud.admin.get(f"/v3/volumes/{volume['id']}").json["volume"]
    assert cloud.member.get("/v3/os-services").status == 403
    assert cloud.member.token not in caplog.text and PASSWORD not in caplog.text


@pytest.mark.slow
def test_a_member_attaches_only_through_a_service(cloud):
    path, body = f"/v3/volumes/{made(cloud.member.create(1))['id']}/action", {"os-attach": {"instance_uuid": "vm"}}
    tokens = (cloud.member.token, "forged", cloud.service.token)
    assert [cloud.member.post(path, body, headers={"X-Service-Token": each}).status for each in tokens] == [
        401,
        401,
        202,
    ]
    assert cloud.member.post(path, {"os-detach": {}}, headers=FORGED).status == 403


@pytest.mark.slow
def test_only_a_token_of_keystones_that_has_a_project_says_who_is_asking(cloud, keystone):
    for token in (None, "forged", "é", cloud.ours.token):
        reply = Client(cloud.url, token).get("/v3/volumes", headers=FORGED)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, f'Keystone uri="{keystone.url}/v3"')
    for scope in ({}, {"system": {"all": True}}):
        reply = Client(cloud.url, keystone.token("admin", **scope)).get("/v3/volumes", headers=FORGED)
        assert "scoped to a project" in reply.fault["message"]
    assert cloud.member.get("/v3/os-services", headers=FORGED).status == 403
    assert (
        cloud.manager.get_volume(
            made(cloud.member.post("/v3/bob/volumes", {"volume": {"size": 1}}, headers=FORGED))["id"]
        ).tenant
        == cloud.project
    )
    password = {"Authorization": f"Basic {base64.b64encode(f':{cloud.ours.token}'.encode()).decode()}"}
    assert cloud.ours.get("/metrics").status == Client(cloud.url).get("/ui", headers=password).status == 200


@pytest.mark.slow
def test_a_keystone_that_hangs_is_a_503_for_new_tokens_only(cloud, keystone):
    new = Client(cloud.url, keystone.token(cloud.users["member"][0], project={"id": cloud.project}))
    assert cloud.member.get("/v3/volumes").status == 200
    with keystone.frozen():
        reply = new.get("/v3/volumes")
        assert (reply.status, reply.fault["reason"]) == (503, "identity_unavailable")
        assert cloud.member.get("/v3/volumes").status == Client(cloud.url).get("/healthz").status == 200
    assert new.get("/v3/volumes").status == 200


@pytest.mark.slow
def test_a_pasted_section_works_and_a_wrong_password_of_ours_is_not_the_users_fault(site, keystone):
    pasted = {
        "www_authenticate_uri": keystone.url,
        "memcached_servers": f"127.0.0.1:{free_port()}",
        "delay_auth_decision": True,
    }
    for more, status in ((pasted, 200), ({"password": "wrong"}, 503)):
        with server.running(config.load(site.write(None, keystone.sections(**more), a=1)), port=0) as url:
            assert Client(url, keystone.admin.token).get("/v3/volumes").status == status


def test_with_our_own_tokens_no_header_names_a_user_or_a_role(api):
    assert api.stranger.get("/v3/volumes", headers=FORGED).status == 401
    assert api.alice.get("/v3/os-services", headers=FORGED).status == 403
    volume = made(api.alice.post("/v3/volumes", {"volume": {"size": 1}}, headers=FORGED))
    assert api.manager.get_volume(volume["id"]).tenant == "alice"
    headers = FORGED | {"X-Service-Token": api.admin.token}
    assert api.alice.post(f"/v3/volumes/{volume['id']}/action", {"os-detach": {}}, headers=headers).status == 403


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SECTION + "pasword = sesame", "line \\d+: .*did you mean password"),
        (SECTION + "token_cache_time = soon", "token_cache_time"),
        (SECTION + "auth_section = other", "not supported"),
        (SECTION.replace("= password", "= magic"), "no such plugin"),
        (SECTION.replace("auth_url", "www_authenticate_uri"), "auth_url: is required"),
        ("[api]\nauth_strategy = keystone", "needs the section"),
    ],
)
def test_a_mistake_in_the_section_stops_the_start(site, text, said):
    with pytest.raises(errors.ConfigError, match=said) as raised:
        server.check(config.load(site.write(None, text, a=1)))
    assert "sesame" not in str(raised.value)
