"""The ledger's tables. Times are microseconds since 1970 on the database's clock."""

import json
from typing import Any

import sqlalchemy as sa

from capacity.model.history import Reading

#: The newest migration.
VERSION = "0002"
#: The `ended_round` of a claim whose work hasn't ended: later than any round of reports.
NOT_ENDED = 1 << 62
_ENCODER = json.JSONEncoder(sort_keys=True)


def to_text(value: Any) -> str | None:
    return None if value is None else _ENCODER.encode(value)


class Json(sa.TypeDecorator[Any]):
    """JSON as ASCII text, which every database stores alike, whatever characters it holds."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> Any:
        if dialect.name != "mysql":
            return sa.Text()
        from sqlalchemy.dialects.mysql import MEDIUMTEXT

        # MySQL's TEXT ends at 64 KB.
        return MEDIUMTEXT()

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return to_text(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class Blob(sa.TypeDecorator[bytes]):
    impl = sa.LargeBinary
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> Any:
        if dialect.name != "mysql":
            return sa.LargeBinary()
        from sqlalchemy.dialects.mysql import LONGBLOB

        return LONGBLOB()


metadata = sa.MetaData()
_ID = sa.String(36)
_NAME = sa.String(255)
_WORD = sa.String(16)
_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _table(name: str, *parts: Any, **options: Any) -> sa.Table:
    # The migrations make the tables, and give them a binary collation on MySQL: tenants `a` and `A` are two there too.
    return sa.Table(name, metadata, *parts, **options)


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _number(name: str, kind: Any, default: int = 0) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=sa.text(str(default)))


# `restores` rises with each `db restore`, which tells a running process that the ids it has cached mean nothing.
ledger = _table(
    "ledger",
    sa.Column("id", _ID, primary_key=True),
    _number("restores", sa.Integer),
    sa.Column("default_quota", Json),  # limits by resource
)

# One row for each round of reports, and never none. Its times are the uptime of the machine that asked.
rounds = _table(
    "rounds",
    sa.Column("id", _SERIAL, primary_key=True),
    _required("boot_id", _ID),
    _required("began_us", sa.BigInteger),
    sa.Column("ended_us", sa.BigInteger),
)
NEWEST_ROUND = sa.select(sa.func.max(rounds.c.id)).scalar_subquery()

backends = _table(
    "backends",
    sa.Column("name", _NAME, primary_key=True),
    _required("began_us", sa.BigInteger),  # when its stored report began
    _required("fresh_until_us", sa.BigInteger),
    _required("hung", sa.Boolean),
    _number("began_round", sa.BigInteger),  # of its stored report
    _number("window_round", sa.BigInteger, 1),  # that report holds all work that ended before this round
    sa.Column("section", Json),  # the newest settings that any process has read
)

agents = _table(
    "agents",
    sa.Column("id", _ID, primary_key=True),  # a digest of its machine's name, its host and its configuration's path
    _required("process", _ID),  # new with each start
    sa.Column("queue", _ID),  # where it takes calls, if it does
    _required("host", _NAME),
    _required("machine", _NAME),
    _required("boot_id", _ID),
    sa.Column("address", _NAME),
    _required("version", _NAME),
    _required("protocol", _WORD),
    _required("backends", Json),  # by name: its driver's methods, or why it isn't served, or null until it answers
    sa.Column("broker_fault", Json),
    _required("started_us", sa.BigInteger),
    _required("beat_us", sa.BigInteger),
    _required("down_after_us", sa.BigInteger),
)

forgotten_pools = _table(
    "forgotten_pools",
    sa.Column("name", _NAME, primary_key=True),
    _required("backend", _NAME),
    _required("moment", Json),
)

stores = _table(
    "stores",
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("identity", _NAME),  # the driver's store_id
    sa.Column("total_bytes", sa.BigInteger),
    sa.Column("ceiling", Json),  # while some of its pools are not measured with the others
    sa.UniqueConstraint("identity", name="stores_identity"),
    sqlite_autoincrement=True,
)

# A store's other names. `sure` is true, or null for a name that several stores may resemble.
store_names = _table(
    "store_names",
    sa.Column("id", _SERIAL, primary_key=True),
    _required("name", _NAME),
    sa.Column("sure", sa.Boolean),
    _required("identity", _NAME),
    sa.UniqueConstraint("name", "sure", name="store_names_name"),
)

pools = _table(
    "pools",
    sa.Column("id", sa.Integer, primary_key=True),
    _required("name", _NAME),
    _required("backend", _NAME),
    _required("driver_key", _NAME),
    sa.Column("host", _NAME),
    sa.Column("identity", _NAME),  # the driver's pool_id, pinned
    _required("store_id", sa.Integer),
    _required("disabled", sa.Boolean),
    sa.Column("fault", Json),  # why it is down
    _required("generation", sa.Integer),  # rises when a claim that was worked out before would have the wrong legs
    _required("settings", Json),
    _required("capabilities", Json),
    _required("provisioned_bytes", sa.BigInteger),
    _required("allocated_bytes", sa.BigInteger),
    _required("available_bytes", sa.BigInteger),
    _required("thin", sa.Boolean),
    _required("step_bytes", sa.BigInteger),
    sa.Column("quota_bytes", sa.BigInteger),
    _required("unbacked_bytes", sa.BigInteger),
    _required("measured", sa.Boolean),
    _number("window_round", sa.BigInteger),  # while it is down: its backend's, when it last gave figures
    sa.Column("down_us", sa.BigInteger),  # while it is down: since when, and when it last gave figures
    sa.Column("figures_us", sa.BigInteger),
    _number("written_us", sa.BigInteger),  # when its volumes were last measured
    sa.UniqueConstraint("name", name="pools_name"),
    sa.UniqueConstraint("identity", name="pools_identity"),
    sa.Index("pools_backend", "backend"),
    sa.Index("pools_store", "store_id"),
    sqlite_autoincrement=True,
)

# A store's budget has store_id, a pool's has pool_id too, and a tenant's has only tenant.
budgets = _table(
    "budgets",
    sa.Column("id", sa.Integer, primary_key=True),
    _required("resource", _WORD),
    sa.Column("store_id", sa.Integer),
    sa.Column("pool_id", sa.Integer),
    sa.Column("tenant", _NAME),
    sa.Column("ceiling", sa.BigInteger),  # the limit, if any
    _required("claimed", sa.BigInteger),
    # A tenant's limit was set for it, or lifted. Any other tenant's is a copy of the default.
    sa.Column("own", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.UniqueConstraint("tenant", "resource", name="budgets_tenant"),
    sa.Index("budgets_store", "store_id"),
    sqlite_autoincrement=True,
)

claims = _table(
    "claims",
    sa.Column("id", _ID, primary_key=True),
    _required("state", _WORD),
    sa.Column("kind", _WORD, nullable=False, server_default="volume"),
    sa.Column("parent_id", _ID),  # the claim that it reads, or for a growth the one that it will be merged into
    _required("pool_id", sa.Integer),
    sa.Column("volume_id", _ID),
    _required("tenant", _NAME),
    _required("size_bytes", sa.BigInteger),
    _required("backend_name", _NAME),
    sa.Column("location", Json),
    _required("spec", Json),
    sa.Column("owner", _ID),
    _required("lease_until_us", sa.BigInteger),
    _required("ended_round", sa.BigInteger),  # the newest round when it became active, or ended
    _required("tombstone", sa.Boolean),  # a create under this name may still land
    _required("deletes", sa.Integer),  # calls that may have begun to erase it
    sa.Column("digest", sa.String(64)),  # of a move's source at the switch
    # The backend doesn't bear out that this copy may be removed, so only an operator removes it.
    sa.Column("disputed", sa.Boolean, nullable=False, server_default=sa.false()),
    _number("copy_bytes", sa.BigInteger),  # the physical space that a move claimed for it on a thin pool
    _number("sent_bytes", sa.BigInteger),  # the most of that which it may have written so far
    sa.Column("copied_round", sa.BigInteger),  # the newest round when it had written all
    _number("open_deletes", sa.Integer),  # delete calls that have not answered, and so may still land
    sa.Column("delete_ids", sa.String(128)),  # of the last deletes that were asked for, joined by dots
    # The id of its revert, or of the delete that put it in the trash, as tagged; of the set that it is made in; or of
    # the live move that has replaced it.
    sa.Column("mark", _ID),
    # Of a live move's target: the `holder` and `host` whose VM the hypervisor mirrors, or the connection `info` that
    # was handed over; and after the switch only `committed` and `checked`.
    sa.Column("mirror", Json),
    sa.Column("decision", Json),  # its policy, the best pools, and how many each filter ruled out
    sa.Index("claims_state", "state", "ended_round"),
    sa.Index("claims_volume", "volume_id"),
    sa.Index("claims_name", "pool_id", "backend_name"),
    sqlite_with_rowid=False,
)

# A volume that has no claim keeps its leg on its tenant's number of volumes under its own id.
legs = _table(
    "legs",
    sa.Column("claim_id", _ID, primary_key=True),
    sa.Column("budget_id", sa.Integer, primary_key=True, autoincrement=False),
    _required("resource", _WORD),
    _required("amount", sa.BigInteger),
    sqlite_with_rowid=False,
)

# Snapshots too: they are created, deleted, audited and adopted by the same steps.
volumes = _table(
    "volumes",
    sa.Column("id", _ID, primary_key=True),
    sa.Column("name", _NAME),
    _required("tenant", _NAME),
    sa.Column("operation", _WORD),  # what is being done to it, if anything
    _required("size_bytes", sa.BigInteger),
    sa.Column("claim_id", _ID),  # the copy on record
    sa.Column("volume_type", _NAME),
    sa.Column("availability_zone", _NAME),
    sa.Column("description", Json),
    _required("metadata", Json),
    _required("causes", Json),
    _required("spec", Json),
    sa.Column("fingerprint", sa.String(64)),  # of the request that made it
    sa.Column("owner", _ID),  # of its create, which holds no claim between two attempts
    _required("lease_until_us", sa.BigInteger),
    _required("created_us", sa.BigInteger),
    _required("updated_us", sa.BigInteger),
    sa.Column("parent_id", _ID),  # of a snapshot: its volume
    sa.Column("protected", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("trashed_us", sa.BigInteger),  # a volume's snapshots go to the trash with it
    sa.Column("retention_us", sa.BigInteger),  # as it was set then; none is for good
    sa.Column("trash_cap_bytes", sa.BigInteger),  # its tenant's quota then
    sa.Column("actor", Json),  # who asked for its last operation
    sa.Column("created_by", Json),
    sa.Column("moved_us", sa.BigInteger),
    sa.Column("bootable", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("readonly", sa.Boolean),
    sa.Column("transfer_id", _ID),  # while it is offered to another tenant
    sa.Column("transfer", Json),  # that offer's `name`, `created_us`, and the `hash` of its key
    sa.Index("volumes_transfer", "transfer_id"),
    sa.Index("volumes_parent", "parent_id"),
    sa.Index("volumes_trashed", "trashed_us"),
    sa.Index("volumes_name", "name"),
    sa.Index("volumes_operation", "operation"),
    sa.Index("volumes_tenant", "tenant", "created_us"),
    sa.Index("volumes_created", "created_us"),
    sqlite_with_rowid=False,
)

# Changed only with the volume's row locked. A holder is JSON, since MySQL would take `a` and `a ` for one text.
attachments = _table(
    "attachments",
    sa.Column("id", _ID, primary_key=True),
    _required("volume_id", _ID),
    _required("holder", Json),
    sa.Column("host", _NAME),
    sa.Column("exclusive", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("connector", Json),
    sa.Column("device", _NAME),
    sa.Index("attachments_volume", "volume_id"),
)

# A copy that may be mapped to a host: on record from before the driver's connect until after its disconnect.
# It goes by the copy's name, since an adoption gives the same copy a new claim.
connections = _table(
    "connections",
    sa.Column("id", _ID, primary_key=True),  # a digest of the next three
    _required("pool_id", sa.Integer),
    _required("backend_name", _NAME),
    _required("connector", Json),
    _required("volume_id", _ID),
    _required("state", _WORD),
    sa.Column("owner", _ID),  # whose call is under way
    _required("lease_until_us", sa.BigInteger),  # no other call is made before then
    _required("tombstone_until_us", sa.BigInteger),  # a connect may land until then
    sa.Index("connections_name", "pool_id", "backend_name"),
    sa.Index("connections_volume", "volume_id"),
)

# `subject` is a volume, or a claim that has none yet; `other` is a volume.
affinities = _table(
    "affinities",
    sa.Column("subject", _ID, primary_key=True),
    sa.Column("other", _ID, primary_key=True),
    _required("together", sa.Boolean),
    sa.Index("affinities_other", "other"),
)

# A ring of slots for each pool, each of which a later sample overwrites.
samples = _table(
    "samples",
    sa.Column("pool_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False),
    *(_required(name, sa.BigInteger) for name in Reading._fields),
    sqlite_with_rowid=False,
)

# The physical space that the copies on thin pools took when they were last measured.
written = _table(
    "written",
    sa.Column("claim_id", _ID, primary_key=True),
    _required("pool_id", sa.Integer),
    _required("written_bytes", sa.BigInteger),
    _required("written_us", sa.BigInteger),
    sa.Index("written_pool", "pool_id"),
    sqlite_with_rowid=False,
)

events = _table(
    "events",
    sa.Column("id", _SERIAL, primary_key=True),
    _required("volume_id", _ID),
    _required("time_us", sa.BigInteger),
    _required("action", sa.String(32)),
    sa.Column("actor", Json),
    sa.Column("name", _NAME),
    _required("tenant", _NAME),
    sa.Column("pool", _NAME),
    sa.Column("size_bytes", sa.BigInteger),
    sa.Column("detail", Json),
    _required("is_last", sa.Boolean),  # the volume left the books with it
    sa.Index("events_volume", "volume_id", "id"),
    sa.Index("events_name", "is_last", "name"),
    sa.Index("events_last", "is_last", "id"),
    sqlite_autoincrement=True,
)

# Which stores have changed, so that a process rereads only those.
changes = _table(
    "changes",
    sa.Column("id", _SERIAL, primary_key=True),
    sa.Column("store_id", sa.Integer),  # none: reread everything
    _required("totals_only", sa.Boolean),
)

volume_types = _table(
    "volume_types",
    sa.Column("id", _ID, primary_key=True),
    _required("name", _NAME),
    sa.Column("description", Json),
    _required("extra_specs", Json),
    sa.Column("tenants", Json),  # of a private type
    sa.UniqueConstraint("name", name="volume_types_name"),
)

tokens = _table(
    "tokens",
    sa.Column("id", _ID, primary_key=True),
    _required("hash", sa.String(64)),
    _required("tenant", _NAME),
    _required("admin", sa.Boolean),
    _required("created_us", sa.BigInteger),
    sa.UniqueConstraint("hash", name="tokens_hash"),
)

# So that no backup can bring one back.
revoked_tokens = _table("revoked_tokens", sa.Column("id", _ID, primary_key=True))

# A copy of each host's trace files, so that any process can read them all.
trace_files = _table(
    "trace_files",
    sa.Column("id", _ID, primary_key=True),  # a digest of its folder and its first line
    _required("folder", _ID),  # a digest of its machine's name and its folder's path
    _required("number", sa.BigInteger),
    _required("size_bytes", sa.BigInteger),
    _required("changed_us", sa.BigInteger),
)

trace_parts = _table(
    "trace_parts",
    sa.Column("file_id", _ID, primary_key=True),
    sa.Column("start_bytes", sa.BigInteger, primary_key=True, autoincrement=False),
    _required("streams", Json),  # the writers of its lines
    _required("data", Blob),  # whole lines, compressed with zlib
)
