"""Checks that a driver's figures move as the storage does."""

import json
import os
import random
import time
from dataclasses import replace
from fractions import Fraction

from capacity.model import Figures
from capacity.testing import stand_in
from capacity.testing.guest import Guest
from capacity.testing.trial import FiguresOff, Skipped, Trial, Unchecked, expect, must_succeed
from capacity.units import GIB, MIB, show_gb

VOLUME_MB = 64
WRITTEN_BYTES = 32 * MIB

_PROVISIONED = (
    "provisioned_gb is the sum of the nominal sizes of everything in the pool, written or not, in GB of 2**30 bytes"
)
_THICK = "a thick pool's available_gb is the space not yet promised, before any ratio or reserve"
_THIN = "a thin pool's available_gb is its physical free space, before any ratio or reserve"
_ALLOCATED = "allocated_gb is the physical space that the volumes take now"


class Gauge:
    """Compares one figure with its value at the start."""

    def __init__(self, trial: Trial, start: Figures, name: str, margin_bytes: int, contract: str) -> None:
        self._trial = trial
        self._start = start
        self._name = name
        self._margin_bytes = margin_bytes
        self._contract = contract

    def expect(self, change_bytes: int, after: str) -> None:
        field = f"{self._name}_bytes"
        deadline = time.monotonic() + self._trial.first_info.age_s
        while True:
            last_chance = time.monotonic() >= deadline
            moved = getattr(self._trial.figures(), field) - getattr(self._start, field)
            if abs(moved - change_bytes) <= self._margin_bytes:
                return
            if last_chance:
                hint = "" if moved else "; a report that can be out of date must say by how much in age_s"
                raise FiguresOff(
                    f"after {after}, {self._name}_gb had moved by {show_gb(moved)} in all,"
                    f" not {show_gb(change_bytes)}: {self._contract}{hint}"
                )
            time.sleep(self._trial.first_info.age_s / 20)


def report_is_valid(trial: Trial) -> None:
    figures, first, second = trial.figures(), trial.info(), trial.info()
    must_succeed(lambda: json.dumps(dict(first.capabilities)), "encoding the capabilities", "they are JSON values")
    for field in ("pool_id", "store_id"):
        value = getattr(first, field)
        expect(value is None or (isinstance(value, str) and value), f"{field} is {value!r}; it must be text or None")
        expect(value == getattr(second, field), f"{field} changed between two reports; it must never change")
    expect(not first.full_because, f"the pool takes no volumes: {first.full_because}")
    needed = 2 * trial.size_bytes(VOLUME_MB)
    free = figures.available_bytes
    if figures.quota_bytes is not None:
        free = min(free, max(0, figures.quota_bytes - figures.allocated_bytes))
    expect(free >= needed, f"the checks need {show_gb(needed)} GB, and the pool has {show_gb(free)} available")


def ratio_and_reserve_are_left_to_the_core(trial: Trial) -> None:
    before, conf = trial.figures(), trial.driver.conf
    trial.driver.conf = stand_in.OtherSettings(
        conf, {"max_over_subscription_ratio": Fraction(7), "reserved_percentage": Fraction(50)}
    )
    try:
        after = trial.figures()
    finally:
        trial.driver.conf = conf
    if abs(after.available_bytes - before.available_bytes) > before.available_bytes // 10:
        raise FiguresOff(
            f"available_gb went from {show_gb(before.available_bytes)} to {show_gb(after.available_bytes)} with"
            " another max_over_subscription_ratio and reserved_percentage: drivers report facts, and the core"
            " applies ratio and reserve"
        )


def provisioned_follows_sizes(trial: Trial) -> None:
    trial.needs("get_capacity_info")
    planned = trial.plan(VOLUME_MB)
    gauge = Gauge(trial, trial.up_to_date_figures(), "provisioned", planned.size_bytes // 100, _PROVISIONED)
    volume = created = trial.create(planned)
    gauge.expect(volume.size_bytes, "a create")
    if trial.driver.supports("open_volume"):
        trial.write(volume, random.randbytes(4 * MIB))
        gauge.expect(volume.size_bytes, "a write")
    if trial.driver.supports("extend_volume"):
        volume = trial.double(volume)
        gauge.expect(volume.size_bytes, "an extend")
        trial.driver.extend_volume(created)
    trial.driver.create_volume(planned)
    gauge.expect(volume.size_bytes, "late repeats, which must never shrink a volume or add one")
    trial.delete(volume)
    gauge.expect(0, "a delete")


def thick_volumes_take_their_size(trial: Trial) -> None:
    if trial.figures().thin:
        raise Skipped("the pool is thin")
    planned = trial.plan(VOLUME_MB)
    # Wide enough for the storage's own records, and too narrow for decimal GB.
    gauge = Gauge(trial, trial.up_to_date_figures(), "available", planned.size_bytes // 20, _THICK)
    volume = trial.create(planned)
    gauge.expect(-volume.size_bytes, "a create")
    if trial.driver.supports("extend_volume"):
        volume = trial.double(volume)
        gauge.expect(-volume.size_bytes, "an extend")
    trial.delete(volume)
    gauge.expect(0, "a delete")


def thin_volumes_take_what_is_written(trial: Trial) -> None:
    if not trial.figures().thin:
        raise Skipped("the pool is thick")
    start = trial.up_to_date_figures()
    # Thin storage may know its use only to a hundredth of a percent.
    margin = WRITTEN_BYTES // 4 + (start.allocated_bytes + start.available_bytes) // 10_000
    if margin >= WRITTEN_BYTES:
        raise Unchecked("the pool is too large for a small write to show")
    available = Gauge(trial, start, "available", margin, _THIN)
    allocated = Gauge(trial, start, "allocated", margin, _ALLOCATED)
    guest = Guest(trial, VOLUME_MB, filled=False)
    available.expect(0, "a create")
    allocated.expect(0, "a create")
    guest.fill(random.randbytes(WRITTEN_BYTES))
    available.expect(-WRITTEN_BYTES, "a write")
    allocated.expect(WRITTEN_BYTES, "a write")
    name = guest.volume.backend_name
    for asked in (name, None) if trial.driver.supports("measure_volumes") else ():
        measured = trial.driver.measure_volumes(guest.volume.pool, asked).get(name)
        near = type(measured) is int and WRITTEN_BYTES // 2 <= measured <= 2 * WRITTEN_BYTES
        expect(near, f"measure_volumes gave {measured!r:.40} for {name}, to which {WRITTEN_BYTES} bytes were written")
    trial.delete(guest.volume)
    # Not available: an idle disk may keep the freed blocks until it is next written to.
    allocated.expect(0, "a delete")


def thin_available_is_in_binary_gb(trial: Trial) -> None:
    """Decimal GB are 7.4% too many. The previous check can't see that, as its margin allows for metadata."""
    if not trial.figures().thin:
        raise Skipped("the pool is thick")
    contract = "available_gb is in GB of 2**30 bytes, and not of 10**9"
    guest = Guest(trial, VOLUME_MB, filled=False)
    start = trial.up_to_date_figures()
    on_disk = guest.path and guest.path.is_file()
    if guest.path and on_disk:
        disk = os.statvfs(guest.path)
        free = [blocks * disk.f_frsize for blocks in (disk.f_bavail, disk.f_bfree) if blocks]
        # The driver may have divided by 1000 instead of 1024 up to three times. Find the count that fits best.
        guesses = [(abs(start.available_bytes / each / 1.024**n - 1), n) for each in free for n in range(4)]
        if guesses and min(guesses)[0] < 0.008 and min(guesses)[1]:
            excess = 1.024 ** min(guesses)[1] - 1
            raise FiguresOff(f"available_gb is {excess:.1%} more than the filesystem has free: {contract}")
    written_bytes = VOLUME_MB * MIB
    if (start.allocated_bytes + start.available_bytes) // 10_000 > written_bytes // 50:
        if not on_disk:
            raise Unchecked("the pool is too large for a small write to be measured so finely")
        return
    guest.fill(random.randbytes(written_bytes))
    fallen_bytes = start.available_bytes - trial.up_to_date_figures().available_bytes
    if abs(fallen_bytes / written_bytes - GIB / 10**9) < 0.025:
        raise FiguresOff(f"available_gb fell by 7.4% more than was written: {contract}")


def outside_use_shows(trial: Trial) -> None:
    trial.needs("get_capacity_info")
    driver, planned = trial.driver, trial.plan(VOLUME_MB)
    contract = "the report measures the storage, with what other processes and other people put there"
    gauge = Gauge(trial, trial.up_to_date_figures(), "provisioned", planned.size_bytes // 100, contract)
    with stand_in.another(driver) as other:
        untagged = trial.track(replace(planned, tags={}))
        volume = trial.track(replace(untagged, location=other.create_volume(untagged)))
        gauge.expect(volume.size_bytes, "a second instance of the driver made a volume")
    trial.delete(volume)
