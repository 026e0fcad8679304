"""Volume records: reading, locking and setting them."""

import functools
import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import sqlalchemy as sa

from capacity import actors
from capacity.errors import Conflict, NotFound, VolumeInUse
from capacity.ledger.claims import ClaimRow, Owner
from capacity.ledger.clock import NOW, to_datetime, to_us
from capacity.ledger.database import Row
from capacity.ledger.prepared import Prepared
from capacity.ledger.schema import attachments, claims, pools, volumes, written
from capacity.model import Snapshot, Status, Volume
from capacity.model.states import Operation
from capacity.model.volume import PARTICIPLES, STATUS_DURING
from capacity.scheduler import extra_specs

_MAX_CAUSES = 20

_JOINED = volumes.outerjoin(claims, volumes.c.claim_id == claims.c.id).outerjoin(pools, claims.c.pool_id == pools.c.id)
_JOINED = _JOINED.outerjoin(written, written.c.claim_id == volumes.c.claim_id)
_ITS_ATTACHMENTS = attachments.c.volume_id == volumes.c.id
# SQLAlchemy would write a plain "," into the statement anew on every call.
_COMMA: Any = sa.literal_column("','")
# In the volume's own statement, so that its operation and its holders are read at one moment.
_HOLDERS = sa.select(sa.func.aggregate_strings(attachments.c.holder, _COMMA)).where(_ITS_ATTACHMENTS).scalar_subquery()
_SELECT = sa.select(
    volumes,
    pools.c.name.label("pool"),
    claims.c.backend_name,
    claims.c.location,
    _HOLDERS.label("holders"),
    NOW.label("now_us"),
    written.c.written_bytes,
    written.c.written_us,
).select_from(_JOINED)
_BY_ID = _SELECT.where(volumes.c.id == sa.bindparam("volume"))
_EXISTS = Prepared(sa.select(volumes.c.id).where(volumes.c.id == sa.bindparam("volume")))
_INSERT = sa.insert(volumes).values(created_us=NOW, updated_us=NOW, lease_until_us=NOW + sa.bindparam("lease_us"))
_DELETE = sa.delete(volumes).where(volumes.c.id == sa.bindparam("volume"))
_DETACH_ALL = sa.delete(attachments).where(attachments.c.volume_id == sa.bindparam("volume"))
_SNAPSHOTS_OF = _SELECT.where(volumes.c.parent_id == sa.bindparam("volume")).order_by(volumes.c.created_us)
_WITHOUT_CLAIM = _SELECT.where(
    volumes.c.operation.in_([Operation.CREATE, Operation.DELETE]), volumes.c.claim_id.is_(None)
)


class Among(Enum):
    """Which records a lookup sees: whether snapshots, and whether those in the trash. None is either."""

    VOLUMES = False, False
    SNAPSHOTS = True, False
    TRASH = False, True
    ALL = None, None

    def has(self, volume: Volume) -> bool:
        return self is Among.ALL or self.value == (isinstance(volume, Snapshot), volume.trashed_at is not None)

    @property
    def conditions(self) -> list[sa.ColumnElement[bool]]:
        # Written so that no database searches by these two indexes for what nearly every row has.
        columns = zip((volumes.c.parent_id, volumes.c.trashed_us), self.value, strict=True)
        return [c.is_not(None) if want else sa.func.coalesce(c, c).is_(None) for c, want in columns if want is not None]


class AlreadyExists(Exception):
    """Another request with the same volume id came first."""


class NewVolume(NamedTuple):
    id: str
    name: str | None = None
    description: str | None = None
    metadata: Mapping[str, str] = {}
    fingerprint: str | None = None
    #: Of a snapshot: its volume.
    parent_id: str | None = None


class VolumeRow(NamedTuple):
    """A volume with what only the core needs of it."""

    volume: Volume
    operation: Operation | None
    #: The claim of its copy on record.
    claim_id: str | None
    spec: Mapping[str, Any]
    fingerprint: str | None
    #: The owner of its create, and whether that owner's lease has run out.
    owner: str | None
    expired: bool
    #: Who asked for its last operation.
    actor: str | None = None

    @property
    def between_attempts(self) -> bool:
        """Whether it has no claim while someone is at work on it."""
        return self.claim_id is None and self.operation is not None and not self.expired


def insert(tx: sa.Connection, volume: NewVolume, claim: ClaimRow, zone: str | None, owner: Owner | None) -> None:
    """Record a volume on its first claim: one that `owner` is creating or, with none, one that exists."""
    if _EXISTS.rows(tx, {"volume": volume.id}):
        raise AlreadyExists
    values: dict[str, Any] = volume._asdict() | {
        "tenant": claim.tenant,
        "operation": Operation.CREATE if owner else None,
        "size_bytes": claim.size_bytes,
        "claim_id": claim.id,
        "volume_type": claim.spec.get("volume_type"),
        "availability_zone": zone,
        "causes": [],
        "spec": claim.spec,
        "owner": owner and owner.token,
        "actor": actors.current(),
        "created_by": actors.current(),
        "lease_us": to_us(owner.lease_s) if owner else 0,
    }
    tx.execute(_INSERT, values)


def change(tx: sa.Connection, volume_id: str | None, expect: Mapping[str, Any], **values: Any) -> bool:
    """Set columns if others are as expected, and say whether they were. If so, the row is locked until the commit."""
    if values.get("operation"):
        values.setdefault("actor", actors.current())
    statement = _change(tuple((column, value is None) for column, value in expect.items()))
    match = {f"was_{column}": value for column, value in expect.items() if value is not None}
    return bool(tx.execute(statement, {"volume": volume_id, **match, **values}).rowcount)


@functools.cache
def _change(expected: tuple[tuple[str, bool], ...]) -> sa.Update:
    conditions = (
        volumes.c[column].is_(None) if null else volumes.c[column] == sa.bindparam(f"was_{column}")
        for column, null in expected
    )
    return sa.update(volumes).where(volumes.c.id == sa.bindparam("volume"), *conditions).values(updated_us=NOW)


def lock(tx: sa.Connection, volume_id: str, tenant: str | None = None) -> VolumeRow:
    """Read a volume, and keep others from changing it or its attachments until the commit.

    Give the `tenant` that it had when it was looked up, since a transfer may have come in between.
    """
    change(tx, volume_id, {})
    if tenant not in (None, (row := require(tx, volume_id)).volume.tenant):
        raise not_found(volume_id)
    return row


def require(tx: sa.Connection, volume_id: str) -> VolumeRow:
    if (row := get(tx, volume_id)) is None:
        raise not_found(volume_id)
    return row


def remove(tx: sa.Connection, volume_id: str) -> None:
    tx.execute(_DELETE, {"volume": volume_id})
    tx.execute(_DETACH_ALL, {"volume": volume_id})


def with_cause(volume: Volume, cause: str) -> list[str]:
    return [*volume.causes, cause[:2000]][-_MAX_CAUSES:]


def not_found(reference: str, among: Among = Among.VOLUMES) -> NotFound:
    noun = "snapshot" if among is Among.SNAPSHOTS else "volume"
    return NotFound(f"there is no {noun} {reference!r:.300}{' in the trash' if among is Among.TRASH else ''}")


def busy(volume: Volume, verb: str) -> Conflict:
    text = f"{volume.noun} {volume.id} can't be {verb} while its status is {volume.status}"
    hint = (
        "; if that lasts, see `capacity move list` and `capacity reconcile`" if volume.status is Status.MOVING else ""
    )
    return Conflict(text + hint, public=text)


def require_unprotected(volume: Volume, verb: str) -> None:
    if volume.protected:
        raise Conflict(f"volume {volume.id} is protected, so it can't be {verb}")


def require_detached(volume: Volume, verb: str) -> None:
    if volume.attachments:
        text = f"volume {volume.id} can't be {verb} while it is attached to {', '.join(volume.attachments)}"
        raise VolumeInUse(text, public=text)


def require_not_offered(volume: Volume, verb: str) -> None:
    if volume.status is Status.AWAITING_TRANSFER:
        raise busy(volume, verb)


def require_idle(volume: Volume, operation: Operation) -> None:
    """Raise unless that operation can begin. Only an extend or a live move can while the volume is attached."""
    if operation not in (Operation.EXTEND, Operation.LIVE_MOVE):
        require_detached(volume, PARTICIPLES[operation])
    if volume.status not in (Status.AVAILABLE, Status.IN_USE):
        raise busy(volume, PARTICIPLES[operation])
    if operation is Operation.LIVE_MOVE and len(volume.attachments) > 1:
        holders = ", ".join(volume.attachments)
        text = f"volume {volume.id} can't be moved while it has several holders ({holders}); detach all but one"
        raise VolumeInUse(text, public=text)


def require_usable(row: VolumeRow, verb: str) -> None:
    """Raise unless a guest could use it now."""
    if row.claim_id is None or row.operation not in (None, Operation.EXTEND) or row.volume.trashed_at:
        raise busy(row.volume, verb)
    require_not_offered(row.volume, verb)


def get(tx: sa.Connection, volume_id: str) -> VolumeRow | None:
    row = tx.execute(_BY_ID, {"volume": volume_id}).first()
    return None if row is None else volume_row(row)


def find(
    tx: sa.Connection,
    reference: str,
    tenant: str | None,
    by_name: bool = True,
    among: Among = Among.VOLUMES,
    parent_id: str | None = None,
) -> VolumeRow:
    """By id, or else by name. With `parent_id`, a name is that of one of this volume's snapshots."""
    if (row := get(tx, reference.lower())) and tenant in (None, row.volume.tenant):
        if among.has(row.volume):
            return row
        if among is Among.VOLUMES and Among.TRASH.has(row.volume):
            raise NotFound(f"volume {row.volume.id} was deleted, and is in the trash")
    if not by_name:
        raise not_found(reference, among)
    query = matching(
        Among.VOLUMES if among is Among.ALL else among, tenant=tenant, name=reference, parent_id=parent_id
    ).limit(10)
    named = [volume_row(row) for row in tx.execute(query) if row.name == reference]
    if not named and parent_id:
        raise NotFound(f"volume {parent_id} has no snapshot {reference!r:.300}")
    if not named:
        raise not_found(reference, among)
    if len(named) > 1:
        ids = ", ".join(row.volume.id for row in named)
        raise Conflict(f"several {named[0].volume.noun}s are named {reference!r}; give an id: {ids}")
    return named[0]


def snapshots_of(tx: sa.Connection, volume_id: str) -> list[VolumeRow]:
    """Oldest first."""
    return [volume_row(row) for row in tx.execute(_SNAPSHOTS_OF, {"volume": volume_id})]


def stalled(tx: sa.Connection) -> list[VolumeRow]:
    """Volumes that are being created or deleted, but have no claim and no live owner to see it through."""
    return [row for row in map(volume_row, tx.execute(_WITHOUT_CLAIM)) if row.expired]


def placed(tx: sa.Connection) -> Sequence[Row]:
    """For a plan, each volume's id, pool, size, tenant, written bytes, spec, and what but a holder makes it stay."""
    columns = (volumes.c.id, pools.c.name, volumes.c.size_bytes, volumes.c.tenant, written.c.written_bytes)
    others = volumes.alias()
    parents = sa.select(others.c.parent_id).where(others.c.parent_id.is_not(None), others.c.claim_id.is_not(None))
    stays = sa.case(
        (volumes.c.trashed_us.is_not(None), "in the trash"),
        *((volumes.c.operation == operation, status.value) for operation, status in STATUS_DURING.items()),
        (volumes.c.transfer_id.is_not(None), "awaiting a transfer"),
        (volumes.c.id.in_(parents), "has snapshots"),
    )
    query = sa.select(*columns, sa.type_coerce(volumes.c.spec, sa.Text), stays).select_from(_JOINED)
    return tx.execute(query.where(pools.c.name.is_not(None), volumes.c.parent_id.is_(None))).all()


def by_ids(tx: sa.Connection, volume_ids: Sequence[str]) -> list[Volume]:
    """At most a page of them, in that order."""
    found = {row.id: volume_row(row).volume for row in tx.execute(_SELECT.where(volumes.c.id.in_(volume_ids)))}
    return [found[each] for each in volume_ids if each in found]


def matching(among: Among, **equal: object) -> sa.Select[Any]:
    wanted = (volumes.c[column] == value for column, value in equal.items() if value is not None)
    return _SELECT.where(*among.conditions, *wanted)


def volume_row(row: Row) -> VolumeRow:
    operation = Operation(row.operation) if row.operation else None
    holders = tuple(sorted(json.loads(f"[{row.holders}]"))) if row.holders else ()
    volume = (functools.partial(Snapshot, volume_id=row.parent_id) if row.parent_id else Volume)(
        id=row.id,
        name=row.name,
        tenant=row.tenant,
        size_bytes=row.size_bytes,
        status=Status.of(
            operation, row.claim_id is not None, holders, row.trashed_us is not None, bool(row.transfer_id)
        ),
        pool=row.pool,
        backend_name=row.backend_name,
        location=row.location,
        volume_type=row.volume_type,
        availability_zone=row.availability_zone,
        description=row.description,
        metadata=row.metadata,
        attachments=holders,
        causes=tuple(row.causes),
        created_at=to_datetime(row.created_us),
        updated_at=to_datetime(row.updated_us),
        protected=row.protected,
        snapshot_id=row.spec.get("snapshot"),
        source_volume_id=row.spec.get("source_volume"),
        trashed_at=None if row.trashed_us is None else to_datetime(row.trashed_us),
        written_bytes=row.written_bytes,
        measured_at=None if row.written_us is None else to_datetime(row.written_us),
        bootable=row.bootable,
        readonly=row.readonly,
        multiattach=extra_specs.allows_multiattach(row.spec.get("extra_specs", {})),
        created_by=row.created_by,
        moved_at=None if row.moved_us is None else to_datetime(row.moved_us),
    )
    expired = row.lease_until_us < row.now_us
    return VolumeRow(volume, operation, row.claim_id, row.spec, row.fingerprint, row.owner, expired, row.actor)
