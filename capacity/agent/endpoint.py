"""The calls that an agent answers. A message only names a volume: what is done to it comes from the ledger."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from capacity.core import Core
from capacity.errors import BackendError, CapacityError
from capacity.ledger import claims
from capacity.ledger.claims import ClaimRow
from capacity.ledger.custody import DISCARDED
from capacity.ledger.rounds import pool_name
from capacity.ledger.schema import LIVE, ClaimState
from capacity.model import LEDGER_TAG, VOLUME_TAG, BackendVolume
from capacity.remote import OPTIONAL_CALLS, to_wire

Reply = dict[str, Any]


class Endpoint:
    """oslo.messaging calls its public methods, each with a context first."""

    def __init__(self, core: Core, backend: str, target: Any) -> None:
        self.target = target
        self._core = core
        self._name = backend

    def hello(self, _context: object) -> Reply:
        def methods() -> list[str]:
            self._core.reporter.ensure_fresh([self._name])
            return [call for call in OPTIONAL_CALLS if self._core.reporter.backend(self._name).supports(call)]

        return self._reply(methods)

    def report(self, _context: object) -> Reply:
        return self._reply(lambda: self._core.reporter.refresh([self._name]))

    def list_volumes(self, _context: object, pool: str) -> Reply:
        def listing() -> list[dict[str, Any]]:
            backend, _ = self._core.reporter.reach(pool_name(self._name, pool))
            return [to_wire(volume) for volume in backend.call("list_volumes", pool)]

        return self._reply(listing)

    def on_volume(self, _context: object, call: str, volume: dict[str, Any]) -> Reply:
        return self._reply(lambda: self._on_volume(call, BackendVolume(**volume)))

    def _on_volume(self, call: str, asked: BackendVolume) -> Any:
        backend, pool = self._core.reporter.reach(pool_name(self._name, asked.pool))
        known = self._core.db.read(claims.on_pool, pool.id, asked.backend_name)
        if call == "adopt_volume" and all(self._may_retag(claim, asked) for claim in known):
            # It is tagged before its new claim goes onto the books.
            return backend.call(call, dataclasses.replace(asked, pool_id=pool.identity))
        claim = next((c for c in known if c.state not in (ClaimState.EXTENDING, ClaimState.FORGOTTEN)), None)
        if not _is_backed(call, claim, known, asked.size_bytes):
            return _already_done(call, claim, asked)
        assert claim
        _, volume = self._core.reach(claim)
        if call == "extend_volume":
            volume = dataclasses.replace(volume, size_bytes=asked.size_bytes)
        result = backend.call(call, volume)
        return dict(result) if call == "connection_info" else result

    def _may_retag(self, claim: ClaimRow, asked: BackendVolume) -> bool:
        """A volume on record never becomes another."""
        same = (asked.tags.get(LEDGER_TAG), asked.tags.get(VOLUME_TAG)) == (self._core.ledger_id, claim.volume_id)
        return same or claim.state in (ClaimState.FORGOTTEN, *DISCARDED)

    def _reply(self, work: Callable[[], object]) -> Reply:
        try:
            return {"result": work()}
        except CapacityError as error:
            return {"error": error.code, "detail": str(error).removeprefix(f"{self._name}: ")}


def _is_backed(call: str, claim: ClaimRow | None, known: Sequence[ClaimRow], size_bytes: int) -> bool:
    if claim is None:
        return False
    if call == "create_volume":
        return claim.state is ClaimState.CREATING
    if call == "extend_volume":
        return any(c.state is ClaimState.EXTENDING and claim.size_bytes + c.size_bytes == size_bytes for c in known)
    if call == "delete_volume":
        # A released one is known only as a tombstone. A move's source may go once a delete of it is on record.
        doomed = (ClaimState.DELETING, ClaimState.CLEANUP, ClaimState.RELEASED)
        return claim.state in doomed or (claim.state is ClaimState.RETIRING and claim.open_deletes > 0)
    return call in ("is_in_use", "connection_info", "adopt_volume") and claim.state in LIVE


def _already_done(call: str, claim: ClaimRow | None, asked: BackendVolume) -> str | None:
    """A late call or a twin gets the first one's answer, if the ledger shows it. Nothing is touched."""
    if call == "delete_volume" and claim is None:
        return None
    grown = claim and claim.state is ClaimState.ACTIVE and claim.size_bytes >= asked.size_bytes
    if claim and grown and call in ("create_volume", "extend_volume"):
        return claim.location
    raise BackendError(f"the ledger does not back {call} of {asked.backend_name}, so it was not done")
