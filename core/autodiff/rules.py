"""Derivative rules. An operator with no rule takes PyTorch's own formula.

A rule gives the gradients of all of an operator's tensor arguments at once, so that they can share
work. It is taped like any other code, and what is not needed is then removed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ir.nodes import Op
from ..ir.ops import STRAIGHT_THROUGH, Scatter, aten_op
from ..torch_private import OpOverload, OpOverloadPacket, aten

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

_rules: dict[Op, Rule] = {STRAIGHT_THROUGH: lambda d, _result, _old, _new: (d, None)}
_registrations = 0


def rule(operator: OpOverload | OpOverloadPacket) -> Callable[[R], R]:
    """Registers `function(cotangent, result, *args, **kwargs)` as the operator's derivative.

    It returns a gradient, or None, for each tensor argument. A gradient is summed to its argument's
    shape and cast to its dtype. If the operator has several results, `cotangent` and `result` are
    tuples, and a cotangent may be None.
    """
    if isinstance(operator, OpOverloadPacket):
        operator = getattr(operator, "default", operator)
    if not isinstance(operator, OpOverload):
        raise TypeError(
            f"rule takes one overload, such as torch.ops.aten.mul.Tensor, but got {operator!r}"
        )
    if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        raise ValueError(f"{operator} is made of other operators, so no graph holds it")
    op = aten_op(operator)

    def register(function: R) -> R:
        global _registrations
        _rules[op] = function
        _registrations += 1
        return function

    return register


def rules_in_force() -> int:
    """Changes with each new rule. It is part of the key of whatever is derived from the rules."""
    return _registrations


def rule_for(op: Op) -> Rule | None:
    if not isinstance(op, Scatter):
        return _rules.get(op)

    def scatter(
        d: Tensor, _result: Tensor, _base: Tensor, _part: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        d = d.contiguous()
        d_base = d.clone()
        op.part_of(d_base, *args, **kwargs).zero_()
        return d_base, op.part_of(d, *args, **kwargs)

    return scatter


@rule(aten.atan2.default)
def _atan2(d: Tensor, _result: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    squared = y * y + x * x
    scaled = d * squared.reciprocal().masked_fill(squared == 0, 0)
    return scaled * x, -(scaled * y)


@rule(aten.addbmm.default)
def _addbmm(
    d: Tensor, _result: Tensor, _bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> tuple[Tensor, Tensor, Tensor]:
    each = _times(d, alpha).expand(len(a), *d.shape)
    return _times(d, beta), each.bmm(b.mH), a.mH.bmm(each)


def _times(d: Tensor, factor: Any) -> Tensor:
    return d if factor == 1 else d * factor.conjugate()


@rule(aten.dist.default)
def _dist(d: Tensor, norm: Tensor, a: Tensor, b: Tensor, p: float = 2) -> tuple[Any, Any]:
    if p == 0:
        return None, None
    difference = a - b
    if p == 1:
        d_a = difference.sgn() * d
    elif p == 2:
        d_a = d * (difference / norm).masked_fill(norm == 0, 0)
    elif p in (torch.inf, -torch.inf):
        size = difference.abs()
        extreme = (size == norm) | size.isnan()
        d_a = difference.sgn() * (d / extreme.sum() * extreme)
    else:
        slope = difference.sgn() * difference.abs().pow(p - 1)
        if p < 1:
            d_a = slope.masked_fill(difference == 0, 0) * d * norm.pow(1 - p)
        else:
            d_a = slope * (d / norm.pow(p - 1)).masked_fill(norm == 0, 0)
    return d_a, -d_a
