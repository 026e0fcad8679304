import json
import threading
from functools import partial
from unittest import mock

import pytest

from capacity import VolumeManager
from capacity.model import TENANT_TAG
from capacity.testing.simulated import SimulatedDriver
from tests.api.conftest import made
from tests.support.site import at_once, claimed, eventually

pytestmark = pytest.mark.servers


def take(client, volume_id, headers=None, **fields):
    return client.post("/v3/snapshots", {"snapshot": {"volume_id": volume_id, **fields}}, headers=headers)


def test_a_snapshot_is_taken_listed_cloned_and_deleted_with_its_volume(api):
    volume_id = made(api.alice.create(2))["id"]
    assert api.alice.act(volume_id, "os-set_bootable", bootable="true").status == 200
    key = {"Idempotency-Key": "k"}
    first, again = (take(api.alice, volume_id, key, name="s", metadata={"a": "1"}).json["snapshot"] for _ in range(2))
    assert first == again and (first["status"], first["size"], first["volume_id"]) == ("available", 2, volume_id)
    assert api.alice.post(f"/v3/snapshots/{first['id']}/metadata", {"metadata": {"b": "2"}}).status == 200
    (listed,) = api.alice.get(f"/v3/snapshots/detail?volume_id={volume_id}&name=s").json["snapshots"]
    assert listed["metadata"] == {"a": "1", "b": "2"}
    assert (
        api.alice.get(f"/v3/volumes/{first['id']}").status == api.alice.get(f"/v3/snapshots/{volume_id}").status == 404
    )

    clone = made(api.alice.create(None, snapshot_id=first["id"]))
    assert (clone["size"], clone["snapshot_id"], clone["bootable"]) == (2, first["id"], "true")
    assert api.alice.create(1, source_volid=volume_id).status == 400
    assert api.alice.delete(f"/v3/volumes/{volume_id}").status == 409
    assert api.alice.delete(f"/v3/volumes/{volume_id}?cascade=true").status == 202
    assert api.alice.get("/v3/snapshots").json == {"snapshots": []} and sum(claimed(api.manager).values()) == 2


def test_an_attached_volume_needs_force(api):
    volume = api.manager.attach_volume(api.manager.create_volume(1, tenant="alice"), "vm")
    assert [take(api.alice, volume.id, force=force).status for force in (None, "False", True)] == [400, 400, 202]


def test_an_admins_snapshot_is_the_tenants_and_an_admins_clone_is_its_own(api):
    volume_id = made(api.alice.create(1))["id"]
    snapshot_id, clone = (
        take(api.admin, volume_id).json["snapshot"]["id"],
        made(api.admin.create(1, source_volid=volume_id)),
    )
    assert (api.manager.get_snapshot(snapshot_id).tenant, api.manager.get_volume(clone["id"]).tenant) == (
        "alice",
        "ops",
    )


def test_a_tenants_copies_go_on_after_their_answers_and_hold_up_nobody_else(serve):
    api, may_end = serve(extra="[api]\nthreads = 2", only={"size_gb": 20, "snapshots": "none"}), threading.Event()
    sources, retag = [api.manager.create_volume(1, tenant="alice") for _ in range(5)], SimulatedDriver.adopt_volume

    def slow_to_finish(driver, copy):
        assert copy.tags[TENANT_TAG] != "alice" or may_end.wait(60)
        return retag(driver, copy)

    with mock.patch.object(SimulatedDriver, "adopt_volume", slow_to_finish):
        clones = [made(api.alice.create(2, source_volid=each.id)) for each in sources[:4]]
        assert {each["status"] for each in clones} == {"creating"} and take(api.alice, sources[4].id).status == 429
        assert take(api.bob, made(api.bob.create(1))["id"]).status == 202
        may_end.set()
        eventually(lambda: {each.status for each in api.manager.list_volumes()} == {"available"})
    assert eventually(lambda: api.manager.list_work() == []) and claimed(api.manager) == {"only": 15}


def test_copies_that_are_asked_for_together_keep_to_the_tenants_limit(site, serve):
    api, may_end = serve(only={"size_gb": 20, "snapshots": "none"}), threading.Event()
    sources = [api.manager.create_volume(1, tenant="alice") for _ in range(6)]
    together, retag = threading.Barrier(len(sources)), SimulatedDriver.adopt_volume
    create = VolumeManager.create_volume

    def create_together(*args, **keywords):
        together.wait(60)
        return create(*args, **keywords)

    def slow_to_finish(driver, copy):
        assert may_end.wait(60)
        return retag(driver, copy)

    with (
        mock.patch.object(VolumeManager, "create_volume", create_together),
        mock.patch.object(SimulatedDriver, "adopt_volume", slow_to_finish),
    ):
        replies = at_once(*(partial(api.alice.create, 1, source_volid=each.id) for each in sources))
        may_end.set()
        eventually(lambda: api.manager.list_work() == [])
    assert sorted(reply.status for reply in replies) == [202] * 4 + [429] * 2
    assert [each.status for each in api.manager.list_volumes()] == ["available"] * 10
    assert (claimed(api.manager), api.manager.audit()) == ({"only": 10}, [])


def test_to_see_anothers_volume_is_not_to_clone_it(site, serve):
    rules = {"all_tenants": "project_id:bob", "volume:get": "@"}
    (site.folder / "policy.yaml").write_text(json.dumps(rules))
    api = serve(extra="[api]\npolicy_file = policy.yaml")
    volume_id = made(api.alice.create(1))["id"]
    assert api.bob.get(f"/v3/volumes/{volume_id}").status == 200
    assert api.bob.create(1, source_volid=volume_id).status == 403
    assert api.bob.create(1, snapshot_id=api.manager.create_snapshot(volume_id).id).status == 403
