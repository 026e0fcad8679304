"""Checks of a driver's own snapshots, clones and reverts. Without those methods the core copies, and none applies."""

import random
import uuid
from dataclasses import replace
from functools import partial

from capacity.errors import CopyInstead, VolumeInUse
from capacity.model import REVERT_TAG, VOLUME_TAG, BackendVolume
from capacity.model.backend import KIND_TAG, PARENT_TAG
from capacity.testing.checks_figures import VOLUME_MB, Gauge
from capacity.testing.guest import Guest
from capacity.testing.trial import Broken, Skipped, Trial, expect, must_succeed
from capacity.units import MIB

_COUNTED = (
    "a snapshot counts at its volume's whole size, since it can come to need that; only a thin pool may leave it"
    " out of provisioned_gb, and must then say omits_snapshots"
)


def _planned_snapshot(trial: Trial, volume: BackendVolume) -> BackendVolume:
    planned = trial.plan()
    tags = {**planned.tags, KIND_TAG: "snapshot", PARENT_TAG: volume.tags[VOLUME_TAG]}
    return trial.track(replace(planned, size_bytes=volume.size_bytes, tags=tags, origin=volume.backend_name))


def _snapshot(trial: Trial, volume: BackendVolume) -> BackendVolume:
    planned = _planned_snapshot(trial, volume)
    return trial.track(replace(planned, location=trial.driver.snapshot_volume(planned, volume)))


def _overwrite(guest: Guest) -> bytes:
    """Returns what the volume now begins with."""
    if not guest.can_write:
        return guest.data
    guest.write(data := random.randbytes(MIB))
    return data


def _expect_data(trial: Trial, volume: BackendVolume, data: bytes, otherwise: str) -> None:
    """That data, and zeros after it."""
    if trial.driver.supports("open_volume"):
        # A backend's smallest volume may have gigabytes.
        count = min(volume.size_bytes, 16 * MIB)
        expect(trial.read(volume, count) == data.ljust(count, b"\0"), otherwise)


def snapshot_keeps_its_data(trial: Trial) -> None:
    trial.needs("snapshot_volume")
    guest = Guest(trial)
    snapshot = _snapshot(trial, guest.volume)
    _overwrite(guest)
    repeat = partial(trial.driver.snapshot_volume, replace(snapshot, location=None), guest.volume)
    must_succeed(repeat, "a repeated snapshot", "it succeeds, and changes nothing")
    _expect_data(trial, snapshot, guest.data, "a snapshot changed when its volume was written and the call repeated")
    expect(not trial.driver.is_in_use(guest.volume), "is_in_use is true for a volume that only has our own snapshot")
    if trial.driver.supports("adopt_volume"):
        snapshot = trial.track(replace(snapshot, tags={**snapshot.tags, "checked": "1"}))
        trial.driver.adopt_volume(snapshot)
    if trial.driver.supports("list_volumes"):
        found = trial.listed(snapshot)
        listed = found and (found.size_bytes, dict(found.tags))
        expect(
            listed == (snapshot.size_bytes, snapshot.tags),
            f"a snapshot must be listed with its size and tags, not as {listed}",
        )
    trial.delete(replace(snapshot, location=None))
    must_succeed(partial(trial.driver.delete_volume, snapshot), "a repeated delete of a snapshot", "it is absent")
    expect(not (trial.driver.supports("list_volumes") and trial.listed(snapshot)), "a deleted snapshot is still listed")


def snapshot_counts_once(trial: Trial) -> None:
    trial.needs("snapshot_volume", "get_capacity_info")
    guest = Guest(trial, VOLUME_MB)
    start, size_bytes = trial.up_to_date_figures(), guest.volume.size_bytes
    expect(start.thin or not trial.first_info.omits_snapshots, _COUNTED)
    gauges = [
        (Gauge(trial, start, "provisioned", size_bytes // 100, _COUNTED), 0 if trial.first_info.omits_snapshots else 1)
    ]
    if not start.thin:
        contract = (
            "in a thick pool, all that a snapshot can come to need is taken off available_gb at once, and only once"
        )
        gauges.append((Gauge(trial, start, "available", size_bytes // 8, contract), -1))

    def expect_counted(times: int, after: str) -> None:
        for gauge, sign in gauges:
            gauge.expect(sign * times * size_bytes, after)

    snapshot = _snapshot(trial, guest.volume)
    expect_counted(1, "a snapshot")
    if guest.can_write and not start.thin:
        guest.write(random.randbytes(VOLUME_MB * MIB // 2))
        expect_counted(1, "a write to its volume")
    if trial.driver.delete_volume(snapshot):
        # The driver has said that the space stays taken.
        del gauges[1:]
    expect_counted(0, "its delete")


def clone_stands_alone(trial: Trial) -> None:
    trial.needs("clone_volume")
    guest, clones = Guest(trial), []
    sources = [guest.volume, *([_snapshot(trial, guest.volume)] if trial.driver.supports("snapshot_volume") else [])]
    for source in sources:
        planned = trial.track(replace(trial.plan(), size_bytes=2 * source.size_bytes, origin=source.backend_name))
        try:
            clones.append(trial.track(replace(planned, location=trial.driver.clone_volume(planned, source))))
        except CopyInstead as declined:
            expect(not (trial.driver.supports("list_volumes") and trial.listed(planned)), "CopyInstead left a volume")
            raise Skipped(f"the driver leaves clones to the core: {declined}") from None
    _overwrite(guest)
    repeat = partial(trial.driver.clone_volume, replace(clones[0], location=None), guest.volume)
    must_succeed(repeat, "a repeated clone", "it succeeds, and changes nothing")
    for source in reversed(sources):
        must_succeed(partial(trial.delete, source), "the delete of a clone's source", "a clone never pins its source")
    for clone in clones:
        _expect_data(trial, clone, guest.data, "a clone must have its source's data as it was, and then zeros")
        if trial.driver.supports("list_volumes"):
            found = trial.listed(clone)
            expect(found and found.size_bytes >= clone.size_bytes, "a clone must have the size that was asked for")
            expect(found and found.tags == clone.tags, "a clone must have its own tags, and not its source's")
            expect(not trial.listed(guest.volume), "a deleted parent is still listed, and so could be adopted")


def revert_happens_once(trial: Trial) -> None:
    trial.needs("revert_volume", "adopt_volume", "list_volumes")
    driver, guest = trial.driver, Guest(trial)
    native = driver.supports("snapshot_volume")
    source = _snapshot(trial, guest.volume) if native else None
    if driver.supports("extend_volume"):
        guest.volume = trial.double(guest.volume)
    volume = guest.volume
    if source is None:
        source = trial.create(replace(trial.plan(), size_bytes=volume.size_bytes))
        if driver.supports("open_volume"):
            trial.write(source, guest.data)
    newer = _overwrite(guest)
    marked = replace(volume, tags={**volume.tags, REVERT_TAG: uuid.uuid4().hex})
    expect(not driver.revert_volume(marked, source), "a revert acted on a volume that lacks its mark")
    _expect_data(trial, volume, newer, "a revert changed a volume that lacks its mark")
    driver.adopt_volume(marked)
    if trial.hooks.hold_open or guest.path:
        try:
            with guest.keeping_open():
                driver.revert_volume(marked, source)
        except VolumeInUse:
            _expect_data(trial, volume, newer, "a revert that was refused has changed the volume")
        else:
            raise Broken("an open volume was reverted; the call must raise VolumeInUse")
    expect(driver.revert_volume(marked, source), "a revert must act on a volume that has its mark, and return True")
    _expect_data(trial, volume, guest.data, "a reverted volume must have the source's data, and then zeros")
    found = trial.listed(volume)
    expect(found and found.size_bytes >= volume.size_bytes, "a reverted volume must keep its name and its size")
    expect(found and found.tags == volume.tags, "a revert must take its mark off, and keep the other tags")
    expect(not native or trial.listed(source), "a revert used up its snapshot")
    newest = _overwrite(guest)
    expect(not driver.revert_volume(marked, source), "a repeated revert acted again")
    _expect_data(trial, volume, newest, "a late revert overwrote what a guest had written since")
