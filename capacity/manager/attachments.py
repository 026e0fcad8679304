"""`VolumeManager`'s calls for volumes in use."""

import uuid
from collections.abc import Mapping
from typing import Any

from capacity.ledger import attachments
from capacity.manager import inputs
from capacity.manager.finder import Finder
from capacity.model import Attachment, Volume, checks


class Attachments(Finder):
    def attach_volume(
        self,
        volume: Volume | str,
        holder: str,
        *,
        exclusive: bool = False,
        host: str | None = None,
        connector: Mapping[str, Any] | None = None,
        device: str | None = None,
        reserved: bool = False,
        tenant: str | None = None,
    ) -> Volume:
        """Mark it as in use by a holder on that host. With a `connector`, a driver that needs to maps it there.

        With `reserved`, the holder takes the place of the reservation, if there is one.
        """
        asked = inputs.attachment(holder, exclusive, host, connector, device)
        return self._parts.attach.attach(self._find_unblocked(volume, tenant), asked, checks.flag("reserved", reserved))

    def reserve_volume(self, volume: Volume | str, *, tenant: str | None = None) -> Volume:
        """Hold it for a holder that is yet to be named: exclusively, unless its type is multiattach."""
        return self._parts.db.write(attachments.reserve, self._find_unblocked(volume, tenant).volume, str(uuid.uuid4()))

    def unreserve_volume(self, volume: Volume | str, *, tenant: str | None = None) -> Volume:
        return self._parts.db.write(attachments.unreserve, self._find(volume, tenant).volume)

    def disconnect_volume(
        self, volume: Volume | str, holder: str | None = None, *, tenant: str | None = None
    ) -> Volume:
        """Drop the holder's connector, and the mapping if no other holder shares it. The holder stays.

        With or without a holder, it removes the mappings that an earlier call failed to.
        """
        return self._parts.attach.disconnect(self._find(volume, tenant).volume, checks.optional("a holder", holder))

    def detach_volume(self, volume: Volume | str, holder: str, *, tenant: str | None = None) -> Volume:
        """A mapping that no other holder shares is removed."""
        return self._parts.attach.detach(self._find(volume, tenant).volume, checks.text("a holder", holder))

    def list_attachments(self, volume: Volume | str, *, tenant: str | None = None) -> list[Attachment]:
        return self._parts.db.read(attachments.of_volume, self._find(volume, tenant).volume.id)

    def connection_info(
        self, volume: Volume | str, *, holder: str | None = None, tenant: str | None = None
    ) -> dict[str, Any]:
        """What a libvirt disk needs. Attach first: until then, a move can make it untrue.

        For a `holder` whose connector it is mapped to, it is that host's, and may hold a secret.
        """
        holder = None if holder is None else checks.text("a holder", holder)
        return dict(self._parts.attach.connection_info(self._find_unblocked(volume, tenant), holder))
