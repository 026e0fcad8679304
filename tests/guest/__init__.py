"""Tests that need device-mapper. tests/drivers/test_lvm_guest.py runs them in QEMU; their names keep the host off."""
