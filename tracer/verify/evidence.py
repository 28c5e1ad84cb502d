"""Short texts of tensors and errors, for a verdict's evidence."""

import re

import torch
from torch import Tensor

_MOST_ELEMENTS = 8
_LONGEST_CAUSE = 240
_CAUSES = (
    re.compile(r"""\): got \w+\((["'])(?P<cause>.+?)(\1\)|\\n|$)""", re.MULTILINE),
    re.compile(r"^backend=.* raised:\n(?P<cause>.+)"),
    re.compile(r"Explanation: (?P<cause>.+)"),
    re.compile(r"^(?!This higher order operator doesn't work)(?P<cause>.*\S.*)", re.MULTILINE),
)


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
    """One line, without what Dynamo wraps around it."""
    text = str(error)
    matches = (pattern.search(text) for pattern in _CAUSES)
    line = next((match["cause"] for match in matches if match), type(error).__name__)
    line = line.partition(" Found in <")[0].strip()
    return line if len(line) <= _LONGEST_CAUSE else line[: _LONGEST_CAUSE - 1] + "…"


def _number(value: complex) -> str:
    return "NaN" if value != value else f"{value + 0:.6g}"
