"""The driver calls that an agent answers. A message only names a volume: what is done to it comes from the ledger."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from capacity.agent.jobs import Jobs
from capacity.backends import calls, copying
from capacity.backends.backend import Backend, Copy
from capacity.backends.remote import to_wire
from capacity.errors import BackendError, VolumeInUse
from capacity.ledger import claims, connections, reverts
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.database import Database
from capacity.model import LEDGER_TAG, REVERT_TAG, VOLUME_TAG, BackendVolume
from capacity.model.backend import TRASHED_TAG
from capacity.model.pool import pool_name
from capacity.model.states import ClaimState, Content
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage


@dataclasses.dataclass(eq=False, repr=False)
class Endpoint:
    """For one backend."""

    _db: Database
    _reporter: Reporter
    _storage: Storage
    _jobs: Jobs
    _backend: Backend

    def report(self) -> None:
        self._reporter.refresh([self._backend.name])

    def list_volumes(self, pool: str) -> list[dict[str, Any]]:
        backend, _ = self._reporter.backend_for(pool_name(self._backend.name, pool))
        return [to_wire(volume) for volume in backend.call(calls.LIST, pool)]

    def find_volume(self, pool: str, name: str) -> dict[str, Any] | None:
        backend, _ = self._reporter.backend_for(pool_name(self._backend.name, pool))
        found = backend.find(pool, name)
        return to_wire(found) if found else None

    def measure_volumes(self, pool: str, name: str | None) -> Mapping[str, int]:
        backend, _ = self._reporter.backend_for(pool_name(self._backend.name, pool))
        return backend.call(calls.MEASURE, pool, name)

    def on_connection(self, method: str, asked: BackendVolume, connector: dict[str, Any]) -> Any:
        """A late disconnect would cut a new holder off, and a late connect would leave a mapping off the record."""
        _, pool = self._reporter.backend_for(pool_name(self._backend.name, asked.pool))
        call: calls.Call[..., Any] = calls.CONNECT if method == calls.CONNECT.name else calls.DISCONNECT
        for claim in self._db.read(claims.on_pool, pool.id, asked.backend_name):
            found = self._db.read(connections.get, connections.key(claim, connector))
            as_asked = found and (found.state == connections.State.NEEDED) == (call is calls.CONNECT)
            if as_asked and method == call.name and method in claim.state.rule.calls:
                return self._storage.call(call, claim, None, connector)
        raise BackendError(f"the ledger does not back {method} of {asked.backend_name}, so it was not done")

    def on_volume(self, method: str, asked: BackendVolume, again: bool, fence: str | None) -> Any:
        """With `again`, the same call went to an agent that fell silent, and may yet make it.

        `fence` is the job under which its caller has found a move's source unchanged.
        """
        backend, pool = self._reporter.backend_for(pool_name(self._backend.name, asked.pool))
        known, call = self._db.read(claims.on_pool, pool.id, asked.backend_name), calls.BY_NAME.get(method)
        if call is calls.ADOPT:
            if not all(self._may_retag(claim, asked) for claim in known):
                return _already_done(method, None, asked)
            # It is tagged before its new claim goes onto the books.
            return backend.call(calls.ADOPT, dataclasses.replace(asked, pool_id=pool.identity))
        claim = next((each for each in known if each.state.rule.content in (Content.DATA, Content.GARBAGE)), None)
        if again and claim and call in (calls.CREATE, calls.SNAPSHOT, calls.CLONE):
            self._db.write(claims.make_tombstone, claim)
        if call in (calls.CONNECT, calls.DISCONNECT) or not (
            call and claim and _is_allowed(method, claim, known, asked.size_bytes)
        ):
            return _already_done(method, claim, asked)
        if call is calls.CREATE:
            return self._storage.create(claim).location
        if call in (calls.SNAPSHOT, calls.CLONE):
            return self._storage.share(claim, self._source_of(claim)).location
        if call is calls.REVERT:
            return claim.mark == asked.tags.get(REVERT_TAG) and not claim.disputed and self._revert(claim)
        if call is calls.DELETE and claim.state is ClaimState.RETIRING and not claim.mark:
            return self._delete_source(claim, fence)
        if call is calls.EXTEND:
            claim = claim._replace(size_bytes=asked.size_bytes)
        return backend.call(call, self._storage.backend_volume(claim, pool))

    def _delete_source(self, source: ClaimRow, fence: str | None) -> bool | None:
        """The call may have waited out a restart. So unless its fence still stands, the source is read once more."""
        copy, name = self._storage.locate(source), source.backend_name
        held = self._jobs.lift(fence)
        gone = not held and copy.backend.supports(calls.LIST) and not self._storage.searched(source)
        if source.disputed:
            if gone:
                return None
            raise BackendError(f"{name} was written to after it was copied, and is kept")
        if not (held or gone or self._is_unchanged(source, copy, fence)):
            raise VolumeInUse(f"{name} may have been written to after it was copied")
        copy.raise_if_in_use()
        return copy.backend.call(calls.DELETE, copy.volume)

    def _is_unchanged(self, source: ClaimRow, copy: Copy, lost_fence: str | None) -> bool:
        if source.digest is None:
            # Ledger version 0001 dropped it once a delete had begun, so only the caller can compare.
            return lost_fence is None
        with copying.fenced(copy) as intact:
            digest = copying.digest(copy, lambda *_: None, exact=True, like=source.digest)
            return digest == source.digest and (not intact or intact())

    def _revert(self, claim: ClaimRow) -> bool:
        """A duplicate could find the volume opened by the first, and its refusal would call a running revert off."""
        try:
            self._db.write(reverts.begin_call, claim)
        except Superseded:
            raise BackendError(f"the revert of {claim.backend_name} was taken over, or has begun already") from None
        return self._storage.revert(claim, self._source_of(claim))

    def _source_of(self, claim: ClaimRow) -> ClaimRow:
        source = self._db.read(claims.get, claim.parent_id)
        if source is None or source.backend != claim.backend or not source.state.rule.counted:
            raise BackendError(f"the ledger has no source for {claim.backend_name} here")
        return source

    def _may_retag(self, claim: ClaimRow, asked: BackendVolume) -> bool:
        """A volume on record never becomes another, and never gets back the mark of a revert or delete that is over."""
        if claim.state is ClaimState.FORGOTTEN or claim.state.rule.content is Content.GARBAGE:
            return True
        same = (asked.tags.get(LEDGER_TAG), asked.tags.get(VOLUME_TAG)) == (self._storage.ledger_id, claim.volume_id)
        return same and all(asked.tags.get(key) in (None, claim.mark) for key in (REVERT_TAG, TRASHED_TAG))


def _is_allowed(method: str, claim: ClaimRow, known: Sequence[ClaimRow], size_bytes: int) -> bool:
    if method == calls.EXTEND.name:
        return any(method in c.state.rule.calls and claim.size_bytes + c.size_bytes == size_bytes for c in known)
    # A move's source may go only once it has been found unchanged, and then the delete call is on record.
    too_early = method == calls.DELETE.name and claim.state is ClaimState.RETIRING and claim.open_deletes <= 0
    return method in claim.state.rule.calls and not too_early


def _already_done(method: str, claim: ClaimRow | None, asked: BackendVolume) -> str | None:
    """A call that is late or repeated gets the first one's answer, if the ledger shows it. Nothing is touched."""
    if method == calls.DELETE.name and claim is None:
        return None
    grown = claim and claim.state is ClaimState.ACTIVE and claim.size_bytes >= asked.size_bytes
    if claim and grown and method in (calls.CREATE.name, calls.EXTEND.name, calls.SNAPSHOT.name, calls.CLONE.name):
        return claim.location
    raise BackendError(f"the ledger does not back {method} of {asked.backend_name}, so it was not done")
