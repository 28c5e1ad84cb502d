"""Plain Python loops under eager autograd, and a comparison of core's operators with them."""

import re
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map

from gradwalk import core
from gradwalk.core.observer import observing


def _stack(items, dim=0):
    def stack(*column):
        if column[0] is None:
            return None
        stacked = torch.stack([torch.as_tensor(item) for item in column])
        return stacked.movedim(0, dim) if dim < stacked.ndim else stacked

    return tree_map(stack, *items)


def _slices(xs, dim):
    length = tree_leaves(xs)[0].shape[dim]
    return [tree_map(lambda x, i=i: x.select(dim, i), xs) for i in range(length)]


def _scan(combine_fn, init, xs, *, dim=0, reverse=False, length=None):
    dim = dim if xs is None else dim % tree_leaves(xs)[0].ndim
    step, ys = -1 if reverse else 1, []
    for x in ([None] * length if xs is None else _slices(xs, dim))[::step]:
        init, y = combine_fn(init, x)
        ys.append(y)
    return init, _stack(ys[::step], dim)


def _while_loop(cond_fn, body_fn, carries):
    while cond_fn(*carries):
        carries = body_fn(*carries)
    return tuple(carries)


def _associative_scan(combine_fn, xs, dim, reverse=False, combine_mode="pointwise"):
    dim, step = dim % tree_leaves(xs)[0].ndim, -1 if reverse else 1
    prefixes = []
    for x in _slices(xs, dim)[::step]:
        prefixes.append(combine_fn(prefixes[-1], x) if prefixes else x)
    return _stack(prefixes[::step], dim)


plain = SimpleNamespace(
    cond=lambda pred, true_fn, false_fn, operands=(): (true_fn if pred else false_fn)(*operands),
    switch=lambda i, fns, operands=(): fns[min(max(int(i), 0), len(fns) - 1)](*operands),
    while_loop=_while_loop,
    scan=_scan,
    map=lambda f, xs, *args: _stack([f(x, *args) for x in _slices(xs, 0)]),
    associative_scan=_associative_scan,
)


class Spy:
    """An observer that keeps what it is told."""

    def __init__(self, residuals="save"):
        self.residuals = residuals
        self.reports, self.events, self.carries = [], [], {}
        self._marks = 0

    def hidden(self):
        return nullcontext()

    def mark(self):
        self._marks += 1
        return self._marks

    @contextmanager
    def _scope(self, *event):
        self.events.append(event)
        yield event

    def call(self, kind):
        return self._scope("call", kind)

    def iteration(self, index, names, carries):
        return self._scope("iteration", index, *names)

    def level(self, length, taken, made):
        self.events.append(("level", length, [*map(len, taken)], [*map(len, made)]))

    def branch(self, taken, names):
        return self._scope("branch", taken, *names)

    def report(self, call, report):
        self.reports.append(report)

    def rewind_to(self, scope):
        self.events.append(("rewind", scope))

    @contextmanager
    def node(self, step, cotangents):
        self.events.append(("node", step))
        yield []

    def carry_gradients(self, iteration, gradients):
        self.carries[iteration[1]] = list(gradients)

    @property
    def reasons(self):
        return {report.reason for report in self.reports if report.differentiated_by != "core"}


def random(*shape, dtype=torch.float64, grad=True):
    generator = torch.Generator().manual_seed(sum(shape) + 31 * len(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_(grad)


def derivatives(function, inputs, parameters=(), order=2):
    """The outputs, and each order's gradients, of a fixed weighted sum of the order before."""
    torch.manual_seed(1)
    leaves = [x for x in (*tree_leaves(inputs), *parameters) if getattr(x, "requires_grad", False)]
    found = [tree_leaves(function(*inputs))]
    for remaining in reversed(range(order)):
        terms = [
            (y * torch.linspace(0.5, 1.5, y.numel()).reshape(y.shape)).sum().real * (1 + n / 4)
            for n, y in enumerate(found[-1])
            if getattr(y, "requires_grad", False)
        ]
        options = {"allow_unused": True, "create_graph": remaining > 0}
        found.append(torch.autograd.grad(sum(terms), leaves, **options) if terms else ())
    return found, torch.rand(1)


def assert_same(found, expected, exact_nones, **tolerances):
    (found, next_draw), (expected, expected_draw) = found, expected
    assert next_draw == expected_draw
    for order, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if order == 0 or (order == 1 and exact_nones):
            assert [x is None for x in ours] == [x is None for x in theirs]
        size = max(len(ours), len(theirs))
        for a, b in zip(ours or [None] * size, theirs or [None] * size, strict=True):
            if a is not None or b is not None:
                a = torch.zeros_like(b) if a is None else torch.as_tensor(a)
                b = torch.zeros_like(a) if b is None else torch.as_tensor(b)
                torch.testing.assert_close(a, b, equal_nan=True, **tolerances)


def check(program, *inputs, parameters=(), traced=True, reason=None, order=2, **tolerances):
    """`program(ops, *inputs)` must equal the plain loop by every route, under both policies.

    Core must do the work, unless `reason` is part of why it hands the call back.
    """

    def ours(*args):
        return program(core, *args)

    def same(function, exact_nones=True):
        found = derivatives(function, inputs, parameters, order)
        assert_same(found, expected, exact_nones, **tolerances)

    expected = derivatives(lambda *args: program(plain, *args), inputs, parameters, order)
    same(ours)
    for residuals in ("save", "recompute"):
        with observing(spy := Spy(residuals)):
            same(ours)
        assert spy.reports
        if reason is None:
            assert not spy.reasons, spy.reasons
            for graphs in {report.graphs for report in spy.reports}:
                assert all(text.startswith("def ") for text in graphs().values())
        else:
            assert any(reason in each for each in spy.reasons), spy.reasons
    if traced and reason is None:
        graph = core.trace(ours, *inputs)
        same(graph, exact_nones=False)
        same(core.differentiate(graph, residuals="recompute"), exact_nones=False)


def text(*graphs):
    """Without the source lines, which change with a test's file."""
    return re.sub(r"(  #| at) \w+.py:\d+", "", "\n\n".join(map(str, graphs)))


def graphs(function, *args):
    graph = core.trace(function, *args)
    gradient = core.differentiate(graph)
    return text(graph, gradient.joint, gradient.df)
