from pathlib import Path

import pytest

from capacity.drivers.lvm import LvmDriver
from capacity.testing import make_driver
from tests.support.guest import MARK
from tests.support.lvm import Lvm
from tests.support.site import Site


@pytest.fixture(scope="session", autouse=True)
def only_in_the_guest():
    if MARK not in Path("/proc/cmdline").read_text().split():
        pytest.exit("these tests format /dev/vda, /dev/vdb and /dev/vdc, and run only in their guest")


@pytest.fixture(scope="session")
def lvm(only_in_the_guest):
    """The guest's first disk as the group `vg`, with a thin pool `vg/pool` of 1 GB."""
    lvm = Lvm(Path("/etc/lvm"), ["/dev/vda", "/dev/vdb", "/dev/vdc"], activation=True)
    lvm.run("vgcreate", "vg", "/dev/vda")
    lvm.run("lvcreate", "--thin", "--size", "1g", "vg/pool")
    return lvm


@pytest.fixture(scope="session")
def thick(lvm):
    return make_driver(LvmDriver, volume_group="vg")


@pytest.fixture(scope="session")
def thin(lvm):
    return make_driver(LvmDriver, volume_group="vg", lvm_thin_pool="pool")


@pytest.fixture(params=["thick", "thin"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()
