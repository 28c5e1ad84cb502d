"""A stride of 0 is never expanded, except in the copies that a user asks for."""

import numpy as np
import pytest
import torch

from gradwalk.tracer.analysis import why
from gradwalk.tracer.analysis.diff.distance import Comparer
from gradwalk.tracer.query import norm_of_sum
from support import record_source
from support.processes import run_capped
from support.ui import opened, piloted

# Any expansion of 10 ** 12 elements fails at once. Only views are taken of them.
HUGE = """
    import torch
    x = torch.tensor([[1.0], [{}], [3.0]])
    wide = x.expand(10**6, 3, 10**6)
    picked = wide[torch.tensor([5]), torch.tensor([1]), torch.tensor([7])]
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int64"])
def test_what_a_user_asks_for_is_a_whole_copy(dtype):
    recording = record_source(f"""
        import torch
        wide = torch.tensor([[1], [2]]).to(torch.{dtype}).expand(2, 3)
    """)
    value = recording.find("wide").value
    assert recording.elements(value).strides[1] == 0
    for read in (recording.array, recording.tensor):
        copy = read(value)
        copy[0, 0] = 4
        assert copy.tolist() == [[4, 1, 1], [2, 2, 2]]
        assert read(value).tolist() == recording.elements(value).tolist() == [[1] * 3, [2] * 3]
    assert norm_of_sum(recording, [value, value]) == pytest.approx(np.sqrt(3 * 4 + 3 * 16))


def test_the_gradient_of_a_sum_is_a_whole_copy():
    recording = record_source("""
        import torch
        y = torch.ones(3, requires_grad=True) * 2
        y.sum().backward()
    """)
    recording.find("y").grad()[0] = 5
    assert torch.equal(recording.find("y").grad(), torch.ones(3))


def test_why_goes_through_a_huge_view():
    recording = record_source(HUGE.format("torch.nan"))
    chain = why(recording, recording.find("picked").value)
    assert [link.element for link in chain[:3]] == [(0,), (5, 1, 7), (1, 0)]
    assert why(recording, recording.find("wide").value)[0].element == (0, 1, 0)


def test_check_and_diff_under_a_cap_on_memory(tmp_path):
    script = """
        import torch
        x = torch.tensor([[1.0], [{}]], requires_grad=True)
        wide = x.sqrt().expand(2, 50_000_000)
        wide.sum().backward()
    """
    for name, number in (("a", 4.0), ("b", -1.0)):
        record_source(script.format(number)).save(tmp_path / f"{name}.gradwalk")
    check = run_capped("check", tmp_path / "b.gradwalk")
    assert "NaN is born in sqrt" in check.stdout, check.stdout + check.stderr
    assert run_capped("diff", tmp_path / "a.gradwalk", tmp_path / "a.gradwalk").returncode == 0


def test_diff_finds_the_element_in_a_huge_view():
    a, b = (record_source(HUGE.format(number)) for number in (2.0, 5.0))
    gap = Comparer(a, b, 1e-4, None).gap(a.find("wide").value, b.find("wide").value)
    assert gap[1:] == ("element [0, 1, 0]", 2.0, 5.0)


@piloted
async def test_the_ui_shows_a_huge_view():
    recording = record_source(HUGE.format("torch.nan"))
    async with opened(recording, at=recording.find("wide").step) as user:
        assert "NNNN" in user.text("values")
        await user.press("x")
        assert "[0, 1, 0] = nan" in user.text("values")
