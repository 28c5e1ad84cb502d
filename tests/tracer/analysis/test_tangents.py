"""A NaN in forward mode is an error, and has the name of the user's operator."""

import pytest

from support.findings import Checked

START = """
    from torch.func import hessian, jacfwd, jvp, vmap
    from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual
    x = torch.tensor([1.0, 0.0, 2.0])
    def dual(f):
        with dual_level():
            return unpack_dual(f(make_dual(x, x.exp()))).tangent
    """
WAYS = [
    "jvp(f, (x,), (x.exp(),))[1]",
    "jacfwd(f)(x)",
    "jacfwd(lambda x: (x * 2, f(x)))(x)[1]",
    "jacfwd(jacfwd(f))(x)",
    "vmap(jacfwd(f))(x.expand(2, 3))",
    "dual(f)",
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "expression"),
    [("sqrt", "(x * x).sqrt()"), ("pow", "x.abs() ** 0.5"), ("acos", "x.cos().acos()")],
)
def test_the_operator_is_named(way, name, expression):
    checked = Checked(
        START,
        f"""
        def f(x):
            y = {expression}  # here
            return y * 3
        print(bool({way}.isfinite().all()), bool(f(x).isfinite().all()))
        """,
    )
    assert "".join(output.text for output in checked.recording.run.output) == "False True\n"
    finding = checked.only("nonfinite")
    assert (finding.severity, finding.op.split(".")[1]) == ("error", name)
    assert f"is born in the tangent of {name}" in finding.message


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_of_the_forward_is_not_laid_at_a_tangent(way):
    finding = Checked(START, f"f = lambda x: (x - 5).sqrt() * x  # here\n{way}").only("nonfinite")
    assert finding.message.startswith("NaN is born in sqrt(-")


@pytest.mark.parametrize("way", [*WAYS, "hessian(lambda x: f(x).sum())(x)"])
def test_sound_tangents(way):
    assert Checked(START, f"f = lambda x: (x * x + 1).sqrt()\n{way}").findings == []


def test_a_nan_tangent_that_is_left_out_does_no_harm():
    assert Checked(START, "jacfwd(lambda x: torch.where(x > 0, x.sqrt(), 0))(x)").findings == []
