"""How large each node is, and where its texts stand.

    ╭─▼─ ◆speed 0 ───────╮    operands: an arrow for each wire, then the name tags
    │ ∇sqrt · speed   :12│
    ╰─┬ ∇sum 2×3 0.52 ───╯    results

In the joint view a gradient rises, so a backward node has its operands below.
"""

from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from ..graph import Drawing, Marks, Node, NodeKind
from . import glyphs

NUMBER = 7
"""The cells kept for a magnitude, so that no layout depends on one."""
MARGIN = 2
_NAME = 22
_TITLE = 34
_TAG_ROW = 36


class TagPlace(NamedTuple):
    row: int
    """Counted from the border that has the operands."""
    x: int
    text: str


class Face(NamedTuple):
    width: int
    height: int
    rises: bool
    outlets: tuple[str, ...]
    tags: tuple[TagPlace, ...]


def faces(drawing: Drawing) -> tuple[Face, ...]:
    """For an open node, only the width that its title needs."""
    nodes = drawing.structure.nodes
    wires = [0] * len(nodes)
    for edge in drawing.structure.edges:
        wires[edge.target] += 1
    joint = drawing.structure.view == "joint"
    return tuple(
        _face(node, marks, count, joint and node.backward)
        for node, marks, count in zip(nodes, drawing.marks, wires, strict=True)
    )


def is_end(node: Node) -> bool:
    """An input or output, which is one line of text."""
    return node.kind in (NodeKind.INPUT, NodeKind.OUTPUT)


def title(node: Node, marks: Marks) -> str:
    sign = ""
    if marks.key and (node.open or node.kind != NodeKind.OPERATOR):
        sign = glyphs.OPEN if node.open else glyphs.CLOSED
    elif node.carry:
        sign = glyphs.CARRY
    short = node._replace(name=clip(node.name, _NAME), label=clip(node.label, _TITLE))
    return " ".join(filter(None, (sign, short.title, marks.caption)))


def alarm(marks: Marks) -> str:
    if marks.failed:
        return f"{glyphs.FAULT} failed"
    return f"{glyphs.FAULT} born" if marks.born else ""


def line_label(node: Node) -> str:
    return f":{node.line}" if node.line else ""


def outlet_width(text: str) -> int:
    """The wire's start, the text, and the magnitude."""
    return 2 + _spaced(text) + NUMBER + 1


def clip(text: str, width: int) -> str:
    """Keeps the end of a long name, which tells `encoder.0.weight` from its fellows."""
    if cell_len(text) <= width:
        return text
    head, tail = set_cell_size(text, 4).rstrip(), text[-width:]
    while cell_len(tail) > width - 5:
        tail = tail[1:]
    return f"{head}…{tail}"


def _face(node: Node, marks: Marks, wires: int, rises: bool) -> Face:
    texts = title(node, marks), shared_shape(node), alarm(marks), line_label(node)
    heading = sum(map(_spaced, texts))
    if node.open:
        return Face(heading + 1, 0, rises, (), ())
    outlets = _outlet_texts(node)
    if is_end(node):
        return Face(3 + heading + sum(map(_spaced, outlets)) + NUMBER, 1, rises, outlets, ())
    width = max(heading + 3, MARGIN + sum(map(outlet_width, outlets)) + 1, 2 * wires + 3)
    tags: list[TagPlace] = []
    row, x = 0, MARGIN + 2 * wires
    for tag in node.tags:
        text = glyphs.SAVED * tag.saved + clip(tag.name, _NAME)
        needed = 1 + _spaced(text) + NUMBER + 1
        if x > MARGIN and x + needed > max(width, _TAG_ROW):
            row, x = row + 1, 1
        tags.append(TagPlace(row, x, text))
        x += needed
        width = max(width, x + 1)
    return Face(width, 3 + row, rises, outlets, tuple(tags))


def shared_shape(node: Node) -> str:
    """The shape that several results all have. It is given once, after the title."""
    shapes = {outlet.shape for outlet in node.outlets}
    return clip(shapes.pop(), _NAME) if len(node.outlets) > 1 and len(shapes) == 1 else ""


def _outlet_texts(node: Node) -> tuple[str, ...]:
    texts = []
    for outlet in node.outlets:
        name = "" if outlet.name == node.name or is_end(node) else clip(outlet.name, _NAME)
        shape = "" if shared_shape(node) else clip(outlet.shape, _NAME)
        texts.append(glyphs.SAVED * outlet.saved + " ".join(filter(None, (name, shape))))
    return tuple(texts)


def _spaced(text: str) -> int:
    return cell_len(text) + 1 if text else 0
