"""Small real models in training, and what PyTorch's own hooks say about them."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwalk.tracer import record


def gpt2(**checkpointing):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 100, "n_positions": 16}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)

    def loss():
        ids = torch.randint(0, 100, (2, 12))
        return model(ids, labels=ids).loss

    return model, loss


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    return model, lambda: (model(torch.randn(2, 5, 16)) * torch.randn(16)).square().mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.cell, self.head = nn.Embedding(20, 8), nn.LSTMCell(8, 16), nn.Linear(16, 20)

    def forward(self, tokens):
        h, c = torch.zeros(4, 16), torch.zeros(4, 16)
        for t in range(tokens.shape[1]):
            x = self.emb(tokens[:, t])
            h, c = self.cell(x, (h, c))
        return self.head(h)


def lstm():
    model = Recurrent()
    return model, lambda: model(torch.randint(0, 20, (4, 6))).square().mean()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4)
        self.down = nn.Identity()

    def forward(self, x):
        return (self.norm(self.conv(x)) + self.down(x)).relu()


def resnet():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1).requires_grad_(False), Residual(), Residual())
    return model, lambda: model(torch.randn(2, 3, 6, 6)).square().mean()


def pinn():
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss():
        x = torch.rand(6, 1, requires_grad=True)
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope + u).square().mean()

    return model, loss


MODELS = {
    "gpt2": gpt2,
    "gpt2 checkpoint": lambda: gpt2(use_reentrant=False),
    "gpt2 reentrant": lambda: gpt2(use_reentrant=True),
    "encoder": encoder,
    "lstm": lstm,
    "resnet": resnet,
    "pinn": pinn,
}
STEPS = 2


@dataclass
class Observed:
    """One training step. Modules go by their paths, and have one entry for each call."""

    results: dict = field(default_factory=lambda: defaultdict(list))
    weights: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)
    moved: dict = field(default_factory=dict)
    saved: dict = field(default_factory=lambda: defaultdict(list))
    """Bytes."""


def _train(name, watch=None):
    torch.manual_seed(0)
    model, loss_of = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        if watch:
            watch(model, loss_of, optimizer)
        else:
            loss_of().backward()
            optimizer.step()


@cache
def recorded(name):
    MODELS[name]()  # Imports are slow under the recorder.
    with record() as recording:
        _train(name)
    return recording


def _bytes(tensors):
    """Each byte once."""
    addresses = [torch.zeros(0, dtype=torch.long)]
    for tensor in tensors:
        cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
        cells = cells.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        starts = tensor.untyped_storage().data_ptr() + cells.reshape(-1, 1) * tensor.element_size()
        addresses.append((starts + torch.arange(tensor.element_size())).flatten())
    return len(torch.cat(addresses).unique())


@cache
def observed(name):
    """The same training with hooks, and without gradwalk."""
    steps = []

    def watch(model, loss_of, optimizer):
        steps.append(seen := Observed())
        lasting = {t.untyped_storage().data_ptr() for t in model.state_dict().values()}
        saved, starts, hooks = [], [], []

        def pack(tensor):
            is_leaf = tensor.is_leaf and tensor.requires_grad
            if tensor.untyped_storage().data_ptr() not in lasting and not is_leaf:
                saved.append(tensor)
            return tensor

        def leave(path, result):
            first = next(t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
            if first.requires_grad:
                first.retain_grad()
            seen.results[path].append(first)
            seen.saved[path].append(_bytes(saved[starts.pop() :]))

        for path, module in model.named_modules():
            hooks.append(module.register_forward_pre_hook(lambda *_: starts.append(len(saved))))
            hooks.append(module.register_forward_hook(lambda _, __, out, p=path: leave(p, out)))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = loss_of()
        for hook in hooks:
            hook.remove()
        seen.saved["all"] = _bytes(saved)
        for results in seen.results.values():
            for result in results:
                result.grad = None  # An inner `autograd.grad` fills it too.
        loss.backward()
        seen.weights = {key: p.detach().clone() for key, p in model.named_parameters()}
        seen.gradients = {key: p.grad for key, p in model.named_parameters()}
        optimizer.step()
        seen.moved = {key: (p - seen.weights[key]).norm() for key, p in model.named_parameters()}

    _train(name, watch)
    return steps


@dataclass
class Call:
    """One call of a module as a function, and that function's vjp."""

    arguments: list
    parameters: list
    results: list = field(default_factory=list)


@cache
def observed_calls(name):
    """By path, the calls of the last training step. Each gets aliases of its arguments and
    parameters and returns aliases, so each `.grad` holds only what crosses that call's edge."""
    calls, running = defaultdict(list), []

    def aliased(tree):
        aliases = {}

        def alias(tensor):
            if id(tensor) not in aliases:
                aliases[id(tensor)] = tensor.view_as(tensor) if tensor.requires_grad else tensor
                if tensor.requires_grad:
                    aliases[id(tensor)].retain_grad()
            return aliases[id(tensor)]

        return tree_map_only(torch.Tensor, alias, tree), list(aliases.values())

    def enter(path, module, args, kwargs):
        tables = [inner._parameters for inner in module.modules()]
        before = [dict(table) for table in tables]
        (swapped, parameters), (given, arguments) = aliased(before), aliased((args, kwargs))
        for table, new in zip(tables, swapped, strict=True):
            table.update(new)
        calls[path].append(Call(arguments, parameters))
        running.append((calls[path][-1], tables, before))
        return given

    def leave(_, __, result):
        call, tables, before = running.pop()
        for table, old in zip(tables, before, strict=True):
            table.update(old)
        result, call.results = aliased(result)
        return result

    def watch(model, loss_of, optimizer):
        calls.clear()
        hooks = []
        for path, module in model.named_modules():
            hooks.append(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
            hooks.append(module.register_forward_hook(leave))
        loss_of().backward()
        for hook in hooks:
            hook.remove()
        optimizer.step()

    _train(name, watch)
    return calls
