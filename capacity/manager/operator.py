"""The manager's calls for pools, volume types and quotas."""

import uuid
from collections.abc import Mapping
from dataclasses import replace

import sqlalchemy as sa

from capacity import units
from capacity.core import Core
from capacity.errors import Conflict, InvalidRequest
from capacity.ledger import budgets, catalog, claims, pools
from capacity.manager import inputs
from capacity.model import Pool, Quota, Resource, VolumeType, Work
from capacity.recovery import Reconciler
from capacity.scheduler import extra_specs as specs

#: As a quota, no limit.
UNLIMITED = -1


class OperatorCalls:
    _core: Core
    _reconciler: Reconciler

    def list_pools(self, *, wait: bool = True) -> list[Pool]:
        """Without `wait`, reports that are due or under way are not waited for: it suits background mode."""
        if wait:
            self._core.reporter.ensure_fresh()
            self._core.reporter.catch_up()
        else:
            self._core.reporter.ensure_contact()
        self._reconciler.release_expired()
        return self._core.board.describe()

    def get_pool(self, name: str) -> Pool:
        found = next((pool for pool in self.list_pools() if pool.name == name), None)
        if found is None:
            raise self._core.board.not_found(inputs.text("a pool", name))
        return found

    def refresh(self, pool: str | None = None) -> list[Pool]:
        """Ask every backend, or that pool's, for a report now."""
        board = self._core.board
        if pool is not None:
            board.sync()
            if pool not in board.states:
                self.get_pool(pool)
        self._core.reporter.refresh(None if pool is None else [board.states[pool].backend])
        return self.list_pools()

    def disable_pool(self, name: str) -> Pool:
        """Close it to new claims and to growth. Its volumes stay, and can be deleted or moved out."""
        return self._set_disabled(name, True)

    def enable_pool(self, name: str) -> Pool:
        return self._set_disabled(name, False)

    def _set_disabled(self, name: str, disabled: bool) -> Pool:
        self._core.reporter.ensure_fresh()
        self._core.db.write(pools.set_disabled, self._core.board.record(inputs.text("a pool", name)), disabled)
        return self.get_pool(name)

    def rename_pool(self, old: str, new: str) -> list[Pool]:
        """Follow a section that was renamed, or that got a host. Returns its pools."""
        core = self._core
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

        No backend is touched. If its section is still enabled, it comes back as a new pool.
        """
        core = self._core
        record = core.board.record(inputs.text("a pool", name))
        if force and (now := self.get_pool(name)).reason is None and now.claimed_gb:
            raise Conflict(f"{name} is not gone: it answers, and holds volumes; drain it, or forget those one by one")
        lost = core.db.write(pools.forget, record, force)
        core.reporter.start_over(record.state.backend)
        return lost

    def list_work(self) -> list[Work]:
        """Unused claims, and the operations that haven't ended."""
        return [
            Work(c.id, c.state.value, c.pool, c.tenant, units.to_gb(c.size_bytes), c.volume_id, c.expired)
            for c in self._core.db.read(claims.unfinished)
        ]

    def decision_counts(self) -> dict[str, int]:
        """This manager's passes by outcome (placed, refused, quota, retried), and how many were `rescheduled`."""
        return dict(self._core.placer.counts)

    def create_type(
        self, name: str, extra_specs: Mapping[str, str] | None = None, *, description: str | None = None
    ) -> VolumeType:
        about = inputs.optional("a description", description, inputs.MAX_VALUE_CHARS)
        kind = VolumeType(str(uuid.uuid4()), inputs.label("a type's name", name), about, _checked(extra_specs))
        self._core.db.write(catalog.create_type, kind)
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

        return self._core.db.write(step)

    def get_type(self, name: str) -> VolumeType:
        """By name or id."""
        return self._core.db.read(catalog.get_type, inputs.reference("a volume type", name))

    def list_types(self) -> list[VolumeType]:
        return self._core.db.read(catalog.list_types)

    def delete_type(self, name: str) -> None:
        self._core.db.write(catalog.delete_type, inputs.reference("a volume type", name))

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
        return self._core.db.write(budgets.set_quota, inputs.tenant(tenant), limits)

    def get_quota(self, tenant: str) -> Quota:
        return self._core.db.read(budgets.quota, inputs.tenant(tenant))

    def list_quotas(self) -> list[Quota]:
        """Of every tenant that has a limit or has ever claimed."""
        return self._core.db.read(budgets.quotas)


def _checked(given: Mapping[str, str] | None) -> dict[str, str]:
    values = inputs.pairs("extra specs", given)
    specs.check(values)
    return values
