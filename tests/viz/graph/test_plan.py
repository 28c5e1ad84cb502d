"""What a drawing shows and what it leaves out."""

import pytest

from gradwalk.tracer import query
from gradwalk.tracer.query import Fault
from gradwalk.tracer.store import ScopeKind
from gradwalk.viz.graph import NodeKind, Opened, draw, listing
from support import record_case, record_source
from support.graphs import (
    LSTM,
    LSTM_CELL,
    TRAINING,
    TRANSFORMER,
    find,
    iteration,
    recorded,
    rows,
    step_of,
    titles,
    wires,
)

LOOP = """
    import torch
    w = torch.tensor(0.9, requires_grad=True)
    xs = torch.rand({}, requires_grad=True)
    h, ys = torch.zeros(()), []
    for x in xs:
        h = h * w + x
        ys.append(h)
    torch.stack(ys).sum().backward()
"""


def captions(drawing, kind):
    both = zip(drawing.structure.nodes, drawing.marks, strict=True)
    return [marks.caption for node, marks in both if node.kind == kind]


@pytest.mark.parametrize("view", ["forward", "joint", "backward"])
def test_iterations_of_one_shape_share_a_structure(view):
    for recording in (record_case("scan_particle_drag"), recorded(LSTM), recorded(LSTM_CELL)):
        first, second = (draw(recording, iteration(recording, i), view) for i in (1, 2))
        assert first.structure == second.structure
        assert first.marks != second.marks
        assert [marks.key for marks in first.marks] == [marks.key for marks in second.marks]


def test_the_joint_view_pairs_each_operator_with_its_backward():
    recording = recorded(LSTM)
    drawing = draw(recording, iteration(recording, 1), "joint")
    nodes, marks = drawing.structure.nodes, drawing.marks
    operators = [i for i, node in enumerate(nodes) if node.kind == NodeKind.OPERATOR]
    assert len(operators) == 13
    for index in operators:
        partner = nodes[index].partner
        assert nodes[partner].partner == index
        assert recording.step(marks[index].first).origin == marks[partner].first


def test_an_operator_opens_into_its_steps_in_every_iteration():
    recording = record_case("scan_particle_drag")
    key = find(draw(recording, iteration(recording, 3), "backward"), "∇sqrt · speed")[1].key
    drawing = draw(
        recording, iteration(recording, 2), "backward", opened=Opened().setting(key, True)
    )
    (frame,) = (i for i, node in enumerate(drawing.structure.nodes) if node.open)
    assert [node.label for node in drawing.structure.nodes if node.parent == frame] == [
        "mul",
        "div",
    ]
    assert {("∇pow", "div"), ("mul", "div"), ("div", "∇sum")} <= set(wires(drawing))
    assert find(drawing, "div")[1].born == Fault.NAN


def test_a_loop_is_rolled_around_the_step():
    recording = recorded(LOOP.format(9))
    step = step_of(recording, "mul", nth=4)
    assert query.iteration_at(recording, step) == iteration(recording, 4)
    drawing = draw(recording, 0, "joint", step=step)
    assert captions(drawing, NodeKind.BOX) == ["×9", "4"]
    assert captions(drawing, NodeKind.FOLD) == ["0–3", "5–8", "5–8", "0–3"]
    assert titles(drawing)[drawing.node_at(step)] == "mul"
    assert not drawing.span_at(step_of(recording, "mul", nth=5)).settled


def test_a_whiles_test_is_drawn_once():
    recording = record_case("while_loop_slope_penalty")
    for nth in range(4):
        step = step_of(recording, "lt", nth=nth)
        drawing = draw(recording, 0, "forward", step=step)
        assert titles(drawing)[drawing.node_at(step)] == "lt"
        assert titles(drawing).count("lt") == (2 if nth >= 2 else 1)


@pytest.mark.parametrize("view", ["forward", "joint", "backward"])
def test_a_drawing_does_not_grow_with_the_loop(view):
    short, long = (recorded(LOOP.format(length)) for length in (300, 600))
    for scope in (0, rows(short, ScopeKind.LOOP)[0]):
        few, many = (draw(recording, scope, view).structure for recording in (short, long))
        assert len(few.nodes) == len(many.nodes) < 80
        assert len(few.edges) == len(many.edges)


def test_a_long_flat_scope_is_a_window_around_the_step():
    recording = record_source("import torch\nx = torch.rand(2)\n" + "x = x.sin()\n" * 999)
    drawing = draw(recording, 0, "forward", step=500)
    shown = titles(drawing).count("x = sin")
    assert drawing.marks[drawing.node_at(500)].first == 500
    assert shown + sum(map(int, captions(drawing, NodeKind.FOLD))) == 1000
    assert shown < 300 and "left out" in drawing.notes[0]


def test_the_branch_not_taken_is_a_node():
    drawing = draw(record_case("cond_two_experts"), 0, "forward")
    assert find(drawing, "log_expert")[0].kind == NodeKind.UNTAKEN
    assert find(drawing, "linear_expert")[0].open


def test_a_module_opens_around_the_step_unless_it_was_closed():
    recording, title = recorded(TRANSFORMER), "self_attn · MultiheadAttention"
    node, marks = find(draw(recording, 0, "forward"), title)
    assert not node.open
    assert find(draw(recording, 0, "forward", step=marks.first), title)[0].open
    closed = draw(
        recording, 0, "forward", step=marks.first, opened=Opened().setting(marks.key, False)
    )
    assert titles(closed)[closed.node_at(marks.first)] == title
    assert closed.span_at(marks.first).settled


def test_a_closed_box_shows_the_fault_in_its_leaves_gradients():
    drawing = draw(record_case("scan_particle_drag"), 0, "backward", opened=Opened(depth=0))
    node, marks = find(drawing, "∇scan")
    faults = {out.name: size.fault for out, size in zip(node.outlets, marks.outlets, strict=True)}
    assert (faults["∇thrust"], faults["∇drag"], marks.born) == (Fault.NAN, Fault.NONE, Fault.NAN)


def test_a_training_step_is_drawn_with_its_own_pass():
    recording = recorded(TRAINING)
    drawing = draw(recording, iteration(recording, 1), "joint")
    assert drawing.pass_ == rows(recording, ScopeKind.PASS)[1]
    assert {"0 · Linear", "0 · ∇Linear", "SGD"} <= set(titles(drawing))


def test_a_failure_is_marked():
    recording = record_case("rnn_state_buffer")
    drawing = draw(recording, 0, "backward", step=recording.run.ending.step)
    failed = [
        title for title, marks in zip(titles(drawing), drawing.marks, strict=True) if marks.failed
    ]
    assert failed == ["∇mul · recurrent"]


def test_an_empty_drawing_says_why():
    drawing = draw(record_source("import torch\ntorch.rand(2).sin()"), 0, "backward")
    assert listing(drawing) == "No backward pass went through here."
    assert listing(draw(record_source("pass"), 0, "forward")) == "No operator ran here."


def test_the_listing():
    recording = record_source("""
        import torch
        x = torch.tensor([3.0, 4.0], requires_grad=True)
        y = x**2
        y.sum().backward()
    """)
    assert listing(draw(recording, 0, "backward")).splitlines() == [
        "%0 input ∇sum  → 1",
        "%1 ∇sum (line 4)  ← %0  → [2] ‖∇y‖ 1.41",
        "%2 ∇pow · y (line 3)  ← %1, [2] ‖x‖ 5 (saved)  → [2] ‖∇x‖ 10",
        "%3 x.grad  ← %2  → [2] ‖∇‖ 10",
    ]
    assert "%1 y = pow 2 (line 3)  ← %0  → [2] ‖·‖ 18.4" in listing(draw(recording, 0, "forward"))


def test_what_a_collective_brings_is_born_there_whatever_its_buffer_held():
    recording = record_source("""
        import torch
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        x = torch.zeros(2).log()
        dist.all_reduce(x)
        dist.destroy_process_group()
        x.neg()
    """)
    drawing = draw(recording, 0, "forward")
    nodes = zip(drawing.structure.nodes, drawing.marks, strict=True)
    assert [node.label for node, marks in nodes if marks.born] == ["log", "allreduce_"]
