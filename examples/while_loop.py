"""A square root by Newton's method, and its derivative through the iterations."""

import torch

a = torch.tensor(9.0, requires_grad=True)


def not_close(x: torch.Tensor) -> torch.Tensor:
    return (x * x - a).abs() > 1e-3


def improve(x: torch.Tensor) -> tuple[torch.Tensor]:
    miss = x * x - a
    slope = 2 * x
    correction = miss / slope
    return (x - correction,)


guess = torch.tensor(1.0, requires_grad=True)
(root,) = torch.while_loop(not_close, improve, (guess,))
root.backward()
print("root", root.item(), "a.grad", a.grad, "guess.grad", guess.grad)
