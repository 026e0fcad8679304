"""Run by the client's own Python, with the endpoint and an admin's token in the environment."""

import openstack
from openstack import exceptions

storage = openstack.connect().block_storage

kind = storage.create_type(name="sdk")
storage.update_type_extra_specs(kind, volume_backend_name="<or> fast <or> bulk")
assert "sdk" in [each.name for each in storage.types()]

first = storage.get_volume(storage.create_volume(size=1, name="sdk-0", volume_type="sdk", metadata={"k": "v"}).id)
assert storage.wait_for_status(first, "available").size == 1
for number in (1, 2):
    storage.create_volume(size=1, name=f"sdk-{number}", scheduler_hints={"same_host": [first.id]})
ours = [each for each in storage.volumes(limit=2) if each.name.startswith("sdk")]
assert [(each.name, each.host) for each in ours] == [(f"sdk-{number}", first.host) for number in range(3)]
for each in ours[1:]:
    storage.delete_volume(each)

storage.update_volume(first, name="renamed")
storage.extend_volume(first, 2)
(target,) = {each.name for each in storage.backend_pools()} - {first.host}
storage.migrate_volume(first, host=target)
now = storage.wait_for_status(storage.find_volume("renamed"), "available", interval=0.1, wait=60)
assert (now.size, now.host, now.metadata) == (2, target, {"k": "v"})

try:
    storage.create_volume(size=1000)
    raise AssertionError("it was not refused")
except exceptions.HttpException as error:
    assert error.status_code == 413 and "needs 1000 GB" in error.details

storage.delete_volume(first)
storage.wait_for_delete(first, wait=60)
storage.delete_type(kind)
print("done")
