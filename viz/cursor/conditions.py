"""A breakpoint's condition, such as `nan` or `backward and norm > 1e3`. It is never executed."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ...tracer.query import Condition
from .cursor import Stuck

_Test = Callable[[dict[str, Any]], Any]

_PHASES = ("forward", "backward")
WORDS = ("nan", "inf", "nonfinite", "zero", *_PHASES)
QUANTITIES = ("norm", "min", "max", "mean", "absmax")
_LONGEST = 200
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def parse_condition(text: str) -> Condition:
    try:
        if len(text) > _LONGEST:
            raise Stuck(f"A condition has at most {_LONGEST} characters.")
        tree = ast.parse(text.strip().lower(), mode="eval")
    except (SyntaxError, ValueError):
        raise _not_understood(text) from None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if not names:
        raise _not_understood(text)
    return Condition(text.strip(), _test(tree.body), not names <= set(_PHASES))


def _not_understood(text: str) -> Stuck:
    return Stuck(
        f"“{text.strip()}” is not a condition. Use {', '.join(WORDS)}, "
        f"or compare {', '.join(QUANTITIES)} with a number."
    )


def _test(node: ast.expr) -> _Test:
    match node:
        case ast.Name(id=word) if word in WORDS:
            return operator.itemgetter(word)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = _test(operand)
            return lambda facts: np.logical_not(inner(facts))
        case ast.BoolOp(op=op, values=values):
            join = operator.and_ if isinstance(op, ast.And) else operator.or_
            parts = [_test(value) for value in values]
            return lambda facts: reduce(join, (part(facts) for part in parts))
        case ast.Compare(ops=ops) if all(type(op) in _COMPARISONS for op in ops):
            sides = pairwise([_quantity(side) for side in (node.left, *node.comparators)])
            links = [(_COMPARISONS[type(op)], *pair) for op, pair in zip(ops, sides, strict=True)]
            return lambda facts: reduce(operator.and_, (c(a(facts), b(facts)) for c, a, b in links))
    raise _not_understood(ast.unparse(node))


def _quantity(node: ast.expr) -> _Test:
    match node:
        case ast.Name(id=word) if word in QUANTITIES:
            return operator.itemgetter(word)
        case ast.Constant(value=int() | float() as number):
            return lambda facts: np.full(len(facts["forward"]), float(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _quantity(operand)
            return lambda facts: -inner(facts)
    raise _not_understood(ast.unparse(node))
