"""Our rules equal PyTorch's formulas, share work, and shrink with the mask."""

import math

import pytest
import torch

from gradwalk import core
from support.control_flow import check, random


def backward_operators(function, *args, wrt):
    return core.differentiate(core.trace(function, *args), wrt).df.operators()


def check_once(function, *inputs, **options):
    def program(ops, *args):
        return ops.cond(torch.tensor(True), function, function, args)

    check(program, *(x.detach().requires_grad_() for x in inputs), **options)


SPECIAL = torch.tensor([0.0, -0.0, 1.5, -2.0, 1e-200, 1e-160, 1e200, math.inf, math.nan]).double()


def test_atan2():
    check_once(torch.atan2, random(3, 1), random(2).float())
    check_once(torch.atan2, *torch.meshgrid(SPECIAL, SPECIAL, indexing="ij"), order=1)
    check_once(torch.atan2, torch.zeros(1), torch.zeros(1))


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, -1, math.inf, -math.inf])
def test_dist(p):
    def function(a, b):
        return torch.dist(a, b, p)

    check_once(function, random(3, 2), random(2))
    check_once(function, random(2, dtype=torch.cdouble), random(1, dtype=torch.cdouble))
    for a in ([0, 0], [0, 1], [-2, 2], [math.inf, 1], [math.nan, 1]):
        check_once(function, torch.tensor(a).double(), torch.zeros(2).double(), order=1)


def test_dist_that_counts_has_no_gradient():
    assert backward_operators(torch.dist, random(2), random(2), 0, wrt=[0, 1]) == []


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 2.5), (2j, 1 - 1j)])
def test_addbmm(beta, alpha):
    dtype = torch.cdouble if isinstance(beta, complex) else torch.double
    inputs = (random(*shape, dtype=dtype) for shape in ([4], [2, 3, 5], [2, 5, 4]))
    check_once(lambda *args: torch.addbmm(*args, beta=beta, alpha=alpha), *inputs)


@pytest.mark.parametrize(
    ("function", "shapes", "counts"),
    [
        (torch.atan2, [[2], [2]], {(0,): 8, (1,): 9, (0, 1): 10}),
        (torch.dist, [[2], [2]], {(0,): 5, (1,): 6, (0, 1): 6}),
        (
            lambda *args: torch.addbmm(*args, beta=2, alpha=3),
            [[2, 2], [3, 2, 2], [3, 2, 2]],
            {(0,): 1, (1,): 4, (2,): 4, (0, 1): 5, (0, 2): 5, (1, 2): 6, (0, 1, 2): 7},
        ),
    ],
    ids=["atan2", "dist", "addbmm"],
)
def test_operators_for_each_mask(function, shapes, counts):
    args = [random(*shape) for shape in shapes]
    assert {wrt: len(backward_operators(function, *args, wrt=wrt)) for wrt in counts} == counts


def test_a_users_rule():
    library = torch.library.Library("gradwalk_test", "FRAGMENT")
    library.define("scaled(Tensor x, Tensor w, float by=2.0) -> Tensor")
    library.impl("scaled", lambda x, w, by=2.0: x * w * by, "CPU")
    scaled = torch.ops.gradwalk_test.scaled
    xs, w = random(3, 2), random(2)

    def gradients():
        return torch.autograd.grad(core.map(scaled, xs, w).sum(), (xs, w), allow_unused=True)

    @core.rule(scaled)
    def _(d, result, x, w, by=2.0):
        shared = d * by
        return shared * w, shared * x

    torch.testing.assert_close(gradients(), (2 * w.expand(3, 2), 2 * xs.sum(0)))
    assert backward_operators(scaled, w, w, wrt=0) == ["mul", "mul"]

    core.rule(scaled)(lambda d, result, x, w: (d, None))
    torch.testing.assert_close(gradients(), (torch.ones_like(xs), None))

    core.rule(scaled)(lambda d, result, x, w: d)
    with pytest.raises(core.CaptureError, match="1 gradients for 2 tensors"):
        backward_operators(scaled, w, w, wrt=0)


def test_a_rule_needs_an_operator_that_graphs_hold():
    with pytest.raises(TypeError, match="one overload"):
        core.rule(torch.sin)
    with pytest.raises(ValueError, match="made of other operators"):
        core.rule(torch.ops.aten.linear)
