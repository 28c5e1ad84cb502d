"""The reverse walk: from a block's last node to its first, writing the backward of each.

It alone adds cotangents up. What the backward reads of the forward is *saved*, or recomputed from
what is. The result is in two halves, which `gradient.py` joins or lifts apart.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from ..ir.builder import Builder, cotangents_of
from ..ir.control import Groups, Operator, Reversal
from ..ir.nodes import Block, Mask, Node, Value
from ..ir.ops import pack, unpack
from ..observer import Residuals
from .activity import active_values, call_activity
from .formulas import formula
from .rules import rules_in_force


class Policy(NamedTuple):
    residuals: Residuals
    second_order: bool = True
    """Whether the backward also takes a vjp for each residual, as second derivatives need."""


@dataclass(eq=False)
class Derivative:
    forward: list[Node]
    """The block's nodes. Those of control flow now give their residuals too."""
    saved: list[Value]
    """What the backward reads of the forward, inputs first."""
    given: list[int]
    """The outputs that take a vjp."""
    seeded: list[int]
    """The saved values that take a vjp."""
    backward: Block
    """Takes `[output vjps][saved vjps][saved]`. Gives a gradient, or None, for each input."""

    def are_seeded(self, values: Iterable[Value]) -> Mask:
        seeded = {self.saved[position] for position in self.seeded}
        return tuple(value in seeded for value in values)


def derivative(block: Block, mask: Mask, outputs: Mask, policy: Policy) -> Derivative:
    key = "derivative", mask, outputs, policy, rules_in_force()
    if key not in block.cache:
        block.cache[key] = Walk(block, active_values(block, mask), policy).run(outputs)
    return block.cache[key]


class Walk:
    def __init__(self, block: Block, active: set[Value], policy: Policy) -> None:
        self.block = block
        self.active = active
        self.policy = policy
        self.builder = Builder(f"d_{block.name}")
        self.cotangents: dict[Value, Value | None] = {}
        self.saved: dict[Value, Value | None] = {}
        """Each saved value, and its vjp if it takes one."""
        self.saving: dict[Node, list[Node]] = {}
        """What takes the place of a control-flow node in the forward."""
        self.recomputable: dict[Value, Node] = {}
        self.recomputed: set[Node] = set()

    def run(self, outputs: Mask) -> Derivative:
        block = self.block
        if self.policy.residuals == "recompute":
            for node in block.nodes:
                if self.can_recompute(node):
                    self.recomputable.update(dict.fromkeys(node.outputs, node))
        given = {
            position: value
            for position, value in enumerate(block.outputs)
            if value and outputs[position] and value in self.active
        }
        for value in given.values():
            self.add(value, *self.builder.take([value.cotangent()]))
        for node in reversed(block.nodes):
            if self.reached(node):
                self.builder.origin = node
                if isinstance(node.op, Operator):
                    self.reverse_call(node, node.op)
                else:
                    self.reverse_aten(node)

        forward = [each for node in block.nodes for each in self.saving.get(node, [node])]
        in_order = [*block.inputs, *(value for node in forward for value in node.outputs)]
        saved = [v for v in dict.fromkeys([*in_order, *self.saved]) if v in self.saved]
        vjps = [self.saved[value] for value in saved]
        self.builder.take([*filter(None, vjps), *saved])
        self.builder.nodes[:0] = [node for node in block.nodes if node in self.recomputed]
        backward = self.builder.finish([self.cotangents.get(value) for value in block.inputs])
        seeded = [position for position, vjp in enumerate(vjps) if vjp]
        return Derivative(forward, saved, list(given), seeded, backward)

    def reached(self, node: Node) -> list[int]:
        """The node's outputs that have a cotangent."""
        return [p for p, value in enumerate(node.outputs) if self.cotangents.get(value)]

    def add(self, value: Value, cotangent: Value | None) -> None:
        self.cotangents[value] = self.builder.accumulate(self.cotangents.get(value), cotangent)

    def can_recompute(self, node: Node) -> bool:
        return node.op.repeatable

    def need(self, values: Iterable[Value]) -> None:
        """The backward reads these. Their producers are not yet walked, so vjps are in time."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if node := self.recomputable.get(value):
                if node not in self.recomputed:
                    self.recomputed.add(node)
                    pending += node.inputs
            elif value not in self.saved:
                self.saved[value] = None
                if self.policy.second_order and value in self.active:
                    vjp = self.saved[value] = value.cotangent()
                    self.add(value, vjp)

    def reverse_aten(self, node: Node) -> None:
        inputs = node.inputs
        primals, mask = [*inputs, *node.outputs], tuple(value in self.active for value in inputs)
        while True:
            given = self.reached(node)
            found = formula(node, mask, given)
            reads = [primals[position] for position in found.reads]
            self.check_reads(node, reads)
            self.need(reads)
            # An output that the formula reads is saved, and may now have a vjp of its own.
            if given == self.reached(node):
                break
        cotangents = [self.cotangents[node.outputs[position]] for position in found.op.given]
        receivers = [inputs[position] for position in found.op.handed]
        args = [*cotangents, *reads]
        gradients = self.builder.emit(found.op, args, cotangents_of(receivers), found.blocks)
        for value, gradient in zip(receivers, gradients, strict=True):
            self.add(value, gradient)

    def check_reads(self, node: Node, reads: Sequence[Value]) -> None:
        """A graph's values never change. A direct call's may."""

    def reversal(self, node: Node) -> Reversal:
        return _GraphCall(self, node)

    def reverse_call(self, node: Node, operator: Operator) -> None:
        call = self.reversal(node)
        start = len(self.builder.nodes)
        gradients = operator.backward(self.builder, call)
        read = {value for each in self.builder.nodes[start:] for value in each.inputs}
        self.need(value for value in node.inputs if value in read)
        arguments = [value for group in call.arguments for value in group]
        for value, gradient in zip(arguments, gradients, strict=True):
            if value in self.active:
                self.add(value, gradient)


class CallBackward:
    """The part of a `Reversal` that does not depend on where the blocks' derivatives come from."""

    tapes: list[Value]

    def __init__(self, walk: Walk, node: Node, mask: Mask) -> None:
        assert isinstance(node.op, Operator)
        self.node = node
        self.operator = operator = node.op
        self.selector = node.args[0] if operator.selectors else None
        self.needed = Groups(
            *(
                list(compress(positions, flags))
                for positions, flags in zip(
                    operator.split(range(len(mask))), operator.split(mask), strict=True
                )
            )
        )
        """The positions, among a block's inputs, of those that need a gradient."""
        self.arguments = self.pick(node.args[operator.selectors :])
        self.inputs = self.pick(node.blocks[-1].inputs)
        cotangents = [walk.cotangents.get(value) for value in node.outputs]
        self.d_carries = [cotangents[position] for position in self.needed.carries]
        ys = {p: d for p, d in enumerate(cotangents) if d and p >= operator.carries}
        self.d_ys = list(ys.values())
        self.given = [*self.needed.carries, *ys]
        """The outputs whose cotangents `pull_back` takes."""

    def pick(self, items: Sequence[Value | None]) -> Groups:
        return Groups(*([items[position] for position in group] for group in self.needed))

    def per_iteration(self) -> tuple[list[Value], list[Value], list[Value]]:
        outputs, count = self.node.blocks[-1].outputs, len(self.d_carries)
        given = cotangents_of([outputs[position] or Value("None") for position in self.given])
        frame = Value("frame", "frame")
        return given[:count], given[count:], [frame, frame.cotangent()][: len(self.tapes)]


class _GraphCall(CallBackward):
    """A node whose blocks are differentiated here, and written out in its backward."""

    def __init__(self, walk: Walk, node: Node) -> None:
        mask, _ = call_activity(node, tuple(arg in walk.active for arg in node.args))
        super().__init__(walk, node, mask)
        outputs = tuple(position in self.given for position in range(len(node.outputs)))
        self.blocks = node.blocks[self.operator.tests :]
        self.derivatives = [derivative(block, mask, outputs, walk.policy) for block in self.blocks]

        forward = Builder("")
        tape = self.operator.saving(forward, node, [*map(self._saving, range(len(self.blocks)))])
        walk.saving[node] = forward.nodes
        vjp = walk.saved[tape] = tape.cotangent() if walk.policy.second_order else None
        self.tapes = [tape, vjp] if vjp else [tape]

    def _outer(self, branch: int) -> dict[Value, Value]:
        """Captures are the same in each iteration, so the backward captures them too."""
        groups = self.operator.split(self.blocks[branch].inputs)
        outer = self.operator.split(self.node.args[self.operator.selectors :])
        return dict(zip(groups.captures, outer.captures, strict=True))

    def _in_frame(self, branch: int) -> list[Value]:
        outer = self._outer(branch)
        return [value for value in self.derivatives[branch].saved if value not in outer]

    def _saving(self, branch: int) -> Block:
        block, frame = self.blocks[branch], Value("frame", "frame")
        found, packed = self.derivatives[branch], self._in_frame(branch)
        nodes = [*found.forward, Node(pack(found.are_seeded(packed)), packed, [frame])]
        return Block(block.name, block.inputs, nodes, [*block.outputs, frame], block.note)

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Value],
        cotangents: Sequence[Value],
        sums: Sequence[Value] = (),
        branch: int = 0,
    ) -> Groups:
        found, outer, packed = self.derivatives[branch], self._outer(branch), self._in_frame(branch)
        body.emit(unpack(len(packed)), frames[:1], packed)
        vjps = dict(zip(packed, cotangents_of(packed), strict=True))
        if len(frames) > 1:
            body.emit(unpack(len(packed)), frames[1:], list(vjps.values()))
        by_output = dict(zip(self.given, cotangents, strict=True))
        args = [
            *(by_output[position] for position in found.given),
            *(vjps.get(found.saved[position]) for position in found.seeded),
            *(outer.get(value, value) for value in found.saved),
        ]
        d = self.pick(body.inline(found.backward, args))
        return d._replace(captures=[*map(body.accumulate, sums, d.captures)]) if sums else d
