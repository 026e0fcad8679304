"""Looks up where a new volume's or snapshot's data is to come from, and so which pools can take it."""

from dataclasses import dataclass

from capacity.backends import calls, images
from capacity.backends.shares import ThreadShares
from capacity.errors import InvalidRequest, VolumeInUse
from capacity.flows.common.lookup import Arguments, Lookup, claim_of
from capacity.ledger import dependants, volumes
from capacity.ledger.database import Database
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import Snapshot
from capacity.model.states import ClaimKind, ClaimState
from capacity.placement.request import ClaimRequest, Source
from capacity.pools.cache import PoolCache
from capacity.pools.copier import Copier
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage
from capacity.recovery.reconciler import Reconciler
from capacity.units import MIB, round_up, show_gb


@dataclass(eq=False, repr=False)
class Sources:
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _storage: Storage
    _copier: Copier
    _shares: ThreadShares
    _lookup: Lookup
    _reconciler: Reconciler

    def claim_request(self, given: Arguments, volume_id: str | None = None) -> ClaimRequest:
        """As `Lookup.claim_request`, for a request that may have a source."""
        if given.image:
            return self._from_image(given, given.image, volume_id)
        if not given.source:
            return self._lookup.claim_request(given, volume_id)
        row = self._find(given.source, given, may_resume=volume_id is not None)
        dependants.require_readable(row.volume)
        claim, tenant = claim_of(self._db, row), given.for_tenant or row.volume.tenant
        with self._shares.slot(claim.backend):
            native = self._storage.supports(calls.SNAPSHOT if given.snapshot_of else calls.CLONE, claim)
            source = Source(row, claim, native)
            if given.snapshot_of:
                return self._snapshot(source, tenant, volume_id)
            return self._clone(given._replace(tenant=tenant), source, volume_id)

    def _find(self, reference: str, given: Arguments, may_resume: bool) -> VolumeRow:
        among = Among.SNAPSHOTS if given.snapshot else Among.VOLUMES
        row = self._db.read(volumes.find, reference, given.tenant, given.by_name, among)
        if may_resume and row.operation and self._reconciler.unblock(row.volume.id):
            return self._db.read(volumes.find, row.volume.id, given.tenant, False, among)
        return row

    def _snapshot(self, source: Source, tenant: str, snapshot_id: str | None) -> ClaimRequest:
        if not source.native:
            if reason := self._copier.no_copy_from(source.claim):
                text = f"{source.claim.pool} has no snapshots of its own, and can't copy: {reason}"
                raise InvalidRequest(text, public="The storage can't take snapshots.")
            _require_detached(source)
        size_bytes = source.claim.size_bytes
        return ClaimRequest.beside(source, size_bytes, tenant, ClaimState.FILLING, ClaimKind.SNAPSHOT, snapshot_id)

    def _clone(self, given: Arguments, source: Source, volume_id: str | None) -> ClaimRequest:
        volume, home = source.row.volume, source.claim.pool
        typed = self._db.read(volumes.require, volume.volume_id).volume if isinstance(volume, Snapshot) else volume
        size_bytes = _size(given, f"{volume.noun} {volume.id}", volume.size_bytes)
        given = given._replace(size_bytes=size_bytes, volume_type=given.volume_type or typed.volume_type)
        asked, no_copy = self._lookup.claim_request(given, volume_id), self._no_copy()
        pools = self._cache.states()
        if not (source.native or self._storage.supports(calls.SNAPSHOT, source.claim)):
            _require_detached(source)
        if reason := self._copier.no_copy_from(source.claim):
            if not source.native:
                raise InvalidRequest(
                    f"{home} has no clones of its own, and can't copy: {reason}", public="It can't be cloned."
                )
            no_copy = {pool.name: f"can't get a copy from {home}: {reason}" for pool in pools if pool.name != home}
        request = asked.request._replace(excluded=tuple(sorted(no_copy)), beside=home if source.native else None)
        return asked._replace(request=request, state=ClaimState.FILLING, source=source, left_out=no_copy)

    def _from_image(self, given: Arguments, path: str, volume_id: str | None) -> ClaimRequest:
        image, no_copy = images.inspect(path), self._no_copy()
        asked = self._lookup.claim_request(given._replace(size_bytes=_size(given, path, image.size_bytes)), volume_id)
        request = asked.request._replace(excluded=tuple(sorted(no_copy)))
        return asked._replace(request=request, state=ClaimState.FILLING, image=image, left_out=no_copy)

    def _no_copy(self) -> dict[str, str]:
        # Until a backend has answered, nothing is known of whether it can take a copy.
        self._reporter.ensure_contact()
        reasons = self._copier.no_copy_reasons(self._cache.states())
        return {pool: f"can't take a copy: {reason}" for pool, reason in reasons.items()}


def _size(given: Arguments, source: str, source_bytes: int) -> int:
    if 0 < given.size_bytes < source_bytes:
        has = show_gb(round_up(source_bytes, MIB))
        raise InvalidRequest(f"{source} has {has} GB, and doesn't fit in {show_gb(given.size_bytes)}")
    return given.size_bytes or source_bytes


def _require_detached(source: Source) -> None:
    volume = source.row.volume
    if volume.attachments:
        text = (
            f"volume {volume.id} can only be copied, so it must first be detached from {', '.join(volume.attachments)}"
        )
        raise VolumeInUse(f"{source.claim.pool} has no snapshots of its own: {text}", public=text)
