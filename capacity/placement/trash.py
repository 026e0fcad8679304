"""Whether the trash is to blame for a refusal."""

from capacity import accounting
from capacity.ledger import trash
from capacity.ledger.database import Database
from capacity.model import Request, Resource, VerdictKind
from capacity.model.decision import Verdicts
from capacity.pools.cache import PoolCache
from capacity.units import show_gb


def to_blame(db: Database, cache: PoolCache, request: Request, verdicts: Verdicts, from_bytes: int = 0) -> str | None:
    """What to do, if a full pool would take the request once its store's trash is purged."""
    full = verdicts.pools(VerdictKind.FULL)
    held = db.read(trash.bytes_by_pool) if full else {}
    holders_on: dict[int, list[str]] = {}
    for holder in filter(None, map(cache.get, held)):
        holders_on.setdefault(holder.store, []).append(holder.name)
    for pool in filter(None, map(cache.get, full if held else ())):
        if not (holders := holders_on.get(pool.store)):
            continue
        emptied = [pool]
        for name in holders:
            size_bytes, count = held[name]
            amounts = accounting.space_amounts(cache[name].settings, cache[name].figures, size_bytes)
            freed = {resource: -amount for resource, amount in (amounts | {Resource.COUNT: count}).items()}
            emptied = accounting.charge(emptied, name, freed)
        if from_bytes:
            lack = accounting.shortfall(emptied[0], request.size_bytes, request.extra_specs, from_bytes)
        else:
            lack = accounting.shortfall_of(emptied[0], request)
        if not lack:
            total_gb = show_gb(sum(held[name][0] for name in holders))
            return f"purge the trash, which holds {total_gb} GB on {' and '.join(sorted(holders)[:5])}"
    return None
