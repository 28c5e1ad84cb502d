"""What the UI says about real models, against the same training under PyTorch's hooks."""

import re

import pytest
import torch

from gradwalk.tracer import query
from gradwalk.tracer.store import ScopeKind, StepFlag
from gradwalk.viz.cursor import Breakpoints, Position
from gradwalk.viz.cursor.breakpoints import parse_breakpoint
from gradwalk.viz.cursor.search import search
from gradwalk.viz.text.words import byte_size, number
from gradwalk.viz.ui.state.evaluate import Evaluator
from support import record_source
from support.models import observed, recorded
from support.ui import opened, piloted

GPT2S = ["gpt2", "gpt2 checkpoint", "gpt2 reentrant"]
SPELLINGS = ["transformer.h.1.ln_1", "model.transformer.h.1.ln_1", "model.transformer.h[1].ln_1"]
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def steps_of(recording, number):
    """Some of a training step's forward, its backward (recomputation too) and its update."""
    training = query.training_step(recording, number)
    steps = range(training.first, training.stop)
    calls = [s for s in steps if query.enclosing(recording, s, ScopeKind.MODULE)]
    again = [step for step in steps if recording.has(step, StepFlag.RECOMPUTED)]
    return [*calls[:: len(calls) // 5], *again[-1:], training.stop - 1]


def tensor_of(recording, step, code):
    reply = Evaluator().evaluate(recording, Position(step), f"print(({code}).tolist())")
    assert not reply.failed, reply
    return torch.tensor(eval(reply.text))


async def rows_at(user, step, tab):
    user.app.workbench.go(Position(step))
    await user.app.run_action(f"workbench.show('{tab}')")
    await user.settle()
    rows = user.app.workbench.decks["lists"].pane.rows
    return ["".join(text for text, _ in row.line) for row in rows]


@pytest.mark.parametrize("name", [*GPT2S, "resnet"])
@piloted
async def test_memory_and_parameters_are_those_of_the_training_step_at_hand(name):
    recording = recorded(name)
    async with opened(recording) as user:
        await user.press("z")
        for training, seen in enumerate(observed(name)):
            for step in steps_of(recording, training):
                rows = await rows_at(user, step, "memory")
                assert rows[0].strip().startswith(byte_size(seen.saved["all"]))
                assert re.search(rf"training step {training}  step", user.text())
                sizes = {}
                for row in rows:
                    if match := re.match(r" *([\d.]+) (\w+)", row):
                        depth = len(row[24:]) - len(row[24:].lstrip())
                        size = float(match[1]) * UNITS[match[2]]
                        # A value stands one level further in than the scopes beside it.
                        depth -= 2 * (depth > 0 and row[24 + depth] not in "▸▾")
                        sizes[depth] = size
                        assert size <= sizes.get(depth - 2, size)
            title, *rows = await rows_at(user, step, "parameters")
            assert f"training step {training}" in title
            shown = {row.split()[0]: re.sub(r"\[.*\]", "", row).split()[2:6] for row in rows}
            assert shown == {
                key: [number(weight.norm()), "none", "none", "frozen"]
                if seen.gradients[key] is None
                else [
                    *map(
                        number, (weight.norm(), seen.gradients[key].norm(), seen.moved[key].item())
                    ),
                    "trained",
                ]
                for key, weight in seen.weights.items()
            }


@pytest.mark.parametrize("name", GPT2S)
def test_the_console_takes_each_spelling_of_a_path(name):
    recording = recorded(name)
    for training, seen in enumerate(observed(name)):
        key, steps = "transformer.h.1.ln_1.weight", steps_of(recording, training)
        for step in steps:
            for path in SPELLINGS:
                assert torch.equal(tensor_of(recording, step, f"{path}.weight"), seen.weights[key])
                gradient = tensor_of(recording, step, f"{path}.weight.grad")
                assert torch.equal(gradient, seen.gradients[key])
        (result,) = seen.results[SPELLINGS[0]]
        made = recording.find(SPELLINGS[0], training_step=training)
        assert torch.equal(tensor_of(recording, steps[-1], f"{SPELLINGS[1]}[0, 0]"), result[0, 0])
        if result.grad is not None:
            backward = query.mirror(recording, made.step)
            gradient = tensor_of(recording, backward, f"{SPELLINGS[0]}.grad[1, 2]")
            assert torch.equal(gradient, result.grad[1, 2])
    assert "no value yet" in Evaluator().evaluate(recording, Position(0), SPELLINGS[0]).text


def test_a_reentrant_backward_sees_the_variables_of_its_own_layer():
    recording = record_source("""
        import torch
        from torch.utils.checkpoint import checkpoint
        def layer(x):
            h = x * 2
            return h.exp().log().abs()
        x = torch.ones(1, requires_grad=True)
        for _ in range(3):
            x = checkpoint(layer, x, use_reentrant=True)
        x.backward()
    """)
    steps = [s for s in range(len(recording)) if "sgn" in recording.op(s)]
    assert [round(tensor_of(recording, step, "h").item()) for step in steps] == [8, 4, 2]


def test_numbered_modules_and_two_models_are_told_apart():
    recording = record_source("""
        import torch
        a, b = (torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)) for _ in range(2))
        a[0].weight.data.fill_(2), b[0].weight.data.fill_(3)
        b(a(torch.ones(1))).backward()
    """)
    last = len(recording) - 1
    code = "torch.cat([a.0.weight, b[0].weight, a.0.weight.grad, a.0.weight * 0.5 * 1.e1])"
    assert tensor_of(recording, last, code).flatten().tolist() == [2, 3, 3, 10]
    assert Evaluator().evaluate(recording, Position(last), "'a.0.weight'").text == "'a.0.weight'"
    starts = [
        Breakpoints([parse_breakpoint(recording, f"{m}.0", "")]).next_hit(recording, -1, 1)
        for m in "ab"
    ]
    outermost = [query.enclosing(recording, step, ScopeKind.MODULE)[0] for step in starts]
    assert [recording.scope(scope).name for scope in outermost] == ["a", "b"]


@pytest.mark.parametrize("path", SPELLINGS)
def test_search_and_breakpoints_take_each_spelling_of_a_path(path):
    recording = recorded("gpt2")

    def first_hit(text):
        point = parse_breakpoint(recording, text, "")
        assert point.places == (search(recording, text)[0].place,)
        return recording.step(Breakpoints([point]).next_hit(recording, -1, 1))

    assert recording.scope(first_hit(path).scope).name == SPELLINGS[0]
    read = [recording.value(operand.value).name for operand in first_hit(f"{path}.weight").inputs]
    assert f"{SPELLINGS[0]}.weight" in read
    for text in (f"{path}.weight.grad", f"∇{path}.weight"):
        stored = recording.tensor(first_hit(text).inputs[0].value)
        assert torch.equal(stored, observed("gpt2")[0].gradients[f"{SPELLINGS[0]}.weight"])
    assert first_hit("layer_norm").op == "aten.native_layer_norm.default"


@piloted
async def test_the_header_gives_the_optimizer_step_where_it_differs():
    recording = record_source("""
        import torch
        w = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], 0.1)
        for i in range(4):
            ids = torch.tensor([1, 0, 1])
            h = w[ids]
            h.sum().backward()
            if i % 2:
                optimizer.step()
    """)
    async with opened(recording, at=len(recording) - 1) as user:
        assert "SGD" in user.text().splitlines()[0]
        assert "training step 3, optimizer step 1 " in user.text().splitlines()[0]
        await user.press("g")
        await user.answer("/", "h")
        assert "training step 0  step" in user.text().splitlines()[0]
        values = " ".join(user.text("values").split())
        assert "ids 0 to 1 i64[3]" in values and "‖h‖ 1.73 f32[3]" in values
        await user.press("i", "i")
        assert "norm" in values and "norm" not in user.text("values")


@piloted
async def test_a_transposed_gradient_goes_by_that_gradient_and_an_identity_has_no_steps():
    recording = record_source("""
        import torch
        model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(3, 1), torch.nn.Identity())
        y = model(torch.ones(2, 3))
        y.backward(torch.ones(2, 1))
    """)
    backward = query.mirror(recording, recording.find("y").step)
    async with opened(recording, at=backward) as user:
        assert "out ‖∇y.t‖" in user.text("values")
        assert "▾ 1" in user.text("run") and "▸ 2" not in user.text("run")
        await user.answer("B", "module model.2")
        assert "No step has the module “model.2”." in user.text() and "nearest" not in user.text()
