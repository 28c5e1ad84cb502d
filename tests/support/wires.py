"""Follows the wires of a painted graph sign by sign, as a reader's eye would."""

from collections import Counter

from gradwalk.viz.graph import NodeKind
from gradwalk.viz.ui.canvas.paint import Painter

N, S, W, E = (0, -1), (0, 1), (-1, 0), (1, 0)
WAYS = {
    "│║": (N, S), "─═": (W, E), "╯╝": (N, W), "╮╗": (S, W), "╰╚": (N, E), "╭╔": (S, E),
    "┤╣": (N, S, W), "├╠": (N, S, E), "┴╩": (N, W, E), "┬╦": (S, W, E), "┼╬": (N, S, W, E),
}  # fmt: skip
WAYS = {sign: ways for signs, ways in WAYS.items() for sign in signs}
STARTS = {"┬": S, "┯": S, "╨": N}


def assert_wires_match(scene, step=10**9):
    """The wires that can be traced are exactly the drawing's edges, and no nodes overlap."""
    layout, structure = scene.layout, scene.drawing.structure
    painter = Painter(scene, step)
    grid = [[sign for sign, _ in painter.cells(y, 0, layout.width)] for y in range(layout.height)]
    owner = {}
    for index, (node, shape) in enumerate(zip(structure.nodes, layout.shapes, strict=True)):
        if not node.open:
            for x in range(shape.x, shape.x + shape.width):
                for y in range(shape.y, shape.y + shape.height):
                    assert owner.setdefault((x, y), index) == index, painter.text()
    traced = Counter()
    for (x, y), index in owner.items():
        sign, way = grid[y][x], None
        if sign in "⊕○" and sign:
            way = N if structure.view == "joint" and structure.nodes[index].backward else S
            way = way if any(edge.source == index for edge in structure.edges) else None
        elif structure.nodes[index].kind != NodeKind.INPUT:
            way = STARTS.get(sign)
        elif x == layout.shapes[index].x and sign in WAYS:
            way = WAYS[sign][0]
        if way:
            value = painter.value_at(x, y)
            traced.update((index, value, end) for end in _follow(grid, owner, x, y, way))
    marks = scene.drawing.marks
    edges = Counter(
        (edge.source, marks[edge.source].outlets[edge.outlet].value, edge.target)
        for edge in structure.edges
    )
    assert traced == edges, painter.text()


def _follow(grid, owner, x, y, way):
    ends, stack, seen = [], [(x, y, way)], set()
    while stack:
        x, y, way = stack.pop()
        x, y, back = x + way[0], y + way[1], (-way[0], -way[1])
        sign = grid[y][x]
        if (x, y) in owner:
            assert sign in ("▼⊘╰╯┗┛" if way == S else "▲╔╭╮┏┓") and way in (N, S), (x, y, sign)
            ends.append(owner[x, y])
        elif way in (W, E) and sign in "│║":
            stack.append((x, y, way))
        else:
            assert back in WAYS.get(sign, ()) and (x, y) not in seen, (x, y, sign)
            seen.add((x, y))
            stack += [(x, y, onward) for onward in WAYS[sign] if onward != back]
    return ends
