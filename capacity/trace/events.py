"""What operations put into the trace besides their decisions."""

from typing import Any

from capacity.ledger.claims import ClaimRow
from capacity.model.states import ClaimKind
from capacity.trace.writer import TraceWriter


class Events:
    def __init__(self, writer: TraceWriter | None) -> None:
        """With None, the trace is off."""
        self._writer = writer

    def record(self, kind: str, claim: ClaimRow, **more: Any) -> None:
        if self._writer:
            known: dict[str, Any] = {"volume_id": claim.volume_id, "claim_id": claim.id, "size_bytes": claim.size_bytes}
            known["snapshot"] = claim.kind == ClaimKind.SNAPSHOT
            self._writer.event(kind, tenant=claim.tenant, pool=claim.pool, **known | more)

    def record_failure(self, decision_id: str | None, cause: str) -> None:
        if self._writer and decision_id:
            self._writer.failed(decision_id, cause)
