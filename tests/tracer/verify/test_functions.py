"""Custom Functions against finite differences."""

import pytest

from support import record_case, record_source

SCRIPT = """
import torch
import torch.nn.functional as F
torch.manual_seed(0)
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return {forward}
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return {backward}
W = torch.randn(6, 6)
x = ({x}).requires_grad_()
Op.apply(x).abs().sum().backward()
"""
RANDOM = "torch.randn(6)"
KINKS = "torch.tensor([0.0, 1.0, 1.0, -2.0, 0.0, 0.5])"

SOUND = {
    "square": ("x * x", "2 * x * g", RANDOM),
    "square at zero": ("x * x", "2 * x * g", "torch.zeros(3)"),
    "relu at its kink": ("x.relu()", "g * (x > 0)", KINKS),
    "abs at its kink": ("x.abs()", "g * torch.where(x >= 0, 1, -1)", KINKS),
    "max at a tie": ("x.max()", "g * F.one_hot(x.argmax(), 6)", KINKS),
    "median at a tie": (
        "x.median()",
        "g * (x == x.median()) / (x == x.median()).sum()",
        "torch.ones(5)",
    ),
    "clamp at its bounds": ("x.clamp(0, 1)", "g * ((x >= 0) & (x <= 1))", KINKS),
    "log near zero": ("x.log()", "g / x", "torch.tensor([1e-12, 1.0, 1e9])"),
    "sqrt at zero": ("x.sqrt()", "g / (2 * x.sqrt())", "torch.tensor([0.0, 1.0])"),
    "a mask": ("x.exp()", "g * x.exp()", "torch.tensor([0.5, -torch.inf])"),
    "a constant": ("x.softmax(0).sum()", "0 * x", RANDOM),
    "saturated": ("x.tanh()", "g * (1 - x.tanh() ** 2)", "torch.tensor([30.0, -25.0])"),
    "fast waves": ("(500 * x).sin()", "500 * g * (500 * x).cos()", RANDOM),
    "bfloat16": ("x.sin()", "g * x.cos()", "torch.randn(64).bfloat16()"),
    "float32 inside": ("x.float().sin()", "g * x.cos()", RANDOM),
    "a backward in bfloat16": ("x.sin()", "g * x.bfloat16().cos()", "torch.randn(64)"),
    "float32 weights": ("(W @ x).tanh()", "W.T @ (g * (1 - (W @ x).tanh() ** 2))", RANDOM),
    "dropout": ("x * vars(ctx).setdefault('m', torch.rand(6) > 0.5)", "g * ctx.m", RANDOM),
    "numpy": ("torch.from_numpy(x.detach().numpy() ** 3)", "3 * x * x * g", RANDOM),
    "complex": ("x * x", "g * 2 * x.conj()", "torch.randn(3, dtype=torch.cfloat)"),
    "one triangle": (
        "torch.linalg.eigvalsh(x).log().sum()",
        "g * x.inverse()",
        "W @ W.T + torch.eye(6)",
    ),
    "bfloat16 inside": ("x.bfloat16().sin().float()", "g * x.cos()", RANDOM),
    "float64, with an epsilon": ("x.norm()", "g * x / (x.norm() + 1e-5)", f"{RANDOM}.double()"),
    "float64, float32 inside": ("x.float().exp()", "g * x.exp()", f"{RANDOM}.double()"),
    "large": ("x.relu()", "g * (x > 0)", "torch.randn(200, 200)"),
}
WRONG = {
    "a factor": ("x * x", "x * g", RANDOM),
    "a sparse gradient": ("x * x", "(x * g).to_sparse()", RANDOM),
    "five percent": ("x * x", "2.1 * x * g", RANDOM),
    "no mask": ("x.relu() ** 2", "2 * x * g", RANDOM),
    "no mask, at a kink": ("3 * x.relu()", "3 * g", KINKS),
    "the mask reversed": ("x.relu()", "g * (x < 0)", RANDOM),
    "through a clamp, and wrong inside it": ("x.clamp(-1, 1) ** 3", "g", RANDOM),
    "through a leaky relu": ("F.leaky_relu(x)", "g", RANDOM),
    "twice, where relu is the identity": ("x.relu()", "2 * g", "torch.rand(3)"),
    "softmax's diagonal": ("x.softmax(0)", "g * x.softmax(0) * (1 - x.softmax(0))", RANDOM),
    "no transpose": ("W @ x", "W @ g", RANDOM),
    "cumsum not reversed": ("x.cumsum(0)", "g.cumsum(0)", RANDOM),
    "a new mask": ("x * (torch.rand(32) > 0.5)", "g * (torch.rand(32) > 0.5)", "torch.randn(32)"),
    "bfloat16": ("x.sin()", "g * x.sin()", "torch.randn(64).bfloat16()"),
    "float32 inside": ("x.float().sin()", "g * x.sin()", RANDOM),
    "tiny": ("x**3", "2 * x * x * g", "1e-6 * torch.randn(6)"),
    "no conjugate": ("x * x", "g * 2 * x", "torch.randn(3, dtype=torch.cfloat)"),
    "only in the tails": (
        "F.hardtanh(x, -3, 3)",
        "g * (1 + (x.abs() > 3))",
        "torch.randn(100, 100)",
    ),
    "only at a small element": ("x.abs()", "g", "torch.tensor([100.0, -0.01, 50.0])"),
    "half a percent in float64": ("x * x", "2.01 * x * g", f"{RANDOM}.double()"),
    "bfloat16 inside": ("(x.bfloat16() ** 2).float()", "g * x", RANDOM),
    "float16 inside": ("x.half().sin()", "g * x.sin()", RANDOM),
    "the cotangent in place of the input": ("x * x", "2 * g * g", RANDOM),
    "one value": ("x.exp()", "g", "torch.tensor(1.0)"),
}
DELIBERATE = {
    "round": ("x.round()", "g", "4 * torch.randn(6)"),
    "sign at zero": ("x.sign()", "g * (x.abs() <= 1)", KINKS),
    "eight bits": ("(x * 16).round() / 16", "g", "torch.randn(200, 200)"),
    "twelve bits, clamped": (
        "(x.clamp(-1, 1) * 2048).round() / 2048",
        "g",
        "torch.randn(100, 100)",
    ),
    "through a clamp": ("x.clamp(-1, 1)", "g", "torch.tensor([0.5, 2.0])"),
    "through a clamp, in the tails": ("F.hardtanh(x, -3, 3)", "g", "torch.randn(100, 100)"),
    "through a lower bound, at its kink": ("x.relu()", "g", KINKS),
    "through a bound, if it leads back": ("x.relu()", "g * ((x > 0) | (g < 0))", "torch.randn(32)"),
    "through a clamp, around a curve": (
        "x.clamp(-1, 1) ** 3",
        "g * torch.where(x.abs() < 1, 3 * x * x, 1)",
        RANDOM,
    ),
    "round in float16": ("x.half().round()", "g", "4 * torch.randn(6)"),
    "a spike": ("(x > 0).to(x.dtype)", "g / (1 + x.abs()) ** 2", RANDOM),
    "a sample": ("torch.bernoulli(x)", "g", "torch.rand(6)"),
    "gradient reversal": ("x.view_as(x)", "-0.5 * g", RANDOM),
    "gradient clipping": ("x.clone()", "g.clamp(-0.1, 0.1)", RANDOM),
}


def verdicts(source):
    run = record_source(source, verify="auto").run
    assert run.ending.kind == "finished", run.ending.traceback
    return run.verdicts


def verdict_of(forward, backward, x):
    (verdict,) = verdicts(SCRIPT.format(forward=forward, backward=backward, x=x))
    return verdict


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_backward_is_verified(name):
    assert verdict_of(*SOUND[name]).kind == "verified"


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_is_caught(name):
    verdict = verdict_of(*WRONG[name])
    assert (verdict.kind, verdict.op, verdict.site.line) == ("wrong_backward", "Op", 15)


@pytest.mark.parametrize("name", DELIBERATE)
def test_a_deliberate_estimator_is_a_note(name):
    assert verdict_of(*DELIBERATE[name]).kind == "straight_through"


def test_a_backward_that_ignores_its_cotangent():
    (verdict,) = record_case("custom_softsign", verify="auto").run.verdicts
    assert (verdict.kind, verdict.site.line) == ("wrong_backward", 19)
    assert "incoming gradient" in verdict.details.remedy


@pytest.mark.parametrize(("backward", "remedy"), [("-2 * x * g", "sign"), ("None", "None")])
def test_the_remedy_fits_the_fault(backward, remedy):
    assert remedy in verdict_of("x * x", backward, RANDOM).details.remedy


def test_the_evidence_of_a_large_tensor_is_an_element_that_is_wrong():
    verdict = verdict_of("x * 3", "g * torch.where(x == 38, 30, 3)", "torch.arange(1.0, 51)")
    evidence = dict(verdict.details.evidence)
    assert evidence["x[37]"] == "38"
    claimed, measured = (float(evidence[key]) for key in ("backward gives", "finite differences"))
    assert claimed == pytest.approx(10 * measured, rel=1e-4)


def test_a_forward_that_cannot_be_repeated_is_not_blamed():
    verdict = verdict_of("x * __import__('time').perf_counter_ns()", "g", RANDOM)
    assert verdict.kind == "unverified"
    assert "each time" in verdict.message


def test_the_wrong_one_of_several_arguments_is_named():
    (verdict,) = verdicts(
        """
        import torch
        class Affine(torch.autograd.Function):
            @staticmethod
            def forward(x, power, gain):
                return gain * x**power, x.argmax()
            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.x, ctx.power, ctx.gain = inputs
            @staticmethod
            def backward(ctx, g, _):
                return g * ctx.gain * ctx.power * ctx.x ** (ctx.power - 1), None, (g * ctx.x).sum()
        x, gain = torch.arange(1.0, 4).requires_grad_(), torch.tensor(2.0, requires_grad=True)
        Affine.apply(x, 3, gain)[0].sum().backward()
        """
    )
    assert verdict.kind == "wrong_backward"
    assert "gradient of gain" in verdict.message


def test_a_fault_that_only_later_inputs_show():
    found = verdicts(
        """
        import torch
        class Abs(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.abs_() if ctx.mark_dirty(x) is None else x)
            backward = staticmethod(lambda ctx, g: g)
        w = torch.ones(2, requires_grad=True)
        for i in range(20):
            Abs.apply(w * (5.5 - i)).sum().backward()
        """
    )
    assert [(v.kind, v.within[0].iteration) for v in found] == [
        ("verified", 0),
        ("wrong_backward", 7),
    ]


def test_a_gain_that_starts_at_one_does_not_pass_for_the_identity():
    (verdict,) = verdicts(
        """
        import torch
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x, gain: x * gain)
            backward = staticmethod(lambda ctx, g: (2 * g, 3 * g))
        x, gain = torch.full((2,), 3.0, requires_grad=True), torch.ones(2, requires_grad=True)
        Scale.apply(x, gain).sum().backward()
        """
    )
    assert verdict.kind == "wrong_backward"


def test_a_function_with_no_backward_gets_no_verdict():
    source = """
        import torch
        class ForExport(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
        ForExport.apply(torch.ones(2, requires_grad=True))
        """
    run = record_source(source, verify="auto").run
    assert (run.ending.kind, run.verdicts) == ("finished", [])
