"""Folds one round of reports into the ledger: pools, their identities, and their stores' limits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity.ledger import budgets, changes, limits, pools
from capacity.ledger.database import Row, chunks
from capacity.ledger.schema import NOW, backends, stores, to_us
from capacity.ledger.schema import pools as table
from capacity.ledger.view import PoolRecord, read_pools
from capacity.model import Figures, PoolSettings
from capacity.model.pool import POOL_RESOURCES, STORE_RESOURCES

_UPDATE = sa.update(table).where(table.c.id == sa.bindparam("pool"))
_STAMP = sa.update(backends).where(backends.c.name == sa.bindparam("backend"))
# A stamp from the future was made before the clock was set back.
_STAMP_IF_NEWER = _STAMP.where((backends.c.began_us <= sa.bindparam("began")) | (backends.c.began_us > NOW))
_LOCK_BACKENDS = (
    sa.update(backends)
    .where(backends.c.name.in_(sa.bindparam("backends", expanding=True)))
    .values(hung=backends.c.hung)
)
_INSERT_STORE = sa.insert(stores)
_STORES_NAMED = sa.select(stores.c.id).where(stores.c.identity.in_(sa.bindparam("identities", expanding=True)))
_PINS = sa.select(table.c.name, table.c.backend, table.c.identity, table.c.store_id)
_PINS_OF = _PINS.where(table.c.backend.in_(sa.bindparam("backends", expanding=True)))


class PoolReport(NamedTuple):
    figures: Figures
    identity: str | None = None
    store_identity: str | None = None
    age_s: float = 0
    capabilities: Mapping[str, Any] = {}


class Answer(NamedTuple):
    """What one backend said in a round."""

    backend: str
    host: str | None
    settings: PoolSettings
    #: A process stores its settings with each pool's first good answer. For these keys, the ledger's hold.
    settled_keys: frozenset[str]
    fresh_s: float
    #: By the driver's key. Text is why that pool is down.
    pools: Mapping[str, PoolReport | str] = {}
    #: Why the whole backend is down.
    error: str | None = None
    hung: bool = False

    def good(self) -> dict[str, tuple[str, PoolReport]]:
        """By pool name."""
        reports = self.pools.items()
        return {pool_name(self.backend, key): (key, each) for key, each in reports if isinstance(each, PoolReport)}


def pool_name(backend: str, key: str) -> str:
    return f"{backend}#{key}" if key else backend


def fold(tx: sa.Connection, began_us: int, answers: Sequence[Answer]) -> dict[str, str]:
    """Returns, by backend, why an answer was turned away as another storage's."""
    store_ids = _lock(tx, answers)
    strangers = impostors(tx, answers)
    records = {record.state.name: record for record in read_pools(tx, store_ids)}
    by_backend: dict[str, list[PoolRecord]] = {}
    for record in records.values():
        by_backend.setdefault(record.state.backend, []).append(record)

    folding = _Folding(tx, records)
    for answer in sorted(answers, key=lambda each: each.backend):
        known = by_backend.get(answer.backend, [])
        news = any(r.driver_key not in answer.settled_keys and r.state.settings != answer.settings for r in known)
        if answer.backend not in strangers and _stamp(tx, answer, began_us, even_if_older=news):
            folding.take(answer, known)
    if folding.changed:
        folding.write()
        records.update((record.state.name, record) for record in read_pools(tx, folding.changed))
    corrected = limits.correct(tx, list(records.values()), began_us, folding.ages, folding.restarts)
    pools.drop_empty_stores(tx, folding.left)
    changes.note(tx, folding.changed | corrected)
    return strangers


def impostors(tx: sa.Connection, answers: Sequence[Answer]) -> dict[str, str]:
    """By backend, why what answered is not the storage that the ledger knows under that name."""
    pinned = {row.name: row.identity for row in _pins(tx, answers)}
    found: dict[str, str] = {}
    unpinned: dict[str, tuple[str, str]] = {}
    for answer in answers:
        for name, (_, report) in answer.good().items():
            if pinned.get(name) not in (None, report.identity):
                found[answer.backend] = (
                    f"{name} is pinned to the storage {pinned[name]}, but {report.identity} answered: mount the "
                    f"right one or mend the section; if it is gone for good, run `capacity pool forget {name}`"
                )
            elif report.identity in unpinned:
                found[answer.backend] = f"{name} is the same storage as {unpinned[report.identity][1]}"
            elif pinned.get(name) is None and report.identity:
                unpinned[report.identity] = (answer.backend, name)
    for chunk in chunks(unpinned):
        for row in tx.execute(_PINS.where(table.c.identity.in_(chunk))):
            backend, name = unpinned[row.identity]
            if row.name != name:
                found[backend] = (
                    f"{name} is the same storage as {row.name}; if its section was renamed, "
                    f"run `capacity pool rename {row.backend} {backend}`"
                )
    return found


def _pins(tx: sa.Connection, answers: Sequence[Answer]) -> list[Row]:
    names = (answer.backend for answer in answers)
    return [row for chunk in chunks(names) for row in tx.execute(_PINS_OF, {"backends": chunk})]


def _lock(tx: sa.Connection, answers: Sequence[Answer]) -> set[int]:
    """Keep out other rounds of these backends, and claims on the stores that their pools are on or are joining."""
    for chunk in chunks(sorted(answer.backend for answer in answers)):
        if tx.execute(_LOCK_BACKENDS, {"backends": chunk}).rowcount < len(chunk):
            pools.enrol_backends(tx, chunk)
            tx.execute(_LOCK_BACKENDS, {"backends": chunk})
    store_ids = {row.store_id for row in _pins(tx, answers)}
    named = {report.store_identity for answer in answers for _, report in answer.good().values()} - {None}
    for identities in chunks(named):
        store_ids.update(tx.execute(_STORES_NAMED, {"identities": identities}).scalars())
    budgets.lock_stores(tx, store_ids)
    return store_ids


def _stamp(tx: sa.Connection, answer: Answer, began_us: int, even_if_older: bool) -> bool:
    """False if a report that began later is already stored."""
    values = {"began_us": began_us, "fresh_until_us": began_us + to_us(answer.fresh_s), "hung": answer.hung}
    statement, match = (_STAMP, {}) if even_if_older else (_STAMP_IF_NEWER, {"began": began_us})
    return bool(tx.execute(statement, {"backend": answer.backend, **match, **values}).rowcount)


class _Folding:
    """The changes that a round makes to the pools' rows."""

    def __init__(self, tx: sa.Connection, records: Mapping[str, PoolRecord]) -> None:
        self._tx = tx
        self._records = records
        self._stores = {r.store_identity: r.state.store for r in records.values() if r.store_identity}
        self._new: list[dict[str, Any]] = []
        self._new_stores: list[int] = []
        self._updates: list[dict[str, Any]] = []
        self._retermed: list[PoolRecord] = []
        #: The pools that answered, with the age of their figures.
        self.ages: dict[str, float] = {}
        self.restarts = limits.Restarts(set(), set(), set())
        self.changed: set[int] = set()
        self.left: set[int] = set()

    def take(self, answer: Answer, known: Sequence[PoolRecord]) -> None:
        good = answer.good()
        for record in known:
            if record.state.name not in good:
                fault = answer.error or answer.pools.get(record.driver_key) or "its backend no longer reports it"
                if fault != record.fault:
                    self._tx.execute(_UPDATE, {"pool": record.id, "fault": fault})
                    self.changed.add(record.state.store)
        for key, said in answer.pools.items():
            if isinstance(said, str) and pool_name(answer.backend, key) not in self._records:
                # Down from the start. It is on record all the same, so that its reason is shown.
                self._add(answer, key, PoolReport(Figures()), said)
        for name, (key, report) in good.items():
            self.ages[name] = report.age_s
            if name in self._records:
                self._update(self._records[name], answer, report)
            else:
                self._add(answer, key, report, None)

    def write(self) -> None:
        tx = self._tx
        budgets.create(tx, [{"store_id": store_id} for store_id in self._new_stores], STORE_RESOURCES)
        if self._updates:
            tx.execute(_UPDATE, self._updates)
        if self._new:
            tx.execute(sa.insert(table), self._new)
        for names in chunks(row["name"] for row in self._new):
            added = tx.execute(sa.select(table.c.id.label("pool_id"), table.c.store_id).where(table.c.name.in_(names)))
            budgets.create(tx, [row._asdict() for row in added], POOL_RESOURCES)
        for before in self._retermed:
            pools.rewrite_legs(tx, before)

    def _add(self, answer: Answer, key: str, report: PoolReport, fault: str | None) -> None:
        names = {"name": pool_name(answer.backend, key), "backend": answer.backend, "driver_key": key}
        row = self._row(answer, answer.settings, report, self._store(report))
        self._new.append(row | names | {"disabled": False, "terms": 0, "fault": fault})

    def _update(self, record: PoolRecord, answer: Answer, report: PoolReport) -> None:
        was = record.state
        settings = was.settings if record.driver_key in answer.settled_keys else answer.settings
        if not report.figures.measured and settings.cap_bytes is None:
            settings = answer.settings
        now = (report.figures, report.capabilities, report.identity, report.store_identity, settings, answer.host, None)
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
        store_id = was.store if report.store_identity == record.store_identity else self._store(report)
        new_legs = (store_id, settings.ratio, report.figures.thin) != (was.store, was.settings.ratio, was.figures.thin)
        if new_legs:
            self._retermed.append(record)
            self.restarts.promises.add(store_id)
        if store_id != was.store or report.figures.measured != was.figures.measured:
            self.restarts.stores.add(store_id)
            self.left.add(was.store)
        new_terms = new_legs or settings != was.settings or report.figures.step_bytes != was.figures.step_bytes
        if new_terms or report.figures.quota_bytes != was.figures.quota_bytes:
            self.restarts.caps.add(was.name)
        self.changed.add(was.store)
        terms = {"pool": record.id, "terms": record.terms + new_terms}
        self._updates.append(terms | self._row(answer, settings, report, store_id))

    def _row(self, answer: Answer, settings: PoolSettings, report: PoolReport, store_id: int) -> dict[str, Any]:
        self.changed.add(store_id)
        return report.figures._asdict() | {
            "host": answer.host,
            "identity": report.identity,
            "store_id": store_id,
            "fault": None,
            "settings": settings.to_json(),
            "capabilities": report.capabilities,
        }

    def _store(self, report: PoolReport) -> int:
        """The store that the report names, or a new one."""
        if report.store_identity in self._stores:
            return self._stores[report.store_identity]
        key = self._tx.execute(_INSERT_STORE, {"identity": report.store_identity}).inserted_primary_key
        assert key is not None
        self._new_stores.append(key[0])
        if report.store_identity:
            self._stores[report.store_identity] = key[0]
        return int(key[0])
