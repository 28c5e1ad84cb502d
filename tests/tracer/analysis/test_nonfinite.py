import pytest

from support import record_case
from support.findings import Checked, iterations

LEAF = "x = torch.tensor([1.0, 0.0, 2.0], requires_grad=True)\n"


@pytest.mark.parametrize(
    ("expression", "op", "phase", "arithmetic"),
    [
        ("x.sqrt()", "sqrt", "backward", "1 ÷ 0"),
        ("x.log()", "log", "forward", "log(0)"),
        ("(x - 1).sqrt()", "sqrt", "forward", "sqrt(-1)"),
        ("x / x", "div", "forward", "0 ÷ 0"),
        ("x ** 0.5", "pow", "backward", "0 ^ -0.5"),
        ("(x - 1) ** 1.5", "pow", "forward", "(-1) ^ 1.5"),
        ("(x / 2).acos()", "acos", "backward", "1 ÷ sqrt(0)"),
        ("(100 * x).exp()", "exp", "forward", "exp(100), which overflows float32"),
        ("(x * 1e5).half().float()", "_to_copy", "forward", "1e+05 as float16"),
        ("x[x > 5].mean() + x", "mean", "forward", "mean(no elements)"),
        ("x[:1].var() + x", "var", "forward", "var(1)"),
        ("x * x.log()", "log", "forward", "0 × -inf"),
        ("x / False", "div", "forward", "0 ÷ False"),
        ("x.rsqrt()", "rsqrt", "forward", "1 ÷ sqrt(0)"),
        ("(x * 1e20) @ (x * 1e20)", "dot", "forward", "2e+20 × 2e+20"),
    ],
)
def test_birth(expression, op, phase, arithmetic):
    checked = Checked(LEAF, f"y = {expression}  # here\n", "(y + 1).sum().backward()")
    finding = checked.only("nonfinite")
    assert (finding.op.split(".")[1], finding.phase) == (op, phase)
    assert arithmetic in finding.message
    assert finding.remedy


def test_chain_runs_from_the_gradient_to_the_birth():
    recording = record_case("scan_particle_drag", verify=True)
    finding = recording.findings()[0]
    assert "`thrust`" in finding.message
    assert {link.number for link in finding.chain} == {"NaN"}
    birth = finding.chain[-1]
    assert (birth.step, birth.arithmetic, birth.remark) == (finding.step, "0 ÷ 0", "NaN born here")
    assert recording.step(finding.step).phase == "backward"
    assert ("forward", "sqrt(0) = 0") in finding.evidence


def test_an_earlier_harmless_nan_is_not_blamed():
    Checked(
        LEAF,
        """
        metric = (x.detach() / x.detach()).sum()
        (x * x).sum().backward()
        y = (x - 1).log()  # here
        y[1].backward()
        """,
    ).only("nonfinite")


@pytest.mark.parametrize(
    "pick",
    [
        "both[1, 2]",
        "both.t()[2][1]",
        "both.flatten()[5:]",
        "both.sum(0)[2]",
        "both.flip(1)[:, 0]",
        "both[torch.tensor([1])]",
        "both.gather(0, torch.tensor([[1, 1, 1]]))",
        "both.split(1)[1]",
        "both.unbind(1)[2]",
        "(both @ torch.ones(3, 2))[1]",
        "torch.cat([both, both], 1)[1]",
        "both.softmax(1)[1, 0]",
        "F.layer_norm(both, (3,))[1, 0]",
        "F.embedding(torch.tensor([1]), both)",
        "both[None].permute(2, 0, 1).reshape(6)[5]",
        "torch.where(torch.tensor([[False], [True]]), both, 0.0)",
    ],
)
def test_follows_the_element_past_another_nan_in_the_same_tensor(pick):
    Checked(
        LEAF,
        f"""
        harmless = torch.tensor([-1.0, 1.0, 1.0]).sqrt()
        harmful = torch.tensor([1.0, 1.0, -1.0]).log()  # here
        both = torch.stack([harmless, harmful])
        (x.sum() + ({pick}).sum()).backward()
        """,
    ).only("nonfinite")


def test_names_the_where_that_hid_it():
    checked = Checked(
        LEAF,
        """
        root = (x - 1.5).sqrt()  # here
        y = torch.where(x > 1.5, root, x)  # hider
        y.sum().backward()
        """,
    )
    finding = checked.only("nonfinite")
    assert finding.phase == "forward"
    assert "hides" in checked.related(finding, "hider").label
    assert "safe first" in finding.remedy


def test_a_missing_label_that_is_masked_too_late():
    checked = Checked(
        LEAF,
        """
        labels = torch.tensor([1.0, math.nan, 2.0])  # here
        errors = (x - labels) ** 2
        errors[~labels.isnan()].mean().backward()  # hider
        """,
    )
    finding = checked.only("nonfinite")
    assert "`labels`" in finding.message
    assert checked.related(finding, "hider")


def test_the_use_of_a_mask_is_blamed_and_not_the_mask():
    checked = Checked(
        LEAF,
        """
        logits = x.masked_fill(x == 0, -math.inf)  # mask
        log_p = logits.log_softmax(0)
        entropy = -(log_p.exp() * log_p).sum()  # here
        entropy.backward()
        """,
    )
    finding = checked.only("nonfinite")
    assert "0 × -inf" in finding.message
    assert "-inf was written" in checked.related(finding, "mask").label


def test_an_overflow_is_blamed_and_not_the_mask_beside_it():
    Checked(
        LEAF,
        """
        grown = (50 * x).exp()  # here
        (grown + torch.tensor([-math.inf, 0, 0])).softmax(0)[1].backward()
        """,
    ).only("nonfinite")


def test_two_causes_give_two_findings():
    checked = Checked(
        LEAF,
        """
        first = (x - 1).sqrt().sum()  # first
        second = (x / x).sum()  # second
        (first + second).backward()
        """,
    )
    assert [f.line for f in checked.findings] == [checked.line("first"), checked.line("second")]


def test_autograd_grad_and_second_derivatives():
    finding = Checked(
        LEAF,
        """
        y = x ** 1.5  # here
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x)
        """,
    ).only("nonfinite")
    assert (finding.op, finding.phase) == ("aten.pow.Tensor_Scalar", "backward")


def test_inside_a_custom_backward():
    finding = Checked(
        LEAF,
        """
        class Magnitude(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.abs()

            @staticmethod
            def backward(ctx, g):
                (x,) = ctx.saved_tensors
                return g * x / x.abs()  # here

        Magnitude.apply(x).sum().backward()
        """,
    ).only("nonfinite")
    assert finding.phase == "backward"
    assert "Magnitude.backward" in finding.message


@pytest.mark.parametrize("buffer", ["empty(3)", "zeros(3, 5000)", "empty(3, 5000)"])
def test_through_a_buffer(buffer):
    finding = Checked(
        LEAF,
        f"""
        out = torch.{buffer}
        for i in range(3):
            out[i] = x[i] / x[i]  # here
        out.sum().backward()
        """,
    ).only("nonfinite")
    assert iterations(finding) == [1]


def test_uninitialised_memory_that_is_read():
    finding = Checked(
        LEAF,
        """
        torch.use_deterministic_algorithms(True)  # It makes empty hold NaN.
        out = torch.empty(3)  # here
        torch.use_deterministic_algorithms(False)
        out[:2] = x[:2]
        out.sum().backward()
        """,
    ).only("nonfinite")
    assert "uninitialised" in finding.message


def test_a_run_that_stop_on_ends():
    checked = Checked(
        LEAF,
        """
        for step in range(9):
            (x + 3 - step).sqrt().sum().backward()  # here
        """,
        stop_on="nonfinite",
    )
    assert checked.recording.run.ending.kind == "stopped"
    assert iterations(checked.only("nonfinite")) == [3]


def test_in_a_branch_in_a_loop():
    finding = Checked(
        LEAF,
        """
        def small(v):
            return v.sqrt()  # here

        def large(v):
            return v * 2

        total = 0
        for v in x:
            total = total + torch.cond(v < 1.5, small, large, (v,))
        total.backward()
        """,
    ).only("nonfinite")
    assert iterations(finding) == [1]
    assert ("branch", "small (cond took True)") in finding.evidence
