"""Checks that a guest can reach its volume, and that no call takes the volume from under it."""

import base64
import json
import os
import random
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from capacity.drivers.base import BaseDriver, PathOpt
from capacity.errors import VolumeInUse, describe
from capacity.testing.guest import Guest, named_path, size_of, start_of
from capacity.testing.trial import Broken, Trial, Unchecked, expect, must_succeed
from capacity.units import MIB

_WRITER_TIMEOUT_S = 10
_SECRET_NAME = re.compile(r"(?i)(?!(pool|volume|public|host)[_.-]?key$).*(password|passwd|passphrase|secret|token|key)")
_URL_WITH_PASSWORD = re.compile(r"(?i)://[^/@\s]*(:|%3A)[^/@\s]+@")
_CEPHX_KEY = re.compile(r"\bAQ[A-Za-z0-9+/]{36}==")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){2,}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
#: A shorter one could be part of any name by chance.
_LONG_SECRET_CHARS = 6


def _expect_kept(trial: Trial, guest: Guest, was: os.stat_result | None, after: str) -> None:
    harm = f"{after}, an open volume"
    if guest.path and was:
        expect(guest.path.exists(), f"{harm} was gone; it must be left alone")
        same = stat.S_ISBLK(was.st_mode) or os.path.samestat(was, guest.path.stat())
        expect(same, f"{harm} was another file, so that its guest would write to one that is gone")
    if trial.driver.supports("list_volumes"):
        expect(trial.listed(guest.volume), f"{harm} was not listed; it must be left alone, and listed")
    expect(guest.read() in (None, guest.data), f"{harm} had lost its data")


def _expect_in_use(call: Callable[[], object], what: str) -> None:
    try:
        call()
    except VolumeInUse:
        return
    except Exception as error:
        raise Broken(f"{what} of an open volume raised {describe(error)}; it must raise VolumeInUse") from error
    raise Broken(f"{what} of an open volume succeeded; it must raise VolumeInUse, and leave the volume alone")


def open_volume_is_in_use(trial: Trial) -> None:
    trial.needs("is_in_use")
    guest = Guest(trial)
    with guest.keeping_open():
        answer = trial.driver.is_in_use(guest.volume)
    expect(answer is True or answer is None, f"is_in_use gave {answer!r} for an open volume; it must be True, or None")


def open_volume_is_not_deleted(trial: Trial) -> None:
    guest = Guest(trial)
    was = guest.path.stat() if guest.path else None
    with guest.keeping_open():
        for volume, what in ((guest.volume, "a delete"), (guest.planned, "a delete, without the location,")):
            _expect_in_use(partial(trial.driver.delete_volume, volume), what)
            _expect_kept(trial, guest, was, "after a delete that was refused")


def open_volume_survives_other_calls(trial: Trial) -> None:
    driver, guest = trial.driver, Guest(trial)
    was = guest.path.stat() if guest.path else None
    calls = {
        "create_volume": guest.planned,
        "adopt_volume": guest.volume,
        "connection_info": guest.volume,
        "extend_volume": replace(guest.volume, size_bytes=2 * guest.volume.size_bytes),
    }

    def call(method: str) -> None:
        # Some storage can't grow a volume that is open.
        with suppress(*([VolumeInUse] if method == "extend_volume" else [])):
            getattr(driver, method)(calls[method])

    with guest.keeping_open():
        for method in trial.supported(calls):
            must_succeed(partial(call, method), f"{method} on an open volume", "guests stay connected meanwhile")
            _expect_kept(trial, guest, was, f"after {method}")


def open_volume_is_not_fenced(trial: Trial) -> None:
    trial.needs("fence_volume")
    guest = Guest(trial)
    with guest.keeping_open(), ExitStack() as fence:
        _expect_in_use(lambda: fence.enter_context(trial.driver.fence_volume(guest.volume)), "a fence")


def fence_stops_or_notices_a_writer(trial: Trial) -> None:
    trial.needs("fence_volume")
    guest = Guest(trial)
    # The fence must come down first, since the writer may be waiting for that.
    with ExitStack() as writer, trial.driver.fence_volume(guest.volume) as untouched:
        ended = writer.enter_context(guest.writing(random.randbytes(MIB)))
        deadline = time.monotonic() + _WRITER_TIMEOUT_S
        while (written := ended(0.05)) is None and time.monotonic() < deadline:
            if not untouched():
                return
        changed = written or guest.read() not in (None, guest.data)
        expect(
            not (changed and untouched()),
            "a guest wrote to a fenced volume, and the fence's function stayed true; a move would lose that write",
        )


def connection_info_leads_to_the_volume(trial: Trial) -> None:
    trial.needs("connection_info")
    driver, guest = trial.driver, Guest(trial)
    info, named = driver.connection_info(guest.volume), named_path(trial, guest.volume)
    expect(info != driver.connection_info(trial.create()), "connection_info is the same for two volumes")
    if type(driver).open_volume is not BaseDriver.open_volume and not driver.supports("open_volume"):
        raise Unchecked("the driver says that its volumes can't be opened here")
    if named is None and not trial.hooks.write:
        raise Unchecked("the kit can't connect to a volume as a guest would: give it the hook `write`")
    # With a hook, the path may be one that appears only once a guest has connected.
    if named is not None and (guest.path or not trial.hooks.write):
        _expect_volume_at(named, info, guest)
    if trial.hooks.write:
        guest.data = random.randbytes(MIB)
        guest.write(guest.data)
        if (found := guest.read()) is None:
            raise Unchecked("without open_volume, the kit can't see where a guest's write went")
        expect(found == guest.data, "a guest's write did not reach the volume; connection_info must lead to it")


def _expect_volume_at(named: object, info: Mapping[str, object], guest: Guest) -> None:
    said = f"connection_info gives the path {named!r}"
    expect(isinstance(named, str) and os.path.isabs(named), f"{said}; a {info['kind']} volume needs an absolute one")
    path, file_type = Path(str(named)), stat.S_IFBLK if info["kind"] == "block" else stat.S_IFREG
    try:
        expect(stat.S_IFMT(path.stat().st_mode) == file_type, f"{said}, which is no {info['kind']} volume")
        start = start_of(path)
    except PermissionError:
        raise Unchecked(f"this user may not read {path}") from None
    except OSError as error:
        raise Broken(f"{said}, which leads nowhere: {error.strerror}") from error
    if info.get("format") != "raw":
        expect(start != guest.data, f"{said} and the format {info.get('format')!r}, but the volume there is raw")
        return
    if guest.read() is None:
        raise Unchecked(f"without open_volume, the kit can't tell whether {path} is the volume")
    expect(start == guest.data and size_of(path) >= guest.volume.size_bytes, f"{said}, which is not this volume")


def no_secret_is_handed_out(trial: Trial) -> None:
    driver, volume = trial.driver, trial.create()
    handed_out: dict[str, object] = {"the location": volume.location, "the capabilities": trial.first_info.capabilities}
    if driver.supports("connection_info"):
        handed_out["connection_info"] = json.loads(json.dumps(dict(driver.connection_info(volume))))
    contract = "it is stored or shown to tenants, so it may only name a secret, as secret_uuid does"
    secrets = dict(_secrets(driver))
    for what, value in handed_out.items():
        for key, text in _texts(value):
            expect(not _SECRET_NAME.fullmatch(key), f"{what} has the key {key!r}; {contract}")
            expect(not _URL_WITH_PASSWORD.search(text), f"{what} has a URL with a password; {contract}")
            expect(not _CEPHX_KEY.search(text), f"{what} has a cephx key; {contract}")
            decoded = [base64.b64decode(word).decode(errors="replace") for word in _BASE64.findall(text)]
            spellings = [text, unquote(text), *decoded]
            for secret, option in secrets.items():
                found = (
                    any(secret in each for each in spellings) if len(secret) >= _LONG_SECRET_CHARS else secret == text
                )
                expect(not found, f"{what} has the value of the option {option}; {contract}")


def secrets_in(answer: object) -> list[str]:
    """The values that stand under a secret's name."""
    named = ((key, text) for key, text in _texts(answer) if not key.endswith("uuid"))
    return [text for key, text in named if _SECRET_NAME.fullmatch(key) and len(text) >= _LONG_SECRET_CHARS]


def _secrets(driver: BaseDriver) -> Iterator[tuple[str, str]]:
    """Each secret, with its option."""
    for option in driver.options:
        is_secret = option.secret or (_SECRET_NAME.fullmatch(option.dest) and not isinstance(option, PathOpt))
        if is_secret and isinstance(value := driver.conf[option.dest], str) and value:
            yield value, option.dest


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for inner_key, inner in value.items():
            yield from _texts(inner, str(inner_key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, str) and value:
        yield key, value
