"""Runs tests/guest. CAPACITY_SLOW_TESTS=all adds moves between LVM and RBD and between agents, for six minutes more."""

import os

import pytest

from tests.support.guest import PASSED, ROOT, run_in_guest

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("guest")]


def test_the_tests_that_need_device_mapper_pass_in_a_guest(request, tmp_path):
    folder = ROOT / "tests" / "guest"
    words, env, ports = sorted(folder.glob("inside_*.py")), {}, []
    if os.environ.get("CAPACITY_SLOW_TESTS") == "all":
        cluster = request.getfixturevalue("cluster")
        words += folder.glob("slow_*.py")
        env, ports = {"TEST_CEPH_CONF": cluster.conf}, cluster.client_ports()
    else:
        words += ["-m", "not exhaustive"]
    console = run_in_guest(tmp_path, map(str, words), env, ports)
    print(console)
    assert PASSED in console
    assert "SKIPPED" not in console
