"""The manager's calls for pools, volume types and quotas."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from capacity import config as configuration
from capacity import units
from capacity.core import Core
from capacity.errors import ConfigError, Conflict, InvalidRequest
from capacity.ledger import budgets, catalog, claims, order, pools
from capacity.ledger.order import Moment
from capacity.manager import inputs
from capacity.model import Pool, Quota, Resource, VolumeType, Work
from capacity.recovery import Reconciler
from capacity.scheduler import extra_specs as specs

#: As a quota, no limit.
UNLIMITED = -1


class OperatorCalls:
    _core: Core
    _reconciler: Reconciler
    _closed = False

    @property
    def _open(self) -> Core:
        self._require_open()
        return self._core

    def _require_open(self) -> None:
        if self._closed:
            raise Conflict("the manager is closed")

    def list_pools(self, *, wait: bool = True) -> list[Pool]:
        """Without `wait`, reports that are due or under way are not waited for: it suits background mode."""
        if inputs.flag("wait", wait):
            self._open.reporter.ensure_fresh()
            self._open.reporter.catch_up()
        else:
            self._open.reporter.ensure_contact()
        self._reconciler.release_expired()
        return self._open.board.describe()

    def get_pool(self, name: str) -> Pool:
        core, backends = self._open, [inputs.text("a pool", name).partition("#")[0]]
        core.reporter.ensure_fresh(backends)
        core.reporter.catch_up(backends)
        self._reconciler.release_expired()
        found = next((pool for pool in core.board.describe() if pool.name == name), None)
        if found is None:
            raise core.board.not_found(name)
        return found

    def refresh(self, pool: str | None = None) -> list[Pool]:
        """Ask every backend, or that pool's, for a report now."""
        if pool is None:
            self._open.reporter.refresh()
            return self.list_pools()
        self._open.board.sync()
        if inputs.text("a pool", pool) not in self._open.board.states:
            self.get_pool(pool)
        self._open.reporter.refresh([pool.partition("#")[0]])
        return self.list_pools()

    def disable_pool(self, name: str) -> Pool:
        """Close it to new claims and to growth. Its volumes stay, and can be deleted or moved out."""
        return self._set_disabled(name, True)

    def enable_pool(self, name: str) -> Pool:
        return self._set_disabled(name, False)

    def _set_disabled(self, name: str, disabled: bool) -> Pool:
        self._open.reporter.ensure_fresh([inputs.text("a pool", name).partition("#")[0]])
        self._open.db.write(pools.set_disabled, self._open.board.record(name), disabled)
        return self.get_pool(name)

    def rename_pool(self, old: str, new: str) -> list[Pool]:
        """Follow a section that was renamed, or that got a host. Returns its pools."""
        core = self._open
        old, new = (inputs.text("a pool", name).partition("#")[0] for name in (old, new))
        if new not in core.config.backends:
            raise InvalidRequest(f"the configuration has no backend {new!r}; rename the section first")
        if old in core.config.backends:
            raise Conflict(f"the configuration still has a backend {old!r}")
        core.db.write(pools.rename, old, new)
        core.reporter.refresh([new])
        return [pool for pool in self.list_pools() if pool.name.partition("#")[0] == new]

    def forget_pool(self, name: str, *, force: bool = False) -> list[str]:
        """Retire a pool that is empty or, with `force`, gone for good. Returns the ids of the volumes lost with it.

        No backend is touched. It comes back, as a new pool, only to a process that then reads its section as enabled.
        """
        core = self._open
        record = core.board.record(inputs.text("a pool", name))
        if inputs.flag("force", force) and (now := self.get_pool(name)).reason is None and now.claimed_gb:
            raise Conflict(f"{name} is not gone: it answers, and holds volumes; drain it, or forget those one by one")
        lost = core.db.write(pools.forget, record, force)
        core.reporter.start_over(record.state.backend, _still_enabled(core, record.state.backend))
        return lost

    def list_work(self) -> list[Work]:
        """Unused claims, and the operations that haven't ended."""
        return [
            Work(c.id, c.state.value, c.pool, c.tenant, units.to_gb(c.size_bytes), c.volume_id, c.expired)
            for c in self._open.db.read(claims.unfinished)
        ]

    def decision_counts(self) -> dict[str, int]:
        """This manager's passes by outcome (placed, refused, quota, retried), and how many were `rescheduled`."""
        return dict(self._open.placer.counts)

    def create_type(
        self, name: str, extra_specs: Mapping[str, str] | None = None, *, description: str | None = None
    ) -> VolumeType:
        about = inputs.optional("a description", description, inputs.MAX_VALUE_CHARS)
        kind = VolumeType(str(uuid.uuid4()), inputs.label("a type's name", name), about, _checked(extra_specs))
        self._open.db.write(catalog.create_type, kind)
        return kind

    def update_type(
        self, name: str, extra_specs: Mapping[str, str | None] | None = None, *, description: str | None = None
    ) -> VolumeType:
        """Merge in extra specs, where None removes one. Existing volumes keep the specs that they were made with."""
        reference, changes = inputs.reference("a volume type", name), inputs.pairs("extra specs", extra_specs, True)
        about = inputs.optional("a description", description, inputs.MAX_VALUE_CHARS)

        def step(tx: sa.Connection) -> VolumeType:
            kind = catalog.hold_type(tx, reference)
            merged = _checked(
                {key: value for key, value in {**kind.extra_specs, **changes}.items() if value is not None}
            )
            kind = replace(kind, extra_specs=merged, description=kind.description if description is None else about)
            catalog.edit_type(tx, kind.id, {"extra_specs": merged, "description": kind.description})
            return kind

        return self._open.db.write(step)

    def get_type(self, name: str) -> VolumeType:
        """By name or id."""
        return self._open.db.read(catalog.get_type, inputs.reference("a volume type", name))

    def list_types(self) -> list[VolumeType]:
        return self._open.db.read(catalog.list_types)

    def delete_type(self, name: str) -> None:
        self._require_open()
        self._reconciler.release_expired()
        self._open.db.write(catalog.delete_type, inputs.reference("a volume type", name))

    def set_quota(self, tenant: str, *, gb: float | None = None, volumes: int | None = None) -> Quota:
        """None leaves a limit as it is, and -1 lifts it. One below present use only stops growth."""
        limits: dict[Resource, int | None] = {}
        if gb is not None:
            size = units.exact(gb)
            if size is None or not (size == UNLIMITED or 0 <= size * units.GIB <= units.MAX_POOL_BYTES):
                raise InvalidRequest(f"a quota must be a number of GB from 0 up, or -1 for none, not {gb!r:.40}")
            limits[Resource.TENANT_SPACE] = (
                None if size == UNLIMITED else units.round_up(int(size * units.GIB), units.MIB)
            )
        if volumes is not None:
            count = inputs.whole("a quota of volumes", volumes, UNLIMITED, 10**12)
            limits[Resource.TENANT_COUNT] = None if count == UNLIMITED else count
        return self._open.db.write(budgets.set_quota, inputs.tenant(tenant), limits)

    def get_quota(self, tenant: str) -> Quota:
        return self._open.db.read(budgets.quota, inputs.tenant(tenant))

    def list_quotas(self) -> list[Quota]:
        """Of every tenant that has a limit or has ever claimed."""
        return self._open.db.read(budgets.quotas)


def _still_enabled(core: Core, backend: str) -> Moment | None:
    """The present, if the file still has the backend's section as this manager read it."""
    if own := core.config.backends.get(backend):
        with suppress(ConfigError):
            again = configuration.load(core.config.path)
            if backend in again.backends and dict(again.backends[backend].conf) == dict(own.conf):
                return core.db.read(order.moment, again.read_uptime_us)
    return None


def _checked(given: Mapping[str, str] | None) -> dict[str, str]:
    values = inputs.pairs("extra specs", given)
    specs.check(values)
    return values
