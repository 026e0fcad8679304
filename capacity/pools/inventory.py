"""Lists what the pools really hold, and compares that with the claims on them. It changes nothing."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from capacity import background
from capacity.backends import calls, tags
from capacity.backends.tags import TagMatch
from capacity.config.values import Config
from capacity.errors import BrokerUnavailable, CapacityError, Conflict, LedgerError
from capacity.ledger import claims, order, pools
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.pool_records import PoolRecord
from capacity.model import LEDGER_TAG, REVERT_TAG, BackendVolume
from capacity.model.backend import UNFINISHED_TAG
from capacity.model.states import ClaimState, Content
from capacity.pools.cache import PoolCache
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage

# A listing may take this many times as long as a report.
LISTING_TIMEOUTS = 10
# The limit for a scan that a request waits for, since another backend's trouble must not hold that up.
_QUICK_SCAN_S = 5


class Stray(NamedTuple):
    """A volume with our kind of tags, under a name that the ledger has no claim on."""

    pool: PoolRecord
    found: BackendVolume
    tag_match: TagMatch
    #: It was taken off the books on purpose.
    forgotten: bool

    @property
    def volume_id(self) -> str | None:
        return tags.volume_id(self.found.tags)

    @property
    def ledger_id(self) -> str | None:
        return self.found.tags.get(LEDGER_TAG)

    @property
    def may_be_the_volume(self) -> bool:
        return self.tag_match in (TagMatch.ORIGINAL, TagMatch.UNPROVEN)

    @property
    def place(self) -> tuple[str, str]:
        return self.pool.state.name, self.found.backend_name


@dataclass
class PoolInventory:
    pool: PoolRecord
    #: Whether the ledger has any claim on the pool, and whether it has an active one.
    has_claims: bool
    has_volumes: bool
    #: Why it was not listed. With neither this nor `listed`, its driver can't list.
    error: str | None = None
    #: The storage itself may be gone, and not just the way to its agent.
    down: bool = False
    #: It is another host's, which reports it but can't be asked from here.
    elsewhere: bool = False
    listed: bool = False
    #: Its driver can also change tags.
    can_mark: bool = False
    #: These are about the claims that did not change while the backend was listing.
    absent: list[ClaimRow] = field(default_factory=list)
    #: Under the claim's name stands something with other tags, or with none.
    mistagged: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    resized: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    unfinished: list[ClaimRow] = field(default_factory=list)
    #: The ledger has it in the trash, and its tags don't say so; or the other way round.
    wrong_trash_mark: list[ClaimRow] = field(default_factory=list)
    #: It is at rest in the ledger, and its tags permit a revert.
    marked_for_revert: list[ClaimRow] = field(default_factory=list)
    #: Its tags name another tenant than the ledger does.
    wrong_tenant: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    #: Names that were given up, and that exist all the same.
    late: list[ClaimRow] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)


class Inventory:
    """Of all pools."""

    def __init__(self, listed: Iterable[PoolInventory], unreported: Iterable[str]) -> None:
        self.pools = {each.pool.state.name: each for each in listed}
        #: The pools, and the backends that have yet to report one, on which any volume may be hiding.
        self.unchecked = [
            *(name for name, each in self.pools.items() if each.error and not each.elsewhere),
            *unreported,
        ]
        #: The ids of the claims whose copy is not on its backend, and of those whose copy was never finished.
        self.absent = {claim.id for each in self.pools.values() for claim in each.absent}
        self.unfinished = {claim.id for each in self.pools.values() for claim in each.unfinished}
        #: By the volume id in their tags.
        self.strays: dict[str, list[Stray]] = {}
        for stray in (stray for each in self.pools.values() for stray in each.strays if stray.volume_id):
            self.strays.setdefault(str(stray.volume_id), []).append(stray)

    def claimants_of(self, volume_id: str | None, tenant: str | None = None) -> list[Stray]:
        """The strays that may be that volume."""
        found = (each for each in self.strays.get(volume_id or "", []) if each.may_be_the_volume)
        return [each for each in found if tenant is None or tags.is_tenants(each.found.tags, tenant)]


@dataclass(eq=False, repr=False)
class Scanner:
    config: Config
    db: Database
    cache: PoolCache
    reporter: Reporter
    storage: Storage

    def scan(self, limit_s: float | None = None) -> Inventory:
        """With a limit, the pools that were not listed in time are left out."""
        self.cache.sync(everything=True)
        listed = self._of_pools(math.inf if limit_s is None else time.monotonic() + limit_s)
        reports = self.db.read(pools.backend_rows)
        for each in listed:
            state, report = each.pool.state, reports.get(each.pool.state.backend)
            each.elsewhere = bool(state.host and not self.cache.can_call(state.backend) and report and report.fresh)
        return Inventory(listed, (n for n in self.config.backends if self.cache.get(n) and not self.cache.has_pools(n)))

    def require_nowhere_else(self, claim: ClaimRow) -> None:
        """For a volume that is not under its name: in a ledger from a backup, it may have been moved since."""
        for stray in self.scan(_QUICK_SCAN_S).claimants_of(str(claim.volume_id), claim.tenant):
            if stray.ledger_id == self.storage.ledger_id and not stray.forgotten:
                raise Conflict(
                    f"volume {claim.volume_id} is not on {claim.pool}, but on {stray.place[0]}; see `capacity audit`",
                    public="The volume is not where its record says. Ask an operator.",
                )

    def _of_pools(self, deadline_s: float) -> list[PoolInventory]:
        records = sorted(self.cache.records(), key=lambda record: record.state.name)
        pool_digests = self.cache.digests()
        by_backend: dict[str, list[PoolRecord]] = {}
        for record in records:
            by_backend.setdefault(record.state.backend, []).append(record)

        def of_backend(backend: str) -> list[PoolInventory]:
            return [self._of_pool(each, pool_digests) for each in by_backend[backend] if time.monotonic() < deadline_s]

        works = {f"scan {backend}": partial(of_backend, backend) for backend in by_backend}
        return [each for done in background.some_at_once(works, deadline_s) for each in done.result()]

    def _of_pool(self, record: PoolRecord, pool_digests: set[str]) -> PoolInventory:
        began, before = self.db.read(order.newest_round), self.db.read(claims.on_pool, record.id)
        result = PoolInventory(record, bool(before), any(c.state is ClaimState.ACTIVE for c in before), down=True)
        try:
            backend, _ = self.reporter.backend_for(record.state.name, store_report=False)
            result.down = False
            if not backend.supports(calls.LIST):
                return result
            listing = backend.call_within(LISTING_TIMEOUTS * backend.timeout_s, calls.LIST, record.driver_key)
        except LedgerError:
            raise
        except CapacityError as error:
            outage = self.reporter.outage(record.state.backend)
            result.error = str(error)
            result.down &= not (isinstance(error, BrokerUnavailable) or (outage and outage.storage_may_be_well))
            return result
        result.listed, result.can_mark = True, backend.supports(calls.ADOPT)
        listed = {each.backend_name: each for each in listing}
        after = self.db.read(claims.on_pool, record.id)
        # These may have been listed and then deleted.
        gone = self.db.read(claims.released_since, record.id, began)
        growing = {claim.backend_name for claim in (*before, *after) if claim.state.rule.content is Content.PARENT_DATA}
        for claim in _idle_throughout(before, after):
            self._compare(result, claim, listed.get(claim.backend_name), claim.backend_name in growing)
        known = {claim.backend_name: claim for claim in (*before, *after)}
        for name, found in listed.items():
            last = known.get(name)
            if found.tags and name not in gone and (last is None or last.state is ClaimState.FORGOTTEN):
                forgotten = last is not None and not self._was_adopted_since(last, found)
                result.strays.append(Stray(record, found, tags.match(found, record.identity, pool_digests), forgotten))
        return result

    def _compare(self, result: PoolInventory, claim: ClaimRow, found: BackendVolume | None, growing: bool) -> None:
        """Note in the result how the claim differs from what is listed under its name."""
        if found is None:
            result.absent += [claim] if claim.state.rule.counted else []
        elif self.storage.is_mistagged(claim, found):
            transferred = self.storage.is_another_tenants(claim, found)
            if transferred and claim.state is ClaimState.ACTIVE:
                result.wrong_tenant.append((claim, found))
            # `reconcile` calls that delete off, and no other remedy applies until then.
            elif not (transferred and claim.state is ClaimState.DELETING):
                result.mistagged.append((claim, found))
        elif claim.state is ClaimState.RELEASED:
            result.late.append(claim)
        elif UNFINISHED_TAG in found.tags:
            result.unfinished.append(claim)
        elif claim.state is ClaimState.ACTIVE and not growing:
            result.resized += [(claim, found)] if is_resized(claim, found, result.pool) else []
            if tags.trashed_by(found.tags) != claim.mark and result.can_mark:
                result.wrong_trash_mark.append(claim)
            if REVERT_TAG in found.tags:
                result.marked_for_revert.append(claim)

    def _was_adopted_since(self, forgotten: ClaimRow, found: BackendVolume) -> bool:
        """In a ledger from a backup, a volume that was forgotten may have come back onto the books."""
        return found.tags.get(LEDGER_TAG) == self.storage.ledger_id and self.storage.is_foreign(forgotten, found)


def is_resized(claim: ClaimRow, found: BackendVolume, pool: PoolRecord) -> bool:
    """A backend may round a size up by less than its step."""
    return not 0 <= found.size_bytes - claim.size_bytes < pool.state.figures.step_bytes


def _idle_throughout(before: Iterable[ClaimRow], after: Iterable[ClaimRow]) -> list[ClaimRow]:
    """Only a claim that was the same before and after a listing can be compared with it."""
    was = {(claim.id, claim.state, claim.size_bytes, claim.owner) for claim in before}
    return [each for each in after if (each.id, each.state, each.size_bytes, each.owner) in was and _is_idle(each)]


def _is_idle(claim: ClaimRow) -> bool:
    """Whether it stands for a copy on the backend, and nobody is at work on it."""
    return claim.state.rule.content in (Content.DATA, Content.GARBAGE) and not claim.in_progress
