"""The angle of a point that is free to move, and of one that slides up and down a rail."""

import torch
from torch._higher_order_ops import map

x = torch.tensor(4.0, requires_grad=True)
rail = torch.tensor(4.0)
heights = torch.tensor([3.0], requires_grad=True)


def free(y: torch.Tensor) -> torch.Tensor:
    return torch.atan2(y, x)


def on_rail(y: torch.Tensor) -> torch.Tensor:
    return torch.atan2(y, rail)


free_angles = map(free, heights)
rail_angles = map(on_rail, heights)
loss = (free_angles + rail_angles).sum()
loss.backward()
print("heights.grad", heights.grad, "x.grad", x.grad)
