"""What `cond`, `switch` and `associative_scan` share: each runs one of its blocks, once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..direct.calls import apply
from ..ir.builder import Builder, cotangents_of, with_captures
from ..ir.control import ControlOp, Reversal
from ..ir.nodes import Function, Var
from ..taping.handler import Body, is_batching
from ..taping.pytrees import NUMBERS, Results, function_name
from .requirements import require_callable, require_sequence


@dataclass(frozen=True, kw_only=True)
class Branching(ControlOp):
    is_loop = False

    def picks(self, selector: Tensor, position: int) -> Tensor:
        """For a batch of selectors, which of them pick this block or a later one."""
        raise NotImplementedError

    def backward(self, builder: Builder, call: Reversal) -> list[Var]:
        """The same operator, on the same selector, over the backward of each block."""
        branches = []
        for index, block in enumerate(call.node.blocks):
            branch = Builder(f"d_{block.name}")
            d = call.pull_back(branch, call.residuals, call.d_ys, branch=index)
            branches.append(branch.finish(d.captures))
        blocks, captures = with_captures(*branches)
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

    bodies = [body(*item) for item in branches.items()]
    if torch_private.is_batched(selector) and not is_batching():
        return results.build(_selected(operator, selector.reshape(()), bodies))
    return results.build(apply(operator, bodies, [selector]))


def _selected(operator: Branching, selector: Tensor, bodies: Sequence[Body]) -> list[Any]:
    """Under `vmap` the examples may take different branches, so all run and `where` picks."""
    chosen = bodies[0].call()
    for position, body in enumerate(bodies[1:], 1):
        picked = operator.picks(selector, position)
        chosen = [
            torch.where(picked, new, old) if isinstance(new, (Tensor, *NUMBERS)) else old
            for new, old in zip(body.call(), chosen, strict=True)
        ]
    return chosen
