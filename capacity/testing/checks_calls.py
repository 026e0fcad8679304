"""Checks that a driver's calls are safe to repeat, to delay and to overlap, and keep the data."""

import json
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from capacity.errors import CapacityError
from capacity.model import BackendVolume
from capacity.testing.trial import Trial, expect, must_succeed, new_tags
from capacity.units import MIB

DUPLICATES = 4
_SAMPLE = random.Random(0).randbytes(MIB)


def _with_data(trial: Trial, volume: BackendVolume) -> BackendVolume:
    if trial.driver.supports("open_volume"):
        trial.write(volume, _SAMPLE)
    return volume


def _expect_intact(trial: Trial, volume: BackendVolume, after: str) -> None:
    if trial.driver.supports("open_volume"):
        expect(trial.read(volume, MIB) == _SAMPLE, f"the data changed after {after}; a volume is never rewritten")
    _expect_size(trial, volume, after)


def _expect_size(trial: Trial, volume: BackendVolume, after: str) -> None:
    if trial.driver.supports("list_volumes"):
        listed = trial.listed(volume)
        found = f"has {listed.size_bytes} bytes" if listed else "is not listed"
        expect(
            listed and listed.size_bytes >= volume.size_bytes,
            f"after {after}, a volume of {volume.size_bytes} bytes {found}; create and extend mean at least this size,"
            " and never shrink",
        )


def _expect_absent(trial: Trial, volume: BackendVolume, otherwise: str) -> None:
    expect(not trial.driver.supports("list_volumes") or not trial.listed(volume), otherwise)


def create_can_be_repeated(trial: Trial) -> None:
    planned = trial.plan()
    volume = _with_data(trial, trial.create(planned))
    expect(isinstance(volume.location, str | None), f"create_volume returned {volume.location!r}, not text or None")

    def again() -> None:
        expect(trial.driver.create_volume(planned) == volume.location, "the location changed")

    must_succeed(again, "a second create", "a repeat succeeds, and gives the same location")
    _expect_intact(trial, volume, "a second create")


def delete_can_be_repeated(trial: Trial) -> None:
    contract = "deleting a volume that is known to be absent succeeds"
    volume, neighbour = trial.create(), _with_data(trial, trial.create())
    trial.delete(volume)
    _expect_absent(trial, volume, "a deleted volume is still listed; it must be gone when delete_volume returns")
    must_succeed(partial(trial.delete, volume), "a second delete", contract)
    never_made = replace(volume, backend_name=neighbour.backend_name[:-1], location=None)
    must_succeed(partial(trial.delete, never_made), "deleting a volume that was never made", contract)
    _expect_intact(trial, neighbour, "other volumes were deleted")


def delete_needs_no_location(trial: Trial) -> None:
    planned = trial.plan()
    trial.create(planned)
    contract = "after a create that timed out, the core has only the name to delete by"
    must_succeed(partial(trial.driver.delete_volume, planned), "a delete without the location", contract)
    _expect_absent(trial, planned, f"a delete without the location left the volume; {contract}")
    trial.delete(planned)


def delete_never_pretends(trial: Trial) -> None:
    trial.needs("list_volumes")
    volume = trial.create()
    try:
        trial.driver.delete_volume(replace(volume, tags=new_tags()))
    except CapacityError:
        return
    _expect_absent(trial, volume, "a delete under other tags left the volume in silence; it must remove it or raise")


def late_calls_never_shrink(trial: Trial) -> None:
    trial.needs("extend_volume")
    planned = trial.plan()
    small = _with_data(trial, trial.create(planned))
    large = trial.double(small)
    _expect_intact(trial, large, "an extend")
    for what, call in (
        ("a repeated extend", partial(trial.driver.extend_volume, large)),
        ("a late extend to a smaller size", partial(trial.driver.extend_volume, small)),
        ("a late create", partial(trial.driver.create_volume, planned)),
    ):
        must_succeed(call, what, "it succeeds, since the volume has at least that size")
        _expect_intact(trial, large, what)


def extend_never_creates(trial: Trial) -> None:
    trial.needs("extend_volume", "list_volumes")
    volume = trial.create()
    trial.delete(volume)
    with suppress(Exception):
        trial.double(trial.track(volume))
    _expect_absent(trial, volume, "a late extend brought a deleted volume back; extend never creates")


def _together(calls: Sequence[Callable[[], object]], what: str) -> None:
    start = threading.Barrier(len(calls))

    def run(call: Callable[[], object]) -> None:
        start.wait(timeout=60)
        call()

    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(run, call) for call in calls]
    for future in futures:
        must_succeed(future.result, f"one of several {what} at once", "calls may overlap, duplicates too")


def twins_can_overlap(trial: Trial) -> None:
    planned = trial.plan()
    _together([partial(trial.create, planned)] * DUPLICATES, "creates of one volume")
    volume = _with_data(trial, trial.create(planned))
    if trial.driver.supports("extend_volume"):
        larger = replace(volume, size_bytes=2 * volume.size_bytes)
        _together(
            [partial(trial.driver.extend_volume, each) for each in (larger, volume) * (DUPLICATES // 2)], "extends"
        )
        volume = larger
    _expect_intact(trial, volume, "overlapping calls")
    _together([partial(trial.delete, volume)] * DUPLICATES, "deletes of one volume")
    _expect_absent(trial, volume, "a volume is still listed after overlapping deletes; it must be gone")


def volumes_can_be_made_at_once(trial: Trial) -> None:
    volumes = [trial.plan(1) for _ in range(2)]
    reports = [trial.figures] if trial.driver.supports("get_capacity_info") else []
    _together([*(partial(trial.create, volume) for volume in volumes), *reports], "creates and a report")
    volumes = [trial.create(volume) for volume in volumes]
    for volume in volumes:
        _expect_size(trial, volume, "overlapping creates")
    _together([*(partial(trial.delete, volume) for volume in volumes), *reports], "deletes and a report")


def listing_has_size_location_and_tags(trial: Trial) -> None:
    trial.needs("list_volumes")
    volume = trial.create()
    listed = trial.listed(volume)
    expect(listed, "a new volume is not listed; list_volumes gives every finished volume")
    for field in ("pool", "size_bytes", "location", "tags"):
        found, expected = getattr(listed, field), getattr(volume, field)
        expect(found == expected, f"list_volumes gave {field} = {found!r}; it must give back {expected!r}")


def adopt_changes_only_the_tags(trial: Trial) -> None:
    trial.needs("adopt_volume", "list_volumes")
    planned = trial.plan()
    volume = _with_data(trial, trial.create(trial.track(replace(planned, tags={**planned.tags, "dropped": "1"}))))
    adopted = replace(volume, tags=new_tags())
    try:
        for what in ("an adopt", "a repeated adopt"):
            must_succeed(partial(trial.driver.adopt_volume, adopted), what, "it replaces the tags of any volume")
    finally:
        # A careful driver deletes a volume only under the tags that it has now.
        listed = trial.in_listing(volume)
        trial.track(replace(volume, tags=listed.tags) if listed else volume)
    expect(
        listed and listed.tags == adopted.tags,
        "list_volumes lacks the new tags, or has old ones; adopt_volume must replace them all",
    )
    _expect_intact(trial, adopted, "an adopt")


def data_survives_a_copy_with_holes(trial: Trial) -> None:
    trial.needs("open_volume")
    earlier = trial.create()
    trial.write(earlier, _SAMPLE * 4)
    trial.delete(earlier)
    volume = trial.create()
    with trial.driver.open_volume(volume, "wb") as stream:
        stream.write(_SAMPLE)
        stream.seek(2 * MIB)
        stream.write(_SAMPLE)
    data = trial.read(volume, 4 * MIB)
    expect(len(data) == 4 * MIB, f"reading ended after {len(data)} bytes; it must give the whole volume")
    expect(data[:MIB] == data[2 * MIB : 3 * MIB] == _SAMPLE, "what was written must read back the same")
    expect(
        data[MIB : 2 * MIB] == data[3 * MIB :] == bytes(MIB),
        "what a writer skips, the tail too, must read as zeros, and never as a deleted volume's data",
    )


def idle_volume_is_not_in_use(trial: Trial) -> None:
    trial.needs("is_in_use")
    answer = trial.driver.is_in_use(trial.create())
    expect(answer is False or answer is None, f"is_in_use gave {answer!r} for a new volume; it must be False or None")


def fenced_volume_can_be_read(trial: Trial) -> None:
    trial.needs("fence_volume", "open_volume")
    volume = _with_data(trial, trial.create())
    with trial.driver.fence_volume(volume) as untouched:
        _expect_intact(trial, volume, "a fence was put up")
        expect(untouched(), "the fence's function turned false with no writer; reading must leave it true")
    must_succeed(partial(trial.delete, volume), "a delete after a fence", "the fence ends with its context")


def connection_info_names_kind_and_format(trial: Trial) -> None:
    trial.needs("connection_info")
    info = trial.driver.connection_info(trial.create())
    must_succeed(lambda: json.dumps(dict(info)), "encoding connection_info", "it holds JSON values")
    expect(info.get("kind") and info.get("format"), f"connection_info has {sorted(info)}; it needs kind and format")
