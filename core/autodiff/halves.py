"""Joins a derivative's two halves as the joint graph, or parts them as `f` and `df`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from ..exceptions import CaptureError
from ..ir.builder import Builder, cotangents_of, with_captures
from ..ir.nodes import Block, Function, Mask, Op
from ..ir.printing import to_text
from ..observer import Residuals
from .derivative import Policy, derivative


class Reverse(Op):
    """The joint graph's last node, which owns the reverse block."""

    name = "call"
    returns_sequence = True

    def function(self, blocks: Sequence[Function]) -> Function:
        return blocks[0]


class Halves(NamedTuple):
    f: Block
    df: Block
    cotangents: list[int]
    """The outputs of `f` whose cotangents `df` takes first."""
    saved_inputs: list[int]
    saved_outputs: list[int]


def joint(block: Block, mask: Mask, residuals: Residuals) -> Block:
    """Takes the inputs, then the output cotangents. Gives the outputs, then the gradients."""
    found = derivative(block, mask, Policy(residuals, second_order=False))
    backward, count = found.backward, len(found.given)
    given, gradients = backward.inputs[:count], [*compress(backward.outputs, mask)]
    blocks, captures = with_captures(Block("reverse", given, backward.nodes, gradients))
    builder = Builder("joint")
    builder.take([*block.inputs, *given])
    builder.nodes += found.forward
    results = cotangents_of([*compress(block.inputs, mask)])
    builder.emit(Reverse(), [*given, *captures], results, blocks)
    return builder.finish([*block.outputs, *results])


def halves(block: Block, mask: Mask, residuals: Residuals) -> Halves:
    found = derivative(block, mask, Policy(residuals))
    inputs = {value: position for position, value in enumerate(block.inputs)}
    temporaries = [v for v in found.saved if v not in inputs and v not in block.outputs]
    outputs = [*block.outputs, *temporaries]
    saved_inputs = [inputs[value] for value in found.saved if value in inputs]
    saved_outputs = sorted(outputs.index(value) for value in found.saved if value not in inputs)

    # The cotangent of a saved input or output comes the ordinary way, so only temporaries take one.
    taken = found.backward.inputs
    pairs = zip(found.seeded, taken[len(found.given) :], strict=False)
    seeds = {found.saved[p]: d for p, d in pairs if found.saved[p] in temporaries}
    df = Builder("df")
    given = df.take(taken[: len(found.given)])
    df.take(list(seeds.values()))
    df.take([block.inputs[position] for position in saved_inputs])
    df.take([value for position in saved_outputs if (value := outputs[position])])
    args = [*given, *(seeds.get(found.saved[position]) for position in found.seeded), *found.saved]
    gradients = df.inline(found.backward, args)
    return Halves(
        replace(block, name="f", nodes=found.forward, outputs=outputs),
        df.finish([*compress(gradients, mask)]),
        [*found.given, *map(outputs.index, seeds)],
        saved_inputs,
        saved_outputs,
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
            parted = halves(self.block, self.mask, self.residuals)
            both = joint(self.block, self.mask, self.residuals)
        except CaptureError as error:  # a formula that no iteration needed may have no graph
            return texts | dict.fromkeys(("joint", "f", "backward"), f"# {error}")
        blocks = {"joint": both, "f": parted.f, "backward": parted.df}
        return texts | {name: to_text(block, self.block) for name, block in blocks.items()}
