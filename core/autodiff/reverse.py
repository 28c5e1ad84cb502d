"""The reverse walk: from a block's last node to its first, writing the backward of each.

    def f(x, w):                  def d_f(d_y):
        t = mul(x, w)                 d_t = pullback(d_y, y)            # of tanh
        y = tanh(t)                   d_x, d_w = pullback(d_t, x, w)    # of mul
        return y                      return d_x, d_w

The backward reads values of the forward, here `x`, `w` and `y`, as if they were still at hand.
These are the residuals, and `derivative.py` sees to it that they are.
"""

from collections.abc import Callable, Sequence

from ..ir.builder import Builder, cotangents_of
from ..ir.control import ControlOp, Cotangents, Reversal
from ..ir.nodes import Block, Node, Var
from .formulas import formula

ReversalOf = Callable[[Node, Cotangents], Reversal]
"""Prepares a control-flow node for its backward, by differentiating its blocks."""


def reverse_walk(
    block: Block, outputs: Sequence[Var], active: set[Var], reversal_of: ReversalOf
) -> Block:
    """Takes a cotangent for each of `outputs`, and gives a gradient, or None, for each input."""
    builder = Builder(f"d_{block.name}")
    cotangents: Cotangents = {}

    def add(values: Sequence[Var], shares: Sequence[Var]) -> None:
        """Each reader of a value hands it a share, and its cotangent is the sum of them."""
        for value, share in zip(values, shares, strict=True):
            if value in active:
                cotangents[value] = builder.accumulate(cotangents.get(value), share)

    add(outputs, builder.take(cotangents_of(outputs)))
    # A value's readers come after the node that makes it. So by the time that the walk is back
    # at that node, every share has been added.
    for node in reversed(block.nodes):
        reached = [position for position, value in enumerate(node.outputs) if value in cotangents]
        if not reached:
            continue
        builder.origin = node
        if isinstance(node.op, ControlOp):
            call = reversal_of(node, cotangents)
            add(call.arguments.flat(), node.op.backward(builder, call))
        else:
            found = formula(node, tuple(value in active for value in node.inputs), reached)
            args = [*(cotangents[node.outputs[p]] for p in reached), *found.residuals(node)]
            receivers = found.receivers(node)
            add(receivers, builder.emit(found.op, args, cotangents_of(receivers), found.blocks))
    return builder.finish([cotangents.get(value) for value in block.inputs])
