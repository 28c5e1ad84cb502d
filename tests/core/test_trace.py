"""`trace` and `differentiate`."""

import json
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan, while_loop
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from gradwalk import core
from gradwalk.core import CaptureError, differentiate, trace
from support.control_flow import assert_same, check, derivatives, plain, random


def collatz(ops, n, h, w):
    def step(n, h):
        return ops.cond(n % 2 == 0, lambda: (n // 2, h * w), lambda: (3 * n + 1, h.sin()))

    return ops.while_loop(lambda n, _: n > 1, step, (n, h))[1]


@pytest.mark.parametrize("example", [1, 2])
def test_a_graph_holds_every_branch_and_any_number_of_trips(example):
    calls = []

    def function(*args):
        calls.append(args)
        return collatz(core, *args)

    graph = trace(function, torch.tensor(example), random(2), random(1))
    for n in (1, 4, 7):
        inputs = torch.tensor(n), random(2), random(1)
        expected = derivatives(lambda *args: collatz(plain, *args), inputs)
        assert_same(derivatives(graph, inputs), expected, exact_nones=False)
    assert len(calls) == 1


def test_parameters_are_live_inputs():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    graph = trace(layer, x)
    assert [value.name for value in graph.block.inputs] == ["input", "weight", "bias"]
    with torch.no_grad():
        layer.weight.mul_(2)
    assert_close(graph(x), layer(x))


def test_a_detach_holds_when_a_frozen_capture_is_thawed():
    w, x = torch.ones(2), torch.ones(2)
    graph = trace(lambda x: x * (w * 2).detach() * w, x)
    w.requires_grad_()
    assert torch.autograd.grad(graph(x).sum(), w)[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.group_norm(x, 2),
        lambda x: F.pdist(x[0, 0]),
    ],
)
def test_a_graph_takes_other_strides_than_its_example(kernel):
    def program(ops, x):
        return ops.scan(lambda c, _: (c.transpose(1, 3).sin(), kernel(c)), x, None, length=2)

    example = random(2, 4, 2, 4)
    check(program, example, order=1)
    inputs = [example.detach().transpose(1, 3).requires_grad_()]
    found, expected = (derivatives(f, inputs, order=1) for f in (trace(kernel, example), kernel))
    assert_same(found, expected, exact_nones=True)


def test_tracing_changes_neither_random_state_nor_arguments():
    x, state = torch.ones(3), torch.get_rng_state()
    trace(lambda x: x * torch.rand(3), x)
    assert torch.equal(torch.get_rng_state(), state)
    assert not x.requires_grad


def test_the_layout_of_f_and_df():
    def function(a, b):
        product = (a * b).exp()
        y = (product * a).tanh()
        return y, y

    a, b = random(2), random(2) * 2
    gradient = differentiate(trace(function, a, b))
    y, again, product = outputs = gradient.f(a, b)
    assert y is again
    assert_close(product, (a * b).exp())
    assert (gradient.vjps, gradient.captured_inputs) == ([0, 1, 2], [0, 1])
    assert gradient.captured_outputs == [0, 2]
    cotangents = [torch.full_like(y, n) for n in (1, 2, 3)]
    assert_close(
        gradient.df(*cotangents, a, b, y, product), torch.autograd.grad(outputs, (a, b), cotangents)
    )
    assert gradient.df(None, None, None, a, b, y, product) == (None, None)
    expected = torch.autograd.grad(function(a, b), (a, b), cotangents[:2])
    assert_close(gradient.joint(a, b, *cotangents[:2]), (y, y, *expected))


def test_df_of_a_while_loop_can_run_twice():
    inputs = torch.tensor(6), random(2), random(1)
    gradient = differentiate(trace(lambda *args: collatz(core, *args), *inputs), wrt=[2])
    y, stack = gradient.f(*inputs)
    assert len(stack) == 8
    expected = torch.autograd.grad(collatz(plain, *inputs).sum(), inputs[2])
    for _ in range(2):
        assert_close(gradient.df(torch.ones_like(y), None, inputs[2], stack), expected)


def test_recomputing_keeps_only_carries_and_draws():
    def function(h, xs):
        def step(h, x):
            return torch.dropout((h * x).sin().cos(), 0.5, True).sin(), ()

        return core.scan(step, h, xs)[0]

    inputs = random(4), random(10, 4)
    graph, one = trace(function, *inputs), 4 * 8
    assert differentiate(graph).residual_bytes(*inputs) == (9 + 4 * 10) * one
    assert differentiate(graph, residuals="recompute").residual_bytes(*inputs) == (9 + 10) * one


def test_lines_are_kept_inside_blocks():
    graph = trace(lambda *args: collatz(core, *args), torch.tensor(2), random(2), random(1))
    line = collatz.__code__.co_firstlineno + 2
    (sine,) = (node for node in graph.block.walk() if node.op.name == "sin")
    assert sine.site == (__file__, line)
    (backward,) = (node for node in differentiate(graph).df.block.walk() if node.origin is sine)
    assert backward.site == sine.site


def test_a_failing_node_names_its_line():
    graph = trace(lambda xs, i: xs[i], torch.ones(2), torch.tensor(0))
    with pytest.raises(IndexError) as raised:
        graph(torch.ones(2), torch.tensor(5))
    assert raised.value.__notes__[0].startswith("in select at test_trace.py:")


def test_plain_data():
    def function(n, h, w):
        h = h * torch.tensor([1.5, 2])
        h[0] = w[0].clamp(max=float("inf")).relu_()
        return core.associative_scan(torch.mul, collatz(core, n, h, w), 0)

    inputs = torch.tensor(3), random(2), random(1)
    graph = trace(function, *inputs)
    copy = core.Graph.from_data(json.loads(json.dumps(graph.to_data(), allow_nan=False)))
    assert str(copy) == str(graph)
    assert_same(derivatives(copy, inputs), derivatives(function, inputs), exact_nones=False)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


BUFFER = torch.zeros(2)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x if x.sum() > 0 else -x, "value into Python"),
        (lambda x: x * x.tolist()[0], "value into Python"),
        (lambda x: x[: x.argmax()], "value into Python"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x + BUFFER.add_(1), "writes to an outer tensor"),
        (lambda x: x + BUFFER[0].add_(1), "writes to an outer tensor"),
        (lambda x: core.cond(x[0] > 0, x.sin, lambda: BUFFER.add_(1)), "writes to an outer"),
        (lambda x: Doubled.apply(x), "custom Function"),
        (lambda x: (x.register_hook(print), x)[1], "hook"),
        (lambda x: ((y := x * 2).register_hook(print), y.relu_())[1], "hook"),
        (lambda x: (y := x * 2, setattr(y, "data", x.data.round()))[0], ".data"),
        (lambda x: x.mul_(2), "write to an outer tensor"),
        (lambda x: core.map(torch.sin, x).relu_(), "operator's result"),
        (lambda x: (core.map((log := []).append, x), log[0] * 2), "outside the body"),
        (lambda x: SimpleNamespace(y=x * 2), "cannot look into"),
        (lambda x: core.map(lambda v, k: v * next(k), x, count()), "changes from call to call"),
        (lambda x: core.map(lambda v, w: v * next(w), x, iter([x[0], x[1]])), "changes from call"),
    ],
)
def test_what_cannot_be_traced(function, problem):
    with pytest.raises(CaptureError, match=f"{problem}.*test_trace.py:"):
        trace(function, torch.ones(2))
    assert not BUFFER.any()


class Everything(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, xs, w):
        cond, loop, over, each = self.ops

        def step(h, x):
            h = (h * w + x).sin()
            return h, h * 2

        h = cond(xs.sum() > 0, lambda v: v * w, lambda v: v.cos(), (xs[0] * 1,))
        start = torch.zeros((), dtype=torch.long)
        _, h = loop(lambda i, v: i < 2, lambda i, v: (i + 1, v * w), (start, h))
        # In real mode, PyTorch's scan gives fake tensors that its other operators refuse.
        h, ys = over(step, h, each(lambda x, v: x * v, xs, h))
        return {"h": h.reshape(1, xs.shape[1]), "ys": ys}


@pytest.mark.parametrize("how", ["real", "fake", "symbolic", "export"])
def test_graphs_of_pytorchs_own(how):
    module = Everything((torch.cond, while_loop, scan, torch_map))
    examples = random(3, 2, grad=False), random(2, grad=False)
    if how == "export":
        graph = trace(torch.export.export(module, examples))
    else:
        graph = trace(make_fx(module, tracing_mode=how)(*examples), *examples)
    assert {"cond", "while_loop", "scan", "map"} <= {node.op.name for node in graph.block.walk()}
    reference = Everything((plain.cond, plain.while_loop, plain.scan, plain.map))
    for inputs in ([random(3, 2), random(2)], [-random(3, 2), random(2)]):
        assert_same(derivatives(graph, inputs), derivatives(reference, inputs), exact_nones=False)
    if how == "export":
        assert {node.site.file for node in graph.block.walk()} == {__file__}


def test_an_exported_program_keeps_its_parameters():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    graph = trace(torch.export.export(layer, (x,)))
    assert_close(*(derivatives(f, [x], list(layer.parameters())) for f in (graph, layer)))
