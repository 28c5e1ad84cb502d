"""One function written twice: a square root above zero, and a gentle slope below."""

import torch


def root(x: torch.Tensor) -> torch.Tensor:
    return torch.sqrt(x)


def slope(x: torch.Tensor) -> torch.Tensor:
    return 0.25 * x


a = torch.tensor(-2.0, requires_grad=True)
chosen = torch.cond(a > 0, root, slope, (a,))
chosen.backward()

b = torch.tensor(-2.0, requires_grad=True)
above = torch.sqrt(b)
below = 0.25 * b
masked = torch.where(b > 0, above, below)
masked.backward()

print("cond ", chosen.item(), "gradient", a.grad)
print("where", masked.item(), "gradient", b.grad)
