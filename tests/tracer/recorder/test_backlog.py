"""The engine's steps are written down late. Whatever interrupts a pass must find them there."""

import ctypes
import re

import numpy as np
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from gradwalk.tracer.recorder import Recorder
from gradwalk.tracer.recorder.backlog import Backlog
from gradwalk.tracer.recorder.dispatch import Dispatch
from gradwalk.tracer.recorder.tracker import Tracker
from gradwalk.tracer.recording import StepFlag
from gradwalk.tracer.torch_private import BINDINGS
from support import record_source
from support.audit import audit, record_call, steps_of

pytestmark = pytest.mark.usefixtures("no_other_threads")

HOOKS = [
    "print('here')",
    "seen = g",
    "for _ in range(2): g.neg()",
    "g.data.mul_(2)",
    "g.detach().numpy()[:] = 7",
    "g.tolist()",
    "g.detach().apply_(lambda _: 3)",
    "w.data = new",
    "torch.utils.swap_tensors(new, spare)",
    "module(g)",
    "optimizer.step()",
    "Double.apply(g)",
    "other.backward(retain_graph=True)",
    "torch.set_grad_enabled(True)",
    "thread = threading.Thread(target=g.detach().zero_); thread.start(); thread.join()",
    "raise ValueError",
]


def tables_of(recording):
    tables = {
        (name, column): cells.tolist()
        for name, table in vars(recording.tables).items()
        for column, cells in vars(table).items()
        if name in ("steps", "operands", "scopes", "ports") and column != "arguments"
    }
    for key in ("steps", "op"), ("scopes", "name"), ("scopes", "detail"), ("ports", "name"):
        tables[key] = list(map(recording.text, tables[key]))
    for key in ("steps", "stack"), ("scopes", "stack"):
        tables[key] = [re.sub('"[^"]*"', "", recording.text(stack)) for stack in tables[key]]
    values = map(recording.value, range(len(recording.tables.values)))
    elements = [
        (v.producer, v.name, v.flags, v.kept and recording.array(v.id).tolist()) for v in values
    ]
    return tables, elements, [output.step for output in recording.run.output]


@pytest.mark.parametrize("hook", HOOKS)
def test_an_unpacking_hook_finds_the_recording_up_to_date(hook, monkeypatch):
    source = f"""
        import contextlib, threading, torch
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
        def unpack(g):
            {hook}
            return g
        w, new, spare = torch.full((2,), 0.5, requires_grad=True), torch.ones(2), torch.zeros(2)
        module, optimizer = torch.nn.Tanh(), torch.optim.SGD([spare])
        other = torch.ones(2, requires_grad=True).sin().sum()
        h = torch.ones(2, requires_grad=True)
        for step in range(6):
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack)
            with hooks if step == 2 else contextlib.nullcontext():
                wave = h.sin()
            h[0].exp()
            h = wave * w + h
            h[0].mul_(2)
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
        with saved_tensors_hooks(torch.clone, lambda saved: array.fill(5) or saved):
            y = torch.ones(2, requires_grad=True).sin().sin()
        (y * x * x).sum().backward()

    _, recording = record_call(program)
    audit(recording)


def spoil(gradient):
    ctypes.memset(gradient.data_ptr(), 255, gradient.nbytes)


class Spoiling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: spoil(gradient) or torch.ones(2))


@pytest.mark.parametrize("by", ["function", "tensor hook", "node hook", "earlier hook"])
def test_a_native_write_is_not_blamed_on_the_step_before(by):
    leaf = torch.ones(2, requires_grad=True)
    if by == "earlier hook":
        leaf.register_hook(spoil)

    def program():
        h = leaf * 3 * 3
        if by == "function":
            h = Spoiling.apply(Spoiling.apply(h) * 3 * 3)
        elif by == "tensor hook":
            h.register_hook(spoil)
        elif by == "node hook":
            h.grad_fn.register_prehook(lambda gradients: spoil(gradients[0]))
        (h * 3 * 3).sum().backward()

    _, recording = record_call(program)
    products = [step for step in steps_of(recording, "mul") if step.flags & StepFlag.BACKWARD]
    results = [recording.array(step.outputs[0].value)[0] for step in products]
    expected = {"function": [3, 9, 3, 9, 3, 9], "earlier hook": [3, 9, 27, 81]}
    np.testing.assert_array_equal(results, expected.get(by, [3, 9, np.nan, np.nan]))


def test_a_large_gradient_is_not_held():
    def program():
        w = torch.ones(1 << 15, requires_grad=True)
        with saved_tensors_hooks(torch.clone, lambda saved: waiting.append(held()) or saved):
            h = w.sin().sin()
        h.neg().neg().neg().sum().backward()

    def held():
        jobs = Recorder._entered._parts.gate.backlog.jobs
        return sum(torch.is_tensor(job[3]) for job in jobs)

    waiting = []
    record_call(program)
    assert waiting == [0, 0]


@pytest.mark.parametrize("where", ["operator", "job"])
@pytest.mark.parametrize("nth", range(1, 12))
def test_an_error_from_a_signal_handler_reaches_the_script(where, nth, monkeypatch):
    def raising_once(function):
        def call(*args):
            result = function(*args)
            if torch._C._current_graph_task_id() >= 0 or where == "job":
                calls.append(None)
                if len(calls) == nth:
                    raise TimeoutError
            return result

        return call

    def program():
        x = h = torch.ones(2, requires_grad=True)
        for _ in range(14):
            h = h * 2
        with pytest.raises(TimeoutError):
            torch.autograd.grad(h.sum(), x)
        return torch.autograd.grad((x * 3).sum(), x)[0].tolist()

    calls = []
    if where == "job":
        monkeypatch.setattr(Dispatch, "_add_late", raising_once(Dispatch._add_late))
    else:
        monkeypatch.setitem(BINDINGS, "aten.mul.Tensor", raising_once(torch.mul))
    result, recording = record_call(program)
    assert result == [3, 3]
    audit(recording)
