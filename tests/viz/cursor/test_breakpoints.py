import pytest

from gradwalk.viz.cursor import Breakpoints, Stuck
from gradwalk.viz.cursor.breakpoints import parse_breakpoint
from gradwalk.viz.cursor.search import search
from support import record_case
from support.graphs import TRAINING, recorded
from support.ui import DOUBLING, where


def hits(recording, text):
    """Every hit, which must be the same with time and against it."""
    point = parse_breakpoint(recording, text, next(iter(recording.run.sources)))
    found = {1: [-1], -1: [len(recording)]}
    for direction, steps in found.items():
        while (step := Breakpoints([point]).next_hit(recording, steps[-1], direction)) is not None:
            steps.append(step)
    assert found[1][1:] == found[-1][:0:-1]
    return found[1][1:]


def places(recording, text):
    return [where(recording, step) for step in hits(recording, text)]


@pytest.mark.parametrize("text", ["6", "line 6", "script.py:6", "op relu", "aten.relu.default"])
def test_a_place_is_hit_once_in_each_iteration_both_ways(text):
    forward = [("forward", "relu", i) for i in (0, 1, 2)]
    backward = [("backward", "relu", i) for i in (2, 1, 0)]
    assert places(recorded(DOUBLING), text) == forward + backward


def test_places_and_conditions_combine():
    recording = recorded(DOUBLING)
    assert places(recording, "iteration 1") == [("forward", "mul", 1), ("backward", "relu", 1)]
    assert places(recording, "relu iteration 2 if backward") == [("backward", "relu", 2)]
    assert places(recording, "mul if forward and 3 < norm <= 4") == [("forward", "mul", 1)]


def test_a_module_is_hit_on_entry():
    assert places(recorded(TRAINING), "module Tanh if forward") == [
        ("forward", "tanh", i) for i in range(3)
    ]


def test_nan_is_hit_wherever_a_step_makes_one():
    recording = record_case("scan_particle_drag")
    expected = [
        step
        for step in range(len(recording))
        if any(recording.tensor(o.value).isnan().any() for o in recording.step(step).outputs)
    ]
    assert hits(recording, "nan") == expected
    assert where(recording, expected[0]) == ("backward", "sqrt", 2)


@pytest.mark.parametrize(
    "text",
    ["", "if", "norm >", "norm > x", "op", "op nope", "99", "line x", "6 if print(1)", "6 if 1",
     "norm > " + "9" * 400, "(" * 90 + "nan", "iteration -1", "nan\0"],
)  # fmt: skip
def test_a_bad_breakpoint_gets_a_message(text):
    with pytest.raises(Stuck):
        hits(recorded(DOUBLING), text)


def test_search_ranks_whole_names_first():
    found = search(recorded(DOUBLING), "H")
    assert (found[0].kind, found[0].text) == ("variable", "h")
    assert "script.py:6  h = z.relu()" in [entry.text for entry in found]
