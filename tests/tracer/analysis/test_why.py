import numpy as np
import pytest

from gradwalk.tracer.analysis import why
from support import EXPECTED, record_case
from support.findings import Checked


def named(recording, name):
    values = range(len(recording.tables.values))
    return [value for value in values if recording.value(value).name == name][-1]


def test_a_finite_element_is_followed_through_what_weighs_most():
    recording = Checked(
        """
        x = torch.tensor([1.0, 50.0, 2.0], requires_grad=True)
        w = torch.tensor([[3.0, 2.0, 1.0]])
        y = (w @ x + 1).sqrt()
        """
    ).recording
    chain = why(recording, named(recording, "y"))
    assert [link.arithmetic for link in chain[:2]] == ["sqrt(106)", "105 + 1"]
    assert "2 × 50" in chain[2].arithmetic
    assert (chain[-1].value, chain[-1].element) == (named(recording, "x"), (1,))


def test_a_zero_is_followed_to_the_zero_factor():
    recording = Checked(
        """
        gate = torch.tensor([-1.0, 1.0]).relu()
        y = torch.tensor([7.0, 8.0]) * gate
        """
    ).recording
    chain = why(recording, named(recording, "y"), (0,))
    assert [link.arithmetic for link in chain[:2]] == ["7 × 0", "relu(-1)"]


@pytest.mark.parametrize(
    "move",
    [
        "x.permute(2, 0, 1)",
        "x.transpose(-1, 0).reshape(4, 6)",
        "x[1, 1:, ::2]",
        "x[:, -1]",
        "x[None].expand(2, 2, 3, 4)",
        "x[:, :1].expand(2, 3, 4).contiguous()",
        "x.unbind(1)[2]",
        "x.split([1, 3], -1)[1]",
        "x.chunk(2, 2)[1]",
        "torch.cat([x[:, 2:], torch.empty(0), x[:, :2]], 1)",
        "torch.stack([x[0], x[1]], -1)",
        "x.flip(0, 2)",
        "x.repeat(2, 1, 2, 1)",
        "x[torch.tensor([1, 0]), :, torch.tensor([3, 1])]",
        "x[x > 7]",
        "x.masked_select(x > 7)",
        "x.index_select(1, torch.tensor([2, 0]))",
        "x.gather(2, torch.tensor([[[3, 0]], [[1, 1]]]))",
        "torch.where(x > 7, x, x.flip(0))",
        "x.amax(1)",
        "x.min(-1, keepdim=True).values",
        "x.roll(1, 2)",
        "x.diagonal(0, 1, 2)",
        "x.sort(1, descending=True).values",
    ],
)
def test_each_moved_element_is_followed_to_where_it_came_from(move):
    # Each element of x is its own position, so the answer is the number itself.
    source = f"x = torch.arange(24.0).view(2, 3, 4).requires_grad_()\ny = {move}\n"
    recording = Checked(source).recording
    x, y = named(recording, "x"), named(recording, "y")
    array = recording.array(y)
    for element in np.ndindex(array.shape):
        (link,) = (link for link in why(recording, y, element) if link.value == x)
        assert link.element == np.unravel_index(int(array[element]), (2, 3, 4))


@pytest.mark.parametrize("name", EXPECTED)
def test_any_value_has_a_chain_that_goes_against_time(name):
    recording = record_case(name, verify=True)
    count = len(recording.tables.values)
    for value in range(0, count, 1 + count // 60):
        chain = why(recording, value)
        steps = [link.step for link in chain]
        assert chain[0].value == value
        assert steps == sorted(set(steps), reverse=True)


def test_an_element_that_is_not_there():
    recording = Checked("y = torch.ones(2) + 1").recording
    with pytest.raises(IndexError, match=r"shape \[2\] has no element \[2\]"):
        why(recording, named(recording, "y"), (2,))
    with pytest.raises(IndexError, match="no value 99"):
        why(recording, 99)
