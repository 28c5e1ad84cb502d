import pytest

from gradwalk.tracer.analysis import check
from support import record_case
from support.findings import Checked, iterations

START = "h = torch.tensor([1.0, 2.0], requires_grad=True) * 1\n"


@pytest.mark.parametrize(("kind", "factor"), [("vanishing", 0.5), ("exploding", 2)])
@pytest.mark.parametrize(
    "loop",
    [
        "for t in range(20):  # here\n    h = h + 1\n    h = h * {factor}  # factor\n",
        "t = 0\nwhile t < 20:  # here\n    t += 1\n    h = h * {factor}  # factor\n",
        "def step(h, x):\n    return h * {factor} + x, []  # factor\n"
        "h, _ = scan(step, h, torch.ones(20))  # here\n",
        "def body(t, h):\n    return t + 1, h * {factor}  # factor\n"
        "_, h = torch.while_loop(lambda t, h: t < 20, body, (torch.tensor(0), h))  # here\n",
    ],
)
def test_factor_and_operator(loop, kind, factor):
    checked = Checked(START, loop.format(factor=factor), "h.sum().backward()")
    finding = checked.only(kind)
    assert f"`h` {'grows' if factor > 1 else 'shrinks'} by a factor of {factor} " in finding.message
    assert checked.related(finding, "factor").label.startswith(f"mul contributes most: × {factor} ")


def test_the_operators_factors_multiply_to_the_whole():
    (finding,) = record_case("rnn_sigmoid_long", verify=True).findings()
    factors = {text: float(label[2:]) for label, text in finding.evidence if label[0] == "×"}
    assert next(iter(factors)) == "sigmoid, line 10"
    assert factors["sigmoid, line 10"] < 0.25
    assert factors["sigmoid, line 10"] * factors["mm, line 10"] == pytest.approx(0.31, abs=0.04)


@pytest.mark.parametrize(("kind", "factor"), [("vanishing", 0.3), ("exploding", 3)])
def test_an_accumulator_does_not_hide_it(kind, factor):
    finding = Checked(
        START,
        f"""
        w = torch.tensor(0.1, requires_grad=True)
        loss = 0
        for t in range(20):  # here
            h = h * {factor} + w
            loss += w * w
        (loss + h.sum()).backward()
        """,
    ).only(kind)
    assert "`h`" in finding.message


def test_explodes_with_a_loss_at_each_iteration():
    Checked(
        START,
        """
        loss = 0
        for t in range(40):  # here
            h = h + 0.5 * h
            loss += h.sum()
        loss.backward()
        """,
    ).only("exploding")


def test_vanishes_all_the_way_to_zero():
    source = "for t in range(200):  # here\n    h = h * 0.1 + 1\nh.sum().backward()"
    assert "factor of 0.1" in Checked(START, source).only("vanishing").message


def test_one_finding_for_a_loop_that_starts_to_vanish_in_a_late_training_step():
    finding = Checked(
        """
        h0 = torch.ones(2, requires_grad=True)
        for step in range(6):
            h = h0
            for t in range(12):  # here
                h = h * (0.9 if step < 4 else 0.2)
            h.sum().backward()
        """
    ).only("vanishing")
    assert iterations(finding) == [4]


def test_one_jump_is_not_steady():
    source = "for t in range(12):\n    h = h * (1e-6 if t == 5 else 0.9)\nh.sum().backward()"
    assert Checked(START, source).findings == []


def test_the_threshold_is_a_setting():
    checked = Checked(START, "for t in range(10):\n    h = h * 0.5\nh.sum().backward()")
    assert checked.findings == []
    assert [finding.kind for finding in check(checked.recording, 100)] == ["vanishing"]
    with pytest.raises(ValueError, match="above 1"):
        check(checked.recording, 0.5)
