"""Scripts and questions that the tests of drawings and of the canvas share."""

from functools import cache

import numpy as np

from gradwalk.tracer.store import ScopeKind

from . import record_source

LSTM = """
    import torch
    torch.manual_seed(0)
    w = torch.randn(8, 16, requires_grad=True)
    u = torch.randn(4, 16, requires_grad=True)
    h, c = torch.zeros(2, 4), torch.zeros(2, 4)
    for x in torch.randn(4, 2, 8):
        gates = x @ w + h @ u
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    loss = h.sum()
    loss.backward()
"""

LSTM_CELL = """
    import torch
    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(8, 4)
    h, c = torch.zeros(2, 4), torch.zeros(2, 4)
    for x in torch.randn(4, 2, 8):
        h, c = cell(x, (h, c))
    loss = h.sum()
    loss.backward()
"""

TRANSFORMER = """
    import torch
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    x = torch.randn(2, 5, 16)
    y = layer(x)
    loss = y.pow(2).mean()
    loss.backward()
"""

TRAINING = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(5, 3)
    for epoch in range(3):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
"""

recorded = cache(record_source)


def rows(recording, kind):
    """The original rows of one kind of scope."""
    scopes = recording.tables.scopes
    return np.flatnonzero(
        (scopes.kind == kind) & (scopes.original == np.arange(len(scopes)))
    ).tolist()


def iteration(recording, index):
    found = rows(recording, ScopeKind.ITERATION)
    return next(row for row in found if recording.scope(row).index == index)


def titles(drawing):
    return [node.title for node in drawing.structure.nodes]


def find(drawing, title):
    """The only node with this title, and its marks."""
    (index,) = (i for i, found in enumerate(titles(drawing)) if found == title)
    return drawing.structure.nodes[index], drawing.marks[index]


def wires(drawing):
    names = titles(drawing)
    return sorted((names[edge.source], names[edge.target]) for edge in drawing.structure.edges)


def step_of(recording, op, phase="forward", nth=0):
    steps = map(recording.step, range(len(recording)))
    return [step.id for step in steps if f".{op}." in step.op and step.phase == phase][nth]
