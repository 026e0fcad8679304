"""Takes claims for the operations. Before it accepts a refusal, it tries all that could free room."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from capacity.backends.shares import Slot
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.proposals import BeginOperation
from capacity.placement.placer import MAX_LOSSES, Placed, Placer, UnconfirmedRefusal, too_many_losses
from capacity.placement.request import ClaimRequest
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.recovery.reconciler import Reconciler

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Claimer:
    _cache: PoolCache
    _reporter: Reporter
    _placer: Placer
    _reconciler: Reconciler

    def place(self, asked: Sequence[ClaimRequest], owner: Owner | None, slot: Slot | None = None) -> list[Placed]:
        attempt = partial(self._placer.place, asked, owner, self._placer.waits_for(asked, slot))
        return self._until_final(attempt, {each.request.tenant for each in asked})

    def grow(self, claim: ClaimRow, size_bytes: int, owner: Owner, change: BeginOperation, unchecked: bool) -> ClaimRow:
        self._reporter.ensure_fresh([claim.backend])
        return self._until_final(
            partial(self._placer.grow, claim, size_bytes, owner, change, unchecked), [claim.tenant]
        )

    def look_again(self, backends: Collection[str], tenants: Collection[str]) -> None:
        """Finish interrupted work, for a few seconds at most; take new reports; and read every change."""
        self._reconciler.before_refusal(tenants, self._cache.with_store_mates(backends))
        self._reporter.before_refusal(backends)
        self._cache.sync(everything=True)

    def _until_final(self, attempt: Callable[..., T], tenants: Collection[str]) -> T:
        # The placer refuses only when it is told that the figures are `final`. A third try follows only a lost race.
        for tries in range(MAX_LOSSES):
            try:
                return attempt(final=tries > 0)
            except UnconfirmedRefusal as refusal:
                self.look_again(refusal.backends, tenants)
        raise too_many_losses()
