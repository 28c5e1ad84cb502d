"""Edges are checked against the script that made the recording, and against autograd's graph."""

import random
from collections import Counter

import pytest
import torch

from gradwalk.tracer.query import Fault
from gradwalk.tracer.store import ScopeKind
from gradwalk.viz.graph import NodeKind, Opened, draw
from support import record_case, record_source
from support.graphs import LSTM, find, iteration, recorded, rows, titles, wires

FORMS = ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "{}.tanh()", "{}.t().t() + {}.view(2, 2)"]


def random_program(seed):
    """Lines `v3 = v1 + v2`, with many adds: their backward hands one tensor to two inputs."""
    rng = random.Random(seed)
    reads, lines = {}, ["import torch", "v0 = torch.rand(2, 2, requires_grad=True)"]
    for index in range(1, 12):
        form = rng.choice(FORMS)
        names = [f"v{rng.randrange(max(index - 3, 0), index)}" for _ in range(form.count("{}"))]
        reads[f"v{index}"] = names
        lines.append(f"v{index} = {form.format(*names)}")
    return "\n".join([*lines, "v11.sum().backward()"]), reads


def sources(drawing, target):
    """The nodes that a node's operands come from, wired or named."""
    structure = drawing.structure
    wired = [edge.source for edge in structure.edges if edge.target == target]
    return wired + [tag.source for tag in structure.nodes[target].tags if not tag.caption.saved]


def through_sums(drawing, target):
    found, waiting = [], sources(drawing, target)
    while waiting:
        node = drawing.structure.nodes[index := waiting.pop()]
        if node.kind == NodeKind.SUM:
            waiting += sources(drawing, index)
        else:
            found.append(node.name)
    return found


@pytest.mark.parametrize("seed", [*range(25), 71, 146])
def test_edges_are_those_of_the_program(seed):
    source, reads = random_program(seed)
    recording = record_source(source)
    forward = draw(recording, 0, "forward")
    nodes = forward.structure.nodes
    drawn = {
        node.name: sorted(nodes[source].name for source in sources(forward, index))
        for index, node in enumerate(nodes)
        if node.name in reads
    }
    assert drawn == {name: sorted(operands) for name, operands in reads.items()}

    readers, live = {}, {"v11"}
    for name in reversed(reads):
        for operand in reads[name] if name in live else ():
            live.add(operand)
            readers.setdefault(operand, Counter())[name] += 1
    for view in ("backward", "joint"):
        backward = draw(recording, 0, view)
        handed = {
            node.name.removesuffix(".grad"): Counter(through_sums(backward, index))
            for index, node in enumerate(backward.structure.nodes)
            if node.kind in (NodeKind.OPERATOR, NodeKind.LEAF) and node.name not in ("", "v11")
        }
        assert handed == readers


def test_the_backward_of_one_scan_iteration():
    recording = record_case("scan_particle_drag")
    drawing = draw(recording, iteration(recording, 2), "backward")
    assert wires(drawing) == sorted(
        [
            ("∇mul", "∇mul"), ("∇mul", "+ ∇drag"), ("∇mul", "∇pow"), ("∇pow", "∇sqrt · speed"),
            ("∇sqrt · speed", "∇sum"), ("∇sum", "∇mul"), ("∇mul", "+ ∇velocity"),
            ("∇mul", "+ ∇velocity"), ("∇velocity", "+ ∇velocity"), ("+ ∇velocity", "+ ∇velocity"),
            ("+ ∇velocity", "∇add · velocity"), ("∇add · velocity", "∇velocity"),
            ("∇add · velocity", "∇mul"), ("∇mul", "+ ∇thrust"),
        ]
    )  # fmt: skip
    node, marks = find(drawing, "∇sqrt · speed")
    assert (node.line, marks.born) == (12, Fault.NAN)
    assert [(tag.caption.name, tag.caption.saved) for tag in node.tags] == [("speed", True)]
    assert [marks.born for marks in drawing.marks].count(Fault.NAN) == 1


def test_magnitudes_are_autograds():
    torch.manual_seed(0)
    w, u = torch.randn(8, 16, requires_grad=True), torch.randn(4, 16, requires_grad=True)
    h, c, kept = torch.zeros(2, 4), torch.zeros(2, 4), []
    for x in torch.randn(4, 2, 8):
        gates = x @ w + h @ u
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        kept.append({"gates": gates, "i": i, "f": f, "g": g, "o": o})
    recording = recorded(LSTM)
    for index, tensors in enumerate(kept):
        gradients = torch.autograd.grad(h.sum(), list(tensors.values()), retain_graph=True)
        drawing = draw(recording, iteration(recording, index), "joint")
        drawn = {
            outlet.name: size.magnitude
            for node, marks in zip(drawing.structure.nodes, drawing.marks, strict=True)
            for outlet, size in zip(node.outlets, marks.outlets, strict=True)
        }
        for (name, tensor), gradient in zip(tensors.items(), gradients, strict=True):
            assert drawn[name] == pytest.approx(tensor.norm().item(), rel=1e-5)
            assert drawn["∇" + name] == pytest.approx(gradient.norm().item(), rel=1e-5)


def test_a_gradient_from_outside_is_not_wired_through_an_add_that_also_holds_it():
    recording = record_source("""
        import torch
        w = torch.rand(2, requires_grad=True)
        for _ in range(1):
            b = w.sin()
            a = w.cos() + 1
        (a + b).sum().backward()
    """)
    drawing = draw(recording, iteration(recording, 0), "backward")
    assert {("∇a", "∇add · a"), ("∇b", "∇sin · b"), ("∇add · a", "∇cos")} <= set(wires(drawing))
    assert ("∇add · a", "∇sin · b") not in wires(drawing)


def test_a_gradient_passes_through_a_closed_box_that_only_adds():
    recording = record_source("""
        import torch
        h = torch.rand(2, requires_grad=True).sin()
        for _ in range(3):
            h = h + 1
        h.exp().sum().backward()
    """)
    drawing = draw(recording, 0, "backward", opened=Opened(depth=0))
    assert {("∇exp", "∇for"), ("∇for", "∇sin · h")} <= set(wires(drawing))


def test_a_far_operand_is_a_tag_that_knows_its_source():
    chain = "y = y.sin()\n" * 12
    drawing = draw(
        record_source(f"import torch\ny = x = torch.rand(2)\n{chain}z = y * x"), 0, "forward"
    )
    (tag,) = find(drawing, "z = mul")[0].tags
    assert (tag.slot, tag.source) == (1, 0)


def test_views_fold_away_and_detach_cuts_its_edge():
    recording = record_source("""
        import torch
        w = torch.rand(2, 3, requires_grad=True)
        a = w.exp()
        b = a.t()[0].sin()
        c = a.detach().cos()
        b.sum().backward()
    """)
    drawing = draw(recording, 0, "joint")
    assert not {"t", "select", "detach", "∇t", "∇select"} & set(titles(drawing))
    assert ("∇sin · b", "∇exp · a") in wires(drawing)
    edges = {
        titles(drawing)[e.target]: (e, flow)
        for e, flow in zip(drawing.structure.edges, drawing.flows, strict=True)
    }
    assert [title for title, (edge, _) in edges.items() if edge.cut] == ["c = cos"]
    assert recording.value(edges["b = sin"][1].value).type.shape == (2,)
    unfolded = draw(recording, 0, "joint", opened=Opened(views=True))
    assert {"t", "select", "detach", "∇t", "∇select"} <= set(titles(unfolded))


def test_the_backward_of_expand_is_drawn_because_it_adds():
    recording = record_source("""
        import torch
        torch.rand(1, requires_grad=True).expand(4).exp().sum().backward()
    """)
    assert "∇expand" in titles(draw(recording, 0, "backward"))


def test_a_pass_that_builds_a_graph_is_wired_inside_the_forward():
    recording = record_source("""
        import torch
        x = torch.rand(2, requires_grad=True)
        y = x.sin().sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        slope.pow(2).sum().backward()
    """)
    last = rows(recording, ScopeKind.PASS)[-1]
    drawing = draw(recording, 0, "joint", pass_=last, opened=Opened(depth=1))
    assert {("∇sum · y", "∇sin"), ("∇sin", "pow")} <= set(wires(drawing))
    assert "∇cos" in titles(drawing)


def test_a_leaf_that_starts_a_carry_gets_its_gradient_under_its_own_name():
    recording = record_case("rnn_sigmoid_long")
    found = titles(draw(recording, iteration(recording, 0), "backward"))
    assert "h0.grad" in found and "h.grad" not in found


def test_a_buffer_is_not_handed_on_as_it_was_before_the_iterations_write():
    recording = record_case("rnn_state_buffer")
    nodes = draw(recording, iteration(recording, 2), "forward").structure.nodes
    assert [node.title for node in nodes if node.kind == NodeKind.OUTPUT and node.carry] == []


def test_a_skip_connections_gradient_goes_round_a_closed_module():
    recording = record_source("""
        import torch
        layer = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(layer.weight, 3.0)
        h = torch.ones(1, 2, requires_grad=True).sin()
        y = h + layer(h)
        y.sum().backward()
    """)
    drawing = draw(recording, 0, "backward")
    module = "layer · ∇Linear"
    expected = {("∇add · y", "+ ∇h"), (module, "+ ∇h"), ("+ ∇h", "∇sin · h")}
    assert expected <= set(wires(drawing)) and wires(drawing).count(("∇add · y", module)) == 1
    # Each of h's two elements gets 3 + 3 through the layer, and 1 round it.
    assert find(drawing, module)[1].outlets[0].magnitude == pytest.approx(6 * 2**0.5)
    assert find(drawing, "+ ∇h")[1].outlets[0].magnitude == pytest.approx(7 * 2**0.5)


@pytest.mark.parametrize("skip", ["", "+ h * 10", "+ h"])
def test_a_closed_module_hands_on_its_own_gradient_and_no_more(skip):
    recording = record_source(f"""
        import torch
        class Block(torch.nn.Module):
            def forward(self, x):
                return x * 2 + x * 3 + x
        block = Block()
        h = torch.ones(1, requires_grad=True).sin()
        y = block(h) {skip}
        y.sum().backward()
    """)
    drawing = draw(recording, 0, "backward", opened=Opened(depth=0))
    handed = [size.magnitude for size in find(drawing, "block · ∇Block")[1].outlets]
    assert sum(handed) == 6 and (skip or len(handed) == 1)
    assert ("+ ∇h" if skip else "block · ∇Block", "∇sin · h") in wires(drawing)
