"""The pools as this process sees them: as in the ledger, but down where this process can't use them."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from capacity import accounting
from capacity.config.values import Config
from capacity.errors import LedgerUnavailable, NotFound
from capacity.ledger.clock import to_us
from capacity.ledger.database import Database
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.proposals import ProposedClaim
from capacity.ledger.view import Changes, PoolView
from capacity.model import Budget, Figures, PoolState, PoolStatus, Resource
from capacity.model.backend import digest
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES, TENANT_RESOURCES, backend_of
from capacity.model.pool_set import PoolSet
from capacity.plugins import did_you_mean

NOT_ASKED = "it has not been asked yet"
FORGOTTEN = "it was forgotten after this process started"
_NOT_CONFIGURED = "its backend is not in this configuration"
_NO_AGENT = f"{_NOT_CONFIGURED}, and no agent serves it"

_NO_BUDGETS = {resource: Budget() for resource in POOL_RESOURCES} | {
    resource: Budget(0) for resource in STORE_RESOURCES
}


class PoolCache:
    """Thread-safe. Within `locked`, no other thread changes it, so several calls see one picture."""

    def __init__(self, db: Database, config: Config, ledger_id: str) -> None:
        self._db = db
        self._config = config
        self._lock = threading.RLock()
        self._view = PoolView(db, ledger_id)
        self._states = PoolSet()
        # Since `take_changes`.
        self._changes = Changes(set(), set())
        # Each backend that this process can call, with why it can't use it now, if it can't.
        self._faults: dict[str, str | None] = dict.fromkeys(config.backends, NOT_ASKED)
        #: By backend, since when it has had a fault.
        self.fault_seen_us: dict[str, int] = {}
        self._pools_of: dict[str, set[str]] = {}
        self._update(self._faults)

    @contextmanager
    def locked(self) -> Iterator[None]:
        # With the database away, threads must not each wait out the timeouts of all the ones before them.
        if not self._lock.acquire(timeout=3 * self._db.timeout_s):
            raise LedgerUnavailable(f"the ledger at {self._db.where} is not answering")
        try:
            yield
        finally:
            self._lock.release()

    def sync(self, everything: bool = False, also: Iterable[int] = ()) -> None:
        """Read the stores that have changed, and `also` these. A refusal needs `everything`: no change is missed."""
        with self.locked():
            self._follow(self._view.sync(everything, also))

    def set_faults(self, faults: Mapping[str, str | None]) -> None:
        with self.locked():
            for backend, fault in faults.items():
                if self._faults.get(backend, "") != fault:
                    if not fault:
                        self.fault_seen_us.pop(backend, None)
                    else:
                        self.fault_seen_us.setdefault(backend, to_us(time.time()))
                    self._faults[backend] = fault
                    self._update([backend, *self._pools_of.get(backend, ())])

    def fault(self, backend: str, default: str | None = None) -> str | None:
        """Why this process can't use a backend now. `default` is for one that it has no way to call."""
        return self._faults.get(backend, default)

    def can_call(self, backend: str) -> bool:
        return backend in self._faults

    def count_taken(self, proposals: Sequence[ProposedClaim], change_numbers: Sequence[int]) -> None:
        """Count claims that were taken with the cache locked all along, which saves reading them back."""
        if not change_numbers:
            return
        for each in proposals:
            amounts = {leg.resource: leg.amount for leg in each.legs if leg.resource not in TENANT_RESOURCES}
            self._follow(self._view.put_charged([accounting.charged(self._view.states[each.claim.pool], amounts)]))
        self._view.cursor.seen.update(change_numbers)

    def take_changes(self) -> tuple[list[PoolState], list[str], list[PoolState]]:
        """Since the last call: the pools that have changed, the names of those that have gone, and one pool of each
        store whose budgets have changed for all its pools."""
        with self.locked():
            (names, stores), self._changes = self._changes, Changes(set(), set())
            changed = [self._states[name] for name in names if name in self._states]
            gone = [name for name in names if name not in self._states]
            return changed, gone, [self._states[mates[0]] for mates in map(self._view.members.get, stores) if mates]

    @property
    def restores(self) -> int:
        """How often the ledger had been restored when it was last read whole."""
        return self._view.restores

    @property
    def synced_us(self) -> int:
        """The database's time at the last `sync`."""
        return self._view.cursor.now_us

    def __getitem__(self, name: str) -> PoolState:
        return self._states[name]

    def get(self, name: str) -> PoolState | None:
        """This takes no lock, and so never waits for the database."""
        return self._states.get(name)

    def states(self) -> list[PoolState]:
        with self.locked():
            return list(self._states.values())

    def store_members(self, store_id: int) -> list[str]:
        """This takes no lock."""
        return list(self._view.members.get(store_id, ()))

    def records(self) -> list[PoolRecord]:
        with self.locked():
            return list(filter(None, map(self._view.get, self._view.states)))

    def digests(self) -> set[str]:
        """Of every pool's id, as tags have it."""
        return {digest(record.identity) for record in self.records()}

    def cached_record(self, name: str) -> PoolRecord:
        """As `record`, but it reads the ledger only for a pool that it doesn't have."""
        return self._view.get(name) or self.record(name)

    def known_record(self, name: str) -> PoolRecord | None:
        """This takes no lock either."""
        return self._view.get(name)

    def record(self, name: str) -> PoolRecord:
        with self.locked():
            self.sync()
            if (record := self._view.get(name)) is None:
                raise self.not_found(name)
            return record

    def not_found(self, name: str) -> NotFound:
        if name in self._states:
            text = f"the ledger has no pool {name!r} yet: {self._states[name].reason}"
        else:
            hosted = [each for each in list(self._states) if each.endswith(f"@{name}")]
            hint = f"; did you mean {min(hosted)}?" if hosted else did_you_mean(name[:300], list(self._states))
            text = f"there is no pool {name!r:.300}{hint}"
        return NotFound(text, public="There is no such pool.")

    def has_figures(self, backend: str) -> bool:
        """Whether any of its pools has ever given figures."""
        with self.locked():
            budgets = (self._states[name].budgets[Resource.DISK] for name in self._pools_of.get(backend, ()))
            return any(budget.limit is not None for budget in budgets)

    def has_pools(self, backend: str) -> bool:
        with self.locked():
            return bool(self._pools_of.get(backend))

    def pools_of(self, backend: str) -> list[PoolState]:
        """Its pools, or their placeholder until it has reported."""
        with self.locked():
            return [self._states[name] for name in self._pools_of.get(backend) or {backend} & self._states.keys()]

    def with_store_mates(self, backends: Iterable[str]) -> set[str]:
        """These backends, and all that share a store with one of them."""
        found: set[str] = set()
        stores: set[int] = set()
        waiting = list(backends)
        with self.locked():
            while waiting:
                if (backend := waiting.pop()) not in found:
                    found.add(backend)
                    new = {self._states[name].store for name in self._pools_of.get(backend, ())} - stores
                    stores |= new
                    waiting += {backend_of(name) for store in new for name in self._view.members[store]}
        return found

    def _follow(self, changes: Changes) -> None:
        if changes.pools:
            self._update(changes.pools)
        for store_id in changes.stores:
            self._states.put_with_mates(self._own_view(self._view.states[self._view.members[store_id][0]]))
            self._changes.stores.add(store_id)

    def _update(self, names: Collection[str]) -> None:
        backends = set()
        self._changes.pools.update(names)
        for name in names:
            backends.add(backend := backend_of(name))
            # Replaced in one step, so that a reader without the lock never finds it missing.
            if state := self._view.states.get(name):
                self._states.put(self._own_view(state))
                self._pools_of.setdefault(backend, set()).add(name)
            else:
                self._pools_of.get(backend, set()).discard(name)
                if name not in self._config.backends:
                    self._states.remove(name)
        # A configured backend that has never reported is shown as one pool that is down.
        for backend in backends & self._config.backends.keys():
            if not self._pools_of.get(backend) and self._faults[backend] != FORGOTTEN:
                self._states.put(self._placeholder(backend))
                self._changes.pools.add(backend)
            elif backend in self._states and backend not in self._view.states:
                self._states.remove(backend)
                self._changes.pools.add(backend)

    def _own_view(self, state: PoolState) -> PoolState:
        fault = self._faults.get(state.backend, _NO_AGENT if state.host else _NOT_CONFIGURED)
        if fault is None:
            return state
        return state._replace(status=PoolStatus.DOWN if state.status is PoolStatus.UP else state.status, reason=fault)

    def _placeholder(self, backend: str) -> PoolState:
        config = self._config.backends[backend]
        reason = self._faults[backend] or "it has reported no pool"
        budgets: Mapping[Resource, Budget] = _NO_BUDGETS
        return PoolState(
            backend, backend, 0, config.settings, Figures(), 0, budgets, {}, config.host, PoolStatus.DOWN, reason
        )
