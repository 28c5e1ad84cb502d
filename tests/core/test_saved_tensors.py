"""Residuals notice an edit in place, and a backward frees them, as in eager autograd."""

import gc
import weakref

import pytest
import torch

from gradwalk import core
from support.control_flow import check, plain, random


def edit_a_capture(ops, xs, w):
    last, _ = ops.scan(lambda h, x: (h * w, ()), xs[0], xs)
    w.mul_(2)
    return last


def edit_a_result(ops, xs, w):
    return ops.scan(lambda h, x: ((h * x).tanh(), ()), w, xs)[0].mul_(2)


def edit_in_the_body(ops, xs, w):
    return ops.map(lambda x: x.exp().mul_(2), xs)


def edit_in_a_later_iteration(ops, xs, w):
    return ops.map(lambda x: x * w.add_(1), xs)


def edit_in_the_test(ops, xs, w):
    return ops.while_loop(lambda i, h: i < w.add_(0).sum(), lambda i, h: (i + 1, h * w), (0, xs))[1]


@pytest.mark.parametrize(
    "program",
    [edit_a_capture, edit_a_result, edit_in_the_body, edit_in_a_later_iteration, edit_in_the_test],
)
@pytest.mark.parametrize("ops", [plain, core], ids=["plain", "core"])
def test_editing_a_saved_tensor_raises(program, ops):
    result = program(ops, random(3, 2), torch.ones(2).double())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_editing_what_only_an_unused_output_saved_is_harmless():
    def program(ops, xs):
        w = torch.ones(2).double()
        last, _ = ops.scan(lambda h, x: (h * x, h * w), xs[0], xs)
        w.mul_(2)
        return last.mul_(3)

    check(program, random(3, 2), order=1, traced=False)


@pytest.mark.parametrize("traced", [False, True])
def test_a_backward_frees_the_residuals(traced):
    def function(xs):
        return core.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h.sin()), (0, xs))[1]

    xs = random(3)
    result = (core.trace(function, xs) if traced else function)(xs)
    loss = result.sum()
    gc.disable()
    try:
        memory = [weakref.ref(each.untyped_storage()) for each in result.grad_fn.saved_tensors]
        first = torch.autograd.grad(loss, xs, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, xs), first)
        assert [each() for each in memory if each()] == [xs.untyped_storage()]
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_residual_that_only_the_second_derivative_reads_takes_a_cotangent():
    """The first reads the singular vectors, and the second the values. The third shows it."""

    def program(ops, xs):
        return ops.map(lambda x: torch.linalg.svd(x).S, xs)

    check(program, random(2, 3, 3), order=3)
