"""The manager's calls for volumes."""

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from capacity import config as configuration
from capacity import recovery, units
from capacity.collectors.runner import Collectors
from capacity.core import Core
from capacity.errors import InvalidRequest
from capacity.ledger import holds, volumes
from capacity.ledger.volumes import NewVolume, VolumeRow
from capacity.manager import adopting, changing, inputs, keeping, moving, placing, snapshot
from capacity.manager.moving import How, Progress
from capacity.manager.operator import OperatorCalls
from capacity.manager.placing import Asked, Placement
from capacity.model import Adoption, Claim, Explanation, Finding, MoveResult, Repair, Status, Volume
from capacity.rebalance.values import Plan, Settings

_IN_MID_WORK = (Status.EXTENDING, Status.MOVING)


class VolumeManager(OperatorCalls):
    """Thread-safe. A volume is named by its id, its name or its record. With `tenant=`, only that tenant's exist."""

    def __init__(self, config: configuration.Config, *, background: bool = False, threads: int | None = None) -> None:
        if not isinstance(config, configuration.Config):
            raise TypeError("to open a configuration file, call VolumeManager.from_config(path)")
        self.config = config
        inputs.flag("background", background)
        self._collectors = Collectors(config, refresh=self.refresh, reconcile=lambda: self._reconciler.start())
        self._collectors.check(config.conf.rebalance.metrics)
        self._core = Core(config, threads=None if threads is None else inputs.whole("threads", threads, 1, 10**6))
        self.shares = self._core.shares
        self._reconciler = recovery.Reconciler(self._core)
        self._core.placer.recover = self._reconciler.before_refusal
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
        """Take the reports that are still owed, and let go of everything. Any later call is a `Conflict`."""
        self._collectors.close()
        self._closed = True
        self._reconciler.close()
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create_volume(
        self,
        size_gb: float,
        name: str | None = None,
        *,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
        volume_id: str | uuid.UUID | None = None,
        claim: Claim | str | None = None,
        **placement: Unpack[Placement],
    ) -> Volume:
        """The same request with the same `volume_id` gives the same volume, or tries again if that is in error."""
        asked = Asked.of(size_gb, placement)
        new = _new_volume(name, description, metadata)
        new = new._replace(id=str(uuid.uuid4()) if volume_id is None else inputs.volume_id(volume_id))
        claim_id = None if claim is None else inputs.reference("a claim", claim)
        return placing.create(self._open, self._reconciler, asked, new, claim_id, keyed=volume_id is not None)

    def claim(
        self, size_gb: float | Sequence[float | Mapping[str, Any]], count: int = 1, **placement: Unpack[Placement]
    ) -> list[Claim]:
        """Hold space for a lease: all that is asked, or none.

        Unlike requests are a list of sizes, or of mappings with `size_gb` and keywords of their own.
        """
        return placing.claim(self._open, size_gb, count, placement)

    def renew(self, claim: Claim | str, *, tenant: str | None = None) -> Claim:
        """Give an unused claim a whole lease from now."""
        db, claim_id = self._open.db, inputs.reference("a claim", claim)
        if (held := db.read(holds.find, claim_id, inputs.scope(tenant))) is None:
            raise holds.gone(claim_id)
        return placing.shown(held, db.write(holds.renew, claim_id, self.config.conf.claim_lease))

    def release(self, claim: Claim | str, *, tenant: str | None = None) -> None:
        """Give an unused claim back. One that has been used, released or has expired is left as it is."""
        db, claim_id = self._open.db, inputs.reference("a claim", claim)
        held = db.read(holds.find, claim_id, inputs.scope(tenant))
        if held is None and tenant is not None:
            # To a tenant, another's claim must look like one that doesn't exist, and not like a success.
            raise holds.gone(claim_id)
        if held and db.write(holds.drop, held):
            self._open.note("release", held)

    def explain(self, size_gb: float, **placement: Unpack[Placement]) -> Explanation:
        """A dry run: where it would go, each pool's verdict, and what would make a refused request fit."""
        want = placing.want_for(self._open, Asked.of(size_gb, placement))
        self._reconciler.release_expired()
        return self._open.placer.explain(want)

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
        limit: int | None = None,
        marker: str | None = None,
    ) -> list[Volume]:
        """Oldest first. `metadata` keeps those that have all of its pairs; `marker` is the last id of a page."""
        if status is not None and status not in list(Status):
            raise InvalidRequest(f"a status is one of {', '.join(Status)}, not {status!r:.40}")
        return self._open.db.read(
            volumes.page,
            inputs.pairs("metadata", metadata),
            None if limit is None else inputs.whole("a limit", limit, 1, 10**9),
            inputs.optional("a marker", marker),
            tenant=inputs.scope(tenant),
            **({} if pool is None else placing.pools_named(self._open, inputs.text("a pool", pool))),
            status=status,
            name=None if name is None else inputs.text("a name", name, may_be_empty=True),
        )

    def update_volume(
        self,
        volume: Volume | str,
        *,
        name: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, str | None] | None = None,
        tenant: str | None = None,
    ) -> Volume:
        """Empty text clears the name or description. `metadata` is merged in, and None there removes a key."""
        new = _new_volume(name, description, None)
        values = {
            field: getattr(new, field)
            for field, given in (("name", name), ("description", description))
            if given is not None
        }
        changes = inputs.pairs("metadata", metadata, removals=True)
        return self._open.db.write(volumes.edit, self._find(volume, tenant).volume.id, values, changes)

    def extend_volume(self, volume: Volume | str, size_gb: float, *, tenant: str | None = None) -> Volume:
        """Grow it to this size, where it is. Only the growth is claimed."""
        size_bytes = units.volume_bytes(size_gb)
        return changing.extend(self._open, self._reconciler, self._find_settled(volume, tenant), size_bytes)

    def delete_volume(self, volume: Volume | str, *, tenant: str | None = None) -> None:
        changing.delete(self._open, self._reconciler, self._find_settled(volume, tenant))

    def attach_volume(self, volume: Volume | str, holder: str, *, tenant: str | None = None) -> Volume:
        """Mark it as in use, so that it can't be deleted or moved until every holder has detached."""
        holder = inputs.text("a holder", holder)
        return self._open.db.write(volumes.set_holder, self._find_settled(volume, tenant).volume.id, holder, True)

    def detach_volume(self, volume: Volume | str, holder: str, *, tenant: str | None = None) -> Volume:
        holder = inputs.text("a holder", holder)
        return self._open.db.write(volumes.set_holder, self._find(volume, tenant).volume.id, holder, False)

    def connection_info(self, volume: Volume | str, *, tenant: str | None = None) -> dict[str, Any]:
        """What a libvirt disk needs. Attach first: until then, a move can make it untrue."""
        row = self._find_settled(volume, tenant)
        if row.volume.status not in (Status.AVAILABLE, Status.IN_USE, Status.EXTENDING):
            raise volumes.busy(row.volume, "connected to")
        claim = changing.claim_of(self._open, row)
        with self._open.shares.slot(claim.backend):
            backend, on_backend = self._open.reach(claim)
            backend.require("connection_info", "say how to connect")
            return dict(backend.call("connection_info", on_backend))

    def adopt_volume(
        self,
        pool: str,
        backend_name: str,
        *,
        name: str | None = None,
        tenant: str | None = None,
        volume_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Volume:
        """Take a volume that is on a backend onto the books, with the id and tenant in its tags if it has any.

        One that is on record, but was moved, resized or retagged without this ledger, is put right and stays itself.
        """
        where = inputs.text("a pool", pool), inputs.text("the name on the backend", backend_name)
        kind = inputs.optional("a volume type", volume_type)
        return adopting.adopt_one(self._open, *where, _new_volume(name, None, metadata), inputs.scope(tenant), kind)

    def adopt_all(self, pool: str, *, tenant: str | None = None, volume_type: str | None = None) -> list[Adoption]:
        kind = inputs.optional("a volume type", volume_type)
        return adopting.adopt_all(self._open, inputs.text("a pool", pool), inputs.scope(tenant), kind)

    def keep_copy(
        self, volume: Volume | str, pool: str, backend_name: str, *, tenant: str | None = None, force: bool = False
    ) -> Volume:
        """Where `audit` finds several copies of a volume: make this one the volume, and delete the others."""
        where = inputs.text("a pool", pool), inputs.text("the name on the backend", backend_name)
        return keeping.keep(
            self._open, self._reconciler, self._find(volume, tenant), *where, inputs.flag("force", force)
        )

    def forget_volume(self, volume: Volume | str, *, tenant: str | None = None, force: bool = False) -> None:
        """Take it off the books. It stays on its backend, where it counts as someone else's.

        `force` vouches that no delete of it that went unanswered can still land.
        """
        inputs.flag("force", force)
        changing.forget(self._open, self._find_settled(volume, tenant), force)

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
        """Copy it to that pool, or the best other one, verify the copy, and switch over.

        `assume_idle` vouches that nothing has it open, where its driver can't tell.
        """
        how = How.of(self._open, assume_idle, rate_limit_mb, progress)
        target = None if pool is None else inputs.text("a pool", pool)
        return moving.move(self._open, self._find_settled(volume, tenant), target, how, by_hand=pool is not None)

    def drain_pool(
        self,
        pool: str,
        *,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> list[MoveResult]:
        """Disable a pool, and move out all that can move."""
        how = How.of(self._open, assume_idle, rate_limit_mb, progress)
        return moving.drain(self._open, self._reconciler, inputs.text("a pool", pool), how)

    def plan_rebalance(self, *, max_moves: int | None = None, max_gb: float | None = None) -> Plan:
        """The moves that would even the pools out. Nothing moves."""
        from capacity.rebalance import planner

        settings = Settings.from_conf(self.config.conf.rebalance)
        taken = snapshot.take(self._open, self._collectors.loads(settings.metrics), "allocated" in settings.metrics)
        return planner.plan(taken, settings, max_moves=max_moves, max_gb=max_gb)

    def apply_plan(
        self,
        plan: Plan,
        *,
        assume_idle: bool = False,
        rate_limit_mb: float | None = None,
        progress: Progress | None = None,
    ) -> list[MoveResult]:
        """Make each move that still holds. It can be interrupted, and run again."""
        return moving.apply(
            self._open, self._reconciler, plan, How.of(self._open, assume_idle, rate_limit_mb, progress)
        )

    def reconcile(self) -> list[Repair]:
        """Finish the work whose lease has run out."""
        self._require_open()
        return self._reconciler.run()

    def audit(self) -> list[Finding]:
        """Every disagreement between totals, claims and backends. Empty when all agree."""
        return recovery.audit(self._open)

    def _find(self, volume: Volume | str, tenant: str | None) -> VolumeRow:
        # The record of a volume that has gone must not stand for one that is named after its id.
        by_name = isinstance(volume, str)
        return self._open.db.read(volumes.find, inputs.reference("a volume", volume), inputs.scope(tenant), by_name)

    def _find_settled(self, volume: Volume | str, tenant: str | None) -> VolumeRow:
        """An extend or a move that was interrupted must not stand in the way until someone runs `reconcile`."""
        row = self._find(volume, tenant)
        if row.volume.status in _IN_MID_WORK and self._reconciler.settle(row.volume.id):
            return self._find(row.volume, tenant)
        return row


def _new_volume(name: object, description: object, metadata: object) -> NewVolume:
    about = inputs.optional("a description", description, inputs.MAX_VALUE_CHARS)
    return NewVolume("", inputs.optional("a name", name), about, inputs.pairs("metadata", metadata))
