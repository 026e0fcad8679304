import re

import pytest

from capacity.api import connections
from tests.api.conftest import made

pytestmark = pytest.mark.servers

ONE, TWO = {"host": "one", "initiator": "iqn.1"}, {"host": "two", "initiator": "iqn.2"}


class Held:
    """A tenant's volume on storage that maps, with an admin to attach it."""

    def __init__(self, site, serve, specs=None):
        self.api, self._storage = serve(only={"size_gb": 10, "maps_volumes": True}), site.storage("only")
        self.api.manager.create_type("kind", specs)
        self.id = made(self.api.alice.create(1, volume_type="kind"))["id"]

    def do(self, action, **arguments):
        return self.api.admin.act(self.id, f"os-{action}", **arguments)

    def attach(self, vm, connector):
        replies = [self.do("reserve"), self.do("initialize_connection", connector=connector)]
        replies.append(self.do("attach", instance_uuid=vm, mountpoint="/dev/vdb"))
        assert [each.status for each in replies] == [202, 200, 202], replies
        return replies[1].json["connection_info"]

    def shown(self):
        return self.api.alice.get(f"/v3/volumes/{self.id}").json["volume"]

    def mapped(self):
        return sorted(
            each["host"] for each in self._storage.mappings(self.api.manager.get_volume(self.id).backend_name)
        )


def test_a_host_takes_a_volume_alone_and_gives_it_back(site, serve):
    held = Held(site, serve)
    info = held.attach("vm-1", ONE)
    assert (info["driver_volume_type"], info["data"]["access_mode"]) == ("simulated", "rw") and info["data"]["password"]
    (attachment,) = held.shown()["attachments"]
    assert (attachment["server_id"], attachment["device"], attachment["host_name"]) == ("vm-1", "/dev/vdb", None)
    assert held.do("initialize_connection", connector=ONE).json["connection_info"] == info
    rivals = [held.do("reserve"), held.do("initialize_connection", connector=TWO), held.do("attach", instance_uuid="b")]
    assert [each.status for each in rivals] == [400, 409, 409] and held.mapped() == ["one"]
    assert held.do("force_delete").status == held.do("update_readonly_flag", readonly=True).status == 409

    assert held.do("terminate_connection", connector=TWO).status == 202 and held.mapped() == ["one"]
    assert held.do("terminate_connection", connector=ONE).status == 202
    assert (held.mapped(), held.shown()["status"]) == ([], "in-use")
    assert held.do("detach", attachment_id=attachment["attachment_id"]).status == 202
    assert held.shown()["status"] == "available" and held.api.manager.audit() == []


def test_a_multiattach_volume_keeps_a_mapping_that_another_holder_needs(site, serve):
    held = Held(site, serve, {"multiattach": "<is> True"})
    for vm, connector in (("vm-1", ONE), ("vm-2", ONE), ("vm-3", TWO)):
        held.attach(vm, connector)
    assert held.shown()["multiattach"] and held.mapped() == ["one", "two"]
    assert held.do("detach").status == 400 and held.do("retype", new_type="__DEFAULT__").status == 409
    for each, connector in zip(held.shown()["attachments"], (ONE, ONE, TWO), strict=True):
        assert connector["host"] in held.mapped()
        assert held.do("terminate_connection", connector=connector).status == 202
        assert held.do("detach", attachment_id=each["attachment_id"]).status == 202
    assert held.mapped() == []


def test_one_holders_calls_never_cut_off_another_that_is_attaching(site, serve):
    held = Held(site, serve, {"multiattach": "<is> True"})
    held.attach("vm-1", ONE)
    assert held.do("initialize_connection", connector=ONE).status == 200
    assert held.do("attach", instance_uuid="unreserved").status == 409

    assert held.do("reserve").status == 202
    for connector in (ONE, TWO, ONE):
        assert held.do("initialize_connection", connector=connector).status == 200
    assert held.do("attach", instance_uuid="vm-2").status == 202 and held.mapped() == ["one", "two"]

    assert (held.do("reserve").status, held.do("initialize_connection", connector=ONE).status) == (202, 200)
    assert (
        held.do("terminate_connection", connector=ONE).status == held.do("attach", instance_uuid="vm-3").status == 202
    )
    assert held.do("detach", attachment_id=held.shown()["attachments"][0]["attachment_id"]).status == 202
    assert held.mapped() == ["one", "two"]


@pytest.mark.parametrize(("action", "arguments"), [("terminate_connection", {"connector": ONE}), ("detach", {})])
def test_an_unmapping_that_failed_is_repeated_and_until_then_stops_a_transfer(site, serve, action, arguments):
    held = Held(site, serve)
    held.attach("vm-1", ONE)
    site.storage("only").fail("disconnect_volume")
    assert held.do(action, **arguments).status == 502 and held.mapped() == ["one"]
    assert held.api.alice.post("/v3/os-volume-transfer", {"transfer": {"volume_id": held.id}}).status == 409
    assert held.do(action, **arguments).status == 202 and held.mapped() == []


def test_a_tenant_never_reads_a_hosts_name(site, serve):
    held = Held(site, serve)
    assert held.do("attach", host_name="one").status == held.do("attach", host_name="one").status == 202
    assert held.do("initialize_connection", connector=ONE).status == 200
    replies = [held.api.alice.request(method, f"/v3/volumes/{held.id}") for method in ("GET", "DELETE")]
    assert not any(re.search(r"\bone\b", each.text) for each in replies) and held.shown()["status"] == "in-use"
    (attachment,) = held.api.admin.get(f"/v3/volumes/{held.id}").json["volume"]["attachments"]
    assert (attachment["host_name"], attachment["server_id"]) == ("one", None)


def test_a_reservation_that_a_host_has_connected_ends_only_with_that_connection(site, serve):
    held = Held(site, serve)
    assert held.api.alice.act(held.id, "os-reserve").status == 202
    assert (held.shown()["status"], held.shown()["attachments"]) == ("attaching", [])
    assert held.api.alice.delete(f"/v3/volumes/{held.id}").status == 409
    assert held.do("initialize_connection", connector=ONE).status == 200
    assert held.do("initialize_connection", connector=TWO).status == 409
    attempts = [held.do("unreserve"), held.do("force_delete"), held.do("reset_status", status="available")]
    assert {each.status for each in attempts} == {409} and held.mapped() == ["one"]
    assert held.do("terminate_connection", connector=ONE).status == held.do("unreserve").status == 202
    assert (held.mapped(), held.shown()["status"]) == ([], "available")


def test_a_connection_that_fails_leaves_the_volume_available(site, serve):
    held = Held(site, serve)
    site.storage("only").fail("connect_volume")
    assert held.do("initialize_connection", connector=ONE).status == 502
    assert (held.mapped(), held.shown()["status"]) == ([], "available")


def test_a_tenant_can_neither_learn_how_to_connect_nor_end_an_attachment(site, serve):
    held = Held(site, serve)
    held.attach("vm-1", ONE)
    for action in ("initialize_connection", "terminate_connection", "attach", "detach", "force_detach", "reset_status"):
        assert held.api.alice.act(held.id, f"os-{action}", connector=ONE).status == 403
    assert held.api.alice.act(held.id, "os-unreserve").status == 202
    assert (held.mapped(), held.shown()["status"]) == (["one"], "in-use")


def test_a_read_only_volume_is_handed_out_as_such(site, serve):
    held = Held(site, serve)
    assert held.api.alice.act(held.id, "os-update_readonly_flag", readonly=True).status == 202
    assert held.shown()["metadata"] == {"readonly": "True"}
    assert held.do("attach", instance_uuid="vm-1", mode="rw").status == 400
    assert held.attach("vm-1", ONE)["data"]["access_mode"] == "ro"
    assert held.api.manager.connection_info(held.id)["readonly"] is True
    assert held.do("update_readonly_flag", readonly=False).status == 409


def test_a_status_is_set_only_where_that_makes_it_true(site, serve):
    held = Held(site, serve)
    for status in ("error", "in-use", "creating", "deleting", "maintenance", None):
        assert held.do("reset_status", status=status).status == 400
    for status in ("available", "attaching", "available"):
        assert held.do("reset_status", status=status).status == 202 and held.shown()["status"] == status
    held.attach("vm-1", ONE)
    assert held.do("reset_status", status="available").status == 400
    assert held.do("reset_status", status="in-use", attach_status="detached").status == 400
    assert (held.mapped(), held.shown()["status"]) == (["one"], "in-use")


def test_files_and_rbd_images_are_described_as_os_brick_reads_them(site, serve):
    api = serve(files=site.files("files", total_capacity_gb=10, thin_provisioning=True))
    volume = api.manager.get_volume(made(api.alice.create(1))["id"])
    info = api.admin.act(volume.id, "os-initialize_connection", connector=ONE).json["connection_info"]
    assert (info["driver_volume_type"], info["data"]["device_path"]) == ("local", volume.location)
    image = {"kind": "rbd", "name": "pool/image", "hosts": [{"name": "::1", "port": 6789}], "auth_username": "u"}
    data = connections.in_cinders_form(volume, image)["data"]
    assert [data[key] for key in ("name", "hosts", "ports", "auth_enabled")] == ["pool/image", ["::1"], ["6789"], True]
