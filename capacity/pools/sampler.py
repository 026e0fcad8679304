"""Keeps each pool's first report of the hour, in a transaction that locks nothing that a claim needs."""

from collections.abc import Iterable

from capacity.accounting import usage
from capacity.ledger import samples
from capacity.ledger.database import Database, chunks
from capacity.pools.cache import PoolCache
from capacity.units import HOUR_US


class Sampler:
    def __init__(self, db: Database, cache: PoolCache) -> None:
        self._db = db
        self._cache = cache
        #: The hour and the count of restores, and the pools that are known to have their sample for it.
        self._done: tuple[tuple[int, int], set[int]] = ((0, 0), set())

    def sample(self, pools: Iterable[str], time_us: int) -> None:
        """Of pools whose reports have just been stored, and read into the cache."""
        if self._done[0] != (now := (time_us // HOUR_US, self._cache.restores)):
            self._done = now, set()
        done = self._done[1]
        records = (each for each in map(self._cache.known_record, pools) if each and each.id not in done)
        for chunk in chunks(each for each in records if not each.fault and usage.has_figures(each.state)):
            states = {each.id: each.state for each in chunk}
            if due := self._db.read(samples.due, states, time_us):
                self._db.write(samples.add, {each: usage.reading(states[each], time_us) for each in due}, time_us)
            done.update(states)
