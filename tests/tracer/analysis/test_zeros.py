"""The zeros that a control-flow call fills in hide no cut, and raise no alarm."""

import pytest

from gradwalk.tracer.store import Event, Zero
from support.findings import Checked

MODEL = """
x, w, b = (nn.Parameter(torch.ones(2)) for _ in range(3))
yes, zero = torch.tensor(True), torch.tensor(0)
optimizer = torch.optim.AdamW([x, w, b])
"""
TRAINING = """
for _ in range(2):
    optimizer.zero_grad(set_to_none={to_none})
    (forward() * b).sum().backward()
    nn.utils.clip_grad_norm_([x, w, b], 0.1)
    optimizer.step()
"""


def trained(body, to_none=True):
    return Checked(MODEL, f"def forward():\n    {body}", TRAINING.format(to_none=to_none))


def reasons(recording):
    steps = map(recording.step, range(len(recording)))
    return {step.arguments["reason"] for step in steps if step.op == Event.ZEROS}


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "return torch.cond(yes, lambda: x * w.detach(), lambda: x * 2)",
        "return torch.cond(yes, lambda h: x * h.detach(), torch.neg, (w.exp(),))",
        "return scan(lambda h, e: (h * e.detach(), h * 1), x, w.expand(3, 2).sin())[0]",
    ],
)
def test_a_cut_inside_a_call_is_found(body, to_none):
    checked = trained(f"{body}  # here", to_none)
    assert "`w` influences the loss" in checked.only("cut").message
    assert reasons(checked.recording) == {Zero.NO_GRADIENT}


def test_a_custom_function_that_cuts_inside_a_call_is_found():
    checked = Checked(
        MODEL,
        """
        class Blocks(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, y):
                return x * y
            @staticmethod
            def backward(ctx, gradient):
                return gradient, None
        torch.cond(yes, lambda: Blocks.apply(x, w), lambda: x * 2).sum().backward()  # here
        """,
    )
    assert "`w` influences the loss" in checked.only("cut").message
    assert reasons(checked.recording) == {Zero.IN_CASE}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return torch.cond(yes, lambda: x * 2, lambda: x * w)", Zero.BRANCH),
        ("return torch.cond(yes, lambda h: x * 2, torch.neg, (w.exp(),))", Zero.BRANCH),
        ("return torch.cond(w.sum() > 0, lambda: x * 2, lambda: x * w)", Zero.BRANCH),
        ("return torch.cond(yes, lambda: x * w.detach(), lambda: x * 2) + w", Zero.NO_GRADIENT),
        ("return torch.while_loop(lambda h: h[0] > 9, lambda h: h * w, (x,))", Zero.NO_TRIPS),
        ("return scan(lambda h, e: (h * e, h * w), x, torch.ones(3))[0]", Zero.NO_GRADIENT),
        (
            "return scan(lambda h, e: (torch.cond(e > 0, lambda: h * 2, lambda: h * w), h * 1), "
            "x, torch.ones(3))[0]",
            Zero.BRANCH,
        ),
    ],
)
def test_a_zero_that_is_right_raises_no_alarm(body, reason):
    checked = trained(body)
    assert checked.recording.run.ending.kind == "finished"
    assert [finding for finding in checked.findings if finding.severity != "note"] == []
    assert reasons(checked.recording) == {reason}


def test_a_gradient_that_is_set_by_hand_replaces_the_zeros():
    checked = Checked(
        MODEL,
        """
        torch.cond(yes, lambda: x * b * w.detach(), lambda: x * 2).sum().backward()
        w.grad.add_(1)
        optimizer.step()
        """,
    )
    assert [finding for finding in checked.findings if finding.severity != "note"] == []


def test_a_nan_that_the_zeros_cause_is_blamed_on_the_infinite_slope():
    checked = Checked(
        MODEL,
        """
        root = (w - 1).sqrt()  # here
        torch.cond(yes, lambda: x * 2, lambda: x * root).sum().backward()
        """,
    )
    assert "0 ÷ 0" in checked.only("nonfinite").message
