"""Moves a volume in the way that suits it, or a group that must share a pool. Nothing here is resumed."""

from collections.abc import Sequence
from dataclasses import dataclass

from capacity.errors import CapacityError, Conflict, LedgerError, describe
from capacity.flows.common.runs import Run, Runs
from capacity.flows.common.targets import MoveOptions, Moving, Targets, Wanted, Way
from capacity.ledger import volumes
from capacity.ledger.claims import Superseded
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import Volume


@dataclass(eq=False, repr=False)
class Mover:
    _db: Database
    _runs: Runs
    _targets: Targets
    _idle: Way
    _live: Way

    def one(self, wanted: Wanted) -> Volume:
        if self._targets.is_there(wanted):
            return wanted.row.volume
        self._targets.until_room([self._way(wanted).check(wanted)], self._alone)
        return self._moved(wanted)

    def check(self, wanted: Wanted) -> None:
        self._way(wanted).check(wanted)

    def _alone(self, members: Sequence[Moving]) -> None:
        with self._runs.begin() as run:
            self._way(members[0].wanted).transfer(run, members[0])

    def group(self, rows: Sequence[VolumeRow], options: MoveOptions) -> list[Volume | CapacityError]:
        """All are checked and claimed on one pool, or it raises. Then they move in turn, each with its own result."""
        ids, members = frozenset(row.volume.id for row in rows), []
        for wanted in (Wanted(row, None, options) for row in rows):
            self._targets.is_there(wanted)
            members.append(self._way(wanted).check(wanted).along_with(ids))
        return self._targets.until_room(members, self._together)

    def _together(self, members: Sequence[Moving]) -> list[Volume | CapacityError]:
        results: list[Volume | CapacityError] = []
        with self._runs.begin() as run:
            placed = self._targets.claim_all(run, members)
            waiting = [each._replace(placed=own) for each, own in zip(members, placed, strict=True)]
            try:
                waiting = [
                    each._replace(data_bytes=self._way(each.wanted).claim_data(run, each, own))
                    for each, own in zip(waiting, placed, strict=True)
                ]
                while waiting:
                    results.append(self._member(run, waiting.pop(0), first=not results))
            except Exception as error:
                # Not the error itself: if that is a timeout, the cleanup would keep each target claimed for a lease.
                cause = Conflict(f"its group's move was given up: {describe(error)}")
                for each in waiting:
                    self._targets.give_up(run, each.placed, cause)
                raise
        return results

    def _member(self, run: Run, moving: Moving, first: bool) -> Volume | CapacityError:
        """If the first fails, all stay. Once one has moved, the others must follow as far as they can."""
        try:
            self._way(moving.wanted).transfer(run, moving)
        except LedgerError:
            raise
        except (CapacityError, Superseded) as error:
            if first:
                raise
            return error if isinstance(error, CapacityError) else Conflict("its move was taken over")
        return self._moved(moving.wanted)

    def _way(self, wanted: Wanted) -> Way:
        return self._live if wanted.row.volume.attachments else self._idle

    def _moved(self, wanted: Wanted) -> Volume:
        return self._db.read(volumes.require, wanted.row.volume.id).volume
