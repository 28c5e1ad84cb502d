"""In-place writes, freed graphs and other exceptions."""

import pytest

from support import record_case
from support.findings import Checked, iterations

LEAF = "x = torch.tensor([1.0, 3.0, 2.0], requires_grad=True)\n"
SQUARE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]
"""


@pytest.mark.parametrize(
    ("saver", "write", "name"),
    [
        ("y = h.exp()", "y += 1", "exp"),
        ("y = h.sin()", "h.relu_()", "sin"),
        ("y = h.softmax(0)", "y[0] = 0", "softmax"),
        ("y = h.log()", "h.detach().zero_()", "log"),
        ("y = h[:2].cos()", "h[2] = 5", "cos"),
        ("y = h.relu_()", "y.mul_(2)", "relu_"),
        ("y = h.tanh()", "torch._foreach_add_([y], 1)", "tanh"),
        ("y = Square.apply(h)", "h.add_(1)", "Square"),
        ("y, _ = scan(lambda c, r: (c * h, c.clone()), x, torch.ones(2))", "h.add_(1)", "mul"),
    ],
)
def test_inplace_names_both_ends(saver, write, name):
    checked = Checked(
        LEAF,
        SQUARE,
        f"""
        h = x * 2
        h += 1
        {saver}  # saver
        {write}  # here
        y.sum().backward()
        """,
    )
    finding = checked.only("inplace")
    assert f"{name} (line {checked.line('saver')})" in finding.message
    assert checked.related(finding, "saver")


def test_a_mask_that_is_updated_in_a_loop():
    finding = Checked(
        LEAF,
        """
        taken, loss = torch.zeros(3, dtype=torch.bool), 0
        for i in range(3):
            loss = loss + x.masked_fill(taken, -9).softmax(0)[i]
            taken[i] = True  # here
        loss.backward()
        """,
    ).only("inplace")
    assert "overwrites part of `taken`, which masked_fill" in finding.message


def test_an_optimizer_steps_between_forward_and_backward():
    finding = Checked(
        """
        actor, critic = nn.Linear(3, 3), nn.Linear(3, 1)
        optimizer = torch.optim.Adam(critic.parameters())
        for step in range(5):
            actor_loss = critic(actor(torch.randn(2, 3))).mean()
            critic(torch.randn(2, 3)).mean().backward()
            if step == 3:
                optimizer.step()  # here
            actor_loss.backward()
        """
    ).only("inplace")
    assert iterations(finding) == [3]
    assert "weight" in finding.message
    assert "before the optimizer's step" in finding.remedy


def test_an_in_place_residual_deep_in_a_transformer():
    finding = Checked(
        """
        layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(4)]
        h = torch.randn(2, 5, 8)
        for depth, layer in enumerate(layers):
            if depth == 2:
                h += layer(layer.norm1(h))  # here
            else:
                h = h + layer(h)
        h.sum().backward()
        """
    ).only("inplace")
    assert iterations(finding) == [2]
    assert "layer_norm" in finding.message


def test_a_write_through_data_that_pytorch_does_not_notice():
    checked = Checked(
        LEAF,
        """
        y = x.exp()
        y.data.mul_(2)  # here
        y.sum().backward()
        assert torch.allclose(x.grad, 2 * x.exp())
        """,
    )
    assert "does not notice" in checked.only("inplace").message


def test_freed_graph_names_the_pass_and_the_variable():
    (finding,) = record_case("rnn_chunked_training", verify=True).findings()
    assert "line 13" in finding.message
    assert "`h`" in finding.message
    assert "h = h.detach()" in finding.remedy
    assert iterations(finding) == [0, 3]
    assert [(place.site.line, iterations(place)) for place in finding.related] == [
        (13, [0]),
        (11, [1, 0]),
        (13, [1]),
    ]


@pytest.mark.parametrize(
    "shared",
    [
        "x.exp()",
        "Square.apply(x)",
        "core.scan(lambda c, r: (c.exp(), c.clone()), x, torch.ones(1))[0]",
    ],
)
def test_a_tensor_computed_once_outside_the_loop(shared):
    finding = Checked(
        "from gradwalk import core",  # PyTorch's own scan allows a second backward.
        LEAF,
        SQUARE,
        f"""
        table = {shared}  # here
        for step in range(2):
            (table + step).sum().backward()
        """,
    ).only("freed_graph")
    assert "`table`" in finding.message


def test_two_losses_share_a_graph():
    checked = Checked(
        LEAF,
        """
        h = x.tanh()  # here
        first, second = h.sum(), h.mean()
        first.backward()  # freed
        second.backward()
        """,
    )
    finding = checked.only("freed_graph")
    assert "freed" in checked.related(finding, "freed").label
    assert "retain_graph" in finding.remedy


def test_the_pass_that_retained_the_graph_is_not_blamed():
    checked = Checked(
        LEAF,
        """
        loss = x.exp().sum()  # here
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, x)  # freed
        loss.backward()
        """,
    )
    assert f"line {checked.line('freed')}" in checked.only("freed_graph").message


def test_a_running_total_keeps_old_graphs():
    finding = Checked(
        LEAF,
        """
        total = 0
        for step in range(3):
            total = total + x.sin().sum()  # here
            total.backward()
        """,
    ).only("freed_graph")
    assert "`total`" in finding.message


def test_a_failing_operator_shows_its_operands():
    finding = Checked(
        LEAF,
        """
        for size in (3, 3, 4):
            w = torch.ones(2, size)
            w @ x  # here
        """,
    ).only("exception")
    assert (finding.op, iterations(finding)) == ("aten.mv.default", [2])
    assert ("operand", "`w`: float32[2, 4] on cpu") in finding.evidence


@pytest.mark.parametrize(
    ("statement", "start"),
    [
        ("{}['key']", "KeyError: 'key'"),
        ("assert x.sum() < 0", "AssertionError"),
        ("(x * 2).backward()", "RuntimeError: grad can be implicitly"),
        ("x += 1", "RuntimeError: a leaf Variable"),
        ("torch.ones(1).sum().backward()", "RuntimeError: element 0"),
    ],
)
def test_other_exceptions(statement, start):
    masked = "print((x.detach() * math.nan).sum().item())\n"
    finding = Checked(LEAF, masked, f"{statement}  # here").only("exception")
    assert finding.message.startswith(start)


def test_an_exception_in_a_hook_is_of_the_backward():
    finding = Checked(
        LEAF,
        """
        def hook(gradient):
            raise ValueError("no")  # here

        y = x * 2
        y.register_hook(hook)
        y.sum().backward()
        """,
    ).only("exception")
    assert finding.phase == "backward"
