"""What makes the recorder fast must not show in a recording, nor to the script."""

import sys
import weakref

import numpy as np
import pytest
import torch
from torch.utils import swap_tensors
from torch.utils.weak import WeakIdKeyDictionary

from gradwalk.tracer import record, torch_private
from gradwalk.tracer.recorder.state import saved_operands as saved
from gradwalk.tracer.recorder.tensors import storages as memory
from gradwalk.tracer.recorder.tensors.outputs import Outputs
from gradwalk.tracer.store import NONE, OperandFlag, Role, ScopeKind
from support import record_source, workloads
from support.audit import audit, named, record_call, scopes_of, steps_of

pytestmark = pytest.mark.filterwarnings("ignore")

# Two keep memory that nothing has filled, and workers deliver in any order.
UNREPEATABLE = workloads.fused_lstm, workloads.ode_solver, workloads.dataloader_workers
REPEATABLE = [workload for workload in workloads.WORKLOADS if workload not in UNREPEATABLE]
LONG_WAYS = {
    "made": lambda self, tensor, step, *_: self.viewed(tensor, step).value,
    "cut": lambda self, parts, step, *_: [self.viewed(part, step).value for part in parts],
    "reshaped": lambda self, tensor, step, *_: self.viewed(tensor, step).value,
    "updated": lambda self, t, step: self.written(t, step, self._ledger.label(t), False, True),
}


def described(recording):
    values = list(map(recording.value, range(len(recording.tables.values))))
    storages = {}
    return (
        [
            (step.op, step.flags, step.origin, step.inputs, step.outputs)
            for step in all_steps(recording)
        ],
        [(v.producer, v.name, v.flags, storages.setdefault(v.storage, v.id)) for v in values],
        [(v.type.shape, v.kept and recording.array(v.id).tobytes()) for v in values],
        [column.tolist() for column in vars(recording.tables.ports).values()][:-1],
        [getattr(recording.tables.scopes, name).tolist() for name in ("parent", "first", "stop")],
    )


def all_steps(recording):
    return map(recording.step, range(len(recording)))


def first_input(recording, op, which=0):
    return recording.value(steps_of(recording, op)[which].inputs[0].value)


@pytest.mark.usefixtures("no_other_threads")
@pytest.mark.parametrize("workload", REPEATABLE, ids=lambda workload: workload.__name__)
def test_the_long_ways_record_the_same(workload, monkeypatch):
    def recorded():
        torch.manual_seed(0)
        return described(record_call(workload)[1])

    recorded()  # PyTorch and its libraries do some things only once.
    short = recorded()
    for name, method in LONG_WAYS.items():
        monkeypatch.setattr(Outputs, name, method)
    monkeypatch.setattr(saved, "_MOST_CALLS", 0)
    # Autograd unpacks a cell's gates as new tensors. Only these views tell them from a `refresh`.
    if workload is not workloads.unrolled_cell:
        monkeypatch.setattr(memory, "_FEW_VIEWS", 0)
    monkeypatch.setattr(torch_private, "BINDINGS", {})
    assert recorded() == short


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("size", [3, 20_000])
def test_the_shares_of_a_carry_add_up(dtype, size):
    recording = record_source(f"""
        import torch
        h = torch.ones({size}, dtype=torch.{dtype}, requires_grad=True) * 1
        for _ in range(3):
            h = h * 2 + h * 3 - h * 1
        h.sum().backward()
    """)
    backward = scopes_of(recording, ScopeKind.ITERATION)[3:]
    handed = [recording.ports(scope.id, Role.HANDED)[0].value for scope in backward]
    assert [set(recording.array(value).tolist()) for value in handed] == [{4}, {16}, {64}]
    audit(recording)


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy, lambda t: weakref.ref(t, id)])
def test_the_scripts_own_weak_references_hide_no_value(refer):
    def program():
        x = torch.ones(2)
        twin = x.detach()
        references = [refer(x), refer(twin)]
        twin.neg()
        twin.add_(1)
        twin.neg()
        references.clear()
        twin.neg()
        x.neg()

    _, recording = record_call(program)
    producers = [first_input(recording, "neg", i).producer for i in range(4)]
    ops = [recording.step(step).op.split(".")[1] for step in producers]
    assert ops == ["detach", "add_", "add_", "refresh"]
    audit(recording)


def test_a_gradient_that_a_hook_refers_to_weakly_keeps_its_producer():
    def program():
        seen = WeakIdKeyDictionary()
        y = torch.ones(2, requires_grad=True).sin()
        y.register_hook(lambda gradient: seen.setdefault(gradient) and None)
        (y * 3).sum().backward()

    _, recording = record_call(program)
    produced = [first_input(recording, "mul", i).producer for i in (1, 2)]
    assert NONE not in produced


def test_values_and_names_follow_a_swap_and_no_weak_reference_stays():
    with record() as recording:
        short, long = torch.ones(2), torch.zeros(3)
        swap_tensors(short, long)
        short.neg()
    value = first_input(recording, "neg")
    assert (value.name, value.type.shape) == ("long", (3,))
    assert weakref.getweakrefs(short) == weakref.getweakrefs(long) == []


def test_a_change_of_shape_that_is_no_step_is_seen():
    def program():
        x = torch.arange(6.0).view(2, 3)
        x.data = x.data.t()
        x.neg()

    _, recording = record_call(program)
    assert first_input(recording, "neg").type.shape == (3, 2)
    audit(recording)


def test_a_view_into_the_gaps_of_its_source_shows_what_is_there_now():
    def program():
        x = torch.zeros(4, 2)
        left, right = x[:, 0], x[:, 1]
        left.add_(1)
        right.add_(2)
        left.as_strided((3,), (1,)).neg()

    _, recording = record_call(program)
    assert recording.array(first_input(recording, "neg").id).tolist() == [1, 2, 1]


def test_the_script_can_hook_a_node_during_and_after_a_recorded_pass():
    calls = []
    y = torch.ones(1, requires_grad=True).sin()
    z = y.exp()

    def hook_the_next_node(_):
        y.grad_fn.register_hook(lambda *_: calls.append("during"))

    with record():
        handle = z.register_hook(hook_the_next_node)
        z.backward(retain_graph=True)
    handle.remove()
    after = y.grad_fn.register_prehook(lambda _: calls.append("after"))
    z.backward(retain_graph=True)
    after.remove()
    z.backward()
    assert calls == ["during", "after", "during", "during"]


def test_the_padding_between_tensors_shows_nothing():
    np.full(1 << 18, 255, np.uint8)  # Leaves its bytes in the memory that is given out next.
    _, recording = record_call(lambda: [torch.zeros(n, dtype=torch.int8) for n in range(40)])
    assert not any(blob.any() for blob in recording.blobs)


def test_steps_in_a_module_have_the_lines_of_each_of_its_calls():
    recording = record_source("""
        import torch
        class Outer(torch.nn.Module):
            def forward(self, x):
                return inner(x).neg()
        inner, outer = torch.nn.Tanh(), Outer()
        def twice(x):
            yield outer(x)
            yield outer(x)
        list(twice(torch.ones(1)))
        outer(torch.ones(1)).abs()
    """)
    lines = {
        op: [sorted(site.line for site in step.stack) for step in steps_of(recording, op)]
        for op in ("tanh", "neg", "abs")
    }
    calls = [[4, 7, 9], [4, 8, 9], [4, 10]]
    assert lines == {"tanh": calls, "neg": calls, "abs": [[10]]}


def test_a_block_is_still_followed_in_a_hook_and_after_a_failure():
    def halve_twice(gradient):
        for _ in range(2):
            halved = gradient = gradient / 2
        return halved

    before = sys.gettrace()
    with record() as recording:
        y = torch.ones(2, requires_grad=True).sin()
        y.register_hook(halve_twice)
        (y * 3).sum().backward()
        with pytest.raises(RuntimeError):
            y.view(3)
        last = y.neg()
    assert sys.gettrace() is before
    assert [scope.index for scope in scopes_of(recording, ScopeKind.ITERATION)] == [0, 1]
    assert named(recording, "last")[0].type.shape == last.shape


def test_a_traceback_keeps_no_short_way_alive():
    def interrupt(*_):
        raise KeyboardInterrupt

    w = torch.full((4, 3), 5.0)
    with pytest.MonkeyPatch.context() as patches, pytest.raises(KeyboardInterrupt) as kept:
        patches.setattr(Outputs, "_learn_layout", interrupt)
        with record():
            w.neg()
            w.t()
    with record() as recording:
        torch.zeros(7).sin().cos()
        w.neg()
    assert kept.traceback
    assert first_input(recording, "neg").type.shape == (4, 3)
    audit(recording)


def test_tensors_can_move_while_an_operators_failure_is_handled():
    def program():
        x, w, other = torch.ones(2, 3), torch.arange(12.0).view(4, 3), torch.ones(5)
        try:
            x @ w
        except RuntimeError:
            w.data = w.data.t() * 10
            x @ w
            swap_tensors(w, other)
        return w.neg()

    result, recording = record_call(program)
    assert result.shape == first_input(recording, "neg").type.shape == (5,)
    audit(recording)


@pytest.mark.parametrize("write", ["g.clamp_(-1, 1)", "g.numpy().clip(-1, 1, out=g.numpy())"])
def test_a_carrys_gradient_follows_a_hook_that_writes_to_a_share(write):
    recording = record_source(f"""
        import torch
        def clip(g):
            {write}
        start = h = torch.ones(1, requires_grad=True)
        for _ in range(1):
            u = h * 3
            u.register_hook(clip)
            h = (h + u) * 5
        h.sum().backward()
        assert start.grad == 1 + 3
    """)
    (handed,) = recording.ports(scopes_of(recording, ScopeKind.ITERATION)[-1].id, Role.HANDED)
    assert recording.array(handed.value).tolist() == [4]
    audit(recording)


def test_a_batch_of_cotangents_goes_through_a_loop():
    with record():
        x = h = torch.tensor([1.0, 2.0], requires_grad=True)
        for _ in range(2):
            h = h * h + h
        (jacobian,) = torch.autograd.grad(h, x, torch.eye(2), is_grads_batched=True)
    assert jacobian.tolist() == [[3 * 5, 0], [0, 5 * 13]]


def test_what_one_node_saved_does_not_stand_for_a_different_one():
    def program():
        w, new = torch.ones(2, requires_grad=True), torch.zeros(2)
        kept = [w.sin()]
        w.data = new
        kept += [w.sin(), w * w, w * 1, w * torch.ones(2)]
        torch._foreach_exp_(sums := [w + 1, w + 2])
        return kept, sums

    def flags(op):
        operands = [(*step.inputs, *step.outputs) for step in steps_of(recording, op)]
        return [[int(bool(o.flags & OperandFlag.SAVED)) for o in step] for step in operands]

    _, recording = record_call(program)
    assert flags("sin") == [[1, 0], [1, 0]]
    assert flags("mul") == [[1, 1, 0], [0, 0], [0, 1, 0]]
    assert flags("_foreach_exp_") == [[0, 0, 1, 1]]


def test_a_function_mode_sees_none_of_the_recorders_reads():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    def program():
        with Counting() as mode:
            w = torch.ones(2, 2, requires_grad=True)
            w.sin().sin().sin().sum().backward()
            w.data = w.data * 2
        return mode.calls

    assert record_call(program)[0] == program()
