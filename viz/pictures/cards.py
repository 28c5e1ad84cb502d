"""Turns a drawable graph, or its forward or backward half, into a diagram."""

from collections.abc import Callable

from ...tracer.recording import NONE
from ..graph import Drawing, Marks, Node, NodeKind, Outlet, Quantity, Tag
from ..text import number
from . import styles
from .diagram import Card, Column, Diagram, Frame, Style, Wire
from .markup import Text, shortened
from .theme import Theme

_WIDEST_NUMBER = "norm 8.88e-88"
_WIDEST_SCALAR = "-8.88e-88"
_WIDEST_CAPTION = " 8888–8888"
_LONGEST_NAME = 34
_CAPTIONED = (NodeKind.BOX, NodeKind.FOLD, NodeKind.GAP)


def node_id(index: int) -> str:
    return f"n{index}"


def diagram_of(
    drawing: Drawing,
    theme: Theme,
    backward: bool | None = None,
    shows_tag: Callable[[Tag], bool] = lambda _: True,
) -> Diagram:
    """All of a drawing; or with `backward` one half of a joint one, the backward running upward."""
    nodes = drawing.structure.nodes
    diagram = Diagram(upward=bool(backward))
    side = {None: "g", False: "f", True: "b"}[backward]
    shown = {i for i, n in enumerate(nodes) if not n.open and backward in (None, n.backward)}
    framing: set[int] = set()
    for index in reversed(range(len(nodes))):
        if index in shown or index in framing:
            framing.add(nodes[index].parent)

    for index, (node, marks) in enumerate(zip(nodes, drawing.marks, strict=True)):
        frame = f"{side}{node.parent}" if node.parent != NONE else ""
        if index in framing:
            diagram.frames.append(_frame(f"{side}{index}", node, marks, theme, frame))
        if index not in shown:
            continue
        diagram.cards.append(_card(node_id(index), node, marks, theme, frame))
        for place, (tag, quantity) in enumerate(zip(node.tags, marks.tags, strict=True)):
            if shows_tag(tag):
                _add_tag(diagram, f"t{index}_{place}", index, tag, quantity, theme, frame)

    for place, (edge, flow) in enumerate(zip(drawing.structure.edges, drawing.flows, strict=True)):
        if edge.target not in shown:
            continue
        outlets = nodes[edge.source].outlets
        if edge.source in shown:
            style = styles.cut_wire(theme) if edge.cut else _wire(flow, edge.gradient, theme)
            outlet = edge.outlet if len(outlets) > 1 else None
            diagram.wires.append(Wire(node_id(edge.source), node_id(edge.target), style, outlet))
        else:
            name, shape, saved, bundle = outlets[edge.outlet]
            tag = Tag(name or nodes[edge.source].title, shape, edge.slot, saved, bundle)
            parent = nodes[edge.target].parent
            frame = f"{side}{parent}" if parent != NONE else ""
            _add_tag(diagram, f"e{place}", edge.target, tag, flow, theme, frame)
    return diagram


def tag_card(id_: str, tag: Tag, quantity: Quantity, theme: Theme, frame: str = "") -> Card:
    style = styles.saved(theme) if tag.saved else styles.operand(theme, _is_gradient(tag))
    if quantity.fault:
        style = styles.tainted(theme, style)
    return Card(id_, style, _value(tag, quantity, theme, theme.text), frame=frame)


def _add_tag(
    diagram: Diagram, id_: str, reader: int, tag: Tag, quantity: Quantity, theme: Theme, frame: str
) -> None:
    diagram.cards.append(tag_card(id_, tag, quantity, theme, frame))
    style = _wire(quantity, _is_gradient(tag), theme)
    if tag.saved and not quantity.fault:
        style = styles.saved_wire(theme)
    diagram.wires.append(Wire(id_, node_id(reader), style))


def _is_gradient(tag: Tag) -> bool:
    return tag.name.startswith("∇") and not tag.saved


def _wire(quantity: Quantity, gradient: bool, theme: Theme) -> Style:
    if quantity.fault:
        return styles.fault_wire(theme)
    if gradient and quantity.magnitude is not None:
        return styles.gradient_wire(theme, quantity.magnitude)
    return styles.value_wire(theme)


def _title(node: Node, marks: Marks, color: str, size: float) -> tuple[Text, int]:
    """The title, and the width to reserve for it whatever the caption."""
    title = node._replace(name=shortened(node.name, _LONGEST_NAME)).title
    text = Text(f"{title} {marks.caption}".strip(), color, size, bold=True)
    widest = text._replace(words=title + (_WIDEST_CAPTION if node.kind in _CAPTIONED else ""))
    return text, max(text.width, widest.width)


def _frame(id_: str, node: Node, marks: Marks, theme: Theme, parent: str) -> Frame:
    title, width = _title(node, marks, theme.muted, 11)
    line = f"   line {node.line}" if node.line else ""
    width += title._replace(words=line).width
    title = title._replace(words=title.words + line)
    return Frame(id_, title, width, styles.frame(theme.forward.line), parent)


def _card(id_: str, node: Node, marks: Marks, theme: Theme, frame: str) -> Card:
    if node.kind in (NodeKind.UNTAKEN, NodeKind.GAP):
        title, width = _title(node, marks, theme.muted, 12)
        note = Text("not taken" if node.kind == NodeKind.UNTAKEN else "not kept", theme.muted, 10)
        head = Column((title, note), max(width, note.width))
        style, ink, faint = styles.absent(theme), theme.muted, theme.muted
    else:
        style, ink, faint = _look(node, marks, theme)
        head = _head(node, marks, ink, faint)
    outlets = tuple(
        _value(outlet, quantity, theme, ink, named=outlet.name != node.name or node.backward)
        for outlet, quantity in zip(node.outlets, marks.outlets, strict=True)
    )
    if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT) and len(outlets) == 1:
        outlets = (_value(node.outlets[0], marks.outlets[0], theme, ink, named=False),)
    return Card(id_, {**style, "class": f"line-{node.line}"}, head, outlets, frame)


def _look(node: Node, marks: Marks, theme: Theme) -> tuple[Style, str, str]:
    """A card's style, and the colours of its main and its lesser text."""
    is_end = node.kind in (NodeKind.INPUT, NodeKind.OUTPUT)
    style = (styles.operand if is_end else styles.operator)(theme, node.backward)
    if marks.born or marks.failed:
        return styles.culprit(theme, style), theme.paper, theme.paper
    if any(quantity.fault for quantity in marks.outlets):
        style = styles.tainted(theme, style)
    return style, theme.text, theme.muted


def _head(node: Node, marks: Marks, ink: str, faint: str) -> Column:
    title, width = _title(node, marks, ink, 12)
    if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT):
        role = "carry" if node.carry else ""
        note = Text(f"{role} {'in' if node.kind == NodeKind.INPUT else 'out'}".strip(), faint, 9)
        return Column((title, note), max(width, note.width))
    where = f"line {node.line}" if node.line else ""
    event = f"{marks.born} born" if marks.born else "raised" if marks.failed else ""
    note = Text(" · ".join(filter(None, (event, where))), faint, 9, bold=bool(event))
    widest = Text(f"NaN born · {where}", faint, 9, bold=True)
    return Column((title, note), max(width, widest.width))


def _value(
    value: Outlet | Tag, quantity: Quantity, theme: Theme, ink: str, named: bool = True
) -> Column:
    """A line for the name and shape, if there is either, and a line for the magnitude."""
    name = shortened(value.name, _LONGEST_NAME) if named else ""
    words = [name, f"[{value.shape}]" if value.shape else ""]
    if isinstance(value, Outlet) and value.saved:
        words.append("saved")
    about = Text(" ".join(filter(None, words)), ink, 10)
    is_norm = bool(value.shape or value.bundle)
    color = theme.fault.line if quantity.fault and ink == theme.text else ink
    size = Text(magnitude(quantity, is_norm), color, 11, bold=bool(quantity.fault))
    widest = Text(_WIDEST_NUMBER if is_norm else _WIDEST_SCALAR, ink, 11)
    return Column((about, size) if about.words else (size,), max(about.width, widest.width))


def magnitude(quantity: Quantity, is_norm: bool) -> str:
    if quantity.fault:
        return f"✗ {quantity.fault}"
    if quantity.magnitude is None:
        return "–"
    return ("norm " if is_norm else "") + number(quantity.magnitude)
