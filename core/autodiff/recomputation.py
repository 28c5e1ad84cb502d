"""Trades time for memory: the backward makes residuals again, so the forward need not save them."""

from collections.abc import Container, Sequence
from dataclasses import replace

from ..ir.nodes import Block, Node, Var, free_values, live_nodes


def recomputing(backward: Block, repeatable: Sequence[Node]) -> Block:
    """Begins the backward with those forward nodes that it needs. It then reads their inputs."""
    again = live_nodes(repeatable, free_values(backward))
    return replace(backward, nodes=[*again, *backward.nodes])


def repeatable_nodes(
    block: Block, overwritten: Container[Var] = (), volatile: Container[Var] = ()
) -> list[Node]:
    """The nodes that would give the same results later. In a direct call, an `overwritten` input
    must itself be made again, and a `volatile` one, such as a buffer, may have changed."""
    nodes, remade = [], set()
    for node in block.nodes:
        lost = (v in volatile or (v in overwritten and v not in remade) for v in node.inputs)
        if node.op.repeatable and node.outputs and not any(lost):
            nodes.append(node)
            remade.update(node.outputs)
    return nodes
