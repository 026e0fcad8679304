"""What each part of `VolumeManager` begins with: finding the volume that a caller means."""

import abc

from capacity.ledger import volumes
from capacity.ledger.volumes import Among, VolumeRow
from capacity.manager.wiring import Operations
from capacity.model import Volume, checks
from capacity.model.states import Operation


class Finder(abc.ABC):
    @property
    @abc.abstractmethod
    def _parts(self) -> Operations: ...

    def _find(
        self, volume: Volume | str, tenant: str | None, among: Among = Among.VOLUMES, parent_id: str | None = None
    ) -> VolumeRow:
        reference = checks.reference("a snapshot" if among is Among.SNAPSHOTS else "a volume", volume)
        # The record of a volume that has gone must not stand for one that is named after its id.
        by_name = isinstance(volume, str)
        return self._parts.db.read(volumes.find, reference, checks.scope(tenant), by_name, among, parent_id)

    def _find_unblocked(self, volume: Volume | str, tenant: str | None, among: Among = Among.VOLUMES) -> VolumeRow:
        """Interrupted work must not stand in the way until someone runs `reconcile`.

        A create or a delete is left as it is, since the caller may be about to delete or forget the volume.
        """
        row, reconciler = self._find(volume, tenant, among), self._parts.reconciler
        reconciler.unpin(row)
        if row.operation not in (None, Operation.CREATE, Operation.DELETE) and reconciler.unblock(row.volume.id):
            return self._find(row.volume, tenant, among)
        return row
