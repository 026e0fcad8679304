from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest

from tests.api.conftest import made, pages
from tests.support.site import claimed, eventually

pytestmark = pytest.mark.servers


def names(client, **query):
    return [each["name"] for each in client.get(f"/v3/volumes/detail?{urlencode(query)}").json["volumes"]]


def test_volume_is_created_changed_extended_and_deleted(any_site, serve):
    api = serve()
    volume = made(api.alice.create(2, name="db", description="rows", metadata={"a": "1"}, imageRef=None))
    path = f"/v3/volumes/{volume['id']}"
    assert (volume["status"], volume["size"], volume["metadata"]) == ("available", 2, {"a": "1"})
    assert api.alice.get(volume["links"][0]["href"]).json["volume"] == volume | {
        "os-vol-tenant-attr:tenant_id": "alice"
    }

    assert api.alice.put(path, {"volume": {"name": "数据 🙂"}}).json["volume"]["description"] == "rows"
    assert api.alice.put(path, {"volume": {"description": None, "metadata": {"b": "2"}}}).status == 200
    assert api.alice.act(volume["id"], "os-extend", new_size="5").status == 202
    now = api.alice.get(path).json["volume"]
    assert (now["name"], now["description"], now["metadata"], now["size"]) == ("数据 🙂", None, {"b": "2"}, 5)
    assert api.alice.act(volume["id"], "os-extend", new_size=4).status == 400
    assert api.alice.act(volume["id"], "os-extend", new_size=21).status == 413

    assert api.alice.delete(f"{path}?cascade=False").status == 202
    assert api.alice.get(path).status == 404
    assert claimed(api.manager) == {"bulk": 0, "fast": 0}


def test_sizes_are_rounded_up_and_holders_are_attachments(api):
    volume = api.manager.create_volume(1.25, tenant="alice")
    api.manager.attach_volume(volume, "vm-7")
    shown = api.alice.get(f"/v3/volumes/{volume.id}").json["volume"]
    assert (shown["size"], shown["status"], shown["attachments"][0]["server_id"]) == (2, "in-use", "vm-7")
    assert api.alice.delete(f"/v3/volumes/{volume.id}").status == 409
    assert api.admin.act(volume.id, "os-force_delete").status == 409


def test_what_the_product_lacks_is_a_400_and_no_volume(api):
    lacking = {"imageRef": "image", "backup_id": "backup"}
    for field, word in (lacking | {"group_id": "group_id", "multiattach": "multiattach", "sise": "size"}).items():
        for value in ("x", ""):
            reply = api.alice.create(1, **{field: value})
            assert reply.status == 400 and word in reply.fault["message"]
    assert api.alice.create(1, hints={"local_to_instance": "vm"}).status == 400
    assert "backups are not supported" in api.alice.post("/v3/backups", {"backup": {}}).fault["message"]
    assert api.manager.list_volumes() == []


def test_only_an_id_names_a_volume_in_a_path(api):
    like_an_id = "00000000-0000-4000-8000-000000000000"
    for name in ("db", "twin", "twin", like_an_id):
        made(api.alice.create(1, name=name))
        assert api.alice.get(f"/v3/volumes/{name}").status == 404
        assert api.admin.delete(f"/v3/volumes/{name}").status == 404
    assert len(api.manager.list_volumes()) == 4


def test_hints_keep_volumes_together_and_apart(api):
    first = api.manager.create_volume(1, tenant="alice", pools="fast")
    together = made(api.alice.create(1, hints={"same_host": [first.id]}))
    other = api.manager.create_volume(1, tenant="alice", pools="bulk")
    apart = made(api.alice.create(1, hints={"different_host": other.id}))
    assert [api.manager.get_volume(each["id"]).pool for each in (together, apart)] == ["fast", "fast"]
    assert api.alice.create(1, hints={"different_host": [first.id, other.id]}).status == 413


def test_idempotency_key_makes_one_volume_for_each_tenant(api):
    with ThreadPoolExecutor(4) as threads:
        ids = {made(reply)["id"] for reply in threads.map(lambda _: api.alice.create(3, key="k"), range(4))}
    assert len(ids) == 1
    assert api.alice.create(4, key="k").status == 409
    assert made(api.bob.create(4, key="k"))["id"] not in ids
    assert sum(claimed(api.manager).values()) == 7


def test_failed_create_names_its_volume_and_its_key_tries_again(site, serve):
    api = serve(only=10)
    site.storage("only").fail("create_volume")
    reply = api.alice.create(1, key="k")
    volume_id = reply.fault["volume_id"]
    assert reply.status == 502 and volume_id in reply.fault["message"]
    assert api.alice.get(f"/v3/volumes/{volume_id}").json["volume"]["status"] == "error"
    assert "simulated error" in api.admin.get(f"/v3/volumes/{volume_id}").json["volume"]["capacity:causes"][0]
    assert made(api.alice.create(1, key="k"))["id"] == volume_id


def test_lists_are_filtered_and_paged(api):
    for number in range(5):
        made(api.alice.create(1, name=f"v{number}", metadata={"odd": str(number % 2)}))
    found = pages(api.alice, "/v3/some-project/volumes?limit=2", "volumes")
    assert [[each["name"] for each in page] for page in found] == [["v0", "v1"], ["v2", "v3"], ["v4"]]
    assert set(found[0][0]) == {"id", "name", "links"}
    query = urlencode({"limit": 1, "metadata": {"odd": "1"}})
    assert [[each["name"] for each in page] for page in pages(api.alice, f"/v3/volumes/detail?{query}", "volumes")] == [
        ["v1"],
        ["v3"],
        [],
    ]
    assert names(api.alice, metadata='{"odd": "0"}', status="available", name="v2") == ["v2"]
    assert names(api.alice, status="maintenance") == names(api.alice, status="x") == names(api.alice, limit=0) == []
    sorted_pages = pages(api.alice, "/v3/volumes?sort=name&offset=1&limit=3", "volumes")
    assert [[each["name"] for each in page] for page in sorted_pages] == [["v3", "v2", "v1"], ["v0"]]
    assert api.alice.get("/v3/volumes?marker=x").status == api.alice.delete("/v3/volumes/").status == 404
    for bad in ("offset=-1", "limit=-1", "limit=x", "sort=colour", "sort=id:up", "metadata=x", "name=a&name=b"):
        assert api.alice.get(f"/v3/volumes?{bad}").status == 400


def test_admin_lists_its_own_unless_it_asks_and_can_name_any(api):
    made(api.admin.create(1, name="ours"))
    hers = api.manager.create_volume(1, "hers", tenant="alice", pools="fast")
    assert names(api.admin) == names(api.admin, all_tenants="False") == ["ours"]
    assert names(api.admin, all_tenants="True") == ["ours", "hers"]
    assert names(api.admin, project_id="alice") == names(api.admin, all_tenants=1, host="fast") == ["hers"]
    assert api.admin.get(f"/v3/volumes/{hers.id}").json["volume"]["os-vol-host-attr:host"] == "capacity@fast#fast"
    for host in ("capacity@fast#fast", "capacity@fast"):
        assert names(api.admin, all_tenants=1, host=host) == ["hers"]
    assert api.admin.delete(f"/v3/volumes/{hers.id}").status == 202


def test_metadata_is_merged_replaced_and_removed_whatever_its_keys(api):
    path = f"/v3/volumes/{made(api.alice.create(1, metadata={'a': '1'}))['id']}/metadata"
    assert api.alice.post(path, {"metadata": {"b": "2"}}).json == {"metadata": {"a": "1", "b": "2"}}
    assert api.alice.put(path, {"metadata": {"c": "3"}}).json == {"metadata": {"c": "3"}}
    assert api.alice.post(path, {"metadata": {"c": None}}).status == 400
    for key in ("k8s.io/name", "%2F", "ä ?#"):
        item = f"{path}/{quote(key, safe='')}"
        assert api.alice.put(item, {"meta": {key: "v"}}).status == 200
        assert api.alice.get(f"{path}/{quote(key)}").json == {"meta": {key: "v"}}
        assert [api.alice.delete(item).status for _ in range(2)] == [200, 404]
    assert api.alice.get(path).json == {"metadata": {"c": "3"}}


def test_a_volume_with_snapshots_is_deleted_by_cascade(site, serve):
    api = serve()
    volume_id = made(api.alice.create(1))["id"]
    (manager := site.manager()).create_snapshot(volume_id)
    statuses = [api.alice.delete(f"/v3/volumes/{volume_id}?cascade={word}").status for word in ("False", "x", "True")]
    assert (statuses, manager.list_snapshots()) == ([409, 400, 202], [])


def test_a_retype_moves_only_on_demand(api):
    api.manager.create_type("quick", {"volume_backend_name": "fast"})
    path = f"/v3/volumes/{(volume_id := made(api.alice.create(1))['id'])}"
    refused = api.alice.act(volume_id, "os-retype", new_type="quick")
    assert refused.status == 400 and "have to move" in refused.text and "bulk" not in refused.text
    assert api.alice.act(volume_id, "os-retype", new_type="quick", migration_policy="on-demand").status == 202
    eventually(lambda: api.manager.list_work() == [])
    shown = api.admin.get(path).json["volume"]
    assert (shown["volume_type"], shown["migration_status"]) == ("quick", "success")
    assert claimed(api.manager) == {"bulk": 0, "fast": 1}


def test_unmanage_leaves_the_data_and_manage_takes_it_back(site, api):
    def manage(kind, **fields):
        return api.admin.post(f"/v3/os-{kind}-manage", {kind: fields})

    volume = api.manager.create_volume(2, pools="fast", tenant="alice")
    snapshot = api.manager.create_snapshot(volume)
    assert api.admin.act(volume.id, "os-unmanage").status == 409
    assert api.admin.post(f"/v3/snapshots/{snapshot.id}/action", {"os-unmanage": None}).status == 202
    for_a_volume = manage("volume", host="capacity@fast", ref={"source-id": snapshot.id})
    assert "is a snapshot" in for_a_volume.fault["message"]
    assert api.admin.act(volume.id, "os-unmanage").status == 202
    assert api.manager.list_volumes() == [] and len(site.storage("fast").volumes()) == 2
    other = api.manager.create_volume(1, pools="fast")
    assert manage("snapshot", volume_id=other.id, ref={"source-name": volume.backend_name}).status == 400

    back = made(manage("volume", host="capacity@fast#fast", ref={"source-name": volume.backend_name}, bootable=True))
    assert (back["id"], back["size"], back["bootable"], back["os-vol-tenant-attr:tenant_id"]) == (
        volume.id,
        2,
        "true",
        "ops",
    )
    assert manage("snapshot", volume_id=volume.id, ref={"source-id": snapshot.id}).json["snapshot"]["id"] == snapshot.id
    assert claimed(api.manager)["fast"] == 5 and api.manager.audit() == []
