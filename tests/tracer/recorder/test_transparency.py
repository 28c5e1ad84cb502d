"""A recorded program computes the same bits, and the recording holds what it computed."""

import threading

import pytest
import torch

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
