"""The unmodified `openstack` command and openstacksdk, against a real process."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.api.clients import Clients, forking
from tests.support.keystone import BIN
from tests.support.service import Service, new_token
from tests.support.site import Site, eventually

HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.slow,
    pytest.mark.servers,
    pytest.mark.xdist_group("openstack"),
    pytest.mark.skipif(not (BIN / "openstack").exists(), reason="run .ci/openstack to install the client"),
]


class Cloud(Clients):
    def __init__(self, site, service, forks):
        super().__init__(forks)
        self.manager = site.manager()
        self.url = service.url
        self._home = str(site.folder)
        self._tokens = {name: new_token(site.path, name, name == "ops") for name in ("ops", "alice", "bob")}

    def environment(self, tenant, path="/v3", **more):
        auth = {"OS_AUTH_TYPE": "admin_token", "OS_ENDPOINT": self.url + path, "OS_TOKEN": self._tokens[tenant]}
        return {"HOME": self._home, **auth, **more}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("cloud"))
    site.write(fast=site.files("fast", total_capacity_gb=10, thin_provisioning=True), bulk=20)
    with forking(site.folder) as forks, Service(site.path) as service:
        yield Cloud(site, service, forks)
    site.close()


def test_volume_is_created_listed_shown_renamed_extended_migrated_and_deleted(cloud):
    created = cloud.read("alice", "volume create --size 1 --property a=1 --property b=2 'my db/1'")
    assert (created["status"], created["os-vol-host-attr:host"]) == ("available", None)
    cloud.do("alice", "volume set --name pg --size 2 --property c=3 'my db/1'")
    cloud.do("alice", "volume unset --property a pg")
    (listed,) = cloud.read("alice", "volume list --long --property c=3")
    assert (listed["Name"], listed["Size"], listed["Properties"]) == ("pg", 2, {"b": "2", "c": "3"})

    cloud.do("ops", f"volume migrate --host fast {created['id']}")
    eventually(lambda: cloud.manager.list_work() == [])
    assert cloud.read("ops", f"volume show {created['id']}")["os-vol-host-attr:host"] == "capacity@fast#fast"

    cloud.manager.attach_volume("pg", "vm-7")
    # The client looks holders up as servers, and needs some address for that.
    compute = {"OS_COMPUTE_ENDPOINT_OVERRIDE": f"{cloud.url}/v3"}
    assert "Attached to vm-7" in cloud.do("ops", "volume list --project alice", **compute)
    cloud.manager.detach_volume("pg", "vm-7")
    cloud.do("alice", "volume delete pg")
    assert cloud.manager.list_volumes(tenant="alice") == []


def test_types_are_managed_and_pools_listed(cloud):
    cloud.do("ops", "volume type create --property volume_backend_name=fast --property spare=1 gold")
    cloud.do("ops", "volume type set --description quick --property provisioning:type=thin gold")
    cloud.do("ops", "volume type unset --property spare gold")
    (listed, _) = cloud.read("alice", "volume type list --long")
    assert (listed["Description"], listed["Properties"]) == ("quick", {"provisioning:type": "thin"})
    assert cloud.read("ops", "volume create --size 3 --type gold typed")["type"] == "gold"
    pools = cloud.read("ops", "volume backend pool list --long")
    assert {each["Capabilities"]["name"]: each["Capabilities"]["allocated_capacity_gb"] for each in pools} == {
        "bulk": 0,
        "fast": 3,
    }
    cloud.do("ops", "volume delete --force typed")
    cloud.do("ops", "volume type delete gold")
    assert cloud.manager.list_types() == []


def test_quota_is_set_shown_and_lifted(cloud):
    cloud.do("ops", "quota set --gigabytes 2 bob")
    shown = cloud.read("bob", "quota show --volume --usage bob")
    assert {each["Resource"]: each["Limit"] for each in shown}["gigabytes"] == 2
    assert [each["Project ID"] for each in cloud.read("ops", "quota list --volume")] == ["bob"]
    cloud.do("ops", "quota delete --volume bob")
    assert cloud.manager.get_quota("bob").limit_gb is None


def test_refusals_are_printed(cloud):
    assert "There is no room for this request." in cloud.refusal("alice", "volume create --size 99 big")
    assert "bulk: needs 99 GB, has room for 20" in cloud.refusal("ops", "volume create --size 99 big")
    assert "backups are not supported" in cloud.refusal("alice", "volume backup list")
    images = {"OS_IMAGE_ENDPOINT_OVERRIDE": f"{cloud.url}/v3", "OS_IMAGE_API_VERSION": "2"}
    assert "images are not supported" in cloud.refusal("alice", "volume create --size 1 --image debian boot", **images)
    assert cloud.manager.list_volumes() == []


@pytest.mark.parametrize("path", ["", "/v3/alice"])
def test_endpoint_may_lack_the_version_or_have_a_project(cloud, path):
    assert cloud.read("alice", "volume list", path=path) == []


def test_the_command_itself_works_with_basic_auth(cloud):
    environment = cloud.environment("ops") | {"OS_AUTH_TYPE": "http_basic", "OS_USERNAME": "anyone"}
    environment["OS_PASSWORD"] = environment.pop("OS_TOKEN")
    command = [BIN / "openstack", *shlex.split("volume backend pool list -f value")]
    assert subprocess.check_output(command, env=environment, text=True, timeout=120).split() == [
        "capacity@bulk#bulk",
        "capacity@fast#fast",
    ]


def test_sdk_does_the_same(cloud):
    command = [BIN / "python", "-I", HERE / "openstack_sdk.py"]
    assert subprocess.check_output(command, env=cloud.environment("ops"), text=True, timeout=120) == "done\n"
    assert (cloud.manager.list_volumes(), cloud.manager.audit()) == ([], [])
