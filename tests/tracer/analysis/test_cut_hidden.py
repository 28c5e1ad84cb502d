"""Cuts with no detach in sight: a gradient with no graph, a value that becomes a leaf."""

import pytest

from support.findings import Checked

SLOPE = """
net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
offset = torch.zeros((), requires_grad=True)
optimizer = torch.optim.SGD([*net.parameters(), offset], 0.1)
x = torch.rand(5, 1, requires_grad=True)
"""
LAYER = """
theta = torch.ones(2, 2, requires_grad=True)
layer = nn.Linear(2, 2)
optimizer = torch.optim.SGD([theta], 0.1)
k = theta.exp()
"""
TRAIN = "layer(torch.ones(2)).sum().backward()\noptimizer.step()"


@pytest.mark.parametrize(
    "slope",
    [
        "(slope,) = torch.autograd.grad(net(x).sum(), x)  # here",
        "net(x).sum().backward(inputs=[x])  # here\nslope = x.grad",
    ],
)
def test_a_loss_on_a_gradient_that_has_no_graph(slope):
    train = "(slope + offset).pow(2).mean().backward()\noptimizer.step()"
    finding = Checked(SLOPE, slope, train).only("cut")
    assert "create_graph=True" in finding.remedy
    # The last bias has no part in the slope.
    assert finding.message.startswith("`0.weight`, `0.bias` and `2.weight` influence")


def test_a_missing_graph_stands_before_the_exception_that_it_causes():
    checked = Checked(
        SLOPE, "(slope,) = torch.autograd.grad(net(x).sum(), x)  # here\nslope.sum().backward()"
    )
    assert [finding.kind for finding in checked.findings] == ["cut", "exception"]
    assert checked.findings[0].line == checked.line()


@pytest.mark.parametrize(
    "body",
    [
        "layer.weight = nn.Parameter(k)  # here",
        "layer.weight.data = k  # here",
        "with torch.no_grad():\n    layer.weight.copy_(k.t())  # here",
    ],
)
def test_a_value_that_becomes_a_layers_weight(body):
    assert Checked(LAYER, body, TRAIN).only("cut").message.startswith("`theta` influences")


def test_training_a_deep_copy():
    finding = Checked(
        """
        import copy
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fast = copy.deepcopy(model)  # here
        fast(torch.ones(2)).sum().backward()
        optimizer.step()
        """
    ).only("cut")
    assert "deepcopy" in finding.remedy


def test_detach_in_place():
    body = "k.detach_()  # here\nlayer(k).sum().backward()"
    assert "detach takes `k`" in Checked(LAYER, body).only("cut").message


HEALTHY = {
    "gradients that are handed over from a copy": """
        shared, local = nn.Linear(2, 1), nn.Linear(2, 1)
        optimizer = torch.optim.SGD(shared.parameters(), 0.1)
        local.load_state_dict(shared.state_dict())
        local(torch.ones(2)).sum().backward()
        for theirs, ours in zip(shared.parameters(), local.parameters()):
            theirs.grad = ours.grad
        optimizer.step()
        """,
    "an attack on another model": """
        source, model = nn.Linear(2, 1), nn.Linear(2, 1)
        x = torch.ones(2, requires_grad=True)
        (slope,) = torch.autograd.grad(source(x).sum(), x)
        model(x + slope.sign()).sum().backward()
        """,
    "a sampler inside training": """
        energy = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(energy.parameters(), 0.1)
        x = torch.ones(2, requires_grad=True)
        x = x - torch.autograd.grad(energy(x).sum(), x)[0]
        torch.autograd.grad(energy(x).sum(), x)
        optimizer.step()
        """,
    "an attack that updates through .data": """
        model, delta = nn.Linear(2, 1), torch.zeros(2, requires_grad=True)
        for step in range(2):
            model(delta).sum().backward()
            delta.data = (delta + delta.grad.sign()).clamp(-1, 1)
        model(delta.detach()).sum().backward()
        """,
    "a starting value from an encoder": """
        z = nn.Parameter(nn.Linear(2, 2)(torch.ones(2)))
        z.pow(2).sum().backward()
        print(z.grad)
        """,
    "a starting value scaled through .data": """
        w = torch.ones(2, requires_grad=True)
        w.data = w * 0.1 + 1
        w.pow(2).sum().backward()
        print(w.grad)
        """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_gradient_is_owed(name):
    assert Checked(HEALTHY[name]).findings == []
