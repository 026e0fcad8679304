"""Every pool's filter_function or goodness_function, as a column that is cached between requests.

Requests share a column when the expressions can't tell them apart. Under `volume.size <= 2000 and ...`, all sizes up
to 2000 share one. Under `volume.size < stats.room_gb`, each new size costs an evaluation for every pool.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from capacity.model import PoolState, Request
from capacity.scheduler import facts
from capacity.scheduler.expression import ExpressionError, Node, compiled, evaluate
from capacity.scheduler.table import Column, Table

#: Every decision evaluates the request parts. With more than this, the request's variables are used in their place.
_MAX_REQUEST_PARTS = 32
_REQUEST_SCOPES = ("volume", "extra")


@dataclass(eq=False)
class _Inputs:
    """What the pools' expressions depend on. It is in each column's key, so that new expressions get new columns."""

    request_parts: list[Node]
    reads_usage: bool


def values(table: Table, option: str, request: Request, unset: float) -> Column | None:
    """The value of each pool's expression: NaN if it has none, `unset` if it isn't set. None if no pool sets it."""
    if (inputs := table.index(option, lambda: _inputs(table, option))) is None:
        return None

    def answer(pool: PoolState) -> float:
        try:
            text = getattr(pool.settings, option)
            return float(evaluate(compiled(option, text), pool, request)) if text else unset
        except ExpressionError:
            return math.nan

    key = (inputs, *(_key(part, request) for part in inputs.request_parts))
    return table.column(key, answer, float, usage=inputs.reads_usage)


def _key(part: Node, request: Request) -> str | None:
    """The part's value as text, because true and 1 are equal in Python but give different goodness."""
    try:
        return repr(evaluate(part, None, request))
    except ExpressionError:
        return None


def _inputs(table: Table, option: str) -> _Inputs | None:
    if not (texts := {text for pool in table.pools.values() if (text := getattr(pool.settings, option))}):
        return None
    trees = []
    for text in texts:
        # A process of another version may have stored one that can't be parsed here. It has no value for any request.
        with suppress(ExpressionError):
            trees.append(compiled(option, text))
    reads = {read for tree in trees for read in tree.reads}
    parts = {part for tree in trees for part in _request_parts(tree)}
    if len(parts) > _MAX_REQUEST_PARTS:
        parts = {Node(scope, value=name) for scope, name in reads if scope in _REQUEST_SCOPES}
    return _Inputs(list(parts), any(name in facts.USAGE for _, name in reads))


def _request_parts(node: Node) -> Iterator[Node]:
    """The largest subexpressions that read the request and nothing of the pool."""
    if node.reads and all(scope in _REQUEST_SCOPES for scope, _ in node.reads):
        yield node
    else:
        for operand in node.operands:
            yield from _request_parts(operand)
