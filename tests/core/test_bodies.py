"""What a body may do. Most of it goes through core; the rest is handed back, and still right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwalk import core
from gradwalk.core.observer import observing
from support.control_flow import Spy, check, plain, random


def check_body(function, **options):
    def program(ops, h, xs):
        return ops.scan(lambda h, x: ((y := function(h, x)), y.sum()), h, xs)

    check(program, random(2, 4), random(3, 2, 4), **options)


def write_to_a_row(h, x):
    y = h * x
    row, other = y[0], y.t()
    row.mul_(3)
    y[1, ::2] = x[0, :2].sin()
    return (other.t() + row).tanh()


def fill_a_buffer(h, x):
    buffer = torch.zeros_like(h)
    buffer[0] = h[1] * x[0]
    buffer.view(-1)[5:].copy_(x[1, 1:])
    return buffer


def constant_scale(h, x):
    with torch.no_grad():
        scale = (h.t() * 2).abs().max()
    return h * x / scale


def write_without_grad(h, x):
    y = h * x
    row = y[0]
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
        row.add_(x[1])
    return (y + row).sin()


def profiled(h, x):
    with torch.profiler.record_function("cell"):
        return (h * x).sin()


BODIES = {
    "profiled": profiled,
    "write with gradients off": write_without_grad,
    "cosine similarity": lambda h, x: x * F.cosine_similarity(h, x)[:, None],
    "dropout": lambda h, x: F.dropout(h + x, 0.5),
    "noise": lambda h, x: h * torch.randn_like(x) + torch.rand(4),
    "relu in place": lambda h, x: F.relu(h + x, inplace=True),
    "product in place": lambda h, x: (h + x).mul_(x).sigmoid_(),
    "write to a row": write_to_a_row,
    "fill a buffer": fill_a_buffer,
    "detach": lambda h, x: h.detach() * x + h.data,
    "no_grad": constant_scale,
    "literal": lambda h, x: h * x * torch.tensor([1.0, 2, 3, 4]).add_(1),
    "vector times matrix": lambda h, x: (h[0, :2] @ x + h).tanh(),
    "silu": lambda h, x: F.silu(h * x),
    "many results": lambda h, x: h * sum((h * x).unbind(1)[::2])[:, None],
    "sort": lambda h, x: (h + x).sort().values,
    "tensor index": lambda h, x: h * x[x[:, 0].argmax()],
    "vmap": lambda h, x: torch.vmap(torch.outer)(h, x).sum(1),
    "attention": lambda h, x: F.scaled_dot_product_attention(h, x, x),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name):
    check_body(BODIES[name])


@pytest.mark.parametrize("name", ["gru", "lstm", "mlp", "conv"])
def test_modules(name):
    torch.manual_seed(0)
    module = {
        "gru": nn.GRUCell(4, 4),
        "lstm": nn.LSTMCell(4, 4),
        "mlp": nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(4)),
        "conv": nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.GroupNorm(2, 4)),
    }[name].double()

    def body(h, x):
        if name == "lstm":
            return torch.mul(*module(x, (h, h.cos())))
        return module(x, h) if name == "gru" else module(h + x)

    check_body(body, parameters=list(module.parameters()))


@pytest.mark.parametrize("residuals", ["save", "recompute"])
def test_buffers_are_written_once(residuals):
    def run(ops, norm):
        average, xs = torch.zeros(4).double(), random(3, 2, 4)

        def step(h, x):
            average.mul_(0.5).add_(x.detach().mean(0))
            return (norm(h * x) + average + norm.running_mean).sin(), ()

        ops.scan(step, xs[0], xs)[0].sum().backward()
        return xs.grad, norm.weight.grad, average, norm.state_dict()

    norm = nn.BatchNorm1d(4).double()
    with observing(spy := Spy(residuals)):
        found = run(core, copy.deepcopy(norm))
    torch.testing.assert_close(found, run(plain, norm))
    assert not spy.reasons


@pytest.mark.parametrize("nested", [False, True])
def test_recomputing_does_not_read_later_running_statistics(nested):
    def gradient(ops):
        mean, variance, h = torch.zeros(2).double(), torch.ones(2).double(), random(3, 2)

        def norm(v):
            return F.batch_norm(v, mean, variance, training=True)

        def step(h, on):
            h = (h + mean).sin()
            if nested:
                return ops.cond(on, norm, torch.cos, (h,)), ()
            return norm(h) if on else h, ()

        return torch.autograd.grad(ops.scan(step, h, torch.arange(3) % 2)[0].prod(), h)

    with observing(Spy("recompute")):
        found = gradient(core)
    torch.testing.assert_close(found, gradient(plain))


@pytest.mark.parametrize("read_by_the_body", [False, True])
def test_a_test_that_writes_to_an_outer_tensor(read_by_the_body):
    def loop(ops, x):
        z = x * 1

        def test(i, h):
            z.mul_(1.5)
            return i < 2

        def body(i, h):
            return i + 1, h + (z if read_by_the_body else 1)

        return ops.while_loop(test, body, (0, x))[1] + z

    def program(ops, xs):
        return loop(ops, xs) if read_by_the_body else ops.map(lambda x: loop(ops, x), xs)

    check(program, random(3, 2), reason="test writes")


def test_autocast():
    layer = nn.Linear(4, 4)

    def program(ops, xs):
        with torch.autocast("cpu", torch.bfloat16):
            return ops.scan(lambda h, x: (layer(h + x).float().tanh(), layer(x)), xs[0], xs)

    xs = random(3, 2, 4, dtype=torch.float32)
    check(program, xs, parameters=list(layer.parameters()), order=1, rtol=0.03, atol=0.03)


def test_a_cond_that_changes_sides():
    def program(ops, xs, a, b):
        def step(h, x):
            h = ops.cond(x[0] > 0, lambda v: (v * a).sin(), lambda v: v + b * x, (h,))
            return h, h

        return ops.scan(step, xs[0], xs)

    xs = torch.tensor([[1.0, 2], [-1, 3], [2, 1], [-3, 1]]).double().requires_grad_()
    check(program, xs, random(2), random(1))


def test_inner_loops_of_every_length():
    def program(ops, w):
        def step(h, trips):
            body = lambda i, v: (i + 1, (v * w).sin())  # noqa: E731
            return ops.while_loop(lambda i, v: i < trips, body, (trips * 0, h))[1], h

        return ops.scan(step, torch.ones(2).double(), torch.tensor([0, 2, 0, 1, 3]))

    check(program, random(2))


def test_filling_a_buffer_at_a_tensor_index():
    def program(ops, xs):
        def body(i, old):
            new = old.clone()
            new[i] = xs[i].sin() * old[i - 1]
            return i + 1, new

        return ops.while_loop(lambda i, _: i < 3, body, (torch.tensor(0), xs.detach()))

    check(program, random(3, 2))


def test_iterations_that_differ_a_little():
    check_body(lambda h, x: h * x if x[0, 0] > 0 else h[h > 0].sum() + x, traced=False)


def test_a_literal_that_changes_shape():
    check_body(
        lambda h, x: h[0, 0] * torch.tensor([2.0] * (4 if x[0, 0] > 0 else 1)) + x, traced=False
    )


def test_iterations_that_all_differ():
    def program(ops, xs):
        return ops.map(lambda x: x * x.item(), xs)

    check(program, random(70), reason="iterations differ", order=1)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, d):
        return d * 5


def hooked(h, x):
    y = h * x
    y.register_hook(lambda d: d * 2)
    return y.sin()


def hooked_carry(h, x):
    if h.grad_fn:
        h.register_hook(lambda d: d * 2)
    return h * x


def hooked_node(h, x):
    y = h * x
    y.grad_fn.register_prehook(lambda d: (d[0] * 2,))
    return y.sin()


def hooked_then_written(h, x):
    y = h * x
    y.register_hook(lambda d: d * 2)
    return y.relu_()


def hooked_in_one_iteration(h, x):
    y = h * x
    if h.grad_fn and not h.grad_fn.next_functions[0][0].name().startswith("torch::"):
        y.grad_fn.register_prehook(lambda d: (d[0] * 2,))
    return y


def rounded_data(h, x):
    y = (h * x).tanh()
    y.data = y.data.round()
    return y


def saved_as_half(h, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().half(), torch.Tensor.double):
        return (h * x).sin()


def write_through_detach(h, x):
    y = h * x
    y.detach().mul_(2)
    return y + x


def inner_backward(h, x):
    return torch.autograd.grad((h * x).sin().sum(), h, create_graph=True)[0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda h, x: Steep.apply(h * x).sin(), "custom Function"),
        (hooked, "hook"),
        (hooked_carry, "hook"),
        (hooked_node, "hook"),
        (hooked_then_written, "hook"),
        (hooked_in_one_iteration, "hook"),
        (rounded_data, ".data"),
        (saved_as_half, "saved tensors"),
        (lambda h, x: (h * x).detach_() + x, "requires a gradient"),
        (write_through_detach, "detached alias"),
        (inner_backward, "backward pass"),
        (lambda h, x: (h * x).to_sparse().to_dense(), "sparse"),
    ],
)
def test_handed_back(body, reason):
    check_body(body, reason=reason, order=1)


def test_under_a_checkpoint():
    def program(ops, xs):
        return checkpoint(lambda xs: ops.map(torch.sin, xs) ** 2, xs, use_reentrant=False)

    check(program, random(3, 2), reason="saved tensors")


def test_under_transforms():
    def gradients(ops):
        def last(xs):
            return ops.scan(lambda h, x: (h * x, ()), xs[0], xs)[0]

        return torch.vmap(torch.func.grad(last))(random(2, 3)), torch.func.jacfwd(last)(random(3))

    torch.testing.assert_close(gradients(core), gradients(plain))


def test_a_tensor_kept_outside_has_its_gradient():
    def run(ops):
        kept = []

        def step(h, x):
            kept.append(h)
            return (h * x).sin(), ()

        return torch.autograd.grad(ops.scan(step, random(2), random(3, 2))[0].sum(), kept)

    torch.testing.assert_close(run(core), run(plain))


def test_each_body_runs_once_and_only_if_it_is_taken():
    seen = []

    def step(h, x):
        return core.cond(x > 0, lambda: seen.append(x.item()) or h * x, pytest.fail), ()

    core.scan(step, random(2), torch.tensor([1.0, 2, 3]))[0].sum().backward()
    assert seen == [1, 2, 3]


def test_the_other_branchs_captures_keep_their_graph():
    a, b = random(2), random(3)
    unused = b.exp()
    core.cond(torch.tensor(True), lambda _: a * 2, lambda u: u[:2], (unused,)).sum().backward()
    unused.sum().backward()
    assert torch.equal(b.grad, unused)
