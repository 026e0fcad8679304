"""What the pools really hold, set beside the claims on them. It changes nothing."""

import math
import time
from collections.abc import Iterable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from capacity import background, tags
from capacity.core import Core
from capacity.errors import CapacityError, Conflict, LedgerError
from capacity.ledger import claims, order, pools
from capacity.ledger.claims import ClaimRow
from capacity.ledger.schema import LIVE, ClaimState
from capacity.ledger.view import PoolRecord
from capacity.model import LEDGER_TAG, BackendVolume
from capacity.model.backend import digest
from capacity.tags import Standing

# A listing may take this many times as long as a report.
LISTING_TIMEOUTS = 10
_BACKENDS_AT_ONCE = 4
# For a look that other work waits for, and that no other backend may hold up.
_GLANCE_S = 5


class Stray(NamedTuple):
    """A volume with our kind of tags, under a name that the ledger has no use for."""

    pool: PoolRecord
    found: BackendVolume
    standing: Standing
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
        return self.standing in (Standing.ORIGINAL, Standing.UNPROVEN)

    @property
    def place(self) -> tuple[str, str]:
        return self.pool.state.name, self.found.backend_name


@dataclass
class PoolSurvey:
    pool: PoolRecord
    #: Whether the ledger has any record of a name on it, and whether of a volume.
    has_claims: bool
    has_volumes: bool
    #: Why it was not listed. With neither this nor `listed`, its driver can't list.
    error: str | None = None
    down: bool = False
    #: It is another host's, which reports it but can't be asked from here.
    elsewhere: bool = False
    listed: bool = False
    #: These are about the claims that stood still while the backend was listing.
    absent: list[ClaimRow] = field(default_factory=list)
    #: Under the claim's name stands something with other tags, or with none.
    mistagged: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    resized: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    unfinished: list[ClaimRow] = field(default_factory=list)
    #: Names that were given up, and that exist all the same.
    late: list[ClaimRow] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)


class Survey:
    """Of all pools."""

    def __init__(self, core: Core, limit_s: float | None = None) -> None:
        """With a limit, the pools that were not listed in time are left out."""
        core.board.sync(everything=True)
        with core.board.held():
            records = sorted(core.board.view.records.values(), key=lambda record: record.state.name)
        self._pool_digests = {digest(record.identity) for record in records}
        self._deadline_s = math.inf if limit_s is None else time.monotonic() + limit_s
        self.pools = {each.pool.state.name: each for each in self._of_pools(core, records)}
        reports = core.db.read(pools.backend_rows)
        for each in self.pools.values():
            state, report = each.pool.state, reports.get(each.pool.state.backend)
            each.elsewhere = bool(state.host and state.backend not in core.board.faults and report and report.fresh)
        #: The pools, and the backends that have yet to report one, on which any volume may be hiding.
        self.unchecked = [name for name, each in self.pools.items() if each.error and not each.elsewhere]
        self.unchecked += [n for n in core.config.backends if n in core.board.states and not core.board.has_pools(n)]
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

    def _of_pools(self, core: Core, records: Iterable[PoolRecord]) -> list[PoolSurvey]:
        by_backend: dict[str, list[PoolRecord]] = {}
        for record in records:
            by_backend.setdefault(record.state.backend, []).append(record)
        started: list[futures.Future[list[PoolSurvey]]] = []
        running: set[futures.Future[list[PoolSurvey]]] = set()
        for backend, own in by_backend.items():
            if len(running) >= _BACKENDS_AT_ONCE:
                running = futures.wait(running, self._left_s(), futures.FIRST_COMPLETED).not_done
            if self._left_s() != 0:
                started.append(background.start(f"survey {backend}", partial(self._of_backend, core, own)))
                running.add(started[-1])
        futures.wait(running, self._left_s())
        return [each for done in started if done.done() for each in done.result()]

    def _left_s(self) -> float | None:
        return None if self._deadline_s == math.inf else max(0, self._deadline_s - time.monotonic())

    def _of_backend(self, core: Core, records: Iterable[PoolRecord]) -> list[PoolSurvey]:
        return [self._of_pool(core, record) for record in records if self._left_s() != 0]

    def _of_pool(self, core: Core, record: PoolRecord) -> PoolSurvey:
        began, before = core.db.read(order.newest_round), core.db.read(claims.on_pool, record.id)
        survey = PoolSurvey(record, bool(before), any(claim.state is ClaimState.ACTIVE for claim in before), down=True)
        try:
            backend, _ = core.reporter.reach(record.state.name, store=False)
            survey.down = False
            if not backend.supports("list_volumes"):
                return survey
            timeout_s = backend.config.conf.report_timeout if backend.config else core.config.conf.rpc_response_timeout
            listing = backend.call_within(LISTING_TIMEOUTS * timeout_s, "list_volumes", record.driver_key)
        except LedgerError:
            raise
        except CapacityError as error:
            survey.error = str(error)
            return survey
        survey.listed = True
        listed: dict[str, BackendVolume] = {each.backend_name: each for each in listing}
        after = core.db.read(claims.on_pool, record.id)
        # These may have been listed and then deleted.
        gone = core.db.read(claims.released_since, record.id, began)
        growing = {claim.backend_name for claim in (*before, *after) if claim.state is ClaimState.EXTENDING}
        steady = {(claim.id, claim.state, claim.size_bytes, claim.owner) for claim in before}
        for claim in after:
            if (claim.id, claim.state, claim.size_bytes, claim.owner) not in steady or not _is_idle(claim):
                continue
            if (found := listed.get(claim.backend_name)) is None:
                survey.absent += [claim] if claim.state in LIVE else []
            elif core.is_mistagged(claim, found):
                survey.mistagged.append((claim, found))
            elif claim.state is ClaimState.RELEASED:
                survey.late.append(claim)
            elif tags.UNFINISHED in found.tags:
                survey.unfinished.append(claim)
            elif claim.state is ClaimState.ACTIVE and claim.backend_name not in growing:
                survey.resized += [(claim, found)] if is_resized(claim, found, record) else []
        known = {claim.backend_name: claim.state for claim in (*before, *after)}
        for name, found in listed.items():
            if found.tags and name not in gone and known.get(name) in (None, ClaimState.FORGOTTEN):
                standing = tags.standing(found, record.identity, self._pool_digests)
                survey.strays.append(Stray(record, found, standing, name in known))
        return survey


def is_resized(claim: ClaimRow, found: BackendVolume, pool: PoolRecord) -> bool:
    """A backend may round a size up by less than its step."""
    return not 0 <= found.size_bytes - claim.size_bytes < pool.state.figures.step_bytes


def require_nowhere_else(core: Core, claim: ClaimRow) -> None:
    """For a volume that is not under its name: in a ledger from a backup, it may have been moved since."""
    for stray in Survey(core, _GLANCE_S).claimants_of(str(claim.volume_id), claim.tenant):
        if stray.ledger_id == core.ledger_id and not stray.forgotten:
            raise Conflict(
                f"volume {claim.volume_id} is not on {claim.pool}, but on {stray.place[0]}; see `capacity audit`",
                public="The volume is not where its record says. Ask an operator.",
            )


def _is_idle(claim: ClaimRow) -> bool:
    """Nobody is at work on the copy under its name."""
    if claim.state in (ClaimState.HELD, ClaimState.EXTENDING, ClaimState.FORGOTTEN):
        return False
    return claim.state in (ClaimState.ACTIVE, ClaimState.RELEASED) or claim.expired
