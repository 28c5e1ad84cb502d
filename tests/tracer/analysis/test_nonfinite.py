import pytest

from support import record_case
from support.findings import Checked, iterations

LEAF = "x = torch.tensor([1.0, 0.0, 2.0], requires_grad=True)\n"


@pytest.mark.parametrize(
    ("expression", "op", "phase", "arithmetic"),
    [
        ("x.sqrt()", "sqrt", "backward", "1 ÷ 0"),
        ("x.log()", "log", "forward", "log(0)"),
        ("(x - 1).sqrt()", "sqrt", "forward", "sqrt(-1)"),
        ("x / x", "div", "forward", "0 ÷ 0"),
        ("x ** 0.5", "pow", "backward", "0 ^ -0.5"),
        ("(x - 1) ** 1.5", "pow", "forward", "(-1) ^ 1.5"),
        ("(x / 2).acos()", "acos", "backward", "1 ÷ sqrt(0)"),
        ("(100 * x).exp()", "exp", "forward", "exp(100) overflows float32"),
        ("(x * 1e5).half().float()", "_to_copy", "forward", "1e+05 as float16"),
        ("x[x > 5].mean() + x", "mean", "forward", "mean()"),
        ("x[:1].var() + x", "var", "forward", "var(1)"),
        ("x * x.log()", "log", "forward", "0 × -inf"),
        ("x.rsqrt()", "rsqrt", "forward", "1 ÷ sqrt(0)"),
        ("(x * 1e20) @ (x * 1e20)", "dot", "forward", "2e+20 × 2e+20"),
    ],
)
def test_birth(expression, op, phase, arithmetic):
    checked = Checked(LEAF, f"y = {expression}  # here\n", "(y + 1).sum().backward()")
    finding = checked.only("nonfinite")
    assert (finding.op.split(".")[1], finding.phase) == (op, phase)
    assert arithmetic in finding.message
    assert finding.remedy


def test_chain_runs_from_the_gradient_to_the_birth():
    recording = record_case("scan_particle_drag", verify=True)
    finding = recording.findings()[0]
    assert "`thrust`" in finding.message
    assert {link.number for link in finding.chain} == {"NaN"}
    birth = finding.chain[-1]
    assert (birth.step, birth.arithmetic, birth.remark) == (finding.step, "0 ÷ 0", "NaN born here")
    assert recording.step(finding.step).phase == "backward"
    assert ("forward", "sqrt(0) = 0") in finding.evidence


def test_an_earlier_harmless_nan_is_not_blamed():
    Checked(
        LEAF,
        """
        metric = (x.detach() / x.detach()).sum()
        (x * x).sum().backward()
        y = (x - 1).log()  # here
        y[1].backward()
        """,
    ).only("nonfinite")


@pytest.mark.parametrize(
    "pick",
    [
        "both[1, 2]",
        "both.t()[2][1]",
        "both.flatten()[5:]",
        "both.sum(0)[2]",
        "both.flip(1)[:, 0]",
        "both[torch.tensor([1])]",
        "both.gather(0, torch.tensor([[1, 1, 1]]))",
        "both.split(1)[1]",
        "both.unbind(1)[2]",
        "(both @ torch.ones(3, 2))[1]",
        "torch.cat([both, both], 1)[1]",
        "both.softmax(1)[1, 0]",
        "F.layer_norm(both, (3,))[1, 0]",
        "F.embedding(torch.tensor([1]), both)",
        "both[None].permute(2, 0, 1).reshape(6)[5]",
        "torch.where(torch.tensor([[False], [True]]), both, 0.0)",
    ],
)
def test_follows_the_element_past_another_nan_in_the_same_tensor(pick):
    Checked(
        LEAF,
        f"""
        harmless = torch.tensor([-1.0, 1.0, 1.0]).sqrt()
        harmful = torch.tensor([1.0, 1.0, -1.0]).log()  # here
        both = torch.stack([harmless, harmful])
        (x.sum() + ({pick}).sum()).backward()
        """,
    ).only("nonfinite")


def test_names_the_where_that_hid_it():
    checked = Checked(
        LEAF,
        """
        root = (x - 1.5).sqrt()  # here
        y = torch.where(x > 1.5, root, x)  # hider
        y.sum().backward()
        """,
    )
    finding = checked.only("nonfinite")
    assert finding.phase == "forward"
    assert "hides" in checked.related(finding, "hider").label
    assert "safe first" in finding.remedy


def test_a_missing_label_that_is_masked_too_late():
    checked = Checked(
        LEAF,
        """
        labels = torch.tensor([1.0, math.nan, 2.0])  # here
        errors = (x - labels) ** 2
        errors[~labels.isnan()].mean().backward()  # hider
        """,
    )
    finding = checked.only("nonfinite")
    assert "`labels`" in finding.message
    assert checked.related(finding, "hider")


def test_the_use_of_a_mask_is_blamed_and_not_the_mask():
    checked = Checked(
        LEAF,
        """
        logits = x.masked_fill(x == 0, -math.inf)  # mask
        log_p = logits.log_softmax(0)
        entropy = -(log_p.exp() * log_p).sum()  # here
        entropy.backward()
        """,
    )
    finding = checked.only("nonfinite")
    assert "0 × -inf" in finding.message
    assert "-inf was written" in checked.related(finding, "mask").label


def test_an_overflow_is_blamed_and_not_the_mask_beside_it():
    Checked(
        LEAF,
        """
        grown = (50 * x).exp()  # here
        (grown + torch.tensor([-math.inf, 0, 0])).softmax(0)[1].backward()
        """,
    ).only("nonfinite")


def test_two_causes_give_two_findings():
    checked = Checked(
        LEAF,
        """
        first = (x - 1).sqrt().sum()  # first
        second = (x / x).sum()  # second
        (first + second).backward()
        """,
    )
    assert [f.line for f in checked.findings] == [checked.line("first"), checked.line("second")]


def test_autograd_grad_and_second_derivatives():
    finding = Checked(
        LEAF,
        """
        y = x ** 1.5  # here
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x)
        """,
    ).only("nonfinite")
    assert (finding.op, finding.phase) == ("aten.pow.Tensor_Scalar", "backward")


def test_inside_a_custom_backward():
    finding = Checked(
        LEAF,
        """
        class Magnitude(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.abs()

            @staticmethod
            def backward(ctx, g):
                (x,) = ctx.saved_tensors
                return g * x / x.abs()  # here

        Magnitude.apply(x).sum().backward()
        """,
    ).only("nonfinite")
    assert finding.phase == "backward"
    assert "Magnitude.backward" in finding.message


def test_through_a_buffer_from_empty():
    finding = Checked(
        LEAF,
        """
        out = torch.empty(3)
        for i in range(3):
            out[i] = x[i] / x[i]  # here
        out.sum().backward()
        """,
    ).only("nonfinite")
    assert iterations(finding) == [1]


def test_in_a_branch_in_a_loop():
    finding = Checked(
        LEAF,
        """
        def small(v):
            return v.sqrt()  # here

        def large(v):
            return v * 2

        total = 0
        for v in x:
            total = total + torch.cond(v < 1.5, small, large, (v,))
        total.backward()
        """,
    ).only("nonfinite")
    assert iterations(finding) == [1]
    assert ("branch", "small (cond took True)") in finding.evidence


TRANSFORMER = """
class Norm(nn.Module):
    def forward(self, h):
        centred = h - h.mean(-1, keepdim=True)
        spread = (centred.pow(2).mean(-1, keepdim=True) + self.eps).sqrt()  # root
        return centred / (spread + 1e-5)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.norm = Norm()
        self.norm.eps = 1e-6

    def forward(self, h, keep):
        causal = nn.Transformer.generate_square_subsequent_mask(5)
        h = self.layer(h, src_mask=causal)
        return h + self.norm(h * keep)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h, (tokens != 0)[..., None])
        return self.head(h)

model = Model()
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
"""
TRAINING = """
for step in range(6):
    tokens = torch.randint(1, 11, (2, 5))
    if step == 4:
        tokens[1, 3] = 0
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""


def test_a_sound_transformer_is_clean():
    assert Checked(TRANSFORMER, TRAINING).findings == []


def test_deep_in_a_transformer_in_a_late_training_step():
    source = TRANSFORMER.replace("# root", "# here")
    finding = Checked(source, "model.blocks[2].norm.eps = 0\n", TRAINING).only("nonfinite")
    assert (finding.op, finding.phase) == ("aten.sqrt.default", "backward")
    assert iterations(finding) == [4, 2]
    assert finding.chain[-1].element == (1, 3, 0)
    assert {("module", "blocks.2.norm (Norm)"), ("training step", "4")} <= set(finding.evidence)


def test_one_bad_weight_in_a_transformer():
    plant = "model.blocks[3].layer.linear2.weight.data[2, 5] = math.nan  # here\n"
    Checked(TRANSFORMER, plant, TRAINING).only("nonfinite")


def test_born_in_the_optimizer():
    finding = Checked(
        """
        w = torch.tensor([1.0, 2.0], dtype=torch.float16, requires_grad=True)
        optimizer = torch.optim.Adam([w])
        for step in range(3):
            optimizer.zero_grad()
            w[0].backward()
            optimizer.step()  # here
        """
    ).only("nonfinite")
    assert iterations(finding) == [0]
    assert "0 ÷ 0" in finding.message


def test_training_that_diverges():
    finding = Checked(
        """
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=100.0)
        for step in range(30):
            optimizer.zero_grad()
            loss = F.mse_loss(model(torch.randn(8, 3)), torch.ones(8, 1))  # here
            loss.backward()
            optimizer.step()
        """
    ).only("nonfinite")
    assert "learning rate" in finding.remedy


@pytest.mark.parametrize(
    "ending",
    [
        "assert torch.isfinite(y).all()",
        "if y.isnan().any():\n    raise ValueError('bad')",
        "torch.multinomial(y, 1)",
        "torch.distributions.Normal(y, 1.0, validate_args=True)",
        "loss = y.sum()",
        "with torch.autograd.detect_anomaly():\n    y[0].backward()",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_explains_a_script_that_stops_at_the_nan(ending):
    Checked(LEAF, "y = x / x  # here\n", ending).only("nonfinite")


def test_a_scaler_does_not_excuse_a_nan_that_no_scale_mends():
    Checked(
        LEAF,
        """
        optimizer, scaler = torch.optim.SGD([x], lr=0.1), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            loss = (x * x).sqrt().sum()  # here
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
    ).only("nonfinite")


@pytest.mark.parametrize(
    "body",
    [
        "square = h.pow(2)  # here\ny = h * square.mean().rsqrt()",
        "norm = h.norm()  # here\ny = h / norm",
        "square = h * h  # here\ny = 1 / (1 + square)",
    ],
)
def test_an_overflow_that_ends_as_a_zero_gradient(body):
    checked = Checked(
        "h = torch.tensor([5e4, 6e4], dtype=torch.float16, requires_grad=True)\n".replace(
            "5e4, 6e4", "5e4, 6e4" if "norm" in body else "300.0, 400.0"
        ),
        body + "\ny.sum().backward()\nassert (h.grad == 0).all()",
    )
    assert "silently zero" in checked.only("nonfinite").message


def test_a_norm_that_overflows_while_clipping():
    checked = Checked(
        LEAF,
        """
        (x * 1e25).sum().backward()
        nn.utils.clip_grad_norm_([x], 1.0)  # here
        assert (x.grad == 0).all()
        """,
    )
    assert "silently zero" in checked.only("nonfinite").message
