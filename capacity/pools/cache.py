"""The pools as this process sees them: as in the ledger, but down where this process can't use them."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from capacity import accounting
from capacity.config.values import Config
from capacity.errors import LedgerUnavailable, NotFound
from capacity.ledger.database import Database
from capacity.ledger.proposals import ProposedClaim
from capacity.ledger.schema import to_us
from capacity.ledger.view import PoolRecord, PoolView
from capacity.model import Budget, Figures, PoolState, PoolStatus, Resource
from capacity.model.backend import digest
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES, TENANT_RESOURCES
from capacity.plugins import did_you_mean

NOT_ASKED = "it has not been asked yet"
FORGOTTEN = "it was forgotten after this process started"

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
        self._states: dict[str, PoolState] = {}
        # The pools that have changed or gone since `take_changes`.
        self._changed: set[str] = set()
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
        """Read the stores that have changed, and `also` these. A refusal may rest only on a read of `everything`."""
        with self.locked():
            self._update(self._view.sync(everything, also))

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
            records = [self._view.records[name] for name in self._view.members[each.claim.store_id]]
            amounts = {leg.resource: leg.amount for leg in each.legs if leg.resource not in TENANT_RESOURCES}
            states = accounting.charge((record.state for record in records), each.claim.pool, amounts)
            for record, state in zip(records, states, strict=True):
                self._view.put(record._replace(state=state))
            self._update(state.name for state in states)
        self._view.cursor.seen.update(change_numbers)

    def take_changes(self) -> tuple[list[PoolState], list[str]]:
        """The pools that have changed since the last call, and the names of those that have gone."""
        with self.locked():
            names, self._changed = self._changed, set()
            return [self._states[n] for n in names if n in self._states], [n for n in names if n not in self._states]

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
        with self.locked():
            return list(self._view.members.get(store_id, ()))

    def records(self) -> list[PoolRecord]:
        with self.locked():
            return list(self._view.records.values())

    def digests(self) -> set[str]:
        """Of every pool's id, as tags have it."""
        return {digest(record.identity) for record in self.records()}

    def cached_record(self, name: str) -> PoolRecord:
        """As `record`, but it reads the ledger only for a pool that it doesn't have."""
        return self._view.records.get(name) or self.record(name)

    def known_record(self, name: str) -> PoolRecord | None:
        """This takes no lock either."""
        return self._view.records.get(name)

    def record(self, name: str) -> PoolRecord:
        with self.locked():
            self.sync()
            if name not in self._view.records:
                raise self.not_found(name)
            return self._view.records[name]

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
                    waiting += {self._states[name].backend for store in new for name in self._view.members[store]}
        return found

    def _update(self, names: Iterable[str]) -> None:
        backends = set()
        for name in names:
            if old := self._states.get(name):
                self._pools_of.get(old.backend, set()).discard(name)
            # Replaced in one step, so that a reader without the lock never finds it missing.
            if record := self._view.records.get(name):
                self._states[name] = self._own_view(record.state)
                self._pools_of.setdefault(record.state.backend, set()).add(name)
            elif name not in self._config.backends:
                self._states.pop(name, None)
            backends.add(record.state.backend if record else old.backend if old else name)
            self._changed.add(name)
        # A configured backend that has never reported is shown as one pool that is down.
        for backend in backends & self._config.backends.keys():
            if not self._pools_of.get(backend) and self._faults[backend] != FORGOTTEN:
                self._states[backend] = self._placeholder(backend)
                self._changed.add(backend)
            elif backend in self._states and backend not in self._view.records:
                del self._states[backend]
                self._changed.add(backend)

    def _own_view(self, state: PoolState) -> PoolState:
        elsewhere = "its backend is not in this configuration" + (", and no agent serves it" if state.host else "")
        fault = self._faults.get(state.backend, elsewhere)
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
