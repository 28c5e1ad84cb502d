"""What an observer is told."""

import math

import pytest
import torch

from gradwalk import core
from gradwalk.core.observer import observing
from support.control_flow import Spy, random


def test_scopes_are_announced_and_rewound_in_order():
    def step(state, x):
        return {"h": core.cond(x > 0, torch.sin, torch.cos, (state["h"],))}, ()

    with observing(spy := Spy()):
        state, _ = core.scan(step, {"h": random(2)}, torch.tensor([-1, 1]), reverse=True)
    first, second = (("iteration", n, "state['h']") for n in (0, 1))
    true, false = (("branch", taken, "sin", "cos") for taken in (True, False))
    assert spy.events == [
        ("call", "scan"),
        first,
        ("call", "cond"),
        true,
        second,
        ("call", "cond"),
        false,
    ]
    assert [report.node for report in spy.reports] == [None, None, state["h"].grad_fn]

    spy.events.clear()
    state["h"].sum().backward()
    inner = [each if kind == "rewind" else kind for kind, each in spy.events]
    inner = [each for each in inner if each[0] != "call"]
    assert inner == [second, false, "node", second, first, true, "node", first]


def test_the_gradient_of_each_carry():
    thrust = torch.tensor(1.0, requires_grad=True)
    pushes = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0], [2.0, 0.0], [0.0, 1.0]])

    def step(velocity, push):
        velocity = velocity + thrust * push
        return velocity, 0.1 * torch.sqrt((velocity * velocity).sum()) ** 3

    with observing(spy := Spy()):
        core.scan(step, torch.zeros(2), pushes)[1].sum().backward()
    assert spy.carries[0] == [None]
    norms = [spy.carries[n][0].norm().item() for n in range(1, 5)]
    assert norms == pytest.approx([math.nan, math.nan, 2.63, 1.5], abs=0.005, nan_ok=True)


@pytest.mark.parametrize(("residuals", "tensors"), [("save", 4 + 2 * 5), ("recompute", 4)])
def test_residual_bytes(residuals, tensors):
    with observing(spy := Spy(residuals)):
        core.scan(lambda h, x: ((h * x).sin().cos(), ()), random(4), random(5, 4))
    assert spy.reports[0].residual_bytes == tensors * 4 * 8


def test_calls_of_one_shape_share_their_graphs():
    w = random(2)
    with observing(spy := Spy()):
        for _ in range(2):
            core.cond(torch.tensor(False), torch.sin, lambda v: v * w, (random(2),))
    first, second = (report.graphs for report in spy.reports)
    assert first == second
    assert "did not run" in first()["forward"]
    assert "mul(v, w)" in first()["forward"]


def test_the_text_says_when_iterations_differ():
    with observing(spy := Spy()):
        core.map(
            lambda x: x.sin() if x > 0 else x.cos(), torch.tensor([1.0, 2, -1]).requires_grad_()
        )
    text = spy.reports[0].graphs()["forward"]
    assert "iterations differ" in text
    assert "sin(x)" in text
