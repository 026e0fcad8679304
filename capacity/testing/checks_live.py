"""Checks of what a driver does for a running VM: mapping a volume to its host, and preallocating under its writes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from capacity.model import BackendVolume
from capacity.testing.checks_guests import secrets_in
from capacity.testing.guest import Guest
from capacity.testing.trial import Skipped, Trial, Unchecked, expect, must_succeed

_REPEATS = "any call may be repeated"


@contextmanager
def _mappable(trial: Trial) -> Iterator[tuple[BackendVolume, Sequence[Mapping[str, Any]]]]:
    """A new volume, and two connectors. It ends unmapped, so that it can be deleted."""
    methods = trial.supported(("connect_volume", "disconnect_volume"))
    if not methods:
        raise Skipped("the driver has no connect_volume")
    expect(len(methods) == 2, f"the driver has {methods[0]} alone; connect_volume and disconnect_volume go together")
    if len(connectors := trial.hooks.connectors[:2]) < 2:
        raise Unchecked("the kit knows no hosts to map a volume to: give it two `connectors`")
    volume = trial.create()
    with ExitStack() as stack:
        for each in connectors:
            stack.callback(trial.driver.disconnect_volume, volume, each)
        yield volume, connectors


def mapping_calls_can_be_repeated(trial: Trial) -> None:
    driver = trial.driver
    with _mappable(trial) as (volume, (host, _)):
        disconnect = partial(driver.disconnect_volume, volume, host)
        must_succeed(disconnect, "a disconnect with no connect before it", "the core makes one after a failed connect")
        first = json.loads(json.dumps(dict(driver.connect_volume(volume, host))))
        expect(first.keys() >= {"kind", "format"}, "connect_volume must give the connection info, with kind and format")
        again = json.loads(json.dumps(dict(driver.connect_volume(volume, host))))
        expect(first == again, "a repeated connect gave another answer, so a host that uses the first would be cut off")
        disconnect()
        must_succeed(disconnect, "a second disconnect", _REPEATS)
    trial.delete(volume)
    must_succeed(disconnect, "a disconnect of a deleted volume", "what is known to be absent is a success")


def each_host_has_its_own_mapping(trial: Trial) -> None:
    driver = trial.driver
    with _mappable(trial) as (volume, (leaving, staying)):
        if (is_mapped := trial.hooks.is_mapped) is None:
            raise Unchecked("the kit can't see the storage's mappings: give it the hook `is_mapped`")
        for each in (leaving, leaving, staying):
            driver.connect_volume(volume, each)
        expect(is_mapped(volume, leaving) and is_mapped(volume, staying), "a connect left its host without a mapping")
        driver.disconnect_volume(volume, leaving)
        expect(
            not is_mapped(volume, leaving), "a mapping outlived its disconnect; one must undo any number of connects"
        )
        expect(is_mapped(volume, staying), "a disconnect removed another host's mapping")


def only_connect_gives_its_secrets(trial: Trial) -> None:
    driver = trial.driver
    with _mappable(trial) as (volume, (host, _)):
        secrets = secrets_in(driver.connect_volume(volume, host))
        shown = [driver.connection_info(volume) for _ in trial.supported(["connection_info"])]
        listed = [trial.listed(volume) for _ in trial.supported(["list_volumes"])]
        leaked = any(secret in repr([shown, listed]) for secret in secrets)
        expect(
            not leaked, "a secret from connect_volume is in connection_info or a listing, which are stored and shown"
        )


def preallocation_keeps_the_data(trial: Trial) -> None:
    trial.needs("preallocate_volume", "open_volume")
    guest = Guest(trial)
    with guest.keeping_open():
        call = partial(trial.driver.preallocate_volume, guest.volume)
        must_succeed(call, "preallocate_volume of an open volume", "it is called under a running VM")
        must_succeed(call, "a second preallocate_volume", _REPEATS)
    expect(guest.read() == guest.data, "preallocate_volume changed the volume's data")
