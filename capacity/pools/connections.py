"""Maps copies to hosts and unmaps them, for drivers that need that. The ledger knows of a mapping before it exists."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from capacity.backends import calls
from capacity.errors import CapacityError, InvalidRequest, OutcomeUnknown
from capacity.ledger import connections
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.connections import Connection, Connector, State
from capacity.ledger.database import Database
from capacity.pools.storage import Storage

# For another call on the same connection, in leases: one that has died holds it for a whole one.
_LONGEST_WAIT = 2


@dataclass(eq=False, repr=False)
class Connections:
    _db: Database
    _storage: Storage

    def info(self, copy: ClaimRow, connector: Connector | None, owner: Owner) -> Mapping[str, Any]:
        """How the holder with that connector reaches the copy. Only this answer can hold a secret."""
        if connector is not None and self._storage.supports(calls.CONNECT, copy):
            return self._connect(copy, connector, owner)
        self._storage.locate(copy).backend.require(calls.CONNECTION_INFO, "say how to connect")
        return self._storage.call(calls.CONNECTION_INFO, copy)

    def _connect(self, copy: ClaimRow, connector: Connector, owner: Owner) -> Mapping[str, Any]:
        self._storage.locate(copy).backend.require(calls.DISCONNECT, "map volumes")
        key, may_land = connections.key(copy, connector), True
        self._wait(copy, key, owner, lambda: self._db.write(connections.begin_connect, copy, connector, owner))
        try:
            answer = self._storage.call(calls.CONNECT, copy, None, connector)
            may_land = False
            return answer
        except CapacityError as error:
            may_land = isinstance(error, OutcomeUnknown)
            raise
        finally:
            self._db.write(connections.end_connect, key, owner, may_land)

    def disconnect_unneeded(self, copy: ClaimRow, owner: Owner, tombstones: bool = False) -> bool:
        """Returns whether there was any, but for tombstones."""
        found = self._db.read(connections.of_copy, copy)
        for each in found:
            if each.state == State.UNNEEDED or (tombstones and each.state == State.TOMBSTONE):
                self._disconnect(copy, each, owner)
        return any(each.state == State.UNNEEDED for each in found)

    @contextmanager
    def unmapped(self, copy: ClaimRow, owner: Owner) -> Iterator[None]:
        """For a block that deletes the copy, which an array refuses while it is mapped."""
        if not (self._storage.supports(calls.DISCONNECT, copy) and self._db.read(connections.of_copy, copy)):
            yield
            return
        self._storage.locate(copy).raise_if_in_use()
        self._db.write(connections.give_up_all, copy)
        self.disconnect_unneeded(copy, owner, tombstones=True)
        yield
        # No connect can land on a copy that has gone.
        self._db.write(connections.drop, copy)

    def _disconnect(self, copy: ClaimRow, connection: Connection, owner: Owner) -> None:
        taken = False

        def taken_or_over() -> bool:
            nonlocal taken
            taken = self._db.write(connections.begin_disconnect, connection.id, owner)
            return taken or (now := self._db.read(connections.get, connection.id)) is None or now.state == State.NEEDED

        self._wait(copy, connection.id, owner, taken_or_over)
        if not taken:
            return
        try:
            # A connector that the driver can't read has never been mapped.
            with suppress(InvalidRequest):
                self._storage.call(calls.DISCONNECT, copy, None, connection.connector)
        except CapacityError as error:
            self._db.write(connections.fail_disconnect, connection.id, owner, isinstance(error, OutcomeUnknown))
            raise
        self._db.write(connections.end_disconnect, connection.id, owner)

    def _wait(self, copy: ClaimRow, key: str, owner: Owner, attempt: Callable[[], bool]) -> None:
        deadline, pause_s = time.monotonic() + _LONGEST_WAIT * owner.lease_s, 0.01
        while not attempt():
            now = self._db.read(connections.get, key)
            if time.monotonic() > deadline or (now and now.owner is None and not now.expired):
                raise OutcomeUnknown(
                    f"an earlier call to map or unmap {copy.backend_name} on {copy.pool} has not answered; try later"
                )
            time.sleep(pause_s := min(0.5, 2 * pause_s))
