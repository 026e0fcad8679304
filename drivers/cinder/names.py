"""Cinder names everything after a UUID. This leads from the core's names to those, and back."""

import hashlib
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from capacity.model import VOLUME_TAG
from capacity.model.backend import KIND_TAG, PARENT_TAG

_UUID = "([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"


def new_id(name: str) -> str:
    """From the name alone, so that a delete finds what a create that never answered has left."""
    return str(uuid.UUID(bytes=hashlib.sha256(name.encode()).digest()[:16], version=4))


def first_tags(own_id: str, parent_id: str | None) -> dict[str, str]:
    """For something of Cinder's. With these it keeps its id when it is adopted, and a snapshot finds its volume."""
    return {VOLUME_TAG: own_id} | ({KIND_TAG: "snapshot", PARENT_TAG: parent_id} if parent_id else {})


@dataclass(frozen=True)
class Names:
    #: Cinder's volume_name_template and snapshot_name_template.
    templates: Mapping[str, str]

    def location(self, own_id: str, is_snapshot: bool) -> str:
        return self.templates["snapshot" if is_snapshot else "volume"] % own_id

    def id_in(self, location: str, is_snapshot: bool) -> str | None:
        before, _, after = self.location("\0", is_snapshot).partition("\0")
        found = re.fullmatch(re.escape(before) + _UUID + re.escape(after), location)
        return found[1] if found else None
