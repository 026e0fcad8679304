"""Gives pools a past."""

import contextlib

from capacity import VolumeManager
from capacity.ledger import samples
from capacity.ledger.database import Database
from capacity.model.history import Reading
from capacity.units import DAY_US, GIB, HOUR_US
from tests.support.site import sql


def give_past(
    manager, days, provisioned=lambda ago: 0, allocated=lambda ago: 0, pools=None, every_us=DAY_US, afresh=True
):
    """Samples up to today, of pools that are alone on their stores.

    The functions say how many GB less than now were provisioned and allocated so many days ago.
    """
    if afresh:
        sql(manager, "DELETE FROM samples")
        with VolumeManager(manager.config) as fresh:
            fresh.refresh()
    columns = ", ".join(f"s.{name}" for name in Reading._fields)
    recent = "s.time_us > (SELECT MAX(time_us) FROM samples) - 600000000"
    rows = sql(
        manager, f"SELECT p.name, p.id, {columns} FROM samples s JOIN pools p ON p.id = s.pool_id WHERE {recent}"
    )
    ratios = {pool.name: pool.max_over_subscription_ratio for pool in manager.list_pools()}
    newest = {(name, key): Reading(*figures) for name, key, *figures in rows if pools is None or name in pools}

    def write(tx):
        for step in range(days * DAY_US // every_us, 0, -1):
            ago, readings = step * every_us / DAY_US, {}
            less, unwritten = round(provisioned(ago) * GIB), round(allocated(ago) * GIB)
            time_us = min(each.time_us for each in newest.values()) - step * every_us
            for (name, key), now in newest.items():
                freed = unwritten if ratios[name] > 1 else less
                promise_left = now.store_total_bytes - (now.provisioned_bytes - less) / ratios[name]
                disk_left = now.disk_left_bytes + freed
                readings[key] = now._replace(
                    time_us=time_us,
                    provisioned_bytes=now.provisioned_bytes - less,
                    claimed_bytes=now.claimed_bytes - less,
                    allocated_bytes=now.allocated_bytes - freed,
                    available_bytes=now.available_bytes + freed,
                    room_bytes=round(min(promise_left, disk_left) * ratios[name]),
                    disk_left_bytes=disk_left,
                )
            samples.add(tx, readings, time_us)

    with contextlib.closing(Database(manager.config)) as db:
        db.write(write)


def let_time_pass(manager, hours):
    """By making the samples older."""
    rows = sql(manager, f"SELECT pool_id, {', '.join(Reading._fields)} FROM samples ORDER BY time_us")
    sql(manager, "DELETE FROM samples")

    def write(tx):
        for pool_id, time_us, *figures in rows:
            then_us = time_us - hours * HOUR_US
            samples.add(tx, {pool_id: Reading(then_us, *figures)}, then_us)

    with contextlib.closing(Database(manager.config)) as db:
        db.write(write)
