"""Parses the text of a filter_function or goodness_function."""

from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from capacity.scheduler.expression import ExpressionError, Node, branch, constant, variable

# Cinder's syntax with the precedence that a reader expects: `?:` binds loosest, and `not` looser than `==`.
_GRAMMAR = r"""
?start: choice
?choice: either | either "?" choice ":" choice
?either: both | either ("or"i | "||") both
?both: negation | both ("and"i | "&&") negation
?negation: comparison | ("not"i | "!") negation -> negated
?comparison: sum (COMPARE compared)*
?compared: sum | ("not"i | "!") compared -> negated
?sum: product | sum (PLUS | MINUS) product -> binary
?product: signed | product TIMES signed -> binary
?signed: power | (PLUS | MINUS) signed -> unary
?power: atom | atom POWER signed -> binary
?atom: NUMBER -> number
     | TEXT -> text
     | NAME -> name
     | NAME "(" choice ("," choice)* ")" -> call
     | "(" choice ")"
COMPARE: "<=" | ">=" | "==" | "!=" | "<>" | "<" | ">"
PLUS: "+"
MINUS: "-"
TIMES: "*" | "/"
POWER: "^"
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
TEXT: /"[^"]*"|'[^']*'/
NAME: /[a-z_][a-z0-9_]*(\.[a-z0-9_]+)*/i
%ignore /\s+/
"""


@v_args(inline=True)
class _Builder(Transformer[Token, Node]):
    def choice(self, *operands: Node) -> Node:
        return branch("?", *operands)

    def either(self, *operands: Node) -> Node:
        return branch("or", *operands)

    def both(self, *operands: Node) -> Node:
        return branch("and", *operands)

    def negated(self, operand: Node) -> Node:
        return branch("not", operand)

    def comparison(self, *parts: Any) -> Node:
        result = self.binary(*parts[:3])
        for at in range(2, len(parts) - 1, 2):
            result = branch("and", result, self.binary(*parts[at : at + 3]))
        return result

    def binary(self, left: Node, sign: Token, right: Node) -> Node:
        return branch(sign.replace("<>", "!="), left, right)

    def unary(self, sign: Token, operand: Node) -> Node:
        return self.binary(constant(0.0), sign, operand)

    def number(self, digits: Token) -> Node:
        return constant(float(digits))

    def text(self, quoted: Token) -> Node:
        return constant(quoted[1:-1])

    def name(self, word: Token) -> Node:
        return constant(word.lower() == "true") if word.lower() in ("true", "false") else variable(str(word))

    def call(self, word: Token, *operands: Node) -> Node:
        function = word.lower()
        if function not in ("abs", "min", "max"):
            raise ExpressionError(f"there is no function {word}; there are abs, min and max")
        if (function == "abs") != (len(operands) == 1):
            raise ExpressionError("abs takes one value, and min and max take two or more")
        result = branch(function, *operands[:2])
        for operand in operands[2:]:
            result = branch(function, result, operand)
        return result


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Builder())


def parse(text: str) -> Node:
    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            raise ExpressionError("it ends too soon") from None
        at = error.pos_in_stream or 0
        raise ExpressionError(f"unexpected {text[at : at + 20]!r} at character {at + 1}") from None
    assert isinstance(tree, Node)
    return tree
