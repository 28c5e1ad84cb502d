"""The remedy fits the fault, where the general one for its cause would mislead."""

import pytest

from support.findings import Checked

X = "x = torch.eye(2, requires_grad=True)"
CASES = {
    "eigvalsh": ("nonfinite", "torch.linalg.eigh(x)[1].sum().backward()  # here"),
    "svdvals": ("nonfinite", "torch.linalg.svd(x)[0].sum().backward()  # here"),
    "slogdet": ("nonfinite", "x.flip(0).logdet().backward()  # here"),
    "negative": ("nonfinite", "(x - 2).log().sum().backward()  # here"),
    "log_target": ("nonfinite", "F.kl_div(x, x.detach() - 2, reduction='sum').backward()  # here"),
    "zero_infinity": (
        "nonfinite",
        "F.ctc_loss(x.log_softmax(1), torch.tensor([1, 1]), [2], [2]).backward()  # here",
    ),
    "autocast": (
        "nonfinite",
        """
        w = torch.ones(2, dtype=torch.half, requires_grad=True)
        w[0].backward()
        torch.optim.Adam([w]).step()  # here
        """,
    ),
    "epsilon": ("nonfinite", "x.sum().backward()\nloss = x.sum() / 0  # here\nloss.isfinite()"),
    "rsample": (
        "cut",
        """
        z = torch.distributions.Normal(x, 1).sample()  # here
        nn.Linear(2, 1)(z).sum().backward()
        """,
    ),
    "each tensor in state": (
        "freed_graph",
        """
        cell, state = nn.LSTMCell(2, 2), None
        for step in range(2):
            state = cell(x, state)  # here
            state[0].sum().backward()
        """,
    ),
    "solver": (
        "vanishing",
        """
        y = x
        for step in range(40):  # here
            y = torch.cos(y + x) / 2
        y.sum().backward()
        """,
    ),
}


@pytest.mark.parametrize("words", CASES)
def test_the_remedy(words):
    kind, body = CASES[words]
    assert words in Checked(X, body).only(kind).remedy


def test_a_loop_over_layers_is_not_placed_in_its_first_layer():
    finding = Checked(
        """
        h = torch.ones(4, requires_grad=True)
        for layer in [nn.Linear(4, 4) for _ in range(10)]:  # here
            h = layer(h).sigmoid()
        h.sum().backward()
        """
    ).only("vanishing")
    assert "module" not in dict(finding.evidence)
    assert "solver" not in finding.remedy
