"""Types, quotas, pools and the scheduler's actions."""

from datetime import UTC, datetime
from urllib.parse import quote

import pytest

from tests.api.conftest import made, pages
from tests.support.site import eventually

pytestmark = pytest.mark.servers


def test_type_steers_volumes_and_a_tenant_reads_only_its_harmless_specs(api):
    harmless = {"provisioning:type": "thick", "resources:iops": "0"}
    body = {"volume_type": {"name": "gold", "extra_specs": harmless, "os-volume-type-access:is_public": True}}
    path = f"/v3/types/{api.admin.post('/v3/types', body).json['volume_type']['id']}"
    assert api.admin.post("/v3/types", body).status == 409
    assert api.admin.post(f"{path}/extra_specs", {"extra_specs": {"volume_backend_name": "bulk"}}).status == 200
    assert api.admin.put(f"{path}/extra_specs/volume_backend_name", {"volume_backend_name": "fast"}).status == 200
    volume = made(api.alice.create(1, volume_type="gold"))
    assert (volume["volume_type"], api.manager.get_volume(volume["id"]).pool) == ("gold", "fast")

    assert api.admin.get(path).json["volume_type"]["extra_specs"] == harmless | {"volume_backend_name": "fast"}
    assert api.alice.get(path).json["volume_type"]["extra_specs"] == harmless
    assert api.alice.get("/v3/types?is_public=None").json["volume_types"][0]["extra_specs"] == harmless
    assert api.alice.get(f"{path}/extra_specs").json == {"extra_specs": harmless}
    assert api.alice.get(f"{path}/extra_specs/volume_backend_name").status == 404

    assert api.admin.delete(path).status == 409
    api.manager.delete_volume(volume["id"])
    assert [api.admin.delete(path).status for _ in range(2)] == [202, 404]


def type_names(client, query=""):
    return [each["name"] for each in client.get(f"/v3/types{query}").json["volume_types"]]


def test_cinders_default_type_stands_for_none(serve):
    api = serve({"default_volume_type": "gold"})
    api.manager.create_type("gold")
    assert api.alice.create(1, volume_type="__DEFAULT__").status == 404
    default = api.admin.get("/v3/types/__DEFAULT__").json["volume_type"]
    plain, gold = made(api.admin.create(1, volume_type=default["id"])), made(api.alice.create(1))
    assert (plain["volume_type"], gold["volume_type"]) == ("__DEFAULT__", "gold")
    assert api.admin.act(gold["id"], "os-retype", new_type="__DEFAULT__").status == 202
    assert [each.volume_type for each in api.manager.list_volumes()] == [None, None]
    assert api.admin.post("/v3/types/__DEFAULT__/extra_specs", {"extra_specs": {"a": "1"}}).status == 400
    assert api.admin.delete(f"/v3/types/{default['id']}").status == 400
    assert api.admin.post("/v3/types", {"volume_type": {"name": "__DEFAULT__"}}).status == 409
    api.manager.create_type("spare")
    assert api.admin.put("/v3/types/spare", {"volume_type": {"name": "__DEFAULT__"}}).status == 409


def test_a_private_type_exists_only_for_its_tenants(api):
    def access(word):
        return api.admin.post("/v3/types/p/action", {f"{word}ProjectAccess": {"project": "alice"}}).status

    assert not api.admin.post("/v3/types", {"volume_type": {"name": "p", "is_public": False}}).json["volume_type"][
        "is_public"
    ]
    his = made(api.bob.create(1))["id"]
    assert access("add") == 202 and made(api.alice.create(1, volume_type="p"))["volume_type"] == "p"
    assert (type_names(api.alice), type_names(api.bob, "?is_public=None")) == (["p", "__DEFAULT__"], ["__DEFAULT__"])
    assert type_names(api.admin, "?is_public=False") == ["p"] and type_names(api.admin, "?is_public=True") == [
        "__DEFAULT__"
    ]
    refused = [api.bob.create(1, volume_type="p"), api.bob.act(his, "os-retype", new_type="p")]
    assert {each.status for each in (*refused, api.bob.get("/v3/types/p/extra_specs"))} == {404}
    assert access("remove") == 202 and api.alice.create(1, volume_type="p").status == 404
    hers = api.manager.list_volumes(tenant="alice")[0].id
    assert [api.alice.create(1, source_volid=hers, volume_type=kind).status for kind in (None, "__DEFAULT__")] == [
        400,
        202,
    ]
    assert api.admin.put("/v3/types/p", {"volume_type": {"is_public": True}}).status == 200
    assert access("add") == 400 and made(api.bob.create(1, volume_type="p"))


def test_a_quota_that_was_read_can_be_sent_back_but_no_limit_that_would_have_no_effect(api):
    path, of_all = "/v3/os-quota-sets/alice", "/v3/os-quota-class-sets/default"
    assert api.admin.put(of_all, {"quota_class_set": {"gigabytes": 9}}).json["quota_class_set"]["gigabytes"] == 9
    assert api.admin.put(path, api.admin.get(path).json).json["quota_set"]["gigabytes"] == 9
    assert api.admin.put(path, {"quota_set": {"backups": 3}}).status == 400
    api.manager.create_snapshot(made(api.alice.create(2))["id"])
    shown = api.alice.get("/v3/limits").json["limits"]["absolute"]
    assert [shown[key] for key in ("maxTotalVolumeGigabytes", "totalGigabytesUsed", "totalSnapshotsUsed")] == [9, 4, 1]
    assert api.bob.get("/v3/limits?project_id=alice").status == 403


def test_backends_are_services_that_can_be_disabled_and_have_zones(site, serve):
    api = serve(a={"size_gb": 9, "pool_count": 2, "backend_availability_zone": "east"}, b=5)

    def switch(word):
        return api.admin.put(f"/v3/os-services/{word}", {"host": "capacity@a", "binary": "cinder-volume"}).status

    def services():
        return {s["host"]: (s["status"], s["state"]) for s in api.admin.get("/v3/os-services").json["services"]}

    hers = made(api.alice.create(2, availability_zone="east"))["id"]
    assert api.admin.get(f"/v3/volumes/{hers}").json["volume"]["os-vol-host-attr:host"] == "capacity@a#p0"
    (total, _) = api.admin.get("/v3/os-hosts/capacity@a").json["host"]
    assert (total["resource"]["project"], total["resource"]["total_volume_gb"]) == ("(total)", "2")
    assert switch("disable") == 200 and api.alice.create(1, availability_zone="east").status == 413
    assert "no zone 'west'; there are: east" in api.alice.create(1, availability_zone="west").fault["message"]
    (zone,) = api.alice.get("/v3/os-availability-zone").json["availabilityZoneInfo"]
    assert zone == {"zoneName": "east", "zoneState": {"available": False}}
    assert services() == {"capacity@a": ("disabled", "up"), "capacity@b": ("enabled", "up")}
    assert switch("enable") == 200 and made(api.alice.create(1, availability_zone="east"))


def test_types_have_a_default_and_keep_their_names_while_in_use(serve):
    api = serve({"default_volume_type": "b"})
    assert api.alice.get("/v3/types/default").status == 404
    for name in "abc":
        api.manager.create_type(name)
    assert api.alice.get("/v3/types/default").json["volume_type"]["name"] == "b"
    assert [len(page) for page in pages(api.alice, "/v3/types?limit=2", "volume_types")] == [2, 1]
    assert api.alice.get("/v3/types?is_public=False").json == {"volume_types": []}
    made(api.alice.create(1, volume_type="a"))
    renames = [("a", "z"), ("b", "z"), ("c", "a"), ("c", "z")]
    statuses = [api.admin.put(f"/v3/types/{old}", {"volume_type": {"name": new}}).status for old, new in renames]
    assert statuses == [409, 409, 409, 200]
    assert type_names(api.alice, "?sort=name") == ["z", "b", "a"]
    assert type_names(api.alice, "?name=z") == ["z"]
    assert api.admin.put("/v3/types/a", {"volume_type": {"description": "x"}}).json["volume_type"]["description"] == "x"
    assert api.admin.post("/v3/types/a/extra_specs", {"extra_specs": {"provisioning:type": "x"}}).status == 400


def test_quota_refuses_with_a_413_until_it_is_lifted(api):
    path = "/v3/os-quota-sets/alice"
    assert api.admin.put(path, {"quota_set": {"gigabytes": 5, "volumes": "2"}}).json["quota_set"]["volumes"] == 2
    made(api.alice.create(4))
    refusal = api.alice.create(2)
    assert refusal.json["overLimit"]["reason"] == "quota_exceeded" and "4 of its 5 GB" in refusal.fault["message"]
    assert api.alice.get(f"{path}?usage=True").json["quota_set"]["gigabytes"] == {
        "limit": 5,
        "in_use": 4,
        "reserved": 0,
    }
    assert api.alice.get(f"{path}/defaults").json["quota_set"]["gigabytes"] == -1
    assert api.admin.put(path, {"quota_set": {"gigabytes_gold": 1}}).status == 400
    assert api.admin.delete(path).status == 200
    made(api.alice.create(2))
    assert [each["id"] for each in api.admin.get("/v3/projects").json["projects"]] == ["alice", "bob", "ops"]


def test_pools_have_cinders_figures(site, serve):
    thin = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2}
    api = serve(thin=thin | {"extra_capabilities": '{"tier": "gold"}'}, small=1)
    made(api.alice.create(30))
    assert pages(api.admin, "/v3/scheduler-stats/get_pools?limit=1", "pools") == [
        [{"name": "capacity@small#small"}],
        [{"name": "capacity@thin#thin"}],
    ]
    shown = api.admin.get("/v3/scheduler-stats/get_pools?detail=True").json["pools"][1]["capabilities"]
    expected = {"total_capacity_gb": 100, "free_capacity_gb": 100, "allocated_capacity_gb": 30, "room_gb": 170}
    assert shown.items() >= (expected | {"provisioned_capacity_gb": 30, "tier": "gold", "state": "up"}).items()


def test_scheduler_actions_are_listed_by_time_paged_and_shown(api):
    first = made(api.alice.create(1))
    between = datetime.now(UTC)
    made(api.bob.create(2))
    assert api.bob.create(50).status == 413

    def sizes(query):
        found = pages(api.admin, f"/v3/scheduler-actions?{query}", "scheduler_actions")
        return [[each["size_gb"] for each in page] for page in found]

    assert sizes("limit=2") == [[50, 2], [1]]
    assert sizes(f"since={quote(between.isoformat())}&limit=1") == [[50], [2]]
    assert sizes(f"until={between.replace(tzinfo=None).isoformat()}") == sizes(f"volume_id={first['id']}") == [[1]]
    assert sizes("project_id=bob&outcome=placed") == [[2]]
    for bad in ("since=yesterday", "until=0001-01-01T00:00%2B05:00", "outcome=x"):
        assert api.admin.get(f"/v3/scheduler-actions?{bad}").status == 400
    refused = api.admin.get("/v3/scheduler-actions").json["scheduler_actions"][0]
    shown = api.admin.get(f"/v3/scheduler-actions/{refused['id']}").json["scheduler_action"]
    assert {each["pool"]: each["kind"] for each in shown["verdicts"]} == {"fast": "full", "bulk": "full"}
    assert api.admin.get("/v3/scheduler-actions/none").status == 404


def test_dry_run_explains_and_claims_nothing(api):
    def dry_run(size, query=""):
        return api.admin.post(f"/v3/scheduler-actions/dry-run{query}", {"volume": {"size": size}}).json["dry_run"]

    assert dry_run(15)["pool"] == "bulk"
    assert (dry_run(25)["pool"], dry_run(25)["largest_gb"]) == (None, 20)
    api.manager.set_quota("alice", gb=1)
    assert "tenant alice needs 15" in dry_run(15, "?project_id=alice")["quota"]
    assert (api.manager.list_volumes(), api.manager.list_work()) == ([], [])


def test_the_default_quota_is_shown_and_a_delete_goes_back_to_it(api):
    api.manager.set_default_quota(gb=3)
    api.admin.put("/v3/os-quota-sets/alice", {"quota_set": {"gigabytes": -1}})
    assert api.alice.get("/v3/os-quota-sets/alice/defaults").json["quota_set"]["gigabytes"] == 3
    assert (api.alice.create(4).status, api.bob.create(4).status) == (202, 413)
    api.admin.delete("/v3/os-quota-sets/alice")
    assert api.alice.get("/v3/os-quota-sets/alice").json["quota_set"]["gigabytes"] == 3


def test_a_type_that_no_pool_matches_is_a_warning_for_the_admin_and_a_reason_for_the_tenant(api):
    saved = api.admin.post("/v3/types", {"volume_type": {"name": "gold\u2605", "extra_specs": {"tier": "gold"}}})
    assert saved.status == 200 and "no pool matches the volume type gold" in saved.headers["Warning"]
    message = api.alice.create(1, volume_type="gold\u2605").fault["message"]
    assert message.startswith("No storage matches the volume type gold") and "bulk" not in message
    mended = api.admin.post(f"/v3/types/{saved.json['volume_type']['id']}/extra_specs", {"extra_specs": {"a:b": "c"}})
    assert "Warning" in mended.headers


def test_the_history_names_the_token_also_for_a_move_that_outlasts_its_request(api):
    volume_id = api.alice.create(1).json["volume"]["id"]
    assert api.admin.act(volume_id, "os-migrate_volume", assume_idle=True).status == 202
    eventually(lambda: api.alice.delete(f"/v3/volumes/{volume_id}").status == 202)
    tokens = {f"token {each.id}": each.tenant for each in api.tokens.list()}
    done = [(each.action, tokens[each.actor]) for each in api.manager.volume_history(volume_id)]
    assert done == [("create", "alice"), ("move", "ops"), ("delete", "alice")]
