"""Writes blocks, one node at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .nodes import Block, Node, Op, Var, free_values, live_nodes
from .ops import ACCUMULATE


class Builder:
    """A block in the making. It may read outer values: `with_captures` makes them inputs."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.origin: Node | None = None
        """The forward node whose backward is being written."""

    def take(self, values: Sequence[Var]) -> list[Var]:
        """Makes the values the block's next inputs."""
        self.inputs += values
        return list(values)

    def emit(
        self, op: Op, args: Sequence[Any], outputs: Sequence[Var], blocks: Sequence[Block] = ()
    ) -> list[Var]:
        site = self.origin.site if self.origin else None
        self.nodes.append(Node(op, args, outputs, blocks=blocks, site=site, origin=self.origin))
        return list(outputs)

    def accumulate(self, total: Var | None, gradient: Var | None) -> Var | None:
        if total is None or gradient is None:
            return total or gradient
        result = replace(total)
        self.nodes.append(Node(ACCUMULATE, [total, gradient], [result]))
        return result

    def inline(self, block: Block, args: Sequence[Var | None]) -> list[Var | None]:
        """Copies a block's nodes here. Sums with what is known to be None fall away."""
        known: dict[Any, Any] = dict(zip(block.inputs, args, strict=True))
        for node in block.nodes:
            operands, kwargs = node.arguments(lambda value: known.get(value, value))
            if node.op is ACCUMULATE and None in operands:
                known[node.outputs[0]] = operands[0] or operands[1]
            else:
                self.nodes.append(replace(node, args=operands, kwargs=kwargs))
        return [known.get(value, value) for value in block.outputs]

    def finish(self, outputs: Sequence[Var | None]) -> Block:
        return Block(self.name, self.inputs, live_nodes(self.nodes, outputs), outputs)


def with_captures(*blocks: Block) -> tuple[list[Block], list[Var]]:
    """Gives the blocks of one node what any of them reads from outside, as their last inputs."""
    captures = list(dict.fromkeys(value for block in blocks for value in free_values(block)))
    return [replace(block, inputs=[*block.inputs, *captures]) for block in blocks], captures


def cotangents_of(values: Sequence[Var]) -> list[Var]:
    return [value.cotangent() for value in values]
