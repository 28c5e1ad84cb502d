"""The state-space recurrence h[t] = decays[t] * h[t - 1] + inputs[t], in logarithmic depth."""

import torch
from torch._higher_order_ops import associative_scan

decays = torch.full((8,), 0.5, requires_grad=True)
inputs = torch.tensor([8.0, 4.0, 2.0, 6.0, 0.0, 4.0, 2.0, 1.0], requires_grad=True)


def compose(earlier: tuple, later: tuple) -> tuple:
    decay = later[0] * earlier[0]
    carried = later[0] * earlier[1]
    state = carried + later[1]
    return decay, state


_, states = associative_scan(compose, (decays, inputs), dim=0, combine_mode="generic")
loss = states[-1]
loss.backward()
print("states", states.tolist(), "inputs.grad", inputs.grad)
