"""A create that names the id of a volume on record: whether it is the same request, and what became of that."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from capacity.errors import Conflict, CreateFailed, NotFound
from capacity.flows.common import fingerprint
from capacity.flows.common.lookup import Arguments
from capacity.flows.common.sources import Sources
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.model import Status, Volume
from capacity.model.checks import DEFAULT_TENANT
from capacity.recovery.reconciler import Reconciler
from capacity.units import MIB, round_up


@dataclass(eq=False, repr=False)
class Repeats:
    _sources: Sources
    _reconciler: Reconciler

    def require_same(self, row: VolumeRow, given: Arguments, new: NewVolume, claim_id: str | None = None) -> None:
        tenant = row.volume.tenant
        # A create may leave its tenant to its claim or its source.
        if tenant == (given.for_tenant or given.tenant or (tenant if claim_id or given.source else DEFAULT_TENANT)):
            if row.volume.trashed_at:
                raise Conflict(f"{row.volume.noun} {new.id} was deleted, and is in the trash")
            # The same arguments are not looked up again, since by now that might find other volumes, or none.
            if row.fingerprint in (
                new.fingerprint,
                fingerprint.of_0001(given.size_bytes, new, claim_id, given.placement),
            ):
                return
            with suppress(NotFound):
                spellings = (fingerprint.of(size, new, claim_id, given.placement) for size in self._sizes(given))
                same_volume = any(fingerprint.asks_for_the_same(row.fingerprint, each) for each in spellings)
                if same_volume and not self.differing(given, tenant, row.spec, only_given=claim_id is not None):
                    return
        raise Conflict(f"the {row.volume.noun} id {new.id} was used for a different request")

    def _sizes(self, given: Arguments) -> Iterator[int]:
        """The ways to say its size: a source's may be spelt out, or left out."""
        yield given.size_bytes
        if given.source or given.image:
            default = self._sources.claim_request(given._replace(size_bytes=0)).least_bytes
            if round_up(given.size_bytes, MIB) in (0, round_up(default, MIB)):
                yield from (0, default, round_up(default, MIB))

    def differing(self, given: Arguments, tenant: str, spec: Mapping[str, Any], only_given: bool) -> list[str]:
        """The keywords that mean something else than a stored spec does, once their names are looked up."""
        words = [word for word, value in given.placement.items() if value or not only_given]
        if not words:
            return []
        scoped = given if given.source else given._replace(tenant=tenant)
        asked, stored = map(fingerprint.meaning, (self._sources.claim_request(scoped).spec(), spec))
        return [word for word in words if asked.get(word) != stored.get(word)]

    def result_of_other_owner(self, volume_id: str) -> Volume:
        volume = self._reconciler.wait(volume_id, lambda volume: volume.status is Status.CREATING)
        if volume is None or volume.status in (Status.DELETING, Status.TRASHED):
            raise Conflict(f"volume {volume_id} was deleted meanwhile")
        if volume.status is Status.ERROR:
            text = f"{volume.noun} {volume_id} was not created: {'; '.join(volume.causes)}"
            raise CreateFailed(text, volume_id=volume_id, causes=volume.causes)
        return volume
