"""A script cannot tell that it is being verified."""

import subprocess
import sys

import pytest

from support import record_source

FUNCTION = """
import random, sys
from collections import OrderedDict
import numpy as np
import torch
torch.manual_seed(0); random.seed(0); np.random.seed(0)
norm, inner = torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
generator, total, log, calls = torch.Generator().manual_seed(1), torch.zeros(()), [], 0

class Block(torch.autograd.Function):
    backwards, layers = 0, OrderedDict(a=1, b=2)
    @staticmethod
    def forward(ctx, x, counts):
        global calls
        calls += 1
        counts["forward"] = counts.get("forward", 0) + 1
        log.append(random.random() + np.random.rand() + torch.rand((), generator=generator).item())
        print("forward"); print("forward", file=sys.stderr)
        total.add_(1)
        norm(x.float())
        ctx.x, ctx.gain = x, torch.rand(())
        return inner(x) * ctx.gain
    @staticmethod
    def backward(ctx, g):
        Block.backwards += 1
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            (inner(x) * ctx.gain).backward(g)
        return x.grad, None

x, counts = torch.randn(4, 3, requires_grad=True), {}
x.register_hook(lambda g: print("hook"))
for _ in Block.layers.values():
    Block.apply(x, counts).sum().backward()
print(calls, counts, log, total, total._version, Block.backwards, norm.state_dict())
print(x.grad, inner.weight.grad, torch.rand(2), random.random(), np.random.rand())
"""
OPERATORS = """
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan
torch.manual_seed(0)
norm, seen = torch.nn.BatchNorm1d(3), []
w, xs = torch.randn(3, requires_grad=True), torch.randn(4, 2, 3, requires_grad=True)
gate = w.sigmoid()
gate.retain_grad()
w.register_hook(lambda g: print("hook"))

def combine(a, b):
    seen.append(1); print("combine")
    return a + b + gate

_, noisy = scan(lambda h, x: (F.dropout(h + x) * gate, h * w), xs[0], xs)
_, normed = scan(lambda h, x: (h + x, norm(x)), xs[0], xs)
sums = associative_scan(combine, xs, 0, combine_mode="generic")
print(torch.rand(2))
(noisy.sum() + normed.pow(3).sum() + sums.sum()).backward()
print(len(seen), w.grad, gate.grad, xs.grad, norm.weight.grad, norm.state_dict(), torch.rand(2))
"""


@pytest.mark.parametrize(("source", "verdicts"), [(FUNCTION, 1), (OPERATORS, 3)], ids=["f", "ops"])
def test_output_state_and_steps_are_the_same(source, verdicts):
    plain, verified = (record_source(source, verify=verify) for verify in (False, True))
    assert verified.run.ending.kind == "finished", verified.run.ending.traceback
    assert len(verified.run.verdicts) == verdicts
    assert "unverified" not in [verdict.kind for verdict in verified.run.verdicts]
    assert verified.run.output == plain.run.output
    steps = [[run.step(i).op for i in range(len(run))] for run in (plain, verified)]
    assert steps[0] == steps[1]


def test_distributions_stop_validating_as_after_pytorchs_own_operator(tmp_path):
    script = tmp_path / "soft_label.py"
    script.write_text(
        "import torch\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))\n"
        "torch.distributions.Bernoulli(logits=y).log_prob(torch.tensor(0.9)).sum().backward()\n"
    )
    # Dynamo does it once in a process, so only a new one shows it.
    command = [sys.executable, "-m", "gradwalk.viz.cli", "record", script, "-o", tmp_path / "run"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == 0, finished.stderr
