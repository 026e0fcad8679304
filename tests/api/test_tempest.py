"""OpenStack's own tests of the Block Storage API, unmodified, through a real Keystone."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.keystone import BIN, PASSWORD
from tests.support.service import Service

pytest_plugins = ["tests.support.keystone"]
pytestmark = [pytest.mark.slow, pytest.mark.servers, pytest.mark.xdist_group("openstack")]

LEAST_PASSED = 150
#: The tests that fail, by why.
EXCLUSIONS = {
    "they set a status that is not true": [
        "SnapshotsActionsTest.test_",
        "test_volume_reset_status",
        "test_volume_force_delete_when_volume_is_(creating|error|maintenance)",
    ],
    "there are no images": [
        "VolumesImageMetadata",
        "test_volume_upload",
        "test_create_from_bootable_volume",
        "test_volume_extend$",
        "test_volume_create_get_update_delete_from_image",
        "test_create_volume_from_(deactivated_image|image_with_decreasing_size)",
    ],
    "there is no encryption": ["test_volume_type_encryption_create_get_update_delete"],
    "nothing would enforce QoS specs": ["QosSpecsTestJSON"],
    "they set limits on backups, on one volume's size, and by type": [
        "test_update_all_quota_resources_for_tenant",
        "test_update_default_quota",
    ],
    "a volume that is managed again keeps its id, which its snapshots name": ["test_unmanage_manage_volume"],
}

# With Glance or Neutron off, tempest crashes in tests that use neither, or skips them.
_CONF = """\
[DEFAULT]
log_file = {folder}/tempest.log
[oslo_concurrency]
lock_path = {folder}
[auth]
admin_username = admin
admin_password = {password}
admin_project_name = admin
admin_domain_name = Default
create_isolated_networks = false
[identity]
uri_v3 = {keystone}/v3
region =
v3_endpoint_type = publicURL
[enforce_scope]
cinder = true
[service_available]
nova = false
swift = false
glance = true
neutron = true
[volume]
catalog_type = block-storage
build_timeout = 10
backend_names = a,b
vendor_name = capacity
storage_protocol = simulated
manage_volume_ref = source-id,%s
manage_snapshot_ref = source-id,%s
[volume-feature-enabled]
backup = false
multi_backend = true
manage_volume = true
manage_snapshot = true
"""


def test_tempest_passes_but_for_the_exclusions(site, keystone):
    capabilities = json.dumps({"vendor_name": "capacity", "storage_protocol": "simulated"})
    backend = {"size_gb": 100, "thin_provisioning": True, "backend_availability_zone": "one"}
    backend["extra_capabilities"] = capabilities
    site.write(None, keystone.sections(), a=backend, b=backend)
    conf = _CONF.format(folder=site.folder, password=PASSWORD.replace("$", "$$"), keystone=keystone.url)
    (site.folder / "tempest.conf").write_text(conf)
    with Service(site.path) as service, keystone.listing(service.url), keystone.listing(keystone.url, "network", ""):
        subprocess.run(
            [BIN / "python", "-I", Path(__file__).with_name("tempest_runner.py"), "outcomes.json"],
            cwd=site.folder,
            env={"HOME": site.folder, "TEMPEST_CONFIG_DIR": site.folder},
            check=True,
            timeout=900,
        )
    found = json.loads((site.folder / "outcomes.json").read_text())
    print(", ".join(f"{len(tests)} {outcome}" for outcome, tests in found.items()))
    patterns = [pattern for patterns in EXCLUSIONS.values() for pattern in patterns]
    unexpected = {name: text for name, text in found["failed"].items() if not any(re.search(p, name) for p in patterns)}
    assert not unexpected, "\n".join(f"{name}\n{text[-1500:]}" for name, text in unexpected.items())
    assert [name for name in found["passed"] if any(re.search(each, name) for each in patterns)] == []
    assert len(found["passed"]) >= LEAST_PASSED
    assert "Traceback" not in service.log and site.manager().audit() == []
