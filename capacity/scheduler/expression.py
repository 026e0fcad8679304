"""The meaning of a filter_function or goodness_function, for one pool.

Every number is a finite float and text can only be compared, so a step has a fixed cost whatever its operands.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from capacity.model import PoolState, Request
from capacity.plugins import did_you_mean
from capacity.scheduler import facts

MAX_CHARACTERS = 4000
MAX_STEPS = 1000
MAX_DEPTH = 150

Value = float | bool | str

COMPARISONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: Mapping[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
    "abs": abs,
    "min": min,
    "max": max,
}


class ExpressionError(Exception):
    """The expression can't be read, or has no value for this pool and request."""


@dataclass(frozen=True, slots=True)
class Node:
    #: An operator, "constant", or a variable's scope.
    kind: str
    operands: tuple["Node", ...] = ()
    #: A constant's value, or a variable's name.
    value: Any = None
    #: The (scope, name) of every variable in it.
    reads: frozenset[tuple[str, str]] = frozenset()
    steps: int = 1
    depth: int = 1


def constant(value: Value) -> Node:
    if value == math.inf:
        raise ExpressionError("a number in it is too large")
    return Node("constant", value=value)


def variable(word: str) -> Node:
    scope, _, name = word.partition(".")
    known = [*(f"stats.{each}" for each in facts.STATS), *(f"volume.{each}" for each in facts.VOLUME)]
    if word in known or (scope in ("capabilities", "extra") and name and "." not in name):
        return Node(scope, value=name, reads=frozenset([(scope, name)]))
    hint = did_you_mean(word, [*known, f"capabilities.{name or scope}"] if scope != "capabilities" else [])
    hint = hint or "; a name is stats.X, capabilities.X, volume.X or extra.X, and text goes in quotes"
    raise ExpressionError(f"there is no {word}{hint}")


def branch(kind: str, *operands: Node) -> Node:
    steps, depth = 1 + sum(each.steps for each in operands), 1 + max(each.depth for each in operands)
    if steps > MAX_STEPS or depth > MAX_DEPTH:
        raise ExpressionError(f"it is too complex: the most is {MAX_STEPS} terms, {MAX_DEPTH} deep")
    return Node(kind, operands, None, frozenset().union(*(each.reads for each in operands)), steps, depth)


@lru_cache(maxsize=16384)
def compiled(option: str, text: str) -> Node:
    """The tree of that option's text. It gives 1 or 0 for filter_function, and a number for goodness_function."""
    from capacity.scheduler.grammar import parse  # Only a deployment that has an expression pays for lark.

    if len(text) > MAX_CHARACTERS:
        raise ExpressionError(f"it is longer than {MAX_CHARACTERS} characters")
    tree = parse(text)
    if tree.kind == "constant" and facts.number(tree.value) is None:
        raise ExpressionError("it is one piece of quoted text; take away the outer quotes")
    if not tree.reads:
        evaluate(tree, None, Request(0))
    if option == "goodness_function":
        return _as_score(tree)
    return tree if _is_condition(tree) else branch("not", branch("not", tree))


def _is_condition(node: Node) -> bool:
    return node.kind in COMPARISONS or node.kind in ("and", "or", "not")


def _as_score(node: Node) -> Node:
    """The same, with true as 100."""
    if node.kind == "?":
        return branch("?", node.operands[0], *map(_as_score, node.operands[1:]))
    if node.value is True:
        return constant(100.0)
    if _is_condition(node):
        return branch("*", node, constant(100.0))
    return node if node.kind in _ARITHMETIC else branch("score", node)


def evaluate(node: Node, pool: PoolState | None, request: Request) -> Value:
    """The pool may be None for a node that reads none."""
    kind, operands = node.kind, node.operands
    if not operands:
        return node.value if kind == "constant" else read(kind, node.value, pool, request)
    first = evaluate(operands[0], pool, request)
    if kind in COMPARISONS:
        return _compare(kind, first, evaluate(operands[1], pool, request))
    if kind in _ARITHMETIC:
        return _calculate(kind, [_number(first), *(_number(evaluate(each, pool, request)) for each in operands[1:])])
    if kind == "score":
        return 100.0 if first is True else _number(first)
    if kind == "?":
        return evaluate(operands[1 if _truth(first) else 2], pool, request)
    if kind == "and":
        return _truth(first) and _truth(evaluate(operands[1], pool, request))
    if kind == "or":
        return _truth(first) or _truth(evaluate(operands[1], pool, request))
    return not _truth(first)


def read(scope: str, name: str, pool: PoolState | None, request: Request) -> Value:
    if scope == "volume":
        return facts.VOLUME[name](request)
    found = request.extra_specs.get(name) if scope == "extra" or pool is None else facts.capability(pool, name)
    if isinstance(found, str | bool):
        return found
    if (value := facts.number(found)) is None:
        raise ExpressionError(f"{scope}.{name} is {'not set' if found is None else 'neither a number nor text'}")
    return value


def _truth(value: Value) -> bool:
    if isinstance(value, str) and (found := facts.number(value)) is not None:
        return bool(found)
    return bool(value)


def _number(value: Value) -> float:
    if type(value) is float:
        return value
    if (found := facts.number(value)) is None:
        raise ExpressionError(f"{value!r:.40} is not a number")
    return found


def _compare(sign: str, left: Value, right: Value) -> bool:
    if isinstance(left, str) or isinstance(right, str):
        both_text = isinstance(left, str) and isinstance(right, str)
        numeric = facts.number(left) is not None and facts.number(right) is not None
        # Two texts are equal only if spelt alike: the tenant "007" is not the tenant "7".
        as_they_are = (both_text or not numeric) if sign in ("==", "!=") else (both_text and not numeric)
        if not as_they_are:
            left, right = _number(left), _number(right)
    return bool(COMPARISONS[sign](left, right))


def _calculate(sign: str, numbers: list[float]) -> float:
    try:
        result = _ARITHMETIC[sign](*numbers)
    except (ArithmeticError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        raise ExpressionError(f"{f' {sign} '.join(f'{each:g}' for each in numbers)} has no finite value")
    return result
