"""The adapter, with the Cinder that .ci/cinder installs."""

import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from capacity.drivers.cinder import CinderDriver
from capacity.testing import make_driver
from capacity.testing.stand_in import OtherSettings
from capacity.units import GIB
from tests.support import lvm

HOME = Path(__file__).parents[2] / ".cache" / "cinder"
RBD = "cinder.volume.drivers.rbd.RBDDriver"
LVM = "cinder.volume.drivers.lvm.LVMVolumeDriver"
SPDK = "cinder.volume.drivers.spdk.SPDKDriver"


def python():
    if not list(HOME.glob("installed-*")):
        pytest.skip("needs Cinder: run .ci/cinder")
    return str(HOME / "bin" / "python")


def python_with(module, folder):
    """An interpreter that has Cinder and this module, as at a site with a driver from outside Cinder."""
    subprocess.run([python(), "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    (packages,), (cinders,) = (list(home.glob("lib/*/site-packages")) for home in (folder, HOME))
    (packages / "cinder.pth").write_text(f"import site; site.addsitedir({str(cinders)!r})\n")
    (packages / module.name).write_text(module.read_text())
    return str(folder / "bin" / "python")


@contextmanager
def adapter(driver, state_path, vendor_options, **options):
    options = {"cinder_python": python(), "cinder_stats_lag": 0, **options}
    made = make_driver(CinderDriver, "test", state_path, cinder_driver=driver, vendor_options=vendor_options, **options)
    made.setup()
    with closing(made):
        yield made


@contextmanager
def setting(driver, **options):
    before, driver.conf = driver.conf, OtherSettings(driver.conf, options)
    try:
        yield
    finally:
        driver.conf = before


def planned(size_gb=1, pool=""):
    return replace(lvm.planned(1024 * size_gb), pool=pool)


def sized(volume, size_gb):
    return replace(volume, size_bytes=size_gb * GIB)


def create(driver, size_gb=1, pool=""):
    volume = planned(size_gb, pool)
    return replace(volume, location=driver.create_volume(volume))


def snapshot(driver, volume):
    made = planned(1, volume.pool)
    made = replace(
        made, size_bytes=volume.size_bytes, origin=volume.backend_name, tags={**made.tags, "kind": "snapshot"}
    )
    return replace(made, location=driver.snapshot_volume(made, volume))


def clone(driver, source):
    made = replace(planned(1, source.pool), size_bytes=source.size_bytes, origin=source.backend_name)
    return replace(made, location=driver.clone_volume(made, source))


def outcomes(results):
    """The names of the checks that passed, and the messages of those that failed."""
    passed = {each.name for each in results if each.status == "passed"}
    return passed, {each.name: each.message for each in results if each.status == "failed"}
