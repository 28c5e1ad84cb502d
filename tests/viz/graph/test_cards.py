"""Every number on the card of every closed module, against hooks in a run without gradwalk."""

import pytest
import torch

from gradwalk.tracer import query
from gradwalk.tracer.store import ScopeKind
from gradwalk.viz.graph import Measure, NodeKind, Opened, draw
from support import record_source
from support.graphs import TRAINING, find, iteration, titles, wires
from support.models import MODELS, observed, observed_calls, recorded

CLOSED = Opened(depth=0)


def size(tensor):
    return tensor.item() if tensor.numel() == 1 else tensor.norm().item()


def sizes(tensors):
    return [size(t) for t in tensors if t is not None and t.numel() and t.is_floating_point()]


def numbers(shown, *measures):
    return [quantity.magnitude for caption, quantity in shown if caption.measure in measures]


def counts(shown, measure, name):
    return [q.count for caption, q in shown if (caption.measure, caption.name) == (measure, name)]


def card(drawing, scope, backward):
    """The tags and the outlets of the box that stands for a scope."""
    for node, marks in zip(drawing.structure.nodes, drawing.marks, strict=True):
        if node.kind == NodeKind.BOX and not node.open and node.backward == backward:
            if backward and node.partner != -1:
                is_it = drawing.marks[node.partner].first == scope.first
            else:
                is_it = not backward and marks.first == scope.first
            if is_it:
                tags = list(zip((tag.caption for tag in node.tags), marks.tags, strict=True))
                return tags, list(zip(node.outlets, marks.outlets, strict=True))
    return None


def assert_among(shown, expected):
    assert all(any(number == pytest.approx(e, rel=1e-4) for e in expected) for number in shown)


def assert_backward(tags, outlets, call, saved):
    singles = Measure.SCALAR, Measure.NORM
    handed = sizes(tensor.grad for tensor in call.arguments if tensor.requires_grad)
    assert sorted(numbers(outlets, *singles)) == pytest.approx(sorted(handed), rel=1e-4)
    assert_among(numbers(tags, *singles), sizes(r.grad for r in call.results if r.requires_grad))
    shares = [p.grad for p in call.parameters if p.requires_grad and p.grad is not None]
    joint = [torch.cat([share.flatten() for share in shares]).norm().item()] if shares else []
    assert numbers(outlets, Measure.SHARE) == pytest.approx(joint, rel=1e-4)
    assert counts(outlets, Measure.SHARE, "parameter") == [len(shares)] * bool(shares)
    assert counts(tags, Measure.BYTES, "") == [saved] * bool(saved)
    assert set(numbers(tags + outlets, Measure.SEVERAL, Measure.NOTHING)) <= {None}


@pytest.mark.parametrize("name", [name for name in MODELS if name != "pinn"])
def test_a_closed_module_is_a_function_and_its_backward_the_vjp(name):
    recording, checked = recorded(name), 0
    calls, training = observed_calls(name.split()[0]), query.training_steps(recording)[-1]
    for module in query.modules(recording):
        path = "" if module.path == "model" else module.path
        scopes = [s for s in map(recording.scope, module.calls) if s.first >= training.first]
        saved = observed(name)[-1].saved[path]
        for scope, call, bytes_ in zip(scopes, calls[path], saved, strict=True):
            if scope.first == scope.stop:
                continue
            drawing = draw(recording, scope.parent, "joint", pass_=training.pass_, opened=CLOSED)
            tags, outlets = card(drawing, scope, backward=False)
            singles = Measure.SCALAR, Measure.NORM
            assert_among(numbers(tags, *singles), sizes(call.arguments))
            assert_among(sizes(call.results[:1]), numbers(outlets, *singles))
            assert_among(numbers(outlets, *singles), sizes(call.results))
            count = len(call.parameters)
            assert counts(tags, Measure.SEVERAL, "parameter") == [count] * bool(count), path
            if backward := card(drawing, scope, backward=True):
                assert_backward(*backward, call, bytes_)
                checked += 1
    assert checked >= 5


def test_a_reentrant_checkpoint_hands_on_what_its_block_does():
    recording, calls = recorded("gpt2 reentrant"), observed_calls("gpt2")
    pass_ = query.training_steps(recording)[-1].pass_
    for layer, row in enumerate(query.scopes_of_kind(recording, ScopeKind.FUNCTION)[-2:]):
        scope = recording.scope(row)
        drawing = draw(recording, scope.parent, "joint", pass_=pass_, opened=CLOSED)
        (call,) = calls[f"transformer.h.{layer}"]
        assert_backward(*card(drawing, scope, backward=True), call, call.arguments[0].nbytes)


def test_folded_iterations_hand_on_their_own_shares_by_kind():
    source = """
        import torch
        cell = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(cell.weight, 2.0)
        push = torch.tensor(0.0, requires_grad=True) + 0
        h = torch.ones(1, requires_grad=True) + 0
        for _ in range(7):
            h = cell(h) + push
        h.backward()
    """
    recording = record_source(source)
    drawing = draw(recording, 0, "backward", step=recording.scope(iteration(recording, 3)).first)
    folds = {
        marks.caption: {
            c.words(q): q.magnitude for c, q in zip(node.outlets, marks.outlets, strict=True)
        }
        for node, marks in zip(drawing.structure.nodes, drawing.marks, strict=True)
        if node.kind == NodeKind.FOLD
    }
    # h doubles, so each iteration gives the weight 2⁶, and iteration t gives `push` 2⁶⁻ᵗ.
    assert folds == {
        "4–6": {"∇h [1]": 8, "∇push": 1 + 2 + 4, "1 parameter ‖∇‖": 3 * 64},
        "0–2": {"∇h [1]": 128, "∇push": 16 + 32 + 64, "1 parameter ‖∇‖": 3 * 64},
    }
    assert ("∇iterations", "+ ∇push") in wires(drawing)
    assert ("+ ∇push", "∇add · push") in wires(drawing)
    assert find(drawing, "∇add · push")[1].outlets[0].magnitude == 127


RAISES = """
    import torch

    class Breaks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: 1 / 0)

    class Skip(torch.nn.Module):
        def forward(self, x):
            return Breaks.apply(x) + x

    cell = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(cell.weight, 2.0)
    x = cell(torch.ones(1))
    h = Skip()(x) + x * 3
    for _ in range(3):
        h = cell(h)
    h.backward()
"""


def test_a_pass_that_raised_shows_the_shares_of_the_boxes_that_finished_and_no_others():
    recording = record_source(RAISES)
    drawing = draw(recording, 0, "joint", opened=CLOSED)
    (loop,) = map(recording.scope, query.scopes_of_kind(recording, ScopeKind.LOOP))
    _, outlets = card(drawing, loop, backward=True)
    # h enters as 12 and leaves as 12 w³.
    assert numbers(outlets, Measure.SCALAR, Measure.SHARE) == [2**3, 12 * 3 * 2**2]
    skip, marks = find(drawing, "∇Skip")
    assert marks.failed and not skip.outlets
    assert [source for source, target in wires(drawing) if target == "∇Skip"] == ["∇add · h"]


def test_a_sum_is_named_although_the_pass_raised_before_it_was_complete():
    source = RAISES.replace("Skip()(x) + x * 3", "((Breaks.apply(x) + x) * 3 + x) * 5 + x")
    drawing = draw(record_source(source), 0, "backward", opened=CLOSED)
    nodes = zip(titles(drawing), drawing.marks, strict=True)
    sums = [marks.outlets[0].magnitude for title, marks in nodes if title == "+ ∇x"]
    assert sums == [8 * (1 + 5), 8 * (1 + 5 + 15)]


def test_an_optimizers_steps_are_not_taken_for_the_making_of_parameters():
    source = TRAINING.replace("SGD", "Adam")
    recording = record_source(source)
    shown = titles(draw(recording, iteration(recording, 1), "forward", opened=Opened(depth=1)))
    assert "update" in shown and "parameters" not in shown


def test_an_update_counts_its_parameters_apart_from_its_state():
    recording, count = recorded("gpt2"), len(observed("gpt2")[0].weights)
    node, marks = find(draw(recording, iteration(recording, 0), "forward"), "AdamW")
    made = {caption.words(size) for caption, size in zip(node.outlets, marks.outlets, strict=True)}
    # For each parameter AdamW keeps two moments and a count.
    assert made == {f"{count} parameters", f"{3 * count} tensors"}
