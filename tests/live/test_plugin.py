"""The libvirt plugin's options and XML, which need no libvirtd."""

import sys
from xml.etree import ElementTree

import mock
import pytest

from capacity import config, errors
from capacity.backends.vms import Vms
from capacity.hypervisors import libvirt_xml
from capacity.manager import admin
from tests.support.hypervisor import Simulated


def loaded(site, section="", name="libvirt"):
    return config.load(site.write({"hypervisor": name}, section, a=1))


@pytest.mark.parametrize(
    ("name", "section", "words"),
    [
        ("libvrt", "", "did you mean libvirt"),
        ("capacity.BaseDriver", "", "not a subclass of BaseHypervisor"),
        ("libvirt", "[hypervisor:libvrt]\nconnection_uri = x", "did you mean libvirt"),
        ("libvirt", "[hypervisor libvirt]\nconnection_uri = x", "did you mean hypervisor:libvirt"),
        ("libvirt", "[libvirt]\nconnection_uri = x", "did you mean hypervisor:libvirt"),
        ("libvirt", "[hypervisor:libvirt]\nconnection_url = x", "did you mean connection_uri"),
    ],
)
def test_a_misspelt_name_is_refused(site, name, section, words):
    with pytest.raises(errors.ConfigError, match=words):
        loaded(site, section, name)


@pytest.mark.parametrize(
    ("library", "uri", "words"),
    [
        (None, "qemu:///system", "the libvirt extra is missing"),
        (mock.Mock(), "qemu+ssh://{hostname}/system", "not a URI"),
    ],
)
def test_config_check_names_what_is_missing(site, library, uri, words):
    with mock.patch.dict(sys.modules, libvirt=library):
        (problem,) = admin.check_config(loaded(site, f"[hypervisor:libvirt]\nconnection_uri = {uri}"))
    assert words in problem


class WithoutOptions(Simulated):
    options = []


def test_a_plugin_needs_no_options(site):
    assert loaded(site, name=f"{__name__}.WithoutOptions").hypervisor[0] is WithoutOptions


def test_only_a_host_name_goes_into_the_uri(site):
    vms = Vms(loaded(site, "[hypervisor: libvirt]\nconnection_uri = qemu+ssh://{host}/system"))
    with mock.patch.dict(sys.modules, libvirt=(library := mock.MagicMock())):
        for host in (None, "-oProxyCommand=x", "n1/system?command=x", "user@n1", "n1 n2"):
            with pytest.raises(errors.HypervisorError, match="needs the VM's host"), vms.open("vm", host):
                pass
        with pytest.raises(errors.VmNotRunning), vms.open("vm", "node1.invalid"):
            pass
    library.open.assert_called_once_with("qemu+ssh://node1.invalid/system")


def test_a_disk_is_found_by_any_of_its_paths_and_never_by_its_backing_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "volume")
    info = {"kind": "block", "format": "raw", "path": str(tmp_path / "volume")}
    direct = f"<disk><source file='{tmp_path}/link'/><target dev='vdb'/></disk>"
    backing = f"<disk><source file='/overlay'/><backingStore><source dev='{info['path']}'/></backingStore></disk>"

    def find(*disks):
        return libvirt_xml.find_disk(
            ElementTree.fromstring(f"<domain><devices>{''.join(disks)}</devices></domain>"), info
        )

    assert (libvirt_xml.device(find("<disk/>", backing, direct)), find(backing)) == ("vdb", None)
    with pytest.raises(errors.InvalidRequest, match="an overlay on the volume"):
        libvirt_xml.require_no_overlay(ElementTree.fromstring(f"<domain><devices>{backing}</devices></domain>"), info)
    with pytest.raises(errors.HypervisorError, match="as 2 disks"):
        find(direct, direct)


@pytest.mark.parametrize("inside", ["<encryption format='luks'/>", "<slices><slice offset='512' size='512'/></slices>"])
def test_a_disk_that_is_not_the_volumes_own_bytes_is_left_alone(inside):
    disk = ElementTree.fromstring(f"<disk><driver type='raw'/><source file='/v'>{inside}</source></disk>")
    with pytest.raises(errors.InvalidRequest, match="left alone"):
        libvirt_xml.require_plain(disk)
