import pytest

from gradwalk.tracer.query.counterparts import counterpart
from gradwalk.viz.cursor import Cursor, Position, Stuck, moves
from support import record_case, record_source
from support.graphs import TRAINING, recorded
from support.ui import DOUBLING, where

NESTED = """
    import torch
    w = torch.tensor(0.5, requires_grad=True)
    h = torch.ones(2)
    for i in range(2):
        for j in range(3):
            h = h * w
            if j != 1:
                h = h.tanh()
    h.sum().backward()
"""


def find(recording, *place):
    return next(step for step in range(len(recording)) if where(recording, step) == place)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_iterations_keep_the_operator_and_the_phase(phase):
    recording = record_case("scan_particle_drag")
    start = find(recording, phase, "sqrt", 2)
    for direction in (1, -1):
        target = moves.neighbour_iteration(recording, start, direction)
        assert where(recording, target) == (phase, "sqrt", 2 + direction)
    with pytest.raises(Stuck, match="4 is the last"):
        moves.neighbour_iteration(recording, find(recording, phase, "sqrt", 4), 1)


def test_nested_iterations_move_one_loop_at_a_time():
    recording = recorded(NESTED)
    start = find(recording, "backward", "tanh", 0, 2)
    outer = moves.neighbour_iteration(recording, start, 1, outer=True)
    assert where(recording, outer) == ("backward", "tanh", 1, 2)
    without_tanh = moves.neighbour_iteration(recording, start, -1)
    assert where(recording, without_tanh) == ("backward", "mul", 0, 1)


def test_mirror_goes_there_and_back():
    recording = recorded(NESTED)
    for step in range(len(recording)):
        phase, op, *within = where(recording, step)
        if phase == "forward" and op in ("mul", "tanh"):
            backward = moves.to_mirror(recording, step)
            assert where(recording, backward) == ("backward", op, *within)
            assert moves.to_mirror(recording, backward) == step
    with pytest.raises(Stuck, match="autograd did not track it"):
        moves.to_mirror(recording, find(recording, "forward", "ones"))


def test_next_goes_over_a_module_and_step_goes_in():
    recording = recorded(TRAINING)
    before = find(recording, "forward", "randn")
    assert recording.scope(recording.step(before + 1).scope).detail == "Linear"
    assert where(recording, moves.step_over(recording, before, 1)) == ("forward", "pow", 0)


def test_numbers_name_steps_iterations_and_training_steps():
    recording = recorded(TRAINING)
    start = find(recording, "backward", "tanh", 0)
    assert moves.numbered(recording, start, " 12 ") == 12
    assert where(recording, moves.numbered(recording, start, "i2")) == ("backward", "tanh", 2)
    assert where(recording, moves.numbered(recording, start, "t 1")) == ("backward", "tanh", 1)
    for text in ("", "x 3", "i 9", "t 9", "-1", "1.5"):
        with pytest.raises(Stuck):
            moves.numbered(recording, start, text)


def test_a_place_survives_an_edit_that_moves_its_line():
    old = recorded(DOUBLING)
    new = record_source(DOUBLING.replace("z = h * w", "extra = h * 3\n        z = h * w"))
    step = counterpart(old, find(old, "forward", "mul", 1), 0, new, 0)
    assert where(new, step) == ("forward", "mul", 1)
    assert new.step(step).site.line == 6


def test_only_jumps_are_retraced():
    cursor = Cursor(recorded(DOUBLING))
    cursor.move(Position(1))
    cursor.jump(Position(7))
    cursor.retrace(-1)
    assert cursor.step.id == 1
    with pytest.raises(Stuck, match="no earlier jump"):
        cursor.retrace(-1)
    cursor.retrace(1)
    assert cursor.step.id == 7
