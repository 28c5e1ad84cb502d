"""Each operator against the plain loop, to the second derivative."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from gradwalk import core
from gradwalk.core.observer import observing
from support.control_flow import Spy, check, plain, random

TRUE, FALSE, ZERO = torch.tensor(True), torch.tensor(False), torch.tensor(0)


def chain(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


PROGRAMS = {
    "cond": lambda ops, xs, w: ops.cond(w.sum() > 0, lambda x: (x * w).sin(), torch.exp, (xs,)),
    "switch": lambda ops, xs, w: ops.switch(
        ZERO + 1, [torch.cos, lambda x: x**2 * w, torch.neg], (xs,)
    ),
    "while_loop": lambda ops, xs, w: ops.while_loop(
        lambda i, h: i < 3, lambda i, h: (i + 1, (h * w + xs[i]).tanh()), (ZERO, xs[0])
    )[1],
    "scan": lambda ops, xs, w: ops.scan(lambda h, x: ((h * w + x).tanh(), h * x), w.cos(), xs),
    "map": lambda ops, xs, w: ops.map(lambda x, v: (x * v).sin() * w, xs, w),
    "associative_scan": lambda ops, xs, w: ops.associative_scan(chain, (xs.sin(), xs * w), 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True), (False, False)])
def test_any_inputs_may_need_a_gradient(name, needs):
    check(PROGRAMS[name], random(3, 2, grad=needs[0]), random(2, grad=needs[1]))


@pytest.mark.parametrize("name", PROGRAMS)
def test_third_derivatives(name):
    check(PROGRAMS[name], random(3, 2), random(2), order=3)


@pytest.mark.parametrize("name", PROGRAMS)
def test_complex(name):
    def program(ops, xs, w):
        if name == "cond":
            return ops.cond(TRUE, lambda x: (x.conj() * w).abs(), torch.abs, (xs,))
        return PROGRAMS[name](ops, xs, w)

    check(program, random(3, 2, dtype=torch.cdouble), random(2, dtype=torch.cdouble))


@pytest.mark.parametrize("name", PROGRAMS)
def test_views_as_inputs(name):
    check(lambda ops, a, b: PROGRAMS[name](ops, a.t()[::2], b.expand(2)), random(2, 6), random(1))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("route", ["direct", "traced"])
def test_finite_differences(name, route):
    def function(*args):
        return PROGRAMS[name](core, *args)

    inputs = random(3, 2), random(2)
    function = core.trace(function, *inputs) if route == "traced" else function
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_backward_is_cores(name):
    with observing(spy := Spy()):
        result = PROGRAMS[name](core, random(3, 2), random(2))
    result = result[-1] if isinstance(result, tuple) else result
    assert result.grad_fn is spy.reports[-1].node
    result.sum().backward()
    assert any(event[0] == "node" for event in spy.events)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_over_pytrees(dim, reverse):
    def program(ops, xs, h):
        def step(state, x):
            h = state["h"] * x[0].sum() + state["rest"][0]
            y = {"whole": x[1] * h.sum(), "scalar": h.sum(), "nothing": None}
            return {"rest": [h.sin()], "h": h}, y

        state, ys = ops.scan(step, {"h": h, "rest": [h]}, (xs, xs**2), dim=dim, reverse=reverse)
        return state["h"], state["rest"], ys

    check(program, random(2, 3, 1), random(2))


@pytest.mark.parametrize("length", [1, 4])
def test_scan_by_length(length):
    check(lambda ops, h: ops.scan(lambda c, _: (c.sin(), c), h, None, length=length), random(2))


def test_no_iterations():
    h, xs = random(2), random(3, 0, 2)
    last, ys = core.scan(lambda c, x: (c + x.sum(0), {"y": x.float()}), h, xs, dim=1)
    assert last is h
    assert (ys["y"].shape, ys["y"].dtype) == ((3, 0, 2), torch.float32)
    assert core.scan(lambda c, _: (c, c), h, None, length=0)[1].shape == (0, 2)
    assert core.map(lambda x: x.sum(), xs[0]).shape == (0,)
    assert core.associative_scan(torch.add, xs, 1).shape == xs.shape
    graph = core.trace(lambda h, xs: core.scan(lambda c, x: (c * x, c), h, xs), h, xs[0])
    assert [y.shape for y in graph(h, xs[0])] == [(2,), (0, 2)]


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_while_loop_from_a_constant(trips):
    def program(ops, w):
        init = ZERO, {"a": torch.ones(2).double(), "b": torch.ones(2).double()}
        body = lambda i, s: (i + 1, {"a": s["a"] * w, "b": s["b"] * s["a"]})  # noqa: E731
        return ops.while_loop(lambda i, s: i < trips, body, init)

    check(program, random(2))


def test_integer_and_boolean_carries():
    def program(ops, xs):
        def step(carry, x):
            count, even, h = carry
            return (count + 1, ~even, torch.where(even, h * x, h + count)), count

        return ops.scan(step, (ZERO, TRUE, xs[0]), xs)

    check(program, random(4, 2))


def test_python_int_carries():
    def program(ops, xs):
        def body(i, h):
            return i + 1, (h * i + xs[i]).sin()

        return ops.while_loop(lambda i, h: i < 4, body, (0, xs[0]))

    check(program, random(4, 2))


def test_augmented_assignment_to_a_python_int():
    def program(ops, xs):
        def body(i, h):
            old = step = i + 2
            step //= 2
            step %= 3
            step **= 2
            i += 1
            return i, (h * step + xs[i - 1] * old).sin()

        trips, h = ops.while_loop(lambda i, h: i < 4, body, (0, xs[0]))
        before = trips
        trips *= 3
        return h * before + trips

    check(program, random(4, 2))


def test_a_lone_python_int_carry():
    assert core.while_loop(lambda i: i < 3, lambda i: i + 1, (0,)) == (3,)


def test_a_python_float_among_integer_results():
    assert core.map(lambda x: 0.5 if x else x, torch.tensor([0, 1])).tolist() == [0, 0.5]


def test_one_prefix_is_a_copy():
    xs = torch.ones(1, 2)
    core.associative_scan(torch.add, xs, 0).zero_()
    assert xs.all()


@pytest.mark.parametrize("enabled_again", [False, True])
def test_slices_and_stacks_pass_no_gradient_with_gradients_off(enabled_again):
    def program(ops, h, xs):
        def step(carry, x):
            with torch.set_grad_enabled(enabled_again):
                return (carry[0] * x, x), carry[0]

        def branch():
            with torch.no_grad():
                last, ys = ops.scan(step, (h, h), xs)
                copies = ops.map(lambda x: x, xs)
            return last[0] * last[1] * h, ys * copies * xs

        return ops.cond(TRUE, branch, branch)

    check(program, random(2), random(3, 2))


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("first", [0, 0.5])
def test_a_python_number_that_becomes_a_tensor(length, first):
    def program(ops, xs):
        return ops.scan(lambda total, x: (total * 2 + x.sin(), total), first, xs)

    check(program, random(length), traced=False)
    with pytest.raises(core.CaptureError, match="a tensor"):
        core.trace(lambda xs: program(core, xs), random(length))


@pytest.mark.parametrize("first", [0, ZERO])
def test_an_index_is_a_value_however_long_the_loop(first):
    def program(ops, xs):
        body = lambda i, h: (i + 1, h * xs[i].cos() + xs[0])  # noqa: E731
        return ops.while_loop(lambda i, h: i < 70, body, (first, xs[0]))

    check(program, random(70, 1), order=1)


@pytest.mark.parametrize(
    "step",
    [
        lambda c, x: (c, x),
        lambda c, x: ((c[1], c[0]), c),
        lambda c, x: ((x, x), x),
        lambda c, x: ((y := c[0] * x, y), (y, y.view(1, 2))),
        lambda c, x: (torch.cat([c[0] * x, c[1].sin()]).chunk(2), x[0]),
    ],
)
def test_aliased_outputs_of_a_scan(step):
    check(lambda ops, a, xs: ops.scan(step, (a, a.cos()), xs), random(2), random(3, 2))


@pytest.mark.parametrize("pred", [TRUE, FALSE, True, 0.0, torch.tensor([2])])
def test_aliased_outputs_of_a_cond(pred):
    def program(ops, a, b):
        same = lambda a, b: (a, a, b.t())  # noqa: E731
        return ops.cond(pred, same, lambda a, b: (y := a * b, y, y.t()), (a, b))

    check(program, random(2, 2), random(2, 2) * 2)


@pytest.mark.parametrize("index", [-3, 0, 1, 7])
def test_switch_clamps(index):
    def program(ops, x):
        branches = [lambda d: {"y": d["x"].sin()}, lambda d: {"y": d["x"] ** 3}]
        return ops.switch(torch.tensor(index), branches, ({"x": x},))

    check(program, random(2))


@pytest.mark.parametrize("name", ["scan", "map", "cond", "while_loop"])
def test_an_unused_output_gets_no_zeros(name):
    def program(ops, xs):
        def both(x):
            return x * x, (x * 0).sqrt()

        if name == "scan":
            return ops.scan(lambda h, x: both(h * x), xs[0], xs)[0]
        if name == "while_loop":
            body = lambda i, h, _: (i + 1, *both(h))  # noqa: E731
            return ops.while_loop(lambda i, *_: i < 2, body, (ZERO, xs, xs))[1]
        return (ops.map(both, xs) if name == "map" else ops.cond(TRUE, both, both, (xs,)))[0]

    check(program, random(3, 2))


def test_an_unused_result_of_one_operator_gets_no_zeros():
    def program(ops, xs):
        return ops.map(lambda x: tuple(torch.linalg.svd(x)), xs)[1]

    check(program, torch.eye(2).double().expand(2, 2, 2).clone().requires_grad_(), order=1)


@pytest.mark.parametrize("outer", PROGRAMS)
@pytest.mark.parametrize("middle", PROGRAMS)
def test_three_deep(outer, middle):
    names = list(PROGRAMS)
    inner = names[(names.index(outer) + names.index(middle)) % len(names)]

    def around(ops, name, function):
        if name == "associative_scan":
            combine = lambda a, b: a + b + function(torch.ones_like(a))  # noqa: E731
            return lambda h: ops.associative_scan(combine, torch.stack([h, h * h, h]), 0)[-1]
        return {
            "cond": lambda h: ops.cond(h.sum() > 0, function, lambda v: -function(v), (h,)),
            "switch": lambda h: ops.switch((h > 0).sum(), [torch.cos, function], (h,)),
            "scan": lambda h: ops.scan(lambda c, x: (function(c) * x, ()), h, h.expand(2, 2))[0],
            "map": lambda h: ops.map(function, torch.stack([h, -h])).prod(0),
            "while_loop": lambda h: ops.while_loop(
                lambda i, _: i < 2, lambda i, c: (i + 1, function(c)), (ZERO, h)
            )[1],
        }[name]

    def program(ops, h, w):
        function = lambda v: (v * w).sin()  # noqa: E731
        for name in (inner, middle, outer):
            function = around(ops, name, function)
        return function(h)

    check(program, random(2).abs(), random(1))


@pytest.mark.parametrize("length", [1, 2, 3, 6, 7, 16])
@pytest.mark.parametrize(
    ("dim", "reverse", "mode"), [(0, False, "pointwise"), (-1, True, "generic")]
)
def test_associative_scan_with_zeros(length, dim, reverse, mode):
    gates = random(length, length).detach()
    gates[length // 2] = gates[:, length // 2] = 0

    def program(ops, gates, values):
        return ops.associative_scan(chain, (gates, values), dim, reverse, mode)

    check(program, gates.requires_grad_(), random(length, length))


@pytest.mark.parametrize(
    "combine",
    [torch.mm, lambda a, b: core.cond(a.sum() > b.sum(), lambda: a * 1, lambda: b * 1)],
    ids=["batched", "pair by pair"],
)
def test_associative_scan_equals_a_scan(combine):
    def program(ops, xs):
        if ops is not plain:
            return ops.associative_scan(combine, xs, 0)
        _, rest = core.scan(lambda a, b: (combine(a, b),) * 2, xs[0], xs[1:])
        return torch.cat([xs[:1], rest])

    check(program, random(5, 2, 2))


def test_associative_scan_has_log_depth_and_linear_work():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Count(TorchDispatchMode):
        calls = elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.calls += 1
            self.elements += 0 if func.is_view else getattr(result, "numel", int)()
            return result

    def costs(length):
        xs = random(length)
        with Count() as forward:
            total = core.associative_scan(torch.mul, xs, 0).sum()
        with Count() as backward:
            total.backward()
        return forward, backward

    for small, large in zip(costs(2**5), costs(2**10), strict=True):
        assert large.calls <= 2.5 * small.calls
        assert large.elements <= 1.25 * 2**5 * small.elements


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_batched_selector_picks_for_each_example(shape):
    def example(ops, index, x, w):
        branches = [lambda x: (x * w, 1), lambda x: (x.sin(), 2), lambda x: (w - x, 2)]
        chosen, number = ops.switch(index, branches, (x,))
        return ops.cond(index > 0, lambda: {"y": chosen * number}, lambda: {"y": chosen + w})["y"]

    indices, xs, w = torch.tensor([-3, 0, 1, 2, 7]).reshape(5, *shape), random(5, 3), random(3)
    expected = torch.stack([example(plain, *pair, w) for pair in zip(indices, xs, strict=True)])
    found = torch.vmap(lambda index, x: example(core, index, x, w))(indices, xs)
    torch.testing.assert_close(found, expected)
    gradients = torch.autograd.grad(expected.sum(), (xs, w))
    torch.testing.assert_close(torch.autograd.grad(found.sum(), (xs, w)), gradients)
    slope = torch.func.grad(lambda x, index: example(core, index, x, w).sum())
    torch.testing.assert_close(torch.vmap(slope)(xs, indices), gradients[0])


def test_under_vmap_a_selector_that_is_not_batched_runs_one_branch():
    found = torch.vmap(lambda x: core.cond(TRUE, torch.neg, pytest.fail, (x,)))(torch.ones(2))
    assert found.tolist() == [-1, -1]


def test_batched_branches_must_agree():
    with pytest.raises(core.OperatorError, match=r"is f32\[\], but false_fn's result is f64\[\]"):
        torch.vmap(lambda x: core.cond(x > 0, torch.neg, torch.Tensor.double, (x,)))(torch.ones(2))
