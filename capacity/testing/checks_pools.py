"""Checks that a driver tells its pools apart, and says which of them share their space."""

import os
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from capacity.drivers.base import BaseDriver
from capacity.model import CapacityInfo
from capacity.testing import restart, stand_in
from capacity.testing.checks_figures import VOLUME_MB, WRITTEN_BYTES
from capacity.testing.guest import Guest
from capacity.testing.trial import Broken, FiguresOff, Trial, Unchecked, expect, reports
from capacity.units import GIB

_MAX_POOLS_LISTED = 8


class _Neighbour(NamedTuple):
    label: str
    driver: BaseDriver
    pool: str
    info: CapacityInfo


def _others(trial: Trial, drivers: Mapping[str, BaseDriver]) -> list[_Neighbour]:
    found = [
        _Neighbour(f"pool {pool!r} of {label}" if pool else label, driver, pool, info)
        for label, driver in {trial.driver.name: trial.driver, **drivers}.items()
        for pool, info in reports(driver).items()
        if isinstance(info, CapacityInfo) and not (driver is trial.driver and pool == trial.pool)
    ]
    if not found:
        raise Unchecked("the kit knows no second pool of this driver: configure one, or give it `neighbours`")
    return found


@contextmanager
def _neighbours(trial: Trial, guest: Guest, same_disk: bool = False) -> Iterator[dict[str, BaseDriver]]:
    """Other pools' drivers, by label: those in the hooks and, if the driver uses a folder, one on an empty folder."""
    with ExitStack() as stack:
        drivers = {f"neighbour {number} ({each.name})": each for number, each in enumerate(trial.hooks.neighbours, 1)}
        if option := stand_in.folder_option(trial.driver, guest.path):
            scratch = stack.enter_context(stand_in.scratch_folder(option.path))
            (folder := scratch / "pool").mkdir()
            # The driver may need more than an empty folder.
            with suppress(Exception):
                other = stack.enter_context(stand_in.another(trial.driver, {option.name: str(folder)}, scratch))
                reports(other)
                if not same_disk or stand_in.same_filesystem(folder, option.path):
                    drivers["a pool on an empty folder"] = other
        yield drivers


def _names(info: CapacityInfo) -> set[str]:
    return {info.store_id, *info.store_aliases} if info.store_id else set()


def _one_store(one: CapacityInfo, other: CapacityInfo) -> bool:
    ours, theirs = _names(one), _names(other)
    return bool(ours & theirs) or one.store_resembles in theirs or other.store_resembles in ours


def identity_never_changes(trial: Trial) -> None:
    first = trial.info()

    def compare(now: object, when: str) -> None:
        for field in ("pool_id", "store_id"):
            was, found = getattr(first, field), getattr(now, field, None)
            expect(found == was, f"{field} went from {was!r} to {found!r} {when}; it must be the storage's own")

    trial.create()
    compare(trial.info(), "with a create")
    with stand_in.another(trial.driver) as other:
        compare(reports(other).get(trial.pool), "in a second instance of the driver")


def identity_survives_a_restart(trial: Trial) -> None:
    own, guest = trial.info(), Guest(trial, filled=False)
    seen = restart.ask(trial.driver, trial.pool)
    if (seen.pool_id, seen.store_id) == (own.pool_id, own.store_id):
        return
    if not guest.path and guest.volume.backend_name not in (seen.names or ()):
        raise Unchecked("a new process may not reach the same storage, as with a fake one in memory")
    raise Broken(
        f"pool_id and store_id went from {own.pool_id!r} and {own.store_id!r} to {seen.pool_id!r} and"
        f" {seen.store_id!r} in a new process; they must be the storage's own"
    )


def pools_have_ids_of_their_own(trial: Trial) -> None:
    if (pool_id := trial.info().pool_id) is None:
        raise Unchecked("the driver reports no pool_id, so other storage could take this pool's place unnoticed")
    with _neighbours(trial, Guest(trial)) as drivers:
        others = _others(trial, drivers)
    for other in others:
        expect(other.info.pool_id != pool_id, f"{other.label} has the same pool_id, {pool_id!r}; each needs its own")


def listing_keeps_to_its_pool(trial: Trial) -> None:
    trial.needs("list_volumes", "get_capacity_info")
    guest = Guest(trial)
    with _neighbours(trial, guest) as drivers:
        others = _others(trial, drivers)
        for other in others[:_MAX_POOLS_LISTED]:
            names = [each.backend_name for each in other.driver.list_volumes(other.pool)]
            expect(
                guest.volume.backend_name not in names,
                f"a volume of this pool is listed in {other.label} too; list_volumes gives only the pool asked for",
            )
            if other.driver.supports("find_volume"):
                expect(
                    other.driver.find_volume(other.pool, guest.volume.backend_name) is None,
                    f"a volume of this pool is found in {other.label} too; find_volume keeps to the pool asked for",
                )


def shared_space_is_one_store(trial: Trial) -> None:
    own, guest = trial.info(), Guest(trial)
    contract = "pools that draw on one free space must report one store_id, or that space is promised twice"
    if guest.path and guest.path.is_file() and not own.store_id:
        disk = os.statvfs(guest.path)
        free_bytes = disk.f_bavail * disk.f_frsize
        if abs(trial.figures().available_bytes - free_bytes) < free_bytes // 10:
            raise FiguresOff(f"available_gb is the filesystem's, which every other folder there shares; {contract}")
    with _neighbours(trial, guest, same_disk=True) as drivers:
        apart = [each for each in _others(trial, drivers) if not _one_store(own, each.info)]
        if apart and (follower := _follower(trial, drivers, apart)):
            raise FiguresOff(f"the free space of {follower} moves with this pool's; {contract}")


def _follower(trial: Trial, drivers: Mapping[str, BaseDriver], apart: list[_Neighbour]) -> str | None:
    """One of these whose free space falls when this pool's does."""

    def available() -> Counter[str]:
        time.sleep(max(each.info.age_s for each in apart))
        return Counter({each.label: round(each.info.available_gb * GIB) for each in _others(trial, drivers)})

    before, guest = available(), Guest(trial, VOLUME_MB, filled=False)
    taken_bytes = guest.volume.size_bytes
    if trial.figures().thin:
        guest.fill(random.randbytes(taken_bytes := WRITTEN_BYTES))
    fallen = before - available()
    # Not exactly, since the other pool may keep more copies, or fewer.
    return next((each.label for each in apart if fallen[each.label] > taken_bytes // 4), None)
