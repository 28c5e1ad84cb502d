"""Short texts of tensors and errors, for a verdict's evidence."""

import torch
from torch import Tensor

from .isolation import UnverifiableError

_MOST_ELEMENTS = 8


def elements(tensor: Tensor | None, first: int = 0) -> str:
    """A small tensor whole; of a large one, a few elements from the flat index `first`."""
    if tensor is None:
        return "None"
    flat = tensor.detach().reshape(-1)
    if tensor.dim() == 0:
        return _number(flat.item())
    if len(flat) <= _MOST_ELEMENTS:
        return f"[{', '.join(map(_number, flat.tolist()))}]"
    shown = ", ".join(map(_number, flat[first : first + 3].tolist()))
    return f"{shown}, … from element {position(tensor, first)}"


def position(tensor: Tensor, flat_index: int) -> str:
    return str([int(i) for i in torch.unravel_index(torch.tensor(flat_index), tensor.shape)])


def cause(error: BaseException) -> str:
    """One line, without the advice and the stack that Dynamo appends."""
    if isinstance(error, UnverifiableError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    explanations = [line for line in lines if line.startswith("Explanation:")]
    line = (explanations or lines or [type(error).__name__])[0].removeprefix("Explanation:").strip()
    return line if len(line) <= 300 else line[:299] + "…"


def _number(value: complex) -> str:
    return "NaN" if value != value else f"{value + 0:.6g}"
