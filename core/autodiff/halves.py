"""Joins a derivative's two halves as the joint graph, or lifts them apart as `f` and `df`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from ..errors import CaptureError
from ..ir.builder import Builder, capture, cotangents_of
from ..ir.nodes import Block, Mask, Op, Value
from ..ir.printing import to_text
from ..observer import Residuals
from .reverse import Derivative, Policy, derivative


class Reverse(Op):
    """The joint graph's last node, which owns the reverse block."""

    name = "call"
    returns_sequence = True

    def function(self, blocks: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        return blocks[0]


class Lifted(NamedTuple):
    f: Block
    df: Block
    vjps: list[int]
    """The outputs of `f` whose vjps `df` takes first."""
    captured_inputs: list[int]
    captured_outputs: list[int]


def whole_derivative(block: Block, mask: Mask, policy: Policy) -> Derivative:
    return derivative(block, mask, (True,) * len(block.outputs), policy)


def joint(block: Block, mask: Mask, residuals: Residuals) -> Block:
    """Takes the inputs, then the output vjps. Gives the outputs, then the gradients."""
    found = whole_derivative(block, mask, Policy(residuals, second_order=False))
    backward, count = found.backward, len(found.given)
    vjps, gradients = backward.inputs[:count], [*compress(backward.outputs, mask)]
    blocks, captures = capture(Block("reverse", vjps, backward.nodes, gradients))
    builder = Builder("joint")
    builder.take([*block.inputs, *vjps])
    builder.nodes += found.forward
    results = cotangents_of([*compress(block.inputs, mask)])
    builder.emit(Reverse(), [*vjps, *captures], results, blocks)
    return builder.finish([*block.outputs, *results])


def lift(block: Block, mask: Mask, residuals: Residuals) -> Lifted:
    found = whole_derivative(block, mask, Policy(residuals))
    inputs = {value: position for position, value in enumerate(block.inputs)}
    temporaries = [v for v in found.saved if v not in inputs and v not in block.outputs]
    outputs = [*block.outputs, *temporaries]
    captured_inputs = [inputs[value] for value in found.saved if value in inputs]
    captured_outputs = sorted(outputs.index(value) for value in found.saved if value not in inputs)

    # An input or a real output that is saved needs no vjp of its own.
    taken = found.backward.inputs
    seeds: dict[Value, Value] = {
        found.saved[position]: vjp
        for position, vjp in zip(found.seeded, taken[len(found.given) :], strict=False)
        if found.saved[position] in temporaries
    }
    df = Builder("df")
    vjps = df.take(taken[: len(found.given)])
    df.take(list(seeds.values()))
    df.take([block.inputs[position] for position in captured_inputs])
    df.take([value for position in captured_outputs if (value := outputs[position])])
    args = [*vjps, *(seeds.get(found.saved[position]) for position in found.seeded), *found.saved]
    gradients = df.inline(found.backward, args)
    return Lifted(
        replace(block, name="f", nodes=found.forward, outputs=outputs),
        df.finish([*compress(gradients, mask)]),
        [*found.given, *map(outputs.index, seeds)],
        captured_inputs,
        captured_outputs,
    )


@dataclass(frozen=True)
class CallGraphs:
    """The graphs of a direct call, as text. They are made only when asked for."""

    block: Block
    mask: Mask
    residuals: Residuals

    def __call__(self) -> dict[str, str]:
        texts = {"forward": to_text(self.block)}
        try:
            lifted = lift(self.block, self.mask, self.residuals)
            both = joint(self.block, self.mask, self.residuals)
        except CaptureError as error:  # a mask that no iteration had may have no formula
            return texts | dict.fromkeys(("joint", "f", "backward"), f"# {error}")
        blocks = {"joint": both, "f": lifted.f, "backward": lifted.df}
        return texts | {name: to_text(block, self.block) for name, block in blocks.items()}
