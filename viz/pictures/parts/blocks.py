"""Turns one of core's graphs into a drawable graph. It has not run, so it has no magnitudes."""

from ....core.ir.nodes import Block, Node, TensorSpec, Var
from ....core.ir.ops import Pullback
from ....core.ir.printing import forward_names
from ....tracer.plain import plain
from ....tracer.store import NONE
from ...graph import Caption, Drawing, DrawnNode, Edge, Marks, NodeKind, Quantity, Structure

_UNMEASURED = Quantity(NONE, None)


def drawing_of(block: Block, forward: Block | None) -> Drawing:
    """`forward` is the block that this one was derived from, which names the values."""
    builder = _BlockDrawer(forward_names(forward or block))
    pending = [(block, NONE)]
    for inner, parent in pending:
        pending += builder.add_block(inner, parent)
    nodes, edges = tuple(builder.nodes), tuple(builder.edges)
    marks = tuple(Marks(0, 0, "", (_UNMEASURED,) * len(node.outlets)) for node in nodes)
    view = "joint" if any(node.backward for node in nodes) else "forward"
    return Drawing(
        Structure(view, nodes, edges), marks, (_UNMEASURED,) * len(edges), 0, NONE, (), ()
    )


class _BlockDrawer:
    def __init__(self, names: dict[Var, str]) -> None:
        self.nodes: list[DrawnNode] = []
        self.edges: list[Edge] = []
        self._names = names
        self._made: dict[Var, tuple[int, int]] = {}

    def add_block(self, block: Block, parent: int) -> list[tuple[Block, int]]:
        """Returns the blocks nested in it, each with its cluster."""
        nested = []
        for value in block.inputs:
            end = DrawnNode(NodeKind.INPUT, "", self._name(value), backward=bool(value.primal))
            self._add(end._replace(parent=parent), [], [value])
        for node in block.nodes:
            blocks = [] if isinstance(node.op, Pullback) else node.blocks
            around = self._cluster(node.op.name, parent) if blocks else parent
            self._add(self._operator(node)._replace(parent=around), node.inputs, list(node.outputs))
            nested += [(inner, self._cluster(inner.name, around)) for inner in blocks]
        for value in filter(None, block.outputs):
            end = DrawnNode(NodeKind.OUTPUT, "", self._name(value), backward=bool(value.primal))
            self._add(end._replace(parent=parent), [value], [])
        return nested

    def _operator(self, node: Node) -> DrawnNode:
        shown = node.origin if node.origin and isinstance(node.op, Pullback) else node
        label = shown.op.name.removeprefix("aten.").removesuffix(".default")
        name = self._name(shown.outputs[0]) if len(shown.outputs) == 1 else ""
        line = shown.site.line if shown.site else 0
        if shown is not node:
            return DrawnNode(NodeKind.OPERATOR, f"∇{label}", name, line, backward=True)
        backward = bool(node.origin) or any(value.primal for value in node.outputs)
        return DrawnNode(NodeKind.STEP, label, name, line, backward)

    def _cluster(self, label: str, parent: int) -> int:
        self.nodes.append(DrawnNode(NodeKind.BOX, plain(label), parent=parent, open=True))
        return len(self.nodes) - 1

    def _add(self, node: DrawnNode, reads: list[Var], makes: list[Var]) -> None:
        index = len(self.nodes)
        self.edges += [Edge(*self._made[value], index, slot) for slot, value in enumerate(reads)]
        self._made.update({value: (index, outlet) for outlet, value in enumerate(makes)})
        outlets = tuple(Caption(self._name(value), _shape(value)) for value in makes)
        self.nodes.append(node._replace(outlets=outlets))

    def _name(self, value: Var) -> str:
        if value.primal and value not in self._names:
            return f"∇{self._name(value.primal)}"
        return plain(self._names.get(value) or value.name)


def _shape(value: Var) -> str:
    type_ = value.type
    return "×".join(map(str, type_.shape)) if isinstance(type_, TensorSpec) else ""
