"""The ledger's time: microseconds since 1970 on the database's clock."""

from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement


class _Now(FunctionElement[int]):
    type = sa.BigInteger()
    inherit_cache = True


@compiles(_Now)
def _compile_now(element: _Now, compiler: Any, **kwargs: Any) -> str:
    return {
        # SQLite's own clock ticks in milliseconds, too coarse to order a confirm and the report after it.
        "sqlite": "now_us()",
        "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)",
    }.get(compiler.dialect.name, "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")


NOW = _Now()


def to_us(seconds: float) -> int:
    return int(seconds * 1_000_000)


def to_datetime(time_us: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_us)
