"""The engine's steps are written down late. Whatever interrupts a pass must find them there."""

import threading
import weakref

import numpy as np
import pytest
import torch

from gradwalk.tracer.recorder.backlog import Backlog
from gradwalk.tracer.recorder.tracker import Tracker
from gradwalk.tracer.recording import StepFlag
from support import record_source
from support.audit import audit, record_call, steps_of

HOOKS = [
    "print('here')",
    "seen = g",
    "for _ in range(2): g.neg()",
    "g.mul_(2)",
    "g.numpy()[:] = 7",
    "g.tolist()",
    "g.apply_(lambda _: 3)",
    "w.data = new",
    "torch.utils.swap_tensors(new, spare)",
    "module(g)",
    "optimizer.step()",
    "Double.apply(g)",
    "other.backward(retain_graph=True)",
    "torch.set_grad_enabled(True)",
    "thread = threading.Thread(target=g.zero_); thread.start(); thread.join()",
    "raise ValueError",
]


@pytest.fixture(autouse=True)
def no_other_threads(monkeypatch):
    """Those that other tests leave behind would turn the backlog off."""
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()])


def tables_of(recording):
    tables = {
        (name, column): cells.tolist()
        for name, table in vars(recording.tables).items()
        for column, cells in vars(table).items()
        if name in ("steps", "operands", "scopes", "ports") and column not in ("arguments", "stack")
    }
    for key in ("steps", "op"), ("scopes", "name"), ("scopes", "detail"), ("ports", "name"):
        tables[key] = list(map(recording.text, tables[key]))
    values = map(recording.value, range(len(recording.tables.values)))
    elements = [(v.producer, v.name, v.flags, recording.array(v.id).tolist()) for v in values]
    return tables, elements, [output.step for output in recording.run.output]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_finds_the_recording_up_to_date(hook, monkeypatch):
    source = f"""
        import threading, torch
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
        def hook(g):
            {hook}
        w, new, spare = torch.full((2,), 0.5, requires_grad=True), torch.ones(2), torch.zeros(2)
        module, optimizer = torch.nn.Tanh(), torch.optim.SGD([spare])
        other = torch.ones(2, requires_grad=True).sin().sum()
        h = torch.ones(2, requires_grad=True)
        for step in range(6):
            h = (h * w).sin() + h
            if step == 2:
                h.register_hook(hook)
        try:
            h.sum().backward()
        except ValueError:
            pass
    """
    turns, work_off = [], Backlog.work_off

    def count_jobs(backlog):
        turns.append(len(backlog.jobs))
        work_off(backlog)

    monkeypatch.setattr(Backlog, "work_off", count_jobs)
    record_source(source)  # PyTorch does some things only once.
    late = tables_of(record_source(source))
    assert max(turns) > 5
    monkeypatch.setattr(Tracker, "can_read_late", lambda _: False)
    assert late == tables_of(record_source(source))


def test_a_node_that_fails_is_the_last_step():
    def program():
        h = torch.ones(2, requires_grad=True).exp()
        broken = h.exp()
        broken.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            broken.exp().exp().sum().backward()

    _, recording = record_call(program)
    last = recording.step(len(recording) - 1)
    assert (last.op, last.origin) == ("gradwalk.raise", steps_of(recording, "exp")[1].id)
    audit(recording)


def test_an_operator_that_fails_in_the_engine_is_a_step():
    def program():
        w, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
        y = (w @ x) @ torch.ones(2, 2)
        x.data = torch.ones(3, 3)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            y.sum().backward()

    _, recording = record_call(program)
    failed = [bool(step.flags & StepFlag.FAILED) for step in steps_of(recording, "mm")]
    assert failed == [False, False, False, True]


def test_memory_that_numpy_can_write_to_is_read_at_once():
    def program():
        array = np.ones(2, np.float32)
        x = torch.from_numpy(array)
        y = torch.ones(2, requires_grad=True) * x
        y.register_hook(lambda _: array.fill(5))
        (y * x * x).sum().backward()

    _, recording = record_call(program)
    audit(recording)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_large_gradient_dies_when_it_would_have(recorded):
    def program():
        references, alive = [], []
        x = torch.ones(1 << 15, requires_grad=True).neg()
        x.register_hook(lambda _: alive.append(references[0]() is not None))
        y = x.neg().neg().neg()
        y.register_hook(lambda gradient: references.append(weakref.ref(gradient)))
        y.neg().neg().sum().backward()
        return alive

    assert (record_call(program)[0] if recorded else program()) == [False]
