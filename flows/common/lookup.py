"""Looks up the names in a caller's request: its type, its pools, and the volumes to be with or apart from."""

import glob
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from capacity.config.values import Config
from capacity.errors import Conflict, InvalidRequest, NotFound
from capacity.ledger import claims, volume_types, volumes
from capacity.ledger.affinity import Affinity
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.volumes import VolumeRow
from capacity.model import Request
from capacity.model.checks import DEFAULT_TENANT
from capacity.model.pool import backend_of
from capacity.model.states import ClaimState
from capacity.model.volume import NO_TYPE
from capacity.placement.request import ClaimRequest
from capacity.placement.waits import may_name
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.scheduler.filters import labels, matches


class Arguments(NamedTuple):
    """A caller's size and placement keywords: well formed, but with their names not yet looked up."""

    #: 0 for the source's.
    size_bytes: int
    tenant: str | None
    volume_type: str | None
    pools: tuple[str, ...] | None
    host: str | None
    availability_zone: str | None
    same_pool_as: tuple[str, ...]
    different_pool_from: tuple[str, ...]
    #: Where the data comes from, if anywhere: at most one of these. `snapshot_of` asks for a snapshot of that volume.
    snapshot: str | None = None
    source_volume: str | None = None
    image: str | None = None
    snapshot_of: str | None = None
    #: Whose a snapshot or clone is to be, if not its source's tenant's.
    for_tenant: str | None = None
    #: False where the source was given as a record, which never stands for one that is named after its id.
    by_name: bool = True

    @property
    def source(self) -> str | None:
        return self.snapshot or self.source_volume or self.snapshot_of

    @property
    def placement(self) -> dict[str, Any]:
        return {
            word: v
            for word, v in self._asdict().items()
            if word not in ("size_bytes", "tenant", "for_tenant", "by_name")
        }


@dataclass(eq=False, repr=False)
class Lookup:
    _config: Config
    _db: Database
    _cache: PoolCache
    _reporter: Reporter

    def claim_request(self, given: Arguments, volume_id: str | None = None) -> ClaimRequest:
        """For a create or, without a volume, for a claim that is held until it is used."""
        tenant = given.tenant or DEFAULT_TENANT
        type_name, specs = self.volume_type(given.volume_type or self._config.conf.default_volume_type)
        pools = self._patterns(given.pools) if given.pools else None
        seed = volume_id or secrets.token_hex(8)
        request = Request(
            given.size_bytes, tenant, type_name, specs, pools, given.host, given.availability_zone, seed=seed
        )
        same, different = (
            tuple(self._db.read(volumes.find, each, tenant).volume.id for each in named)
            for named in (given.same_pool_as, given.different_pool_from)
        )
        if both := set(same) & set(different):
            raise InvalidRequest(f"a volume can't be both with {min(both)} and apart from it")
        state = ClaimState.CREATING if volume_id else ClaimState.HELD
        return ClaimRequest(request, Affinity(None, same, different), state, volume_id)

    def volume_type(self, reference: str | None) -> tuple[str | None, Mapping[str, str]]:
        """Its name and its extra specs."""
        if not reference:
            return None, {}
        try:
            found = self._db.read(volume_types.get_type, reference)
        except NotFound:
            if reference == NO_TYPE:
                return None, {}
            raise
        return found.name, found.extra_specs

    def pools_named(self, name: str) -> dict[str, Any]:
        """A listing's filter for a name that `pools=` takes: a pool's or a backend's, with or without its host."""
        self._cache.sync()
        if not (named := [pool for pool in self._cache.states() if name in labels(pool)]):
            raise self._cache.not_found(name)
        # A backend may have thousands of pools.
        whole = {pool.backend for pool in named if "#" not in name}
        return {"backends": whole, "pool_names": [pool.name for pool in named if pool.backend not in whole]}

    def _patterns(self, patterns: Sequence[str]) -> tuple[str, ...]:
        """A misspelt pool is an error, not a pool that happens to be full."""
        cache = self._cache

        def unknown() -> list[str]:
            return [p for p in patterns if not (cache.get(p) or any(matches(pool, [p]) for pool in cache.states()))]

        if unknown():
            self._reporter.ensure_fresh([name for name in self._config.backends if may_name(cache, name, patterns)])
            cache.sync(everything=True)
            # One of a backend that is down may well exist.
            for pattern in unknown():
                if not cache.get(backend_of(pattern)):
                    raise cache.not_found(pattern)
        # A pool's own name is never read as a glob.
        return tuple(glob.escape(each) if cache.get(each) else each for each in patterns)


def claim_of(db: Database, row: VolumeRow) -> ClaimRow:
    """The claim of the copy that `row` shows."""
    claim = db.read(claims.get, row.claim_id)
    if claim is None or claim.state is not ClaimState.ACTIVE or claim.size_bytes != row.volume.size_bytes:
        raise Conflict(f"volume {row.volume.id} has just been changed by someone else")
    return claim
