"""Which values need a gradient. Such a value is *active*, and only active values get cotangents."""

from collections.abc import Mapping
from operator import or_

from ..ir.control import ControlOp
from ..ir.nodes import Block, Mask, Node, Var
from .formulas import differentiable_outputs
from .rules import rules_in_force


def active_values(block: Block, mask: Mask, known: Mapping[Node, Mask] | None = None) -> set[Var]:
    """Spreads forward from the masked inputs. For the direct calls in the block, which have run,
    `known` says which outputs are active."""
    key = "active", mask, known is None, rules_in_force()
    if key not in block.cache:
        active = {v for v, on in zip(block.inputs, mask, strict=True) if on and v.differentiable}
        for node in block.nodes:
            if known and node in known:
                outputs = known[node]
            elif isinstance(node.op, ControlOp):
                outputs = call_activity(node, tuple(arg in active for arg in node.args))[1]
            else:
                outputs = differentiable_outputs(node, tuple(v in active for v in node.inputs))
            active.update(value for value, on in zip(node.outputs, outputs, strict=True) if on)
        block.cache[key] = active
    return block.cache[key]


def call_activity(node: Node, arguments: Mask) -> tuple[Mask, Mask]:
    """The masks of a control-flow node's block inputs, and of its outputs.

    A carry that starts as a constant may be active after some iterations. Each round finds at least
    one more such carry, so the search ends.
    """
    operator = node.op
    assert isinstance(operator, ControlOp)
    mask, count = arguments[operator.selectors :], operator.carries
    while True:
        outputs = (False,) * len(node.outputs)
        for block in node.blocks[operator.tests :]:
            active = active_values(block, mask)
            outputs = tuple(map(or_, outputs, (value in active for value in block.outputs)))
        carries = tuple(map(or_, mask[:count], outputs[:count]))
        if carries == mask[:count]:
            return mask, carries + outputs[count:]
        mask = carries + mask[count:]
