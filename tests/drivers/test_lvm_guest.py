"""Runs tests/guest."""

import pytest

from tests.support.guest import PASSED, ROOT, run_in_guest

pytest_plugins = ["tests.support.ceph"]
pytestmark = [pytest.mark.storage, pytest.mark.slow, pytest.mark.xdist_group("guest")]


def test_the_tests_that_need_device_mapper_pass_in_a_guest(cluster, tmp_path):
    modules = sorted(ROOT.glob("tests/guest/inside_*.py"))
    console = run_in_guest(tmp_path, map(str, modules), {"TEST_CEPH_CONF": cluster.conf}, cluster.client_ports())
    print(console)
    assert PASSED in console
    assert "SKIPPED" not in console
