"""A breakpoint's condition, such as `nan` or `backward and norm > 1e3`. It is never executed."""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ...tracer.query import Condition
from .cursor import Stuck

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
    test = partial(_holds, tree.body)
    # A trial on no steps at all raises for any part that is not understood.
    test(dict.fromkeys(WORDS + QUANTITIES, np.zeros(0)))
    return Condition(text.strip(), test, not names <= set(_PHASES))


def _not_understood(text: str) -> Stuck:
    return Stuck(
        f"“{text.strip()}” is not a condition. Use {', '.join(WORDS)}, "
        f"or compare {', '.join(QUANTITIES)} with a number."
    )


def _holds(node: ast.expr, facts: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=word) if word in WORDS:
            return facts[word]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return np.logical_not(_holds(operand, facts))
        case ast.BoolOp(op=op, values=values):
            join = np.logical_and if isinstance(op, ast.And) else np.logical_or
            return reduce(join, (_holds(value, facts) for value in values))
        case ast.Compare(ops=ops) if all(type(op) in _COMPARISONS for op in ops):
            sides = pairwise(_quantity(side, facts) for side in (node.left, *node.comparators))
            links = (_COMPARISONS[type(op)](*pair) for op, pair in zip(ops, sides, strict=True))
            return reduce(np.logical_and, links)
    raise _not_understood(ast.unparse(node))


def _quantity(node: ast.expr, facts: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=word) if word in QUANTITIES:
            return facts[word]
        case ast.Constant(value=int() | float() as number):
            return np.full(len(facts["forward"]), float(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_quantity(operand, facts)
    raise _not_understood(ast.unparse(node))
