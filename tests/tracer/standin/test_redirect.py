import json

import pytest
import torch
from torch._higher_order_ops import scan as imported_before

from gradwalk.tracer import record
from gradwalk.tracer.standin.redirect import NOTICE
from gradwalk.tracer.store import ScopeKind
from support import CASES, EXPECTED, record_case, record_source

WITH_GRADS = [name for name, case in EXPECTED.items() if "grads" in case]


def last_line(recording):
    assert recording.run.ending.kind == "finished", recording.run.ending.traceback
    printed = "".join(out.text for out in recording.run.output if out.stream == "stdout")
    return printed.splitlines()[-1]


def operator_calls(recording):
    scopes = map(recording.scope, range(len(recording.tables.scopes)))
    kinds = (ScopeKind.LOOP, ScopeKind.CONDITIONAL)
    return [s.name for s in scopes if s.kind in kinds and s.phase == "forward"]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("name", WITH_GRADS)
def test_a_case_gets_the_plain_loops_gradients(name, verify):
    expected = EXPECTED[name]["grads"]
    grads = ", ".join(f"{leaf}.grad" for leaf in expected)
    source = (CASES / f"{name}.py").read_text() + (
        f"grads = [g if g is None else g.flatten().tolist() for g in [{grads}]]\n"
        "import json; print(json.dumps(grads))"
    )
    printed = json.loads(last_line(record_source(source, verify=verify)))
    assert printed == [g and pytest.approx(g, rel=1e-4, abs=1e-20) for g in expected.values()]


def test_the_run_says_once_that_it_stood_in():
    assert record_case("scan_ragged_batch").run.notices.count(NOTICE) == 1
    assert NOTICE not in record_case("where_softplus").run.notices


def test_an_operator_imported_earlier_is_stood_in_for_and_given_back():
    code, defaults = imported_before.__code__, imported_before.__kwdefaults__
    with record() as recording:
        # PyTorch's own refuses to return one tensor twice.
        last, _ = imported_before(lambda c, x: (y := c + x, y), torch.zeros(()), xs=torch.ones(3))
    assert last == 3
    assert operator_calls(recording) == ["scan"]
    assert (imported_before.__code__, imported_before.__kwdefaults__) == (code, defaults)
    assert not [name for name in imported_before.__globals__ if "gradwalk" in name]


def test_dynamo_can_inline_an_operator_before_during_and_after_a_recording():
    def nested():
        def row(total, xs):
            return imported_before(lambda c, x: (c + x, c * 1), total, xs)[0], total * 1

        return imported_before(row, torch.zeros(()), torch.ones(2, 3))[0]

    assert nested() == 6
    torch.compiler.reset()
    with record(verify=True) as recording:
        nested()
    torch.compiler.reset()
    assert [verdict.kind for verdict in recording.run.verdicts] == ["verified"]
    assert nested() == 6


def test_every_operator_is_stood_in_for():
    recording = record_source(
        """
        import torch
        import torch._higher_order_ops as ops
        x = torch.ones(2)
        torch.cond(pred=x[0] > 0, true_fn=torch.sin, false_fn=torch.cos, operands=(x,))
        torch.while_loop(lambda v: v[0] < 3, lambda v: (v + 1,), (x,))
        ops.scan(lambda c, v: (c + v, c * v), x[0], x, reverse=True)
        ops.map(lambda v, w: v * w, x, x)
        ops.associative_scan(torch.add, x, 0)
        if hasattr(ops, "switch"):
            ops.switch(torch.tensor(1), [torch.sin, torch.cos], (x,))
        """
    )
    switch = ["switch"] * hasattr(torch._higher_order_ops, "switch")
    assert operator_calls(recording) == [
        *("cond", "while_loop", "scan", "map", "associative_scan"),
        *switch,
    ]


def test_a_cond_in_an_associative_scan_runs_only_the_branch_taken():
    recording = record_source(
        """
        import torch
        from torch._higher_order_ops import associative_scan
        def combine(a, b):
            return torch.cond(b > 0, lambda a, b: a + b.sqrt() ** 2, torch.add, (a, b))
        xs = torch.tensor([1.0, -4.0, 4.0, -9.0], requires_grad=True)
        associative_scan(combine, xs, 0, combine_mode="generic").sum().backward()
        print(xs.grad.tolist())
        """
    )
    assert last_line(recording) == "[4.0, 3.0, 2.0, 1.0]"


def test_under_vmap_both_branches_are_recorded_at_their_lines():
    recording = record_case("cond_under_vmap")
    steps = [recording.step(i) for i in range(len(recording))]
    lines = {step.op: step.site.line for step in steps if step.phase == "forward"}
    assert (lines["aten.sqrt.default"], lines["aten.clone.default"]) == (8, 12)
    assert ScopeKind.MODULE not in recording.tables.scopes.kind
    assert "nan" in last_line(recording)
    assert NOTICE not in recording.run.notices


@pytest.mark.parametrize(
    ("row", "gradient"),
    [
        (
            "torch.cond(r[0] > 1, lambda v: v * w, lambda v: v + w, (r,))",
            "[2.0, 2.0, 1.0, 1.0] 7.0",
        ),
        ("torch.cond(w > 1, lambda v: v * w, lambda v: v + w, (r,))", "[2.0, 2.0, 2.0, 2.0] 10.0"),
        ("scan(lambda h, e: (h * e, h * 2), r[0] * 1, r)[0] * w", "[24.0, 8.0, 16.0, 2.0] 16.0"),
    ],
)
def test_under_vmap_pytorchs_own_operator_differentiates(row, gradient):
    recording = record_source(
        f"""
        import torch
        from torch._higher_order_ops import scan
        w = torch.tensor(2.0, requires_grad=True)
        xs = torch.tensor([[2.0, 3.0], [1.0, 4.0]], requires_grad=True)
        torch.vmap(lambda r: {row})(xs).sum().backward()
        print(xs.grad.flatten().tolist(), w.grad.item())
        """
    )
    assert last_line(recording) == gradient


@pytest.mark.parametrize(
    "graph", ["make_fx(Net())(x)", "torch.export.export(Net(), (x,)).module()"]
)
def test_tracing_keeps_both_branches(graph):
    recording = record_source(
        f"""
        import torch
        from torch.fx.experimental.proxy_tensor import make_fx
        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.cond(x.sum() > 0, lambda v: v + 1, lambda v: v * 3, (x,))
        x = torch.ones(1)
        graph = {graph}
        print(graph(x).item(), graph(-x).item())
        """
    )
    assert last_line(recording) == "2.0 -3.0"
