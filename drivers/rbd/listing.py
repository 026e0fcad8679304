"""The images and snapshots of a pool, with their tags. Both are read from the cluster at every call."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from capacity.drivers.command import CommandFailed
from capacity.drivers.rbd import bindings, images, snapshots
from capacity.drivers.rbd.client import COMMANDS_AT_ONCE, NAME, Client, is_absent
from capacity.model import BackendVolume


class _Entry(NamedTuple):
    """An image, or one of our snapshots of it."""

    image_name: str
    #: Empty for an image of the old format.
    image_id: str
    size_bytes: int
    #: The core's name for it.
    snapshot: str | None = None

    @property
    def meta_key(self) -> str:
        return snapshots.PREFIX + self.snapshot if self.snapshot else images.META_KEY


def everything(client: Client, pool: str) -> list[BackendVolume]:
    entries, tags = _entries(client), {}
    if entries:
        with suppress(bindings.Unavailable), bindings.started(client) as child:
            tags = _tags_in_bulk(child, entries)

    def listed(entry: _Entry) -> BackendVolume | None:
        return _volume(client, pool, entry, tags[entry]) if entry in tags else _by_commands(client, pool, entry)

    with ThreadPoolExecutor(COMMANDS_AT_ONCE) as threads:
        return [volume for volume in threads.map(listed, entries) if volume]


def find(client: Client, pool: str, name: str) -> BackendVolume | None:
    if not re.fullmatch(NAME, name):
        return None
    if image := images.find(client, name):
        return _by_commands(client, pool, _Entry(name, image.id, image.size_bytes))
    # A snapshot's name doesn't say which image has it.
    entry = next((each for each in _entries(client) if each.snapshot == name), None)
    return _by_commands(client, pool, entry) if entry else None


def _entries(client: Client) -> list[_Entry]:
    entries = []
    for row in client.rbd_json_all_images("list", "--long"):
        snapshot = snapshots.core_name(row.get("snapshot", ""))
        if re.fullmatch(NAME, row["image"]) and (snapshot or "snapshot" not in row):
            entries.append(_Entry(row["image"], row.get("id", ""), row["size"], snapshot))
    return entries


def _tags_in_bulk(child: bindings.Child, entries: Sequence[_Entry]) -> dict[_Entry, dict[str, str]]:
    """It leaves out the few that are being made or removed, and those of the old format."""

    def read_tags(wanted: Sequence[_Entry]) -> dict[_Entry, dict[str, str] | None]:
        texts = child.ask(keys=[images.tags_place(each.image_id, each.meta_key) for each in wanted])
        pairs = zip(wanted, texts, strict=True)
        return {each: images.parse_tags(text, each.image_id) for each, text in pairs if text is not None}

    found = read_tags([each for each in entries if each.image_id])
    # The steps of `images.owner`: a create may finish between the look at the tags and the look at its flag.
    untagged = [each for each, tags in found.items() if tags is None and not each.snapshot]
    flags = child.ask(keys=[(images.CREATING + each.image_name, "any") for each in untagged])
    for each in untagged:
        del found[each]
    found |= read_tags([each for each, flag in zip(untagged, flags, strict=True) if flag is None])
    return {each: tags or {} for each, tags in found.items()}


def _by_commands(client: Client, pool: str, entry: _Entry) -> BackendVolume | None:
    """None if it has gone, or our create of it has not finished."""
    try:
        if entry.snapshot:
            tags, unfinished = images.read_tags(client, entry.image_id, entry.meta_key), False
        else:
            tags, unfinished = images.owner(client, entry.image_name, entry.image_id)
    except CommandFailed as error:
        if is_absent(error):
            return None
        raise
    return None if unfinished else _volume(client, pool, entry, tags or {})


def _volume(client: Client, pool: str, entry: _Entry, tags: dict[str, str]) -> BackendVolume:
    if not entry.snapshot:
        return BackendVolume(entry.image_name, pool, entry.size_bytes, client.spec(entry.image_name), tags=tags)
    found = BackendVolume(entry.snapshot, pool, entry.size_bytes, tags=tags, origin=entry.image_name)
    return replace(found, location=snapshots.location(client, found))
