"""Programs whose results must not change under the recorder. Each returns what it computed."""

import copy
import pickle
import threading
import weakref

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def trained(model, loss_of, optimizer=torch.optim.SGD, steps=2, **settings):
    optimizer = optimizer(model.parameters(), lr=0.1, **settings)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    losses = [optimizer.step(closure) for _ in range(steps)]
    return losses, dict(model.state_dict()), [p.grad for p in model.parameters()]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))


def squared_output(model):
    return model(torch.randn(5, 4)).pow(2).mean()


def fused_lstm():
    return trained(nn.LSTM(4, 6, 2), lambda model: model(torch.randn(5, 3, 4))[0].pow(2).sum())


def unrolled_cell():
    def loss_of(cell):
        h = torch.zeros(3, 5)
        for x in torch.randn(4, 3, 2):
            h = cell(x, h)
        return h.sum()

    return trained(nn.GRUCell(2, 5), loss_of)


def convolution_with_batch_norm():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
    return trained(model, lambda model: model(torch.randn(4, 2, 24, 24)).mean())


def attention():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    x, mask = torch.randn(2, 5, 16), nn.Transformer.generate_square_subsequent_mask(5)
    result = trained(layer, lambda model: model(x, mask).pow(2).mean())
    layer.eval()
    with torch.no_grad():
        fast = layer(x)
    with torch.inference_mode():
        return result, fast, layer(x), layer.linear1(x)


def writes_to_views():
    x = torch.randn(3, 4, requires_grad=True)
    y = x * 2
    row, columns = y[0], y[:, 1:3]
    y[0].mul_(3)
    columns.add_(x[:, :2])
    y[2, 3] = x[0, 0]
    y.t()[1].zero_()
    (y.pow(2).sum() + row.sum()).backward()
    return y, x.grad


def adam():
    return [
        trained(mlp(), squared_output, torch.optim.Adam, **{mode: True})
        for mode in ("amsgrad", "foreach", "fused")
    ]


def lbfgs():
    x = torch.randn(5, 4)
    return trained(
        nn.Linear(4, 1), lambda m: (m(x) - 1).pow(4).mean(), torch.optim.LBFGS, max_iter=4
    )


def autocast_with_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = squared_output(model).float()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return dict(model.state_dict()), scaler.get_scale()


def checkpoints():
    x = torch.randn(5, 4, requires_grad=True)
    return [
        trained(mlp(), lambda model, r=reentrant: checkpoint(model, x, use_reentrant=r).sum())
        for reentrant in (True, False)
    ]


def create_graph():
    def penalty(model):
        x = torch.randn(5, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.pow(2).sum()

    return trained(mlp(), penalty)


def hooks():
    model, seen = mlp(), []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    model[2].register_forward_hook(lambda _, __, output: output * 2)
    model[3].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 3,))
    return trained(model, squared_output), seen


def hooks_that_keep_and_change_gradients():
    x, kept = torch.randn(2, 3, requires_grad=True), []
    y = x.sin()
    z = y.t().exp()
    z.register_hook(lambda gradient: kept.extend([gradient, gradient.t(), gradient[0]]))
    y.register_hook(lambda gradient: gradient.mul_(kept[0].add_(1).t()))
    (z * z).sum().backward()
    return x.grad, [tensor * 1 for tensor in kept]


def func_transforms():
    def f(x):
        return (x.sin() * x).sum()

    x = torch.randn(3, 4)
    return (
        torch.func.vmap(torch.func.grad(f))(x),
        torch.func.hessian(f)(x[0]),
        torch.func.jvp(f, (x,), (x,)),
        torch.func.functionalize(lambda x: x.clone().add_(1))(x),
    )


def forward_mode():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.randn(3), torch.ones(3))
        return tuple(torch.autograd.forward_ad.unpack_dual(dual.exp() * dual + 2))


def sparse_tensors():
    table = nn.Embedding(10, 3, sparse=True)
    weights = torch.randn(3, 2, requires_grad=True)
    torch.sparse.mm(torch.eye(3).to_sparse(), weights).sum().backward()
    return trained(table, lambda model: model(torch.tensor([1, 4, 1])).pow(2).sum()), weights.grad


def complex_tensors():
    z = torch.randn(3, 3, dtype=torch.complex64, requires_grad=True)
    loss = (z.conj() * torch.fft.fft(z)).abs().sum() + z.conj().imag.sum()
    (loss + torch.linalg.pinv(z).real.sum() + (z.mH @ z).real.sum()).backward()
    return loss, z.grad


def other_kinds_of_tensor():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    jagged = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], layout=torch.jagged)
    meta = torch.ones(2, device="meta") + 1
    small = torch.randn(4).to(torch.float8_e4m3fn)
    quantized = torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.quint8)
    return (
        (nested * 2).unbind(),
        (jagged * 2).values(),
        meta.shape,
        small.float(),
        quantized.int_repr(),
    )


def formulas_that_a_mode_changes():
    x = torch.tensor([2.0, 0.0, float("inf"), 0.3], requires_grad=True)
    y, matrix = torch.randn(7, requires_grad=True), torch.randn(6, 6)
    spectra = torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix + matrix.T)
    return torch.autograd.grad([x.prod(), y.prod() + y.cumprod(0).sum()], [x, y]), spectra


def dataloader_workers():
    data = TensorDataset(torch.randn(8, 4))
    batches = iter(DataLoader(data, batch_size=4, shuffle=True, num_workers=2))
    return trained(mlp(), lambda model: model(next(batches)[0]).sum())


def threads():
    model, results = mlp().eval(), []
    x = torch.randn(5, 4)
    worker = threading.Thread(target=lambda: results.append(trained(model, lambda m: m(x).sum())))
    worker.start()
    worker.join()
    return results


def numpy_sharing():
    array = np.arange(4, dtype=np.float32)
    shared, own = torch.from_numpy(array), torch.ones(20_000)
    before = shared * 2, own * 2
    array += 1
    own.numpy()[5] = 7
    return before, shared * 2, own * 2


def copies_and_swaps():
    model = mlp()
    squared_output(model).backward()
    a, b = torch.ones(2) * 2, torch.ones(3) * 3
    torch.utils.swap_tensors(a, b)
    a.data = a.data.view(1, 3)
    gone = weakref.ref(torch.ones(100_000) * 2)
    copies = copy.deepcopy(model).state_dict(), pickle.loads(pickle.dumps(model)).state_dict()
    return [dict(state) for state in copies], a + 1, b + 1, gone() is None


def changes_of_shape_in_place():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    w = torch.randn(3, 3, requires_grad=True)
    Double.apply((torch.ones(3) @ w).unsqueeze_(0).t_()).sum().backward()
    out = torch.add(w.grad, 1, out=torch.empty(0))
    return out + 1, torch.ones(4).resize_(2) + 1, torch.ones(1).set_(out) + 1


def version_counters():
    x = torch.randn(3, requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        torch._foreach_mul_([y], 2)
    try:
        y.sum().backward()
    except RuntimeError as error:
        return str(error)


def traced_by_torchscript():
    def scaled(v):
        return ((v * 2 + 1.5) / 3).t().sin() ** 2 - v.detach().t().round() * v.shape[0]

    x = torch.randn(3, 4, requires_grad=True)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    function, module = torch.jit.trace(scaled, x), torch.jit.trace(model, torch.randn(4, 3))
    for _ in range(3):  # Later calls run an optimised graph.
        module(function(x)).pow(3).sum().backward()
    return x.grad, model.state_dict(), [node.kind() for node in function.graph.nodes()]


def in_and_out_of_place():
    w = torch.randn(3, requires_grad=True)
    h = (w + 1).mul_(w).sin_()
    h = (h * w).sin().cos().cos_()
    h.sum().backward()
    return w.grad


def moves_in_inference_mode():
    model = torch.nn.Linear(2, 2)
    with torch.inference_mode():
        model.weight.data = model.weight.data * 100
        whole = torch.zeros(4)
        half = whole[:2]
        torch.conj_physical(whole).add_(5)
        half.neg()
        return model(torch.ones(1, 2)), model.double()(torch.ones(1, 2, dtype=torch.float64))


def writes_after_a_view_has_died():
    buffers = torch.zeros(500, 3), torch.zeros(500, 3)
    for buffer in buffers:
        buffer[0] = 1
    buffers[0][0].numpy()[:] = 7
    buffers[1][0].apply_(lambda _: 7)
    return [buffer[0].neg() for buffer in buffers]


def hooks_that_write_through_numpy():
    def clip(gradient):
        gradient.numpy().clip(-1, 1, out=gradient.numpy())

    h = w = torch.ones(2, requires_grad=True)
    for _ in range(3):
        u = w * 3
        u.register_hook(clip)
        h = (h + u) * 5
    h.sum().backward()
    return w.grad


def hugging_face_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=16)
    ids = torch.randint(50, (2, 8))
    return trained(GPT2LMHeadModel(config), lambda model: model(ids, labels=ids).loss, steps=1)


def ode_solver():
    from torchdiffeq import odeint, odeint_adjoint

    class Field(nn.Linear):
        def forward(self, _, y):
            return super().forward(y).tanh()

    y, times = torch.randn(2), torch.tensor([0.0, 0.5])
    return [
        trained(
            Field(2, 2),
            lambda model, s=solve: s(model, y, times, rtol=1e-2, atol=1e-2).sum(),
            steps=1,
        )
        for solve in (odeint, odeint_adjoint)
    ]


WORKLOADS = [
    fused_lstm, convolution_with_batch_norm, attention, writes_to_views, adam, lbfgs,
    autocast_with_scaler, checkpoints, create_graph, hooks, func_transforms, forward_mode,
    sparse_tensors, complex_tensors, other_kinds_of_tensor, formulas_that_a_mode_changes,
    dataloader_workers, threads, numpy_sharing, copies_and_swaps, version_counters,
    changes_of_shape_in_place, hugging_face_model, ode_solver, unrolled_cell,
    hooks_that_keep_and_change_gradients,
    traced_by_torchscript, moves_in_inference_mode, writes_after_a_view_has_died,
    hooks_that_write_through_numpy, in_and_out_of_place,
]  # fmt: skip
