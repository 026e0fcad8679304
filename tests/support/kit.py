"""For running the conformance kit on our own drivers."""

from contextlib import contextmanager

from capacity.testing import Hooks

_CALLS = (
    *("get_capacity_info", "list_volumes", "is_in_use", "open_volume", "fence_volume"),
    *("create_volume", "extend_volume", "adopt_volume", "delete_volume"),
)
#: LVM and RBD map nothing, and a mirror frees none of their thick space.
NOT_FOR_BLOCK_DRIVERS = (
    *("mapping_calls_can_be_repeated", "each_host_has_its_own_mapping", "only_connect_gives_its_secrets"),
    "preallocation_keeps_the_data",
)


def simulated_hooks(driver, *neighbours):
    storage = driver.backend

    @contextmanager
    def hold_open(volume):
        storage.set_in_use(volume.backend_name, True)
        try:
            yield
        finally:
            storage.set_in_use(volume.backend_name, False)

    @contextmanager
    def cut_off():
        for call in _CALLS:
            storage.fail(call, times=None)
        try:
            yield
        finally:
            storage.heal()

    def write(volume, data):
        storage.write_data(volume.backend_name, data)

    def is_mapped(volume, connector):
        return connector in storage.mappings(volume.backend_name)

    return Hooks(hold_open, write, cut_off, neighbours, [{"host": "one"}, {"host": "two"}], is_mapped)


def shortcomings(results):
    """What failed, or applies and was not checked."""
    return {each.name: each.message for each in results if each.status == "failed" or each.unchecked}
