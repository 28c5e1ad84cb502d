"""Under the real recorder, core still does the work."""

import pytest

from support import record_source

SCRIPT = """
    import torch
    from torch import nn
    from torch._higher_order_ops import associative_scan, map, scan, while_loop

    gru, lstm, norm = nn.GRUCell(4, 4), nn.LSTMCell(4, 4), nn.LayerNorm(4)
    xs = torch.tensor([1.0, -1, 2]).reshape(3, 1, 1).expand(3, 2, 4).requires_grad_()

    def step(state, x):
        h, c = lstm(x, state)
        other = lambda v: nn.functional.dropout(norm(v)).relu_()
        h = torch.cond(x.sum() > 0, lambda v: gru(x, v), other, (h,))
        return (h, c), h

    _, ys = scan(step, (xs[0], xs[1]), xs)
    _, v = while_loop(lambda i, v: i < 2, lambda i, v: (i + 1, v * ys[i]), (torch.tensor(0), ys[0]))
    v = torch.cond(v.sum() > 0, torch.sin, torch.cos, (v,))
    associative_scan(torch.mul, map(lambda y: y * v, ys), 0, reverse=True).sum().backward()
"""


@pytest.mark.parametrize("residuals", ["save", "recompute"])
def test_every_call_goes_through_core(residuals):
    recording = record_source(SCRIPT, residuals=residuals)
    assert recording.run.ending.kind == "finished"
    scopes = [0]
    for scope in scopes:
        scopes += [
            int(s) for s in recording.children(scope) if recording.scope(s).phase == "forward"
        ]
    calls = filter(None, map(recording.operator_call, scopes))
    assert [(call.differentiated_by, call.reason) for call in calls] == [("core", "")] * 8
