"""What the parts of one audit share: the inventory, what has been reported already, and the words for both."""

from collections.abc import Sequence
from typing import Literal

from capacity.ledger import attachments, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.model import Finding, Remedy, Volume
from capacity.pools.inventory import Inventory
from capacity.recovery import remedies
from capacity.recovery.remedies import finding


class Findings:
    def __init__(self, db: Database, inventory: Inventory, reported: set[tuple[str, str] | str]) -> None:
        self._db = db
        self._inventory = inventory
        #: The pools and names, and the volumes, that a finding has dealt with already.
        self._reported = reported

    def is_unreported(self, claim: ClaimRow) -> bool:
        return (claim.pool, claim.backend_name) not in self._reported

    def volume_on(self, claim: ClaimRow) -> Volume | None:
        """The volume of which this is the copy on record."""
        row = self._db.read(volumes.get, str(claim.volume_id))
        return row.volume if row and row.claim_id == claim.id else None

    def choices(self, volume: Volume, places: Sequence[tuple[str, str]], on_record: Sequence[ClaimRow]) -> list[Remedy]:
        deleting = {(claim.pool, claim.backend_name) for claim in on_record if claim.may_be_erased}
        seen = sum(not self._inventory.pools[pool].error for pool, _ in places)
        held = self._db.read(attachments.of_volume, volume.id)
        ending = " and delete the other" + "s" * (seen > 2) if seen > 1 else ""
        return [
            remedies.keep(f"To keep {name} on {pool}{ending}", volume, pool, name, (pool, name) in deleting, held)
            for pool, name in places
        ]


def named(volume: Volume) -> str:
    return f"{volume.noun} {volume.name} ({volume.id})" if volume.name else f"{volume.noun} {volume.id}"


def places_text(places: Sequence[tuple[str, str]]) -> str:
    return " and ".join(f"{name} on {pool}" for pool, name in places)


def about(
    claim: ClaimRow, code: str, severity: Literal["warning", "error"], text: str, choices: Sequence[Remedy]
) -> Finding:
    return finding(code, severity, text, choices, claim.pool, claim.volume_id, claim.backend_name)
