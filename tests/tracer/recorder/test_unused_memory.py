"""A recording holds only what its steps read or computed, and all of that."""

import ctypes
import io
import math

import numpy as np
import pytest
import torch

from gradwalk.tracer import load, record
from gradwalk.tracer.analysis.diff import diff
from gradwalk.tracer.recording import ValueFlag
from support.audit import audit, record_call, steps_of
from support.findings import Checked
from support.heap import leaks, marked, marked_heap

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTHS = pytest.mark.parametrize("width", [8, 8192], ids=["copied", "borrowed"])

# Each uses only the first 6 of the 10 rows of `x`, and of those perhaps not the last column.
READS = [
    "x[:6].sum()",
    "x.view(-1, x.shape[1]).t()[:, :6].exp()",
    "[row * 2 for row in x.unbind()[:6]]",
    "x.split(6)[0].clone()",
    "x[:6].sum(), x[:6, ::2].sum(), torch.zeros_like(x), x.new_ones(3), x[6:].unsqueeze(0)",
    "x[:6].mul_(2).sum(), x[6:].zero_(), x.sum()",
    "torch.add(x[:3], 1, out=x[6:9]).sum(), x[9].copy_(x[0])",
    "x.index_fill_(0, torch.tensor([7]), 0)[7].sum()",
    "x.masked_fill_(torch.eye(*x.shape, dtype=bool), 0)[:6].sum()",
    "x.scatter_(0, torch.tensor([[8]]), 1.0), x.index_put_((torch.tensor([9]),), x[0] * 2)",
]
# Of a buffer from `empty`, whose first 6 rows are written.
BUFFER_READS = [
    "x.resize_(20, x.shape[1])[:6].sum(), x[15:]",
    "torch.ones(2).resize_(x.shape)[0, :2].sum()",
    "torch.mul(x[:6], 2, out=torch.empty_like(x)[:6]).sum()",
    "torch.mul(x[:6], 2, out=torch.empty_like(x).resize_(0)).sum()",
    "torch.empty_strided(x.shape, (2 * x.shape[1], 2)).fill_(1).sum()",
    "x.new_empty(x.shape)[:, :-1].normal_().sum()",
]


def private_data(width):
    data = marked((10, width))
    data[:6] = np.arange(6 * width).reshape(6, width) / width
    return data


def from_a_file(data):
    file = io.BytesIO()
    torch.save(torch.from_numpy(data), file)
    file.seek(0)
    return lambda: torch.load(file)


def before_the_block(data):
    tensor = torch.tensor(data)
    return lambda: tensor


def outputs(recording, op):
    return [recording.value(output.value) for output in steps_of(recording, op)[0].outputs]


def assert_clean_and_true(recording, tmp_path):
    recording.save(tmp_path / "run.gradwalk")
    assert leaks(load(tmp_path / "run.gradwalk")) == []
    audit(recording)


@WIDTHS
@pytest.mark.parametrize("program", READS)
def test_data_that_no_step_read_is_not_kept(program, width, tmp_path):
    for source in (before_the_block, from_a_file, lambda data: lambda: torch.from_numpy(data)):
        fetch = source(private_data(width))
        with record() as recording:
            eval(program, {"torch": torch, "x": fetch()})
        assert_clean_and_true(recording, tmp_path)


@WIDTHS
@pytest.mark.parametrize("program", READS + BUFFER_READS)
def test_memory_that_nothing_wrote_is_not_kept(program, width, tmp_path):
    with marked_heap(), record() as recording:
        x = torch.empty(10, width)
        x[:6] = 0.5
        eval(program, {"torch": torch, "x": x})
    assert_clean_and_true(recording, tmp_path)


@WIDTHS
def test_what_was_read_is_kept_with_every_value_that_it_makes_up(width):
    data = np.random.default_rng(0).random((10, width), np.float32)
    with record() as recording:
        for row in torch.from_numpy(data)[2:6]:
            row.view(2, -1).sum()
    (whole,), (batch,), rows = (outputs(recording, op) for op in ("lift_fresh", "slice", "unbind"))
    assert (whole.kept, whole.statistics, whole.flags) == (False, None, ValueFlag.UNREAD)
    assert np.array_equal(recording.array(batch.id), data[2:6]) and batch.flags == 0
    assert np.array_equal([recording.array(row.id) for row in rows], data[2:6])
    audit(recording)


def test_a_value_is_never_given_elements_that_came_later():
    def program(x, write):
        x[0].neg()
        write(x)
        x[1].neg()

    data = np.ones((2, 3), np.float32)
    for x, write in [
        (torch.ones(2, 3), lambda x: x[0].fill_(7)),
        (torch.from_numpy(data), lambda x: data[0].fill(7)),
    ]:
        _, recording = record_call(lambda x=x, write=write: program(x, write))
        first = recording.array(steps_of(recording, "select")[0].inputs[0].value)
        assert first is None or (first == 1).all()
        audit(recording)


def test_a_leaf_is_kept_whole():
    w = torch.arange(4.0).requires_grad_()
    _, recording = record_call(lambda: w[0].backward())
    assert recording.array(steps_of(recording, "select")[0].inputs[0].value).tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_what_is_written_while_nothing_is_recorded_counts_as_unread():
    w = torch.ones(8, requires_grad=True)
    with record(passes=(2, 3)) as recording:
        log = torch.zeros(10, 8)
        for step in range(3):
            if step == 1:
                log[6:] = torch.from_numpy(marked((4, 8)))
            (log[:6] @ w).sum().backward()
    assert steps_of(recording, "mv") and leaks(recording) == []


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, data: np.copyto(x.numpy(), data),
        lambda x, data: ctypes.memmove(x.data_ptr(), data.ctypes.data, data.nbytes),
    ],
    ids=["numpy", "native"],
)
@WIDTHS
def test_memory_that_is_filled_unseen_is_kept_once_it_is_computed_with(fill, width):
    data = np.random.default_rng(0).random((10, width), np.float32)
    with record() as recording:
        x = torch.empty(10, width)
        fill(x, data)
        x.view(-1).exp()
    for op in ("view", "exp"):
        read = recording.array(steps_of(recording, op)[0].inputs[0].value)
        assert np.array_equal(read.ravel(), data.ravel())


def test_a_nan_in_data_that_is_read_in_part_comes_in_with_that_data():
    finding = Checked("""
        array = np.ones((10, 3), np.float32)
        array[4, 1] = np.nan
        w = torch.ones(3, requires_grad=True)
        data = torch.from_numpy(array)  # here
        (data[2:8][1:4] @ w).sum().backward()
    """).only("nonfinite")
    assert finding.message.startswith("NaN comes in with `data`")
    assert (finding.chain[-1].element, finding.chain[-1].number) == ((4, 1), "NaN")


def test_diff_names_the_data_that_a_differing_part_was_taken_from():
    def run(number):
        array = np.full((4, 2), number)
        with record() as recording:
            data = torch.from_numpy(array)
            data[:2].exp()
        return recording

    assert diff(run(1.0), run(math.e)).parting.message == "what slice takes from data differs"
