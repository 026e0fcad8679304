"""Checks that no call succeeds while the storage can't be reached."""

import json
import time
from collections.abc import Callable
from dataclasses import replace

from capacity.drivers.base import BaseDriver
from capacity.model import BackendVolume, CapacityInfo
from capacity.testing import stand_in
from capacity.testing.guest import Guest
from capacity.testing.trial import Trial, Unchecked, expect, reports

_NO_WAY = "the kit can't cut the storage off: give it the hook `cut_off`"


def no_call_succeeds_without_the_storage(trial: Trial) -> None:
    guest = Guest(trial)
    if trial.hooks.cut_off:
        with trial.hooks.cut_off():
            succeeded = _successes(trial, trial.driver, guest.volume)
    else:
        succeeded = _successes_without_the_folder(trial, guest)
    expect(
        not succeeded,
        f"{', '.join(succeeded)} succeeded while the storage could not be reached; each must raise, or the core"
        " would take volumes for made, deleted, missing or idle",
    )


def _successes_without_the_folder(trial: Trial, guest: Guest) -> list[str]:
    """A second instance reaches the folder through a link, which is then removed. The storage itself stays as it is."""
    if not (option := stand_in.folder_option(trial.driver, guest.path)) or not guest.path:
        raise Unchecked(_NO_WAY)
    with stand_in.scratch_folder() as scratch:
        link = scratch / "storage"
        link.symlink_to(option.path)
        with stand_in.another(trial.driver, {option.name: str(link)}) as other:
            link.unlink()
            # A location may be any JSON value.
            real, linked = (json.dumps(str(path))[1:-1] for path in (option.path, link))
            location = json.loads(json.dumps(guest.volume.location, default=str).replace(real, linked))
            succeeded = _successes(trial, other, replace(guest.volume, location=location))
            # As a mount point looks without its filesystem.
            link.mkdir(exist_ok=True)
            if trial.first_info.pool_id and _succeeds(lambda: _reports_the_pool(trial, other)):
                succeeded.append("a report with this pool_id, of an empty folder,")
    if not guest.path.exists():
        # It had found the real folder, and the delete was a true one.
        raise Unchecked(_NO_WAY)
    return succeeded


def _reports_the_pool(trial: Trial, driver: BaseDriver) -> bool:
    return getattr(reports(driver).get(trial.pool), "pool_id", None) == trial.first_info.pool_id


def _successes(trial: Trial, driver: BaseDriver, volume: BackendVolume) -> list[str]:
    def fence() -> bool:
        with driver.fence_volume(volume) as untouched:
            return bool(untouched())

    def read() -> None:
        with driver.open_volume(volume, "rb") as stream:
            stream.read(1)

    def report() -> bool:
        time.sleep(trial.first_info.age_s)
        return isinstance(reports(driver).get(trial.pool), CapacityInfo)

    # False means that the driver answered "I don't know". The create is last, as it may make the missing folder.
    calls: dict[str, Callable[[], object]] = {
        "get_capacity_info": report,
        "list_volumes": lambda: list(driver.list_volumes(trial.pool)),
        "find_volume": lambda: driver.find_volume(trial.pool, volume.backend_name),
        "is_in_use": lambda: driver.is_in_use(volume) is False,
        "open_volume": read,
        "fence_volume": fence,
        "adopt_volume": lambda: driver.adopt_volume(volume),
        "extend_volume": lambda: driver.extend_volume(replace(volume, size_bytes=2 * volume.size_bytes)),
        "delete_volume": lambda: driver.delete_volume(volume),
        "create_volume": lambda: driver.create_volume(planned),
    }
    planned = trial.plan()
    return [method for method in trial.supported(calls) if _succeeds(calls[method])]


def _succeeds(call: Callable[[], object]) -> bool:
    try:
        return call() is not False
    except Exception:
        return False
