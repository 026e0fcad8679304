"""What the pools really hold, set beside the claims on them. It changes nothing."""

from collections.abc import Iterable, Mapping
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from capacity import background, tags
from capacity.core import Core
from capacity.errors import CapacityError, LedgerError
from capacity.flows import steps
from capacity.ledger import claims, order
from capacity.ledger.claims import ClaimRow
from capacity.ledger.schema import LIVE, ClaimState
from capacity.ledger.view import PoolRecord
from capacity.model import LEDGER_TAG, BackendVolume
from capacity.tags import Standing

# A listing may take this many times as long as a report.
_LISTING_TIMEOUTS = 10
_BACKENDS_AT_ONCE = 4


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
    listed: bool = False
    #: These are about the claims that stood still while the backend was listing.
    absent: list[ClaimRow] = field(default_factory=list)
    #: Under the claim's name stands something with other tags, or with none.
    mistagged: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    resized: list[tuple[ClaimRow, BackendVolume]] = field(default_factory=list)
    #: Names that were given up, and that exist all the same.
    late: list[ClaimRow] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)


class Survey:
    """Of all pools."""

    def __init__(self, core: Core) -> None:
        core.board.sync(everything=True)
        with core.board.held():
            records = sorted(core.board.view.records.values(), key=lambda record: record.state.name)
        self.pool_digests = {tags.digest(record.identity) for record in records}
        by_backend: dict[str, list[PoolRecord]] = {}
        for record in records:
            by_backend.setdefault(record.state.backend, []).append(record)
        running: set[futures.Future[list[PoolSurvey]]] = set()
        found = []
        for backend, own in by_backend.items():
            if len(running) >= _BACKENDS_AT_ONCE:
                running = futures.wait(running, return_when=futures.FIRST_COMPLETED).not_done
            found.append(background.start(f"survey {backend}", partial(self._of_backend, core, own)))
            running.add(found[-1])
        self.pools: Mapping[str, PoolSurvey] = {each.pool.state.name: each for done in found for each in done.result()}
        self.absent = {claim.id for each in self.pools.values() for claim in each.absent}
        #: By volume id, the strays that may be that volume.
        self.claimants: dict[str, list[Stray]] = {}
        for stray in (stray for each in self.pools.values() for stray in each.strays):
            if stray.volume_id and stray.may_be_the_volume:
                self.claimants.setdefault(stray.volume_id, []).append(stray)

    def _of_backend(self, core: Core, records: Iterable[PoolRecord]) -> list[PoolSurvey]:
        return [self._of_pool(core, record) for record in records]

    def _of_pool(self, core: Core, record: PoolRecord) -> PoolSurvey:
        began, before = core.db.read(order.newest_round), core.db.read(claims.on_pool, record.id)
        survey = PoolSurvey(record, bool(before), any(claim.state is ClaimState.ACTIVE for claim in before), down=True)
        try:
            backend, _ = core.reporter.reach(record.state.name, store=False)
            survey.down = False
            if not backend.supports("list_volumes"):
                return survey
            timeout_s = backend.config.conf.report_timeout if backend.config else core.config.conf.rpc_response_timeout
            listing = backend.call_within(_LISTING_TIMEOUTS * timeout_s, "list_volumes", record.driver_key)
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
            elif claim.state is ClaimState.ACTIVE and claim.backend_name not in growing:
                survey.resized += [(claim, found)] if steps.is_resized(claim, found, record) else []
        known = {claim.backend_name: claim.state for claim in (*before, *after)}
        for name, found in listed.items():
            if found.tags and name not in gone and known.get(name) in (None, ClaimState.FORGOTTEN):
                standing = tags.standing(found, record.identity, self.pool_digests)
                survey.strays.append(Stray(record, found, standing, name in known))
        return survey


def _is_idle(claim: ClaimRow) -> bool:
    """Nobody is at work on the copy under its name."""
    if claim.state in (ClaimState.HELD, ClaimState.EXTENDING, ClaimState.FORGOTTEN):
        return False
    return claim.state in (ClaimState.ACTIVE, ClaimState.RELEASED) or claim.expired
