"""Backend sections that were pasted from a cinder.conf."""

import sys

import pytest

from capacity import config
from capacity.drivers.cinder import CinderDriver
from capacity.manager import admin
from tests.config.conftest import one_backend
from tests.support import cinder

PASTED = """\
volume_backend_name = ceph
backend_host = rbd:volumes
rbd_pool = volumes
rbd_ceph_conf = /etc/ceph/ceph.conf
rbd_flatten_volume_from_snapshot = false
rbd_max_clone_depth = 5
rbd_store_chunk_size = 4
rados_connect_timeout = -1
rbd_user = cinder
rbd_secret_uuid = 457eb676-33da-42ec-9a8c-9293d545c337
report_discard_supported = True
image_volume_cache_enabled = True
volumes_dir = $state_path/volumes
replication_device = backend_id:one,conf:/etc/ceph/one.conf
replication_device = backend_id:two,conf:/etc/ceph/two.conf
"""


@pytest.fixture
def problems(path):
    def problems(options, driver, rest="", python=None):
        path.write_text(
            one_backend(f"cinder_python = {python or cinder.python()}\n{options}", rest=rest, driver=driver)
        )
        read, found = config.inspect(path)
        return "\n".join(found + admin.check_config(read)).replace(f"{path}, ", "")

    return problems


def test_it_loads_without_cinder_and_inherits_the_vendors_options(load):
    defaults = "[backend_defaults]\nrbd_user = other\nzfs_thin_provisioning = true\nreserved_percentage = 5"
    (backend,) = load(one_backend(PASTED, rest=defaults, driver=cinder.RBD)).backends.values()
    assert (backend.name, backend.driver, backend.settings.reserved_percentage) == ("rbd:volumes@fast", CinderDriver, 5)
    given = [each[:2] for each in backend.conf.vendor_options]
    assert [each for each in given if each[0] == "rbd_user"] == [("rbd_user", "cinder")]
    assert given[-1] == ("zfs_thin_provisioning", "true")
    assert ("volumes_dir", "$state_path/volumes") in given


def test_an_interpreter_without_cinder_is_named(problems):
    assert f"{sys.executable} can't run Cinder (No module named" in problems("", cinder.LVM, python=sys.executable)


def test_a_program_that_is_no_interpreter_is_a_plain_failure(problems):
    assert "Cinder's driver did not start" in problems("", cinder.LVM, python="/bin/false")


@pytest.mark.slow
def test_a_pasted_section_has_no_problem_and_checking_it_makes_nothing(problems, path):
    assert problems(PASTED, cinder.RBD, rest="[backend_defaults]\nvolume_group = another-drivers") == ""
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_each_mistake_in_the_vendors_options_is_named_but_no_secret(problems):
    options = "target_helper = spdk-nvmeof\nspdk_rpc_prot = 1\nspdk_rpc_port = many\nrbd_pool = a\nmax_volume = 3\n"
    found = problems(f"{options}spdk_rpc_password = se$ame\nSeKrEt9xQ==", cinder.SPDK).removeprefix("fast: ")
    assert found.split("; line ")[1:] == [
        "9: [fast] spdk_rpc_port: invalid literal for int() with base 10: 'many'",
        "10: [fast] rbd_pool: is no option of SPDKDriver",
        "11: [fast] max_volume: is no option of SPDKDriver; did you mean max_volumes?",
        "12: [fast] spdk_rpc_password: can't be read; write $$ for a dollar sign",
        "13: [fast] this is no option of SPDKDriver",
    ]
    assert found.startswith("line 8: [fast] spdk_rpc_prot: is no option of SPDKDriver; did you mean spdk_rpc_port?")


@pytest.mark.slow
def test_a_driver_that_cinder_lacks_is_named(problems):
    assert "Cinder can't load cinder.volume.drivers.rbd.Rbd" in problems("", "cinder.volume.drivers.rbd.Rbd")
