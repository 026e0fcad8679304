"""Whether the trash is to blame for a refusal."""

from collections.abc import Sequence

from capacity import accounting
from capacity.ledger import trash
from capacity.ledger.database import Database
from capacity.model import Request, Resource, Verdict, VerdictKind
from capacity.pools.cache import PoolCache
from capacity.units import show_gb


def to_blame(
    db: Database, cache: PoolCache, request: Request, verdicts: Sequence[Verdict], from_bytes: int = 0
) -> str | None:
    """What to do, if a full pool would take the request once its store's trash is purged."""
    full = [pool for each in verdicts if each.kind is VerdictKind.FULL and (pool := cache.get(each.pool))]
    held = db.read(trash.bytes_by_pool, {pool.store for pool in full}) if full else {}
    for pool in full if held else ():
        emptied, holders = [pool], [name for name in cache.store_members(pool.store) if name in held]
        for name in holders:
            size_bytes, count = held[name]
            amounts = accounting.space_amounts(cache[name].settings, cache[name].figures, size_bytes)
            freed = {resource: -amount for resource, amount in (amounts | {Resource.COUNT: count}).items()}
            emptied = accounting.charge(emptied, name, freed)
        if from_bytes:
            lack = accounting.shortfall(emptied[0], request.size_bytes, request.extra_specs, from_bytes)
        else:
            lack = accounting.shortfall_of(emptied[0], request)
        if holders and not lack:
            total_gb = show_gb(sum(held[name][0] for name in holders))
            return f"purge the trash, which holds {total_gb} GB on {' and '.join(sorted(holders)[:5])}"
    return None
