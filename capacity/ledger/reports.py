"""Stores one round of reports in the ledger: pools, their identities, and their stores' limits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import budgets, changes, order, pools, report_limits
from capacity.ledger.clock import to_us
from capacity.ledger.database import Row, chunks
from capacity.ledger.order import Round
from capacity.ledger.pool_records import PoolRecord, as_stored, read_pools
from capacity.ledger.schema import backends, stores
from capacity.ledger.schema import pools as table
from capacity.ledger.settings import Section, forgotten, record_returned
from capacity.ledger.store_names import Directory, Names
from capacity.model import Figures, PoolSettings
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES, pool_name

SAME_STORAGE = "is the same storage as"

_UPDATE = sa.update(table).where(table.c.id == sa.bindparam("pool"))
_UPDATE_BACKEND = sa.update(backends).where(backends.c.name == sa.bindparam("backend"))
_BACKEND_ROWS = sa.select(*backends.c["name", "began_us", "began_round", "window_round", "section"]).where(
    backends.c.name.in_(sa.bindparam("backends", expanding=True))
)
_LOCK_BACKENDS = (
    sa.update(backends)
    .where(backends.c.name.in_(sa.bindparam("backends", expanding=True)))
    .values(hung=backends.c.hung)
)
_INSERT_STORE = sa.insert(stores)
_PINS = sa.select(table.c.name, table.c.backend, table.c.identity, table.c.store_id)
_PINS_OF = _PINS.where(table.c.backend.in_(sa.bindparam("backends", expanding=True)))


class PoolReport(NamedTuple):
    figures: Figures
    identity: str | None = None
    store: Names | None = None
    age_s: float = 0
    capabilities: Mapping[str, Any] = {}


@dataclass(frozen=True)
class BackendReport:
    """What one backend said in a round."""

    backend: str
    host: str | None
    section: Section
    fresh_s: float
    #: By the driver's key. Text is why that pool is down.
    pools: Mapping[str, PoolReport | str] = field(default_factory=dict)
    #: Why the whole backend is down.
    error: str | None = None
    hung: bool = False

    @cached_property
    def good(self) -> dict[str, PoolReport]:
        """Those that gave figures, by pool name."""
        return {pool_name(self.backend, key): each for key, each in self.pools.items() if isinstance(each, PoolReport)}


def save_round(
    tx: sa.Connection, began: Round, answers: Sequence[BackendReport], cached: Callable[[str], PoolRecord | None]
) -> dict[str, str]:
    """Returns, by backend, why an answer was turned away: it is another storage's, or its settings are out of date."""
    store_ids, directory, pinned = _lock(tx, answers)
    rejected = _wrong_storage(tx, answers, pinned)
    if not order.end_round(tx, began):
        return rejected
    records = {record.state.name: record for record in _read_sharing(tx, store_ids, cached)}
    by_backend: dict[str, list[PoolRecord]] = {}
    for record in records.values():
        by_backend.setdefault(record.state.backend, []).append(record)
    names = (answer.backend for answer in answers)
    stored_rows = {row.name: row for chunk in chunks(names) for row in tx.execute(_BACKEND_ROWS, {"backends": chunk})}

    pool_changes = _PoolChanges(tx, records, directory, began.time_us)
    for answer in sorted(answers, key=lambda each: each.backend):
        known, stored_row = by_backend.get(answer.backend, []), stored_rows[answer.backend]
        stored = Section.from_json(stored_row.section) if stored_row.section else answer.section
        newest = answer.section if answer.section.read_at.is_after(stored.read_at) else stored
        if _has_old_thin_setting(answer, newest, known):
            rejected[answer.backend] = "its thin_provisioning was changed after this process started; restart it"
        if answer.backend in rejected:
            continue
        values: dict[str, Any] = {"section": newest.to_json()}
        # A report that began later may be stored already. Only new settings are a reason to replace it.
        if began.number >= stored_row.began_round or newest.settings != stored.settings:
            age_s = max((report.age_s for report in answer.good.values()), default=0)
            window = order.round_before(tx, began.number, age_s)
            pool_changes.add_answer(
                answer,
                as_stored(newest.settings),
                known,
                window,
                stored_row,
            )
            values |= {"began_round": began.number, "window_round": window, "hung": answer.hung}
            values |= {"began_us": began.time_us, "fresh_until_us": began.time_us + to_us(answer.fresh_s)}
        tx.execute(_UPDATE_BACKEND, {"backend": answer.backend, **values})
    pool_changes.merge_stores()
    if pool_changes.changed:
        pool_changes.write()
        records.update((record.state.name, record) for record in read_pools(tx, pool_changes.changed))
    corrected = report_limits.correct(tx, list(records.values()), pool_changes.answered, pool_changes.to_reset)
    pools.drop_empty_stores(tx, pool_changes.left)
    changes.record(tx, pool_changes.changed | corrected)
    return rejected


def _read_sharing(
    tx: sa.Connection, store_ids: Iterable[int], cached: Callable[[str], PoolRecord | None]
) -> Iterator[PoolRecord]:
    """The pools as the ledger has them. Where the `cached` one is equal it stands in, to save holding a second copy."""
    for record in read_pools(tx, store_ids):
        known = cached(record.state.name)
        yield known if known and known == record else record


def _has_old_thin_setting(answer: BackendReport, newest: Section, known: Sequence[PoolRecord]) -> bool:
    """Whether the answering process has an old `thin_provisioning`, and its pools would change kind by it.

    For every other setting, the newest value in the ledger is used. This one the driver itself acts on.
    """
    if answer.section.thin_provisioning == newest.thin_provisioning:
        return False
    good = answer.good
    return any(good[r.state.name].figures.thin != r.state.figures.thin for r in known if r.state.name in good)


def wrong_storage(tx: sa.Connection, answers: Sequence[BackendReport]) -> dict[str, str]:
    """By backend, why what answered is not the storage that the ledger knows under that name."""
    return _wrong_storage(tx, answers, {name: identity for name, _, identity, _ in _pins(tx, answers)})


def _wrong_storage(
    tx: sa.Connection, answers: Sequence[BackendReport], pinned: Mapping[str, str | None]
) -> dict[str, str]:
    found: dict[str, str] = {}
    unpinned: dict[str, tuple[str, str]] = {}
    for answer in answers:
        for name, report in answer.good.items():
            if pinned.get(name) not in (None, report.identity):
                found[answer.backend] = (
                    f"{name} is pinned to the storage {pinned[name]}, but {report.identity} answered: mount the "
                    f"right one or mend the section; if it is gone for good, run `capacity pool forget {name}`"
                )
            elif report.identity in unpinned:
                found[answer.backend] = f"{name} {SAME_STORAGE} {unpinned[report.identity][1]}"
            elif pinned.get(name) is None and report.identity:
                unpinned[report.identity] = (answer.backend, name)
    for chunk in chunks(unpinned):
        for row in tx.execute(_PINS.where(table.c.identity.in_(chunk))):
            backend, name = unpinned[row.identity]
            if row.name != name:
                found[backend] = (
                    f"{name} {SAME_STORAGE} {row.name}; if its section was renamed, "
                    f"run `capacity pool rename {row.backend} {backend}`"
                )
    return found


def _pins(tx: sa.Connection, answers: Sequence[BackendReport]) -> list[Row]:
    names = (answer.backend for answer in answers)
    return [row for chunk in chunks(names) for row in tx.execute(_PINS_OF, {"backends": chunk})]


def _lock(tx: sa.Connection, answers: Sequence[BackendReport]) -> tuple[set[int], Directory, dict[str, str | None]]:
    """Lock the backends against other rounds, then the stores that their pools are on or joining against claims.

    Returns those stores, their names, and each pool's pinned id.
    """
    for chunk in chunks(sorted(answer.backend for answer in answers)):
        if tx.execute(_LOCK_BACKENDS, {"backends": chunk}).rowcount < len(chunk):
            pools.add_backends(tx, chunk)
            tx.execute(_LOCK_BACKENDS, {"backends": chunk})
    directory = Directory(tx, (each.store for answer in answers for each in answer.good.values() if each.store))
    pins = _pins(tx, answers)
    store_ids = {store_id for _, _, _, store_id in pins} | set(directory.stores.values())
    budgets.lock_stores(tx, store_ids)
    return store_ids, directory, {name: identity for name, _, identity, _ in pins}


class _PoolChanges:
    """The changes that a round makes to the pools' rows."""

    def __init__(self, tx: sa.Connection, records: Mapping[str, PoolRecord], directory: Directory, now_us: int) -> None:
        self._tx = tx
        self._now_us = now_us
        self._directory = directory
        self._records = records
        self._stores = {r.store_identity: r.state.store for r in records.values() if r.store_identity}
        self._new: list[dict[str, Any]] = []
        self._new_stores: list[int] = []
        self._updates: list[dict[str, Any]] = []
        self._need_new_legs: list[PoolRecord] = []
        self.answered: dict[str, report_limits.FreshFigures] = {}
        self.to_reset = report_limits.LimitsToReset(set(), set(), set(), set())
        self.changed: set[int] = set()
        self.left: set[int] = set()

    def add_answer(
        self, answer: BackendReport, newest: PoolSettings, known: Sequence[PoolRecord], window: int, before: Row
    ) -> None:
        """`before` is the backend's row, as its last report left it."""
        good = answer.good
        for record in known:
            if record.state.name not in good:
                fault = answer.error or answer.pools.get(record.driver_key) or "its backend no longer reports it"
                if fault != record.fault:
                    since = {
                        "window_round": before.window_round,
                        "figures_us": before.began_us,
                        "down_us": self._now_us,
                    }
                    self._tx.execute(_UPDATE, {"pool": record.id, "fault": fault, **({} if record.fault else since)})
                    self.changed.add(record.state.store)
        for key, said in answer.pools.items():
            name = pool_name(answer.backend, key)
            if known_as := self._records.get(name):
                if isinstance(said, PoolReport):
                    same_store = self._identity(said) == known_as.store_identity
                    self.answered[name] = report_limits.FreshFigures(
                        window, known_as.state.figures if same_store else None
                    )
                    self._update(known_as, answer, newest, said)
            elif name not in self._forgotten or answer.section.read_at.is_after(self._forgotten[name]):
                if isinstance(said, PoolReport):
                    self.answered[name] = report_limits.FreshFigures(window, None)
                self._add(answer, newest, key, said, window)

    def merge_stores(self) -> None:
        """Where two stores have turned out to be one, the pools that did not answer go along with those that did."""
        self._directory.save(self._tx)
        for name, record in self._records.items():
            if name in self.answered or not record.store_identity:
                continue
            if (identity := self._directory.identity(record.store_identity)) != record.store_identity:
                store_id = self._store_id(identity)
                self._tx.execute(
                    _UPDATE, {"pool": record.id, "store_id": store_id, "generation": record.generation + 1}
                )
                self._need_new_legs.append(record)
                self.to_reset.stores.add(store_id)
                self.to_reset.moved.add(name)
                self.left.add(record.state.store)
                self.changed |= {store_id, record.state.store}

    def _identity(self, report: PoolReport) -> str | None:
        return self._directory.identity(report.store.main) if report.store else None

    @cached_property
    def _forgotten(self) -> dict[str, order.Moment]:
        return {each.pool: each.at for each in forgotten(self._tx)}

    def write(self) -> None:
        tx = self._tx
        budgets.create(tx, [{"store_id": store_id} for store_id in self._new_stores], STORE_RESOURCES)
        for statement, rows in ((_UPDATE, self._updates), (sa.insert(table), self._new)):
            # A chunk at a time, or the parameters of thousands of pools would set the process's peak of memory.
            for chunk in chunks(row | {"settings": row["settings"].to_json()} for row in rows):
                tx.execute(statement, chunk)
        if self._new:
            record_returned(tx, self._forgotten.keys() & {row["name"] for row in self._new})
        for names in chunks(row["name"] for row in self._new):
            added = tx.execute(sa.select(table.c.id.label("pool_id"), table.c.store_id).where(table.c.name.in_(names)))
            budgets.create(tx, [row._asdict() for row in added], POOL_RESOURCES)
        for before in self._need_new_legs:
            pools.rewrite_legs(tx, before)

    def _add(self, answer: BackendReport, newest: PoolSettings, key: str, said: PoolReport | str, window: int) -> None:
        # A pool that is down in its first report is recorded all the same, so that its reason can be shown.
        report, fault = (PoolReport(Figures()), said) if isinstance(said, str) else (said, None)
        names = {"name": pool_name(answer.backend, key), "backend": answer.backend, "driver_key": key}
        row = self._row(
            answer, _settings_to_store(newest, answer, report), report, self._store_id(self._identity(report))
        )
        state = {"disabled": False, "fault": fault, "down_us": self._now_us if fault else None}
        self._new.append(row | names | state | {"generation": 0, "window_round": window})

    def _update(self, record: PoolRecord, answer: BackendReport, newest: PoolSettings, report: PoolReport) -> None:
        was, settings = record.state, _settings_to_store(newest, answer, report)
        identity = self._identity(report)
        now = (report.figures, report.capabilities, report.identity, identity, settings, answer.host, None)
        if now == (
            was.figures,
            was.capabilities,
            record.identity,
            record.store_identity,
            was.settings,
            was.host,
            record.fault,
        ):
            return
        store_id = was.store if identity == record.store_identity else self._store_id(identity)
        new_legs = (store_id, settings.ratio, report.figures.thin) != (was.store, was.settings.ratio, was.figures.thin)
        if new_legs:
            self._need_new_legs.append(record)
            self.to_reset.promises.add(store_id)
        if store_id != was.store or report.figures.measured != was.figures.measured:
            self.to_reset.stores.add(store_id)
            self.left.add(was.store)
        new_generation = new_legs or settings != was.settings or report.figures.step_bytes != was.figures.step_bytes
        if new_generation or report.figures.quota_bytes != was.figures.quota_bytes:
            self.to_reset.caps.add(was.name)
        self.changed.add(was.store)
        generation = {"pool": record.id, "generation": record.generation + new_generation}
        self._updates.append(generation | self._row(answer, settings, report, store_id))

    def _row(self, answer: BackendReport, settings: PoolSettings, report: PoolReport, store_id: int) -> dict[str, Any]:
        self.changed.add(store_id)
        return report.figures._asdict() | {
            "host": answer.host,
            "identity": report.identity,
            "store_id": store_id,
            "fault": None,
            "settings": settings,
            "capabilities": report.capabilities,
        }

    def _store_id(self, identity: str | None) -> int:
        """The store with this identity, or a new one."""
        if identity in self._stores:
            return self._stores[identity]
        key = self._tx.execute(_INSERT_STORE, {"identity": identity}).inserted_primary_key
        assert key is not None
        self._new_stores.append(key[0])
        if identity:
            self._stores[identity] = key[0]
        return int(key[0])


def _settings_to_store(newest: PoolSettings, answer: BackendReport, report: PoolReport) -> PoolSettings:
    """The newest, unless they would leave a pool that reports no figures without a cap.

    They may come from a process whose version of the driver does report figures, and so needs none.
    """
    return newest if report.figures.measured or newest.cap_bytes is not None else answer.section.settings
