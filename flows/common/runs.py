"""What every run of an operation has for as long as it lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from capacity.backends.shares import Slot, ThreadShares
from capacity.ledger.claims import Owner
from capacity.ledger.leases import Leases
from capacity.pools.follow_ups import FollowUps, ReportOn


class Run(NamedTuple):
    #: The claims that it takes or takes over are this owner's, and their leases are renewed until the run ends.
    owner: Owner
    #: This thread's place in a backend's share of the threads. Take it before waiting for that backend.
    slot: Slot
    report_on: ReportOn


@dataclass(eq=False, repr=False)
class Runs:
    _leases: Leases
    _follow_ups: FollowUps
    _shares: ThreadShares

    @contextmanager
    def begin(self) -> Iterator[Run]:
        with (
            self._follow_ups.after_block() as report_on,
            self._leases.operation() as owner,
            self._shares.slot() as slot,
        ):
            yield Run(owner, slot, report_on)
