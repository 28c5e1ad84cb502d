"""A recorded program computes the same bits, and the recording holds what it computed."""

import threading

import pytest
import torch

from gradwalk.tracer import record
from gradwalk.tracer.store import Event
from support.audit import audit, bits, ops, record_call
from support.workloads import WORKLOADS, func_transforms

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
def test_results_and_random_state_are_bit_for_bit_the_same(workload):
    torch.manual_seed(0)
    expected = bits((workload(), torch.get_rng_state()))
    torch.manual_seed(0)
    result, recording = record_call(workload)
    assert bits((result, torch.get_rng_state())) == expected
    audit(recording, batched=workload is func_transforms)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
def test_an_idle_thread_adds_no_step(workload, monkeypatch):
    def steps(threads):
        monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()] * threads)
        torch.manual_seed(0)
        return ops(record_call(workload)[1]).count(Event.REFRESH)

    assert steps(2) == steps(1)


def test_pytorch_is_left_as_it_was():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    def state():
        owners = torch.Tensor, torch.nn.Module, torch.autograd, torch.linalg, Double, type(Double)
        owners += torch.utils, torch._C, torch._C._autograd, torch.autograd.Function
        owners += (torch._C.ScriptModule,)
        return [dict(vars(owner)) for owner in owners], torch._C._len_torch_dispatch_stack()

    before = state()
    with record():
        Double.apply(torch.ones(1, requires_grad=True)).backward()
    assert state() == before
