"""Real recordings on the canvas."""

import pytest
from rich.cells import cell_len

from gradwalk.tracer.query import iteration_at
from gradwalk.tracer.store import ScopeKind
from gradwalk.viz.graph import Opened, draw
from gradwalk.viz.ui.canvas.faces import Density
from gradwalk.viz.ui.canvas.follow import Request
from gradwalk.viz.ui.canvas.paint import Painter, Scene, magnitude
from support import CASES, record_case, record_source
from support.graphs import LSTM, LSTM_CELL, TRANSFORMER, iteration, recorded, rows, step_of
from support.wires import assert_wires_match

NAMES = sorted(path.stem for path in CASES.glob("*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_wires_join_the_right_nodes(name):
    recording = record_case(name)
    for scope in [0, *rows(recording, ScopeKind.ITERATION)[1:2]]:
        for view in ("forward", "backward", "joint"):
            assert_wires_match(Scene.of(draw(recording, scope, view)), len(recording) // 2)
        everything = Opened(depth=9, operators=True, views=True)
        assert_wires_match(Scene.of(draw(recording, scope, "joint", opened=everything)))


@pytest.mark.parametrize("name", NAMES)
def test_every_step_is_marked_in_the_view_of_its_phase(name):
    recording, made = record_case(name), None
    for step in range(min(len(recording), 160)):
        request = Request(recording, step, recording.step(step).phase, Opened(), (999, 999))
        if made is None or not request.fits(*made):
            made = request, request.make().drawing
        span = made[1].span_at(step)
        marks = made[1].marks[span.node]
        assert span.folded or marks.first <= step < marks.stop


@pytest.mark.parametrize("view", ["forward", "backward"])
def test_an_lstm_cell_and_a_transformer_layer_fit_a_large_terminal(view):
    lstm, cell, layer = map(recorded, (LSTM, LSTM_CELL, TRANSFORMER))
    scopes = iteration(lstm, 2), iteration(cell, 2), rows(layer, ScopeKind.MODULE)[0]
    for recording, scope in zip((lstm, cell, layer), scopes, strict=True):
        scene = Scene.of(draw(recording, scope, view))
        assert scene.layout.width <= 110 and scene.layout.height <= 42
        assert_wires_match(scene)


def test_a_tag_without_its_number_still_shows_a_fault():
    recording = record_source("""
        import torch
        bad = torch.tensor(float("nan"))
        (torch.ones(1, requires_grad=True) * bad).backward()
    """)
    drawing = draw(recording, 0, "backward")
    assert "◆bad ✗ NaN" in Painter(Scene.of(drawing, Density.FLAT), 0).text()
    assert "◆bad✗" in Painter(Scene.of(drawing, Density.BARE), 0).text()


def test_a_nan_does_not_move_the_other_iterations_layout():
    recording = record_case("scan_particle_drag")
    first, second = (Scene.of(draw(recording, iteration(recording, i), "backward")) for i in (1, 3))
    assert first.layout is second.layout


def test_signs_tell_the_states_apart_without_colour():
    recording = record_case("scan_particle_drag")
    step = step_of(recording, "div", "backward", nth=2)
    text = Painter(Scene.of(draw(recording, iteration(recording, 2), "backward")), step).text()
    for expected in ("│ ∇pow", "┃ ∇sqrt · speed ✗ NaN born :12 ┃", "╎ ∇sum", "◆speed 0", "↻"):
        assert expected in text


def test_users_names_stay_text_and_keep_the_borders_straight():
    recording = record_source("""
        import torch
        net = torch.nn.ModuleDict({"[bold]\\x1b[2J\\n層": torch.nn.Linear(2, 2)})
        速度 = torch.rand(2).sin()
        for layer in net.values():
            y = layer(速度)
        y.sum().backward()
    """)
    scene = Scene.of(draw(recording, 0, "joint"))
    painter = Painter(scene, 0)
    assert "速度 = sin" in painter.text() and r"[bold]\x1b[2J\n層" in painter.text()
    assert painter.text().replace("\n", "").isprintable()
    assert_wires_match(scene)
    for left in range(scene.layout.width):
        for y in range(scene.layout.height):
            assert cell_len("".join(sign for sign, _ in painter.cells(y, left, 9))) == 9


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.5234, "0.523"),
        (1.234e-5, "1.23e-5"),
        (-1.26e-12, "-1e-12"),
        (-1e-300, "-1e-300"),
        (2e6, "2e6"),
    ],
)
def test_a_magnitude_fits_its_cells(value, text):
    assert magnitude(value) == text


AWKWARD = {
    "generator": """
        import torch
        w = torch.rand(2, requires_grad=True)
        def states(h):
            for _ in range(3):
                h = h * w
                yield h
                h = h.sin()
        total = 0
        for state in states(torch.ones(2)):
            total = total + state.sum()
        total.backward()
    """,
    "checkpoints": """
        import torch
        from torch.utils.checkpoint import checkpoint
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        x = torch.rand(3, 2, requires_grad=True)
        for reentrant in (False, True):
            checkpoint(net, x, use_reentrant=reentrant).sum().backward()
    """,
    "writes through views": """
        import torch
        y = torch.rand(2, 2, requires_grad=True) * 2
        row = y[0]
        row.mul_(3)
        y[1] += 1
        (y.sum() + row.sum()).backward()
    """,
    "a pass through earlier iterations": """
        import torch
        w, h = torch.rand(2, requires_grad=True), torch.ones(2)
        for _ in range(3):
            h = (h * w).tanh()
            h.sum().backward(retain_graph=True)
    """,
    "only views": """
        import torch
        x = torch.rand(2, 2, requires_grad=True)
        for _ in range(2):
            x = x.t()
        x.sum().backward()
    """,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_scripts_are_drawn_at_every_step(name):
    recording = record_source(AWKWARD[name])
    for step in range(len(recording)):
        opened, around = Opened(operators=step % 2 == 1), max(iteration_at(recording, step), 0)
        for view, scope in ((recording.step(step).phase, 0), ("joint", around)):
            scene = Scene.of(draw(recording, scope, view, opened=opened, step=step))
            assert scene.drawing.node_at(step) != -1, (step, view)
            assert_wires_match(scene, step)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cond_two_experts", "∇w_log = 0: its branch was not taken"),
        ("while_loop_zero_trips", "∇shrink = 0: its loop made no trips"),
    ],
)
def test_a_zero_that_was_filled_in_says_why(name, words):
    assert words in Painter(Scene.of(draw(record_case(name), 0, "backward")), 0).text()
