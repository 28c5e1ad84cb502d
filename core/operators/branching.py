"""What the operators that run just one of their blocks, once, have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..builder import Builder, capture, cotangents_of
from ..calls import apply
from ..errors import OperatorError
from ..graph import Value
from ..trees import Results, describe, function_name
from .base import Body, Function, Operator, Reversal, require_callable, require_sequence


@dataclass(frozen=True, kw_only=True)
class Branching(Operator):
    is_loop = False

    def backward(self, builder: Builder, call: Reversal) -> list[Value]:
        """The same operator, on the same selector, over the backward of each block."""
        branches = []
        for index, block in enumerate(call.node.blocks):
            branch = Builder(f"d_{block.name}")
            d = call.pull_back(branch, call.tapes, call.d_ys, branch=index)
            branches.append(branch.finish(d.captures))
        blocks, captures = capture(*branches)
        args = [call.selector, *captures] if self.selectors else captures
        return builder.emit(self, args, cotangents_of(call.arguments.captures), blocks)


def choose(
    operator: Branching, selector: Any, branches: Mapping[str, Function], operands: Sequence[Any]
) -> Any:
    """Calls `cond` or `switch`. The branches go by the labels that errors give them."""
    require_callable(operator.name, **branches)
    require_sequence(operator.name, "operands", operands)
    results = Results(operator.name)

    def body(label: str, branch: Function) -> Body:
        def call() -> list[Any]:
            return results.flatten(branch(*operands), f"{label}'s result")

        return Body(call, branch, function_name(branch, label), operands=operands)

    return results.build(apply(operator, [body(*item) for item in branches.items()], [selector]))


def require_scalar(operator: str, label: str, selector: Any) -> Any:
    if selector.numel() == 1 if isinstance(selector, Tensor) else isinstance(selector, int | float):
        return selector
    raise OperatorError(
        operator,
        f"{label} must be a number or a tensor of one element, but is {describe(selector)}",
    )
