"""One manager's parts, put together."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capacity import tags
from capacity.backends import Backend
from capacity.config import placement_rules
from capacity.config.values import Config
from capacity.errors import LedgerError
from capacity.leases import Leases
from capacity.ledger import order, upkeep
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.view import PoolRecord
from capacity.model import BackendVolume
from capacity.placement import Placer
from capacity.remote import Bus
from capacity.reports import Board, Reporter
from capacity.shares import Shares
from capacity.trace.writer import TraceWriter
from capacity.units import MIB


class Core:
    def __init__(self, config: Config, use_agents: bool = True, threads: int | None = None) -> None:
        placement_rules.check(config)
        self.config = config
        self.db = Database(config)
        self._bus = None
        try:
            self.ledger_id = upkeep.open_ledger(self.db)
            # Noted once, so that a configuration which is kept and used again doesn't count as newly read.
            read_at = config.read_moments.setdefault(self.ledger_id, self.db.read(order.moment, config.read_uptime_us))
            if use_agents and config.conf.transport_url:
                self._bus = Bus(config, self.ledger_id)
        except BaseException:
            self.db.close()
            raise
        trace = config.conf.trace
        self._trace = (
            TraceWriter(Path(trace.path), int(trace.max_file_mb * MIB), trace.max_files) if trace.enabled else None
        )
        self.shares = Shares(threads)
        self.board = Board(self.db, config, self.ledger_id)
        remote = self._bus.backend if self._bus else None
        self.reporter = Reporter(self.db, config, read_at, self.board, self.shares, remote)
        self.placer = Placer(self.db, config, self.board, self.reporter, self._trace)
        self.leases = Leases(self.db, config.conf.claim_lease)

    def reach(self, claim: ClaimRow, just_placed: bool = False) -> tuple[Backend, BackendVolume]:
        """A claim's backend, known to be up and the right storage, and its volume as the driver gets it."""
        # A claim's swap has itself made sure that the pool is up.
        if just_placed and (pool := self.board.view.records.get(claim.pool)):
            backend = self.reporter.backend(pool.state.backend)
        else:
            backend, pool = self.reporter.reach(claim.pool)
        return backend, self.on_backend(claim, pool)

    def on_backend(self, claim: ClaimRow, pool: PoolRecord) -> BackendVolume:
        specs, marks = claim.spec.get("extra_specs", {}), tags.of_claim(self.ledger_id, claim, pool.identity)
        return BackendVolume(
            claim.backend_name, pool.driver_key, claim.size_bytes, claim.location, specs, marks, pool.identity
        )

    def is_foreign(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """Whether what is listed under a claim's name was tagged for another volume, ledger or adoption."""
        volume = self.on_backend(claim, self.board.view.records.get(claim.pool) or self.board.record(claim.pool))
        return bool(found.tags) and not volume.owns(found.tags) and self._can_retag(claim)

    def is_mistagged(self, claim: ClaimRow, found: BackendVolume) -> bool:
        """That, or it has lost its tags."""
        return self.is_foreign(claim, found) if found.tags else self._can_retag(claim)

    def _can_retag(self, claim: ClaimRow) -> bool:
        """Where a driver can't, an adopted volume keeps the tags that it had."""
        return self.reporter.backend(claim.backend).supports("adopt_volume")

    @contextmanager
    def reporting(self) -> Iterator[set[str]]:
        """Collects the names of the pools that an operation works on, and has them report when it has ended."""
        touched: set[str] = set()
        try:
            yield touched
        except (LedgerError, KeyboardInterrupt, SystemExit):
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
