"""What our libraries cost with nothing of ours around them."""

import uuid
from typing import Any

import sqlalchemy as sa
from taskflow import retry, task
from taskflow.engines.action_engine.engine import SerialActionEngine
from taskflow.patterns import linear_flow
from taskflow.utils import persistence_utils

from benchmarks import workloads
from benchmarks.subjects.base import Subject
from capacity.flows.common import tasks


class Sql(Subject):
    """SQLite as the ledger has it: WAL, and a sync for each commit."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._engine = sa.create_engine(f"sqlite:///{folder}/bare.sqlite")
        sa.event.listen(self._engine, "connect", _make_durable)
        schema = sa.MetaData()
        pools = sa.Table("pools", schema, sa.Column("id", sa.Integer, primary_key=True), sa.Column("room", sa.Integer))
        claims = sa.Table("claims", schema, sa.Column("id", sa.Text, primary_key=True), sa.Column("gb", sa.Integer))
        schema.create_all(self._engine)
        with self._engine.begin() as tx:
            tx.execute(pools.insert(), {"id": 1, "room": 10**12})
        left = pools.c.room - sa.bindparam("gb")
        self._update = pools.update().where(pools.c.id == 1, left >= 0).values(room=left)
        self._insert = claims.insert()

    def claim(self) -> bool:
        with self._engine.begin() as tx:
            fits = tx.execute(self._update, {"gb": workloads.VOLUME_GB}).rowcount == 1
            tx.execute(self._insert, {"id": str(uuid.uuid4()), "gb": workloads.VOLUME_GB})
        return fits


def _make_durable(connection: Any, _record: object) -> None:
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")


class _Nothing(task.Task):
    def execute(self) -> None:
        pass


class Flow(Subject):
    """A create's shape: three tasks in a line under a Retry, on a fresh engine."""

    def run(self) -> None:
        flow = self._flow()
        SerialActionEngine(flow, persistence_utils.create_flow_detail(flow), None, {}).run()

    def run_as_we_do(self) -> None:
        tasks.run_flow(self._flow())

    def _flow(self) -> Any:
        return linear_flow.Flow("create", retry=retry.Times(3)).add(*map(_Nothing, ("claim", "make", "confirm")))
