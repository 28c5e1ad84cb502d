"""Three operators, and an input that is used twice."""

import torch

x = torch.tensor(4.0, requires_grad=True)

u = 1.5 * x
v = u**2
y = v * x

y.backward()
print("y", y.item(), "x.grad", x.grad)
