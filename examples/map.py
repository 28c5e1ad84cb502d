"""A mixture of two experts: each token chooses one, and trains only the one that it chose."""

import torch
from torch import nn
from torch._higher_order_ops import map

torch.manual_seed(0)
experts = nn.ModuleDict({"high": nn.Linear(2, 1), "low": nn.Linear(2, 1)})
tokens = torch.tensor([[1.0, 2.0], [-3.0, 1.0], [4.0, 0.5]])


def high(token: torch.Tensor) -> torch.Tensor:
    return experts["high"](token)


def low(token: torch.Tensor) -> torch.Tensor:
    return experts["low"](token)


def route(token: torch.Tensor) -> torch.Tensor:
    return torch.cond(token.sum() > 0, high, low, (token,))


scores = map(route, tokens)
loss = scores.sum()
loss.backward()
for name, parameter in experts.named_parameters():
    print(name, parameter.grad)
