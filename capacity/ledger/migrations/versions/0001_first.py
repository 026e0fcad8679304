"""The first schema.

MySQL commits each of these statements on its own, so each can be run again after a kill.
"""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import MEDIUMTEXT

revision = "0001"
down_revision = None

JSON = sa.Text().with_variant(MEDIUMTEXT(), "mysql")


def _table(name: str, *parts: Any, **options: Any) -> sa.Table:
    return op.create_table(
        name, *parts, if_not_exists=True, mysql_charset="utf8mb4", mysql_collate="utf8mb4_bin", **options
    )


def _index(name: str, table: str, *columns: str) -> None:
    if not sa.inspect(op.get_bind()).has_index(table, name):
        op.create_index(name, table, list(columns))


def upgrade() -> None:
    ledger = _table("ledger", sa.Column("id", sa.String(36), primary_key=True))
    _table(
        "backends",
        sa.Column("name", sa.String(255), primary_key=True),
        sa.Column("began_us", sa.BigInteger, nullable=False),
        sa.Column("fresh_until_us", sa.BigInteger, nullable=False),
        sa.Column("hung", sa.Boolean, nullable=False),
        sa.Column("agent_until_us", sa.BigInteger),
    )
    _table(
        "stores",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("identity", sa.String(255)),
        sa.Column("total_bytes", sa.BigInteger),
        sa.UniqueConstraint("identity", name="stores_identity"),
        sqlite_autoincrement=True,
    )
    _table(
        "pools",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("backend", sa.String(255), nullable=False),
        sa.Column("driver_key", sa.String(255), nullable=False),
        sa.Column("host", sa.String(255)),
        sa.Column("identity", sa.String(255)),
        sa.Column("store_id", sa.Integer, nullable=False),
        sa.Column("disabled", sa.Boolean, nullable=False),
        sa.Column("fault", JSON),
        sa.Column("terms", sa.Integer, nullable=False),
        sa.Column("settings", JSON, nullable=False),
        sa.Column("capabilities", JSON, nullable=False),
        sa.Column("provisioned_bytes", sa.BigInteger, nullable=False),
        sa.Column("allocated_bytes", sa.BigInteger, nullable=False),
        sa.Column("available_bytes", sa.BigInteger, nullable=False),
        sa.Column("thin", sa.Boolean, nullable=False),
        sa.Column("step_bytes", sa.BigInteger, nullable=False),
        sa.Column("quota_bytes", sa.BigInteger),
        sa.Column("unbacked_bytes", sa.BigInteger, nullable=False),
        sa.Column("measured", sa.Boolean, nullable=False),
        sa.UniqueConstraint("identity", name="pools_identity"),
        sa.UniqueConstraint("name", name="pools_name"),
        sqlite_autoincrement=True,
    )
    _index("pools_backend", "pools", "backend")
    _index("pools_store", "pools", "store_id")
    _table(
        "budgets",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("resource", sa.String(16), nullable=False),
        sa.Column("store_id", sa.Integer),
        sa.Column("pool_id", sa.Integer),
        sa.Column("tenant", sa.String(255)),
        sa.Column("ceiling", sa.BigInteger),
        sa.Column("claimed", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("tenant", "resource", name="budgets_tenant"),
        sqlite_autoincrement=True,
    )
    _index("budgets_store", "budgets", "store_id")
    _table(
        "claims",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("pool_id", sa.Integer, nullable=False),
        sa.Column("volume_id", sa.String(36)),
        sa.Column("tenant", sa.String(255), nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("backend_name", sa.String(255), nullable=False),
        sa.Column("location", JSON),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("owner", sa.String(36)),
        sa.Column("lease_until_us", sa.BigInteger, nullable=False),
        sa.Column("settled_us", sa.BigInteger, nullable=False),
        sa.Column("tombstone", sa.Boolean, nullable=False),
        sa.Column("deletes", sa.Integer, nullable=False),
        sa.Column("digest", sa.String(64)),
        sqlite_with_rowid=False,
    )
    _index("claims_name", "claims", "pool_id", "backend_name")
    _index("claims_state", "claims", "state", "settled_us")
    _index("claims_volume", "claims", "volume_id")
    _table(
        "legs",
        sa.Column("claim_id", sa.String(36), primary_key=True),
        sa.Column("budget_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("resource", sa.String(16), nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _table(
        "volumes",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("name", sa.String(255)),
        sa.Column("tenant", sa.String(255), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("claim_id", sa.String(36)),
        sa.Column("volume_type", sa.String(255)),
        sa.Column("availability_zone", sa.String(255)),
        sa.Column("description", JSON),
        sa.Column("metadata", JSON, nullable=False),
        sa.Column("attachments", JSON, nullable=False),
        sa.Column("causes", JSON, nullable=False),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("fingerprint", sa.String(64)),
        sa.Column("owner", sa.String(36)),
        sa.Column("lease_until_us", sa.BigInteger, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("updated_us", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _index("volumes_created", "volumes", "created_us")
    _index("volumes_name", "volumes", "name")
    _index("volumes_status", "volumes", "status")
    _index("volumes_tenant", "volumes", "tenant", "created_us")
    _table(
        "affinities",
        sa.Column("subject", sa.String(36), primary_key=True),
        sa.Column("other", sa.String(36), primary_key=True),
        sa.Column("together", sa.Boolean, nullable=False),
    )
    _index("affinities_other", "affinities", "other")
    changes = _table(
        "changes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("store_id", sa.Integer),
        sa.Column("totals_only", sa.Boolean, nullable=False),
    )
    _table(
        "volume_types",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("description", JSON),
        sa.Column("extra_specs", JSON, nullable=False),
        sa.UniqueConstraint("name", name="volume_types_name"),
    )
    _table(
        "tokens",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("hash", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(255), nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("hash", name="tokens_hash"),
    )
    if not op.get_bind().execute(sa.select(ledger)).first():
        op.bulk_insert(ledger, [{"id": str(uuid.uuid4())}])
        # A reader's place in the changes is always a row.
        op.bulk_insert(changes, [{"store_id": None, "totals_only": False}])
