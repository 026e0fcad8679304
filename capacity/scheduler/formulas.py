"""Every pool's filter_function or goodness_function at once.

The parts of an expression that read only the pool are kept as columns, and those that read only the request are
worked out once. What joins them is done on arrays, so a size or tenant never seen before costs no more than the
last one. NaN stands for "no value". Where arrays might not give the very same answer as expression.py (text, or a
power), the pools are asked one by one, and the answers are kept by what the expressions read of the request.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from capacity.model import PoolState, Request
from capacity.scheduler import facts
from capacity.scheduler.expression import COMPARISONS, ExpressionError, Node, compiled, evaluate
from capacity.scheduler.table import Column, Table

_MAX_SHAPES = 32
_MAX_PARTS = 32
_NO_REQUEST = Request(0)
_SIZE = ("volume", "size")
# No expression has an infinite value, so that is free to stand for text.
_TEXT = math.inf


def _truth(values: Any) -> Any:
    return np.abs(np.sign(values))


def _finite(values: Any) -> Any:
    return values + values * 0


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    return lambda left, right: np.minimum(left, right) * 0 + COMPARISONS[sign](left, right)


_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **{sign: _comparison(sign) for sign in COMPARISONS},
    "+": lambda left, right: _finite(left + right),
    "-": lambda left, right: _finite(left - right),
    "*": lambda left, right: _finite(left * right),
    "/": lambda left, right: _finite(np.divide(left, right)),
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "not": lambda operand: 1 - _truth(operand),
    "and": lambda left, right: np.where(left == 0, 0.0, _truth(np.sign(left) * right)),
    "or": lambda left, right: _truth(np.where(left == 0, right, left)),
    "?": lambda test, then, otherwise: np.where(test == 0, otherwise, then) + test * 0,
}


class _NotForArrays(Exception):
    pass


class _Layout(NamedTuple):
    #: Expressions that differ only in their pool parts have one shape: a tree with ("part", number) in their place.
    shapes: list[tuple[Node, Column | slice]]
    #: The pool parts of each text.
    parts: dict[str, list[Node]]
    #: For each number of a part, whether it moves with usage.
    usage: list[bool]
    request_reads: list[tuple[str, str]]


def any_set(table: Table, option: str) -> bool:
    return bool(_layout(table, option).shapes)


def values(table: Table, option: str, request: Request, unset: float) -> Column:
    """The value of each pool's expression: NaN if it has none, and `unset` where the option isn't set."""
    layout = _layout(table, option)
    if len(layout.shapes) <= _MAX_SHAPES and len(layout.usage) <= _MAX_PARTS:
        try:
            return _on_arrays(table, option, layout, request, unset)
        except _NotForArrays:
            pass

    def answer(pool: PoolState) -> float:
        try:
            text = getattr(pool.settings, option)
            return float(evaluate(compiled(option, text), pool, request)) if text else unset
        except ExpressionError:
            return math.nan

    read = [
        (scope, name, request.extra_specs.get(name) if scope == "extra" else facts.VOLUME[name](request))
        for scope, name in layout.request_reads
    ]
    usage = any(layout.usage)
    return table.column((option, usage, *read), answer, float, usage=usage)


def _on_arrays(table: Table, option: str, layout: _Layout, request: Request, unset: float) -> Column:
    def part(number: int, pool: PoolState) -> float:
        parts = layout.parts.get(getattr(pool.settings, option), [])
        return _value(parts[number], pool, _NO_REQUEST) if number < len(parts) else 0

    columns = [
        table.column((option, "part", number, usage), partial(part, number), float, usage=usage)
        for number, usage in enumerate(layout.usage)
    ]
    if any(np.count_nonzero(column == _TEXT) for column in columns):
        raise _NotForArrays
    result = np.full(len(table.pools), unset)
    with np.errstate(all="ignore"):
        for shape, rows in layout.shapes:
            result[rows] = _join(shape, columns, rows, request)
    return result


def _join(shape: Node, columns: list[Column], rows: Column | slice, request: Request) -> Any:
    if shape.kind == "part":
        return columns[shape.value][rows]
    if shape.kind == "request":
        if (value := _value(shape.value, None, request)) == _TEXT:
            raise _NotForArrays
        return value
    if shape.kind not in _OPERATIONS:
        raise _NotForArrays
    return _OPERATIONS[shape.kind](*(_join(each, columns, rows, request) for each in shape.operands))


def _value(node: Node, pool: PoolState | None, request: Request) -> float:
    try:
        value = evaluate(node, pool, request)
    except ExpressionError:
        return math.nan
    return _TEXT if isinstance(value, str) else float(value)


def _layout(table: Table, option: str) -> _Layout:
    return table.index(option, lambda: _lay_out(table, option))


def _lay_out(table: Table, option: str) -> _Layout:
    shapes: dict[Node, list[int]] = {}
    parts: dict[str, list[Node]] = {}
    reads: set[tuple[str, str]] = set()
    for text, rows in table.rows_by(f"{option} texts", lambda pool: [getattr(pool.settings, option)]).items():
        if not text:
            continue
        try:
            tree = compiled(option, text)
        except ExpressionError:
            # Another process, of another version, may have stored it.
            tree = Node("constant", value=math.nan)
        reads |= _request_reads(tree)
        shapes.setdefault(_shape(tree, parts.setdefault(text, [])), []).extend(rows)
    usage = [
        any(name in facts.USAGE for each in parts.values() if number < len(each) for _, name in each[number].reads)
        for number in range(max(map(len, parts.values()), default=0))
    ]
    placed = [
        (shape, slice(None) if len(rows) == len(table.pools) else np.array(rows)) for shape, rows in shapes.items()
    ]
    return _Layout(placed, parts, usage, sorted(reads))


def _request_reads(node: Node) -> set[tuple[str, str]]:
    return {(scope, name) for scope, name in node.reads if scope in ("volume", "extra")}


def _shape(node: Node, parts: list[Node]) -> Node:
    of_request = _request_reads(node)
    if not of_request:
        parts.append(node)
        return Node("part", value=len(parts) - 1)
    # A size limit is left as a pool part, so that a thousand pools with a limit each still have one shape.
    if of_request == node.reads and (_SIZE not in of_request or node.kind not in _OPERATIONS):
        return Node("request", value=node)
    return Node(node.kind, tuple(_shape(each, parts) for each in node.operands))
