import pytest

from tests.support import hypervisor

THIN = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 10}
SPARSE = THIN | {"extra_capabilities": '{"sparse_mirrors": true}'}


class Scene:
    """A VM with a volume of 10 GB on the simulated pool a, beside the pool b."""

    def __init__(self, site, default=None, attach=None, **backends):
        self.site = site
        default = {"hypervisor": hypervisor.NAME, **(default or {})}
        self.manager = site.start(default, hypervisor.SECTION, **{"a": 100, "b": 100} | backends)
        self.volume = self.manager.create_volume(10, "root", pools="a")
        self.manager.attach_volume(self.volume, "vm", **(attach or {}))
        self.vm = hypervisor.start_vm(site, "vm", self.volume, sorted({"a", "b", *backends}))
        self.vm.write(b"first")

    def copies(self):
        """What each pool's copy of the volume holds."""
        found = {}
        for name in "ab":
            storage = self.site.storage(name)
            for each in storage.volumes():
                found[name] = storage.read_data(each.backend_name, hypervisor.DATA_BYTES).rstrip(b"\0")
        return found

    def assert_at_rest(self, pool, data):
        volume = self.manager.get_volume(self.volume)
        assert (volume.pool, volume.status, self.copies()) == (pool, "in-use", {pool: data})
        assert self.vm.name in (None, volume.backend_name) and self.vm.defined == volume.backend_name
        assert [each.name[-1] for each in self.manager.list_pools() if each.claimed_gb] == [pool]
        assert self.manager.get_quota("default").claimed_gb == volume.size_gb
        assert (self.manager.audit(), self.manager.list_work(), self.manager.list_moves()) == ([], [], [])


@pytest.fixture
def scene(site):
    return Scene(site)
