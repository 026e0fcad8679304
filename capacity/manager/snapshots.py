"""`VolumeManager`'s calls for snapshots."""

import uuid
from collections.abc import Mapping
from typing import Unpack, cast

from capacity.ledger import edits, volume_pages
from capacity.ledger.lifecycle import Deletion
from capacity.ledger.volumes import Among
from capacity.manager import inputs
from capacity.manager.finder import Finder
from capacity.manager.inputs import WindowKeywords
from capacity.model import Snapshot, Status, Volume, checks
from capacity.pools.copier import Progress


class Snapshots(Finder):
    def create_snapshot(
        self,
        volume: Volume | str,
        name: str | None = None,
        *,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
        snapshot_id: str | uuid.UUID | None = None,
        tenant: str | None = None,
        for_tenant: str | None = None,
        progress: Progress | None = None,
    ) -> Snapshot:
        """Its data at one moment, claimed at its whole size on its pool. With its id, it can be repeated."""
        given = inputs.snapshot_arguments(volume, {"tenant": tenant, "for_tenant": for_tenant})
        new = inputs.new_volume(name, description, metadata)._replace(id=inputs.new_id(snapshot_id))
        made = self._parts.create.run(given, new, None, snapshot_id is not None, inputs.checked_progress(progress))
        return cast(Snapshot, made)

    def get_snapshot(self, snapshot: Snapshot | str, *, tenant: str | None = None) -> Snapshot:
        return cast(Snapshot, self._find(snapshot, tenant, Among.SNAPSHOTS).volume)

    def list_snapshots(
        self,
        volume: Volume | str | None = None,
        tenant: str | None = None,
        *,
        status: str | None = None,
        name: str | None = None,
        metadata: Mapping[str, str] | None = None,
        **window: Unpack[WindowKeywords],
    ) -> list[Snapshot]:
        """Oldest first, of one volume or of all. The keywords are those of `list_volumes`."""
        of = None if volume is None else self._find(volume, tenant).volume.id
        asked = inputs.window(window), checks.pairs("metadata", metadata), Among.SNAPSHOTS
        found = self._parts.db.read(volume_pages.page, *asked, parent_id=of, **inputs.filters(tenant, status, name))
        return [] if status == Status.TRASHED else cast(list[Snapshot], found)

    def adopt_snapshot(
        self,
        volume: Volume | str,
        backend_name: str,
        *,
        name: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Snapshot:
        """As `adopt_volume`, for what must be a snapshot of this volume."""
        named, new = (
            checks.text("the name on the backend", backend_name),
            inputs.new_volume(name, description, metadata),
        )
        return cast(Snapshot, self._parts.adopt.snapshot(self._find(volume, None).volume, named, new))

    def update_snapshot(
        self,
        snapshot: Snapshot | str,
        *,
        name: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, str | None] | None = None,
        tenant: str | None = None,
    ) -> Snapshot:
        """As `update_volume`."""
        changes = inputs.edits(name, description), checks.pairs("metadata", metadata, removals=True)
        return cast(Snapshot, self._parts.db.write(edits.edit, self.get_snapshot(snapshot, tenant=tenant), *changes))

    def delete_snapshot(self, snapshot: Snapshot | str, *, tenant: str | None = None) -> None:
        """For good: a snapshot goes to the trash only with its volume."""
        self._parts.delete.run(
            self._find_unblocked(snapshot, tenant, Among.SNAPSHOTS), Deletion(tenant=checks.scope(tenant))
        )

    def revert_volume(
        self,
        volume: Volume | str,
        snapshot: Snapshot | str,
        *,
        tenant: str | None = None,
        assume_idle: bool = False,
        progress: Progress | None = None,
    ) -> Volume:
        """Give it the data of any of its snapshots, all of which stay. What it holds now is lost."""
        row, how = self._find_unblocked(volume, tenant), inputs.move_options(assume_idle, None, progress)
        # Many volumes may have a snapshot of this name.
        source = self._find(snapshot, tenant, Among.SNAPSHOTS, parent_id=row.volume.id)
        return self._parts.revert.run(row, source, how.assume_idle, how.progress)
