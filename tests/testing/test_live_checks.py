"""The kit's checks of mapping and preallocation, each against a driver that gets it wrong."""

from contextlib import closing

import pytest

from capacity.errors import BackendError
from capacity.testing import SimulatedDriver, make_driver
from capacity.testing.conformance import run_check
from tests.support.kit import simulated_hooks


class ConnectsOnly(SimulatedDriver):
    def supports(self, method):
        return super().supports(method) and method != "disconnect_volume"


class NewPasswordEachTime(SimulatedDriver):
    def connect_volume(self, volume, connector):
        super().disconnect_volume(volume, connector)
        return super().connect_volume(volume, connector)


class DisconnectsOnlyOnce(SimulatedDriver):
    def disconnect_volume(self, volume, connector):
        if connector == {"host": "one"} and connector not in self.backend.mappings(volume.backend_name):
            raise BackendError("no such mapping")
        super().disconnect_volume(volume, connector)


class DisconnectsEveryone(SimulatedDriver):
    def disconnect_volume(self, volume, connector):
        for each in self.backend.mappings(volume.backend_name):
            super().disconnect_volume(volume, each)


class ShowsThePassword(SimulatedDriver):
    def connection_info(self, volume):
        return {"kind": "iscsi", "auth": self.connect_volume(volume, {"host": "one"})["password"]}


class PreallocatesWithZeros(SimulatedDriver):
    def preallocate_volume(self, volume):
        self.backend.write_data(volume.backend_name, bytes(4096))


def started(cls, tmp_path):
    driver = make_driver(cls, state_path=tmp_path, size_gb=10, maps_volumes=True)
    driver.setup()
    return closing(driver)


@pytest.mark.parametrize(
    ("cls", "check", "words"),
    [
        (ConnectsOnly, "mapping_calls_can_be_repeated", "go together"),
        (NewPasswordEachTime, "mapping_calls_can_be_repeated", "another answer"),
        (DisconnectsOnlyOnce, "mapping_calls_can_be_repeated", "no such mapping"),
        (DisconnectsEveryone, "each_host_has_its_own_mapping", "another host's"),
        (ShowsThePassword, "only_connect_gives_its_secrets", "stored and shown"),
        (PreallocatesWithZeros, "preallocation_keeps_the_data", "changed the volume's data"),
    ],
)
def test_a_wrong_driver_fails(tmp_path, cls, check, words):
    with started(cls, tmp_path) as driver:
        result = run_check(driver, check, "", simulated_hooks(driver))
        assert (result.status, driver.backend.volumes()) == ("failed", []) and words in result.message


def test_without_connectors_mapping_is_not_checked(tmp_path):
    with started(SimulatedDriver, tmp_path) as driver:
        assert run_check(driver, "mapping_calls_can_be_repeated", "").unchecked
