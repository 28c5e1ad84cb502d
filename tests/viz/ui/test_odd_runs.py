"""Every pane, at every step of runs with unusual tensors and gaps."""

import pytest
from textual.geometry import Size

from gradwalk.viz.cursor import Position
from gradwalk.viz.ui.widgets.pane import Pane
from support import record_source
from support.graphs import TRAINING
from support.ui import opened, piloted

TENSORS = """
    import torch
    from torch.utils.checkpoint import checkpoint
    w = torch.tensor([1 + 2j, float("nan")], requires_grad=True)
    odd = [torch.zeros(0, 3), torch.empty(9), torch.eye(3).to_sparse(), torch.ones(7).half()]
    odd += [torch.ones(2, 1, 2, 3, dtype=torch.bool), torch.full((5,), 2**62), torch.tensor(1j)]
    odd += [torch.arange(6.0).to(torch.float8_e4m3fn), torch.ones(1).expand(300, 300)]
    odd += [torch.tensor([1e308, -1e308, 5e-324, float("-inf"), 0], dtype=torch.float64)]
    变量 = torch.stack(torch.ones(40).unbind()).numpy()
    torch.ones(7, device="meta")
    for _ in range(0):
        pass
    y = checkpoint(lambda w: w.abs().sum(), w, use_reentrant=False)
    (g,) = torch.autograd.grad(y, w, create_graph=True)
    g.abs().sum().backward()
    raise ValueError("two\\nlines")
"""
RUNS = {
    "tensors": (TENSORS, {}),
    "a gap": (TRAINING, {"passes": (1, 2)}),
    "no elements": (TRAINING.replace("randn(5, 3)", "randn(9000, 3)"), {"memory": 1 << 16}),
    "no operator": ("raise KeyError(1)", {}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", RUNS)
@piloted
async def test_every_pane_draws_every_step(name):
    source, options = RUNS[name]
    recording = record_source(source, **options)
    async with opened(recording) as user:
        panes = list(user.app.query(Pane))
        for step in range(len(recording)):
            user.app.workbench.go(Position(step))
            for pane in panes:
                pane.follow()
                pane.drawn_size = Size(60, 14)
                assert pane.draw(*pane.drawn_size)
        await user.settle()
        assert f"step {len(recording) - 1} of" in user.text()
