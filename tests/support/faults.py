"""Faults at the core's named points, and a clock that steps."""

import contextlib
import itertools
import threading
import time

import mock
import pytest

from capacity import errors, hooks
from capacity.hooks import Point
from capacity.manager import admin
from capacity.testing import SimulatedDriver


@contextlib.contextmanager
def at(point, act, detail="", skip=0):
    """Run `act` once, when this thread gets to the point after passing it `skip` times. It must get there."""
    me, seen = threading.current_thread(), []

    def observe(reached, about):
        if (reached, about) == (point, detail) and threading.current_thread() is me:
            seen.append(point)
            if len(seen) == skip + 1:
                act()

    with hooks.observing(observe):
        yield
    assert len(seen) > skip, f"it never got to {point} {detail}"


def raising(error):
    def act():
        raise error

    return act


def interrupt(call, work, point=Point.DRIVER_CALLED):
    """Ctrl-C at a driver's call."""
    with at(point, raising(KeyboardInterrupt), call), pytest.raises(KeyboardInterrupt):
        work()


def skipping(point):
    """Background work that begins at this point is not done."""

    def observe(reached, _):
        if reached is point:
            raise errors.LedgerUnavailable("skipped by the test")

    return hooks.observing(observe)


def one_listing_misses(name, skip=0):
    """Of the simulated driver's listings that have it, the one after `skip` leaves it out."""
    real, count = SimulatedDriver.list_volumes, itertools.count()

    def listing(driver, pool):
        return [each for each in real(driver, pool) if each.backend_name != name or next(count) != skip]

    return mock.patch.object(SimulatedDriver, "list_volumes", listing)


def clock_stepped(seconds):
    """The time of day, which is a SQLite ledger's clock."""
    real = time.time_ns
    return mock.patch.object(time, "time_ns", lambda: real() + int(seconds * 10**9))


def back_up(site, name="backup.db"):
    admin.backup_ledger(site.config(), site.folder / name)
    return site.folder / name
