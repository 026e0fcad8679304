"""The pools as this process sees them: the ledger's, less those that it can't use itself."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from capacity import accounting
from capacity.config.values import Config
from capacity.errors import LedgerUnavailable, NotFound
from capacity.ledger import pools
from capacity.ledger.claims import Bid
from capacity.ledger.database import Database
from capacity.ledger.schema import to_datetime
from capacity.ledger.view import PoolRecord, PoolView
from capacity.model import Budget, Figures, Pool, PoolState, PoolStatus, Resource
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES
from capacity.plugins import nearest

NOT_ASKED = "it has not been asked yet"
FORGOTTEN = "it was forgotten after this process started"

_NO_BUDGETS = {resource: Budget() for resource in POOL_RESOURCES} | {
    resource: Budget(0) for resource in STORE_RESOURCES
}


class Board:
    """Change it, or go through its pools, only within `held`. A single pool can be looked up at any time."""

    def __init__(self, db: Database, config: Config, ledger_id: str) -> None:
        self._db = db
        self._config = config
        self._lock = threading.RLock()
        self.view = PoolView(db, ledger_id)
        self.states: dict[str, PoolState] = {}
        #: The pools that have changed or gone since the scheduler last took this.
        self.unseen: set[str] = set()
        #: The backends that this process has a way to, with why it can't use them now.
        self.faults: dict[str, str | None] = dict.fromkeys(config.backends, NOT_ASKED)
        self._pools_of: dict[str, set[str]] = {}
        self._restate(self.faults)

    @contextmanager
    def held(self) -> Iterator[None]:
        # With the database away, threads must not each wait out the timeouts of all the ones before them.
        if not self._lock.acquire(timeout=3 * self._db.timeout_s):
            raise LedgerUnavailable(f"the ledger at {self._db.where} is not answering")
        try:
            yield
        finally:
            self._lock.release()

    def sync(self, everything: bool = False, also: Iterable[int] = ()) -> None:
        with self.held():
            self._restate(self.view.sync(everything, also))

    def set_faults(self, faults: Mapping[str, str | None]) -> None:
        with self.held():
            for backend, fault in faults.items():
                if self.faults.get(backend, "") != fault:
                    self.faults[backend] = fault
                    self._restate([backend, *self._pools_of.get(backend, ())])

    def apply(self, bids: Sequence[Bid], change_numbers: Sequence[int]) -> None:
        """Count claims that were taken while the board was held, which saves reading them back."""
        if not change_numbers:
            return
        for bid in bids:
            records = [self.view.records[name] for name in self.view.members[bid.claim.store_id]]
            states = accounting.charge((record.state for record in records), bid.claim.pool, bid.amounts)
            for record, state in zip(records, states, strict=True):
                self.view.put(record._replace(state=state))
            self._restate(state.name for state in states)
        self.view.cursor.seen.update(change_numbers)

    def record(self, name: str) -> PoolRecord:
        with self.held():
            self.sync()
            if name not in self.view.records:
                raise self.not_found(name)
            return self.view.records[name]

    def not_found(self, name: str) -> NotFound:
        if name in self.states:
            text = f"the ledger has no pool {name!r} yet: {self.states[name].reason}"
        else:
            hosted = [each for each in list(self.states) if each.endswith(f"@{name}")]
            hint = f"; did you mean {min(hosted)}?" if hosted else nearest(name[:300], list(self.states))
            text = f"there is no pool {name!r:.300}{hint}"
        return NotFound(text, public="There is no such pool.")

    def knows(self, backend: str) -> bool:
        """Whether any of its pools has ever given figures."""
        with self.held():
            budgets = (self.states[name].budgets[Resource.DISK] for name in self._pools_of.get(backend, ()))
            return any(budget.limit is not None for budget in budgets)

    def has_pools(self, backend: str) -> bool:
        with self.held():
            return bool(self._pools_of.get(backend))

    def pools_of(self, backend: str) -> list[PoolState]:
        """Its pools, or what stands for them until it has reported."""
        with self.held():
            return [self.states[name] for name in self._pools_of.get(backend) or {backend} & self.states.keys()]

    def with_store_mates(self, backends: Iterable[str]) -> set[str]:
        """These backends, and all that share a store with one of them."""
        found: set[str] = set()
        stores: set[int] = set()
        waiting = list(backends)
        while waiting:
            if (backend := waiting.pop()) not in found:
                found.add(backend)
                new = {self.states[name].store for name in self._pools_of.get(backend, ())} - stores
                stores |= new
                waiting += {self.states[name].backend for store in new for name in self.view.members[store]}
        return found

    def describe(self) -> list[Pool]:
        rows = self._db.read(pools.backend_rows)
        with self.held():
            self.sync(everything=True)
            return [self._describe(state, rows.get(state.backend)) for _, state in sorted(self.states.items())]

    def _describe(self, state: PoolState, row: pools.BackendRow | None) -> Pool:
        if state.name not in self.view.records or row is None:
            return accounting.describe(state)
        elsewhere = state.host and state.backend not in self.faults and not self._config.conf.transport_url
        if elsewhere and row.fresh and (row.agent_alive or not row.has_agent):
            # Without a bus, another host's pools are not ours to use, and that host says how they are.
            state = self.view.records[state.name].state
        mates = self.view.members[state.store]
        return replace(
            accounting.describe(state),
            shares_store_with=tuple(sorted(mates - {state.name})[:100]) if len(mates) > 1 else (),
            reported_at=to_datetime(row.began_us) if row.began_us else None,
        )

    def _restate(self, names: Iterable[str]) -> None:
        backends = set()
        for name in names:
            if old := self.states.get(name):
                self._pools_of.get(old.backend, set()).discard(name)
            # Replaced in one step, so that a reader without the lock never finds it missing.
            if record := self.view.records.get(name):
                self.states[name] = self._own_view(record.state)
                self._pools_of.setdefault(record.state.backend, set()).add(name)
            elif name not in self._config.backends:
                self.states.pop(name, None)
            backends.add(record.state.backend if record else old.backend if old else name)
            self.unseen.add(name)
        # A configured backend that has never reported stands as one pool that is down.
        for backend in backends & self._config.backends.keys():
            if not self._pools_of.get(backend) and self.faults[backend] != FORGOTTEN:
                self.states[backend] = self._stand_in(backend)
                self.unseen.add(backend)
            elif backend in self.states and backend not in self.view.records:
                del self.states[backend]
                self.unseen.add(backend)

    def _own_view(self, state: PoolState) -> PoolState:
        elsewhere = "its backend is not in this configuration" + (", and no agent serves it" if state.host else "")
        fault = self.faults.get(state.backend, elsewhere)
        if fault is None:
            return state
        return state._replace(status=PoolStatus.DOWN if state.status is PoolStatus.UP else state.status, reason=fault)

    def _stand_in(self, backend: str) -> PoolState:
        config = self._config.backends[backend]
        reason = self.faults[backend] or "it has reported no pool"
        budgets: Mapping[Resource, Budget] = _NO_BUDGETS
        return PoolState(
            backend, backend, 0, config.settings, Figures(), 0, budgets, {}, config.host, PoolStatus.DOWN, reason
        )
