"""A drawing as plain text: one line for each node."""

from collections import defaultdict

from ..text.words import number
from .model import Caption, Drawing, Measure, NodeKind, Quantity


def listing(drawing: Drawing) -> str:
    """Each node's number, title and line, then `←` what it reads and `→` what it makes."""
    nodes = drawing.structure.nodes
    operands: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
    for edge in drawing.structure.edges:
        outlet = f".{edge.outlet}" if len(nodes[edge.source].outlets) > 1 else ""
        cut = " (detached)" if edge.cut else ""
        operands[edge.target].append((edge.slot, f"%{edge.source}{outlet}{cut}"))
    lines, depths = [], {-1: -1}
    for index, (node, marks) in enumerate(zip(nodes, drawing.marks, strict=True)):
        depths[index] = depths[node.parent] + 1
        role = node.kind.value if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT) else ""
        words = ["" if node.open else f"%{index}", role, node.title, marks.caption]
        words += ["(carry)" * node.carry, f"(line {node.line})" * bool(node.line)]
        tags = [
            (tag.slot, _value(tag.caption, size))
            for tag, size in zip(node.tags, marks.tags, strict=True)
        ]
        if reads := sorted(operands[index] + tags):
            words.append(" ← " + ", ".join(text for _, text in reads))
        made = [
            _value(out._replace(name="") if out.name == node.name else out, size)
            for out, size in zip(node.outlets, marks.outlets, strict=True)
        ]
        if made:
            words.append(" → " + ", ".join(made))
        words += [f" ✗ {marks.born} born here" * bool(marks.born), " ✗ failed" * marks.failed]
        lines.append("  " * depths[index] + " ".join(filter(None, words)) + ":" * node.open)
    return "\n".join([*lines, *drawing.notes])


def _value(caption: Caption, size: Quantity) -> str:
    amount = str(size.fault) or ("" if size.magnitude is None else number(size.magnitude))
    saved = "(saved)" if caption.saved and caption.measure != Measure.BYTES else ""
    return " ".join(filter(None, (caption.words(size), amount, saved)))
