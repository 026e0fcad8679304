"""One manager's parts, put together."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capacity import scheduler
from capacity.backends import Backend
from capacity.config.values import Config
from capacity.errors import LedgerUnavailable
from capacity.leases import Leases
from capacity.ledger import upkeep
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.model import LEDGER_TAG, TENANT_TAG, VOLUME_TAG, BackendVolume
from capacity.placement import Placer
from capacity.remote import Bus
from capacity.reports import Board, Reporter
from capacity.trace.writer import TraceWriter
from capacity.units import MIB

_PLAIN_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


class Core:
    def __init__(self, config: Config, use_agents: bool = True) -> None:
        scheduler.check(config)
        self.config = config
        self.db = Database(config)
        self._bus = None
        try:
            self.ledger_id = upkeep.open_ledger(self.db)
            if use_agents and config.conf.transport_url:
                self._bus = Bus(config, self.ledger_id)
        except BaseException:
            self.db.close()
            raise
        trace = config.conf.trace
        self._trace = (
            TraceWriter(Path(trace.path), int(trace.max_file_mb * MIB), trace.max_files) if trace.enabled else None
        )
        self.board = Board(self.db, config)
        self.reporter = Reporter(self.db, config, self.board, self._bus.backend if self._bus else None)
        self.placer = Placer(self.db, config, self.board, self.reporter, self._trace)
        self.leases = Leases(self.db, config.conf.claim_lease)

    def reach(self, claim: ClaimRow, just_placed: bool = False) -> tuple[Backend, BackendVolume]:
        """A claim's backend, known to be up and the right storage, and its volume as the driver gets it."""
        # A claim's swap has itself made sure that the pool is up.
        if just_placed and (pool := self.board.view.records.get(claim.pool)):
            backend = self.reporter.backend(pool.state.backend)
        else:
            backend, pool = self.reporter.reach(claim.pool)
        specs = claim.spec.get("extra_specs", {})
        tags = self.tags(str(claim.volume_id), claim.tenant)
        return backend, BackendVolume(
            claim.backend_name, pool.driver_key, claim.size_bytes, claim.location, specs, tags, pool.identity
        )

    def tags(self, volume_id: str, tenant: str) -> dict[str, str]:
        # A driver never gets a user's text: any other name is encoded, behind a dot.
        if not _PLAIN_TAG.fullmatch(tenant):
            tenant = "." + base64.urlsafe_b64encode(tenant.encode()).decode().rstrip("=")
        return {LEDGER_TAG: self.ledger_id, VOLUME_TAG: volume_id, TENANT_TAG: tenant}

    @contextmanager
    def reporting(self) -> Iterator[set[str]]:
        """Collects the names of the pools that an operation works on, and has them report when it has ended."""
        touched: set[str] = set()
        try:
            yield touched
        except (LedgerUnavailable, KeyboardInterrupt, SystemExit):
            touched.clear()
            raise
        finally:
            for backend in {pool.backend for name in touched if (pool := self.board.states.get(name))}:
                self.reporter.after_work(backend)

    def note(self, kind: str, claim: ClaimRow, **more: Any) -> None:
        """Put into the trace work that took no decision."""
        if self._trace:
            known: dict[str, Any] = {"volume_id": claim.volume_id, "claim_id": claim.id, "size_bytes": claim.size_bytes}
            self._trace.event(kind, tenant=claim.tenant, pool=claim.pool, **known | more)

    def note_failure(self, decision_id: str | None, cause: str) -> None:
        if self._trace and decision_id:
            self._trace.failed(decision_id, cause)

    def close(self) -> None:
        self.reporter.close()
        self.leases.close()
        for part in (self._trace, self._bus, self.db):
            if part:
                part.close()


def tagged_tenant(tags: Mapping[str, str]) -> str | None:
    """The inverse of `Core.tags`. ValueError if the tag was tampered with."""
    tag = tags.get(TENANT_TAG)
    return base64.urlsafe_b64decode(tag[1:] + "==").decode() if tag and tag.startswith(".") else tag
