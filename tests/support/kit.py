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
#: Only the guest has thin pools and device-mapper.
LVM_NEEDS_THE_GUEST = (
    *("thin_volumes_take_what_is_written", "thin_available_is_in_binary_gb", "pools_have_ids_of_their_own"),
    *("shared_space_is_one_store", "listing_keeps_to_its_pool", "snapshot_keeps_its_data", "snapshot_counts_once"),
    *("clone_stands_alone", "data_survives_a_copy_with_holes", "fenced_volume_can_be_read"),
    *("connection_info_leads_to_the_volume", "open_volume_is_in_use", "open_volume_is_not_deleted"),
    *("open_volume_survives_other_calls", "open_volume_is_not_fenced", "fence_stops_or_notices_a_writer"),
    *("no_call_succeeds_without_the_storage", "revert_happens_once"),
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
