"""A pool's report, from what its folder holds and what its filesystem has free."""

from typing import Any

from capacity.drivers.file import reflinks, space
from capacity.drivers.file.disk import Store, store_of
from capacity.drivers.file.folder import Folder
from capacity.model import CapacityInfo
from capacity.model.backend import GROWTH_NEEDS_TWICE, SHARING_MARGIN, SPARSE_MIRRORS
from capacity.units import MIB, to_gb


def capacity_info(
    folder: Folder, used: space.Use, free: space.Free, thin: bool, filesystem_name: str | None
) -> CapacityInfo:
    disk_bytes = free.disk.f_blocks * free.disk.f_frsize
    # Other people's reflinks each count their shared blocks, which would make the disk seem larger than it is.
    allocated_bytes = min(used.allocated_bytes, max(0, disk_bytes - free.disk.f_bfree * free.disk.f_frsize))
    available_bytes = max(0, free.shared_bytes - space.SLACK_BYTES)
    copied_on_write_bytes = 0 if thin else space.rewrite_bytes(folder)
    rewrite_bytes = 0 if thin else copied_on_write_bytes + used.margin_bytes
    # A hole that a guest's trim leaves in a thick file is still promised. So is a shared block.
    unbacked_bytes = 0 if thin else min(available_bytes, used.provisioned_bytes - allocated_bytes + rewrite_bytes)
    quota_gb = None
    if free.own_bytes is not None:
        quota_bytes = max(0, allocated_bytes + free.own_bytes - rewrite_bytes - space.SLACK_BYTES)
        # In whole MiB, so that the filesystem's own records don't move it at each report.
        quota_gb = to_gb(quota_bytes // MIB * MIB)
    if filesystem_name:
        store = Store(f"file:{filesystem_name.lower()}")
    else:
        store = store_of(folder.disk, folder.pool_id, disk_bytes)
    return CapacityInfo(
        provisioned_gb=to_gb(used.provisioned_bytes),
        allocated_gb=to_gb(allocated_bytes),
        available_gb=to_gb(available_bytes - unbacked_bytes),
        unbacked_gb=to_gb(unbacked_bytes),
        quota_gb=quota_gb,
        thin=thin,
        pool_id=folder.pool_id,
        store_id=store.id,
        store_aliases=store.aliases,
        store_resembles=store.resembles,
        full_because=space.full_because(folder, free.disk),
        capabilities=_capabilities(folder, thin, growth_needs_twice=copied_on_write_bytes > 0),
    )


def _capabilities(folder: Folder, thin: bool, growth_needs_twice: bool) -> dict[str, Any]:
    traits = folder.mount.traits
    flags = {"shared": traits.shared, GROWTH_NEEDS_TWICE: growth_needs_twice, SPARSE_MIRRORS: thin and traits.punches}
    margins = {} if thin or not reflinks.possible(folder) else {SHARING_MARGIN: reflinks.margin_percent(folder)}
    return {name: True for name, present in flags.items() if present} | margins
