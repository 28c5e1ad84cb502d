import itertools
import random

import pytest

from gradwalk.viz.graph import (
    Caption,
    Drawing,
    DrawnNode,
    Edge,
    Marks,
    NodeKind,
    Quantity,
    Structure,
    Tag,
)
from gradwalk.viz.ui.canvas.channel import Jog, assign_tracks
from gradwalk.viz.ui.canvas.faces import Density
from gradwalk.viz.ui.canvas.paint import Scene
from support.wires import assert_wires_match

NAMES = ["", "h", "速度", "a_very_long_name_for_a_small_tensor", "e\u0301"]


def random_drawing(seed, view):
    """Nested boxes, and wires at random that all agree with the order of the nodes."""
    rng = random.Random(seed)
    nodes, boxes, forward, backward = [], [-1], [], []

    def add(is_backward, partner=-1):
        outlets = [
            Caption(rng.choice(NAMES), rng.choice(["", "2×3"])) for _ in range(rng.randint(1, 3))
        ]
        tags = [Tag(Caption(rng.choice(NAMES[1:]), ""), 0) for _ in range(rng.choice([0, 0, 1, 4]))]
        (backward if is_backward else forward).append(len(nodes))
        node = DrawnNode(NodeKind.STEP, "op", rng.choice(NAMES), 1, is_backward, boxes[-1])
        nodes.append(node._replace(partner=partner, outlets=tuple(outlets), tags=tuple(tags)))

    for _ in range(rng.randint(2, 24)):
        if rng.random() < 0.2:
            nodes.append(
                DrawnNode(NodeKind.BOX, "box", rng.choice(NAMES), parent=boxes[-1], open=True)
            )
            boxes.append(len(nodes) - 1)
        if view == "joint" and rng.random() < 0.7:
            add(False, len(nodes) + 1)
            add(True, len(nodes) - 1)
        else:
            add(view == "joint" and rng.random() < 0.5)
        if len(boxes) > 1 and rng.random() < 0.3:
            boxes.pop()
    edges = []
    for order in (forward, backward[::-1]):
        for place, target in enumerate(order[1:], 1):
            for slot in range(rng.randint(0, 3)):
                source = rng.choice(order[max(place - 6, 0) : place])
                outlet = rng.randrange(len(nodes[source].outlets))
                edges.append(Edge(source, outlet, target, slot, nodes[source].backward))
    ids = itertools.count()

    def sizes(items):
        return tuple(Quantity(next(ids), rng.lognormvariate(0, 30)) for _ in items)

    marks = tuple(Marks(0, 1, "", sizes(node.outlets), sizes(node.tags)) for node in nodes)
    structure = Structure(view, tuple(nodes), tuple(edges))
    return Drawing(structure, marks, sizes(edges), 0, -1, (), ())


@pytest.mark.parametrize("view", ["forward", "joint"])
@pytest.mark.parametrize("density", Density)
def test_wires_of_random_graphs_join_the_right_nodes(view, density):
    for seed in range(100):
        assert_wires_match(Scene.of(random_drawing(seed, view), density))


def test_nodes_lie_inside_their_boxes_and_beside_their_partners():
    for seed in range(30):
        scene = Scene.of(random_drawing(seed, "joint"))
        shapes = scene.layout.shapes
        for node, shape in zip(scene.drawing.structure.nodes, shapes, strict=True):
            if node.parent != -1:
                box = shapes[node.parent]
                assert box.x < shape.x and shape.x + shape.width < box.x + box.width
                assert box.y < shape.y and shape.y + shape.height < box.y + box.height
            if node.partner != -1 and node.backward:
                assert shapes[node.partner].y == shape.y and shapes[node.partner].x < shape.x


def test_the_tracer_notices_a_wrong_wire():
    scene = Scene.of(random_drawing(3, "forward"))
    first, *rest = scene.drawing.structure.edges
    structure = scene.drawing.structure._replace(edges=(first._replace(target=0), *rest))
    wrong = Drawing(structure, scene.drawing.marks, scene.drawing.flows, 0, -1, (), ())
    with pytest.raises(AssertionError):
        assert_wires_match(Scene(wrong, scene.layout))


def test_two_wires_that_swap_columns_are_parted_at_a_free_one():
    tracks = assign_tracks([Jog(0, (0,), (4,)), Jog(1, (4,), (0,))])
    assert len({track for _, track in tracks}) == 3
    assert [run.joint in (None, 0, 4) for run, _ in tracks] == [False, True, False]
