"""Events are ordered by rounds, settings by when they were read, and volumes in error count against their tenant.
A claim gets a kind and a parent, and a volume's status becomes its operation and its attachments.
Snapshots, the trash, protection, live moves and connections get their columns.
Agents, the copies of the trace and the history get their tables, and tenants a default quota.
Volumes get their flags and transfers, and types can be private.

MySQL commits each change to a table on its own, so each step can be run again after a kill.
"""

import json
import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGBLOB, MEDIUMTEXT

from capacity.ledger.clock import NOW

revision = "0002"
down_revision = "0001"

JSON = sa.Text().with_variant(MEDIUMTEXT(), "mysql")
NOT_ENDED = 1 << 62
# The most by which a report may lag.
LONGEST_LAG_US = 600 * 10**6


def _table(name: str, *parts: Any, **options: Any) -> sa.Table:
    return op.create_table(
        name, *parts, if_not_exists=True, mysql_charset="utf8mb4", mysql_collate="utf8mb4_bin", **options
    )


def _has_column(table: str, name: str) -> bool:
    return any(column["name"] == name for column in sa.inspect(op.get_bind()).get_columns(table))


def _add(table: str, column: sa.Column[Any]) -> None:
    if not _has_column(table, column.name):
        op.add_column(table, column)


def _rename(table: str, old: str, new: str, kind: Any) -> None:
    if _has_column(table, old):
        op.alter_column(table, old, new_column_name=new, existing_type=kind, existing_nullable=False)


def _index(name: str, table: str, *columns: str) -> None:
    if not sa.inspect(op.get_bind()).has_index(table, name):
        op.create_index(name, table, list(columns))


def _number(name: str, kind: Any, default: int = 0) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=sa.text(str(default)))


def upgrade() -> None:
    rounds = _table(
        "rounds",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("boot_id", sa.String(36), nullable=False),
        sa.Column("began_us", sa.BigInteger, nullable=False),
        sa.Column("ended_us", sa.BigInteger),
    )
    _table(
        "forgotten_pools",
        sa.Column("name", sa.String(255), primary_key=True),
        sa.Column("backend", sa.String(255), nullable=False),
        sa.Column("moment", JSON, nullable=False),
    )
    _table(
        "store_names",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("sure", sa.Boolean),
        sa.Column("identity", sa.String(255), nullable=False),
        sa.UniqueConstraint("name", "sure", name="store_names_name"),
    )
    _table("revoked_tokens", sa.Column("id", sa.String(36), primary_key=True))
    _add("ledger", _number("restores", sa.Integer))
    _add("backends", _number("began_round", sa.BigInteger))
    _add("backends", _number("window_round", sa.BigInteger, 1))
    _add("backends", sa.Column("section", JSON))
    _add("stores", sa.Column("ceiling", JSON))
    _add("pools", _number("window_round", sa.BigInteger))
    _add("claims", _number("copy_bytes", sa.BigInteger))
    _add("claims", _number("sent_bytes", sa.BigInteger))
    _add("claims", sa.Column("copied_round", sa.BigInteger))
    _add("claims", _number("open_deletes", sa.Integer))
    _add("claims", sa.Column("delete_ids", sa.String(128)))
    _add("claims", sa.Column("kind", sa.String(16), nullable=False, server_default="volume"))
    _add("claims", sa.Column("parent_id", sa.String(36)))
    _add("claims", sa.Column("disputed", sa.Boolean, nullable=False, server_default=sa.false()))
    _rename("claims", "settled_us", "ended_round", sa.BigInteger)
    _rename("pools", "terms", "generation", sa.Integer)
    _add("claims", sa.Column("mark", sa.String(36)))
    _split_status()
    _add("volumes", sa.Column("parent_id", sa.String(36)))
    _add("volumes", sa.Column("protected", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("volumes", sa.Column("trashed_us", sa.BigInteger))
    _add("volumes", sa.Column("retention_us", sa.BigInteger))
    _add("volumes", sa.Column("trash_cap_bytes", sa.BigInteger))
    _index("volumes_parent", "volumes", "parent_id")
    _index("volumes_trashed", "volumes", "trashed_us")
    _add("claims", sa.Column("mirror", JSON))
    _table(
        "connections",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("pool_id", sa.Integer, nullable=False),
        sa.Column("backend_name", sa.String(255), nullable=False),
        sa.Column("connector", JSON, nullable=False),
        sa.Column("volume_id", sa.String(36), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("owner", sa.String(36)),
        sa.Column("lease_until_us", sa.BigInteger, nullable=False),
        sa.Column("tombstone_until_us", sa.BigInteger, nullable=False),
    )
    _index("connections_name", "connections", "pool_id", "backend_name")
    _index("connections_volume", "connections", "volume_id")
    _agents_and_trace()
    _history()
    _flags_and_transfers()

    # The rows change last, and commit together with the version.
    if not op.get_bind().execute(sa.select(rounds)).first():
        op.bulk_insert(rounds, [{"boot_id": "", "began_us": 0}])
    recent_us = op.get_bind().execute(sa.select(NOW)).scalar_one() - LONGEST_LAG_US
    op.execute(
        f"UPDATE claims SET ended_round = CASE WHEN ended_round > {recent_us} THEN 1 ELSE 0 END"
        f" WHERE ended_round > 1 AND ended_round < {NOT_ENDED}"
    )
    op.execute("UPDATE claims SET disputed = (1 = 1), digest = NULL WHERE digest = 'diverged'")
    op.execute(
        "UPDATE claims SET parent_id = (SELECT claim_id FROM volumes WHERE volumes.id = claims.volume_id)"
        " WHERE state = 'extending'"
    )
    # Nothing says whether these calls have answered.
    op.execute("UPDATE claims SET open_deletes = deletes WHERE state = 'deleting'")
    op.execute(
        "INSERT INTO legs (claim_id, budget_id, resource, amount)"
        " SELECT v.id, b.id, b.resource, 1 FROM volumes v"
        " JOIN budgets b ON b.tenant = v.tenant AND b.resource = 'tenant_count'"
        " WHERE v.claim_id IS NULL AND NOT EXISTS (SELECT 1 FROM legs l WHERE l.claim_id = v.id)"
    )
    op.execute(
        "UPDATE budgets SET claimed = (SELECT COALESCE(SUM(amount), 0) FROM legs WHERE legs.budget_id = budgets.id)"
        " WHERE resource = 'tenant_count' AND tenant IN (SELECT tenant FROM volumes WHERE claim_id IS NULL)"
    )
    op.execute(
        "INSERT INTO budgets (resource, tenant, claimed) SELECT 'tenant_snapshots', tenant, 0 FROM budgets"
        " WHERE tenant IS NOT NULL GROUP BY tenant HAVING COUNT(*) = 2"
    )
    op.execute("UPDATE budgets SET own = (1 = 1) WHERE tenant IS NOT NULL AND ceiling IS NOT NULL")
    op.execute(
        "INSERT INTO events (volume_id, time_us, action, name, tenant, is_last)"
        " SELECT id, created_us, 'create', name, tenant, (1 = 0) FROM volumes"
        " WHERE claim_id IS NOT NULL AND COALESCE(operation, '') <> 'create' ORDER BY created_us"
    )


def _flags_and_transfers() -> None:
    _add("volumes", sa.Column("created_by", JSON))
    _add("volumes", sa.Column("moved_us", sa.BigInteger))
    _add("volumes", sa.Column("bootable", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("volumes", sa.Column("readonly", sa.Boolean))
    _add("volumes", sa.Column("transfer_id", sa.String(36)))
    _add("volumes", sa.Column("transfer", JSON))
    _index("volumes_transfer", "volumes", "transfer_id")
    _add("attachments", sa.Column("device", sa.String(255)))
    _add("volume_types", sa.Column("tenants", JSON))


def _history() -> None:
    _add("ledger", sa.Column("default_quota", JSON))
    _add("budgets", sa.Column("own", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("pools", sa.Column("down_us", sa.BigInteger))
    _add("pools", sa.Column("figures_us", sa.BigInteger))
    _add("pools", _number("written_us", sa.BigInteger))
    _add("claims", sa.Column("decision", JSON))
    _add("volumes", sa.Column("actor", JSON))
    own = ("total", "provisioned", "allocated", "available", "claimed", "room")
    _table(
        "samples",
        sa.Column("pool_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("time_us", sa.BigInteger, nullable=False),
        *(sa.Column(f"{name}_bytes", sa.BigInteger, nullable=False) for name in (*own, "store_total", "disk_left")),
        sqlite_with_rowid=False,
    )
    _table(
        "written",
        sa.Column("claim_id", sa.String(36), primary_key=True),
        sa.Column("pool_id", sa.Integer, nullable=False),
        sa.Column("written_bytes", sa.BigInteger, nullable=False),
        sa.Column("written_us", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _index("written_pool", "written", "pool_id")
    _table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("volume_id", sa.String(36), nullable=False),
        sa.Column("time_us", sa.BigInteger, nullable=False),
        sa.Column("action", sa.String(32), nullable=False),
        sa.Column("actor", JSON),
        sa.Column("name", sa.String(255)),
        sa.Column("tenant", sa.String(255), nullable=False),
        sa.Column("pool", sa.String(255)),
        sa.Column("size_bytes", sa.BigInteger),
        sa.Column("detail", JSON),
        sa.Column("is_last", sa.Boolean, nullable=False),
        sqlite_autoincrement=True,
    )
    _index("events_volume", "events", "volume_id", "id")
    _index("events_name", "events", "is_last", "name")
    _index("events_last", "events", "is_last", "id")


def _agents_and_trace() -> None:
    _table(
        "agents",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("process", sa.String(36), nullable=False),
        sa.Column("queue", sa.String(36)),
        sa.Column("host", sa.String(255), nullable=False),
        sa.Column("machine", sa.String(255), nullable=False),
        sa.Column("boot_id", sa.String(36), nullable=False),
        sa.Column("address", sa.String(255)),
        sa.Column("version", sa.String(255), nullable=False),
        sa.Column("protocol", sa.String(16), nullable=False),
        sa.Column("backends", JSON, nullable=False),
        sa.Column("broker_fault", JSON),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("beat_us", sa.BigInteger, nullable=False),
        sa.Column("down_after_us", sa.BigInteger, nullable=False),
    )
    if _has_column("backends", "agent_until_us"):
        with op.batch_alter_table("backends") as backends:
            backends.drop_column("agent_until_us")
    _table(
        "trace_files",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("folder", sa.String(36), nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("changed_us", sa.BigInteger, nullable=False),
    )
    _table(
        "trace_parts",
        sa.Column("file_id", sa.String(36), primary_key=True),
        sa.Column("start_bytes", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("streams", JSON, nullable=False),
        sa.Column("data", sa.LargeBinary().with_variant(LONGBLOB(), "mysql"), nullable=False),
    )


def _split_status() -> None:
    """Each old column is dropped only after its contents have been committed in their new place."""
    attachments = _table(
        "attachments",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("volume_id", sa.String(36), nullable=False),
        sa.Column("holder", JSON, nullable=False),
        sa.Column("host", sa.String(255)),
        sa.Column("exclusive", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("connector", JSON),
    )
    _index("attachments_volume", "attachments", "volume_id")
    _add("volumes", sa.Column("operation", sa.String(16)))
    old = [column for column in ("attachments", "status") if _has_column("volumes", column)]
    if "attachments" in old:
        op.execute(sa.delete(attachments))
        attached = op.get_bind().exec_driver_sql("SELECT id, attachments FROM volumes WHERE attachments <> '[]'").all()
        rows = [
            {"id": str(uuid.uuid4()), "volume_id": volume_id, "holder": json.dumps(holder)}
            for volume_id, holders in attached
            for holder in json.loads(holders)
        ]
        op.bulk_insert(attachments, rows)
    if "status" in old:
        op.execute(
            "UPDATE volumes SET operation = CASE status WHEN 'creating' THEN 'create' WHEN 'extending' THEN 'extend'"
            " WHEN 'moving' THEN 'move' WHEN 'deleting' THEN 'delete' END"
        )
    if sa.inspect(op.get_bind()).has_index("volumes", "volumes_status"):
        op.drop_index("volumes_status", "volumes")
    # SQLite drops a column by itself only from 3.35, so there the table is copied.
    with op.batch_alter_table("volumes", table_kwargs={"sqlite_with_rowid": False}) as volumes:
        for column in old:
            volumes.drop_column(column)
    _index("volumes_operation", "volumes", "operation")
