"""What the nodes, tags and frames of a drawable graph say, and how they look."""

from ...graph import Marks, Node, NodeKind, Outlet, Quantity, Tag
from ...text.words import number
from ..graphviz.diagram import Card, Frame, Row, row_of
from ..graphviz.markup import Text, shortened
from ..theme import Theme
from . import styles

_WIDEST_NUMBER = "norm 8.88e-88"
_WIDEST_SCALAR = "✗ NaN born"
_BETWEEN = 10
_WIDEST_CAPTION = " 8888–8888"
_LONGEST_NAME = 34
_ENDS = {NodeKind.INPUT: "in", NodeKind.OUTPUT: "out"}


def node_id(index: int) -> str:
    return f"n{index}"


def tag_card(id_: str, tag: Tag, quantity: Quantity, theme: Theme) -> Card:
    style = styles.saved(theme) if tag.saved else styles.operand(theme, is_gradient(tag))
    if quantity.fault:
        style = styles.tainted(theme, style)
    return Card(id_, style, _value(tag, quantity, theme, theme.text))


def is_gradient(tag: Tag) -> bool:
    return tag.name.startswith(("∇", "gradient")) and not tag.saved


def _title(node: Node, marks: Marks, color: str, size: float) -> tuple[Text, int]:
    """The title, and the width to reserve for it whatever the caption."""
    title = node._replace(name=shortened(node.name, _LONGEST_NAME)).title
    text = Text(f"{title} {marks.caption}".strip(), color, size, bold=True)
    widest = text._replace(words=title + (_WIDEST_CAPTION if marks.caption else ""))
    return text, max(text.width, widest.width)


def frame_of(id_: str, node: Node, marks: Marks, theme: Theme) -> Frame:
    title, width = _title(node, marks, theme.muted, 11)
    line = f"   line {node.line}" if node.line else ""
    width += title._replace(words=line).width
    title = title._replace(words=title.words + line)
    return Frame(id_, title, width, styles.frame(theme.forward.line))


def node_card(
    id_: str, node: Node, marks: Marks, values: list[tuple[Outlet, Quantity]], theme: Theme
) -> Card:
    is_end = node.kind in _ENDS
    style = (styles.operand if is_end else styles.operator)(theme, node.backward)
    ink, faint = theme.text, theme.muted
    is_tainted = any(quantity.fault for _, quantity in values)
    if node.kind in (NodeKind.UNTAKEN, NodeKind.GAP):
        style, ink = styles.absent(theme), theme.muted
    elif marks.born or marks.failed:
        style, ink, faint = styles.culprit(theme, style), theme.paper, theme.paper
    elif is_tainted:
        style = styles.tainted(theme, style)

    title, width = _title(node, marks, ink, 12)
    note = Text(_note(node), faint, 9)
    if marks.failed or (marks.born and not is_tainted):
        title = title._replace(words=f"✗ {title.words} {'raised' if marks.failed else marks.born}")
    width = max(title.width, width) + _BETWEEN
    head = Row((title, note), width + note.width) if note.words else Row((title,), width)
    rows = [
        _value(
            outlet._replace(name="") if outlet.name == node.name else outlet,
            quantity,
            theme,
            ink,
            marks.born,
        )
        for outlet, quantity in values
    ]
    outlets = tuple(rows) if len(rows) > 1 else tuple((_level(*r),) for r in rows)
    return Card(id_, {**style, "class": f"line-{node.line}"}, (head,), outlets)


def _note(node: Node) -> str:
    if node.kind in _ENDS:
        return ("carry " if node.carry else "") + _ENDS[node.kind]
    return f"line {node.line}" if node.line else ""


def _value(
    value: Outlet | Tag, quantity: Quantity, theme: Theme, ink: str, born: str = ""
) -> tuple[Row, Row]:
    """Its name and shape, and its magnitude."""
    words = [shortened(value.name, _LONGEST_NAME), f"[{value.shape}]" if value.shape else ""]
    if isinstance(value, Outlet) and value.saved:
        words.append("saved")
    is_norm = value.bundle or not set(value.shape.split("×")) <= {"", "1"}
    if quantity.fault:
        color = theme.fault.line if ink == theme.text else ink
        size = Text(f"✗ {quantity.fault}" + " born" * (born == quantity.fault), color, bold=True)
    elif quantity.magnitude is None:
        size = Text("", ink)
    else:
        size = Text("norm " * is_norm + number(quantity.magnitude + 0), ink)
    widest = Text(_WIDEST_NUMBER if is_norm else _WIDEST_SCALAR, ink) if size.words else size
    return row_of(Text(" ".join(filter(None, words)), ink, 10)), Row((size,), widest.width)


def _level(about: Row, size: Row) -> Row:
    if not (about.width and size.width):
        return about if about.width else size
    return Row((*about.texts, *size.texts), about.width + _BETWEEN + size.width)
