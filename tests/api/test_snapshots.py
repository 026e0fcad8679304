import threading
from unittest import mock

import pytest

from capacity.manager import jobs
from capacity.testing.simulated import SimulatedDriver
from tests.api.conftest import made
from tests.support.site import claimed, eventually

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


def test_a_copy_goes_on_after_its_answer_and_one_too_many_is_waited_for(serve):
    api, held_up, may_end = serve(only={"size_gb": 10, "snapshots": "none"}), threading.Event(), threading.Event()
    first, second = (api.manager.create_volume(1, tenant="alice") for _ in range(2))
    retag = SimulatedDriver.adopt_volume

    def slow_to_finish(driver, copy):
        if not held_up.is_set():
            held_up.set()
            assert may_end.wait(60)
        return retag(driver, copy)

    with mock.patch.object(jobs, "MAX_COPIES", 1), mock.patch.object(SimulatedDriver, "adopt_volume", slow_to_finish):
        slow = made(api.alice.create(2, source_volid=first.id))
        assert slow["status"] == "creating" and held_up.wait(60)
        assert take(api.alice, second.id).json["snapshot"]["status"] == "available"
        may_end.set()
        eventually(lambda: api.alice.get(f"/v3/volumes/{slow['id']}").json["volume"]["status"] == "available")
    assert claimed(api.manager) == {"only": 5} and api.manager.audit() == []
