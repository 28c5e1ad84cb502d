import textwrap
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwalk.tracer.analysis.diff.alignment import common_keys
from gradwalk.tracer.analysis.diff.compare import diff
from support import record_source

RNN = """\
import torch
torch.manual_seed(0)
w = torch.randn(4, 4, requires_grad=True)
b = torch.randn(4, requires_grad=True)
xs = torch.randn(6, 4)
h = torch.zeros(4)
for t in range(4):
    z = h @ w + xs[t]
    h = torch.tanh(z + b)
loss = h.pow(2).sum()
loss.backward()
"""
TRAINING = """\
import torch
torch.manual_seed(0)
model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data, target = torch.randn(2, 4, 5, 2, 8)
for i in range(4):
    optimizer.zero_grad()
    loss = (model(data[i]) - target[i]).pow(2).mean()
    loss.backward()
    optimizer.step()
"""


def edited(source, old, new, **tolerances):
    assert old in source
    return diff(record_source(source), record_source(source.replace(old, new)), **tolerances)


def place(spot):
    return spot.op, spot.site.line, [within.iteration for within in spot.within]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (RNN + "view = xs[0]\nxs.mul_(2)\nview.sum()\n", {}),
        (TRAINING, {"passes": (1, 2)}),
        (TRAINING, {"passes": (20, 30)}),
    ],
    ids=["a view is read after a write", "some passes", "no pass"],
)
def test_a_run_has_no_step_that_it_lacks_itself(source, options):
    recording = record_source(source, **options)
    difference = diff(recording, recording)
    assert (difference.parting, difference.only_in_a, difference.only_in_b) == (None, 0, 0)


HARMLESS = {
    "nothing": ("h = ", "h = "),
    "lines move": ("import torch\n", "import torch\n\n# a comment\n"),
    "logging": ("    h = torch.tanh", "    print((z + z).mean().item())\n    h = torch.tanh"),
    "a logging loop": ("loss = ", "for row in xs:\n    row + 1\nloss = "),
    "the same operator again": ("z + b", "(z + 0 * z.detach()) + b"),
    "a clone": ("h @ w", "h.clone() @ w"),
    "swapped operands": ("z + b", "b + z"),
    "a renaming": ("z", "zz"),
    "another spelling": ("h.pow(2)", "(h * h)"),
    "a module": ("torch.tanh(", "torch.nn.Tanh()("),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_an_edit_that_changes_no_value(name):
    old, new = HARMLESS[name]
    source = RNN.replace("torch.zeros(4)", "torch.full((4,), 0.0)")
    difference = edited(source, old, new)
    assert (difference.parting, difference.parameters, difference.caveats) == (None, [], [])
    assert difference.paired >= 24


def test_inserted_operators_are_counted():
    difference = edited(RNN, "h @ w", "h.clone() @ w")
    assert (difference.only_in_a, difference.only_in_b) == (0, 4)


def test_the_first_iteration_that_differs_is_named():
    parting = edited(RNN, "xs[t]", "xs[t + (t >= 2)]").parting
    assert place(parting.a) == place(parting.b) == ("aten.select.int", 8, [2])


def test_a_replaced_operator_is_named_in_both():
    parting = edited(RNN, "torch.tanh", "torch.sigmoid").parting
    assert (place(parting.a), place(parting.b)) == (
        ("aten.tanh.default", 9, [0]),
        ("aten.sigmoid.default", 9, [0]),
    )


def test_an_inserted_operator_that_matters_is_named():
    parting = edited(RNN, "    h = torch.tanh", "    z = z / 2\n    h = torch.tanh").parting
    assert place(parting.b) == ("aten.div.Tensor", 9, [0])


def test_a_replaced_last_operator_is_seen():
    parting = edited("import torch\nprint(torch.ones(3).sum())", "sum", "mean").parting
    assert (parting.gap.a, parting.gap.b) == (3, 1)


def test_equal_statistics_hide_nothing():
    source = "import torch\ntorch.tensor([1.0, 2.0]).exp()"
    gap = edited(source, "1.0, 2.0", "2.0, 1.0").parting.gap
    assert (gap.what, gap.a, gap.b, gap.relative) == ("element [0]", 1, 2, 0.5)


def test_a_longer_loop_shifts_nothing_after_it():
    difference = edited(RNN, "range(4)", "range(6)")
    parting = difference.parting
    assert (parting.kind, parting.gap.a, parting.gap.b) == ("iterations", 4, 6)
    assert parting.a.site.line == 7
    assert difference.only_in_a == 0
    assert {name for name, _ in difference.parameters} == {"w", "b"}


def test_a_loop_and_its_scan_agree():
    loop = RNN[RNN.index("for t") : RNN.index("loss =")]
    scan = """\
        def step(h, x):
            z = h @ w + x
            h = torch.tanh(z + b)
            return h, h
        h, _ = torch._higher_order_ops.scan(step, h, xs[:4])
        """
    assert edited(RNN, loop, textwrap.dedent(scan)).parting is None


def test_another_branch():
    source = "import torch\nx = torch.ones(2)\ntorch.cond(True, torch.sin, torch.cos, (x,))"
    parting = edited(source, "True", "False").parting
    assert (parting.kind, parting.gap.a, parting.gap.b) == ("branch", True, False)


def test_a_detach_parts_the_backward():
    difference = edited(RNN, "h @ w", "h.detach() @ w")
    assert (difference.parting.kind, difference.parting.phase) == ("gradient", "backward")
    assert place(difference.parting.a)[1:] == (8, [3])
    assert "only in A" in difference.parting.message


def test_a_custom_backward_that_changed():
    source = """\
        import torch
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * x)
            backward = staticmethod(lambda ctx, g: 2 * g)
        w = torch.ones(2, requires_grad=True)
        Square.apply(w.exp()).sum().backward()
        """
    parting = edited(source, "2 * g", "3 * g").parting
    assert (parting.a.op, parting.gap.a, parting.gap.b) == ("Square", 2, 3)


WRAPPED = """\
import torch
from torch.utils.checkpoint import checkpoint
def f(x): return x.exp().sin()
def fused(slope, forward=f):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return forward(x)
        backward = staticmethod(lambda ctx, g: g * slope * ctx.x.exp().cos() * ctx.x.exp())
    return Fused.apply
w = torch.ones(2, requires_grad=True)
h = w.tanh()
({}).sum().backward()
"""


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("f(h)", "fused(1)(h)"),
        ("checkpoint(f, h, use_reentrant=True)", "f(h)"),
        ("fused(1)(h)", "fused(1, lambda x: f(x.clone()))(h)"),
    ],
)
def test_operators_that_move_into_a_function_are_no_difference(one, other):
    assert diff(*(record_source(WRAPPED.format(call)) for call in (one, other))).parting is None


def test_a_function_with_another_gradient_than_its_operators():
    runs = (record_source(WRAPPED.format(call)) for call in ("f(h)", "fused(2)(h)"))
    parting = diff(*runs).parting
    assert parting.message == "the gradient of h differs"
    assert parting.gap.b == pytest.approx(2 * parting.gap.a)


def test_parameters_are_ranked_by_their_relative_difference():
    source = """\
        import torch
        p, q, r = (torch.ones(2, requires_grad=True) for _ in range(3))
        (1 * p + 10 * q + 100 * r).sum().backward()
        """
    difference = edited(source, "10 * q + 100 * r", "40 * q + 200 * r")
    assert [(name, gap.relative) for name, gap in difference.parameters] == [
        ("q", 0.75),
        ("r", 0.5),
    ]


def test_a_forgotten_zero_grad_shows_in_the_second_training_step():
    difference = edited(TRAINING, "    optimizer.zero_grad()\n", "")
    assert (difference.parting.kind, difference.parameters_pass) == ("gradient", 1)
    assert place(difference.parting.a)[1:] == (9, [1])


def test_a_late_change_of_the_learning_rate():
    change = "    optimizer.param_groups[0]['lr'] = 0.1 if i < 2 else 1\n    optimizer.step()"
    difference = edited(TRAINING, "    optimizer.step()", change)
    assert place(difference.parting.a)[1:] == (10, [2])
    assert difference.parameters_pass == 3


def test_bfloat16_gets_a_wider_tolerance_unless_one_is_given():
    edit = "    z = h @ w", "    with torch.autocast('cpu'): z = h @ w"
    unsaturated = RNN.replace("(z + b)", "((z + b) / 8)")
    assert edited(unsaturated, *edit).parting is None
    assert place(edited(unsaturated, *edit, rtol=1e-5).parting.b) == (
        "aten._to_copy.default",
        8,
        [1],
    )


def test_an_overflow_in_float16():
    source = "import torch\nx = torch.tensor([1.0, 20.0]).to(torch.float32)\nx.exp().log()"
    parting = edited(source, "float32", "float16").parting
    assert (parting.a.op, parting.gap.what) == ("aten.exp.default", "element [1]")


def test_steps_outside_the_recorded_passes_are_no_difference_and_it_says_so():
    difference = diff(record_source(TRAINING), record_source(TRAINING, passes=(2, None)))
    assert difference.parting is None
    assert difference.paired
    assert difference.caveats == ["some steps of B were not kept, and so not compared"]


def test_runs_with_nothing_in_common_do_not_agree():
    other = record_source("import torch\nfor _ in range(2):\n    torch.eye(2)")
    assert diff(record_source("import torch\ntorch.ones(2)"), other).parting.kind == "unrelated"


def test_a_run_that_raises():
    parting = edited(RNN, "loss.backward()", "loss.backward(); 1 / 0").parting
    assert (parting.kind, parting.gap.b) == ("ending", "ZeroDivisionError")


def test_dropped_values_are_compared_by_statistics_and_it_says_so():
    source = "import torch\nx = torch.ones(50_000)\nfor i in range(9):\n    x = x * {}"
    a, b = (record_source(source.format(f), memory=1 << 19) for f in ("2", "(2 + (i == 1))"))
    difference = diff(a, b)
    assert place(difference.parting.a) == ("aten.mul.Tensor", 4, [1])
    assert "statistics" in difference.caveats[0]


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_common_keys_rise_and_leave_no_pair_behind(xs, ys):
    pairs = list(common_keys(xs, ys))
    assert all(xs[i] == ys[j] for i, j in pairs)
    for (i, j), (k, m) in pairwise([(-1, -1), *pairs, (len(xs), len(ys))]):
        assert i < k
        assert j < m
        assert not set(xs[i + 1 : k]) & set(ys[j + 1 : m])


@pytest.mark.parametrize("hook", ["-g", "g * 1.01", "g * 0"])
@pytest.mark.parametrize("loss", ["torch.sigmoid(h - 20).sum()", "(h @ h) * 1e-20"])
def test_a_tiny_gradient_is_judged_by_its_own_size(loss, hook):
    source = f"""
        import torch
        w = torch.ones(3, requires_grad=True)
        h = w * 2
        h.register_hook(lambda g: +g)
        ({loss}).backward()
        """
    difference = edited(source, "+g", hook)
    assert (difference.parting.kind, difference.parameters[0][0]) == ("gradient", "w")
    assert edited(source, "+g", hook, atol=1e-7).parting is None


def test_a_tiny_gradient_is_not_none():
    source = "import torch\nw, v = (torch.ones(1, requires_grad=True) for _ in 'wv')\n"
    assert edited(source + "(1e-12 * w + v).backward()", "* w", "* w.detach()").parameters


DUST = {
    "a bias before a batch norm": "F.batch_norm(h + b, None, None, training=True)",
    "a shift of all logits": "(h + b.exp().sum()).softmax(1)",
    "a bias of the keys": "(h @ (x + b).T).softmax(1) @ x",
    "a mean that is taken out": "((h + b) - (h + b).mean(0)).sin()",
    "a perfect fit": "F.mse_loss(h + b, x @ w + b.detach())",
}


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("name", DUST)
def test_the_dust_of_a_gradient_that_is_zero_in_theory_is_no_difference(name, scale):
    source = f"""
        import torch, torch.nn.functional as F
        torch.manual_seed(0)
        x, w, y = torch.randn(64, 8), torch.randn(8, 8) / 3, torch.randn(64, 8)
        b = (torch.randn(8) / 100).requires_grad_()
        h = (x * 3) @ w / 3
        (({DUST[name]}) * y * {scale}).sum().backward()
        """
    edit = "(x * 3) @ w / 3", "(x * 3) @ w / 3; h = h + 0.7 - 0.7"
    gradients = []
    for text in (source, source.replace(*edit)):
        exec(textwrap.dedent(text), names := {})
        gradients.append(names["b"].grad)
    assert (gradients[0] - gradients[1]).norm() > 0.01 * gradients[0].norm()
    runs = [record_source(text) for text in (source, source.replace(*edit))]
    assert diff(*runs).parameters == []
    assert name == "a perfect fit" or diff(*runs).parting is None


def test_dust_does_not_hide_a_real_gradient_in_the_other_run():
    source = f"""
        import torch, torch.nn.functional as F
        h, b = torch.arange(12.0).view(4, 3).sin(), torch.ones(3, requires_grad=True)
        b.register_hook(lambda g: g + 0)
        ({DUST["a bias before a batch norm"]} * h).sum().backward()
        """
    assert edited(source, "g + 0", "g + 1e-3").parameters


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_only_real_gradients_are_listed_where_terms_cancel_twice(scale):
    source = f"""
        import torch
        torch.manual_seed(0)
        conv = torch.nn.Conv2d(3, 8, 3)
        h = torch.nn.InstanceNorm2d(8)(conv(torch.randn(16, 3, 12, 12)))
        h.register_hook(lambda g: g * 1)
        (h * (1 + torch.randn_like(h) / 100) * {scale}).sum().backward()
        """
    assert [name for name, _ in edited(source, "g * 1", "g * 1.1").parameters] == ["weight"]
