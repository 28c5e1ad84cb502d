"""A block's derivative: the reverse walk's backward, and a forward that saves what it reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..ir.builder import Builder, cotangents_of
from ..ir.control import Cotangents, Groups, Reversal
from ..ir.nodes import Block, Mask, Node, Var, free_values
from ..ir.ops import pack, unpack
from ..observer import Residuals
from .activity import active_values, call_activity
from .recomputation import recomputing, repeatable_nodes
from .reverse import ReversalOf, reverse_walk
from .rules import rules_in_force
from .second_order import with_residuals_as_outputs


class Policy(NamedTuple):
    residuals: Residuals
    second_order: bool = True
    """Whether the backward takes cotangents for its residuals too."""


@dataclass(eq=False)
class Derivative:
    forward: list[Node]
    """The block's nodes. Those of control flow now give their frames too."""
    saved: list[Var]
    """What the backward reads of the forward, inputs first."""
    given: list[int]
    """The positions of the outputs that take a cotangent."""
    seeded: list[int]
    """The positions in `saved` that take one, for second derivatives."""
    backward: Block
    """Takes those cotangents, then `saved`. Gives a gradient, or None, for each input."""

    @property
    def receivers(self) -> list[int]:
        """The positions of the inputs that get a gradient."""
        return [position for position, each in enumerate(self.backward.outputs) if each]

    def are_seeded(self, values: Iterable[Var]) -> Mask:
        seeded = {self.saved[position] for position in self.seeded}
        return tuple(value in seeded for value in values)


def derivative(block: Block, mask: Mask, policy: Policy, outputs: Mask | None = None) -> Derivative:
    """From the masked outputs, or all of them, to the masked inputs."""
    key = "derivative", mask, outputs, policy, rules_in_force()
    if key not in block.cache:
        active = active_values(block, mask)
        reversal_of = partial(_GraphReversal, active, policy)
        repeatable = repeatable_nodes(block) if policy.residuals == "recompute" else []
        block.cache[key] = derive(
            block, active, reversal_of, repeatable, outputs, policy.second_order
        )
    return block.cache[key]


def derive(
    block: Block,
    active: set[Var],
    reversal_of: ReversalOf,
    repeatable: Sequence[Node],
    outputs: Mask | None = None,
    second_order: bool = True,
) -> Derivative:
    """Walks the block, and makes what the backward reads of the forward its inputs."""
    outputs = outputs or (True,) * len(block.outputs)
    given = {p: value for p, value in enumerate(block.outputs) if outputs[p] and value in active}
    calls: dict[Node, Reversal] = {}

    def reverse_call(node: Node, cotangents: Cotangents) -> Reversal:
        calls[node] = reversal_of(node, cotangents)
        return calls[node]

    def walk(more: Sequence[Var]) -> Block:
        backward = reverse_walk(block, [*given.values(), *more], active, reverse_call)
        return recomputing(backward, repeatable)

    backward, seeded = with_residuals_as_outputs(walk, active) if second_order else (walk([]), [])
    cotangents = backward.inputs[: len(given)]
    seeds = dict(zip(seeded, backward.inputs[len(given) :], strict=True))
    needed = dict.fromkeys([*free_values(backward), *seeded])
    for call in calls.values():
        frames, *d_frames = call.residuals
        needed[frames] = None
        for seed in d_frames:  # it is an input of the backward, and no value of the forward
            seeds[frames] = seed
            needed.pop(seed, None)

    forward = [each for n in block.nodes for each in (calls[n].forward if n in calls else [n])]
    in_order = [*block.inputs, *(value for node in forward for value in node.outputs)]
    saved = [value for value in dict.fromkeys([*in_order, *needed]) if value in needed]
    inputs = [*cotangents, *(seeds[value] for value in saved if value in seeds), *saved]
    positions = [position for position, value in enumerate(saved) if value in seeds]
    return Derivative(forward, saved, [*given], positions, replace(backward, inputs=inputs))


class _GraphReversal(Reversal):
    """Each block is differentiated in its turn. Its forward then packs its residuals in a frame,
    and its backward unpacks them."""

    def __init__(
        self, active: set[Var], policy: Policy, node: Node, cotangents: Cotangents
    ) -> None:
        mask, _ = call_activity(node, tuple(arg in active for arg in node.args))
        super().__init__(node, mask, cotangents)
        outputs = tuple(position in self.given for position in range(len(node.outputs)))
        self._blocks = node.blocks[self.operator.tests :]
        self._derivatives = [derivative(block, mask, policy, outputs) for block in self._blocks]

        forward = Builder("")
        frames = self.operator.saving(forward, node, [*map(self._saving, range(len(self._blocks)))])
        self.forward = forward.nodes
        self.residuals = [frames, frames.cotangent()] if policy.second_order else [frames]

    def _layout(self, branch: int) -> tuple[Derivative, dict[Var, Var], list[Var]]:
        """A block's derivative, the outer value of each capture, and what a frame holds.
        Captures are the same in each iteration, so they are in no frame."""
        found = self._derivatives[branch]
        inner = self.operator.split(self._blocks[branch].inputs)
        args = self.operator.split(self.node.args[self.operator.selectors :])
        outer = dict(zip(inner.captures, args.captures, strict=True))
        return found, outer, [value for value in found.saved if value not in outer]

    def _saving(self, branch: int) -> Block:
        block, frame = self._blocks[branch], Var("frame", "frame")
        found, _, packed = self._layout(branch)
        nodes = [*found.forward, Node(pack(found.are_seeded(packed)), packed, [frame])]
        return replace(block, nodes=nodes, outputs=[*block.outputs, frame])

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Var],
        cotangents: Sequence[Var],
        sums: Sequence[Var] = (),
        branch: int = 0,
    ) -> Groups:
        found, outer, packed = self._layout(branch)
        body.emit(unpack(len(packed)), frames[:1], packed)
        d_packed = dict(zip(packed, cotangents_of(packed), strict=True))
        if len(frames) > 1:
            body.emit(unpack(len(packed)), frames[1:], list(d_packed.values()))
        by_output = dict(zip(self.given, cotangents, strict=True))
        args = [
            *(by_output[position] for position in found.given),
            *(d_packed.get(found.saved[position]) for position in found.seeded),
            *(outer.get(value, value) for value in found.saved),
        ]
        d = self.pick(body.inline(found.backward, args))
        return d._replace(captures=[*map(body.accumulate, sums, d.captures)]) if sums else d
