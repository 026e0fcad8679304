"""`openstack` and `cinder`, signed in with passwords at a real Keystone."""

import re

import pytest

from tests.api.clients import Clients, forking
from tests.support.keystone import PASSWORD
from tests.support.service import Service
from tests.support.site import eventually

pytest_plugins = ["tests.support.keystone"]
pytestmark = [pytest.mark.slow, pytest.mark.servers, pytest.mark.xdist_group("openstack")]


class Cloud(Clients):
    def __init__(self, site, keystone, forks):
        super().__init__(forks)
        self.manager, self._common = site.manager(), {"HOME": str(site.folder), "OS_AUTH_URL": f"{keystone.url}/v3"}
        self.projects = {user: keystone.new_project() for user in ("ops", "alice", "bob")}
        self._names = {
            user: keystone.new_user(project, "admin" if user == "ops" else "member")[0]
            for user, project in self.projects.items()
        }

    def environment(self, user):
        own = {"OS_USERNAME": self._names[user], "OS_PASSWORD": PASSWORD, "OS_PROJECT_ID": self.projects[user]}
        return self._common | own | {"OS_USER_DOMAIN_ID": "default"}

    def volume(self, name):
        eventually(lambda: self.manager.list_work() == [])
        return self.manager.get_volume(name)


@pytest.fixture
def cloud(site, keystone):
    files = site.files("files", total_capacity_gb=20, thin_provisioning=True, backend_availability_zone="east")
    site.write(None, keystone.sections(), files=files, other=5)
    with forking(site.folder) as forks, Service(site.path) as service, keystone.listing(service.url):
        yield (made := Cloud(site, keystone, forks))
    assert made.manager.audit() == []


def field(table, name):
    return re.search(rf"\| {name} +\| (\S+)", table)[1]


def test_openstack(cloud):
    alice = cloud.projects["alice"]
    cloud.do("ops", f"volume type create --private --project {alice} --property volume_backend_name=other gold")
    assert cloud.read("ops", "volume type show gold")["access_project_ids"] == [alice]
    assert [each["Name"] for each in cloud.read("bob", "volume type list")] == ["__DEFAULT__"]
    cloud.do("alice", "volume create --size 1 --availability-zone east --bootable --read-only db")
    assert (cloud.volume("db").bootable, cloud.volume("db").readonly) == (True, True)
    cloud.do("alice", "volume snapshot create --volume db --property a=1 before")
    cloud.volume("db")
    cloud.do("alice", "volume snapshot set --name old --property b=2 before")
    assert cloud.read("alice", "volume snapshot show old")["properties"] == {"a": "1", "b": "2"}
    assert [each["Name"] for each in cloud.read("alice", "volume snapshot list --volume db --long")] == ["old"]
    cloud.do("alice", "volume create --snapshot old copy")
    cloud.do("alice", "volume create --source db twin")
    cloud.volume("twin")
    cloud.do("alice", "volume set --type gold --migration-policy on-demand copy")
    assert cloud.volume("copy").pool == "other"

    offer = cloud.read("alice", "volume transfer request create --name gift twin")
    assert [each["Name"] for each in cloud.read("alice", "volume transfer request list")] == ["gift"]
    cloud.do("bob", f"volume transfer request accept --auth-key {offer['auth_key']} {offer['id']}")
    twin = cloud.volume("twin")
    assert twin.tenant == cloud.projects["bob"]
    cloud.do("ops", f"volume delete --remote {twin.id}")
    cloud.do("ops", f"volume create --remote-source source-name={twin.backend_name} --host capacity@files#files back")
    assert cloud.volume("back").id == twin.id

    cloud.do("ops", "quota set --default --gigabytes 50")
    assert {"Name": "max_total_volume_gigabytes", "Value": 50} in cloud.read("alice", "limits show --absolute")
    assert cloud.read("alice", "availability zone list --volume")[0]["Zone Name"] == "east"
    cloud.do("ops", "volume service set --disable capacity@other cinder-volume")
    assert [each["Status"] for each in cloud.read("ops", "volume service list")] == ["enabled", "disabled"]
    assert "os-volume-transfer" in cloud.do("alice", "extension list --volume")
    cloud.do("alice", "volume delete --cascade db")
    assert cloud.manager.list_snapshots() == []


def test_cinder(cloud):
    def do(user, command):
        return cloud.do(user, f"cinder {command}")

    do("ops", "type-create --is-public false gold")
    do("ops", "type-key gold set volume_backend_name=other")
    kind = field(do("ops", "type-show gold"), "id")
    do("ops", f"type-access-add --volume-type {kind} --project-id {cloud.projects['alice']}")
    assert cloud.projects["alice"] in do("ops", f"type-access-list --volume-type {kind}")
    assert "__DEFAULT__" in do("alice", "type-default")
    do("alice", "create --name db --metadata a=1 -- 2")
    do("alice", "set-bootable db true")
    do("alice", "readonly-mode-update db true")
    snapshot = field(do("alice", "snapshot-create --name old db"), "id")
    cloud.volume("db")
    do("alice", "snapshot-metadata old set b=2")
    assert (
        "old" in do("alice", "snapshot-list --sort name:asc")
        and field(do("alice", "snapshot-metadata-show old"), "b") == "2"
    )
    do("alice", f"create --name copy --snapshot-id {snapshot}")
    cloud.volume("copy")
    assert re.findall(r"\| (db|copy) ", do("alice", "list --sort name:asc --bootable true")) == ["copy", "db"]
    do("alice", "retype --migration-policy on-demand copy gold")
    assert cloud.volume("copy").pool == "other"
    assert "would not make it so" in cloud.refusal("ops", f"cinder reset-state --state error {cloud.volume('db').id}")

    offer = do("alice", "transfer-create copy")
    do("bob", f"transfer-accept {field(offer, 'id')} {field(offer, 'auth_key')}")
    do("ops", f"snapshot-unmanage {snapshot}")
    do("ops", f"snapshot-manage --id-type source-id {cloud.volume('db').id} {snapshot}")
    do("ops", f"unmanage {(copy := cloud.volume('copy')).id}")
    do("ops", f"manage --name back capacity@other#other {copy.backend_name}")
    do("ops", "quota-class-update --volumes 7 default")
    do("ops", f"quota-update --snapshots 3 {cloud.projects['alice']}")
    limits = do("alice", "absolute-limits")
    assert [field(limits, key) for key in ("maxTotalVolumes", "maxTotalSnapshots", "totalGigabytesUsed")] == [
        "7",
        "3",
        "4",
    ]
    assert "east" in do("alice", "availability-zone-list") and "Hosts" in do("alice", "list-extensions")
    do("ops", "service-disable capacity@other cinder-volume")
    assert "disabled" in do("ops", "service-list") and "capacity@files#files" in do("ops", "get-pools")
    assert field(do("ops", "get-capabilities capacity@files"), "volume_backend_name") == "files"
    do("alice", "delete --cascade db")
    do("ops", "type-delete gold")
    assert [each.name for each in cloud.manager.list_volumes()] == ["back"]
