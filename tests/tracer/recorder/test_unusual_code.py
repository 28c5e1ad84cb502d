"""Python and PyTorch idioms that the recorder must neither disturb nor misread."""

import textwrap

import pytest

from gradwalk.tracer.store import Role, ScopeFlag, ScopeKind
from support import record_source
from support.audit import check_structure, named, scopes_of, steps_of

TRAIN = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2
    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
with context:
    h = wrap(torch.ones(2))
    for _ in range(2):
        h = Double.apply(model(h))
    h.sum().backward()
    optimizer.step()
print(calls)
"""
OVERRIDES = {
    "subclass": """
        import contextlib, torch
        calls, context = [], contextlib.nullcontext()
        class Logged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                calls.append(func.__name__)
                return super().__torch_function__(func, types, args, kwargs)
        def wrap(x):
            return x.as_subclass(Logged)
    """,
    "mode": """
        import torch
        calls = []
        class Logging(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                calls.append(func.__name__)
                return func(*args, **kwargs or {})
        context, wrap = Logging(), lambda x: x
    """,
}


@pytest.mark.parametrize("kind", OVERRIDES)
def test_a_torch_function_sees_only_the_scripts_own_calls(kind, capsys):
    source = textwrap.dedent(OVERRIDES[kind]) + TRAIN
    exec(source, {"__name__": "script"})
    expected = capsys.readouterr().out
    recording = record_source(source)
    assert "".join(piece.text for piece in recording.run.output) == expected


@pytest.mark.parametrize(
    "source",
    [
        "torch.optim.SGD(torch.nn.LazyLinear(2).parameters()).step()",
        "x = torch.ones((1,) * 64); x[0].mul_(2); x + 1",
        """
@dataclasses.dataclass
class Unhashable(torch.nn.Module):
    def __post_init__(self):
        super().__init__()
model = Unhashable()
""",
    ],
    ids=["lazy parameters", "64 dimensions", "an unhashable module"],
)
def test_it_runs_to_its_end(source):
    recording = record_source(f"import dataclasses, torch\ntorch.ones(1)\n{source}")
    assert recording.run.ending.kind == "finished", recording.run.ending.traceback


def test_an_exception_that_is_caught_ends_the_optimizers_scope():
    recording = record_source("""
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            torch.zeros(1)
    """)
    (update,) = scopes_of(recording, ScopeKind.OPTIMIZER)
    assert ScopeFlag.FAILED in update.flags and steps_of(recording, "zeros")[0].scope == 0


def test_a_tensor_lent_to_a_module_keeps_its_own_name():
    recording = record_source("""
        import torch
        model = torch.nn.Linear(2, 2)
        fast = model.weight * 2
        torch.func.functional_call(model, {"weight": fast}, torch.ones(2))
    """)
    assert named(recording, "fast")[0].flags == 0


def test_the_summary_is_without_a_grad_scalers_scale():
    summary = record_source("""
        import torch
        w = torch.tensor(3.0, requires_grad=True)
        torch.amp.GradScaler("cpu").scale(w * w).backward()
    """).tables.training_steps
    assert (summary.loss[0], summary.gradient_norm[0]) == (9, 6)


@pytest.mark.parametrize(
    "work", ["rename(data)", "rename(data).neg()", "data.tolist()", "tree(data, 12, i)"]
)
def test_nothing_grows_past_the_memory(work):
    memory = 1 << 18
    source = f"""
        import torch
        data = torch.ones(1)
        def rename(inputs):
            return inputs
        def tree(x, depth, path):
            if depth and path % 2:
                return tree(x, depth - 1, path // 2)
            return tree(x, depth - 1, path // 2) if depth else x.neg()
        for i in range(4000):
            {work}
    """
    recording = record_source(source, memory=memory)
    assert len(recording) < 4000 and sum(map(len, recording.texts)) < memory / 2
    assert (recording.tables.ports.role == Role.NAMED).sum() <= 2
    assert recording.step(len(recording) - 1).site is not None
    check_structure(recording)
