import pytest

from tests.support.site import claimed


class Disks:
    """A manager on simulated pools, and its guests."""

    def __init__(self, site):
        self.site = site

    def start(self, default=None, **backends):
        self.manager = self.site.start(default, **backends)
        return self.manager

    def volume(self, size_gb, data=b"old", *arguments, **keywords):
        volume = self.manager.create_volume(size_gb, *arguments, **keywords)
        self.write(volume, data)
        return volume

    def write(self, volume, data):
        self.site.storage(volume.pool).write_data(volume.backend_name, data)

    def read(self, volume):
        return self.site.storage(volume.pool).read_data(volume.backend_name, 16).rstrip(b"\0")

    def names(self, pool="a"):
        return {each.backend_name for each in self.site.storage(pool).volumes()}

    def restore(self, backup):
        self.manager = self.site.put_back(backup)
        return self.manager

    def books(self):
        """What each pool has claimed, once the audit has found nothing."""
        assert (self.manager.audit(), self.manager.list_work()) == ([], [])
        return claimed(self.manager)


@pytest.fixture
def disks(site):
    return Disks(site)


@pytest.fixture
def any_disks(any_site):
    return Disks(any_site)


@pytest.fixture(params=["native", "none"])
def kind(request):
    """Of the simulated driver's snapshots."""
    return request.param
