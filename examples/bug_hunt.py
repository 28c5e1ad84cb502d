"""A classifier that learns well, until its loss is suddenly NaN."""

import torch

points = torch.tensor([[1.0, 0.5], [-1.0, 0.2], [0.4, -0.9], [-0.3, 0.8], [8.0, -2.0]])
labels = torch.tensor([1.0, 0.0, 1.0, 0.0, 1.0])
weights = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=1.0)


def cross_entropy(p: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    log_yes = torch.log(p)
    log_no = torch.log(1 - p)
    if_yes = labels * log_yes
    if_no = (1 - labels) * log_no
    return -(if_yes + if_no).mean()


for step in range(10):
    optimizer.zero_grad()
    logits = points @ weights
    p = torch.sigmoid(logits)
    loss = cross_entropy(p, labels)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
