"""`VolumeManager`. Each call checks its arguments, and hands them to one operation or one step of the ledger."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, Unpack

from capacity import actors, units
from capacity import config as configuration
from capacity.backends import agent_status
from capacity.collectors.base import Upkeep
from capacity.collectors.runner import Collectors
from capacity.errors import ConfigError, Conflict, InvalidRequest
from capacity.flows.common.targets import MoveOptions, Wanted
from capacity.flows.handover import Ending
from capacity.ledger import (
    affinity,
    agents,
    claims,
    edits,
    events,
    live_moves,
    view,
    volume_pages,
)
from capacity.ledger.database import LedgerMigrated
from capacity.ledger.lifecycle import Deletion
from capacity.ledger.volumes import Among
from capacity.manager import inputs
from capacity.manager.attachments import Attachments
from capacity.manager.catalog import Catalog
from capacity.manager.inputs import CreateKeywords, PlacementKeywords, WindowKeywords
from capacity.manager.snapshots import Snapshots
from capacity.manager.transfers import Transfers
from capacity.manager.wiring import Operations
from capacity.model import (
    Adoption,
    Affinities,
    Agent,
    Claim,
    Event,
    Explanation,
    Finding,
    Forecast,
    Move,
    MoveResult,
    Pool,
    Repair,
    Sample,
    Status,
    Volume,
    Work,
    checks,
)
from capacity.model.states import Operation
from capacity.pools.copier import Progress
from capacity.rebalance.values import Plan, Settings


class VolumeManager(Snapshots, Attachments, Transfers, Catalog):
    """Thread-safe. A volume is named by its id, its name or its record. With `tenant=`, only that tenant's exist."""

    def __init__(self, config: configuration.Config, *, background: bool = False, threads: int | None = None) -> None:
        if not isinstance(config, configuration.Config):
            raise TypeError("to open a configuration file, call VolumeManager.from_config(path)")
        self.config = config
        checks.flag("background", background)
        Collectors.check_config(config)
        self._opened = parts = Operations(
            config, None if threads is None else checks.whole("threads", threads, 1, 10**6)
        )
        self._closed = False
        self.shares = parts.shares
        #: Every host's, with `list` and `show`.
        self.decisions = parts.decisions
        self.browser = parts.browser
        self._collectors = Collectors(
            config, Upkeep(parts.pools.keep_up, parts.reconciler.start, parts.written.measure_due)
        )
        if background:
            self._collectors.start()

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | None = None, *, background: bool = False, threads: int | None = None
    ) -> Self:
        """With `background`, the collectors run: reports, `reconcile` and any measurements.

        `threads` is how many threads call it, in a server. One backend can then hold only a share of them.
        """
        return cls(configuration.load(path), background=background, threads=threads)

    def close(self) -> None:
        """Take the reports that are still pending, and let go of everything. Any later call is a `Conflict`."""
        self._collectors.close()
        self._closed = True
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def acting_as(self, user: str) -> AbstractContextManager[None]:
        """Within the block, the volumes' histories name this user for what this thread or task asks."""
        return actors.acting_as(checks.label("a user", user))

    def create_volume(
        self,
        size_gb: float | None = None,
        name: str | None = None,
        *,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
        volume_id: str | uuid.UUID | None = None,
        claim: Claim | str | None = None,
        progress: Progress | None = None,
        **keywords: Unpack[CreateKeywords],
    ) -> Volume:
        """The same request with the same `volume_id` gives the same volume, or tries again if that is in error.

        With a `snapshot`, `source_volume` or `image`, it has that one's data, and by default its size.
        """
        create, given = self._parts.create, inputs.arguments(size_gb, keywords, CreateKeywords.__optional_keys__)
        new = inputs.new_volume(name, description, metadata)._replace(id=inputs.new_id(volume_id))
        claim_id = None if claim is None else checks.reference("a claim", claim)
        return create.run(given, new, claim_id, volume_id is not None, inputs.checked_progress(progress))

    def create_volumes(
        self,
        volumes: Sequence[Mapping[str, Any]],
        *,
        progress: Progress | None = None,
        **keywords: Unpack[CreateKeywords],
    ) -> list[Volume]:
        """All of them, or none. Each has `create_volume`'s arguments by name; with their ids, it can be repeated."""
        return self._parts.create_set.run(inputs.members(volumes, keywords), inputs.checked_progress(progress))

    def claim(
        self,
        size_gb: float | Sequence[float | Mapping[str, Any]],
        count: int = 1,
        **placement: Unpack[PlacementKeywords],
    ) -> list[Claim]:
        """Hold space for a lease: all that is asked, or none.

        Unlike requests are a list of sizes, or of mappings with `size_gb` and keywords of their own.
        """
        return self._parts.claims.take(inputs.batch(size_gb, count, placement))

    def renew(self, claim: Claim | str, *, tenant: str | None = None) -> Claim:
        """Give an unused claim a whole lease from now."""
        return self._parts.claims.renew(checks.reference("a claim", claim), checks.scope(tenant))

    def release(self, claim: Claim | str, *, tenant: str | None = None) -> None:
        """Give an unused claim back. One that has been used, released or has expired is left as it is."""
        self._parts.claims.release(checks.reference("a claim", claim), checks.scope(tenant))

    def explain(
        self,
        size_gb: float | None = None,
        *,
        snapshot_of: Volume | str | None = None,
        **keywords: Unpack[CreateKeywords],
    ) -> Explanation:
        """A dry run: where it would go, each pool's verdict, and what would make a refused request fit.

        It is of a create with these arguments, or with `snapshot_of`, of a snapshot of that volume.
        """
        self._parts.reconciler.release_expired()
        if snapshot_of is None:
            given = inputs.arguments(size_gb, keywords, CreateKeywords.__optional_keys__)
        else:
            given = inputs.snapshot_arguments(snapshot_of, {"size": size_gb, **keywords})
        return self._parts.placer.explain(self._parts.sources.claim_request(given))

    def get_volume(self, volume: Volume | str, *, tenant: str | None = None) -> Volume:
        return self._find(volume, tenant).volume

    def list_volumes(
        self,
        *,
        tenant: str | None = None,
        pool: str | None = None,
        status: str | None = None,
        name: str | None = None,
        metadata: Mapping[str, str] | None = None,
        holder: str | None = None,
        availability_zone: str | None = None,
        bootable: bool | None = None,
        **window: Unpack[WindowKeywords],
    ) -> list[Volume]:
        """Oldest first. `metadata` keeps those that have all of its pairs.

        Those in the trash are listed only with `status="trashed"`.
        """
        return self._parts.db.read(
            volume_pages.page,
            inputs.window(window),
            checks.pairs("metadata", metadata),
            Among.TRASH if status == Status.TRASHED else Among.VOLUMES,
            **inputs.filters(tenant, status, name),
            **({} if pool is None else self._parts.lookup.pools_named(checks.text("a pool", pool))),
            holder=None if holder is None else checks.text("a holder", holder),
            availability_zone=checks.optional("an availability zone", availability_zone),
            bootable=None if bootable is None else checks.flag("bootable", bootable),
        )

    def volume_history(self, volume_id: Volume | str, *, tenant: str | None = None) -> list[Event]:
        """Oldest first, also of one that has gone. It takes a name too."""
        reference = checks.reference("a volume", volume_id)
        return self._parts.db.read(events.of_volume, reference, checks.scope(tenant), isinstance(volume_id, str))

    def measure_volume(
        self, volume: Volume | str, *, tenant: str | None = None, timeout_s: float | None = None
    ) -> Volume:
        """Ask its backend how much is written, if it is on a thin pool. Returns it with `written_gb`."""
        if timeout_s is not None and not 0 < (units.exact(timeout_s) or 0) <= 86400:
            raise InvalidRequest(f"a timeout must be above 0 and at most 86400 seconds, not {timeout_s!r:.40}")
        if (found := self.get_volume(volume, tenant=tenant)).pool:
            self._parts.written.measure_one(found.pool, str(found.backend_name), timeout_s and float(timeout_s))
        return self.get_volume(found)

    def measure_volumes(self, pool: str | None = None) -> dict[str, str]:
        """The same for all on that pool, or on every one that is up. Returns, by pool, why it failed."""
        return self._parts.written.measure(None if pool is None else [self.get_pool(pool).name])

    def update_volume(
        self,
        volume: Volume | str,
        *,
        name: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, str | None] | None = None,
        protected: bool | None = None,
        bootable: bool | None = None,
        readonly: bool | None = None,
        tenant: str | None = None,
    ) -> Volume:
        """Empty text clears the name or description. `metadata` is merged in, and None there removes a key."""
        values = inputs.edits(name, description)
        flags = {"protected": protected, "bootable": bootable, "readonly": readonly}
        values |= {word: checks.flag(word, value) for word, value in flags.items() if value is not None}
        changes = checks.pairs("metadata", metadata, removals=True)
        return self._parts.db.write(edits.edit, self._find(volume, tenant).volume, values, changes)

    def extend_volume(self, volume: Volume | str, size_gb: float, *, tenant: str | None = None) -> Volume:
        """Grow it to this size, where it is. Only the growth is claimed."""
        size_bytes = units.volume_bytes(size_gb)
        return self._parts.extend.run(self._find_unblocked(volume, tenant), size_bytes)

    def retype_volume(
        self,
        volume: Volume | str,
        volume_type: str,
        *,
        move: bool = True,
        tenant: str | None = None,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> Volume:
        """Give it another type: where it is if its pool suits that type, and otherwise by a `move`."""
        options = self._move_options(assume_idle, rate_limit_mb, progress)
        reference = checks.reference("a volume type", volume_type)
        return self._parts.retype.run(
            self._find_unblocked(volume, tenant), reference, options, checks.flag("move", move)
        )

    def delete_volume(self, volume: Volume | str, *, cascade: bool = False, tenant: str | None = None) -> None:
        """With `cascade`, its snapshots too. Where `delete_retention` is set, all of them go to the trash."""
        asked = Deletion(checks.flag("cascade", cascade), checks.scope(tenant))
        self._parts.trash.delete(self._find_unblocked(volume, tenant), asked)

    def undelete_volume(self, volume: Volume | str, *, tenant: str | None = None) -> Volume:
        """Take it out of the trash, with its snapshots, if the quota has room."""
        row = self._find(volume, tenant, Among.TRASH)
        if row.operation is Operation.TRASH and self._parts.reconciler.unblock(row.volume.id):
            return self._find(row.volume, tenant).volume
        return self._parts.trash.undelete(row)

    def purge_volume(self, volume: Volume | str, *, tenant: str | None = None) -> Volume:
        """Delete one that is in the trash for good, with its snapshots. Returns its last record."""
        self._parts.trash.purge(row := self._find_unblocked(volume, tenant, Among.TRASH))
        return row.volume

    def get_affinity(self, volume: Volume | str, *, tenant: str | None = None) -> Affinities:
        """Its `same_pool_as` and `different_pool_from` rules, whichever volume of each pair asked for them."""
        return self._parts.db.read(affinity.of_volume, self._find(volume, tenant).volume.id)

    def remove_affinity(
        self, volume: Volume | str, other: Volume | str | None = None, *, tenant: str | None = None
    ) -> Affinities:
        """Its rule with that other volume, or all its rules. Returns those that are left."""
        own = self._find(volume, tenant).volume
        other_id = None if other is None else self._find(other, own.tenant, Among.ALL).volume.id
        return self._parts.db.write(affinity.remove, own.id, other_id)

    def adopt_volume(
        self,
        pool: str,
        backend_name: str,
        *,
        name: str | None = None,
        tenant: str | None = None,
        volume_type: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
        snapshots: bool = True,
    ) -> Volume:
        """Take a volume that is on a backend onto the books, with the id and tenant in its tags if it has any.

        That id may stand for its name. Without `snapshots`, what turns out to be one is refused.
        One that is on record, but was moved, resized or retagged without this ledger, is put right and stays itself.
        """
        where = checks.text("a pool", pool), checks.text("the name on the backend", backend_name)
        kind = checks.optional("a volume type", volume_type)
        new = inputs.new_volume(name, description, metadata)
        return self._parts.adopt.one(*where, new, checks.scope(tenant), kind, checks.flag("snapshots", snapshots))

    def adopt_all(self, pool: str, *, tenant: str | None = None, volume_type: str | None = None) -> list[Adoption]:
        kind = checks.optional("a volume type", volume_type)
        return self._parts.adopt.all(checks.text("a pool", pool), checks.scope(tenant), kind)

    def keep_copy(
        self, volume: Volume | str, pool: str, backend_name: str, *, tenant: str | None = None, force: bool = False
    ) -> Volume:
        """Where `audit` finds several copies of a volume: make this one the volume, and delete the others."""
        where = checks.text("a pool", pool), checks.text("the name on the backend", backend_name)
        return self._parts.keep.run(self._find(volume, tenant, Among.ALL), *where, checks.flag("force", force))

    def forget_volume(self, volume: Volume | str, *, tenant: str | None = None, force: bool = False) -> Volume:
        """Take it off the books, with its snapshots. It stays on its backend, where it counts as someone else's.

        Use `force` only if you know that no unanswered delete or revert of it can still land. Returns its last record.
        """
        checks.flag("force", force)
        self._parts.forget.run(row := self._find_unblocked(volume, tenant, Among.ALL), force)
        return row.volume

    def move_volume(
        self,
        volume: Volume | str,
        pool: str | None = None,
        *,
        tenant: str | None = None,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> Volume:
        """Copy it to that pool, or the best other one, and switch over. The hypervisor mirrors one that is attached.

        Where its driver can't tell whether a detached one is open, it moves only with `assume_idle`.
        """
        options = self._move_options(assume_idle, rate_limit_mb, progress)
        return self._parts.mover.one(self._wanted(volume, pool, tenant)._replace(options=options))

    def begin_move(
        self, volume: Volume | str, pool: str | None = None, *, tenant: str | None = None, split: bool = False
    ) -> Move:
        """Make an empty target for the caller to mirror onto. Only `commit_move` or `abort_move` ends it.

        With `split`, it may go ahead of the volumes that it must share a pool with, for the caller to move next.
        """
        return self._parts.handover.begin(self._wanted(volume, pool, tenant), checks.flag("split", split))

    def commit_move(
        self, move: Move | str, *, tenant: str | None = None, assume_idle: bool = False, force: bool = False
    ) -> Volume:
        """Make the target the volume, and delete the source, which must be closed. It can be repeated.

        `force` goes on where the target seems to lack the data, and keeps a source that can't be checked.
        """
        how = Ending(checks.flag("assume_idle", assume_idle), checks.flag("force", force))
        return self._parts.handover.commit(checks.reference("a move", move), checks.scope(tenant), how)

    def abort_move(
        self, move: Move | str, *, tenant: str | None = None, assume_idle: bool = False, force: bool = False
    ) -> None:
        """Delete the target, which must be closed. It can be repeated. `force` leaves one that can't be checked."""
        how = Ending(checks.flag("assume_idle", assume_idle), checks.flag("force", force))
        self._parts.handover.abort(checks.reference("a move", move), checks.scope(tenant), how)

    def list_moves(self, *, tenant: str | None = None) -> list[Move]:
        """Those that wait for a commit or an abort, oldest first."""
        return self._parts.db.read(live_moves.waiting, checks.scope(tenant))

    def drain_pool(
        self,
        pool: str,
        *,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> list[MoveResult]:
        """Disable a pool, and move out all that can move."""
        options = self._move_options(assume_idle, rate_limit_mb, progress)
        return self._parts.rebalance.drain(checks.text("a pool", pool), options)

    def plan_rebalance(self, *, max_moves: int | None = None, max_gb: float | None = None) -> Plan:
        """The moves that would even the pools out. Nothing moves."""
        settings = Settings.from_conf(self.config.conf.rebalance)
        return self._parts.planning.plan(self._collectors.loads(settings.metrics), settings, max_moves, max_gb)

    def apply_plan(
        self,
        plan: Plan,
        *,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> list[MoveResult]:
        """Make each move that still holds. It can be interrupted, and run again."""
        return self._parts.rebalance.apply(inputs.plan(plan), self._move_options(assume_idle, rate_limit_mb, progress))

    def reconcile(self) -> list[Repair]:
        """Finish the work whose lease has run out."""
        return self._parts.reconciler.run()

    def audit(self) -> list[Finding]:
        """Every disagreement between totals, claims and backends. Empty when all agree."""
        return self._parts.auditor.run()

    def list_pools(self, *, wait: bool = True) -> list[Pool]:
        """Without `wait`, reports that are due or under way are not waited for: it suits background mode."""
        return self._parts.pools.all(checks.flag("wait", wait))

    def get_pool(self, name: str) -> Pool:
        return self._parts.pools.get(checks.text("a pool", name))

    def forecast(self, pool: str | None = None, *, wait: bool = True) -> list[Forecast]:
        """When that pool, or each, will be full, soonest first. Without `wait`, it goes by what this manager knows."""
        return self._parts.pools.forecast(
            None if pool is None else checks.text("a pool", pool), checks.flag("wait", wait)
        )

    def usage_history(self, pool: str) -> list[Sample]:
        """Oldest first: a sample a day, one an hour for the last eight days, and the newest report."""
        return self._parts.history.samples(self.get_pool(pool))

    def refresh(self, pool: str | None = None) -> list[Pool]:
        """Ask every backend, or that pool's, for a report now."""
        return self._parts.pools.refresh(None if pool is None else checks.text("a pool", pool))

    def disable_pool(self, name: str) -> Pool:
        """Close it to new claims and to growth. Its volumes stay, and can be deleted or moved out."""
        return self._parts.pools.set_disabled(checks.text("a pool", name), True)

    def enable_pool(self, name: str) -> Pool:
        return self._parts.pools.set_disabled(checks.text("a pool", name), False)

    def rename_pool(self, old: str, new: str) -> list[Pool]:
        """Follow a section that was renamed, or that got a host. Returns its pools."""
        return self._parts.pools.rename(checks.text("a pool", old), checks.text("a pool", new))

    def forget_pool(self, name: str, *, force: bool = False) -> list[str]:
        """Retire a pool that is empty or, with `force`, gone for good. Returns the ids of the volumes lost with it.

        No backend is touched. It comes back, as a new pool, only to a process that then reads its section as enabled.
        """
        return self._parts.pools.forget(checks.text("a pool", name), checks.flag("force", force))

    def list_agents(self) -> list[Agent]:
        """Every agent that has run, and has not been forgotten."""
        return [agent_status.describe(each) for each in self._parts.db.read(agents.everyone)]

    def forget_agent(self, name: str) -> list[str]:
        """By its id, or all of a host's. They must have stopped, and their pools be forgotten. Returns the ids."""
        return self._parts.db.write(agents.forget, checks.text("an agent", name))

    def broker_fault(self) -> str | None:
        """Why this process can't reach the message broker, if it has one and can't."""
        fault = self._parts.registry.agents and self._parts.registry.agents.bus.fault()
        return str(fault) if fault else None

    def list_work(self) -> list[Work]:
        """Unused claims, and the operations that haven't ended."""
        return [
            Work(c.id, c.state.value, c.pool, c.tenant, units.to_gb(c.size_bytes), c.volume_id, c.expired)
            for c in self._parts.db.read(claims.unfinished)
        ]

    def decision_counts(self) -> dict[str, int]:
        """This manager's passes by outcome (placed, refused, quota, retried), and how many were `rescheduled`."""
        return dict(self._parts.placer.log.counts)

    def ping(self) -> None:
        """Raise unless the ledger answers, and is still the one that was opened."""
        self._parts.db.read(view.restores_of, self._parts.ledger_id)

    def require_compatible(self, with_agents: bool = False) -> None:
        """For a server: raise ConfigError once a call has found the ledger migrated, or agents of another version."""
        try:
            self._parts.db.require_same_version()
        except LedgerMigrated as error:
            raise ConfigError(str(error)) from None
        if with_agents and self.config.conf.transport_url:
            agent_status.require_same_protocol(self._parts.db.read(agents.everyone))

    @property
    def _parts(self) -> Operations:
        if self._closed:
            raise Conflict("the manager is closed")
        return self._opened

    def _wanted(self, volume: Volume | str, pool: str | None, tenant: str | None) -> Wanted:
        target = None if pool is None else checks.text("a pool", pool)
        return Wanted(self._find_unblocked(volume, tenant), target, by_hand=pool is not None)

    def _move_options(self, assume_idle: bool, rate_limit_mb: float | None, progress: Progress | None) -> MoveOptions:
        options = inputs.move_options(assume_idle, rate_limit_mb, progress)
        return options._replace(rate_limit_mb=rate_limit_mb or self.config.conf.rebalance.rate_limit_mb)
